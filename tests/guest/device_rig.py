"""Mappings as block devices, and what sysfs says of them."""
import re
import subprocess
from pathlib import Path

import pytest

from harness import FARBLK, wait_for

BOTH_KINDS = pytest.mark.parametrize("kind", ["nbd", "ublk"])
IO_ERROR = re.compile(r"I/O error|EXT4-fs error|Remounting filesystem read-only")


def attribute(device, name):
    return Path("/sys/block", Path(device).name, name).read_text().strip()


def size_of(device):
    """Zero once it is detached, after which an NBD device stays and a ublk device goes."""
    return int(attribute(device, "size")) * 512 if Path(device).exists() else 0


def requests_in_flight(device):
    return sum(map(int, attribute(device, "inflight").split()))


def wait_for_progress(worker):
    """For busy_filesystem.py."""
    goal = len(worker.output.split()) + 2  # The first round may have ended already.
    wait_for(lambda: not worker.running or len(worker.output.split()) >= goal, "I/O to go on")
    assert worker.running, worker.log


class Machine:
    """Attaches and mounts, and leaves no device behind that could block a later scenario."""

    def __init__(self, lab, kind):
        self.lab, self.kind, self._mappings, self._mounts = lab, kind, [], []
        lab.run("modprobe", {"nbd": "nbd", "ublk": "ublk_drv"}[kind])

    def device(self, number):
        return {"nbd": "/dev/nbd", "ublk": "/dev/ublkb"}[self.kind] + str(number)

    def attach(self, path, *arguments, export="disk", device=None, **options):
        device = device or {"nbd": "auto", "ublk": "ublk"}[self.kind]
        mapping = self.lab.map(export, path, "--device", device, *arguments, **options)
        self._mappings.append((mapping, mapping.uri))
        return mapping

    def mount_new_ext4(self, device):
        folder = self.lab.path("mount")
        folder.mkdir()
        self.lab.run("mkfs.ext4", "-q", device)
        self.lab.run("mount", device, folder)
        self._mounts.append(folder)
        return folder

    def unmap(self, mapping, *options, name="disk", status=0):
        return self.lab.farblk("unmap", name, "--control", mapping.control, *options, status=status)

    def clean_up(self):
        for mapping, device in self._mappings:
            if size_of(device) > 0:
                subprocess.run(["nbd-client", "-d", device] if self.kind == "nbd" else
                               [FARBLK, "unmap", "--force", device, "--control", mapping.control],
                               capture_output=True)
        for folder in self._mounts:
            subprocess.run(["umount", "-lq", folder], capture_output=True)
