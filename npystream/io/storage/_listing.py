"""The files that a source reads, in order."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from npystream._typing import Ints
from npystream.io.storage._descriptors import KeptFiles
from npystream.io.storage._findings import Finding
from npystream.io.storage._local import LocalStore
from npystream.io.storage._search import (
    AnyPath,
    encode_path,
    no_working_directory,
)
from npystream.io.storage._store import Store
from npystream.io.storage._ways import Ways

_SHOWN = 6

Name = str | Callable[[str], AnyPath]
"""A path from a file's folder, or a function from the file's path to another."""


class Lines(NamedTuple):
    """A file list, and the line on which it names each path."""

    path: str
    numbers: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Listing:
    """Paths in order, with no Python object for each.

    Attributes:
        blob: The absolute paths in the file system's encoding, each followed by a NUL.
        starts: The offset of each path in ``blob``; read-only.
        cwd: The working directory that the source noted; empty if it had been removed.
        origin: The lines that named these paths, or the listing whose partners they are.
        findings: What a search left out though it looks wanted, or found twice.
    """

    local: ClassVar[bool] = True
    """Whether the system can open the paths."""
    has_paths: ClassVar[bool] = True

    blob: bytes = field(repr=False)
    starts: NDArray[np.int64]
    _relative: NDArray[np.bool_] = field(repr=False)
    cwd: str = field(repr=False)
    origin: "Lines | Listing | None" = field(default=None, repr=False)
    findings: tuple[Finding, ...] = field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        self.starts.flags.writeable = self._relative.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.blob, self.starts, self._relative, self.cwd, self.origin
        return type(self), arguments, {"findings": self.findings}

    @classmethod
    def of(cls, paths: Sequence[str], cwd: str) -> Self:
        """List ``paths``, taking relative ones from ``cwd``. No file is touched.

        Raises:
            TypeError: An item is not a path.
            ValueError: A path is empty, holds a NUL or cannot be encoded.
        """
        packed = _pack(paths)
        octets = np.frombuffer(packed, np.uint8)
        ends = np.flatnonzero(octets == 0)
        starts = np.zeros(len(ends), np.int64)
        starts[1:] = ends[:-1] + 1
        relative = octets[starts] != ord("/")
        if not relative.any():
            return cls(packed, starts, relative, cwd)
        if not cwd:
            first = relative.argmax()
            raise no_working_directory(os.fsdecode(packed[starts[first] : ends[first]]))
        # Paths are not normalised: "link/../x" is not "x".
        base = os.fsencode(os.path.join(cwd, ""))
        if relative.all():
            blob = base + packed.replace(b"\0", b"\0" + base, len(starts) - 1)
        else:
            blob = b"\0".join([p if p[:1] in b"/" else base + p for p in packed.split(b"\0")])
        starts[1:] += np.cumsum(relative[:-1]) * len(base)
        return cls(blob, starts, relative, cwd)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def key(self) -> Hashable:
        """Equal for listings of the same files in the same order."""
        return self.blob

    def path(self, i: int) -> str:
        """Return path ``i`` as the user spelled it: relative if it was given so."""
        start = int(self.starts[i]) + (self._cwd_size if self._relative[i] else 0)
        return os.fsdecode(self.blob[start : self.blob.index(0, start)])

    def absolute(self, i: int) -> bytes:
        """Return path ``i`` as the system is given it."""
        start = int(self.starts[i])
        return self.blob[start : self.blob.index(0, start)]

    def store(self, ways: Ways | None = None, kept: KeptFiles | None = None) -> Store:
        """Return one task's store. Raises ``ValueError`` if it cannot read in these ``ways``."""
        return LocalStore(self, ways or Ways(), kept)

    def slice(self, start: int, stop: int) -> Self:
        """Return the paths from ``start`` to ``stop``, which must be some."""
        first, starts = self.starts[start], self.starts[start:stop]
        blob = self.blob[first : self.blob.index(0, starts[-1]) + 1]
        relative = self._relative[start:stop]
        return replace(
            self, blob=blob, starts=starts - first, _relative=relative, origin=None, findings=()
        )

    def take(self, which: Ints) -> Self:
        """Return the paths with these numbers, which must be some, in that order."""
        paths = self.blob.split(b"\0")
        blob = b"\0".join([*map(paths.__getitem__, which.tolist()), b""])
        sizes = np.diff(self.starts, append=len(self.blob))[which]
        lines = self.origin
        origin = lines._replace(numbers=lines.numbers[which]) if isinstance(lines, Lines) else None
        starts, relative = sizes.cumsum() - sizes, self._relative[which]
        return replace(self, blob=blob, starts=starts, _relative=relative, origin=origin)

    def siblings(self, name: Name) -> "Listing":
        """Return the partner of each path, in the same order. No file is touched.

        A function is given each path as the user spelled it, and its exceptions pass through. A
        relative result starts from the listing's working directory.

        Raises:
            TypeError: The function returned something other than a path.
            ValueError: It returned a path that is empty or holds a NUL.
        """
        paths = self.paths()
        if isinstance(name, str):
            partners = [path[: path.rfind("/") + 1] + name for path in paths]
        else:
            partners = [
                os.fsdecode(encode_path(name(p), f"the result of name({p!r})")) for p in paths
            ]
        return replace(Listing.of(partners, self.cwd), origin=self)

    def below(self, i: int, names: str) -> "Listing":
        """Return files in the folder at path ``i``. Each of ``names`` is followed by a NUL."""
        blob, starts = joined(self.absolute(i), os.fsencode(names))
        return Listing(blob, starts, np.full(len(starts), self._relative[i]), self.cwd)

    def subfolders(self, i: int, prefix: str) -> list[str] | None:
        """Name the folders in path ``i``, or below it; ``None`` if they cannot be listed."""
        with os.scandir(os.path.join(os.fsdecode(self.absolute(i)), prefix)) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    def download(self, i: int) -> bytes | None:
        """Fetch a file with one plain request, as any program would; ``None`` if it is local."""
        return None

    def paths(self) -> list[str]:
        """Return every path as the user spelled it."""
        skip = len(os.path.join(self.cwd, ""))
        paths = os.fsdecode(self.blob).split("\0")[:-1]
        return [p[skip:] if r else p for p, r in zip(paths, self._relative.tolist(), strict=True)]

    def note(self, i: int) -> str | None:
        """Say where path ``i`` came from, as a phrase for an error, unless it is plain to see."""
        if self.origin is None:
            return None
        if isinstance(self.origin, Lines):
            return f"named on line {self.origin.numbers[i]} of {self.origin.path}"
        partner, note = f"the partner of {self.origin.path(i)}", self.origin.note(i)
        return partner if note is None else f"{partner}, {note}"

    def digest(self) -> bytes:
        """Return 16 bytes that stand for these names in this order, wherever their folder is.

        Checkpoints store this, so the definition must never change: take the absolute paths,
        remove from each the longest prefix that they all share and that ends with a slash, follow
        each with a NUL, and hash the whole with BLAKE2b at a digest size of 16.
        """
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        names = np.frombuffer(self.blob, np.uint8)
        if len(self):
            # Each path is a run of bytes to drop, then a run to keep.
            runs = np.full((len(self), 2), self._shared_folder_size())
            runs[:, 1] = np.diff(self.starts, append=len(names)) - runs[:, 0]
            names = names[np.tile([False, True], len(self)).repeat(runs.ravel())]
        return hashlib.blake2b(names.data, digest_size=16).digest()

    def _shared_folder_size(self) -> int:
        shortest = int(np.diff(self.starts, append=len(self.blob)).min())
        heads = sliding_window_view(np.frombuffer(self.blob, np.uint8), shortest)[self.starts]
        size = self.blob.rfind(b"/", 0, shortest) + 1
        # The last path nearly always settles it, so the rest are compared once.
        for sample in (heads[-1:], heads):
            while not (sample[:, :size] == heads[0, :size]).all():
                size = self.blob.rfind(b"/", 0, size - 1) + 1
        return size

    @cached_property
    def _cwd_size(self) -> int:
        """The bytes put before each relative path."""
        return len(os.fsencode(os.path.join(self.cwd, "")))


class Paths(Sequence[str]):
    """A listing's paths, as the caller sees them. It equals a list or tuple of the same."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing

    @classmethod
    def of(cls, paths: Sequence[str]) -> Self:
        """Return paths or addresses that are only looked at, as they are spelled."""
        return cls(Listing.of(paths, "/"))

    def __len__(self) -> int:
        return len(self._listing)

    def __getitem__(self, which: Any) -> Any:
        chosen = range(len(self))[which]
        path = self._listing.path
        return tuple(map(path, chosen)) if isinstance(chosen, range) else path(chosen)

    def __iter__(self) -> Iterator[str]:
        return iter(self._listing.paths())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Paths | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        more = f", and {len(self) - _SHOWN:,} more" * (len(self) > _SHOWN)
        return f"[{', '.join(map(repr, self[:_SHOWN]))}{more}]"


def joined(folder: bytes, names: bytes) -> tuple[bytes, Ints]:
    """Put a folder before each name, which ends with a NUL. Also return where each path starts."""
    base = folder.removesuffix(b"/") + b"/"
    ends = np.flatnonzero(np.frombuffer(names, np.uint8) == 0)
    starts = np.arange(len(ends)) * len(base)
    starts[1:] += ends[:-1] + 1
    return base + names.replace(b"\0", b"\0" + base, len(ends) - 1), starts


def _pack(paths: Sequence[Any]) -> bytes:
    """Check and encode the paths, each followed by a NUL."""
    try:
        try:
            text = "\0".join([*paths, ""])
        except TypeError:
            text = "\0".join([*map(os.fsdecode, paths), ""])
        packed = os.fsencode(text)
    except (TypeError, UnicodeEncodeError):
        pass
    else:
        nuls = len(packed) - np.count_nonzero(np.frombuffer(packed, np.uint8))
        if nuls == len(paths) and all(paths):
            return packed
    # One at a time, to name the bad one.
    return b"".join(encode_path(path, f"where[{i}]") + b"\0" for i, path in enumerate(paths))
