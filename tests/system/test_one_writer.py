"""Promise 5: one writer for each disk, unless the operator says otherwise."""
import errno
import os
import signal
import socket

import pytest

from harness import Pending, error_of, read_at, wait_for
from proxy import Proxy

FIRST, SECOND = b"1st." * 1024, b"2nd." * 1024
SHORT_GRACE = ["--claim-grace", "0.5", "--path-timeout", "1.2"]


def try_to_map(lab, export, uri, *arguments):
    """The mapping, which is either ready or has exited."""
    mapping = lab.map(export, uri, *arguments, wait=False)
    wait_for(lambda: mapping.uris or not mapping.running, "an answer")
    return mapping


def map_once_free(lab, uri):
    return wait_for(lambda: (mapping := try_to_map(lab, "disk", uri)).running and mapping,
                    "the claim to lapse")


def write_through(lab, mapping, data):
    disk = lab.connect(mapping.uri)
    disk.pwrite(data, 0)
    disk.flush()
    return disk


def test_a_second_writer_is_told_who_holds_the_disk(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    holder = lab.map("disk", daemon.uri, "--session", "the-holder")
    second = try_to_map(lab, "disk", daemon.uri)
    assert second.status == 1
    for fact in socket.gethostname(), "127.0.0.1", "the-holder":
        assert fact in second.log
    write_through(lab, holder, FIRST)


def test_the_claim_is_on_the_file_whatever_it_is_exported_as(lab):
    image = lab.image()
    os.link(image, lab.dir / "link")
    daemon = lab.daemon("--export", f"disk={image}", "--export", f"alias={lab.dir}/link")
    lab.map("disk", daemon.uri)
    assert try_to_map(lab, "alias", daemon.uri).status == 1


def test_readers_are_let_in_beside_the_writer(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    reader = lab.connect(lab.map("disk", daemon.uri, "--read-only").uri)
    write_through(lab, lab.map("disk", daemon.uri), FIRST)
    daemon.restart()
    assert reader.pread(len(FIRST), 0) == FIRST


def test_migration_admits_one_more_writer_which_then_takes_over(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    source = lab.map("disk", daemon.uri)
    old = write_through(lab, source, FIRST)
    new = write_through(lab, lab.map("disk", daemon.uri, "--migration"), SECOND)
    assert try_to_map(lab, "disk", daemon.uri, "--migration").status == 1

    daemon.restart()
    assert old.pread(len(SECOND), 0) == SECOND
    assert source.stop() == 0
    new.pwrite(FIRST, 0)
    assert try_to_map(lab, "disk", daemon.uri).status == 1


def test_a_shared_export_takes_many_writers_and_all_resume(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image},shared")
    disks = [write_through(lab, lab.map("disk", daemon.uri), FIRST) for _ in range(3)]
    daemon.restart()
    for number, disk in enumerate(disks):
        disk.pwrite(SECOND, number * len(SECOND))
    assert read_at(image, 0, 3 * len(SECOND)) == 3 * SECOND


def test_unmap_frees_the_disk_at_once(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--claim-grace", "600")
    first = lab.map("disk", daemon.uri)
    write_through(lab, first, FIRST)
    lab.farblk("unmap", "disk", "--control", first.control)
    assert first.wait() == 0
    write_through(lab, lab.map("disk", daemon.uri), SECOND)


def test_a_lost_claim_is_held_for_its_owner_across_a_daemon_restart(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--claim-grace", "600")
    owner = lab.map("disk", daemon.uri)
    write_through(lab, owner, FIRST)
    owner.kill()
    assert try_to_map(lab, "disk", daemon.uri).status == 1
    daemon.restart()
    assert try_to_map(lab, "disk", daemon.uri).status == 1
    write_through(lab, owner.start(), SECOND)


@pytest.mark.parametrize("daemon_restarts", [False, True])
def test_a_client_that_was_cut_off_cannot_overwrite_its_successor(lab, daemon_restarts):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", *SHORT_GRACE)
    path = Proxy(lab, daemon.uri)
    cut_off = lab.map("disk", path.uri)
    disk = write_through(lab, cut_off, FIRST)
    path.hold()
    late = Pending(disk, FIRST)
    wait_for(lambda: FIRST in path.held, "the write to be on its way")

    successor = map_once_free(lab, daemon.uri)
    write_through(lab, successor, SECOND)
    lab.farblk("unmap", "disk", "--control", successor.control)  # The disk is free again.
    if daemon_restarts:
        daemon.restart()

    path.release()
    assert error_of(late.wait) == errno.EIO
    assert error_of(disk.pwrite, FIRST, 0) == errno.EIO
    assert read_at(image, 0, len(SECOND)) == SECOND
    cut_off.wait_for_log("farblk resume")

    # A daemon that was killed just after the unmap may hold the successor's claim a little longer.
    resume = ["resume", "disk", "--control", cut_off.control]
    wait_for(lambda: lab.farblk(*resume, status=None).status == 0, "resume to succeed")
    write_through(lab, cut_off, FIRST)
    assert read_at(image, 0, len(FIRST)) == FIRST


def test_resume_does_not_take_the_disk_from_its_holder(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", *SHORT_GRACE)
    path = Proxy(lab, daemon.uri)
    cut_off = lab.map("disk", path.uri)
    disk = write_through(lab, cut_off, FIRST)
    path.cut()
    write_through(lab, map_once_free(lab, daemon.uri), SECOND)
    path.heal()

    assert error_of(disk.pwrite, FIRST, 0) == errno.EIO
    lab.farblk("resume", "disk", "--control", cut_off.control, status=1)
    assert error_of(disk.pwrite, FIRST, 0) == errno.EIO
    assert read_at(image, 0, len(SECOND)) == SECOND


def test_direct_nbd_clients_claim_at_their_first_write(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", "tcp://127.0.0.1:0",
                        "--listen", "nbd://127.0.0.1:0")
    onlooker = lab.connect(daemon.uri_of("nbd"))
    holder = lab.map("disk", daemon.uri_of("tcp"))
    write_through(lab, holder, FIRST)
    assert onlooker.pread(len(FIRST), 0) == FIRST
    assert error_of(onlooker.pwrite, SECOND, 0) == errno.EPERM

    lab.farblk("unmap", "disk", "--control", holder.control)
    onlooker.pwrite(SECOND, 0)
    lab.connect(daemon.uri_of("nbd")).pwrite(SECOND, 0)
    assert try_to_map(lab, "disk", daemon.uri_of("tcp")).status == 1


def test_a_restart_does_not_revive_a_claim_that_has_lapsed(lab):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", *SHORT_GRACE)
    path = Proxy(lab, daemon.uri)
    source = write_through(lab, lab.map("disk", path.uri), FIRST)
    target = lab.map("disk", daemon.uri, "--migration")
    path.cut()
    claims = ["get", "exports/disk/claims", "--control", daemon.control]
    wait_for(lambda: len(lab.farblk(*claims).output.split()) == 1, "the source's claim to lapse")
    write_through(lab, target, SECOND)

    daemon.argv[daemon.argv.index("--claim-grace") + 1] = "600"
    daemon.restart()
    path.heal()
    assert error_of(source.pwrite, FIRST, 0) == errno.EIO
    assert read_at(image, 0, len(SECOND)) == SECOND


def test_an_export_that_becomes_writable_learns_who_holds_it(lab):
    image, state = lab.image(), ["--state-dir", lab.path("state"), "--claim-grace", "600"]
    onlooker = lab.daemon("--export", f"look={image},ro", *state)
    first = lab.daemon("--export", f"disk={image}", *state)
    write_through(lab, lab.map("disk", first.uri, "--session", "the-holder"), FIRST)
    first.kill()
    lab.farblk("set", "add_export", f"disk={image}", "--control", onlooker.control)
    second = try_to_map(lab, "disk", onlooker.uri)
    assert second.status == 1 and "the-holder" in second.log


def test_a_disk_under_the_search_path_is_free_again_after_its_writer_dies(lab):
    lab.image(name="disk")
    daemon = lab.daemon("--search-path", lab.dir, "--claim-grace", "2.5")
    lab.map("disk", daemon.uri).kill()
    write_through(lab, map_once_free(lab, daemon.uri), SECOND)


@pytest.mark.parametrize("holder, intruder", [("disk", "alias"), ("alias", "disk")])
def test_a_shared_name_is_no_way_round_a_claim(lab, holder, intruder):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", "--export", f"alias={image},shared",
                        "--listen", "tcp://127.0.0.1:0", "--listen", "nbd://127.0.0.1:0")
    write_through(lab, lab.map(holder, daemon.uri), FIRST)
    assert try_to_map(lab, intruder, daemon.uri).status == 1
    direct = lab.connect(f"{daemon.uri_of('nbd')}/{intruder}")
    assert error_of(direct.pwrite, SECOND, 0) == errno.EPERM
    assert read_at(image, 0, len(FIRST)) == FIRST
    assert "only one is 'shared'" in daemon.log


@pytest.mark.parametrize("kind", ["migration", "shared"])
def test_a_released_claim_stays_released(lab, kind):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}" + (",shared" if kind == "shared" else ""))
    source = lab.map("disk", daemon.uri)
    sleeper = lab.map("disk", daemon.uri, *(["--migration"] if kind == "migration" else []))
    disk = write_through(lab, sleeper, FIRST)
    lab.farblk("unmap", "disk", "--control", source.control)

    sleeper.freeze()
    lab.farblk("set", "exports/disk/release_claim", "1", "--control", daemon.control)
    write_through(lab, lab.map("disk", daemon.uri), SECOND)
    daemon.restart()
    sleeper.signal(signal.SIGCONT)
    assert error_of(disk.pwrite, FIRST, 0) == errno.EIO
    assert read_at(image, 0, len(SECOND)) == SECOND
