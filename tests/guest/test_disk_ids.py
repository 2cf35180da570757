"""Promise 4 on real filesystems: one id for one disk, and never the same for two."""
import shutil

import pytest

from daemon_tools import ask, error_of, get, listed, serve
from harness import MIB, wait_for
from local_disks import image_in, lasting_image, loop_device, mount, new_filesystem


def id_of(lab, image):
    daemon = lab.daemon("--export", f"disk={image}")
    found = get(lab, daemon, "exports/disk/disk_id")
    assert daemon.stop() == 0 and "warning" not in daemon.log
    return found


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_an_id_outlasts_a_remount_from_another_device_number(lab, kind):
    backing = new_filesystem(lab, kind)
    first = loop_device(lab, backing)
    folder = mount(lab, first)
    before = id_of(lab, image_in(folder, MIB))
    lab.run("umount", folder)
    second = loop_device(lab, backing)
    lab.run("losetup", "--detach", first)
    assert id_of(lab, mount(lab, second) / "image") == before
    assert f"@{kind.removesuffix('4')}:" in before


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_a_copy_of_the_whole_filesystem_is_another_disk(lab, kind):
    backing, copy = new_filesystem(lab, kind), lasting_image(lab, 0)
    folder = mount(lab, loop_device(lab, backing))
    original = id_of(lab, image_in(folder, MIB))
    lab.run("umount", folder)
    lab.run("cp", "--sparse=always", backing, copy)
    assert id_of(lab, mount(lab, loop_device(lab, copy)) / "image") != original


def test_an_older_btrfs_snapshot_in_the_images_place_is_refused(lab):
    folder = mount(lab, loop_device(lab, new_filesystem(lab, "btrfs")))
    live, snapshot = folder / "live", folder / "snapshot"
    lab.run("btrfs", "subvolume", "create", live)
    daemon, uri = serve(lab, "mapping", image_in(live, MIB))
    disk = lab.connect(uri)
    lab.run("btrfs", "subvolume", "snapshot", live, snapshot)
    disk.pwrite(b"flushed", 0)
    disk.flush()

    daemon.stop()
    shutil.move(live, folder / "aside")
    shutil.move(snapshot, live)
    daemon.start()
    assert error_of(disk.pread, 7, 0) == "EIO"


def test_a_stored_export_does_not_follow_its_devices_name_to_another_disk(lab):
    mine, other = lasting_image(lab, MIB), lasting_image(lab, MIB)
    device, daemon = loop_device(lab, mine), lab.daemon()
    ask(lab, daemon, "export add", "disk", device)
    for backing, status in (other, "unavailable"), (mine, "available"):
        daemon.stop()
        lab.run("losetup", "--detach", device)
        wait_for(lambda: lab.run("losetup", device, backing, status=None).status == 0, "the device")
        assert listed(lab, daemon.start(), "export")["disk"]["status"] == status


def test_a_write_to_a_device_while_the_daemon_is_stopped_blocks_its_mapping(lab):
    device = loop_device(lab, lasting_image(lab, 8 * MIB))
    daemon = lab.daemon("--export", f"disk={device}")
    disk = lab.connect(lab.map("disk", daemon.uri).uri)
    for direction, error in [(f"if={device} of=/dev/null", None),
                             (f"if=/dev/zero of={device}", "EIO")]:
        disk.pwrite(b"x", 0)
        assert daemon.stop() == 0
        lab.run("dd", *direction.split(), "bs=4k", "count=1", "seek=3")
        daemon.start()
        assert error_of(disk.pread, 1, 0) == error
