"""Edits state files, in format 1 of docs/internals/formats.md, and makes them hang."""
import contextlib
import fcntl
import signal
from pathlib import Path

from harness import values_of


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value ^ 0xFFFFFFFF


def pretend_reboot(daemon):
    """Its next start takes the host's cache for another one."""
    for file in Path(values_of("--state-dir", daemon.argv)[-1]).glob("*.claims"):
        rewrite_state(file, cache="an-earlier-boot")


def rewrite_state(file, copy=None, **changes):
    """Writes `file` back with other values, or to `copy` if that is given. None removes a key."""
    signature, *lines, _ = file.read_text().splitlines()
    values = dict(line.split(" ", 1) for line in lines) | changes
    body = "".join([signature + "\n", *(f"{key} {value}\n" for key, value in values.items()
                                        if value is not None)])
    (copy or file).write_text(f"{body}crc32c {crc32c(body.encode()):08x}\n")


def draft_of(folder, pattern):
    """Where the next version of the one state file that matches is written first."""
    (file,) = folder.glob(pattern)
    return file.with_name(file.name + ".new")


@contextlib.contextmanager
def hanging(path):
    """Opening `path` waits until the end of the block. It yields a test for whether anyone does."""
    path.unlink(missing_ok=True)
    with path.open("w") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGWINCH)  # The usual one would end this process.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK
