"""Adapters that are slow, limited or broken, played by Soft-RoCE under a preloaded library."""
import pytest

from adapter import CQ_ERR, DEVICE_FATAL, FOREIGN, QP_FATAL, Adapter
from harness import KIB, Pending, read_at, wait_for
from rdma_rig import ADDRESS, PATIENT, shell, start_kernel_server

BOTH_LINKS = pytest.mark.parametrize("scheme", ["rdma", "verbs"])
NEVER_SILENT = ["--path-timeout", "600", "--outage-limit", "forever"]


def serve(lab, listen, *arguments, **options):
    image = lab.image()
    return image, lab.daemon("--export", f"disk={image},allow=any", "--listen", listen, *arguments,
                             **options)


def test_a_kernel_client_with_many_connections_has_time_for_each(lab, kernel_client):
    adapter = Adapter(lab)
    _, daemon = serve(lab, f"rdma://{ADDRESS}:0", "--handshake-timeout", "2", prefix=adapter.prefix)
    adapter.set("delay-rdma_create_qp", 700)
    device = kernel_client.map("disk", daemon.port, options=["nr_poll_queues=2"])
    assert read_at(device, 0, 512) == bytes(512)


@BOTH_LINKS
def test_slow_registration_at_either_end_costs_no_attempt(lab, scheme):
    adapter = Adapter(lab)
    _, daemon = serve(lab, f"{scheme}://{ADDRESS}:0", prefix=adapter.prefix)
    adapter.set("delay-large_registration", 3000)
    mapping = lab.map("disk", daemon.uri, "--connect-timeout", "1", prefix=adapter.prefix)
    assert lab.connect(mapping.uri).pread(512, 0) == bytes(512)


def test_a_client_that_waits_for_slots_notices_a_cut(lab, fabric):
    adapter = Adapter(lab)
    _, daemon = serve(lab, "rdma://0.0.0.0:0", prefix=adapter.prefix)
    adapter.set("delay-large_registration", 600_000)
    mapping = lab.map("disk", fabric.first.uri("rdma", daemon.port), wait=False)
    wait_for(lambda: "began large_registration" in adapter.calls, "the daemon's registration")
    fabric.first.cut()
    assert mapping.wait() == 1 and "the server has stopped answering" in mapping.log


def test_the_daemon_gives_up_a_path_whose_slots_never_get_registered(lab):
    adapter = Adapter(lab)
    _, daemon = serve(lab, f"verbs://{ADDRESS}:0", "--handshake-timeout", "1.5",
                      prefix=adapter.prefix)
    adapter.set("delay-large_registration", 600_000)
    mapping = lab.map("disk", daemon.uri, "--connect-timeout", "60", wait=False)
    daemon.wait_for_log("a call to this machine's RDMA adapter does not return")
    mapping.kill()


def test_a_path_that_names_its_device_waits_for_no_other(lab):
    adapter = Adapter(lab)
    _, daemon = serve(lab, f"verbs://{ADDRESS}:0?dev=rxe0", prefix=adapter.prefix)
    lab.map("disk", daemon.uri + "?dev=rxe0", *PATIENT, prefix=adapter.prefix)
    assert {call for call in adapter.calls if call.startswith("opened")} == {"opened rxe0"}


def test_a_kernel_client_can_read_through_a_broadcom_adapter(lab, kernel_client, kernel_log):
    adapter = Adapter(lab)
    adapter.set("broadcom")
    _, daemon = serve(lab, f"rdma://{ADDRESS}:0", prefix=adapter.prefix)
    lab.fio(kernel_client.map("disk", daemon.port), size="2m").result()
    assert "on 6.1 and earlier its reads will hang" in daemon.log
    assert "WARNING" not in kernel_log()


@BOTH_LINKS
def test_no_loop_waits_for_the_adapter_while_a_path_fails_and_returns(lab, fabric, scheme):
    adapter = Adapter(lab)
    _, daemon = serve(lab, f"{scheme}://0.0.0.0:0", prefix=adapter.prefix)
    adapter.forget_calls()  # It has checked its limits and bound its address before it serves.
    mapping = lab.map("disk", [link.uri(scheme, daemon.port) for link in fabric.links], "--policy",
                      "round-robin", "--path-timeout", "2", "--connect-timeout", "1",
                      prefix=adapter.prefix)
    job = lab.fio(mapping.uri, "churn", seconds=600)
    fabric.first.wait_for_traffic()
    fabric.first.cut()
    mapping.wait_for_log("is down: cannot connect")
    fabric.heal()
    mapping.wait_for_log("is up again")
    job.finish()
    assert "reset" in adapter.calls and adapter.calls_on_loops == []


def test_a_stranded_write_waits_until_its_path_has_stopped(lab, fabric):
    adapter = Adapter(lab)
    _, daemon = serve(lab, "rdma://0.0.0.0:0")
    first, second = (link.uri("rdma", daemon.port) for link in fabric.links)
    mapping = lab.map("disk", [first, second + "&standby"], "--path-timeout", "2",
                      prefix=adapter.prefix)
    wait_for(lambda: mapping.log.count(" is up") >= 2, "both paths")
    disk, other = lab.connect(mapping.uri), lab.connect(mapping.uri)
    adapter.set("delay-reset", 2000)
    fabric.first.cut()
    write = Pending(disk, b"held" * KIB, 0)
    mapping.wait_for_log("is down")
    other.pread(512, 8 * KIB)
    assert adapter.calls.count("reset") < 2, "the other path has waited for the stop"
    write.wait()
    assert adapter.calls.count("reset") >= 2
    adapter.set("delay-reset", 0)


def test_each_fault_of_an_adapter_ends_the_path_and_is_named(lab):
    adapter = Adapter(lab, faulty=True)
    _, daemon = serve(lab, f"rdma://{ADDRESS}:0", prefix=adapter.prefix)
    mapping = lab.map("disk", daemon.uri, *NEVER_SILENT)
    disk = lab.connect(mapping.uri)
    for count, event in enumerate([CQ_ERR, QP_FATAL], 1):
        adapter.raise_event(FOREIGN + event)
        wait_for(lambda: daemon.log.count("on a queue that is not farblk's") == count, "the event")
    disk.pread(512, 0)
    assert "is down" not in mapping.log
    faults = {"completion queue has overrun": CQ_ERR, "rxe0 has failed": DEVICE_FATAL,
              "rxe0 reports: local work queue catastrophic error": QP_FATAL}
    for count, (words, event) in enumerate(faults.items(), 1):
        adapter.raise_event(event)
        daemon.wait_for_log(words)
        wait_for(lambda: mapping.log.count("is up again") == count, "the path's return")
        disk.pread(512, 0)
    adapter.set("bad-completion")
    disk.pread(512, 0)
    assert "local protection error, status 4, vendor code 0x51" in daemon.log


@pytest.fixture
def frail_port(lab):
    """The address of a port that `ip link set frail carrier off` takes down, like a cable."""
    shell("ip link add frail type dummy; ip address add 203.0.113.133/30 dev frail;"
          "ip link set frail up; rdma link add rxe_frail type rxe netdev frail")
    lab.defer(lambda: shell("rdma link delete rxe_frail; ip link delete frail"))
    return "203.0.113.133"


def test_a_port_that_goes_down_ends_its_paths_at_once(lab, frail_port):
    _, daemon = serve(lab, "rdma://0.0.0.0:0")
    frail, sound = (f"rdma://{host}:{daemon.port}" for host in (frail_port, ADDRESS))
    mapping = lab.map("disk", [frail, sound], *NEVER_SILENT)
    wait_for(lambda: mapping.log.count(" is up") == 2, "both paths")
    shell("ip link set frail carrier off")
    for program in mapping, daemon:
        program.wait_for_log("RDMA device rxe_frail: port 1 is down")
    mapping.wait_for_log(f"{frail} is down")
    assert f"{sound} is down" not in mapping.log


def test_a_path_to_a_kernel_server_sits_out_a_port_that_flaps(lab, frail_port):
    start_kernel_server(lab, sess_queue_depth=16)
    mapping = lab.map("/dev/vda", f"rdma://{frail_port}", *PATIENT)
    shell("ip link set frail carrier off")
    mapping.wait_for_log("port 1 is down")
    shell("ip link set frail carrier on")
    mapping.wait_for_log("port active")
    lab.connect(mapping.uri).pread(512, 0)
    assert "is down: " not in mapping.log
