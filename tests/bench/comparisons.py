"""The sections that put farblk and its peers under the same load, in turns."""
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence, TypeVar

from harness import Lab, wait_for
from loads import Load, Sample, farblk_bench, fio, nbdcopy, start_fio
from report import Report, figure, median_of, with_spread
from servers import (LOCAL_FILE, PEERS, TWO_HOPS, Contender, Endpoint, QuietLab, farblkd, listener,
                     mapping, native, nbdkit, qemu_nbd)
from settings import KIB, MIB, Settings, set_cached

Result = TypeVar("Result")
SMALL_READS = Load(farblk_bench, "randread", 4096, 64)
SMALL_WRITES = Load(farblk_bench, "randwrite", 4096, 64)
LONE_READS = Load(farblk_bench, "randread", 4096, 1)
BULK_WRITES = Load(fio, "write", MIB, 8)


def interleave(contenders: Sequence[Contender], image: Path, settings: Settings,
               measure: Callable[[Lab, Endpoint], Result]) -> dict[Contender, list[Result]]:
    """Each round starts with another contender, so that none always follows the same one."""
    results: dict[Contender, list[Result]] = {contender: [] for contender in contenders}
    for turn in range(settings.rounds):
        first = turn % len(contenders)
        for contender in [*contenders[first:], *contenders[:first]]:
            with QuietLab() as lab:
                results[contender].append(measure(lab, contender.start(lab, image)))
    return results


@dataclass(frozen=True)
class Medians:
    iops: dict[Contender, float]
    cpu_us: dict[Contender, float]


def compare(report: Report, settings: Settings, image: Path, load: Load,
            contenders: Sequence[Contender], *, baselines: Sequence[Contender] = (),
            cached: bool = True, chart: bool = False) -> Medians:
    def measure(lab: Lab, target: Endpoint) -> Sample:
        set_cached(image, cached)
        return (fio_locally(load) if not target.pids else load).run(lab, target, settings)

    results = interleave(contenders, image, settings, measure)
    iops = {who: statistics.median(s.iops for s in samples) for who, samples in results.items()}
    peers = [value for who, value in iops.items() if who.is_peer]
    against = {"best peer": max(peers)} if peers else {}
    if baselines:
        best = max(baselines, key=lambda who: iops[who])
        against[best.name] = iops[best]
    title = load.title + ("" if cached else ", direct")
    report.table(
        title,
        ["Server", "IOPS (range)", "MiB/s", "p50 µs", "p99 µs", "Server CPU µs per request",
         *(f"vs {name}" for name in against)],
        ([who.name, with_spread([s.iops for s in samples]), figure(iops[who] * load.size / MIB),
          median_of(s.p50_us for s in samples), median_of(s.p99_us for s in samples),
          median_of(s.cpu_us for s in samples),
          *(f"{iops[who] / value:.2f}x" for value in against.values())]
         for who, samples in results.items()))
    if chart:
        report.panels[f"{title} (IOPS)"] = {who.name: value for who, value in iops.items()}
    return Medians(iops, {who: statistics.median(s.cpu_us or 0 for s in samples)
                          for who, samples in results.items()})


def fio_locally(load: Load) -> Load:
    return Load(fio, load.pattern, load.size, load.depth)


def from_fio(report: Report, settings: Settings) -> None:
    """Small requests from fio, which is itself the limit for the faster servers"""
    at_sizes(report, settings, [(4 * KIB, 32)])


def small(report: Report, settings: Settings) -> None:
    """Small requests from a generator that batches its system calls"""
    with settings.image() as image:
        for load in SMALL_READS, SMALL_WRITES:
            compare(report, settings, image, load,
                    [listener(), native(), mapping(), *PEERS, *TWO_HOPS], baselines=TWO_HOPS)


def nvme_beside_nbd(report: Report, settings: Settings) -> None:
    over_nbd = listener()
    with settings.image() as image:
        for load in SMALL_READS, SMALL_WRITES:
            compare(report, settings, image, load,
                    [farblkd("farblkd, NVMe/TCP", "nvme+tcp"), over_nbd], baselines=[over_nbd])


def at_sizes(report: Report, settings: Settings, shapes: Sequence[tuple[int, int]]) -> None:
    with settings.image() as image:
        for size, depth in shapes:
            for pattern in ("read", "write") if size == MIB else ("randread", "randwrite"):
                compare(report, settings, image, Load(fio, pattern, size, depth),
                        [listener(), mapping(), *PEERS, *TWO_HOPS], baselines=TWO_HOPS,
                        chart=size == 4 * KIB)


def medium(report: Report, settings: Settings) -> None:
    """Medium requests"""
    at_sizes(report, settings, [(64 * KIB, 16)])


def large(report: Report, settings: Settings) -> None:
    """Large requests"""
    at_sizes(report, settings, [(MIB, 8)])


def replay(report: Report, settings: Settings) -> None:
    """What replay costs"""
    report.add("A load that overflows the store is not copied. With 512M, more of it is.")
    without = mapping(flags=("--replay-memory", "0"))
    roomy = mapping(flags=("--replay-memory", "512M"))
    with settings.image() as image:
        for load in Load(fio, "randwrite", 4 * KIB, 64), BULK_WRITES:
            compare(report, settings, image, load, [mapping(), roomy, without], baselines=[without])


def storage(report: Report, settings: Settings) -> None:
    """Loads that wait for the device"""
    report.add("Of the peers, only qemu-nbd can use O_DIRECT. The local figure is from fio's "
               "io_uring engine.")
    flushed = Load(fio, "randwrite", 4096, 1, ("--numjobs=16", "--fsync=1", "--randrepeat=0"),
                   " on each of 16 connections, each write flushed")
    direct = [listener(",direct"), mapping(",direct"), qemu_nbd("--cache=none", "--aio=native"),
              qemu_nbd("--cache=none", "--aio=io_uring"), LOCAL_FILE]
    with settings.image() as image:
        compare(report, settings, image, flushed, [listener(), mapping(), *PEERS])
        for load in SMALL_READS, SMALL_WRITES:
            compare(report, settings, image, load, direct, baselines=[LOCAL_FILE], cached=False)


def fairness(report: Report, settings: Settings) -> None:
    """Fairness"""
    def measure(lab: Lab, target: Endpoint) -> tuple[Sample, float, Sample]:
        set_cached(image, True)
        alone = LONE_READS.run(lab, target, settings)
        # The writer has a head start, and goes on until the reader has finished.
        untouched = image.stat().st_mtime_ns
        writer = start_fio(lab, target, BULK_WRITES, settings.seconds + 1)
        wait_for(lambda: image.stat().st_mtime_ns != untouched, "the writer to start")
        beside = LONE_READS.run(lab, target, settings)
        return beside, writer.result()["write"]["bw_bytes"] / MIB, alone

    with settings.image() as image:
        ours = [listener(), mapping(), mapping(flags=("--queues", "2"))]
        results = interleave([*ours, *PEERS[:2]], image, settings, measure)
    report.table(
        "A depth-1 reader beside a writer of 1 MiB blocks at depth 8",
        ["Server", "Reader's p99 µs (range)", "Reader's p50 µs", "Writer's MiB/s",
         "Reader's p99 µs alone", "Beside vs alone"],
        ([who.name, with_spread([run[0].p99_us or 0 for run in runs]),
          median_of(run[0].p50_us for run in runs), median_of(run[1] for run in runs),
          median_of(run[2].p99_us for run in runs),
          median_of((run[0].p99_us or 0) / (run[2].p99_us or 1) for run in runs) + "x"]
         for who, runs in results.items()))


def protection_cost(report: Report, settings: Settings, protected: Contender) -> None:
    plain = native()
    with settings.image() as image:
        for load in SMALL_READS, Load(farblk_bench, "read", MIB, 8):
            compare(report, settings, image, load, [plain, protected], baselines=[plain])


def checksum(report: Report, settings: Settings) -> None:
    """The cost of --checksum"""
    protection_cost(report, settings, farblkd("farblkd, --checksum", "tcp", "", ("--checksum",)))


def tls(report: Report, settings: Settings) -> None:
    """The cost of TLS, with a pre-shared key"""
    protection_cost(report, settings, farblkd("farblkd, tls://", "tls"))
    contenders = [farblkd("farblkd, nbds://", "nbds"), nbdkit(tls=True),
                  nbdkit("-t", "1", tls=True)]
    with settings.image() as image:
        for load in Load(nbdcopy, "read", 4096, 64), Load(nbdcopy, "read", MIB, 8):
            compare(report, settings, image, load, contenders)
