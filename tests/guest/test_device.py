"""`farblk map --device`: a real block device, which outlives both programs and any outage."""
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from device_rig import BOTH_KINDS, IO_ERROR, attribute, size_of, wait_for_progress
from harness import FARBLK, MIB, read_at, wait_for
from proxy import Proxy
from tls_files import Authority


def test_what_is_missing_is_named_with_its_fix(lab):
    def complaint(*prefix, device="auto"):
        return lab.run(*prefix, FARBLK, "map", "disk", "--path", daemon.uri, "--device", device,
                       "--control", lab.path("control"), status=1).log

    daemon = lab.daemon("--export", f"disk={lab.image()}")
    lab.run("modprobe", "nbd")
    assert "as root" in complaint("setpriv", "--bounding-set=-sys_admin")
    assert "/dev/nbdN or auto" in complaint(device="/dev/sda")
    wait_for(lambda: lab.run("modprobe", "-r", "nbd", status=None).status == 0, "nbd to unload")
    loader = Path("/proc/sys/kernel/modprobe")
    before = loader.read_text()
    lab.defer(lambda: loader.write_text(before))
    loader.write_text("/bin/false")
    assert "modprobe nbd" in complaint()


@BOTH_KINDS
def test_attach_and_unmap(lab, machine):
    image, odd = lab.image(), lab.image(1_000_001)
    daemon = lab.daemon("--export", f"disk={image}", "--export", f"odd={odd}")
    mapping = machine.attach(daemon.uri, device=machine.device(3))
    assert (mapping.uri, size_of(mapping.uri)) == (machine.device(3), 64 * MIB)

    taken = lab.map("odd", daemon.uri, "--device", machine.device(3), wait=False)
    assert taken.wait() == 1 and "in use" in taken.log
    short = machine.attach(daemon.uri, "--read-only", export="odd")
    assert size_of(short.uri) == 999_936 and "last 65 bytes" in short.log
    assert attribute(short.uri, "ro") == "1"

    with open(mapping.uri, "r+b", buffering=0) as device:
        device.write(b"cached")
        assert f"process {os.getpid()}" in machine.unmap(mapping, status=1).log
    assert read_at(image, 0, 6) == b"cached"
    lab.run("blkdiscard", "--zeroout", "--length", 4096, mapping.uri)
    assert read_at(image, 0, 6) == bytes(6) and image.stat().st_blocks > 0
    lab.run("blkdiscard", mapping.uri)
    assert image.stat().st_blocks == 0

    folder = machine.mount_new_ext4(mapping.uri)
    assert "mounted" in machine.unmap(mapping, status=1).log
    machine.unmap(mapping, "--force")
    assert mapping.wait() == 0
    with pytest.raises(OSError), open(folder / "late", "w") as file:
        os.fsync(file.fileno())

    machine.unmap(short, name="odd")
    assert short.wait() == 0
    wait_for(lambda: size_of(short.uri) == 0, "the device to go")


@BOTH_KINDS
@pytest.mark.parametrize("is_stopping", [False, True])
def test_forced_unmap_ends_io_that_waits_in_an_outage(lab, machine, is_stopping):
    network = Proxy(lab, lab.daemon("--export", f"disk={lab.image()}").uri)
    mapping = machine.attach(network.uri, "--outage-limit", "forever")
    network.hold()
    reader = lab.spawn("dd", f"if={mapping.uri}", "of=/dev/null", "iflag=direct", "count=1")
    wait_for(lambda: attribute(mapping.uri, "inflight").split()[0] != "0", "the read to wait")
    if is_stopping:
        os.kill(mapping.pid, signal.SIGTERM)
        wait_for(lambda: "already stopping" in machine.unmap(mapping, status=1).log, "the stop")
    machine.unmap(mapping, "--force")
    assert reader.wait() == 1 and mapping.wait() == 0
    wait_for(lambda: size_of(mapping.uri) == 0, "the device to go")


def test_a_busy_ext4_sees_no_error_through_kills_and_an_outage(lab, machine, kernel_log):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    network = Proxy(lab, daemon.uri)
    mapping = machine.attach(network.uri)
    device = mapping.uri
    folder = machine.mount_new_ext4(device)
    worker = lab.spawn(sys.executable, Path(__file__).with_name("busy_filesystem.py"), folder)

    for pause in [0] * 8 + [1, 4]:
        wait_for_progress(worker)
        mapping.kill()
        time.sleep(pause)
        assert mapping.start().uri == device
    wait_for_progress(worker)
    assert mapping.stop() == 0
    mapping.start()
    for _ in range(3):
        wait_for_progress(worker)
        daemon.restart()

    # Longer than the driver's own timer, and with a restart of the client that cannot flush.
    wait_for_progress(worker)
    network.hold()
    outage_end = time.monotonic() + 45
    wait_for(lambda: attribute(device, "inflight").split() != ["0", "0"], "I/O to wait")
    time.sleep(32)
    assert mapping.stop() == 1
    mapping.start(wait=False)
    time.sleep(max(0, outage_end - time.monotonic()))
    network.release()
    wait_for_progress(worker)

    assert worker.stop() == 0, worker.log
    lab.run("umount", folder)
    machine.unmap(mapping)
    lab.run("e2fsck", "-fn", image)
    assert not IO_ERROR.search(kernel_log())


def test_a_grown_export_shows_while_mounted_and_stays(lab, machine):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    mapping = machine.attach(daemon.uri)
    device = mapping.uri
    folder = machine.mount_new_ext4(device)

    lab.farblk("set", "exports/disk/resize", "128M", "--control", daemon.control)
    wait_for(lambda: size_of(device) == 128 * MIB, "the device to grow")
    lab.run("resize2fs", device)
    daemon.restart()
    mapping.restart()
    with open(folder / "large", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 80 * MIB)
        os.fsync(file.fileno())
    assert size_of(device) == 128 * MIB

    mapping.kill()
    daemon.kill()
    os.truncate(image, 192 * MIB)
    daemon.start()
    mapping.start()
    wait_for(lambda: size_of(device) == 192 * MIB, "the device to grow while nobody served it")
    lab.run("umount", folder)
    lab.run("e2fsck", "-fn", device)


def available_memory():
    return int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10


def shrink_memory(lab, left):
    """Huge pages that nobody uses take the rest away."""
    reserve, dirty_ratio = Path("/proc/sys/vm/nr_hugepages"), Path("/proc/sys/vm/dirty_ratio")

    def set_reserve(pages):
        reserve.write_text(str(pages))
        # Linux lowers its limit for dirty pages only slowly, unless this ratio changes. With the
        # old limit they could fill all that is left, and some process would be killed.
        usual = int(dirty_ratio.read_text())
        for percent in usual + 1, usual:
            dirty_ratio.write_text(str(percent))

    lab.defer(lambda: set_reserve(0))
    set_reserve((available_memory() - left) // (2 * MIB))


@BOTH_KINDS
def test_writing_several_times_the_memory_finishes_across_a_reconnect(lab, machine, kernel_log):
    # With `direct`, since a daemon on the client's own machine would compete for its page cache.
    daemon = lab.daemon("--export", "disk=/dev/vda,direct,id=scratch")
    mapping = machine.attach(daemon.uri)
    folder = machine.mount_new_ext4(mapping.uri)

    shrink_memory(lab, 128 * MIB)
    megabytes = 3 * max(available_memory() // MIB, 128)
    assert megabytes < 1500, "the memory has not shrunk"

    writer = lab.spawn("dd", "if=/dev/zero", f"of={folder}/large", "bs=1M", f"count={megabytes}",
                       "conv=fsync")
    wait_for(lambda: int(attribute(mapping.uri, "stat").split()[6]) * 512 > megabytes * MIB / 2,
             "half of it to be written", timeout=150)
    daemon.restart()
    assert writer.wait(150) == 0, writer.log
    lab.run("umount", folder)
    assert not IO_ERROR.search(kernel_log())


def test_raid1_outlives_one_of_its_two_daemons(lab, machine):
    lab.run("modprobe", "raid1")
    daemons = [lab.daemon("--export", f"disk={lab.image(32 * MIB)}") for _ in range(2)]
    legs = [machine.attach(daemon.uri, "--outage-limit", "2") for daemon in daemons]
    lab.run("mdadm", "--create", "/dev/md0", "--run", "--level=1", "--raid-devices=2",
            "--bitmap=internal", *(leg.uri for leg in legs))
    lab.defer(lambda: subprocess.run(["mdadm", "--stop", "/dev/md0"], capture_output=True))
    wait_for(lambda: attribute("md0", "md/sync_action") == "idle", "the mirror to fill")
    folder = machine.mount_new_ext4("/dev/md0")
    assert "part of another device" in machine.unmap(legs[0], status=1).log

    daemons[1].kill()
    (folder / "file").write_text("written with one daemon lost")
    lab.run("sync", "-f", folder)
    assert attribute("md0", "md/degraded") == "1"

    daemons[1].start()
    wait_for(lambda: lab.run("dd", f"if={legs[1].uri}", "of=/dev/null", "iflag=direct", "count=1",
                             status=None).status == 0, "the mapping to work again")
    lab.run("mdadm", "/dev/md0", "--remove", legs[1].uri)
    lab.run("mdadm", "/dev/md0", "--re-add", legs[1].uri)
    wait_for(lambda: attribute("md0", "md/degraded") == "0", "the mirror to catch up")

    daemons[0].kill()
    lab.run("umount", folder)
    lab.run("mount", "/dev/md0", folder)
    assert (folder / "file").read_text() == "written with one daemon lost"
    lab.run("umount", folder)
    lab.run("mdadm", "--stop", "/dev/md0")
    daemons[0].start()


def test_nbd_client_attaches_the_daemon_with_a_certificate(lab, machine):
    image, authority = lab.image(), Authority(lab)
    client = authority.issue("client", "alice")
    daemon = lab.daemon("--export", f"disk={image},allow=cert:alice",
                        "--listen", "nbds://127.0.0.1:0",
                        "--tls-certificates", authority.issue_for_loopback())
    lab.defer(lambda: subprocess.run(["nbd-client", "-d", "/dev/nbd7"], capture_output=True))
    lab.run("nbd-client", "-N", "disk", "127.0.0.1", daemon.port, "/dev/nbd7",
            "-cacertfile", client / "ca-cert.pem", "-certfile", client / "client-cert.pem",
            "-keyfile", client / "client-key.pem", "-tlshostname", "localhost")
    folder = machine.mount_new_ext4("/dev/nbd7")
    (folder / "file").write_text("encrypted on the way")
    lab.run("umount", folder)
    assert lab.run("debugfs", "-R", "cat file", image).output == "encrypted on the way"
