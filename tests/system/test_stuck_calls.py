"""A worker calls its disks itself. When a call gets stuck, the worker's other disks go on."""
import pytest

from daemon_tools import NBD
from harness import KIB, MIB, Pending, read_at, wait_for

BLOCK = b"data" * KIB


def one_worker_for(lab, **exports):
    daemon = lab.daemon("--threads", 1, "--listen", NBD,
                        *(f"--export={name}={target}" for name, target in exports.items()))
    return {name: f"{daemon.uri_of('nbd')}/{name}" for name in exports}


@pytest.mark.parametrize("options", ["", ",direct"])
@pytest.mark.parametrize("data", [BLOCK, None], ids=["write", "flush"])
def test_a_call_that_hangs_holds_up_only_its_disk(lab, storage, options, data):
    uris = one_worker_for(lab, stuck=f"{storage.as_file()}{options}", healthy=lab.image())
    stuck, healthy = lab.connect(uris["stuck"]), lab.connect(uris["healthy"])
    stuck.pwrite(BLOCK, len(BLOCK))
    with storage.frozen_file():
        request = Pending(stuck, data)
        for _ in range(50):
            healthy.pwrite(BLOCK, 0)
            healthy.flush()
            assert healthy.pread(len(BLOCK), 0) == BLOCK
        assert not request.is_answered()
    request.wait()
    stuck.flush()
    assert read_at(storage.image, 0 if data else len(BLOCK), len(BLOCK)) == BLOCK


def test_direct_io_in_flight_does_not_stay_with_a_thread_that_gets_stuck(lab, storage):
    image = lab.image(16 * MIB)
    uris = one_worker_for(lab, stuck=storage.as_file(), busy=f"{image},direct")
    stuck, untouched = lab.connect(uris["stuck"]), image.stat().st_mtime_ns
    load = lab.fio(uris["busy"], "churn", seconds=2)
    wait_for(lambda: image.stat().st_mtime_ns != untouched, "the load to start")
    with storage.frozen_file():
        write = Pending(stuck, BLOCK)
        load.result()
        assert not write.is_answered()
    write.wait()
