"""A link that is slow is not dead, and a client that is frozen is not alive."""
import os
import sys
from pathlib import Path

import nbd
import pytest

from daemon_tools import serve
from harness import KIB, MIB, wait_for
from raw_peers import NBD_WRITE, NbdPeer, nbd_request

# In a network namespace of its own, whose loopback carries 8 Mbit/s.
SLOW = ["unshare", "--map-root-user", "--net", "sh", "-c",
        "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate 8mbit burst 16k "
        'latency 50ms && exec "$@"', "sh"]
# It reads as a client of the first release does, without a word to the daemon meanwhile.
QUIET_READER = """
import sys
from raw_peers import READ, RESPONSE, Session, block_io, frame
session = Session(sys.argv[1], "quiet")
device, size = session.open("disk"), 128 << 10
for slot in range(32):
    session.socket.sendall(frame(READ, block_io(device, 0, 0, size), slot, size))
for _ in range(32):
    while session.next_frame()[0] != RESPONSE:
        pass
"""


@pytest.fixture
def daemon(lab):
    image = lab.path("image")
    image.write_bytes(os.urandom(4 * MIB))
    return lab.daemon("--export", f"disk={image}", "--path-timeout", "1", prefix=SLOW)


def beside(daemon):
    return ["nsenter", "--preserve-credentials", "--user", "--net", "--target", daemon.pid]


def test_a_long_read_through_a_mapping_keeps_its_path(lab, daemon):
    disk = lab.connect(lab.map("disk", daemon.uri, prefix=beside(daemon)).uri)
    assert disk.pread(4 * MIB, 0) == next(lab.dir.glob("image*")).read_bytes()
    assert "dropped" not in daemon.log


def test_bytes_that_the_client_accepts_are_a_sign_of_life(lab, daemon):
    lab.run(*beside(daemon), sys.executable, "-Bc", QUIET_READER, daemon.uri,
            cwd=Path(__file__).parent)


def test_a_client_that_freezes_in_a_long_read_is_still_dropped(lab, daemon):
    mapping = lab.map("disk", daemon.uri, prefix=beside(daemon))
    disk = lab.connect(mapping.uri)
    disk.aio_pread(nbd.Buffer(4 * MIB), 0)
    mapping.freeze()
    wait_for(lambda: "fell silent" in daemon.log, "the path to be dropped")


def test_answers_do_not_wait_for_a_payload_that_is_still_on_its_way(lab):
    _, uri = serve(lab, "direct", lab.image())
    write = nbd_request(NBD_WRITE, 0, 64 * KIB) + bytes(64 * KIB)
    with NbdPeer(uri, "disk") as peer:
        for count in 1, 2, 5, 40:
            peer.socket.sendall(count * write + write[:-1])
            assert peer.receive(16 * count)[-12:-8] == bytes(4)
            peer.socket.sendall(write[-1:])
            peer.receive(16)
