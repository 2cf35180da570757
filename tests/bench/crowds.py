"""Many disks that are each a little busy, as on a host with many virtual machines."""
import contextlib
import os
import resource
import time
from dataclasses import replace
from pathlib import Path
from typing import Callable, Iterator, Sequence

from everyday import mixed_at
from harness import Fio, Lab
from loads import fio_sample
from report import Report, median_of, with_spread
from servers import Endpoint, QuietLab, two_hop
from settings import Settings, set_cached

Start = Callable[[Lab, Sequence[Path]], list[Endpoint]]
Run = tuple[float, float, int]  # IOPS; cores; the most threads of the first server.


@contextlib.contextmanager
def images(settings: Settings, count: int, mib: int) -> Iterator[list[Path]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(replace(settings, image_mib=mib).image()) for _ in range(count)]


def exports_of(files: Sequence[Path]) -> list[str]:
    return [f"--export=disk{number}={file}" for number, file in enumerate(files)]


def start_mappings(lab: Lab, files: Sequence[Path]) -> list[Endpoint]:
    daemon = lab.daemon(*exports_of(files))
    mappings = [lab.map(f"disk{number}", daemon.uri) for number in range(len(files))]
    return [Endpoint(one.uri, [daemon.pid, one.pid]) for one in mappings]


def start_listener(lab: Lab, files: Sequence[Path]) -> list[Endpoint]:
    daemon = lab.daemon("--listen", "nbd://127.0.0.1:0", *exports_of(files))
    return [Endpoint(f"{daemon.uri_of('nbd')}/disk{number}", [daemon.pid])
            for number in range(len(files))]


def pairs_of_nbdkit(*options: str) -> Start:
    return lambda lab, files: [two_hop(*options).start(lab, file) for file in files]


def measure(start: Start, files: Sequence[Path], rate: int, options: Sequence[str],
            seconds: int) -> Run:
    for file in files:
        set_cached(file, True)
    load = mixed_at(rate, 4)
    with QuietLab() as lab:
        targets = start(lab, files)
        servers = Endpoint("", list(dict.fromkeys(pid for one in targets for pid in one.pids)))
        jobs = [word for one in targets for word in ("--name=disk", f"--uri={one.uri}")]
        before, threads = servers.cpu_seconds(), 0
        job = lab.spawn("fio", "--output-format=json", "--ioengine=nbd", "--thread",
                        "--group_reporting", "--norandommap", "--randrepeat=0", "--time_based",
                        f"--runtime={seconds}", f"--rw={load.pattern}", f"--bs={load.size}",
                        f"--iodepth={load.depth}", *load.options, *options, *jobs, kind=Fio)
        while job.running:
            threads = max(threads, len(os.listdir(f"/proc/{servers.pids[0]}/task")))
            time.sleep(0.1)
        spent, sample = servers.cpu_seconds() - before, fio_sample(job)
    return sample.iops, spent / sample.requests * sample.iops, threads


def crowds(report: Report, settings: Settings) -> None:
    """Many disks at once"""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    seconds = 3 * settings.seconds
    starts = {"farblk map": start_mappings, "two-hop nbdkit": pairs_of_nbdkit(),
              "two-hop nbdkit -t 1": pairs_of_nbdkit("-t", "1")}
    results: dict[str, list[Run]] = {name: [] for name in starts}
    with images(settings, 40, 16) as files:
        for _ in range(settings.rounds):
            for name, start in starts.items():
                results[name].append(measure(start, files, 250, (), seconds))
    report.table("40 mappings, each with 250 mixed requests a second",
                 ["Server", "IOPS", "Cores (range)"],
                 ([name, median_of(run[0] for run in runs), with_spread([run[1] for run in runs])]
                  for name, runs in results.items()))
    with images(settings, 500, 1) as files:
        runs = [measure(start_listener, files, 20, ("--fsync=8",), seconds)
                for _ in range(settings.rounds)]
    report.table("500 exports on the listener, each with 20 mixed requests a second, and flushes",
                 ["IOPS", "Cores", "Daemon's most threads (range)"],
                 [[median_of(run[0] for run in runs), median_of(run[1] for run in runs),
                   with_spread([run[2] for run in runs])]])
