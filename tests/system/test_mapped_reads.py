"""Reads of a file in tmpfs, which the daemon sends straight from the file's pages."""
import errno
import os
from pathlib import Path

import nbd
import pytest

from daemon_tools import both_ways, get, serve
from harness import FARBLK, FARBLKD, KIB, MIB, error_of, wait_for


def is_mapped(daemon, image):
    return str(image) in Path(f"/proc/{daemon.pid}/maps").read_text()


def fill(image, size=16 * MIB):
    data = os.urandom(size)
    with image.open("r+b") as file:
        file.write(data)
    return data


def serve_mapped(lab, way, image):
    daemon, uri = serve(lab, way, image)
    disk = lab.connect(uri)
    disk.pread(4 * KIB, 0)
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 5):
        pytest.skip("this kernel cannot tell which pages are in memory, so nothing is mapped")
    assert is_mapped(daemon, image)
    return daemon, uri, disk


@both_ways
def test_reads_of_any_shape_and_the_mapping_goes_when_idle(lab, way, memory_image):
    data = fill(memory_image)
    daemon, _, disk = serve_mapped(lab, way, memory_image)
    for offset, size in (1, 1), (4095, 2), (777, 128 * KIB), (MIB, 9 * MIB), (15 * MIB, MIB):
        assert disk.pread(size, offset) == data[offset:offset + size]
    assert disk.pread(2 * KIB, len(data) - KIB) == data[-KIB:] + bytes(KIB)
    wait_for(lambda: not is_mapped(daemon, memory_image), "the file to be unmapped")
    # It knows the daemon by a lock that the close of any descriptor of the file would undo.
    lab.run(FARBLKD, "--check", "--export", f"disk={memory_image}")
    assert disk.pread(MIB, 0) == data[:MIB]


@both_ways
def test_reading_holes_takes_no_memory(lab, way, memory_image):
    fill(memory_image, 4 * MIB)
    _, _, disk = serve_mapped(lab, way, memory_image)
    for offset in range(0, 4 * MIB, 16 * KIB):
        disk.pread(16 * KIB, offset)
    disk.trim(4 * MIB, 0)
    assert all(disk.pread(64 * KIB, at) == bytes(64 * KIB) for at in range(0, 8 * MIB, 64 * KIB))
    assert memory_image.stat().st_blocks == 0


@both_ways
def test_a_truncated_file_gives_errors_on_a_connection_that_lives_on(lab, way, memory_image):
    data = fill(memory_image)
    _, _, disk = serve_mapped(lab, way, memory_image)
    for offset in range(0, 4 * MIB, 16 * KIB):
        disk.pread(16 * KIB, offset)
    os.truncate(memory_image, MIB)
    assert error_of(disk.pread, 4 * KIB, 2 * MIB) in (errno.EIO, errno.EINVAL)
    if way == "direct":  # A mapping blocks when it learns that its disk has shrunk.
        assert disk.pread(4 * KIB, 0) == data[:4 * KIB]


def test_a_later_write_does_not_change_a_read_that_waits_in_a_full_socket(lab, memory_image):
    data = fill(memory_image)
    daemon, uri, writer = serve_mapped(lab, "direct", memory_image)
    reader, size = lab.connect(uri), 128 * KIB
    buffers = [nbd.Buffer(size) for _ in range(len(data) // size)]
    with daemon.frozen():  # So that this client takes no answer before it has sent every request.
        for number, buffer in enumerate(buffers):
            reader.aio_pread(buffer, number * size)
    wait_for(lambda: int(get(lab, daemon, "exports/disk/stats/read_bytes")) > len(data),
             "the disk to answer every read")
    writer.pwrite(bytes(len(data)), 0)
    while reader.aio_in_flight():
        reader.poll(-1)
    assert b"".join(buffer.to_bytearray() for buffer in buffers) == data


def test_a_checksum_matches_a_block_that_changes_all_the_time(lab, memory_image):
    os.truncate(memory_image, 128 * KIB)
    fill(memory_image, 128 * KIB)
    daemon = lab.daemon("--export", f"disk={memory_image}", "--threads", "2")
    bench = ["bench", "disk", "--path", daemon.uri, "--bs", "128K", "--seconds"]
    writer = lab.spawn(FARBLK, *bench, "600", "--rw", "write", "--destroy-data")
    daemon.wait_for_log("for writing")
    reader = lab.farblk(*bench, "0.5", "--rw", "read", "--checksum")
    assert writer.running and "checksum" not in reader.log + daemon.log
