"""Snapshots and clones, on filesystems that have reflinks."""
import itertools
import os
import shutil
import struct
import threading

import nbd
import pytest

from daemon_tools import ask, error_of, get, put
from harness import FARBLK, MIB, Server, read_at, values_of, wait_for
from local_disks import Pool, lasting_image, loop_device
from recipes import blocks_of, run_block


class Counter(threading.Thread):
    """Writes 1, 2, 3 and so on to a ring of blocks, one at a time and never flushed."""
    BLOCKS = 64

    def __init__(self, disk):
        super().__init__(daemon=True)
        self._disk, self.answered, self.is_wanted = disk, 0, True
        self.start()

    def run(self):
        for number in itertools.takewhile(lambda _: self.is_wanted, itertools.count(1)):
            self._disk.pwrite(struct.pack("Q", number) * 512, number % self.BLOCKS * 4096)
            self.answered = number

    def advance(self):
        goal = self.answered + self.BLOCKS
        wait_for(lambda: self.answered > goal, "more writes")
        return self.answered

    @classmethod
    def moment_of(cls, disk):
        """The last number, if the disk has all that came before it."""
        numbers = sorted(struct.unpack("Q4088x" * cls.BLOCKS, disk.pread(cls.BLOCKS * 4096, 0)))
        assert numbers == list(range(numbers[0], numbers[0] + cls.BLOCKS))
        return numbers[-1]


@pytest.mark.parametrize("kind, option", [("xfs", "trim"), ("xfs", "direct"), ("btrfs", "trim")])
def test_a_snapshot_is_one_moment_of_a_busy_disk(lab, kind, option):
    pool = Pool(lab, kind)
    image = pool.folder / "vm"
    image.touch()
    if kind == "btrfs":
        lab.run("chattr", "+C", image)  # As people do for images.
    os.truncate(image, 8 * MIB)
    pool.add("vm", option)
    counter, moments = Counter(lab.connect(lab.map("vm", pool.daemon.uri).uri)), {}
    for name in "one", "two":
        before = counter.advance()
        assert pool.ask("snapshot create", "vm", name).output == f"vm@{name}\n"
        after = counter.answered + 1
        counter.advance()
        moments[name] = Counter.moment_of(pool.open(f"vm@{name}"))
        assert before <= moments[name] <= after

    snapshots = pool.snapshots()
    ids = {one["disk_id"] for one in snapshots.values()}
    ids.add(get(lab, pool.daemon, "exports/vm/disk_id"))
    assert len(ids) == 3 and pool.open("vm@one").is_read_only()
    pool.daemon.restart()
    counter.advance()
    counter.is_wanted = False
    counter.join()
    changing = {"connections": 0, "pool_free_bytes": 0}
    assert all(one | changing == snapshots.pop(name) | changing
               for name, one in pool.snapshots().items()) and not snapshots
    assert Counter.moment_of(lab.connect(lab.map("vm@one", pool.daemon.uri).uri)) == moments["one"]


def test_a_template_and_a_backup_as_the_guide_has_them(lab):
    pool, data, raw = Pool(lab), os.urandom(MIB), lab.path("raw")
    raw.write_bytes(data)
    lab.run("qemu-img", "convert", "-O", "qcow2", raw, lab.dir / "debian.qcow2")
    provisioning, = blocks_of("snapshots", "A cloud image as a template", {
        "/srv/disks": pool.folder, "192.0.2.2": "127.0.0.1", "20G": "8M"})
    run_block(lab, provisioning)
    guest = lab.connect(lab.map("web1", pool.daemon.uri).uri)
    assert guest.get_size() == 8 * MIB and guest.pread(MIB, 0) == data
    guest.pwrite(b"mine", 0)
    assert read_at(pool.folder / "debian.img@v1", 0, MIB) == data
    assert pool.files() == ["debian.img", "debian.img@v1", "web1.img"]


def test_restoring_one_file_as_the_guide_has_it(lab, machine):
    pool = Pool(lab)
    pool.add("web1", "--size", "32M")
    lab.run("sh", "-c", f"echo , | sfdisk --no-reread {pool.folder}/web1")
    guest = machine.attach(pool.daemon.uri, export="web1", device="/dev/nbd1")
    folder = machine.mount_new_ext4("/dev/nbd1p1")
    lab.run("sh", "-ec", f"cd {folder}; mkdir etc; echo monday >etc/hostname; sync etc/hostname")
    pool.ask("snapshot create", "web1", "monday")  # While it is mounted, so with a live journal.
    (folder / "etc/hostname").unlink()
    lab.run("umount", folder)
    machine.unmap(guest, name="web1")

    clone, map_it, copy, clean_up = blocks_of("snapshots", "Restoring one file", {
        "/srv/disks": pool.folder, "192.0.2.2": "127.0.0.1", "tcp://192.0.2.1": pool.daemon.uri,
        "/mnt/": f"{lab.dir}/", "/root/": lab.dir})
    run_block(lab, clone)
    mapping = lab.spawn(FARBLK, *map_it.split()[1:-1], kind=Server).wait_until_ready()
    run_block(lab, copy.replace("/dev/nbd0", mapping.uri))
    run_block(lab, clean_up)
    assert (lab.dir / "hostname").read_text() == "monday\n"
    assert pool.files() == ["web1", "web1@monday"]


def test_a_snapshot_has_the_rules_of_its_export_and_a_clone_has_none(lab):
    pool = Pool(lab)
    pool.add("vm", "--size", "1M", "allow=127.0.0.1", "sector-size=4096")
    pool.ask("snapshot create", "vm", "s")
    assert not pool.open("").is_read_only()  # The default export is still the one.
    reader = pool.open("vm@s")
    assert "in use" in pool.ask("snapshot delete", "vm", "s", status=1).log
    pool.ask("export set", "vm@s", "iops=1000")
    for option in "rw", "allow=anyone":
        assert "only the limits" in pool.ask("export set", "vm@s", option, status=1).log
    (lab.dir / "link").symlink_to(pool.folder / "vm@s")
    for target in [pool.folder / "vm@s"], ["link", "sector-size=4096"]:
        assert "must not change" in pool.ask("export add", "x", *target, status=1).log

    pool.ask("export set", "vm", "allow=192.0.2.1")
    wait_for(lambda: error_of(reader.pread, 4096, 0), "the snapshot's reader to be dropped")
    pool.add("clone", "--from", "vm@s")
    assert get(lab, pool.daemon, "exports/clone/options") == "sector-size=4096"

    assert "has the snapshots vm@s" in pool.ask("export remove", "vm", status=1).log
    pool.ask("export remove", "vm", "--force")
    pool.ask("export add", "vm", lasting_image(lab, MIB))  # Another tenant's.
    assert pool.snapshots()["s"]["status"] == "orphaned"
    with pytest.raises(nbd.Error):
        pool.open("vm@s")
    pool.ask("snapshot delete", "vm", "s")
    assert pool.files() == ["clone", "vm"]


@pytest.mark.parametrize("command", ["mv", "cp"])
def test_a_new_disk_at_the_same_path_does_not_get_the_old_ones_snapshots(lab, command):
    pool = Pool(lab)
    pool.add("vm", "--size", "1M")
    pool.ask("snapshot create", "vm", "s")
    pool.ask("export remove", "vm", "--force")
    assert not pool.add("vm").log and pool.snapshots()["s"]["status"] == "available"
    pool.ask("export remove", "vm", "--force")
    (pool.folder / "other").write_bytes(b"x" * MIB)
    lab.run(command, pool.folder / "other", pool.folder / "vm")
    assert "vm@s stays orphaned" in pool.add("vm").log
    pool.daemon.restart()
    with pytest.raises(nbd.Error):
        pool.open("vm@s")
    put(lab, pool.daemon, "exports/vm@s/accept_disk", "1")
    assert pool.open("vm@s").pread(1, 0) == b"\0"


def test_copies_have_the_sectors_of_their_origin_and_may_hold_anything(lab):
    pool, header = Pool(lab, sector_size=4096), b"QFI\xfb".ljust(512, b"\0")
    pool.add("vm", "--size", "1M", "direct")  # Its storage needs blocks of 4096 bytes.
    disk = lab.connect(lab.map("vm", pool.daemon.uri).uri)
    disk.pwrite(header, 0)
    pool.ask("snapshot create", "vm", "s")
    pool.add("clone", "--from", "vm@s", "direct")
    assert pool.daemon.stop() == 0
    lab.run("cp", "--reflink", pool.folder / "vm", pool.folder / "by-hand")
    pool.daemon.start()
    assert disk.pread(512, 0) == header and "warning" not in pool.daemon.log
    for name in "vm", "vm@s", "clone":
        assert get(lab, pool.daemon, f"exports/{name}/block_size") == "512"


def test_bad_input_and_a_full_disk_leave_nothing_half_made(lab):
    pool = Pool(lab)
    pool.add("vm", "--size", "16M")
    disk = pool.open("vm")
    pool.ask("snapshot create", "vm", "s")
    (pool.folder / "vm@foreign").write_text("somebody else's")
    for arguments, words in [(["vm", "a/b"], "'/'"), (["vm", "s"], "has that name"),
                             (["vm@s", "t"], "a snapshot itself"), (["no", "s"], "there is no"),
                             (["vm", "foreign"], "nothing is ever overwritten")]:
        assert words in pool.ask("snapshot create", *arguments, status=1).log
    assert "do not fit" in pool.add("small", "--from", "vm", "--size", "1M", status=1).log
    assert "another filesystem" in pool.ask("export add", "f", "f", "--from", "vm", status=1).log

    # Scattered blocks, so that the clone needs room for its list of extents.
    for block in range(0, 600, 2):
        disk.pwrite(b"x", block * 4096)
    disk.flush()
    pool.fill()
    assert "No space left" in pool.ask("snapshot create", "vm", "t", status=1).log
    pool.ask("snapshot delete", "vm", "s")
    assert pool.files() == ["filler", "vm", "vm@foreign"] and not pool.snapshots()
    (pool.folder / "filler").unlink()
    disk.pwrite(b"the gate is open", 0)


def test_a_kill_in_mid_snapshot_and_two_commands_at_once(lab):
    pool = Pool(lab)
    pool.add("vm", "--size", "1M")
    lab.run("fsfreeze", "--freeze", pool.folder)
    try:
        first = lab.spawn(FARBLK, "snapshot", "create", "vm", "s")
        wait_for(lambda: pool.daemon.waits_in_kernel("rwsem|sb_start"), "the snapshot to hang")
        for command in ["snapshot create", "vm", "s"], ["export remove", "vm"]:
            assert "another command" in pool.ask(*command, status=1).log
        pool.daemon.signal(9)
    finally:
        lab.run("fsfreeze", "--unfreeze", pool.folder)
    assert first.wait() == 1
    pool.daemon.restart()
    assert pool.files() == ["vm"] and not pool.snapshots()
    pool.ask("snapshot create", "vm", "s")


def test_a_snapshot_whose_filesystem_is_away_is_not_forgotten_or_written_to(lab):
    pool = Pool(lab)
    pool.add("vm", "--size", "1M")
    pool.ask("snapshot create", "vm", "s")
    pool.daemon.stop()
    lab.run("umount", pool.folder)
    pool.daemon.argv += ["--export", f"careless={pool.folder}/vm@s"]
    pool.daemon.start()
    assert "might stay behind" in pool.ask("snapshot delete", "vm", "s", status=1).log
    lab.run("mount", pool.device, pool.folder)
    wait_for(lambda: pool.snapshots()["s"]["status"] == "available", "the snapshot")
    wait_for(lambda: "must not change" in get(lab, pool.daemon, "exports/careless/problem"))


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_snapshots_outlast_the_loss_of_the_state_directory(lab, is_rewritten):
    pool = Pool(lab)
    pool.add("vm", "--size", "1M")
    disk = pool.open("vm")
    disk.pwrite(b"then", 0)
    disk.shutdown()
    pool.ask("snapshot create", "vm", "old")
    if is_rewritten:  # For another tenant, who must not come to read the snapshot.
        pool.ask("export remove", "vm", "--force")
        (pool.folder / "vm").write_bytes(b"else" * (MIB // 4))
        assert "orphaned" in pool.add("vm").log
    pool.daemon.stop()
    shutil.rmtree(lab.dir / values_of("--state-dir", pool.daemon.argv)[0])
    pool.daemon.start()
    pool.add("vm")
    assert pool.snapshots()["old"]["status"] == ("orphaned" if is_rewritten else "available")
    assert error_of(pool.open, "vm@old") if is_rewritten else (
        pool.open("vm@old").pread(4, 0) == b"then")
    pool.ask("snapshot delete", "vm", "old", "--force")
    assert pool.files() == ["vm"]


def test_a_freeze_lets_another_tool_copy_a_device(lab):
    backing = lasting_image(lab, 8 * MIB)
    daemon = lab.daemon("--export", f"vm={loop_device(lab, backing)}")
    lab.connect(lab.map("vm", daemon.uri).uri).pwrite(b"only in the device's cache", 0)
    assert "farblk freeze" in ask(lab, daemon, "snapshot create", "vm", "s", status=1).log
    ask(lab, daemon, "freeze", "vm", "--", "cp", backing, "copy")
    assert read_at(lab.dir / "copy", 0, 4) == b"only"
