"""Whatever one disk, one folder or one reader does, the rest goes on. What needs a real device or
a frozen filesystem is in tests/guest/test_slow_disks.py."""
import errno
import fcntl
import json
import os
import re
import signal

import nbd
import pytest

from daemon_tools import NBD, get, put
from faulty_storage import FaultyStorage
from harness import FARBLK, KIB, LISTEN, Pending, Server, error_of, read_at, wait_for
from proxy import Proxy
from state_files import draft_of, hanging

BLOCK = b"data" * KIB


def status_of(lab, mapping):
    report = lab.farblk("status", "--json", "--control", mapping.control).output
    return re.search(r'"status": *"(\w+)"', report)[1]


def assert_serves(lab, mapping, offset=0):
    disk = lab.connect(mapping.uri)
    disk.pwrite(BLOCK, offset)
    disk.flush()
    assert disk.pread(len(BLOCK), offset) == BLOCK


def test_a_state_file_that_hangs_holds_up_no_other_disk(lab):
    state = lab.path("state")
    daemon = lab.daemon("--state-dir", state, "--export", f"a={lab.image()},id=a",
                        "--export", f"b={lab.image()},id=b")
    path = Proxy(lab, daemon.uri)
    leaver, stayer = lab.map("a", daemon.uri), lab.map("b", path.uri)
    with hanging(draft_of(state, "a.claims")):
        lab.farblk("unmap", "a", "--control", leaver.control)
        path.heal()
        assert_serves(lab, stayer)
        assert get(lab, daemon, "exports/b/name") == "b"


def test_evidence_that_hangs_does_not_stop_the_mapping(lab):
    image = lab.image(KIB * KIB)
    daemon = lab.daemon("--export", f"disk={image}")
    mapping = lab.map("disk", daemon.uri)
    with hanging(draft_of(lab.dir, "client*/*.evidence")):
        put(lab, daemon, "exports/disk/resize", "2M")
        assert_serves(lab, mapping)
        assert status_of(lab, mapping) == "open"


@pytest.mark.parametrize("end", ["daemon", "client"])
def test_a_state_file_that_cannot_be_written_is_an_outage(lab, end):
    image, state = lab.image(KIB * KIB), lab.path("state")
    daemon = lab.daemon("--state-dir", state, "--export", f"disk={image}")
    mapping = lab.map("disk", daemon.uri, "--outage-limit", "1")
    disk = lab.connect(mapping.uri)
    assert daemon.stop() == 0
    os.truncate(image, 2 * KIB * KIB)  # So that the client has something to store.
    obstacle = (draft_of(state, "*.claims") if end == "daemon"
                else draft_of(lab.dir, "client*/*.evidence"))
    obstacle.mkdir()
    daemon.start()
    mapping.wait_for_log("(cannot store its claim|cannot write the state file).*still trying")
    assert error_of(disk.pwrite, BLOCK, 0) == errno.EIO
    assert status_of(lab, mapping) == "failed"
    obstacle.rmdir()
    wait_for(lambda: error_of(disk.pwrite, BLOCK, 0) == 0, "I/O to work again")


@pytest.mark.parametrize("how", ["restart", "removal"])
def test_a_missing_export_is_an_outage(lab, how):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    mapping = lab.map("disk", daemon.uri)
    disk = lab.connect(mapping.uri)
    disk.pwrite(BLOCK, 0)
    if how == "restart":
        daemon.argv[daemon.argv.index("--export") + 1] = f"other={lab.image()}"
        daemon.restart()
    else:
        put(lab, daemon, "exports/disk/remove_export", "1")
    write = Pending(disk, BLOCK, len(BLOCK))
    mapping.wait_for_log("no such export.*still trying")
    assert status_of(lab, mapping) == "waiting" and not write.is_answered()
    put(lab, daemon, "add_export", f"disk={image}")
    write.wait()
    assert read_at(image, 0, 2 * len(BLOCK)) == 2 * BLOCK


def test_another_disk_in_place_of_a_missing_export_blocks(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    mapping = lab.map("disk", daemon.uri)
    put(lab, daemon, "exports/disk/remove_export", "1")
    write, other = Pending(lab.connect(mapping.uri), BLOCK), lab.image()
    put(lab, daemon, "add_export", f"disk={other}")
    assert error_of(write.wait) == errno.EIO
    assert status_of(lab, mapping) == "blocked" and read_at(other, 0, 4) == bytes(4)


def test_a_reload_that_hangs_stops_nothing_and_gives_way_to_the_next(lab):
    config = lab.path("config")
    text = f"listen = {LISTEN}\n[export.disk]\npath = {lab.image()}\n"
    config.write_text(text)
    daemon = lab.daemon("--config", config)
    with hanging(config) as is_awaited:
        first = lab.spawn(FARBLK, "set", "reload", "1", "--control", daemon.control)
        wait_for(is_awaited, "the daemon to read it")
        assert_serves(lab, lab.map("disk", daemon.uri))
        config.unlink()
        config.write_text(text + f"[export.new]\npath = {lab.image()}\n")
        put(lab, daemon, "reload", "1")
        assert first.wait() == 0
    assert get(lab, daemon, "exports/new/name") == "new"


@pytest.mark.parametrize("way", ["session", "nbd"])
def test_a_search_that_hangs_holds_up_no_other(lab, storage, way):
    stuck = storage.as_file()
    lab.image(name="healthy")
    daemon = lab.daemon("--search-path", lab.dir, "--listen", LISTEN, "--listen", NBD)
    name = str(stuck.relative_to(lab.dir))
    with storage.frozen_file():
        waiter = (lab.map(name, daemon.uri, wait=False) if way == "session"
                  else lab.spawn("nbdinfo", "--size", f"{daemon.uri_of('nbd')}/{name}"))
        wait_for(lambda: daemon.waits_in_kernel("fuse|request_wait"), "the search to hang")
        assert_serves(lab, lab.map("healthy", daemon.uri))
    wait_for(lambda: waiter.output, "the search to end")


def test_a_stuck_disk_does_not_keep_the_others_from_being_flushed_at_the_end(lab, storage):
    state = lab.path("state")
    daemon = lab.daemon("--state-dir", state, "--export", f"stuck={storage.uri}",
                        "--export", f"healthy={lab.image()},id=healthy")
    lab.connect(lab.map("healthy", daemon.uri, "--outage-limit", "0").uri).pwrite(BLOCK, 0)
    storage.trap_next("write")
    stuck = lab.map("stuck", daemon.uri, "--outage-limit", "0")
    write = Pending(lab.connect(stuck.uri), BLOCK)
    storage.wait_until_stuck()
    assert not write.is_answered()
    daemon.signal(signal.SIGTERM)
    wait_for(lambda: "clean 1" in (state / "healthy.claims").read_text(), "the flush", timeout=8)
    storage.let_go()


def test_a_stuck_disk_leaves_slots_to_the_others_in_its_session(lab):
    storage = FaultyStorage(lab)
    daemon = lab.daemon("--queue-depth", "8", "--export", f"stuck={storage.uri}",
                        "--export", f"healthy={lab.image()}")
    agent = lab.spawn(FARBLK, "agent", "--control", lab.path("control"), kind=Server)
    agent.wait_until_ready()
    uris = {name: f"nbd+unix:///?socket={lab.dir}/{name}" for name in ("stuck", "healthy")}
    for name, uri in uris.items():
        put(lab, agent, "rnbd-client/ctl/map_device",
            f"sessname=both path={daemon.uri} device_path={name} nbd={uri}")
    stuck = lab.connect(uris["stuck"])
    storage.server.freeze()
    for _ in range(32):
        stuck.aio_pread(nbd.Buffer(512), 0)
    wait_for(lambda: int(get(lab, daemon, "exports/stuck/stats/in_flight")) >= 4, "the reads")
    write = Pending(lab.connect(uris["healthy"]), BLOCK)
    try:
        write.wait()
    finally:
        storage.server.signal(signal.SIGCONT)


def test_a_log_that_nobody_reads_stops_nothing(lab):
    log = lab.path("log")
    os.mkfifo(log)
    end = os.open(log, os.O_RDWR | os.O_NONBLOCK)
    lab.defer(lambda: os.close(end))
    os.write(end, bytes(fcntl.fcntl(end, fcntl.F_GETPIPE_SZ)))
    to_log = ["sh", "-c", f'exec "$@" 2>{log}', "sh"]
    daemon = lab.daemon("--export", f"disk={lab.image()}", prefix=to_log)
    assert_serves(lab, lab.map("disk", daemon.uri, prefix=to_log))
    assert daemon.stop() == 0


def test_a_tree_that_is_read_over_many_turns_is_whole(lab):
    names = {f"disk{number}" for number in range(200)}
    daemon = lab.daemon(*(f"--export={name}={lab.image(KIB)}" for name in names))
    report = json.loads(lab.farblk("status", "--json", "--control", daemon.control).output)
    assert {(one["name"], one["size"]) for one in report["exports"]} == {(n, KIB) for n in names}
