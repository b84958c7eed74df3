"""What every item of a feed must be, and how much room it takes."""

import math
from dataclasses import dataclass
from typing import Self

from npystream._typing import Shape
from npystream.datasets._schema import Ragged, Shaping
from npystream.dtypes._cast import target_for
from npystream.dtypes._enums import DType, storage_of
from npystream.dtypes._names import describe
from npystream.dtypes._resolve import resolve
from npystream.errors import InvalidDTypeError


@dataclass(frozen=True)
class FeedSchema:
    """The options ``shape``, ``dtype``, ``ragged`` and ``fill`` of a feed."""

    shape: tuple[int | None, ...]
    target: DType
    itemsize: int
    ragged: Ragged
    fill: bytes
    """One item of padding; empty unless the feed pads."""

    @classmethod
    def checked(cls, *, shape: object, dtype: object, ragged: object, fill: object) -> Self:
        """Check the options as a caller gave them."""
        shaping = Shaping.checked(ragged=ragged, shape=shape, fill=fill)
        if shaping.shape is None:
            raise TypeError("shape must be a tuple of lengths, not None")
        if shaping.ragged == "error" and None in shaping.shape:
            raise ValueError(
                f'shape={shaping.shape} lets items differ in shape; pass ragged="pad" or "keep", '
                "or give a length for every axis"
            )
        if shaping.ragged == "keep" and None not in shaping.shape:
            raise ValueError(
                f'ragged="keep" lets items differ in shape, but shape={shaping.shape} does not; '
                "put None for each axis that may vary, or leave ragged out"
            )
        wanted = resolve(dtype)
        target = target_for(storage_of(wanted), wanted, path=None)
        if not (itemsize := storage_of(target).itemsize):
            raise InvalidDTypeError(
                f'a feed needs a type of known size, not {describe(wanted)}; give one, as in "U8"',
                role="output",
                found=describe(wanted),
                expected="a type with a size",
            )
        padding = shaping.fill_item(target) if shaping.ragged == "pad" else b""
        return cls(shaping.shape, target, itemsize, shaping.ragged, padding)

    @property
    def varies(self) -> bool:
        """Whether items may differ in shape."""
        return self.ragged != "error"

    @property
    def least(self) -> Shape:
        """The shape with 0 on each axis that has no length."""
        return tuple(length or 0 for length in self.shape)

    def nbytes(self, shape: Shape) -> int:
        """Return the size of an item of ``shape``."""
        return math.prod(shape) * self.itemsize

    def padded(self, shape: Shape) -> Shape:
        """Return the shape that an item has in a batch of its own."""
        return tuple(map(max, shape, self.least))
