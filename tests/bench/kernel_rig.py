"""RAM disks behind farblk and behind the kernel's own network disks, and fio to load them."""
import argparse
import contextlib
import json
import statistics
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from harness import FARBLK, Fio, Lab, Server, wait_for
from report import Report, median_of, with_spread
from servers import QuietLab

DISK_MIB = 64
NVME_TARGET = Path("/sys/kernel/config/nvmet")


@dataclass
class Series:
    """One contender: how to measure it once, as IOPS and p99 in microseconds, and the results."""
    name: str
    measure: Callable[[], tuple[float, float]]
    iops: list[float] = field(default_factory=list)
    p99_us: list[float] = field(default_factory=list)


def run(*argv: str) -> None:
    subprocess.run(argv, check=True)


class Rig(contextlib.ExitStack):
    """Sets up the contenders, and takes them down in reverse."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        self.server: str = options.server or "192.0.2.1"
        self.client: str = options.client or self.server
        self.lab: Lab = self.enter_context(QuietLab(time_limit=24 * 3600))

    def load_unused(self, module: str, *parameters: str) -> None:
        run("modprobe", "--first-time", module, *parameters)
        self.callback(run, "rmmod", module)

    def make_disks(self, count: int) -> list[str]:
        self.load_unused("brd", f"rd_nr={count}", f"rd_size={DISK_MIB * 1024}")
        disks = [f"/dev/ram{number}" for number in range(count)]
        for disk in disks:
            Path(disk).write_bytes(b"\xa5" * (DISK_MIB << 20))
        return disks

    def start_daemon(self, first: str, second: str, query: str = "") -> Server:
        daemon: Server = self.lab.daemon("--listen", f"rdma://{self.server}:0{query}",
                                         "--export", f"kernel={first},allow=any",
                                         "--export", f"native={second},allow=any")
        self.callback(daemon.stop)
        for disk in first, second:
            Path(disk).read_bytes()  # The daemon reads through the page cache, still empty.
        return daemon

    def new_device(self, pattern: str, control: str, command: str) -> Path:
        before = set(Path("/sys/block").glob(pattern))
        Path(control).write_text(command)
        appeared: set[Path] = wait_for(lambda: set(Path("/sys/block").glob(pattern)) - before)
        block = appeared.pop()
        wait_for(Path("/dev", block.name).exists)
        return block

    def map_rnbd(self, session: str, port: int, export: str) -> str:
        run("modprobe", "rnbd-client")
        block = self.new_device("rnbd*", "/sys/class/rnbd-client/ctl/map_device",
                                f"dest_port={port} sessname={session} "
                                f"path=ip:{self.client},ip:{self.server} device_path={export}")
        self.callback((block / "rnbd/unmap_device").write_text, "normal")
        return f"/dev/{block.name}"

    def kernel_rnbd(self, disk: str, always_invalidate: str = "N") -> str:
        self.load_unused("rtrs-server", f"always_invalidate={always_invalidate}")
        self.load_unused("rnbd-server")
        return self.map_rnbd("bench-kernel", 1234, disk)

    def configure(self, folder: Path, **attributes: str) -> None:
        folder.mkdir()
        self.callback(folder.rmdir)
        for name, value in attributes.items():
            (folder / name).write_text(value)

    def kernel_nvme(self, disk: str, transport: str = "rdma") -> str:
        run("modprobe", "-a", f"nvmet-{transport}", f"nvme-{transport}")
        if not NVME_TARGET.exists():
            run("mount", "-t", "configfs", "configfs", str(NVME_TARGET.parent))
        subsystem, port = NVME_TARGET / "subsystems/farblk-bench", NVME_TARGET / "ports/4421"
        self.configure(subsystem, attr_allow_any_host="1")
        self.configure(subsystem / "namespaces/1", device_path=disk, enable="1")
        self.configure(port, addr_trtype=transport, addr_traddr=self.server, addr_trsvcid="4421",
                       addr_adrfam="ipv6" if ":" in self.server else "ipv4")
        offer = port / "subsystems" / subsystem.name
        offer.symlink_to(subsystem)
        self.callback(offer.unlink)
        return self.connect_nvme(transport, 4421, subsystem.name)

    def connect_nvme(self, transport: str, port: int, nqn: str) -> str:
        run("modprobe", f"nvme-{transport}")
        before = set(Path("/sys/class/nvme").glob("*"))
        # The pattern leaves out the hidden paths, such as nvme0c0n1.
        block = self.new_device("nvme[0-9]n1", "/dev/nvme-fabrics",
                                f"transport={transport},host_traddr={self.client},"
                                f"traddr={self.server},trsvcid={port},nqn={nqn}")
        for controller in set(Path("/sys/class/nvme").glob("*")) - before:
            self.callback((controller / "delete_controller").write_text, "1")
        return f"/dev/{block.name}"

    def fio(self, target: str) -> tuple[float, float]:
        engine = (["--ioengine=nbd", f"--uri={target}"] if "://" in target else
                  ["--ioengine=io_uring", "--direct=1", f"--filename={target}"])
        job = self.lab.spawn("fio", "--output-format=json", "--name=load", *engine, "--thread",
                             "--norandommap", "--time_based", f"--runtime={self.options.seconds}",
                             f"--rw={self.options.rw}", f"--bs={self.options.kib}k",
                             f"--iodepth={self.options.depth}", kind=Fio)
        side = job.result()[self.options.rw.removeprefix("rand")]
        return side["iops"], side["clat_ns"]["percentile"]["99.000000"] / 1000

    def native(self, uri: str) -> tuple[float, float]:
        destroy = ["--destroy-data"] if self.options.rw == "randwrite" else []
        result = json.loads(self.lab.run(
            FARBLK, "bench", "native", "--path", uri, "--rw", self.options.rw, *destroy, "--bs",
            f"{self.options.kib}K", "--depth", self.options.depth, "--seconds",
            self.options.seconds, "--json").output)
        return result["iops"], result["latency_us"]["p99"]


def compare(report: Report, contenders: list[Series], options: argparse.Namespace) -> None:
    for turn in range(options.rounds):
        first = turn % len(contenders)  # Nobody always runs after the same other.
        for series in contenders[first:] + contenders[:first]:
            iops, p99_us = series.measure()
            series.iops.append(iops)
            series.p99_us.append(p99_us)
    baseline = statistics.median(contenders[0].iops)
    report.table(f"{options.kib} KiB {options.rw}, depth {options.depth}: {options.rounds} "
                 f"interleaved rounds of {options.seconds} s",
                 ["Client and server", "IOPS (spread)", "Against the first", "p99, µs"],
                 [[series.name, with_spread(series.iops),
                   f"{statistics.median(series.iops) / baseline:.2f}x", median_of(series.p99_us)]
                  for series in contenders])
