"""Network namespaces that stand for machines."""
from pathlib import Path

from harness import wait_for


class Network:
    """A namespace of its own. A command runs in it after `prefix`."""

    def __init__(self, lab, parent=None):
        self._lab = lab
        unshare = [*parent.prefix, "unshare"] if parent else ["unshare", "--map-root-user"]
        self.pid = lab.spawn(*unshare, "--net", "sleep", "infinity").pid
        wait_for(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n", "a namespace")
        self.prefix = ["nsenter", "--preserve-credentials", "--user", "--net", "--target", self.pid]
        self.ip("link set lo up")

    def ip(self, command):
        self._lab.run(*self.prefix, "ip", *command.split())

    def connect(self, other, name, subnet):
        self.ip(f"link add {name} type veth peer name {name} netns {other.pid}")
        for number, end in enumerate((self, other), 1):
            end.ip(f"address add {subnet}.{number}/24 dev {name}")
            end.ip(f"link set {name} up")
