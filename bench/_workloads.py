"""The data that the peers read. A new workload is a new row of ``WORKLOADS``."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

KIB, MIB = 2**10, 2**20
MEMBER = "x"


@dataclass(frozen=True)
class Workload:
    """Float32 files of one size.

    Attributes:
        batches: Whole batches only, since DALI fills a short one by starting over.
        goals: For each loader, how many times its speed npystream aims for.
        archive: How each array is kept in an ``.npz`` of its own; ``None`` for ``.npy`` files.
    """

    name: str
    file_bytes: int
    batch_size: int
    batches: int
    goals: Mapping[str, float]
    archive: Literal["stored", "deflated"] | None = None

    @property
    def files(self) -> int:
        return self.batches * self.batch_size

    def scaled(self, scale: float) -> "Workload":
        """Give the same workload with ``scale`` times the files, and one batch at least."""
        return replace(self, batches=max(round(self.batches * scale), 1))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("4KiB", 4 * KIB, batch_size=256, batches=156, goals={"dali": 2.5}),
        Workload("128KiB", 128 * KIB, batch_size=64, batches=125, goals={"dali": 2.0}),
        Workload("16MiB", 16 * MIB, batch_size=4, batches=24, goals={"dali": 1.2}),
        Workload("npz", 128 * KIB, 64, 32, goals={"np.load": 2.0}, archive="stored"),
        Workload("npz-deflated", 128 * KIB, 64, 32, goals={"np.load": 1.5}, archive="deflated"),
    )
}


def file_paths(folder: str, count: int, *, archived: bool = False) -> list[str]:
    """Name the first ``count`` files of a workload's folder."""
    suffix = "npz" if archived else "npy"
    return [os.path.join(folder, f"{index:08}.{suffix}") for index in range(count)]


def load(path: str) -> NDArray[Any]:
    """Read one of a workload's files with ``np.load``."""
    if path.endswith(".npy"):
        return np.load(path)
    with np.load(path) as archive:
        return archive[MEMBER]


def _save(path: str, workload: Workload, rng: np.random.Generator) -> None:
    count = workload.file_bytes // 4
    if workload.archive is None:
        np.save(path, rng.random(count, dtype=np.float32))
    elif workload.archive == "stored":
        np.savez(path, **{MEMBER: rng.random(count, dtype=np.float32)})
    else:
        # A detector's photon counts: a peak with shot noise. Uniform floats would barely deflate.
        brightness = 5 + 2000 * np.exp(-(np.linspace(-3, 3, count) ** 2))
        np.savez_compressed(path, **{MEMBER: rng.poisson(brightness).astype(np.float32)})


@contextmanager
def written(workload: Workload) -> Iterator[str]:
    """Write the workload's files into a temporary folder, yield it, and remove it."""
    needed = workload.files * (workload.file_bytes + 4 * KIB)
    if needed > shutil.disk_usage(tempfile.gettempdir()).free:
        raise SystemExit(f"{workload.name} needs {needed // MIB} MiB; set TMPDIR or lower --scale")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="npystream-bench-") as folder:
        for path in file_paths(folder, workload.files, archived=bool(workload.archive)):
            _save(path, workload, rng)
        if needed > 100 * MIB:
            os.sync()  # Otherwise write-back competes with whichever peer goes first.
        yield folder
