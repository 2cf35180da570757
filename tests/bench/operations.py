"""How closely limits are kept, and how long a snapshot holds writes."""
import contextlib
import json
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from typing import Iterator

from harness import Lab
from loads import Load, farblk_bench, fio, fio_sample, start_fio
from report import Report, median_of, with_spread
from servers import EXPORT, Contender, QuietLab, listener, mapping, native
from settings import KIB, MIB, Settings

LIMIT_SECONDS = 5  # Long enough that what is in flight at the end does not count for much.
THREE_JOBS = ("--numjobs=3",)
LIMITS: list[tuple[Contender, str, float, Load]] = [
    (native(",iops=200"), "iops=200", 200, Load(farblk_bench, "randread", 4 * KIB, 1)),
    (native(",iops=5000"), "iops=5000", 5000,
     Load(farblk_bench, "randread", 4 * KIB, 32, ("--sessions", "4"), ", 4 sessions")),
    (native(",iops=100000"), "iops=100000", 100_000, Load(farblk_bench, "randwrite", 4 * KIB, 64)),
    (listener(",iops=5000"), "iops=5000", 5000,
     Load(fio, "randwrite", 4 * KIB, 16, THREE_JOBS, ", 3 connections")),
    (listener(",bps=100M"), "bps=100M", 100, Load(fio, "read", MIB, 4)),
    (mapping(",bps=500M", ("--queues", "2")), "bps=500M", 500,
     Load(fio, "write", MIB, 4, THREE_JOBS, ", 3 connections")),
]


def limits(report: Report, settings: Settings) -> None:
    """Limits"""
    rows = []
    longer = replace(settings, seconds=LIMIT_SECONDS)
    with settings.image() as image:
        for contender, option, requests_a_second, load in LIMITS:
            shares = []
            for _ in range(settings.rounds):
                with QuietLab() as lab:
                    sample = load.run(lab, contender.start(lab, image), longer)
                shares.append(100 * sample.iops / requests_a_second)
            rows.append([f"`{option}`", contender.name, load.title,
                         f"{min(shares):.1f} to {max(shares):.1f}"])
    report.table(f"Runs of {LIMIT_SECONDS} s", ["Limit", "Server", "Load", "% of the limit"], rows)


@contextlib.contextmanager
def filesystem(kind: str, size: int, parent: Path) -> Iterator[Lab]:
    with QuietLab(time_limit=3600, parent=parent) as outer:
        backing, folder = outer.image(size), outer.path("mount")
        folder.mkdir()
        outer.run(f"mkfs.{kind}", "-q", backing)
        device = outer.run("losetup", "--find", "--show", "--direct-io=on", backing).output.strip()
        outer.defer(lambda: subprocess.run(["losetup", "--detach", device]))
        outer.run("mount", device, folder)
        outer.defer(lambda: subprocess.run(["umount", folder]))
        with QuietLab(time_limit=3600, parent=folder) as lab:
            yield lab


def pauses(kind: str, load: Load | None, settings: Settings) -> list[str]:
    with (filesystem(kind, 32 * settings.image_mib * MIB, settings.storage_dir) as lab,
          settings.image(lab.dir) as image):
        target = mapping().start(lab, image)
        milliseconds, longest_writes, extents = [], [], []
        for _ in range(settings.rounds):
            job = start_fio(lab, target, load, 2 + settings.seconds) if load else None
            time.sleep(1.5 if load else 0)
            lab.farblk("snapshot", "create", EXPORT, "s")
            snapshot, = json.loads(lab.farblk("snapshot", "list", "--json").output)["snapshots"]
            milliseconds.append(snapshot["pause_us"] / 1000)
            if job and load:
                longest_writes.append((fio_sample(job).max_us or 0) / 1000)
            extents.append(float(lab.run("filefrag", snapshot["path"]).output.split()[1]))
            lab.farblk("snapshot", "delete", EXPORT, "s")
    return [kind, load.title if load else "none", median_of(extents), with_spread(milliseconds),
            median_of(longest_writes)]


def snapshots(report: Report, settings: Settings) -> None:
    """Snapshots"""
    loads = [None, Load(fio, "randwrite", 4 * KIB, 8, ("--rate_iops=1000",), ", 1,000 a second"),
             Load(fio, "randwrite", 4 * KIB, 32)]
    report.table("Through a mapping, on a loop device; this needs root",
                 ["Filesystem", "Load", "Extents", "Pause, ms", "fio's longest write, ms"],
                 [pauses(kind, load, settings) for kind in ("xfs", "btrfs") for load in loads])
