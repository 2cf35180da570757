"""RDMA links that can be cut, the kernel's own RNBD ends, and test programs."""
import re
import subprocess
import uuid
from pathlib import Path

from harness import BIN, wait_for

ADDRESS = "192.0.2.1"
# An emulated CPU can be silent for longer than the default allows.
PATIENT = ["--path-timeout", "10"]
# Kinds of packet, for Link.cut(). The connection manager's have the opcode of a datagram.
LARGE = "meta length > 1500"
OF_CM, OF_CONNECTIONS = "@th,64,8 == 0x64", "@th,64,8 != 0x64"


def shell(script):
    subprocess.run(["bash", "-euc", script], check=True)


def run_gtest(lab, program, pattern="*", **variables):
    env = dict(lab.env, TMPDIR=str(lab.dir), **variables)
    run = lab.run(BIN.parent / "test-bin" / program, f"--gtest_filter={pattern}", env=env)
    print(run.output)
    assert "[       OK ]" in run.output and "SKIPPED" not in run.output


class Link:
    """A veth pair with Soft-RoCE on each end: traffic within one device could not be cut."""

    def __init__(self, number):
        self._near, self._far = f"c{number}", f"s{number}"
        self.client, self.server = (f"203.0.113.{4 * number + end}" for end in (1, 2))
        self.kernel_path = f"ip:{self.client},ip:{self.server}"
        self._packets = Path(f"/sys/class/infiniband/rxe_{self._far}/ports/1/hw_counters/rcvd_pkts")
        if not self._packets.exists():
            self._create(f"02:00:00:00:0{number}:01", f"02:00:00:00:0{number}:02")

    def _create(self, near_mac, far_mac):
        shell(f"ip link add {self._near} address {near_mac} mtu 9000 type veth "
              f"peer name {self._far} address {far_mac} mtu 9000")
        for name, address, peer, peer_mac in ((self._near, self.client, self.server, far_mac),
                                              (self._far, self.server, self.client, near_mac)):
            Path(f"/proc/sys/net/ipv4/conf/{name}/accept_local").write_text("1")
            shell(f"""ip address add {address}/30 dev {name}; ip link set {name} up
                      rdma link add rxe_{name} type rxe netdev {name}
                      ip neigh replace {peer} lladdr {peer_mac} dev {name} nud permanent""")

    def uri(self, scheme, port):
        return f"{scheme}://{self.server}:{port}?src={self.client}"

    def cut(self, which="", towards=("client", "server")):
        """Drops its RDMA packets in silence, or those that match. TCP is not affected."""
        return self._add_rule(which, towards, "drop")

    def count(self, which, towards):
        return self._add_rule(which, towards, "")

    def _add_rule(self, which, towards, verdict):
        """Returns a function that says how many packets have matched."""
        names = ", ".join({"client": self._near, "server": self._far}[end] for end in towards)
        counter = f"n{uuid.uuid4().hex}"
        shell(f"nft 'add counter inet cut {counter}; add rule inet cut pre iifname {{ {names} }} "
              f"udp dport 4791 {which} counter name {counter} {verdict}'")
        listing = ["nft", "list", "counter", "inet", "cut", counter]
        return lambda: int(re.search(rb"packets (\d+)", subprocess.check_output(listing))[1])

    @property
    def packets(self):
        """How many have reached the server's end."""
        return int(self._packets.read_text())

    def wait_for_traffic(self, packets=500):
        """The default is more than heartbeats give in the time allowed."""
        target = self.packets + packets
        wait_for(lambda: self.packets >= target, f"traffic to {self.server}")


class Fabric:
    def __init__(self):
        self.first, self.second = self.links = Link(0), Link(1)
        shell("nft 'add table inet cut; "
              "add chain inet cut pre { type filter hook prerouting priority 0; }'")

    def heal(self):
        shell("nft flush chain inet cut pre")


class KernelClient:
    """Linux's rnbd_client, with one device."""

    def __init__(self, lab):
        self._lab, self.session, self._block = lab, lab.dir.name, None
        shell("modprobe rnbd-client")

    def map(self, export, port, paths=(f"ip:{ADDRESS},ip:{ADDRESS}",), mode="rw", options=()):
        """Returns the device, or raises OSError."""
        words = [f"dest_port={port}", f"sessname={self.session}", *(f"path={p}" for p in paths),
                 f"device_path={export}", f"access_mode={mode}", *options]
        Path("/sys/class/rnbd-client/ctl/map_device").write_text(" ".join(words))
        self._block, = Path("/sys/block").glob("rnbd*")
        return Path("/dev") / self._block.name

    def set(self, attribute, value):
        """Writes the session's attributes that match the pattern."""
        for path in Path("/sys/class/rtrs-client", self.session).glob(attribute):
            path.write_text(value)

    def unmap(self):
        if self._block:
            (self._block / "rnbd/unmap_device").write_text("force")
            self._block = None


def start_kernel_server(lab, **parameters):
    """Loads Linux's rnbd_server, on port 1234, until the end of the scenario."""
    settings = " ".join(f"{name}={value}" for name, value in parameters.items())
    shell(f"modprobe rtrs-server {settings}; modprobe rnbd-server")
    lab.defer(lambda: shell("rmmod rnbd-server rtrs-server"))


def exercise_filesystem(lab, device):
    """mkfs, mount, fsync, discard and fio verify. Returns the name and bytes of a file left."""
    mount, contents = lab.path("mount"), bytes(range(256)) * 1200
    mount.mkdir()
    lab.run("mkfs.ext4", "-qF", device)
    lab.run("mount", device, mount)
    try:
        with open(mount / "kept", "wb") as file:
            file.write(contents)
        lab.run("sync", mount / "kept")
        lab.fio(mount / "fio", size="4m").result()
        (mount / "fio").unlink()
        lab.run("sync", "-f", mount)
        lab.run("fstrim", mount)
    finally:
        lab.run("umount", mount)
    return "kept", contents


def check_filesystem(lab, image, name, contents):
    lab.run("e2fsck", "-fn", image)
    copy = lab.path("copy")
    lab.run("debugfs", "-R", f"dump {name} {copy}", image)
    assert copy.read_bytes() == contents
