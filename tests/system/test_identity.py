"""Promise 4: a mapping resumes only on the disk that it had, with all that it wrote there."""
import errno
import os
import subprocess

import pytest

from daemon_tools import get
from harness import MIB, error_of, read_at, wait_for
from proxy import Proxy
from state_files import rewrite_state

MINE, THEIRS = b"mine" * 1024, b"them" * 1024


def replace_with_another_file(image):
    other = image.with_name("other")
    other.write_bytes(bytes(image.stat().st_size))
    other.rename(image)


def delete_and_make_anew(image):
    """ext4 gives the new file the old one's inode number."""
    size = image.stat().st_size
    image.unlink()
    image.write_bytes(bytes(size))


def shrink(image):
    os.truncate(image, image.stat().st_size // 2)


def mapped_and_written(lab, export_options=""):
    image = lab.image(MIB)
    daemon = lab.daemon("--export", f"disk={image}{export_options}")
    mapping = lab.map("disk", daemon.uri)
    disk = lab.connect(mapping.uri)
    disk.pwrite(MINE, 0)
    disk.flush()
    return image, daemon, mapping, disk


@pytest.mark.parametrize("change", [replace_with_another_file, delete_and_make_anew, shrink])
def test_a_changed_disk_is_refused_until_the_operator_resumes(lab, change):
    image, daemon, mapping, disk = mapped_and_written(lab)
    daemon.kill()
    change(image)
    before = image.read_bytes()
    daemon.start()

    assert error_of(disk.pwrite, MINE, 8192) == errno.EIO
    assert error_of(disk.pread, 512, 0) == errno.EIO
    assert image.read_bytes() == before
    mapping.wait_for_log("farblk resume")

    lab.farblk("resume", "disk", "--control", mapping.control)
    lab.connect(mapping.uri).pwrite(MINE, 8192)
    assert read_at(image, 8192, len(MINE)) == MINE


def test_a_restarted_client_remembers_which_disk_it_had(lab):
    image, daemon, mapping, _ = mapped_and_written(lab)
    mapping.kill()
    daemon.kill()
    replace_with_another_file(image)
    daemon.start()

    assert error_of(lab.connect(mapping.start().uri).pwrite, MINE, 0) == errno.EIO
    assert image.read_bytes() == bytes(MIB)


def test_a_grown_disk_is_still_the_same_one(lab):
    image, daemon, _, disk = mapped_and_written(lab)
    daemon.kill()
    os.truncate(image, 2 * MIB)
    daemon.start()
    assert disk.pread(len(MINE), 0) == MINE


def test_a_given_id_follows_the_disk_to_another_file(lab):
    image, daemon, _, disk = mapped_and_written(lab, ",id=volume-7")
    daemon.kill()
    replace_with_another_file(image)
    daemon.start()
    assert disk.pread(512, 0) == bytes(512)


def test_another_server_at_the_same_address_is_refused(lab):
    image, other = lab.image(MIB), lab.image(MIB)
    path = Proxy(lab, lab.daemon("--export", f"disk={image}").uri)
    disk = lab.connect(lab.map("disk", path.uri).uri)
    disk.pwrite(MINE, 0)
    disk.flush()

    path.target = lab.daemon("--export", f"disk={other}").uri
    path.heal()
    assert error_of(disk.pwrite, MINE, 0) == errno.EIO
    assert other.read_bytes() == bytes(MIB)


@pytest.mark.parametrize("victim", ["daemon", "mapping"])
@pytest.mark.parametrize("damage", [lambda text: b"", lambda text: text[:len(text) // 2],
                                    lambda text: text[:30] + bytes([text[30] ^ 1]) + text[31:]],
                         ids=["emptied", "cut_short", "one_bit"])
def test_a_damaged_state_file_is_named_and_never_taken_for_a_fresh_start(lab, victim, damage):
    _, daemon, mapping, _ = mapped_and_written(lab)
    program = daemon if victim == "daemon" else mapping
    program.kill()
    folders = "state*" if victim == "daemon" else "client*"
    damaged = {file: damage(file.read_bytes()) for file in lab.dir.glob(f"{folders}/**/*")
               if file.is_file() and file.stat().st_size > 30}
    assert damaged
    for file, text in damaged.items():
        file.write_bytes(text)

    assert program.start(wait=False).wait() == 1
    assert "damaged" in program.log
    assert any(file.name in program.log for file in damaged)
    assert all(file.read_bytes() == text for file, text in damaged.items())


def test_another_image_mounted_at_the_same_path_is_refused(lab):
    def mount(image):
        ready = lab.path("ready")
        lab.spawn("nbdfuse", "-P", ready, folder / "disk", "--command", "nbdkit", "-s", "file",
                  image)
        wait_for(ready.exists, "nbdfuse to start")

    def unmount():
        return subprocess.run(["fusermount3", "-qu", folder]).returncode == 0

    folder, other = lab.path("mount"), lab.image(MIB)
    folder.mkdir()
    lab.defer(unmount)
    mount(lab.image(MIB))
    daemon = lab.daemon("--export", f"disk={folder}/disk")
    disk = lab.connect(lab.map("disk", daemon.uri).uri)
    disk.pwrite(MINE, 0)
    daemon.restart()
    disk.flush()

    assert daemon.stop() == 0
    wait_for(unmount, "the file to be free")
    mount(other)
    daemon.start()
    assert error_of(disk.pwrite, MINE, 0) == errno.EIO
    assert other.read_bytes() == bytes(MIB)
    assert "give the export an id=" in daemon.log


def test_state_under_the_first_releases_id_carries_over(lab):
    image, daemon, mapping, _ = mapped_and_written(lab)
    inode, born = lab.run("stat", "-c", "%i %.9W", image).output.split()
    if float(born) == 0:
        pytest.skip("the first release named a file by its time of birth, which this one lacks")
    new_id, old_id = get(lab, daemon, "exports/disk/disk_id"), f"file:{inode}:{born}"
    mapping.kill()
    daemon.kill()
    claims, = lab.dir.glob("state*/*.claims")
    old_name = old_id.replace(".", "%2e")
    rewrite_state(claims, disk=old_id)
    rewrite_state(claims, claims.with_name(old_name + ".sync-error"), errno=errno.EIO)
    claims.rename(claims.with_name(old_name + ".claims"))
    rewrite_state(next(lab.dir.glob("client*/*.evidence")), disk=old_id)

    daemon.start()
    assert get(lab, daemon, "exports/disk/disk_id") == new_id != old_id
    assert get(lab, daemon, "exports/disk/sync_error") == os.strerror(errno.EIO)
    assert lab.map("disk", daemon.uri, wait=False).wait() == 1
    lab.connect(mapping.start().uri).pwrite(THEIRS, 0)
    assert not list(claims.parent.glob(old_name + ".*"))


def test_following_the_warning_about_an_id_does_not_block_a_mapping(lab, storage):
    daemon = lab.daemon("--export", f"disk={storage.as_file()}")
    disk = lab.connect(lab.map("disk", daemon.uri).uri)
    disk.pwrite(MINE, 0)
    daemon.argv[daemon.argv.index("--export") + 1] += ",id=volume-7"
    for _ in range(2):
        daemon.restart()
        disk.pwrite(THEIRS, 0)


def test_a_disk_with_a_given_id_leaves_the_state_under_its_own_alone(lab):
    """Another disk may have the same serial number, which is a reason to give an id."""
    image, daemon, _, disk = mapped_and_written(lab)
    common = get(lab, daemon, "exports/disk/disk_id")
    daemon.argv[daemon.argv.index("--export") + 1] = f"twin={image},id=twin"
    daemon.argv += ["--export", f"disk={lab.image(MIB)},id={common}"]
    daemon.restart()
    disk.pwrite(MINE, 0)
