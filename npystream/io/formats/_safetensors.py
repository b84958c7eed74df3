"""The safetensors format: a header's length in eight bytes, that much JSON, and the data.

Each entry of the JSON gives a tensor's type, its shape and its range of the data. As in the
reference library, the ranges must cover the data exactly, with no hole and no overlap.
"""

import math
import reprlib
from typing import Any, NamedTuple

from npystream._memo import Memo
from npystream._typing import Shape
from npystream.dtypes._resolve import resolve_stored
from npystream.errors import FormatError, UnsupportedDTypeError
from npystream.io.formats._format import (
    File,
    Signature,
    StoredArray,
    Strided,
    check_dimensions,
    check_header_size,
    dense_strides,
    no_such_member,
    quote_name,
    truncated,
)
from npystream.io.formats._json import parse_object

_PREFIX = 8
_LONGEST_MARK = 64 << 10
_EXPANSION = 6
"""A parsed header takes about this many times its bytes."""
_TYPES: dict[str, tuple[int, str | None]] = {
    **{f"{kind}{n}": (n, f"<{kind.lower()}{n // 8}") for kind in "IU" for n in (8, 16, 32, 64)},
    **{f"F{n}": (n, f"<f{n // 8}") for n in (16, 32, 64)},
    "BOOL": (8, "bool"),
    "C64": (64, "<c8"),
    "BF16": (16, "bfloat16"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F6_E2M3": (6, None),
    "F6_E3M2": (6, None),
    "F4": (4, None),
}
"""Each type's bits, and NumPy's name for it if its values are whole bytes."""


class _Tensor(NamedTuple):
    start: int
    stop: int
    kind: str
    shape: Shape


class _Header(NamedTuple):
    tensors: dict[str, _Tensor]
    members: list[str]
    start: int
    size: int
    signature: Signature | None
    footprint: int

    def array(self, file: File, member: str | None) -> StoredArray:
        if member is None and len(self.tensors) == 1:
            (member,) = self.tensors
        if member is None or member not in self.tensors:
            raise no_such_member("file", self.members, member)
        start, _, kind, shape = self.tensors[member]
        if (name := _TYPES[kind][1]) is None:
            raise UnsupportedDTypeError(
                f"member {quote_name(member)}: the input type is {kind}, whose values are packed "
                "in parts of bytes; expected a type of whole bytes; save the tensor as uint8",
                found=kind,
                expected="a type of whole bytes",
            )
        dtype, offset = resolve_stored(name), self.start + start
        storage = Strided(offset, dense_strides(shape, dtype.itemsize))
        return StoredArray("safetensors", dtype, shape, storage, self.signature)


_headers: Memo[bytes, _Header] = Memo()


def claims(head: bytes) -> bool:
    """There is no magic, but the length is not text, and the JSON is an object."""
    length, text = head[:_PREFIX], head[_PREFIX:]
    if text.startswith((b'{"', b"{}")):
        return not (length.isascii() and length.decode().replace("\n", "").isprintable())
    plausible = 0 < int.from_bytes(length, "little") < 2**32
    return plausible and bool(text) and text.lstrip(b" \t\r\n")[:1] in (b"{", b"")


def open(file: File, head: bytes, max_header: int) -> _Header:
    header = _read_header(file, head, max_header)
    if file.size < (size := header.size):
        raise truncated("safetensors file", f"{size} bytes", file.size)
    if file.size > size:
        raise _damaged(f"its tensors end at byte {size}, but the file goes on")
    return header


def least_size(start: File, head: bytes, max_header: int) -> tuple[int, bool]:
    return _read_header(start, head, max_header).size, True


def _read_header(file: File, head: bytes, max_header: int) -> _Header:
    size = _PREFIX + int.from_bytes(head[:_PREFIX], "little")
    if size > file.size:
        raise truncated("safetensors file", f"a header of {size} bytes", file.size)
    check_header_size(size, max_header)
    raw = head[:size] if size <= len(head) else file.read(0, size)
    if (header := _headers.get(raw)) is None:
        header = _parse(raw)
        _headers.put(raw, header, header.footprint)
    return header


def _parse(raw: bytes) -> _Header:
    try:
        entries = parse_object(raw[_PREFIX:])
    except ValueError as error:
        raise _damaged(f"its header is {error}") from None
    entries.pop("__metadata__", None)
    tensors, end = {name: _tensor(name, entry) for name, entry in entries.items()}, 0
    for name in sorted(tensors, key=tensors.__getitem__):
        if (start := tensors[name].start) != end:
            fault = "overlaps the tensor before it" if start < end else "leaves a hole"
            raise _damaged(f"{quote_name(name)} starts at {start}, not {end}, and so {fault}")
        end = tensors[name].stop
    size = len(raw) + end
    signature = Signature(((0, raw),), size, exact=True) if len(raw) <= _LONGEST_MARK else None
    return _Header(tensors, [*tensors], len(raw), size, signature, _EXPANSION * len(raw) + 1024)


def _tensor(name: str, entry: Any) -> _Tensor:
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [start, stop]} if all(
            type(n) is int and 0 <= n < 2**63 for n in (start, stop, *shape)
        ):
            pass
        case _:
            expected = "a dtype, a shape and two data_offsets"
            raise _damaged(f"{quote_name(name)} is {reprlib.repr(entry)}, expected {expected}")
    if kind not in _TYPES:
        raise _damaged(f"{quote_name(name)} has the unknown type {quote_name(kind)}")
    check_dimensions(len(shape))
    bits = _TYPES[kind][0]
    # NumPy refuses an empty array too when its other axes overflow.
    if math.prod(shape) * bits != 8 * (stop - start) or math.prod(filter(None, shape)) * bits >> 66:
        raise _damaged(
            f"{quote_name(name)} has bytes {start} to {stop}, which cannot be {kind} of shape "
            f"{reprlib.repr(shape)}"
        )
    return _Tensor(start, stop, kind, tuple(shape))


def _damaged(cause: str) -> FormatError:
    return FormatError(f"damaged safetensors file: {cause}; copy it again, or save it again")
