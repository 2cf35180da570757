"""farblk export: exports that last."""
import os
import random
import time

import pytest

from daemon_tools import NBD, ask, error_of, listed, put
from harness import FARBLK, LISTEN, MIB, read_at, values_of, wait_for
from recipes import blocks_of, run_block
from state_files import rewrite_state


@pytest.fixture
def daemon(lab):
    return lab.daemon("--listen", LISTEN, "--listen", NBD)


def records_of(lab, daemon):
    return lab.dir / values_of("--state-dir", daemon.argv)[0] / "exports"


def allocated(path):
    return os.stat(path).st_blocks * 512


def test_the_commands_of_the_manual(lab, daemon):
    block, = blocks_of("exports", "Adding and removing", {"/srv/disks": lab.dir, "2G ": "2M "})
    adding, rename, removing = block.partition("farblk export rename")
    assert "allow=192.0.2.2" in run_block(lab, adding).output
    assert allocated(lab.dir / "vm2.img") == 0 and allocated(lab.dir / "db.img") >= 2 * MIB
    run_block(lab, rename + removing)
    assert not (lab.dir / "db.img").exists()
    for heading in "Limiting an export", "Growing a disk":
        run_block(lab, *blocks_of("exports", heading))
    assert [(name, one["iops"], one["size"])
            for name, one in listed(lab, daemon, "export").items()] == [("vm2", 5000, 40 << 30)]


def test_each_change_outlasts_kill_9(lab, daemon):
    ask(lab, daemon, "export add", "a", "a,b.img", "--size", "4M", "id=x,,y", "sector-size=4096")
    ask(lab, daemon, "export add", "gone", lab.image(name="old"), "ro")
    ask(lab, daemon, "export set", "a", "iops=900,bps=8M", "burst=1.5", "no-trim",
        "allow=127.0.0.1")
    ask(lab, daemon, "export remove", "gone")
    mapped = lab.connect(lab.map("a", daemon.uri).uri)
    mapped.pwrite(b"x" * 4096, 0)

    def listing():
        return {name: one | {"pool_free_bytes": 0}
                for name, one in listed(lab, daemon, "export").items()}

    wait_for(lambda: listing()["a"]["allocated_bytes"] == allocated(lab.dir / "a,b.img") > 0)
    before = listing()
    assert before["a"]["path"] == str(lab.dir / "a,b.img") and before["a"]["disk_id"] == "x,y"
    assert [before["a"][key] for key in ("iops", "bps", "burst_ms")] == [900, 8 * MIB, 1500]

    daemon.restart()
    assert mapped.pread(4096, 0) == b"x" * 4096
    put(lab, daemon, "reload", "1")
    assert listing() == before and list(before) == ["a"]
    assert (lab.dir / "old").exists()


def test_an_empty_origin_makes_no_blank_disk(lab, daemon):
    assert "--from" in ask(lab, daemon, "export add", "a", "a.img", "--from", "", "--size", "1M",
                           status=2).log
    assert "--from" in put(lab, daemon, "manage/add", f"a\n{lab.dir}/a.img\n--size=1M\n--from=",
                           status=1).log
    assert not (lab.dir / "a.img").exists()


def test_a_record_of_0_6_0_keeps_its_meaning_and_learns_its_disk(lab, daemon):
    ask(lab, daemon, "export add", "a", lab.image(), "allow=local")
    disk_id = listed(lab, daemon, "export")["a"]["disk_id"]
    record = records_of(lab, daemon) / "a.export"
    daemon.kill()
    rewrite_state(record, **dict.fromkeys(["disk", "sector-size", "rewrites"]))
    assert listed(lab, daemon.start(), "export")["a"]["options"] == "allow=unix"
    wait_for(lambda: f"disk {disk_id}\n" in record.read_text(), "the id to be stored")


def test_a_stored_export_follows_a_file_but_not_another_filesystem(lab, daemon, memory_image):
    link = lab.path("link")
    link.symlink_to(lab.image())
    ask(lab, daemon, "export add", "a", link)
    for target, status in (lab.image(), "available"), (memory_image, "unavailable"):
        link.unlink()
        link.symlink_to(target)
        assert listed(lab, daemon.restart(), "export")["a"]["status"] == status
    assert "exports/a/accept_disk" in listed(lab, daemon, "export")["a"]["problem"]
    put(lab, daemon, "exports/a/accept_disk", "1")
    assert listed(lab, daemon.restart(), "export")["a"]["status"] == "available"


def test_a_kill_at_any_moment_leaves_each_export_whole_or_absent(lab, daemon):
    seed = random.randrange(1 << 32)
    print("seed", seed)
    chance, answered = random.Random(seed), set()
    for turn in range(12):
        adds = {name: lab.spawn(FARBLK, "export", "add", name, f"{name}.img", "--size", "1M")
                for name in (f"d{turn}-{number}" for number in range(4))}
        time.sleep(chance.random() * 0.04)  # Chooses the moment.
        daemon.kill()
        answered |= {name for name, add in adds.items() if add.wait() == 0}
        daemon.start()
    exports = listed(lab, daemon, "export")
    assert set(exports) == {image.stem for image in lab.dir.glob("*.img")} >= answered
    assert all(one["size"] == MIB for one in exports.values())


@pytest.mark.parametrize("has_its_name", [True, False])
def test_a_start_settles_an_export_whose_file_was_about_to_get_its_name(lab, daemon, has_its_name):
    ask(lab, daemon, "export add", "a", "a.img", "--size", "1M")
    daemon.kill()
    rewrite_state(records_of(lab, daemon) / "a.export", tentative="1")
    if not has_its_name:
        (lab.dir / "a.img").rename(lab.dir / "aside")
        (lab.dir / "a.img").write_text("somebody else's")
    daemon.start()
    assert ("a" in listed(lab, daemon, "export")) == has_its_name
    assert (records_of(lab, daemon) / "a.export").exists() == has_its_name
    assert (lab.dir / "a.img").exists()


@pytest.mark.parametrize("arguments, words", [
    (["a/b", "new", "--size", "1M"], "'/'"),
    (["a@b", "new", "--size", "1M"], "'@'"),
    (["a\x1b[2J", "new", "--size", "1M"], "control character"),
    (["..", "new", "--size", "1M"], "cannot start"),
    (["x" * 101, "new", "--size", "1M"], "1 to 100 bytes"),
    (["a\nro", "new", "--size", "1M"], "line break"),
    (["taken", "new", "--size", "1M"], "another export has that name"),
    (["a", "precious", "--size", "1M"], "nothing is ever overwritten"),
    (["a", "dangling", "--size", "1M"], "nothing is ever overwritten"),
    (["a", "new"], "No such file"),
    (["a", "nowhere/new", "--size", "1M"], "folder is missing"),
    (["a", "new", "--size", "0"], "bad value"),
    (["a", "new", "--size", "99999999999T"], "bad value"),
    (["a", "new", "--size", "15T", "--preallocate"], "does not fit"),
    (["a", "new", "--preallocate"], "give --size"),
    (["a", "new", "--size", "1M", "iops=many"], "iops"),
    (["a", "new", "--size", "1M", "fast"], "'fast' is not an option"),
    (["a", "new", "--size", "1M", "id=one"], "same id"),
    (["a", "new", "--from", "nosuch"], "there is no 'nosuch'"),
    (["a", "nbd://127.0.0.1:1", "--size", "1M"], "only a file"),
])
def test_a_bad_add_leaves_nothing_behind(lab, daemon, arguments, words):
    (lab.dir / "precious").write_text("data")
    (lab.dir / "dangling").symlink_to("new")
    ask(lab, daemon, "export add", "taken", lab.image(), "id=one")
    refused = ask(lab, daemon, "export add", *arguments, status=None)
    assert refused.status in (1, 2) and words in refused.log and "\x1b" not in refused.log
    assert not (lab.dir / "new").exists() and (lab.dir / "precious").read_text() == "data"
    assert list(listed(lab, daemon.restart(), "export")) == ["taken"]


def test_a_change_that_cannot_be_stored_does_not_happen(lab, daemon):
    ask(lab, daemon, "export add", "a", lab.image())
    for name in "a", "b":
        (records_of(lab, daemon) / f"{name}.export.new").mkdir()
    for command in ["export set", "a", "iops=5"], ["export add", "b", "b.img", "--size", "1M"]:
        assert "state file" in ask(lab, daemon, *command, status=1).log
    exports = listed(lab, daemon, "export")
    assert list(exports) == ["a"] and exports["a"]["iops"] == 0
    assert not (lab.dir / "b.img").exists()


def test_a_command_that_hangs_holds_up_only_its_own_name(lab, daemon, storage):
    file = storage.as_file()
    with storage.frozen_file():
        first = lab.spawn(FARBLK, "export", "add", "a", file)
        wait_for(lambda: daemon.waits_in_kernel("fuse|request_wait"), "the first command to hang")
        second = ask(lab, daemon, "export add", "a", "other", "--size", "1M", status=1)
        assert "another command" in second.log and not (lab.dir / "other").exists()
        ask(lab, daemon, "export add", "b", "other", "--size", "1M")
    assert first.wait() == 0


def test_remove_refuses_an_export_in_use_and_frees_its_file(lab, daemon):
    image = lab.image()
    ask(lab, daemon, "export add", "a", image)
    reader = lab.connect(daemon.uri_of("nbd") + "/a")
    assert "in use" in ask(lab, daemon, "export remove", "a", status=1).log
    reader.shutdown()
    mapping = lab.map("a", daemon.uri)
    lab.connect(mapping.uri).pwrite(b"kept", 0)
    assert "writes to it" in ask(lab, daemon, "export remove", "a", status=1).log
    mapping.kill()
    wait_for(lambda: "expected back" in ask(lab, daemon, "export remove", "a", status=1).log)

    ask(lab, daemon, "export remove", "a", "--force")
    assert read_at(image, 0, 4) == b"kept"
    ask(lab, daemon, "export add", "a", image, "sector-size=4096")


def test_set_keeps_clients_and_says_what_it_cannot_change(lab, daemon):
    ask(lab, daemon, "export add", "a", lab.image(), "ro", "allow=127.0.0.1")
    uri = daemon.uri_of("nbd") + "/a"
    reader = lab.connect(uri)
    ask(lab, daemon, "export set", "a", "rw", "iops=1000", "no-trim", "allow=127.0.0.0/8")
    lab.connect(uri).pwrite(b"x", 0)
    for option in "direct", "id=x", "sector-size=4096":
        refused = ask(lab, daemon, "export set", "a", "iops=1", option, status=1)
        assert f"'{option.split('=')[0]}' cannot change" in refused.log
    for option in "ro", "shared":
        assert "in use" in ask(lab, daemon, "export set", "a", option, status=1).log
    assert reader.pread(1, 0) == b"x" and listed(lab, daemon, "export")["a"]["iops"] == 1000

    ask(lab, daemon, "export set", "a", "allow=192.0.2.1")
    wait_for(lambda: error_of(reader.pread, 1, 0), "the revoked client to be dropped")
    ask(lab, daemon, "export set", "a", "allow=anyone", "ro")
    assert lab.connect(uri).is_read_only()


@pytest.mark.parametrize("way", ["direct", "mapping"])
def test_no_trim_keeps_an_image_allocated(lab, daemon, way):
    ask(lab, daemon, "export add", "a", "a.img", "--size", "8M", "--preallocate")
    disk = lab.connect(daemon.uri_of("nbd") if way == "direct" else lab.map("a", daemon.uri).uri)
    disk.pwrite(b"x" * MIB, 0)
    disk.trim(8 * MIB, 0)
    disk.zero(8 * MIB, 0)
    assert allocated(lab.dir / "a.img") >= 8 * MIB and disk.pread(MIB, 0) == bytes(MIB)
    ask(lab, daemon, "export set", "a", "trim")
    disk.trim(8 * MIB, 0)
    assert allocated(lab.dir / "a.img") < MIB


def test_exports_d_and_names_that_are_defined_twice(lab):
    config, folder = lab.dir / "farblkd.conf", lab.dir / "exports.d"
    folder.mkdir()
    config.write_text(f"listen = {LISTEN}\n[export.a]\npath = {lab.image()}\n")
    (folder / "b.conf").write_bytes(f"\ufeff[export.b]\r\npath = {lab.image()}\r\niops=7".encode())
    for ignored in "b.conf~", ".b.conf", "b.conf.dpkg-old":
        (folder / ignored).write_text("nonsense")
    daemon = lab.daemon("--config", config)
    ask(lab, daemon, "export add", "c", lab.image())
    assert listed(lab, daemon, "export")["b"]["iops"] == 7
    for command in ["export set", "b", "iops=1"], ["export remove", "b"], ["export add", "b", "x"]:
        assert "b.conf:1" in ask(lab, daemon, *command, status=1).log

    for name, place in ("a", "farblkd.conf:2"), ("b", "b.conf:1"), ("c", "c.export"):
        (folder / "twin.conf").write_text(f"\n[export.{name}]\npath = {lab.image()}\n")
        for log in (put(lab, daemon, "reload", "1", status=1).log,
                    lab.run(*daemon.argv, "--check", status=1).log):
            assert "twin.conf:2" in log and place in log
    daemon.stop()
    assert daemon.start(wait=False).wait() == 1 and "twin.conf:2" in daemon.log
    (folder / "twin.conf").write_text("threads = 2\n")
    assert "twin.conf:1" in lab.run(*daemon.argv, "--check", status=1).log


def test_the_attributes_keep_their_meaning(lab, daemon):
    put(lab, daemon, "add_export", f"passing={lab.image()}")
    ask(lab, daemon, "export add", "stored", lab.image())
    assert list(listed(lab, daemon.restart(), "export")) == ["stored"]
    put(lab, daemon, "exports/stored/remove_export", "1")
    assert not listed(lab, daemon.restart(), "export")


def test_a_second_daemon_on_one_state_directory_gets_no_stored_export(lab, daemon):
    ask(lab, daemon, "export add", "a", lab.image(), "ro")
    second = lab.daemon("--state-dir", records_of(lab, daemon).parent)
    assert not listed(lab, second, "export")
    assert "--state-dir of its own" in ask(lab, second, "export add", "a", "x", status=1).log
    assert "--state-dir of its own" in ask(lab, second, "status", "--check", status=1).output


@pytest.mark.parametrize("changes, words", [({"export-format": "2"}, "format 2"),
                                            ({"option.0": "novel", "options": "1"}, "novel"),
                                            (None, "damaged")])
def test_a_record_that_cannot_be_read_costs_only_its_own_export(lab, daemon, changes, words):
    for name in "bad", "good":
        ask(lab, daemon, "export add", name, lab.image())
    record = records_of(lab, daemon) / "bad.export"
    rewrite_state(record, **changes) if changes else record.write_text("nonsense")
    exports = listed(lab, daemon.restart(), "export")
    assert exports["good"]["status"] == "available" and words in exports["bad"]["problem"]
    assert words in lab.run(*daemon.argv, "--check", status=1).log
    ask(lab, daemon, "export remove", "bad")
    ask(lab, daemon, "status", "--check")
