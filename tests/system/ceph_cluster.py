"""A scratch Ceph, and daemons in front of it."""
import itertools
import json
import os
import signal
import time
from pathlib import Path
from typing import Any, Sequence

from harness import MIB, PATIENCE, SOURCE, Lab, Process, Server, wait_for


class Ceph:
    """It lasts as long as `lab`. `prefix` runs a command in its network."""

    def __init__(self, lab: Lab, address: str = "127.0.0.1", prefix: Sequence[object] = ()) -> None:
        self._lab, self._prefix, self._numbers = lab, prefix, itertools.count()
        node = lab.spawn(*prefix, "setpriv", "--pdeathsig", "TERM", SOURCE / "scripts/scratch-ceph",
                         "--address", address,
                         "sh", "-c", 'echo "$CEPH_CONF"; exec sleep infinity')
        wait_for(lambda: not node.running or node.output.endswith("\n"), "Ceph to start",
                 3 * PATIENCE)
        assert node.running, node.log
        self.conf = Path(node.output.strip())

    def run(self, tool: str, *arguments: object, **options: Any) -> Process:
        done: Process = self._lab.run(*self._prefix, tool, "--conf", self.conf, *arguments,
                                      **options)
        return done

    def new_image(self, *options: str, size: int = 64 * MIB, pool: str = "rbd") -> str:
        name = f"{pool}/image{next(self._numbers)}"
        self.run("rbd", "create", f"--size={size // MIB}", *options, name)
        return name

    def target(self, image: str, user: str = "") -> str:
        return f"rbd://{image}?conf={self.conf}" + (f"&user={user}" if user else "")

    def contents(self, image: str) -> bytes:
        copy: Path = self._lab.path("copy")
        self.run("rbd", "export", "--no-progress", image, copy)
        data = copy.read_bytes()
        copy.unlink()
        return data

    def write(self, image: str, data: bytes, offset: int) -> None:
        source: Path = self._lab.path("data")
        source.write_bytes(data)
        self._lab.run("qemu-io", "-f", "raw", "-c", f"write -s {source} {offset} {len(data)}",
                      f"rbd:{image}:conf={self.conf}")

    def lock_of(self, image: str) -> dict[str, str]:
        locks = json.loads(self.run("rbd", "lock", "ls", "--format=json", image).output)
        return dict(locks[0])

    def break_lock(self, image: str) -> None:
        lock = self.lock_of(image)
        self.run("rbd", "lock", "rm", image, lock["id"], lock["locker"])

    def years_on_blocklist(self, address: str) -> int:
        ends = [entry["until"] for entry in self.json("osd", "blocklist", "ls")
                if entry["addr"] == address]
        return int(ends[0][:4]) - time.gmtime().tm_year if ends else -1

    def blocklist(self) -> list[str]:
        return [entry["addr"] for entry in self.json("osd", "blocklist", "ls")]

    def json(self, *arguments: str) -> Any:
        # It follows some lists with a second one.
        text = self.run("ceph", "--format=json", *arguments).output.strip()
        return json.JSONDecoder().raw_decode(text)[0]

    def signal_osd(self, number: signal.Signals) -> None:
        os.kill(int((self.conf.parent / "osd.pid").read_text()), number)

    def gateway(self, lab: Lab, image: str, *arguments: str, **options: Any) -> Server:
        daemon: Server = lab.daemon("--export", f"disk={self.target(image)}", *arguments, **options)
        return daemon
