"""Gives every scenario, on the host or in the guest, a `lab`: see system/harness.py."""
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")


@pytest.fixture
def lab():
    from harness import Lab
    with Lab() as scratch:
        yield scratch


@pytest.fixture
def storage(lab):
    from faulty_storage import FaultyStorage
    faulty = FaultyStorage(lab)
    yield faulty
    faulty.let_go()


@pytest.fixture
def memory_image():
    """A sparse file of 64 MiB in tmpfs."""
    with tempfile.NamedTemporaryFile(prefix="farblk-", dir="/dev/shm") as file:
        file.truncate(64 << 20)
        yield Path(file.name)


@pytest.fixture(scope="module")
def ceph():
    from ceph_cluster import Ceph
    from harness import PATIENCE, Lab
    with Lab(time_limit=15 * PATIENCE) as home:
        yield Ceph(home)
