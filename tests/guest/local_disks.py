"""Loop devices and mounts that go away with their scenario."""
import contextlib
import os
import shutil
import subprocess

from daemon_tools import NBD, ask, listed
from harness import LISTEN, MIB


def loop_device(lab, image, *options):
    lab.run("modprobe", "loop")
    device = lab.run("losetup", "--find", "--show", *options, image).output.strip()
    lab.defer(lambda: subprocess.run(["losetup", "--detach", device], capture_output=True))
    return device


def mount(lab, *arguments):
    folder = lab.path("mount")
    folder.mkdir()
    lab.run("mount", *arguments, folder)
    lab.defer(lambda: subprocess.run(["umount", "--lazy", "--quiet", folder]))
    return folder


def image_in(folder, size):
    (folder / "image").touch()
    os.truncate(folder / "image", size)
    return folder / "image"


def lasting_image(lab, size):
    """One that the daemon can identify, which it cannot on the guest's root, an overlay."""
    return image_in(mount(lab, "-t", "tmpfs", "none"), size)


def new_filesystem(lab, kind, *options):
    backing = lasting_image(lab, 320 * MIB)
    lab.run("modprobe", kind)
    lab.run(f"mkfs.{kind}", "-q", *options, backing)
    return backing


class Pool:
    """A daemon whose images are in a filesystem of their own."""

    def __init__(self, lab, kind="xfs", sector_size=512, mount_options="defaults", listen=LISTEN):
        backing = new_filesystem(lab, kind, *([f"-ssize={sector_size}"] if kind == "xfs" else []))
        self.lab, self.device = lab, loop_device(lab, backing, "--sector-size", sector_size)
        self.folder = mount(lab, "-o", mount_options, self.device)
        self.daemon = lab.daemon("--listen", listen, "--listen", NBD, "--metrics", "127.0.0.1:0")

    def ask(self, *arguments, **options):
        return ask(self.lab, self.daemon, *arguments, **options)

    def add(self, name, *options, **expected):
        return self.ask("export add", name, self.folder / name, *options, **expected)

    def open(self, name):
        return self.lab.connect(f"{self.daemon.uri_of('nbd')}/{name}")

    def snapshots(self):
        return listed(self.lab, self.daemon, "snapshot")

    def files(self):
        return sorted(os.listdir(self.folder))

    def fill(self, leaving=0):
        with open(self.folder / "filler", "ab") as filler:
            for size in 16 * MIB, 256 << 10, 4096:
                with contextlib.suppress(OSError):
                    while shutil.disk_usage(self.folder).free >= leaving + size:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, size)
