"""The data that the peers read. A new workload is a new row of ``WORKLOADS``."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

KIB, MIB = 2**10, 2**20


@dataclass(frozen=True)
class Workload:
    """Float32 files of one size.

    Attributes:
        batches: Whole batches only, since DALI fills a short one by starting over.
        goal: How many times DALI's speed npystream aims for.
    """

    name: str
    file_bytes: int
    batch_size: int
    batches: int
    goal: float

    @property
    def files(self) -> int:
        return self.batches * self.batch_size

    def scaled(self, scale: float) -> "Workload":
        """Give the same workload with ``scale`` times the files, and one batch at least."""
        return replace(self, batches=max(round(self.batches * scale), 1))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("4KiB", 4 * KIB, batch_size=256, batches=156, goal=2.5),
        Workload("128KiB", 128 * KIB, batch_size=64, batches=125, goal=2.0),
        Workload("16MiB", 16 * MIB, batch_size=4, batches=24, goal=1.2),
    )
}


def file_paths(folder: str, count: int) -> list[str]:
    """Name the first ``count`` files of a workload's folder."""
    return [os.path.join(folder, f"{index:08}.npy") for index in range(count)]


@contextmanager
def written(workload: Workload) -> Iterator[str]:
    """Write the workload's files into a temporary folder, yield it, and remove it."""
    needed = workload.files * (workload.file_bytes + 4 * KIB)
    if needed > shutil.disk_usage(tempfile.gettempdir()).free:
        raise SystemExit(f"{workload.name} needs {needed // MIB} MiB; set TMPDIR or lower --scale")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="npystream-bench-") as folder:
        for path in file_paths(folder, workload.files):
            np.save(path, rng.random(workload.file_bytes // 4, dtype=np.float32))
        if needed > 100 * MIB:
            os.sync()  # Otherwise write-back competes with whichever peer goes first.
        yield folder
