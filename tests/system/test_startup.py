"""Starting after a crash, beside a running copy, and on IPv6."""
import pytest

from harness import MIB


@pytest.fixture
def programs(lab):
    daemon = lab.daemon("--export", f"disk={lab.image(MIB)}", "--listen", "tcp://127.0.0.1:0",
                        "--listen", f"nbd+unix:///?socket={lab.dir}/direct")
    return {"daemon": daemon, "mapping": lab.map("disk", daemon.uri_of("tcp"))}


def expect_service(lab, programs):
    for program in programs.values():
        assert lab.connect(program.uri_of("nbd+unix")).pread(512, 0) == bytes(512)
        assert "disk" in lab.farblk("status", "--control", program.control).output


@pytest.mark.parametrize("which", ["daemon", "mapping"])
def test_leftover_sockets_are_reclaimed_after_kill_9(lab, programs, which):
    programs[which].restart()
    expect_service(lab, programs)


@pytest.mark.parametrize("which", ["daemon", "mapping"])
def test_a_second_copy_fails_and_leaves_the_first_alone(lab, programs, which):
    assert "error:" in lab.run(*programs[which].argv, status=1).log
    expect_service(lab, programs)


def test_ipv6_literals_work_and_so_does_every_printed_uri(lab):
    daemon = lab.daemon("--export", f"disk={lab.image(MIB)}", "--listen", "tcp://[::1]:0",
                        "--listen", "nbd://[::1]:0", "--listen", "nbd://127.0.0.1:0",
                        "--listen", f"nbd+unix:///?socket={lab.dir}/with%20space")
    mapping = lab.map("disk", daemon.uri_of("tcp"), "--nbd", "nbd://[::1]:0")
    uris = [uri for uri in daemon.uris + mapping.uris if uri.startswith("nbd")]
    assert len(uris) == 4
    for uri in uris:
        assert lab.run("nbdinfo", "--size", uri).output == f"{MIB}\n"
