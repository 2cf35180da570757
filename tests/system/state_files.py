"""Edits state files, in format 1 of docs/reliability.md."""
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
