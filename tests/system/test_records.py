"""Commands, records and disks stay in step, and leave nothing behind."""
import os
import shutil

import pytest

from daemon_tools import NBD, ask, error_of, get, listed, put
from harness import FARBLK, FARBLKD, KIB, LISTEN, MIB, wait_for
from state_files import hanging

BLOCK = b"data" * KIB


@pytest.fixture
def state(lab):
    return lab.path("state")


@pytest.fixture
def daemon(lab, state):
    return lab.daemon("--listen", LISTEN, "--listen", NBD, "--state-dir", state)


def files_in(state):
    return sorted(str(file.relative_to(state)) for file in state.rglob("*") if file.is_file())


def test_a_mapping_that_starts_during_a_command_finds_its_result(lab, state, daemon):
    ask(lab, daemon, "export add", "vm", lab.image())
    with hanging(state / "exports/vm.export.new") as is_awaited:
        command = lab.spawn(FARBLK, "export", "set", "--control", daemon.control, "vm", "ro")
        wait_for(is_awaited, "the command to be past its check")
        mapping = lab.map("vm", daemon.uri, "--session", "early", wait=False)
        wait_for(lambda: "early" in get(lab, daemon, "rtrs-server"), "the mapping to connect")
        assert "another command" in ask(lab, daemon, "export remove", "vm", status=1).log
    assert command.wait() == 0
    mapping.wait_until_ready()
    assert lab.connect(mapping.uri).is_read_only()
    assert "opened export vm for writing" not in daemon.log


@pytest.mark.parametrize("command", ["add b b.img --size 1M", "set a iops=7", "remove a"])
def test_after_a_failed_sync_the_listing_is_what_a_restart_finds(lab, state, command):
    obey_modes = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    daemon = lab.daemon("--state-dir", state, prefix=obey_modes if os.getuid() == 0 else ())
    ask(lab, daemon, "export add", "a", lab.image())

    def listing():
        return {name: one["iops"] for name, one in listed(lab, daemon, "export").items()}

    verb, *words = command.split()
    (state / "exports").chmod(0o300)  # Its files can change, but it cannot be opened for a sync.
    assert "cannot sync" in ask(lab, daemon, f"export {verb}", *words, status=1).log
    (state / "exports").chmod(0o700)
    before = listing()
    daemon.restart()
    assert listing() == before and (lab.dir / "b.img").exists() == ("b" in before)


@pytest.mark.parametrize("option", ["trim", "shared"])
def test_an_export_that_is_removed_leaves_no_record(lab, state, daemon, option):
    for number in range(3):
        ask(lab, daemon, "export add", "vm", f"{number}.img", "--size", "1M", option)
        mapping = lab.map("vm", daemon.uri)
        lab.connect(mapping.uri).pwrite(BLOCK, 0)
        ask(lab, mapping, "unmap", "vm", "--force")
        assert len(files_in(state)) == 3
        ask(lab, daemon, "export remove", "vm")
        assert files_in(state) == ["exports/lock"]


@pytest.mark.parametrize("option", ["trim", "shared"])
def test_the_record_stays_for_a_writer_that_is_away(lab, daemon, option):
    image = lab.image()
    ask(lab, daemon, "export add", "vm", image, option)
    disk = lab.connect(lab.map("vm", daemon.uri).uri)
    disk.pwrite(BLOCK, 0)
    ask(lab, daemon, "export remove", "vm", "--force")
    ask(lab, daemon, "export add", "vm", image, option)
    assert disk.pread(len(BLOCK), 0) == BLOCK


def test_a_sharer_does_not_resume_on_a_record_that_was_made_anew(lab, daemon):
    image = lab.image()
    ask(lab, daemon, "export add", "vm", image, "shared")
    disk = lab.connect(lab.map("vm", daemon.uri).uri)
    disk.pwrite(BLOCK, 0)
    disk.flush()
    ask(lab, daemon, "export remove", "vm", "--force")
    ask(lab, daemon, "export add", "other", image)
    writer = lab.connect(daemon.uri_of("nbd") + "/other")
    writer.pwrite(BLOCK, MIB)
    writer.shutdown()
    ask(lab, daemon, "export remove", "other")
    ask(lab, daemon, "export add", "vm", image, "shared")
    assert error_of(disk.pwrite, BLOCK, 0) == "EIO"


def test_a_start_removes_the_drafts_of_a_killed_daemon_and_nothing_else(lab, state, daemon):
    daemon.kill()
    for name in "a.claims.new", "a.sync-error.new", "exports/a.export.new", "notes.new":
        (state / name).write_text("half")
    daemon.start()
    assert files_in(state) == ["exports/lock", "notes.new"]


def test_a_snapshot_file_without_a_record_or_a_label_is_taken_up_but_closed(lab, daemon):
    image = lab.image(MIB, name="vm.img")
    for name, mode in ("old", 0o400), ("someones-copy", 0o600):
        shutil.copy(image, f"{image}@{name}")
        os.chmod(f"{image}@{name}", mode)
    assert "exports/vm@old/accept_disk" in ask(lab, daemon, "export add", "vm", image).log
    assert [(name, one["status"]) for name, one in listed(lab, daemon, "snapshot").items()] == [
        ("old", "orphaned")]
    assert error_of(lab.connect, daemon.uri_of("nbd") + "/vm@old")
    put(lab, daemon, "exports/vm@old/accept_disk", "1")
    assert lab.connect(daemon.uri_of("nbd") + "/vm@old").is_read_only()
    ask(lab, daemon, "snapshot delete", "vm", "old", "--force")
    assert not os.path.exists(f"{image}@old")


@pytest.mark.parametrize("name", ["a.claims", "exports/b.export", "exports/lock", "a.claims.new"])
def test_a_named_pipe_as_a_state_file_hangs_nothing(lab, state, name):
    (state / "exports").mkdir(parents=True)
    os.mkfifo(state / name)
    daemon = lab.daemon("--state-dir", state, "--export", f"a={lab.image()},id=a",
                        "--export", f"healthy={lab.image()}")
    is_harmless = name.endswith(".new")
    lab.connect(lab.map("a" if is_harmless else "healthy", daemon.uri).uri).pwrite(BLOCK, 0)
    assert is_harmless or f"{name}: it is not a regular file" in daemon.log


@pytest.mark.parametrize("option", ["--config", "--psk-file"])
def test_a_named_pipe_as_a_file_of_the_settings_is_refused(lab, option):
    os.mkfifo(lab.dir / "pipe")
    assert "named pipe" in lab.run(FARBLKD, "--check", option, lab.dir / "pipe", status=1).log


def test_the_pipe_of_a_shell_is_still_a_config_file(lab):
    script = f"{FARBLKD} --check --config <(echo 'threads = many')"
    assert "many" in lab.run("bash", "-c", script, status=1).log
