"""The attribute tree shows a live system in the kernel's formats, and writing to it acts."""
import contextlib
import errno
import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from harness import FARBLK, KIB, MIB, SOURCE, Pending, Server, error_of, read_at, wait_for
from proxy import Proxy

BLOCK = b"data" * KIB
SESSION = "rtrs-client/s1"
PATH = f"{SESSION}/paths/ip:127.0.0.1@ip:127.0.0.1"
CONTROL = "rnbd-client/ctl"
MAPPING = f"{CONTROL}/devices/disk@s1/rnbd"


class Tree:
    def __init__(self, lab, program):
        self._lab, self._control = lab, ["--control", program.control]

    def run(self, *arguments, status=0):
        return self._lab.farblk(*arguments, *self._control, status=status)

    def get(self, attribute):
        return self.run("get", attribute).output.removesuffix("\n")

    def names(self, directory):
        return self.run("get", directory).output.splitlines()

    def set(self, attribute, value, status=0):
        return self.run("set", attribute, value, status=status).log


class Mapped:
    def __init__(self, lab):
        self.image = lab.image(MIB)
        self.daemon = lab.daemon("--export", f"disk={self.image}", "--listen", "tcp://127.0.0.1:0",
                                 "--listen", "tcp://127.0.0.2:0", "--queue-depth", "16")
        self.mapping = lab.map("disk", self.daemon.uri, "--session", "s1", "--path-timeout", "30")
        self.disk = lab.connect(self.mapping.uri)
        self.tree = Tree(lab, self.mapping)


@pytest.fixture
def mapped(lab):
    return Mapped(lab)


def start_agent(lab):
    agent = lab.spawn(FARBLK, "agent", "--control", lab.path("agent"), kind=Server)
    return agent.wait_until_ready()


def nbd_socket(lab):
    return f"nbd+unix:///?socket={lab.path('nbd')}"


def test_values_have_the_kernels_names_and_formats(mapped):
    mapped.disk.pwrite(BLOCK, 0)
    lines = mapped.tree.run("tree").output.splitlines()
    values = dict(re.fullmatch(r"(\S+)(?: = (.*))?", line).groups() for line in lines)
    for attribute, pattern in {
        f"{SESSION}/mpath_policy": r"min-inflight \(MI: 1\)",
        f"{SESSION}/max_reconnect_attempts": "-1",
        f"{SESSION}/hostname": re.escape(socket.gethostname()),
        f"{SESSION}/queue_depth": "16",
        f"{PATH}/state": "connected",
        f"{PATH}/src_addr": r"ip:127\.0\.0\.1",
        f"{PATH}/cur_latency": r"\d+ ns",
        f"{PATH}/stats/rdma": r"\d+ \d+ 1 4128 0 0",
        f"{PATH}/stats/reconnects": "0 0",
        f"{PATH}/stats/cpu_migration_to": "(0 )+",
        f"{MAPPING}/state": "open",
        f"{MAPPING}/session": "s1",
        f"{MAPPING}/mapping_path": "disk",
        f"{MAPPING}/access_mode": "rw",
        f"{MAPPING}/stats/write_bytes": "4096",
    }.items():
        assert re.fullmatch(pattern, values[attribute]), attribute
    assert sum(map(int, values[f"{MAPPING}/stats/write_latency"].split())) == 1
    assert mapped.tree.get(f"{PATH}/reconnect") == "Usage: echo 1 > reconnect"


def test_the_manual_has_every_attribute_of_both_programs(lab, mapped):
    words = set(re.findall(r"\w+", (SOURCE / "man/farblk-tree.7").read_text()))
    for program in mapped.daemon, mapped.mapping:
        lines = Tree(lab, program).run("tree").output.splitlines()
        names = {line.split()[0].rpartition("/")[2] for line in lines}
        names = {re.sub(r"^(read|write|flush|trim|zero|prefetch|extents)(_[blrt])", r"\2", name)
                 for name in names}
        assert "hostname" in names and names - words == set()


def test_settings_take_every_spelling_and_refuse_the_rest(mapped):
    tree = mapped.tree
    for spelling, policy in [("rr", "round-robin (RR: 0)"), ("2", "min-latency (ML: 2)"),
                             ("MIN-INFLIGHT", "min-inflight (MI: 1)")]:
        tree.set(f"{SESSION}/mpath_policy", spelling)
        assert tree.get(f"{SESSION}/mpath_policy") == policy
    for attempts in "9999", "-1":
        tree.set(f"{SESSION}/max_reconnect_attempts", attempts)
        assert tree.get(f"{SESSION}/max_reconnect_attempts") == attempts
    assert "round-robin" in tree.set(f"{SESSION}/mpath_policy", "fastest", status=1)
    assert "9999" in tree.set(f"{SESSION}/max_reconnect_attempts", "10000", status=1)
    assert "read-only" in tree.set(f"{PATH}/state", "disconnected", status=1)
    assert "no such attribute" in tree.run("get", "nonesuch", status=1).log


def test_statistics_are_reset(mapped):
    mapped.disk.pwrite(BLOCK, 0)
    mapped.tree.set(f"{PATH}/stats/rdma", "0", status=1)
    mapped.tree.set(f"{PATH}/stats/reset_all", "1")
    mapped.tree.set(f"{MAPPING}/stats/reset_all", "1")
    assert mapped.tree.get(f"{PATH}/stats/rdma") == "0 0 0 0 0 0"
    assert mapped.tree.get(f"{MAPPING}/stats/write_requests") == "0"


def test_paths_come_and_go_while_fio_verifies(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "tcp://127.0.0.1:0",
                        "--listen", "tcp://127.0.0.2:0")
    mapping = lab.map("disk", daemon.uris[0], "--session", "s1")
    tree, job = Tree(lab, mapping), lab.fio(mapping.uri, "churn", seconds=600)
    second = f"{SESSION}/paths/ip:127.0.0.1@ip:127.0.0.2"

    def wait_for_writes_on(path):
        tree.set(f"{path}/stats/rdma", "1")
        wait_for(lambda: int(tree.get(f"{path}/stats/rdma").split()[2]) > 20, "writes")

    wait_for_writes_on(PATH)
    tree.set(f"{SESSION}/add_path", daemon.uris[1])
    assert tree.get(f"{second}/state") == "connected"
    tree.set(f"{PATH}/disconnect", "1")
    wait_for_writes_on(second)
    assert tree.get(f"{PATH}/state") == "disconnected"
    for _ in range(2):  # From disconnected, then from connected.
        tree.set(f"{PATH}/reconnect", "1")
        assert tree.get(f"{PATH}/state") == "connected"
    tree.set(f"{second}/remove_path", "1")
    assert tree.names(f"{SESSION}/paths") == [Path(PATH).name]
    wait_for_writes_on(PATH)
    job.finish()


def test_io_waits_for_a_path_after_the_last_is_removed(mapped):
    mapped.tree.set(f"{PATH}/remove_path", "1")
    write = Pending(mapped.disk, BLOCK)
    assert mapped.tree.get(f"{MAPPING}/state") == "closed"
    mapped.tree.set(f"{SESSION}/add_path", mapped.daemon.uris[1])
    write.wait()
    assert read_at(mapped.image, 0, len(BLOCK)) == BLOCK


def test_a_path_that_cannot_connect_is_not_added(mapped):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        dead = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        assert "refused" in mapped.tree.set(f"{SESSION}/add_path", dead, status=1)
    assert "ip:" in mapped.tree.set(f"{SESSION}/add_path", "127.0.0.1", status=1)
    assert len(mapped.tree.names(f"{SESSION}/paths")) == 1


def test_an_agent_shares_a_session_between_mappings(lab):
    images = {name: lab.image(MIB) for name in ("a", "b")}
    daemon = lab.daemon("--export", f"a={images['a']}", "--export", f"b={images['b']}")
    agent = start_agent(lab)
    tree, uris = Tree(lab, agent), {name: nbd_socket(lab) for name in images}

    def map_device(words, status=0):
        return tree.set(f"{CONTROL}/map_device", words, status)

    assert "needs a path" in map_device(f"sessname=s1 device_path=a nbd={uris['a']}", 1)
    map_device(f"sessname=s1 path={daemon.uri} device_path=a nbd={uris['a']}")
    map_device(f"sessname=s1 device_path=b nbd={uris['b']} access_mode=ro")
    for words, complaint in [("device_path=a", "already"), ("device_path=c", "'c'"),
                             ("", "device_path="), ("device_path=c acces_mode=ro", "access_mode")]:
        assert complaint in map_device(f"sessname=s1 nbd={nbd_socket(lab)} {words}", 1)
    assert tree.names(f"{CONTROL}/devices") == ["a@s1", "b@s1"]
    assert Tree(lab, daemon).names("rtrs-server") == ["s1"]

    lab.connect(uris["a"]).pwrite(BLOCK, 0)
    assert read_at(images["a"], 0, len(BLOCK)) == BLOCK
    tree.run("unmap", "a")
    lab.map("a", daemon.uri)  # Its claim is free, though the session lives on.
    assert lab.connect(uris["b"]).is_read_only()
    tree.set(f"{CONTROL}/devices/b@s1/rnbd/unmap_device", "normal")
    assert tree.names("rtrs-client") == []
    assert agent.stop() == 0


def test_unmapping_in_an_outage_spares_the_shared_session_and_frees_the_disk_later(lab):
    exports = [word for name in "abc" for word in ("--export", f"{name}={lab.image()}")]
    daemon = lab.daemon(*exports, "--claim-grace", "1")
    path, tree = Proxy(lab, daemon.uri), Tree(lab, start_agent(lab))

    def map_device(name, status=0):
        uri = nbd_socket(lab)
        words = f"sessname=s path={path.uri} device_path={name} nbd={uri}"
        return tree.set(f"{CONTROL}/map_device", words, status) or uri

    busy, other = lab.connect(map_device("a")), lab.connect(map_device("b"))
    map_device("c")
    path.hold()
    lost, kept = Pending(busy, BLOCK), Pending(other, BLOCK)
    tree.run("unmap", "a", "--force")
    assert error_of(lost.wait) != 0
    assert "still with the server" in map_device("a", status=1)
    wait_for(lambda: tree.get("rtrs-client/s/state") == "disconnected", "the outage")
    tree.run("unmap", "c")

    path.strand()  # The server still has the session.
    kept.wait()
    for name in "ac":
        wait_for(lambda: not Tree(lab, daemon).names(f"exports/{name}/claims"), "the release")
        lab.connect(map_device(name)).pwrite(BLOCK, 0)


def test_an_open_that_is_abandoned_leaves_no_claim_in_a_shared_session(lab):
    daemon = lab.daemon("--export", f"a={lab.image()}", "--export", f"b={lab.image()}")
    path, agent = Proxy(lab, daemon.uri), start_agent(lab)
    tree, words = Tree(lab, agent), f"sessname=s path={path.uri} device_path="
    tree.set(f"{CONTROL}/map_device", f"{words}a nbd={nbd_socket(lab)}")
    path.hold()
    lab.spawn(FARBLK, "set", f"{CONTROL}/map_device", f"{words}b nbd={nbd_socket(lab)}",
              "--control", agent.control)
    wait_for(lambda: "b@s" in tree.names(f"{CONTROL}/devices"), "the open to be on its way")
    tree.run("unmap", "b", "--force")
    path.release()
    daemon.wait_for_log("closed export b")
    assert Tree(lab, daemon).names("exports/b/claims") == []


def test_the_mounted_tree_serves_scripts_written_for_the_kernel(lab, mapped):
    prefix = lab.dir / "sys"
    prefix.mkdir()
    mount = lab.spawn(FARBLK, "mount", prefix, "--control", mapped.mapping.control, kind=Server)
    mount.wait_until_ready()
    script = f"""cd {prefix}/rtrs-client/s1
                 echo round-robin > mpath_policy; cat mpath_policy
                 echo {mapped.daemon.uris[1]} > add_path
                 for path in paths/*; do echo 1 > $path/reconnect; cat $path/state; done"""
    assert lab.run("sh", "-ec", script).output == "round-robin (RR: 0)\nconnected\nconnected\n"

    assert (prefix / PATH / "state").stat().st_mode & 0o777 == 0o444
    for attribute, value, code in [(f"{PATH}/state", "1", errno.EACCES),
                                   (f"{PATH}/disconnect", "0", errno.EINVAL),
                                   (f"{MAPPING}/unmap_device", "normal", errno.EBUSY),
                                   (f"{MAPPING}/remap_device", "1", errno.EALREADY),
                                   (f"{SESSION}/add_path", "127.0.0.1", errno.EPROTONOSUPPORT)]:
        with pytest.raises(OSError) as failure:
            (prefix / attribute).write_text(value + "\n")
        assert failure.value.errno == code, attribute

    mapped.mapping.restart()
    assert (prefix / MAPPING / "state").read_text() == "open\n"
    held = os.open(prefix / MAPPING / "state", os.O_RDONLY)  # Still open at the unmount.
    assert os.read(held, 2) + os.read(held, 100) == b"open\n"
    assert mount.stop() == 0
    with contextlib.suppress(OSError):
        os.close(held)
    assert os.listdir(prefix) == []


def test_subcommands_find_the_running_programs(lab):
    lab.env["FARBLK_RUNTIME_DIR"] = str(lab.dir / "run")
    assert "running" in lab.farblk("status", status=1).log
    daemon = lab.daemon("--export", f"a={lab.image()}", "--export", f"b={lab.image()}",
                        "--control", lab.dir / "run/farblkd.sock")
    first, second = (lab.spawn(FARBLK, "map", name, "--path", daemon.uri, "--session", f"s-{name}",
                               "--nbd", nbd_socket(lab), kind=Server).wait_until_ready()
                     for name in "ab")
    status = json.loads(lab.farblk("status", "--json").output)
    assert [(one["name"], one["claims"][0]["session"]) for one in status["exports"]] == [
        ("a", "s-a"), ("b", "s-b")]
    assert [one["address"] for one in status["mappings"]] == [first.uri, second.uri]
    assert len(status["sessions"]) == len(status["paths"]) == 4
    assert lab.farblk("get", "rtrs-client/s-b/state").output == "connected\n"
    assert "--control" in lab.farblk("get", f"{CONTROL}/map_device", status=1).log
    assert "a, b" in lab.farblk("unmap", "c", status=1).log

    first.kill()  # Its socket stays behind.
    lab.farblk("unmap", "b")
    assert second.wait() == 0


def test_status_aligns_its_tables_and_explains_problems(lab, mapped):
    mapped.daemon.kill()
    os.truncate(mapped.image, MIB // 2)
    mapped.daemon.start()
    wait_for(lambda: mapped.tree.get(f"{MAPPING}/status") == "blocked", "the block")
    problem, table = mapped.tree.run("status").output.split("\n\n")[:2]
    heading, row = table.splitlines()
    assert heading.index("STATUS") == row.index("blocked")
    assert heading.rindex("AT") == row.index("nbd+unix")
    assert "farblk resume" in " ".join(problem.split())
    mapped.tree.set(f"{MAPPING}/remap_device", "1", status=1)


def test_top_shows_the_load_on_both_ends(lab, mapped):
    load = lab.spawn(FARBLK, "bench", mapped.mapping.uri, "--seconds", 600, "--depth", 2)
    for program, kind in (mapped.daemon, "EXPORT"), (mapped.mapping, "MAPPING"):
        def frames():
            return Tree(lab, program).run("top", "--count", 2, "--interval", 0.1).output
        busy = rf"{kind} .*\ndisk +[1-9]\S* +\S+ [KM]iB/s +0 B/s +\S+ [um]s +<.*█"
        busy += r"(?s:.*)s1 .* [0-2]/16"
        wait_for(lambda: re.search(busy, frames()), "top to show the load")
    load.signal(signal.SIGINT)
    assert load.wait() == 0
    assert "IOPS" in load.output
