"""Shorthands for the scenarios about farblkd itself."""
import nbd
import pytest

from harness import LISTEN

NBD = "nbd://127.0.0.1:0"
both_ways = pytest.mark.parametrize("way", ["direct", "mapping"])


def serve(lab, way, target, *arguments, **options):
    """Exports `target` as "disk". Returns the daemon, and an NBD URI that leads there by `way`."""
    daemon = lab.daemon("--export", f"disk={target}", "--listen", LISTEN, "--listen", NBD,
                        *arguments, **options)
    if way == "direct":
        return daemon, daemon.uri_of("nbd") + "/disk"
    return daemon, lab.map("disk", daemon.uri).uri


def get(lab, server, attribute):
    return lab.farblk("get", attribute, "--control", server.control).output.removesuffix("\n")


def put(lab, server, attribute, value, **options):
    return lab.farblk("set", attribute, value, "--control", server.control, **options)


def error_of(call, *arguments):
    """The name of the errno value with which a libnbd call fails, or None."""
    try:
        call(*arguments)
    except nbd.Error as error:
        return error.errno or "unknown"
    return None
