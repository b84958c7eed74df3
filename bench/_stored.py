"""The files of the everyday layouts, and what their samples must be."""

import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from bench._loops import FIELD, STRIDE, WINDOW, Array, mapped
from bench._workloads import KIB, MIB, file_paths

IMAGE, IMAGE_CROP = (320, 320, 3), (224, 224)
VOLUME, VOLUME_CROP = (128, 128, 128), (64, 64, 64)
_RECORD = np.dtype([("id", "i8"), (FIELD, "i8"), ("features", "f4", (252,))])

Expected = Callable[[list[str], Array, Array], Array]
"""Gives the right batch from the paths, its indices and the batch that arrived."""


@contextmanager
def _writing(name: str, needed: int, record: Path) -> Iterator[None]:
    """Make ``record`` after the files, so that an interrupted run is redone."""
    if needed > shutil.disk_usage(record.parent).free:
        raise SystemExit(f"{name} needs {needed // MIB} MiB; see --data and --scale")
    yield
    if needed > 100 * MIB:
        os.sync()  # Otherwise write-back competes with whichever peer goes first.
    record.touch()


@dataclass(frozen=True)
class Stored:
    """One kind of data.

    Attributes:
        sample_bytes: What a sample takes on disk, on average.
        arrays: Makes each file's array, for a number of samples.
        most_files: If there are more samples, a pass reads these files over and over. ``None``
            if one file holds all samples.
    """

    name: str
    sample_bytes: int
    arrays: Callable[[int, np.random.Generator], Iterator[Array]]
    expected: Expected
    most_files: int | None = None

    def paths(self, data: Path, samples: int) -> list[str]:
        """Give the paths that a pass reads, after writing the files unless they are there."""
        count = min(samples, self.most_files or samples)
        folder = data / f"{self.name}-{count}"
        paths = file_paths(str(folder), count if self.most_files else 1)
        record = folder / "complete"
        if not record.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with _writing(self.name, count * self.sample_bytes, record):
                arrays = self.arrays(count, np.random.default_rng(0))
                for path, array in zip(paths, arrays, strict=True):
                    np.save(path, array)
        return list(islice(cycle(paths), samples)) if self.most_files else paths


@dataclass(frozen=True)
class Format:
    """A copy of one ``.npy`` array in another format.

    Attributes:
        name: Of its file or folder, which lies beside the array.
        peers: The libraries' loops, by loader and mode.
        rows: Whether the samples are rows of one array. If not, each is a file.
    """

    name: str
    write: Callable[[Path, Array], None]
    peers: Mapping[tuple[str, str], Any]
    rows: bool = True

    def copy(self, original: str) -> tuple[str, list[str]]:
        """Give the copy's path and all its files, after writing it unless it is there."""
        path = Path(original).with_name(self.name)
        record = path.with_name(f"{self.name}.complete")
        if not record.exists():
            with _writing(self.name, os.path.getsize(original), record):
                self.write(path, mapped(original))
        return str(path), [str(file) for file in (path, *path.rglob("*")) if file.is_file()]


def same_rows(paths: list[str], indices: Array, _found: Array) -> Array:
    """Give rows of the only file."""
    return mapped(paths[0])[indices]


def rows(size: int, *, fortran: bool = False) -> Stored:
    """Describe one float32 array whose rows have ``size`` bytes."""

    def arrays(count: int, rng: np.random.Generator) -> Iterator[Array]:
        values = rng.random(count * size // 4, np.float32)
        yield values.reshape((count, -1), order="F" if fortran else "C")

    return Stored(f"{'fortran' if fortran else 'rows'}-{size}", size, arrays, same_rows)


def _bytes(count: int, rng: np.random.Generator) -> Iterator[Array]:
    yield rng.integers(256, size=count, dtype=np.uint8)


def _records(count: int, rng: np.random.Generator) -> Iterator[Array]:
    yield rng.integers(2**62, size=count * _RECORD.itemsize // 8).view(_RECORD)


def _same_field(paths: list[str], indices: Array, _found: Array) -> Array:
    return mapped(paths[0])[FIELD][indices]


def _tokens(count: int, rng: np.random.Generator) -> Iterator[Array]:
    yield rng.integers(2**16, size=(count - 1) * STRIDE + WINDOW, dtype=np.uint16)


def _same_windows(paths: list[str], indices: Array, _found: Array) -> Array:
    return mapped(paths[0])[indices[:, None] * STRIDE + np.arange(WINDOW)].astype(np.int64)


def _clips(count: int, rng: np.random.Generator) -> Iterator[Array]:
    return (rng.random((length, 80), np.float32) for length in rng.integers(20, 401, count))


def _same_clips(paths: list[str], indices: Array, _found: Array) -> Array:
    clips = [np.load(paths[index]) for index in indices]
    longest = max(map(len, clips))
    return np.stack([np.pad(clip, [(0, longest - len(clip)), (0, 0)]) for clip in clips])


def _images(count: int, rng: np.random.Generator) -> Iterator[Array]:
    """A pixel's first two channels are its place, modulo 256, and its third is random."""
    image = np.empty(IMAGE, np.uint8)
    image[..., 0], image[..., 1] = np.indices(IMAGE[:2]) % 256
    for _ in range(count):
        image[..., 2] = rng.integers(256, size=IMAGE[:2], dtype=np.uint8)
        yield image


def _volumes(count: int, rng: np.random.Generator) -> Iterator[Array]:
    """A voxel's whole part is its place, and its eighths are random. That takes 24 bits."""
    places = np.arange(math.prod(VOLUME), dtype=np.float32).reshape(VOLUME)
    return (
        places + rng.integers(8, size=VOLUME, dtype=np.uint8) / np.float32(8) for _ in range(count)
    )


def _same_crops(shape: tuple[int, ...], start: Callable[[Array], tuple[int, ...]]) -> Expected:
    """Cut each file where the crop that arrived says that it starts. The starts must vary."""

    def expected(paths: list[str], indices: Array, found: Array) -> Array:
        starts = [start(crop) for crop in found]
        if len(set(starts)) == 1:
            raise ValueError("every crop has the same start")
        boxes = (
            (slice(at, at + n) for at, n in zip(first, shape, strict=True)) for first in starts
        )
        crops = [mapped(paths[i])[tuple(box)] for i, box in zip(indices, boxes, strict=True)]
        if any(crop.shape[: len(shape)] != shape for crop in crops):
            raise ValueError("a crop overhangs its file")
        return np.stack(crops)

    return expected


def _items(count: int, rng: np.random.Generator) -> Iterator[Array]:
    return (rng.random((128, 256), np.float32) for _ in range(count))


def _same_items(paths: list[str], indices: Array, _found: Array) -> Array:
    return np.stack([np.load(paths[index]) for index in indices])


BYTES = Stored("bytes", 1, _bytes, same_rows)
RECORDS = Stored("records", _RECORD.itemsize, _records, _same_field)
TOKENS = Stored("tokens", 2 * STRIDE, _tokens, _same_windows)
CLIPS = Stored("clips", 210 * 80 * 4, _clips, _same_clips, most_files=4096)
IMAGES = Stored(
    "images",
    math.prod(IMAGE),
    _images,
    _same_crops(IMAGE_CROP, lambda crop: tuple(crop[0, 0, :2].tolist())),
    most_files=1024,
)
VOLUMES = Stored(
    "volumes",
    4 * math.prod(VOLUME),
    _volumes,
    _same_crops(VOLUME_CROP, lambda crop: np.unravel_index(int(crop[0, 0, 0]), VOLUME)),
    most_files=64,
)
ITEMS = Stored("items", 128 * KIB, _items, _same_items, most_files=1024)
