"""A disk that cannot be opened keeps no other from being served, and is tried again."""
import os
import signal

import nbd
import pytest

from daemon_tools import NBD, ask, get, listed, put
from harness import FARBLKD, LISTEN, Pending, wait_for


@pytest.mark.parametrize("origin", ["config", "command"])
def test_a_missing_disk_is_waited_for_while_the_others_are_served(lab, origin):
    image, config = lab.image(), lab.path("config")
    config.write_text(f"[export.good]\npath = {lab.image()}\n"
                      + (f"[export.late]\npath = {image}\n" if origin == "config" else ""))
    daemon = lab.daemon("--config", config, "--listen", LISTEN)
    if origin == "command":
        ask(lab, daemon, "export add", "late", image)
    mapping = lab.map("late", daemon.uri)
    disk = lab.connect(mapping.uri)
    daemon.kill()
    image.rename(lab.dir / "aside")
    daemon.start()

    lab.connect(lab.map("good", daemon.uri).uri).pwrite(b"x", 0)
    write, newcomer = Pending(disk, b"late"), lab.map("late", daemon.uri, "--read-only", wait=False)
    for client in mapping, newcomer:
        client.wait_for_log("unavailable")
    cause, = ask(lab, daemon, "status", "--check", status=1).output.splitlines()
    assert cause.startswith("export late: unavailable") and str(image) in cause
    assert str(image) in lab.run(*daemon.argv, "--check", status=1).log
    put(lab, daemon, "reload", "1")

    (lab.dir / "aside").rename(image)
    write.wait()
    assert lab.connect(newcomer.wait_until_ready().uri).pread(4, 0) == b"late"
    ask(lab, daemon, "status", "--check")


def test_a_disk_that_hangs_or_is_locked_does_not_hold_up_the_start(lab, storage):
    file, locked = storage.as_file(), lab.image()
    holder = lab.daemon("--export", f"a={locked}")
    with storage.frozen_file():
        daemon = lab.daemon("--export", f"hung={file}", "--export", f"locked={locked}",
                            "--export", f"good={lab.image(name='good')}", "--search-path", lab.dir,
                            "--listen", NBD)
        patient = lab.spawn("nbdinfo", "--size", daemon.uri_of("nbd") + "/hung")
        lab.connect(f"{daemon.uri_of('nbd')}/{lab.image().name}").pread(1, 0)
        exports = listed(lab, daemon, "export")
        assert exports["good"]["status"] == "available"
        assert "being opened" in exports["hung"]["problem"]
        wait_for(lambda: "another farblkd" in get(lab, daemon, "exports/locked/problem"))
    assert patient.wait() == 0
    holder.stop()
    wait_for(lambda: ask(lab, daemon, "status", "--check", status=None).status == 0, "both disks")


def test_a_stop_does_not_wait_for_a_disk_that_is_still_being_opened(lab, storage):
    file = storage.as_file()
    with storage.frozen_file():
        daemon = lab.daemon("--export", f"hung={file}", "--export", f"good={lab.image()}")
        daemon.signal(signal.SIGTERM)
        wait_for(lambda: not os.path.exists(daemon.control), "the daemon to stop")
    assert daemon.wait() == 0


def test_an_unavailable_export_is_no_way_round_its_rules(lab):
    (lab.dir / "pool").mkdir()
    image = lab.image(name="pool/secret")
    lab.daemon("--export", f"a={image}")
    daemon = lab.daemon("--listen", LISTEN, "--listen", NBD, "--search-path", "pool,ro",
                        "--export", f"named={image},allow=192.0.2.1")
    assert get(lab, daemon, "exports/named/status") == "unavailable"
    with pytest.raises(nbd.Error):
        lab.connect(daemon.uri_of("nbd") + "/secret")
    stranger = lab.map("named", daemon.uri, wait=False)
    assert stranger.wait() == 1 and "no such export" in stranger.log


def test_a_daemon_with_only_a_mistyped_path_exits(lab):
    assert "typo.img" in lab.run(FARBLKD, "--listen", LISTEN, "--state-dir", "state",
                                 "--export", "a=typo.img", status=1).log
