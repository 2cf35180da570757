"""Loop devices and mounts that go away with their scenario."""
import os
import subprocess

from harness import MIB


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


def new_filesystem(lab, kind):
    backing = lasting_image(lab, 320 * MIB)
    lab.run("modprobe", kind)
    lab.run(f"mkfs.{kind}", "-q", backing)
    return backing
