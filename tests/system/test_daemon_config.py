"""The config file, reloading, the search path, and who may open what."""
import os
import signal

import nbd
import pytest

from daemon_tools import NBD, error_of, get, put
from harness import FARBLKD, LISTEN, MIB, read_at, wait_for


class Configured:
    """A daemon with a session listener and an NBD one, run from a file that can be changed."""

    def __init__(self, lab, text):
        self._lab, self.file = lab, lab.path("config")
        self._head = f"listen = {LISTEN}\nlisten = {NBD}\n"
        self.file.write_text(self._head + text)
        self.daemon = lab.daemon("--config", self.file)

    def reload(self, text):
        done = self.daemon.log.count("reload")
        self.file.write_text(self._head + text)
        self.daemon.signal(signal.SIGHUP)
        wait_for(lambda: self.daemon.log.count("reload") > done, "the reload")

    def open(self, name):
        handle = nbd.NBD()
        handle.set_export_name(name)
        handle.connect_tcp("127.0.0.1", self.daemon.uri_of("nbd").rpartition(":")[2])
        return handle

    def refuses(self, name):
        return error_of(self.open, name) is not None


def section(name, path, *lines):
    return "\n".join([f"[export.{name}]", f"path = {path}", *lines, ""])


def names_listed(lab, uri):
    handle, names = nbd.NBD(), []
    handle.set_opt_mode(True)
    handle.connect_uri(uri)
    handle.opt_list(lambda name, _: names.append(name))
    return names


def test_a_file_as_people_save_it(lab):
    image, file = lab.image(name="dísk one.img"), lab.path("config")
    file.write_bytes(("\ufeff; mine\r\nLISTEN\t=\tnbd://127.0.0.1:0  # loopback\r\n"
                      "Max_IO_Size = 1MiB\r\nqueue-depth = 9\r\n\r\n"
                      f"[Export.VM1]\r\npath = \"{image}\"\r\nRead_Only = On").encode())
    daemon = lab.daemon("--config", file, "--queue-depth", "7")
    assert lab.connect(daemon.uri + "/VM1").is_read_only()
    assert get(lab, daemon, "parameters/max_io_size") == str(MIB)
    assert get(lab, daemon, "parameters/sess_queue_depth") == "7"


@pytest.mark.parametrize("text, words", [
    ("\nlisen = tcp://127.0.0.1", [":2:", "lisen", "'listen'"]),
    ("[export.a]\npath = x\nreadonly = yes", [":3:", "'read-only'"]),
    ("queue-depth = lots", [":1:", "queue-depth", "lots"]),
    ("[export.a]\npath = x\nallow = 10.0.0.0/40", [":3:", "10.0.0.0/40"]),
    ("[exports.a]", [":1:", "[export.NAME]"]),
    ("[export.a]\nshared = yes", [":1:", "no path"]),
    ("[export.a]\npath = x\n[export.a]\npath = y", [":3:", "that name"]),
    ("[export.a]\npath = missing.img", ["export a", "missing.img"]),
    ("listen = tls://127.0.0.1\npsk-file = missing.psk", ["missing.psk"]),
    ("queue-depth = 4096\nmax-io-size = 4M", ["queue depth"]),
])
def test_check_names_the_mistake(lab, text, words):
    file = lab.path("config")
    file.write_text(text)
    log = lab.run(FARBLKD, "--check", "--config", file, status=1).log
    assert all(word in log for word in words), log


def test_check_runs_beside_the_daemon(lab):
    server = Configured(lab, section("a", lab.image()))
    assert "valid" in lab.run(FARBLKD, "--check", "--config", server.file).output


@pytest.mark.parametrize("text, words", [
    (section("a", "one", "id = x") + section("b", "two", "id = x"), "same id"),
    (section("a", "one", "direct = yes") + section("b", "one"), "another setting of 'direct'"),
    ("listen = tcp://192.0.2.77:0", "use an address of this machine"),
    ("listen = tcp://127.0.0.1:0?standby", "standby"),
    ("listen = nbd+unix:///?socket=missing/socket", "cannot listen"),
    ("listen = nbd+unix:///?socket=twice\n" * 2, "cannot listen"),
    ("listen = tcp://127.0.0.1:0\nmetrics = 192.0.2.77:9", "use an address of this machine"),
])
def test_check_refuses_what_a_start_refuses(lab, text, words):
    for name in "one", "two":
        lab.image(MIB, name)
    (lab.dir / "config").write_text("state-dir = state\n" + text)
    for mode in ["--check"], []:
        assert words in lab.run(FARBLKD, "--config", "config", *mode, status=1).log


@pytest.mark.parametrize("text, words", [
    (section("a", "odd", "direct = yes"), "not a multiple of"),
    (section("a", "nbd+unix:///?socket=nobody"), "cannot connect"),
    (section("a", "odd", "id = spoilt"), "damaged"),
])
def test_check_refuses_what_a_start_finds_unavailable(lab, text, words):
    lab.image(1_000_001, "odd")
    (lab.dir / "state").mkdir()
    (lab.dir / "state/spoilt.claims").write_text("nonsense")
    (lab.dir / "config").write_text(f"listen = {LISTEN}\n{text}")
    daemon = lab.daemon("--config", "config", "--state-dir", "state")
    assert words in get(lab, daemon, "exports/a/problem")
    assert words in lab.run(*daemon.argv, "--check", status=1).log


def test_check_leaves_no_trace(lab):
    socket, ready = lab.path("socket"), lab.path("pid")
    # Without --persistent, it exits when its first client leaves.
    lab.spawn("qemu-nbd", "-f", "raw", "-k", socket, "--pid-file", ready, lab.image())
    wait_for(ready.exists, "qemu-nbd to start")
    file = lab.path("config")
    file.write_text(f"state-dir = new\ncontrol = control\nlisten = {LISTEN}\n"
                    + section("a", lab.image()) + section("b", f"nbd+unix:///?socket={socket}"))
    lab.run(FARBLKD, "--check", "--config", file)
    assert not (lab.dir / "new").exists()
    lab.daemon("--config", file, "--control", lab.dir / "control")
    lab.run(FARBLKD, "--check", "--config", file)  # The upstream has no room for it now.


def test_a_reload_says_what_the_daemon_did(lab):
    def reload(text, status):
        server.file.write_text(f"listen = {LISTEN}\nlisten = {NBD}\n{text}")
        return lab.run(FARBLKD, "--reload", "--config", server.file, *control, status=status)

    image = lab.image()
    server = Configured(lab, section("a", image) + section("old", lab.image()))
    control = ["--control", server.daemon.control]
    refused = reload(section("a", image, "allow = 192.0.2.1", "direct = yes"), status=1)
    assert "old settings stay in force" in refused.log and "'direct'" in refused.log
    assert "last reload: refused" in lab.farblk("status", *control).output

    done = reload("threads = 3\n" + section("a", image, "allow = 192.0.2.1")
                  + section("new", lab.image()), status=0)
    for words in "changed export a", "added export new", "removed export old", "'threads' waits":
        assert words in done.output
    assert server.refuses("a") and "refused" not in lab.farblk("status", *control).output


def test_reload_disturbs_only_what_changed(lab):
    kept, gone, new = (section(name, lab.image()) for name in ("kept", "gone", "new"))
    server = Configured(lab, kept + gone)
    mapped, leaving = lab.connect(lab.map("kept", server.daemon.uri).uri), server.open("gone")
    mapped.pwrite(b"x", 0)
    server.reload("threads = 3\n" + kept + new)
    assert names_listed(lab, server.daemon.uri_of("nbd")) == ["kept", "new"]
    assert mapped.pread(1, 0) == b"x"
    wait_for(lambda: error_of(leaving.pread, 1, 0), "its client to be dropped")
    server.daemon.wait_for_log("'threads' takes effect at the next start")


@pytest.mark.parametrize("mistake", ["shard = yes\n", section("c", "missing.img")])
def test_a_bad_file_changes_nothing(lab, mistake):
    server = Configured(lab, section("a", lab.image()))
    disk = server.open("a")
    server.reload(section("b", lab.image()) + mistake)
    assert names_listed(lab, server.daemon.uri_of("nbd")) == ["a"]
    assert disk.pread(1, 0) == b"\0"


def test_a_removed_export_lets_go_of_its_file(lab):
    image = lab.image()
    server = Configured(lab, section("a", image))
    server.open("a").pwrite(b"x", 0)
    server.reload("")
    lab.daemon("--export", f"a={image}")


def test_reload_makes_an_export_writable_under_its_readers(lab):
    image = lab.image()
    server = Configured(lab, section("a", image, "read-only = yes"))
    reader = server.open("a")
    server.reload(section("a", image))
    server.open("a").pwrite(b"x", 0)
    assert reader.pread(1, 0) == b"x"
    second = lab.daemon("--export", f"a={image}", wait=False)
    assert second.wait() == 1 and "another farblkd" in second.log


def test_a_claim_outlasts_a_change_of_name(lab):
    image = lab.image()
    server = Configured(lab, section("a", image))
    lab.map("a", server.daemon.uri)
    os.link(image, lab.dir / "link")
    server.reload(section("a", image) + section("b", lab.dir / "link"))
    assert error_of(server.open("b").pwrite, b"x", 0) == "EPERM"


def test_two_disks_cannot_have_one_id(lab):
    daemon = lab.daemon("--export", f"a={lab.image()},id=x", "--export", f"b={lab.image()},id=x",
                        wait=False)
    assert daemon.wait() == 1 and "same id" in daemon.log


def test_nothing_leads_out_of_the_search_path(lab):
    folder, secret = lab.dir / "pool", lab.image(name="secret")
    (folder / "deep").mkdir(parents=True)
    inside, guarded = lab.image(name="pool/deep/a"), lab.image(name="pool/guarded")
    for name, goal in {"alias": "deep/a", "up": "../secret", "far": secret, "out": lab.dir}.items():
        (folder / name).symlink_to(goal)
    os.mkfifo(folder / "pipe")
    server = Configured(lab, f"search-path = {folder}\n" + section("g", guarded, "allow = ::1"))
    for name in "../secret", "deep/../../secret", "up", "far", "out/secret", str(secret):
        assert server.refuses(name), name
    for name in "pipe", "deep", "missing", "guarded":
        assert server.refuses(name), name
    lab.connect(lab.map("/deep/a", server.daemon.uri).uri).pwrite(b"x", 0)
    assert read_at(inside, 0, 1) == b"x"
    assert error_of(server.open("alias").pwrite, b"y", 0) == "EPERM"


def test_each_session_has_its_own_search_folder(lab):
    for owner, size in ("ann", MIB), ("bob", 2 * MIB):
        (lab.dir / "pool" / owner).mkdir(parents=True)
        lab.image(size, f"pool/{owner}/disk")
    lab.image(name="disk")
    server = Configured(lab, f"search-path = {lab.dir}/pool/%SESSNAME%\n")
    uri = server.daemon.uri
    assert lab.connect(lab.map("disk", uri, "--session", "bob").uri).get_size() == 2 * MIB
    for name, session in ("../ann/disk", "eve"), ("../bob/disk", "ann"), ("disk", ".."):
        assert lab.map(name, uri, "--session", session, "--read-only", wait=False).wait() != 0
    assert server.refuses("ann/disk")


def test_rules_cover_listing_and_opening(lab):
    server = Configured(lab, section("mine", lab.image(), "allow = 192.0.2.0/24, 127.0.0.0/8")
                        + section("theirs", lab.image(), "allow = 192.0.2.0/24", "allow = psk:k"))
    listing = lab.farblk("list", server.daemon.uri).output
    assert "mine" in listing and "theirs" not in listing
    assert names_listed(lab, server.daemon.uri_of("nbd")) == ["mine"]
    assert server.refuses("theirs") and not server.refuses("mine")
    hidden, absent = (lab.map(name, server.daemon.uri, wait=False) for name in ("theirs", "nosuch"))
    assert hidden.wait() == absent.wait() == 1
    assert hidden.log.splitlines()[-1].replace("theirs", "nosuch") == absent.log.splitlines()[-1]


def test_a_revoked_client_is_dropped(lab):
    image = lab.image()
    server = Configured(lab, section("a", image, "allow = 127.0.0.1"))
    mapping = lab.map("a", server.daemon.uri, "--outage-limit", "1")
    clients = server.open("a"), lab.connect(mapping.uri)
    server.reload(section("a", image, "allow = 127.0.0.0/8"))
    assert all(client.pread(1, 0) == b"\0" for client in clients)
    server.reload(section("a", image, "allow = 192.0.2.1"))
    for client in clients:
        wait_for(lambda: error_of(client.pread, 1, 0), "the revoked client to be dropped")
    server.reload(section("a", image, "allow = 127.0.0.1"))
    wait_for(lambda: not error_of(clients[1].pread, 1, 0), "the mapping to resume by itself")


def test_exports_come_and_go_through_the_tree(lab):
    server = Configured(lab, "")
    put(lab, server.daemon, "add_export", f"late={lab.image()},ro")
    server.reload("")
    assert server.open("late").is_read_only()
    assert "that name" in put(lab, server.daemon, "add_export", f"late={lab.image()}", status=1).log
    put(lab, server.daemon, "exports/late/remove_export", "1")
    assert server.refuses("late")
