"""Measures farblk beside other NBD servers, and writes results.md and chart.svg."""
import argparse
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Callable

TESTS = Path(__file__).resolve().parents[1]
sys.path.append(str(TESTS / "system"))
os.environ["PATH"] += ":/usr/sbin"

import comparisons  # noqa: E402
import costs  # noqa: E402
import crowds  # noqa: E402
import everyday  # noqa: E402
import operations  # noqa: E402
import many_exports  # noqa: E402
import on_ceph  # noqa: E402
import queues  # noqa: E402
import stalls  # noqa: E402
import virtual_machines  # noqa: E402
import whole_disks  # noqa: E402
from report import Report  # noqa: E402
from settings import Settings, filesystem_of  # noqa: E402


def run_in_guest(report: Report, *options: str) -> None:
    run = subprocess.run([TESTS / "guest/bench", *options], text=True, stdout=subprocess.PIPE)
    report.add(run.stdout.strip())  # The guest's errors are in there too.
    run.check_returncode()


def rdma(report: Report, settings: Settings) -> None:
    """RDMA"""
    run_in_guest(report, *settings.rdma_options)


def devices(report: Report, settings: Settings) -> None:
    """Block devices"""
    run_in_guest(report, "--devices", *settings.rdma_options)


def nvme(report: Report, settings: Settings) -> None:
    """NVMe/TCP"""
    comparisons.nvme_beside_nbd(report, settings)
    run_in_guest(report, "--nvme", *settings.rdma_options)


SECTIONS: dict[str, Callable[[Report, Settings], None]] = {
    "everyday": everyday.everyday, "crowds": crowds.crowds,
    "vhost": virtual_machines.vhost, "devices": devices, "nvme": nvme,
    "fio": comparisons.from_fio, "small": comparisons.small, "medium": comparisons.medium,
    "large": comparisons.large, "queues": queues.queues, "replay": comparisons.replay,
    "storage": comparisons.storage, "cost": costs.cost, "scale": costs.scale,
    "fairness": comparisons.fairness, "checksum": comparisons.checksum, "tls": comparisons.tls,
    "ceph": on_ceph.ceph, "limits": operations.limits, "snapshots": operations.snapshots,
    "backups": whole_disks.backups, "moves": whole_disks.moves,
    "exports": many_exports.many_exports, "stalls": stalls.stalls, "rdma": rdma,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/bench", description=__doc__,
                                     epilog="The programs are taken from $FARBLK_BIN.")
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION",
        help=f"any of {', '.join(SECTIONS)}; "
             "tcp for all but devices, nvme and rdma (default: all)")
    add("--rounds", type=int, default=5, help="turns of each contender (5)")
    add("--seconds", type=int, default=1, help="length of a turn (1)")
    add("--image-mib", type=int, default=256, help="size of the file (256)")
    add("--disk-gib", type=int, default=2, help="size of the disk that is backed up (2)")
    add("--memory-dir", type=Path, default=Path("/dev/shm"),
        help="a folder in tmpfs, for the section on many exports (/dev/shm)")
    add("--storage-dir", type=Path, help="where the file is (the output folder)")
    add("--output", type=Path, default=TESTS.parent / "build/bench", help="(build/bench)")
    add("--rdma", type=shlex.split, default=[], metavar="OPTIONS",
        help="for tests/guest/bench, such as the addresses of real adapters")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - {*SECTIONS, "tcp"}:
        parser.error(f"no such section: {', '.join(unknown)}")
    if min(arguments.rounds, arguments.seconds, arguments.image_mib, arguments.disk_gib) < 1:
        parser.error("--rounds, --seconds, --image-mib and --disk-gib must be at least 1")
    return arguments


def describe_run(settings: Settings) -> str:
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0]
    versions = [subprocess.run([tool, "-V" if tool == "nbd-server" else "--version"], text=True,
                               capture_output=True).stdout.split("\n")[0]
                for tool in ("fio", "nbdkit", "qemu-nbd", "nbd-server")]
    return (f"Machine: {os.cpu_count()} x {processor.strip(': ' + chr(9)) or platform.machine()}, "
            f"Linux {platform.release()}. Tools: {'; '.join(versions)}.\n\n"
            f"TCP on loopback, to a file of {settings.image_mib} MiB on "
            f"{filesystem_of(settings.storage_dir)} unless a section says otherwise. Each figure "
            f"is the median of {settings.rounds} interleaved runs of {settings.seconds} s.")


def main() -> int:
    arguments = parse_arguments()
    output = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    settings = Settings(arguments.rounds, arguments.seconds, arguments.image_mib,
                        arguments.disk_gib, arguments.memory_dir.resolve(),
                        (arguments.storage_dir or output).resolve(), arguments.rdma)
    chosen = set(arguments.sections or SECTIONS)
    if "tcp" in chosen:
        chosen |= set(SECTIONS) - {"devices", "nvme", "rdma"}

    report, status = Report(), 0
    report.add(describe_run(settings))
    for name, section in SECTIONS.items():
        if name not in chosen:
            continue
        report.add(f"## {section.__doc__}")
        try:
            section(report, settings)
        except (AssertionError, OSError, subprocess.SubprocessError) as error:
            report.add(f"**This section failed:** {error}")  # The others are still worth having.
            status = 1
        (output / "results.md").write_text(report.text)
    if report.panels:
        (output / "chart.svg").write_text(report.chart())
    print(f"The results are in {output}", file=sys.stderr)
    return status


sys.exit(main())
