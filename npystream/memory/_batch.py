"""Several samples of one type on one device."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex, final

import numpy as np
from numpy.typing import NDArray

from npystream.memory._array import Array
from npystream.memory._pool import Lease
from npystream.memory._tensor import Tensor, lend_tensor

Ints = NDArray[np.int64]


@dataclass(slots=True)
class Origin:
    """Where a run of samples came from. The batches cut from the run share it."""

    indices: Ints
    epoch: int
    paths: Callable[[Ints], list[str]]


@final
class Batch(Array):
    """Samples of one type, stacked along axis 0, on the CPU or a GPU."""

    __slots__ = ("_first", "_origin")

    _origin: Origin
    _first: int

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: SupportsIndex) -> Tensor:
        """Return one sample. It shares the batch's memory."""
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is outside a batch of {len(self)} samples")
        offset = self._offset + position % len(self) * (self.nbytes // len(self))
        return lend_tensor(self._lease, offset, self._shape[1:], self._dtype)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each sample."""
        return [self._shape[1:]] * len(self)

    @property
    def indices(self) -> Ints:
        """Each sample's index in its source."""
        return self._origin.indices[self._first : self._first + len(self)].copy()

    @property
    def valid(self) -> NDArray[np.bool_]:
        """Which places hold a real sample."""
        return np.ones(len(self), bool)

    @property
    def paths(self) -> list[str]:
        """The file that each sample came from."""
        return self._origin.paths(self.indices)

    @property
    def epoch(self) -> int:
        """The pass over the data that this batch belongs to."""
        return self._origin.epoch


def lend_batches(
    lease: Lease,
    dtype: np.dtype[Any],
    origin: Origin,
    cuts: Sequence[tuple[int, int, tuple[int, ...]]],
) -> list[Batch]:
    """Make a batch for each (first sample, byte offset, shape) of bytes already in place."""
    batches = []
    for first, offset, shape in cuts:
        batch = object.__new__(Batch)
        batch._lease = lease
        batch._offset = offset
        batch._shape = shape
        batch._dtype = dtype
        batch._origin = origin
        batch._first = first
        batch._data = None
        batches.append(batch)
    return batches
