"""Which files a source reads: :class:`Where` is the request and :class:`Listing` the answer."""

import errno
import os
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from npystream.io._search import find

_PATH = (str, bytes, os.PathLike)
_PACKED_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Listing:
    """Paths in order, with no Python object for each.

    Attributes:
        blob: The absolute paths in the file system's encoding, each followed by a NUL.
        starts: The offset of each path in ``blob``; read-only.
    """

    blob: bytes = field(repr=False)
    starts: NDArray[np.int64]
    _relative: NDArray[np.bool_] = field(repr=False)
    _cwd_size: int = field(repr=False)  # the bytes put before each relative path

    def __post_init__(self) -> None:
        self.starts.flags.writeable = self._relative.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.blob, self.starts, self._relative, self._cwd_size)

    @classmethod
    def of(cls, paths: Sequence[str], cwd: str) -> Self:
        """List ``paths``, taking relative ones from ``cwd``. No file is touched.

        Raises:
            TypeError: An item is not a path.
            ValueError: A path is empty, holds a NUL or cannot be encoded.
        """
        return cls._unpack(_pack(paths), cwd)

    @classmethod
    def _unpack(cls, packed: bytes, cwd: str) -> Self:
        octets = np.frombuffer(packed, np.uint8)
        ends = np.flatnonzero(octets == 0)
        starts = np.zeros(len(ends), np.int64)
        starts[1:] = ends[:-1] + 1
        relative = octets[starts] != ord("/")
        if not relative.any():
            return cls(packed, starts, relative, 0)
        if not cwd:
            raise FileNotFoundError(
                errno.ENOENT,
                "The working directory no longer exists, so give an absolute path",
                os.fsdecode(packed[starts[relative.argmax()] : ends[relative.argmax()]]),
            )
        # Paths are not normalised: "link/../x" is not "x".
        base = os.fsencode(os.path.join(cwd, ""))
        if relative.all():
            blob = base + packed.replace(b"\0", b"\0" + base, len(starts) - 1)
        else:
            paths = packed.split(b"\0")
            blob = b"\0".join([p if p[:1] in b"/" else base + p for p in paths])
        starts[1:] += np.cumsum(relative[:-1]) * len(base)
        return cls(blob, starts, relative, len(base))

    def __len__(self) -> int:
        return len(self.starts)

    def path(self, i: int) -> str:
        """Return path ``i`` as the user spelled it: relative if it was given so."""
        start = int(self.starts[i]) + (self._cwd_size if self._relative[i] else 0)
        return os.fsdecode(self.blob[start : self.blob.index(0, start)])


class Where(ABC):
    """A checked request for files. Each kind is a frozen, picklable subclass."""

    @staticmethod
    def of(where: object, pattern: str | None, *, default_pattern: str = "*.npy") -> "Where":
        """Check a source's arguments and note the working directory. No file is touched.

        An iterable is consumed here and keeps its order; a set, which has none, is sorted.
        The items of a long sequence are checked when it is listed.

        Raises:
            TypeError: ``where`` is not a path or paths, or ``pattern`` is not a string.
            ValueError: Either is empty or holds a NUL, or ``pattern`` comes with a sequence.
        """
        if pattern is not None:
            _check_pattern(pattern)
        try:
            cwd = os.getcwd()
        except FileNotFoundError:
            cwd = ""  # absolute paths still work
        if isinstance(where, _PATH):
            return _Search(os.fsdecode(_encode(where, "where")), pattern, default_pattern, cwd)
        if not isinstance(where, Iterable) or isinstance(where, Mapping | bytearray | memoryview):
            raise TypeError(
                "where must be a file, a directory, a glob or a sequence of paths, "
                f"not {reprlib.repr(where)}"
            )
        if pattern is not None:
            raise ValueError(
                f"pattern={pattern!r} is for searching a directory, but where is a sequence of "
                "paths; filter the sequence, or leave pattern out"
            )
        paths = where if isinstance(where, list | tuple) else [*where]
        if not paths:
            raise ValueError(f"where={reprlib.repr(where)} is empty; give at least one path")
        if isinstance(where, Set) and not isinstance(where, type({}.keys())):
            paths = sorted(os.fsdecode(_encode(path, "an item of where")) for path in paths)
        # Packing many paths would hold up the caller's event loop.
        return _Paths(_pack(paths) if len(paths) <= _PACKED_AT_ONCE else tuple(paths), cwd)

    @abstractmethod
    def list(self) -> Listing:
        """Find the files, of which there is at least one. This blocks on the file system.

        Raises:
            FileNotFoundError: Nothing matches.
            OSError: A folder cannot be read.
            ValueError: ``pattern`` was given, but the path is not a directory.
        """


@dataclass(frozen=True)
class _Search(Where):
    """A file, a directory or a glob: only the file system can tell which."""

    path: str
    pattern: str | None
    default_pattern: str
    cwd: str

    def list(self) -> Listing:
        return Listing.of(find(self.path, self.pattern, self.default_pattern, self.cwd), self.cwd)


@dataclass(frozen=True)
class _Paths(Where):
    """Paths given one by one. A missing one fails when it is read."""

    paths: bytes | tuple[Any, ...] = field(repr=False)
    cwd: str

    def list(self) -> Listing:
        if isinstance(self.paths, bytes):
            return Listing._unpack(self.paths, self.cwd)
        return Listing.of(self.paths, self.cwd)


def _check_pattern(pattern: object) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string such as '*.npy', not {reprlib.repr(pattern)}")
    if "\0" in pattern or {"", ".", ".."} & set(pattern.split("/")):
        raise ValueError(
            f"pattern must match file names inside the directory, as '*.npy' does, not {pattern!r}"
        )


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
    return b"".join(_encode(path, f"where[{i}]") + b"\0" for i, path in enumerate(paths))


def _encode(path: object, name: str) -> bytes:
    if not isinstance(path, _PATH):
        raise TypeError(f"{name} must be a str, bytes or os.PathLike, not {reprlib.repr(path)}")
    try:
        encoded = os.fsencode(path)
    except UnicodeEncodeError:
        raise ValueError(f"{name} cannot be encoded as a file name: {path!r}") from None
    if not encoded:
        raise ValueError(f"{name} is the empty path {path!r}; write '.' for the working directory")
    if 0 in encoded:
        raise ValueError(f"{name} must be a path, but holds a NUL: {reprlib.repr(path)}")
    return encoded
