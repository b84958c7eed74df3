"""Which samples ``split`` puts in each part. Fixed for all later releases; see ``tests/fixtures``.

A part keeps the order of its source, so it is read as fast. That takes no table of the samples:
each stretch of 256 gives each side its share, by one of some random patterns. A side that would
have few samples in a stretch instead takes one from each of as many equal strata.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from npystream._typing import Ints
from npystream.datasets.order._index_map import Runs, SubsetMap, checked_length, scaled, shares_of
from npystream.datasets.order._order import Permutation, key_of
from npystream.errors import MismatchError
from npystream.io import native
from npystream.io.reading._indices import scramble

_STRETCH = 256
_SHUFFLES = 2
_PATTERNS = _SHUFFLES * _STRETCH
"""Every rotation of each shuffle is one, so that no place in a stretch is favoured."""
_LAST_STRETCHES = 15
"""These, and what is left over, are divided by one shuffle."""
_RARE = 16
"""With less than one sample in so many, rounding a stretch's share would favour some stretches."""


class _Sides:
    """Divides ``range(length)`` into side 0, of ``count`` samples, and side 1."""

    def __init__(self, length: int, count: int, name: str) -> None:
        self._length, self._count, self._name = length, count, name
        self._key = key_of(name)
        self._tail = max(length // _STRETCH - _LAST_STRETCHES, 0) * _STRETCH
        before = self._tail * count // length if length else 0
        self._before_tail = before, self._tail - before

    def indices(self, side: int, ranks: Ints) -> Ints:
        """Return the samples that have these ranks on a side."""
        if not self._before_tail[side]:
            return self._tails[side].take(ranks)
        if native.BUILT and 0 < self._count < self._length:
            division = self._length, self._count, side, int(self._key)
            return _in_extension(ranks, *division, self._patterns, self._tails[side])
        indices, late = self._in_stretches(side, ranks), ranks - self._before_tail[side]
        if len(which := np.flatnonzero(late >= 0)):
            indices[which] = self._tails[side].take(late[which])
        return indices

    def _in_stretches(self, side: int, ranks: Ints) -> Ints:
        length, count = self._length, self._count
        size = length - count if side else count
        stretches = scaled(ranks, size, length, 0 if side else length - 1, _STRETCH * size)
        starts = stretches * _STRETCH
        before = scaled(starts, length, count, 0, length)
        counts = scaled(starts, length, count, _STRETCH * count, length) - before
        places = ranks - starts + before + counts if side else ranks - before
        patterns = scramble(stretches.view(np.uint64) + self._key).view(np.int64)
        patterns &= _PATTERNS - 1
        patterns += (counts - _STRETCH * count // length) * _PATTERNS
        starts += np.frombuffer(self._patterns, np.uint8).take(patterns * _STRETCH + places)
        return starts

    @cached_property
    def _patterns(self) -> bytes:
        """For a stretch's lesser and greater count, each pattern's places: side 0, then side 1."""
        places, least = np.arange(_STRETCH), _STRETCH * self._count // self._length
        rotated = (places[:, None] + places) % _STRETCH
        ranks = np.array([Permutation(_STRETCH, self._name, k)(rotated) for k in range(_SHUFFLES)])
        sides = np.array([ranks >= least, ranks > least])
        return sides.argsort(kind="stable").astype(np.uint8).tobytes()

    @cached_property
    def _tails(self) -> tuple[Ints, Ints]:
        places = np.arange(self._length - self._tail)
        ranks = Permutation(len(places), self._name, _SHUFFLES)(places)
        first = ranks < self._count - self._before_tail[0]
        return places[first] + self._tail, places[~first] + self._tail


class _Strata:
    """Like :class:`_Sides`, where one side is rare."""

    def __init__(self, length: int, count: int, name: str) -> None:
        self._length, self._key = length, key_of(name)
        self._rare, self._count = int(2 * count > length), min(count, length - count)

    def indices(self, side: int, ranks: Ints) -> Ints:
        """Return the samples that have these ranks on a side."""
        if native.BUILT:
            division = self._length, self._count, side != self._rare, int(self._key)
            return _in_extension(ranks, *division, b"", ranks[:0])
        if side == self._rare:
            return self._chosen(ranks)
        size = self._length - self._count
        strata = scaled(ranks, size, self._count, self._count - 1, size)
        indices = ranks + strata
        indices += indices >= self._chosen(strata)
        return indices

    def _chosen(self, strata: Ints) -> Ints:
        """Return the rare side's sample in each stratum."""
        length, count = self._length, self._count
        starts = scaled(strata, count, length, 0, count)
        widths = scaled(strata, count, length, length, count) - starts
        hashes = scramble(strata.view(np.uint64) + self._key)
        starts += (hashes % widths.view(np.uint64)).view(np.int64)
        return starts


_Division = _Sides | _Strata


def _in_extension(ranks: Ints, *side: object) -> Ints:
    """Do the same in ``split.c``, which must agree with this module bit for bit."""
    ranks = np.ascontiguousarray(ranks)
    native.extension.split_indices(ranks, indices := np.empty_like(ranks), *side)
    return indices


def _division(length: int, count: int, name: str) -> _Division:
    stretched = length // _STRETCH > _LAST_STRETCHES
    rare = 0 < min(count, length - count) * _RARE < length
    return (_Strata if stretched and rare else _Sides)(length, count, name)


class _Share(SubsetMap):
    """One part of a split, which lies on a side of each of some nested divisions."""

    def __init__(self, length: int, sides: list[tuple[_Division, int]], name: str) -> None:
        self.length, self._sides, self._name = length, sides, name

    def __call__(self, indices: Ints) -> Ints:
        for division, side in reversed(self._sides):
            indices = division.indices(side, indices)
        return indices

    def identity(self) -> bytes:
        return self._name.encode()


def split_samples(length: int, fractions: Sequence[float], seed: int) -> list[SubsetMap]:
    """Return the parts of a split by sample."""
    shares = shares_of(checked_length(length), fractions)

    def parts(first: int, last: int, sides: list[tuple[_Division, int]]) -> list[SubsetMap]:
        if last - first == 1:
            return [_Share(shares[first], sides, f"split {seed} {shares} {first}")]
        middle, name = (first + last) // 2, f"split {seed} {first} {last}"
        division = _division(sum(shares[first:last]), sum(shares[first:middle]), name)
        left, right = ([*sides, (division, side)] for side in (0, 1))
        return parts(first, middle, left) + parts(middle, last, right)

    return parts(0, len(shares), [])


def split_files(ends: Ints, files: Ints, fractions: Sequence[float], seed: int) -> list[SubsetMap]:
    """Return the parts of a split by file, given runs of samples and the file of each.

    The files are shuffled, and cut where the counts of samples come nearest to the fractions.
    """
    counts = np.diff(ends, prepend=0)
    starts, files, counts = (values[counts > 0] for values in (ends - counts, files, counts))
    distinct, numbers = np.unique(files, return_inverse=True)
    wanting = sum(map(bool, fractions))
    if len(distinct) < wanting:
        raise MismatchError(
            f'split with by="file" cannot give each of {wanting} parts a file, since the source '
            f'has samples in only {len(distinct)}; pass by="sample", or take slices'
        )
    places = Permutation(len(distinct), f"split {seed}", 0)(numbers)
    sizes = np.zeros(len(distinct) + 1, np.int64)
    np.add.at(sizes, places + 1, counts)
    totals, first, parts = sizes.cumsum(), 0, list[SubsetMap]()
    targets = accumulate(shares_of(int(totals[-1]), fractions))
    for fraction, target in zip(fractions, targets, strict=True):
        wanting -= bool(fraction)
        nearest = int(np.abs(totals - target).argmin())
        last = min(max(nearest, first + 1), len(distinct) - wanting) if fraction else first
        chosen = (first <= places) & (places < last)
        parts.append(Runs(starts[chosen], counts[chosen]))
        first = last
    return parts
