"""What a path that cannot connect costs a healthy one, on an adapter whose calls take 50 ms."""
import argparse
import json

from adapter import Adapter
from harness import FARBLK, port_of
from rdma_rig import Fabric
from report import Report, figure, median_of
from servers import QuietLab


def measure_retrying_path(report: Report, options: argparse.Namespace) -> None:
    with QuietLab(time_limit=24 * 3600) as lab:
        fabric, adapter = Fabric(), Adapter(lab)
        lab.defer(fabric.heal)
        daemon = lab.daemon("--export", f"disk={lab.image()},allow=any",
                            "--listen", "rdma://0.0.0.0:0", "--listen", "verbs://0.0.0.0:0",
                            prefix=adapter.prefix)
        rdma_port, verbs_port = map(port_of, daemon.uris)
        adapter.set("delay", 50)
        fabric.first.cut()
        second_paths = {"None": [],
                        "rdma://": ["--path", fabric.first.uri("rdma", rdma_port)],
                        "verbs://": ["--path", fabric.first.uri("verbs", verbs_port)]}
        latencies: dict[str, list[dict[str, float]]] = {name: [] for name in second_paths}
        for _ in range(options.rounds):
            for name, second in second_paths.items():
                latencies[name].append(json.loads(lab.run(
                    *adapter.prefix, FARBLK, "bench", "disk", "--depth", "1", "--json",
                    "--seconds", options.seconds, "--connect-timeout", "2", "--path",
                    fabric.second.uri("rdma", rdma_port), *second).output)["latency_us"])
    report.table(f"farblk bench, 4 KiB reads at depth 1: {options.rounds} interleaved rounds of "
                 f"{options.seconds} s",
                 ["Path that retries", "p99.9, µs", "Slowest of a round, µs", "Slowest of all, µs"],
                 [[name, median_of([run["p99.9"] for run in runs]),
                   median_of([run["max"] for run in runs]), figure(max(run["max"] for run in runs))]
                  for name, runs in latencies.items()])
