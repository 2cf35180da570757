"""Once warm, neither program allocates for a read or a write."""
import os

import nbd
import pytest
from harness import BIN, wait_for
from nvme_host import READ, Served
from vhost_peer import OK, Guest

ROUNDS, DEPTH = 20, 32
pytestmark = pytest.mark.skipif(os.environ.get("FARBLK_SANITIZE", "") != "",
                                reason="it has its own malloc")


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


def work_as_a_guest(guest):
    for _ in range(ROUNDS):
        requests = [guest.read(slot << 18, 4096) for slot in range(DEPTH // 2)]
        requests += [guest.write(slot << 18, bytes(512)) for slot in range(DEPTH // 2, DEPTH)]
        assert all(request.wait() == OK for request in requests)


def wait_until_warm(counters, load):
    def allocates_nothing():
        before = [counter.read() for counter in counters]
        load()
        assert all(before)
        return [counter.read() for counter in counters] == before

    # Pools warm up, and the chores of each second allocate. Allocating for even one request in 640
    # would leave no round without.
    wait_for(allocates_nothing, f"{ROUNDS * DEPTH} requests in a row without an allocation")


@pytest.mark.parametrize("scheme", ["tcp", "nbd"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_warm_request_allocates_nothing(lab, scheme, in_memory, memory_image):
    counters, image = [Counter(lab)], memory_image if in_memory else lab.image()
    uri = lab.daemon("--listen", f"{scheme}://127.0.0.1:0", "--export", f"disk={image}",
                     prefix=counters[0].prefix).uri
    if scheme == "tcp":
        counters.append(Counter(lab))
        # Asking for a flush allocates, and the default store would need one in each round.
        uri = lab.map("disk", uri, "--queues", "2", "--replay-memory", "256M",
                      prefix=counters[1].prefix).uri
    handles = [lab.connect(uri), lab.connect(uri)]
    wait_until_warm(counters, lambda: [work(handle) for handle in handles])


def test_a_warm_request_of_a_virtual_machine_allocates_nothing(lab):
    counter, daemon = Counter(lab), lab.daemon("--export", f"disk={lab.image()}")
    mapping = lab.map("disk", daemon.uri, "--vhost", lab.path("vhost"), prefix=counter.prefix)
    guest = Guest(lab, mapping.uri)
    wait_until_warm([counter], lambda: work_as_a_guest(guest))


def test_nor_does_one_of_an_nvme_host(lab):
    counter = Counter(lab)
    host = Served(lab, prefix=counter.prefix).connect()

    def work_as_a_host():
        sizes = [512, 4096, 4096, 200 * 1024] * (DEPTH // 4)
        for _ in range(ROUNDS):
            requests = [host.send(READ, slot << 18, size) if slot % 8 < 4 else
                        host.write(bytes(size), slot << 18) for slot, size in enumerate(sizes)]
            assert not any(request.wait() for request in requests)

    wait_until_warm([counter], work_as_a_host)
