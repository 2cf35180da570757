"""Host names with two addresses."""
import socket
import urllib.request

import pytest

from harness import MIB, port_of

FIRST, SECOND = "127.0.0.2", "127.0.0.3"


@pytest.fixture
def with_hosts(lab):
    """A prefix for a program to which "twins" is FIRST and SECOND."""
    hosts, order = lab.path("hosts"), lab.path("order")
    hosts.write_text(f"{FIRST} twins\n{SECOND} twins\n{FIRST} half\n192.0.2.77 half\n")
    order.write_text("multi on\n")
    return ["env", f"RESOLV_HOST_CONF={order}", "unshare", "--map-root-user", "--mount", "sh", "-c",
            f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"]


@pytest.mark.parametrize("silence", ["never_accepts", "never_answers"])
@pytest.mark.parametrize("silent, live", [(FIRST, SECOND), (SECOND, FIRST)])
def test_a_client_gets_past_a_silent_address(lab, with_hosts, silence, silent, live):
    daemon = lab.daemon("--export", f"disk={lab.image(MIB)}", "--listen", f"tcp://{live}:0")
    with socket.create_server((silent, daemon.port), backlog=0), socket.socket() as filler:
        if silence == "never_accepts":  # With a full backlog, the kernel drops what comes next.
            filler.connect((silent, daemon.port))
        mapping = lab.map("disk", f"tcp://twins:{daemon.port}", "--connect-timeout", "1",
                          prefix=with_hosts)
        disk = lab.connect(mapping.uri)
        daemon.restart()
        assert disk.pread(1, 0) == b"\0"


def test_every_listener_is_on_both_addresses(lab, with_hosts):
    daemon = lab.daemon("--export", f"disk={lab.image(MIB)}", "--listen", "tcp://twins:0",
                        "--listen", "nbd://twins:0", "--metrics", "twins:0", prefix=with_hosts)
    mapping = lab.map("disk", daemon.uri, "--nbd", "nbd://twins:0", prefix=with_hosts)
    metrics = daemon.wait_for_log(r"metrics are at http://[\d.]+:(\d+)")[1]
    assert [uri.partition(":")[0] for uri in daemon.uris] == ["tcp", "nbd", "tcp", "nbd"]
    for host in FIRST, SECOND:
        assert "disk" in lab.farblk("list", f"tcp://{host}:{daemon.port}").output
        for port in port_of(daemon.uri_of("nbd")), mapping.port:
            assert lab.connect(f"nbd://{host}:{port}").get_size() == MIB
        with urllib.request.urlopen(f"http://{host}:{metrics}/metrics") as page:
            assert b'farblk_export_problem{export="disk"} 0' in page.read()


def test_an_address_that_the_machine_lacks_is_named(lab, with_hosts):
    daemon = lab.daemon("--listen", "tcp://half:0", prefix=with_hosts)
    assert daemon.uris == [f"tcp://{FIRST}:{daemon.port}"]
    assert "leaving out one address of half" in daemon.log and "192.0.2.77" in daemon.log
