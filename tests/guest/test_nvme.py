"""Linux's own NVMe/TCP host on our target. tests/system/test_nvme*.py have the finer cases."""
import errno
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ceph_cluster import Ceph
from daemon_tools import ask, listed
from device_rig import attribute, size_of, wait_for_progress
from harness import FARBLK, KIB, MIB, error_of, read_at, wait_for
from local_disks import Pool, lasting_image, loop_device
from nvme_host import NVME, Served, exercise
from nvme_rig import has_io_errors, write_directly
from proxy import Proxy
from recipes import blocks_of, run_block
from state_files import pretend_reboot

OLD, NEW = b"old." * KIB, b"new!" * KIB
BUSY_FILESYSTEM = Path(__file__).with_name("busy_filesystem.py")


@pytest.fixture
def later():
    """Runs a call that may block until a device is removed, which the host's fixture sees to."""
    threads = ThreadPoolExecutor(4)
    yield threads.submit
    threads.shutdown(wait=False)


def test_our_test_host_works_with_linuxs_target(lab):
    lab.run("modprobe", "nvmet-tcp")
    lab.run("mount", "-t", "configfs", "configfs", "/sys/kernel/config", status=None)
    image, root = lab.image(), Path("/sys/kernel/config/nvmet")
    subsystem, port = root / "subsystems/nqn.linux", root / "ports/1"
    for folder, values in [
            (subsystem, {"attr_allow_any_host": 1}),
            (subsystem / "namespaces/1", {"device_path": loop_device(lab, image), "enable": 1}),
            (port, {"addr_trtype": "tcp", "addr_adrfam": "ipv4", "addr_traddr": "127.0.0.1",
                    "addr_trsvcid": 4421})]:
        folder.mkdir()
        lab.defer(folder.rmdir)
        for name, value in values.items():
            (folder / name).write_text(str(value))
    (port / "subsystems/nqn.linux").symlink_to(subsystem)
    lab.defer((port / "subsystems/nqn.linux").unlink)
    for options in {}, {"digests": 1, "flow": 4}:
        expected = exercise(lab, "nvme+tcp://127.0.0.1:4421", "nqn.linux", **options)
        assert read_at(image, 0, len(expected)) == expected
    lab.farblk("bench", "nvme+tcp://127.0.0.1:4421/nqn.linux", "--seconds", "0.2", "--rw", "write",
               "--bs", "64K", "--destroy-data")


def test_the_guides_commands_give_a_disk_that_verifies(lab, linux_host, kernel_log):
    daemon = lab.daemon("--listen", "nvme+tcp://192.0.2.1", "--listen", "nvme+tcp://[::1]:0")
    image = lab.image()
    ask(lab, daemon, "export add", "vm1", image, "allow=local")
    ask(lab, daemon, "export add", "hidden", lab.image(), "allow=nqn:nqn.other")
    ask(lab, daemon, "export add", "fixed", lab.image(), "ro", "sector-size=4096", "allow=local")
    nqns = {name: one["nqn"] for name, one in listed(lab, daemon, "export").items()}
    said = run_block(lab, blocks_of("nvme-hosts", "The host")[0]).output
    assert nqns["vm1"] in said and "hidden" not in said
    device, fixed = linux_host.device(nqns["vm1"]), linux_host.device(nqns["fixed"])
    assert (attribute(fixed, "ro"), attribute(fixed, "queue/logical_block_size")) == ("1", "4096")
    assert (attribute(device, "queue/fua"), size_of(device)) == ("1", 64 * MIB)
    lab.fio(device, "mixed-sizes", size="32m").result()
    lab.run("blkdiscard", "--force", "--zeroout", "--length=40M", device)
    assert read_at(image, 0, 40 * MIB) == bytes(40 * MIB)
    assert write_directly(device, NEW, 50 * MIB) == 0
    lab.run("blkdiscard", "--force", device)
    assert image.stat().st_blocks == 0
    health = json.loads(lab.run("nvme", "smart-log", device, "-o", "json").output)
    assert int(health["data_units_written"]) > 64 and int(health["num_err_log_entries"]) == 0

    linux_host.disconnect(nqns["vm1"])
    device = linux_host.connect(daemon.uris[1], nqns["vm1"], "--hdr-digest", "--data-digest")
    lab.fio(device, size="4m").result()
    linux_host.connect(daemon.uri, nqns["hidden"], status=1)
    assert not has_io_errors(kernel_log())


def test_ext4_and_xfs_sit_out_kills_resets_resizes_and_cut_paths(lab, linux_host, kernel_log):
    served = Served(lab, lasting_image(lab, 320 * MIB))
    ask(lab, served.daemon, "export add", "small", lasting_image(lab, 32 * MIB))
    nqns = {"xfs": served.nqn, "ext4": listed(lab, served.daemon, "export")["small"]["nqn"]}
    paths = [Proxy(lab, served.uri) for _ in range(2)]
    devices = {kind: linux_host.connect(path.uri, nqns[kind]) for kind in nqns for path in paths}
    folders = [linux_host.mount_new(kind, device) for kind, device in devices.items()]
    workers = [lab.spawn(sys.executable, BUSY_FILESYSTEM, folder) for folder in folders]

    def see_progress():
        for worker in workers:
            wait_for_progress(worker)

    def stop_and_start():
        assert served.daemon.stop() == 0
        served.daemon.start()

    def reset():
        for controller in linux_host.controllers():
            lab.run("nvme", "reset", f"/dev/{controller.name}")

    def grow():
        for name, kind, size in ("disk", "xfs", 384 * MIB), ("small", "ext4", 64 * MIB):
            ask(lab, served.daemon, "export resize", name, size)
            wait_for(lambda: size_of(devices[kind]) == size, "the new size")

    def cut(path):
        path.cut()
        see_progress()
        path.heal()

    for trouble in (served.daemon.restart, stop_and_start, reset, grow, lambda: cut(paths[0]),
                    lambda: cut(paths[1])):
        wait_for(lambda: linux_host.states() == ["live"] * 4, "all paths")
        see_progress()
        trouble()
    see_progress()
    assert [worker.stop() for worker in workers] == [0, 0]
    lab.run("umount", *folders)
    lab.run("xfs_repair", "-n", devices["xfs"])
    lab.run("e2fsck", "-fn", devices["ext4"])
    assert not has_io_errors(kernel_log())


def test_a_write_that_is_released_after_a_failover_does_not_land(lab, linux_host, later):
    served = Served(lab)
    proxy = Proxy(lab, served.uri)
    # With so long a keep-alive, only the write through the other path can end the first.
    device = linux_host.connect(proxy.uri, served.nqn, "--keep-alive-tmo=120")
    linux_host.connect(served.uri, served.nqn)
    assert write_directly(device, NEW) == 0
    proxy.hold()
    held = later(write_directly, device, OLD)
    wait_for(lambda: OLD in proxy.held, "the write to be on its way")
    proxy.strand("refuse")
    assert held.result(60) == 0 and write_directly(device, NEW) == 0
    served.daemon.wait_for_log("has left")
    proxy.release()
    assert write_directly(device, OLD, MIB) == 0 and read_at(served.image, 0, len(NEW)) == NEW


def test_a_host_that_returns_writes_only_to_the_disk_that_it_left(lab, linux_host, later):
    pool = Pool(lab, listen=NVME)
    pool.daemon.stop()
    pool.daemon.argv += ["--claim-grace", "0.2"]
    pool.daemon.start()
    proxy, names = Proxy(lab, pool.daemon.uri), ("replaced", "rolled-back", "overtaken")
    for name in names:
        pool.add(name, "--size", "4M")
    pool.ask("snapshot create", "rolled-back", "s")
    nqns = {name: one["nqn"] for name, one in listed(lab, pool.daemon, "export").items()}
    devices = [linux_host.connect(proxy.uri, nqns[name]) for name in names]
    assert [write_directly(device, NEW) for device in devices] == [0, 0, 0]
    snapshot = linux_host.connect(pool.daemon.uri, pool.snapshots()["s"]["nqn"])
    assert attribute(snapshot, "ro") == "1" and read_at(snapshot, 0, 512) == bytes(512)
    linux_host.disconnect(pool.snapshots()["s"]["nqn"])
    proxy.cut()
    writes = [later(write_directly, device, OLD) for device in devices]

    def soon(*command):
        wait_for(lambda: pool.ask(*command, status=None).status == 0, "the grace period to end")

    soon("export remove", "replaced", "--delete")
    pool.add("replaced", "--size", "4M")
    soon("snapshot rollback", "rolled-back", "s")
    rival = pool.open("overtaken")
    wait_for(lambda: error_of(rival.pwrite, NEW, 0) == 0, "the grace period to end")
    rival.shutdown()
    proxy.heal()
    assert [write.result(60) for write in writes[1:]] == [errno.EIO] * 2
    wait_for(lambda: pool.daemon.log.count("it asks for another disk") > 0, "a refusal")
    assert linux_host.states(nqns["replaced"]) == ["connecting"] and not writes[0].done()
    assert all(read_at(pool.folder / name, 0, len(OLD)) != OLD for name in names)

    renewed = listed(lab, pool.daemon, "export")["rolled-back"]["nqn"]
    assert write_directly(linux_host.connect(pool.daemon.uri, renewed), NEW) == 0
    pool.ask("export accept", "overtaken")
    device = linux_host.connect(pool.daemon.uri, nqns["overtaken"])
    rival = pool.open("overtaken")
    rival.pwrite(NEW, 0)
    assert write_directly(device, OLD) == errno.EBADE


def test_a_host_waits_for_its_export_and_for_an_operator(lab, linux_host, later, kernel_log):
    served = Served(lab)
    device = linux_host.connect(served.uri, served.nqn)
    assert write_directly(device, OLD) == 0
    served.daemon.stop()
    away = served.image.rename(lab.path("away"))
    served.daemon.start()
    write = later(write_directly, device, NEW)
    served.daemon.wait_for_log("its disk is unavailable")
    away.rename(served.image)
    assert write.result(60) == 0

    load = lab.fio(device, "churn", seconds=600)
    wait_for(lambda: int(served.get("stats/write_bytes")) > MIB, "the load")
    served.daemon.kill()
    pretend_reboot(served.daemon)
    served.daemon.start()
    served.daemon.wait_for_log("refused .* not flushed may be lost")
    assert served.get("stats/write_bytes") == "0"
    ask(lab, served.daemon, "export accept", "disk")
    wait_for(lambda: int(served.get("stats/read_bytes")) > MIB, "the load to go on")
    load.finish()
    assert not has_io_errors(kernel_log())


def test_a_freeze_a_limit_and_a_full_pool_outlast_the_hosts_timeout(lab, linux_host, later,
                                                                    kernel_log):
    pool, names = Pool(lab, listen=NVME), ("frozen", "limited", "full")
    for name in names:
        pool.add(name, "--size", "8M", *(["--preallocate"] if name != "full" else []))
    exports = listed(lab, pool.daemon, "export")
    devices = [linux_host.connect(pool.daemon.uri, exports[name]["nqn"]) for name in names]
    pool.ask("export set", "limited", "bps=4K")
    assert write_directly(devices[1], NEW * 256) == 0
    freeze = lab.spawn(FARBLK, "freeze", "--control", pool.daemon.control, "--timeout", "200",
                       "frozen", "--", "sleep", "200")
    pool.daemon.wait_for_log("froze frozen")
    pool.fill()
    writes = [later(write_directly, device, NEW * 1024) for device in devices]
    time.sleep(int(Path("/sys/module/nvme_core/parameters/io_timeout").read_text()) + 2)
    assert not any(write.done() for write in writes)
    freeze.stop()
    pool.ask("export set", "limited", "bps=0")
    (pool.folder / "filler").unlink()
    assert [write.result(60) for write in writes] == [0, 0, 0]
    assert not has_io_errors(kernel_log()) and not re.search("timeout|recovery", kernel_log())


def test_two_gateways_are_one_device_that_outlives_either(lab, linux_host, kernel_log):
    ceph = Ceph(lab)
    image = ceph.new_image(size=16 * MIB)
    gateways = [Served(lab, ceph.target(image)) for _ in range(2)]
    (device,) = {linux_host.connect(one.uri, one.nqn) for one in gateways}
    worker = lab.spawn(sys.executable, BUSY_FILESYSTEM, linux_host.mount_new("ext4", device))
    wait_for_progress(worker)
    serving, spare = sorted(gateways, key=lambda one: one.get("gateway_role"))
    wait_for(lambda: linux_host.path_states() == ["non-optimized", "optimized"], "the news")
    serving.daemon.kill()
    wait_for_progress(worker)
    assert worker.stop() == 0 and spare.get("gateway_role") == "serving"
    assert not has_io_errors(kernel_log())
