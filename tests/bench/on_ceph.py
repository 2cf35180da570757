"""An RBD image beside qemu-nbd, and how long a change of gateway takes."""
import signal
import time
from dataclasses import replace
from itertools import product

from ceph_cluster import Ceph
from comparisons import compare
from daemon_tools import get
from harness import Lab
from loads import Load, farblk_bench, fio, fio_sample, start_fio
from report import Report, with_spread
from servers import EXPORT, Contender, Endpoint, QuietLab, listener, mapping, native, qemu_nbd
from settings import KIB, MIB, Settings

ENDS = {"It is killed": signal.SIGKILL, "It hangs": signal.SIGSTOP,
        "It is stopped in order": signal.SIGTERM}


def on_target(contender: Contender, target: str) -> Contender:
    return replace(contender, start=lambda lab, _: contender.start(lab, target))


def longest_wait_ms(lab: Lab, ceph: Ceph, end: signal.Signals) -> float:
    image = ceph.new_image()
    gateways = [ceph.gateway(lab, image) for _ in range(2)]
    near = lab.map(EXPORT, [gateway.uri for gateway in gateways])
    serving, = (one for one in gateways
                if get(lab, one, f"exports/{EXPORT}/gateway_role") == "serving")
    load = Load(fio, "randwrite", 4 * KIB, 32)
    job = start_fio(lab, Endpoint(near.uri, []), load, seconds=3)
    time.sleep(2)
    serving.signal(end)
    longest = fio_sample(job).max_us or 0
    serving.signal(signal.SIGCONT)
    return longest / 1000


def ceph(report: Report, settings: Settings) -> None:
    """Ceph"""
    report.add("One monitor and one OSD in memory, on the same cores. qemu-nbd has no cache "
               "either, so its answered writes are durable too.")
    with QuietLab(time_limit=3600) as home, settings.image(settings.memory_dir) as file:
        cluster = Ceph(home)
        cluster.run("rbd", "import", file, "full")
        ours = [on_target(one, cluster.target("rbd/full"))
                for one in (listener(), native(), mapping())]
        peer = on_target(qemu_nbd("--cache=none"), f"rbd:rbd/full:conf={cluster.conf}")
        for (size, depth), kind in product([(4 * KIB, 32), (MIB, 8)], ["read", "write"]):
            load = Load(farblk_bench, kind if size == MIB else "rand" + kind, size, depth)
            compare(report, settings, file, load, [*ours, peer])

        cluster.run("ceph", "tell", "mon.one", "config", "set", "paxos_propose_interval", "1")
        waits: dict[str, list[float]] = {}
        for _, (name, end) in product(range(settings.rounds), ENDS.items()):
            with QuietLab() as lab:
                waits.setdefault(name, []).append(longest_wait_ms(lab, cluster, end))
    report.table("fio's longest wait, with the monitor's default commit interval",
                 ["The serving gateway", "ms (range)"],
                 ([name, with_spread(values)] for name, values in waits.items()))
