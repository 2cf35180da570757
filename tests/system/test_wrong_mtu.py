"""A network that passes only small packets is an outage like any other."""
import errno
from pathlib import Path

import pytest

from harness import KIB, Pending, error_of, read_at, wait_for

BLOCK = b"data" * KIB
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c",
               'ip link set lo up mtu 1500 && exec "$@"', "sh"]


@pytest.mark.parametrize("session", ["kept", "lost"])
def test_io_fails_at_the_limit_and_works_again_with_the_network(lab, session):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", prefix=OWN_NETWORK)
    beside = ["nsenter", "--preserve-credentials", "--user", "--net", "--target", daemon.pid]
    holder = lab.spawn(*beside, "sleep", "infinity")  # Keeps the network across a restart.
    wait_for(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", "it to enter")
    beside[-1] = holder.pid
    mapping = lab.map("disk", daemon.uri, "--outage-limit", "2", "--path-timeout", "0.5",
                      prefix=beside)
    disk = lab.connect(mapping.uri)
    # A token bucket drops each packet that is larger than the bucket.
    lab.run(*beside, "tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "1gbit",
            "burst", "1000", "latency", "50ms")
    if session == "lost":
        daemon.argv[:len(OWN_NETWORK)] = map(str, beside)
        daemon.restart()
    # More than there are slots, so that some wait for one.
    writes = [Pending(disk, b"late" * KIB) for _ in range(300)]
    assert {error_of(write.wait) for write in writes} == {errno.EIO}

    lab.run(*beside, "tc", "qdisc", "del", "dev", "lo", "root")
    wait_for(lambda: error_of(disk.pwrite, BLOCK, 0) == 0, "I/O to work again")
    disk.flush()
    assert read_at(image, 0, len(BLOCK)) == BLOCK
