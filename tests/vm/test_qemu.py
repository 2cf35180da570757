"""A real guest checks its own writes through all that an operator may do. One boot serves all."""
import os
import shlex
import struct

from harness import MIB, read_at, wait_for
from recipes import blocks_of, run_block
from virtual_machine import VirtualMachine, boot_files


def test_kills_a_resize_and_a_migration(lab):
    image, boot = lab.image(), boot_files(lab)
    daemon = lab.daemon("--export", f"disk={image}")
    mapping = lab.map("disk", daemon.uri, "--vhost", lab.path("vhost"), "--checksum",
                      "--queues", "2")
    machine = VirtualMachine(lab, boot, mapping.uri)
    machine.wait_for_progress()
    assert "serial disk, queues 0 1" in machine.process.output

    def grow(size):
        lab.farblk("set", "exports/disk/resize", size, "--control", daemon.control)

    def check_size(size):
        machine.wait_for_size(size)
        assert read_at(image, size - 8, 8) == struct.pack("Q", size)

    for program in mapping, daemon, mapping, mapping:
        program.restart()
        machine.wait_for_progress()
    grow(96 * MIB)
    check_size(96 * MIB)

    # An upgrade, during which the disk grows.
    assert mapping.stop() == 0
    grow(128 * MIB)
    mapping.start()
    check_size(128 * MIB)

    on_destination, on_source = blocks_of("virtual-machines", "A live migration", {
        "/run/vm1.sock": lab.path("vhost"), "tcp://192.0.2.1": daemon.uri, "vm1": "disk"})
    assert on_destination.startswith("farblk map disk ")
    other = lab.map("disk", [], *shlex.split(on_destination)[3:])
    address = f"unix:{lab.path('migration')}"
    source, machine = machine, VirtualMachine(lab, boot, other.uri, "-S", "-incoming", address)
    source.command("migrate-set-parameters", max_bandwidth=100 * MIB, downtime_limit=500)
    source.command("migrate", uri=address)
    wait_for(lambda: source.command("query-migrate")["status"] in ("completed", "failed"))
    assert source.command("query-migrate")["status"] == "completed"
    wait_for(lambda: machine.command("query-status")["status"] == "paused")
    pairs = zip(source.page_checksums(), machine.page_checksums())
    assert [page for page, (sent, arrived) in enumerate(pairs) if sent != arrived] == []
    machine.command("cont")
    source.process.stop()
    run_block(lab, on_source, FARBLK_RUNTIME_DIR=os.path.dirname(mapping.control))
    assert mapping.wait() == 0
    machine.wait_for_progress(1000)  # Enough to check every buffer.
    other.restart()
    machine.wait_for_progress()

    # Last, since Debian's qemu notices no further restart after one that it slept through.
    machine.command("stop")
    other.restart()
    other.wait_for_log("is connected")
    machine.command("cont")
    machine.wait_for_progress()
    assert "refused" not in mapping.log + other.log
