"""The farblk program: how a mapping starts and ends, its files, and the smaller subcommands."""
import errno
import json
import re
import signal
import socket
from pathlib import Path

import pytest

from harness import FARBLK, FARBLKD, KIB, MIB, SOURCE, Server, error_of, read_at, wait_for
from proxy import Proxy
from tls_files import key_file

BLOCK = b"data" * KIB


def evidence_of(mapping):
    return list(Path(mapping.control).parent.glob("*.evidence"))


def status_of(lab, mapping):
    report = lab.farblk("status", "--json", "--control", mapping.control, status=None)
    return report.status == 0 and json.loads(report.output)["mappings"][0]["status"]


def unmap(lab, mapping, *arguments, status=0):
    return lab.farblk("unmap", "disk", "--control", mapping.control, *arguments, status=status).log


@pytest.fixture
def daemon(lab):
    return lab.daemon("--export", f"disk={lab.image(MIB, 'disk.img')}")


def test_unmap_needs_force_while_a_client_is_connected(lab, daemon):
    mapping = lab.map("disk", daemon.uri)
    disk = lab.connect(mapping.uri)
    assert "--force" in unmap(lab, mapping, status=1)
    disk.pwrite(BLOCK, 0)
    unmap(lab, mapping, "--force")
    assert mapping.wait() == 0
    assert error_of(disk.flush) != 0
    assert list(Path(mapping.control).parent.iterdir()) == []


def test_unmap_needs_force_to_give_up_unflushed_writes(lab, daemon):
    mapping = lab.map("disk", daemon.uri)
    lab.connect(mapping.uri).pwrite(BLOCK, 0)
    daemon.kill()
    wait_for(lambda: status_of(lab, mapping) == "waiting", "the outage")
    assert "unflushed" in unmap(lab, mapping, status=1)
    daemon.start()
    wait_for(lambda: status_of(lab, mapping) == "open", "the outage's end")
    unmap(lab, mapping)
    assert mapping.wait() == 0


def test_sigterm_in_an_outage_succeeds_with_nothing_to_flush(lab, daemon):
    mapping = lab.map("disk", daemon.uri)
    daemon.kill()
    assert mapping.stop() == 0


@pytest.mark.parametrize("in_use", [False, True])
def test_sigterm_keeps_the_evidence_and_the_claim_only_for_a_disk_in_use(lab, daemon, in_use):
    mapping = lab.map("disk", daemon.uri)
    disk = lab.connect(mapping.uri)
    disk.pwrite(BLOCK, 0)
    if not in_use:
        disk.shutdown()
    assert mapping.stop() == 0
    assert len(evidence_of(mapping)) == in_use
    other = lab.map("disk", daemon.uri, wait=False)
    wait_for(lambda: other.uris or not other.running, "an answer")
    assert other.running != in_use


def test_a_failed_first_start_leaves_nothing_behind(lab, daemon):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = ["--nbd", f"nbd://127.0.0.1:{taken.getsockname()[1]}"]
        for export, arguments in ("nonesuch", []), ("disk", busy):
            mapping = lab.map(export, daemon.uri, *arguments, wait=False)
            assert mapping.wait() == 1
            assert list(Path(mapping.control).parent.iterdir()) == []


@pytest.mark.parametrize("reason", ["flag", "evidence"])
def test_a_start_waits_for_the_server(lab, daemon, reason):
    if reason == "evidence":
        mapping = lab.map("disk", daemon.uri)
        mapping.kill()
        daemon.kill()
        mapping.start(wait=False)
    else:
        daemon.kill()
        mapping = lab.map("disk", daemon.uri, "--wait", wait=False)
    mapping.wait_for_log("still trying")
    assert (status_of(lab, mapping), mapping.output) == ("starting", "")
    daemon.start()
    lab.connect(mapping.wait_until_ready().uri).pwrite(BLOCK, 0)


def test_a_restart_past_the_outage_limit_fails_io_until_the_server_is_back(lab, daemon):
    mapping = lab.map("disk", daemon.uri, "--outage-limit", "0.2")
    mapping.kill()
    daemon.kill()
    disk = lab.connect(mapping.start().uri)
    assert error_of(disk.pread, 512, 0) == errno.EIO
    daemon.start()
    wait_for(lambda: error_of(disk.pread, 512, 0) == 0, "I/O to work")


def test_restarting_is_no_way_around_a_block(lab, daemon):
    mapping = lab.map("disk", daemon.uri)
    daemon.kill()
    lab.image(MIB, "other").rename(lab.dir / "disk.img")
    daemon.start()
    wait_for(lambda: status_of(lab, mapping) == "blocked", "the block")
    mapping.stop()
    assert status_of(lab, mapping.start()) == "blocked"
    unmap(lab, mapping)
    assert mapping.wait() == 0
    assert status_of(lab, mapping.start()) == "open"


def test_a_second_copy_leaves_the_first_alone(lab, daemon):
    mapping = lab.map("disk", daemon.uri)
    before = evidence_of(mapping)[0].read_bytes()
    assert str(mapping.pid) in lab.run(*mapping.argv, status=1).log
    assert evidence_of(mapping)[0].read_bytes() == before
    lab.connect(mapping.uri).pwrite(BLOCK, 0)
    assert status_of(lab, mapping) == "open"


def test_systemd_hears_of_readiness_only_once_the_disk_is_served(lab, daemon):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(lab.dir / "notify"))
        manager.settimeout(60)
        path = Proxy(lab, daemon.uri)
        path.cut()
        env = dict(lab.env, NOTIFY_SOCKET=str(lab.dir / "notify"), WATCHDOG_USEC="400000")
        mapping = lab.map("disk", path.uri, "--wait", wait=False, env=env)

        def hear_until(message):
            return list(iter(lambda: manager.recv(1000).decode(), message))

        assert hear_until("WATCHDOG=1") == ["STATUS=disk: starting"]
        path.heal()
        hear_until("READY=1")
        assert mapping.uris
        hear_until("STATUS=disk: open")

        mapping.kill()
        daemon.kill()
        lab.image(MIB, "other").rename(lab.dir / "disk.img")
        daemon.start()
        mapping.start()
        assert "READY=1" not in hear_until("STATUS=disk: blocked")
        lab.farblk("resume", "disk", "--control", mapping.control)
        hear_until("READY=1")
        mapping.signal(signal.SIGTERM)
        hear_until("STOPPING=1")


def test_a_mapping_file_is_read_and_flags_override_it(lab, daemon):
    file = lab.dir / "vm.conf"
    file.write_text(f"\ufeffExport = disk\r\npath = {daemon.uri} # first\r\ndevice = auto\r\n"
                    "READ_ONLY = on\r\noutage-limit = forever\r\nname = 'my disk'")
    mapping = lab.spawn(FARBLK, "map", "--config", file, "--nbd", "nbd://127.0.0.1:0",
                        "--control", lab.dir / "control", kind=Server).wait_until_ready()
    assert lab.connect(mapping.uri).is_read_only()
    lab.farblk("unmap", "my disk", "--force", "--control", mapping.control)

    for text, complaint in [("\npolcy = rr", "vm.conf:2: .*'polcy'.*'policy'"),
                            ("policy = fast", "vm.conf:1: policy: .*'fast'"),
                            ("[map]", "vm.conf:1: "), ("export = disk", "vm.conf: .*path")]:
        file.write_text(text)
        assert re.search(complaint, lab.farblk("map", "--config", file, status=1).log)


def test_list_shows_the_exports(lab):
    daemon = lab.daemon("--export", f"a={lab.image(MIB)},ro",
                        "--export", f"bé={lab.image(1000001)}")
    assert json.loads(lab.farblk("list", daemon.uri, "--json").output) == {"exports": [
        {"name": "a", "size": MIB, "read_only": True, "shared": False},
        {"name": "bé", "size": 1000001, "read_only": False, "shared": False}]}
    assert lab.farblk("list", daemon.uri).output.splitlines() == [
        "EXPORT       SIZE  ACCESS",
        "a           1 MiB  read-only",
        "bé      976.6 KiB  read-write"]


@pytest.mark.parametrize("scheme", ["tcp", "nbd"])
def test_bench_counts_what_the_server_counts(lab, scheme):
    daemon = lab.daemon("--export", f"disk={lab.image(MIB)},shared", "--listen",
                        f"{scheme}://127.0.0.1:0")
    report = json.loads(lab.farblk(
        "bench", "disk", "--path", daemon.uri, "--rw", "randwrite", "--destroy-data", "--bs", "8K",
        "--depth", 4, "--sessions", 3, "--flush-every", 4, "--seconds", 0.3, "--json").output)
    written = lab.farblk("get", "exports/disk/stats/write_bytes", "--control", daemon.control)
    assert int(written.output) == report["requests"] * 8 * KIB
    assert 0 <= report["requests"] // 4 - report["flushes"] < 3
    assert report["iops"] == pytest.approx(report["requests"] / report["seconds"])
    assert report["bytes_per_second"] == pytest.approx(report["iops"] * 8 * KIB)
    latency = report["latency_us"]
    assert 0 < latency["p50"] <= latency["p99"] <= latency["max"]


def test_bench_writes_nothing_unless_told_to_and_reads_beside_a_writer(lab, daemon):
    bench = ["bench", "disk", "--path", daemon.uri]
    assert "--destroy-data" in lab.farblk(*bench, "--rw", "write", status=2).log
    assert "smaller" in lab.farblk(*bench, "--bs", "2M", status=1).log
    lab.map("disk", daemon.uri)
    reading = lab.spawn(FARBLK, *bench, "--seconds", 600, "--depth", 1, "--progress")
    reading.wait_for_log(r"of 600 s: \S+ IOPS")
    assert reading.stop() == 0
    assert read_at(lab.dir / "disk.img", 0, MIB) == bytes(MIB)


def test_bench_reports_no_figures_for_a_run_that_failed(lab, daemon):
    path = Proxy(lab, daemon.uri)
    bench = lab.spawn(FARBLK, "bench", "disk", "--path", path.uri, "--seconds", 600,
                      "--outage-limit", 0.2)
    path.wait_for_traffic(16 * KIB)
    path.cut()
    assert (bench.wait(), bench.output) == (1, "")


def test_every_command_that_connects_takes_keys_and_checksums(lab):
    keys = ["--psk-file", key_file(lab, "alice")]
    daemon = lab.daemon("--export", f"disk={lab.image(MIB)}", *keys,
                        "--listen", "tls://127.0.0.1:0")
    uri, options = daemon.uri.replace("//", "//alice@"), [*keys, "--checksum"]
    assert "disk" in lab.farblk("list", uri, *options).output
    assert "IOPS" in lab.farblk("bench", "disk", "--path", uri, "--seconds", 0.1, *options).output
    assert "--psk-file" in lab.farblk("list", uri, status=1).log

    agent = lab.spawn(FARBLK, "agent", *options, kind=Server).wait_until_ready()
    lab.farblk("set", "--control", agent.uri, "rnbd-client/ctl/map_device", "sessname=s",
               f"path={uri}", "device_path=disk", "nbd=nbd://127.0.0.1:0")
    assert lab.connect(agent.uris[1]).pread(512, 0) == bytes(512)


def test_doctor_gives_a_fix_for_each_thing_that_it_misses(lab):
    limited = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"]
    report = lab.run("unshare", "--map-root-user", *limited, FARBLK, "doctor").output
    assert re.search(r"^ok +io_uring", report, re.M)
    assert re.search(r"warning +locked memory +the limit is 64 KiB.*\n +fix: .*MEMLOCK", report)
    assert "RDMA" in report and "nbd module" in report
    assert report.count("warning") == report.count("fix: ")


def test_doctor_tries_each_path_and_touches_no_disk(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    report = lab.farblk("doctor", "--path", daemon.uri, "--seconds", "0.1").output
    assert re.search(r"^ok +load +[\d.]+ \w+/s", report, re.M) and "opened" not in daemon.log
    daemon.stop()
    report = lab.farblk("doctor", "--path", daemon.uri, "--path", daemon.uri + "?tos=1",
                        status=1).output
    assert re.search(r"^ok +resolve.*\nFAILED +connect .*refused.*\n +fix: ", report, re.M)
    assert re.search(r"^FAILED +resolve .*'tos' is not an option", report, re.M)


def test_the_manual_has_every_command_and_option(lab):
    manual = (SOURCE / "man/farblk.8").read_text()

    def commands_in(*group):
        return re.findall(r"^  (\w+) ", lab.farblk(*group, "--help").output, re.M)

    groups = "export", "snapshot"
    commands = [[name] for name in commands_in() if name not in groups]
    commands += [[group, name] for group in groups for name in commands_in(group)]
    assert ["map"] in commands and ["snapshot", "create"] in commands
    for command in commands:
        assert f"Cm {' '.join(command)}" in manual
        usage = lab.farblk(*command, "--help").output
        options = re.findall(r"^  (?:-\w \[ )?-(-[\w-]+)", usage, re.M)
        assert options and [option for option in options if f"Fl {option}" not in manual] == []


def test_bash_completes_commands_options_mappings_and_attributes(lab, daemon):
    def complete(line, program=FARBLK):
        script = (f"source {SOURCE}/packaging/completion.bash; COMP_LINE=$1; COMP_POINT=${{#1}}; "
                  f'_farblk {program}; echo "${{COMPREPLY[@]}}"')
        return lab.run("bash", "-c", script, "-", f"{program.name} {line}").output.split()

    control = "--control " + lab.map("disk", daemon.uri, "--session", "s1").control
    assert complete("st") == ["status"]
    assert complete("snapshot ") == ["create", "delete", "rollback", "diff", "list"]
    assert complete("export add --pre") == ["--preallocate"]
    assert complete("export set disk io") == ["iops="]
    for line in ("export set", "export remove", "export move", "export resize", "export rename",
                 "snapshot create", "snapshot rollback", "snapshot diff", "freeze",
                 "export add a b --from"):
        assert complete(f"{line} d") == ["disk"]
    assert complete("map --outa") == ["--outage-limit"]
    assert complete("--queue", FARBLKD) == ["--queue-depth"]
    assert complete("map --policy min-l") == ["min-latency"]
    assert complete(f"unmap {control} ") == complete(f"status {control} ") == ["disk"]
    assert complete(f"get {control} rt") == ["rtrs-client/"]
    assert complete(f"set {control} rtrs-client/s1/mp") == ["rtrs-client/s1/mpath_policy"]
    # Bash replaces only what follows the last colon.
    assert complete(f"get {control} rtrs-client/s1/paths/ip:127.0.0.1@ip:127.0.0.1/ur") == [
        "127.0.0.1/uri"]
