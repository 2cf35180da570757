"""The sector size is what the operator says, and never changes under a mapping."""
import os
from concurrent.futures import ThreadPoolExecutor

import nbd
import pytest

from daemon_tools import both_ways, error_of, get, serve
from harness import KIB, MIB, read_at, wait_for
from state_files import rewrite_state


def with_4k_blocks(lab, image):
    """An NBD server that fails every smaller request."""
    socket, ready = lab.path("socket"), lab.path("pid")
    lab.spawn("nbdkit", "-f", "-U", socket, "-P", ready, "--filter=blocksize-policy", "file", image,
              "blocksize-minimum=4096", "blocksize-preferred=4096", "blocksize-error-policy=error")
    wait_for(ready.exists, "nbdkit to start")
    return f"nbd+unix:///?socket={socket}"


@both_ways
def test_clients_write_the_sectors_of_one_block_at_the_same_time(lab, way):
    image, data, clients = lab.image(MIB), os.urandom(256 * KIB), 4
    _, uri = serve(lab, way, with_4k_blocks(lab, image) + ",sector-size=512", "--threads", "2")

    def write_share(number):
        disk = lab.connect(uri)
        assert disk.get_block_size(nbd.SIZE_MINIMUM) == 512
        for offset in range(number * 512, len(data), clients * 512):
            disk.pwrite(data[offset:offset + 512], offset)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(write_share, range(clients)))
    assert read_at(image, 0, len(data)) == data


def test_larger_sectors_than_the_storage_needs_are_enforced(lab):
    daemon, uri = serve(lab, "mapping", f"{lab.image(MIB + 512)},sector-size=4K")
    disk = lab.connect(uri, strict=False)
    assert (disk.get_block_size(nbd.SIZE_MINIMUM), disk.get_size()) == (4096, MIB)
    assert error_of(disk.pwrite, bytes(512), 0) == "EINVAL"
    assert get(lab, daemon, "exports/disk/sector_size") == "4096"
    assert "last 512 bytes" in daemon.log


@pytest.mark.parametrize("exports, words", [
    (["a={},sector-size=520"], "expected 512"),
    (["a={},sector-size=512", "b={}"], "another setting of 'sector-size'"),
])
def test_a_bad_sector_size_is_refused(lab, exports, words):
    image = lab.image()
    daemon = lab.daemon(*(f"--export={spec.format(image)}" for spec in exports), wait=False)
    assert daemon.wait() != 0 and words in daemon.log


def partition(lab, image, sector_size):
    lab.run("sh", "-c", f"printf 'g\\nw\\n' | fdisk --sector-size {sector_size} {image}")


@pytest.mark.parametrize("written_for, other", [(512, 4096), (4096, 512)])
def test_a_new_disk_gets_the_sectors_of_its_gpt(lab, written_for, other):
    image = lab.image()
    partition(lab, image, written_for)
    wrong = lab.daemon("--export", f"disk={image},ro,sector-size={other}")
    assert f"export it with sector-size={written_for}" in wrong.log
    daemon = lab.daemon("--export", f"disk={image}")
    assert max(int(get(lab, daemon, "exports/disk/block_size")), 512) == written_for
    assert "GPT" not in daemon.log


@pytest.mark.parametrize("is_from_0_6_0", [False, True])
def test_a_disk_in_use_keeps_its_sectors_whatever_is_written_to_it(lab, is_from_0_6_0):
    other = lab.image()
    partition(lab, other, 4096)
    daemon, uri = serve(lab, "mapping", lab.image())
    disk = lab.connect(uri)
    disk.pwrite(read_at(other, 0, 32 * KIB), 0)
    daemon.kill()
    if is_from_0_6_0:
        rewrite_state(next(lab.dir.glob("state*/*.claims")), **{"sector-size": None})
    daemon.start()
    disk.pwrite(b"x" * 512, MIB + 512)


def test_a_disk_keeps_its_sectors_when_its_storage_gets_larger_blocks(lab):
    image = lab.image(MIB)
    daemon, uri = serve(lab, "mapping", f"{image},id=x,sector-size=512")
    disk = lab.connect(uri)
    daemon.argv[daemon.argv.index("--export") + 1] = f"disk={with_4k_blocks(lab, image)},id=x"
    assert daemon.stop() == 0
    daemon.start()
    disk.pwrite(b"x" * 512, 512)
    assert read_at(image, 0, 1024) == bytes(512) + b"x" * 512


def test_a_mapping_does_not_resume_on_larger_sectors(lab):
    image = lab.image(MIB)
    daemon = lab.daemon("--export", f"disk={image},id=x,sector-size=512")
    mapping = lab.map("disk", daemon.uri)
    disk = lab.connect(mapping.uri)
    disk.pwrite(b"a" * 512, 512)
    disk.flush()

    def serve_again(target):
        daemon.kill()
        daemon.argv[daemon.argv.index("--export") + 1] = f"disk={target}"
        daemon.start()

    def resume():
        return lab.farblk("resume", "disk", "--control", mapping.control, status=None)

    upstream = with_4k_blocks(lab, image)
    serve_again(f"{upstream},id=x,sector-size=4096")
    mapping.wait_for_log("grown from 512 to 4096.*sector-size=")
    assert "blocked" in lab.farblk("status", "--control", mapping.control).output
    assert "grown from 512" in resume().log

    serve_again(f"{upstream},id=x,sector-size=512")
    wait_for(lambda: resume().status == 0, "resume to succeed")
    disk.pwrite(b"b" * 512, 1024)
    assert read_at(image, 512, 1024) == b"a" * 512 + b"b" * 512


def test_a_mapping_keeps_its_sector_size_if_that_of_the_export_falls(lab):
    daemon, uri = serve(lab, "mapping", f"{lab.image(MIB)},sector-size=4096")
    spec = daemon.argv.index("--export") + 1
    for option in ",sector-size=512", ",sector-size=4096":
        daemon.argv[spec] = daemon.argv[spec].partition(",")[0] + option
        daemon.restart()
        lab.connect(uri).pwrite(bytes(4096), 0)
