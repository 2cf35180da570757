"""Two farblk ends over Soft-RoCE, on rdma:// and on verbs://."""
import os
import re
import resource
import socket

import pytest

from harness import FARBLKD, KIB, MIB, PATIENCE, read_at, wait_for
from rdma_rig import ADDRESS, PATIENT, check_filesystem, exercise_filesystem, run_gtest, shell
from test_queues import Queues

BOTH_LINKS = pytest.mark.parametrize("scheme", ["rdma", "verbs"])
# Root is exempt from the locked-memory limit unless it gives that up.
UNPRIVILEGED = ["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]


def serve(lab, listen, *arguments):
    image = lab.image()
    return image, lab.daemon("--listen", listen, "--export", f"disk={image},allow=any", *arguments)


def check_round_trip(lab, image, mapping):
    disk, data = lab.connect(mapping.uri), os.urandom(300 * KIB)
    disk.pwrite(data, 512)
    disk.flush()
    assert disk.pread(len(data), 512) == data == read_at(image, 512, len(data))


def test_links_keep_their_contract(lab):
    run_gtest(lab, "rdma_test", "Links/*")


def test_a_filesystem_works_through_nbd_client(lab):
    image, daemon = serve(lab, f"rdma://{ADDRESS}:0")
    socket = lab.path("nbd")
    lab.map("disk", daemon.uri, "--nbd", f"nbd+unix:///?socket={socket}", *PATIENT)
    shell("modprobe nbd")
    lab.run("nbd-client", "-unix", socket, "/dev/nbd0", "-name", "disk")
    try:
        kept = exercise_filesystem(lab, "/dev/nbd0")
    finally:
        lab.run("nbd-client", "-d", "/dev/nbd0")
    check_filesystem(lab, image, *kept)


@BOTH_LINKS
def test_checksums_pass(lab, scheme):
    image, daemon = serve(lab, f"{scheme}://{ADDRESS}:0")
    mapping = lab.map("disk", daemon.uri, "--checksum", *PATIENT)
    check_round_trip(lab, image, mapping)
    assert "checksum" not in mapping.log + daemon.log


@BOTH_LINKS
def test_queues_join_and_carry_data(lab, scheme):
    image, daemon = serve(lab, f"{scheme}://{ADDRESS}:0")
    queues = Queues(lab, daemon.uri, *PATIENT, count=2)
    disks, blocks = queues.connect(), [os.urandom(300 * KIB) for _ in range(2)]
    for index, disk in enumerate(disks):
        disk.pwrite(blocks[index], index * MIB)
    disks[0].flush()
    for index, disk in enumerate(reversed(disks)):
        assert disk.pread(300 * KIB, index * MIB) == blocks[index]
        assert read_at(image, index * MIB, 300 * KIB) == blocks[index]
    assert queues.each("requests") == ["4", "3"] and queues.each("joined") == ["1", "1"]


@BOTH_LINKS
def test_ipv6(lab, scheme):
    shell("ip address replace 2001:db8::1/64 dev net0 nodad")
    image, daemon = serve(lab, f"{scheme}://[2001:db8::1]:0")
    check_round_trip(lab, image, lab.map("disk", daemon.uri, *PATIENT))


def test_the_kernels_path_forms(lab):
    """Linux routes by GID only on InfiniBand, so here gid: gets as far as a clear error."""
    image, daemon = serve(lab, "rdma://[::]:1234", "--listen", "gid:::")
    check_round_trip(lab, image, lab.map("disk", f"ip:{ADDRESS}@ip:{ADDRESS}", *PATIENT))
    gid = f"gid:::ffff:{ADDRESS}"
    for path in gid, f"{gid}@{gid}":
        assert "no RDMA device has a route" in lab.farblk("list", path, status=1).log


def test_verbs_takes_a_choice_of_port_and_lists_the_valid_ones(lab):
    image, daemon = serve(lab, f"verbs://{ADDRESS}:0?dev=rxe0&port=1")
    wrong = lab.farblk("list", daemon.uri + "?dev=rxe0&gid=99", status=1).log
    choice = re.search(rf"(dev=rxe0&port=1&gid=\d+) \({ADDRESS}\)", wrong)
    assert choice, wrong
    check_round_trip(lab, image, lab.map("disk", f"{daemon.uri}?{choice[1]}", *PATIENT))
    assert "dev=rxe1" in failed_daemon(lab, f"verbs://{ADDRESS}:0?dev=mlx5_9")


def failed_daemon(lab, listen, prefix=(), **popen):
    return lab.run(*prefix, FARBLKD, "--listen", listen, "--export", f"disk={lab.image()}",
                   "--control", lab.path("control"), "--state-dir", lab.path("state"),
                   status=1, **popen).log


def test_bad_addresses_get_a_clear_message(lab):
    _, daemon = serve(lab, f"rdma://{ADDRESS}:0")
    assert "already in use" in failed_daemon(lab, daemon.uri)
    assert "rdma link" in failed_daemon(lab, "rdma://192.0.2.99:0")
    assert "check that the server runs" in lab.farblk("list", f"rdma://{ADDRESS}:9", status=1).log
    unknown = lab.map("other", daemon.uri, wait=False)
    assert unknown.wait() == 1 and "other" in unknown.log


def test_a_low_locked_memory_limit_is_explained(lab):
    def lower():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (2 * MIB, 2 * MIB))

    explained = re.compile(r"limit is 2(\.0)? MiB and at least [\d.]+ MiB is needed.*ulimit -l")
    listen = f"rdma://{ADDRESS}:0"
    assert explained.search(failed_daemon(lab, listen, UNPRIVILEGED, preexec_fn=lower))
    _, daemon = serve(lab, listen)
    mapping = lab.map("disk", daemon.uri, wait=False, prefix=UNPRIVILEGED, preexec_fn=lower)
    assert mapping.wait() == 1 and explained.search(mapping.log)


def test_a_misbehaving_client_disturbs_nobody(lab):
    scratch, sealed = lab.image(MIB), lab.image(MIB)
    _, daemon = serve(lab, f"rdma://{ADDRESS}:0",
                      "--export", f"scratch={scratch},shared,allow=local",
                      "--export", f"sealed={sealed},ro,allow=local", "--queue-depth", "16")
    mapping = lab.map("disk", daemon.uri, *PATIENT)
    job = lab.fio(mapping.uri, "churn", seconds=600)
    lab.connect(mapping.uri).pread(512, 0)
    descriptors, memory = daemon.descriptors(), daemon.resident_bytes()

    run_gtest(lab, "rdma_test", "MisbehavingClient.*", FARBLK_TEST_URI=daemon.uri)
    job.finish()
    assert "is down" not in mapping.log
    assert sealed.read_bytes() == bytes(MIB)
    assert scratch.read_bytes()[4 * KIB:] == bytes(MIB - 4 * KIB)
    wait_for(lambda: daemon.descriptors() <= descriptors, "the daemon to let go of the clients")
    assert daemon.resident_bytes() - memory < 64 * MIB


@BOTH_LINKS
def test_silent_connections_lock_nobody_out(lab, scheme):
    _, daemon = serve(lab, f"{scheme}://{ADDRESS}:0", "--max-handshakes", "2",
                      "--handshake-timeout", "600")
    if scheme == "rdma":
        run_gtest(lab, "rdma_test", "CrowdedListener.*", FARBLK_TEST_URI=daemon.uri)
        return
    silent = [socket.create_connection((ADDRESS, daemon.port), PATIENCE) for _ in range(3)]
    lab.map("disk", daemon.uri, *PATIENT)
    assert silent[0].recv(1) == b""


@BOTH_LINKS
def test_end_to_end_suite(lab, scheme):
    # Once connected, the two links run the same code, so the long workloads take only one.
    pattern = "*" if scheme == "rdma" else "-Ext4Image.*:*FioVerifiesSizes*:*Direct*:*Several*"
    run_gtest(lab, "e2e_test", pattern, FARBLK_TEST_LISTEN=f"{scheme}://{ADDRESS}:0",
              FARBLK_TEST_SMALL="1")
