"""Promise 2: an old write never lands on top of a newer one."""
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from harness import Pending, read_at, wait_for
from proxy import Proxy

OLD, NEW = b"old!" * 1024, b"new!" * 1024
# Longer than a path takes to be given up, so that an unfenced request would have been answered.
LONG_ENOUGH = 2


def stuck_write(storage, disk):
    storage.trap_next("write")
    write = Pending(disk, OLD)
    storage.wait_until_stuck()
    return write


@pytest.mark.parametrize("client_sees_a_close", [True, False])
def test_a_write_delayed_on_an_old_connection_is_void(lab, client_sees_a_close):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    first, second = Proxy(lab, daemon.uri), Proxy(lab, daemon.uri)
    second.cut()
    disk = lab.connect(lab.map("disk", [first.uri, second.uri]).uri)
    disk.pwrite(bytes(512), 0)

    first.hold()
    write = Pending(disk, OLD)
    wait_for(lambda: OLD in first.held, "the write to be on its way")
    second.heal()
    if client_sees_a_close:
        first.strand()
    write.wait()
    disk.pwrite(NEW, 0)
    disk.flush()

    first.release()
    disk.flush()
    assert disk.pread(len(NEW), 0) == NEW
    assert daemon.stop() == 0
    assert read_at(image, 0, len(NEW)) == NEW


def test_a_write_delayed_past_its_clients_restart_is_void(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    path = Proxy(lab, daemon.uri)
    mapping = lab.map("disk", path.uri)
    disk = lab.connect(mapping.uri)
    disk.pwrite(bytes(512), 0)

    path.hold()
    Pending(disk, OLD)
    wait_for(lambda: OLD in path.held, "the write to be on its way")
    mapping.kill()
    path.strand()
    disk = lab.connect(mapping.start().uri)
    disk.pwrite(NEW, 0)
    disk.flush()

    path.release()
    disk.flush()
    assert daemon.stop() == 0
    assert read_at(image, 0, len(NEW)) == NEW


def test_a_new_session_waits_for_the_old_ones_stuck_write(lab, storage):
    path = Proxy(lab, lab.daemon("--export", f"disk={storage.uri}").uri)
    disk = lab.connect(lab.map("disk", path.uri).uri)
    write = stuck_write(storage, disk)
    path.heal()
    assert write.stays_unanswered(LONG_ENOUGH)

    storage.let_go()
    write.wait()
    disk.pwrite(NEW, 0)
    disk.flush()
    assert read_at(storage.image, 0, len(NEW)) == NEW


def test_failover_waits_for_a_write_that_is_stuck_in_storage(lab, storage):
    daemon = lab.daemon("--export", f"disk={storage.uri}")
    first, second = Proxy(lab, daemon.uri), Proxy(lab, daemon.uri)
    second.cut()
    mapping = lab.map("disk", [first.uri, second.uri])
    disk = lab.connect(mapping.uri)
    write = stuck_write(storage, disk)

    second.heal()
    mapping.wait_for_path(second.uri)
    first.cut()
    disk.pwrite(NEW, 8192)  # The other path is not held up.
    assert write.stays_unanswered(LONG_ENOUGH)

    storage.let_go()
    write.wait()
    disk.pwrite(NEW, 0)
    disk.flush()
    assert read_at(storage.image, 0, len(NEW)) == NEW


@pytest.mark.parametrize("through", ["mapping", "listener"])
def test_an_nbd_client_that_reconnects_waits_for_its_old_writes(lab, storage, through):
    daemon = lab.daemon("--export", f"disk={storage.uri}", "--listen", "tcp://127.0.0.1:0",
                        "--listen", "nbd://127.0.0.1:0")
    if through == "mapping":
        uri = lab.map("disk", daemon.uri_of("tcp"), "--nbd", "nbd://127.0.0.1:0").uri
    else:
        uri = daemon.uri_of("nbd")
    network = Proxy(lab, uri)
    stuck_write(storage, lab.connect(network.uri))
    network.heal()

    again = lab.connect(network.uri)
    resent = Pending(again, OLD)
    assert resent.stays_unanswered(0.5)
    storage.let_go()
    resent.wait()
    again.pwrite(NEW, 0)
    again.flush()
    assert read_at(storage.image, 0, len(NEW)) == NEW


def test_a_restarted_client_waits_for_its_predecessors_write(lab, storage):
    mapping = lab.map("disk", lab.daemon("--export", f"disk={storage.uri}").uri)
    stuck_write(storage, lab.connect(mapping.uri))
    mapping.kill()

    # Whether it holds back its URI or its first write is up to it.
    with ThreadPoolExecutor() as background:
        job = background.submit(lambda: lab.connect(mapping.start().uri).pwrite(NEW, 0))
        overtook = wait([job], LONG_ENOUGH).done
        storage.let_go()
        job.result()
    assert not overtook
    assert read_at(storage.image, 0, len(NEW)) == NEW


def test_a_restarted_daemon_waits_for_its_predecessors_write(lab, storage):
    export = ["--export", f"disk={storage.as_file()},id=fuse", "--state-dir", lab.dir / "state"]
    daemon = lab.daemon(*export)
    path = Proxy(lab, daemon.uri)
    disk = lab.connect(lab.map("disk", path.uri).uri)
    write = stuck_write(storage, disk)

    daemon.signal(signal.SIGKILL)  # It cannot finish dying until the kernel has finished the write.
    successor = lab.daemon(*export, wait=False)
    assert write.stays_unanswered(1)
    assert successor.running, successor.log
    storage.let_go()
    path.target = successor.wait_until_ready().uri
    write.wait()
    disk.pwrite(NEW, 0)
    disk.flush()
    assert read_at(storage.image, 0, len(NEW)) == NEW


def test_a_dead_daemons_late_welcome_does_not_end_its_successors_fence(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", "--path-timeout", "600")
    late, other = Proxy(lab, daemon.uri), Proxy(lab, daemon.uri)
    late.hold()
    mapping = lab.map("disk", [late.uri, other.uri], "--connect-timeout", "600")
    disk = lab.connect(mapping.uri)
    late.let_requests_through()
    wait_for(lambda: late.held_replies, "the Welcome to be on its way")
    daemon.restart()
    disk.pwrite(bytes(512), 0)

    other.hold()
    write = Pending(disk, OLD)
    wait_for(lambda: OLD in other.held, "the write to be on its way")
    losses = mapping.log.count(f"{other.uri} is down")
    other.strand(arrivals="refuse")
    wait_for(lambda: mapping.log.count(f"{other.uri} is down") > losses, "the path to fail")
    late.release()
    write.wait()
    disk.pwrite(NEW, 0)
    disk.flush()

    other.release()
    wait_for(lambda: lab.farblk("status", "--control", mapping.control).output.count(" 2/2 "),
             "both paths")
    assert daemon.stop() == 0
    assert read_at(image, 0, len(NEW)) == NEW
