"""Which ranges of a file hold a selection from a strided array. Pure."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npystream._typing import Ints
from npystream.io.formats._format import dense_strides

Picks = range | tuple[int, ...]
"""The indices taken along one axis. At most one axis of a selection has a tuple."""

SECTION_BYTES = 8 << 20
ROW_BYTES = 128
"""About what a row of a read table costs while the table is being built."""
_SHORT_RUN = 256
_SHORT_GAP = 2048
"""Below these, reading across the gaps and dropping them afterwards beats a row for each run."""


class Spread(NamedTuple):
    """How a selection lies in the bytes that were read for it."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    take: tuple[int, Ints] | None
    """An axis that was read from end to end, and the indices to keep of it."""


class Runs(NamedTuple):
    """Equally long reads, which land back to back."""

    offsets: Ints
    length: int
    spread: Spread | None
    """``None`` if they land as the selection itself, in C order."""


class Sections(NamedTuple):
    """A selection whose runs take far more memory than it does, and are read a few at a time."""

    picks: tuple[Picks, ...]
    strides: tuple[int, ...]
    chunked: bool = False
    """If set, it is copied out of chunks, and has no runs."""

    def runs(self, itemsize: int) -> Iterator[tuple[tuple[slice | Ints, ...], Runs]]:
        """Yield indices that cover the selection, in the order of the file, each with its runs."""
        # A listed axis is sorted, since a decoder can go back only by starting again.
        orders = [np.argsort(p) if isinstance(p, tuple) else None for p in self.picks]
        ordered = [tuple(sorted(p)) if isinstance(p, tuple) else p for p in self.picks]
        pending = [tuple(slice(0, len(indices)) for indices in ordered)]
        while pending:
            box = pending.pop()
            picks = [indices[part] for indices, part in zip(ordered, box, strict=True)]
            axes = [axis for axis, indices in enumerate(picks) if len(indices) > 1]
            if runs := find_runs(
                picks, self.strides, itemsize, SECTION_BYTES if axes else math.inf
            ):
                places = zip(box, orders, strict=True)
                yield tuple(part if order is None else order[part] for part, order in places), runs
                continue
            axis = max(axes, key=lambda axis: abs(self.strides[axis]))
            start, stop = box[axis].start, box[axis].stop
            halves = [slice((start + stop) // 2, stop), slice(start, (start + stop) // 2)]
            if (picks[axis][-1] - picks[axis][0]) * self.strides[axis] < 0:
                halves.reverse()
            pending += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]


def find_runs(
    picks: Sequence[Picks], strides: Sequence[int], itemsize: int, most: float = math.inf
) -> Runs | None:
    """Cover the picked items of an array, unless the runs and their table take over ``most`` bytes.

    From the innermost axis outwards, axes are folded into one run while that wastes little.
    Each further axis multiplies the number of runs.
    """
    shape = [len(indices) for indices in picks]
    if not itemsize or 0 in shape:
        return Runs(np.zeros(1, np.int64), 0, None)
    start, length, offset, take, dense = 0, itemsize, 0, None, True
    steps = [0] * len(shape)
    outer: list[int] = []
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        indices, stride = picks[axis], strides[axis]
        if len(indices) == 1:
            start += indices[0] * stride
            continue
        ends = (indices[0], indices[-1]) if isinstance(indices, range) else indices
        low, high = min(ends), max(ends)
        span = (high - low) * abs(stride)
        gap = span // (len(indices) - 1) - length
        adjacent = isinstance(indices, range) and indices.step * stride == length
        cheap = gap <= _SHORT_GAP and (length < _SHORT_RUN or (not dense and 8 * gap <= length))
        if outer or not (adjacent or cheap):
            outer.append(axis)
            continue
        nearest = min(low * stride, high * stride)
        if isinstance(indices, range):
            offset += indices[0] * stride - nearest
            steps[axis] = indices.step * stride
        else:
            offset += low * stride - nearest
            steps[axis], shape[axis] = stride, high - low + 1
            take = (axis, np.array(indices) - low)
        start, length, dense = start + nearest, length + span, dense and adjacent

    if math.prod(shape[axis] for axis in outer) * (length + ROW_BYTES) > most:
        return None
    offsets = np.array([start])
    for axis in outer:
        steps[axis] = len(offsets) * length
        indices = picks[axis]
        along = (
            np.arange(indices.start, indices.stop, indices.step)
            if isinstance(indices, range)
            else np.array(indices)
        )
        offsets = (along[:, None] * strides[axis] + offsets).reshape(-1)
    ordered = zip(shape, steps, dense_strides(shape, itemsize), strict=True)
    if dense and all(count == 1 or step == wanted for count, step, wanted in ordered):
        return Runs(offsets, length, None)
    return Runs(offsets, length, Spread(offset, tuple(shape), tuple(steps), take))
