"""Measures farblk over RDMA beside the kernel's RNBD and NVMe over Fabrics, on RAM disks.

With --server, it runs on this machine, as root, between two of its adapters' addresses. It loads
and unloads brd and the RNBD server's modules, and stops if they are in use.
"""
import argparse
import contextlib
import json
import re
import statistics
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterator

from harness import FARBLK, Fio, Lab, Server, wait_for
from report import Report, figure, median_of, with_spread
from servers import QuietLab

DISK_MIB = 64
NVME_TARGET = Path("/sys/kernel/config/nvmet")
TRACING = Path("/sys/kernel/tracing")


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

    def start_daemon(self, first: str, second: str) -> Server:
        daemon: Server = self.lab.daemon("--listen", f"rdma://{self.server}:0",
                                         "--export", f"kernel={first}",
                                         "--export", f"native={second}")
        self.callback(daemon.stop)
        return daemon

    def new_device(self, pattern: str, control: str, command: str) -> Path:
        before = set(Path("/sys/block").glob(pattern))
        Path(control).write_text(command)
        appeared: set[Path] = wait_for(lambda: set(Path("/sys/block").glob(pattern)) - before)
        block = min(appeared, key=lambda path: len(path.name))  # NVMe also lists hidden paths.
        wait_for(Path("/dev", block.name).exists)
        return block

    def map_rnbd(self, session: str, port: int, export: str) -> str:
        run("modprobe", "rnbd-client")
        block = self.new_device("rnbd*", "/sys/class/rnbd-client/ctl/map_device",
                                f"dest_port={port} sessname={session} "
                                f"path=ip:{self.client},ip:{self.server} device_path={export}")
        self.callback((block / "rnbd/unmap_device").write_text, "normal")
        return f"/dev/{block.name}"

    def kernel_rnbd(self, disk: str) -> str:
        self.load_unused("rtrs-server", "always_invalidate=N")
        self.load_unused("rnbd-server")
        return self.map_rnbd("bench-kernel", 1234, disk)

    def configure(self, folder: Path, **attributes: str) -> None:
        folder.mkdir()
        self.callback(folder.rmdir)
        for name, value in attributes.items():
            (folder / name).write_text(value)

    def kernel_nvme(self, disk: str) -> str:
        run("modprobe", "-a", "nvmet-rdma", "nvme-rdma")
        if not NVME_TARGET.exists():
            run("mount", "-t", "configfs", "configfs", str(NVME_TARGET.parent))
        subsystem, port = NVME_TARGET / "subsystems/farblk-bench", NVME_TARGET / "ports/4421"
        self.configure(subsystem, attr_allow_any_host="1")
        self.configure(subsystem / "namespaces/1", device_path=disk, enable="1")
        self.configure(port, addr_trtype="rdma", addr_traddr=self.server, addr_trsvcid="4421",
                       addr_adrfam="ipv6" if ":" in self.server else "ipv4")
        offer = port / "subsystems" / subsystem.name
        offer.symlink_to(subsystem)
        self.callback(offer.unlink)
        before = set(Path("/sys/class/nvme").glob("*"))
        block = self.new_device("nvme*n1", "/dev/nvme-fabrics",
                                f"transport=rdma,host_traddr={self.client},traddr={self.server},"
                                f"trsvcid=4421,nqn={subsystem.name}")
        for controller in set(Path("/sys/class/nvme").glob("*")) - before:
            self.callback((controller / "delete_controller").write_text, "1")
        return "/dev/" + re.sub(r"c\d+n", "n", block.name)

    def fio(self, target: str) -> tuple[float, float]:
        engine = (["--ioengine=nbd", f"--uri={target}"] if "://" in target else
                  ["--ioengine=io_uring", "--direct=1", f"--filename={target}"])
        job = self.lab.spawn("fio", "--output-format=json", "--name=load", *engine, "--thread",
                             "--norandommap", "--time_based", f"--runtime={self.options.seconds}",
                             f"--rw={self.options.rw}", "--bs=4k",
                             f"--iodepth={self.options.depth}", kind=Fio)
        side = job.result()[self.options.rw.removeprefix("rand")]
        return side["iops"], side["clat_ns"]["percentile"]["99.000000"] / 1000

    def native(self, uri: str) -> tuple[float, float]:
        destroy = ["--destroy-data"] if self.options.rw == "randwrite" else []
        result = json.loads(self.lab.run(
            FARBLK, "bench", "native", "--path", uri, "--rw", self.options.rw, *destroy, "--bs",
            "4096", "--depth", self.options.depth, "--seconds", self.options.seconds,
            "--json").output)
        return result["iops"], result["latency_us"]["p99"]


def compare(report: Report, contenders: list[Series], options: argparse.Namespace) -> None:
    for turn in range(options.rounds):
        first = turn % len(contenders)  # Nobody always runs after the same other.
        for series in contenders[first:] + contenders[:first]:
            iops, p99_us = series.measure()
            series.iops.append(iops)
            series.p99_us.append(p99_us)
    baseline = statistics.median(contenders[0].iops)
    report.table(f"4 KiB {options.rw}, depth {options.depth}: {options.rounds} interleaved rounds "
                 f"of {options.seconds} s",
                 ["Client and server", "IOPS (spread)", "Against the first", "p99, µs"],
                 [[series.name, with_spread(series.iops),
                   f"{statistics.median(series.iops) / baseline:.2f}x", median_of(series.p99_us)]
                  for series in contenders])


def path_counters(lab: Lab, program: Server) -> list[int]:
    """Requests, work requests and doorbells, summed over the program's paths."""
    tree = lab.farblk("tree", "--control", program.control).output
    requests = re.findall(r"/stats/rdma = (\d+) \d+ (\d+)", tree)
    return [sum(int(reads) + int(writes) for reads, writes in requests),
            *(sum(map(int, re.findall(rf"/stats/{name} = (\d+)", tree)))
              for name in ("work_requests", "doorbells"))]


@contextlib.contextmanager
def counting_system_calls() -> Iterator[Callable[[int], int]]:
    """Yields a function that gives a process's count so far. The kernel does the counting."""
    if not (TRACING / "events").exists():
        run("mount", "-t", "tracefs", "tracefs", str(TRACING))
    event, trigger = TRACING / "events/raw_syscalls/sys_enter", "hist:keys=common_pid\n"

    def count(pid: int) -> int:
        hits = re.findall(r"common_pid: *(\d+) *} hitcount: *(\d+)", (event / "hist").read_text())
        return sum(int(n) for thread, n in hits if Path(f"/proc/{pid}/task/{thread}").exists())

    def tell(text: str) -> None:
        with open(event / "trigger", "r+b", buffering=0) as file:  # Truncating would clear others'.
            file.write(text.encode())

    tell(trigger)
    try:
        yield count
    finally:
        tell("!" + trigger)


def cost_rows(rig: Rig, target: str, programs: dict[str, Server]) -> Iterator[list[str]]:
    before = {name: path_counters(rig.lab, program) for name, program in programs.items()}
    with counting_system_calls() as count:
        rig.fio(target)
        calls = {name: count(program.pid) for name, program in programs.items()}
    for name, program in programs.items():
        requests, *rest = (b - a for a, b in zip(before[name], path_counters(rig.lab, program)))
        yield [name, *(figure(total / requests) for total in (*rest, calls[name]))]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/guest/bench", description=__doc__)
    add = parser.add_argument
    add("--server", metavar="ADDRESS", help="of a real adapter in this machine")
    add("--client", metavar="ADDRESS", help="of another port that reaches it (the same)")
    add("--rounds", type=int, default=7, help="turns of each contender (7)")
    add("--seconds", type=int, default=3, help="length of a turn (3)")
    add("--depth", type=int, default=32, help="requests in flight (32)")
    add("--rw", choices=["randread", "randwrite"], default="randread")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.depth) < 1:
        parser.error("--rounds, --seconds and --depth must be at least 1")
    return options


def main() -> None:
    options, report = parse_options(), Report()
    with Rig(options) as rig:
        disks = rig.make_disks(4)
        daemon = rig.start_daemon(disks[0], disks[1])
        uri = f"{daemon.uri}?src={rig.client}"
        rnbd, nvme = rig.kernel_rnbd(disks[2]), rig.kernel_nvme(disks[3])
        on_farblkd = rig.map_rnbd("bench-farblkd", daemon.port, "kernel")
        report.add(f"Between {rig.client} and {rig.server}." if options.server else
                   "Soft-RoCE in the guest: the ratios say nothing about real adapters.")
        compare(report, [
            Series("fio on rnbd_client, rnbd_server (always_invalidate=N)", lambda: rig.fio(rnbd)),
            Series("fio on rnbd_client, farblkd", lambda: rig.fio(on_farblkd)),
            Series("fio on nvme-rdma, nvmet-rdma", lambda: rig.fio(nvme)),
            Series("farblk bench, farblkd", lambda: rig.native(uri))], options)

        rows = list(cost_rows(rig, on_farblkd, {"farblkd under rnbd_client": daemon}))
        mapping = rig.lab.map("native", uri)
        rig.callback(mapping.stop)
        rows += cost_rows(rig, mapping.uri, {"farblkd under farblk map": daemon,
                                             "farblk map under fio": mapping})
        report.table("Per request", ["Program", "Work requests", "Doorbells", "System calls"], rows)
        report.add("On Soft-RoCE each doorbell is a system call; on an adapter it is none. The "
                   "link copies no payload: storage and the NBD socket use registered memory.")


if __name__ == "__main__":
    main()
