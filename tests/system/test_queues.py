"""`farblk map --queues`: several threads and sessions, and still one disk."""
import errno
import os
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from daemon_tools import NBD, get, put
from harness import FARBLK, MIB, Pending, Server, error_of, read_at, wait_for
from proxy import Proxy
from raw_peers import NBD_WRITE, NbdPeer, nbd_request
from tls_files import key_file
from vhost_peer import OK, WRITE, Guest

OLD, NEW = b"old!" * 1024, b"new!" * 1024
DEVICE = "rnbd-client/ctl/devices/disk@s/rnbd"


class Queues:
    """A mapping whose queues have all joined."""

    def __init__(self, lab, paths, *arguments, count=3):
        self.lab, self.count = lab, count
        self.mapping = lab.map("disk", paths, "--session", "s", "--queues", count, *arguments)
        self.wait_until_joined()

    def each(self, attribute):
        return [get(self.lab, self.mapping, f"{DEVICE}/queues/{index}/{attribute}")
                for index in range(self.count)]

    def wait_until_joined(self):
        wait_for(lambda: set(self.each("joined")) == {"1"}, "every queue to join")

    def connect(self):
        """One NBD connection on each queue, in order."""
        disks = []
        for _ in range(self.count):
            disks.append(self.lab.connect(self.mapping.uri))
            disks[-1].pread(1, 0)  # It has its queue by now.
        return disks

    def status(self):
        return get(self.lab, self.mapping, f"{DEVICE}/status")


def bytes_written_by_thread(process):
    """Writes to tmpfs are plain calls of the worker that has the session."""
    counts = Path(f"/proc/{process.pid}/task").glob("*/io")
    return [int(file.read_text().partition("wchar:")[2].split()[0]) for file in counts]


def test_each_queue_has_a_session_and_a_worker_and_all_have_one_claim(lab, memory_image):
    daemon = lab.daemon("--export", f"disk={memory_image}", "--threads", "4")
    # With these, the least busy workers would be the same for two of our queues.
    others = [lab.map("disk", daemon.uri, "--read-only") for _ in range(6)]
    for other in others[2], others[3]:
        other.stop()
    queues = Queues(lab, daemon.uri, count=4)
    blocks = [os.urandom(MIB) for _ in range(4)]
    disks = queues.connect()
    for index, disk in enumerate(disks):
        disk.pwrite(blocks[index], index * MIB)
    assert all(disk.pread(4 * MIB, 0) == b"".join(blocks) for disk in disks)

    assert queues.each("requests") == ["3"] * 4
    assert get(lab, queues.mapping, f"{DEVICE}/stats/write_bytes") == str(4 * MIB)
    busiest = sorted(bytes_written_by_thread(daemon))[-5:]
    assert [count // MIB for count in busiest] == [0, 1, 1, 1, 1]
    assert len(set(queues.each("session"))) == 4
    assert lab.farblk("status", "--json", "--control", daemon.control).output.count(
        '"attached"') == 1


def test_load_on_all_queues_survives_restarts_and_cuts(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    network = Proxy(lab, daemon.uri)
    queues = Queues(lab, network.uri)
    disks = queues.connect()
    for turn, upset in enumerate([daemon.restart, network.heal, daemon.restart]):
        blocks = [os.urandom(64 << 10) for _ in range(30)]
        network.hold()
        writes = [Pending(disks[n % 3], block, n * MIB) for n, block in enumerate(blocks)]
        upset()
        network.release()
        for write in writes:
            write.wait()
        assert [disks[turn].pread(64 << 10, n * MIB) for n in range(30)] == blocks
        queues.wait_until_joined()


def test_the_last_flush_covers_a_further_queues_write(lab, storage):
    queues = Queues(lab, lab.daemon("--export", f"disk={storage.uri}").uri)
    queues.connect()[2].pwrite(NEW, 0)
    storage.fail("flush", "EIO")
    assert queues.mapping.stop() == 1 and "cannot flush" in queues.mapping.log


def test_a_later_run_waits_for_a_write_on_any_queue(lab, storage):
    queues = Queues(lab, lab.daemon("--export", f"disk={storage.uri}").uri)
    disks = queues.connect()
    storage.trap_next("write")
    Pending(disks[2], OLD)
    storage.wait_until_stuck()
    queues.mapping.kill()
    with ThreadPoolExecutor() as background:
        job = background.submit(lambda: lab.connect(queues.mapping.start().uri).pwrite(NEW, 0))
        overtook = wait([job], 2).done
        storage.let_go()
        job.result()
    assert not overtook
    assert read_at(storage.image, 0, len(NEW)) == NEW


def test_a_write_that_has_failed_is_fenced_before_another_queue_writes(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", "--path-timeout", "600")
    network = Proxy(lab, daemon.uri)
    queues = Queues(lab, network.uri, "--outage-limit", "1")
    disks = queues.connect()
    network.choke_on(OLD, server_notices=False)
    assert error_of(disks[1].pwrite, OLD, 0) == errno.EIO
    network.choke_on(None, server_notices=False)
    wait_for(lambda: error_of(disks[2].pwrite, NEW, 0) == 0, "the mapping to go on")
    assert daemon.log.count("opened export disk") > 1
    network.release()
    queues.wait_until_joined()
    disks[1].flush()
    assert read_at(image, 0, len(NEW)) == NEW


def test_a_success_that_comes_after_the_disk_was_reopened_does_not_count(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    network = Proxy(lab, daemon.uri)
    queues = Queues(lab, network.uri, "--path-timeout", "600", count=2)
    disk = queues.connect()[1]
    network.hold()
    write = Pending(disk, NEW)
    network.let_requests_through()
    wait_for(lambda: read_at(image, 0, len(NEW)) == NEW and network.held_replies, "the answer")
    daemon.kill()
    with image.open("r+b") as file:  # As after a power cut, which no answered write has to fear.
        file.write(OLD)
    daemon.start()
    network.heal_earliest()
    queues.mapping.wait_for_log("resumed")
    network.release()
    write.wait()
    assert read_at(image, 0, len(NEW)) == NEW


@pytest.mark.parametrize("order", ["release_claim", "force_close"])
def test_all_queues_block_and_resume_together(lab, order):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    queues = Queues(lab, daemon.uri)
    disks = queues.connect()
    folder = "exports/disk"
    if order == "force_close":
        folder = "rnbd-server/ctl/devices/disk/sessions/" + queues.each("session")[1]
    put(lab, daemon, f"{folder}/{order}", "1")
    daemon.wait_for_log("(?s)(closed export disk.*){3}")
    assert [error_of(disk.pwrite, OLD, 0) for disk in reversed(disks)] == [errno.EIO] * 3
    assert queues.status() == "blocked"
    lab.farblk("resume", "disk", "--control", queues.mapping.control)
    queues.wait_until_joined()
    assert [error_of(disk.pwrite, NEW, 0) for disk in disks] == [0] * 3


def test_a_queue_that_gets_no_session_goes_through_the_first(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--max-sessions", "1")
    mapping = lab.map("disk", daemon.uri, "--session", "s", "--queues", "2")
    mapping.wait_for_log("-q1: .*still trying")
    first, second, data = lab.connect(mapping.uri), lab.connect(mapping.uri), os.urandom(3 * MIB)
    second.pwrite(data, 512)
    assert first.pread(len(data), 512) == second.pread(len(data), 512) == data
    assert [get(lab, mapping, f"{DEVICE}/queues/1/{name}") for name in ("joined", "requests")] == [
        "0", "2"]


def test_a_detour_needs_none_of_the_buffers_that_waiting_writes_hold(lab):
    daemon = lab.daemon("--export", f"disk={lab.image(64 * MIB)}", "--max-sessions", "1")
    mapping = lab.map("disk", daemon.uri, "--nbd", NBD, "--queues", "2")
    with NbdPeer(mapping.uri, "disk") as hoarder:
        # Far more than a socket holds, so the request has its buffer when this returns.
        hoarder.socket.sendall(nbd_request(NBD_WRITE, 0, 64 * MIB) + bytes(32 * MIB))
        lab.connect(mapping.uri).pwrite(NEW, 0)
        hoarder.socket.sendall(bytes(32 * MIB))
        assert hoarder.receive(16)[4:8] == bytes(4)


def test_requests_in_line_leave_a_queue_whose_paths_are_down(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", "--queue-depth", "1")
    network = Proxy(lab, daemon.uri)
    queues = Queues(lab, network.uri, "--path-timeout", "600", count=2)
    disk = queues.connect()[1]
    network.hold()
    sent, in_line = Pending(disk, OLD, 0), Pending(disk, NEW, MIB)
    wait_for(lambda: OLD in network.held, "the first write to be sent")
    network.cut_off_latest()
    in_line.wait()
    assert read_at(image, 0, len(OLD)) != OLD and read_at(image, MIB, len(NEW)) == NEW
    network.heal()
    sent.wait()


def test_the_queues_follow_the_first_ones_paths_and_the_disks_size(lab):
    keys = ["--psk-file", key_file(lab, "alice")]
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "tls://127.0.0.1:0", *keys)
    old, new = Proxy(lab, daemon.uri), Proxy(lab, daemon.uri)
    queues = Queues(lab, old.uri, *keys)
    disks = queues.connect()
    put(lab, queues.mapping, "rtrs-client/s/add_path", new.uri)
    wait_for(lambda: new.connections == 3, "each queue to use the new path")
    put(lab, queues.mapping, "rtrs-client/s/paths/ip:127.0.0.1@ip:127.0.0.1/remove_path", "1")
    wait_for(lambda: lab.farblk("status", "--control", daemon.control).output.count(" 1/1 ") == 3,
             "each queue to leave the old path")

    put(lab, daemon, "exports/disk/resize", "128M")
    wait_for(lambda: get(lab, queues.mapping, f"{DEVICE}/size_bytes") == str(128 * MIB))
    for disk in disks:
        disk.set_strict_mode(0)
        disk.pwrite(NEW, 100 * MIB)


def test_a_guests_rings_are_spread_and_carried_over_a_kill(lab):
    image = lab.image()
    network = Proxy(lab, lab.daemon("--export", f"disk={image}").uri)
    queues = Queues(lab, network.uri, "--vhost", lab.path("vhost"), count=2)
    guest, blocks = Guest(lab, queues.mapping.uri, rings=4), [os.urandom(4096) for _ in range(4)]
    assert [guest.write(0, OLD, ring=ring).wait() for ring in range(4)] == [OK] * 4
    assert queues.each("requests") == ["2", "2"]

    network.hold()
    writes = [guest.write(ring * MIB, blocks[ring], ring=ring) for ring in range(4)]
    wait_for(lambda: all(block in network.held for block in blocks), "the writes to be taken")
    queues.mapping.kill()
    network.heal()
    queues.mapping.start()
    guest.reconnect()
    assert [write.wait() for write in writes] == [OK] * 4
    assert [guest.read(n * MIB, 4096, ring=3 - n).data for n in range(4)] == blocks
    assert [ring.stop() for ring in guest.rings] == [3] * 4


def test_memory_that_is_taken_from_a_further_queue_ends_only_the_connection(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}")
    mapping = Queues(lab, daemon.uri, "--vhost", lab.path("vhost")).mapping
    guest = Guest(lab, mapping.uri, rings=2)
    assert guest.write(0, OLD).wait() == OK
    os.ftruncate(guest.memory_file, guest.seam)
    guest.rings[1].submit([guest.header(WRITE), (guest.seam, 512, 0), guest.status()])
    guest.wait_for_hang_up()
    mapping.wait_for_log("taken away")
    assert Guest(lab, mapping.uri, rings=2).read(0, len(OLD), ring=1).data == OLD


def test_the_agent_maps_with_queues_and_leaves_no_thread_or_session(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    agent = lab.spawn(FARBLK, "agent", "--control", lab.path("control"), kind=Server)
    agent.wait_until_ready()
    uri = f"nbd+unix:///?socket={lab.path('nbd')}"
    put(lab, agent, "rnbd-client/ctl/map_device",
        f"sessname=s path={daemon.uri} device_path=disk nbd={uri} queues=3")
    daemon.wait_for_log("(?s)(joined export disk.*){2}")

    def queue_threads():
        return lab.run("ps", "-T", "-o", "comm=", "-p", agent.pid).output.count("farblk-q")

    assert queue_threads() == 2
    lab.farblk("unmap", "disk", "--control", agent.control)
    wait_for(lambda: queue_threads() == 0, "the threads to end")
    wait_for(lambda: "SESSION" not in lab.farblk("status", "--control", daemon.control).output)


@pytest.mark.parametrize("arguments, complaint", [
    (["--queues", "0", "--vhost", "socket"], "1 to 64"),
    (["--queues", "65", "--vhost", "socket"], "1 to 64"),
    (["--queues", "2", "--device", "auto"], "ublk")])
def test_what_cannot_work_is_refused(lab, arguments, complaint):
    assert complaint in lab.farblk("map", "disk", "--path", "tcp://127.0.0.1:1", *arguments,
                                   status=2).log
