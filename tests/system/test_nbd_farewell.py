"""Requests before NBD_CMD_DISC are carried out, and the daemon says goodbye itself."""
import os
import signal
import socket

import nbd
import pytest

from daemon_tools import NBD, serve
from harness import MIB, read_at, wait_for
from raw_peers import NBD_READ, NBD_WRITE, NbdPeer, nbd_request
from tls_files import key_file

WRITES, NBD_DISCONNECT = 200, 2


@pytest.mark.parametrize("through", ["mapping", "listener"])
@pytest.mark.parametrize("link", ["unix", "tls"])
@pytest.mark.parametrize("frozen", [False, True], ids=["while_served", "before_it_is_read"])
def test_a_client_that_leaves_without_its_answers(lab, through, link, frozen):
    # A frozen server's socket must hold them all.
    writes, size = (50, 128) if frozen else (WRITES, 4096)
    image, data, keys = lab.image(), os.urandom(writes * size), key_file(lab, "alice")
    address = f"{'nbds' if link == 'tls' else 'nbd'}+unix:///?socket={lab.dir}/socket"
    if through == "listener":
        server = lab.daemon("--export", f"disk={image}", "--listen", address, "--psk-file", keys)
    else:
        server = lab.map("disk", lab.daemon("--export", f"disk={image}").uri, "--nbd", address,
                         "--psk-file", keys)
    if link == "tls":
        address = address.replace(":///", "://alice@/") + f"&tls-psk-file={keys}"
    disk = lab.connect(address)
    if frozen:
        server.freeze()
    for offset in range(0, len(data), size):
        disk.aio_pwrite(data[offset:offset + size], offset)
    disk.aio_disconnect()
    while disk.aio_get_direction() & nbd.AIO_DIRECTION_WRITE:
        disk.poll(-1)
    del disk
    server.signal(signal.SIGCONT)
    wait_for(lambda: read_at(image, 0, len(data)) == data, "every write to land")


def test_a_tcp_client_that_resets_the_connection_on_the_first_answer(lab):
    image, data = lab.image(), os.urandom(WRITES * 128)
    daemon, uri = serve(lab, "direct", image)
    with NbdPeer(uri, "disk") as peer:
        daemon.freeze()
        for offset in range(0, len(data), 128):
            peer.socket.sendall(nbd_request(NBD_WRITE, offset, 128) + data[offset:offset + 128])
        peer.socket.sendall(nbd_request(NBD_DISCONNECT, 0, 0))
    daemon.signal(signal.SIGCONT)
    wait_for(lambda: read_at(image, 0, len(data)) == data, "every write to land")


def test_writers_that_wait_for_a_leaving_client_do_not_starve_it_of_buffers(lab):
    image = lab.image(128 * MIB)
    uri = lab.map("disk", lab.daemon("--export", f"disk={image}").uri, "--nbd", NBD).uri
    others = [lab.connect(uri) for _ in range(5)]
    with NbdPeer(uri, "disk") as leaving:
        leaving.socket.sendall(nbd_request(NBD_READ, 0, MIB) * 900 + nbd_request(NBD_WRITE, 0, 4)
                               + b"last" + nbd_request(NBD_DISCONNECT, 0, 0))
        leaving.socket.shutdown(socket.SHUT_WR)
        for number, disk in enumerate(others):
            for part in range(20):
                disk.aio_pwrite(b"x" * MIB, (1 + 20 * number + part) * MIB)

        def have_finished():
            for disk in others:
                while disk.aio_in_flight() and disk.poll(0):
                    pass
            return not any(disk.aio_in_flight() for disk in others)

        wait_for(have_finished, "the other clients' writes")
    assert read_at(image, 0, 4) == b"last"


def test_the_daemon_says_goodbye_to_its_upstream(lab):
    path, ready = lab.path("socket"), lab.path("pid")
    upstream = lab.spawn("nbdkit", "-fv", "-U", path, "-P", ready, "memory", "1M")
    wait_for(ready.exists, "nbdkit to start")
    assert lab.daemon("--export", f"disk=nbd+unix:///?socket={path}").stop() == 0
    upstream.wait_for_log("NBD_CMD_DISC")
