"""Bad input gets one clear message and a non-zero exit, and harms nothing."""
import ctypes
import errno
import random
import socket
import struct

import pytest

from harness import FARBLK, FARBLKD, error_of, port_of, wait_for


def message_of(process, status=1):
    """The one error line of a process that must fail without ever being ready."""
    assert process.wait() == status, process.log
    assert process.output == ""
    errors = [line for line in process.log.splitlines() if "error:" in line]
    assert len(errors) == 1, process.log
    return errors[0]


def test_an_unknown_export(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    assert "nonesuch" in message_of(lab.map("nonesuch", daemon.uri, wait=False))
    lab.connect(lab.map("disk", daemon.uri).uri).flush()


@pytest.mark.parametrize("name, reason", [("missing", "No such file"), (".", "regular file")])
def test_a_target_that_is_no_disk(lab, name, reason):
    daemon = lab.daemon("--export", f"disk={lab.dir / name}", wait=False)
    message = message_of(daemon)
    assert str(lab.dir / name) in message and reason in message


@pytest.mark.parametrize("scheme", ["tcp", "nbd"])
def test_a_port_in_use(lab, scheme):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        message = message_of(lab.daemon("--export", f"disk={lab.image()}",
                                        "--listen", f"{scheme}://{address}", wait=False))
    assert address in message and "in use" in message


@pytest.mark.parametrize("command", ["map", "list", "bench"])
def test_no_server(lab, command):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # Ours, but not listening.
        uri = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        arguments = {"map": ["disk", "--path", uri, "--nbd", "nbd://127.0.0.1:0"], "list": [uri],
                     "bench": ["disk", "--path", uri]}[command]
        message = message_of(lab.spawn(FARBLK, command, *arguments))
    assert str(port_of(uri)) in message and "refused" in message


def test_a_writable_mapping_of_a_read_only_export(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()},ro")
    mapping = lab.map("disk", daemon.uri)
    assert "warning" in mapping.log and "read-only" in mapping.log
    assert error_of(lab.connect(mapping.uri, strict=False).pwrite, bytes(512), 0) == errno.EPERM


@pytest.mark.parametrize("argv, culprit", [
    ([FARBLKD, "--no-such-flag"], "no-such-flag"),
    ([FARBLKD, "--export", "disk"], "disk"),
    ([FARBLKD, "--export", "disk=file,fast"], "fast"),
    ([FARBLKD, "--listen", "ftp://127.0.0.1"], "ftp"),
    ([FARBLKD, "--queue-depth", "many"], "many"),
    ([FARBLK, "frobnicate"], "frobnicate"),
    ([FARBLK, "map", "disk", "--nbd", "nbd://127.0.0.1:0"], "--path"),
    ([FARBLK, "map", "disk", "--nbd", "nbd://127.0.0.1:0", "--path", "tcp://127.0.0.1:99999"],
     "99999"),
])
def test_a_usage_error_exits_2(lab, argv, culprit):
    assert culprit in lab.run(*argv, status=2).log


@pytest.mark.parametrize("scheme", ["tcp", "nbd"])
def test_malformed_frames_end_only_their_own_connection(lab, scheme):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "tcp://127.0.0.1:0",
                        "--listen", "nbd://127.0.0.1:0")
    disk = lab.connect(lab.map("disk", daemon.uri_of("tcp")).uri)
    for seed in range(8):
        print("seed", seed)
        with socket.create_connection(("127.0.0.1", port_of(daemon.uri_of(scheme)))) as peer:
            peer.sendall(random.Random(seed).randbytes(4096))
            try:
                wait_for(lambda: not peer.recv(4096), "the daemon to hang up")
            except ConnectionResetError:
                pass
    disk.pwrite(b"x" * 512, 0)
    assert disk.pread(512, 0) == b"x" * 512


def forbid_io_uring():
    """What container runtimes do: a seccomp filter, on this process alone."""
    load, jump_if_equal, leave = 0x20, 0x15, 0x06
    io_uring_setup, fail_with, allow = 425, 0x00050000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, io_uring_setup),
             (leave, 0, 0, fail_with | errno.EPERM), (leave, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    set_no_new_privs, set_seccomp, mode_filter = 38, 22, 2
    assert prctl(set_no_new_privs, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, word(mode_filter), program) == 0


def test_io_uring_forbidden(lab):
    export = ["--export", f"disk={lab.image()}"]
    denied = {"wait": False, "preexec_fn": forbid_io_uring}
    for message in (message_of(lab.daemon(*export, **denied)),
                    message_of(lab.map("disk", lab.daemon(*export).uri, **denied))):
        assert "seccomp" in message and "io_uring_setup" in message


def test_rdma_without_a_device(lab):
    # In a network namespace of its own, no RDMA device has this address, whatever the host has.
    isolated = {"wait": False, "prefix": ["unshare", "--net", "--map-root-user"]}
    uri = "rdma://192.0.2.1"
    for process in (lab.daemon("--export", f"disk={lab.image()}", "--listen", uri, **isolated),
                    lab.map("disk", uri, **isolated)):
        assert "RDMA" in message_of(process)
