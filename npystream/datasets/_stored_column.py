"""What the columns over files have in common: from a sample's layout to its read."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npystream._kept_errors import copy_of
from npystream._typing import Ints, Shape
from npystream.datasets._column import Column, Context, Samples, Spec
from npystream.datasets._file_group import FileGroup, Guess
from npystream.datasets._fingerprint import type_name
from npystream.datasets._peers import Held, Peers
from npystream.datasets._schema import Schema, Shaping
from npystream.dtypes._byte_order import native
from npystream.errors import Error
from npystream.io.formats._format import Stacked, StoredArray
from npystream.io.reading._boxes import Draws, RandomCrop, boxes_of, draws_for
from npystream.io.reading._chunk_ends import ends_of
from npystream.io.reading._headers import Headers, Probe
from npystream.io.reading._item_read import OneSample
from npystream.io.reading._native_plan import RowOffsets
from npystream.io.reading._region import Frame, Region
from npystream.io.reading._request import HEAP, Group, Notes, Request
from npystream.io.reading._sample_read import SampleRead
from npystream.io.reading._selection import SampleLayout, SampleOptions, field_of, sample_read
from npystream.io.reading._storage_kinds import is_chunked
from npystream.io.storage._listing import Paths
from npystream.io.storage._store import Store, StoredFile
from npystream.io.storage._stores import Opened
from npystream.io.storage._ways import Ways
from npystream.io.storage._where import Where

_SAMPLED_BYTES = 4096


@dataclass(frozen=True)
class StoredSpec(Spec):
    """The options of a source over files."""

    where: Where
    options: SampleOptions
    shaping: Shaping


class Alike(NamedTuple):
    """Samples that have one layout, and where they are."""

    layout: SampleLayout
    stored: StoredArray
    positions: Ints
    files: Ints
    starts: Ints
    stamps: Ints
    hop: int = 0


class RowRanges(NamedTuple):
    """Where all the samples of a column are, if one read serves them."""

    rows: RowOffsets
    stamps: Ints
    layout: SampleLayout
    read: SampleRead
    shift: int


class StoredColumn(Column):
    """The samples of one source over files."""

    typical: SampleRead
    """The first readable sample's read, by which jobs are sized."""
    example: StoredArray
    """The array that holds that sample."""
    guess: Guess | None = None
    long_headers = False
    """Whether locating a sample takes several reads of its file."""

    def __init__(self, spec: StoredSpec, context: Context) -> None:
        self.listing, self.options, self.context = spec.where.list(), spec.options, context
        self.group_key, self.where = (type(self), self.listing.key), spec.where
        self.draws = callable(self.options.region) or isinstance(self.options.region, RandomCrop)
        self._spec, self._selection = spec, spec.options.selection
        self.has_files = self.listing.has_paths
        self._sampled: dict[int, tuple[StoredArray, bytes]] = {}
        self._peers: Peers | None = None

    @abstractmethod
    def files_of(self, indices: Ints) -> Ints:
        """Return the file of each sample."""

    @abstractmethod
    def locate(self, request: Request, positions: Ints, headers: Headers) -> list[Group]:
        """Find the samples at ``positions``. Those that cannot be read fail in ``request``."""

    def revise(self, groups: list[Group], among: int) -> None:
        """Reconsider the guess, now that ``groups`` out of ``among`` samples were located."""

    def row_ranges(self) -> RowRanges | None:
        """Return where the samples are, if that is known without a look at each."""
        return None

    def paths(self, indices: Ints, epoch: int) -> list[str] | None:
        files = self.files_of(indices).tolist()
        return [self.listing.path(file) for file in files] if self.has_files else None

    def file_paths(self) -> Sequence[str]:
        return Paths(self.listing) if self.has_files else ()

    def file_numbers(self, indices: Ints, epoch: int) -> Ints:
        return self.files_of(indices) if self.has_files else super().file_numbers(indices, epoch)

    def regions(self, samples: Samples) -> list[Any] | None:
        region, (indices, epoch, keys, notes) = self.options.region, samples
        if callable(region):
            calls = np.column_stack(np.broadcast_arrays(indices, *keys)).tolist()
            return [notes.get(self, {}).get(tuple(call)) for call in calls]
        if not isinstance(region, RandomCrop):
            return None if region is None else [self.options.given_region] * len(indices)
        draws = draws_for(self.context.seed, epoch, *keys)
        return boxes_of(region, self._shapes(indices, notes), draws)

    def group(self, columns: dict[int, Any], ways: Ways) -> FileGroup:
        return FileGroup(columns, ways)

    def part(self, start: int, stop: int) -> tuple[Spec | None, int]:
        if self.draws:  # by the sample's index
            return None, start
        first, last = self.files_of(np.array([start, stop - 1])).tolist()
        skipped = first if self.row_counts is None else int(self.row_counts[:first].sum())
        where = Where(self.listing.slice(first, last + 1))
        return replace(self._spec, where=where), start - skipped

    def identity(self) -> list[bytes]:
        return [self.listing.digest()]

    def identity_v1(self) -> list[bytes]:
        stored, values = self._sample_file(self._first_file)
        return [self.listing.digest(), f"{stored.dtype.str} {stored.shape}".encode(), values]

    def first_readable(self) -> int:
        return self._first_file

    def sampled_values(self, file: int, *, sound: bool) -> list[bytes]:
        stored, values = self._sample_file(min(file, len(self.listing) - 1))
        return [f"{type_name(stored.dtype)} {stored.shape}".encode(), values]

    def headers(self, store: Store | None = None) -> Headers:
        """Return a reader of this column's headers; by default, one for opening the column."""
        shared = self.context.directories if store is None else None
        store = store or self.listing.store()
        return Headers(store, self.context.max_header, shared, long=self.long_headers)

    def draws_at(self, request: Request, which: slice | Ints) -> Draws | None:
        """Return what the random crops at some positions follow from, if there are any."""
        if not isinstance(self.options.region, RandomCrop):
            return None
        return draws_for(self.context.seed, request.epoch, *request.keys_at(which))

    def shifts(self, request: Request, which: slice | Ints, layout: SampleLayout) -> Ints | None:
        """Return the offsets of those crops, in samples of one layout."""
        draws = self.draws_at(request, which)
        return None if draws is None else self.options.shifts(layout, draws)

    def note_shapes(self, request: Request, files: Ints, shapes: Iterable[Sequence[int]]) -> None:
        """Note what files are cropped from, unless that is known already."""

    @abstractmethod
    def _shapes(self, indices: Ints, notes: Notes) -> list[Shape | None]:
        """Return the shapes that some samples were cropped from, where they are known."""

    def _shape_of(self, layout: SampleLayout) -> Shape:
        return field_of(layout, self._selection.field)[0].shape

    def _sample_file(self, file: int) -> tuple[StoredArray, bytes]:
        """Return a file's array, and its first and last values. It is read only once."""
        if file not in self._sampled:
            stored = self.example
            if file != self._first_file:
                found = self._probe(self.headers(), np.array([file]))
                if found.errors:
                    raise found.errors[0]
                stored = found.kinds[0]
            if is_chunked(stored):
                values = ends_of(self.listing, file, stored, _SAMPLED_BYTES)
            elif stored.digest is not None:
                values = stored.digest
            else:
                start, nbytes = stored.storage.offset, stored.nbytes
                if isinstance(stored.storage, Stacked):
                    nbytes //= stored.shape[0]
                size, stop = min(nbytes, _SAMPLED_BYTES), start + nbytes
                read = StoredFile(self.listing.store(), file, stop).read
                values = read(start, size) + read(stop - size, size)
            self._sampled[file] = stored, values
        return self._sampled[file]

    def _read_one(
        self,
        opened: Opened,
        stored: StoredArray,
        layout: SampleLayout,
        start: int,
        sample: tuple[int, tuple[int, int]],
    ) -> NDArray[Any]:
        """Read the sample with an index and a key, which is at ``start`` in an opened file."""
        options, schema, seed = self.options, self.schema, self.context.seed
        chosen = options.choose(layout, seed, 0, *sample) if callable(options.region) else ...
        try:
            read, shift = self._checked(layout, *options.region_of(layout, chosen))
        except Error as error:
            raise self._refusal(error, Held(opened.file.path, stored)) from None
        if isinstance(options.region, RandomCrop):
            index, repeat = sample[1]
            shift += options.shifts(layout, draws_for(seed, 0, np.array([index]), repeat)).item()
        shape = read.padded_shape
        if schema.shaping.ragged == "pad":
            fixed = zip(shape, schema.outline, strict=True)
            shape = tuple(own if length is None else length for own, length in fixed)
        out = np.empty(math.prod(shape) * read.dtype.itemsize, np.uint8)
        one = OneSample(opened, stored, read, start + shift, self.row_counts is not None)
        one.write(out, HEAP, shape, partial(getattr, schema, "fill"))
        return np.ndarray(shape, read.dtype, out)

    def _probe(self, headers: Headers, files: Ints) -> Probe:
        return headers.probe(files, self.options.format, self._selection.member)

    def _unchanged(self, stored: StoredArray, file: int, stamp: Ints) -> bool:
        """Probe a file again, and say whether its inode is all that has changed."""
        if not self.listing.local:  # an object's stamp has its ETag there
            return False
        found = self._probe(self.headers(self.listing.store()), np.array([file]))
        if found.errors or (found.stamps[0, :2] != stamp[:2]).any():
            return False
        return self._is_as_located(file, stored, found.kinds[0], found.stamps[0])

    @abstractmethod
    def _is_as_located(
        self, file: int, stored: StoredArray, found: StoredArray, stamp: Ints
    ) -> bool:
        """Say whether reads planned for ``stored`` suit what was ``found``, under a new stamp."""

    def _set_schema(self, layout: SampleLayout, stored: StoredArray, file: int, index: int) -> None:
        """Make one sample's type and shape those that all must have."""
        options, seed = self.options, self.context.seed
        self._other_files().check_first(Held(self.listing.path(file), stored))
        chosen = (
            options.choose(layout, seed, 0, index, (index, 0)) if callable(options.region) else ...
        )
        read, _ = sample_read(layout, self._selection, *options.region_of(layout, chosen))
        shaping, path = self._spec.shaping, self.listing.path(file)
        shaping.check(read.padded_shape)
        self.typical, self._first_file, self.example = read, file, stored
        if self._selection.dtype is not None:
            self._selection = self._selection._replace(dtype=read.target, settled=True)
        self.schema = Schema(read.target, read.padded_shape, path, shaping, native(read.viewed))

    def _at(self, file: int, error: Error) -> BaseException:
        """Return a copy of ``error`` that names a file."""
        error.path = self.listing.path(file)
        return copy_of(error)

    def _refusal(self, error: Error, held: Held) -> BaseException:
        """Return a new error for a sample that does not suit the options or the schema."""
        first = Held(self.schema.path, self.example)
        error = self._other_files().explain(error, held, first)
        error.path = held.path
        return error

    def _other_files(self) -> Peers:
        if self._peers is None:
            stacked = isinstance(self._selection.member, tuple)
            self._peers = Peers(
                self.listing,
                self.options,
                self.context.max_header,
                row_axis=None if self.row_counts is None else int(stacked),
                chosen=self.listing.has_paths and self._spec.where.partner_of is None,
            )
        return self._peers

    def _groups(self, request: Request, alike: Alike, *, cached: bool = False) -> list[Group]:
        """Work out the reads for samples that have one layout."""
        layout, stored, positions, files, starts, stamps, hop = alike
        unchanged = partial(self._unchanged, stored)

        def group(read: SampleRead, which: Ints | slice, shifts: Ints | int) -> Group:
            where = (positions[which], files[which], starts[which] + shifts, stamps[which])
            return Group(read, stored, *where, cached, self.row_counts is not None, unchanged, hop)

        def refusal(error: Error, file: int) -> BaseException:
            return self._refusal(error, Held(self.listing.path(file), stored))

        try:
            field_of(layout, self._selection.field)
            if not callable(self.options.region):
                read, shift = self._checked(layout, *self.options.region_of(layout))
                moved = self.shifts(request, positions, layout)
                return [group(read, slice(None), shift if moved is None else moved + shift)]
        except Error as error:
            errors = {file: refusal(error, file) for file in set(files.tolist())}
            for position, file in zip(positions.tolist(), files.tolist(), strict=True):
                request.fail(position, errors[file])
            return []
        shifts: defaultdict[SampleRead, list[tuple[int, int]]] = defaultdict(list)
        calls = np.broadcast_arrays(request.indices[positions], *request.keys_at(positions))
        noted, seed = request.notes.setdefault(self, {}), self.context.seed
        for k, (index, by, repeat) in enumerate(np.column_stack(calls).tolist()):
            try:
                chosen = self.options.choose(layout, seed, request.epoch, index, (by, repeat))
                region, noted[index, by, repeat] = self.options.region_of(layout, chosen), chosen
            except BaseException as error:  # the caller's own, which is never masked
                request.abort(int(positions[k]), error)
                continue
            try:
                read, shift = self._checked(layout, *region)
            except Error as error:
                request.fail(int(positions[k]), refusal(error, files[k]))
            else:
                shifts[read].append((k, shift))
        return [group(read, *np.array(pairs).T) for read, pairs in shifts.items()]

    def _checked(
        self, layout: SampleLayout, region: Region | None, frame: Frame | None
    ) -> tuple[SampleRead, int]:
        read, shift = sample_read(layout, self._selection, region, frame)
        self.schema.check(native(read.viewed), read.target, read.padded_shape)
        return read, shift
