"""Random changes to an export, each followed by a snapshot and a backup that is checked."""
import json
import os
import random

from daemon_tools import ask
from harness import KIB, MIB
from proxy import Proxy


def seeded_random():
    seed = int(os.environ.get("FARBLK_TEST_SEED", random.randrange(1 << 32)))
    print(f"repeat it with FARBLK_TEST_SEED={seed}")
    return random.Random(seed)


def backup(lab, snapshot, file, path, *options, **expected):
    done = lab.farblk("backup", snapshot, file, "--path", path, "--json", *options, **expected)
    return json.loads(done.output)


def blocks_in(ranges):
    return {block for offset, length in ranges
            for block in range(offset // 4096, (offset + length + 4095) // 4096)}


def block_of(data, number):
    return data[number * 4096:(number + 1) * 4096]


def dirty_ranges(lab, uri, *baselines):
    """For each baseline, asked for in one connection beside the allocation."""
    contexts = [f"qemu:dirty-bitmap:{name}" for name in baselines]
    disk = lab.connect(uri, meta_contexts=["base:allocation", *contexts])
    dirty, reached = {context: [] for context in contexts}, {}

    def note(context, offset, entries, _error):
        for length, state in zip(entries[::2], entries[1::2]):
            if context in dirty and state:
                assert state == 1
                dirty[context].append((offset, length))
            offset += length
        reached[context] = offset

    while (offset := min(reached.values(), default=0)) < disk.get_size():
        disk.block_status(disk.get_size() - offset, offset, note)
    assert len(reached) == 1 + len(contexts)
    return [dirty[context] for context in contexts]


class ChangingDisk:
    def __init__(self, lab, daemon, name):
        self.lab, self.daemon, self.name, self.random = lab, daemon, name, seeded_random()
        self.uri = f"{daemon.uri_of('nbd')}/{name}"

    def ask(self, command, *arguments, **expected):
        return ask(self.lab, self.daemon, command, self.name, *arguments, **expected)

    def contents(self, snapshot=None):
        disk = self.lab.connect(self.uri + (f"@{snapshot}" if snapshot else ""))
        return bytes(disk.pread(disk.get_size(), 0))

    def change(self, count):
        """Returns the ranges that it has touched."""
        disk, touched = self.lab.connect(self.uri), []
        for _ in range(count):
            length = self.random.choice([512, 4 * KIB, 12 * KIB, 68 * KIB, 300 * KIB])
            offset = self.random.randrange(0, disk.get_size() - length + 1, 512)
            kind = self.random.choice(["noise", "noise", "text", "zero", "trim"])
            if kind in ("noise", "text"):
                unit = self.random.randbytes(length if kind == "noise" else 8)
                disk.pwrite(unit * (length // len(unit)), offset)
            else:
                getattr(disk, kind)(length, offset)
            touched.append((offset, length))
        disk.shutdown()
        return touched

    def check_nights(self, file, nights, slack=0):
        """`slack` is what the storage may report beyond the blocks that were touched."""
        network = Proxy(self.lab, self.daemon.uri)
        self.change(40)
        self.ask("snapshot create", "night0")
        assert backup(self.lab, f"{self.name}@night0", file, network.uri)["full"]
        assert (before := file.read_bytes()) == self.contents()

        for night in range(1, nights + 1):
            old, new, touched = f"night{night - 1}", f"night{night}", []
            if self.random.randrange(3) == 0:
                self.ask("export resize", "+1M")
                touched.append((len(before), MIB))
            touched += self.change(self.random.randrange(12))
            self.ask("snapshot create", new, "--keep", 3)
            received = network.received
            outcome = backup(self.lab, f"{self.name}@{new}", file, network.uri)
            now = self.contents(new)
            assert file.read_bytes() == now and not outcome["full"]
            assert outcome["read_bytes"] <= len(blocks_in(touched)) * 4096 + slack
            assert network.received - received <= outcome["read_bytes"] * 1.1 + 64 * KIB

            listed = json.loads(self.ask("snapshot diff", old, new, "--json").output)["ranges"]
            listed = blocks_in((one["offset"], one["length"]) for one in listed)
            dirty, = dirty_ranges(self.lab, f"{self.uri}@{new}", old)
            differing = {block for block in range(len(now) // 4096)
                         if block_of(before, block) != block_of(now, block)}
            assert differing <= listed == blocks_in(dirty)
            before = now
