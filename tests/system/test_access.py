"""Who may read and write a disk. Other users of this machine are in guest/test_other_users.py."""
import json
import socket

import nbd
import pytest

from daemon_tools import NBD, ask, error_of, get, put
from harness import FARBLK, FARBLKD, LISTEN, port_of, read_at, wait_for
from networks import Network
from tls_files import key_file

SERVER, CLIENT = "192.0.2.1", "192.0.2.2"
PORTS = {"tcp": 1234, "tls": 1235, "nbd": 10809, "nbds": 10810}


@pytest.fixture
def machines(lab):
    server = Network(lab)
    client = Network(lab, server)
    server.connect(client, "wire", "192.0.2")
    return server.prefix, client.prefix


def connect_from(address, uri, export=""):
    with socket.create_connection(("127.0.0.1", port_of(uri)), source_address=(address, 0)) as raw:
        handle = nbd.NBD()
        handle.set_strict_mode(0)
        handle.set_export_name(export)
        handle.connect_socket(raw.detach())
    return handle


def test_another_machine_needs_a_rule_or_a_key(lab, machines):
    server, client = machines
    keys, folder = key_file(lab, "k"), lab.path("folder")
    folder.mkdir()
    lab.image(name=f"{folder.name}/found")
    rules = {"closed": "", "local": ",allow=local", "open": ",allow=any", "old": ",allow=anyone"}
    lab.daemon(*(f"--export={name}={lab.image()}{rule}" for name, rule in rules.items()),
               "--search-path", folder, "--psk-file", keys,
               *(word for scheme in ("tcp", "tls", "nbd", "nbds")
                 for word in ("--listen", f"{scheme}://{SERVER}:{PORTS[scheme]}")), prefix=server)

    def listing(machine, *arguments):
        text = lab.run(*machine, FARBLK, "list", "--json", *arguments).output
        return {one["name"] for one in json.loads(text)["exports"]}

    assert listing(server, f"tcp://{SERVER}") == set(rules)
    assert listing(client, f"tcp://{SERVER}") == {"open", "old"}
    assert listing(client, f"tls://k@{SERVER}", "--psk-file", keys) == {"closed", "open", "old"}
    for name in "closed", "found":
        lab.run(*server, "nbdinfo", f"nbd://{SERVER}/{name}")
        lab.run(*client, "nbdinfo", f"nbds://k@{SERVER}:10810/{name}?tls-psk-file={keys}")
        refused = lab.run(*client, "qemu-io", "-f", "raw", f"nbd://{SERVER}/{name}", status=1)
        assert f"allow={CLIENT}" in refused.log
        mapping = lab.map(name, f"tcp://{SERVER}", prefix=client, wait=False)
        assert mapping.wait() == 1 and f"allow={CLIENT}" in mapping.log


def test_a_client_is_not_taken_for_the_listener_that_has_its_port(lab, machines):
    server, client = machines
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "nbd://0.0.0.0",
                        prefix=server)
    script = (f"import socket; h.set_export_name('disk'); h.connect_socket(socket.create_connection"
              f"(('{SERVER}', 10809), source_address=('', 10809)).detach())")
    lab.run(*client, "/usr/bin/python3", "-m", "nbd", "-c", script, status=1)
    daemon.wait_for_log(f"no allow rule admits {CLIENT};")


def test_the_operator_is_told_what_to_add(lab, machines):
    server, _ = machines
    daemon = lab.daemon("--export", f"bare={lab.image()}", "--search-path", lab.dir,
                        "--export", f"meant={lab.image()},allow=default",
                        "--listen", "tcp://0.0.0.0", prefix=server)
    assert "allow=RULE" in ask(lab, daemon, "export add", "added", lab.image()).log
    assert "farblk export set added allow=RULE" in ask(lab, daemon, "status").output
    checked = lab.run(*daemon.argv, "--check").log
    for log in daemon.log, checked:
        assert "export bare: it has no access rule" in log and "meant" not in log
        assert "farblk export set added allow=RULE" in log and "the search path has no" in log
    assert "tcp://0.0.0.0:1234" in get(lab, daemon, "exports/added/advice")
    assert "allow=RULE" in get(lab, daemon, "parameters/advice")
    ask(lab, daemon, "export set", "added", "allow=any")
    assert get(lab, daemon, "exports/added/advice") == ""


@pytest.mark.parametrize("rule, status", [("", 3), (",allow=192.0.2.0/24", 0)])
def test_a_check_stops_an_upgrade_that_would_lock_clients_out(lab, rule, status):
    """The running daemon is played by a socket that answers as release 0.6.0 does."""
    control = lab.path("control")
    with socket.create_server(str(control), family=socket.AF_UNIX) as old:
        check = lab.spawn(FARBLKD, "--check", "--control", control, "--state-dir", lab.dir,
                          "--export", f"disk={lab.image()}{rule}")
        with old.accept()[0] as caller:
            caller.recv(4096)
            caller.sendall(b"0\0\0r\0parameters/listen\0tcp://192.0.2.1:1234\0end\0")
    assert check.wait() == status and ("lock clients out" in check.log) == (status == 3)


def test_a_mappings_listener_has_rules_too(lab, machines):
    server, client = machines
    daemon = lab.daemon("--export", f"disk={lab.image()},shared", prefix=server)
    for port, rules, status in [(1, [], 1), (2, ["--allow", CLIENT], 0),
                                (3, ["--allow", "local", "--allow-ro", "any"], 2)]:
        uri = f"nbd://{SERVER}:{10000 + port}"
        mapping = lab.map("disk", daemon.uri, "--nbd", uri, *rules, prefix=server)
        assert ("add --allow" in mapping.log) == (not rules)
        lab.run(*client, "nbdinfo", "--can", "write", uri, status=status)
        assert ("disk" in lab.run(*client, "nbdinfo", "--list", uri).output) == bool(rules)
    assert "only for nbd" in lab.farblk("map", "disk", "--path", daemon.uri, "--vhost", "v",
                                        "--allow", "any", status=2).log


@pytest.mark.parametrize("found", [False, True])
def test_a_reader_cannot_write_and_keeps_no_writer_out(lab, found):
    image, rules = lab.image(name="disk"), ",allow=127.0.0.2,allow-ro=127.0.0.1"
    offer = ["--search-path", f"{lab.dir}{rules}"] if found else [f"--export=disk={image}{rules}"]
    daemon = lab.daemon(*offer, "--listen", LISTEN, "--listen", NBD)
    readers = [lab.connect(lab.map("disk", daemon.uri, "--queues", 2).uri, strict=False),
               connect_from("127.0.0.1", daemon.uri_of("nbd"), "disk")]
    writer = connect_from("127.0.0.2", daemon.uri_of("nbd"), "disk")
    writer.pwrite(b"kept", 0)
    put(lab, daemon, "reload", "1")
    for reader in readers:
        assert reader.is_read_only() and reader.pread(4, 0) == b"kept"
        assert error_of(reader.pwrite, b"lost", 0) == error_of(reader.trim, 4096, 0) == "EPERM"
    assert read_at(image, 0, 4) == b"kept"


def test_a_session_has_the_right_of_its_weakest_path(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()},allow=127.0.0.2,allow-ro=127.0.0.1")
    strong = daemon.uri + "?src=127.0.0.2"
    disk = lab.connect((mapping := lab.map("disk", strong, "--session", "s")).uri)
    put(lab, mapping, "rtrs-client/s/add_path", daemon.uri, status=None)
    daemon.wait_for_log("127.0.0.1 may not use")
    disk.pwrite(b"x", 0)


def test_a_writer_that_is_left_the_right_to_read_stops_writing(lab):
    daemon = lab.daemon("--listen", LISTEN, "--listen", NBD)
    for name in "a", "b":
        ask(lab, daemon, "export add", name, lab.image(), "allow=127.0.0.1")
    direct, mapping = lab.connect(daemon.uri_of("nbd") + "/a"), lab.map("b", daemon.uri)
    reader = lab.connect(lab.map("a", daemon.uri, "--read-only").uri)
    ask(lab, daemon, "export set", "a", "allow-ro=192.0.2.9")
    direct.pwrite(b"x", 0)
    for name in "a", "b":
        ask(lab, daemon, "export set", name, "allow=none", "allow-ro=local")
    wait_for(lambda: error_of(direct.pwrite, b"x", 0), "the writer to be dropped")
    mapping.wait_for_log("read-only now")
    assert reader.pread(1, 0) == b"x" and "closed export a" not in daemon.log
    assert get(lab, daemon.restart(), "exports/a/options") == "allow=none,allow-ro=local"
    ask(lab, daemon, "export set", "a", "allow=default", "allow-ro=none")
    assert get(lab, daemon, "exports/a/options") == "allow=default"


@pytest.mark.parametrize("way", ["direct", "mapping"])
def test_an_nbd_client_at_another_address_is_another_writer(lab, way):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", LISTEN, "--listen", NBD)
    uri = daemon.uri_of("nbd") if way == "direct" else lab.map("disk", daemon.uri, "--nbd", NBD).uri
    first, sibling, rival = (connect_from(f"127.0.0.{host}", uri) for host in (1, 1, 2))
    first.pwrite(b"one", 0)
    sibling.pwrite(b"two", 0)
    assert error_of(rival.pwrite, b"bad", 0) == error_of(rival.zero, 512, 0) == "EPERM"
    first.shutdown()
    assert error_of(rival.pwrite, b"bad", 0) == "EPERM" and rival.pread(3, 0) == b"two"
    sibling.shutdown()
    rival.pwrite(b"new", 0)
    assert error_of(connect_from("127.0.0.1", uri).pwrite, b"bad", 0) == "EPERM"


def test_another_key_is_another_writer_unless_the_disk_is_shared(lab):
    keys = key_file(lab, "a", "b")
    daemon = lab.daemon("--export", f"one={lab.image()}", "--export", f"all={lab.image()},shared",
                        "--listen", "nbds://127.0.0.1:0", "--psk-file", keys)
    for export, refusal in ("one", "EPERM"), ("all", None):
        a, b = (lab.connect(f"nbds://{key}@127.0.0.1:{daemon.port}/{export}?tls-psk-file={keys}")
                for key in "ab")
        a.pwrite(b"a", 0)
        assert error_of(b.pwrite, b"b", 0) == refusal
