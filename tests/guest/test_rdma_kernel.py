"""farblk in place of either end of Linux's own RNBD."""
import errno
import os
import re
from pathlib import Path

import pytest

from daemon_tools import ask, get
from harness import FARBLK, KIB, MIB, read_at, wait_for
from rdma_rig import ADDRESS, PATIENT, check_filesystem, exercise_filesystem, start_kernel_server

KERNEL_SERVER = f"rdma://{ADDRESS}"
KERNEL_DISK = "/dev/vda"


def serve(lab, *exports):
    return lab.daemon("--listen", f"rdma://{ADDRESS}:0",
                      *(f"--export={export},allow=any" for export in exports))


def test_the_kernel_client_runs_a_filesystem_on_farblkd(lab, kernel_client, kernel_log):
    image = lab.image()
    device = kernel_client.map("disk", serve(lab, f"disk={image}").port)
    check_filesystem(lab, image, *exercise_filesystem(lab, device))
    lab.run("blkdiscard", "-f", device)
    assert image.stat().st_blocks == 0
    assert "WARNING" not in kernel_log()


@pytest.mark.parametrize("option, most", [("", 2.9), ("?client-invalidates", 1.1)])
def test_the_kernel_clients_reads_share_work_requests(lab, kernel_client, kernel_log, option, most):
    image = lab.image(MIB)
    image.write_bytes(os.urandom(MIB))
    daemon = lab.daemon("--listen", f"rdma://{ADDRESS}:0{option}",
                        f"--export=disk={image},allow=any")
    device = kernel_client.map("disk", daemon.port)
    lab.run("fio", "--name=reads", f"--filename={device}", "--ioengine=io_uring", "--direct=1",
            "--rw=randwrite", "--bs=4k", "--iodepth=32", "--verify=crc32c", "--verify_state_save=0")
    tree = ask(lab, daemon, "tree").output
    reads, writes = map(int, re.search(r"/stats/rdma = (\d+) \d+ (\d+)", tree).groups())
    work_requests = int(re.search(r"/stats/work_requests = (\d+)", tree)[1])
    assert reads >= 256 and work_requests - writes < most * reads
    assert "WARNING" not in kernel_log()


def test_the_kernel_client_sits_out_a_limit_and_a_freeze(lab, kernel_client):
    daemon, image = serve(lab), lab.image()
    ask(lab, daemon, "export add", "disk", image, "allow=any")
    device = kernel_client.map("disk", daemon.port)
    ask(lab, daemon, "export set", "disk", "bps=1")
    writer = lab.spawn("dd", "if=/dev/urandom", f"of={device}", "bs=64K", "count=8", "oflag=direct")
    wait_for(lambda: get(lab, daemon, "exports/disk/status") == "stalled", "a write to wait")
    ask(lab, daemon, "freeze", "disk", "--", FARBLK, "export", "set", "disk", "bps=0")
    assert writer.wait() == 0 and read_at(image, 0, MIB) == read_at(device, 0, MIB)
    assert "dropped" not in daemon.log


def test_the_kernel_client_is_told_what_it_may_not_have(lab, kernel_client):
    image = lab.image()
    image.write_bytes(b"kept" * MIB)
    daemon = serve(lab, f"sealed={image},ro")
    with pytest.raises(OSError) as unknown:
        kernel_client.map("other", daemon.port)
    assert unknown.value.errno == errno.ENOENT
    with pytest.raises(OSError):
        kernel_client.map("sealed", daemon.port)
    assert read_at(kernel_client.map("sealed", daemon.port, mode="ro"), MIB, 4) == b"kept"


@pytest.mark.parametrize("parameters", [
    {"always_invalidate": "Y"},
    {"always_invalidate": "N"},
    {"always_invalidate": "Y", "sess_queue_depth": 37, "max_chunk_size": 32 * KIB},
], ids=["new-keys", "fixed-keys", "small-queue"])
def test_farblk_maps_a_disk_of_the_kernel_server(lab, parameters):
    start_kernel_server(lab, **parameters)
    mapping = lab.map(KERNEL_DISK, KERNEL_SERVER, *PATIENT, "--connect-timeout", "20")
    lab.fio(mapping.uri, size="8m").result()
    disk, data = lab.connect(mapping.uri), os.urandom(MIB)
    disk.pwrite(data, 16 * MIB)
    disk.zero(64 * KIB, 16 * MIB)
    disk.trim(MIB, 32 * MIB)
    disk.flush()
    expected = bytes(64 * KIB) + data[64 * KIB:]
    assert disk.pread(MIB, 16 * MIB) == expected
    del disk
    assert mapping.stop() == 0
    assert read_at(KERNEL_DISK, 16 * MIB, MIB) == expected


def test_the_kernel_server_gets_one_queue(lab):
    start_kernel_server(lab, sess_queue_depth=16)
    mapping = lab.map(KERNEL_DISK, KERNEL_SERVER, *PATIENT, "--queues", "4")
    assert "one queue of 4" in lab.farblk("status", "--control", mapping.control).output
    first, second = lab.connect(mapping.uri), lab.connect(mapping.uri)
    second.pwrite(b"q" * 512, 0)
    assert first.pread(512, 0) == b"q" * 512
    assert len(os.listdir("/sys/class/rtrs-server")) == 1


def test_what_the_kernel_server_lacks_is_an_error(lab):
    start_kernel_server(lab, sess_queue_depth=16)
    missing = lab.map("/dev/missing", KERNEL_SERVER, wait=False)
    assert missing.wait() == 1 and "/dev/missing" in missing.log
    checked = lab.map(KERNEL_DISK, KERNEL_SERVER, "--checksum", wait=False)
    assert checked.wait() == 1 and "checksum" in checked.log


def test_a_released_claim_stays_released_for_the_kernel_client(lab, kernel_client):
    image = lab.image()
    daemon = serve(lab, f"disk={image}")
    device = kernel_client.map("disk", daemon.port, mode="migration")
    write = ["dd", "if=/dev/urandom", f"of={device}", "bs=4k", "count=1", "oflag=direct"]
    kernel_client.set("paths/*/reconnect", "1")
    wait_for(lambda: daemon.log.count("opened export disk") == 2, "the kernel to open it again")
    wait_for(lambda: lab.run(*write, status=None).status == 0, "the kernel to resume")

    lab.farblk("set", "exports/disk/release_claim", "1", "--control", daemon.control)
    lab.connect(lab.map("disk", daemon.uri, *PATIENT).uri).pwrite(b"newcomer", 0)
    kernel_client.set("paths/*/reconnect", "1")
    daemon.wait_for_log("cannot open export disk: it has had another writer")
    lab.run(*write, status=1)
    assert read_at(image, 0, 8) == b"newcomer"


def test_a_kernel_server_without_a_cache_is_believed(lab):
    """Unflushed writes then do not block the mapping when it loses its path."""
    start_kernel_server(lab, sess_queue_depth=16)
    write_cache = Path("/sys/block/vda/queue/write_cache")
    write_cache.write_text("write through")
    lab.defer(lambda: write_cache.write_text("write back"))
    mapping = lab.map(KERNEL_DISK, KERNEL_SERVER, *PATIENT, "--idle-flush", "600")
    disk = lab.connect(mapping.uri)
    disk.pwrite(b"u" * 512, 0)
    next(Path("/sys/class/rtrs-server").glob("*/paths/*/disconnect")).write_text("1")
    mapping.wait_for_log("is up again")
    assert disk.pread(512, 0) == b"u" * 512
