"""The sections that put farblk and its peers under the same load, in turns."""
import statistics
from itertools import product
from pathlib import Path
from typing import Callable, Sequence, TypeVar

from harness import Lab, wait_for
from loads import Load, Sample, farblk_bench, fio, nbdcopy, start_fio
from report import Report, figure, median_of, with_spread
from servers import (LOCAL_FILE, PEERS, TWO_HOP, Contender, Endpoint, QuietLab, farblkd, listener,
                     mapping, native, nbdkit, qemu_nbd)
from settings import KIB, MIB, Settings, filesystem_of, set_cached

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


def compare(report: Report, settings: Settings, image: Path, load: Load,
            contenders: Sequence[Contender], *, baseline: Contender | None = None,
            cached: bool | None = None, chart: bool = False) -> None:
    def measure(lab: Lab, target: Endpoint) -> Sample:
        if cached is not None:
            set_cached(image, cached)
        return (fio_locally(load) if not target.pids else load).run(lab, target, settings)

    results = interleave(contenders, image, settings, measure)
    iops = {who: statistics.median(s.iops for s in samples) for who, samples in results.items()}
    peers = [value for who, value in iops.items() if who.is_peer]
    against = {"best peer": max(peers)} if peers else {}
    if baseline:
        against[baseline.name] = iops[baseline]
    title = load.title + {None: "", True: ", cached", False: ", direct"}[cached]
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
        report.panels[title] = {who.name: value for who, value in iops.items()}


def fio_locally(load: Load) -> Load:
    return Load(fio, load.pattern, load.size, load.depth)


def from_fio(report: Report, settings: Settings) -> None:
    """Small requests from fio, which is itself the limit for the faster servers"""
    with settings.image(settings.memory_dir) as image:
        for pattern in "randread", "randwrite":
            compare(report, settings, image, Load(fio, pattern, 4096, 32),
                    [listener(), mapping(), *PEERS, TWO_HOP], baseline=TWO_HOP)


def small(report: Report, settings: Settings) -> None:
    """Small requests from a generator that batches its system calls"""
    with settings.image(settings.memory_dir) as image:
        for load in SMALL_READS, SMALL_WRITES, LONE_READS:
            compare(report, settings, image, load,
                    [listener(), native(), mapping(), *PEERS, TWO_HOP], baseline=TWO_HOP,
                    chart=True)


def at_sizes(report: Report, settings: Settings, shapes: Sequence[tuple[int, int]]) -> None:
    with settings.image(settings.memory_dir) as image:
        for (size, depth), client in product(shapes, (farblk_bench, fio)):
            ours = [listener(), *([native()] if client is farblk_bench else []), mapping()]
            for pattern in ("read", "write") if size == MIB else ("randread", "randwrite"):
                compare(report, settings, image, Load(client, pattern, size, depth),
                        [*ours, *PEERS, TWO_HOP], baseline=TWO_HOP,
                        chart=client is farblk_bench and size in (64 * KIB, MIB))


def medium(report: Report, settings: Settings) -> None:
    """Medium requests"""
    at_sizes(report, settings, [(16 * KIB, 32), (64 * KIB, 16), (256 * KIB, 8)])


def large(report: Report, settings: Settings) -> None:
    """Large requests"""
    at_sizes(report, settings, [(MIB, 8)])


def replay(report: Report, settings: Settings) -> None:
    """What replay costs"""
    report.add("A load that overflows the store is not copied. With 512M in tmpfs none does, so "
               "that row shows the cost of copying every write.")
    without = mapping(flags=("--replay-memory", "0"))
    roomy = mapping(flags=("--replay-memory", "512M"))
    for folder in settings.memory_dir, settings.storage_dir:
        with settings.image(folder) as image:
            for client, (pattern, size, depth) in product(
                    (farblk_bench, fio), (("randwrite", 4 * KIB, 64), ("write", MIB, 8))):
                load = Load(client, pattern, size, depth, remark=f", on {filesystem_of(folder)}")
                compare(report, settings, image, load, [mapping(), roomy, without],
                        baseline=without, cached=True if folder == settings.storage_dir else None)


def storage(report: Report, settings: Settings) -> None:
    """Real storage"""
    report.add(f"The file is on {filesystem_of(settings.storage_dir)}. Of the peers, only qemu-nbd "
               "can use O_DIRECT. The local figure is from fio's io_uring engine.")
    flushed = Load(fio, "randwrite", 4096, 1, ("--numjobs=16", "--fsync=1", "--randrepeat=0"),
                   " on each of 16 connections, each write flushed")
    direct = [listener(",direct"), mapping(",direct"), qemu_nbd("--cache=none", "--aio=native"),
              qemu_nbd("--cache=none", "--aio=io_uring"), LOCAL_FILE]
    with settings.image(settings.storage_dir) as image:
        for load in SMALL_READS, SMALL_WRITES, flushed:
            compare(report, settings, image, load, [listener(), mapping(), *PEERS], cached=True)
        for load in SMALL_READS, SMALL_WRITES:
            compare(report, settings, image, load, direct, baseline=LOCAL_FILE, cached=False)


def fairness(report: Report, settings: Settings) -> None:
    """Fairness"""
    def measure(lab: Lab, target: Endpoint) -> tuple[Sample, float, Sample]:
        alone = LONE_READS.run(lab, target, settings)
        # The writer has a head start, and goes on until the reader has finished.
        untouched = image.stat().st_mtime_ns
        writer = start_fio(lab, target, BULK_WRITES, settings.seconds + 1)
        wait_for(lambda: image.stat().st_mtime_ns != untouched, "the writer to start")
        beside = LONE_READS.run(lab, target, settings)
        return beside, writer.result()["write"]["bw_bytes"] / MIB, alone

    with settings.image(settings.memory_dir) as image:
        ours = [listener(), mapping(), mapping(flags=("--queues", "2"))]
        results = interleave([*ours, *PEERS], image, settings, measure)
    report.table(
        "A depth-1 reader beside a writer of 1 MiB blocks at depth 8",
        ["Server", "Reader's p99 µs (range)", "Reader's p50 µs", "Writer's MiB/s",
         "Reader's p99 µs alone"],
        ([who.name, with_spread([run[0].p99_us or 0 for run in runs]),
          median_of(run[0].p50_us for run in runs), median_of(run[1] for run in runs),
          median_of(run[2].p99_us for run in runs)]
         for who, runs in results.items()))


def protection_cost(report: Report, settings: Settings, protected: Contender) -> None:
    plain = native()
    with settings.image(settings.memory_dir) as image:
        for load in SMALL_READS, Load(farblk_bench, "read", MIB, 8):
            compare(report, settings, image, load, [plain, protected], baseline=plain)


def checksum(report: Report, settings: Settings) -> None:
    """The cost of --checksum"""
    protection_cost(report, settings, farblkd("farblkd, --checksum", "tcp", "", ("--checksum",)))


def tls(report: Report, settings: Settings) -> None:
    """The cost of TLS, with a pre-shared key"""
    protection_cost(report, settings, farblkd("farblkd, tls://", "tls"))
    contenders = [farblkd("farblkd, nbds://", "nbds"), nbdkit(tls=True),
                  nbdkit("-t", "1", tls=True)]
    with settings.image(settings.memory_dir) as image:
        for load in Load(nbdcopy, "read", 4096, 64), Load(nbdcopy, "read", MIB, 8):
            compare(report, settings, image, load, contenders)
