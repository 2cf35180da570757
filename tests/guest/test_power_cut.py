"""The server really loses its cache, under a filesystem that is mounted on the client."""
import fcntl
import os
import random
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from daemon_tools import get, put
from device_rig import BOTH_KINDS, IO_ERROR, wait_for_progress
from harness import FARBLK, MIB, read_at, wait_for
from local_disks import image_in, lasting_image, loop_device, mount, new_filesystem

DATA = b"data" * 1024
SHUT_DOWN, WITHOUT_WRITING_ANYTHING = 0x8004587D, 2  # FS_IOC_SHUTDOWN


class Host:
    """The boot id stays the same, so a cut must show by the new mount alone."""

    def __init__(self, lab, kind="xfs"):
        self._lab, self._device = lab, loop_device(lab, new_filesystem(lab, kind))
        self._folder = mount(lab, self._device)
        self.image = image_in(self._folder, 64 * MIB)
        os.sync()
        self.daemon = lab.daemon("--export", f"disk={self.image}")

    def cut_power(self):
        self.daemon.freeze()
        folder = os.open(self._folder, os.O_RDONLY)
        fcntl.ioctl(folder, SHUT_DOWN, struct.pack("I", WITHOUT_WRITING_ANYTHING))
        os.close(folder)
        self.daemon.kill()
        self.remount()

    def remount(self):
        wait_for(lambda: self._lab.run("umount", self._folder, status=None).status == 0, "umount")
        self._lab.run("mount", self._device, self._folder)


def map_disk(lab, daemon):
    mapping = lab.map("disk", daemon.uri, "--idle-flush", "0", "--session", "s")
    return mapping, lab.connect(mapping.uri)


def replays_of(lab, mapping):
    return int(get(lab, mapping, "rnbd-client/ctl/devices/disk@s/rnbd/replays"))


@pytest.mark.parametrize("kind", ["xfs", "ext4", "btrfs"])
def test_a_cache_lasts_as_long_as_its_mount(lab, kind):
    host = Host(lab, kind)
    mapping, disk = map_disk(lab, host.daemon)
    disk.pwrite(DATA, 0)
    host.daemon.argv[:0] = ["unshare", "--mount"]  # As systemd does at each start.
    host.daemon.restart()
    assert disk.pread(len(DATA), 0) == DATA and replays_of(lab, mapping) == 0
    if kind == "btrfs":  # It cannot be shut down.
        host.daemon.kill()
        host.remount()
    else:
        host.cut_power()
    host.daemon.start()
    assert disk.pread(len(DATA), 0) == DATA and replays_of(lab, mapping) == 1


def test_a_cache_lasts_as_long_as_its_device_is_attached(lab):
    backing = lasting_image(lab, MIB)
    device = loop_device(lab, backing)
    daemon = lab.daemon("--export", f"disk={device}")
    mapping, disk = map_disk(lab, daemon)
    disk.pwrite(DATA, 0)
    daemon.restart()
    assert disk.pread(len(DATA), 0) == DATA and replays_of(lab, mapping) == 0
    daemon.kill()
    lab.run("losetup", "--detach", device)
    backing.write_bytes(bytes(MIB))
    wait_for(lambda: lab.run("losetup", device, backing, status=None).status == 0, "the device")
    daemon.start()
    assert disk.pread(len(DATA), 0) == DATA


@pytest.mark.parametrize("grower", ["daemon", "truncate"])
def test_a_resize_outlasts_a_cut(lab, grower):
    host = Host(lab)
    mapping, disk = map_disk(lab, host.daemon)
    if grower == "daemon":
        put(lab, host.daemon, "exports/disk/resize", "128M")
    else:
        os.truncate(host.image, 128 * MIB)
    mapping.wait_for_log("it has grown")
    host.cut_power()
    host.daemon.start()
    assert host.image.stat().st_size == 128 * MIB and disk.pread(512, 0) == bytes(512)


def test_a_snapshot_and_a_clone_after_a_cut_have_the_answered_writes(lab):
    host = Host(lab)
    mapping, disk = map_disk(lab, host.daemon)
    disk.pwrite(DATA, 0)
    with mapping.frozen():
        host.cut_power()
        host.daemon.start()
        copiers = [lab.spawn(FARBLK, "snapshot", "create", "disk", "s"),
                   lab.spawn(FARBLK, "export", "add", "c", f"{host.image}.clone", "--from", "disk")]
        with pytest.raises(subprocess.TimeoutExpired):
            copiers[0].wait(2)
    assert [copier.wait() for copier in copiers] == [0, 0]
    for suffix in "@s", ".clone":
        assert read_at(f"{host.image}{suffix}", 0, len(DATA)) == DATA


@BOTH_KINDS
def test_a_mounted_ext4_outlives_power_cuts_at_the_server(lab, machine, kernel_log):
    host = Host(lab)
    mapping = machine.attach(host.daemon.uri, "--idle-flush", "0", "--session", "s",
                             "--queues", "2" if machine.kind == "ublk" else "1")
    folder = machine.mount_new_ext4(mapping.uri)
    (folder / "precious").write_bytes(bytes(MIB))
    lab.run("mount", "-o", "remount,commit=600", folder)
    lab.run("sync", "-f", folder)
    source = lab.path("source")

    def a_cut_loses_a_write(seed):
        data, replays = random.Random(seed).randbytes(MIB), replays_of(lab, mapping)
        source.write_bytes(data)
        # In place and past the client's cache, so that it is answered and causes no flush.
        lab.run("dd", f"if={source}", f"of={folder}/precious", "bs=1M", "oflag=direct",
                "conv=notrunc")
        host.cut_power()
        is_lost = data[:4096] not in host.image.read_bytes()
        host.daemon.start()
        lab.run("dd", f"if={folder}/precious", f"of={source}", "bs=1M", "iflag=direct")
        assert source.read_bytes() == data
        assert not is_lost or replays_of(lab, mapping) == replays + 1
        return is_lost

    # Either end's kernel may write it out by itself just before the cut.
    assert any(map(a_cut_loses_a_write, range(3)))

    worker = lab.spawn(sys.executable, Path(__file__).with_name("busy_filesystem.py"), folder)
    for _ in range(3):
        wait_for_progress(worker)
        host.cut_power()
        host.daemon.start()
    wait_for_progress(worker)
    assert worker.stop() == 0, worker.log
    lab.run("umount", folder)
    machine.unmap(mapping)
    lab.run("e2fsck", "-fn", host.image)
    assert not IO_ERROR.search(re.sub(r".*(XFS|loop\d).*", "", kernel_log()))
