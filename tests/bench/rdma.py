"""Measures farblk over RDMA beside the kernel's RNBD and NVMe over Fabrics, on RAM disks.

With --server, it runs on this machine, as root, between two of its adapters' addresses. It loads
and unloads brd and the RNBD server's modules, and stops if they are in use.
"""
import argparse
import contextlib
import re
from pathlib import Path
from typing import Callable, Iterator

from block_devices import compare_devices, compare_nvme_targets
from harness import Lab, Server
from kernel_rig import Rig, Series, compare, run
from report import Report, figure
from retrying_path import measure_retrying_path

TRACING = Path("/sys/kernel/tracing")


def path_counters(lab: Lab, program: Server) -> list[int]:
    """Requests, work requests and doorbells, summed over the program's paths."""
    tree = lab.farblk("tree", "--control", program.control).output
    requests = re.findall(r"/stats/rdma = (\d+) \d+ (\d+)", tree)
    return [sum(int(reads) + int(writes) for reads, writes in requests),
            *(sum(map(int, re.findall(rf"/stats/{name} = (\d+)", tree)))
              for name in ("work_requests", "doorbells"))]


@contextlib.contextmanager
def counting_system_calls() -> Iterator[Callable[[int], int]]:
    """Yields a function that gives a process's count so far. The kernel does the counting."""
    if not (TRACING / "events").exists():
        run("mount", "-t", "tracefs", "tracefs", str(TRACING))
    event, trigger = TRACING / "events/raw_syscalls/sys_enter", "hist:keys=common_pid\n"

    def count(pid: int) -> int:
        hits = re.findall(r"common_pid: *(\d+) *} hitcount: *(\d+)", (event / "hist").read_text())
        return sum(int(n) for thread, n in hits if Path(f"/proc/{pid}/task/{thread}").exists())

    def tell(text: str) -> None:
        with open(event / "trigger", "r+b", buffering=0) as file:  # Truncating would clear others'.
            file.write(text.encode())

    tell(trigger)
    try:
        yield count
    finally:
        tell("!" + trigger)


def cost_rows(rig: Rig, target: str, programs: dict[str, Server]) -> Iterator[list[str]]:
    before = {name: path_counters(rig.lab, program) for name, program in programs.items()}
    with counting_system_calls() as count:
        rig.fio(target)
        calls = {name: count(program.pid) for name, program in programs.items()}
    for name, program in programs.items():
        requests, *rest = (b - a for a, b in zip(before[name], path_counters(rig.lab, program)))
        yield [name, *(figure(total / requests) for total in (*rest, calls[name]))]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/guest/bench", description=__doc__)
    add = parser.add_argument
    add("--server", metavar="ADDRESS", help="of a real adapter in this machine")
    add("--client", metavar="ADDRESS", help="of another port that reaches it (the same)")
    add("--devices", action="store_true",
        help="compare block devices instead, at fixed depths and over TCP too")
    add("--nvme", action="store_true",
        help="compare NVMe/TCP targets instead, under Linux's host and at fixed loads")
    add("--retrying", action="store_true",
        help="measure instead how a path that cannot connect delays a healthy one")
    add("--always-invalidate", choices=["N", "Y"], default="N",
        help="rnbd_server's parameter: N is its fastest, and Y its default")
    add("--rounds", type=int, default=7, help="turns of each contender (7)")
    add("--seconds", type=int, default=3, help="length of a turn (3)")
    add("--depth", type=int, default=32, help="requests in flight (32)")
    add("--rw", choices=["randread", "randwrite"], default="randread")
    parser.set_defaults(kib=4)
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.depth) < 1:
        parser.error("--rounds, --seconds and --depth must be at least 1")
    return options


def main() -> None:
    options, report = parse_options(), Report()
    if options.devices:
        return compare_devices(report, options)
    if options.nvme:
        return compare_nvme_targets(report, options)
    if options.retrying:
        return measure_retrying_path(report, options)
    with Rig(options) as rig:
        disks = rig.make_disks(6)
        daemon = rig.start_daemon(disks[0], disks[1])
        uri = f"{daemon.uri}?src={rig.client}"
        rnbd = rig.kernel_rnbd(disks[2], options.always_invalidate)
        nvme = rig.kernel_nvme(disks[3])
        on_farblkd = rig.map_rnbd("bench-farblkd", daemon.port, "kernel")
        lean = rig.start_daemon(disks[4], disks[5], "?client-invalidates")
        on_lean = rig.map_rnbd("bench-lean", lean.port, "kernel")
        report.add(f"Between {rig.client} and {rig.server}." if options.server else
                   "Soft-RoCE in the guest: the ratios say nothing about real adapters.")
        compare(report, [
            Series("fio on rnbd_client, rnbd_server "
                   f"(always_invalidate={options.always_invalidate})", lambda: rig.fio(rnbd)),
            Series("fio on rnbd_client, farblkd", lambda: rig.fio(on_farblkd)),
            Series("fio on rnbd_client, farblkd ?client-invalidates", lambda: rig.fio(on_lean)),
            Series("fio on nvme-rdma, nvmet-rdma", lambda: rig.fio(nvme)),
            Series("farblk bench, farblkd", lambda: rig.native(uri))], options)

        rows = list(cost_rows(rig, on_farblkd, {"farblkd under rnbd_client": daemon}))
        rows += cost_rows(rig, on_lean, {"the same with ?client-invalidates": lean})
        mapping = rig.lab.map("native", uri)
        rig.callback(mapping.stop)
        rows += cost_rows(rig, mapping.uri, {"farblkd under farblk map": daemon,
                                             "farblk map under fio": mapping})
        report.table("Per request", ["Program", "Work requests", "Doorbells", "System calls"], rows)
        report.add("On Soft-RoCE each doorbell is a system call; on an adapter it is none. The "
                   "link copies no payload: storage and the NBD socket use registered memory.")


if __name__ == "__main__":
    main()
