"""Connections that come and go leave nothing behind."""
import os
import signal
from pathlib import Path

from harness import FARBLK, KIB, MIB, wait_for

SESSIONS_AT_ONCE = 100


def private_bytes(process):
    """Memory in use, without the program's files and the pages that the kernel may take back."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
    kib = {line.split(":")[0]: int(line.split()[1]) for line in lines}
    return (kib["Anonymous"] - kib["LazyFree"]) * KIB


def test_a_thousand_sessions_dropped_with_full_queues(lab):
    # ASan keeps freed memory from reuse, up to this much. It checks for leaks at the exit.
    env = dict(lab.env, ASAN_OPTIONS=os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=4")
    image = lab.image(16 * MIB)
    daemon = lab.daemon("--export", f"disk={image},shared", "--queue-depth", "16",
                        "--threads", "2", "--claim-grace", "0", env=env)

    def connect_and_drop():
        lab.run("fallocate", "--punch-hole", "--length", image.stat().st_size, image)
        load = lab.spawn(FARBLK, "bench", "disk", "--path", daemon.uri, "--rw", "randwrite",
                         "--destroy-data", "--depth", 32, "--seconds", 600,
                         "--sessions", SESSIONS_AT_ONCE)
        # It opens every session, and then fills all their queues in one go.
        wait_for(lambda: image.stat().st_blocks * 512 > SESSIONS_AT_ONCE * 16 * 4 * KIB, "writes")
        load.signal(signal.SIGKILL)
        load.wait()

    descriptors = daemon.descriptors()

    def settle():
        wait_for(lambda: daemon.descriptors() <= descriptors, "the descriptors to be closed")

    for _ in range(3):  # Lets the allocator's pools reach their working size.
        connect_and_drop()
        settle()
    baseline = private_bytes(daemon)
    for _ in range(1000 // SESSIONS_AT_ONCE):
        connect_and_drop()
        settle()
    wait_for(lambda: private_bytes(daemon) < baseline + 8 * MIB, "the memory to be freed")
    assert daemon.stop() == 0
