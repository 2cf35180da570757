"""Fabrics that lose some packets, and the settings that a fabric needs."""
import re

import pytest

from adapter import Adapter
from harness import KIB, wait_for
from rdma_rig import LARGE, OF_CM, OF_CONNECTIONS, PATIENT, shell, start_kernel_server

BOTH_LINKS = pytest.mark.parametrize("scheme", ["rdma", "verbs"])
BOTH_ENDS = ("client", "server")
BLAMES_THE_MTU = re.compile(r"path's MTU, 4096 bytes, do not.*at least 4192", re.S)
HASTY = ["--connect-timeout", "2"]


def serve(lab, scheme, query="", **options):
    return lab.daemon("--export", f"disk={lab.image()},allow=any", "--listen",
                      f"{scheme}://0.0.0.0:0{query}", **options)


def failure_of_first_map(lab, export, path):
    mapping = lab.map(export, path, *HASTY, wait=False)
    assert mapping.wait() == 1
    return mapping.log


def check_data(lab, mapping):
    disk, data = lab.connect(mapping.uri), b"data" * 16 * KIB
    disk.pwrite(data, 0)
    assert disk.pread(len(data), 0) == data


@pytest.mark.parametrize("scheme, towards", [("rdma", "client"), ("verbs", "server")])
def test_a_first_map_names_an_mtu_that_is_too_large(lab, fabric, scheme, towards):
    path = fabric.first.uri(scheme, serve(lab, scheme).port)
    fabric.first.cut(LARGE, [towards])
    assert BLAMES_THE_MTU.search(failure_of_first_map(lab, "disk", path))
    if scheme == "verbs":
        check_data(lab, lab.map("disk", path + "&mtu=1024", *PATIENT))


def test_a_server_with_a_smaller_mtu_is_named_as_well(lab, fabric):
    shell("ip link set s0 mtu 1500")
    lab.defer(lambda: shell("ip link set s0 mtu 9000"))
    path = fabric.first.uri("rdma", serve(lab, "rdma").port)
    assert BLAMES_THE_MTU.search(failure_of_first_map(lab, "disk", path))


@pytest.mark.parametrize("new_keys, towards", [("Y", "client"), ("N", "client"), ("N", "server")])
def test_the_mtu_is_also_proved_with_a_kernel_server(lab, fabric, new_keys, towards):
    start_kernel_server(lab, always_invalidate=new_keys, sess_queue_depth=128)
    fabric.first.cut(LARGE, [towards])
    path = fabric.first.uri("rdma", 1234)
    assert BLAMES_THE_MTU.search(failure_of_first_map(lab, "/dev/vda", path))
    fabric.heal()


def test_a_path_with_a_wrong_mtu_gets_no_requests_until_it_is_mended(lab, fabric):
    port = serve(lab, "rdma").port
    fabric.first.cut(LARGE)
    paths = [link.uri("rdma", port) for link in fabric.links]
    mapping = lab.map("disk", paths, "--policy", "round-robin", "--path-timeout", "3", *HASTY)
    check_data(lab, mapping)
    mapping.wait_for_log("path's MTU")
    fabric.heal()
    wait_for(lambda: mapping.log.count(" is up") == 2, "the mended path")
    check_data(lab, mapping)


def test_a_lost_connect_request_costs_no_attempt(lab, fabric):
    port = serve(lab, "rdma").port
    lost = fabric.first.cut(f"{OF_CM} numgen inc mod 1000000 == 0", ["server"])
    check_data(lab, lab.map("disk", fabric.first.uri("rdma", port)))
    assert lost() == 1


def test_a_kernel_server_takes_a_path_again_whose_handshake_was_cut(lab, fabric):
    start_kernel_server(lab, sess_queue_depth=16)
    paths = [link.uri("rdma", 1234) for link in fabric.links]
    greetings = fabric.first.cut(OF_CONNECTIONS)
    mapping = lab.map("/dev/vda", paths, "--path-timeout", "3", "--connect-timeout", "5")
    wait_for(greetings, "the first path's greeting")
    fabric.first.cut()
    mapping.wait_for_log("still trying")
    fabric.heal()
    wait_for(lambda: mapping.log.count(" is up") == 2, "the first path")
    check_data(lab, mapping)


@BOTH_LINKS
@pytest.mark.parametrize("listener, dscp", [("", 26), ("?tos=0x28", 10)], ids=["follows", "own"])
def test_packets_get_the_traffic_class(lab, fabric, scheme, listener, dscp):
    port = serve(lab, scheme, listener).port
    wanted = {"server": 26, "client": dscp}
    right, wrong = ([fabric.first.count(f"{OF_CONNECTIONS} ip dscp {test} {wanted[end]}", [end])
                     for end in BOTH_ENDS] for test in ("==", "!="))
    check_data(lab, lab.map("disk", fabric.first.uri(scheme, port) + "&tos=106", *PATIENT))
    assert all(count() > 16 for count in right) and not any(count() for count in wrong)


@pytest.mark.parametrize("scheme, listener, path, at_client, at_server", [
    ("rdma", "", "", "ack-timeout=19 mtu=4096", "ack-timeout=19 mtu=4096"),
    ("rdma", "?ack-timeout=4s", "&ack-timeout=18", "ack-timeout=18 mtu=4096",
     "ack-timeout=20 mtu=4096"),
    ("verbs", "?mtu=2048", "", "ack-timeout=19 mtu=2048", "ack-timeout=19 mtu=2048"),
    ("verbs", "?ack-timeout=4s", "&ack-timeout=18&mtu=512&sl=3&pkey=0x7fff",
     "ack-timeout=18 mtu=512", "ack-timeout=20 mtu=512"),
], ids=["rdma-default", "rdma-set", "verbs-default", "verbs-set"])
def test_queue_pairs_get_their_settings(lab, fabric, scheme, listener, path, at_client, at_server):
    client, server = Adapter(lab), Adapter(lab)
    port = serve(lab, scheme, listener, prefix=server.prefix).port
    lab.map("disk", fabric.first.uri(scheme, port) + path, *PATIENT, prefix=client.prefix)
    for adapter, settings in (client, at_client), (server, at_server):
        assert adapter.calls.count(f"connected {settings}") == 2, adapter.calls
        assert adapter.calls.count("routed sl=3" if "sl=3" in path else "routed sl=0") == 2
        assert "relaxed" in adapter.calls and "strict" not in adapter.calls


def test_a_partition_that_the_port_lacks_is_named(lab, fabric):
    path = fabric.first.uri("verbs", serve(lab, "verbs").port) + "&pkey=0x8001"
    assert "partition 0x8001: port 1 of rxe_c0 is not in it" in failure_of_first_map(lab, "d", path)


def steps_of(report):
    return re.findall(r"^(\w+) +(\S+(?: \w+)?)  ", report.partition("\npath ")[2], re.M)


@pytest.mark.parametrize("scheme, lost, failing, fix", [
    ("rdma", None, None, None),
    ("rdma", "", "connect", "firewall"),
    ("verbs", "", "small packets", "UDP port 4791"),
    ("rdma", OF_CONNECTIONS, "small packets", "UDP port 4791"),
    ("rdma", LARGE, "full size", "MTU of at least"),
    ("verbs", "quota over 3 mbytes", "load", "tos="),
], ids=["sound", "cut", "no-rdma", "only-cm", "mtu", "lossy"])
def test_doctor_names_the_first_step_that_fails(lab, fabric, scheme, lost, failing, fix):
    path = fabric.first.uri(scheme, serve(lab, scheme).port)
    if lost is not None:
        fabric.first.cut(lost)
    seconds = "60" if failing else "1"
    report = lab.farblk("doctor", "--path", path, "--seconds", seconds, "--path-timeout", "2",
                        *HASTY, status=1 if failing else 0).output
    steps = ["resolve", "connect", "small packets", "full size", "load"]
    passed = [("ok", step) for step in steps[:steps.index(failing) if failing else None]]
    assert steps_of(report) == passed + ([("FAILED", failing)] if failing else []), report
    assert not failing or fix in report.splitlines()[-1]


def test_doctor_tries_a_path_to_a_kernel_server(lab, fabric):
    start_kernel_server(lab, sess_queue_depth=16)
    report = lab.farblk("doctor", "--path", fabric.first.uri("rdma", 1234), "--seconds", "1",
                        *PATIENT).output
    assert "rnbd_server" in report and steps_of(report)[-1] == ("ok", "load")
