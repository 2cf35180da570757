"""Mappings as block devices, and what sysfs says of them."""
import re
import subprocess
from pathlib import Path

IO_ERROR = re.compile(r"I/O error|EXT4-fs error|Remounting filesystem read-only")


def attribute(device, name):
    return Path("/sys/block", Path(device).name, name).read_text().strip()


def size_of(device):
    return int(attribute(device, "size")) * 512


class Machine:
    """Attaches and mounts, and leaves no device behind that could block a later scenario."""

    def __init__(self, lab):
        self.lab, self._devices, self._mounts = lab, [], []

    def attach(self, path, *arguments, export="disk", device="auto", **options):
        mapping = self.lab.map(export, path, "--device", device, *arguments, **options)
        self._devices.append(mapping.uri)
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
        for device in self._devices:
            if size_of(device) > 0:
                subprocess.run(["nbd-client", "-d", device], capture_output=True)
        for folder in self._mounts:
            subprocess.run(["umount", "-lq", folder], capture_output=True)
