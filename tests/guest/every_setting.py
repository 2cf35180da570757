"""Config files that use every setting of the two programs between them."""

EVERY_DAEMON_SETTING = """
listen = tcp://localhost
listen = tls://127.0.0.1:935
listen = rdma://192.0.2.1
listen = verbs://192.0.2.1:1236
listen = nbd://127.0.0.1
listen = nbds://127.0.0.1:810
listen = nbd+unix:///?socket={home}/theirs/nbd
search-path = {home}/pool
psk-file = {home}/keys
tls-certificates = {home}/server
log-level = debug
control = {home}/control
state-dir = {home}/state
metrics = 127.0.0.1:941
threads = 2
poll-us = 0
queue-depth = 16
max-io-size = 64K
claim-grace = 5
path-timeout = 30
outage-limit = 30
upstream-outage-limit = 30
slow-request = 30
max-sessions = 8
max-sessions-per-address = 8
max-paths-per-session = 4
max-connections-per-path = 8
max-nbd-connections = 8
max-nvme-connections = 8
max-handshakes = 8
handshake-timeout = 30
max-registered-memory = 64M
[export.vm1]
path = {image}
shared = yes
allow = 127.0.0.0/8, 192.0.2.0/24
[export.device]
path = {device}
allow = local
allow-ro = 198.51.100.0/24
direct = yes
sector-size = 4096
no-trim = yes
format = raw
on-full = fail
sync = yes
iops = 5000
bps = 100M
burst = 2
[export.sealed]
path = {home}/sealed
read-only = yes
allow = psk:alice
[export.upstream]
path = nbd+unix:///?socket={home}/upstream
id = memory
"""
EVERY_MAPPING_SETTING = ["""
path = tls://alice@127.0.0.1:935
psk-file = {home}/keys
export = sealed
read-only = yes
nbd = nbd+unix:///?socket={home}/theirs/map
name = vm1
session = mine
metrics = 127.0.0.1:942
slow-request = 30
poll-us = 0
""", """
path = tls://localhost:935
tls-certificates = {home}/client
export = found
migration = yes
nbd = nbd://127.0.0.1:809
allow = default
allow-ro = local
wait = yes
""", """
path = tcp://localhost
export = vm1
vhost = {home}/theirs/vhost
socket-group = nogroup
socket-mode = 660
serial = one
queues = 2
replay-memory = 16M
idle-flush = 2
""", """
path = verbs://192.0.2.1:1236
path = rdma://192.0.2.1
path = tcp://localhost?standby
export = device
device = auto
control = {home}/map-control
policy = round-robin
checksum = yes
outage-limit = forever
path-timeout = 30
connect-timeout = 30
reconnect-delay = 1
"""]
