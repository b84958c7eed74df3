"""Regions that are boxes, which may overhang, and which NumPy works out for many samples at once.

What ``RandomCrop`` draws is fixed for all later releases; see ``tests/fixtures``.
"""

import hashlib
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import NDArray

from npystream._options import whole_number
from npystream._typing import Ints, Shape
from npystream.errors import MismatchError
from npystream.io.reading._indices import scramble
from npystream.io.reading._region import Frame, Region

_LARGEST = 2**53
_AXIS_STEP = 0x9E3779B97F4A7C15

Draws = NDArray[np.uint64]
"""A random word for each sample."""


class BoxRegion:
    """A start and a length on each leading axis. A length of ``None`` keeps its axis whole."""

    def _bounds(self, shape: Shape) -> tuple[Sequence[int], Sequence[int | None]]:
        raise NotImplementedError

    def _all_bounds(self, shapes: Ints) -> tuple[Ints, Ints]:
        """See :func:`bounds_in`. A box that depends on the sample's shape overrides this."""
        first, sizes = self._bounds(())
        starts, lengths = np.zeros_like(shapes), shapes.copy()
        if len(sizes) > shapes.shape[1]:
            return starts, np.full_like(shapes, -1)
        for axis, (start, size) in enumerate(zip(first, sizes, strict=True)):
            if size is not None:
                starts[:, axis], lengths[:, axis] = start, size
        return starts, lengths


@final
@dataclass(frozen=True, init=False)
class Box(BoxRegion):
    """A region of a given place and size. Whatever lies outside the sample is ``fill``.

    Args:
        start: The first index on each leading axis. A negative one lies before the sample.
        shape: The length on each of those axes. Further axes are kept whole, as is one whose
            length is ``None`` and whose start is 0.
    """

    start: Shape
    shape: tuple[int | None, ...]

    def __init__(self, start: Sequence[int] | int, shape: Sequence[int | None] | int) -> None:
        starts, lengths = _numbers("start", start, -_LARGEST), _numbers("shape", shape, 0)
        if len(starts) != len(lengths) or None in starts:
            raise ValueError(
                f"start and shape must give each axis a number, not {start!r} and {shape!r}"
            )
        if any(first and length is None for first, length in zip(starts, lengths, strict=True)):
            raise ValueError(
                f"an axis whose length is None must start at 0, but start is {start!r}"
            )
        object.__setattr__(self, "start", starts)
        object.__setattr__(self, "shape", lengths)

    def _bounds(self, shape: Shape) -> tuple[Sequence[int], Sequence[int | None]]:
        return self.start, self.shape


@final
@dataclass(frozen=True, init=False)
class RandomCrop(BoxRegion):
    """A region of a given size, at a place drawn from the seed, the epoch and the sample's index.

    The nth cropped axis gets the same start in all sources of a reader where its size and the
    crop's agree. An axis that is shorter than the crop is padded with ``fill`` at its end.

    Args:
        shape: The length on each leading axis. ``None`` keeps an axis whole, as further ones are.
    """

    shape: tuple[int | None, ...]

    def __init__(self, shape: Sequence[int | None] | int) -> None:
        object.__setattr__(self, "shape", _numbers("shape", shape, 0))

    def _bounds(self, shape: Shape) -> tuple[Sequence[int], Sequence[int | None]]:
        return (0,) * len(self.shape), self.shape


def region_in(box: BoxRegion, shape: Shape) -> tuple[Region, Frame | None]:
    """Return the part of a box that lies within a sample, and the frame if that is not all of it.

    A random crop is at the origin; see :func:`random_starts`.
    """
    starts, lengths = box._bounds(shape)
    if len(lengths) > len(shape):
        raise MismatchError(
            f"the region names {len(lengths)} axes, but the sample has the shape {shape}; give at "
            "most one length per axis"
        )
    region, outer, corner = [], list(shape), [0] * len(shape)
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        outer[axis] = length = shape[axis] if length is None else length
        region.append(slice(*(min(max(at, 0), shape[axis]) for at in (start, start + length))))
        corner[axis] = min(max(-start, 0), length)
    whole = all(part.stop - part.start == n for part, n in zip(region, outer, strict=False))
    return tuple(region), None if whole else Frame(tuple(outer), tuple(corner))


def bounds_in(box: BoxRegion, shapes: Ints) -> tuple[Ints, Ints]:
    """Return a box's starts and lengths in each of ``shapes``; -1 long where it is refused."""
    return box._all_bounds(shapes)


def draws_for(seed: int, epoch: int, indices: Ints, repeats: Ints | int) -> Draws:
    """Return what the crops of some samples follow from."""
    secret = hashlib.blake2b(f"crop {seed} {epoch}".encode(), digest_size=16).digest()
    keys = np.frombuffer(secret, "<u8")
    return scramble(
        scramble(indices.astype(np.uint64) + keys[0]) + np.asarray(repeats, np.uint64) ^ keys[1]
    )


def random_starts(crop: RandomCrop, shapes: Ints, draws: Draws) -> Ints:
    """Return each sample's start on each axis, given its shape, or one shape for all."""
    axes = [axis for axis, n in enumerate(crop.shape[: shapes.shape[1]]) if n is not None]
    steps = np.array([(n + 1) * _AXIS_STEP % 2**64 for n in range(len(axes))], np.uint64)
    choices = np.maximum(shapes[:, axes] - np.array([crop.shape[a] for a in axes], np.int64), 0) + 1
    starts = np.zeros((len(draws), shapes.shape[1]), np.int64)
    starts[:, axes] = scramble(draws[:, None] + steps) % choices.astype(np.uint64)
    return starts


def boxes_of(crop: RandomCrop, shapes: Sequence[Shape | None], draws: Draws) -> list[Box | None]:
    """Return the boxes that were drawn in samples of these shapes, where those are known."""
    boxes: list[Box | None] = [None] * len(shapes)
    for axes in {len(shape) for shape in shapes if shape is not None}:
        which = [k for k, shape in enumerate(shapes) if shape is not None and len(shape) == axes]
        starts = random_starts(crop, np.array([shapes[k] for k in which], np.int64), draws[which])
        for k, start in zip(which, starts.tolist(), strict=True) if axes >= len(crop.shape) else ():
            boxes[k] = Box(start[: len(crop.shape)], crop.shape)
    return boxes


def _numbers(name: str, given: object, least: int) -> tuple[int | None, ...]:
    if given is None:
        raise TypeError(f"{name} must be an integer for each leading axis, not None")
    if isinstance(given, np.ndarray):
        given = given.tolist()
    values = given if isinstance(given, tuple | list | range) else [given]
    numbers = [
        n if n is None else whole_number(f"each of {name}", n, minimum=least) for n in values
    ]
    if max(filter(None, numbers), default=0) > _LARGEST:
        raise ValueError(f"{name} must be integers of at most 2**53, not {reprlib.repr(given)}")
    return tuple(numbers)
