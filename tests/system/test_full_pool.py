"""A write that finds no room waits. guest/test_pools.py has the same on a real filesystem."""
import errno

from daemon_tools import NBD, ask, both_ways, get, scrape
from harness import KIB, LISTEN, MIB, Pending, error_of, read_at, wait_for

DATA = b"data" * KIB


def serve_full(lab, storage, way, *limit):
    """A mapping waits by itself, so there the limit is its own."""
    daemon = lab.daemon("--listen", LISTEN, "--listen", NBD, "--metrics", "127.0.0.1:0",
                        *(limit if way == "direct" else ()))
    ask(lab, daemon, "export add", "disk", storage.uri)
    storage.fail("write", "ENOSPC")
    if way == "direct":
        return daemon, daemon.uri_of("nbd")
    return daemon, lab.map("disk", daemon.uri, *limit).uri


@both_ways
def test_writes_wait_while_all_else_goes_on(lab, storage, way):
    daemon, uri = serve_full(lab, storage, way)
    disk = lab.connect(uri)
    writes = [Pending(disk, DATA * 256)]
    daemon.wait_for_log("error: export disk: .*its pool is full")
    writes.append(Pending(disk, DATA * 256, MIB))
    assert "its pool is full" in ask(lab, daemon, "status", "--check", status=1).output
    assert scrape(daemon)['farblk_export_problem{export="disk"}'] == "1"
    assert disk.pread(512, 3 * MIB) == bytes(512)
    disk.flush()
    ask(lab, daemon, "freeze", "disk", "--", "true")
    assert not any(write.is_answered() for write in writes)
    storage.mend("write")
    for write in writes:
        write.wait()
    assert read_at(storage.image, 0, 2 * MIB) == DATA * 512
    assert get(lab, daemon, "exports/disk/stats/errors") == "0"
    wait_for(lambda: not get(lab, daemon, "exports/disk/problem"), "the problem to end")


@both_ways
def test_a_write_fails_at_the_outage_limit(lab, storage, way):
    disk = lab.connect(serve_full(lab, storage, way, "--outage-limit", "0.5")[1])
    assert error_of(disk.pwrite, DATA, 0) == errno.ENOSPC
    storage.mend("write")
    disk.pwrite(DATA, 0)


@both_ways
def test_on_full_fail_ends_the_wait(lab, storage, way):
    daemon, uri = serve_full(lab, storage, way)
    write = Pending(lab.connect(uri), DATA)
    daemon.wait_for_log("its pool is full")
    ask(lab, daemon, "export set", "disk", "on-full=fail")
    assert error_of(write.wait) == errno.ENOSPC


@both_ways
def test_the_daemon_stops_in_order_while_writes_wait(lab, storage, way):
    daemon, uri = serve_full(lab, storage, way)
    write = Pending(lab.connect(uri), DATA)
    daemon.wait_for_log("its pool is full")
    assert daemon.stop() == 0
    storage.mend("write")
    daemon.start()
    assert (error_of(write.wait) == 0) == (way == "mapping")
