"""A small NVMe/TCP host that can be made to misbehave.

guest/test_nvme.py runs `exercise()` against Linux's own target, so that it speaks the protocol and
not merely our idea of it.
"""
import itertools
import select
import socket
import struct
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from daemon_tools import NBD, ask, get
from harness import KIB, LISTEN, PATIENCE
from state_files import crc32c

NVME = "nvme+tcp://127.0.0.1:0"
DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
HOST = "nqn.2027-01.example:host"
GREETING, WELCOME, TERMINATION, COMMAND, RESPONSE, H2C, C2H, R2T = 0, 1, 3, 4, 5, 6, 7, 9
LAST, SUCCESS, IN_CAPSULE, IN_PDUS = 4, 8, 0x01, 0x5A
FLUSH, WRITE, READ, ZEROES, TRIM, FUA = 0, 1, 2, 8, 9, 1 << 30
GET_LOG, IDENTIFY, SET_FEATURE, GET_FEATURE, EVENT, KEEP_ALIVE, FABRICS = 2, 6, 9, 10, 12, 24, 0x7F
FINAL = 0x4000  # "Do not retry".
BUSY, NOT_ALLOWED, CONFLICT, SEND_AGAIN = 0x181, 0x184, FINAL | 0x83, 0x300
BLOCK = 512


class Closed(Exception):
    """Its argument is the reason in the target's termination, if it has sent one."""


class Refused(Exception):
    """Its argument is the status."""


@dataclass
class Request:
    queue: "Queue"
    id: int
    payload: bytes
    data: bytearray = field(default_factory=bytearray)
    tag: int | None = None  # Once the target has asked for the data.
    status: int | None = None
    result: int = 0

    def wait(self):
        """Returns the status."""
        self.queue.run_until(lambda: self.status is not None)
        return self.status

    def check(self):
        if self.wait():
            raise Refused(self.status)
        return self

    def stays_unanswered(self, seconds):
        end = time.monotonic() + seconds
        self.queue.run_until(lambda: self.status is not None or time.monotonic() > end)
        return self.status is None


class Queue:
    def __init__(self, lab, uri, digests=0, alignment=0, greets=True):
        address = urlsplit(uri)
        self.socket = socket.create_connection((address.hostname, address.port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        lab.defer(self.socket.close)
        self.digests, self.alignment, self.capsule = digests, 4 * (alignment + 1), 8 * KIB
        self.sends_data, self.piece, self.meanwhile = True, 128 * KIB, lambda: None
        self._ids, self._requests = itertools.count(1), {}
        if greets:
            self.greet()

    def greet(self):
        wishes = struct.pack("<HBB116x", 0, self.alignment // 4 - 1, self.digests)
        self.socket.sendall(self.pdu(GREETING, wishes))
        kind, _, welcome, _ = self.receive()
        assert (kind, welcome[3]) == (WELCOME, self.digests)

    def pdu(self, kind, body, data=b"", flags=0):
        digests = self.digests & (3 if data else 1) if kind >= COMMAND else 0
        end = 8 + len(body) + 4 * (digests & 1)
        head = struct.pack("<BBBBI", kind, flags | digests, 8 + len(body), end if data else 0,
                           end + len(data) + 2 * (digests & 2)) + body
        return b"".join(part + (struct.pack("<I", crc32c(part)) if digests & bit else b"")
                        for part, bit in ((head, 1), (data, 2)))

    def command(self, opcode, *dwords, nsid=1, data=b"", length=0, place=None, flags=0x40, at=0):
        """Returns the request and its PDU, which is not sent."""
        request = Request(self, next(self._ids) % 0xFFFF, data)
        self._requests[request.id] = request
        place = place or (IN_CAPSULE if 0 < len(data) <= self.capsule else IN_PDUS)
        body = struct.pack("<BBHI16xQI3xB6I", opcode, flags, request.id, nsid, at,
                           length or len(data), place, *(*dwords, *[0] * 6)[:6])
        return request, self.pdu(COMMAND, body, data if place == IN_CAPSULE else b"")

    def send(self, *arguments, **options):
        request, pdu = self.command(*arguments, **options)
        self.socket.sendall(pdu)
        return request

    def data_pdu(self, request, offset, data, flags=LAST, **wrong):
        fields = {"id": request.id, "tag": request.tag, "at": offset, "length": len(data)} | wrong
        return self.pdu(H2C, struct.pack("<HHII4x", *fields.values()), data, flags)

    def connect(self, nqn, number=0, controller=0xFFFF, host=HOST, keep_alive=0, size=32, flow=0):
        names = struct.pack("<I12xH238x256s256s256x", crc32c(host.encode()), controller,
                            nqn.encode(), host.encode())
        return self.send(FABRICS, number << 16, size - 1 | flow << 16, keep_alive, nsid=1,
                         data=names).check().result & 0xFFFF

    def _take(self, count):
        data = b""
        while len(data) < count:
            try:
                part = self.socket.recv(count - len(data))
            except ConnectionError:
                part = b""
            if not part:
                raise Closed(None)
            data += part
        return data

    def receive(self):
        start = self._take(8)
        kind, flags, size, offset, length = struct.unpack("<BBBBI", start)
        whole = start + self._take(length - 8)
        if kind == TERMINATION:
            raise Closed(struct.unpack_from("<H", whole, 8)[0])
        data = whole[offset:length - 2 * (flags & 2)] if offset else b""
        if kind >= COMMAND:
            assert flags & 3 == self.digests & (3 if data else 1) and offset % self.alignment == 0
            assert not flags & 1 or whole[size:size + 4] == struct.pack("<I", crc32c(whole[:size]))
            assert not flags & 2 or whole[-4:] == struct.pack("<I", crc32c(data))
        return kind, flags, whole[8:size], data

    def step(self, timeout=0):
        """Acts on one PDU, if one comes in time."""
        if not select.select([self.socket], [], [], timeout)[0]:
            return False
        kind, flags, body, data = self.receive()
        if kind == RESPONSE:
            result, _, _, number, status = struct.unpack("<QHHHH", body)
            request = self._requests.pop(number)
            request.result, request.status = result, status >> 1
            return True
        number, tag, offset, length = struct.unpack("<HHII4x", body)
        request = self._requests[number]
        if kind == C2H:
            assert (offset, length) == (len(request.data), len(data))
            request.data += data
            request.status = 0 if flags & SUCCESS else None
            return True
        assert (kind, offset, length) == (R2T, 0, len(request.payload))
        request.tag = tag
        for at in range(0, length if self.sends_data else 0, self.piece):
            self.socket.sendall(self.data_pdu(request, at, request.payload[at:at + self.piece],
                                              LAST if at + self.piece >= length else 0))
        return True

    def run_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting for the target"
            self.meanwhile()
            self.step(0.005)

    def wait_until_closed(self):
        """Returns the reason in the target's termination, or None."""
        try:
            self.run_until(lambda: False)
        except Closed as closed:
            return closed.args[0]


class Controller:
    """With `keep_alive`, it follows the target's news as Linux does, while it waits for I/O."""

    def __init__(self, lab, uri, nqn, host=HOST, keep_alive=0, queues=1, flow=0, **framing):
        self._lab, self._uri, self._names, self._framing = lab, uri, (nqn, host), framing
        self.admin, self.events, self._event = Queue(lab, uri, **framing), [], None
        self.id = self.admin.connect(nqn, host=host, keep_alive=keep_alive)
        self.configure(0x460001, 1)
        self.description = self.identify(1, nsid=0)
        if keep_alive:
            self.is_preferred()
            self.listen()
        self.queues = [self.add_queue(number + 1, flow) for number in range(queues)]

    def add_queue(self, number, flow=0):
        queue = Queue(self._lab, self._uri, **self._framing)
        queue.connect(self._names[0], number, self.id, self._names[1], size=128, flow=flow)
        queue.capsule = 16 * struct.unpack_from("<I", self.description, 1792)[0] - 64
        queue.meanwhile = self.follow_news
        return queue

    def configure(self, value, state):
        self.admin.send(FABRICS, 0, 0x14, value, nsid=0).check()
        self.admin.run_until(
            lambda: self.admin.send(FABRICS, 0, 0x1C, nsid=4).check().result & state == state)

    def identify(self, subject, nsid=1):
        return self.admin.send(IDENTIFY, subject, nsid=nsid, length=4096).check().data

    def log(self, number, length, offset=0):
        return self.admin.send(GET_LOG, number | (length // 4 - 1) << 16, 0, offset,
                               nsid=0xFFFFFFFF, length=length).check().data

    def size(self):
        page = self.identify(0)
        return struct.unpack_from("<Q", page)[0] << page[130]

    def is_preferred(self):
        return self.log(0x0C, 52)[32] == 1

    def listen(self):
        self.admin.send(SET_FEATURE, 0x0B, struct.unpack_from("<I", self.description, 92)[0],
                        nsid=0).check()
        self._event = self.admin.send(EVENT, nsid=0)

    def follow_news(self):
        """Returns the ids of the logs that have changed so far."""
        while self._event and self.admin.step():
            pass
        if self._event and self._event.status is not None:
            self.events.append(self._event.result >> 16)
            self._event = self.admin.send(EVENT, nsid=0)
            self.admin.send(GET_LOG, self.events[-1] | 3 << 16, nsid=0, length=16).wait()
        return self.events

    def send(self, opcode, offset, length, data=b"", flags=0, queue=0):
        return self.queues[queue].send(opcode, offset // BLOCK, 0, length // BLOCK - 1 | flags,
                                       data=data, length=length if opcode == READ else 0)

    def write(self, data, offset=0, **options):
        return self.send(WRITE, offset, len(data), data, **options)

    def read(self, length, offset=0, **options):
        return self.send(READ, offset, length, **options).check().data

    def flush(self):
        return self.queues[0].send(FLUSH)

    def trim(self, *ranges):
        table = b"".join(struct.pack("<IIQ", 0, length // BLOCK, offset // BLOCK)
                         for offset, length in ranges)
        return self.queues[0].send(TRIM, len(ranges) - 1, 4, data=table.ljust(4096, b"\0"))

    def disconnect(self):
        self.configure(0x464001, 8)
        self.vanish()

    def vanish(self):
        for queue in (*self.queues, self.admin):
            queue.socket.close()


def discover(lab, uri, host=HOST):
    controller = Controller(lab, uri, DISCOVERY, host, queues=0)
    count = struct.unpack_from("<Q", controller.log(0x70, 16), 8)[0]
    entries = [controller.log(0x70, KIB, KIB * (1 + index)) for index in range(count)]
    controller.vanish()
    return [entry[256:512].rstrip(b"\0 ").decode() for entry in entries]


def refusal_of(*arguments, **options):
    """The status with which a controller is refused, or None."""
    try:
        Controller(*arguments, **options).disconnect()
    except Refused as refused:
        return refused.args[0]
    return None


class Served:
    """A daemon with all three kinds of listener, and `target` as the export "disk"."""

    def __init__(self, lab, target=None, *arguments, export=(), **options):
        self.lab, self.image = lab, target or lab.image()
        self.daemon = lab.daemon("--listen", NVME, "--listen", NBD, "--listen", LISTEN, *arguments,
                                 **options)
        ask(lab, self.daemon, "export add", "disk", self.image, *export)
        self.uri, self.nbd = self.daemon.uri, self.daemon.uri_of("nbd") + "/disk"
        self.nqn = self.get("nqn")

    def get(self, attribute):
        return get(self.lab, self.daemon, f"exports/disk/{attribute}")

    def connect(self, **options):
        return Controller(self.lab, self.uri, self.nqn, **options)

    def refusal(self, **options):
        return refusal_of(self.lab, self.uri, self.nqn, **options)


def exercise(lab, uri, nqn, **options):
    """What any target must do. It returns what the disk's first 192 KiB must hold."""
    assert nqn in discover(lab, uri)
    host = Controller(lab, uri, nqn, queues=2, **options)
    expected = bytearray(bytes(range(251)) * KIB)[:192 * KIB]
    host.queues[0].piece = 20 * KIB
    requests = [host.write(expected[:KIB]), host.write(expected[KIB:100 * KIB], KIB, flags=FUA),
                host.write(expected[100 * KIB:], 100 * KIB, queue=1)]
    assert [request.wait() for request in requests] == [0, 0, 0]
    host.send(ZEROES, 8 * KIB, 4 * KIB).check()
    expected[8 * KIB:12 * KIB] = bytes(4 * KIB)
    host.trim((256 * KIB, 4 * KIB), (512 * KIB, 64 * KIB)).check()
    host.flush().check()
    assert host.read(len(expected), queue=1) == expected
    assert host.send(READ, host.size(), BLOCK).wait() & FINAL
    assert host.queues[0].send(0x54).wait() & 0xFF == 0x01
    host.disconnect()
    return expected
