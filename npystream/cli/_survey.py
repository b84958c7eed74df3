"""A scan's findings, summed up. The field names here are the keys of ``inspect --json``."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from npystream._version import VERSION
from npystream.cli._arguments import with_flags
from npystream.cli._layout import Layout
from npystream.cli._scan import Failure, Kind, Members
from npystream.dtypes._names import describe
from npystream.dtypes._table import destinations
from npystream.errors import Error
from npystream.io.storage._listing import Listing
from npystream.io.storage._name_groups import Form, find_kinds, groupings

_Key = TypeVar("_Key", bound=Hashable)
_Counts = dict[Kind, int]


@dataclass(frozen=True, kw_only=True)
class TypeTotal:
    """The arrays of one type: how many, how many are stored in each slower way, where they go."""

    dtype: str
    arrays: int
    data_bytes: int
    big_endian: int
    fortran: int
    deflated: int
    cupy_kernels: bool
    torch: bool
    jax: bool
    jax_needs_x64: bool
    dlpack: bool


@dataclass(frozen=True, kw_only=True)
class LayoutTotal(Layout):
    """Those of a ``ShapeTotal`` that are laid out in one way."""

    arrays: int
    data_bytes: int


@dataclass(frozen=True, kw_only=True)
class ShapeTotal:
    """The arrays of one member name, type and shape. ``member`` is ``None`` if they have none."""

    member: str | None
    dtype: str
    shape: tuple[int, ...]
    arrays: int
    data_bytes: int
    layouts: list[LayoutTotal]
    """Of those in HDF5 files and Zarr stores."""


@dataclass(frozen=True, kw_only=True)
class Bad:
    """A file, or one member of it, that cannot be read. ``error`` is the exception's class."""

    path: str
    member: str | None
    error: str
    message: str


@dataclass(frozen=True)
class Odd:
    """A readable file or member that is unlike most of its peers, or what a search left out."""

    path: str
    member: str | None
    message: str


@dataclass(frozen=True, kw_only=True)
class Survey:
    """All that ``inspect`` reports. Totals come most numerous first, and files in path order."""

    version: str
    files: int
    arrays: int
    data_bytes: int
    dtypes: list[TypeTotal]
    shapes: list[ShapeTotal]
    odd: list[Odd]
    bad: list[Bad]


def summarise(listing: Listing, found: list[Members]) -> Survey:
    arrays: dict[Kind, list[int]] = defaultdict(list)
    odd, bad = [Odd(finding.path, None, finding.cause) for finding in listing.findings], []
    for file, members in enumerate(found):
        if not members:
            odd.append(Odd(listing.path(file), None, "it holds no arrays"))
        for member, result in members.items():
            if isinstance(result, Kind):
                arrays[result].append(file)
            else:
                bad.append(_bad(listing.path(file), member, result))
    counts = {kind: len(files) for kind, files in arrays.items()}
    by_type = _split(counts, lambda kind: kind.dtype)
    names = {dtype: describe(dtype) for dtype in by_type}
    by_shape = _split(counts, lambda kind: (kind.member, kind.dtype, kind.shape))
    dtypes = [_type_total(dtype, part) for dtype, part in by_type.items()]
    shapes = [
        ShapeTotal(
            member=member,
            dtype=names[dtype],
            shape=shape,
            arrays=sum(part.values()),
            data_bytes=_bytes(part),
            layouts=_layout_totals(part),
        )
        for (member, dtype, shape), part in by_shape.items()
    ]
    odd += [
        Odd(listing.path(file), kind.member, message)
        for peers in _split(counts, lambda kind: kind.member).values()
        for kind, message in _oddities(peers, names)
        for file in arrays[kind]
    ]
    odd += _kinds_of_file(listing, found, counts)
    return Survey(
        version=VERSION,
        files=len(listing),
        arrays=sum(counts.values()),
        data_bytes=_bytes(counts),
        dtypes=sorted(dtypes, key=lambda t: (-t.arrays, t.dtype)),
        shapes=sorted(shapes, key=lambda t: (-t.arrays, t.member or "", t.dtype, t.shape)),
        odd=sorted(odd, key=lambda entry: (entry.path, entry.member or "")),
        bad=bad,
    )


def _split(counts: _Counts, key: Callable[[Kind], _Key]) -> dict[_Key, _Counts]:
    parts: dict[_Key, _Counts] = defaultdict(dict)
    for kind, count in counts.items():
        parts[key(kind)][kind] = count
    return parts


def _bytes(counts: _Counts) -> int:
    return sum(n * math.prod(kind.shape) * kind.dtype.itemsize for kind, n in counts.items())


def _type_total(dtype: np.dtype[Any], counts: _Counts) -> TypeTotal:
    return TypeTotal(
        dtype=describe(dtype),
        arrays=sum(counts.values()),
        data_bytes=_bytes(counts),
        big_endian=sum(n for kind, n in counts.items() if kind.big_endian),
        fortran=sum(n for kind, n in counts.items() if kind.fortran),
        deflated=sum(n for kind, n in counts.items() if kind.deflated),
        **vars(destinations(dtype)),
    )


def _layout_totals(counts: _Counts) -> list[LayoutTotal]:
    totals = [
        LayoutTotal(**vars(layout), arrays=sum(part.values()), data_bytes=_bytes(part))
        for layout, part in _split(counts, lambda kind: kind.layout).items()
        if layout is not None
    ]
    return sorted(totals, key=lambda total: -total.arrays)


def _majority(counts: _Counts, trait: str) -> Any:
    """Return the value of ``trait`` that more than half of the arrays have, or ``None``."""
    parts, half = _split(counts, attrgetter(trait)), sum(counts.values()) / 2
    return next((value for value, part in parts.items() if sum(part.values()) > half), None)


def _oddities(peers: _Counts, names: dict[np.dtype[Any], str]) -> Iterator[tuple[Kind, str]]:
    dtype, shape = _majority(peers, "dtype"), _majority(peers, "shape")
    labels = {"big_endian": "big-endian", "fortran": "in Fortran order", "deflated": "deflated"}
    rare = [trait for trait in labels if _majority(peers, trait) is False]
    laid_out = {kind: count for kind, count in peers.items() if kind.layout}
    codecs, h5py = _majority(laid_out, "layout.codecs"), _majority(laid_out, "layout.h5py")
    for kind in peers:
        notes = []
        if dtype is not None and kind.dtype != dtype:
            notes.append(f"{names[kind.dtype]}, where most are {names[dtype]}")
        if shape is not None and kind.shape != shape:
            notes.append(f"shape {kind.shape}, where most are {shape}")
        notes += [labels[trait] for trait in rare if getattr(kind, trait)]
        if kind.layout and codecs not in (None, kind.layout.codecs):
            notes.append(f"{_codecs(kind.layout.codecs)}, where most have {_codecs(codecs)}")
        if kind.layout and kind.layout.h5py and h5py is False:
            notes.append("read by h5py")
        if kind.surplus:
            notes.append(kind.surplus)
        if notes:
            yield kind, "; ".join(notes)


def _codecs(names: tuple[str, ...]) -> str:
    return "+".join(names) or "no codec"


def _kinds_of_file(listing: Listing, found: list[Members], counts: _Counts) -> list[Odd]:
    """Return one finding, at a file of the second kind, if the names tell unlike arrays apart."""

    def forms_of(member: str | None, files: list[int]) -> list[Form]:
        held = [found[file].get(member) for file in files]
        return [Form(describe(each.dtype), each.shape) for each in held if isinstance(each, Kind)]

    by_member = _split(counts, lambda kind: kind.member)
    varied = [member for member, peers in by_member.items() if len(peers) > 1]
    candidates = groupings(listing) if varied else []
    for member in varied:
        if kinds := find_kinds(candidates, partial(forms_of, member)):
            return [Odd(listing.path(kinds.groups[1].files[0]), member, kinds.advice)]
    return []


def _bad(path: str, member: str | None, error: Failure) -> Bad:
    if isinstance(error, Error):
        message = error.args[0]
    else:
        message = getattr(error, "strerror", None) or str(error)
    message = with_flags(message.removeprefix(f"member {member!r}: "))
    return Bad(path=path, member=member, error=type(error).__name__, message=message)
