"""`farblk map --vhost`, under a small virtual machine of our own."""
import grp
import json
import os
import random
import stat
import struct
import time

import pytest
from harness import FARBLK, KIB, MIB, read_at, wait_for
from proxy import Proxy
from vhost_peer import (DISCARD, DISCARDS, ENABLE, EVENT_INDEX, FLUSH, FLUSHES, GET_BASE,
                        GET_FEATURES, GET_ID, IO_ERROR, MEMORY_SIZE, OK, READ, READ_ONLY,
                        UNSUPPORTED, WRITABLE, WRITE, ZERO, Guest)


def serve(lab, target, *arguments, export="disk"):
    daemon = lab.daemon("--export", f"{export}={target}")
    return daemon, lab.map(export, daemon.uri, "--vhost", lab.path("vhost"), *arguments)


def behind_a_proxy(lab, image, *arguments):
    network = Proxy(lab, lab.daemon("--export", f"disk={image}").uri)
    return network, lab.map("disk", network.uri, "--vhost", lab.path("vhost"), *arguments)


@pytest.fixture(params=["farblk", "qemu-storage-daemon"])
def either(lab, request):
    """An image and its socket. Passing on qemu's back-end too shows that our guest is right."""
    image = lab.image()
    if request.param == "farblk":
        return image, serve(lab, image, "--serial", "vhost_user_blk")[1].uri
    path, ready = lab.path("vhost"), lab.path("pid")
    lab.spawn("qemu-storage-daemon", "--pidfile", ready, "--blockdev",
              f"driver=file,node-name=d,filename={image},discard=unmap", "--export",
              "type=vhost-user-blk,id=e,node-name=d,writable=on,num-queues=4,"
              f"addr.type=unix,addr.path={path}")
    wait_for(ready.exists, "qemu-storage-daemon to start")
    return image, path


@pytest.mark.parametrize("decline", [0, EVENT_INDEX])
def test_reads_and_writes_on_several_rings_whose_indices_wrap(lab, either, decline):
    image, path = either
    guest, seed = Guest(lab, path, rings=4, base=65500, decline=decline), 13
    print("seed", seed)
    chance = random.Random(seed)

    def somehow():
        return {"ring": chance.randrange(4), "indirect": chance.random() < 0.5,
                "pieces": chance.randint(1, 5)}

    for _ in range(12):
        blocks = {slot * MIB + 512 * chance.randrange(8):
                  chance.randbytes(512 * chance.choice([1, 8, 9, 600])) for slot in range(16)}
        writes = [guest.write(offset, data, **somehow()) for offset, data in blocks.items()]
        assert [write.wait() for write in writes] == [OK] * 16
        reads = [guest.read(offset, len(data), **somehow()) for offset, data in blocks.items()]
        assert [read.data for read in reads] == list(blocks.values())
    assert all(read_at(image, offset, len(data)) == data for offset, data in blocks.items())
    assert [ring.stop() for ring in guest.rings] == [r.offered & 0xffff for r in guest.rings]


def test_the_other_requests(lab, either):
    image, path = either
    guest = Guest(lab, path)
    assert guest.config() == (64 * MIB, 512)
    assert guest.request(GET_ID, room=20).data.startswith(b"vhost_user_blk\0")
    assert guest.write(0, b"x" * 3 * MIB, pieces=12).wait() == OK
    assert guest.request(FLUSH).wait() == OK
    allocated = image.stat().st_blocks
    assert guest.erase(ZERO, 512, MIB).wait() == OK
    assert read_at(image, 0, MIB + 1024) == b"x" * 512 + bytes(MIB) + b"x" * 512
    assert guest.erase(DISCARD, 2 * MIB, MIB).wait() == OK
    assert allocated - 2 * 2048 < image.stat().st_blocks < allocated

    assert guest.request(99).wait() == UNSUPPORTED
    assert guest.erase(DISCARD, 0, 512, flags=1).wait() == UNSUPPORTED
    assert guest.read(64 * MIB - 512, 1024).wait() == IO_ERROR
    assert guest.write(64 * MIB, bytes(512)).wait() == IO_ERROR
    assert image.stat().st_size == 64 * MIB


def test_a_buffer_may_span_two_regions(lab, either):
    image, path = either
    guest, data = Guest(lab, path), os.urandom(4096)
    guest.store(guest.seam - 1000, data)
    assert guest.ring.submit(
        [guest.header(WRITE), (guest.seam - 1000, 4096, 0), guest.status()]).wait() == OK
    assert guest.ring.submit([guest.header(READ), (guest.seam - 77, 4096, WRITABLE),
                              guest.status()], data=(guest.seam - 77, 4096)).data == data


def test_farblk_bench_drives_any_back_end(lab, either):
    image, path = either
    for load in ["--rw", "write", "--bs", "1M", "--flush-every", 3], ["--depth", 200]:
        report = json.loads(lab.farblk("bench", "--vhost", path, *load, "--destroy-data",
                                       "--seconds", "0.2", "--json").output)
        assert report["requests"] > 0
    assert read_at(image, 0, MIB).count(0) < MIB / 100
    assert "must not pass" in lab.farblk("bench", "--vhost", path, "--depth", 2000, status=2).log
    assert "back-end runs" in lab.farblk("bench", "--vhost", lab.path("none"), status=1).log


def test_where_a_guest_cuts_a_request_means_nothing(lab):
    image = lab.image()
    guest, data = Guest(lab, serve(lab, image)[1].uri), os.urandom(512)
    whole = guest.place(struct.pack("<IIQ", WRITE, 0, 1) + data)
    write = guest.ring.submit([(whole, 5, 0), (whole, 0, 0), (whole + 5, 523, 0), guest.status()])
    assert (write.wait(), write.written) == (OK, 1) and read_at(image, 512, 512) == data
    room = guest.place(b"?" * 513)
    read = guest.ring.submit([guest.header(READ, 512), (room, 513, WRITABLE)], data=(room, 512))
    assert (read.data, read.written) == (data, 513)


def test_more_requests_and_bytes_than_it_holds_at_once_all_end(lab):
    network, mapping = behind_a_proxy(lab, lab.image())
    guest = Guest(lab, mapping.uri, rings=3, ring_size=1024)
    network.hold()
    requests = [guest.ring.submit([guest.header(READ), (guest.seam, 8 * MIB, WRITABLE),
                                   guest.status()]) for _ in range(10)]
    requests += [guest.read(0, 512, ring=number % 3, indirect=True) for number in range(2000)]
    network.release()
    assert {request.wait() for request in requests} == {OK}


def test_a_read_only_disk_with_large_sectors_and_a_long_name(lab):
    image, name = lab.image(MIB + 512), "a-name-of-more-than-twenty-bytes"
    mapping = serve(lab, f"{image},sector-size=4096", "--read-only", export=name)[1]
    guest = Guest(lab, mapping.uri)
    assert guest.offered & (READ_ONLY | DISCARDS) == READ_ONLY and guest.config() == (MIB, 4096)
    serial = guest.request(GET_ID, room=20).data
    assert serial.startswith(b"a-name-of-m-") and serial != name[:20].encode()
    assert guest.read(512, 4096).wait() == IO_ERROR
    assert guest.write(0, b"x" * 4096).wait() == guest.erase(ZERO, 0, 4096).wait() == IO_ERROR
    assert guest.read(0, 4096).data == bytes(4096) and guest.request(FLUSH).wait() == OK


def test_a_flush_waits_for_storage_and_so_does_a_write_of_a_guest_without_flushes(lab, storage):
    mapping = serve(lab, storage.uri)[1]
    for decline, request in (0, (FLUSH,)), (FLUSHES, (WRITE, 0, bytes(512))):
        guest = Guest(lab, mapping.uri, decline=decline)
        assert guest.write(0, b"x" * 512).wait() == OK
        storage.trap_next("flush")
        durable = guest.request(*request)
        storage.wait_until_stuck()
        assert guest.read(4096, 512).wait() == OK and not durable.is_answered()
        storage.let_go()
        assert durable.wait() == OK
        guest.socket.close()


@pytest.mark.parametrize("handshake", [True, False])
def test_after_a_kill_exactly_the_unanswered_requests_are_repeated(lab, storage, handshake):
    mapping = serve(lab, storage.uri)[1]
    guest = Guest(lab, mapping.uri, rings=2)
    storage.trap_next("write")
    early = guest.write(0, b"e" * 512)
    storage.wait_until_stuck()
    assert guest.write(4096, b"1" * 512).wait() == OK
    assert guest.write(4096, b"2" * 512, ring=1).wait() == OK
    mapping.kill()
    late = guest.write(8192, b"l" * 512)
    storage.let_go()
    with open(storage.image, "r+b") as image:  # So that only a repetition can make it right.
        wait_for(lambda: read_at(storage.image, 0, 1) == b"e", "the stuck write to land")
        image.write(b"?")

    mapping.start()
    guest.reconnect(handshake)
    assert early.wait() == late.wait() == OK
    assert [read_at(storage.image, at, 1) for at in (0, 4096, 8192)] == [b"e", b"2", b"l"]
    assert guest.ring.stop() == 3 == len(guest.ring.answered)


def test_a_crash_between_an_answer_and_its_unmarking_repeats_nothing(lab):
    mapping = serve(lab, lab.image())[1]
    guest = Guest(lab, mapping.uri)
    answered = guest.write(0, bytes(512))
    assert answered.wait() == OK
    mapping.kill()
    # This also pins version 1 of the layout, which later releases have to read.
    area = guest.inflight[1][0]
    assert struct.unpack("QQ", os.pread(area, 16, 0)) == (int.from_bytes(b"farblk\0\1", "big"), 1)
    os.pwrite(area, struct.pack("Q", 0), 8)
    os.pwrite(area, struct.pack("Q", 1), 64 + 8 * answered.heads[0])
    mapping.start()
    guest.reconnect()
    assert guest.read(0, 512).wait() == OK and guest.ring.stop() == 2


def test_kills_of_either_program_under_load_lose_and_double_nothing(lab):
    image = lab.image()
    daemon, mapping = serve(lab, image)
    guest, seed = Guest(lab, mapping.uri, rings=2), 29
    print("seed", seed)
    chance = random.Random(seed)
    for _ in range(12):
        blocks = {slot * MIB: chance.randbytes(512) * chance.randint(1, 900) for slot in range(40)}
        writes = [guest.write(offset, data, ring=chance.randrange(2), indirect=True)
                  for offset, data in blocks.items()]
        chance.choice(writes).wait()
        event = chance.choice(["kill", "kill", "stop", "daemon"])
        if event == "daemon":
            daemon.restart()
        else:
            mapping.kill() if event == "kill" else mapping.stop()
            mapping.start()
            guest.reconnect()
        assert {write.wait() for write in writes} == {OK}
        assert all(read_at(image, offset, len(data)) == data for offset, data in blocks.items())


def test_it_listens_only_once_the_export_is_open_again_and_keeps_its_evidence(lab):
    image = lab.image()
    daemon, mapping = serve(lab, image)
    guest = Guest(lab, mapping.uri)
    assert mapping.stop() == 0 and not os.path.exists(guest.path)
    daemon.kill()
    mapping.start(wait=False)
    wait_for(lambda: os.path.exists(guest.path), "the socket")
    with pytest.raises(ConnectionRefusedError):
        guest.connect()

    lab.image().rename(image)
    daemon.start()
    mapping.wait_for_log("another disk")
    mapping.wait_until_ready()
    guest.reconnect()
    assert guest.write(0, b"x" * 512).wait() == IO_ERROR and read_at(image, 0, 1) == b"\0"


def test_a_stop_in_an_outage_shows_the_guest_no_error(lab):
    image = lab.image()
    network, mapping = behind_a_proxy(lab, image, "--path-timeout", 1)
    guest = Guest(lab, mapping.uri)
    network.hold()
    write = guest.write(0, b"x" * 512)
    wait_for(lambda: len(network.held) >= 512, "the write to be on its way")
    mapping.stop()
    assert not write.is_answered()
    network.release()
    mapping.start()
    guest.reconnect()
    assert write.wait() == OK


def test_the_outage_limit_ends_a_request_and_the_disk_comes_back(lab):
    daemon, mapping = serve(lab, lab.image(), "--outage-limit", "0.3")
    guest = Guest(lab, mapping.uri)
    daemon.kill()
    assert guest.read(0, 512).wait() == IO_ERROR
    daemon.start()
    wait_for(lambda: guest.read(0, 512).wait() == OK, "the disk to come back")


def test_a_write_of_a_dead_guest_cannot_land_on_that_of_the_next(lab, storage):
    mapping = serve(lab, storage.uri)[1]
    first = Guest(lab, mapping.uri)
    storage.trap_next("write")
    stale = first.write(0, b"old" * 512)
    storage.wait_until_stuck()
    first.socket.close()
    second = Guest(lab, mapping.uri)
    fresh = second.write(0, b"new" * 512)
    assert second.read(8192, 512).wait() == second.read(8192, 512).wait() == OK
    assert not fresh.is_answered()
    storage.let_go()
    assert fresh.wait() == OK and read_at(storage.image, 0, 3) == b"new"
    assert not stale.is_answered(), "it touched the memory of a guest that had left"


def test_a_resize_is_announced_and_again_at_a_start_that_missed_it(lab):
    daemon, mapping = serve(lab, lab.image())
    guest, notice = Guest(lab, mapping.uri, start=False), struct.pack("III", 2, 1, 0)
    guest.negotiate()
    assert guest.config()[0] == 64 * MIB
    lab.farblk("set", "exports/disk/resize", "96M", "--control", daemon.control)
    assert guest.back_channel.recv(12) == notice
    guest.start()
    assert guest.back_channel.recv(12) == notice and guest.config()[0] == 96 * MIB
    assert guest.write(96 * MIB - 512, bytes(512)).wait() == OK


def test_the_dirty_log_has_every_page_that_changed_also_for_a_request_from_before_it(lab):
    image = lab.image()
    image.write_bytes(os.urandom(MIB))
    network, mapping = behind_a_proxy(lab, image)
    guest = Guest(lab, mapping.uri)
    network.hold()
    guest.place(bytes(MIB))
    requests = [guest.read(0, 20 * KIB, pieces=3), guest.write(0, bytes(64 * KIB)),
                guest.read(512 * KIB, 512, indirect=True)]
    wait_for(lambda: len(network.held) >= 64 * KIB, "the requests to be on their way")
    log, before = guest.start_logging(), guest.memory[:2 * MIB]
    guest.seam = 8 * MIB
    guest.send_memory_table()
    network.release()
    assert guest.ring.stop() == 3

    after = guest.memory[:2 * MIB]
    changed = {at // 4096 for at in range(0, 2 * MIB, 4096)
               if before[at:at + 4096] != after[at:at + 4096]}
    logged = {page for page in range(MEMORY_SIZE // 4096) if log[page // 8] >> page % 8 & 1}
    assert logged == changed and guest.ring.used // 4096 in logged
    assert {request.wait() for request in requests} == {OK}


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("only_disables", [True, False])  # As cloud-hypervisor does.
def test_a_ring_stops_only_when_the_writes_are_flushed(lab, storage, is_live, only_disables):
    source = Guest(lab, serve(lab, storage.uri, "--idle-flush", "0")[1].uri, rings=2)
    if is_live:
        source.start_logging()
    assert source.write(0, b"x" * 512).wait() == OK
    storage.trap_next("flush")
    if only_disables:
        source.send(ENABLE, struct.pack("II", 0, 0))
    question = (GET_FEATURES, b"") if only_disables else (GET_BASE, struct.pack("II", 0, 0))
    source.send(*question)
    storage.wait_until_stuck()
    assert source.write(4096, bytes(512), ring=1).wait() == OK  # This must not prolong the wait.
    source.socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        source.socket.recv(1)
    source.socket.setblocking(True)
    storage.let_go()
    assert source.receive(question[0]) == struct.pack("II", 0, 1) or only_disables


def test_a_guest_that_has_flushed_can_be_paused_in_an_outage(lab):
    network, mapping = behind_a_proxy(lab, lab.image())
    guest = Guest(lab, mapping.uri)
    assert guest.write(0, b"x" * 512).wait() == guest.request(FLUSH).wait() == OK
    network.hold()
    assert guest.ring.stop() == 2
    network.release()


def test_a_log_that_comes_after_the_start_gets_the_used_ring(lab):
    """In this order qemu returns to a successor, whose predecessor may have missed an entry."""
    guest = Guest(lab, serve(lab, lab.image())[1].uri)
    guest.start_logging()
    page = guest.ring.used // 4096
    assert guest.send_log()[page // 8] >> page % 8 & 1


def test_the_evidence_outlasts_a_run_that_the_guest_missed(lab):
    image = lab.image()
    daemon, mapping = serve(lab, image)
    guest = Guest(lab, mapping.uri)
    assert mapping.stop() == 0
    mapping.start()
    time.sleep(3.2)  # Longer than an unmap would wait for the guest.
    assert mapping.stop() == 0
    daemon.kill()
    lab.image().rename(image)
    daemon.start()
    mapping.start()
    guest.reconnect()
    assert guest.write(0, b"x" * 512).wait() == IO_ERROR and "another disk" in mapping.log


def test_one_guest_at_a_time_and_no_unmap_under_it(lab):
    daemon, mapping = serve(lab, lab.image())
    guest = Guest(lab, mapping.uri)
    Guest(lab, mapping.uri, start=False).wait_for_hang_up()
    mapping.wait_for_log("second virtual machine")
    twin = lab.map("disk", daemon.uri, "--vhost", mapping.uri, "--read-only", wait=False)
    assert twin.wait() == 1 and f"process {mapping.pid}" in twin.log
    assert mapping.uri in lab.farblk("status", "--control", mapping.control).output

    def unmap(*options):
        return lab.spawn(FARBLK, "unmap", guest.path, "--control", mapping.control, *options)

    refused = unmap()
    assert refused.wait() == 1 and "a virtual machine is connected" in refused.log
    mapping.restart()
    refused = unmap()  # It waits for a guest that is likely to return.
    guest.reconnect()
    assert refused.wait() == 1 and guest.ask(GET_FEATURES)
    assert unmap("--force").wait() == mapping.wait() == 0
    guest.wait_for_hang_up()
    assert not list(lab.dir.glob("vhost*"))


@pytest.mark.parametrize("option, address",
                         [("--vhost", "{}"), ("--nbd", "nbd+unix:///?socket={}")])
def test_the_sockets_group_and_mode(lab, option, address):
    daemon, path = lab.daemon("--export", f"disk={lab.image()}"), lab.path("socket")
    group = grp.getgrnam("nogroup") if os.geteuid() == 0 else grp.getgrgid(os.getgid())

    def start(*options, **how):
        return lab.map("disk", daemon.uri, option, address.format(path), *options, **how)

    for options, expected in [(["--socket-group", group.gr_name], (group.gr_gid, 0o660)),
                              (["--socket-mode", "0606"], (os.getgid(), 0o606)),
                              (["--socket-group", group.gr_gid, "--socket-mode", 620],
                               (group.gr_gid, 0o620))]:
        mapping = start(*options, umask=0o077)
        assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == expected
        assert mapping.stop() == 0
    for options, complaint in [(["--socket-group", "no such"], "no such group"),
                               (["--socket-mode", "999"], "octal")]:
        failed = start(*options, wait=False)
        assert failed.wait() != 0 and complaint in failed.log and not path.exists()


def test_options_that_do_not_go_together(lab):
    for options, complaint in [
            (["--vhost", "a", "--device", "ublk"], "either"),
            (["--vhost", "a", "--serial", "x" * 21], "over 20 bytes"),
            (["--device", "auto", "--serial", "x"], "only for vhost"),
            (["--nbd", "nbd://127.0.0.1:0", "--socket-mode", "600"], "nbd+unix")]:
        assert complaint in lab.farblk("map", "disk", "--path", "tcp://127.0.0.1:1", *options,
                                       status=2).log


def test_a_mapping_file_and_the_agent_can_ask_for_it(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()},shared")
    config, first, second = lab.path("config"), lab.path("vhost"), lab.path("vhost")
    config.write_text(f"vhost = {first}\nserial = one\nsocket-mode = 600\n")
    mapping = lab.spawn(FARBLK, "map", "disk", "--config", config, "--path", daemon.uri)
    agent = lab.spawn(FARBLK, "agent")
    wait_for(lambda: mapping.output and agent.output, "both to start")
    lab.farblk("set", "rnbd-client/ctl/map_device", "--control", agent.output.strip(),
               f"sessname=s path={daemon.uri} device_path=disk vhost={second} serial=two "
               f"socket_mode=660 socket_group={os.getgid()}")
    for path, serial, mode in (first, b"one", 0o600), (second, b"two", 0o660):
        assert Guest(lab, path).request(GET_ID, room=20).data == serial.ljust(20, b"\0")
        assert stat.S_IMODE(path.stat().st_mode) == mode
