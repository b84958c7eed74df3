"""What is taken from each stored array, and the ``SampleRead`` that follows. Pure.

Errors have no path, unless a function is given one.
"""

import math
import reprlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npystream._memo import Memo
from npystream._typing import Ints, Shape
from npystream.dtypes._byte_order import footprint, native, needs_swap
from npystream.dtypes._cast import target_for
from npystream.dtypes._enums import DType, EnumDType
from npystream.dtypes._names import describe
from npystream.dtypes._resolve import resolve
from npystream.errors import Error, InvalidDTypeError, LimitError, MismatchError
from npystream.io.formats._format import (
    MAX_DIMS,
    MOST_STACKED,
    Format,
    Member,
    StoredArray,
    dense_strides,
)
from npystream.io.formats._registry import checked_format
from npystream.io.reading._boxes import (
    Box,
    BoxRegion,
    Draws,
    RandomCrop,
    draws_for,
    random_starts,
    region_in,
)
from npystream.io.reading._native_plan import conversion_for, one_box
from npystream.io.reading._region import (
    Crop,
    Frame,
    Region,
    RegionFunction,
    checked_region,
    crop_of,
)
from npystream.io.reading._runs import SECTION_BYTES, Runs, Sections, find_runs
from npystream.io.reading._sample_read import SampleRead
from npystream.io.reading._storage_kinds import is_chunked

_MOST_PADDED = 2**40
"""No file bounds the size of a frame, and offsets within a job must fit 64 bits."""

_reads: Memo[Hashable, SampleRead] = Memo()
_whole_reads: Memo[Hashable, tuple[SampleRead, int]] = Memo()


class SampleLayout(NamedTuple):
    """The items of one sample: a whole stored array, some of its rows, or a field of those."""

    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    chunked: bool = False

    @classmethod
    def of(cls, stored: StoredArray) -> "SampleLayout":
        """Return the layout of a whole stored array."""
        return cls(stored.dtype, stored.shape, stored.storage.strides, is_chunked(stored))


class Selection(NamedTuple):
    """The options that are the same for every sample, in the order in which they apply."""

    member: Member = None
    field: str | None = None
    view: np.dtype[Any] | None = None
    dtype: DType | None = None
    settled: bool = False
    """Whether the first sample has fixed what ``dtype`` left open, such as an enum's storage."""


@dataclass(frozen=True, eq=False)
class SampleOptions:
    """What a source or a load takes from a file."""

    selection: Selection
    region: Region | BoxRegion | RegionFunction | None = None
    format: Format | None = None
    check_shape: Callable[[Shape], None] | None = None
    """For a load: raises for a shape that will not do."""
    given_region: object = None
    """The region as the caller wrote it."""

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, SampleOptions)
            # To NumPy, float64 equals None.
            and (self.selection.view is None) == (other.selection.view is None)
            and (self.selection.dtype is None) == (other.selection.dtype is None)
            and vars(self) | {"given_region": None} == vars(other) | {"given_region": None}
        )

    @classmethod
    def checked(
        cls,
        *,
        member: object,
        field: object,
        region: object,
        view: object,
        dtype: object,
        format: object,
    ) -> "SampleOptions":
        """Check the options as a caller gave them."""
        if member is field is region is view is dtype is format is None:
            return AS_STORED
        viewed = None if view is None else resolve(view, option="view")
        assert not isinstance(viewed, EnumDType)  # `resolve` refuses one as a view
        names = _member(member), _name("field", field)
        selection = Selection(*names, viewed, None if dtype is None else resolve(dtype))
        is_ready = region is None or callable(region) or isinstance(region, BoxRegion)
        chosen: Any = region if is_ready else checked_region(region)
        return cls(selection, chosen, checked_format(format), given_region=region)

    def region_of(
        self, layout: SampleLayout, chosen: object = ...
    ) -> tuple[Region | None, Frame | None]:
        """Return one sample's region. ``chosen`` is from :meth:`choose`, or else sample 0's."""
        region: Any = self.region
        if callable(region):
            region = self.choose(layout, 0, 0, 0, (0, 0)) if chosen is ... else chosen
            if not isinstance(region, Box):
                return checked_region(region), None
        if not isinstance(region, BoxRegion):
            return region, None
        return region_in(region, field_of(layout, self.selection.field)[0].shape)

    def choose(
        self, layout: SampleLayout, seed: int, epoch: int, index: int, key: tuple[int, int]
    ) -> object:
        """Call the region function for a sample. It draws by ``key``, an index and a repeat."""
        assert callable(self.region)
        shape = field_of(layout, self.selection.field)[0].shape
        spawn_key = (epoch, *key) if key[1] else (epoch, key[0])
        # Named, since users rely on these streams and NumPy may change its default.
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=spawn_key))
        chosen = self.region(index, shape, np.random.Generator(bits))
        if isinstance(chosen, RandomCrop):
            raise TypeError("a region function cannot return a RandomCrop; draw a Box with its rng")
        return (chosen,) if chosen is ... else chosen

    def shifts(self, layout: SampleLayout, draws: Draws) -> Ints:
        """Return how far each sample's random crop lies from the region of :meth:`region_of`."""
        assert isinstance(self.region, RandomCrop)
        _, shape, strides, _ = field_of(layout, self.selection.field)[0]
        starts = random_starts(self.region, np.array([shape], np.int64), draws)
        return (
            starts @ np.array(strides, np.int64)
            if math.prod(shape)
            else np.zeros(len(draws), np.int64)
        )

    def read_for(self, stored: StoredArray, path: str | None) -> tuple[SampleRead, int]:
        """Work out a load's read of an array, as :func:`sample_read` does; or refuse it."""
        layout, selection = SampleLayout.of(stored), self.selection
        try:
            if self.region is not None:
                found = sample_read(layout, selection, *self.region_of(layout))
                if isinstance(self.region, RandomCrop):
                    moved = self.shifts(layout, draws_for(0, 0, np.zeros(1, np.int64), 0))
                    found = found[0], found[1] + int(moved[0])
            elif (known := _whole_reads.get((layout, selection))) is not None:
                found = known
            else:
                found = sample_read(layout, selection, None, None)
                _whole_reads.put((layout, selection), found, _footprint(layout, found[0]))
            if found[0].frame is not None:
                _check_zero(found[0].target)
            if self.check_shape is not None:
                self.check_shape(found[0].padded_shape)
        except Error as error:
            error.path = error.path or path
            raise
        return found


AS_STORED = SampleOptions(Selection())


def _check_zero(target: DType) -> None:
    """Raise unless a load, which has no ``fill``, can be padded with zeros."""
    if isinstance(target, EnumDType) and all(member.value for member in target.enum):
        raise MismatchError(
            "the region reaches outside the array, where a load gives 0, but 0 is not a value of "
            f"the output type {describe(target)}; keep the region inside, or leave dtype out"
        )


def _member(value: object) -> Member:
    if not isinstance(value, list | tuple):
        return _name("member", value)
    if not all(isinstance(name, str) for name in value):
        raise TypeError(f"member must be a name or a list of names, not {reprlib.repr(value)}")
    if not 0 < len(value) <= MOST_STACKED:
        raise ValueError(f"member must list from 1 to {MOST_STACKED} names, not {len(value)}")
    return tuple(value)


def _name(option: str, value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise TypeError(f"{option} must be a name, not {value!r}")


def sample_read(
    layout: SampleLayout, selection: Selection, region: Region | None, frame: Frame | None
) -> tuple[SampleRead, int]:
    """Apply field, region, view and dtype. Return the read, and its offset from the sample's start.

    Crops that differ only in that offset share one read.
    """
    layout, start = field_of(layout, selection.field)
    crop, shift = crop_of(region or (), layout.shape, layout.strides)
    if (read := _reads.get(key := (layout, crop, selection, frame))) is None:
        read = _new_read(*key)
        listed = sum(len(picks) for picks in crop.picks if isinstance(picks, tuple))
        _reads.put(key, read, _footprint(layout, read) + 48 * listed)
    # In an empty array, the place of a field or an index may lie past the end.
    return read, start + shift if read.run_length else 0


def _footprint(layout: SampleLayout, read: SampleRead) -> int:
    return 1024 + footprint(layout.dtype) + footprint(read.dtype) + read.runs.nbytes


def _new_read(
    layout: SampleLayout, crop: Crop, selection: Selection, frame: Frame | None
) -> SampleRead:
    stored, shape, sections = layout.dtype, crop.shape, None
    nbytes, stored_frame = math.prod(shape) * stored.itemsize, frame
    most = SECTION_BYTES + nbytes * 5 // 4
    runs = None if layout.chunked else find_runs(crop.picks, layout.strides, stored.itemsize, most)
    if runs is None:
        runs = Runs(np.zeros(1, np.int64), nbytes, None)
        sections = Sections(crop.picks, layout.strides, layout.chunked)
    viewed = native(stored)
    if selection.view is not None:
        if frame is not None:
            shape, frame = _relabel_frame(shape, frame, viewed, selection.view)
        shape, viewed = _relabel(shape, viewed, selection.view), selection.view.base
        if needs_swap(viewed):  # it states the order of the stored bytes, so they are swapped once
            stored = native(stored)
    if len(shape) > MAX_DIMS:
        raise LimitError(
            f"the sample has {len(shape)} dimensions, past the fixed limit of {MAX_DIMS}; "
            "reshape the array and save it again"
        )
    target: DType = native(viewed)
    if selection.dtype is not None:
        target = target_for(native(viewed), selection.dtype, path=None)
        if selection.settled:
            target = selection.dtype
    if frame is not None and math.prod(filter(None, frame.shape)) > _MOST_PADDED:
        raise LimitError(
            f"the region has the shape {frame.shape}, past the fixed limit of 2**40 items for one "
            "that reaches outside its sample; choose a smaller one"
        )
    conversion, boxes = conversion_for(stored, viewed, target), None
    ranges = [picks for picks in crop.picks if isinstance(picks, range)]
    if conversion and nbytes and sections is None and len(ranges) == len(crop.picks):
        lengths = tuple(map(len, ranges))
        steps = tuple(
            r.step * s if len(r) > 1 else s for r, s in zip(ranges, layout.strides, strict=True)
        )
        boxes = one_box(lengths, steps, stored_frame.shape if stored_frame else lengths, conversion)
    return SampleRead(*runs, stored, viewed, target, shape, frame, sections, conversion, boxes)


def field_of(layout: SampleLayout, name: str | None) -> tuple[SampleLayout, int]:
    """Return the layout of a record's field, and its offset."""
    if name is None:
        return layout, 0
    fields = layout.dtype.fields
    found = describe(layout.dtype)
    if fields is None:
        raise InvalidDTypeError(
            f"field={name!r} needs a record, but the input type is {found}; leave field out, or "
            "use member= for an array in an archive",
            role="input",
            found=found,
            expected="a record",
        )
    if name not in fields:
        names = layout.dtype.names or ()
        listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
        raise MismatchError(
            f"there is no field {name!r} in the input type, {found}; pass one of {listed}"
        )
    dtype, start = fields[name][:2]
    shape, strides = layout.shape, layout.strides
    while dtype.subdtype is not None:
        dtype, inner = dtype.subdtype
        shape, strides = shape + inner, strides + dense_strides(inner, dtype.itemsize)
    return SampleLayout(dtype, shape, strides, layout.chunked), start


def _relabel_frame(
    inner: Shape, frame: Frame, dtype: np.dtype[Any], view: np.dtype[Any]
) -> tuple[Shape, Frame]:
    """Return the shape of what is read, still to be relabelled, and its frame under ``view``."""
    outer, corner = _relabel(frame.shape, dtype, view), frame.corner
    if 0 in inner:  # all is padding, wherever the sample's edges are
        inner = corner = (0,) * len(inner)
    elif any(n * dtype.itemsize % view.itemsize for n in (corner[-1], inner[-1]) if view.itemsize):
        raise InvalidDTypeError(
            f"the region reaches outside the sample in the middle of an item of the output type "
            f"{describe(view)}, which takes {view.itemsize} bytes; let it overhang the last axis "
            "by whole items, or use dtype= to convert the values",
            role="output",
            found=describe(view),
            expected="a type that the sample's edges do not cut",
        )
    corner = _relabel(corner, dtype, view)[: len(corner)]
    return inner, Frame(outer, corner + (0,) * len(view.shape))


def _relabel(shape: tuple[int, ...], dtype: np.dtype[Any], view: np.dtype[Any]) -> tuple[int, ...]:
    """Return the shape that ``ndarray.view`` gives; a 0-d array counts as one item."""
    if view.itemsize != dtype.itemsize:
        size = dtype.itemsize * (shape[-1] if shape else 1)
        if not view.itemsize or size % view.itemsize:
            raise InvalidDTypeError(
                f"the output type {describe(view)} takes {view.itemsize} bytes, so it cannot be a "
                f"view of the input, {describe(dtype)} of shape {shape}, whose last axis takes "
                f"{size}; choose a view that divides it, or use dtype= to convert the values",
                role="output",
                found=describe(view),
                expected=f"a type whose size divides {size} bytes",
            )
        shape = (*shape[:-1], size // view.itemsize)
    return shape + view.shape
