"""Bad peers and overload, on our own daemon's loopback listeners, beside a client that behaves."""
import contextlib
import os
import random
import resource
import signal
from pathlib import Path

import pytest

from daemon_tools import NBD, error_of
from harness import KIB, MIB, wait_for
from raw_peers import (NBD_READ, NBD_TRIM, NBD_WRITE, NBD_ZERO, READ, WRITE, NbdPeer, Peer, Session,
                       block_io, frame, hello, nbd_option, nbd_request)

TCP = "tcp://127.0.0.1:0"
SEED = int(os.environ.get("FARBLK_TEST_SEED", 1))


def start(lab, *arguments):
    daemon = lab.daemon("--export", f"good={lab.image()}", "--listen", TCP, "--listen", NBD,
                        *arguments)
    return daemon, daemon.uri_of("tcp"), daemon.uri_of("nbd")


def send_garbage(tcp, nbd, dice):
    for number in range(20):
        garbage = dice.randbytes(dice.choice([1, 23, 24, 300, 70_000]))
        for peer in (Peer(tcp), Peer(nbd), Session(tcp, f"garbage{number}"), NbdPeer(nbd),
                     NbdPeer(nbd, "readable")):
            with peer:
                peer.send_last(garbage)
    with Session(tcp, "headers") as session:
        session.open("readable")
        for _ in range(300):
            kind = dice.choice([0, 2, 4, 5, 0x4600, 0x4601, 0x4602, 0x4603]).to_bytes(2, "little")
            session.call(dice.choice([READ, WRITE]), kind + dice.randbytes(dice.randrange(300)),
                         dice.choice([0, 8, 56, 4096]))


def send_truncated(tcp, nbd, dice):
    def cut(data):
        return data[:dice.randrange(1, len(data))]

    for number in range(10):
        with Peer(tcp) as peer:
            peer.send_last(cut(hello(f"cut{number}")))
        with Session(tcp, f"truncated{number}") as session:
            message = block_io(session.open("writable", True), 0, 1, 4096)
            session.send_last(cut(frame(WRITE, message, length=4096) + b"!" * 4096))
        with NbdPeer(nbd) as peer:
            peer.send_last(cut(nbd_option(7, b"\0\0\0\4good\0\0")))
        with NbdPeer(nbd, "writable") as peer:
            peer.send_last(cut(nbd_request(NBD_WRITE, 0, 4096) + b"!" * 4096))


def send_oversized(tcp, nbd):
    for number, data in enumerate([frame(WRITE, length=0xffffffff), frame(READ, slot=0xffff),
                                   frame(READ, bytes(0xffff))]):
        with Session(tcp, f"oversized{number}") as session:
            session.socket.sendall(data[:4096])
            session.wait_for_hangup()
    with NbdPeer(nbd) as peer:
        peer.send_last(nbd_option(7, bytes(MIB), length=0xffffffff))
    with NbdPeer(nbd, "writable") as peer:
        assert peer.error_for(NBD_READ, 0, 0xffffffff) != 0
        peer.send_last(nbd_request(NBD_WRITE, 0, 0xffffffff) + b"!" * MIB)


def break_the_rules(tcp, nbd):
    with Session(tcp, "owner") as owner, Session(tcp, "stranger") as stranger:
        device = owner.open("writable", True)
        for handle in {device, 0, 1, 0xffffffff}:
            assert stranger.call(WRITE, block_io(handle, 0, 1, 512), 512)[0] != 0
        assert stranger.call(WRITE, block_io(stranger.open("readable"), 0, 1, 512), 512)[0] != 0
        for sector in 1 << 55, (1 << 55) - 1, (1 << 64) - 1:
            assert owner.call(WRITE, block_io(device, sector, 1, 1024), 1024)[0] != 0
            assert owner.call(READ, block_io(device, sector, 0, 1024), 1024)[0] != 0
        assert owner.call(WRITE, block_io(device, 0, 1, 4096), 512)[0] != 0
        assert owner.call(READ, block_io(device, 0, 0, 512), 512) == (0, bytes(512))
        owner.socket.sendall(frame(READ, block_io(device, 0, 0, 512), slot=3, length=512) * 2)
        owner.wait_for_hangup()
    with NbdPeer(nbd, "writable") as peer:
        for command in NBD_READ, NBD_WRITE, NBD_TRIM, NBD_ZERO:
            assert peer.error_for(command, (1 << 64) - 512, 1024) != 0


def hang_around(tcp, nbd, stack):
    for _ in range(200):
        stack.enter_context(Peer(tcp))
        stack.enter_context(Peer(nbd))
    session = stack.enter_context(Session(tcp, "deaf"))
    message = block_io(session.open("readable"), 0, 0, 128 * KIB)
    session.flood(b"".join(frame(READ, message, slot, 128 * KIB) for slot in range(128)), 128 * MIB)
    stack.enter_context(NbdPeer(nbd, "readable")).flood(nbd_request(NBD_READ, 0, MIB) * 1000,
                                                        128 * MIB)
    stack.enter_context(NbdPeer(nbd)).flood(nbd_option(3, b"") * 1000, 128 * MIB)


def test_a_good_client_is_served_whatever_the_others_do(lab):
    print("seed", SEED)
    target, dice = lab.image(4 * MIB), random.Random(SEED)
    daemon, tcp, nbd = start(lab, "--export", f"writable={target},shared",
                             "--export", f"readable={target},ro", "--handshake-timeout", "600",
                             "--path-timeout", "600")
    mapping = lab.map("good", tcp)
    uri = mapping.uri
    lab.fio(uri, size="4m").result()
    before = daemon.resident_bytes()
    churn = lab.fio(uri, "churn", size="4m", seconds=3)
    with contextlib.ExitStack() as stack:
        hang_around(tcp, nbd, stack)
        send_garbage(tcp, nbd, dice)
        send_truncated(tcp, nbd, dice)
        send_oversized(tcp, nbd)
        break_the_rules(tcp, nbd)
        churn.result()
        lab.fio(uri, size="4m").result()
        lab.farblk("list", tcp)
        lab.run("nbdinfo", nbd + "/readable")
        growth = daemon.resident_bytes() - before
    assert target.read_bytes() == bytes(4 * MIB)
    # A sanitizer keeps freed memory for itself.
    assert growth < 64 * MIB or os.environ.get("FARBLK_SANITIZE")
    assert mapping.stop() == daemon.stop() == 0


def cpu_ticks(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def test_running_out_of_descriptors_neither_spins_nor_ends_the_daemon(lab):
    daemon, tcp, nbd = start(lab, "--handshake-timeout", "600", "--log-level", "debug")
    disk = lab.connect(lab.map("good", tcp).uri)
    limit = daemon.descriptors() + 10
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (limit, limit))
    with contextlib.ExitStack() as stack:
        for uri in [tcp, nbd] * 30:
            stack.enter_context(Peer(uri))
        daemon.wait_for_log("open-file limit")
        daemon.signal(signal.SIGHUP)
        ticks = cpu_ticks(daemon)
        complaints = daemon.log.count("open-file limit")
        wait_for(lambda: daemon.log.count("open-file limit") > complaints + 3, "further attempts")
        assert cpu_ticks(daemon) - ticks < 20
        disk.pwrite(b"x", 0)
        disk.flush()
    wait_for(lambda: error_of(lab.connect, nbd) is None, "a new client to be served")
    lab.farblk("list", tcp)


@pytest.mark.parametrize("limit", ["--max-sessions", "--max-sessions-per-address"])
def test_a_session_past_the_limit_is_told_so(lab, limit):
    _, tcp, _ = start(lab, limit, "1")
    with Session(tcp, "first") as first, Session(tcp, "second") as second:
        assert first.refusal is None and b"the limit is 1" in second.refusal
    wait_for(lambda: lab.farblk("list", tcp, status=None).status == 0, "room for a session")


def test_an_nbd_client_past_the_limit_is_refused(lab):
    _, _, nbd = start(lab, "--max-nbd-connections", "1")
    first = lab.connect(nbd)
    assert error_of(lab.connect, nbd)
    first.shutdown()
    wait_for(lambda: error_of(lab.connect, nbd) is None, "room for a client")


@pytest.mark.parametrize("limit", [["--handshake-timeout", "0.1"],
                                   ["--handshake-timeout", "600", "--max-handshakes", "1"]])
def test_a_silent_connection_is_dropped(lab, limit):
    for uri in start(lab, *limit)[1:]:
        with Peer(uri) as first, Peer(uri):
            first.wait_for_hangup()
