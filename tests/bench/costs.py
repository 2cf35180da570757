"""What the daemon uses: system calls, idle CPU and memory, and how they grow with sessions."""
import json
import resource
import statistics
import subprocess
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

from comparisons import BULK_WRITES, SMALL_READS, SMALL_WRITES
from harness import Lab, Server
from loads import Load, bench_command
from report import Report, figure, median_of, with_spread
from servers import EXPORT, Endpoint, QuietLab, listener, mapping, native
from settings import MIB, Settings

IDLE_SECONDS = 5


def system_calls_per_request(lab: Lab, target: Endpoint, load: Load, seconds: int) -> str:
    counts = lab.path("counts")
    try:
        # With -p, perf counts in that process for as long as the command runs.
        run = subprocess.run(
            ["perf", "stat", "-x,", "-o", counts, "-e", "raw_syscalls:sys_enter",
             "-p", str(target.pids[0]), "--", *bench_command(target, load, seconds)],
            env=lab.env, capture_output=True, check=True)
        calls = int(counts.read_text().splitlines()[-1].split(",")[0])
    except (FileNotFoundError, subprocess.CalledProcessError, ValueError):
        return "not measured: perf cannot trace system calls here"
    return figure(calls / json.loads(run.stdout)["requests"])


def running_nanoseconds(pid: int) -> int:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads)


def idle_percent(pids: list[int]) -> list[float]:
    before = [running_nanoseconds(pid) for pid in pids]
    time.sleep(IDLE_SECONDS)
    return [(running_nanoseconds(pid) - start) / IDLE_SECONDS / 1e7
            for pid, start in zip(pids, before)]


def start_for_many_sessions(lab: Lab, image: Path) -> Server:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    daemon: Server = lab.daemon("--export", f"{EXPORT}={image}")
    return daemon


def mib_after_a_burst(image: Path, settings: Settings) -> float:
    with QuietLab() as lab:
        target = mapping().start(lab, image)
        BULK_WRITES.run(lab, target, settings)
        lab.connect(target.uri).flush()
        time.sleep(IDLE_SECONDS)
        return own_mib(target.pids[-1])


def cost(report: Report, settings: Settings) -> None:
    """Cost"""
    rows, sessions = [], 50
    with settings.image() as image:
        for contender, load in product((listener(), native()), (SMALL_READS, SMALL_WRITES)):
            with QuietLab() as lab:
                calls = system_calls_per_request(lab, contender.start(lab, image), load,
                                                 settings.seconds)
            rows.append([f"System calls per {load.pattern} at depth {load.depth}: "
                         f"{contender.name}", calls])
        rested = mib_after_a_burst(image, settings)
        with QuietLab() as lab:
            daemon = start_for_many_sessions(lab, image)
            alone = daemon.resident_bytes()
            first = lab.map(EXPORT, daemon.uri, "--read-only")
            idle = idle_percent([daemon.pid, first.pid])
            with_one = daemon.resident_bytes()
            for number in range(sessions):
                lab.map(EXPORT, daemon.uri, "--read-only", "--session", f"idle{number}")
            each = (daemon.resident_bytes() - with_one) / sessions
    report.table("System calls, idle CPU and memory", ["Measure", "Value"], [
        *rows,
        ["Idle daemon with one session, % of a core", figure(idle[0])],
        ["Idle mapping, % of a core", figure(idle[1])],
        ["Idle daemon, resident MiB", figure(alone / MIB)],
        ["Idle mapping after a burst of writes, resident MiB", figure(rested)],
        ["Each idle TCP session, resident KiB", figure(each / 1024)]])


def own_mib(pid: int) -> float:
    """Resident memory, without the pages of the disk that the process has mapped."""
    status = Path(f"/proc/{pid}/status").read_text()
    whole, disk = (int(status.partition(f"{key}:")[2].split()[0]) for key in ("VmRSS", "RssShmem"))
    return (whole - disk) / 1024


def measure_sessions(settings: Settings, image: Path, sessions: int,
                     depth: int) -> tuple[float, float, float]:
    """Returns the total IOPS, the milliseconds to connect all, and the daemon's peak MiB."""
    load = replace(SMALL_READS, depth=depth, options=("--sessions", str(sessions)))
    with QuietLab() as lab:
        daemon = start_for_many_sessions(lab, image)
        client = lab.spawn(*bench_command(Endpoint(daemon.uri, []), load, settings.seconds + 1))
        peak = 0.0
        while client.running:
            peak = max(peak, own_mib(daemon.pid))
            time.sleep(0.1)
        assert client.wait() == 0, client.transcript()
        result = json.loads(client.output)
    return result["iops"], 1000 * result["connect_seconds"], peak


def scale(report: Report, settings: Settings) -> None:
    """Scale"""
    for depth in 1, 8:
        scale_at(report, settings, depth)


def scale_at(report: Report, settings: Settings, depth: int) -> None:
    results: dict[int, list[tuple[float, float, float]]] = {10: [], 100: [], 1000: []}
    with settings.image() as image:
        for _ in range(settings.rounds):
            for sessions, runs in results.items():
                runs.append(measure_sessions(settings, image, sessions, depth))
    iops = {count: statistics.median(run[0] for run in runs) for count, runs in results.items()}
    report.table(
        f"4 KiB random read, depth {depth} in each session",
        ["Sessions", "Total IOPS (range)", "vs 10", "Connecting all, ms", "Daemon's peak MiB"],
        ([str(count), with_spread([run[0] for run in runs]), f"{iops[count] / iops[10]:.2f}x",
          median_of(run[1] for run in runs), median_of(run[2] for run in runs)]
         for count, runs in results.items()))
