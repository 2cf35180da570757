"""A power cut at the server is a pause: the mapping sends its unflushed writes again."""
import errno
import json
import random

import nbd
import pytest

from daemon_tools import NBD, ask, get, listed, put, scrape
from harness import FARBLK, KIB, LISTEN, MIB, Pending, error_of, read_at, wait_for
from state_files import pretend_reboot

OLD, NEW = b"old." * KIB, b"new!" * KIB
NO_IDLE_FLUSH = "--idle-flush", "0"


class Site:
    def __init__(self, lab, *arguments, export="", target=None):
        self.lab, self.image = lab, lab.image(4 * MIB)
        self.daemon = lab.daemon("--export", f"disk={target or self.image}{export}",
                                 "--listen", LISTEN, "--listen", NBD)
        self.mapping = lab.map("disk", self.daemon.uri, *arguments)
        self.disk = lab.connect(self.mapping.uri)

    def cut_power(self, surviving=bytes(4 * MIB)):
        self.daemon.kill()
        with self.image.open("r+b") as file:
            file.write(surviving)
        pretend_reboot(self.daemon)
        self.daemon.start()

    def state(self):
        return json.loads(ask(self.lab, self.mapping, "status", "--json").output)["mappings"][0]

    def wait_until_it_can_replay(self):
        wait_for(lambda: "its migration is over" in self.daemon.log
                 or "has begun" not in self.daemon.log)
        wait_for(lambda: (self.state()["status"], self.state()["replay"]) == ("open", "ready"))

    def expect_block(self, reason):
        assert error_of(self.disk.pread, 512, 0) == errno.EIO
        assert reason in self.state()["problem"] and self.state()["status"] == "blocked"
        assert self.image.read_bytes() == bytes(4 * MIB)


@pytest.mark.parametrize("queues", ["1", "3"])
def test_the_disk_is_as_it_was_answered_after_each_cut(lab, queues):
    seed = random.randrange(1 << 32)
    print("seed", seed)
    chance, expected = random.Random(seed), bytearray(4 * MIB)
    site = Site(lab, "--queues", queues, *NO_IDLE_FLUSH)
    handles = [site.disk, lab.connect(site.mapping.uri), lab.connect(site.mapping.uri)]
    for cuts in range(1, 4):
        surviving = bytearray(expected)
        for step in range(60):
            length = chance.randint(1, chance.choice([100, 8 * KIB, 400 * KIB]))
            offset, disk = chance.randrange(MIB), chance.choice(handles)
            is_durable = step > 0 and chance.random() < 0.2
            if chance.random() < 0.2:
                data = bytes(length)
                disk.zero(length, offset, int(is_durable))  # 1 is NBD's flag for FUA.
            else:
                data = chance.randbytes(length)
                disk.pwrite(data, offset, int(is_durable))
            expected[offset:offset + length] = data
            if is_durable and (length > 128 * KIB or not any(data)):
                surviving[:] = expected  # The mapping makes these durable with a flush.
            elif is_durable:
                surviving[offset:offset + length] = data
        handles[-1].pwrite(NEW, 2 * MIB)
        expected[2 * MIB:2 * MIB + len(NEW)] = NEW
        assert site.state()["replay"] == "ready"
        site.cut_power(surviving)
        assert site.disk.pread(4 * MIB, 0) == expected
        assert site.image.read_bytes() == expected
        assert (site.state()["replays"], site.state()["unflushed_bytes"]) == (cuts, 0)


def test_an_idle_mapping_flushes_by_itself(lab):
    site = Site(lab, "--replay-memory", "0")
    site.disk.pwrite(NEW, 0)
    wait_for(lambda: site.state()["unflushed_bytes"] == 0, "the flush")
    site.cut_power(NEW)
    assert site.disk.pread(len(NEW), 0) == NEW
    assert (site.state()["replay"], site.state()["replays"]) == ("off", 0)


@pytest.mark.parametrize("is_cleared", [False, True])
def test_the_failure_of_an_idle_flush_reaches_the_application(lab, storage, is_cleared):
    site = Site(lab, "--queues", "2", target=storage.uri)
    other_queue = lab.connect(site.mapping.uri)
    storage.fail("flush", "EIO")
    site.disk.pwrite(NEW, 0)
    wait_for(lambda: site.state()["status"] == "failing", "the flush to fail")
    storage.mend("flush")
    if is_cleared:
        put(lab, site.daemon, "exports/disk/clear_sync_error", "1")
    assert error_of(other_queue.flush) == errno.EIO
    assert error_of(site.disk.flush) == (0 if is_cleared else errno.EIO)


def test_the_failure_of_an_idle_flush_outlasts_a_restart_of_the_mapping(lab, storage):
    site = Site(lab, target=storage.uri)
    storage.fail("flush", "EIO")
    site.disk.pwrite(NEW, 0)
    evidence, = lab.dir.glob("client*/*.evidence")
    wait_for(lambda: "flush-error" in evidence.read_text(), "the flush to fail")
    site.mapping.kill()
    storage.mend("flush")
    put(lab, site.daemon, "exports/disk/clear_sync_error", "1")
    disk = lab.connect(site.mapping.start().uri)
    assert [error_of(disk.flush), error_of(disk.flush)] == [errno.EIO, 0]


def test_a_full_store_exposes_the_mapping_until_its_next_flush(lab, storage):
    site = Site(lab, "--replay-memory", "64K", "--metrics", "127.0.0.1:0",
                target=storage.as_file())
    storage.trap_next("flush")
    site.disk.pwrite(bytes(MIB), 0)
    storage.wait_until_stuck()
    assert site.state()["replay"] == "exposed"
    assert "exposed" in ask(lab, site.mapping, "status").output
    assert [value for name, value in scrape(site.mapping).items() if "exposed" in name] == ["1"]
    storage.let_go()
    wait_for(lambda: site.state()["replay"] == "ready", "the flush")


def test_a_store_that_has_overflowed_is_not_replayed(lab):
    site = Site(lab, "--replay-memory", "64K", *NO_IDLE_FLUSH)
    site.disk.pwrite(NEW * 256, 0)
    site.cut_power()
    site.expect_block("may be lost")
    lab.farblk("resume", "--all", "--control", site.mapping.control)
    site.disk.pwrite(NEW, MIB)
    site.cut_power()
    assert site.disk.pread(2 * MIB, 0) == (bytes(MIB) + NEW).ljust(2 * MIB, b"\0")


def test_what_the_operator_has_given_up_is_never_replayed(lab):
    site = Site(lab, *NO_IDLE_FLUSH)
    site.disk.pwrite(OLD, 0)
    put(lab, site.daemon, "exports/disk/release_claim", "1")
    assert error_of(site.disk.pread, 512, 0) == errno.EIO
    lab.farblk("resume", "disk", "--control", site.mapping.control)
    site.disk.pwrite(NEW, MIB)
    site.cut_power()
    assert site.disk.pread(len(NEW), MIB) == NEW and site.disk.pread(512, 0) == bytes(512)


@pytest.mark.parametrize("arguments, export", [(["--replay-memory", "0"], ""), ([], ",shared")])
def test_it_blocks_where_replay_is_off(lab, arguments, export):
    site = Site(lab, *arguments, *NO_IDLE_FLUSH, export=export)
    site.disk.pwrite(OLD, 0)
    assert site.state()["replay"] == "off"
    site.cut_power()
    site.expect_block("may be lost")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("ends_with_fua", [False, True])
def test_a_replay_does_not_bury_the_writes_of_a_partner(lab, ends_with_fua, restarts):
    site = Site(lab, *NO_IDLE_FLUSH)
    site.disk.pwrite(OLD, 0)
    if ends_with_fua:
        site.disk.pwrite(bytes(256 * KIB), MIB, nbd.CMD_FLAG_FUA)
    target = lab.map("disk", site.daemon.uri, "--migration")
    lab.connect(target.uri).pwrite(NEW, 0)
    assert target.stop() == 0
    if restarts:
        site.daemon.restart()
        site.disk.pread(512, 0)
    site.wait_until_it_can_replay()
    site.disk.pwrite(OLD, 2 * MIB)
    site.cut_power(NEW.ljust(4 * MIB, b"\0"))
    assert site.disk.pread(len(NEW), 0) == NEW and site.disk.pread(len(OLD), 2 * MIB) == OLD


def test_no_write_of_a_migration_stays_in_the_cache(lab, storage):
    site = Site(lab, *NO_IDLE_FLUSH, target=storage.as_file())
    site.disk.pwrite(OLD, 0)
    target = lab.connect(lab.map("disk", site.daemon.uri, "--migration", *NO_IDLE_FLUSH).uri)
    for disk in site.disk, target:
        storage.trap_next("flush")
        write = Pending(disk, NEW, MIB)
        storage.wait_until_stuck()
        assert not write.is_answered()
        storage.let_go()
        write.wait()
    site.cut_power()
    assert target.pread(len(OLD), 0) == OLD and target.pread(len(NEW), MIB) == NEW


@pytest.mark.parametrize("leaver", ["source", "target"])
def test_the_writer_that_a_migration_leaves_replays_without_a_restart(lab, leaver):
    site = Site(lab, *NO_IDLE_FLUSH)
    site.disk.pwrite(OLD, 0)
    gone = lab.map("disk", site.daemon.uri, "--migration", *NO_IDLE_FLUSH)
    if leaver == "source":
        gone, site.mapping = site.mapping, gone
        site.disk = lab.connect(site.mapping.uri)
    ask(lab, gone, "unmap", "--force", "disk")
    site.wait_until_it_can_replay()
    site.disk.pwrite(NEW, MIB)
    site.cut_power(OLD.ljust(4 * MIB, b"\0"))
    assert site.disk.pread(len(NEW), MIB) == NEW and site.state()["replays"] == 1


def test_a_target_does_not_join_over_the_lost_writes_of_its_source(lab):
    site = Site(lab, *NO_IDLE_FLUSH)
    site.disk.pwrite(OLD, 0)
    with site.mapping.frozen():
        site.cut_power()
        target = lab.map("disk", site.daemon.uri, "--migration", wait=False)
        assert target.wait() == 1 and "lost writes" in target.log


def test_a_freeze_and_readers_wait_for_the_replay(lab):
    site = Site(lab, *NO_IDLE_FLUSH)
    site.disk.pwrite(NEW, 0)
    with site.mapping.frozen():
        site.cut_power()
        waiters = [lab.spawn(FARBLK, "freeze", "--control", site.daemon.control, "disk", "--",
                             "cp", site.image, "frozen"),
                   lab.spawn("nbdcopy", site.daemon.uri_of("nbd"), "copied")]
        reader = lab.map("disk", site.daemon.uri, "--read-only", wait=False)
        reader.wait_for_log("has yet to send its writes again")
    assert [waiter.wait() for waiter in waiters] == [0, 0]
    assert [read_at(lab.dir / name, 0, len(NEW)) for name in ("frozen", "copied")] == [NEW, NEW]
    assert lab.connect(reader.wait_until_ready().uri).pread(len(NEW), 0) == NEW


def test_a_freeze_is_refused_until_lost_writes_are_given_up(lab):
    site = Site(lab, *NO_IDLE_FLUSH)
    site.disk.pwrite(NEW, 0)
    site.mapping.kill()
    site.daemon.argv += ["--claim-grace", "0.1"]
    site.cut_power()
    freeze = "freeze", "disk", "--", "true"
    assert "may lack answered writes" in ask(lab, site.daemon, *freeze, status=1).log
    put(lab, site.daemon, "exports/disk/release_claim", "1")
    ask(lab, site.daemon, *freeze)


def test_no_migration_joins_during_a_replay(lab, storage):
    site = Site(lab, *NO_IDLE_FLUSH, target=storage.as_file())
    site.disk.pwrite(NEW, 0)
    site.daemon.kill()
    storage.trap_next("flush")
    pretend_reboot(site.daemon)
    site.daemon.start()
    storage.wait_until_stuck()
    target = lab.map("disk", site.daemon.uri, "--migration", wait=False)
    assert target.wait() == 1 and "sending lost writes again" in target.log
    storage.let_go()
    site.disk.flush()
    target.start()


def test_the_successor_of_a_crashed_mapping_has_nothing_to_replay(lab):
    site = Site(lab, *NO_IDLE_FLUSH)
    site.disk.pwrite(OLD, 0)
    site.mapping.kill()
    site.cut_power()
    site.disk = lab.connect(site.mapping.start().uri)
    site.expect_block("may be lost")


def test_an_upstream_is_not_replayed_to(lab, storage):
    site = Site(lab, *NO_IDLE_FLUSH, target=storage.uri)
    site.disk.pwrite(OLD, 0)
    site.daemon.restart()
    site.expect_block("upstream")


def test_resume_tries_a_failed_replay_again(lab, storage):
    site = Site(lab, *NO_IDLE_FLUSH, target=storage.as_file())
    site.disk.pwrite(NEW, 0)
    storage.fail("write", "EIO")
    site.cut_power()
    site.expect_block("sending them again has failed")
    storage.image.write_bytes(bytes(4 * MIB))
    storage.mend("write")
    put(lab, site.daemon, "exports/disk/clear_sync_error", "1")
    ask(lab, site.mapping, "resume", "disk")
    assert read_at(storage.image, 0, len(NEW)) == NEW


@pytest.mark.parametrize("export", ["", ",on-full=fail"])
def test_a_replay_waits_for_room(lab, storage, export):
    site = Site(lab, *NO_IDLE_FLUSH, target=storage.as_file(), export=export)
    site.disk.pwrite(NEW * 64, 0)
    storage.fail("write", "ENOSPC")
    storage.image.write_bytes(bytes(4 * MIB))
    site.cut_power()
    wait_for(lambda: "no room for them" in site.state()["problem"], "the replay to wait")
    storage.mend("write")
    assert site.disk.pread(64 * len(NEW), 0) == NEW * 64


def test_a_replay_is_not_charged_to_the_limit_again(lab):
    site = Site(lab, *NO_IDLE_FLUSH, "--outage-limit", "20")
    for block in range(0, 400, 2):
        site.disk.pwrite(NEW, block * len(NEW))
    site.daemon.argv[site.daemon.argv.index("--export") + 1] += ",iops=1"
    site.cut_power()
    assert site.disk.pread(len(NEW), 398 * len(NEW)) == NEW
    assert int(get(lab, site.daemon, "exports/disk/stats/limit_delayed_requests")) <= 1


def test_sync_makes_each_answer_durable_and_needs_no_copy(lab, storage):
    site = Site(lab, *NO_IDLE_FLUSH, target=storage.as_file(), export=",sync")
    assert "sync" in listed(lab, site.daemon, "export")["disk"]["options"]
    site.disk.pwrite(NEW, 0)
    assert read_at(storage.image, 0, len(NEW)) == NEW
    assert (site.state()["replay"], site.state()["unflushed_bytes"]) == ("needless", 0)
    site.mapping.kill()
    site.cut_power()
    disk = lab.connect(site.mapping.start().uri)
    assert disk.pread(len(NEW), 0) == NEW
    storage.fail("flush", "EIO")
    assert error_of(disk.pwrite, OLD, 0) == errno.EIO


def test_a_mapping_notices_that_sync_was_taken_away(lab):
    site = Site(lab, *NO_IDLE_FLUSH, export=",sync")
    site.daemon.argv[site.daemon.argv.index("--export") + 1] = f"disk={site.image}"
    site.daemon.restart()
    site.disk.pwrite(NEW, 0)
    site.cut_power()
    assert site.disk.pread(len(NEW), 0) == NEW


@pytest.mark.parametrize("option, value, words", [
    ("--replay-memory", "64", "write a unit"), ("--replay-memory", "1T", "expected"),
    ("--idle-flush", "soon", "expected")])
def test_bad_values_are_explained(lab, option, value, words):
    run = lab.run(FARBLK, "map", "disk", "--path", "tcp://127.0.0.1:1", "--device", "auto",
                  option, value, status=2)
    assert option[2:] in run.log and words in run.log
