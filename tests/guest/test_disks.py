"""Disks that need the guest: over RDMA, real devices, filesystems that are full or lack holes."""
import fcntl
import os
import subprocess

import nbd
import pytest

from daemon_tools import both_ways, error_of, get, serve
from harness import FARBLKD, KIB, MIB, read_at, wait_for
from local_disks import image_in, lasting_image, loop_device, mount


@both_ways
def test_a_device_with_4k_sectors_and_direct(lab, way):
    image = lab.image(8 * MIB)
    _, uri = serve(lab, way, loop_device(lab, image, "--sector-size", "4096") + ",direct")
    disk = lab.connect(uri, strict=False)
    assert disk.get_block_size(nbd.SIZE_MINIMUM) == 4096
    assert error_of(disk.pwrite, b"x" * 512, 512) == "EINVAL"
    disk.pwrite(b"y" * MIB, 0)
    disk.zero(8 * KIB, 4 * KIB)
    disk.trim(MIB - 16 * KIB, 16 * KIB)
    disk.flush()
    expected = b"y" * 4 * KIB + bytes(8 * KIB) + b"y" * 4 * KIB
    assert disk.pread(16 * KIB, 0) == read_at(image, 0, 16 * KIB) == expected
    assert image.stat().st_blocks * 512 < MIB / 2


@both_ways
def test_a_cached_device_takes_any_alignment_and_grows(lab, way):
    image = lab.image(8 * MIB)
    device = loop_device(lab, image, "--sector-size", "4096")
    _, uri = serve(lab, way, device)
    disk, expected = lab.connect(uri), bytearray(os.urandom(64 * KIB))
    for offset in range(0, len(expected), 512):
        disk.aio_pwrite(bytes(expected[offset:offset + 512]), offset)
    while disk.aio_in_flight():
        disk.poll(-1)
    for offset, length, flags in (100, 20_000, 0), (30_001, 9_000, nbd.CMD_FLAG_NO_HOLE):
        disk.zero(length, offset, flags)
        expected[offset:offset + length] = bytes(length)
    disk.flush()
    assert read_at(image, 0, len(expected)) == expected
    os.truncate(image, 16 * MIB)
    lab.run("losetup", "--set-capacity", device)
    wait_for(lambda: lab.connect(uri).get_size() == 16 * MIB, "the new size")


@both_ways
def test_on_full_fail_fails_writes_until_there_is_space(lab, way):
    folder = mount(lab, "-t", "tmpfs", "-o", "size=2M", "none")
    (folder / "ballast").write_bytes(b"b" * MIB)
    disk = lab.connect(serve(lab, way, f"{image_in(folder, 8 * MIB)},on-full=fail")[1])
    disk.pwrite(b"x" * 768 * KIB, 0)
    assert error_of(disk.pwrite, b"y" * MIB, 4 * MIB) == "ENOSPC"
    assert disk.pread(512, 0) == b"x" * 512
    (folder / "ballast").unlink()
    disk.pwrite(b"y" * MIB, 4 * MIB, nbd.CMD_FLAG_FUA)
    assert disk.pread(MIB, 4 * MIB) == b"y" * MIB


@both_ways
def test_zeroing_works_without_holes(lab, way):
    image = image_in(mount(lab, "-t", "ramfs", "none"), 4 * MIB)
    disk = lab.connect(serve(lab, way, image)[1])
    disk.pwrite(b"x" * 2 * MIB, 0)
    assert error_of(disk.zero, MIB, 0, nbd.CMD_FLAG_FAST_ZERO) in ("ENOTSUP", "EOPNOTSUPP")
    disk.trim(MIB, 3 * MIB)
    disk.zero(2 * MIB - 2, 1)
    assert read_at(image, 0, 2 * MIB) == b"x" + bytes(2 * MIB - 2) + b"x"


def test_a_mounted_device_is_exported_only_for_reading(lab):
    device = loop_device(lab, lab.image(8 * MIB))
    lab.run("mkfs.ext4", "-q", device)
    mount(lab, device)
    refused = lab.daemon("--export", f"disk={device}", wait=False)
    assert refused.wait() == 1 and "mounted" in refused.log
    assert lab.connect(serve(lab, "direct", f"{device},ro")[1]).pread(2, 1080) == b"\x53\xef"


@pytest.mark.parametrize("kind", ["loop", "dm"])
def test_a_device_keeps_its_id_across_a_kill(lab, kind):
    image = lasting_image(lab, 8 * MIB)
    device, expected = loop_device(lab, image), f"loop:file:{image.stat().st_ino}:"
    if kind == "dm":
        lab.run("modprobe", "dm-mod")
        lab.run("dmsetup", "create", "farblk-id", "--uuid", "TEST-1", "--noudevsync",
                "--table", f"0 8192 linear {device} 0")
        lab.defer(lambda: subprocess.run(["dmsetup", "remove", "--noudevsync", "--deferred",
                                          "farblk-id"]))
        name = lab.run("dmsetup", "info", "-c", "--noheadings", "-o", "blkdevname", "farblk-id")
        device, expected = "/dev/" + name.output.strip(), "device:TEST-1"
    daemon, uri = serve(lab, "mapping", device)
    disk = lab.connect(uri)
    disk.pwrite(b"x", 0)
    daemon.restart()
    assert disk.pread(1, 0) == b"x"
    assert get(lab, daemon, "exports/disk/disk_id").startswith(expected)


def refusal_of(lab, target):
    daemon = lab.daemon("--export", f"disk={target}", wait=False)
    wait_for(lambda: daemon.uris or not daemon.running, "an answer")
    assert daemon.status == 1
    return daemon.log


def test_a_loop_mounted_image_is_exported_only_for_reading(lab):
    image = lab.image(8 * MIB)
    lab.run("mkfs.ext4", "-q", image)
    device = loop_device(lab, image)
    folder = mount(lab, device)
    link = lab.path("link")
    os.link(image, link)
    assert f"{device} is mounted on {folder}" in refusal_of(lab, link)
    assert device in lab.run(FARBLKD, "--check", "--export", f"disk={image}", status=1).log
    assert f"{device} is mounted" in refusal_of(lab, loop_device(lab, image))
    image.unlink()  # The kernel now knows it by a name that leads nowhere.
    assert "loop device" in refusal_of(lab, link)
    assert lab.connect(serve(lab, "direct", f"{link},ro")[1]).pread(2, 1080) == b"\x53\xef"


def test_a_device_beneath_a_loop_device_is_refused_but_its_neighbour_is_not(lab):
    image = lab.image(8 * MIB)
    first = loop_device(lab, image, "--sizelimit", 4 * MIB)
    second = loop_device(lab, image, "--offset", 4 * MIB)
    assert loop_device(lab, first) in refusal_of(lab, first)
    lab.connect(serve(lab, "direct", second)[1]).pwrite(b"x", 0)


def test_a_loop_device_on_a_live_export_is_a_problem(lab):
    image = lab.image(8 * MIB)
    daemon, _ = serve(lab, "direct", image)
    device = loop_device(lab, image)
    assert device in get(lab, daemon, "exports/disk/problem")
    daemon.wait_for_log(f"error: export disk: .*{device}")
    assert "locked by a farblkd" in refusal_of(lab, device)


def test_udev_may_look_at_an_exported_device(lab):
    device = loop_device(lab, lab.image(8 * MIB))
    first, _ = serve(lab, "direct", device)
    with open(device) as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # udev skips the device if this fails.
    assert f"another farblkd (process {first.pid})" in refusal_of(lab, device)
    lab.run(FARBLKD, "--check", "--export", f"disk={device}")


def test_small_sectors_on_a_device_with_large_ones(lab):
    image = lab.image(8 * MIB)
    device = loop_device(lab, image, "--sector-size", "4096")
    _, uri = serve(lab, "mapping", f"{device},direct,sector-size=512")
    disk, data = lab.connect(uri), os.urandom(300 * KIB)
    assert disk.get_block_size(nbd.SIZE_MINIMUM) == 512
    for offset in range(0, 32 * KIB, 512):
        disk.aio_pwrite(data[offset:offset + 512], 512 + offset)
    disk.pwrite(data[32 * KIB:], 512 + 32 * KIB)
    while disk.aio_in_flight():
        disk.poll(-1)
    disk.flush()
    assert disk.pread(len(data), 512) == read_at(image, 512, len(data)) == data


@both_ways
def test_a_filesystem_that_cannot_sync_is_no_sync_error(lab, way):
    squashed = lab.path("squashed")
    lab.run("mksquashfs", lab.image(MIB, "image"), squashed, "-quiet")
    folder = mount(lab, "-t", "squashfs", loop_device(lab, squashed))
    daemon, uri = serve(lab, way, f"{folder}/image,ro")
    lab.connect(uri).flush()
    assert get(lab, daemon, "exports/disk/sync_error") == ""


def test_a_shortage_of_tasks_fails_no_request(lab):
    disk_image = lab.image(16 * MIB)
    lab.run("mkfs.ext4", "-q", disk_image)
    image = image_in(mount(lab, loop_device(lab, disk_image)), 4 * MIB)
    daemon, uri = serve(lab, "direct", image)
    root = mount(lab, "-t", "cgroup2", "none")
    (root / "cgroup.subtree_control").write_text("+pids")
    group = root / lab.dir.name
    group.mkdir()
    lab.defer(group.rmdir)
    (group / "cgroup.procs").write_text(str(daemon.pid))
    (group / "pids.max").write_text("1")

    disk = lab.connect(uri)
    disk.pwrite(b"x" * MIB, 0)
    disk.zero(4 * KIB, 0)
    disk.flush()
    assert (group / "pids.events").read_text().split()[1] != "0", "no task was refused"
    assert get(lab, daemon, "exports/disk/sync_error") == ""
    assert daemon.stop() == 0
    assert read_at(image, 4 * KIB - 1, 2) == b"\0x"
