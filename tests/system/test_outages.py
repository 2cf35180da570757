"""Promises 1 and 3: outages are pauses, and a disk's own errors are not outages."""
import errno
import fcntl

import pytest

from harness import KIB, MIB, Pending, error_of, read_at, wait_for
from proxy import Proxy

BLOCK = b"data" * KIB


def behind_a_proxy(lab, *arguments):
    image = lab.image()
    path = Proxy(lab, lab.daemon("--export", f"disk={image}").uri)
    mapping = lab.map("disk", path.uri, *arguments)
    return image, path, mapping, lab.connect(mapping.uri)


def test_fio_verifies_through_ten_daemon_kills(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--threads", "2")
    path = Proxy(lab, daemon.uri)
    job = lab.fio(lab.map("disk", path.uri).uri, "churn", seconds=600)
    for _ in range(10):
        path.wait_for_traffic(3 * MIB)
        daemon.restart()
    path.wait_for_traffic(8 * MIB)
    job.finish()


def test_unflushed_writes_survive_an_orderly_restart_of_either_end(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    mapping = lab.map("disk", daemon.uri)
    for number, program in enumerate([daemon, mapping]):
        lab.connect(mapping.uri).pwrite(BLOCK, number * len(BLOCK))
        assert program.stop() == 0
        program.start()
    assert lab.connect(mapping.uri).pread(2 * len(BLOCK), 0) == 2 * BLOCK


@pytest.mark.parametrize("limit", [[], ["--outage-limit", "forever"]], ids=["default", "forever"])
def test_io_waits_out_an_outage(lab, limit):
    image, path, _, disk = behind_a_proxy(lab, *limit)
    path.cut()
    write = Pending(disk, BLOCK)
    assert write.stays_unanswered(1.5)
    path.heal()
    write.wait()
    assert read_at(image, 0, len(BLOCK)) == BLOCK


@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.blackhole])
def test_io_fails_at_the_outage_limit_and_works_again_after_the_outage(lab, fault):
    image, path, _, disk = behind_a_proxy(lab, "--outage-limit", "1")
    disk.pwrite(bytes(512), 0)
    fault(path)
    assert error_of(disk.pwrite, b"late" * KIB, 0) == errno.EIO
    assert error_of(disk.pread, 512, 0) == errno.EIO

    path.heal()
    wait_for(lambda: error_of(disk.pwrite, BLOCK, 0) == 0, "I/O to work again")
    disk.flush()
    assert read_at(image, 0, len(BLOCK)) == BLOCK


@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.blackhole])
def test_forced_unmap_ends_a_mapping_whose_io_would_wait_forever(lab, fault):
    _, path, mapping, disk = behind_a_proxy(lab, "--outage-limit", "forever")
    fault(path)
    write = Pending(disk, BLOCK)
    lab.farblk("unmap", "disk", "--force", "--control", mapping.control)
    mapping.wait()
    assert error_of(write.wait) != 0


def test_forced_unmap_does_not_wait_for_stuck_storage(lab, storage):
    mapping = lab.map("disk", lab.daemon("--export", f"disk={storage.uri}").uri)
    storage.trap_next("write")
    write = Pending(lab.connect(mapping.uri), BLOCK)
    storage.wait_until_stuck()
    lab.farblk("unmap", "disk", "--force", "--control", mapping.control)
    mapping.wait()
    assert error_of(write.wait) != 0


def test_sigterm_exits_1_if_an_outage_prevents_the_flush(lab):
    _, path, mapping, disk = behind_a_proxy(lab, "--outage-limit", "forever")
    disk.pwrite(BLOCK, 0)
    path.cut()
    assert mapping.stop() == 1


@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
def test_a_disk_error_is_passed_on_and_not_retried(lab, storage, error):
    path = Proxy(lab, lab.daemon("--export", f"disk={storage.uri},on-full=fail").uri)
    disk = lab.connect(lab.map("disk", path.uri).uri)
    storage.fail("write", error)
    before = path.sent
    assert error_of(disk.pwrite, BLOCK, 0) == getattr(errno, error)
    assert (path.sent - before) // len(BLOCK) == 1
    storage.mend("write")
    disk.pwrite(BLOCK, 0)


def test_a_failed_sync_fails_every_later_flush_even_after_a_restart(lab, storage):
    daemon = lab.daemon("--export", f"disk={storage.as_file()},id=fuse")
    disk = lab.connect(lab.map("disk", daemon.uri).uri)
    disk.pwrite(BLOCK, 0)
    storage.fail("flush", "EIO")
    assert error_of(disk.flush) == errno.EIO
    storage.mend("flush")
    assert error_of(disk.flush) == errno.EIO
    daemon.restart()
    assert error_of(disk.flush) == errno.EIO


def test_io_waits_while_a_disk_under_the_search_path_is_still_locked(lab):
    image = lab.image(name="disk")
    daemon = lab.daemon("--search-path", lab.dir)
    disk = lab.connect(lab.map("disk", daemon.uri).uri)
    daemon.kill()
    with image.open("rb") as last_write:
        fcntl.flock(last_write, fcntl.LOCK_EX)
        write = Pending(disk, BLOCK)
        daemon.start().wait_for_log("it is locked")
        assert not write.is_answered()
    write.wait()
    assert read_at(image, 0, len(BLOCK)) == BLOCK


def test_io_in_flight_survives_a_restart_with_smaller_slots(lab):
    image, data = lab.image(), bytes(range(251)) * KIB
    daemon = lab.daemon("--export", f"disk={image}")
    path = Proxy(lab, daemon.uri)
    disk = lab.connect(lab.map("disk", path.uri).uri)
    path.hold()
    write = Pending(disk, data)
    wait_for(lambda: len(path.held) > len(data), "the write to be on its way")
    daemon.argv += ["--max-io-size", "16K"]
    daemon.restart()
    path.heal()
    write.wait()
    assert read_at(image, 0, len(data)) == data


@pytest.mark.parametrize("server_notices", [True, False], ids=["session-lost", "session-kept"])
def test_a_path_that_connects_but_carries_no_data_is_an_outage(lab, server_notices):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    path = Proxy(lab, daemon.uri)
    path.choke_on(BLOCK, server_notices)
    disk = lab.connect(lab.map("disk", path.uri, "--outage-limit", "1").uri)
    assert error_of(disk.pwrite, BLOCK, 0) == errno.EIO
    assert disk.pread(len(BLOCK), 0) == bytes(len(BLOCK))
