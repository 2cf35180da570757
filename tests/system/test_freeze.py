"""farblk freeze holds writes, and always lets them go again."""
import os
import signal

import pytest

from daemon_tools import NBD, ask, get
from harness import FARBLK, LISTEN, Pending, read_at, wait_for


class Frozen:
    """A freeze whose command runs until `finish()`."""

    def __init__(self, lab, *arguments):
        self._pid_file, self._end = lab.path("pid"), lab.path("end")
        script = (f"echo $$ >{self._pid_file}; "
                  f"while test -e {self._pid_file} -a ! -e {self._end}; do sleep 0.02; done")
        self.process = lab.spawn(FARBLK, "freeze", *arguments, "--", "sh", "-c", script)

    def has_begun(self):
        return self._pid_file.exists() and self._pid_file.read_text()

    def wait(self):
        self.command_pid = int(wait_for(self.has_begun, "the command"))
        return self

    def finish(self):
        self._end.touch()
        return self.process.wait()


@pytest.fixture
def daemon(lab):
    return lab.daemon("--listen", LISTEN, "--listen", NBD, "--slow-request", "0.1",
                      "--export", f"a={lab.image(name='a')}",
                      "--export", f"b={lab.image(name='b')}", "--export", f"other={lab.image()}")


def held_write(daemon, disk, name):
    write = Pending(disk, b"new")
    daemon.wait_for_log(f"export {name}: slow request: .* a write .* is waiting for the gate")
    return write


def test_it_holds_the_writes_of_several_exports_and_nothing_else(lab, daemon):
    disks = {"a": lab.connect(lab.map("a", daemon.uri).uri),
             "b": lab.connect(daemon.uri_of("nbd") + "/b")}
    for disk in disks.values():
        disk.pwrite(b"old", 0)
    frozen = Frozen(lab, "a", "b", "a").wait()
    writes = [held_write(daemon, disk, name) for name, disk in disks.items()]
    lab.connect(daemon.uri_of("nbd") + "/other").pwrite(b"x", 0)
    for name, disk in disks.items():
        assert disk.pread(3, 0) == read_at(lab.dir / name, 0, 3) == b"old"
    assert get(lab, daemon, "exports/a/status") == "frozen"
    assert Frozen(lab, "a").wait().finish() == 0 and read_at(lab.dir / "a", 0, 3) == b"old"
    assert frozen.finish() == 0
    for write in writes:
        write.wait()


@pytest.mark.parametrize("ending", ["timeout", "command killed", "farblk killed", "daemon killed",
                                    "daemon stopped"])
def test_it_always_thaws_and_an_early_end_is_a_failure(lab, daemon, ending):
    disk = lab.connect(lab.map("a", daemon.uri).uri)
    frozen = Frozen(lab, "a", "--timeout", "2" if ending == "timeout" else "3600").wait()
    write = Pending(disk, b"new") if ending == "timeout" else held_write(daemon, disk, "a")
    if ending == "command killed":
        os.kill(frozen.command_pid, signal.SIGKILL)
    elif ending == "farblk killed":
        frozen.process.kill()
    elif ending == "daemon killed":
        daemon.restart()
    elif ending == "daemon stopped":
        assert daemon.stop() == 0
        daemon.start()
    write.wait()
    assert frozen.finish() != 0
    assert ("ended early" in frozen.process.log) == (ending == "timeout" or "daemon" in ending)


def test_the_command_waits_for_started_writes_and_a_flush(lab, storage):
    daemon = lab.daemon("--listen", NBD, "--export", f"a={storage.uri}", "--slow-request", "0.1")
    disk = lab.connect(daemon.uri)
    storage.trap_next("write")
    write = Pending(disk, b"old")
    storage.wait_until_stuck()
    too_short = Frozen(lab, "a", "--timeout", "0.3")
    assert too_short.process.wait() == 1 and not too_short.has_begun()
    disk.pwrite(b"thawed, though the first write still hangs", 4096)

    frozen = Frozen(lab, "a")
    wait_for(lambda: get(lab, daemon, "exports/a/status") == "frozen")
    assert write.stays_unanswered(0.3) and not frozen.has_begun()
    storage.fail("flush", "EIO")
    storage.let_go()
    assert frozen.process.wait() == 1 and "cannot be flushed" in frozen.process.log
    storage.mend("flush")
    assert "cannot be flushed" in ask(lab, daemon, "freeze", "a", "--", "true", status=1).log


@pytest.mark.parametrize("arguments, status, words", [
    (["a", "--", "sh", "-c", "exit 7"], 7, ""),
    (["a", "--", "no-such-program"], 127, "cannot run no-such-program"),
    (["a", "nosuch", "--", "touch", "ran"], 1, "no such export"),
    (["a", "touch", "ran"], 2, "needs --"),
    (["--", "touch", "ran"], 2, "missing"),
    (["a", "--timeout", "0", "--", "touch", "ran"], 2, "above 0"),
])
def test_its_exit_status(lab, daemon, arguments, status, words):
    assert words in ask(lab, daemon, "freeze", *arguments, status=status).log
    lab.connect(daemon.uri_of("nbd") + "/a").pwrite(b"x", 0)
    assert not (lab.dir / "ran").exists()


def test_without_reflinks_a_snapshot_points_to_it(lab, memory_image, storage):
    daemon = lab.daemon("--export", f"file={memory_image}", "--export", f"upstream={storage.uri}")
    for name in "file", "upstream":
        refused = ask(lab, daemon, "snapshot create", name, "s", status=1)
        assert "reflinks" in refused.log and "farblk freeze" in refused.log
    assert not os.path.exists(f"{memory_image}@s")
    lab.connect(lab.map("file", daemon.uri).uri).pwrite(b"x", 0)
