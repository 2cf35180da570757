"""A host cannot keep the promises for itself, so the daemon does. See also guest/test_nvme.py."""
import errno
import json
from pathlib import Path

import pytest

from daemon_tools import ask, get, put
from harness import KIB, error_of, read_at, values_of, wait_for
from nvme_host import (BUSY, CONFLICT, FINAL, HOST, IDENTIFY, NOT_ALLOWED, SEND_AGAIN, SET_FEATURE,
                       Controller, Served, refusal_of)
from proxy import Proxy
from state_files import draft_of, hanging, pretend_reboot

OLD, NEW = b"old." * KIB, b"new!" * KIB
LIKE_LINUX = {"keep_alive": 60_000}
FOR_GOOD = FINAL | NOT_ALLOWED
both_hosts = pytest.mark.parametrize("kind", [{}, LIKE_LINUX], ids=["plain", "like Linux"])


def through_proxy(served, **options):
    proxy = Proxy(served.lab, served.uri)
    return proxy, Controller(served.lab, proxy.uri, served.nqn, **options)


def hold_a_write(proxy, host):
    proxy.hold()
    host.write(OLD)
    wait_for(lambda: OLD in proxy.held, "the write to be on its way")


def wait_for_controllers(served, count):
    wait_for(lambda: served.daemon.log.count("has connected") - served.daemon.log.count("has left")
             == count, f"{count} controllers")


def wait_until_flushed(served):
    wait_for(lambda: served.get(f"hosts/{HOST}/unflushed") == "0", "the idle flush")
    (record,) = Path(values_of("--state-dir", served.daemon.argv)[-1]).glob("*.claims")
    wait_for(lambda: "host.0.unflushed 0" in record.read_text(), "the record")


def cut_power(served):
    served.daemon.kill()
    pretend_reboot(served.daemon)
    served.daemon.start()


def write_as_rival(served):
    rival = served.lab.connect(served.nbd)
    wait_for(lambda: error_of(rival.pwrite, NEW, 0) == 0, "the grace period to end")
    rival.shutdown()


@both_hosts
@pytest.mark.parametrize("has_written", [True, False])
def test_a_write_from_the_old_path_never_lands_on_a_newer_one(lab, kind, has_written):
    served = Served(lab)
    proxy, old = through_proxy(served, **kind)
    if has_written:
        old.write(NEW).check()
    new = served.connect(**kind)
    hold_a_write(proxy, old)
    new.write(OLD).check()
    new.write(NEW).check()
    proxy.release()
    if kind and not has_written:  # It is asked about its write, but has gone and cannot say.
        wait_for(lambda: old.admin.step(), "the question")
        old.vanish()
    wait_for_controllers(served, 1)
    assert new.read(len(NEW)) == NEW
    new.write(NEW).check()  # The ghost has not cost it its place either.


def test_nor_does_one_that_was_sent_just_after_the_host_had_answered(lab):
    served = Served(lab)
    proxy, spare = through_proxy(served, **LIKE_LINUX)
    first = served.connect(**LIKE_LINUX)
    first.write(NEW).check()
    ghost = spare.write(OLD)
    wait_for(lambda: spare.follow_news(), "the first question")
    spare.queues[0].meanwhile = lambda: None
    assert first.queues[0].wait_until_closed() is None
    assert ghost.stays_unanswered(0.3) and read_at(served.image, 0, len(NEW)) == NEW


def test_a_path_that_was_replaced_can_still_be_shut_down(lab):
    """Linux would wait a minute for these answers, whatever became of the connection."""
    served = Served(lab)
    old = served.connect()
    old.write(OLD).check()
    served.connect().write(NEW).check()
    assert old.queues[0].wait_until_closed() is None
    assert old.admin.send(IDENTIFY, 1, length=4096).wait() == SEND_AGAIN
    old.disconnect()


def test_a_new_path_waits_for_the_writes_that_the_disk_still_has(lab, storage):
    served = Served(lab, storage.uri)
    old = served.connect()
    old.write(NEW).check()
    storage.trap_next("write")
    old.write(OLD)
    storage.wait_until_stuck()
    write = served.connect().write(NEW)
    assert write.stays_unanswered(0.3)
    storage.let_go()
    write.check()
    assert read_at(storage.image, 0, len(NEW)) == NEW


def test_so_does_another_queue_of_the_same_controller(lab, storage):
    served = Served(lab, storage.uri)
    host = served.connect(queues=2)
    host.write(NEW, queue=1).check()
    storage.trap_next("write")
    host.write(OLD)
    storage.wait_until_stuck()
    host.queues[0].socket.sendall(b"nonsense")
    assert [host.queues[0].wait_until_closed() for _ in range(2)] == [1, None]
    write = host.write(NEW, queue=1)
    assert write.stays_unanswered(0.3)
    storage.let_go()
    write.check()
    assert read_at(storage.image, 0, len(NEW)) == NEW


def test_one_path_is_preferred_and_the_spare_keeps_the_disk_when_that_goes(lab):
    served = Served(lab, None, "--claim-grace", "2")
    first, spare = served.connect(**LIKE_LINUX), served.connect(**LIKE_LINUX)
    first.write(OLD).check()
    assert (first.is_preferred(), spare.is_preferred()) == (True, False)
    first.disconnect()
    wait_for(lambda: spare.follow_news() and spare.is_preferred(), "the news")
    wait_for(lambda: served.get("claims/nvme/state") == "attached", "the spare to take the claim")
    rival = lab.connect(served.nbd)
    assert error_of(rival.pwrite, NEW, 0) == errno.EPERM
    spare.disconnect()
    rival.pwrite(NEW, 0)
    rival.shutdown()
    served.connect().write(OLD).check()  # It has left in order, so it is a new host.


def test_a_second_machine_with_the_same_name_waits(lab):
    served = Served(lab, None, "--listen", "nvme+tcp://[::1]:0", export=["allow=any"])
    first = served.connect(**LIKE_LINUX)
    first.write(OLD).check()
    twin = Controller(lab, served.daemon.uris[-1], served.nqn, **LIKE_LINUX)
    twin.queues[0].meanwhile = lambda: (first.follow_news(), twin.follow_news())
    assert twin.write(NEW).wait() == SEND_AGAIN and first.read(len(OLD)) == OLD
    assert "a host of the same name" in served.daemon.log
    twin.queues[0].meanwhile = twin.follow_news
    twin.write(NEW).check()  # The first has stopped answering.


def test_a_path_that_is_still_connecting_gets_its_writes_back(lab):
    served = Served(lab)
    writer, joining = served.connect(**LIKE_LINUX), served.connect()
    joining.admin.send(SET_FEATURE, 0x0F, 60_000).check()
    joining.is_preferred()
    writer.write(OLD).check()
    assert joining.write(NEW).wait() == SEND_AGAIN
    joining.listen()
    writer.write(OLD).check()
    assert joining.follow_news() == []


def test_a_path_that_only_keeps_the_claim_gives_way_and_stays_connected(lab):
    served = Served(lab)
    served.connect().write(OLD).check()
    served.daemon.restart()
    first, second = served.connect(**LIKE_LINUX), served.connect(**LIKE_LINUX)
    wait_for(lambda: served.get("claims/nvme/state") == "attached", "it to get its claim back")
    second.write(NEW).check()
    assert first.read(len(NEW)) == NEW and not first.is_preferred()


def test_there_is_one_writer_among_hosts_mappings_and_nbd_clients(lab):
    served = Served(lab)
    host, other = served.connect(), served.connect(host="nqn.other")
    mapping = lab.map("disk", served.daemon.uri_of("tcp"))
    assert host.write(OLD).wait() == CONFLICT
    mapping.stop()
    rival = lab.connect(served.nbd)
    rival.pwrite(NEW, 0)
    assert host.write(OLD).wait() == CONFLICT and host.read(len(NEW)) == NEW
    rival.shutdown()
    host.write(OLD).check()
    assert other.write(NEW).wait() == CONFLICT
    assert error_of(lab.connect(served.nbd).pwrite, NEW, 0) == errno.EPERM
    refused = lab.map("disk", served.daemon.uri_of("tcp"), wait=False)
    assert refused.wait() != 0 and HOST in refused.log
    host.vanish()
    served.daemon.restart()
    assert served.connect(host="nqn.other").write(NEW).wait() == CONFLICT  # Its grace period.
    served.connect().write(OLD).check()


def test_hosts_share_a_shared_export(lab):
    served = Served(lab, export=["shared"])
    hosts = [served.connect(host=f"nqn.{number}") for number in range(2)]
    for host in hosts:
        host.write(OLD).check()
    hosts[0].vanish()
    lab.connect(served.nbd).pwrite(NEW, 0)
    served.connect(host="nqn.0").write(OLD).check()
    served.daemon.freeze()
    cut_power(served)
    assert served.refusal(host="nqn.0") == BUSY


@pytest.mark.parametrize("restarts", [False, True])
def test_a_host_that_was_overtaken_is_refused_until_an_operator_accepts_it(lab, restarts):
    served = Served(lab, None, "--claim-grace", "0.2")
    writer, onlooker = served.connect(), served.connect(host="nqn.onlooker")
    writer.write(OLD).check()
    writer.vanish()
    onlooker.vanish()
    wait_for_controllers(served, 0)
    write_as_rival(served)
    if restarts:
        served.daemon.restart()
    assert served.refusal() == FOR_GOOD
    assert f"the host {HOST} at 127.0.0.1 is refused" in " ".join(
        ask(lab, served.daemon, "status").output.split())
    # One that has never written may read, and has a fresh start once it has disconnected.
    onlooker = served.connect(host="nqn.onlooker")
    assert onlooker.write(OLD).wait() == CONFLICT and onlooker.read(len(NEW)) == NEW
    onlooker.disconnect()
    onlooker = served.connect(host="nqn.onlooker")
    onlooker.write(NEW).check()
    onlooker.disconnect()
    assert "none of that name" in ask(lab, served.daemon, "export accept", "disk", "nqn.other",
                                      status=1).log
    ask(lab, served.daemon, "export accept", "disk", HOST)
    served.connect().write(OLD).check()


def test_releasing_its_claim_ends_all_paths_of_a_host(lab):
    served = Served(lab)
    first, spare = served.connect(**LIKE_LINUX), served.connect(**LIKE_LINUX)
    first.write(OLD).check()
    put(lab, served.daemon, "exports/disk/release_claim", "1")
    assert first.admin.wait_until_closed() is None and spare.admin.wait_until_closed() is None
    assert served.refusal() == FOR_GOOD


def test_another_disk_and_another_programs_write_keep_a_host_out(lab):
    served = Served(lab)
    served.connect().write(OLD).check()
    served.daemon.stop()
    kept = served.image.rename(lab.path("kept"))
    lab.image(name=served.image.name)
    served.daemon.start()
    assert served.refusal() == BUSY and served.get("nqn") != served.nqn
    assert "it asks for another disk" in served.daemon.log
    served.daemon.stop()
    kept.rename(served.image)
    with served.image.open("r+b") as file:
        file.write(NEW)
    served.daemon.start()
    assert served.refusal() == FOR_GOOD


def test_a_host_whose_writes_were_lost_waits_for_an_operator(lab):
    served = Served(lab)
    host = served.connect()
    host.write(OLD).check()
    wait_until_flushed(served)
    cut_power(served)
    host = served.connect()  # It was idle, so it has lost nothing.

    # Its next write may start only once the record says so.
    state = Path(values_of("--state-dir", served.daemon.argv)[-1])
    wait_for(lambda: served.get("claims/nvme/state") == "attached", "it to get its claim back")
    with hanging(draft_of(state, "*.claims")) as is_waited_for:
        write = host.write(NEW)
        wait_for(is_waited_for, "the record to be written")
        assert write.stays_unanswered(0.2)
    write.check()
    served.daemon.restart()
    served.connect().write(NEW).check()  # A crash of the daemon loses nothing either.

    for _ in range(2):
        cut_power(served)
        assert served.refusal() == BUSY
    problems = json.loads(ask(lab, served.daemon, "status", "--json").output)["problems"]
    assert "has lost writes" in problems[0]["problem"]
    ask(lab, served.daemon, "export accept", "disk")
    served.connect().write(NEW).check()
    assert get(lab, served.daemon, "exports/disk/problem") == ""


@pytest.mark.parametrize("end", ["stop", "vanish", "sync"])
def test_a_power_cut_costs_nothing_once_all_is_flushed(lab, end):
    served = Served(lab, export=["sync"] if end == "sync" else [])
    host = served.connect()
    host.write(OLD).check()
    if end == "stop":
        assert served.daemon.stop() == 0
    elif end == "vanish":
        host.vanish()
        wait_until_flushed(served)
    cut_power(served)
    served.connect().write(NEW).check()


def test_a_shutdown_ends_only_when_the_writes_are_flushed(lab, storage):
    host = Served(lab, storage.uri).connect()
    storage.trap_next("flush")
    host.write(OLD).check()
    host.configure(0x464001, 4)
    storage.wait_until_stuck()
    host.configure(0x464001, 4)
    storage.let_go()
    host.configure(0x464001, 8)


def test_a_host_is_forgotten_only_when_it_has_shut_down_every_path(lab):
    served = Served(lab, None, "--listen", "nvme+tcp://127.0.0.1:0", "--claim-grace", "0.2")
    other_path = served.daemon.uris[-1]
    first, second = served.connect(), Controller(lab, other_path, served.nqn)
    second.disconnect()
    first.write(OLD).check()
    first.disconnect()
    write_as_rival(served)

    first, second = served.connect(), Controller(lab, other_path, served.nqn)
    second.vanish()
    first.write(OLD).check()
    first.disconnect()
    write_as_rival(served)
    assert refusal_of(lab, other_path, served.nqn) == FOR_GOOD


def test_a_path_that_goes_while_its_claim_is_stored_leaves_nothing_behind(lab):
    served = Served(lab)
    host = served.connect()
    state = Path(values_of("--state-dir", served.daemon.argv)[-1])
    with hanging(draft_of(state, "*.claims")) as is_waited_for:
        host.write(OLD)
        wait_for(is_waited_for, "the claim to be written")
        host.disconnect()
    lab.connect(served.nbd).pwrite(NEW, 0)
    assert served.refusal() is None
