"""What a monitor is told: status --check, the log of slow requests, metrics and alerts."""
import json
import os
import re
import time
import urllib.error
import urllib.request

import pytest

from daemon_tools import ask, error_of, metrics_page, put, samples_in, scrape
from harness import MIB, SOURCE, Pending, wait_for
from proxy import Proxy
from recipes import blocks_of, run_block

METRICS = "--metrics", "127.0.0.1:0"
ALERTS = SOURCE / "packaging/alerts.yml"
LABELS = 'mapping="disk",export="disk",session="s"'


def map_disk(lab, paths, *arguments):
    """With its control socket beside the daemon's, where `farblk status` finds both."""
    return lab.map("disk", paths, "--session", "s", "--control", lab.path("control"), *arguments)


def causes(lab):
    check = lab.farblk("status", "--check", status=None)
    assert check.status == (1 if check.output else 0)
    return check.output


def wait_for_cause(lab, pattern):
    return wait_for(lambda: re.search(pattern, causes(lab), re.MULTILINE), pattern)


def state_of(lab, mapping):
    return json.loads(ask(lab, mapping, "status", "--json").output)["mappings"][0]


def test_a_path_that_is_down_and_then_an_outage(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}")
    proxy = Proxy(lab, daemon.uri)
    mapping = map_disk(lab, [proxy.uri, daemon.uri], "--slow-request", "0.2", *METRICS)
    disk = lab.connect(mapping.uri)
    wait_for(lambda: not causes(lab), "both paths")
    proxy.cut()
    wait_for_cause(lab, f"^path {proxy.uri}: down")
    assert "mapping disk" not in causes(lab)
    assert scrape(mapping)[f'farblk_mapping_path_up{{{LABELS},path="{proxy.uri}"}}'] == "0"

    began = int(time.time())
    daemon.kill()
    write = Pending(disk, b"x")
    mapping.wait_for_log("slow request: .* a write .* is waiting for the network")
    wait_for_cause(lab, r"^mapping disk: waiting for \S+ s, oldest request \S+ s")
    wait_for_cause(lab, f"^program {daemon.control}: it is not running")
    state = state_of(lab, mapping)
    assert began - 1 <= state["status_since"] <= time.time() and state["oldest_request_ms"] >= 200
    assert float(scrape(mapping)[f"farblk_mapping_outage_seconds{{{LABELS}}}"]) > 0

    daemon.start()
    proxy.heal()
    write.wait()
    wait_for(lambda: not causes(lab), "all to be well")
    metrics = scrape(mapping)
    assert metrics[f"farblk_mapping_outage_seconds{{{LABELS}}}"] == "0"
    assert float(metrics[f"farblk_mapping_outage_seconds_total{{{LABELS}}}"]) > 0
    assert mapping.log.count("slow request") == 1


@pytest.mark.parametrize("queues", ["1", "2"])
def test_a_mapping_whose_disk_hangs_or_fails_is_not_healthy(lab, storage, queues):
    daemon = lab.daemon("--export", f"disk={storage.uri}", "--slow-request", "0.2")
    mapping = map_disk(lab, daemon.uri, "--slow-request", "0.2", "--queues", queues)
    first, disk = lab.connect(mapping.uri), lab.connect(mapping.uri)
    storage.trap_next("write")
    write = Pending(disk, b"x")
    wait_for_cause(lab, "^mapping disk: stalled for .*: a request is waiting for the server")
    wait_for_cause(lab, "^export disk: stalled, oldest request")
    mapping.wait_for_log("slow request: .* is waiting for the server")
    daemon.wait_for_log("export disk: slow request: .* a write of 1 B at 0 is waiting for the disk")
    storage.let_go()
    write.wait()
    wait_for(lambda: not causes(lab), "all to be well")

    storage.fail("flush", "EIO")
    assert error_of(disk.flush) == "EIO"
    first.pread(1, 0)
    assert state_of(lab, mapping)["status"] == "failing"
    wait_for_cause(lab, "^export disk: flushes fail")
    if queues == "1":  # This takes a few seconds.
        storage.mend("flush")
        put(lab, daemon, "exports/disk/clear_sync_error", "1")
        disk.flush()
        wait_for(lambda: not causes(lab), "all to be well")


def block(lab, daemon, mapping, name):
    put(lab, daemon, f"exports/{name}/release_claim", "1")
    mapping.wait_for_log("has closed it")  # Although it is idle.
    assert error_of(lab.connect(mapping.uri).pwrite, b"x", 0) == "EIO"


def test_the_recipe_for_a_blocked_mapping(lab):
    daemon = lab.daemon("--export", f"vm1={lab.image()}", "--export", f"vm2={lab.image()}")
    mappings = {name: lab.map(name, daemon.uri, "--control", lab.path("control"))
                for name in ("vm1", "vm2")}
    block(lab, daemon, mappings["vm1"], "vm1")
    diagnosis, cure = blocks_of("troubleshooting", "When a mapping is blocked")
    assert re.match("mapping vm1: blocked.*has closed it",
                    " ".join(run_block(lab, diagnosis).output.split()))
    run_block(lab, cure)

    for name, mapping in mappings.items():
        block(lab, daemon, mapping, name)
    assert sorted(lab.farblk("resume", "--all").output.split()) == ["vm1", "vm2"]
    for mapping in mappings.values():
        lab.connect(mapping.uri).pwrite(b"x", 0)


def test_the_metrics_of_mappings(lab):
    hostile = 'a"b\\\x1b'
    daemon = lab.daemon("--export", f"disk={lab.image()}", *METRICS)
    mapping = map_disk(lab, daemon.uri, *METRICS)
    lab.map("disk", [daemon.uri] * 2, "--name", hostile, "--session", "t", "--read-only",
            "--control", lab.path("control"))
    disk = lab.connect(mapping.uri)
    disk.pwrite(bytes(MIB), 0)
    disk.pwrite(bytes(512), 0)

    collector, = blocks_of("monitoring", "Prometheus",
                           {"/var/lib/prometheus/node-exporter": lab.dir})
    run_block(lab, collector)
    collected = (lab.dir / "farblk.prom").read_text()
    assert samples_in(collected)["farblk_mappings"] == "2" and "\x1b" not in collected
    assert len(samples_in(collected)) == len(re.findall("^farblk", collected, re.MULTILINE))
    for metrics in scrape(mapping), samples_in(collected):
        assert metrics[f'farblk_mapping_status{{{LABELS},status="open"}}'] == "1"
        assert float(metrics[f"farblk_mapping_unflushed_bytes{{{LABELS}}}"]) == MIB + 512
        assert metrics["farblk_mapping_request_duration_seconds_bucket"
                       f'{{{LABELS},op="write",le="+Inf"}}'] == "2"
    disk.flush()
    assert scrape(mapping)[f"farblk_mapping_unflushed_bytes{{{LABELS}}}"] == "0"

    pages = [collected, metrics_page(mapping), metrics_page(daemon)]
    for page in pages:
        (lab.dir / "page").write_text(page)
        lab.run("sh", "-c", "promtool check metrics <page")
    for name in re.findall(r"farblk_\w+", ALERTS.read_text()):
        assert f"# TYPE {name} " in "".join(pages)


def test_a_scrape_that_cannot_be_collected_fails(lab):
    mapping = map_disk(lab, lab.daemon("--export", f"disk={lab.image()}").uri, *METRICS)
    address = mapping.wait_for_log(r"http://\S+/metrics")[0]
    os.unlink(mapping.control)
    with pytest.raises(urllib.error.HTTPError, match="500"):
        urllib.request.urlopen(address)


def test_each_alert_fires(lab):
    series = {'farblk_mapping_status{status="blocked"}': "1x60",
              'farblk_mapping_status{status="stalled"}': "1x60",
              "farblk_mapping_path_up": "0x60", "farblk_silent_programs": "1x60",
              "farblk_export_sync_error": "1x60", "farblk_export_available": "0x60",
              "farblk_limit_wait_seconds_total": "0+600x60",
              "farblk_export_pool_nearly_full": "1x60", "up": "0x60", "farblk_exports": "1x10"}
    healthy = {name: "1x60" if values == "0x60" else "0x60" for name, values in series.items()}

    def case(inputs, expected):
        return {"interval": "1m",
                "input_series": [{"series": name, "values": values}
                                 for name, values in inputs.items()],
                "promql_expr_test": [{"expr": 'count(ALERTS{alertstate="firing"}) or vector(0)',
                                      "eval_time": "50m",
                                      "exp_samples": [{"labels": "{}", "value": expected}]}]}

    (lab.dir / "cases").write_text(json.dumps({
        "rule_files": [str(ALERTS)],
        "tests": [case(series, ALERTS.read_text().count("- alert:")), case(healthy, 0)]}))
    lab.run("promtool", "check", "rules", ALERTS)
    lab.run("promtool", "test", "rules", "cases")
