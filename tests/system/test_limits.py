"""What a limit must leave alone. The rates themselves are checked on a simulated clock."""
import nbd
import pytest

from daemon_tools import NBD, ask, get, put, scrape
from harness import FARBLK, LISTEN, MIB, Pending, Server, wait_for
from proxy import Proxy


@pytest.fixture
def daemon(lab):
    """After its first request, "limited" lets none through for an hour."""
    server = lab.daemon("--listen", LISTEN, "--listen", NBD, "--metrics", "127.0.0.1:0",
                        "--slow-request", "0.1", "--export", f"free={lab.image()}")
    ask(lab, server, "export add", "limited", lab.image(), "bps=1")
    lab.connect(server.uri_of("nbd") + "/limited").pread(3600, 0)
    return server


def wait_for_delay(daemon, times=1):
    wait_for(lambda: daemon.log.count("is waiting for the limit") >= times, "a delayed request")


def test_one_limit_holds_for_all_clients_and_changes_live(lab, daemon):
    direct = lab.connect(daemon.uri_of("nbd") + "/limited")
    read = direct.aio_pread(nbd.Buffer(512), 0)
    write = Pending(lab.connect(lab.map("limited", daemon.uri).uri), b"x")
    wait_for_delay(daemon, 2)
    assert not write.is_answered()
    ask(lab, daemon, "export set", "limited", "bps=0")
    write.wait()
    wait_for(lambda: direct.poll(0) >= 0 and direct.aio_command_completed(read), "the read")
    metrics = scrape(daemon)
    assert metrics['farblk_limit_delayed_requests_total{export="limited"}'] == "2"
    assert float(metrics['farblk_limit_wait_seconds_total{export="limited"}']) >= 0.2
    assert metrics['farblk_limit_wait_seconds_total{export="free"}'] == "0"


def test_a_reload_changes_a_limit_under_its_clients(lab):
    config = lab.path("config")
    text = f"listen = {NBD}\nslow-request = 0.1\n[export.a]\npath = {lab.image()}\n"
    config.write_text(text + "bps = 1\n")
    daemon = lab.daemon("--config", config)
    disk = lab.connect(daemon.uri)
    disk.pread(3600, 0)
    write = Pending(disk, b"x")
    wait_for_delay(daemon)
    config.write_text(text + "iops = 100\n")
    put(lab, daemon, "reload", "1")
    write.wait()


def test_it_holds_up_no_other_export_of_the_session_even_in_a_failover(lab, daemon):
    proxy = Proxy(lab, daemon.uri)
    agent = lab.spawn(FARBLK, "agent", "--control", lab.path("control"), kind=Server)
    agent.wait_until_ready()
    uris = {name: f"nbd+unix:///?socket={lab.dir}/{name}" for name in ("limited", "free")}
    for name, uri in uris.items():
        put(lab, agent, "rnbd-client/ctl/map_device", f"sessname=both path={proxy.uri} "
            f"path={daemon.uri}?standby device_path={name} nbd={uri}")
    agent.wait_for_path(daemon.uri)
    # Together, they ask for all the slots and buffers that they can get.
    hogs = [lab.connect(uris["limited"]) for _ in range(5)]
    for hog in hogs:
        for _ in range(4):
            hog.aio_pread(nbd.Buffer(4 * MIB), 0)
    wait_for_delay(daemon)

    free = lab.connect(uris["free"])
    free.pwrite(b"x" * 8 * MIB, 0)
    assert "is down" not in agent.log
    proxy.hold()
    write = Pending(free, b"behind the fence")
    proxy.cut()
    write.wait()
    assert get(lab, daemon, "exports/limited/stats/read_requests") == "1"
    ask(lab, daemon, "export set", "limited", "bps=0")
    for hog in hogs:
        while hog.aio_in_flight():
            hog.poll(-1)
    assert get(lab, agent, "rnbd-client/ctl/devices/limited@both/rnbd/stats/errors") == "0"


def test_neither_a_successor_nor_a_freeze_nor_a_stop_waits_for_the_limit(lab, daemon):
    mapping = lab.map("limited", daemon.uri)
    abandoned = Pending(lab.connect(mapping.uri), b"never")
    wait_for_delay(daemon)
    disk = lab.connect(mapping.restart().uri)
    del abandoned

    write = Pending(disk, b"x", 100)
    wait_for_delay(daemon, 2)
    ask(lab, daemon, "freeze", "limited", "--", "true")
    write.wait()

    direct = lab.connect(daemon.uri_of("nbd") + "/limited")
    data = nbd.Buffer(5)
    read = direct.aio_pread(data, 0)
    wait_for_delay(daemon, 3)
    assert daemon.stop() == 0
    wait_for(lambda: direct.poll(0) >= 0 and direct.aio_command_completed(read), "the read")
    assert data.to_bytearray() == bytes(5)
