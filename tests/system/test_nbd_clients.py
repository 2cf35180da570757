"""The real NBD clients miss nothing, through a mapping and on the daemon's own listener."""
import errno
import json
import os
import random
import socket

import nbd
import pytest

from harness import KIB, MIB, read_at, wait_for

SIZE = 64 * MIB
DATA, HOLE = 0, nbd.STATE_HOLE | nbd.STATE_ZERO


@pytest.fixture(params=["mapping", "direct"])
def serve(request, lab):
    """A function that exports an image as "disk" and returns its URI."""
    def start(image, read_only=False):
        export = ["--export", f"disk={image}" + (",ro" if read_only else "")]
        if request.param == "direct":
            return lab.daemon(*export, "--listen", "nbd://127.0.0.1:0").uri + "/disk"
        flags = ["--read-only"] if read_only else []
        return lab.map("disk", lab.daemon(*export).uri, *flags).uri
    return start


def sparse_image(lab):
    """Data in the second and the last MiB."""
    image = lab.image(SIZE)
    with image.open("r+b") as file:
        for offset in MIB, SIZE - MIB:
            os.pwrite(file.fileno(), random.Random(offset).randbytes(MIB), offset)
    return image


def allocated(path):
    return path.stat().st_blocks * 512


def extents(handle, length, offset, flags=0):
    found = []
    handle.block_status(length, offset, lambda _, __, entries, ___: found.extend(entries), flags)
    return list(zip(found[::2], found[1::2]))


def test_nbdinfo_sees_every_feature(lab, serve):
    uri = serve(sparse_image(lab))
    [export] = json.loads(lab.run("nbdinfo", "--list", "--json", uri).output)["exports"]
    assert (export["export-name"], export["export-size"]) == ("disk", SIZE)
    for feature in "cache", "df", "fast_zero", "flush", "fua", "multi_conn", "trim", "zero":
        assert export[f"can_{feature}"], feature
    assert export["contexts"] == ["base:allocation"]
    assert (export["block_size_minimum"], export["block_size_maximum"]) == (1, 32 * MIB)
    ranges = json.loads(lab.run("nbdinfo", "--map", "--json", uri).output)
    assert [(entry["offset"], entry["type"]) for entry in ranges] == [
        (0, HOLE), (MIB, DATA), (2 * MIB, HOLE), (SIZE - MIB, DATA)]


def test_nbdcopy_keeps_a_disk_sparse_both_ways(lab, serve):
    source, image, copy = sparse_image(lab), lab.image(SIZE), lab.path("copy")
    uri = serve(image)
    lab.run("nbdcopy", "--connections=4", "--threads=4", "--flush", source, uri)
    lab.run("nbdcopy", "--connections=4", "--threads=4", uri, copy)
    assert source.read_bytes() == image.read_bytes() == copy.read_bytes()
    assert max(allocated(image), allocated(copy)) < 4 * MIB


def test_qemu_img_converts_compares_and_maps(lab, serve):
    source, qcow2 = sparse_image(lab), lab.path("qcow2")
    uri = serve(lab.image(SIZE))
    lab.run("qemu-img", "convert", "-n", "-f", "raw", "-O", "raw", source, uri)
    lab.run("qemu-img", "compare", "-f", "raw", "-F", "raw", source, uri)
    ranges = json.loads(lab.run("qemu-img", "map", "-f", "raw", "--output=json", uri).output)
    assert [entry["start"] for entry in ranges if entry["data"]] == [MIB, SIZE - MIB]
    lab.run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", uri, qcow2)
    lab.run("qemu-img", "compare", "-f", "raw", "-F", "qcow2", source, qcow2)


def test_qemu_io_writes_zeroes_and_discards(lab, serve):
    image = lab.image(SIZE)
    commands = ["write -f -P 7 1 1M", "read -P 7 1 1M", "write -z 4k 4k", "write -z -u 8k 4k",
                "read -P 0 4k 8k", "write -P 9 16M 32M", "discard 16M 32M", "flush"]
    lab.run("qemu-io", "-f", "raw", "-d", "unmap", *(f"-c{line}" for line in commands),
            serve(image))
    assert read_at(image, 0, 16 * KIB) == b"\0" + b"\7" * 4095 + bytes(8192) + b"\7" * 4096
    assert allocated(image) < 2 * MIB


def test_qemu_reconnects_and_resends_across_a_kill_of_the_mapping(lab):
    source, image = lab.path("source"), lab.image(8 * MIB)
    source.write_bytes(random.Random(3).randbytes(8 * MIB))
    mapping = lab.map("disk", lab.daemon("--export", f"disk={image}").uri)
    target = f"driver=nbd,path={mapping.uri.partition('socket=')[2]},reconnect-delay=60"
    copy = lab.spawn("qemu-img", "convert", "-n", "-r", "8M", "-f", "raw", source,
                     "--target-image-opts", target)
    wait_for(lambda: allocated(image) > 0, "the copy to begin")
    mapping.restart()
    assert copy.wait() == 0, copy.log
    assert image.read_bytes() == source.read_bytes()


def test_fio_verifies(lab, serve):
    assert lab.fio(serve(lab.image(SIZE))).result()["read"]["io_bytes"] > 0


def test_nbd_client_lists_the_exports(lab):
    daemon = lab.daemon("--export", f"one={lab.image()}", "--export", f"two={lab.image()}",
                        "--listen", "nbd://127.0.0.1:0")
    assert lab.run("nbd-client", "-l", "127.0.0.1", daemon.port).output.split()[-2:] == [
        "one", "two"]


def test_each_flag_does_what_it_says(lab, serve):
    image = sparse_image(lab)
    handle = lab.connect(serve(image), meta_contexts=["base:allocation"])
    assert extents(handle, 4 * MIB, 0, nbd.CMD_FLAG_REQ_ONE) == [(MIB, HOLE)]
    assert extents(handle, 100, MIB + 1) == [(100, DATA)]

    chunks = []
    handle.pread_structured(3 * MIB, 0, lambda data, *_: chunks.append(bytes(data)),
                            nbd.CMD_FLAG_DF)
    assert chunks == [read_at(image, 0, 3 * MIB)]
    handle.cache(SIZE, 0)

    handle.zero(MIB, MIB, nbd.CMD_FLAG_NO_HOLE | nbd.CMD_FLAG_FUA)
    assert handle.pread(MIB, MIB) == bytes(MIB) and allocated(image) >= 2 * MIB
    handle.zero(MIB, SIZE - MIB, nbd.CMD_FLAG_FAST_ZERO)
    assert extents(handle, MIB, SIZE - MIB) == [(MIB, HOLE)]
    handle.trim(SIZE, 0, nbd.CMD_FLAG_FUA)
    assert allocated(image) < MIB


def test_a_fragmented_disk_is_mapped_exactly(lab, serve):
    image, count = lab.image(SIZE), 1500
    with image.open("r+b") as file:
        for index in range(count):
            os.pwrite(file.fileno(), b"x" * 4096, index * 8192)
    ranges = json.loads(lab.run("nbdinfo", "--map", "--json", serve(image)).output)
    assert [entry["offset"] for entry in ranges] == [4096 * index for index in range(2 * count)]


def test_connections_see_each_others_writes(lab, serve):
    uri = serve(lab.image(SIZE))
    handles = [lab.connect(uri) for _ in range(4)]
    for index, handle in enumerate(handles):
        handle.pwrite(bytes([index + 1]) * 512, 0)
        handles[index - 1].flush()
        assert {bytes(other.pread(1, 511)) for other in handles} == {bytes([index + 1])}


@pytest.mark.parametrize("flags", [0, nbd.HANDSHAKE_FLAG_MASK])
def test_clients_without_the_newer_options(lab, serve, flags):
    image, handle = lab.image(SIZE), nbd.NBD()
    handle.set_handshake_flags(flags)
    handle.set_request_structured_replies(False)
    handle.connect_uri(serve(image))
    handle.pwrite(b"plain", 3)
    assert handle.pread(5, 3) == read_at(image, 3, 5) == b"plain"


def test_writes_that_a_client_left_in_flight_when_it_said_goodbye_are_done(lab, serve):
    image = lab.image(SIZE)
    handle = lab.connect(serve(image))
    cookies = [handle.aio_pwrite(b"x" * 4096, index * 4096) for index in range(200)]
    handle.shutdown()
    assert all(handle.aio_command_completed(cookie) for cookie in cookies)
    assert read_at(image, 0, 200 * 4096) == b"x" * 200 * 4096


def error_of(call, *arguments):
    with pytest.raises(nbd.Error) as caught:
        call(*arguments)
    return caught.value.errnum


def test_requests_that_a_good_client_never_sends(lab, serve):
    image = lab.image(SIZE)
    handle = lab.connect(serve(image), strict=False, meta_contexts=["base:allocation"])
    for call in handle.pread, handle.trim, handle.cache, lambda *range: extents(handle, *range):
        for length, offset in (0, 0), (2, SIZE - 1), (4096, 2**64 - 2048):
            assert error_of(call, length, offset) == errno.EINVAL
    assert error_of(handle.pwrite, b"xx", SIZE - 1) == errno.ENOSPC
    assert error_of(handle.zero, 2, SIZE - 1) == errno.ENOSPC
    assert error_of(handle.pwrite, b"x", 0, nbd.CMD_FLAG_NO_HOLE) == errno.EINVAL
    assert error_of(handle.pread, 1, 0, 0x8000) == errno.EINVAL
    assert handle.pread(1, 0) == b"\0"
    assert (image.stat().st_size, allocated(image)) == (SIZE, 0)


def test_a_read_only_disk_refuses_every_change(lab, serve):
    image = sparse_image(lab)
    before = image.read_bytes()
    handle = lab.connect(serve(image, read_only=True), strict=False)
    assert handle.is_read_only()
    assert error_of(handle.pwrite, b"x", MIB) == errno.EPERM
    assert error_of(handle.zero, MIB, MIB) == error_of(handle.trim, MIB, MIB) == errno.EPERM
    handle.flush()
    assert image.read_bytes() == before


def test_silent_and_deaf_clients_cost_little_and_disturb_nobody(lab):
    daemon = lab.daemon("--export", f"disk={lab.image(SIZE)}", "--listen", "nbd://127.0.0.1:0")
    uri = daemon.uri + "/disk"
    lab.fio(uri).result()
    before = daemon.resident_bytes()

    silent = [socket.create_connection(("127.0.0.1", daemon.port)) for _ in range(200)]
    deaf = lab.connect(uri)
    with socket.socket(fileno=os.dup(deaf.aio_get_fd())) as raw:
        raw.setblocking(True)
        read_of_8_mib = bytes.fromhex("25609513" + "00" * 20 + "00800000")
        raw.sendall(read_of_8_mib * 1000)
    lab.fio(uri).result()
    # A sanitizer keeps freed memory, and shadows the rest.
    assert os.environ.get("FARBLK_SANITIZE") or daemon.resident_bytes() - before < 64 * MIB
    for connection in silent:
        connection.close()
