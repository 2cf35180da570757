"""How the daemon's chores grow with the number of exports."""
import resource
import statistics
import time
import urllib.request
from pathlib import Path
from typing import Callable

from harness import FARBLK, Lab
from report import Report, figure
from servers import QuietLab, free_port
from settings import MIB, Settings

COUNTS = 1_000, 10_000


def milliseconds(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return 1000 * (time.monotonic() - began)


def run_to_end(lab: Lab, *argv: object) -> None:
    process = lab.spawn(*argv)
    assert process.wait(None) == 0, process.transcript()  # A wait with a limit polls.


def measure(lab: Lab, count: int) -> dict[str, float]:
    preload, config, port = lab.path("slow_fsync"), lab.path("config"), free_port()
    lab.run("c++", "-shared", "-fPIC", "-o", preload, Path(__file__).with_name("slow_fsync.cc"))
    exports = (f"[export.disk{number}]\npath = {lab.image(MIB)}\n" for number in range(count))
    config.write_text(f"listen = nbd://127.0.0.1:{free_port()}\n" + "".join(exports))
    daemon = lab.daemon("--metrics", f"127.0.0.1:{port}", "--config", config)
    # Only a disk that has had a writer has a state file, which the stop must bring up to date.
    listener = daemon.uri_of("nbd")
    for number in range(count):
        disk = lab.connect(f"{listener}/disk{number}")
        disk.pwrite(b"x", 0)
        disk.flush()
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = milliseconds(lambda: browser.open(f"http://127.0.0.1:{port}/metrics").read())
    daemon.kill()
    # Without metrics: their web server takes up to 2 s to stop, which would hide the rest.
    daemon.argv[:3] = ["env", f"LD_PRELOAD={preload}", daemon.argv[0]]

    def stop() -> None:
        assert daemon.stop() == 0, daemon.log[-500:]

    control = "--control", daemon.control
    return {name: milliseconds(action) for name, action in {
        "Start": daemon.start,
        "Reload": lambda: run_to_end(lab, FARBLK, "set", "reload", "1", *control),
        "`farblk status`": lambda: run_to_end(lab, FARBLK, "status", *control),
        "Stop": stop}.items()} | {"Metrics": metrics}


def many_exports(report: Report, settings: Settings) -> None:
    """Many exports"""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    runs: dict[int, list[dict[str, float]]] = {count: [] for count in COUNTS}
    for _ in range(settings.rounds):
        for count in COUNTS:
            with QuietLab(parent=settings.memory_dir) as lab:
                runs[count].append(measure(lab, count))
    rows = []
    for step in runs[COUNTS[0]][0]:
        few, many = (statistics.median(run[step] for run in runs[count]) for count in COUNTS)
        rows.append([step, figure(few), figure(many), f"{many / few:.1f}x"])
    report.table("Idle, flushed exports, with a state directory whose sync takes 5 ms",
                 ["Step", *(f"{count:,} exports, ms" for count in COUNTS), "Growth"], rows)
