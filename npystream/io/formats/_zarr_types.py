"""The types and fill values of Zarr's metadata. A ``ValueError`` says what makes no sense."""

import base64
import re
import reprlib
from typing import Any

import numpy as np

from npystream.dtypes._resolve import resolve_stored
from npystream.errors import FormatError, InvalidDTypeError, UnsupportedDTypeError
from npystream.io.formats._format import unsupported_member
from npystream.io.formats._npy_descr import to_dtype

_NUMBER = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_NARROW_FLOAT = re.compile(r"bfloat16|float8_e\dm\d\w{0,8}")
_TYPE_STRING = re.compile(r"[<>|=]?[A-Za-z?]\d{0,20}(\[\w{1,12}\])?")
_VARIABLE = ("string", "bytes", "variable_length_utf8", "variable_length_bytes")
_SIZED = {"null_terminated_bytes": "S", "raw_bytes": "V", "fixed_length_utf32": "U"}
_TIMES = {"numpy.datetime64": "M8", "numpy.timedelta64": "m8"}
_FLOATS = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}


def named(entry: object) -> tuple[str, dict[str, Any]]:
    """Return the name and the configuration of a version 3 codec, type, grid or key encoding."""
    match entry:
        case str(name):
            return name, {}
        case {"name": str(name), "configuration": dict(options)}:
            return name, options
        case {"name": str(name), **rest} if "configuration" not in rest:
            return name, {}
    raise unexpected(entry, "a name with its configuration")


def unexpected(found: object, expected: str) -> ValueError:
    return ValueError(f"found {reprlib.repr(found)}, expected {expected}")


def type_in_2(entry: object) -> np.dtype[Any]:
    """Return the type that ``dtype`` stands for."""
    if isinstance(entry, str) and _NARROW_FLOAT.fullmatch(entry):
        return _narrow_float(entry)
    return _built(_descr_in_2(entry), entry)


def type_in_3(entry: object, order: str) -> np.dtype[Any]:
    """Return the type that ``data_type`` stands for, in the byte order ``<`` or ``>``."""
    if _NARROW_FLOAT.fullmatch(name := named(entry)[0]):
        dtype = _narrow_float(name)
        return dtype.newbyteorder(">") if dtype.itemsize > 1 and order == ">" else dtype
    return _built(_descr_in_3(entry, order), entry)


def _descr_in_2(entry: object) -> object:
    if isinstance(entry, str) and _TYPE_STRING.fullmatch(entry):
        return entry
    if isinstance(entry, list) and all(isinstance(f, list) and len(f) > 1 for f in entry):
        return _record([(name, _descr_in_2(kind), *shape) for name, kind, *shape in entry])
    raise unexpected(entry, "a type such as '<f4'")


def _descr_in_3(entry: object, order: str) -> object:
    name, options = named(entry)
    if _NUMBER.fullmatch(name):
        return np.dtype(name).newbyteorder(">" if order == ">" else "<").str
    if (bits := re.fullmatch(r"r(\d{1,20})", name)) and not int(bits[1]) % 8:
        return f"V{int(bits[1]) // 8}"
    if name in _VARIABLE:
        return "O"
    match options:
        case {"length_bytes": int(size)} if name in _SIZED and size > 0:
            count, rest = divmod(size, 4 if _SIZED[name] == "U" else 1)
            if not rest:
                return f"{order}{_SIZED[name]}{count}"
        case {"unit": str(unit), "scale_factor": int(scale)} if name in _TIMES and unit.isalpha():
            return order + _TIMES[name] + f"[{scale}{unit}]" * (unit != "generic")
        case {"fields": list(fields)} if name == "structured":
            # zarr-python takes these to be little-endian, whatever the codec says.
            return _record([(field, _descr_in_3(kind, "<")) for field, kind in fields])
        case {"fields": list(fields)} if name == "struct":
            return [(field["name"], _descr_in_3(field["data_type"], order)) for field in fields]
        case _ if name not in (*_SIZED, *_TIMES, "structured", "struct"):
            raise unsupported_member(reprlib.repr(name), "a type that NumPy has")
    raise unexpected(entry, "the type's configuration")


def _record(fields: list[tuple[Any, ...]]) -> object:
    """Name the fields that have no name, as NumPy does."""
    if not all(isinstance(name, str) for name, *_ in fields):
        raise unexpected(fields, "fields with names")
    return [(name or f"f{k}", *rest) for k, (name, *rest) in enumerate(fields)]


def _built(descr: object, entry: object) -> np.dtype[Any]:
    try:
        dtype = to_dtype(descr)
    except FormatError:
        raise unexpected(entry, "a type") from None
    if dtype.hasobject:
        raise unsupported_member("of variable length, or an object", "a type of fixed size")
    if not dtype.itemsize:
        raise unexpected(entry, "a type that has a size")
    return dtype


def _narrow_float(name: str) -> np.dtype[Any]:
    try:
        return resolve_stored(name)
    except InvalidDTypeError as error:
        raise UnsupportedDTypeError(error.args[0], found=name, expected=error.expected) from None


def fill_of(entry: object, dtype: np.dtype[Any]) -> bytes:
    """Return the bytes of a fill value, less any zeros at their end."""
    try:
        with np.errstate(all="ignore"):
            item = _item(entry, dtype)
    except (ValueError, TypeError, OverflowError, KeyError):
        item = None
    if item is None or len(item) > dtype.itemsize:
        raise unexpected(entry, "a fill_value of the array's type")
    return item.rstrip(b"\0")


def _item(entry: object, dtype: np.dtype[Any]) -> bytes | None:
    kind = "f" if _NARROW_FLOAT.fullmatch(dtype.type.__name__) else dtype.kind
    match kind, entry:
        case "m" | "M", None | "NaT":
            return _item(-(2**63), dtype)
        case (_, None) | ("S" | "U" | "V", 0):
            return b""
        case "m" | "M", int():
            return np.array(entry, np.dtype("i8").newbyteorder(dtype.byteorder)).tobytes()
        case "b" | "i" | "u", int() | float() if (value := np.array(entry, dtype)) == entry:
            return value.tobytes()
        case "f", str(text) if re.fullmatch(r"0x[0-9a-fA-F]+", text):
            if len(bits := bytes.fromhex(text[2:])) == dtype.itemsize:
                return bits if dtype.str[0] == ">" else bits[::-1]
        case "f", str() | int() | float():
            value = np.array(_FLOATS[entry] if isinstance(entry, str) else entry, np.float64)
            return value.astype(dtype.type).tobytes()[:: 1 if dtype.isnative else -1]
        case "c", [real, imaginary] if real is not None and imaginary is not None:
            part = np.dtype(f"{dtype.str[0]}f{dtype.itemsize // 2}")
            first, second = _item(real, part), _item(imaginary, part)
            return first and second and first + second
        case "c", int() | float() | str():
            return _item([entry, 0], dtype)
        case "U", str(text):
            return text.encode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
        case "S" | "V", str(text):
            return base64.b64decode(text, validate=True)
        case "V", list(octets):
            return bytes(octets) if len(octets) == dtype.itemsize else None
        case "V", dict(values) if dtype.names:
            fields = [(values[name], dtype[name]) for name in dtype.names]
            return b"".join(fill_of(*field).ljust(field[1].itemsize, b"\0") for field in fields)
    return None
