"""A server with forty guests, as status, top, the metrics and the dashboard show it."""
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios

import pytest

from daemon_tools import NBD, ask, get, metrics_page, samples_in, scrape
from harness import FARBLK, KIB, LISTEN, MIB, SOURCE, wait_for

METRICS = "--metrics", "127.0.0.1:0"
DASHBOARD = SOURCE / "packaging/grafana-dashboard.json"


@pytest.fixture
def server(lab):
    (folder := lab.dir / ("a-folder-with-a-long-name-" * 3)).mkdir()
    exports = [f"--export=guest{number:02}={lab.image(MIB, f'{folder}/{number}.img')}"
               for number in range(40)]
    return lab.daemon(*exports, f"--export=lost={folder}/none", "--listen", LISTEN)


def test_status_fits_leads_with_what_is_wrong_and_takes_names(lab, server):
    mappings = [lab.map(f"guest{number:02}", server.uri, "--session", f"s{number}")
                for number in range(5)]
    lines = ask(lab, server, "status").output.splitlines()
    assert lines[0].startswith("export lost: unavailable") and len(lines) < 55
    assert "5 sessions have 5 paths" in lines[-1]

    one = ask(lab, server, "status", "guest03").output
    assert "s3" in one and "ip:127.0.0.1" in one and not re.search("guest04|s4|lost", one)
    assert get(lab, server, "exports/guest03/path") in "".join(one.split())
    for line in lines + one.splitlines() + ask(lab, mappings[0], "status").output.splitlines():
        assert len(line) <= 80
    report = json.loads(ask(lab, server, "status", "guest03", "s4", "--json").output)
    names = [one["name"] for one in report["exports"] + report["sessions"]]
    assert names == ["guest03", "s3", "s4"]
    ask(lab, server, "status", "--check", "guest03")
    ask(lab, server, "status", "--check", "lost", status=1)
    assert "has that name" in ask(lab, server, "status", "nobody", status=1).log


def test_top_scrolls_and_filters(lab, server):
    plain = ask(lab, server, "top", "t3", "--count", 1, "--interval", 0.05).output
    assert len(re.findall("guest", plain)) == len(re.findall("guest3", plain)) == 10

    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 12, 80, 0, 0))
    with subprocess.Popen([FARBLK, "top", "--control", server.control, "--interval", "600"],
                          stdin=terminal, stdout=terminal) as top:
        def screen_after(keys, footer):
            os.write(keyboard, keys)
            screen = ""
            while not re.search(footer + ".*q quits", screen := screen.rpartition("\x1b[H")[2]):
                screen += os.read(keyboard, 1 << 16).decode(errors="replace")
            return screen

        try:
            assert "guest08" not in screen_after(b"", "lines 1-11 of 44")
            assert "guest08" in screen_after(b"\x1b[B", "lines 2-12")
            assert "guest39" in screen_after(b"\x1b[6~G", "lines 34-44")
            filtered = screen_after(b"/t17x\x7f\n", "of 4 with 't17'")
            assert re.findall(r"guest\d+", filtered) == ["guest17"]
            os.write(keyboard, b"q")
            assert top.wait(60) == 0
        finally:
            top.kill()
            os.close(keyboard)
            os.close(terminal)


def test_both_ends_show_that_a_limit_bites(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()},iops=20", *METRICS)
    mapping = lab.map("disk", daemon.uri, *METRICS)

    def is_shown_by(program):
        gauge = next(value for name, value in scrape(program).items() if "_throttled{" in name)
        return [gauge == "1",
                bool(re.search(r"disk +throttled", ask(lab, program, "status").output)),
                "throttled" in ask(lab, program, "top", "--count", 1, "--interval", 0.05).output]

    assert not any(is_shown_by(daemon) + is_shown_by(mapping))
    load = lab.spawn(FARBLK, "bench", mapping.uri, "--seconds", 600, "--depth", 8)
    wait_for(lambda: all(is_shown_by(daemon) + is_shown_by(mapping)), "both to say so")
    assert re.match(r"export disk: requests wait \d+ ms for its limit of iops=20",
                    ask(lab, daemon, "status").output)
    for program in daemon, mapping:
        ask(lab, program, "status", "--check")
    load.stop()
    wait_for(lambda: not any(is_shown_by(daemon) + is_shown_by(mapping)), "both to take it back")


def test_each_query_of_the_dashboard_finds_something_in_real_metrics(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", LISTEN, "--listen", NBD,
                        *METRICS)
    mapping = lab.map("disk", daemon.uri, *METRICS)
    disk = lab.connect(mapping.uri)
    ask(lab, daemon, "export move", "disk", lab.dir / "moved")
    wait_for(lambda: "farblk_export_pool_free_bytes{" in metrics_page(daemon),
             "the new pool's vitals")
    scrapes = []
    for _ in range(2):
        disk.pwrite(disk.pread(4 * KIB, 0), 0)
        scrapes.append(samples_in(metrics_page(daemon) + metrics_page(mapping)))
    series = [{"series": name, "values": f"{scrapes[0][name]} {value}"}
              for name, value in scrapes[1].items() if name in scrapes[0]]

    dashboard = json.loads(DASHBOARD.read_text())
    variable = dashboard["templating"]["list"][1]
    queries = [target["expr"].replace("$__rate_interval", "5m")
               .replace("$export", variable["allValue"])
               for panel in dashboard["panels"] for target in panel.get("targets", [])]
    queries.append(re.fullmatch(r"label_values\((\w+), export\)", variable["query"])[1])
    checks = [{"expr": f"count(({query}) >= 0) > bool 0", "eval_time": "1m",
               "exp_samples": [{"labels": "{}", "value": 1}]} for query in queries]
    (lab.dir / "cases").write_text(json.dumps(
        {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]}))
    assert len(queries) > 15
    lab.run("promtool", "test", "rules", "cases")
    for name in re.findall(r"farblk_\w+", DASHBOARD.read_text()):
        assert any(sample.startswith(name + "{") for sample in scrapes[1])
