"""A real filesystem runs full under thin images."""
import os

from daemon_tools import get, listed, scrape
from device_rig import IO_ERROR
from harness import MIB, wait_for
from local_disks import Pool


def test_a_pool_that_is_nearly_full_is_reported_only_for_thin_images(lab):
    pool = Pool(lab)
    pool.add("thick", "--size", "32M", "--preallocate")
    pool.fill(leaving=16 * MIB)
    wait_for(lambda: listed(lab, pool.daemon, "export")["thick"]["pool_free_bytes"] < 17 * MIB)
    pool.ask("status", "--check")
    pool.ask("snapshot create", "thick", "s")  # It shares no block that was never written.
    assert "its pool is nearly full" in pool.add("thin", "--size", "64M").log
    pool.open("thin").pwrite(bytes(MIB), 0)
    pool.daemon.wait_for_log("export thin: its pool is nearly full")
    assert "nearly full" in pool.ask("status", "--check", status=1).output
    wait_for(lambda: listed(lab, pool.daemon, "export")["thin"]["allocated_bytes"] >= MIB)
    metrics = scrape(pool.daemon)
    assert metrics['farblk_export_pool_nearly_full{export="thin"}'] == "1"
    assert float(metrics['farblk_export_allocated_bytes{export="thick"}']) >= 32 * MIB
    assert float(metrics['farblk_export_pool_free_bytes{export="thick"}']) < 17 * MIB
    (pool.folder / "filler").unlink()
    wait_for(lambda: pool.ask("status", "--check", status=None).status == 0, "the warning to end")


def test_a_guests_ext4_sits_out_a_full_pool(lab, machine, kernel_log):
    pool, data = Pool(lab), os.urandom(8 * MIB)
    pool.add("other", "--size", "32M")
    pool.open("other").pwrite(bytes(24 * MIB), 0)
    pool.ask("snapshot create", "other", "s")
    pool.open("other").trim(32 * MIB, 0)
    pool.add("disk", "--size", "64M")
    folder = machine.mount_new_ext4(machine.attach(pool.daemon.uri).uri)
    (lab.dir / "source").write_bytes(data)
    pool.fill()
    writer = lab.spawn("dd", "if=source", f"of={folder}/file", "bs=1M", "conv=fsync")
    wait_for(lambda: "is full" in get(lab, pool.daemon, "exports/disk/problem"), "the problem")
    assert writer.running
    pool.ask("snapshot delete", "other", "s")
    assert writer.wait() == 0
    lab.run("dd", f"if={folder}/file", "of=copy", "bs=1M", "iflag=direct")
    assert (lab.dir / "copy").read_bytes() == data and not IO_ERROR.search(kernel_log())
