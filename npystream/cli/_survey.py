"""A scan's findings, summed up. The field names here are the keys of ``inspect --json``."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from npystream._version import VERSION
from npystream.cli._inventory import Inventory
from npystream.cli._kinds import NameKind
from npystream.cli._layout import Layout
from npystream.cli._messages import INSPECT_FLAGS, with_flags
from npystream.cli._scan import Failure, Traits
from npystream.dtypes._names import describe
from npystream.dtypes._table import destinations
from npystream.errors import Error

_Key = TypeVar("_Key", bound=Hashable)
_Counts = dict[Traits, int]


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


@dataclass(frozen=True)
class Odd:
    """A readable file or member that is unlike most of its peers, or what a search left out."""

    path: str
    member: str | None
    message: str


@dataclass(frozen=True, kw_only=True)
class KindTotal:
    """The files whose names match ``pattern`` and none of ``exclude``, and what they hold."""

    pattern: str
    exclude: tuple[str, ...]
    files: int
    shapes: list[ShapeTotal]
    odd: list[Odd]
    """With only these files as peers, whereas a ``Survey`` compares across kinds."""


@dataclass(frozen=True, kw_only=True)
class Bad:
    """A file, or one member of it, that cannot be read. ``error`` is the exception's class."""

    path: str
    member: str | None
    error: str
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
    kinds: list[KindTotal]
    odd: list[Odd]
    bad: list[Bad]
    source: str | None


def summarise(found: Inventory, kinds: list[NameKind], source: str | None) -> Survey:
    """Sum up an inventory, whose files are of these ``kinds``."""
    bad = [
        _bad(path, member, held)
        for path, members in zip(found.paths, found.members, strict=True)
        for member, held in members.items()
        if not isinstance(held, Traits)
    ]
    kind_totals = []
    for kind in kinds:
        counts, odd = _compare(found, kind.files)
        kind_totals.append(
            KindTotal(
                pattern=kind.glob,
                exclude=kind.others,
                files=len(kind.files),
                shapes=_shapes(counts),
                odd=in_path_order(odd),
            )
        )
    counts, odd = _compare(found, range(len(found.paths)))
    by_type = _split(counts, lambda traits: traits.dtype)
    dtypes = [_type_total(dtype, part) for dtype, part in by_type.items()]
    return Survey(
        version=VERSION,
        files=len(found.paths),
        arrays=sum(counts.values()),
        data_bytes=_bytes(counts),
        dtypes=sorted(dtypes, key=lambda t: (-t.arrays, t.dtype)),
        shapes=_shapes(counts),
        kinds=kind_totals,
        odd=in_path_order([*left_out(found), *odd]),
        bad=bad,
        source=source,
    )


def left_out(found: Inventory) -> list[Odd]:
    """Return what the searches passed over, which belongs to no kind."""
    return [Odd(finding.path, None, finding.cause) for finding in found.findings]


def in_path_order(odd: Iterable[Odd]) -> list[Odd]:
    """Sort by path, and then by member."""
    return sorted(odd, key=lambda entry: (entry.path, entry.member or ""))


def _compare(found: Inventory, files: Iterable[int]) -> tuple[_Counts, list[Odd]]:
    """Count the arrays of some files, and find those that are odd among them."""
    arrays: dict[Traits, list[int]] = defaultdict(list)
    odd = []
    for file in files:
        if not found.members[file]:
            odd.append(Odd(found.paths[file], None, "it holds no arrays"))
        for held in found.members[file].values():
            if isinstance(held, Traits):
                arrays[held].append(file)
    counts = {traits: len(holders) for traits, holders in arrays.items()}
    return counts, odd + [
        Odd(found.paths[file], traits.member, message)
        for peers in _split(counts, lambda traits: traits.member).values()
        for traits, message in _oddities(peers)
        for file in arrays[traits]
    ]


def _shapes(counts: _Counts) -> list[ShapeTotal]:
    by_shape = _split(counts, lambda traits: (traits.member, traits.dtype, traits.shape))
    names = {dtype: describe(dtype) for dtype in {traits.dtype for traits in counts}}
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
    return sorted(shapes, key=lambda t: (-t.arrays, t.member or "", t.dtype, t.shape))


def _split(counts: _Counts, key: Callable[[Traits], _Key]) -> dict[_Key, _Counts]:
    parts: dict[_Key, _Counts] = defaultdict(dict)
    for traits, count in counts.items():
        parts[key(traits)][traits] = count
    return parts


def _bytes(counts: _Counts) -> int:
    return sum(n * traits.nbytes for traits, n in counts.items())


def _type_total(dtype: np.dtype[Any], counts: _Counts) -> TypeTotal:
    return TypeTotal(
        dtype=describe(dtype),
        arrays=sum(counts.values()),
        data_bytes=_bytes(counts),
        big_endian=sum(n for traits, n in counts.items() if traits.big_endian),
        fortran=sum(n for traits, n in counts.items() if traits.fortran),
        deflated=sum(n for traits, n in counts.items() if traits.deflated),
        **vars(destinations(dtype)),
    )


def _layout_totals(counts: _Counts) -> list[LayoutTotal]:
    totals = [
        LayoutTotal(**vars(layout), arrays=sum(part.values()), data_bytes=_bytes(part))
        for layout, part in _split(counts, lambda traits: traits.layout).items()
        if layout is not None
    ]
    return sorted(totals, key=lambda total: -total.arrays)


def _majority(counts: _Counts, trait: str) -> Any:
    """Return the value of ``trait`` that more than half of the arrays have, or ``None``."""
    parts, half = _split(counts, attrgetter(trait)), sum(counts.values()) / 2
    return next((value for value, part in parts.items() if sum(part.values()) > half), None)


def _oddities(peers: _Counts) -> Iterator[tuple[Traits, str]]:
    dtype, shape = _majority(peers, "dtype"), _majority(peers, "shape")
    labels = {"big_endian": "big-endian", "fortran": "in Fortran order", "deflated": "deflated"}
    rare = [trait for trait in labels if _majority(peers, trait) is False]
    laid_out = {traits: count for traits, count in peers.items() if traits.layout}
    codecs, h5py = _majority(laid_out, "layout.codecs"), _majority(laid_out, "layout.h5py")
    for traits in peers:
        notes = []
        if dtype is not None and traits.dtype != dtype:
            notes.append(f"{describe(traits.dtype)}, where most are {describe(dtype)}")
        if shape is not None and traits.shape != shape:
            notes.append(f"shape {traits.shape}, where most are {shape}")
        notes += [labels[trait] for trait in rare if getattr(traits, trait)]
        if traits.layout and codecs not in (None, traits.layout.codecs):
            notes.append(f"{_codecs(traits.layout.codecs)}, where most have {_codecs(codecs)}")
        if traits.layout and traits.layout.h5py and h5py is False:
            notes.append("read by h5py")
        if traits.surplus:
            notes.append(traits.surplus)
        if notes:
            yield traits, "; ".join(notes)


def _codecs(names: tuple[str, ...]) -> str:
    return "+".join(names) or "no codec"


def _bad(path: str, member: str | None, error: Failure) -> Bad:
    if isinstance(error, Error):
        message = error.args[0]
    else:
        message = getattr(error, "strerror", None) or str(error)
    message = with_flags(message.removeprefix(f"member {member!r}: "), INSPECT_FLAGS)
    return Bad(path=path, member=member, error=type(error).__name__, message=message)
