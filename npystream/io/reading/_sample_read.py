"""The ranges to read for one sample, and how their bytes become that sample."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from npystream._typing import Bytes, Ints, Shape
from npystream.dtypes._byte_order import native, needs_swap
from npystream.dtypes._cast import convert
from npystream.dtypes._enums import DType, storage_of
from npystream.errors import MismatchError
from npystream.io.formats._format import dense_strides
from npystream.io.reading._native_plan import Conversion, Geometry
from npystream.io.reading._rearrange import copy_strided, swap
from npystream.io.reading._region import Frame
from npystream.io.reading._runs import ROW_BYTES, SECTION_BYTES, Sections, Spread


@dataclass(frozen=True, eq=False)
class SampleRead:
    """What to read for one sample; then gather, swap, relabel and cast, each only if needed."""

    runs: Ints
    """The offset of each read from the sample's start. They land back to back."""
    run_length: int
    spread: Spread | None
    stored: np.dtype[Any]
    viewed: np.dtype[Any]
    target: DType
    shape: Shape
    frame: Frame | None = None
    sections: Sections | None = None
    """If set, the one run stands for the selected items, which only :meth:`collect` can read."""
    conversion: Conversion | None = None
    geometry: Geometry | None = None
    """Set if the extension can read the sample, into its frame."""

    @classmethod
    def of_bytes(cls, count: int) -> "SampleRead":
        """Return the read of so many bytes as they are."""
        byte = np.dtype(np.uint8)
        return cls(np.zeros(1, np.int64), count, None, byte, byte, byte, (count,))

    @property
    def padded_shape(self) -> Shape:
        """The shape of the sample in its frame."""
        return self.frame.shape if self.frame else self.shape

    @cached_property
    def corner_offset(self) -> int:
        """The bytes of the frame that come before the sample."""
        strides = dense_strides(self.padded_shape, self.dtype.itemsize)
        return (
            sum(map(operator.mul, self.frame.corner, strides)) if self.frame and self.nbytes else 0
        )

    @cached_property
    def padded_nbytes(self) -> int:
        """The size of the sample in its frame."""
        return math.prod(self.padded_shape) * self.dtype.itemsize

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """How the finished sample is stored."""
        return storage_of(self.target)

    @cached_property
    def nbytes(self) -> int:
        """The size of the finished sample."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def raw_nbytes(self) -> int:
        """The size of what is read."""
        return len(self.runs) * self.run_length

    @cached_property
    def scratch_bytes(self) -> int:
        """The memory that is needed beside the sample's own place."""
        gathered = (
            self.viewed.itemsize * math.prod(self.shape) if self.spread and self._converts else 0
        )
        sections = SECTION_BYTES if self.sections and not self.sections.chunked else 0
        return self.raw_nbytes * (not self.in_place) + gathered + sections

    @cached_property
    def working_bytes(self) -> int:
        """The same, and its rows of a table."""
        return self.scratch_bytes + ROW_BYTES * len(self.runs)

    @cached_property
    def in_place(self) -> bool:
        """Whether the sample can be read to its final place and finished there."""
        return self.spread is None and native(self.viewed) == self.dtype

    @cached_property
    def plain(self) -> bool:
        """Whether what is read is the finished sample."""
        swaps = needs_swap(self.stored) or needs_swap(self.viewed)
        return not self.nbytes or (self.in_place and not (swaps or self._converts))

    @property
    def divisible(self) -> bool:
        """Whether any range of the sample's items can be read and finished by itself."""
        whole_items = not needs_swap(self.stored) or not self.viewed.itemsize % self.stored.itemsize
        return (
            self.spread is None
            and self.covers(self.raw_nbytes)
            and self.nbytes > 0
            and whole_items
            and not self.frame
        )

    def covers(self, nbytes: int) -> bool:
        """Say whether this is one range of the file, of that length."""
        return len(self.runs) == 1 and self.run_length == nbytes and self.sections is None

    def collect(self, gather: Callable[[Ints, int, Bytes], None], start: int, raw: Bytes) -> None:
        """Fill ``raw`` for a sample at ``start``, by a function that reads ranges back to back."""
        if self.sections is None:
            gather(self.runs + start, self.run_length, raw)
            return
        item = np.dtype((np.void, self.stored.itemsize))
        selected = np.ndarray([*map(len, self.sections.picks)], item, raw)
        scratch = np.empty(max(SECTION_BYTES, item.itemsize), np.uint8)
        for box, (offsets, length, spread) in self.sections.runs(item.itemsize):
            gather(offsets + start, length, scratch[: len(offsets) * length])
            shape = [
                part.stop - part.start if isinstance(part, slice) else len(part) for part in box
            ]
            found = (
                _items(spread, item, scratch, 1, 0)[0]
                if spread
                else np.ndarray(shape, item, scratch)
            )
            if all(isinstance(part, slice) for part in box):
                copy_strided(selected[box], found)
            else:
                selected[box] = found

    def part(self, start: int, stop: int) -> "SampleRead":
        """Return the read of bytes ``start`` to ``stop`` of the finished sample."""
        skip, count = start // self.dtype.itemsize, (stop - start) // self.dtype.itemsize
        size = self.viewed.itemsize
        if (sections := self.sections) is not None:  # see `band_bytes`
            axis = next(axis for axis, picks in enumerate(sections.picks) if len(picks) > 1)
            picks, row = list(sections.picks), self.run_length // len(sections.picks[axis])
            picks[axis] = picks[axis][skip * size // row : (skip + count) * size // row]
            sections = sections._replace(picks=tuple(picks))
            return replace(self, run_length=count * size, shape=(count,), sections=sections)
        return replace(
            self,
            runs=self.runs + skip * size,
            run_length=count * size,
            shape=(count,),
            geometry=None,
        )

    def finish(self, raw: Bytes, out: Bytes, count: int) -> dict[int, MismatchError]:
        """Turn ``count`` samples in ``raw`` into ``out``, which may be ``raw`` if ``in_place``.

        Return the errors, still without a path, of the samples whose values do not fit.
        """
        source = native(self.viewed)
        items = math.prod(self.shape)
        if self.spread is not None:
            size = count * items * source.itemsize
            dense = out if source == self.dtype else np.empty(size, np.uint8)
            item = np.dtype((np.void, self.stored.itemsize))  # moves padding bytes too
            found = _items(self.spread, item, raw, count, self.raw_nbytes)
            copy_strided(np.ndarray(found.shape, item, dense), found)
            raw = dense
        for dtype in (self.stored, self.viewed):
            if needs_swap(dtype):
                swap(raw, dtype)
        if not self._converts:
            return {}
        values = np.ndarray((count, items), source, raw)
        results = np.ndarray((count, items), self.dtype, out)
        if not self._misfit(values, results):
            return {}
        return {k: e for k in range(count) if (e := self._misfit(values[k], results[k]))}

    @cached_property
    def _converts(self) -> bool:
        return not isinstance(self.target, np.dtype) or self.target != native(self.viewed)

    def _misfit(self, values: np.ndarray, results: np.ndarray) -> MismatchError | None:
        try:
            convert(values, results, self.target, path=None)
        except MismatchError as error:
            return error
        return None


def _items(spread: Spread, item: np.dtype[Any], raw: Bytes, count: int, step: int) -> np.ndarray:
    """Return the selected items of ``count`` samples that lie ``step`` bytes apart."""
    items = np.ndarray((count, *spread.shape), item, raw, spread.offset, (step, *spread.strides))
    return items if spread.take is None else items.take(spread.take[1], spread.take[0] + 1)
