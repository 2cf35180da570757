"""The server really loses its cache, under a filesystem that is mounted on the client."""
import fcntl
import os
import random
import re
import struct
import sys
from pathlib import Path

from daemon_tools import get
from device_rig import BOTH_KINDS, IO_ERROR, wait_for_progress
from harness import MIB, wait_for
from local_disks import image_in, loop_device, mount, new_filesystem
from state_files import pretend_reboot

SHUT_DOWN, WITHOUT_WRITING_ANYTHING = 0x8004587D, 2  # FS_IOC_SHUTDOWN


class Host:
    def __init__(self, lab):
        self._lab, self._device = lab, loop_device(lab, new_filesystem(lab, "xfs"))
        self._folder = mount(lab, self._device)
        self.image = image_in(self._folder, 64 * MIB)
        os.sync()
        self.daemon = lab.daemon("--export", f"disk={self.image}")

    def cut_power(self):
        self.daemon.freeze()
        folder = os.open(self._folder, os.O_RDONLY)
        fcntl.ioctl(folder, SHUT_DOWN, struct.pack("I", WITHOUT_WRITING_ANYTHING))
        os.close(folder)
        self.daemon.kill()
        wait_for(lambda: self._lab.run("umount", self._folder, status=None).status == 0, "umount")
        self._lab.run("mount", self._device, self._folder)
        pretend_reboot(self.daemon)


@BOTH_KINDS
def test_a_mounted_ext4_outlives_power_cuts_at_the_server(lab, machine, kernel_log):
    host = Host(lab)
    mapping = machine.attach(host.daemon.uri, "--idle-flush", "0", "--session", "s",
                             "--queues", "2" if machine.kind == "ublk" else "1")
    folder = machine.mount_new_ext4(mapping.uri)
    data = random.Random(1).randbytes(MIB)
    (folder / "precious").write_bytes(bytes(len(data)))
    lab.run("mount", "-o", "remount,commit=600", folder)
    lab.run("sync", "-f", folder)
    source = lab.path("source")
    source.write_bytes(data)
    # In place and past the client's cache, so that it is answered and nothing flushes it.
    lab.run("dd", f"if={source}", f"of={folder}/precious", "bs=1M", "oflag=direct", "conv=notrunc")
    host.cut_power()
    assert data[:4096] not in host.image.read_bytes()
    host.daemon.start()
    lab.run("dd", f"if={folder}/precious", f"of={source}", "bs=1M", "iflag=direct")
    assert source.read_bytes() == data
    assert get(lab, mapping, "rnbd-client/ctl/devices/disk@s/rnbd/replays") == "1"

    worker = lab.spawn(sys.executable, Path(__file__).with_name("busy_filesystem.py"), folder)
    for _ in range(3):
        wait_for_progress(worker)
        host.cut_power()
        host.daemon.start()
    wait_for_progress(worker)
    assert worker.stop() == 0, worker.log
    lab.run("umount", folder)
    machine.unmap(mapping)
    lab.run("e2fsck", "-fn", host.image)
    assert not IO_ERROR.search(re.sub(r".*(XFS|loop\d).*", "", kernel_log()))
