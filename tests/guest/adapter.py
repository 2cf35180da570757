"""Makes Soft-RoCE slow or faulty for one program. tests/rdma/adapter_shim.cc has the details."""
import os

from harness import BIN

# The values of libibverbs's ibv_event_type.
CQ_ERR, QP_FATAL, DEVICE_FATAL = 0, 1, 8
FOREIGN = 64


class Adapter:
    def __init__(self, lab, faulty=False):
        self._folder = lab.path("adapter")
        self._folder.mkdir()
        self.forget_calls()
        if faulty:
            os.mkfifo(self._folder / "events")
        self.prefix = ["env", f"LD_PRELOAD={BIN.parent}/lib/libadapter_shim.so",
                       f"FARBLK_ADAPTER={self._folder}",
                       "ASAN_OPTIONS=verify_asan_link_order=0"]

    def set(self, name, value=""):
        (self._folder / name).write_text(str(value))

    def raise_event(self, number):
        (self._folder / "events").write_bytes(bytes([number]))

    def forget_calls(self):
        self.set("calls")

    def _lines(self):
        return [line.split(" ", 1) for line in (self._folder / "calls").read_text().splitlines()]

    @property
    def calls(self):
        return [call for _, call in self._lines()]

    @property
    def calls_on_loops(self):
        return [call for thread, call in self._lines() if thread != "farblk-helper"]
