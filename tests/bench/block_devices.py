"""Our block devices and our NVMe/TCP target, beside the kernel's NVMe/TCP and RNBD."""
import argparse
from functools import partial
from pathlib import Path

from harness import Server
from kernel_rig import Rig, Series, compare, run
from report import Report


def serve(rig: Rig, scheme: str, disk: str) -> Server:
    """Each has a daemon of its own, as each of the kernel's has a target."""
    daemon: Server = rig.lab.daemon("--listen", f"{scheme}://{rig.server}:0",
                                    "--export", f"disk={disk},allow=any")
    rig.callback(daemon.stop)
    Path(disk).read_bytes()  # The daemon reads through the page cache, which is still empty.
    return daemon


def attach(rig: Rig, scheme: str, disk: str, device: str) -> str:
    daemon = serve(rig, scheme, disk)
    source = f"?src={rig.client}" if scheme == "rdma" else ""
    mapping = rig.lab.map("disk", daemon.uri + source, "--device", device)
    rig.callback(rig.lab.farblk, "unmap", "disk", "--control", mapping.control)
    return str(mapping.uri)


def compare_devices(report: Report, options: argparse.Namespace) -> None:
    if not options.server:
        report.add("In the guest, with Soft-RoCE: the ratios say nothing about real adapters.")
    run("modprobe", "-a", "nbd", "ublk_drv")
    with Rig(options) as rig:
        disks = iter(rig.make_disks(6))
        over_tcp = {"farblk's /dev/nbdN, TCP": attach(rig, "tcp", next(disks), "auto"),
                    "farblk's /dev/ublkbN, TCP": attach(rig, "tcp", next(disks), "ublk"),
                    "Linux's NVMe/TCP": rig.kernel_nvme(next(disks), "tcp")}
        over_rdma = {"Linux's RNBD": rig.kernel_rnbd(next(disks)),
                     "farblk's /dev/ublkbN, RDMA": attach(rig, "rdma", next(disks), "ublk"),
                     "farblk's /dev/nbdN, RDMA": attach(rig, "rdma", next(disks), "auto")}
        for devices, options.rw, options.depth in [
                (over_tcp, "randread", 32), (over_tcp, "randread", 1),
                (over_rdma, "randread", 32), (over_rdma, "randwrite", 32)]:
            compare(report, [Series(f"fio on {name}", partial(rig.fio, device))
                             for name, device in devices.items()], options)


def compare_nvme_targets(report: Report, options: argparse.Namespace) -> None:
    run("modprobe", "ublk_drv")
    with Rig(options) as rig:
        disks = iter(rig.make_disks(3))
        daemon = serve(rig, "nvme+tcp", next(disks))
        nqn = rig.lab.farblk("get", "exports/disk/nqn", "--control", daemon.control).output.strip()
        targets = {"Linux's target": rig.kernel_nvme(next(disks), "tcp"),
                   "farblkd's target": rig.connect_nvme("tcp", daemon.port, nqn)}
        with_ublk = {"farblk's /dev/ublkbN": attach(rig, "tcp", next(disks), "ublk"), **targets}
        for devices, options.rw, options.kib, options.depth in [
                (targets, "randread", 4, 32), (targets, "randwrite", 4, 32),
                (targets, "read", 1024, 32), (targets, "write", 1024, 32),
                (with_ublk, "randread", 4, 1)]:
            compare(report, [Series(f"fio on {name}", partial(rig.fio, device))
                             for name, device in devices.items()], options)
