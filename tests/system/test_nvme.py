"""What the daemon does for any client, it does for an NVMe host. See also guest/test_nvme.py."""
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from daemon_tools import ask, listed, scrape
from harness import FARBLK, KIB, MIB, read_at, wait_for
from nvme_host import (BUSY, DISCOVERY, FINAL, FUA, HOST, KEEP_ALIVE, NOT_ALLOWED, NVME, READ,
                       SEND_AGAIN, ZEROES, Controller, Queue, Refused, Served, discover, exercise,
                       refusal_of)

DATA = b"data" * KIB
FULL, PROTECTED, WRITE_FAULT = FINAL | 0x81, FINAL | 0x20, FINAL | 0x280


@pytest.mark.parametrize("options", [{}, {"digests": 1, "alignment": 7}, {"digests": 2},
                                     {"digests": 3, "flow": 4}], ids=str)
def test_every_kind_of_request(lab, options):
    served = Served(lab)
    expected = exercise(lab, served.uri, served.nqn, **options)
    assert read_at(served.image, 0, len(expected)) == expected
    assert "warning" not in served.daemon.log


@pytest.mark.parametrize("in_memory", [False, True])
def test_reads_of_every_size_arrive_whole_behind_a_full_socket(lab, memory_image, in_memory):
    image, contents = memory_image if in_memory else lab.image(), os.urandom(4 * MIB)
    image.write_bytes(contents)
    host = Served(lab, image).connect()
    shapes = [(offset, length) for offset in (0, 512, MIB + 4 * KIB) for length in
              (512, 4 * KIB, 128 * KIB, MIB, 4 * KIB, MIB - 512, MIB, 300 * KIB)] * 4
    requests = [host.send(READ, *shape) for shape in shapes]
    for (offset, length), request in zip(shapes, requests):
        assert request.check().data == contents[offset:offset + length], (offset, length)


def test_a_trim_gives_room_back_and_sectors_are_the_disks(lab):
    served = Served(lab)
    host = served.connect()
    host.write(DATA * 256).check()
    host.trim((0, 512 * KIB), (0, 0), (512 * KIB, 512 * KIB)).check()
    assert served.image.stat().st_blocks == 0
    assert host.trim((0, 4 * KIB), (64 * MIB, 512)).wait() == FINAL | 0x80
    large = Served(lab, export=["sector-size=4096"]).connect()
    assert (large.identify(0)[130], large.size()) == (12, 64 * MIB)


def test_rules_decide_who_sees_and_who_writes(lab):
    reader, long_name = "nqn.2027-01.example:reader", "länglich" * 20
    daemon = lab.daemon("--listen", NVME,
                        "--export", f"{long_name}={lab.image()},allow=127.0.0.1")
    ask(lab, daemon, "export add", "ours", lab.image(), f"allow=nqn:{HOST}",
        f"allow-ro=nqn:{reader}")
    ask(lab, daemon, "export add", "far", lab.image(), "allow=192.0.2.0/24")
    nqns = {name: one["nqn"] for name, one in listed(lab, daemon, "export").items()}
    assert nqns["ours"] in ask(lab, daemon, "export list").output
    assert discover(lab, daemon.uri) == [nqns[long_name], nqns["ours"]]
    assert discover(lab, daemon.uri, "nqn.stranger") == [nqns[long_name]]
    assert refusal_of(lab, daemon.uri, nqns[long_name]) is None
    for nqn in nqns["far"], nqns["far"].replace("far:", "none:"), "nqn.other":
        assert refusal_of(lab, daemon.uri, nqn) == NOT_ALLOWED
    assert refusal_of(lab, daemon.uri, nqns["ours"], "nqn.stranger") == NOT_ALLOWED

    reading, writing = (Controller(lab, daemon.uri, nqns["ours"], name) for name in (reader, HOST))
    writing.write(DATA).check()
    assert reading.read(len(DATA)) == DATA and reading.identify(0)[99] == 1
    for request in reading.write(DATA * 64), reading.send(ZEROES, 0, 512), reading.trim((0, 512)):
        assert request.wait() == PROTECTED
    ask(lab, daemon, "export set", "ours", "allow=none", f"allow-ro=nqn:{reader}")
    assert writing.queues[0].wait_until_closed() is None
    assert reading.read(len(DATA)) == DATA
    assert "bad access rule" in ask(lab, daemon, "export set", "ours", "allow=nqn:", status=1).log


def test_a_host_hears_of_a_new_size_and_of_a_new_export(lab):
    served = Served(lab)
    host = served.connect(keep_alive=60_000)
    for size in 65 * MIB, 66 * MIB:
        ask(lab, served.daemon, "export resize", "disk", "+1M")
        wait_for(lambda: 4 in host.follow_news(), "the event")
        host.events.clear()
        assert host.size() == size
        host.write(DATA, size - len(DATA)).check()
    watcher = Controller(lab, served.uri, DISCOVERY, queues=0)
    watcher.log(0x70, 16)
    watcher.listen()
    ask(lab, served.daemon, "export add", "more", lab.image())
    wait_for(lambda: watcher.follow_news() == [0x70], "the event")


def test_the_logs_the_status_and_the_metrics_tell_the_truth(lab, storage):
    served = Served(lab, storage.uri, "--metrics", "127.0.0.1:0", "--threads", "2")
    host = served.connect(queues=3, host='nqn.2027-01.example:"host"')
    host.write(DATA * 256).check()
    host.read(512)
    assert host.log(2, 512)[0] == 0 and not any(host.log(1, 64))
    storage.fail("flush", "EIO")
    failed = host.write(DATA, 8 * KIB, flags=FUA)
    assert (failed.wait(), host.flush().wait()) == (WRITE_FAULT, WRITE_FAULT)
    health = host.log(2, 512)
    counts = [struct.unpack_from("<Q", health, at)[0] for at in (32, 48, 64, 160, 176)]
    assert (health[0], counts) == (4, [1, 3, 1, 2, 2])
    assert struct.unpack("<QHHHHQI", host.log(1, 28, 64)) == (
        1, 1, failed.id, WRITE_FAULT << 1, 0xFFFF, 16, 1)

    status = json.loads(ask(lab, served.daemon, "status", "--json").output)
    (one,) = status["nvme_controllers"]
    assert (one["host"], one["export"], one["queues"], one["access"], one["path"]) == (
        'nqn.2027-01.example:"host"', "disk", 3, "writes", "optimized")
    assert status["exports"][0]["claims"][0]["hostname"] == one["host"]
    assert scrape(served.daemon)["farblk_nvme_controllers"] == "1"


def hold_by_freeze(served):
    gate = served.lab.path("thawed")
    served.lab.spawn(FARBLK, "freeze", "--control", served.daemon.control,
                     "--timeout", "600", "disk", "--", "sh", "-c",
                     f"touch {gate}.began; until test -e {gate}; do sleep 0.05; done")
    wait_for(gate.with_suffix(".began").exists, "the freeze")
    return gate.touch


def hold_by_limit(served):
    ask(served.lab, served.daemon, "export set", "disk", "bps=4K")
    first = served.connect(host="nqn.first")
    first.read(MIB)
    return lambda: ask(served.lab, served.daemon, "export set", "disk", "bps=0")


def test_what_has_to_wait_is_handed_back_before_the_host_gives_up(lab, storage):
    """They wait side by side, since that takes 20 s."""
    def wait_out(served, release):
        host = served.connect(keep_alive=60_000)
        writes = [host.write(DATA * count, MIB) for count in (1, 256, 256, 16)]
        assert [write.wait() for write in writes] == [SEND_AGAIN] * 4
        assert host.admin.send(KEEP_ALIVE).wait() == 0 and not any(host.log(1, 64))
        again = host.write(DATA)
        assert again.stays_unanswered(0.2)
        release()
        again.check()
        assert host.read(len(DATA), MIB) == bytes(len(DATA))

    frozen, limited, full = Served(lab), Served(lab), Served(lab, storage.uri)
    storage.fail("write", "ENOSPC")
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(wait_out, (frozen, limited, full), (
            hold_by_freeze(frozen), hold_by_limit(limited), lambda: storage.mend("write"))))


def test_a_full_pool_fails_a_write_only_at_the_outage_limit(lab, storage):
    served = Served(lab, storage.uri, "--outage-limit", "1")
    host = served.connect()
    storage.fail("write", "ENOSPC")
    write = host.write(DATA)
    assert host.read(512) == bytes(512) and write.stays_unanswered(0.3)
    assert write.wait() == FULL


def test_a_host_writes_on_through_a_move(lab):
    served, target = Served(lab, lab.image(4 * MIB)), lab.dir / "moved"
    host = served.connect()
    host.write(DATA).check()
    ask(lab, served.daemon, "export move", "disk", target)
    host.write(DATA, len(DATA)).check()
    assert read_at(target, 0, 2 * len(DATA)) == 2 * DATA
    served.daemon.restart()
    served.connect().write(DATA).check()


def test_an_export_that_is_unavailable_keeps_the_host_trying(lab):
    served = Served(lab)
    served.connect().write(DATA).check()
    served.daemon.stop()
    away = served.image.rename(lab.path("away"))
    served.daemon.start()
    assert served.refusal() == BUSY
    away.rename(served.image)
    wait_for(lambda: served.refusal() is None, "the export to come back")


def test_a_silent_host_is_dropped_and_connections_are_limited(lab):
    served = Served(lab, None, "--max-nvme-connections", "3", "--max-handshakes", "2")
    host = served.connect(keep_alive=200, queues=2)
    assert served.refusal() == BUSY
    host.queues[0].meanwhile = lambda: None
    assert host.queues[0].wait_until_closed() is None
    served.daemon.wait_for_log("has fallen silent(.|\n)*has left")
    crowd = [Queue(lab, served.uri) for _ in range(3)]
    watchers = [Controller(lab, served.uri, DISCOVERY, queues=0) for _ in range(3)]
    assert crowd[0].wait_until_closed() is None and watchers[0].admin.wait_until_closed() is None
    served.connect().write(DATA).check()


def test_a_queue_joins_only_its_own_hosts_controller(lab):
    served = Served(lab)
    host = served.connect()
    for number, controller, name, status in [(2, host.id ^ 1, HOST, 0x182), (1, host.id, HOST, 12),
                                             (2, host.id, "nqn.other", 0x182),
                                             (65, host.id, HOST, FINAL | 0x182)]:
        with pytest.raises(Refused) as refused:
            Queue(lab, served.uri).connect(served.nqn, number, controller, name)
        assert refused.value.args == (status,)
    host.configure(0x460000, 0)
    assert host.queues[0].wait_until_closed() is None


@pytest.mark.parametrize("load", [("randwrite", "4K", "200"), ("write", "1M", "4"),
                                  ("randread", "256K", "8")], ids=str)
def test_the_bench_command_puts_load_on_it(lab, load):
    served = Served(lab)
    report = json.loads(lab.farblk(
        "bench", f"{served.uri}/disk", "--rw", load[0], "--bs", load[1], "--depth", load[2],
        "--seconds", "0.2", "--sessions", "2", "--destroy-data", "--json").output)
    kind = load[0].removeprefix("rand")
    assert 0 < report["requests"] <= int(served.get(f"stats/{kind}_requests"))
    lab.connect(served.nbd).pwrite(DATA, 0)  # It has let go of the disk.
    assert "no such export" in lab.farblk("bench", f"{served.uri}/other", status=1).log
