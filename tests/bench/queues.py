"""What predicts how one disk scales over cores: an even spread, and the cost of each request."""
import json
from dataclasses import replace
from pathlib import Path

from comparisons import SMALL_READS, SMALL_WRITES
from loads import Load, bench_command
from report import Report, median_of, with_spread
from servers import EXPORT, Endpoint, QuietLab
from settings import MIB, Settings

QUEUES = 4
# Queues and NBD connections: the same load on each queue, and the same load in all.
SHAPES = (1, 1), (1, QUEUES), (QUEUES, QUEUES)
Run = tuple[float, list[float], list[float]]  # IOPS; µs per request of each end's threads.


def nanoseconds_by_thread(pid: int) -> dict[Path, int]:
    return {file: int(file.read_text().split()[0])
            for file in Path(f"/proc/{pid}/task").glob("*/schedstat")}


def measure(image: Path, load: Load, queues: int, connections: int, seconds: int) -> Run:
    with QuietLab() as lab:
        # Without polling, whose idle turns would count as work.
        daemon = lab.daemon("--export", f"{EXPORT}={image}", "--threads", QUEUES, "--poll-us", 0)
        mapping = lab.map(EXPORT, daemon.uri, "--queues", queues, "--poll-us", 0)
        ends = mapping.pid, daemon.pid
        before = [nanoseconds_by_thread(pid) for pid in ends]
        command = bench_command(Endpoint(mapping.uri, []), load, seconds)
        clients = [lab.spawn(*command) for _ in range(connections)]
        assert all(client.wait() == 0 for client in clients), clients[0].transcript()
        reports = [json.loads(client.output) for client in clients]
        requests = sum(report["requests"] for report in reports)
        near, far = (sorted(((spent - earlier.get(thread, 0)) / 1000 / requests
                             for thread, spent in nanoseconds_by_thread(pid).items()), reverse=True)
                     for pid, earlier in zip(ends, before))
    return sum(report["iops"] for report in reports), near, far


def describe_end(runs: list[list[float]], queues: int) -> list[str]:
    shares = [100 * spent / sum(run) for run in runs for spent in run[:queues]]
    return [median_of(sum(run) for run in runs), f"{min(shares):.0f} to {max(shares):.0f}"]


def queues(report: Report, settings: Settings) -> None:
    """Queues"""
    large = [replace(SMALL_READS, pattern=way, size=MIB, depth=4) for way in ("read", "write")]
    with settings.image() as image:
        for load in SMALL_READS, SMALL_WRITES, *large:
            results: dict[tuple[int, int], list[Run]] = {shape: [] for shape in SHAPES}
            for _ in range(settings.rounds):
                for shape, runs in results.items():
                    runs.append(measure(image, load, *shape, settings.seconds))
            report.table(
                f"{load.title}, on each NBD connection to one mapping",
                ["Queues", "Connections", "IOPS (range)", "Mapping's CPU µs per request",
                 "Each thread's share, %", "Daemon's CPU µs per request", "Each thread's share, %"],
                ([str(count), str(connections), with_spread([run[0] for run in runs]),
                  *describe_end([run[1] for run in runs], count),
                  *describe_end([run[2] for run in runs], count)]
                 for (count, connections), runs in results.items()))
