"""Clients that speak the wire formats byte by byte, so that they can break the rules."""
import random
import socket
import struct

from harness import PATIENCE, port_of

FRAME = struct.Struct("<BBHHHIIQ")
HELLO, WELCOME, REFUSAL, READ, WRITE, RESPONSE = range(1, 7)
NBD_READ, NBD_WRITE, NBD_TRIM, NBD_ZERO = 0, 1, 4, 6


class Peer:
    def __init__(self, uri):
        self.socket = socket.create_connection(("127.0.0.1", port_of(uri)), PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def receive(self, count):
        data = b""
        while len(data) < count:
            part = self.socket.recv(count - len(data))
            assert part, "the daemon hung up"
            data += part
        return data

    def send_last(self, data):
        """Sends `data`, says that nothing more will come, and waits for the daemon to hang up."""
        try:
            self.socket.sendall(data)
            self.socket.shutdown(socket.SHUT_WR)
        except TimeoutError:
            raise
        except OSError:
            return
        self.wait_for_hangup()

    def wait_for_hangup(self):
        try:
            while self.socket.recv(1 << 16):
                pass
        except ConnectionResetError:
            pass

    def flood(self, data, limit):
        """Repeats `data` and reads nothing, until the daemon stops taking it or `limit` is sent."""
        self.socket.settimeout(0.5)
        try:
            for _ in range(limit // len(data)):
                self.socket.sendall(data)
        except OSError:
            pass


def frame(kind, body=b"", slot=0, length=0):
    return FRAME.pack(kind, 0, len(body), slot, 0, length, 0, 0) + body


def hello(name):
    ids = random.Random(name).randbytes(32)
    texts = b"".join(struct.pack("<H", len(text)) + text
                     for text in (name.encode(), b"rnbd", b"raw", b""))
    return b"FARBLK\r\n" + frame(HELLO, struct.pack("<BI32sHB16x", 1, 0, ids, 0, 1) + texts)


def block_io(device, sector, operation, length):
    return struct.pack("<HxxIQII8x", 4, device, sector, operation, length)


class Session(Peer):
    """On tcp://. `refusal` is the daemon's text if it turned the session away."""

    def __init__(self, uri, name):
        super().__init__(uri)
        self.socket.sendall(hello(name))
        self.receive(8)
        kind, _, body, _ = self.next_frame()
        self.refusal = body if kind == REFUSAL else None

    def next_frame(self):
        kind, _, body_size, _, status, length, _, _ = FRAME.unpack(self.receive(FRAME.size))
        return kind, status, self.receive(body_size), self.receive(length)

    def call(self, kind, message, length):
        """Returns the status and the data."""
        payload = b"!" * length if kind == WRITE else b""
        self.socket.sendall(frame(kind, message, length=length) + payload)
        while (answer := self.next_frame())[0] != RESPONSE:
            pass
        return answer[1], answer[3]

    def open(self, name, writable=False):
        status, reply = self.call(READ, struct.pack("<HxxBx255s3x", 2, writable, name.encode()), 56)
        assert status == 0
        return struct.unpack_from("<I", reply, 4)[0]


def nbd_option(option, body, length=None):
    return b"IHAVEOPT" + struct.pack(">II", option, len(body) if length is None else length) + body


def nbd_request(command, offset, length):
    return struct.pack(">IHHQQI", 0x25609513, 0, command, 1, offset, length)


class NbdPeer(Peer):
    """Greeted, and with the export open if a name is given."""

    def __init__(self, uri, name=None):
        super().__init__(uri)
        self.receive(18)
        self.socket.sendall(struct.pack(">I", 3))
        if name:
            self.socket.sendall(nbd_option(1, name.encode()))
            self.receive(10)

    def error_for(self, command, offset, length):
        payload = b"!" * length if command == NBD_WRITE else b""
        self.socket.sendall(nbd_request(command, offset, length) + payload)
        return struct.unpack(">IIQ", self.receive(16))[1]
