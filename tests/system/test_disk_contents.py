"""What the daemon finds on a disk before it serves it: a container, or another program's writes."""
import errno
import os
import shutil

import pytest

from daemon_tools import NBD, ask, get, put, serve
from harness import FARBLKD, KIB, LISTEN, MIB, error_of, wait_for

OLD, NEW = b"old." * KIB, b"new!" * KIB
PLACE = 3 * MIB + 8 * KIB  # Not among the blocks that the daemon samples.


@pytest.mark.parametrize("form, options", [
    ("qcow2", []), ("qcow", []), ("qed", []), ("vmdk", []), ("vhdx", []), ("vdi", []), ("vpc", []),
    ("parallels", []), ("vpc", ["-o", "subformat=fixed"]),
    ("vmdk", ["-o", "subformat=monolithicFlat"])])
def test_a_container_is_refused_with_a_command_that_works(lab, form, options):
    image, daemon = lab.path("image"), lab.daemon()
    lab.run("qemu-img", "create", "-f", form, *options, image, "8M")
    refusal = ask(lab, daemon, "export add", "disk", image, status=1).log
    lab.run(*refusal[refusal.index("qemu-img convert"):].split("'")[0].split())
    ask(lab, daemon, "export add", "disk", f"{image}.raw")
    ask(lab, daemon, "export add", "insisted", image, "format=raw")


def test_no_way_of_exporting_takes_a_container(lab):
    image = lab.image(MIB, "disk")
    lab.run("gzip", "--keep", image)
    assert "gunzip" in lab.run(FARBLKD, "--check", "--export", f"a={image}.gz,ro", status=1).log
    daemon = lab.daemon("--search-path", lab.dir, "--listen", NBD)
    lab.run("nbdinfo", daemon.uri + "/disk")
    lab.run("nbdinfo", daemon.uri + "/disk.gz", status=1)
    daemon.wait_for_log("it is a gzip image")


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_header_that_a_guest_writes_changes_nothing(lab, end):
    daemon, uri = serve(lab, "direct", lab.image())
    lab.connect(uri).pwrite(b"QFI\xfb\0\0\0\3", 0)
    getattr(daemon, end)()
    daemon.start()
    assert lab.connect(uri).pread(3, 0) == b"QFI" and "warning" not in daemon.log


class Stopped:
    """A mapping whose daemon has stopped, and a copy of the image from before its last write."""

    def __init__(self, lab):
        self.image, self.copy = lab.image(8 * MIB), lab.path("copy")
        self.daemon, uri = serve(lab, "mapping", self.image)
        self.disk = lab.connect(uri)
        self.disk.pwrite(OLD, PLACE)
        os.utime(self.image, (1, 1))  # Times are coarse, and the next write must get another.
        shutil.copy2(self.image, self.copy)
        self.disk.pwrite(NEW, PLACE)
        self.disk.flush()
        assert self.daemon.stop() == 0


@pytest.mark.parametrize("command", ["cp {} {}", "cp -p {} {}", "dd conv=notrunc if={} of={}"])
def test_a_mapping_does_not_resume_on_a_disk_that_was_rolled_back(lab, command):
    site = Stopped(lab)
    lab.run(*command.format(site.copy, site.image).split())
    site.daemon.start().restart()
    assert error_of(site.disk.pread, 512, PLACE) == errno.EIO


@pytest.mark.parametrize("command", ["chmod 600 {}", "ln {0} {0}.link", "truncate -s 16M {}",
                                     "cp --reflink=auto {0} {0}.copy"])
def test_what_changes_no_data_raises_no_alarm(lab, command):
    site = Stopped(lab)
    lab.run(*command.format(site.image).split())
    for _ in range(2):
        site.daemon.start()
        assert site.disk.pread(len(NEW), PLACE) == NEW
        assert site.daemon.stop() == 0 and "warning" not in site.daemon.log


def test_a_write_beside_a_writer_is_a_problem_until_it_is_accepted(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", "--listen", LISTEN)
    lab.map("disk", daemon.uri)

    def is_noticed():
        with image.open("r+b") as file:
            file.write(OLD)
        return "another program has written" in get(lab, daemon, "exports/disk/problem")

    wait_for(is_noticed, "the problem")
    wait_for(lambda: put(lab, daemon, "exports/disk/accept_disk", "1")
             and not get(lab, daemon, "exports/disk/problem"), "its end")
