"""What the extension needs to plan, read, prove and finish samples in one release of the GIL.

It takes samples that are strided boxes with a common conversion, and leaves to a ``ReadPlan`` each
one that it cannot read, prove or convert. ``native/plan.h`` describes the parts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npystream._typing import Bytes, Ints, Shape
from npystream.dtypes._byte_order import native as in_native_order
from npystream.dtypes._byte_order import needs_swap
from npystream.dtypes._enums import DType
from npystream.io import native
from npystream.io.formats._format import dense_strides

MAX_AXES = 8
SAMPLE_BYTES = 32
"""What the extension needs for each sample of a piece, beside a few MiB for the whole."""


class Conversion(NamedTuple):
    """From stored items to delivered ones, which are made of values of these types."""

    item: int
    source: str
    target: str
    swaps: bool

    @property
    def target_item(self) -> int:
        """The bytes that a stored item becomes."""
        return self.item // int(self.source[1]) * int(self.target[1])


class RowOffsets(NamedTuple):
    """Sample i of file f is at ``bases[f] + i * hop``, i being its index."""

    ends: Ints | None = None
    """The index after each file's last sample. Without it, sample i is file i."""
    bases: Ints | None = None
    hop: int = 0


class Proof(NamedTuple):
    """Stamps, for each file of rows or else each sample; or a file's first bytes and its size."""

    stamps: Ints | None
    head: bytes = b""
    least_size: int = 0
    most_size: int = 0


class Slots(NamedTuple):
    """Where samples go: ``corners`` into slots at ``starts - origin``, padded with ``fill``."""

    outputs: Sequence[Bytes]
    """One, or one for each sample."""
    starts: Ints | None = None
    stops: Ints | None = None
    corners: Ints | None = None
    origin: int = 0
    fill: bytes = b""


FILES = RowOffsets()
Geometry = tuple[Ints, int, int, str, str, bool]


def geometry(lengths: Ints, steps: Ints, places: Ints, conversion: Conversion) -> Geometry:
    """Describe boxes by each one's lengths, and its strides in the file and in the output."""
    boxes = np.ascontiguousarray(np.concatenate((lengths, steps, places), axis=1))
    return boxes, lengths.shape[1], *conversion


def one_box(lengths: Shape, steps: Shape, outer: Shape, conversion: Conversion) -> Geometry | None:
    """Describe a box that is the same for all samples, within an array of the shape ``outer``."""
    axes = zip(lengths, steps, dense_strides(outer, conversion.target_item), strict=True)
    kept = [axis for axis in axes if axis[0] != 1] or [(1, 0, 0)]
    if lengths == outer and steps == dense_strides(lengths, conversion.item):
        kept = [(math.prod(lengths), conversion.item, conversion.target_item)]
    if len(kept) > MAX_AXES:
        return None
    return np.array(kept, np.int64).T.reshape(1, -1).copy(), len(kept), *conversion


def conversion_for(
    stored: np.dtype[Any], viewed: np.dtype[Any], target: DType
) -> Conversion | None:
    """Return how the extension turns stored items into the target's, if it can."""
    if not (native.BUILT and isinstance(target, np.dtype) and 0 < stored.itemsize < 2**31):
        return None
    swapped = next((dtype for dtype in (stored, viewed) if needs_swap(dtype)), None)
    if target != in_native_order(viewed):
        source, result = _values_of(viewed), _values_of(target)
        paired = viewed.kind == "c" or viewed.names is not None
        if viewed.kind not in "iufcV" or target.kind not in ("c" if paired else "iuf"):
            return None
    else:
        source = result = "u1" if swapped is None else "u" + _values_of(swapped)[1:]
    if len(source) != 2 or (swapped is not None and _values_of(swapped)[1:] != source[1:]):
        return None
    known = native.extension.has_conversion(source, result, swapped is not None)
    whole = known and not stored.itemsize % int(source[1])
    return Conversion(stored.itemsize, source, result, swapped is not None) if whole else None


def _values_of(dtype: np.dtype[Any]) -> str:
    """Name the one type of value that an item is made of, as in ``"f4"``; or return ``""``."""
    if dtype.names is not None:
        pair = (
            np.dtype([(name, dtype[0]) for name in dtype.names]) if len(dtype.names) == 2 else None
        )
        return (
            _values_of(dtype[0])
            if pair is not None and pair == dtype and dtype[0].kind in "iuf"
            else ""
        )
    if dtype.kind in "iufc" and dtype.isbuiltin != 2:  # 2 is a type of another library's
        return f"f{dtype.itemsize // 2}" if dtype.kind == "c" else f"{dtype.kind}{dtype.itemsize}"
    return {"m": "t8", "M": "t8", "U": "t4"}.get(dtype.kind, "")
