"""I/O goes on, and verifies, while RDMA paths are cut and daemons are killed."""
import contextlib

import pytest

from harness import KIB, MIB, Pending, read_at, wait_for
from rdma_rig import shell, start_kernel_server

BOTH_LINKS = pytest.mark.parametrize("scheme", ["rdma", "verbs"])
TIMING = ["--path-timeout", "3"]


def serve(lab, *schemes):
    image = lab.image()
    listeners = [word for scheme in schemes for word in ("--listen", f"{scheme}://0.0.0.0:0")]
    return image, lab.daemon("--export", f"disk={image},allow=any", *listeners)


def map_on_both(lab, fabric, scheme, port, export="disk"):
    paths = [link.uri(scheme, port) for link in fabric.links]
    return lab.map(export, paths, "--policy", "round-robin", *TIMING)


def cut_each_in_turn(fabric):
    for victim, survivor in fabric.links, reversed(fabric.links):
        victim.wait_for_traffic()
        victim.cut()
        survivor.wait_for_traffic(1200)  # More than fio writes without checking.
        fabric.heal()


@BOTH_LINKS
def test_two_paths_stand_in_for_each_other(lab, fabric, scheme):
    _, daemon = serve(lab, scheme)
    mapping = map_on_both(lab, fabric, scheme, daemon.port)
    job = lab.fio(mapping.uri, "churn", seconds=600)
    cut_each_in_turn(fabric)
    job.finish()
    assert mapping.log.count("is down") >= 2


@BOTH_LINKS
def test_tcp_stands_by_for_rdma(lab, fabric, scheme):
    _, daemon = serve(lab, scheme, "tcp")
    standby = daemon.uri_of("tcp").replace("0.0.0.0", "127.0.0.1") + "?standby"
    mapping = lab.map("disk", [fabric.first.uri(scheme, daemon.port), standby], *TIMING)
    job = lab.fio(mapping.uri, "churn", size="8m", seconds=600)
    fabric.first.wait_for_traffic()
    fabric.first.cut()
    disk = lab.connect(mapping.uri)
    disk.pwrite(b"over tcp" * 64, 32 * MIB)
    assert disk.pread(512, 32 * MIB) == b"over tcp" * 64
    fabric.heal()
    fabric.first.wait_for_traffic()
    job.finish()


def test_a_write_held_up_on_a_cut_path_never_lands(lab, fabric):
    """Soft-RoCE would deliver it once the link heals, had the path not been closed and fenced."""
    image, daemon = serve(lab, "rdma")
    paths = [fabric.first.uri("rdma", daemon.port), fabric.second.uri("rdma", daemon.port)]
    mapping = lab.map("disk", [paths[0], paths[1] + "&standby"], *TIMING)
    wait_for(lambda: mapping.log.count(" is up") >= 2, "both paths")
    disk, old, new = lab.connect(mapping.uri), b"old " * KIB, b"new " * KIB
    fabric.first.cut()
    Pending(disk, old, 0).wait()
    disk.pwrite(new, 0)
    disk.flush()
    fabric.heal()
    wait_for(lambda: mapping.log.count(" is up") >= 3, "the first path's return")
    assert disk.pread(len(new), 0) == new == read_at(image, 0, len(new))


@BOTH_LINKS
def test_a_killed_daemon_returns_on_its_port(lab, fabric, scheme):
    _, daemon = serve(lab, scheme)
    mapping = lab.map("disk", fabric.first.uri(scheme, daemon.port), *TIMING)
    job = lab.fio(mapping.uri, "churn", seconds=600)
    for _ in range(3):
        fabric.first.wait_for_traffic()
        daemon.restart()
    fabric.first.wait_for_traffic()
    job.finish()


def test_the_kernel_client_fails_over_between_paths_to_farblkd(lab, fabric, kernel_client):
    _, daemon = serve(lab, "rdma")
    device = kernel_client.map("disk", daemon.port, [link.kernel_path for link in fabric.links])
    kernel_client.set("mpath_policy", "round-robin")
    job = lab.fio(device, "churn", seconds=600)

    def reconnects(link):
        with contextlib.suppress(OSError):
            kernel_client.set(f"paths/ip:{link.client}@*/reconnect", "1")
            return True

    for victim, survivor in fabric.links, reversed(fabric.links):
        victim.wait_for_traffic()
        victim.cut()
        survivor.wait_for_traffic(1200)
        fabric.heal()
        wait_for(lambda: reconnects(victim), "the kernel to reconnect")
    job.finish()


def test_farblk_fails_over_between_paths_to_the_kernel_server(lab, fabric):
    start_kernel_server(lab, sess_queue_depth=64)
    mapping = map_on_both(lab, fabric, "rdma", 1234, "/dev/vda")
    job = lab.fio(mapping.uri, "churn", seconds=600)
    fabric.first.wait_for_traffic()
    fabric.first.cut()
    fabric.second.wait_for_traffic(1200)
    fabric.heal()
    fabric.first.wait_for_traffic()
    job.finish()


def test_a_listener_outlives_its_device(lab):
    shell("ip link add spare type dummy; ip address add 203.0.113.129/30 dev spare;"
          "ip link set spare up; rdma link add rxe_spare type rxe netdev spare")
    lab.defer(lambda: shell("rdma link delete rxe_spare; ip link delete spare"))
    daemon = lab.daemon("--export", f"disk={lab.image()},allow=any",
                        "--listen", "rdma://203.0.113.129:0")
    disk = lab.connect(lab.map("disk", daemon.uri, *TIMING).uri)
    disk.pwrite(b"kept" * 128, 0)
    shell("rdma link delete rxe_spare; rdma link add rxe_spare type rxe netdev spare")
    assert disk.pread(512, 0) == b"kept" * 128
