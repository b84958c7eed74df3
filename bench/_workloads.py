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
SLAB = np.s_[MIB // 2 : MIB // 2 + MIB // 16]
"""A sixteenth of a 4 MiB file's values, from its middle on."""

Task = Literal["files", "rows", "shuffle", "slab"]


@dataclass(frozen=True)
class Workload:
    """Float32 samples of one size.

    Attributes:
        batches: Whole batches only, since DALI fills a short one by starting over.
        goals: For each loader, how many times its speed npystream aims for.
        archive: How each array is kept in an ``.npz`` of its own; ``None`` for ``.npy`` files.
        task: Chooses the peers. For ``"rows"`` one file holds all samples; else each is a file.
    """

    name: str
    sample_bytes: int
    batch_size: int
    batches: int
    goals: Mapping[str, float]
    archive: Literal["stored", "deflated"] | None = None
    task: Task = "files"

    @property
    def samples(self) -> int:
        return self.batches * self.batch_size

    @property
    def files(self) -> int:
        return 1 if self.task == "rows" else self.samples

    def scaled(self, scale: float) -> "Workload":
        """Give the same workload with ``scale`` times the samples, and one batch at least."""
        return replace(self, batches=max(round(self.batches * scale), 1))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("4KiB", 4 * KIB, batch_size=256, batches=156, goals={"dali": 2.5}),
        Workload("128KiB", 128 * KIB, batch_size=64, batches=125, goals={"dali": 2.0}),
        Workload("16MiB", 16 * MIB, batch_size=4, batches=24, goals={"dali": 1.2}),
        Workload("npz", 128 * KIB, 64, 32, goals={"np.load": 2.0}, archive="stored"),
        Workload("npz-deflated", 128 * KIB, 64, 32, goals={"np.load": 1.5}, archive="deflated"),
        Workload("rows", 4 * KIB, 256, 512, goals={"dataloader": 8.0}, task="rows"),
        Workload("shuffle", 4 * KIB, 256, 128, goals={"unshuffled": 0.85}, task="shuffle"),
        Workload("slab", 4 * MIB, 8, 32, goals={"whole file": 6.0}, task="slab"),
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
    count = workload.sample_bytes // 4
    if workload.task == "rows":
        np.save(path, rng.random((workload.samples, count), dtype=np.float32))
    elif workload.archive is None:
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
    needed = workload.samples * workload.sample_bytes + workload.files * 4 * KIB
    if needed > shutil.disk_usage(tempfile.gettempdir()).free:
        raise SystemExit(f"{workload.name} needs {needed // MIB} MiB; set TMPDIR or lower --scale")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="npystream-bench-") as folder:
        for path in file_paths(folder, workload.files, archived=bool(workload.archive)):
            _save(path, workload, rng)
        if needed > 100 * MIB:
            os.sync()  # Otherwise write-back competes with whichever peer goes first.
        yield folder
