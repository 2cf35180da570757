"""A network that passes only small packets is an outage like any other."""
import errno
import re
from pathlib import Path

import pytest

from harness import FARBLK, KIB, Pending, error_of, read_at, wait_for

BLOCK = b"data" * KIB
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c",
               'ip link set lo up mtu 1500 && exec "$@"', "sh"]


def prefix_for_network_of(process):
    return ["nsenter", "--preserve-credentials", "--user", "--net", "--target", process.pid]


def pass_only_small_packets(lab, beside):
    """A token bucket drops each packet that is larger than the bucket."""
    lab.run(*beside, "tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "1gbit",
            "burst", "1000", "latency", "50ms")


@pytest.mark.parametrize("session", ["kept", "lost"])
def test_io_fails_at_the_limit_and_works_again_with_the_network(lab, session):
    image = lab.image()
    daemon = lab.daemon("--export", f"disk={image}", prefix=OWN_NETWORK)
    beside = prefix_for_network_of(daemon)
    holder = lab.spawn(*beside, "sleep", "infinity")  # Keeps the network across a restart.
    wait_for(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", "it to enter")
    beside[-1] = holder.pid
    mapping = lab.map("disk", daemon.uri, "--outage-limit", "2", "--path-timeout", "0.5",
                      prefix=beside)
    disk = lab.connect(mapping.uri)
    pass_only_small_packets(lab, beside)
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


def test_doctor_blames_the_mtu(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", prefix=OWN_NETWORK)
    beside = prefix_for_network_of(daemon)
    pass_only_small_packets(lab, beside)
    report = lab.run(*beside, FARBLK, "doctor", "--path", daemon.uri, status=1).output
    assert re.search(r"^ok +small packets.*\nFAILED +full size.*\n +fix: .*MTU", report, re.M)
