"""Zarr 2 and 3: a folder with JSON that describes an array, and a file for each chunk or shard.

A group is a folder of such folders. Writers leave out chunks that hold only the fill value.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from npystream._memo import Memo
from npystream._typing import Ints
from npystream.errors import Error, FormatError, LimitError, MismatchError
from npystream.io.formats._chunked import ABSENT, Chunked, Chunks, Failure, about
from npystream.io.formats._codec_libraries import missing_library
from npystream.io.formats._format import (
    File,
    Folder,
    StoredArray,
    check_header_size,
    dense_strides,
    no_such_member,
    quote_name,
)
from npystream.io.formats._json import parse_object
from npystream.io.formats._zarr_metadata import Metadata, Sharding, damaged, parse

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
"""The first of these that a folder has says what it is."""
_MOST_DEPTH = 32
_SHARD_INDEX_BYTES = 256 << 20

_arrays: Memo[tuple[str, bytes], Metadata | None] = Memo()


def _document(folder: Folder, prefix: str, max_header: int) -> tuple[str, bytes] | None:
    """Return the name and the text of what describes the array or group at ``prefix``."""
    parts = folder.read_parts([prefix + name for name in _DOCUMENTS], 0, max_header)
    for name, part in zip(_DOCUMENTS, parts, strict=True):
        if isinstance(part, tuple):
            check_header_size(part[1].item(0), max_header)
            return name, part[0]
        if part is not None and not isinstance(part, NotADirectoryError):
            raise part
    return None


def _array_in(document: tuple[str, bytes]) -> Metadata | None:
    """Parse a document. Return ``None`` if it describes a group."""
    name, text = document
    try:
        return _arrays[document]
    except KeyError:
        entries = _entries(name, text)
    found = None if _is_group(name, entries) else parse(entries, 3 if name == "zarr.json" else 2)
    return _arrays.put(document, found, 2 * len(text) + 2048)


def _entries(name: str, text: bytes) -> dict[str, Any]:
    try:
        return parse_object(text)
    except ValueError as error:
        raise damaged(f"{name} is {error}") from None


def _is_group(name: str, entries: dict[str, Any]) -> bool:
    return name == ".zgroup" or (name == "zarr.json" and entries.get("node_type") == "group")


class Contents:
    """The arrays of a folder. They are listed only if their names are asked for."""

    signature, footprint = None, 0

    def __init__(self, folder: Folder, max_header: int) -> None:
        self._folder, self._max_header = folder, max_header
        if (document := _document(folder, "", max_header)) is None:
            raise damaged("it was removed while the store was being opened")
        self._root = _array_in(document)

    @cached_property
    def members(self) -> Sequence[Any]:
        return [None] if self._root else sorted(self._walk(""))

    def array(self, file: File, member: str | None) -> StoredArray:
        if self._root:
            if member is not None:
                raise MismatchError(
                    f"member={quote_name(member)} was given, but this is one Zarr array and not a "
                    "group of them; drop member=, or give the group's folder"
                )
            return _stored(self._root, None, self._max_header)
        if member is None and len(self.members) == 1:
            (member,) = self.members
        names = [name for name in (member or "").split("/") if name]
        if names and not {".", ".."} & set(names) and all(map(str.isprintable, names)):
            path = "/".join(names)
            try:
                document = _document(self._folder, f"{path}/", self._max_header)
                if found := document and _array_in(document):
                    return _stored(found, path, self._max_header)
            except Error as error:
                error.args = (about(path, error.args[0]),)
                raise
        if member is not None and self._folder.subfolders("") is None:
            raise MismatchError(
                f"the Zarr group has no array {quote_name(member)}; pass member= with the path of "
                "one that it has"
            )
        raise no_such_member("Zarr group", self.members, member)

    def _walk(self, prefix: str) -> Iterator[str]:
        if (names := self._folder.subfolders(prefix)) is None:
            raise MismatchError(
                "this is a Zarr group, and a web server cannot list its arrays; pass member= with "
                "the path of one"
            )
        if prefix.count("/") > _MOST_DEPTH:
            raise LimitError(
                f"its groups are nested more than {_MOST_DEPTH} deep, as when a link leads back "
                "to one; pass member= with the path of an array that it has"
            )
        for name in names:
            try:
                if (
                    document := _document(self._folder, f"{prefix}{name}/", self._max_header)
                ) is None:
                    continue
                is_group = _is_group(document[0], _entries(*document))
            except (FormatError, LimitError):  # reading it reports that
                is_group = False
            yield from self._walk(f"{prefix}{name}/") if is_group else [prefix + name]


def _stored(found: Metadata, member: str | None, max_header: int) -> StoredArray:
    codecs = found.chain.codecs + (found.sharding.chain.codecs if found.sharding else ())
    if library := missing_library(codecs):
        raise ImportError(
            f"the codecs of this Zarr array need {library}; install it with: "
            'pip install "npystream[zarr]"'
        )
    finder = _Finder(found, f"{member}/" if member else "", max_header)
    names = found.codecs + ("shards",) * bool(found.sharding)
    strides = dense_strides(found.shape, found.dtype.itemsize)
    chunks, inner = found.chunks, found.inner
    storage = Chunked(
        strides, member, chunks, inner, found.chain, found.fill, finder, chunks, names
    )
    return StoredArray(f"Zarr {found.version}", found.dtype, found.shape, storage)


class _Shard(NamedTuple):
    entries: Ints
    """Each chunk's offset and length."""
    stamp: Ints


@dataclass(frozen=True)
class _Finder:
    """Names the files of chunks. It keeps the indexes of the shards that it has seen."""

    metadata: Metadata
    prefix: str
    max_header: int
    shards: Memo[tuple[str | None, str], _Shard] = field(
        default_factory=lambda: Memo(_SHARD_INDEX_BYTES), compare=False
    )
    confirmed: dict[str | None, Hashable] = field(default_factory=dict, compare=False)
    in_folder: ClassVar[Literal[True]] = True

    def locate(self, folder: Folder, coords: Ints) -> Chunks:
        count = len(coords)
        if (sharding := self.metadata.sharding) is None:
            zeros = np.zeros(count, np.int64)
            return Chunks(zeros, zeros, 0, self._names(coords), np.arange(count))
        outer, within = np.divmod(coords, np.array(sharding.counts, np.int64))
        numbers = outer @ np.array(dense_strides((outer.max(axis=0) + 1).tolist(), 1), np.int64)
        _, firsts, which = np.unique(numbers, return_index=True, return_inverse=True)
        places = within @ np.array(dense_strides(sharding.counts, 1), np.int64)
        names = self._names(outer[firsts])
        entries, stamps = np.full((count, 2), ABSENT), np.zeros((len(firsts), 3), np.int64)
        order, errors = which.argsort(kind="stable"), dict[int, Failure]()
        edges = [0, *np.bincount(which).cumsum().tolist()]
        for k, shard in enumerate(self._shards(folder, names.split("\0")[:-1], sharding)):
            some = order[edges[k] : edges[k + 1]]
            if isinstance(shard, _Shard):
                entries[some], stamps[k] = shard.entries.take(places[some], 0), shard.stamp
            elif shard is not None:
                errors.update(dict.fromkeys(some.tolist(), shard))
        return Chunks(entries[:, 0], entries[:, 1], 0, names, which, stamps, errors)

    def confirm(self, folder: Folder) -> bool:
        name = "zarr.json" if self.metadata.version == 3 else ".zarray"
        version = folder.version_of(self.prefix + name)
        if version is not None and version == self.confirmed.get(folder.path):
            return True
        (part,) = folder.read_parts([self.prefix + name], 0, self.max_header)
        if isinstance(part, Exception):
            raise part
        try:
            if part is None or _array_in((name, part[0])) != self.metadata:
                return False
        except Error:
            return False
        self.confirmed[folder.path] = version
        return True

    def _names(self, coords: Ints) -> str:
        template = f"{self.prefix.replace('%', '%%')}{self.metadata.key}\0"
        return template * len(coords) % tuple(coords.reshape(-1).tolist())

    def _shards(
        self, folder: Folder, names: list[str], sharding: Sharding
    ) -> list[_Shard | Failure | None]:
        found: dict[str, _Shard | Failure | None]
        found = {name: self.shards.get((folder.path, name)) for name in names}
        if unknown := [name for name in names if found[name] is None]:
            size = sharding.chain.nbytes + 4 * len(sharding.chain.codecs)
            parts = folder.read_parts(unknown, -size * sharding.at_end, size)
            for name, part in zip(unknown, parts, strict=True):
                if not isinstance(part, tuple):
                    found[name] = part
                    continue
                try:
                    shard = _Shard(_shard_entries(*part, size, sharding), part[1])
                    found[name] = self.shards.put((folder.path, name), shard, size + 512)
                except FormatError as error:
                    found[name] = FormatError(
                        f"the index of the shard {name} is damaged: {error}; wait for its writer "
                        "to finish, or copy that file again"
                    )
        return list(found.values())


def _shard_entries(data: bytes, stamp: Ints, size: int, sharding: Sharding) -> Ints:
    length = stamp.item(0)
    if len(data) < size:
        raise FormatError(f"it takes {size:,} bytes, but the file has {length:,}")
    entries = sharding.chain.undo(data).view(f"{sharding.order}i8").reshape(-1, 2).astype("i8")
    offsets, lengths = entries[(entries != ABSENT).any(axis=1)].T
    low, high = (0, length - size) if sharding.at_end else (size, length)
    if ((offsets < low) | (offsets > high) | (lengths < 0) | (lengths > high - offsets)).any():
        raise FormatError(f"it places a chunk outside the file's {high - low:,} bytes of chunks")
    return entries
