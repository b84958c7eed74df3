"""Columns over one listing, which are read together so that each file is opened once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from npystream._memo import Memo
from npystream._typing import Bytes, Ints, Shape
from npystream.datasets._column import ColumnGroup
from npystream.datasets._native_reader import NativeReader
from npystream.io.formats._format import StoredArray
from npystream.io.reading._batch_layout import (
    LARGE_SAMPLE,
    PIECE_BYTES,
    PIECE_ROWS,
    PLANNED_ROWS,
    JobLayout,
    Piece,
    piece_length,
    subdivide,
)
from npystream.io.reading._chunk_read import check_chunks, working_bytes
from npystream.io.reading._finish import Part, part_for
from npystream.io.reading._native_plan import SAMPLE_BYTES, Proof
from npystream.io.reading._read_plan import ReadPlan
from npystream.io.reading._request import Group, Located, Request, Task
from npystream.io.reading._runs import ROW_BYTES
from npystream.io.reading._sample_read import SampleRead
from npystream.io.reading._selection import SampleLayout
from npystream.io.reading._storage_kinds import file_range, is_chunked, is_encoded, proof_of
from npystream.io.storage._descriptors import KeptFiles
from npystream.io.storage._store import Store, changed
from npystream.io.storage._table import new_mappings
from npystream.io.storage._ways import Ways

if TYPE_CHECKING:
    from npystream.datasets._stored_column import StoredColumn

_PLAN_BYTES = 64 << 20
_DECODED_PIECE = 4 << 20
_SAMPLED_ROWS = 1024

Groups = list[list[Group]]
"""Each column's groups."""


@dataclass(frozen=True, eq=False)
class Guess:
    """How the next files probably hold their arrays."""

    read: SampleRead
    stored: StoredArray
    layout: SampleLayout
    start: int

    @cached_property
    def proof(self) -> Proof | None:
        """What shows the extension that a file is as guessed, if anything does."""
        return proof_of(self.stored, self.read)

    def group(self, positions: Ints, shifts: Ints | None) -> Group:
        """Positions stand in for the files, which differ from job to job."""
        starts = np.full(len(positions), self.start) if shifts is None else self.start + shifts
        return Group(self.read, self.stored, positions, positions, starts)


class FileGroup(ColumnGroup):
    """Writes pieces from files."""

    def __init__(self, columns: dict[int, "StoredColumn"], ways: Ways) -> None:
        self._columns, self._ways = columns, ways
        self._first = first = next(iter(columns.values()))
        self._listing, self._rows = first.listing, first.row_counts is not None
        self._limits = self._listing.store(ways)
        self._long_headers = any(column.long_headers for column in columns.values())
        self._plans: Memo[object, ReadPlan] = Memo(_PLAN_BYTES)
        reads = [column.typical for column in columns.values()]
        self.sample_bytes = sum(
            max(c.schema.nbytes, c.typical.raw_nbytes) for c in columns.values()
        )
        self.scratch_bytes = sum(read.scratch_bytes for read in reads)
        self.stages = all(read.plain and read.run_length and not read.sections for read in reads)
        signatures = [c.guess.stored.signature for c in columns.values() if c.guess]
        marks = [mark for signature in filter(None, signatures) for _, mark in signature.marks]
        self._ranges = len(marks) + sum(len(read.runs) for read in reads)
        table = sum(map(len, marks)) + ROW_BYTES * self._ranges
        self._weight = max(self.sample_bytes, self.scratch_bytes, table)
        self._working_bytes = sum(read.working_bytes for read in reads)
        ragged = {column.schema.shaping.ragged for column in columns.values()} - {"error"}
        self._divides = len(columns) == 1 and self.sample_bytes > LARGE_SAMPLE and not ragged
        self.prepares = self.surveys = bool(ragged) or self._divides
        self.stages &= "pad" not in ragged
        self._readers: list[NativeReader] = []
        if self._limits.runs_plans and not (ways.kvikio or self._divides):
            readers = [NativeReader(column) for column in columns.values()]
            planned_rows = all(reader.rows for reader in readers) and not ragged
            self._readers = (
                readers if planned_rows or (len(readers) == 1 and not self._rows) else []
            )
        self.most_samples, self._least_piece = self._limits.most_files, PIECE_BYTES
        chunked = [c.example for c in columns.values() if is_chunked(c.example)]
        self._chunk_bytes = max((working_bytes(each, ways) for each in chunked), default=0)
        for column in columns.values():
            # Otherwise such a batch would be refused first, and without its file's name.
            if is_chunked(column.example) and column.schema.nbytes > ways.chunk_bytes:
                check_chunks(column.example, ways, column.schema.path)
        self._decodes = not self._rows and any(is_encoded(c.example) for c in columns.values())
        if self._rows:
            self.most_samples = PLANNED_ROWS if self._readers else PIECE_ROWS
            # Rows come at the speed of memory, or need a new table for every piece.
            self._least_piece *= 2 if self.sample_bytes < PIECE_BYTES // 8 else 1
        if self._rows and self._readers:
            self._weight = self.sample_bytes = sum(c.schema.nbytes for c in columns.values())
            self.scratch_bytes, self._working_bytes = SAMPLE_BYTES, 0
        # Only a part of each file is wanted, and mappings last from pass to pass.
        in_part = self._rows or any(
            not c.typical.covers(c.example.nbytes) for c in columns.values()
        )
        in_part = in_part and len(chunked) < len(columns)
        maps = in_part and self._listing.local and ways.mmap is not False and not ways.direct
        self._mappings = new_mappings(len(self._listing)) if maps else None

    def piece_length(self, piece_bytes: int) -> int:
        if self.surveys and not self._divides:  # such samples are cut by their real sizes
            return self.most_samples
        # Decoding is so slow that a long piece would leave the other workers idle at the end.
        size = _DECODED_PIECE if self._decodes else max(piece_bytes, self._least_piece)
        return piece_length(self._weight, self.most_samples, size)

    def reply_bytes(self, samples: int) -> int:
        fetched = max(self.sample_bytes, self.scratch_bytes)  # a section is longer than its items
        return (
            self._limits.reply_bytes(samples * self._ranges, samples * fetched) + self._chunk_bytes
        )

    def release(self) -> None:
        self._mappings = None

    def prepare(self, request: Request) -> int:
        store, count, varied = self._store(request), len(request.indices), None
        unknown = np.arange(count)
        if self._readers and self._readers[0].varies:
            varied, unknown = self._readers[0].locate(request, unknown, store)
        found = list(self._locate(request, unknown, store))
        for k, number in enumerate(self._columns):
            groups = [group for some in found for group in some[k]]
            request.located[number] = Located(groups, count, varied)
        return store.bytes_read

    def divide(self, request: Request, piece: Piece, piece_bytes: int) -> list[Piece]:
        if self._divides:
            for group in request.located[piece.ranges[0][0]].between(piece.first, piece.last):
                if unit := group.unit:
                    return subdivide(piece, unit, piece_bytes)
        return [piece]

    def write(self, task: Task, outputs: list[Bytes]) -> int:
        request, layout, piece, scratch, stage = task
        host = self._store(request)
        store, count = host if stage is None else host.staged(stage), piece.last - piece.first
        # Samples may need far more scratch than the first, by which the piece was sized.
        most = max(count * self._working_bytes, LARGE_SAMPLE)

        def read(found: Groups) -> None:
            for groups in _within(found, most):
                if parts := self._parts(groups, layout, piece):
                    store.prefetch(_encoded_ranges(parts))
                    plan = ReadPlan(parts, len(outputs))
                    if plan.scratch_size:  # the first file may not have shown the need
                        self.scratch_bytes = max(self.scratch_bytes, self.sample_bytes)
                    plan.run(request, store, plan.files, outputs, scratch)

        if self.surveys:
            self._write_surveyed(task, host, outputs, read)
            return host.bytes_read
        unknown = self._write_alike(task, host, outputs) if self._readers else None
        # The extension does not try short runs that lie close together in files that are unmapped.
        if unknown is None or (len(unknown) == count and not host.bytes_read):
            unknown = np.arange(piece.first, piece.last)
            if (plan := self._guessed_plan(task, most)) is not None:
                files = request.indices[piece.first : piece.last]
                unknown = np.array(
                    sorted(plan.run(request, store, files, outputs, scratch)), np.int64
                )
        if len(unknown) and self._readers and self._readers[0].varies:
            varied, others = self._readers[0].locate(request, unknown, host)
            # Like files are left to be probed, so that they become the guess.
            if len(varied.positions) and np.ptp(varied.stamps[:, 0]):
                self._first.guess = None if 2 * len(unknown) > count else self._first.guess
                left = self._readers[0].write_varied(task, host, outputs[0], varied)
                unknown = np.union1d(others, left)
        if len(unknown):
            located = []
            for groups in self._locate(request, unknown, host):
                read(groups)
                located.append(groups)
            for k, column in enumerate(self._columns.values()):
                column.revise([group for groups in located for group in groups[k]], count)
        return host.bytes_read

    def _write_alike(self, task: Task, store: Store, outputs: list[Bytes]) -> Ints | None:
        """Return the positions that the extension left, or ``None`` if it could try none."""
        request, piece = task.request, task.piece
        if self._rows and not (kept := request.kept[self]).full:
            some = slice(piece.first, piece.last, -(-(piece.last - piece.first) // _SAMPLED_ROWS))
            kept.descriptors(self._first.files_of(request.indices[some]))
        unknown = None
        for k, reader in enumerate(self._readers):
            if (left := reader.write_alike(task, store, k, outputs[k])) is None:
                return None
            unknown = left if unknown is None or not len(unknown) else np.union1d(unknown, left)
        return unknown

    def _write_surveyed(
        self, task: Task, store: Store, outputs: list[Bytes], read: Callable[[Groups], None]
    ) -> None:
        request, layout, piece, *_ = task
        located = request.located[piece.ranges[0][0]]
        if (varied := located.varied) is not None:
            some = slice(*varied.positions.searchsorted((piece.first, piece.last)).tolist())
            whole = some.stop - some.start == len(varied.positions)
            left = self._readers[0].write_varied(
                task, store, outputs[0], varied if whole else varied.part(some)
            )
            for (groups,) in self._locate(request, left, store):
                read([_as_surveyed(groups, task, store)])
            if not located.groups:
                return
        for positions in self._holding(request, np.arange(piece.first, piece.last), store):
            few = piece._replace(first=int(positions[0]), last=int(positions[-1]) + 1)
            read([_surveyed(request, layout, few, number) for number in self._columns])

    def _store(self, request: Request) -> Store:
        # Rows come back to their files all pass long; a surveyed file, within its job.
        kept = None
        if self._rows or (self.surveys and self._long_headers):
            table = request.kept if self._rows else request.surveyed
            kept = table.get(self) or table.setdefault(self, KeptFiles(self._listing))
        store = self._listing.store(self._ways, kept)
        store.mappings = self._mappings
        return store

    def _parts(self, groups: Groups, layout: JobLayout, piece: Piece) -> list[Part]:
        parts = []
        for output, (number, start, _) in enumerate(piece.ranges):
            placement, schema = layout.placements[number], self._columns[number].schema
            for whole in groups[output]:
                for group, box in _by_box(whole, placement.boxes):
                    slots = (placement.starts[group.positions] - start) * (not piece.partial)
                    parts.append(
                        part_for(group, output, slots, box, partial(getattr, schema, "fill"))
                    )
        return parts

    def _locate(self, request: Request, positions: Ints, store: Store) -> Iterator[Groups]:
        """Yield the groups of a few files at a time, which are held open meanwhile."""
        columns, headers = self._columns.values(), self._first.headers(store)
        for some in self._holding(request, positions, store):
            if self._long_headers:
                wanted = [(c.options.format, c.options.selection.member) for c in columns]
                headers.prefetch(request.indices[some], wanted)
            yield [column.locate(request, some, headers) for column in columns]

    def _holding(self, request: Request, positions: Ints, store: Store) -> Iterator[Ints]:
        """Yield the positions of a few open files at a time; with short headers, all at once."""
        holds = self._long_headers
        step = store.most_held(self._first.context.threads) if holds else len(positions) or 1
        for first in range(0, len(positions), step):
            some = positions[first : first + step]
            with store.holding(request.indices[some]) if holds else nullcontext():
                yield some

    def _guessed_plan(self, task: Task, most: int) -> ReadPlan | None:
        """Return the plan for the piece as the columns guess it, if they all do."""
        request, layout, piece, *_ = task
        guesses = [guess for column in self._columns.values() if (guess := column.guess)]
        if len(guesses) < len(self._columns):
            return None
        key = (piece, *guesses)
        if (plan := self._plans.get(key) if layout.recurs else None) is None:
            positions = np.arange(piece.first, piece.last)
            shifts = [
                column.shifts(request, positions, SampleLayout.of(guess.stored))
                for column, guess in zip(self._columns.values(), guesses, strict=True)
            ]
            groups = [[g.group(positions, moved)] for g, moved in zip(guesses, shifts, strict=True)]
            if _working_bytes(groups) > most:
                return None
            plan = ReadPlan(self._parts(groups, layout, piece), len(groups))
            if layout.recurs and all(moved is None for moved in shifts):  # crops never recur
                self._plans.put(key, plan, plan.footprint)
        return plan


def _working_bytes(groups: Groups) -> int:
    return sum(len(g.positions) * g.read.working_bytes for column in groups for g in column)


def _within(groups: Groups, most: int) -> Iterator[Groups]:
    """Halve the samples until each part needs at most ``most`` bytes, or is one sample."""
    if _working_bytes(groups) > most:
        ends = [int(g.positions[end]) for column in groups for g in column for end in (0, -1)]
        if (first := min(ends)) + 1 < (last := max(ends) + 1):
            for half in ((first, (first + last) // 2), ((first + last) // 2, last)):
                parts = [[part for g in column if (part := g.between(*half))] for column in groups]
                yield from _within(parts, most)
            return
    yield groups


def _encoded_ranges(parts: Sequence[Part]) -> Iterator[tuple[int, int, int]]:
    """Yield the ranges that are about to be decoded, one after another."""
    for group, *_ in parts:
        if is_encoded(group.stored) and not group.cached:
            start, length = file_range(group.stored)
            yield from ((file, start, start + length) for file in group.files.tolist())


def _surveyed(request: Request, layout: JobLayout, piece: Piece, column: int) -> list[Group]:
    groups = request.located[column].between(piece.first, piece.last)
    if not piece.partial:
        return list(groups)
    origin = int(layout.placements[column].starts[piece.first])
    _, start, stop = piece.ranges[0]
    return [replace(group, read=group.read.part(start - origin, stop - origin)) for group in groups]


def _as_surveyed(groups: list[Group], task: Task, store: Store) -> list[Group]:
    """Keep the samples, located for a second time, that still have the shapes of their slots."""
    shapes, kept = task.layout.placements[task.piece.ranges[0][0]].shapes, []
    assert shapes is not None
    for group in groups:
        same = (shapes[group.positions] == group.read.padded_shape).all(axis=1)
        for k in np.flatnonzero(~same).tolist():
            task.request.fail(int(group.positions[k]), changed(store.path(group.files[k])))
        kept += [group.part(np.flatnonzero(same))] if same.any() else []
    return kept


def _by_box(group: Group, boxes: Ints | None) -> list[tuple[Group, Shape | None]]:
    """Split a group by the shape that its samples are padded to."""
    if boxes is None:
        return [(group, None)]
    own = boxes[group.positions]
    edges = (np.flatnonzero((own[1:] != own[:-1]).any(axis=1)) + 1).tolist()
    return [
        (group.part(slice(*ends)) if len(edges) else group, tuple(own[ends[0]].tolist()))
        for ends in pairwise([0, *edges, len(own)])
    ]
