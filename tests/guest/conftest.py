"""What every guest scenario gets: a time limit, a result file, and a watch on the kernel's log."""

import os
import pathlib
import re
import signal

import pytest

RESULTS = pathlib.Path("/out/results")
SCENARIO_SECONDS = 240
KERNEL_FAULT = re.compile(r"BUG:|Oops|general protection fault")


def pytest_runtest_logreport(report):
    """Writes each result at once, so that a guest which hangs later loses none."""
    if report.passed and report.when != "call":
        return
    file, function = re.match(
        r"(?:.*/)?(?:test_)?(\w+)\.py::test_(\w+)", report.nodeid).groups()
    RESULTS.mkdir(exist_ok=True)
    with open(RESULTS / f"{file}.{function}", "a") as result:
        print(f"=== {report.outcome} {report.nodeid} in {report.duration:.1f} s", file=result)
        if not report.passed:
            print(report.longreprtext, report.capstdout, report.capstderr, sep="\n", file=result)


@pytest.fixture(autouse=True)
def scenario_time_limit():
    def expire(*_):
        pytest.fail(f"the scenario took over {SCENARIO_SECONDS} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(SCENARIO_SECONDS)
    yield
    signal.alarm(0)


@pytest.fixture(autouse=True)
def kernel_log():
    """A function that returns what the kernel has logged since the scenario began."""
    device = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    os.lseek(device, 0, os.SEEK_END)
    lines = []

    def read():
        while True:
            try:
                lines.append(os.read(device, 8192).decode(errors="replace").partition(";")[2])
            except BrokenPipeError:  # Some records were overwritten.
                continue
            except BlockingIOError:
                return "".join(lines)

    yield read
    text = read()
    os.close(device)
    print(text[-4000:])
    assert not KERNEL_FAULT.search(text)


@pytest.fixture
def fabric():
    """Two RDMA links that can be cut. They are made once per boot."""
    from rdma_rig import Fabric
    links = Fabric()
    yield links
    links.heal()


@pytest.fixture
def kernel_client(lab):
    from rdma_rig import KernelClient
    client = KernelClient(lab)
    yield client
    client.unmap()


@pytest.fixture
def kind():
    """Of block device. A scenario for both has a parameter of this name."""
    return "nbd"


@pytest.fixture
def machine(lab, kind):
    from device_rig import Machine
    rig = Machine(lab, kind)
    yield rig
    rig.clean_up()


@pytest.fixture
def linux_host(lab):
    from nvme_rig import LinuxHost
    host = LinuxHost(lab)
    yield host
    host.clean_up()
