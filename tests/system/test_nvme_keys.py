"""The keys of NVMe/TCP. guest/nvme_over_tls.py has Linux's host use them."""
import base64
import os
import socket
import zlib

import pytest

from daemon_tools import ask, get
from harness import FARBLKD
from nvme_host import HOST, NOT_ALLOWED, Queue, Refused

SECRET = os.urandom(32)


def line_of(name, secret=SECRET + zlib.crc32(SECRET).to_bytes(4, "little")):
    return f"{name} NVMeTLSkey-1:00:{base64.b64encode(secret).decode()}:\r\n"


def key_file(lab, text):
    path = lab.dir / "keys"
    path.touch(mode=0o600)
    path.write_text(text)
    return path


def queue_through_tls(lab, daemon, key_name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        queue = Queue(lab, f"tcp://127.0.0.1:{listener.getsockname()[1]}", greets=False)
        with listener.accept()[0] as end:
            lab.spawn("bash", "-c", f'exec "$@" <&{end.fileno()} >&{end.fileno()}', "-",
                      "gnutls-cli", "--logfile=/dev/null", "--priority=NORMAL:+ECDHE-PSK",
                      f"--pskusername={key_name}", f"--pskkey={SECRET.hex()}",
                      f"--port={daemon.port}", "127.0.0.1", pass_fds=[end.fileno()])
    queue.greet()
    return queue


def test_a_key_proves_one_host_to_one_subsystem(lab):
    daemon = lab.daemon("--listen", "nvme+tls://127.0.0.1:0",
                        "--psk-file", key_file(lab, f"other:{SECRET.hex()}"))
    for name in "disk", "other":
        ask(lab, daemon, "export add", name, lab.image(), f"allow=psk:{HOST}")
    nqn, other = (get(lab, daemon, f"exports/{name}/nqn") for name in ("disk", "other"))
    key_name = f"NVMe1R01 {HOST} {nqn} digest="
    key_file(lab, line_of(key_name))
    lab.run(FARBLKD, "--reload", "--control", daemon.control)
    queue = queue_through_tls(lab, daemon, key_name)
    for wanted, host in (other, HOST), (nqn, "nqn.another"):
        with pytest.raises(Refused) as refused:
            queue.connect(wanted, host=host)
        assert refused.value.args == (NOT_ALLOWED,)
    controller = queue.connect(nqn)
    assert get(lab, daemon, f"nvme-controllers/{controller}/identity") == f"psk:{HOST}"
    key_file(lab, f"other:{SECRET.hex()}")
    lab.run(FARBLKD, "--reload", "--control", daemon.control)
    assert queue.wait_until_closed() is None


@pytest.mark.parametrize("line, complaint", [
    (line_of(""), "does not say which host"), (line_of("NVMe1R02 nqn.h nqn.s d"), "SHA-256"),
    (line_of("NVMe1R01 nqn.h nqn.s d", bytes(36)), "is damaged")], ids=["bare", "hash", "damage"])
def test_a_bad_key_is_named_but_not_shown(lab, line, complaint):
    daemon = lab.daemon("--listen", "nvme+tls://127.0.0.1:0", "--psk-file", key_file(lab, line),
                        wait=False)
    assert daemon.wait() != 0 and "keys:1: " in daemon.log and complaint in daemon.log
    assert line.split(":")[-2] not in daemon.log
