"""farblkd as a service: systemd's protocols, its listeners, its tree and its metrics."""
import os
import re
import signal
import socket

import pytest

from daemon_tools import NBD, error_of, get, put, scrape, serve
from harness import PATIENCE, port_of, wait_for

# The only addresses in it are those that the scenario adds, and nothing leads out of it.
OWN_NETWORK = ["unshare", "--net", "--map-root-user", "sh", "-c"]


def test_systemd_is_told_of_each_stage(lab):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(lab.dir / "notify"))
        manager.settimeout(PATIENCE)

        def expect(word):
            while word not in manager.recv(4096).decode():
                pass

        env = dict(lab.env, NOTIFY_SOCKET=str(lab.dir / "notify"), WATCHDOG_USEC="400000")
        daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", NBD, env=env, wait=False)
        expect("READY=1")
        disk = lab.connect(daemon.uri)
        expect("NBD clients: 1")
        expect("WATCHDOG=1")
        daemon.signal(signal.SIGHUP)
        expect("RELOADING=1")
        expect("READY=1")
        disk.flush()
        daemon.signal(signal.SIGTERM)
        expect("STOPPING=1")
    assert daemon.wait() == 0


@pytest.mark.parametrize("scheme, named", [("tcp", False), ("nbd", False), ("nbd", True)])
def test_socket_activation(lab, scheme, named):
    config = lab.path("config")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uri = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        config.write_text("" if named else f"listen = {uri}\n")
        script = f'LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES={"nbd" if named else "x"} exec "$@"'
        daemon = lab.daemon("--config", config, "--export", f"disk={lab.image()}",
                            prefix=["bash", "-c", f"{script} 3<&{listener.fileno()}", "-"],
                            pass_fds=[listener.fileno()])
    assert daemon.uris == [uri]
    lab.connect(uri if scheme == "nbd" else lab.map("disk", uri).uri).flush()


def test_a_second_copy_leaves_the_first_alone(lab):
    socket_uri = f"nbd+unix:///?socket={lab.dir}/nbd"
    first = lab.daemon("--export", f"disk={lab.image()}", "--listen", socket_uri)
    for clash in ["--control", first.control], ["--listen", socket_uri]:
        second = lab.daemon("--export", f"disk={lab.image()}", *clash, wait=False)
        assert second.wait() == 1 and "in use" in second.log
    for _ in "before", "after kill -9":
        assert get(lab, first, "parameters/listen") == socket_uri
        lab.run("nbdinfo", first.uri)
        first.restart()


def test_every_printed_uri_works_in_nbdinfo(lab):
    names = ["plain", "with space/and?more"]
    daemon = lab.daemon(*(f"--export={name}={lab.image()}" for name in names), "--listen", NBD,
                        "--listen", f"nbd+unix:///?socket={lab.dir}/nbd")
    for uri, name in zip(daemon.uris, names * 2, strict=True):
        assert f'export="{name}"' in lab.run("nbdinfo", uri).output


def test_the_default_listener_is_on_loopback(lab):
    config = lab.path("config")
    config.touch()
    daemon = lab.daemon("--config", config, "--export", f"disk={lab.image()}",
                        prefix=[*OWN_NETWORK, 'ip link set lo up && exec "$@"', "-"])
    assert daemon.uris == ["tcp://127.0.0.1:1234"] and "warning" not in daemon.log


def test_ipv6_literals_and_ipv4_through_an_ipv6_socket(lab):
    daemon = lab.daemon("--export", f"six={lab.image()},allow=::1",
                        "--export", f"four={lab.image()},allow=127.0.0.0/8",
                        "--listen", "nbd://[::]", "--listen", "tcp://[::1]",
                        prefix=[*OWN_NETWORK, 'ip link set lo up && exec "$@"', "-"])
    assert daemon.uris == ["nbd://[::]:10809/six", "nbd://[::]:10809/four", "tcp://[::1]:1234"]
    inside = ["nsenter", "--target", daemon.pid, "--net", "--user", "--preserve-credentials"]
    for host, name, status in [("[::1]", "six", 0), ("[::1]", "four", 1),
                               ("127.0.0.1", "four", 0), ("127.0.0.1", "six", 1)]:
        lab.run(*inside, "nbdinfo", f"nbd://{host}/{name}", status=status)
    lab.map("six", daemon.uri_of("tcp"), prefix=inside)


def test_the_tree_shows_and_closes_a_session(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "tcp://127.0.0.1:0")
    disk = lab.connect(lab.map("disk", daemon.uri, "--session", "s1").uri)
    disk.pwrite(b"x" * 4096, 0)
    path = "rtrs-server/s1/paths/ip:127.0.0.1@ip:127.0.0.1"
    use = "rnbd-server/ctl/devices/disk/sessions/s1"
    assert get(lab, daemon, "rtrs-server/s1/hostname") == os.uname().nodename
    assert re.fullmatch(r"\d+ \d+ [1-9]\d* \d{4,}", get(lab, daemon, f"{path}/stats/rdma"))
    assert get(lab, daemon, f"{use}/access_mode") == "rw"
    assert get(lab, daemon, "exports/disk/claims/s1/state") == "attached"
    assert get(lab, daemon, "exports/disk/stats/write_bytes") == "4096"
    put(lab, daemon, "exports/disk/stats/reset_all", "1")
    assert get(lab, daemon, "exports/disk/stats/write_bytes") == "0"
    put(lab, daemon, f"{path}/disconnect", "1")
    assert disk.pread(1, 0) == b"x"
    put(lab, daemon, f"{use}/force_close", "1")
    assert error_of(disk.pread, 1, 0)


def test_metrics_count_what_was_done(lab):
    daemon, uri = serve(lab, "direct", lab.image(), "--metrics", "127.0.0.1:0")
    disk = lab.connect(uri)
    for _ in range(3):
        disk.pwrite(b"x" * 1000, 0)
    disk.shutdown()
    wait_for(lambda: scrape(daemon)["farblk_nbd_clients"] == "0", "the client to leave")
    metrics, labels = scrape(daemon), 'export="disk",op="write"'
    assert metrics[f"farblk_requests_total{{{labels}}}"] == "3"
    assert metrics[f"farblk_request_bytes_total{{{labels}}}"] == "3000"
    assert metrics[f'farblk_request_duration_seconds_bucket{{{labels},le="+Inf"}}'] == "3"
    assert daemon.stop() == 0


def test_a_metrics_port_in_use_is_named(lab):
    port = port_of(lab.daemon("--listen", NBD).uri)
    daemon = lab.daemon("--metrics", f"127.0.0.1:{port}", wait=False)
    assert daemon.wait() == 1 and "metrics" in daemon.log and "in use" in daemon.log


def test_hostile_names_stay_text(lab):
    name = 'a"b/c\\d\x1b[2J\nerror: forged'
    daemon = lab.daemon("--export", f"{name}={lab.image()}", "--metrics", "127.0.0.1:0")
    rename = (f"import os, socket, sys; socket.sethostname({name!r}); "
              "os.execv(sys.argv[1], sys.argv[1:])")
    lab.map(name, daemon.uri, "--session", "s1",
            prefix=["unshare", "--uts", "--map-root-user", "/usr/bin/python3", "-c", rename])
    shown = [lab.farblk(*command, "--control", daemon.control).output
             for command in (["tree"], ["status"], ["status", "--json"])]
    for text in *shown, daemon.log, "\n".join(scrape(daemon)):
        assert "forged" in text and "\x1b" not in text and "\nerror: forged" not in text
    assert any('hostname="a\\"b/c' in key for key in scrape(daemon))
    assert get(lab, daemon, 'exports/a"b!c\\d\\x1b[2J\\x0aerror: forged/read_only') == "0"
