"""What every sample of a source must be, and what to do when shapes differ."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from npystream._options import one_of, whole_number
from npystream._typing import Ints, Shape
from npystream.dtypes._cast import common_type
from npystream.dtypes._enums import DType, storage_of
from npystream.dtypes._names import describe, spelling
from npystream.errors import Error, MismatchError
from npystream.memory._tensor import Tensor

Ragged = Literal["error", "keep", "pad"]


def checked_shape(shape: object) -> tuple[int | None, ...]:
    """Check the option ``shape``, in which ``None`` is any length."""
    if not isinstance(shape, tuple | list):
        raise TypeError(f"shape must be a tuple of lengths, not {shape!r}")
    return tuple(n if n is None else whole_number("shape", n, minimum=0) for n in shape)


class Unlike(MismatchError):
    """A sample differs from the first. Its column rewords this, as a plain ``MismatchError``."""

    def __init__(self, cause: str, trait: Literal["axes", "dtype", "shape"], option: str) -> None:
        self.cause, self.trait = cause, trait
        self.option = option
        """How to read the two together, or nothing if they cannot be."""
        super().__init__(self.worded(cause, "this file"))

    def worded(self, cause: str, odd: str) -> str:
        """Return the message that has this cause, and takes the file ``odd`` for the odd one."""
        return (
            f"{cause}; the samples of a source must agree, so {self.option and f'{self.option}, '}"
            f"save {odd} again to match, or leave it out with exclude="
        )


@dataclass(frozen=True, kw_only=True)
class Shaping:
    """The options ``ragged``, ``shape`` and ``fill``."""

    ragged: Ragged = "error"
    shape: tuple[int | None, ...] | None = None
    fill: object = 0

    @classmethod
    def checked(cls, *, ragged: object, shape: object, fill: object) -> "Shaping":
        """Check the options as a caller gave them."""
        lengths = None if shape is None else checked_shape(shape)
        if fill is None or np.ndim(fill):  # type: ignore[arg-type]
            raise TypeError(f"fill must be one value, not {fill!r}")
        return cls(ragged=one_of("ragged", ragged, get_args(Ragged)), shape=lengths, fill=fill)

    def check(self, shape: Shape) -> None:
        """Raise, without a path, if a sample does not go with the option ``shape``."""
        if self.shape is None:
            return
        pads = self.ragged == "pad"
        spare = [w - n for n, w in zip(shape, self.shape, strict=False) if w is not None]
        if len(shape) != len(self.shape):
            remedy = "give shape one length for each of the sample's axes"
        elif min(spare, default=0) < 0:
            padded = "" if pads else ' and ragged="pad"'
            remedy = f"crop with region=, pass a larger shape{padded}"
        elif any(spare) and not pads:
            remedy = 'pass ragged="pad"'
        else:
            return
        raise MismatchError(
            f"holds a sample of shape {shape}, which does not {'fit in' if pads else 'match'} "
            f"shape={self.shape}; {remedy}, or leave this file out with exclude="
        )

    def fill_item(self, target: DType) -> bytes:
        """Return ``fill`` as one item of ``target``. The default is zero bytes in any type."""
        if type(self.fill) is int and not self.fill and isinstance(target, np.dtype):
            return bytes(target.itemsize)
        # An adapter's fill may depend on the type, which is known only now.
        fill = self.fill.for_dtype(target) if hasattr(self.fill, "for_dtype") else self.fill
        try:
            return Tensor(fill, dtype=target, device="cpu").numpy().tobytes()
        except Error as error:
            raise MismatchError(
                f"fill={self.fill!r} is not a value of the output type {describe(target)}; "
                "pass a fill that is"
            ) from error


@dataclass(frozen=True)
class Schema:
    """The type and shape of a column's samples: those of the first readable one, from ``path``."""

    target: DType
    shape: Shape
    path: str | None
    shaping: Shaping
    found: np.dtype[Any]
    """Its type before any cast."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return storage_of(self.target)

    @property
    def nbytes(self) -> int:
        """The size of a sample; for a ragged source, an estimate."""
        fixed = self.shaping.shape or self.shape
        lengths = (
            n if wanted is None else wanted for n, wanted in zip(self.shape, fixed, strict=True)
        )
        return math.prod(lengths) * self.dtype.itemsize

    @property
    def outline(self) -> tuple[int | None, ...]:
        """The shape of a delivered sample, with ``None`` on an axis that may vary."""
        if self.shaping.ragged == "error":
            return self.shape
        return self.shaping.shape or (None,) * len(self.shape)

    @cached_property
    def fill(self) -> bytes:
        """One item of padding. It is only checked once it is needed."""
        return self.shaping.fill_item(self.target)

    def admits(self, shapes: Ints) -> NDArray[np.bool_]:
        """Say which of some shapes, of the right length, pass :meth:`check`."""
        ragged, wanted = self.shaping.ragged, self.shaping.shape or ()
        admitted = np.ones(len(shapes), bool)
        for lengths, length in zip(
            shapes.T, self.shape if ragged == "error" else wanted, strict=False
        ):
            if length is not None:
                admitted &= lengths <= length if ragged == "pad" else lengths == length
        return admitted

    def check(self, found: np.dtype[Any], target: DType, shape: Shape) -> None:
        """Raise, without a path, if a sample cannot join the others."""
        same_type, same_axes = storage_of(target) == self.dtype, len(shape) == len(self.shape)
        suits = shape == self.shape or self.shaping.ragged != "error"
        if same_type and same_axes:
            self.shaping.check(shape)
            if suits:
                return
        options = [] if suits else ['ragged="pad" or "keep"']
        common = None if same_type else common_type(self.found, found)
        if common is not None:
            name = spelling(common)
            options.insert(0, f'dtype="{name}"' if name else "a dtype= that holds both")
        can_join = same_axes and (same_type or common is not None)
        raise Unlike(
            f"holds {describe(found)} of shape {shape}, but {self.path} holds "
            f"{describe(self.found)} of shape {self.shape}",
            "axes" if not same_axes else "shape" if same_type else "dtype",
            f"pass {' and '.join(options)}" if can_join else "",
        )
