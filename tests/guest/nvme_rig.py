"""The kernel's NVMe/TCP host, driven by nvme-cli."""
import mmap
import os
import re
import subprocess
from pathlib import Path

from device_rig import IO_ERROR
from harness import wait_for

CONTROLLERS = Path("/sys/class/nvme")


def port_and_host(uri):
    host, _, port = uri.partition("://")[2].rpartition(":")
    return ["--transport=tcp", f"--traddr={host.strip('[]')}", f"--trsvcid={port}"]


class LinuxHost:
    def __init__(self, lab):
        self.lab, self._mounts = lab, []
        lab.run("modprobe", "nvme-tcp")

    def controllers(self, nqn=None):
        return sorted(one for one in CONTROLLERS.glob("nvme*")
                      if nqn in (None, self._read(one / "subsysnqn")))

    def states(self, nqn=None):
        return [self._read(one / "state") for one in self.controllers(nqn)]

    def path_states(self):
        return sorted(map(self._read, CONTROLLERS.glob("nvme*/nvme*/ana_state")))

    @staticmethod
    def _read(path):
        try:
            return path.read_text().strip()
        except OSError:  # It is just going.
            return ""

    def connect(self, uri, nqn, *options, status=0):
        """Linux would otherwise wait 10 s before each attempt to reconnect."""
        self.lab.run("nvme", "connect", *port_and_host(uri), f"--nqn={nqn}", "--reconnect-delay=1",
                     *options, status=status)
        return self.device(nqn) if status == 0 else None

    def device(self, nqn):
        def find():
            for block in Path("/sys/block").glob("nvme*"):
                if "c" not in block.name and self._read(block / "device/subsysnqn") == nqn:
                    return Path("/dev", block.name).exists() and f"/dev/{block.name}"
        return wait_for(find, "the device")

    def disconnect(self, nqn):
        self.lab.run("nvme", "disconnect", f"--nqn={nqn}")

    def mount_new(self, kind, device):
        folder = self.lab.path("mount")
        folder.mkdir()
        self.lab.run(f"mkfs.{kind}", "-q", device)
        self.lab.run("mount", device, folder)
        self._mounts.append(folder)
        return folder

    def clean_up(self):
        # All at once, since one waits for requests that another still hopes to carry.
        deletions = [subprocess.Popen(["sh", "-c", f"echo 1 >{controller}/delete_controller"])
                     for controller in self.controllers()]
        for deletion in deletions:
            deletion.wait()
        for folder in self._mounts:
            subprocess.run(["umount", "-lq", folder], capture_output=True)


def write_directly(device, data, offset=0):
    """Returns the errno value, or 0."""
    buffer = mmap.mmap(-1, len(data))
    buffer[:] = data
    descriptor = os.open(device, os.O_WRONLY | os.O_DIRECT)
    try:
        os.pwrite(descriptor, buffer, offset)
        return 0
    except OSError as error:
        return error.errno
    finally:
        os.close(descriptor)


def has_io_errors(kernel_log):
    """When a path fails, Linux gives up its read-ahead, and reads that again if it is needed."""
    return IO_ERROR.search(re.sub(r"I/O error.*\(READ\) flags 0x\w*8\w700\b", "", kernel_log))
