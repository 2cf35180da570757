"""Storage in which a request can be made to hang or fail."""
import subprocess

from harness import MIB, wait_for

# Runs before each write and flush. The first to find its trap armed stays until it is let go.
GATE = """
if mv {dir}/{verb}.armed {dir}/stuck 2>/dev/null; then
  while test -e {dir}/stuck; do sleep 0.02; done
fi
if error=$(cat {dir}/{verb}.error 2>/dev/null); then {discard} echo "$error" >&2; exit 1; fi
"""


class FaultyStorage:
    """nbdkit in front of `image`. Export `uri`, or `as_file()`. A verb is "write" or "flush"."""

    def __init__(self, lab, size=4 * MIB):
        self._lab, self._dir, self.image = lab, lab.path("storage"), lab.image(size)
        self._dir.mkdir()
        write = GATE.format(dir=self._dir, verb="write", discard="cat >/dev/null;")
        flush = GATE.format(dir=self._dir, verb="flush", discard="")
        self.server = lab.spawn(
            "nbdkit", "-f", "-U", self._dir / "socket", "-P", self._dir / "pid", "eval",
            "thread_model=echo parallel", f"get_size=echo {size}", f"flush={flush}",
            f"pread=dd if={self.image} skip=$4 count=$3 iflag=skip_bytes,count_bytes status=none",
            f"pwrite={write} dd of={self.image} seek=$4 oflag=seek_bytes conv=notrunc status=none")
        wait_for((self._dir / "pid").exists, "nbdkit to start")
        self.uri = f"nbd+unix:///?socket={self._dir}/socket"

    def as_file(self):
        """The same storage as a file on FUSE, so that requests hang inside the kernel."""
        mount, ready = self._dir / "mount", self._dir / "mounted"
        mount.mkdir()
        self._fuse = self._lab.spawn("nbdfuse", "-P", ready, mount / "disk", self.uri)
        self._lab.defer(lambda: subprocess.run(["fusermount3", "-quz", mount]))
        wait_for(ready.exists, "nbdfuse to start")
        return mount / "disk"

    def frozen_file(self):
        """Anything that is done with `as_file()` hangs meanwhile."""
        return self._fuse.frozen()

    def trap_next(self, verb):
        (self._dir / f"{verb}.armed").touch()

    def wait_until_stuck(self):
        wait_for((self._dir / "stuck").exists, "a request to reach the storage")

    def let_go(self):
        (self._dir / "stuck").unlink(missing_ok=True)

    def fail(self, verb, error):
        (self._dir / f"{verb}.error").write_text(f"{error} on purpose\n")

    def mend(self, verb):
        (self._dir / f"{verb}.error").unlink()
