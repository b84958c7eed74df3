"""Casts that may round a float but lose nothing else.

:func:`target_for` judges a pair of types before any data is read; :func:`convert` judges the
values. Each kind of cast is a function that writes ``out`` and marks the values that it lost.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream.dtypes._byte_order import native
from npystream.dtypes._enums import DType, EnumDType, non_members, storage_of, stored_as
from npystream.dtypes._names import describe
from npystream.errors import InvalidDTypeError, MismatchError

Values = NDArray[Any]
Lost = NDArray[np.bool_] | None

_STEP = 1 << 17  # elements: the checks' temporaries stay in the CPU's cache
_REAL = "bif"
_X87_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 and sys.byteorder == "little" else None
_NAT = -(2**63)


def target_for(source: np.dtype[Any], wanted: DType, *, path: str | None) -> DType:
    """Return ``wanted``, completed from ``source`` where it lacks a size, a unit or a storage.

    Raises:
        InvalidDTypeError: No value could be cast like this, or the target cannot be completed.
    """
    source = native(source.base)
    target: DType
    if isinstance(wanted, EnumDType):
        if source.kind in "iu":
            return stored_as(wanted, source)
        way = "pick an integer field with field=" if source.names else "save the data as integers"
        target, why = wanted, f"an enum is made from integers; {way}, or choose another dtype"
    else:
        target = _completed(source, wanted)
        if (objection := _objection(source, target)) is None:
            return target
        why = objection
    raise InvalidDTypeError(
        f"the input type {describe(source)} cannot be cast to the output type "
        f"{describe(target)}: {why}",
        path=path,
        role="output",
        found=describe(target),
        expected=f"a type that can hold {describe(source)}",
    )


def common_type(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return a type that both can be cast to, if there is any."""
    candidates = [np.dtype(np.float64), np.dtype(np.complex128), one]
    with suppress(TypeError, OverflowError):
        candidates.insert(0, np.promote_types(one, other))
    both = (one, other)
    fitting = (c for c in candidates if not any(_objection(each, c) for each in both))
    # A time casts to an integer and back, but the two are not one kind of value.
    return next(fitting, None) if (one.kind in "mM") == (other.kind in "mM") else None


def convert(source: Values, out: Values, target: DType, *, path: str | None) -> None:
    """Write every byte of ``out`` from ``source``, a pair that :func:`target_for` allowed.

    Both have one shape and native byte order. They may be the same memory if their types are equal.

    Raises:
        MismatchError: A value does not fit. ``out`` is then only partly written.
    """
    if not source.size or not out.itemsize:
        return
    with np.errstate(all="ignore"):
        for values, place in _in_steps(np.atleast_1d(source), np.atleast_1d(out)):
            lost = _cast(values, place)
            if isinstance(target, EnumDType):
                lost = _either(lost, non_members(place, target))
            if lost is not None and lost.any():
                first = values[np.unravel_index(lost.argmax(), lost.shape)]
                raise misfit(first, describe(source.dtype), target, path=path)


def misfit(value: object, source: str, target: DType, *, path: str | None) -> MismatchError:
    """Return the error for a ``value``, of the type ``source``, that ``target`` cannot hold."""
    text = value.item() if isinstance(value, np.str_ | np.bytes_) else None
    shown = str(value) if text is None else repr(text)
    shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
    storage, remedy = storage_of(target), "choose a dtype that holds it, or correct the data"
    if isinstance(target, EnumDType) and any(value == member.value for member in target.enum):
        holds = "values from {} to {}".format(*_range(storage))
        remedy = f'give it a wider storage, as in EnumDType({target.enum.__name__}, "int64")'
    elif isinstance(target, EnumDType):
        members = [f"{member.name}={member.value}" for member in target.enum]
        holds = ", ".join(members[:12]) + (", ..." if len(members) > 12 else "")
        remedy = "add it to the enum, choose an integer dtype, or correct the data"
    elif (kind := kind_of(storage)) in "bi":
        holds = "whole numbers from {} to {}".format(*_range(storage))
    elif kind in "fc":
        limits = _finfo(storage)
        holds = f"numbers from {limits.min!s} to {limits.max!s}"
    elif kind in "mM":
        holds = "whole counts of its unit, within 64 bits"
    elif kind in "SU" and text is not None:
        holds = f"{_length(storage)} characters, and only ASCII between bytes and text"
        own = "U" if isinstance(text, str) else "S"
        lacks = "a width" if text.isascii() or own == kind else "a kind and width"
        example = f"{kind if text.isascii() else own}{max(64, 2 * len(text))}"
        remedy = f'give {lacks} that holds it, as in dtype="{example}", or correct the data'
    else:
        holds = "only what each of its fields can"
    return MismatchError(
        f"the input value {shown} ({source}) does not fit the output type {describe(target)}, "
        f"which holds {holds}; {remedy}",
        path=path,
    )


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's kind, but "i" for all integers, "R" for records, and right for ml_dtypes' types."""
    if _is_ml(dtype):
        return "i" if "int" in dtype.name else "f" if "float" in dtype.name else "V"
    return "R" if dtype.names is not None else "i" if dtype.kind == "u" else dtype.kind


def _is_ml(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.type.__module__ == "ml_dtypes")


def _is_pair(dtype: np.dtype[Any]) -> bool:
    return len(dtype.names or ()) == 2 and all(kind_of(dtype[i]) in "if" for i in range(2))


def _is_unitless(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) in "mM" and np.datetime_data(dtype)[0] == "generic"


def _length(strings: np.dtype[Any]) -> int:
    return strings.itemsize // (4 if strings.kind == "U" else 1)


def _completed(source: np.dtype[Any], wanted: np.dtype[Any]) -> np.dtype[Any]:
    if source.kind in "SU" and wanted.kind in "SU" and not wanted.itemsize:
        return np.dtype(f"{wanted.kind}{_length(source)}")
    unsized = _is_unitless(wanted) or (wanted.kind == "V" and not wanted.itemsize)
    return source if unsized and kind_of(source) == kind_of(wanted) else wanted


def _objection(source: np.dtype[Any], target: np.dtype[Any]) -> str | None:
    have, want = kind_of(source), kind_of(target)
    if source == target or (have in _REAL and want in _REAL + "c") or have + want == "cc":
        return None
    if have == "c" and want in _REAL:
        return (
            "the imaginary part would be lost; keep a complex dtype, or get both parts with a "
            f'view such as view="(2,)f{source.itemsize // 2}"'
        )
    if (have in "SU" and want in "SU") or (_is_pair(source) and want == "c"):
        return None
    if have + want in ("im", "iM", "mm", "MM"):
        return _time_objection(source, target)
    if have + want in ("mi", "Mi"):
        return None
    if have + want == "RR":
        return _record_objection(source, target)
    if have == "R":
        return "only a record of two real numbers casts, to complex; pick one field with field="
    if have == "V":
        example = {1: "float8_e4m3fn", 2: "bfloat16"}.get(source.itemsize, "uint8")
        return f'raw bytes have no value; say what they are with view=, such as view="{example}"'
    return "they are different kinds of value; choose a dtype of the same kind, or leave it out"


def _time_objection(source: np.dtype[Any], target: np.dtype[Any]) -> str | None:
    if _is_unitless(target):
        return f'it has no unit; give one, as in "{target.name}[s]"'
    if kind_of(source) == "i":
        return None
    try:
        np.zeros(1, source).astype(target, casting="same_kind").astype(source)
    except (TypeError, ValueError, OverflowError):
        return "one unit cannot be counted in the other; choose a nearer unit"
    return None


def _record_objection(source: np.dtype[Any], target: np.dtype[Any]) -> str | None:
    if set(source.names or ()) != set(target.names or ()):
        return (
            "their fields have different names; use the same names, or pick one with field= and "
            "give the dtype for that"
        )
    for name in source.names or ():
        if source[name].shape != target[name].shape:
            return f"field {name!r} has different shapes; use the same shape"
        if why := _objection(source[name].base, target[name].base):
            return f"in field {name!r}, {why}"
    return None


def _in_steps(source: Values, out: Values) -> Iterator[tuple[Values, Values]]:
    row = source.size // len(source)
    if row > _STEP:
        for index in range(len(source)):
            yield from _in_steps(source[index], out[index])
        return
    step = _STEP // row
    for start in range(0, len(source), step):
        yield source[start : start + step], out[start : start + step]


def _either(first: Lost, second: Lost) -> Lost:
    return second if first is None else first if second is None else first | second


def _bytes(values: Values) -> NDArray[np.uint8]:
    return values[..., None].view(np.uint8)


def _cast(source: Values, out: Values) -> Lost:
    have, want = kind_of(source.dtype), kind_of(out.dtype)
    if not source.size or not out.itemsize:
        return None
    if source.dtype == out.dtype:
        # NumPy would copy a record field by field and skip the gaps. It skips a copy onto itself.
        raw = np.dtype(f"V{out.itemsize}") if want == "R" else out.dtype
        np.copyto(out.view(raw), source.view(raw))
        return None
    if want == "R":
        return _to_record(source, out)
    if want in "SU":
        return _to_strings(source, out)
    if want in "mM" or have in "mM":
        return _times(source, out)
    if have == "R":
        real, imaginary = source.dtype.names or ()
        return _either(_cast(source[real], out.real), _cast(source[imaginary], out.imag))
    if _is_ml(source.dtype):
        source = source.astype(np.float32 if have == "f" else np.int8)
    if want in "bi":
        return _to_integers(source, out)
    lost = _to_ml_floats(source, out) if _is_ml(out.dtype) else _to_floats(source, out)
    if _X87_BYTES and out.dtype.type in (np.longdouble, np.clongdouble):
        for part in (out.real, out.imag) if want == "c" else (out,):
            _bytes(part)[..., _X87_BYTES:] = 0
    return lost


@functools.cache
def _range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = (sys.modules["ml_dtypes"] if _is_ml(dtype) else np).iinfo(dtype)
    return int(limits.min), int(limits.max)


def _finfo(dtype: np.dtype[Any]) -> Any:
    return (sys.modules["ml_dtypes"] if _is_ml(dtype) else np).finfo(dtype)


def _to_integers(source: Values, out: Values) -> Lost:
    low, high = _range(out.dtype)
    lost = None
    if source.dtype.kind == "f":
        source = source.astype(np.promote_types(source.dtype, np.float32), copy=False)
        # Both bounds are zero or powers of two, which a float holds exactly.
        lost = ~((source >= float(low)) & (source < float(high + 1)) & (np.trunc(source) == source))
    else:
        least, most = _range(source.dtype)
        if (least < low and int(source.min()) < low) or (most > high and int(source.max()) > high):
            lost = (source < low) | (source > high)
    np.copyto(out, source.astype(np.int8) if _is_ml(out.dtype) else source, casting="unsafe")
    return lost


def _to_floats(source: Values, out: Values) -> Lost:
    np.copyto(out, source, casting="unsafe")
    whole = source.dtype.kind in "iu" and out.dtype != np.float16
    if whole or np.can_cast(source.dtype, out.dtype) or np.isfinite(out).all():
        return None
    lost: Lost = np.isinf(out.real) & np.isfinite(source.real)
    if source.dtype.kind == "c":
        return _either(lost, np.isinf(out.imag) & np.isfinite(source.imag))
    return lost


def _to_ml_floats(source: Values, out: Values) -> Lost:
    narrow = source.astype(np.float32, copy=False)
    np.copyto(out, narrow, casting="unsafe")
    limits = _finfo(out.dtype)
    if float(limits.min) <= narrow.min() and narrow.max() <= float(limits.max):
        return None
    # Some of these types overflow to NaN, and those with neither NaN nor infinity saturate.
    back = out.astype(np.float32)
    half_step = 2.0 ** (int(np.frexp(float(limits.max))[1]) - 2 - int(limits.nmant))
    beyond = np.abs(source.astype(np.float64)) > float(limits.max) + half_step
    special = (back == source) | (np.isnan(back) & np.isnan(source))
    lost: Lost = np.where(np.isfinite(source), beyond | ~np.isfinite(back), ~special)
    return lost


def _times(source: Values, out: Values) -> Lost:
    if source.dtype.kind not in "mM":
        counts = out.view(np.int64)
        return _either(_cast(source, counts), counts == _NAT)
    counts = source.view(np.int64)
    if out.dtype.kind not in "mM":
        return _either(_cast(counts, out), counts == _NAT)
    try:
        np.copyto(out, source, casting="unsafe")
        lost: Lost = out.astype(source.dtype).view(np.int64) != counts
    except OverflowError:  # newer NumPy releases notice, but do not say where
        if source.size == 1:
            return np.ones(source.shape, bool)
        values, spare = source.reshape(-1, 1), np.empty(1, out.dtype)
        lost = np.array([_times(value, spare) for value in values]).reshape(source.shape)
    return lost


def _to_strings(source: Values, out: Values) -> Lost:
    have, want = _characters(source), _characters(out)
    shared = min(have.shape[-1], want.shape[-1])
    want[..., :shared] = have[..., :shared]
    want[..., shared:] = 0
    lost = np.asarray(have[..., shared:].any(axis=-1))
    if source.dtype.kind != out.dtype.kind:
        lost |= (have > 127).any(axis=-1)
    return lost


def _characters(strings: Values) -> Values:
    unit = np.uint32 if strings.dtype.kind == "U" else np.uint8
    if not strings.itemsize:
        return np.empty((*strings.shape, 0), unit)
    return strings[..., None].view(unit)


def _to_record(source: Values, out: Values) -> Lost:
    _bytes(out)[...] = 0
    lost = None
    for name in out.dtype.names or ():
        if (inner := _cast(source[name], out[name])) is not None:
            lost = _either(lost, np.asarray(inner.reshape(*source.shape, -1).any(axis=-1)))
    return lost
