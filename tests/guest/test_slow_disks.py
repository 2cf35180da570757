"""A device that stalls or a filesystem that is frozen harms only the exports on it."""
import contextlib
import signal
import subprocess

import nbd

from daemon_tools import NBD, get
from harness import FARBLK, KIB, LISTEN, MIB, Pending, wait_for
from local_disks import image_in, loop_device, mount
from proxy import Proxy

BLOCK = b"data" * KIB


def filesystem(lab):
    image = lab.image(32 * MIB)
    lab.run("mkfs.ext4", "-q", image)
    return mount(lab, loop_device(lab, image))


@contextlib.contextmanager
def frozen(lab, folder):
    lab.run("fsfreeze", "--freeze", folder)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", folder], check=True)


class Neighbour:
    """A healthy export on a real filesystem, on the one worker of a daemon that has others."""

    def __init__(self, lab, *arguments):
        self._lab = lab
        self.daemon = lab.daemon("--export", f"healthy={image_in(filesystem(lab), 8 * MIB)}",
                                 "--threads", "1", "--listen", LISTEN, "--listen", NBD, *arguments)
        self._path = Proxy(lab, self.daemon.uri)
        self._disk = lab.connect(lab.map("healthy", self._path.uri, "--path-timeout", "5").uri)

    def connect(self, export):
        return self._lab.connect(f"{self.daemon.uri_of('nbd')}/{export}")

    def in_flight(self, export):
        return int(get(self._lab, self.daemon, f"exports/{export}/stats/in_flight"))

    def assert_unharmed(self):
        Pending(self._disk, BLOCK).wait()
        Pending(self._disk).wait()
        assert self._path.connections == 1, "it has lost its path"
        self._path.heal()  # It can reconnect, too.
        Pending(self._disk, BLOCK).wait()
        self._lab.farblk("status", "--control", self.daemon.control)


def send_all(disk):
    while disk.aio_get_direction() & nbd.AIO_DIRECTION_WRITE:
        disk.poll(-1)


def wait_for_all(disk, cookies):
    for cookie in cookies:
        while not disk.aio_command_completed(cookie):
            disk.poll(-1)


def test_a_stalled_device_with_a_full_queue(lab):
    folder, ready = lab.path("mount"), lab.path("ready")
    folder.mkdir()
    lab.run("modprobe", "fuse")
    fuse = lab.spawn("nbdfuse", "-P", ready, folder / "disk",
                     "--command", "nbdkit", "-s", "--exit-with-parent", "memory", "1G")
    lab.defer(lambda: subprocess.run(["fusermount3", "-quz", folder]))
    wait_for(ready.exists, "nbdfuse to start")
    neighbour = Neighbour(lab, "--export", f"stalled={loop_device(lab, folder / 'disk')}")
    disk = neighbour.connect("stalled")
    fuse.freeze()
    try:
        reads = [disk.aio_pread(nbd.Buffer(512), (block + 1) * MIB) for block in range(600)]
        send_all(disk)
        wait_for(lambda: neighbour.in_flight("stalled") >= 128, "the device's queue to fill")
        neighbour.assert_unharmed()
    finally:
        fuse.signal(signal.SIGCONT)
    wait_for_all(disk, reads)


def test_a_frozen_filesystem_with_writes_and_a_resize(lab):
    folder = filesystem(lab)
    direct = image_in(folder, 8 * MIB).rename(folder / "direct")
    neighbour = Neighbour(lab, "--export", f"direct={direct},direct",
                          "--export", f"cached={image_in(folder, 8 * MIB)}")
    disks = {name: neighbour.connect(name) for name in ("direct", "cached")}
    with frozen(lab, folder):
        writes = {name: [disk.aio_pwrite(BLOCK, block * len(BLOCK)) for block in range(64)]
                  for name, disk in disks.items()}
        for name, disk in disks.items():
            send_all(disk)
            wait_for(lambda: neighbour.in_flight(name) == 64, "the writes to hang")
        resize = lab.spawn(FARBLK, "set", "exports/cached/resize", "16M",
                           "--control", neighbour.daemon.control)
        neighbour.assert_unharmed()
        assert resize.running
    assert resize.wait() == 0
    for name, disk in disks.items():
        wait_for_all(disk, writes[name])
    assert get(lab, neighbour.daemon, "exports/cached/size_bytes") == str(16 * MIB)


def test_a_frozen_state_directory(lab):
    state = filesystem(lab)
    neighbour = Neighbour(lab, "--state-dir", state, "--export", f"other={lab.image()}")
    leaver = lab.map("other", neighbour.daemon.uri)
    with frozen(lab, state):
        lab.farblk("unmap", "other", "--control", leaver.control)
        neighbour.assert_unharmed()
