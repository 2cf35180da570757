"""Runs the real programs for a scenario, and fails it if one crashes or a sanitizer reports.

    def test_a_write_reaches_the_file(lab):
        image = lab.image()
        daemon = lab.daemon("--export", f"disk={image}")
        mapping = lab.map("disk", daemon.uri)
        lab.connect(mapping.uri).pwrite(b"hello", 0)
        assert read_at(image, 0, 5) == b"hello"

The programs are taken from $FARBLK_BIN. $FARBLK_TEST_SLOWDOWN stretches every time limit.
"""
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbd

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SOURCE = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("FARBLK_BIN", SOURCE / "build/bin")).resolve()
FARBLKD, FARBLK = BIN / "farblkd", BIN / "farblk"
LISTEN = os.environ.get("FARBLK_TEST_LISTEN", "tcp://127.0.0.1:0")
PATIENCE = 60 * float(os.environ.get("FARBLK_TEST_SLOWDOWN", 1))

CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
CRASH_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|runtime error:|internal error at")


def wait_for(condition, what="the condition", timeout=PATIENCE):
    """Polls until `condition()` is true, and returns its value."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return value


def read_at(path, offset, length):
    with open(path, "rb") as file:
        return os.pread(file.fileno(), length, offset)


def error_of(request, *arguments):
    """The errno value with which a libnbd call fails, or 0."""
    try:
        request(*arguments)
        return 0
    except nbd.Error as error:
        return error.errnum


class Pending:
    """A write, or with no data a flush, that was sent and is not waited for."""

    def __init__(self, handle, data=None, offset=0):
        self._handle, self._answered = handle, False
        if data is None:
            self._cookie = handle.aio_flush()
        else:
            self._buffer = nbd.Buffer.from_bytearray(bytearray(data))
            self._cookie = handle.aio_pwrite(self._buffer, offset)
        while handle.aio_get_direction() & nbd.AIO_DIRECTION_WRITE:
            handle.poll(-1)

    def is_answered(self):
        """Raises nbd.Error if the answer is an error."""
        self._handle.poll(0)
        self._answered = self._answered or self._handle.aio_command_completed(self._cookie)
        return self._answered

    def wait(self):
        wait_for(self.is_answered, "the answer to a request")

    def stays_unanswered(self, seconds):
        """Showing that something does not happen is the one use for a fixed time."""
        time.sleep(seconds)
        return not any(self.is_answered() for _ in range(10))


def port_of(uri):
    return urlsplit(uri).port


def values_of(option, argv):
    return [value for name, value in zip(argv, argv[1:]) if name == option]


class Process:
    """A child whose output goes to files. `output` and `log` are those of its latest run."""

    def __init__(self, argv, stem, **popen):
        self.argv = [str(word) for word in argv]
        self._stem, self._popen, self._runs = stem, popen, []
        self._spawn()

    def _spawn(self):
        out, err = (Path(f"{self._stem}.{len(self._runs)}.{kind}") for kind in ("out", "err"))
        with out.open("w") as stdout, err.open("w") as stderr:
            self._child = subprocess.Popen(self.argv, stdin=subprocess.DEVNULL, stdout=stdout,
                                           stderr=stderr, **self._popen)
        self._runs.append((self._child, out, err))

    @property
    def pid(self):
        return self._child.pid

    @property
    def status(self):
        """The exit status, minus the signal that ended it, or None while it runs."""
        return self._child.poll()

    @property
    def running(self):
        return self.status is None

    @property
    def output(self):
        return self._runs[-1][1].read_text(errors="replace")

    @property
    def log(self):
        return self._runs[-1][2].read_text(errors="replace")

    def wait(self, timeout=PATIENCE):
        return self._child.wait(timeout)

    def wait_for_log(self, pattern):
        return wait_for(lambda: re.search(pattern, self.log), f"a log line with '{pattern}'")

    def signal(self, number):
        self._child.send_signal(number)

    def freeze(self):
        """Returns only once every thread has stopped: until then, one may still answer."""
        self.signal(signal.SIGSTOP)
        wait_for(lambda: os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG), "it to stop")

    @contextlib.contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def waits_in_kernel(self, pattern):
        """How many of its threads sleep in a kernel function that matches."""
        count = 0
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(OSError):
                count += bool(re.search(pattern, (thread / "wchan").read_text()))
        return count

    def resident_bytes(self):
        pages = Path(f"/proc/{self.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def crashed(self):
        return any(-(child.poll() or 0) in CRASH_SIGNALS
                   or CRASH_REPORT.search(err.read_text(errors="replace"))
                   for child, _, err in self._runs)

    def transcript(self):
        return "".join(f"--- {' '.join(child.args)} (status {child.poll()})\n"
                       + err.read_text(errors="replace")[-8000:] for child, _, err in self._runs)


class Server(Process):
    """farblkd, `farblk map` or `farblk agent`: it prints what to connect to once it is ready."""

    @property
    def control(self):
        return values_of("--control", self.argv)[-1]

    @property
    def uris(self):
        return self.output.split("\n")[:-1]

    @property
    def uri(self):
        return self.uris[0]

    @property
    def port(self):
        return port_of(self.uri)

    def uri_of(self, scheme):
        """The listener's, without the name of an export."""
        uri = next(uri for uri in self.uris if uri.startswith(scheme + "://"))
        return uri if "+unix" in scheme else f"{scheme}://{urlsplit(uri).netloc}"

    def wait_until_ready(self):
        lines = max(1, len(values_of("--listen", self.argv)))
        wait_for(lambda: not self.running or len(self.uris) >= lines, f"{self.argv[0]} to start")
        assert len(self.uris) >= lines, f"exit status {self.status}: {self.log}"
        self._keep_ports()
        return self

    def wait_for_path(self, uri):
        self.wait_for_log(f"path {re.escape(uri)}\\S* is up")

    def start(self, wait=True):
        """Starts it again with `argv`, on the ports that it had."""
        assert not self.running
        self._spawn()
        return self.wait_until_ready() if wait else self

    def restart(self):
        self.kill()
        return self.start()

    def _keep_ports(self):
        bound = list(dict.fromkeys((urlsplit(uri).scheme, port_of(uri)) for uri in self.uris))
        for index, word in enumerate(self.argv):
            if self.argv[index - 1] in ("--listen", "--nbd") and port_of(word) == 0:
                match = next(entry for entry in bound if entry[0] == urlsplit(word).scheme)
                bound.remove(match)
                self.argv[index] = re.sub(r":0(?=$|[/?])", f":{match[1]}", word)


class Fio(Process):
    def result(self):
        """Waits for a run without errors, and returns fio's report on its first job."""
        assert self.wait(3 * PATIENCE) == 0, self.log + self.output
        job = self._first_job()
        assert job["error"] == 0
        return job

    def finish(self):
        """Ends a run early. It must have met no error, and have verified something."""
        assert self.running, self.log + self.output
        self.stop()
        job = self._first_job()
        assert job["error"] == 0 and job["read"]["io_bytes"] > 0, self.log + self.output

    def _first_job(self):
        return json.loads(self.output[self.output.index("{"):])["jobs"][0]


class Lab:
    """A scratch folder, `dir`, with the processes and connections of one scenario."""

    def __init__(self, time_limit=5 * PATIENCE, parent=None):
        self.dir = Path(tempfile.mkdtemp(prefix="farblk-", dir=parent))
        self.env = dict(os.environ, FARBLK_RUNTIME_DIR=str(self.dir), XDG_STATE_HOME=str(self.dir))
        self._processes, self._cleanups, self._numbers = [], [], itertools.count()
        # A call that is stuck on a connection returns once the other end is dead.
        self._watchdog = threading.Timer(time_limit, self._kill_all)

    def __enter__(self):
        self._watchdog.start()
        return self

    def __exit__(self, *exception):
        timed_out = not self._watchdog.is_alive()
        self._watchdog.cancel()
        try:
            self._stop_all()
            for process in self._processes[:8] + self._processes[8:][-8:]:
                self.report(process)
            crashed = [process.transcript() for process in self._processes if process.crashed()]
        finally:
            for cleanup in reversed(self._cleanups):
                cleanup()
            shutil.rmtree(self.dir, ignore_errors=True)
        assert not crashed, "a crash or a sanitizer report:\n" + crashed[0]
        assert not timed_out, "the scenario ran out of time"

    def report(self, process):
        print(process.transcript())  # pytest shows it only if the scenario fails.

    def _stop_all(self):
        # SIGTERM first, so that leaks are looked for; clients before their servers.
        for process in reversed(self._processes):
            process.signal(signal.SIGCONT)
            process.signal(signal.SIGTERM)
            try:
                process.wait(PATIENCE / 4)
            except subprocess.TimeoutExpired:
                process.kill()

    def _kill_all(self):
        for process in self._processes:
            process.signal(signal.SIGKILL)

    def defer(self, cleanup):
        """Calls `cleanup` at the end, after the processes have stopped."""
        self._cleanups.append(cleanup)

    def path(self, stem):
        """A name in the scratch folder that was not handed out before."""
        return self.dir / f"{stem}{next(self._numbers)}"

    def image(self, size=64 * MIB, name=None):
        """A sparse file."""
        path = self.dir / name if name else self.path("image")
        with path.open("wb") as file:
            file.truncate(size)
        return path

    def spawn(self, *argv, kind=Process, **popen):
        """Starts any program in the background. Other keywords go to subprocess.Popen."""
        process = kind(argv, self.path("process"), **{"env": self.env, "cwd": self.dir, **popen})
        self._processes.append(process)
        return process

    def run(self, *argv, status=0, **popen):
        """Runs any program to its end, which must be with `status` unless that is None."""
        process = self.spawn(*argv, **popen)
        process.wait(3 * PATIENCE)
        assert status in (None, process.status), process.transcript() + process.output
        return process

    def farblk(self, *arguments, **options):
        return self.run(FARBLK, *arguments, **options)

    def daemon(self, *arguments, wait=True, prefix=(), **popen):
        """Starts farblkd. --listen, --control and --state-dir get scratch values if left out."""
        defaults = {"--control": self.path("control"), "--state-dir": self.path("state")}
        if "--config" not in arguments:
            defaults["--listen"] = LISTEN
        return self._serve([*prefix, FARBLKD, *arguments], defaults, wait, popen)

    def map(self, export, paths, *arguments, wait=True, prefix=(), **popen):
        """Starts `farblk map` on one path or a list. --nbd and --control may be left out."""
        argv = [*prefix, FARBLK, "map", export, *arguments]
        for path in [paths] if isinstance(paths, str) else paths:
            argv += ["--path", path]
        # The mapping's evidence is kept beside the socket, so a folder stands for a machine.
        home = self.path("client")
        home.mkdir()
        defaults = {"--control": home / "control"}
        if "--device" not in arguments and "--vhost" not in arguments:
            defaults["--nbd"] = f"nbd+unix:///?socket={home}/nbd"
        return self._serve(argv, defaults, wait, popen)

    def _serve(self, argv, defaults, wait, popen):
        for option, value in defaults.items():
            if option not in argv:
                argv += [option, value]
        argv = [self._with_own_port(str(word)) if option in ("--listen", "--nbd") else word
                for option, word in zip([None, *argv], argv)]
        server = self.spawn(*argv, kind=Server, **popen)
        return server.wait_until_ready() if wait else server

    def _with_own_port(self, uri):
        """Keeps the port ours while its program is down, or another test's server could get it."""
        if not re.match(r"\w+://127\.0\.0\.1:0(?=$|[/?])", uri):
            return uri
        holder = socket.socket()
        self.defer(holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return uri.replace(":0", f":{holder.getsockname()[1]}", 1)

    def connect(self, uri, strict=True, meta_contexts=()):
        """A libnbd handle. It is closed when the last reference to it goes."""
        handle = nbd.NBD()
        handle.set_uri_allow_local_file(True)
        if not strict:
            handle.set_strict_mode(0)
        for context in meta_contexts:
            handle.add_meta_context(context)
        handle.connect_uri(uri)
        return handle

    def fio(self, target, job="verify", **variables):
        """Starts tests/fio/JOB.fio on an NBD URI or a device; `result()` waits for it.

        Keywords set the job file's variables: size, and seconds for the `churn` job.
        """
        if "://" in str(target):
            engine = ["--ioengine=nbd", f"--uri={target}"]
        else:
            engine = ["--ioengine=libaio", "--direct=1", f"--filename={target}"]
        variables = {"size": "16m", "seconds": 5, **variables}
        env = dict(self.env, **{name.upper(): str(value) for name, value in variables.items()})
        # The job files name no target, so that they serve for both kinds.
        text = (SOURCE / "tests/fio" / f"{job}.fio").read_text()
        copy = self.path("job")
        copy.write_text("\n".join(["[global]", *(option[2:] for option in engine), text]))
        return self.spawn("fio", "--output-format=json", copy, kind=Fio, env=env)
