"""Nothing that a server sends crashes or hangs the client, or reaches a terminal unescaped."""
import contextlib
import errno
import json
import random
import socket
import struct
import threading

import pytest

from harness import FARBLK, KIB, MIB, error_of, wait_for

MAGIC = b"FARBLK\r\n"
HEADER = struct.Struct("<BxHHHIIQ")
HELLO, WELCOME, REFUSAL, READ, WRITE, RESPONSE, HEARTBEAT, HEARTBEAT_ANSWER, CONTROL = range(1, 10)
IO, OPEN, LIST = 4, 0x4600, 0x4602
HOSTILE = b"a\x1b[2J\n\"/../b\x00\xff\xc2\x9b"
ESCAPED = r'a\x1b[2J\x0a"/../b\x00\xff\xc2\x9b'


def text(value):
    return struct.pack("<H", len(value)) + value


def frame(kind, body=b"", slot=0, status=0, data=b""):
    return HEADER.pack(kind, len(body), slot, status, len(data), 0, 0) + body + data


def response(slot, data=b""):
    return frame(RESPONSE, slot=slot, data=data)


def welcome(depth=8, slot_size=128 * KIB, hostname=b"server"):
    body = struct.pack("<BIII", 1, 0, depth, slot_size) + random.randbytes(16)
    return MAGIC + frame(WELCOME, body + text(hostname) + text(b""))


def opened(size=MIB, block_size=1, disk_id=b"id", error=0, reason=b""):
    return (struct.pack("<H", error) + text(reason)
            + struct.pack("<IQII??", 0, size, block_size, 4096, False, False)
            + text(disk_id) + bytes(16) + struct.pack("<Q", 1))


class ScriptedServer:
    """Serves a disk of "s" bytes, except where the arguments say otherwise.

    `faults` answer the first reads, one each, given the slot and the length.
    """

    def __init__(self, lab, greeting=welcome, open_reply=opened(), page=None, faults=()):
        self._greeting, self._open_reply, self._page = greeting, open_reply, page
        self.faults, self.connections = list(faults), 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.uri = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()
        lab.defer(lambda: self._listener.shutdown(socket.SHUT_RDWR))

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                peer = self._listener.accept()[0]
                self.connections += 1
                threading.Thread(target=self._serve, args=[peer], daemon=True).start()

    def _serve(self, peer):
        with contextlib.suppress(OSError, struct.error), peer, peer.makefile("rb") as stream:
            stream.read(len(MAGIC))
            while True:
                kind, body_size, slot, _, length, _, _ = HEADER.unpack(stream.read(HEADER.size))
                body = stream.read(body_size + (length if kind == WRITE else 0))
                peer.sendall(self._answer(kind, body, slot, length))

    def _answer(self, kind, body, slot, length):
        if kind != READ:
            return {HELLO: self._greeting(), WRITE: response(slot),
                    HEARTBEAT: frame(HEARTBEAT_ANSWER)}.get(kind, b"")
        message, number = struct.unpack_from("<H2xI", body)
        if message == IO and self.faults:
            return self.faults.pop(0)(slot, length)
        if message == IO:
            return response(slot, b"s" * length)
        reply = {OPEN: self._open_reply, LIST: self._page and self._page(number)}.get(message)
        return response(slot, (reply or struct.pack("<Q", MIB)).ljust(length, b"\0"))


def is_plain(output):
    return "\ufffd" not in output and output.replace("\n", "").isprintable()


@pytest.mark.parametrize("greeting", [
    lambda: b"HTTP/1.1 400 Bad Request\r\n\r\n",
    lambda: b"",
    lambda: MAGIC + random.Random(1).randbytes(200),
    lambda: MAGIC + frame(WELCOME, b"\1"),
    lambda: MAGIC + response(0, b"early"),
    lambda: welcome(depth=0),
    lambda: welcome(depth=2**32 - 1),
    lambda: welcome(slot_size=2**32 - 4096),
    lambda: welcome(hostname=b"x" * 255),
    lambda: MAGIC + frame(REFUSAL, b"\xee" + text(HOSTILE) + text(HOSTILE)),
], ids=["other_protocol", "silence", "garbage", "short", "early", "no_slots", "endless_slots",
        "huge_slots", "long_name", "hostile_refusal"])
def test_a_bad_greeting_ends_a_start_with_one_message(lab, greeting):
    server = ScriptedServer(lab, greeting)
    mapping = lab.map("disk", server.uri, "--connect-timeout", "0.3", wait=False)
    assert (mapping.wait(), mapping.output) == (1, "")
    assert server.connections and mapping.log.count("\n") == 1 and is_plain(mapping.log)


@pytest.mark.parametrize("reply", [
    opened(size=2**64 - 1), opened(block_size=0), opened(block_size=3), opened(block_size=2**31),
    opened(disk_id=b"x" * 255), b"\xff" * 4096, opened(error=60000, reason=HOSTILE),
], ids=["size", "no_block", "odd_block", "huge_block", "long_id", "garbage", "hostile_reason"])
def test_an_impossible_disk_is_not_mapped(lab, reply):
    mapping = lab.map("disk", ScriptedServer(lab, open_reply=reply).uri, wait=False)
    assert (mapping.wait(), mapping.output) == (1, "")
    assert "cannot open export 'disk'" in mapping.log and is_plain(mapping.log)


@pytest.mark.parametrize("fault", [
    lambda slot, length: response(slot, b"x" * (length - 1)),
    lambda slot, length: response(slot, b"x" * (length + 4096)),
    lambda slot, length: response(slot),
    lambda slot, length: response(slot ^ 1, b"x" * length),
    lambda slot, length: response(60000, b"x" * length),
    lambda slot, length: frame(RESPONSE, slot=slot, status=60000),
    lambda slot, length: frame(WRITE, slot=slot, data=b"x" * length),
    lambda slot, length: frame(CONTROL, b"\xff" * 100),
    lambda slot, length: welcome()[len(MAGIC):],
    lambda slot, length: random.Random(2).randbytes(length),
], ids=["short", "long", "empty", "idle_slot", "no_such_slot", "status", "request", "control",
        "second_welcome", "garbage"])
def test_a_bad_response_costs_the_connection_and_never_gives_wrong_data(lab, fault):
    server = ScriptedServer(lab, faults=[fault])
    disk = lab.connect(lab.map("disk", server.uri, "--path-timeout", "30").uri)
    assert disk.pread(4096, 0) == b"s" * 4096
    assert server.connections == 2


def test_a_second_response_cannot_answer_a_later_request(lab):
    server = ScriptedServer(lab, faults=[
        lambda slot, length: response(slot, b"s" * length) + response(slot, b"x" * length)])
    disk = lab.connect(lab.map("disk", server.uri).uri)
    assert disk.pread(512, 0) + disk.pread(512, 0) == b"s" * 1024


def test_an_unknown_error_is_an_io_error(lab):
    server = ScriptedServer(lab, faults=[lambda slot, _: frame(RESPONSE, slot=slot, status=511)])
    disk = lab.connect(lab.map("disk", server.uri).uri)
    assert error_of(disk.pread, 512, 0) in (errno.EIO, errno.EINVAL)
    assert disk.pread(512, 0) == b"s" * 512


def test_a_request_that_is_never_answered_yields_to_a_forced_unmap(lab):
    server = ScriptedServer(lab, faults=[lambda *_: b""])
    mapping = lab.map("disk", server.uri)
    lab.spawn(FARBLK, "bench", mapping.uri, "--depth", 1, "--seconds", 600)
    wait_for(lambda: not server.faults, "the request")
    lab.farblk("unmap", "disk", "--force", "--control", mapping.control)
    assert mapping.wait() == 0


def test_checksums_are_never_silently_left_out(lab):
    uri = ScriptedServer(lab).uri
    for command in (["list", uri], ["bench", "disk", "--path", uri],
                    ["map", "disk", "--path", uri, "--nbd", "nbd://127.0.0.1:0",
                     "--control", lab.dir / "control"]):
        assert "checksum" in lab.farblk(*command, "--checksum", status=1).log


def test_a_listing_without_end_is_an_error(lab):
    entry = text(b"") + struct.pack("<Q??", 1, False, False)
    server = ScriptedServer(lab, page=lambda _: struct.pack("<H", 300) + 300 * entry)
    assert lab.farblk("list", server.uri, status=1).output == ""


def test_hostile_names_stay_text(lab):
    entry = b"\1\0" + text(HOSTILE) + struct.pack("<Q??", 2**64 - 1, False, False)
    server = ScriptedServer(lab, lambda: welcome(hostname=HOSTILE), opened(disk_id=HOSTILE),
                            page=lambda first: b"\0\0" if first else entry)
    mapping = lab.map("../a\x1b\n/b", server.uri, "--session", "s\x07\n")
    control = ["--control", mapping.control]
    for command in ["list", server.uri], ["status", *control], ["tree", *control]:
        output = lab.farblk(*command).output
        assert is_plain(output) and (ESCAPED[:5] if command[0] == "status" else ESCAPED) in output
    assert is_plain(lab.farblk("top", "--count", 1, "--interval", 0.05, *control).output)
    assert is_plain(mapping.log)
    status = json.loads(lab.farblk("status", "--json", *control).output)
    assert status["sessions"][0]["hostname"] == ESCAPED
    listing = json.loads(lab.farblk("list", server.uri, "--json").output)
    assert listing["exports"][0]["name"] == ESCAPED
    lab.farblk("unmap", "../a\x1b\n/b", *control)
    assert mapping.wait() == 0
