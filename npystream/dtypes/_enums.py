"""Integers that stand for the members of an ``Enum``."""

from dataclasses import dataclass, field
from enum import Enum, Flag
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from npystream.dtypes._names import describe
from npystream.errors import InvalidDTypeError, UnsupportedDTypeError

_ENUMS = "an Enum class whose values are integers"


@final
@dataclass(frozen=True, eq=False, init=False, repr=False)
class EnumDType:
    """The type of an array of enum members, stored as their values. It equals its enum class.

    Args:
        enum: An ``Enum`` class whose values are integers. ``Flag`` is not taken.
        storage: The integer type to store. Left out, it is int32 (int64 if a member needs that),
            and files keep their own integer type.

    Raises:
        InvalidDTypeError: ``enum`` is no enum class, or ``storage`` is no integer type.
        UnsupportedDTypeError: The enum is a ``Flag``, is empty or has other values.
    """

    enum: type[Enum]
    storage: np.dtype[Any]
    _chosen: bool = field(init=False)
    _values: NDArray[Any] = field(init=False)

    def __init__(self, enum: type[Enum], storage: DTypeLike | None = None) -> None:
        values = _values_of(enum)
        kept = _narrowest(enum, values) if storage is None else _integer_type(storage)
        limits = np.iinfo(kept)
        held = np.array([value for value in values if limits.min <= value <= limits.max], kept)
        vars(self).update(enum=enum, storage=kept, _chosen=storage is not None, _values=held)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, EnumDType):
            return self.enum is other.enum and self.storage == other.storage
        return True if other is self.enum else NotImplemented

    def __hash__(self) -> int:
        return hash(self.enum)

    def __reduce__(self) -> tuple[Any, ...]:
        return EnumDType, (self.enum, self.storage if self._chosen else None)

    def __repr__(self) -> str:
        return f"EnumDType({self.enum.__name__}, {self.storage.name!r})"


DType: TypeAlias = np.dtype[Any] | EnumDType


def storage_of(dtype: DType) -> np.dtype[Any]:
    """Return the NumPy type that holds the bytes."""
    return dtype.storage if isinstance(dtype, EnumDType) else dtype


def stored_as(dtype: EnumDType, storage: np.dtype[Any]) -> EnumDType:
    """Return ``dtype`` with this storage, unless the caller chose one."""
    return dtype if dtype._chosen else EnumDType(dtype.enum, storage)


def non_members(values: NDArray[Any], dtype: EnumDType) -> NDArray[np.bool_] | None:
    """Mark the ``values``, of the storage type, that are no member's. ``None`` means none."""
    members = dtype._values
    gapless = members.size and int(members[-1]) - int(members[0]) == members.size - 1
    if gapless and members[0] <= values.min() and values.max() <= members[-1]:
        return None
    return np.isin(values, members, invert=True)


def _values_of(enum: object) -> list[int]:
    if not (isinstance(enum, type) and issubclass(enum, Enum)):
        found = (
            describe(enum) if isinstance(enum, np.dtype) else getattr(enum, "__name__", repr(enum))
        )
        raise InvalidDTypeError(
            f"{found} is not an Enum class; pass {_ENUMS}",
            role="output",
            found=found,
            expected=_ENUMS,
        )
    if issubclass(enum, Flag):
        raise _unsupported(enum, "it is a Flag, whose members combine")
    for member in enum:
        if isinstance(member.value, bool) or not isinstance(member.value, int | np.integer):
            raise _unsupported(enum, f"{member.name} has the value {member.value!r}")
    if not len(enum):
        raise _unsupported(enum, "it has no members")
    return sorted(int(member.value) for member in enum)


def _narrowest(enum: type[Enum], values: list[int]) -> np.dtype[Any]:
    for name in ("int32", "int64", "uint64"):
        limits = np.iinfo(name)
        if limits.min <= values[0] and values[-1] <= limits.max:
            return np.dtype(name)
    raise _unsupported(enum, "its values do not fit 64 bits")


def _integer_type(storage: DTypeLike) -> np.dtype[Any]:
    try:
        dtype = np.dtype(storage)
    except (TypeError, ValueError, SyntaxError):
        found = repr(storage)
    else:
        if dtype.kind in "iu":
            return np.dtype(dtype.name)
        found = describe(dtype)
    raise InvalidDTypeError(
        f'an enum cannot be stored as {found}; pass an integer type, such as storage="int32"',
        role="output",
        found=found,
        expected="an integer type",
    )


def _unsupported(enum: type[Enum], why: str) -> UnsupportedDTypeError:
    return UnsupportedDTypeError(
        f"enum {enum.__name__} is a valid type but is not supported, because {why}; "
        f"use {_ENUMS}, or a plain integer type",
        role="output",
        found=f"enum {enum.__name__}",
        expected=_ENUMS,
    )
