"""The contenders. Each is started afresh for a measurement, so that no other holds the file."""
import contextlib
import os
import signal
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from harness import Lab, wait_for

EXPORT = "disk"
KEY_NAME = "bench"
Target = Path | str  # A file, or an address.


class QuietLab(Lab):
    def report(self, process: object) -> None:
        pass


@dataclass(frozen=True)
class Endpoint:
    uri: str
    pids: list[int]  # Of everything between the load and the file.
    options: list[str] = field(default_factory=list)  # For `farblk bench`.
    is_vhost: bool = False  # Then `uri` is the path of a socket.

    def cpu_seconds(self) -> float:
        return sum(map(cpu_seconds_of_family, self.pids))


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[Lab, Target], Endpoint]
    is_peer: bool = False  # A candidate for "the best peer".


def cpu_seconds_of_family(pid: int) -> float:
    """Children count too, alive or reaped, since nbd-server forks for each connection."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        reaped = sum(map(int, fields[13:15])) / os.sysconf("SC_CLK_TCK")
        own = reaped + time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid() names it.
        children = Path(f"/proc/{pid}/task/{pid}/children")
        alive = children.read_text().split() if children.exists() else []
        return own + sum(cpu_seconds_of_family(int(child)) for child in alive)
    return 0


def key_file(lab: Lab) -> Path:
    path: Path = lab.dir / "keys.psk"
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(f"{KEY_NAME}:{os.urandom(32).hex()}\n")
    return path


def nbd_uri(lab: Lab, port: int, tls: bool) -> str:
    if tls:
        return f"nbds://{KEY_NAME}@127.0.0.1:{port}/{EXPORT}?tls-psk-file={key_file(lab)}"
    return f"nbd://127.0.0.1:{port}/{EXPORT}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    return f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def start_peer(lab: Lab, command: Callable[[int], list[str]], tls: bool = False) -> Endpoint:
    port = free_port()
    process = lab.spawn(*command(port))
    wait_for(lambda: not process.running or is_listening(port), "the peer to listen")
    assert process.running, process.transcript()
    return Endpoint(nbd_uri(lab, port, tls), [process.pid])


def nbdkit(*options: str, tls: bool = False) -> Contender:
    def start(lab: Lab, image: Target) -> Endpoint:
        secure = ["--tls=require", f"--tls-psk={key_file(lab)}"] if tls else []
        return start_peer(lab, lambda port: ["nbdkit", "-f", "-i", "127.0.0.1", "-p", str(port),
                                             *secure, "file", str(image), *options], tls)
    return Contender(" ".join(["nbdkit", *options]) + (", TLS" if tls else ""), start, True)


def qemu_nbd(*options: str) -> Contender:
    def start(lab: Lab, image: Target) -> Endpoint:
        return start_peer(lab, lambda port: [
            "qemu-nbd", "--persistent", "--shared=0", "--format=raw", "--bind=127.0.0.1",
            f"--port={port}", f"--export-name={EXPORT}", *options, str(image)])
    return Contender(" ".join(["qemu-nbd", *options]), start, True)


def start_nbd_server(lab: Lab, image: Target) -> Endpoint:
    """It must go into the background: in the foreground it serves only one connection."""
    port, config, pid_file = free_port(), lab.path("config"), lab.path("pid")
    config.write_text(f"[generic]\nlistenaddr = 127.0.0.1\nport = {port}\n"
                      f"[{EXPORT}]\nexportname = {image}\nflush = true\nfua = true\n")
    lab.run("nbd-server", "-C", config, "-p", pid_file)
    pid = int(wait_for(lambda: pid_file.exists() and pid_file.read_text(), "nbd-server's pid"))
    lab.defer(lambda: os.kill(pid, signal.SIGTERM))
    wait_for(lambda: is_listening(port), "nbd-server to listen")
    return Endpoint(nbd_uri(lab, port, tls=False), [pid])


def two_hop(*options: str) -> Contender:
    def start(lab: Lab, image: Target) -> Endpoint:
        far, near = nbdkit(*options).start(lab, image), lab.path("socket")
        relay = lab.spawn("nbdkit", "-f", "-U", near, *options, "nbd", f"uri={far.uri}")
        wait_for(near.exists)
        return Endpoint(f"nbd+unix:///?socket={near}", [*far.pids, relay.pid])
    return Contender(" ".join(["two-hop nbdkit", *options]), start)


def farblkd(name: str, scheme: str, export: str = "", options: tuple[str, ...] = ()) -> Contender:
    def start(lab: Lab, image: Target) -> Endpoint:
        keys = ["--psk-file", str(key_file(lab))] if scheme in ("tls", "nbds") else []
        daemon = lab.daemon("--listen", f"{scheme}://127.0.0.1:0", *keys,
                            "--export", f"{EXPORT}={image}{export}")
        if scheme.startswith("nbd"):
            return Endpoint(nbd_uri(lab, daemon.port, bool(keys)), [daemon.pid])
        return Endpoint(daemon.uri, [daemon.pid], [*keys, *options])
    return Contender(name, start)


def listener(export: str = "") -> Contender:
    return farblkd("farblkd, NBD listener", "nbd", export)


def native(export: str = "") -> Contender:
    return farblkd("farblkd, native", "tcp", export)


def mapping(export: str = "", flags: tuple[str, ...] = ()) -> Contender:
    def start(lab: Lab, image: Target) -> Endpoint:
        far = native(export).start(lab, image)
        near = lab.map(EXPORT, far.uri, *flags)
        return Endpoint(near.uri, [*far.pids, near.pid])
    return Contender(" ".join(("farblk map", *flags)), start)


PEERS = [nbdkit(), nbdkit("-t", "1"), qemu_nbd(), Contender("nbd-server", start_nbd_server, True)]
TWO_HOPS = [two_hop(), two_hop("-t", "1")]
LOCAL_FILE = Contender("the file, locally", lambda lab, image: Endpoint(str(image), []))
