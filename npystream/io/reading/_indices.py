"""The indices of a job's samples, which are only worked out where something needs them."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Ints
from npystream.io import native

NativeOrder = tuple[int, int, int, int, object]
Keys = tuple[Ints, Ints | int]
"""What regions are drawn by: each sample's index, and which repeat of that in its epoch it is."""


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble 64-bit words in place, one to one, with SplitMix64's constants.

    Shuffles and crops rely on this, so it may never change.
    """
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


class Order(Protocol):
    """Maps positions in an epoch to sample indices."""

    def __call__(self, positions: Ints) -> Ints: ...

    @property
    def native(self) -> object:
        """The same for the extension: every position's index, its permutation, or ``None``."""

    @property
    def repeats(self) -> Ints | None:
        """For each position, how many earlier ones have its index; ``None`` if none can."""


class Indices:
    """The indices at the positions ``(first + k * step) % length``, for k below ``count``."""

    def __init__(
        self, first: int, step: int, count: int, length: int, order: Order | None = None
    ) -> None:
        self._first, self._step, self._count, self._length = first, step, count, length
        self._order, self._all = order, None if count else np.empty(0, np.int64)

    @classmethod
    def of(cls, indices: Ints) -> "Indices":
        """Return indices that are known."""
        known = cls(0, 1, len(indices), len(indices))
        known._all = indices
        return known

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, which: slice | Ints) -> Ints:
        """Return some indices, which must not be changed."""
        if self._all is None:
            if (
                isinstance(which, slice)
                and 0 < len(some := range(self._count)[which]) < self._count
            ):
                return self._compute(some)
            self._all = self._compute(range(self._count))
        return self._all[which]

    def for_native(self, first: int, last: int) -> NativeOrder:
        """Describe a range of the indices to the extension."""
        if self._all is not None or not self._is_native:
            return listed(self[first:last])
        return self._describe(range(first, last))

    def keys(self, which: slice | Ints) -> Keys:
        """Return some indices, and how often each has come before in its epoch."""
        if (repeats := self._order.repeats if self._order else None) is None:
            return self[which], 0
        return self[which], repeats[self._positions(range(self._count))[which]]

    @property
    def _is_native(self) -> bool:
        return native.BUILT and (self._order is None or self._order.native is not None)

    def _describe(self, some: range) -> NativeOrder:
        first, order = self._first + some.start * self._step, self._order
        return first, some.step * self._step, len(some), self._length, order and order.native

    def _positions(self, some: range) -> Ints:
        positions = np.arange(some.start, some.stop, some.step) * self._step + self._first
        return positions % self._length if positions[-1] >= self._length else positions

    def _compute(self, some: range) -> Ints:
        if self._is_native:
            native.extension.order_indices(
                self._describe(some), indices := np.empty(len(some), np.int64)
            )
            return indices
        order: Callable[[Ints], Any] = self._order or np.asarray
        return np.asarray(order(self._positions(some)))


def listed(indices: Ints) -> NativeOrder:
    """Describe an array of indices, of which there are some, to the extension."""
    return 0, 1, len(indices), len(indices), np.ascontiguousarray(indices)
