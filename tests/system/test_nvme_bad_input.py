"""Whatever an NVMe/TCP host sends ends at most its command or its connection."""
import struct

import pytest

from harness import KIB, MIB, Lab, read_at
from nvme_host import (C2H, COMMAND, EVENT, FABRICS, FINAL, GET_LOG, GREETING, HOST, IDENTIFY,
                       IN_CAPSULE, IN_PDUS, READ, SET_FEATURE, TRIM, WRITE, ZEROES, Queue, Refused,
                       Served)

DATA = b"data" * KIB
FIELD, SEQUENCE, DIGEST, RANGE, LIMIT, UNSUPPORTED = range(1, 7)


@pytest.fixture(scope="module")
def served():
    with Lab() as lab:
        yield Served(lab)


@pytest.fixture(autouse=True)
def nothing_is_written(served):
    yield
    assert served.daemon.running and read_at(served.image, 0, 2 * MIB) == bytes(2 * MIB)


def changed(pdu, offset, layout, value):
    return pdu[:offset] + struct.pack(layout, value) + pdu[offset + struct.calcsize(layout):]


def a_write(queue):
    return queue.command(WRITE, 0, 0, 7, data=DATA)[1]


def asked_for_data(queue):
    queue.sends_data = False
    request = queue.send(WRITE, 0, 0, 7, data=DATA, place=IN_PDUS)
    queue.run_until(lambda: request.tag is not None)
    return request


def piece(offset=0, data=DATA, **wrong):
    return lambda queue: queue.data_pdu(asked_for_data(queue), offset, data, **wrong)


def too_many(queue):
    return b"".join(queue.command(WRITE, 0, 0, 7, data=DATA, place=IN_PDUS)[1] for _ in range(129))


BAD_PDUS = {
    "not NVMe/TCP": (0, FIELD, lambda queue: b"GET / HTTP/1.1\r\n\r\n"),
    "header of the wrong length": (0, FIELD, lambda queue: changed(a_write(queue), 2, "B", 71)),
    "PDU of the wrong length": (0, FIELD, lambda queue: changed(a_write(queue), 4, "<I", 8)),
    "too much data": (0, LIMIT, lambda queue: changed(a_write(queue), 4, "<I", 0xFFFFFFFF)),
    "offset outside": (0, FIELD, lambda queue: changed(a_write(queue), 3, "B", 8)),
    "header digest that was not": (0, FIELD, lambda queue: changed(a_write(queue), 1, "B", 1)),
    "data digest that was not": (2, FIELD, lambda queue: changed(a_write(queue), 1, "B", 0)),
    "header whose digest": (1, DIGEST, lambda queue: changed(a_write(queue), 48, "B", 1)),
    "may not send now": (0, SEQUENCE, lambda queue: queue.pdu(GREETING, bytes(120))),
    "a host may not": (0, SEQUENCE, lambda queue: queue.pdu(C2H, bytes(16), DATA)),
    "more commands than": (0, SEQUENCE, too_many),
    "not asked for": (0, FIELD, piece(tag=999)),
    "id of another": (0, FIELD, piece(id=999)),
    "another length": (0, FIELD, piece(length=512)),
    "out of order": (0, RANGE, piece(512, DATA[512:])),
    "past the end": (0, RANGE, piece(0, DATA * 2)),
    "wrong mark": (0, FIELD, piece(0, DATA[:512])),
    "mark of its end": (0, FIELD, piece(flags=0)),
    "found fault with us": (0, None, lambda queue: queue.pdu(2, bytes(16))),
}


@pytest.mark.parametrize("line", BAD_PDUS)
def test_a_bad_pdu_ends_its_connection(served, line):
    digests, reason, make = BAD_PDUS[line]
    host = served.connect(queues=2, digests=digests)
    queue = host.queues[0]
    queue.sends_data = False
    queue.socket.sendall(make(queue))
    assert queue.wait_until_closed() == reason
    served.daemon.wait_for_log(f"dropped the NVMe host {HOST} at 127.0.0.1: it has .*{line}")
    assert host.read(512, queue=1) == bytes(512)
    host.disconnect()


@pytest.mark.parametrize("reason, kind, body", [
    (SEQUENCE, COMMAND, bytes(64)), (UNSUPPORTED, GREETING, b"\1" + bytes(119)),
    (FIELD, GREETING, b"\0\0\x20" + bytes(117))], ids=["none", "version", "alignment"])
def test_a_bad_greeting(served, reason, kind, body):
    queue = Queue(served.lab, served.uri, greets=False)
    queue.socket.sendall(queue.pdu(kind, body))
    assert queue.wait_until_closed() == reason


def test_a_bad_connect_is_refused(served):
    queue = Queue(served.lab, served.uri)
    assert queue.send(READ, length=512).wait() == FINAL | 0x0C
    assert queue.send(FABRICS, data=bytes(512)).wait() == FINAL | 0x0F
    assert queue.send(FABRICS, 1, data=bytes(KIB)).wait() == FINAL | 0x180
    for options in ({"size": 1}, {"size": 1025}, {"controller": 7}, {"host": ""},
                    {"host": "nqn.\x1b[2J"}, {"host": "n" * 256}):
        with pytest.raises(Refused) as refused:
            queue.connect(served.nqn, **options)
        assert refused.value.args == (FINAL | 0x182,)
    assert "\x1b" not in served.daemon.log
    queue.connect(served.nqn)
    assert queue.send(IDENTIFY, 1, length=4096).wait() == FINAL | 0x0C  # It is not enabled.


def test_a_bad_command_fails_alone(served):
    host = served.connect()
    io, admin, last = host.queues[0].send, host.admin.send, 0xFFFFFFFF
    requests = [
        (0x01, io(0x81, data=DATA)), (0x0B, io(WRITE, 0, 0, 7, data=DATA, nsid=2)),
        (0x80, io(WRITE, last, last, 7, data=DATA)), (0x80, io(ZEROES, 2 * 65536 - 1, 0, 1)),
        (0x0F, io(WRITE, 0, 0, 8, data=DATA)), (0x0F, io(WRITE, 0, 0, 6, data=DATA)),
        (0x0F, io(WRITE, 0, 0, 15, data=DATA, length=2 * len(DATA))),
        (0x0F, io(READ, 0, 0, 7, length=512)), (0x0F, io(0, data=DATA)),
        (0x02, io(READ, 0, 0, 0xFFFF, length=32 * MIB)), (0x0F, io(TRIM, 255, 4, data=bytes(16))),
        (0x11, io(WRITE, 0, 0, 7, data=DATA, place=0x40)),
        (0x11, io(READ, 0, 0, 7, data=DATA, place=IN_CAPSULE)),
        (0x16, io(WRITE, 0, 0, 7, data=DATA, at=8)),
        (0x02, io(WRITE, 0, 0, 7, data=DATA, flags=0x42)), (0x0C, io(FABRICS, data=bytes(KIB))),
        (0x01, admin(0x80)), (0x02, admin(IDENTIFY, 0x77, length=4096)),
        (0x0B, admin(IDENTIFY, 0, nsid=2, length=4096)), (0x109, admin(GET_LOG, 0x70, length=4)),
        (0x02, admin(GET_LOG, 2, 0, last - 3, last, length=4)),
        (0x02, admin(GET_LOG, last & ~0xFD, last, length=4)), (0x02, admin(SET_FEATURE, 0x77)),
        (0x10E, admin(SET_FEATURE, 6, 0)), (0x02, admin(FABRICS, 0, 0x1C, 0, nsid=0)),
        (0x02, admin(FABRICS, 0, 0x77, nsid=4)), (0x0C, admin(FABRICS, data=bytes(KIB)))]
    admin(EVENT)
    requests.append((0x105, admin(EVENT)))
    assert [hex(request.wait()) for _, request in requests] == [
        hex(FINAL | status) for status, _ in requests]
    assert host.read(512) == bytes(512)
    host.disconnect()


def test_damaged_data_fails_only_its_command_and_may_be_sent_again(served):
    host = served.connect(digests=3)
    queue = host.queues[0]
    in_capsule, pdu = queue.command(WRITE, 0, 0, 7, data=DATA)
    queue.socket.sendall(changed(pdu, 100, "B", 0))
    fetched = asked_for_data(queue)
    queue.socket.sendall(changed(queue.data_pdu(fetched, 0, DATA[:512], flags=0), 100, "B", 0)
                         + queue.data_pdu(fetched, 512, DATA[512:]))
    assert (in_capsule.wait(), fetched.wait()) == (0x22, 0x22)
    served.daemon.wait_for_log("has sent data whose digest is wrong")
    assert host.read(512) == bytes(512)
    host.disconnect()


def test_a_write_that_breaks_off_is_dropped_and_a_trickle_is_understood(served):
    host = served.connect(queues=2, digests=3)
    host.queues[1].socket.sendall(a_write(host.queues[1])[:-1])
    host.queues[1].socket.close()
    request, pdu = host.queues[0].command(WRITE, 8192, 0, 0, data=DATA[:512])
    for byte in pdu:
        host.queues[0].socket.sendall(bytes([byte]))
    request.check()
    assert host.read(512, 4 * MIB) == DATA[:512]
    host.disconnect()
