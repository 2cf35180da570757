"""Once warm, neither program allocates for a read or a write."""
import os

import nbd
import pytest
from harness import BIN, wait_for

ROUNDS, DEPTH = 20, 32


class Counter:
    def __init__(self, lab):
        self.file = lab.path("allocations")
        self.file.write_bytes(bytes(8))
        self.prefix = ["env", f"LD_PRELOAD={BIN.parent}/lib/liballocation_counter.so",
                       f"FARBLK_ALLOCATIONS={self.file}"]

    def read(self):
        return int.from_bytes(self.file.read_bytes(), "little")


def work(handle):
    buffers = [nbd.Buffer.from_bytearray(bytearray(size)) for size in (512, 4096, 4096, 200_000)]
    for _ in range(ROUNDS):
        cookies = [(handle.aio_pread if slot % 8 < 4 else handle.aio_pwrite)(
            buffers[slot % 4], slot << 18) for slot in range(DEPTH)]
        while handle.aio_in_flight():
            handle.poll(-1)
        assert all(handle.aio_command_completed(cookie) for cookie in cookies)


@pytest.mark.skipif(os.environ.get("FARBLK_SANITIZE", "") != "", reason="it has its own malloc")
@pytest.mark.parametrize("scheme", ["tcp", "nbd"])
def test_a_warm_request_allocates_nothing(lab, scheme):
    counters = [Counter(lab)]
    uri = lab.daemon("--listen", f"{scheme}://127.0.0.1:0", "--export", f"disk={lab.image()}",
                     prefix=counters[0].prefix).uri
    if scheme == "tcp":
        counters.append(Counter(lab))
        uri = lab.map("disk", uri, prefix=counters[1].prefix).uri
    handle = lab.connect(uri)

    def allocates_nothing():
        before = [counter.read() for counter in counters]
        work(handle)
        assert all(before)
        return [counter.read() for counter in counters] == before

    # Pools warm up, and the chores of each second allocate. Allocating for even one request in 640
    # would leave no round without.
    wait_for(allocates_nothing, f"{ROUNDS * DEPTH} requests in a row without an allocation")
