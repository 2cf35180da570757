"""Only a client with a valid key or certificate gets in, on tls:// and nbds://, and all it says
is encrypted."""
import random
import signal
import socket
import ssl
import struct

import nbd
import pytest

from daemon_tools import ask
from harness import FARBLKD, MIB, read_at, wait_for
from proxy import Proxy
from recipes import blocks_of, run_block
from tls_files import Authority, key_file

LISTENERS = ["--listen", "tls://127.0.0.1:0", "--listen", "nbds://127.0.0.1:0"]
OPT_EXPORT_NAME, OPT_LIST, OPT_STARTTLS, OPT_GO = 1, 3, 5, 7
REP_ACK, REP_TLS_REQUIRED = 1, 2**31 + 5


class Key:
    """A client's credentials, in each program's spelling."""

    def __init__(self, file, name):
        self.file, self.identity, self._user = file, f"psk:{name}", name
        self.options = ["--psk-file", file]

    def path(self, uri):
        return uri.replace("://", f"://{self._user}@")

    def nbd_uri(self, uri, export="disk"):
        return f"{self.path(uri)}/{export}?tls-psk-file={self.file}"

    def qemu_object(self, lab):
        folder = lab.path("qemu")
        folder.mkdir()
        (folder / "keys.psk").write_text(self.file.read_text())
        return f"tls-creds-psk,id=tls,endpoint=client,dir={folder},username={self._user}"


class Certificate:
    def __init__(self, folder, name):
        self.folder, self.identity = folder, f"cert:{name}"
        self.options = ["--tls-certificates", folder]

    def path(self, uri):
        return uri

    def nbd_uri(self, uri, export="disk"):
        return f"{uri}/{export}?tls-certificates={self.folder}"

    def qemu_object(self, lab):
        return f"tls-creds-x509,id=tls,endpoint=client,dir={self.folder}"

    def context(self, with_certificate=True):
        context = ssl.create_default_context(cafile=self.folder / "ca-cert.pem")
        if with_certificate:
            context.load_cert_chain(self.folder / "client-cert.pem", self.folder / "client-key.pem")
        return context


class KeySite:
    def __init__(self, lab):
        self._lab, self._file = lab, key_file(lab, "alice", "bob")
        self.options = ["--psk-file", self._file]
        copy = lab.path("keys")
        copy.touch(0o600)
        copy.write_text(self._file.read_text())
        self.alice, self.bob = Key(copy, "alice"), Key(copy, "bob")

    def impostors(self):
        return [Key(key_file(self._lab, name), name) for name in ("alice", "carol")]

    def revoke_alice(self):
        self._lab.run("psktool", "-u", "alice", "-p", self._file)  # A new key by the same name.


class CertificateSite:
    def __init__(self, lab):
        self._lab, self._authority = lab, Authority(lab)
        self._folder = self._authority.issue_for_loopback()
        self.options = ["--tls-certificates", self._folder]
        self.alice, self.bob = (Certificate(self._authority.issue("client", name), name)
                                for name in ("alice", "bob"))

    def impostors(self):
        foreign = Authority(self._lab).issue("client", "alice")
        self._authority.vouch_in(foreign)
        expired = self._authority.issue("client", "alice", 'activation_date = "2001-01-01"',
                                        'expiration_date = "2002-01-01"')
        misused = self._authority.issue("client", "alice", purpose="server")
        return [Certificate(folder, "alice") for folder in (foreign, expired, misused)]

    def revoke_alice(self):
        self._authority.revoke(self.alice.folder, self._folder)


@pytest.fixture(params=[KeySite, CertificateSite])
def site(request, lab):
    return request.param(lab)


def map_as(lab, client, uri, *options, export="disk", **keywords):
    return lab.map(export, client.path(uri), *client.options, *options, **keywords)


def complaint_of(mapping):
    assert mapping.wait() == 1
    return mapping.log


def fails(handle):
    try:
        return not handle.pread(1, 0)
    except nbd.Error:
        return True


def test_fio_verifies_over_tls_through_a_restart(lab, site):
    daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS, *site.options)
    mapping = map_as(lab, site.alice, daemon.uri_of("tls"))
    lab.fio(mapping.uri).result()
    daemon.restart()
    handle, data = lab.connect(mapping.uri), random.Random(1).randbytes(32 * MIB)
    handle.pwrite(data, 1)
    assert handle.pread(len(data), 1) == data


def test_libnbd_and_qemu_use_starttls(lab, site):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", *LISTENERS, *site.options)
    handle = lab.connect(site.alice.nbd_uri(daemon.uri_of("nbds")))
    data = random.Random(2).randbytes(32 * MIB)
    handle.pwrite(data, 1)
    assert handle.get_tls_negotiated() and handle.pread(len(data), 1) == data
    handle.shutdown()

    port = daemon.uri_of("nbds").rpartition(":")[2]
    lab.run("qemu-io", "--object", site.bob.qemu_object(lab), "-cwrite -P 5 0 1M",
            "-cread -P 5 0 1M", "--image-opts",
            f"driver=nbd,host=127.0.0.1,port={port},export=disk,tls-creds=tls")
    assert read_at(image, 0, MIB) == b"\5" * MIB


def test_a_mapping_serves_nbds(lab):
    image, key = lab.image(), Key(key_file(lab, "alice"), "alice")
    mapping = lab.map("disk", lab.daemon("--export", f"disk={image}").uri,
                      "--nbd", "nbds://127.0.0.1:0", *key.options)
    lab.connect(key.nbd_uri(mapping.uri)).pwrite(b"secret", 0)
    assert read_at(image, 0, 6) == b"secret"
    with pytest.raises(nbd.Error, match="TLS"):
        lab.connect(mapping.uri.replace("nbds", "nbd"))

    handle = lab.connect(key.nbd_uri(mapping.uri))
    key.file.write_text("")
    mapping.signal(signal.SIGHUP)
    wait_for(lambda: fails(handle), "the revoked client to be dropped")


def test_one_listener_takes_keys_and_certificates(lab):
    sites = KeySite(lab), CertificateSite(lab)
    daemon = lab.daemon("--export", f"disk={lab.image()},ro", *LISTENERS, *sites[0].options,
                        *sites[1].options)
    for site in sites:
        assert lab.connect(site.alice.nbd_uri(daemon.uri_of("nbds"))).pread(1, 0) == b"\0"
        mapping = map_as(lab, site.alice, daemon.uri_of("tls"), "--read-only")
        assert lab.connect(mapping.uri).pread(1, 0) == b"\0"


def test_impostors_are_refused(lab, site):
    daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS, *site.options)
    for impostor in site.impostors():
        assert "TLS" in complaint_of(map_as(lab, impostor, daemon.uri_of("tls"), wait=False))
        with pytest.raises(nbd.Error):
            lab.connect(impostor.nbd_uri(daemon.uri_of("nbds")))
    daemon.wait_for_log(r"TLS failed: .*the (key|certificate of) '\w+'")


def test_a_client_checks_the_servers_certificate(lab):
    authority = Authority(lab)
    client = Certificate(authority.issue("client", "alice"), "alice")
    foreign = Authority(lab).issue_for_loopback()
    authority.vouch_in(foreign)
    for folder in foreign, authority.issue("server", "other", "dns_name = other.example"):
        daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS,
                            "--tls-certificates", folder)
        assert "NOT trusted" in complaint_of(map_as(lab, client, daemon.uri_of("tls"), wait=False))


@pytest.mark.parametrize("fault", ["no certificate", "TLS 1.2"])
def test_a_path_has_no_weaker_way_in(lab, fault):
    site = CertificateSite(lab)
    daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS, *site.options)
    context = site.alice.context(with_certificate=fault != "no certificate")
    if fault == "TLS 1.2":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    with socket.create_connection(("127.0.0.1", daemon.port)) as plain:
        with pytest.raises(ssl.SSLError, match="alert"):
            context.wrap_socket(plain, server_hostname="localhost").recv(1)


def test_rules_go_by_the_proven_name(lab, site):
    daemon = lab.daemon("--export", f"disk={lab.image()},allow={site.alice.identity}",
                        "--export", f"open={lab.image()}", *LISTENERS, *site.options)
    tls, nbds = daemon.uri_of("tls"), daemon.uri_of("nbds")
    assert "disk" not in lab.farblk("list", site.bob.path(tls), *site.bob.options).output
    assert "disk" in lab.farblk("list", site.alice.path(tls), *site.alice.options).output
    assert "disk" in complaint_of(map_as(lab, site.bob, tls, wait=False))
    with pytest.raises(nbd.Error, match="no export named"):
        lab.connect(site.bob.nbd_uri(nbds))
    assert lab.connect(site.bob.nbd_uri(nbds, "open")).pread(1, 0) == b"\0"
    assert lab.connect(site.alice.nbd_uri(nbds)).pread(1, 0) == b"\0"


def test_a_reload_drops_only_the_revoked_client(lab, site):
    daemon = lab.daemon("--export", f"disk={lab.image()},ro", *LISTENERS, *site.options)

    def connections_of(client):
        mapping = map_as(lab, client, daemon.uri_of("tls"), "--read-only", "--outage-limit", "1")
        return lab.connect(mapping.uri), lab.connect(client.nbd_uri(daemon.uri_of("nbds")))

    revoked, kept = connections_of(site.alice), connections_of(site.bob)
    site.revoke_alice()
    daemon.signal(signal.SIGHUP)
    for handle in revoked:
        wait_for(lambda: fails(handle), "the revoked client to be dropped")
    assert not any(fails(handle) for handle in kept)
    assert daemon.log.count("no longer valid") == 1
    with pytest.raises(nbd.Error):
        lab.connect(site.alice.nbd_uri(daemon.uri_of("nbds")))


def test_a_bad_key_file_changes_nothing_and_is_not_quoted(lab):
    keys = key_file(lab, "alice")
    good, client = keys.read_text(), Key(lab.path("keys"), "alice")
    client.file.write_text(good)
    daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS, "--psk-file", keys)
    keys.write_text(good.strip() + "zz\n")
    daemon.signal(signal.SIGHUP)
    daemon.wait_for_log(f"{keys}:1")
    assert lab.connect(client.nbd_uri(daemon.uri_of("nbds"))).pread(1, 0) == b"\0"
    lab.run(FARBLKD, "--check", "--export", f"disk={lab.image()}", "--psk-file", keys, status=1)
    assert "others can read" not in daemon.log

    mapping = map_as(lab, client, daemon.uri_of("tls"))
    assert "others can read" in mapping.log
    trees = [lab.farblk("tree", "--control", end.control).output for end in (daemon, mapping)]
    assert good.strip().partition(":")[2][:16] not in "".join([daemon.log, mapping.log, *trees])


@pytest.mark.parametrize("scheme", ["tls", "nbds"])
def test_a_tls_listener_needs_keys(lab, scheme):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", f"{scheme}://127.0.0.1:0",
                        wait=False)
    assert daemon.wait() != 0 and "--psk-file" in daemon.log


def test_nothing_travels_in_plain_text(lab):
    site = KeySite(lab)
    daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS, *site.options)
    assert complaint_of(lab.map("disk", f"tcp://127.0.0.1:{daemon.port}", wait=False))

    network = Proxy(lab, daemon.uri_of("tls"))
    handle = lab.connect(map_as(lab, site.alice, network.uri).uri)
    handle.pwrite(b"first", 0)
    network.hold()
    handle.aio_pwrite(b"telltale" * 512, 0)
    wait_for(lambda: len(network.held) >= 4096, "the write to be on its way")
    assert b"telltale" not in network.held
    network.release()


def option(number, data=b""):
    return b"IHAVEOPT" + struct.pack(">II", number, len(data)) + data


def greet(uri):
    connection = socket.create_connection(("127.0.0.1", int(uri.rpartition(":")[2])))
    connection.recv(18, socket.MSG_WAITALL)
    connection.sendall(struct.pack(">I", 3))
    return connection


def answer(connection):
    kind, length = struct.unpack(">12xII", connection.recv(20, socket.MSG_WAITALL))
    if length:
        connection.recv(length, socket.MSG_WAITALL)
    return kind


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_starttls_needs_a_certificate_in_either_version(lab, version):
    site = CertificateSite(lab)
    daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS, *site.options)

    def list_exports(context):
        context.minimum_version = context.maximum_version = ssl.TLSVersion[version]
        with greet(daemon.uri_of("nbds")) as plain:
            plain.sendall(option(OPT_STARTTLS))
            assert answer(plain) == REP_ACK
            with context.wrap_socket(plain, server_hostname="localhost") as secured:
                secured.sendall(option(OPT_LIST))
                return secured.recv(4096)

    assert b"disk" in list_exports(site.alice.context())
    with pytest.raises(OSError):
        list_exports(site.alice.context(with_certificate=False))


def test_what_is_said_before_starttls_counts_for_nothing(lab):
    site = CertificateSite(lab)
    daemon = lab.daemon("--export", f"disk={lab.image()}", *LISTENERS, *site.options)
    go = option(OPT_GO, struct.pack(">I4sH", 4, b"disk", 0))
    with greet(daemon.uri_of("nbds")) as plain:
        for request in go, option(OPT_LIST):
            plain.sendall(request)
            assert answer(plain) == REP_TLS_REQUIRED
        plain.sendall(option(OPT_EXPORT_NAME, b"disk"))
        assert plain.recv(1) == b""

    context = site.alice.context()
    with greet(daemon.uri_of("nbds")) as plain:
        plain.sendall(option(OPT_STARTTLS) + go)
        assert answer(plain) == REP_ACK
        with pytest.raises(OSError):
            context.wrap_socket(plain, server_hostname="localhost")


@pytest.mark.parametrize("dates, words", [
    (['activation_date = "2020-01-01 00:00:00"', 'expiration_date = "2020-02-01 12:00:00"'],
     "expired on 2020-02-0"),
    (['activation_date = "2099-01-01 12:00:00"', 'expiration_date = "2099-02-01 00:00:00"'],
     "not valid before 2099-01-0"),
])
def test_a_server_certificate_that_no_client_would_take_is_refused(lab, dates, words):
    authority = Authority(lab)
    folder = authority.issue("server", "localhost", "expiration_days = 5")
    daemon = lab.daemon("--listen", "tls://127.0.0.1:0", "--tls-certificates", folder)
    assert "server-cert.pem expires on" in daemon.log
    for file in authority.issue("server", "localhost", *dates).iterdir():
        file.rename(folder / file.name)
    for mode in "--check", "--reload":
        assert words in lab.run(*daemon.argv, mode, status=1).log
    daemon.stop()
    assert daemon.start(wait=False).wait() == 1 and words in daemon.log


def test_making_and_rotating_a_key_as_the_guide_has_it(lab):
    server, client = lab.path("server"), lab.path("client")
    server.mkdir()
    client.mkdir()
    run_block(lab, blocks_of("access", "A pre-shared key", {"/etc/farblk": server})[0])
    old_key = Key(server / "web1.psk", "web1")
    (client / "web1.psk").write_text(old_key.file.read_text())
    daemon = lab.daemon(*LISTENERS, "--psk-file", server / "keys.psk")
    ask(lab, daemon, "export add", "vm2", lab.image(), "allow=psk:web1")
    mapping = lab.map("vm2", daemon.uri_of("tls"), "--psk-file", client / "web1.psk")
    disk = lab.connect(mapping.uri)

    steps = blocks_of("access", "Rotating a key", {
        "mv web1-new.psk /etc/farblk": f"cp {server}/web1-new.psk {client}", "/etc/farblk": server,
        "--reload": f"--reload --control {daemon.control}"})
    for number, step in enumerate(steps):
        disk.pwrite(b"%d" % number, number)
        run_block(lab, step)
    assert disk.pread(3, 0) == b"012"
    assert "psk:web1 are no longer valid" in daemon.log
    lab.farblk("list", daemon.uri_of("tls"), "--psk-file", old_key.file, status=1)


def test_making_certificates_as_the_guide_has_it(lab):
    run_block(lab, *blocks_of("access", "Certificates", {"192.0.2.1": "127.0.0.1"}))
    daemon = lab.daemon("--export", f"disk={lab.image()},allow=cert:web1", *LISTENERS,
                        "--tls-certificates", lab.dir / "server")
    mapping = lab.map("disk", daemon.uri_of("tls"), "--tls-certificates", lab.dir / "web1")
    assert not fails(lab.connect(mapping.uri))
