"""What a run was asked for, and the files that it measures on."""
import contextlib
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Settings:
    rounds: int
    seconds: int
    image_mib: int
    disk_gib: int
    memory_dir: Path
    storage_dir: Path
    rdma_options: list[str]

    @contextlib.contextmanager
    def image(self, folder: Path | None = None) -> Iterator[Path]:
        """A file with no holes, since those cost a server nothing to read."""
        with tempfile.NamedTemporaryFile(prefix="farblk-bench-",
                                         dir=folder or self.storage_dir) as file:
            block = os.urandom(MIB)
            for _ in range(self.image_mib):
                file.write(block)
            file.flush()
            yield Path(file.name)


def filesystem_of(path: Path) -> str:
    mounts = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", path], text=True)
    return mounts.split()[-1]


def set_cached(image: Path, cached: bool) -> None:
    """Puts all of the file in the page cache, or none, with nothing dirty left by the last run."""
    with image.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        if cached:
            while file.read(MIB):
                pass
        else:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
