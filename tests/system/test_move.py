"""farblk export move, between files. Devices and full pools are in the guest."""
import json
import os
import subprocess
import time

import pytest

from changing_disk import seeded_random
from daemon_tools import NBD, ask, both_ways, get, listed
from harness import FARBLK, KIB, LISTEN, MIB, read_at, wait_for
from recipes import blocks_of, run_block

DATA = b"data" * KIB


class Mover:
    """A daemon with the stored export "vm1", whose first 4 MiB are written."""

    def __init__(self, lab, *options, size=64 * MIB):
        self.lab, self.old, self.new = lab, lab.image(size), lab.dir / "new.img"
        with self.old.open("r+b") as image:
            image.write(DATA * KIB)
        self.daemon = lab.daemon("--listen", LISTEN, "--listen", NBD)
        self.ask("export add", "vm1", self.old, *options)
        self.direct = self.daemon.uri_of("nbd") + "/vm1"

    def ask(self, *arguments, **expected):
        return ask(self.lab, self.daemon, *arguments, **expected)

    def move(self, *options, to=None, **expected):
        return self.ask("export move", "vm1", to or self.new, *options, **expected)

    def begin_slowly(self, *options, to=None):
        self.move("--bps", "64K", "--no-wait", *options, to=to)

    def get(self, attribute):
        return get(self.lab, self.daemon, f"exports/vm1/{attribute}")


@both_ways
def test_clients_go_on_through_a_move_and_back(lab, way):
    mover = Mover(lab, "iops=1000000", "allow=local")
    mapping = lab.map("vm1", mover.daemon.uri, "--queues", 2) if way == "mapping" else None
    before = listed(lab, mover.daemon, "export")["vm1"]
    fio = lab.fio(mapping.uri if mapping else mover.direct, "churn", seconds=60)
    for target, options in (mover.new, []), (mover.old, ["--overwrite"]):
        written = int(mover.get("stats/write_requests"))
        wait_for(lambda: int(mover.get("stats/write_requests")) > written + 5000, "some writes")
        outcome = json.loads(mover.move("--json", *options, to=target).output)
        assert outcome["changed"] and outcome["export"]["path"] == str(target)
    fio.finish()
    after = listed(lab, mover.daemon, "export")["vm1"]
    assert all(after[key] == before[key] for key in ("disk_id", "options", "size", "problem"))
    assert "closed export" not in mover.daemon.log


def test_the_new_storage_is_the_disk_from_then_on(lab):
    mover = Mover(lab)
    mapping = lab.map("vm1", mover.daemon.uri, "--idle-flush", 0)
    disk = lab.connect(mapping.uri)
    disk.pwrite(b"unflushed", 32 * MIB)
    disk.trim(MIB, MIB)
    command, = blocks_of("moving", "To another file or device", {"/srv/fast/vm1.img": mover.new})
    said = run_block(lab, command.strip() + f" --control {mover.daemon.control}").output
    assert f"{mover.old} stays until you delete it" in said
    assert mover.new.read_bytes() == mover.old.read_bytes()
    assert mover.new.stat().st_blocks * 512 < 3 * MIB + 64 * KIB

    disk.pwrite(b"afterwards", 0)
    mover.daemon.restart()
    assert disk.pread(10, 0) == read_at(mover.new, 0, 10) == b"afterwards"
    assert read_at(mover.old, 0, 4) == b"data"
    assert not json.loads(mover.move("--json").output)["changed"]
    assert mover.ask("export add", "vm1", mover.old, "--if-missing").status == 0
    for name, options in ("other", []), ("other", ["ro"]):
        refusal = mover.ask("export add", name, mover.old, *options, status=1).log
        assert "only a copy" in refusal and str(mover.new) in refusal
    mover.ask("export remove", "vm1", "--force")
    assert "only a copy" in mover.ask("export add", "vm1", mover.old, status=1).log
    mover.ask("export add", "own", mover.old, "id=own")
    mover.old.unlink()
    mover.ask("export add", "vm1", mover.new)
    assert disk.pread(10, 0) == b"afterwards"


def test_an_export_with_an_id_keeps_that_and_loses_its_old_storage(lab):
    mover = Mover(lab, "id=mine")
    mover.move()
    mover.daemon.restart()
    assert mover.get("disk_id") == "mine" and mover.get("path") == str(mover.new)
    mover.ask("export remove", "vm1")
    for options in [], ["id=mine"]:
        assert "only a copy" in mover.ask("export add", "vm1", mover.old, *options, status=1).log


def test_an_export_of_a_config_file_follows_its_disk(lab):
    old, new, config = lab.image(), lab.dir / "new.img", lab.dir / "config"
    text = f"listen = {NBD}\n[export.vm1]\npath = {{0}}\n[export.peek]\npath = {{0}}\nro = yes\n"
    config.write_text(text.format(old))
    daemon = lab.daemon("--config", config)
    assert "changed the path there" in ask(lab, daemon, "export move", "vm1", new).log
    assert daemon.stop() == 0
    daemon.start()
    disk = lab.connect(daemon.uri_of("nbd") + "/vm1")
    disk.pwrite(DATA, 0)
    assert lab.connect(daemon.uri_of("nbd") + "/peek").pread(4, 0) == read_at(new, 0, 4) == b"data"
    assert "still names" in get(lab, daemon, "exports/vm1/advice")

    config.write_text(text.format(new))
    old.unlink()
    lab.farblk("set", "reload", 1, "--control", daemon.control)
    assert get(lab, daemon, "exports/vm1/advice") == "" and disk.pread(4, 0) == b"data"


def test_an_old_storage_without_a_lasting_id_is_not_served_after_a_remount(lab):
    image, new, config = lab.image(), lab.dir / "new.img", lab.dir / "config"
    (folder := lab.dir / "fuse").mkdir()
    lab.defer(lambda: subprocess.run(["fusermount3", "-quz", folder]))

    def mount():
        ready = lab.path("ready")
        fuse = lab.spawn("nbdfuse", "-P", ready, folder / "disk", "--command", "nbdkit", "-s",
                         "file", image)
        wait_for(ready.exists, "nbdfuse to start")
        return fuse

    fuse = mount()
    config.write_text(f"listen = {NBD}\n[export.vm1]\npath = {folder}/disk\n")
    daemon = lab.daemon("--config", config)
    ask(lab, daemon, "export move", "vm1", new)
    assert daemon.stop() == 0
    lab.run("fusermount3", "-u", folder)
    fuse.wait()
    mount()
    daemon.start()
    lab.connect(daemon.uri_of("nbd") + "/vm1").pwrite(DATA, 0)
    assert (read_at(new, 0, 4), read_at(image, 0, 4)) == (b"data", bytes(4))
    assert "only a copy" in ask(lab, daemon, "export add", "old", folder / "disk", status=1).log


def test_no_disk_moves_to_a_storage_that_another_export_still_names(lab):
    old, link = lab.image(), lab.dir / "link"
    link.symlink_to(old)
    daemon = lab.daemon("--export", f"vm1={old}", "--export", f"vm2={lab.image()}",
                        "--listen", NBD)
    ask(lab, daemon, "export move", "vm1", lab.dir / "new.img")
    for target in old, link:
        refusal = ask(lab, daemon, "export move", "vm2", target, "--overwrite", status=1)
        assert "it is an export" in refusal.log
    ask(lab, daemon, "export move", "vm1", old, "--overwrite")


def test_a_move_whose_target_does_not_even_open_can_be_cancelled(lab, storage):
    mover, target = Mover(lab, size=4 * MIB), storage.as_file()
    with storage.frozen_file():
        first = lab.spawn(FARBLK, "export", "move", "vm1", target, "--overwrite",
                          "--control", mover.daemon.control)
        wait_for(lambda: "/move/" in mover.ask("tree", "exports/vm1").output, "the move to begin")
        mover.ask("export move", "vm1", "--cancel")
        assert first.wait() == 1
        mover.move()
    assert mover.get("path") == str(mover.new)


def test_a_preallocated_image_stays_so(lab):
    mover = Mover(lab)
    mover.ask("export remove", "vm1")
    mover.ask("export add", "vm1", lab.dir / "thick.img", "--size", "8M", "--preallocate")
    mover.move()
    assert mover.new.stat().st_blocks * 512 >= 8 * MIB


def test_a_move_shows_keeps_other_commands_off_and_can_be_cancelled(lab):
    mover = Mover(lab)
    mover.begin_slowly()
    waiting = lab.spawn(FARBLK, "export", "move", "vm1", mover.new, "--json", "--bps", "1M",
                        "--control", mover.daemon.control)
    waiting.wait_for_log("keeps its rate")
    wait_for(lambda: int(mover.get("move/copied_bytes")) > 0, "some progress")
    status = " ".join(mover.ask("status").output.split())
    assert f"export vm1: moving to {mover.new}: copying" in status and "vm1 moving" in status
    mover.ask("export set", "vm1", "iops=5000")
    for command in ["move", lab.dir / "third"], ["resize", "+1M"], ["rename", "x"], ["remove"]:
        refusal = mover.ask(f"export {command[0]}", "vm1", *command[1:], "--json", status=1)
        assert json.loads(refusal.output)["error"]["code"] == "in-use"
    mover.ask("export add", "early", mover.new, "ro", status=1)

    for has_changed in True, False:
        outcome = mover.ask("export move", "vm1", "--cancel", "--json")
        assert json.loads(outcome.output)["changed"] == has_changed
    assert waiting.wait() == 1 and json.loads(waiting.output)["error"]["code"] == "cancelled"


def test_a_cancelled_or_abandoned_move_leaves_nothing(lab):
    mover = Mover(lab)
    endings = [lambda: mover.ask("export move", "vm1", "--cancel"),
               lambda: (mover.daemon.stop(), mover.daemon.start()),
               lambda: mover.ask("export remove", "vm1", "--force")]
    for end in endings:
        mover.begin_slowly()
        assert mover.get("path") == str(mover.old) and mover.new.exists()
        end()
        wait_for(lambda: not mover.new.exists(), "the target to go")


def test_bad_targets_are_refused_and_left_alone(lab):
    mover, used, other = Mover(lab), lab.image(), lab.image()
    used.write_bytes(DATA)
    mover.ask("export add", "other", other)
    (lab.dir / "link").symlink_to(mover.old)
    for target, message in [(used, "--overwrite"), (other, "it is an export"),
                            (lab.dir / "link", "it is an export"), (lab.dir, "neither a regular"),
                            (lab.dir / "no/folder", "its folder is missing"),
                            ("nbd://127.0.0.1:1/x", "only a file"), ("rbd://x", "bad address")]:
        assert message in mover.move(to=target, status=1).log
    assert "there is no 'vm2'" in mover.ask("export move", "vm2", mover.new, status=1).log
    mover.ask("export move", "vm1", status=2)
    mover.move("--bps", "1", status=2)
    assert used.read_bytes() == DATA and mover.get("path") == str(mover.old)

    used.write_bytes(DATA * 20 * KIB)
    assert "will grow to 80 MiB" in mover.move("--overwrite", to=used).log
    assert used.read_bytes() == mover.old.read_bytes() + bytes(16 * MIB)


@pytest.mark.parametrize("fault", ["write", "flush", "hang", "deletion"])
def test_a_target_in_trouble_ends_the_move_and_harms_no_client(lab, storage, fault):
    mover = Mover(lab, size=4 * MIB)
    disk = lab.connect(lab.map("vm1", mover.daemon.uri).uri)
    if fault == "deletion":
        mover.move("--bps", "4M", "--no-wait")
        mover.new.unlink()
    else:
        target = storage.as_file()
        storage.trap_next("write") if fault == "hang" else storage.fail(fault, "EIO")
        mover.move("--overwrite", "--no-wait", to=target, status=None)
    if fault == "hang":
        storage.wait_until_stuck()
        disk.pwrite(b"meanwhile", 0)
        disk.flush()
        mover.ask("export move", "vm1", "--cancel")
        mover.move()
    else:
        wait_for(lambda: mover.get("move/state") == "failed", "the move to fail")
        assert "its last move has failed" in mover.ask("status").output
    disk.pwrite(b"afterwards", 0)
    disk.flush()
    assert read_at(mover.new if fault == "hang" else mover.old, 0, 10) == b"afterwards"


def test_a_kill_at_any_step_leaves_one_valid_copy_with_all_writes(lab):
    random, mover = seeded_random(), Mover(lab, size=8 * MIB)
    disk = lab.connect(lab.map("vm1", mover.daemon.uri, "--reconnect-delay", "20ms").uri)
    targets, expected = [mover.old], bytearray(mover.old.read_bytes())
    for _ in range(12):
        if mover.get("path") == str(targets[-1]):
            targets.append(lab.path("target"))
        mover.move("--no-wait", to=targets[-1])
        deadline = time.monotonic() + random.uniform(0, 0.08)
        while time.monotonic() < deadline:
            offset, data = random.randrange(8 * MIB - 100), random.randbytes(100)
            disk.pwrite(data, offset)
            expected[offset:offset + 100] = data
        mover.daemon.restart()
        assert disk.pread(8 * MIB, 0) == expected
        for other in set(map(str, targets[-2:])) - {mover.get("path")}:
            assert "only a copy" in mover.ask("export add", "x", other, status=1).log
    mover.move(to=targets[-1])
    assert targets[-1].read_bytes() == expected


def test_a_move_goes_on_from_the_old_record_of_its_export(lab):
    """As after a crash between the volume's record and the export's."""
    mover = Mover(lab)
    record = mover.get("defined_at")
    before = open(record).read()
    mover.move()
    mover.daemon.kill()
    with open(record, "w") as file:
        file.write(before)
    mover.daemon.start()
    wait_for(lambda: mover.get("defined_path") == str(mover.new), "the record to follow")
    os.unlink(mover.old)
    mover.daemon.restart()
    assert lab.connect(mover.direct).pread(4, 0) == b"data"


def test_a_copy_is_of_no_use_once_another_program_has_written_to_the_disk(lab):
    mover = Mover(lab)
    lab.map("vm1", mover.daemon.uri)
    mover.move("--bps", "600K", "--no-wait")

    def is_noticed():
        with mover.old.open("r+b") as image:
            image.write(b"else")
        return "another program has written" in mover.get("problem")

    wait_for(is_noticed, "the problem")
    wait_for(lambda: mover.get("move/state") in ("done", "failed"), "the move's end")
    assert "another program" in mover.get("move/error") and not mover.new.exists()
