"""Keeps the filesystem at argv[1] busy until SIGTERM, checking all it writes. A line per round."""
import itertools
import os
import random
import signal
import sys


def main(folder: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    for number in itertools.count():
        data = random.Random(number).randbytes(4096) * (1 + number % 61)
        with open(f"{folder}/file{number % 16}", "w+b", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if os.pread(file.fileno(), len(data), 0) != data:
                sys.exit(f"round {number} read back something else")
        print(number, flush=True)
        if signal.sigpending():
            return


if __name__ == "__main__":
    main(sys.argv[1])
