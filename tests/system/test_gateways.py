"""Several daemons offer one RBD image, and a mapping moves between them."""
import errno
import json
import signal

import pytest

from ceph_cluster import Ceph
from daemon_tools import NBD, ask, get, put
from harness import FARBLK, KIB, LISTEN, MIB, Pending, Server, error_of, wait_for
from networks import Network
from nvme_host import CONFLICT, FINAL, NOT_ALLOWED, Controller, Served
from proxy import Proxy
from recipes import blocks_of, run_block
from service_manager import Manager

OLD, NEW = b"old." * KIB, b"new!" * KIB


class Pair:
    """Two gateways and a mapping. `a` is the one that serves at first."""

    def __init__(self, lab, ceph, *arguments, grace="15"):
        self.lab, self.image = lab, ceph.new_image()
        both = [ceph.gateway(lab, self.image, "--listen", LISTEN, "--listen", NBD,
                             "--claim-grace", grace) for _ in range(2)]
        self.networks = {daemon: Proxy(lab, daemon.uri) for daemon in both}
        self.mapping = lab.map("disk", [path.uri for path in self.networks.values()], *arguments)
        self.disk = lab.connect(self.mapping.uri)
        self.a, self.b = sorted(both, key=self.role_of)

    def role_of(self, daemon):
        return get(self.lab, daemon, "exports/disk/gateway_role")

    def state(self):
        return json.loads(ask(self.lab, self.mapping, "status", "--json").output)

    def wait_for_spare(self):
        wait_for(lambda: ask(self.lab, self.mapping, "status", "--check", status=None).status == 0
                 and any(path["spare"] for path in self.state()["paths"]), "a spare gateway")


@pytest.mark.parametrize("queues", ["1", "3"])
def test_a_load_sees_no_error_while_gateways_die_hang_and_stop(lab, ceph, queues):
    pair = Pair(lab, ceph, "--queues", queues, "--session", "s")
    load = lab.fio(pair.mapping.uri, "churn", seconds=600)
    serving, spare = pair.a, pair.b
    for end in signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM:
        pair.wait_for_spare()
        pair.networks[serving].wait_for_traffic(MIB)
        serving.signal(end)
        pair.networks[spare].wait_for_traffic(MIB)
        if end == signal.SIGSTOP:
            serving.signal(signal.SIGCONT)
        else:
            assert serving.wait() in (0, -signal.SIGKILL)
            serving.start()
        serving, spare = spare, serving
    last = f"rnbd-client/ctl/devices/disk@s/rnbd/queues/{int(queues) - 1}/joined"
    wait_for(lambda: get(lab, pair.mapping, last) == "1", "the queues to follow")
    load.finish()


def test_a_gateway_that_thaws_lands_no_old_write_and_serves_no_stale_read(lab, ceph):
    pair = Pair(lab, ceph)
    reader = lab.connect(pair.a.uri_of("nbd"))
    offsets = range(0, 32 * MIB, MIB)
    # Half of the places are holes, of which the lock's owner has a map in its memory.
    for offset in offsets[:16]:
        pair.disk.pwrite(bytes(len(OLD)), offset)
    assert reader.pread(len(OLD), offsets[-1]) == bytes(len(OLD))
    with pair.a.frozen():
        for write in [Pending(pair.disk, OLD, offset) for offset in offsets]:
            write.wait()
        for offset in offsets:
            pair.disk.pwrite(NEW, offset)
        pair.disk.pwrite(NEW, 60 * MIB)
    assert [reader.pread(len(NEW), offset) for offset in [60 * MIB, *offsets]] == [NEW] * 33
    wait_for(lambda: pair.role_of(pair.a) == "standby"
             and get(lab, pair.a, "exports/disk/connections") == "1", "its old requests to end")
    assert OLD not in ceph.contents(pair.image)

    pair.b.kill()
    pair.disk.pwrite(NEW, 63 * MIB)
    assert pair.role_of(pair.a) == "serving"
    assert ceph.contents(pair.image).count(NEW) == 34


@pytest.mark.parametrize("breaker", ["takeover", "snapshot", "resize", "operator", "heir too"])
def test_every_break_of_a_lock_fences_for_good(lab, ceph, breaker):
    pair = Pair(lab, ceph)
    pair.disk.pwrite(OLD, 0)
    deposed = ceph.lock_of(pair.image)["address"]
    with pair.mapping.frozen():
        pair.a.freeze()
        if breaker == "snapshot":
            ask(lab, pair.b, "snapshot create", "disk", "s")
        elif breaker == "resize":
            put(lab, pair.b, "exports/disk/resize", "128M")
        elif breaker != "takeover":
            if breaker == "heir too":
                pair.b.kill()
            ceph.break_lock(pair.image)
            if breaker == "heir too":
                pair.b.start()
        if breaker != "takeover":  # No writer has turned to the other gateway yet.
            wait_for(lambda: ceph.years_on_blocklist(deposed) > 5, "a lasting entry")
    pair.disk.pwrite(NEW, 0)
    assert ceph.years_on_blocklist(deposed) > 5


def test_writes_that_the_network_held_back_do_not_land_through_the_old_gateway(lab, ceph):
    pair = Pair(lab, ceph)
    pair.disk.pwrite(bytes(len(OLD)), 0)
    pair.networks[pair.a].hold()
    Pending(pair.disk, OLD).wait()
    assert OLD in pair.networks[pair.a].held
    pair.disk.pwrite(NEW, 0)
    pair.networks[pair.a].release()
    wait_for(lambda: get(lab, pair.a, "exports/disk/connections") == "0", "its session to end")
    assert pair.disk.pread(len(NEW), 0) == NEW


def test_a_move_right_after_a_resize_is_no_shrink(lab, ceph):
    pair = Pair(lab, ceph)
    pair.wait_for_spare()
    with pair.b.frozen():
        put(lab, pair.a, "exports/disk/resize", "128M")
        pair.mapping.wait_for_log("it has grown")
        pair.a.kill()
        write = Pending(pair.disk, NEW)
        assert write.stays_unanswered(0.6)  # Its next attempt is then in line at the other.
    write.wait()


def test_a_stranger_is_refused_and_disturbs_nobody(lab, ceph):
    pair = Pair(lab, ceph, "--session", "rightful")
    pair.disk.pwrite(NEW, 0)
    blocklist = ceph.blocklist()
    for _ in range(3):
        stranger = lab.map("disk", pair.b.uri, wait=False)
        assert stranger.wait() == 1 and "session rightful" in stranger.log
    assert error_of(lab.connect(pair.b.uri_of("nbd")).pwrite, OLD, 0) == errno.EPERM
    assert lab.connect(lab.map("disk", pair.b.uri, "--read-only").uri).pread(len(NEW), 0) == NEW
    assert "stands by" in put(lab, pair.b, "exports/disk/release_claim", "1", status=1).log
    pair.disk.pwrite(NEW, 0)
    assert ceph.blocklist() == blocklist and "resumed" not in pair.mapping.log


def test_a_direct_client_of_one_gateway_keeps_out_the_writers_of_another(lab, ceph):
    image = ceph.new_image()
    a, b = (ceph.gateway(lab, image, "--listen", LISTEN, "--listen", NBD) for _ in range(2))
    writer = lab.connect(a.uri_of("nbd"))
    writer.pwrite(OLD, 0)
    stranger = lab.map("disk", b.uri, wait=False)
    assert stranger.wait() == 1 and "through the gateway on" in stranger.log
    writer.pwrite(OLD, 0)
    a.kill()
    lab.connect(b.uri_of("nbd")).pwrite(NEW, 0)
    assert ceph.contents(image)[:len(NEW)] == NEW


def test_a_mapping_blocks_if_another_has_written_through_the_other_gateway(lab, ceph):
    pair = Pair(lab, ceph, grace="1")
    pair.disk.pwrite(OLD, 0)
    with pair.mapping.frozen():
        pair.a.kill()
        rival = lab.connect(pair.b.uri_of("nbd"))
        wait_for(lambda: error_of(rival.pwrite, NEW, 0) == 0, "the grace period to end")
        rival.shutdown()
        pair.a.start()
    assert error_of(pair.disk.pwrite, OLD, 0) == errno.EIO
    assert "another writer" in pair.mapping.log
    assert ceph.contents(pair.image)[:len(NEW)] == NEW


def test_a_migration_joins_its_source_and_both_move_together(lab, ceph):
    pair = Pair(lab, ceph)
    pair.networks[pair.a].delay = 0.05  # So that the target tries the other gateway first.
    target = lab.map("disk", [pair.b.uri, pair.networks[pair.a].uri], "--migration")
    pair.networks[pair.a].delay = 0
    second = lab.connect(target.uri)
    second.pwrite(NEW, MIB)
    assert pair.role_of(pair.a) == "serving" and "resumed" not in pair.mapping.log
    pair.a.kill()
    pair.disk.pwrite(NEW, 0)
    second.pwrite(NEW, MIB)


def test_the_lock_of_another_ceph_client_is_respected(lab, ceph):
    image = ceph.new_image()
    daemon = ceph.gateway(lab, image)
    other = lab.spawn("rbd", "--conf", ceph.conf, "bench", "--io-type=write", "--io-threads=1",
                      "--io-total=10G", image)
    wait_for(lambda: "exclusive lock" in ceph.run("rbd", "lock", "ls", image).output, "its lock")
    refused = lab.map("disk", daemon.uri, wait=False)
    assert refused.wait() == 1 and "other than farblkd" in refused.log and other.running
    other.stop()
    mapping = lab.map("disk", daemon.uri)
    lab.connect(mapping.uri).pwrite(NEW, 0)
    assert mapping.stop() == 0
    wait_for(lambda: not ceph.run("rbd", "lock", "ls", image).output, "the lock to be free")


def test_a_gateway_that_an_operator_has_blocklisted_recovers(lab, ceph):
    image = ceph.new_image()
    mapping = lab.map("disk", ceph.gateway(lab, image).uri)
    disk = lab.connect(mapping.uri)
    ceph.run("ceph", "osd", "blocklist", "add",
             ceph.run("rbd", "lock", "ls", image).output.split()[-1])
    wait_for(lambda: disk.pwrite(NEW, 0) or "resumed" in mapping.log, "a new term")
    assert ceph.contents(image)[:len(NEW)] == NEW


def test_the_recipe_for_two_gateways(lab, ceph):
    conf, keys = lab.path("conf"), lab.path("keys")
    conf.write_text(f"{ceph.conf.read_text()}[client.farblk]\nkeyring = {keys}\n")
    lab.env["CEPH_CONF"] = str(conf)
    gateways = [lab.daemon() for _ in range(2)]
    prepare, add, map_it = blocks_of("ceph", "Two gateways", {
        "/etc/ceph/ceph.client.farblk.keyring": keys, "allow=192.0.2.2": 'allow=127.0.0.1 $AT',
        "tcp://192.0.2.1": gateways[0].uri, "tcp://192.0.2.3": gateways[1].uri,
        "/run/vm1.sock": lab.dir / "vm1.sock"})
    run_block(lab, prepare)
    for gateway in gateways:
        run_block(lab, add, AT=f"--control={gateway.control}")
    mapping = lab.spawn(FARBLK, *map_it.split()[1:], kind=Server).wait_until_ready()
    for gateway in gateways:
        gateway.kill()
        lab.farblk("bench", "--vhost", mapping.uri, "--seconds", "0.1", "--rw", "randwrite",
                   "--destroy-data")
        gateway.start()


def test_paths_to_different_disks_are_refused(lab):
    first, second = (lab.daemon("--export", f"disk={lab.image()}") for _ in range(2))
    refused = lab.map("disk", [first.uri, second.uri], wait=False)
    assert refused.wait() == 1 and "where 'disk' is another disk" in refused.log

    second.kill()
    mapping = lab.map("disk", [first.uri, second.uri])
    disk = lab.connect(mapping.uri)
    second.start()
    mapping.wait_for_log("is another disk")
    assert "is another disk" in ask(lab, mapping, "status", "--check", status=1).output
    first.kill()
    write = Pending(disk, NEW)
    assert write.stays_unanswered(1)
    first.start()
    write.wait()


def test_a_mapping_leaves_a_gateway_that_is_cut_off_from_ceph(lab):
    home = Network(lab)
    island = Network(lab, home)
    home.connect(island, "storage", "192.0.2")
    home.connect(island, "clients", "198.51.100")
    ceph = Ceph(lab, "192.0.2.1", home.prefix)
    image = ceph.new_image()
    a = lab.daemon("--export", f"disk={ceph.target(image)},allow=198.51.100.1",
                   "--listen", "tcp://198.51.100.2:0", prefix=island.prefix)
    b = ceph.gateway(lab, image, prefix=home.prefix)
    b.kill()
    disk = lab.connect(lab.map("disk", [a.uri, b.uri], prefix=home.prefix).uri)
    disk.pwrite(bytes(len(OLD)), 0)
    b.start()

    home.ip("link set storage arp off")
    home.ip("neighbour flush dev storage")
    disk.pwrite(OLD, 0)
    disk.pwrite(NEW, 0)
    assert "does not answer" in get(lab, a, "exports/disk/problem")
    home.ip("link set storage arp on")
    wait_for(lambda: not get(lab, a, "exports/disk/problem")
             and get(lab, a, "exports/disk/gateway_role") == "standby", "it to find Ceph again")
    b.kill()
    assert disk.pread(len(NEW), 0) == NEW


def test_an_nbd_client_keeps_its_connection_and_its_claim_while_its_gateway_restarts(lab, ceph):
    image, manager = ceph.new_image(), Manager(lab)
    ours = ceph.gateway(lab, image, "--listen", NBD, **manager.options)
    other = ceph.gateway(lab, image)
    disk = lab.connect(ours.uri)
    disk.pwrite(OLD, 0)
    with manager.between_runs(ours):
        write = Pending(disk, NEW, 0)
        rival = lab.map("disk", other.uri, wait=False)
        assert rival.wait() == 1 and "held by another writer" in rival.log
    write.wait()
    manager.restart(ours)
    disk.pwrite(OLD, len(NEW))
    assert disk.pread(len(NEW + OLD), 0) == NEW + OLD


def test_two_gateways_are_two_paths_of_an_nvme_host(lab, ceph):
    image = ceph.new_image()
    first, second = (Served(lab, ceph.target(image), "--claim-grace", "4") for _ in range(2))
    assert first.nqn == second.nqn
    proxy = Proxy(lab, second.uri)
    old = Controller(lab, proxy.uri, second.nqn, keep_alive=600_000)
    host, spare = (one.connect(keep_alive=600_000) for one in (first, second))
    assert host.identify(3) == spare.identify(3)
    proxy.hold()
    old.write(OLD)
    wait_for(lambda: OLD in proxy.held, "the write to be on its way")
    host.write(NEW).check()
    assert (host.is_preferred(), spare.is_preferred()) == (True, False)
    # The ghost is the first write that the other gateway sees, but no cue to take over.
    proxy.release()
    wait_for(old.admin.step, "the question")
    old.vanish()
    assert second.connect(host="nqn.other").write(OLD).wait() == CONFLICT
    assert spare.read(len(NEW)) == NEW and host.write(NEW).wait() == 0

    first.daemon.freeze()
    host.write(OLD)
    spare.write(NEW).check()
    first.daemon.signal(signal.SIGCONT)
    host.admin.wait_until_closed()
    assert spare.read(len(NEW)) == NEW and spare.is_preferred()

    # An idle host keeps its disk: the gateway that is left takes over by itself.
    host = first.connect(keep_alive=600_000)
    second.daemon.kill()
    wait_for(lambda: first.get("gateway_role") == "serving" and host.is_preferred(), "a takeover")
    rival = lab.connect(first.nbd)
    assert error_of(rival.pwrite, OLD, 0) == errno.EPERM
    host.vanish()
    wait_for(lambda: error_of(rival.pwrite, OLD, 0) == 0, "the grace period to end")
    rival.shutdown()
    second.daemon.start()
    assert second.refusal() == FINAL | NOT_ALLOWED
    wait_for(lambda: ask(lab, second.daemon, "export accept", "disk", status=None).status == 0)
    second.connect().write(NEW).check()
