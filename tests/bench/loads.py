"""The load generators. Within a table, every contender gets the same one."""
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from harness import FARBLK, Fio, Lab
from servers import EXPORT, Endpoint
from settings import MIB, Settings

BLKIO_BENCH = Path("/usr/share/doc/libblkio-dev/examples/blkio-bench.c")
PATTERNS = {"randread": "random read", "randwrite": "random write",
            "read": "sequential read", "write": "sequential write",
            "randrw": "random read and write"}


@dataclass(frozen=True)
class Sample:
    iops: float
    requests: float
    p50_us: float | None = None
    p99_us: float | None = None
    max_us: float | None = None
    cpu_us: float | None = None  # The servers', per request.


class Generator(Protocol):
    def __call__(self, lab: Lab, target: Endpoint, load: "Load", settings: Settings) -> Sample: ...


@dataclass(frozen=True)
class Load:
    generator: Generator
    pattern: str
    size: int
    depth: int
    options: tuple[str, ...] = ()
    remark: str = ""

    @property
    def title(self) -> str:
        size = f"{self.size // MIB} MiB" if self.size >= MIB else f"{self.size // 1024} KiB"
        source = getattr(self.generator, "__name__").replace("_", " ")
        return f"{size} {PATTERNS[self.pattern]}, depth {self.depth}{self.remark}, from {source}"

    def run(self, lab: Lab, target: Endpoint, settings: Settings) -> Sample:
        before = target.cpu_seconds()
        sample = self.generator(lab, target, self, settings)
        spent = target.cpu_seconds() - before
        return replace(sample, cpu_us=1e6 * spent / sample.requests if target.pids else None)


def bench_command(target: Endpoint, load: Load, seconds: int) -> list[str]:
    destroy = ["--destroy-data"] if "write" in load.pattern else []
    disk = ["--vhost", target.uri] if target.is_vhost else [EXPORT, "--path", target.uri]
    if target.uri.startswith("nvme"):
        disk = [f"{target.uri}/{EXPORT}"]
    return [str(FARBLK), "bench", *disk, "--rw", load.pattern, *destroy,
            "--bs", str(load.size), "--depth", str(load.depth), "--seconds", str(seconds),
            "--json", *target.options, *load.options]


def bench_report(lab: Lab, target: Endpoint, load: Load, seconds: int) -> Any:
    return json.loads(lab.run(*bench_command(target, load, seconds)).output)


def farblk_bench(lab: Lab, target: Endpoint, load: Load, settings: Settings) -> Sample:
    report = bench_report(lab, target, load, settings.seconds)
    latency = report["latency_us"]
    return Sample(report["iops"], report["requests"], latency["p50"], latency["p99"])


def blkio_bench(lab: Lab, target: Endpoint, load: Load, settings: Settings) -> Sample:
    """libblkio's own load generator, of which Debian ships the source."""
    program = lab.path("blkio-bench")
    lab.run("cc", "-O2", "-D_GNU_SOURCE", BLKIO_BENCH, "-o", program, "-lblkio", "-pthread")
    total = json.loads(lab.run(
        program, f"--iodepth={load.depth}", f"--readwrite={load.pattern}",
        f"--blocksize={load.size}", f"--runtime={settings.seconds}", "virtio-blk-vhost-user",
        f"path={target.uri}").output)["aggregate"]
    iops = 1000 * total["kiops"]
    return Sample(iops, iops * settings.seconds, max_us=total["max_lat_us"])


def start_fio(lab: Lab, target: Endpoint, load: Load, seconds: int) -> Fio:
    if "://" in target.uri:
        engine = ["--ioengine=nbd", f"--uri={target.uri}"]
    else:
        engine = ["--ioengine=io_uring", "--direct=1", f"--filename={target.uri}"]
    job: Fio = lab.spawn(
        "fio", "--output-format=json", "--name=load", *engine, "--thread", "--group_reporting",
        "--norandommap", "--time_based", f"--runtime={seconds}", f"--rw={load.pattern}",
        f"--bs={load.size}", f"--iodepth={load.depth}", *load.options, kind=Fio)
    return job


def fio_sample(job: Fio) -> Sample:
    """The latencies are those of the more frequent kind of request."""
    result = job.result()
    sides = result["read"], result["write"]
    latency = max(sides, key=lambda side: int(side["total_ios"]))["clat_ns"]
    return Sample(sum(side["iops"] for side in sides), sum(side["total_ios"] for side in sides),
                  latency["percentile"]["50.000000"] / 1000,
                  latency["percentile"]["99.000000"] / 1000, latency["max"] / 1000)


def fio(lab: Lab, target: Endpoint, load: Load, settings: Settings) -> Sample:
    return fio_sample(start_fio(lab, target, load, settings.seconds))


def nbdcopy(lab: Lab, target: Endpoint, load: Load, settings: Settings) -> Sample:
    """Reads the whole disk once. Unlike fio, it can be given a TLS key."""
    began = time.monotonic()
    copy = lab.spawn("nbdcopy", "--connections=1", "--no-extents", f"--request-size={load.size}",
                     f"--requests={load.depth}", target.uri, "null:")
    assert copy.wait(None) == 0, copy.transcript()  # A wait with a limit polls, which is coarse.
    requests = settings.image_mib * MIB / load.size
    return Sample(requests / (time.monotonic() - began), requests)
