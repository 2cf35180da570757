"""A warning reaches whoever has caused it, and one that lasts does not fill the log."""
import re
import signal
import socket

import nbd
import pytest

from daemon_tools import NBD, ask, put
from harness import FARBLK, FARBLKD, LISTEN, MIB, port_of, wait_for
from tls_files import key_file

ODD_SIZE = "is not a multiple of"


@pytest.mark.parametrize("level", ["info", "error"])
def test_a_command_prints_what_it_makes_the_daemon_warn_about(lab, level):
    daemon = lab.daemon("--log-level", level)
    image = lab.image(MIB + 1)
    for _ in range(5):  # More often than the log repeats a line.
        added = ask(lab, daemon, "export add", "odd", image)
        assert re.match(f"farblk: warning: .*{image} {ODD_SIZE}", added.log) and not added.output
        assert not ask(lab, daemon, "export remove", "odd").log
    assert ODD_SIZE in put(lab, daemon, "add_export", f"odd={image}").log
    assert (ODD_SIZE in daemon.log) == (level == "info")

    # This one comes from the last step, after a wait for the export's users.
    assert not ask(lab, daemon, "export add", "twin", image).log
    assert "only one is 'shared'" in ask(lab, daemon, "export set", "twin", "shared").log


def test_a_reload_prints_its_warnings_and_its_refusal_once(lab):
    config = lab.path("config")
    config.write_text(f"listen = {LISTEN}\n")
    daemon = lab.daemon("--config", config)
    reload = FARBLKD, "--config", config, "--control", daemon.control, "--reload"
    config.write_text(f"listen = {LISTEN}\nthreads = 5\n[export.a]\npath = {lab.image(MIB + 1)}\n")
    log = lab.run(*reload).log
    assert ODD_SIZE in log and "'threads' takes effect at the next start" in log
    config.write_text(f"listen = {LISTEN}\n[export.b]\npath = {lab.dir}/missing\n")
    assert len(lab.run(*reload, status=1).log.splitlines()) == 1


def test_a_command_hears_nothing_of_others(lab, storage):
    daemon = lab.daemon("--export", f"disk={storage.uri}", "--listen", NBD)
    writer = lab.connect(daemon.uri_of("nbd") + "/disk")
    writer.pwrite(b"x", 0)
    storage.trap_next("flush")
    slow = lab.spawn(FARBLK, "freeze", "disk", "--control", daemon.control, "--", "true")
    storage.wait_until_stuck()
    assert ODD_SIZE in ask(lab, daemon, "export add", "odd", lab.image(MIB + 1)).log
    babble_at(daemon.uri_of("nbd"))
    daemon.wait_for_log("dropped the NBD client")
    storage.let_go()
    assert slow.wait() == 0 and not slow.log


def babble_at(uri):
    """Returns once the daemon has hung up."""
    with socket.create_connection(("127.0.0.1", port_of(uri))) as peer:
        peer.sendall(b"x" * 4)
        while peer.recv(4096):
            pass


def test_repeats_are_counted_and_told_at_the_end(lab):
    daemon = lab.daemon("--listen", NBD)
    for _ in range(30):
        babble_at(daemon.uri)
    assert daemon.stop() == 0
    lines = re.findall("dropped the NBD client.*", daemon.log)
    counts = [int(count) for count in re.findall(r"repeated (\d+) times?", daemon.log)]
    assert len(lines) <= 5 and len(lines) - len(counts) + sum(counts) == 30


def test_a_revoked_key_is_named_and_then_folded(lab):
    keys, own = key_file(lab, "alice", "bob"), lab.path("keys")
    own.write_text(keys.read_text())
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "tls://127.0.0.1:0",
                        "--psk-file", keys)
    lab.map("disk", daemon.uri.replace("://", "://alice@"), "--psk-file", own,
            "--reconnect-delay", "0.02")
    keys.write_text(re.sub("alice:.*\n", "", keys.read_text()))
    daemon.signal(signal.SIGHUP)
    refusal = "the key 'alice' is not in the key file"
    daemon.wait_for_log(refusal + r" \(repeated \d+ times in the last")
    assert daemon.log.count(refusal) == 4


def test_the_name_of_a_refused_key_stays_text(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "nbds://127.0.0.1:0",
                        "--psk-file", key_file(lab, "alice"))
    keys = lab.path("keys")
    for name, told in [("alice", "with the key 'alice': "), ("a\x1b[2J", r"the key 'a\x1b[2J' is")]:
        keys.write_text(f"{name}:{'ab' * 32}\n")
        handle = nbd.NBD()
        handle.set_tls(nbd.TLS_REQUIRE)
        handle.set_tls_username(name)
        handle.set_tls_psk_file(str(keys))
        with pytest.raises(nbd.Error):
            handle.connect_tcp("127.0.0.1", str(daemon.port))
        wait_for(lambda: told in daemon.log, "the key's name")
