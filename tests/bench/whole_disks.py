"""Backups beside nbdcopy, and what a move costs the disk's user."""
import json
import os
import random
import signal
import statistics
import time
from dataclasses import replace
from pathlib import Path

from harness import FARBLK, LISTEN, Lab
from loads import Load, bench_command, bench_report, farblk_bench
from operations import filesystem
from report import Report, figure, median_of, with_spread
from servers import EXPORT, QuietLab
from settings import KIB, MIB, Settings, filesystem_of, set_cached
from virtual_machines import start_mapping

GIB = 1 << 30


def seconds_of(lab: Lab, *command: object) -> float:
    began = time.monotonic()
    program = lab.spawn(*command)
    assert program.wait(None) == 0, program.transcript()  # A wait with a limit polls.
    return time.monotonic() - began


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())


class Nights:
    """A disk that is changed and backed up, with nothing in the page cache at each backup."""

    def __init__(self, lab: Lab, image: Path) -> None:
        self.lab, self.image, self.night, self.random = lab, image, 0, random.Random(1)
        self.daemon = lab.daemon("--export", f"{EXPORT}={image}", "--listen", LISTEN,
                                 "--listen", "nbd://127.0.0.1:0")
        self.uri = f"{self.daemon.uri_of('nbd')}/{EXPORT}"
        lab.farblk("snapshot", "create", EXPORT, "n0")

    def change_a_hundredth(self, piece: int) -> int:
        places = range(0, self.image.stat().st_size, piece)
        disk, noise = self.lab.connect(self.uri), os.urandom(piece)
        for offset in self.random.sample(places, len(places) // 100):
            disk.pwrite(noise, offset)
        disk.flush()
        disk.shutdown()
        self.night += 1
        self.lab.farblk("snapshot", "create", EXPORT, f"n{self.night}", "--keep", 2)
        return len(places) // 100 * piece

    def _seconds_from_cold(self, file: Path, *command: object) -> float:
        for cached in filter(Path.exists, [Path(f"{self.image}@n{self.night}"), file]):
            set_cached(cached, False)
        return seconds_of(self.lab, *command)

    def nbdcopy(self, file: Path) -> float:
        return self._seconds_from_cold(file, "nbdcopy", "--flush", f"{self.uri}@n{self.night}",
                                       file)

    def backup(self, file: Path) -> float:
        return self._seconds_from_cold(file, FARBLK, "backup", f"{EXPORT}@n{self.night}", file,
                                       "--path", self.daemon.uri)


def backups(report: Report, settings: Settings) -> None:
    """Backups"""
    large = replace(settings, image_mib=settings.disk_gib * 1024)
    with (filesystem("xfs", 3 * settings.disk_gib * GIB, settings.storage_dir) as lab,
          large.image(lab.dir) as image):
        set_cached(image, False)
        nights, file = Nights(lab, image), lab.dir / "backup"
        theirs, ours = [], []
        for _ in range(settings.rounds):
            file.unlink(missing_ok=True)
            theirs.append(nights.nbdcopy(file))
            file.unlink()
            ours.append(nights.backup(file))
        peer = statistics.median(theirs)
        rows = [["`nbdcopy --flush`", with_spread(theirs), "1", ""],
                ["All", with_spread(ours), figure(peer / statistics.median(ours)), ""]]
        for piece in MIB, 64 * KIB, 4 * KIB:
            ours, traffic = [], []
            for _ in range(settings.rounds):
                changed, before = nights.change_a_hundredth(piece), loopback_bytes()
                ours.append(nights.backup(file))
                traffic.append(100 * (loopback_bytes() - before) / changed)
            rows.append([f"1% changed, in pieces of {piece // KIB} KiB", with_spread(ours),
                         figure(peer / statistics.median(ours)), median_of(traffic)])
    report.table(f"A full disk of {settings.disk_gib} GiB, with its copy on the same XFS on a loop "
                 "device; this needs root",
                 ["Copy", "Seconds", "Times as fast", "Traffic, % of the change"], rows)


def move_under(load: Load, settings: Settings) -> tuple[float, float, float, float]:
    """The load's IOPS before and during a move, the move's seconds, and its pause in ms."""
    with QuietLab(parent=settings.storage_dir) as lab, settings.image(lab.dir) as image:
        set_cached(image, True)
        guest = start_mapping(lab, image)
        before = bench_report(lab, guest, load, 3 * settings.seconds)["iops"]
        during = lab.spawn(*bench_command(guest, load, 3600))
        seconds = seconds_of(lab, FARBLK, "export", "move", EXPORT, lab.dir / "moved")
        os.kill(during.pid, signal.SIGINT)
        during.wait()
        pause_us = int(lab.farblk("get", f"exports/{EXPORT}/move/pause_us").output)
        return before, json.loads(during.output)["iops"], seconds, pause_us / 1000


def moves(report: Report, settings: Settings) -> None:
    """Moves"""
    rows = []
    large = replace(settings, image_mib=4 * settings.image_mib)
    for pattern, depth in ("randread", 1), ("randread", 32), ("randwrite", 1), ("randwrite", 32):
        load = Load(farblk_bench, pattern, 4 * KIB, depth)
        before, during, seconds, pauses = zip(*(move_under(load, large)
                                                for _ in range(settings.rounds)))
        rows.append([load.title, median_of(before),
                     with_spread([100 * late / early for early, late in zip(before, during)]),
                     median_of(seconds), with_spread(pauses)])
    report.table(f"A full disk of {large.image_mib} MiB on {filesystem_of(settings.storage_dir)}, "
                 "through `--vhost`",
                 ["Load", "IOPS before", "% of that over the whole move", "Seconds", "Pause, ms"],
                 rows)
