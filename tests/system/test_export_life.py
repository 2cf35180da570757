"""The everyday verbs, and what scripts are told. Snapshots of files are in the guest."""
import json
import os
from pathlib import Path

import pytest

from daemon_tools import NBD, ask, get, listed, put
from harness import FARBLK, FARBLKD, GIB, LISTEN, MIB, values_of, wait_for
from state_files import rewrite_state


@pytest.fixture
def daemon(lab):
    return lab.daemon("--listen", LISTEN, "--listen", NBD)


def outcome(lab, daemon, *arguments, **expected):
    return json.loads(ask(lab, daemon, *arguments, "--json", **expected).output)


def code_of(lab, daemon, *arguments, status=1):
    return outcome(lab, daemon, *arguments, status=status)["error"]["code"]


def test_commands_can_be_repeated_and_say_whether_they_did_anything(lab, daemon):
    image = lab.dir / "vm.img"
    for command in [("export add", "vm", image, "--size", "1M", "--if-missing"),
                    ("export set", "vm", "iops=10", "allow=192.0.2.1", "allow=local", "sync"),
                    ("export resize", "vm", "2M"), ("export move", "vm", lab.dir / "moved.img")]:
        assert [outcome(lab, daemon, *command)["changed"] for _ in range(2)] == [True, False]
    fields = listed(lab, daemon, "export")["vm"]
    assert fields | {"allow": ["192.0.2.1", "local"], "allow_ro": [], "sync": True, "iops": 10,
                     "direct": False, "on_full": "wait", "size": 2 * MIB} == fields

    mapping = lab.map("vm", daemon.uri, "--session", "s")
    assert code_of(lab, daemon, "export add", "vm", image) == "exists"
    assert code_of(lab, daemon, "export remove", "vm", "--if-exists") == "in-use"
    assert code_of(lab, daemon, "snapshot delete", "vm", "none") == "missing"
    assert code_of(lab, daemon, "export resize", "vm", "1M") == "invalid"
    assert code_of(lab, daemon, "export resize", "vm", status=2) == "invalid"
    assert not outcome(lab, daemon, "snapshot delete", "vm", "none", "--if-exists")["changed"]
    policy = "set", "rtrs-client/s/mpath_policy", "round-robin"
    assert [outcome(lab, mapping, *policy)["changed"] for _ in range(2)] == [True, False]
    assert outcome(lab, mapping, "resume", "--all") == {"changed": False, "resumed": [],
                                                        "failed": []}
    assert code_of(lab, mapping, "export remove", "vm", "--if-exists") == "no-daemon"
    assert outcome(lab, mapping, "unmap", "vm")["changed"]
    assert [outcome(lab, daemon, "export remove", "vm", "--if-exists")["changed"]
            for _ in range(2)] == [True, False]
    ask(lab, daemon, "export add", "vm", lab.image())
    assert code_of(lab, daemon, "export add", "vm", lab.image(), "--if-missing") == "exists"
    daemon.stop()
    assert code_of(lab, daemon, "export remove", "vm", "--if-exists") == "no-daemon"


def test_sizes_are_read_as_people_type_them(lab, daemon):
    for number, (text, size) in enumerate([("1.5G", 1536 * MIB), ("10Gi", 10 * GIB), ("20B", 20),
                                           ("\u00a02\u00a0GB", 2 * GIB), ("0.1M", 26 * 4096)]):
        added = outcome(lab, daemon, "export add", number, lab.path("image"), f"--size={text}")
        assert added["export"]["size"] == size
    for command in ("export add", "vm", lab.dir / "vm", "--size", 20), ("export resize", 0, "+20"):
        assert "write 20G or 20M" in ask(lab, daemon, *command, status=2).log
    assert "only grow" in ask(lab, daemon, "export resize", 0, "--", "-1G", status=2).log
    assert not (lab.dir / "vm").exists()


def test_a_resize_adds_and_keeps_a_preallocated_image_so(lab, daemon):
    thin, thick = lab.dir / "thin", lab.dir / "thick"
    ask(lab, daemon, "export add", "thin", thin, "--size", "4M")
    ask(lab, daemon, "export add", "thick", thick, "--size", "4M", "--preallocate")
    mapping = lab.map("thick", daemon.uri)
    for name in "thin", "thick":
        ask(lab, daemon, "export resize", name, "+6M")
    assert thin.stat().st_size == 10 * MIB <= thick.stat().st_blocks * 512
    assert thin.stat().st_blocks == 0
    wait_for(lambda: lab.connect(mapping.uri).get_size() == 10 * MIB, "the mapping to grow")
    assert code_of(lab, daemon, "export resize", "thick", "+1P") == "no-space"
    assert thick.stat().st_size == 10 * MIB


def test_a_rename_keeps_the_disk_and_its_options(lab, daemon):
    for name in "old", "taken":
        ask(lab, daemon, "export add", name, lab.image(), "iops=900")
    before = listed(lab, daemon, "export")["old"]
    reader = lab.connect(daemon.uri_of("nbd") + "/old")
    assert code_of(lab, daemon, "export rename", "old", "new") == "in-use"
    reader.shutdown()
    for name, code in [("taken", "exists"), ("old", "exists"), ("a@b", "invalid"),
                       ("a/b", "invalid")]:
        assert code_of(lab, daemon, "export rename", "old", name) == code
    ask(lab, daemon, "export rename", "old", "new")
    for _ in range(2):
        after = listed(lab, daemon, "export")
        assert set(after) == {"new", "taken"}
        assert all(after["new"][key] == before[key] for key in ("disk_id", "path", "options"))
        lab.connect(daemon.uri_of("nbd") + "/new").pwrite(b"data", 0)
        daemon.restart()


def test_a_deletion_spares_a_file_that_is_in_use_otherwise(lab, daemon):
    image, link = lab.image(), lab.dir / "link"
    link.symlink_to(image)
    ask(lab, daemon, "export add", "vm", link)
    ask(lab, daemon, "export add", "second", image, "ro")
    delete = "export remove", "vm", "--delete", "--force"
    assert "also exported as second" in ask(lab, daemon, *delete, status=1).log
    ask(lab, daemon, "export remove", "second")
    with image.open("rb"):
        assert f"process {os.getpid()}" in ask(lab, daemon, *delete, status=1).log
    os.link(image, lab.dir / "other name")
    assert "hard links" in ask(lab, daemon, *delete, status=1).log
    os.unlink(lab.dir / "other name")
    reader = lab.connect(daemon.uri_of("nbd") + "/vm")
    assert code_of(lab, daemon, *delete[:-1]) == "in-use"
    assert image.exists() and reader.pread(1, 0) == b"\0"
    ask(lab, daemon, *delete)
    assert not image.exists() and listed(lab, daemon.restart(), "export") == {}


def test_a_deletion_spares_a_file_that_has_taken_the_name(lab, daemon):
    image = lab.image()
    ask(lab, daemon, "export add", "vm", image)
    os.rename(lab.image(), image)
    assert "replaced" in ask(lab, daemon, "export remove", "vm", "--delete", status=1).log
    assert image.exists()


def test_hints_are_close_and_never_destroy(lab):
    for words, hint in [("export lsit", "'list'"), ("stauts", "'status'"), ("export remvoe", None),
                        ("export mv", None), ("snapshot delte", None), ("snapshot restore", None),
                        ("export remove x --jsno", "--json"), ("export remove x --delte", None)]:
        said = lab.run(FARBLK, *words.split(), status=2).log
        assert f"did you mean {hint}?" in said if hint else "did you mean" not in said


def test_a_config_file_takes_the_spellings_of_the_command_line(lab):
    config = lab.dir / "config"
    config.write_text(f"--listen =\u00a0{NBD}\n[export.a]\npath=\u00a0{lab.image()}\u00a0# A.\n"
                      f"ro = yes\ntrim = no\nno-sync = yes\nbps =\u00a01.5M\n")
    daemon = lab.daemon("--config", config)
    assert get(lab, daemon, "exports/a/options") == "ro,no-trim,bps=1572864"
    for lines, message in ("ro = yes\nrw = yes", "already set"), ("xy = 1", "the keys are allow"):
        config.write_text(f"[export.a]\npath = /a\n{lines}\n")
        assert message in lab.run(FARBLKD, "--check", "--config", config, status=None).log


def test_only_accept_disk_gives_up_a_rollback_that_cannot_be_finished(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"vm={image}", "--listen", NBD)
    lab.connect(daemon.uri).pwrite(b"x", 0)
    daemon.kill()
    record, = Path(values_of("--state-dir", daemon.argv)[-1]).glob("*.claims")
    rewrite_state(record, **{"rolling-back-to": "a-lost-snapshot", "rollbacks": 1})
    reading = lab.daemon("--export", f"vm={image},ro", "--listen", NBD,
                         "--state-dir", record.parent)
    assert "rollback has not finished" in get(lab, reading, "exports/vm/problem")
    assert reading.stop() == 0
    daemon.start()
    put(lab, daemon, "exports/vm/release_claim", 1)
    assert "rollback has not finished" in get(lab, daemon, "exports/vm/problem")
    put(lab, daemon, "exports/vm/accept_disk", 1)
    assert lab.connect(daemon.uri).pread(1, 0) == b"x"


def test_an_export_whose_deletion_has_failed_keeps_its_record(lab, daemon):
    (folder := lab.dir / "pool").mkdir()
    ask(lab, daemon, "export add", "vm", folder / "vm.img", "--size", "1M")
    if lab.run("chattr", "+a", folder, status=None).status != 0:
        folder.chmod(0o500)  # That stops only a user other than root.
    try:
        ask(lab, daemon, "export remove", "vm", "--delete", status=1)
    finally:
        lab.run("chattr", "-a", folder, status=None)
        folder.chmod(0o700)
    assert daemon.stop() == 0
    folder.rename(lab.dir / "not mounted yet")
    assert list(listed(lab, daemon.start(), "export")) == ["vm"]
