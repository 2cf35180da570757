"""Shorthands for the scenarios about farblkd itself."""
import http.client
import json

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


def ask(lab, server, command, *arguments, **options):
    """Runs a subcommand of one or two words, such as "export add", against `server`."""
    return lab.farblk(*command.split(), "--control", server.control, *arguments, **options)


def listed(lab, daemon, kind, *arguments):
    """`farblk export list` or `farblk snapshot list`, by name."""
    listing = json.loads(ask(lab, daemon, f"{kind} list", "--json", *arguments).output)
    return {one["name"]: one for one in listing[kind + "s"]}


def samples_in(text):
    return dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))


def metrics_page(server):
    port = server.wait_for_log(r"http://127.0.0.1:(\d+)/metrics")[1]
    connection = http.client.HTTPConnection("127.0.0.1", int(port))
    connection.request("GET", "/metrics")
    page = connection.getresponse().read().decode()
    connection.close()
    return page


def scrape(server):
    return samples_in(metrics_page(server))


def error_of(call, *arguments):
    """The name of the errno value with which a libnbd call fails, or None."""
    try:
        call(*arguments)
    except nbd.Error as error:
        return error.errno or "unknown"
    return None
