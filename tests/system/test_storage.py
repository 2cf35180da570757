"""Disks as they really are, through a mapping and on the daemon's own NBD listener."""
import fcntl
import json
import os
import signal
import subprocess

import nbd
import pytest

from daemon_tools import NBD, both_ways, error_of, get, put, serve
from faulty_storage import FaultyStorage
from harness import GIB, KIB, MIB, read_at, wait_for

TIB = 1 << 40


@both_ways
def test_a_sparse_file_of_8_tib(lab, way):
    image = lab.image(8 * TIB)
    _, uri = serve(lab, way, image)
    disk = lab.connect(uri)
    assert disk.get_size() == 8 * TIB
    places = [4 * GIB, 2 * TIB, 8 * TIB - 512]
    for number, offset in enumerate(places, 1):
        disk.pwrite(bytes([number]) * 512, offset)
    extents = json.loads(lab.run("nbdinfo", "--map", "--json", uri).output)
    assert [e["offset"] for e in extents if e["type"] == 0] == [4 * GIB, 2 * TIB, 8 * TIB - 4096]
    assert [read_at(image, offset, 512) for offset in places] == [
        bytes([number]) * 512 for number in (1, 2, 3)]


@both_ways
def test_nbdcopy_keeps_a_file_sparse(lab, way):
    size = 256 * GIB  # Its time grows with the size, however little there is to copy.
    _, uri = serve(lab, way, lab.image(size))
    lab.connect(uri).pwrite(b"end", size - 3)
    copy = lab.path("copy")
    lab.run("nbdcopy", uri, copy)
    assert read_at(copy, size - 3, 4) == b"end" and copy.stat().st_blocks * 512 < MIB


@both_ways
def test_trimming_8_tib_stalls_no_other_export(lab, way):
    image = lab.image(8 * TIB)
    daemon, uri = serve(lab, way, image, "--threads", "1", "--export", f"other={lab.image()}")
    disk, other = lab.connect(uri), lab.connect(daemon.uri_of("nbd") + "/other")
    disk.pwrite(b"x" * MIB, 7 * TIB)
    trims = [disk.aio_trim(2 * GIB, offset) for offset in range(0, 8 * TIB, 2 * GIB)]
    while disk.aio_in_flight():
        other.pwrite(b"y" * 512, 0, nbd.CMD_FLAG_FUA if disk.aio_in_flight() % 64 == 0 else 0)
        disk.poll(-1)
    assert all(disk.aio_command_completed(trim) for trim in trims)
    assert image.stat().st_blocks * 512 < 64 * KIB


@both_ways
def test_a_file_of_1000001_bytes_is_served_whole(lab, way):
    image, data = lab.path("odd"), os.urandom(1_000_001)
    image.write_bytes(data)
    daemon, uri = serve(lab, way, image)
    disk = lab.connect(uri)
    assert disk.get_size() == len(data) and disk.pread(len(data), 0) == data
    disk.pwrite(b"end", len(data) - 3)
    assert image.read_bytes() == data[:-3] + b"end"
    daemon.wait_for_log("not a multiple of 512.* last 65")


def test_direct_refuses_a_size_that_it_would_have_to_round(lab):
    daemon = lab.daemon("--export", f"disk={lab.image(1_000_001)},direct", wait=False)
    assert daemon.wait() == 1 and "1000001 bytes is not a multiple of" in daemon.log


@pytest.mark.parametrize("how", ["truncate", "attribute"])
def test_a_grown_export_reaches_its_mapping(lab, how):
    image = lab.image(4 * MIB)
    daemon, uri = serve(lab, "mapping", image)
    if how == "truncate":
        os.truncate(image, 8 * MIB)
    else:
        put(lab, daemon, "exports/disk/resize", "8M")
    wait_for(lambda: lab.connect(uri).get_size() == 8 * MIB, "the new size")
    lab.connect(uri).pwrite(b"new", 8 * MIB - 3)
    assert read_at(image, 8 * MIB - 3, 3) == b"new"
    assert "shrinking" in put(lab, daemon, "exports/disk/resize", "1M", status=1).log
    assert get(lab, daemon, "exports/disk/size_bytes") == str(8 * MIB)


def test_qemu_and_the_daemon_keep_each_other_out(lab):
    image, ready = lab.image(), lab.path("pid")
    qemu = lab.spawn("qemu-nbd", "-f", "raw", "-k", lab.path("socket"), "--pid-file", ready, image)
    wait_for(ready.exists, "qemu-nbd to start")
    refused = lab.daemon("--export", f"disk={image}", wait=False)
    assert refused.wait() == 1 and "qemu" in refused.log
    qemu.stop()
    lab.daemon("--export", f"disk={image}")
    assert "lock" in lab.run("qemu-io", "-f", "raw", "-c", "write 0 512", image, status=1).log


def test_a_second_daemon_on_the_same_file_is_told_who_has_it(lab):
    image = lab.image()
    first = lab.daemon("--export", f"disk={image}")
    second = lab.daemon("--export", f"disk={image}", wait=False)
    assert second.wait() == 1 and f"another farblkd (process {first.pid})" in second.log


def test_a_start_waits_for_a_lock_that_was_left_behind(lab):
    with lab.image().open() as image:
        fcntl.flock(image, fcntl.LOCK_EX)
        daemon = lab.daemon("--export", f"disk={image.name}", wait=False)
        daemon.wait_for_log("waiting for the lock")
        assert daemon.output == ""
    daemon.wait_until_ready()


def test_a_slow_start_does_not_use_up_the_grace_period(lab):
    with lab.image().open() as image:
        daemon = lab.daemon("--export", f"disk={image.name}", "--claim-grace", "3")
        mapping = lab.map("disk", daemon.uri, "--session", "s1")
        mapping.freeze()
        daemon.kill()
        fcntl.flock(image, fcntl.LOCK_EX)
        daemon.start(wait=False)
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.wait(3.5)
    assert get(lab, daemon.wait_until_ready(), "exports/disk/claims/s1/state") == "grace"


def test_a_start_waits_for_a_killed_daemon_that_still_writes(lab):
    storage = FaultyStorage(lab)
    arguments = ["--export", f"disk={storage.as_file()},id=x", "--control", lab.path("control"),
                 "--listen", f"nbd+unix:///?socket={lab.dir}/nbd"]
    first = lab.daemon(*arguments)
    disk = lab.connect(first.uri)
    storage.trap_next("write")
    disk.aio_pwrite(b"x" * 4096, 0)
    storage.wait_until_stuck()
    first.signal(signal.SIGKILL)
    second = lab.daemon(*arguments, wait=False)
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(2)  # Longer than it gives a holder that is alive.
    assert second.output == ""
    storage.let_go()
    assert lab.connect(second.wait_until_ready().uri).pread(1, 0) == b"x"


def test_a_released_claim_stops_the_direct_writer_for_good(lab):
    daemon, uri = serve(lab, "direct", lab.image())
    old, sibling = lab.connect(uri), lab.connect(uri)
    old.pwrite(b"old", 0)
    assert get(lab, daemon, "exports/disk/claims/nbd/address") == "127.0.0.1"
    put(lab, daemon, "exports/disk/release_claim", "1")
    wait_for(lambda: error_of(old.pwrite, b"old", 0) == "EPERM", "the eviction")
    new = lab.connect(uri)
    new.pwrite(b"new", 0)
    assert error_of(old.pwrite, b"old", 0) == error_of(sibling.pwrite, b"old", 0) == "EPERM"
    assert old.pread(3, 0) == b"new"


def test_sigterm_exits_0_with_clients_attached(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", "--listen", NBD)
    disk = lab.connect(daemon.uri)
    disk.pwrite(b"last", 0)
    assert daemon.stop() == 0
    assert read_at(image, 0, 4) == b"last" and not os.path.exists(daemon.control)


def test_qemu_sees_that_the_image_is_being_written(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    convert = ["qemu-img", "convert", "-f", "raw", image, lab.path("copy")]
    assert "lock" in lab.run(*convert, status=1).log
    daemon.stop()
    lab.daemon("--export", f"disk={image},ro")
    lab.run(*convert)


@both_ways
def test_requests_of_64_mib_are_served_though_32_are_advertised(lab, way):
    disk, data = lab.connect(serve(lab, way, lab.image(65 * MIB))[1], strict=False), os.urandom(MIB)
    assert disk.get_block_size(nbd.SIZE_MAXIMUM) == 32 * MIB
    disk.pwrite(data * 64, 512)
    assert disk.pread(64 * MIB, 512) == data * 64


def test_large_reads_whose_pages_arrive_bit_by_bit_all_end(lab):
    """Each batch of pages wakes a read once more, and Linux runs only 20 such steps at a time."""
    image, folder, ready = lab.image(64 * MIB), lab.path("mount"), lab.path("ready")
    folder.mkdir()
    lab.spawn("nbdfuse", "-P", ready, folder / "disk", "--command", "nbdkit", "-s", "file", image)
    lab.defer(lambda: subprocess.run(["fusermount3", "-quz", folder]))
    wait_for(ready.exists, "nbdfuse to start")
    daemon = lab.daemon("--export", f"disk={folder}/disk,id=x", "--listen", "nbd://127.0.0.1:0")
    disk = lab.connect(daemon.uri_of("nbd") + "/disk")
    for first in range(0, 64, 16):
        reads = [disk.aio_pread(nbd.Buffer(MIB), (first + i) * MIB) for i in range(16)]
        wait_for(lambda: disk.poll(10) >= 0 and disk.aio_in_flight() == 0, "the reads")
        assert all(map(disk.aio_command_completed, reads))
