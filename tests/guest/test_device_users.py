"""Who may be using a block device when it comes and goes: partitions, and a safe unmap."""
import sys
from pathlib import Path

import pytest

from device_rig import BOTH_KINDS, IO_ERROR, attribute, size_of
from harness import MIB, read_at, wait_for
from local_disks import loop_device, mount

pytestmark = BOTH_KINDS


def partitioned(lab, start):
    image, script = lab.image(), lab.path("script")
    script.write_text(f"label: gpt\nstart={start}, size=32768\n")
    lab.run("sh", "-c", f"sfdisk -q {image} <{script}")
    return image


def start_of_first_partition(device):
    return int(attribute(device, f"{Path(device).name}p1/start"))


def test_a_ready_mapping_has_its_own_partitions_and_unmaps_without_errors(lab, machine, kernel_log):
    for start in 2048, 8192:
        image = partitioned(lab, start)
        mapping = machine.attach(lab.daemon("--export", f"disk={image}").uri,
                                 device=machine.device(2))
        assert start_of_first_partition(mapping.uri) == start
        if start == 8192:
            Path(machine.device(2) + "p1").write_bytes(b"first")
        machine.unmap(mapping)
        assert mapping.wait() == 0 and size_of(mapping.uri) == 0
    assert read_at(image, 8192 * 512, 5) == b"first"

    machine.unmap(machine.attach(lab.daemon("--export", f"disk={lab.image()}").uri,
                                 device=machine.device(2)))
    assert not Path(machine.device(2) + "p1").exists()
    assert not IO_ERROR.search(kernel_log())


def test_a_clean_unmap_of_a_device_that_nobody_opened_logs_no_error(lab, machine, kernel_log):
    machine.unmap(machine.attach(lab.daemon("--export", f"disk={lab.image()}").uri))
    assert not IO_ERROR.search(kernel_log())


def test_resuming_on_another_disk_reads_its_partitions(lab, machine):
    image = partitioned(lab, 2048)
    daemon = lab.daemon("--export", f"disk={image}")
    mapping = machine.attach(daemon.uri)
    daemon.kill()
    partitioned(lab, 8192).rename(image)
    daemon.start()
    mapping.wait_for_log("another disk")
    lab.farblk("resume", "disk", "--control", mapping.control)
    assert start_of_first_partition(mapping.uri) == 8192


@pytest.mark.parametrize("partition", ["", "p1"])
def test_unmap_refuses_under_a_mounted_loop_device(lab, machine, kernel_log, partition):
    image = partitioned(lab, 2048)
    mapping = machine.attach(lab.daemon("--export", f"disk={image}").uri)
    loop = loop_device(lab, mapping.uri + partition)
    lab.run("mkfs.ext4", "-qF", loop)
    folder = mount(lab, loop)
    (folder / "file").write_text("dirty")
    assert f"{loop} is mounted on {folder}" in machine.unmap(mapping, status=1).log

    lab.run("umount", folder)
    lab.run("losetup", "--detach", loop)
    assert size_of(mapping.uri) == 64 * MIB, "the refused unmap took effect later"
    machine.unmap(mapping)
    offset = MIB if partition else 0
    assert lab.run("debugfs", "-R", "cat file", f"{image}?offset={offset}").output == "dirty"
    assert not IO_ERROR.search(kernel_log())


def test_unmap_refuses_for_a_user_that_it_cannot_see(lab, machine):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    mapping = machine.attach(daemon.uri, prefix=["setpriv", "--bounding-set=-all,+sys_admin"])
    stranger = lab.spawn(sys.executable, "-c", f"import os, signal; file = open('{mapping.uri}'); "
                         "os.setuid(65534); print('open', flush=True); signal.pause()")
    wait_for(lambda: stranger.output, "the device to be open")
    assert "is open in a process or in the kernel" in machine.unmap(mapping, status=1).log
    stranger.kill()
    machine.unmap(mapping)
