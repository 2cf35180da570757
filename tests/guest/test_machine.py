"""The guest has what the other scenarios rely on. If this fails, look at scripts/guest first."""

import pathlib
import subprocess


def test_has_soft_roce_and_the_block_drivers():
    for device in "rxe0", "rxe1":
        assert "ACTIVE" in pathlib.Path(f"/sys/class/infiniband/{device}/ports/1/state").read_text()
    subprocess.run(["modprobe", "-n", "-a", "nbd", "rnbd-client", "rnbd-server"], check=True)
    assert pathlib.Path("/dev/vda").is_block_device()
