"""A session outlives any of its paths, and uses them as its policy says."""
import pytest

from harness import KIB, MIB, Pending, read_at, wait_for
from proxy import Proxy

BLOCK = b"data" * KIB
# On a loaded machine, the default could give up a healthy path and so skew the counts.
PATIENT = ["--path-timeout", "30"]


class TwoPaths:
    def __init__(self, lab, *arguments, target=None, second_query=""):
        self.image = lab.image()
        self.daemon = lab.daemon("--export", f"disk={target or self.image}")
        self.first, self.second = Proxy(lab, self.daemon.uri), Proxy(lab, self.daemon.uri)
        self.mapping = lab.map("disk", [self.first.uri, self.second.uri + second_query], *arguments)
        self.disk = lab.connect(self.mapping.uri)
        for path in self.first, self.second:
            self.mapping.wait_for_path(path.uri)

    def share_of_first(self, writes=40):
        """How many of these writes, made one at a time, go by the first path."""
        before = self.first.sent
        for _ in range(writes):
            self.disk.pwrite(BLOCK, 0)
        return (self.first.sent - before) // len(BLOCK)


def test_round_robin_takes_the_paths_in_turn(lab):
    assert TwoPaths(lab, "--policy", "round-robin", *PATIENT).share_of_first(40) == 20


def test_by_default_a_busy_path_is_avoided(lab, storage):
    paths = TwoPaths(lab, *PATIENT, target=storage.uri)
    before = paths.first.sent
    storage.trap_next("write")
    stuck = Pending(paths.disk, BLOCK, MIB)
    storage.wait_until_stuck()
    first_is_busy = paths.first.sent - before >= len(BLOCK)
    assert paths.share_of_first(10) == (0 if first_is_busy else 10)
    storage.let_go()
    stuck.wait()


def test_min_latency_follows_the_quicker_path(lab):
    paths = TwoPaths(lab, "--policy", "min-latency")
    paths.first.delay = 0.1
    wait_for(lambda: paths.share_of_first(5) == 0, "the second path to be preferred")
    paths.first.delay, paths.second.delay = 0, 0.1
    wait_for(lambda: paths.share_of_first(5) == 5, "the first path to be preferred")


def test_a_standby_path_is_used_only_while_the_other_is_down(lab):
    paths = TwoPaths(lab, "--policy", "round-robin", *PATIENT, second_query="?standby")
    assert paths.share_of_first(20) == 20
    paths.first.cut()
    assert paths.share_of_first(20) == 0
    paths.first.heal()
    wait_for(lambda: paths.share_of_first(20) == 20, "the return to the first path")


def test_a_mapping_starts_on_one_path_and_keeps_trying_the_other(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    late = Proxy(lab, daemon.uri)
    late.blackhole()
    disk = lab.connect(lab.map("disk", [late.uri, daemon.uri], "--policy", "round-robin").uri)
    disk.pwrite(BLOCK, 0)
    late.heal()
    wait_for(lambda: disk.pwrite(BLOCK, 0) or late.sent > 10 * len(BLOCK), "the late path's use")


@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.blackhole])
def test_failover_with_every_slot_in_flight(lab, fault):
    image, slots = lab.image(), 16
    daemon = lab.daemon("--export", f"disk={image}", "--queue-depth", str(slots))
    first, second = Proxy(lab, daemon.uri), Proxy(lab, daemon.uri)
    second.cut()
    mapping = lab.map("disk", [first.uri, second.uri], "--reconnect-delay", "0.05")
    disk = lab.connect(mapping.uri)
    disk.pwrite(BLOCK, 0)

    first.hold()
    blocks = [bytes([number + 1]) * len(BLOCK) for number in range(3 * slots)]
    writes = [Pending(disk, block, number * len(BLOCK)) for number, block in enumerate(blocks)]
    # A few slots may be kept for control traffic.
    wait_for(lambda: len(first.held) >= (slots - 4) * len(BLOCK), "a full queue")
    second.heal()
    mapping.wait_for_path(second.uri)
    fault(first)
    for write in writes:
        write.wait()
    assert read_at(image, 0, len(blocks) * len(BLOCK)) == b"".join(blocks)


def test_fio_verifies_while_the_paths_fail_in_turn(lab):
    paths = TwoPaths(lab)
    job = lab.fio(paths.mapping.uri, "churn", seconds=600)
    for fault in Proxy.cut, Proxy.blackhole:
        for victim, survivor in (paths.first, paths.second), (paths.second, paths.first):
            victim.wait_for_traffic(MIB)
            fault(victim)
            survivor.wait_for_traffic(8 * MIB)  # More than fio writes without checking.
            victim.heal()
    job.finish()


def test_a_slow_sync_starts_no_failover(lab, storage):
    paths = TwoPaths(lab, "--outage-limit", "1", target=storage.uri)
    paths.disk.pwrite(BLOCK, 0)
    storage.trap_next("flush")
    flush = Pending(paths.disk)
    storage.wait_until_stuck()
    assert flush.stays_unanswered(4)  # Over three times the silence that ends a path.
    storage.let_go()
    flush.wait()
    assert paths.first.connections == paths.second.connections == 1
