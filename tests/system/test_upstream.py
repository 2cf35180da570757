"""Any NBD server as storage."""
import os
import signal

import pytest

from daemon_tools import NBD, both_ways, error_of, get, put, serve
from faulty_storage import FaultyStorage
from harness import MIB, Pending, read_at, wait_for


class Upstream:
    """nbdkit on an image, which can be killed and started again."""

    def __init__(self, lab, *options):
        self._lab, self._options, self.image = lab, options, lab.image(4 * MIB)
        self._socket = lab.path("socket")
        self.uri = f"nbd+unix:///?socket={self._socket}"
        self.start()

    def start(self):
        ready = self._lab.path("pid")
        self._socket.unlink(missing_ok=True)
        self.server = self._lab.spawn("nbdkit", "-f", "-U", self._socket, "-P", ready,
                                      "file", self.image, *self._options)
        wait_for(ready.exists, "nbdkit to start")


@pytest.fixture
def upstream(lab):
    server = Upstream(lab)
    yield server
    server.server.kill()  # On SIGTERM it would wait for the daemon to leave.


@both_ways
def test_a_qcow2_image_through_qemu_nbd(lab, way):
    image, socket, ready = lab.path("qcow2"), lab.path("socket"), lab.path("pid")
    lab.run("qemu-img", "create", "-f", "qcow2", image, "64M")
    lab.spawn("qemu-nbd", "-t", "-f", "qcow2", "-k", socket, "--pid-file", ready, image)
    wait_for(ready.exists, "qemu-nbd to start")
    _, uri = serve(lab, way, f"nbd+unix:///?socket={socket}")
    lab.fio(uri, size="4m").result()
    lab.connect(uri).flush()
    lab.run("qemu-img", "compare", "-U", "-f", "qcow2", "-F", "raw", image, uri)


def test_limits_and_errors_are_passed_on(lab):
    trigger = lab.path("full")
    upstream = Upstream(lab, "--filter=blocksize-policy", "--filter=error", "error=ENOSPC",
                        "blocksize-minimum=4096", "blocksize-preferred=4096",
                        "blocksize-maximum=64K", "error-pwrite-rate=1", f"error-file={trigger}")
    disk = lab.connect(serve(lab, "direct", upstream.uri + ",on-full=fail")[1], strict=False)
    assert disk.get_block_size(0) == 4096
    assert error_of(disk.pread, 512, 0) == "EINVAL"
    trigger.touch()
    assert error_of(disk.pwrite, b"x" * 4096, 0) == "ENOSPC"
    trigger.unlink()
    assert error_of(disk.pwrite, b"x" * 4096, 0) is None


def test_a_read_only_upstream_makes_a_read_only_export(lab):
    assert lab.connect(serve(lab, "direct", Upstream(lab, "-r").uri)[1]).is_read_only()


def test_a_lost_upstream_fails_the_check_of_an_idle_daemon(lab, upstream):
    daemon = lab.daemon("--export", f"disk={upstream.uri}")

    def problems():
        return lab.farblk("status", "--check", "--control", daemon.control, status=None).output

    upstream.server.kill()
    wait_for(lambda: "NBD server is lost" in problems(), "the loss to show")
    upstream.start()
    wait_for(lambda: not problems(), "all to be well")


def test_a_missing_upstream_stops_the_start(lab):
    uri = f"nbd+unix:///?socket={lab.dir}/nothing"
    daemon = lab.daemon("--export", f"disk={uri}", wait=False)
    assert daemon.wait() == 1 and uri in daemon.log


@both_ways
def test_what_was_in_flight_is_sent_again_after_a_clean_loss(lab, upstream, way):
    daemon, uri = serve(lab, way, upstream.uri)
    disk = lab.connect(uri)
    disk.pwrite(b"one", 0)
    disk.flush()
    upstream.server.freeze()
    write = disk.aio_pwrite(b"two", 3)
    wait_for(lambda: get(lab, daemon, "exports/disk/stats/in_flight") == "1", "the write")
    upstream.server.kill()
    upstream.start()
    while not disk.aio_command_completed(write):
        disk.poll(-1)
    assert read_at(upstream.image, 0, 6) == b"onetwo"


@both_ways
def test_a_loss_with_unflushed_writes_waits_for_the_operator(lab, upstream, way):
    daemon, uri = serve(lab, way, upstream.uri)
    disk = lab.connect(uri)
    disk.pwrite(b"one", 0)
    upstream.server.kill()
    upstream.start()
    daemon.wait_for_log("connected to .* again")
    assert error_of(disk.pread, 3, 0) == error_of(disk.flush) == "EIO"
    assert "not flushed" in get(lab, daemon, "exports/disk/sync_error")
    put(lab, daemon, "exports/disk/clear_sync_error", "1")
    assert disk.pread(3, 0) == b"one" and error_of(disk.flush) is None


def test_an_upstream_that_comes_back_smaller_waits_for_the_operator(lab, upstream):
    daemon, uri = serve(lab, "direct", upstream.uri)
    disk = lab.connect(uri)
    upstream.server.kill()
    os.truncate(upstream.image, MIB)
    upstream.start()
    assert error_of(disk.pread, 512, 0) == "EIO"
    assert "smaller" in get(lab, daemon, "exports/disk/sync_error")
    put(lab, daemon, "exports/disk/clear_sync_error", "1")
    assert lab.connect(uri).get_size() == MIB and disk.pread(1, 0) == b"\0"


def test_io_fails_at_the_outage_limit_and_recovers(lab, upstream):
    disk = lab.connect(serve(lab, "direct", upstream.uri, "--upstream-outage-limit", "0.2")[1])
    upstream.server.kill()
    assert error_of(disk.pread, 512, 0) == "EIO"
    upstream.start()
    wait_for(lambda: error_of(disk.pread, 512, 0) is None, "reads to work again")


def test_a_silent_upstream_is_given_up_and_fenced(lab, upstream):
    daemon, uri = serve(lab, "direct", upstream.uri, "--upstream-outage-limit", "1")
    disk = lab.connect(uri)
    disk.pread(1, 0)  # Until then, the daemon may still be connecting for this client.
    upstream.server.freeze()
    assert error_of(disk.pwrite, b"old", 0) == error_of(disk.pread, 3, 0) == "EIO"
    daemon.wait_for_log("may still carry out old writes")
    upstream.server.signal(signal.SIGCONT)
    wait_for(lambda: error_of(disk.pwrite, b"new", 0) is None, "writes to work again")
    disk.flush()
    assert read_at(upstream.image, 0, 3) == b"new"


def test_a_slow_upstream_is_not_given_up(lab, storage):
    disk = lab.connect(serve(lab, "direct", storage.uri, "--upstream-outage-limit", "1")[1])
    storage.trap_next("write")
    write = Pending(disk, b"slow")
    assert write.stays_unanswered(6)
    storage.let_go()
    write.wait()


def test_sigterm_exits_1_if_the_last_flush_fails(lab):
    storage = FaultyStorage(lab)
    daemon = lab.daemon("--export", f"disk={storage.uri}", "--listen", NBD)
    storage.fail("flush", "EIO")
    assert daemon.stop() == 1 and "cannot flush" in daemon.log


def test_sigterm_exits_1_if_storage_hangs(lab):
    storage = FaultyStorage(lab)
    daemon = lab.daemon("--export", f"disk={storage.uri}", "--listen", NBD)
    storage.trap_next("flush")
    assert daemon.stop() == 1 and "has not finished" in daemon.log
    storage.let_go()
