"""An RBD image as storage: what it offers, and what the operator hears when it cannot."""
import contextlib
import errno
import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbd
import pytest

from ceph_cluster import Ceph
from daemon_tools import NBD, ask, both_ways, get, listed, put, serve
from harness import BIN, FARBLK, FARBLKD, KIB, MIB, PATIENCE, Pending, error_of, wait_for
from state_files import hanging

OLD, NEW = b"old." * KIB, b"new!" * KIB


def problem_of(lab, daemon, export="disk"):
    return get(lab, daemon, f"exports/{export}/problem")


@both_ways
def test_data_zeroes_trims_and_extents(lab, ceph, way):
    image = ceph.new_image()
    _, uri = serve(lab, way, ceph.target(image))
    lab.fio(uri, size="8m").result()
    disk = lab.connect(uri)
    disk.trim(8 * MIB, 0)
    disk.pwrite(NEW * 2, 16 * MIB + 1)
    disk.zero(len(NEW), 16 * MIB + 1)
    assert ceph.contents(image)[16 * MIB:17 * MIB].strip(b"\0") == NEW
    assert lab.run("nbdinfo", "--map", "--totals", uri).output.split()[0] == str(4 * MIB)


def test_a_resize_from_either_side_reaches_the_mapping(lab, ceph):
    image = ceph.new_image(size=8 * MIB)
    daemon, uri = serve(lab, "mapping", ceph.target(image))
    put(lab, daemon, "exports/disk/resize", "16M")
    wait_for(lambda: lab.connect(uri).get_size() == 16 * MIB, "the first resize")
    assert "only grow" in put(lab, daemon, "exports/disk/resize", "4M", status=1).log
    ceph.run("rbd", "resize", "--size=24", image)
    wait_for(lambda: lab.connect(uri).get_size() == 24 * MIB, "the second resize")
    disk = lab.connect(uri)
    disk.pwrite(NEW, 20 * MIB)
    assert disk.pread(len(NEW), 20 * MIB) == NEW


def test_snapshots_are_those_of_rbd_and_any_gateway_takes_them(lab, ceph):
    image = ceph.new_image()
    serving, uri = serve(lab, "mapping", ceph.target(image))
    standby = ceph.gateway(lab, image, "--listen", NBD)
    disk = lab.connect(uri)
    disk.pwrite(OLD, 0)
    ask(lab, serving, "snapshot create", "disk", "one")
    ask(lab, standby, "snapshot create", "disk", "two")
    disk.pwrite(NEW, 0)
    ceph.run("rbd", "snap", "create", f"{image}@foreign")
    assert "has one with that name" in ask(lab, standby, "snapshot create", "disk", "foreign",
                                           status=1).log
    for gateway in serving, standby:
        wait_for(lambda: list(listed(lab, gateway, "snapshot")) == ["one", "two"], "both snapshots")
    assert ceph.contents(f"{image}@one")[:len(OLD)] == OLD

    standby.restart()
    snapshot = lab.connect(standby.uri_of("nbd") + "/disk@two")
    assert snapshot.is_read_only() and snapshot.pread(len(OLD), 0) == OLD
    del snapshot
    ceph.run("rbd", "snap", "protect", f"{image}@two")
    assert "unprotect" in ask(lab, standby, "snapshot delete", "disk", "two", status=1).log
    ceph.run("rbd", "snap", "unprotect", f"{image}@two")
    ask(lab, standby, "snapshot delete", "disk", "two")
    wait_for(lambda: list(listed(lab, serving, "snapshot")) == ["one"], "the other to forget it")
    assert "two" not in ceph.run("rbd", "snap", "ls", image).output
    assert disk.pread(len(NEW), 0) == NEW
    assert "snapshot create" in lab.farblk("freeze", "--control", serving.control, "disk", "--",
                                           "true", status=1).log


def test_a_snapshot_whose_command_was_killed_is_listed_and_can_be_deleted(lab, ceph):
    image, state = ceph.new_image(), lab.path("state")
    daemon = ceph.gateway(lab, image, "--state-dir", state)
    with hanging(state / "exports/disk@cut.export.new") as is_awaited:
        lab.spawn(FARBLK, "snapshot", "create", "--control", daemon.control, "disk", "cut")
        wait_for(is_awaited, "the record to be written")
        daemon.kill()
    daemon.start()
    wait_for(lambda: list(listed(lab, daemon, "snapshot")) == ["cut"], "it to be taken up")
    ask(lab, daemon, "snapshot delete", "disk", "cut")
    assert "cut" not in ceph.run("rbd", "snap", "ls", image).output


def test_a_forced_delete_spares_the_snapshots_of_another_image_under_the_name(lab, ceph):
    pool = "remade"

    def make_image():
        ceph.run("ceph", "osd", "pool", "create", pool, 1)
        ceph.run("rbd", "create", "--size=8", f"{pool}/image")

    make_image()
    daemon = ceph.gateway(lab, f"{pool}/image", "--state-dir", lab.path("state"))
    ask(lab, daemon, "snapshot create", "disk", "one")
    daemon.kill()
    ceph.run("ceph", "config", "set", "mon", "mon_allow_pool_delete", "true")
    ceph.run("ceph", "osd", "pool", "rm", pool, pool, "--yes-i-really-really-mean-it")
    make_image()
    ceph.run("rbd", "snap", "create", f"{pool}/image@one")  # A new pool gives the same id again.
    daemon.start()
    ask(lab, daemon, "snapshot delete", "disk", "one", "--force")
    assert "one" in ceph.run("rbd", "snap", "ls", f"{pool}/image").output


def test_snapshots_share_the_client_of_their_image(lab, ceph):
    def clients():
        threads = Path(f"/proc/{daemon.pid}/task").glob("*/comm")
        with contextlib.suppress(OSError):  # A thread has just ended.
            return [thread.read_text() for thread in threads].count("ms_dispatch\n")

    daemon = ceph.gateway(lab, ceph.new_image())
    for name in "a", "b", "c":
        ask(lab, daemon, "snapshot create", "disk", name)
    wait_for(lambda: clients() == 1, "one Ceph client to be left")


def test_the_configuration_overrides_our_defaults_but_not_what_safety_needs(lab, ceph):
    conf, socket_file = lab.path("conf"), lab.path("admin")
    conf.write_text(f"{ceph.conf.read_text()}\n[client.admin]\nadmin socket = {socket_file}\n"
                    "rbd io scheduler = simple\nrbd cache = true\n")
    lab.daemon("--export", f"disk=rbd://{ceph.new_image()}?conf={conf}")
    in_force = json.loads(lab.run("ceph", "--admin-daemon", socket_file, "config", "show").output)
    assert [in_force[key] for key in ("rbd_io_scheduler", "rbd_cache")] == ["simple", "false"]
    assert float(in_force["client_mount_timeout"]) == 5


def test_a_named_pipe_as_the_configuration_is_refused(lab):
    os.mkfifo(lab.dir / "pipe")
    target = f"rbd://rbd/image?conf={lab.dir}/pipe"
    assert "named pipe" in ask(lab, lab.daemon(), "export add", "a", target, status=1).log


def test_the_environment_a_namespace_and_a_user_with_the_rbd_profile(lab, ceph):
    ceph.run("rbd", "namespace", "create", "rbd/space")
    image, keys, conf = ceph.new_image(pool="rbd/space"), lab.path("keys"), lab.path("conf")
    ceph.run("ceph", "auth", "get-or-create", "client.farblk", "mon", "profile rbd",
             "osd", "profile rbd pool=rbd namespace=space", "-o", keys)
    conf.write_text(f"{ceph.conf.read_text()}[client.farblk]\nkeyring = {keys}\n")
    lab.env["CEPH_CONF"] = str(conf)
    daemon, uri = serve(lab, "mapping", f"rbd://{image}?user=farblk")
    disk = lab.connect(uri)
    disk.pwrite(OLD, 0)
    daemon.restart()  # It has to blocklist its predecessor.
    disk.pwrite(NEW, 0)
    assert ceph.contents(image)[:len(NEW)] == NEW


def test_each_obstacle_is_named_and_harms_no_other_export(lab, ceph):
    good, cached = ceph.new_image(), ceph.new_image()
    ceph.run("rbd", "config", "image", "set", cached, "rbd_cache", "true")
    wrong_keys, wrong_conf, dead_conf = lab.path("keys"), lab.path("conf"), lab.path("conf")
    lab.run("ceph-authtool", "--create-keyring", wrong_keys, "--gen-key", "-n", "client.admin")
    wrong_conf.write_text(f"{ceph.conf.read_text()}[client]\nkeyring = {wrong_keys}\n")
    nobody = socket.socket()
    lab.defer(nobody.close)
    nobody.bind(("127.0.0.1", 0))
    dead_conf.write_text(f"{ceph.conf.read_text()}[client]\nclient_mount_timeout = 1\n"
                         f"mon_host = v2:127.0.0.1:{nobody.getsockname()[1]}\n")
    obstacles = {
        "there is no such image": ceph.target("rbd/missing"),
        "there is no such pool": ceph.target("missing/image"),
        "does not let client.admin in": f"rbd://{good}?conf={wrong_conf}",
        "does not let client.stranger in": ceph.target(good, "stranger"),
        "monitors do not answer": f"rbd://{good}?conf={dead_conf}",
        "cannot read Ceph's configuration": f"rbd://{good}?conf={lab.dir}/none",
        "exclusive-lock": ceph.target(ceph.new_image("--image-feature=layering")),
        "sets rbd_cache to true": ceph.target(cached),
        "remove id=": ceph.target(ceph.new_image()) + ",id=mine"}
    exports = [f"--export=bad{number}={target}" for number, target in enumerate(obstacles.values())]
    daemon, uri = serve(lab, "mapping", ceph.target(good), *exports)
    lab.connect(uri).pwrite(NEW, 0)
    for number, words in enumerate(obstacles):
        wait_for(lambda: words in problem_of(lab, daemon, f"bad{number}"), words)
    assert "bad0" in lab.run(*daemon.argv, "--check", status=1).log

    ceph.run("rbd", "create", "--size=8", "rbd/missing")
    wait_for(lambda: not problem_of(lab, daemon, "bad0"), "the new image to be found")
    assert daemon.stop() == 0


@pytest.mark.parametrize("target", ["rbd://pool", "rbd://a/b/c/d", "rbd://a/b?keyring=x",
                                    "rbd://a//b", "rbd://a/b@", "rbd://a/b?conf=relative"])
def test_a_bad_address_shows_the_right_form(lab, target):
    assert "rbd://POOL/IMAGE" in lab.run(FARBLKD, "--export", f"disk={target}", status=2).log


def test_without_the_module_it_says_what_to_install(lab, ceph):
    assert "librbd" not in lab.run("ldd", FARBLKD).output
    (lab.dir / "bin").mkdir()
    alone = shutil.copy(FARBLKD, lab.dir / "bin")
    arguments = "--check", "--export", f"disk={ceph.target(ceph.new_image())}"
    assert "install farblk-ceph" in lab.run(alone, *arguments, status=1).log
    lab.run("cmake", "--install", BIN.parent, "--prefix", lab.dir)
    lab.run(alone, *arguments)


def test_a_cluster_that_hangs_is_an_outage_of_its_own_exports(lab, ceph):
    daemon = ceph.gateway(lab, ceph.new_image(), "--export", f"local={lab.image()}",
                          "--claim-grace", "1")
    disk, local = (lab.connect(lab.map(name, daemon.uri).uri) for name in ("disk", "local"))
    ceph.signal_osd(signal.SIGSTOP)
    try:
        wait_for(lambda: "does not answer" in problem_of(lab, daemon), "the message")
        write = Pending(disk, NEW)
        local.pwrite(NEW, 0)
        assert write.stays_unanswered(2)
        exports = json.loads(ask(lab, daemon, "status", "--json").output)["exports"]
        assert [len(export["claims"]) for export in exports] == [1, 1], "its grace has run out"
    finally:
        ceph.signal_osd(signal.SIGCONT)
    write.wait()
    assert disk.pread(len(NEW), 0) == NEW
    wait_for(lambda: not problem_of(lab, daemon), "all to be well")


def test_a_daemon_ends_in_order_while_it_waits_for_the_cluster(lab, ceph):
    image = ceph.new_image()
    ceph.signal_osd(signal.SIGSTOP)
    try:
        assert ceph.gateway(lab, image, "--export", f"local={lab.image()}").stop() in (0, 1)
    finally:
        ceph.signal_osd(signal.SIGCONT)


def set_ratios(ceph, ratio):
    for level in "nearfull", "backfillfull", "full":
        ceph.run("ceph", "osd", f"set-{level}-ratio", ratio)


def test_a_full_cluster_makes_writes_wait_and_says_so(lab, ceph):
    daemon = ceph.gateway(lab, ceph.new_image(), "--export", f"other={lab.image()}")
    disk, other = (lab.connect(lab.map(name, daemon.uri).uri) for name in ("disk", "other"))
    disk.pwrite(OLD, 0)
    # Only a manager would notice a quota, so the whole OSD has to count as full.
    set_ratios(ceph, "0.000001")
    try:
        offsets, writes = iter(range(4 * KIB, 64 * MIB, 4 * KIB)), []
        wait_for(lambda: writes.append(Pending(disk, NEW, next(offsets)))
                 or "is full" in problem_of(lab, daemon), "the problem")
        other.pwrite(NEW, 0)
        daemon.restart()  # A gateway must still be able to take over, or nobody could trim.
        assert disk.pread(len(OLD), 0) == OLD
        disk.trim(4 * MIB, 60 * MIB)
        assert not writes[-1].is_answered()
    finally:
        set_ratios(ceph, "0.95")
    for write in writes:
        write.wait()
    wait_for(lambda: not problem_of(lab, daemon), "the problem to end")


def test_the_room_in_a_pool_with_a_quota_is_measured_and_waited_for(lab):
    ceph, keys, conf = Ceph(lab), lab.path("keys"), lab.path("conf")
    lab.spawn("ceph-mgr", "--conf", ceph.conf, "--id", "one", "--foreground")
    ceph.run("ceph", "auth", "get-or-create", "client.farblk", "mon", "profile rbd",
             "osd", "profile rbd pool=rbd", "-o", keys)
    conf.write_text(f"{ceph.conf.read_text()}[client.farblk]\nkeyring = {keys}\n")
    ceph.run("ceph", "osd", "pool", "set-quota", "rbd", "max_bytes", 17 * MIB)
    daemon, uri = serve(lab, "direct", f"rbd://{ceph.new_image()}?user=farblk&conf={conf}")
    disk = lab.connect(uri)
    disk.pwrite(NEW * 4096, 0)
    daemon.wait_for_log("its pool is nearly full")
    measures = listed(lab, daemon, "export")["disk"]
    assert measures["allocated_bytes"] == 16 * MIB and 0 < measures["pool_free_bytes"] <= MIB

    offsets, writes = iter(range(16 * MIB, 64 * MIB, 64 * KIB)), []
    wait_for(lambda: writes.append(Pending(disk, NEW * 16, next(offsets)))
             or "is full" in problem_of(lab, daemon), "the quota to be reached")
    ceph.run("ceph", "osd", "pool", "set-quota", "rbd", "max_bytes", 0)
    for write in writes:
        write.wait()


def data_until_failure(reader):
    """Reads without a pause, so that it would meet the moment before the daemon's next look."""
    seen = set()
    with contextlib.suppress(nbd.Error):
        while True:
            seen.add(bytes(reader.pread(len(OLD), 8 * MIB)))
    return seen


@pytest.mark.parametrize("victim", ["image", "snapshot", "snapshot of a clone", "end"])
def test_what_ceph_has_deleted_is_never_read_as_other_data(lab, ceph, victim):
    image = ceph.new_image()
    if "clone" in victim:
        ceph.write(image, NEW, 8 * MIB)
        ceph.run("rbd", "snap", "create", f"{image}@parent")
        ceph.run("rbd", "clone", "--rbd-default-clone-format=2", f"{image}@parent",
                 f"{image}-clone")
        image += "-clone"
    ceph.write(image, OLD, 8 * MIB)
    deletion = ["rm", image] if victim == "image" else ["resize", "--allow-shrink", "-s4", image]
    if "snapshot" in victim:
        image += "@s"
        ceph.run("rbd", "snap", "create", image)
        deletion = ["snap", "rm", image]
    daemon, uri = serve(lab, "direct", ceph.target(image) + ",ro")
    with ThreadPoolExecutor() as threads:
        seen = threads.submit(data_until_failure, lab.connect(uri))
        ceph.run("rbd", *deletion)
        assert seen.result(PATIENCE) == {OLD}
    wait_for(lambda: ("cut down" if victim == "end" else "deleted") in problem_of(lab, daemon))


def test_a_shrink_under_a_writer_blocks_it(lab, ceph):
    image = ceph.new_image()
    daemon, uri = serve(lab, "mapping", ceph.target(image))
    reader = lab.connect(uri)
    reader.pwrite(OLD, 8 * MIB)
    with ThreadPoolExecutor() as threads:
        seen = threads.submit(data_until_failure, reader)
        ceph.run("rbd", "resize", "--allow-shrink", "-s4", image)
        assert seen.result(PATIENCE) == {OLD}
    wait_for(lambda: "cut down" in problem_of(lab, daemon), "the problem")
    wait_for(lambda: error_of(reader.pread, 512, 0) == errno.EIO, "the mapping to block")


@pytest.mark.parametrize("gateway_was", ["stopped", "killed", "running"])
def test_a_mapping_does_not_resume_after_a_rollback(lab, ceph, gateway_was):
    image = ceph.new_image()
    daemon, uri = serve(lab, "mapping", ceph.target(image))
    disk = lab.connect(uri)
    disk.pwrite(OLD, 0)
    ceph.run("rbd", "snap", "create", f"{image}@s")
    disk.pwrite(NEW, 0)
    daemon.stop() if gateway_was == "stopped" else daemon.freeze()
    if gateway_was != "stopped":
        ceph.break_lock(image)
    ceph.run("rbd", "snap", "rollback", f"{image}@s")
    daemon.signal(signal.SIGCONT) if gateway_was == "running" else daemon.restart()
    assert error_of(disk.pread, len(NEW), 0) == errno.EIO
    assert "other than farblkd" in daemon.log


def test_a_mapping_resumes_after_the_snapshots_and_restarts_of_its_gateways(lab, ceph):
    image = ceph.new_image()
    daemon, uri = serve(lab, "mapping", ceph.target(image))
    disk, standby = lab.connect(uri), ceph.gateway(lab, image)
    for end in daemon.stop, daemon.kill:
        disk.pwrite(NEW, 0)
        end()
        ask(lab, standby, "snapshot create", "disk", end.__name__)
        ceph.run("rbd", "du", image)
        daemon.start()
    assert disk.pread(len(NEW), 0) == NEW


def test_a_container_in_an_image_is_refused_unless_a_guest_wrote_it(lab, ceph):
    header = b"QFI\xfb\0\0\0\3".ljust(512, b"\0")
    imported, used = ceph.new_image(), ceph.new_image()
    ceph.write(imported, header, 0)
    lab.connect(serve(lab, "direct", ceph.target(used))[1]).pwrite(header, 0)
    daemon = lab.daemon()
    assert "qcow2" in ask(lab, daemon, "export add", "a", ceph.target(imported), status=1).log
    ask(lab, daemon, "export add", "b", ceph.target(used))
