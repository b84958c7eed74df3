"""How the bytes of a stored array become a sample. Pure: no file is touched."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from npystream.io._access import Ints
from npystream.io._npy import Header
from npystream.io._rearrange import copy_strided, native, needs_swap, swap
from npystream.memory._pool import Bytes


@dataclass(frozen=True, eq=False)
class Recipe:
    """What to read for one sample, and what to do to it afterwards."""

    runs: Ints
    """The offset of each read from the sample's start. They land back to back."""
    run_length: int
    stored: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """How the sample lies in the bytes that were read; ``None`` for C order."""

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of the finished sample."""
        return native(self.stored)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the finished sample."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def raw_nbytes(self) -> int:
        """The size of what is read."""
        return len(self.runs) * self.run_length

    @property
    def in_place(self) -> bool:
        """Whether the sample can be read to its final place and finished there."""
        return self.strides is None

    @functools.cached_property
    def plain(self) -> bool:
        """Whether what is read is the finished sample."""
        return self.in_place and not needs_swap(self.stored)

    def finish(self, raw: Bytes, out: Bytes, count: int) -> None:
        """Turn ``count`` samples in ``raw`` into ``out``, which is ``raw`` if ``in_place``."""
        if self.strides is not None:
            item = np.dtype((np.void, self.stored.itemsize))
            shape = (count, *self.shape)
            source = np.ndarray(shape, item, raw, strides=(self.raw_nbytes, *self.strides))
            copy_strided(np.ndarray(shape, item, out), source)
        if needs_swap(self.stored):
            swap(out, self.stored)

    @property
    def divisible(self) -> bool:
        """Whether any range of the sample's items can be read and finished by itself."""
        return self.strides is None and len(self.runs) == 1

    def part(self, start: int, stop: int) -> "Recipe":
        """Return the recipe for bytes ``start`` to ``stop`` of the finished sample."""
        count = (stop - start) // self.dtype.itemsize
        return Recipe(self.runs + start, stop - start, self.stored, (count,), None)


@functools.lru_cache(1024)
def recipe_for(header: Header) -> Recipe:
    """Return the recipe for a whole array."""
    strides = None
    if header.fortran and header.nbytes:
        sizes = (header.dtype.itemsize, *header.shape[:-1])
        strides = tuple(math.prod(sizes[: axis + 1]) for axis in range(len(sizes)))
    return Recipe(np.zeros(1, np.int64), header.nbytes, header.dtype, header.shape, strides)
