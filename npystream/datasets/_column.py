"""What every column is, and what a batcher needs of columns that are read together."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npystream._machine import cores
from npystream._memo import Memo
from npystream._typing import Bytes, Ints
from npystream.datasets._schema import Schema, Shaping
from npystream.io.reading._batch_layout import Piece
from npystream.io.reading._headers import DIRECTORY_BYTES, Directories
from npystream.io.reading._indices import Keys
from npystream.io.reading._request import Notes, Request, Task
from npystream.io.reading._row_cache import Need
from npystream.io.storage._findings import Finding
from npystream.io.storage._ways import Ways
from npystream.io.storage._where import Where

MAX_HEADER = 1 << 20
MOST_UNREADABLE = 1024
"""How many samples are tried for a readable one, unless a reader may mask more."""


class Context(NamedTuple):
    """What a reader's columns are made with."""

    seed: int
    max_header: int
    threads: int
    directories: Directories
    made: "dict[int, Column]"
    """By the identity of their specs, while they are being made."""
    looks: bool
    """Whether the columns answer the caller's own questions, for which a reader's index serves."""
    max_errors: int
    """How many samples the reader may mask."""

    @property
    def most_tried(self) -> int:
        """How many samples are tried for a readable one."""
        return max(MOST_UNREADABLE, self.max_errors + 1)


@contextmanager
def making_columns(
    seed: int, max_header: int, threads: int, *, looks: bool = False, max_errors: int = 0
) -> Iterator[Context]:
    """Give a context in which each spec has one column."""
    context = Context(seed, max_header, threads, Memo(DIRECTORY_BYTES), {}, looks, max_errors)
    try:
        yield context
    finally:
        context.made.clear()  # columns refer to it, and a cycle would keep their files open


@dataclass
class Known:
    """What a source has learnt in this process. Threads that race for it only repeat work."""

    looked: "Column | None" = None
    """The column that answers the caller's own questions."""
    length: int | None = None
    schema: Schema | None = None
    max_header: int = MAX_HEADER
    """The greatest of any engine that has read the source."""
    index: Any = None
    """What is costly to find again, such as the index of ``Rows``."""
    index_is_kept: bool = False
    """Until the caller relies on the index, each reader makes its own."""
    doubted: bool = False
    """Whether the caller's own questions have given the source's warnings."""
    reported: set[str] = field(default_factory=set)
    """The warnings given, for a source without a listing."""


class Spec(ABC):
    """A source's options, checked. A reader takes one as it takes the source."""

    shaping: Shaping

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "known"}

    @cached_property
    def known(self) -> Known:
        """What has been learnt so far."""
        return Known()

    def column(self, context: Context) -> "Column":
        """List the samples. This may block on the file system."""
        if (column := context.made.get(id(self))) is None:
            known = self.known
            known.max_header = max(known.max_header, context.max_header)
            column = context.made[id(self)] = self._column(context)
            column.known, known.length = known, len(column)
        return column

    def looked(self, max_header: int = MAX_HEADER) -> "Column":
        """Return the column for the caller's own questions. The first call may block."""
        known = self.known
        if known.looked is None:
            max_header = max(max_header, known.max_header)
            with making_columns(0, max_header, cores(), looks=True) as context:
                column = self.column(context)
                context.directories.clear()
            column.keep_index()
            known.looked = column
        return known.looked

    @abstractmethod
    def _column(self, context: Context) -> "Column": ...


class Samples(NamedTuple):
    """Some samples of a column that were read, and what their regions follow from."""

    indices: Ints
    epoch: int
    keys: Keys
    notes: Notes


class FileRuns(NamedTuple):
    """All of a column's samples, as runs that each come from one file."""

    ends: Ints
    files: Ints
    """Numbers into the column's ``file_paths()``, or -1 for no file."""


class Column(ABC):
    """A source, listed. After :meth:`find_schema`, workers share it."""

    schema: Schema
    known: Known
    group_key: Hashable
    """Equal for columns that are read together."""
    row_counts: Ints | None = None
    """The samples in each file, if a file can have several."""
    where: Where | None = None
    """What decides the order, if the samples are those of files that were listed for it."""
    findings: Sequence[Finding] = ()
    """What the headers have shown."""
    has_files = False
    draws = False
    """Whether regions are drawn at random."""
    ascending = True
    """Whether samples in their own order also pass through each file in order."""
    height = 0
    """How deep columns are combined in this one."""

    @abstractmethod
    def __len__(self) -> int: ...

    def leaves(self) -> "list[Column]":
        """Return the columns that hold the samples, each once."""
        return [self]

    def origins(self) -> "list[Column]":
        """Return the columns whose order this one's follows from, each once."""
        return [self]

    def in_step_with(self, other: "Column") -> "list[tuple[Column, Column]]":
        """Return the columns, this one and ``other`` or their parts, that pair up by position."""
        return [(self, other)]

    def first_text(self) -> str | None:
        """Return the first sample, if samples are the caller's strings."""
        return None

    def keep_index(self) -> None:  # noqa: B027
        """Have later columns of the source use this one's index, so that their samples agree."""

    def find_schema(self, among: Ints | None = None) -> Schema:
        """Have the first readable sample, of all or ``among`` some, set the schema, if none has."""
        if not hasattr(self, "schema"):
            self._find_schema(among)
        self.known.schema = self.schema
        return self.schema

    def _find_schema(self, among: Ints | None) -> None:
        raise NotImplementedError

    @abstractmethod
    def identity(self) -> list[bytes]:
        """Return what a checkpoint knows these samples by. Version 2 of the state fixes it."""

    def identity_v1(self) -> list[bytes]:
        """The same for version 1."""
        return self.identity()

    def first_readable(self) -> int:
        """Return the number of the file that set the schema."""
        return 0

    def sampled_values(self, file: int, *, sound: bool) -> list[bytes]:
        """Return what a checkpoint knows a file's values by. If ``sound``, a damaged one raises."""
        return []

    @abstractmethod
    def sample(self, index: int, key: tuple[int, int]) -> NDArray[Any]:
        """Read one sample of epoch 0 on this thread. ``key`` is what its region is drawn by."""

    def keys(self, keys: Keys, epoch: int) -> Keys:
        """Turn this column's indices and repeats into those of its leaves."""
        return keys

    def check_fill(self) -> None:
        """Refuse a bad ``fill`` before any sample needs it."""
        for leaf in self.leaves():
            _ = leaf.schema.fill

    def fill_at(self, index: int, epoch: int) -> bytes:
        """Return the item that a sample is masked with."""
        return self.schema.fill

    def paths(self, indices: Ints, epoch: int) -> list[Any] | None:
        """Return the path of each sample's file, if there are files."""
        return None

    def rows(self, indices: Ints, epoch: int) -> list[Any] | None:
        """Return each sample's first row in its file, if samples are rows."""
        return None

    def regions(self, samples: Samples) -> list[Any] | None:
        """Return each sample's region, if there are any."""
        return None

    def file_paths(self) -> Sequence[str]:
        """Return the files."""
        return ()

    def file_numbers(self, indices: Ints, epoch: int) -> Ints:
        """Return where in :meth:`file_paths` each sample's file is, or -1."""
        return np.full(len(indices), -1)

    def file_runs(self) -> FileRuns | None:
        """Return the samples by file, unless that changes from epoch to epoch."""
        return FileRuns(np.array([len(self)]), np.array([-1]))

    def cache_needs(self) -> dict[Hashable, list[Need]]:
        """Return the arrays that are best served from memory, under a key that columns share."""
        return {}

    @abstractmethod
    def part(self, start: int, stop: int) -> tuple[Spec | None, int]:
        """Return a smaller source with these samples, if any, and the index there of the first."""

    @abstractmethod
    def group(self, columns: dict[int, Any], ways: Ways) -> "ColumnGroup":
        """Join the numbered columns that have this one's ``group_key``."""


class ColumnGroup(ABC):
    """Writes pieces of some columns. Its methods run on many workers at once."""

    sample_bytes: int
    scratch_bytes: int
    """The host memory that a sample needs while it is read."""
    most_samples: int
    """How many a piece may have, however small they are."""
    prepares = False
    """Whether :meth:`prepare` must be called before a job is laid out."""
    surveys = False
    """Whether that locates the samples, so that the pieces depend on them."""
    stages = False
    """Whether samples are likely to need nothing of the host on their way to a device."""

    @abstractmethod
    def piece_length(self, piece_bytes: int) -> int:
        """Return how many samples make a piece."""

    def reply_bytes(self, samples: int) -> int:
        """Return the memory that a store holds of its own while it reads a piece."""
        return 0

    def prepare(self, request: Request) -> int:
        """Work out what all pieces of ``request`` need. Return the bytes read."""
        return 0

    def shapes(self, request: Request, column: int, axes: int) -> tuple[Ints, NDArray[np.bool_]]:
        """Return the surveyed shapes; and which samples were not found, whose shapes are 0."""
        return request.located[column].shapes(axes)

    def divide(self, request: Request, piece: Piece, piece_bytes: int) -> list[Piece]:
        """Cut up a piece that is one large sample, where that can be done."""
        return [piece]

    @abstractmethod
    def write(self, task: Task, outputs: list[Bytes]) -> int:
        """Write a piece into one output per column, and return the bytes read."""

    def release(self) -> None:  # noqa: B027
        """Let go of what is kept from pass to pass."""
