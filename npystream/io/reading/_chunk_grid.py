"""Which chunks some samples touch, and what is copied out of each. Pure."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npystream._typing import Ints, Shape
from npystream.io.formats._chunked import Chunked, Joined, grid_of
from npystream.io.formats._format import StoredArray, dense_strides
from npystream.io.reading._runs import Sections
from npystream.io.reading._sample_read import SampleRead

_MOST_COPIES = 1 << 17
_UNCOUNTED = 1 << 62


class Axis(NamedTuple):
    """An axis of a box: its length, and its steps in the array and in the output."""

    length: int
    step: int
    out: int


class Boxes(NamedTuple):
    """Boxes of one form in one array. A sample is one, or one for each index of a list."""

    samples: Ints
    starts: Ints
    places: Ints
    axes: tuple[Axis, ...]
    """Their steps in the array are positive."""
    item: int
    listed: int
    """The stride of the axis that has a list, or 0."""

    def part(self, keep: slice | Ints) -> "Boxes":
        """Return some of the boxes."""
        return Boxes(self.samples[keep], self.starts[keep], self.places[keep], *self[3:])


class Copies(NamedTuple):
    """The copies out of some chunks, in the form that the extension takes, chunk by chunk."""

    files: Ints
    numbers: Ints
    """Each chunk's file, and its number in the grid."""
    edges: Ints
    """Where each chunk's copies start, and where the last end."""
    samples: Ints
    starts: Ints
    """Each copy's sample, and the start of its box."""
    table: Ints
    steps: Ints
    item: int

    def of(self, chunks: Ints) -> tuple[Ints, Ints]:
        """Return the rows of some chunks, which ascend, and where each one's rows end."""
        firsts, lasts = self.edges[chunks], self.edges[chunks + 1]
        if chunks[-1] - chunks[0] == len(chunks) - 1:
            return self.table[firsts[0] : lasts[-1]], lasts - firsts[0]
        counts = lasts - firsts
        return self.table.take(firsts.repeat(counts) + _counting(counts), 0), counts.cumsum()


def members_of(stored: StoredArray) -> tuple[StoredArray, ...]:
    """Return the chunked arrays that an array is made of."""
    return stored.storage.members if isinstance(stored.storage, Joined) else (stored,)


def chunks_of(member: StoredArray) -> Chunked:
    """Return the storage of one of :func:`members_of`."""
    assert isinstance(member.storage, Chunked)
    return member.storage


def boxes_in(
    stored: StoredArray, selected: Sections, item: int, starts: Ints, places: Ints
) -> Iterator[tuple[StoredArray, Boxes]]:
    """Yield the boxes of each member that hold a selection of items, from each of ``starts``."""
    members = members_of(stored)
    size, listed, axes = members[0].nbytes, 0, []
    sources = outputs = np.zeros(1, np.int64)
    steps = dense_strides([*map(len, selected.picks)], item)
    for picks, stride, out in zip(selected.picks, selected.strides, steps, strict=True):
        if len(picks) == 1:
            sources = sources + picks[0] * stride
        elif isinstance(picks, tuple) or abs(step := picks.step * stride) >= size:
            listed = abs(stride) if abs(stride) < size else listed
            sources = (sources[:, None] + np.array(picks) * stride).reshape(-1)
            outputs = (outputs[:, None] + np.arange(len(picks)) * out).reshape(-1)
        elif step > 0:
            sources = sources + picks[0] * stride
            axes.append(Axis(len(picks), step, out))
        else:
            sources, outputs = sources + picks[-1] * stride, outputs + (len(picks) - 1) * out
            axes.append(Axis(len(picks), -step, -out))
    for first in range(0, len(starts), count := _MOST_COPIES // len(sources) + 1):
        some = np.arange(first, min(first + count, len(starts)))
        begins = (starts[some, None] + sources).reshape(-1)
        targets = (places[some, None] + outputs).reshape(-1)
        boxes = Boxes(some.repeat(len(sources)), begins, targets, tuple(axes), item, listed)
        if len(members) == 1:
            yield from ((members[0], part) for part in _bounded(members[0], boxes))
            continue
        which, within = np.divmod(boxes.starts, size)
        order = which.argsort(kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(which[order])) + 1):
            member = members[which[own[0]]]
            parts = _bounded(member, boxes._replace(starts=within).part(own))
            yield from ((member, part) for part in parts)


def _axis_of(strides: Shape, step: int) -> int:
    """Return the array's axis along which a step goes; one past the last if within an item."""
    return next((axis for axis, stride in enumerate(strides) if stride <= step), len(strides))


def _bounded(member: StoredArray, boxes: Boxes) -> Iterator[Boxes]:
    """Cut boxes into parts that have a bounded number of copies."""
    storage, spans = chunks_of(member), []
    for number, (length, step, _) in enumerate(boxes.axes):
        if (axis := _axis_of(storage.strides, step)) < len(member.shape):
            stride, side = storage.strides[axis], storage.shape[axis]
            count = min(length, -(-(length - 1) * (step // stride) // side) + 1)
            if count > 1 and side < member.shape[axis]:
                spans.append((count, number, axis))
    most = math.prod(count for count, *_ in spans)
    if most <= _MOST_COPIES or len(boxes.starts) > 1:
        for first in range(0, len(boxes.starts), count := max(_MOST_COPIES // most, 1)):
            part = boxes.part(slice(first, first + count))
            yield from [part] if most <= _MOST_COPIES else _bounded(member, part)
        return
    _, number, axis = max(spans)
    (length, step, out), stride = boxes.axes[number], storage.strides[axis]
    middle = int(boxes.starts[0]) // stride % member.shape[axis] + length // 2 * (step // stride)
    # Where it can be, the cut is at the edge of a chunk.
    back = middle % storage.shape[axis] // (step // stride)
    cut = length // 2 - back if back < length // 2 else length // 2
    for first, last in ((0, cut), (cut, length)):
        axes = (*boxes.axes[:number], Axis(last - first, step, out), *boxes.axes[number + 1 :])
        starts, places = boxes.starts + first * step, boxes.places + first * out
        yield from _bounded(member, boxes._replace(starts=starts, places=places, axes=axes))


def copies_for(member: StoredArray, boxes: Boxes, files: Ints) -> Copies:
    """Cut boxes at the edges of the chunks. ``files`` has each sample's."""
    storage, itemsize = chunks_of(member), member.dtype.itemsize
    along = {_axis_of(storage.strides, a.step): a for a in boxes.axes if a.step >= itemsize}
    owners, numbers = np.arange(len(boxes.starts)), np.zeros(len(boxes.starts), np.int64)
    sources, places = boxes.starts % itemsize, boxes.places
    lengths: list[Ints | int] = []
    steps = []
    for axis, (size, side) in enumerate(zip(member.shape, storage.shape, strict=True)):
        if size == 1:
            continue
        stride, inner = storage.strides[axis], storage.inner[axis]
        length, step, out = along.get(axis, (1, stride, 0))
        step //= stride
        at = np.zeros(1, np.int64) if length == size else boxes.starts[owners] // stride % size
        count: Ints | int = length
        if length > 1 and side < size:
            at = np.broadcast_to(at, len(owners))
            spans = (at + (length - 1) * step) // side - at // side + 1
            if (spans > 1).any():
                spans = np.minimum(spans, length)
                again, nth = np.arange(len(owners)).repeat(spans), _counting(spans)
                owners, numbers, sources, places, at = (
                    values[again] for values in (owners, numbers, sources, places, at)
                )
                lengths = [n if isinstance(n, int) else n[again] for n in lengths]
                skipped, count = nth, 1
                if step < side:
                    corner = (at // side + nth) * side - at
                    skipped = np.maximum(-(-corner // step), 0)
                    count = np.minimum((corner + side - 1) // step + 1, length) - skipped
                at, places = at + skipped * step, places + skipped * out
        if side < size:
            chunk, at = np.divmod(at, side)
            numbers = numbers * -(-size // side) + chunk
        sources = sources + at * inner
        if not isinstance(count, int) or count > 1:
            lengths.append(count)
            steps.append((step * inner, out))
    for length, step, out in boxes.axes:
        if step < itemsize:
            lengths.append(length)
            steps.append((step, out))
    item = boxes.item
    while lengths and isinstance(last := lengths[-1], int) and steps[-1] == (item, item):
        item *= last
        del lengths[-1], steps[-1]
    table = np.empty((len(owners), 2 + max(len(lengths), 1)), np.int64)
    for column, values in enumerate((sources, places, *(lengths or [1]))):
        table[:, column] = values
    samples = boxes.samples[owners]
    files = files[samples]
    order = np.lexsort((numbers, files)) if np.ptp(files) else numbers.argsort(kind="stable")
    files, numbers = files[order], numbers[order]
    is_new = np.ones(len(order) + 1, bool)
    is_new[1:-1] = (numbers[1:] != numbers[:-1]) | (files[1:] != files[:-1])
    firsts = (edges := np.flatnonzero(is_new))[:-1]
    return Copies(
        files[firsts],
        numbers[firsts],
        edges,
        samples[order],
        boxes.starts[owners[order]],
        table.take(order, 0),
        np.array(steps or [(0, 0)], np.int64),
        item,
    )


def band_bytes(stored: StoredArray, read: SampleRead, start: int) -> int:
    """Return a size at whose multiples a finished sample parts between chunks; 0 if it has none."""
    assert read.sections is not None
    axes = [pair for pair in zip(*read.sections[:2], strict=True) if len(pair[0]) > 1]
    if not axes or read.frame or read.viewed.itemsize != read.stored.itemsize or not read.nbytes:
        return 0
    (picks, stride), row = axes[0], read.nbytes // len(axes[0][0])
    axis = _axis_of(stored.storage.strides, abs(stride))
    if isinstance(stored.storage, Joined):
        return row * (axis == 0)
    storage = chunks_of(stored)
    if isinstance(picks, tuple) or axis == len(stored.shape):
        return 0
    step, side = picks.step * stride // storage.strides[axis], storage.shape[axis]
    first = start // storage.strides[axis] % stored.shape[axis]
    return row if abs(step) >= side else row * side * (step == 1 and not first % side)


def row_users(member: StoredArray, boxes: Boxes, copies: Copies, hop: int) -> Ints:
    """Count the samples that touch each chunk, among those that lie ``hop`` bytes apart."""
    storage, rows = chunks_of(member), member.shape[0]
    stride, side = storage.strides[0], storage.shape[0]
    if boxes.listed >= stride:
        return np.full(len(copies.numbers), _UNCOUNTED)
    reach = sum((axis.length - 1) * (axis.step // stride) for axis in boxes.axes)
    corners = copies.numbers // math.prod(grid_of(member.shape, storage.shape)[1:]) * side
    own, apart = copies.starts[copies.edges[:-1]] // stride, max(abs(hop) // stride, 1)
    low, high = np.maximum(corners - reach, 0), np.minimum(corners + side, rows - reach) - 1
    users: Ints = (high - own) // apart + (own - low) // apart + 1
    return users


def present_users(copies: Copies) -> Ints:
    """Count the samples that each chunk's copies are for."""
    is_new = np.ones(len(copies.samples), np.int64)
    is_new[1:] = copies.samples[1:] != copies.samples[:-1]
    is_new[firsts := copies.edges[:-1]] = 1
    return np.add.reduceat(is_new, firsts)


def _counting(counts: Ints) -> Ints:
    """Return ``range(n)`` for each count, end to end."""
    ends = counts.cumsum()
    found: Ints = np.arange(ends[-1]) - (ends - counts).repeat(counts)
    return found
