"""Backups, rollbacks and moves on real filesystems and devices."""
import json
import os
import re
from pathlib import Path

import pytest

from changing_disk import ChangingDisk, backup
from daemon_tools import ask, get, listed, scrape
from harness import FARBLK, KIB, MIB, read_at, values_of, wait_for
from local_disks import Pool, lasting_image, loop_device, mount
from rdma_rig import ADDRESS, PATIENT
from recipes import blocks_of, run_block
from state_files import rewrite_state
from vhost_peer import OK, Guest

OLD, NEW = b"old." * KIB, b"new!" * KIB


def write(pool, name, data, offset=0):
    disk = pool.open(name)
    disk.pwrite(data, offset)
    disk.shutdown()


@pytest.mark.parametrize("kind, options, flag", [("xfs", "defaults", ""),
                                                 ("btrfs", "compress=zstd", ""),
                                                 ("btrfs", "defaults", "+C")])
def test_backups_of_random_changes_are_exact_and_small(lab, kind, options, flag):
    pool = Pool(lab, kind, mount_options=options)
    (pool.folder / "vm").touch()
    if flag:
        lab.run("chattr", flag, pool.folder / "vm")
        lab.run("chattr", "+c", pool.folder)  # A new file then cannot simply be given +C.
    os.truncate(pool.folder / "vm", 6 * MIB)
    pool.add("vm")
    ChangingDisk(lab, pool.daemon, "vm").check_nights(pool.folder / "backup.img", 3)
    assert list(pool.snapshots()) == ["night1", "night2", "night3"]


@pytest.mark.parametrize("scheme", ["rdma", "verbs"])
def test_a_backup_over_rdma_reads_only_the_changes(lab, scheme):
    pool = Pool(lab, listen=f"{scheme}://{ADDRESS}:0")
    pool.add("vm", "--size", "8M", "allow=any")
    file = pool.folder / "backup.img"
    for name, data in ("one", OLD * 512), ("two", NEW):
        write(pool, "vm", data, MIB)
        pool.ask("snapshot create", "vm", name)
        outcome = backup(lab, f"vm@{name}", file, pool.daemon.uri, *PATIENT)
        assert outcome["read_bytes"] == len(data)
        assert file.read_bytes() == (pool.folder / f"vm@{name}").read_bytes()


def test_a_backup_that_finds_its_disk_full_or_rotten_says_so(lab):
    pool, small = Pool(lab), mount(lab, "-t", "tmpfs", "-o", "size=3m", "none")
    pool.add("vm", "--size", "8M")
    for name, data in ("one", OLD), ("two", NEW):
        write(pool, "vm", data * 512)
        pool.ask("snapshot create", "vm", name)
    backup(lab, "vm@one", small / "copy", pool.daemon.uri)
    outcome = backup(lab, "vm@two", small / "copy", pool.daemon.uri, status=1)
    assert outcome["error"]["code"] == "no-space"
    assert read_at(small / "copy", 0, 2 * MIB) == OLD * 512 and len(os.listdir(small)) == 2

    file, rot = pool.folder / "copy", os.urandom(4096)
    write(pool, "vm", rot, 4 * MIB)
    pool.ask("snapshot create", "vm", "three")
    backup(lab, "vm@three", file, pool.daemon.uri, "--verify")
    extents = lab.run("xfs_bmap", file).output
    sector = int(re.search(rf"\[{4 * MIB // 512}\.\.\d+\]: (\d+)", extents)[1])
    with open(pool.device, "r+b", buffering=0) as device:  # Beneath the filesystem's notice.
        os.pwrite(device.fileno(), OLD, sector * 512)
        os.fsync(device.fileno())
    assert not backup(lab, "vm@three", file, pool.daemon.uri)["changed"]
    said = backup(lab, "vm@three", file, pool.daemon.uri, "--verify", status=1)
    assert f"differs near byte {4 * MIB}" in said["error"]["message"]
    assert backup(lab, "vm@three", file, pool.daemon.uri, "--verify")["full"]


def test_keep_deletes_only_the_old_ones_of_its_series_and_idle_ones_cost_little(lab):
    pool = Pool(lab)
    pool.add("vm", "--size", "1M")
    for name, *keep in [["golden"], ["hourly-1"], ["night-9"], ["wed", "--keep=2"],
                        ["thu", "--keep=2"],
                        ["night-10"], ["fri", "--keep=2"]]:
        pool.ask("snapshot create", "vm", name, *keep)
    pool.daemon.restart()
    reader = pool.open("vm@night-9")
    said = pool.ask("snapshot create", "vm", "night-11", "--keep=1", "--json")
    assert json.loads(said.output)["deleted"] == ["night-10"] and "night-9" in said.log
    series = [name for name in scrape(pool.daemon) if "@" in name]
    assert sum("@golden" in name for name in series) == 5
    assert sum("@night-9" in name for name in series) > 5
    reader.shutdown()
    again = "snapshot create", "vm", "night-11", "--keep=1", "--if-missing", "--json"
    assert [json.loads(pool.ask(*again).output)["changed"] for _ in range(2)] == [True, False]
    assert list(pool.snapshots()) == ["golden", "hourly-1", "thu", "fri", "night-11"]

    for name in "night-12-before-upgrade", "night-12", "night-13":
        pool.ask("snapshot create", "vm", name)
    assert json.loads(pool.ask(*again).output)["deleted"] == ["night-12"]
    pool.ask("snapshot delete", "vm", "vm@night-11")
    assert list(pool.snapshots())[4:] == ["night-12-before-upgrade", "night-13"]
    assert "@" not in pool.ask("status").output and "vm@golden" in pool.ask("status", "vm").output

    pool.ask("export rename", "vm", "web")
    for _ in range(2):
        assert {one["exported_as"].split("@")[0] for one in pool.snapshots().values()} == {"web"}
        assert pool.open("web@golden").get_size() == MIB
        pool.daemon.restart()
    with open(pool.snapshots()["thu"]["path"], "rb"):
        for command in ("export remove", "web", "--delete"), ("snapshot delete", "web", "thu"):
            assert f"process {os.getpid()}" in pool.ask(*command, status=1).log
    assert len(pool.snapshots()) == 6
    pool.ask("export remove", "web", "--delete")
    assert pool.files() == [] and pool.snapshots() == {}


@pytest.mark.parametrize("kind", ["xfs", "btrfs"])
def test_a_rollback_keeps_all_but_the_data(lab, kind):
    pool = Pool(lab, kind)
    pool.add("web1", "--size", "4100K", "iops=90000")
    write(pool, "web1", OLD)
    take, roll_back = (f"{block.strip()} --control {pool.daemon.control}"
                       for block in blocks_of("snapshots", "Going back"))
    run_block(lab, take)
    pool.ask("export resize", "web1", "+1M")
    writer = lab.map("web1", pool.daemon.uri)
    reader = lab.map("web1", pool.daemon.uri, "--read-only")
    lab.connect(writer.uri).pwrite(NEW * 1280, 0)
    pool.ask("snapshot create", "web1", "later")
    assert "writes to it" in pool.ask("snapshot rollback", "web1", "later", status=1).log
    before = listed(lab, pool.daemon, "export")["web1"]

    writer.kill()
    reader.kill()
    assert "is expected back" in pool.ask("snapshot rollback", "web1", "later", status=1).log
    pool.ask("set", "exports/web1/release_claim", 1)
    run_block(lab, roll_back)
    assert (pool.folder / "web1").read_bytes() == OLD + bytes(4096 * KIB)
    after = listed(lab, pool.daemon, "export")["web1"]
    assert all(after[key] == before[key] for key in ("options", "disk_id", "path", "problem"))
    pool.ask("snapshot rollback", "web1", "later")
    assert pool.open("web1").pread(5 * MIB, 0) == NEW * 1280
    for mapping in writer.start(), reader.start():
        wait_for(lambda: "blocked" in ask(lab, mapping, "status").output, "the mapping to block")
    assert "has written" not in pool.daemon.log


def test_a_rollback_that_a_crash_has_cut_short_is_finished_before_anyone_gets_the_disk(lab):
    pool = Pool(lab)
    pool.add("vm", "--size", "1M")
    write(pool, "vm", OLD)
    pool.ask("snapshot create", "vm", "good")
    write(pool, "vm", NEW * 2)
    state = Path(values_of("--state-dir", pool.daemon.argv)[-1])
    snapshot_id = pool.snapshots()["good"]["disk_id"]
    pool.daemon.kill()
    record, = state.glob("*.claims")
    rewrite_state(record, **{"rolling-back-to": snapshot_id})
    pool.daemon.start()
    assert pool.open("vm").pread(2 * len(OLD), 0) == OLD + bytes(len(OLD))


def test_a_disk_moves_to_a_device_and_its_snapshots_stay(lab):
    pool = Pool(lab)
    pool.add("vm", "--size", "8M", "direct")
    write(pool, "vm", OLD * 256)
    pool.ask("snapshot create", "vm", "before")
    backup(lab, "vm@before", lab.dir / "copy", pool.daemon.uri)
    small, used = (loop_device(lab, lasting_image(lab, size)) for size in (4 * MIB, 8 * MIB))
    lab.run("mkswap", used)
    assert "it has 4194304 bytes" in pool.ask("export move", "vm", small, status=1).log
    assert "not empty" in pool.ask("export move", "vm", used, status=1).log

    device = loop_device(lab, lasting_image(lab, 8 * MIB), "--sector-size", 4096)
    mapping = lab.map("vm", pool.daemon.uri)
    disk = lab.connect(mapping.uri)
    disk.pwrite(NEW[:512], 512)
    pool.ask("export move", "vm", device)
    for _ in range(2):
        disk.pwrite(NEW[:512], 2048)
        assert disk.pread(4096, 0) == OLD[:512] + NEW[:512] + OLD[:1024] + NEW[:512] + OLD[:1536]
        assert pool.open("vm@before").pread(len(OLD), 0) == OLD
        pool.daemon.restart()
    assert "a block device" in pool.ask("export remove", "vm", "--delete", "--force", status=1).log

    pool.ask("export move", "vm", pool.folder / "back")
    pool.ask("snapshot create", "vm", "after")
    backup(lab, "vm@after", lab.dir / "copy", pool.daemon.uri)
    assert (lab.dir / "copy").read_bytes() == disk.pread(8 * MIB, 0)
    pool.ask("export remove", "vm", "--delete", "--force")
    assert pool.files() == ["vm"]


def test_a_move_is_a_way_out_of_a_full_pool_and_no_way_into_one(lab):
    pool, small = Pool(lab), mount(lab, "-t", "tmpfs", "-o", "size=1m", "none")
    pool.add("vm", "--size", "32M")
    disk = lab.connect(lab.map("vm", pool.daemon.uri).uri)
    disk.pwrite(OLD * 512, 0)
    assert "no room left" in pool.ask("export move", "vm", small / "vm", status=1).log
    assert os.listdir(small) == []

    disk.flush()
    pool.fill()
    cookie = disk.aio_pwrite(NEW * 512, 16 * MIB)
    wait_for(lambda: disk.poll(0) >= 0
             and "pool is full" in get(lab, pool.daemon, "exports/vm/problem"),
             "a full pool")
    target = lasting_image(lab, 0).with_name("vm")
    pool.ask("export move", "vm", target)
    wait_for(lambda: disk.poll(0) >= 0 and disk.aio_command_completed(cookie), "the write")
    assert read_at(target, 16 * MIB, 2 * MIB) == NEW * 512
    assert read_at(target, 0, 2 * MIB) == OLD * 512


def test_the_guests_start_from_the_second_server_when_the_first_is_lost(lab):
    first, second, socket = Pool(lab), lab.daemon(), lab.dir / "web1.sock"
    first.add("web1", "--size", "8M", "allow=local")
    mapping = lab.map("web1", first.daemon.uri, "--vhost", socket,
                      "--control", lab.dir / "web1-map.sock")
    guest = Guest(lab, mapping.uri)
    assert guest.write(0, OLD).wait() == OK
    folder = lasting_image(lab, 0).parent
    snapshot, copy = blocks_of("backups", "A second server keeps the copies", {
        "tcp://192.0.2.1": first.daemon.uri, "/srv/backup": folder})
    for night in "nightly-2027-01-01", "nightly-2027-01-02":
        assert guest.write(MIB, night.encode().ljust(512)).wait() == OK
        for line in snapshot.replace("nightly-2027-01-01", night).splitlines():
            run_block(lab, f"{line} --control {first.daemon.control}")
        said = run_block(lab, copy.replace("nightly-2027-01-01", night)).output
    assert "4 KiB were read" in said and guest.write(0, NEW).wait() == OK

    first.daemon.kill()
    guest.socket.close()
    export, remap = blocks_of("backups", "When the first server is lost", {
        "/srv/backup": folder, "allow=192.0.2.2": f"--control {second.control}",
        "--force": f"--force --control {mapping.control}",
        "tcp://192.0.2.3": second.uri, "/run/web1.sock &": socket})
    run_block(lab, export)
    unmap, map_again = remap.splitlines()
    run_block(lab, unmap)
    mapping.wait()
    successor = lab.spawn(FARBLK, *map_again.split()[1:])
    wait_for(lambda: successor.output, "the new mapping")
    guest = Guest(lab, str(socket))
    for offset, data in (0, OLD), (MIB, b"nightly-2027-01-02"):
        request = guest.read(offset, 4096)
        assert request.wait() == OK and request.data.startswith(data)
