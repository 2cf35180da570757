"""An image that is deleted, moved or truncated under the daemon does not go unnoticed."""
import json
import os
import re

import pytest

from daemon_tools import both_ways, error_of, get, put, serve
from harness import MIB, read_at, wait_for

DATA = b"kept" * 1024


def problem_of(lab, daemon):
    status = json.loads(lab.farblk("status", "--json", "--control", daemon.control).output)
    return status["exports"][0]["problem"]


@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_a_deleted_image_is_reported_with_a_command_that_saves_it(lab, how):
    image = lab.image(MIB)
    daemon, uri = serve(lab, "mapping", image)
    lab.connect(uri).pwrite(DATA, 0)
    assert problem_of(lab, daemon) == ""
    image.unlink() if how == "deleted" else lab.image(MIB).rename(image)

    assert "deleted" in problem_of(lab, daemon)
    assert "deleted" in lab.farblk("status", "--control", daemon.control).output
    command = daemon.wait_for_log("error: export disk: .*'(cp .*) NEW-FILE'")[1]
    lab.run(*command.split(), "saved")
    assert read_at(lab.dir / "saved", 0, len(DATA)) == DATA


def test_a_moved_image_is_a_problem_until_it_is_back(lab):
    image = lab.image(MIB)
    daemon, _ = serve(lab, "direct", image)
    elsewhere = image.rename(lab.path("elsewhere"))
    assert f"moved to {elsewhere}" in problem_of(lab, daemon)
    elsewhere.rename(image)
    assert problem_of(lab, daemon) == ""


@both_ways
@pytest.mark.parametrize("options", ["", ",direct"])
@pytest.mark.parametrize("offset", [2 * MIB, 4 * MIB - len(DATA)], ids=["middle", "last_block"])
def test_a_write_does_not_grow_a_truncated_image_back(lab, way, options, offset):
    image = lab.image(4 * MIB)
    daemon, uri = serve(lab, way, f"{image}{options}")
    disk = lab.connect(uri)
    disk.pwrite(DATA, MIB)
    disk.flush()
    os.truncate(image, MIB)

    assert error_of(disk.pwrite, DATA, offset) in ("ENOSPC", "EIO")
    assert image.stat().st_size == MIB
    assert error_of(disk.pread, len(DATA), MIB)
    assert re.search(f"cut down from {4 * MIB} bytes", problem_of(lab, daemon))
    daemon.wait_for_log("error: export disk: .*cut down")
    put(lab, daemon, "exports/disk/resize", "auto")
    assert get(lab, daemon, "exports/disk/problem") == ""


def test_a_mapping_blocks_even_if_the_image_is_grown_back_at_once(lab):
    image = lab.image(4 * MIB)
    daemon, uri = serve(lab, "mapping", image)
    disk = lab.connect(uri)
    os.truncate(image, 0)
    assert error_of(disk.pwrite, DATA, 0)
    os.truncate(image, 4 * MIB)
    wait_for(lambda: error_of(disk.pread, 512, 0) == "EIO", "the mapping to block")
