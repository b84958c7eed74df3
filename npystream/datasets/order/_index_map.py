"""From the indices of a combined source to those of its parts. Pure."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npystream._typing import Ints
from npystream.datasets._fingerprint import digest
from npystream.datasets.order._order import repeats_in
from npystream.errors import LimitError
from npystream.io.reading._finish import groups_of

_MOST_SAMPLES = 2**50
_FEW_PARTS = 4


class Route(NamedTuple):
    """Some of the indices asked for, as indices of one part."""

    part: int
    positions: Ints | None
    """Where they were among those asked for, ascending; ``None`` if they are all."""
    indices: Ints

    @property
    def which(self) -> Ints | slice:
        """The positions, as an index."""
        return slice(None) if self.positions is None else self.positions


class IndexMap(ABC):
    """Its methods take at least one index, each from 0 to ``length``."""

    length: int
    ascending = True
    """Whether each part's indices ascend with these."""

    @abstractmethod
    def routes(self, indices: Ints, epoch: int) -> list[Route]:
        """Return a route for each part that has any of these samples."""

    def repeats(self, indices: Ints, epoch: int) -> Ints | int:
        """Return numbers that differ among the indices of one sample. 0 is for no repeat."""
        return 0

    @abstractmethod
    def identity(self) -> bytes:
        """Return what a checkpoint knows this map by, which never changes."""

    @abstractmethod
    def run_ends(self, parts: Sequence[Ints]) -> Ints | None:
        """Cut the indices into runs that each lie within one run of a part, in every epoch."""


class SubsetMap(IndexMap):
    """Some samples of one part."""

    @abstractmethod
    def __call__(self, indices: Ints) -> Ints: ...

    def routes(self, indices: Ints, epoch: int) -> list[Route]:
        return [Route(0, None, self(indices))]

    def run_ends(self, parts: Sequence[Ints]) -> Ints:
        if not (self.ascending and self.length):
            return np.arange(1, self.length + 1)
        # A binary search for how many samples lie before each end.
        (ends,), counts = parts, np.zeros_like(parts[0])
        for bit in reversed(range(self.length.bit_length())):
            more = np.minimum(counts + (1 << bit), self.length)
            counts = np.where(self(more - 1) < ends, more, counts)
        return counts


class Sliced(SubsetMap):
    """The samples of a range."""

    def __init__(self, chosen: range) -> None:
        self.length, self._start = len(chosen), chosen.start if chosen else 0
        self._step = chosen.step if len(chosen) > 1 else 1
        self.ascending = self._step > 0

    def __call__(self, indices: Ints) -> Ints:
        return (indices if self._step == 1 else indices * self._step) + self._start

    def identity(self) -> bytes:
        return f"slice {self._start} {self._step} {self.length}".encode()

    def run_ends(self, parts: Sequence[Ints]) -> Ints:
        if self.ascending:
            return super().run_ends(parts)
        last = self._start + self._step * (self.length - 1)
        counts = Sliced(range(last, self._start + 1, -self._step)).run_ends(parts)
        return np.append(self.length - counts[::-1], self.length)


class Picked(SubsetMap):
    """The samples of a list."""

    def __init__(self, chosen: Ints) -> None:
        self._chosen, self.length = chosen, len(chosen)
        self.ascending = bool((chosen[1:] >= chosen[:-1]).all())

    def __call__(self, indices: Ints) -> Ints:
        return self._chosen.take(indices)

    def repeats(self, indices: Ints, epoch: int) -> Ints:
        return self._repeats[indices]

    def identity(self) -> bytes:
        return digest([b"picked", self._chosen.astype("<i8").tobytes()])

    @cached_property
    def _repeats(self) -> Ints:
        return repeats_in(self._chosen)


class Runs(SubsetMap):
    """The samples of some ascending ranges."""

    def __init__(self, starts: Ints, counts: Ints) -> None:
        self._ends, self.length = counts.cumsum(), int(counts.sum())
        self._shifts = starts + counts - self._ends

    def __call__(self, indices: Ints) -> Ints:
        single = self.length == len(self._ends)
        runs = indices if single else self._ends.searchsorted(indices, "right")
        chosen: Ints = indices + self._shifts.take(runs)
        return chosen

    def identity(self) -> bytes:
        return digest([b"runs", np.array([self._ends, self._shifts], "<i8").tobytes()])


class Joined(IndexMap):
    """Parts of these lengths, one after another. ``repeats`` has a number for each."""

    def __init__(self, lengths: list[int], repeats: list[int]) -> None:
        self.length = checked_length(sum(lengths))
        self._lengths, self._repeats = lengths, np.array(repeats)
        self._ends = np.cumsum(lengths)
        self._starts = self._ends - lengths

    def routes(self, indices: Ints, epoch: int) -> list[Route]:
        starts, ends = self._starts, self._ends
        first, last = ends.searchsorted((indices.min(), indices.max()), "right").tolist()
        if first == last:
            return [Route(first, None, indices - starts[first])]
        if last - first < _FEW_PARTS:
            inside = [(starts[k] <= indices) & (indices < ends[k]) for k in range(first, last + 1)]
            found = [(k, np.flatnonzero(mask)) for k, mask in enumerate(inside, first)]
        else:
            parts = ends.searchsorted(indices, "right").astype(np.min_scalar_type(last))
            found = [(int(parts[some[0]]), some) for some in groups_of(parts)]
        return [Route(k, some, indices.take(some) - starts[k]) for k, some in found if len(some)]

    def repeats(self, indices: Ints, epoch: int) -> Ints:
        return self._repeats.take(self._ends.searchsorted(indices, "right"))

    def identity(self) -> bytes:
        return f"concat {self._lengths}".encode()

    def run_ends(self, parts: Sequence[Ints]) -> Ints:
        return np.concatenate([ends + at for ends, at in zip(parts, self._starts, strict=True)])


def checked_length(length: int) -> int:
    """Return a length that :func:`scaled` can work with."""
    if length > _MOST_SAMPLES:
        raise LimitError(
            f"the source would have {length:,} samples, past the fixed limit of 2**50 for one that "
            "is combined; take fewer"
        )
    return length


def shares_of(total: int, weights: Sequence[float]) -> list[int]:
    """Divide a total by weight. The largest remainders are rounded up; if equal, the earlier."""
    whole = sum(map(Fraction, weights))
    exact = [divmod(total * Fraction(weight), whole) for weight in weights]
    shares = [int(share) for share, _ in exact]
    for part in sorted(range(len(exact)), key=lambda k: -exact[k][1])[: total - sum(shares)]:
        shares[part] += 1
    return shares


def scaled(values: Ints, most: int, factor: int, offset: int, divisor: int) -> Ints:
    """Return ``(values * factor + offset) // divisor``, exactly, for values from 0 to ``most``."""
    if most * factor + offset < 2**63:
        return (values * factor + offset) // divisor
    # The remainder of a close estimate is small, so it is right even though the products wrap.
    estimates = (values * (factor / divisor)).astype(np.int64)
    exact: Ints = estimates + (values * factor + offset - estimates * divisor) // divisor
    return exact
