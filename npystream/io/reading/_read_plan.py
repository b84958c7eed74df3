"""A read table over one listing, with its checks and its finishing steps."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from npystream._trace import traced
from npystream._typing import Bytes, Ints
from npystream.io.reading._finish import Finisher, FinishStep, Part, step_for
from npystream.io.reading._request import Group, Request, Scratch
from npystream.io.reading._storage_kinds import in_file, is_chunked
from npystream.io.storage._store import NeedsHost, Store, changed
from npystream.io.storage._table import FILE, LENGTH, OFFSET, Buffer, Outcome, table_rows

_CRC_BYTES = 4
_NOTHING_READ = Outcome(0, 0, np.empty(0, np.int64), None)


class ReadPlan:
    """The reads for some parts, in file order, so that each file is opened once.

    Its buffers are the ``outputs``, then the signatures' marks, the checksums and the scratch
    block. A plan holds no payload and does not change, so one for guessed groups serves many jobs.
    """

    def __init__(self, parts: Sequence[Part], outputs: int) -> None:
        self._parts = parts
        self._outputs = outputs
        self._guessed = parts[0].group.stamps is None
        self._stat = not self._guessed or any(_needs_size(part.group) for part in parts)
        self._steps: list[FinishStep] = []
        self._padded = [(part.buffer, part.padding) for part in parts if part.padding]
        self._marks = b""
        self._marked: list[tuple[int, int, Ints]] = []
        self._checksums = 0
        self.scratch_size = 0
        tables = [table for part in parts for table in self._tables(part)]
        rows = np.concatenate([rows for rows, _ in tables])
        order = _file_order(rows)
        self._rows = rows.take(order, axis=0)
        self._owners = np.concatenate([owners for _, owners in tables])[order]
        files = self._rows[:, FILE]
        opens = np.ones(len(files), bool)
        opens[1:] = files[1:] != files[:-1]
        self.files: Ints = files[opens]
        """The distinct values of the groups' ``files``, ascending."""
        self._rows[:, FILE] = opens.cumsum() - 1
        if chunked := [part.group.files for part in parts if is_chunked(part.group.stored)]:
            read, self.files = self.files, np.unique(np.concatenate([self.files, *chunked]))
            self._rows[:, FILE] = self.files.searchsorted(read)[self._rows[:, FILE]]

    @property
    def footprint(self) -> int:
        """About how many bytes of memory the plan takes."""
        return 2 * self._rows.nbytes + len(self._marks)

    def run(
        self, request: Request, store: Store, files: Ints, outputs: list[Bytes], scratch: Scratch
    ) -> set[int]:
        """Read into ``outputs`` from ``files``, which stand for :attr:`files` one by one.

        Failures go to ``request``. Return the positions for which a guess was wrong; their places
        hold garbage. With a store that reads to the device, this may raise :class:`NeedsHost`.
        """
        if (self._steps or self._padded) and not store.on_host:
            raise NeedsHost
        for buffer, padding in self._padded:
            padding.write(outputs[buffer])
        marks, checksums = bytearray(len(self._marks)), bytearray(self._checksums * _CRC_BYTES)
        buffers: list[Buffer] = [*outputs, marks, checksums]
        if self.scratch_size:
            buffers.append(np.asarray(scratch.acquire(self.scratch_size)))
        outcome, unproven = _NOTHING_READ, set[int]()
        if len(self._rows):
            outcome = store.read(files, self._rows, buffers, stat=self._stat)
            unproven = self._prove(request, store, files, outcome, marks)
        if not (unproven or self._steps):
            return unproven

        def file_of(key: int) -> tuple[int, Ints | None]:
            k = self.files.searchsorted(key)
            return int(files[k]), None if outcome.stamps is None else outcome.stamps[k]

        if unproven and not self._guessed:
            # A piece may have very many rows of one file, so they share its error.
            error_of = cache(lambda key: changed(store.path(file_of(key)[0])))
            for group, *_ in self._parts:
                for position, key in np.column_stack((group.positions, group.files)).tolist():
                    if position in unproven:
                        request.fail(position, error_of(key))
        naming = file_of, lambda keys: files[self.files.searchsorted(keys)]
        finisher = Finisher(request, store, *naming, buffers, checksums, scratch, unproven)
        for step in self._steps:
            finisher.run(step)
        return {position for position in unproven if not request.has_failed(position)}

    @traced("parse")
    def _prove(
        self, request: Request, store: Store, files: Ints, outcome: Outcome, marks: bytearray
    ) -> set[int]:
        """Return the positions whose reads failed, or whose files are not what was thought."""
        unproven = self._shortfalls(request, store, files, outcome) if outcome.incomplete else set()
        if marks != self._marks:
            unproven |= self._mismatches(marks)
        if self._stat:
            unproven |= self._changes(outcome)
        return unproven

    def _tables(self, part: Part) -> list[tuple[Ints, Ints]]:
        """Return the rows for a part, each table with the positions that own its rows."""
        group, buffer, places, *_ = part
        read, count, tables = group.read, len(places), []
        if self._guessed and group.stored.signature:
            for offset, expected in group.stored.signature.marks:
                at = len(self._marks) + np.arange(count) * len(expected)
                rows = table_rows(group.files, offset, len(expected), self._outputs, at)
                tables.append((rows, group.positions))
                self._marked.append((len(self._marks), len(expected), group.positions))
                self._marks += expected * count
        step = step_for(part, self._outputs + 2, self.scratch_size, self._checksums)
        if step is not None:
            self._steps.append(step)
            buffer, places = step.buffer, step.places
            if buffer != part.buffer:
                self.scratch_size += -(-count * read.raw_nbytes // 64) * 64
        for checksum in group.checksums:
            at = (self._checksums + np.arange(count)) * _CRC_BYTES
            rows = table_rows(group.files, checksum.offset, _CRC_BYTES, self._outputs + 1, at)
            tables.append((rows, group.positions))
            self._checksums += count
        if is_chunked(group.stored):  # its reads check the stamps themselves
            return [(table_rows(0, 0, 0, 0, places[:0]), places[:0])]
        if group.indirect:  # nothing to read here, but the file gets its stamp
            return [*tables, (table_rows(group.files, 0, 0, buffer, places), group.positions)]
        runs = len(read.runs)
        rows = table_rows(
            group.files.repeat(runs),
            in_file(group.stored, (group.starts[:, None] + read.runs).reshape(-1)),
            read.run_length,
            buffer,
            (places[:, None] + np.arange(runs) * read.run_length).reshape(-1),
        )
        return [*tables, (rows, group.positions.repeat(runs))]

    def _shortfalls(
        self, request: Request, store: Store, files: Ints, outcome: Outcome
    ) -> set[int]:
        short = np.flatnonzero(outcome.got != self._rows[:, LENGTH])
        failed = short[outcome.got[short] < 0]
        error_of = cache(store.failure)
        for row in failed[np.unique(self._owners[failed], return_index=True)[1]].tolist():
            error = error_of(int(files[self._rows[row, FILE]]), int(outcome.got[row]))
            request.fail(int(self._owners[row]), error)
        return set(self._owners[short].tolist())

    def _mismatches(self, marks: bytearray) -> set[int]:
        differs = np.frombuffer(marks, np.uint8) != np.frombuffer(self._marks, np.uint8)
        unproven = set()
        for start, length, positions in self._marked:
            wrong = differs[start : start + length * len(positions)].reshape(-1, length)
            unproven.update(positions[wrong.any(axis=1)].tolist())
        return unproven

    def _changes(self, outcome: Outcome) -> set[int]:
        assert outcome.stamps is not None
        unproven = set()
        for group, *_ in self._parts:
            if is_chunked(group.stored):
                continue
            stamps = outcome.stamps.take(self.files.searchsorted(group.files), 0)
            if group.stamps is not None:
                if stamps.tobytes() == group.stamps.tobytes():
                    continue
                wrong = _changed(group, group.stamps, stamps)
            else:
                assert group.stored.signature is not None
                _, size, exact = group.stored.signature
                wrong = stamps[:, 0] != size if exact else stamps[:, 0] < size
            unproven.update(group.positions[wrong].tolist())
        return unproven


def _changed(group: Group, before: Ints, after: Ints) -> NDArray[np.bool_]:
    differs = before != after
    wrong: NDArray[np.bool_] = differs[:, :2].any(axis=1)
    doubtful = np.flatnonzero(differs[:, 2] & ~wrong)
    files, firsts, which = np.unique(group.files[doubtful], return_index=True, return_inverse=True)
    ask = group.unchanged
    same = [
        bool(ask and ask(*pair))
        for pair in zip(files.tolist(), before[doubtful[firsts]], strict=True)
    ]
    wrong[doubtful] = ~np.array(same, bool)[which]
    return wrong


def _needs_size(group: Group) -> bool:
    """Say whether marks and complete reads are too little to prove a guessed file."""
    signature = group.stored.signature
    return signature is None or signature.exact or not group.read.covers(group.stored.nbytes)


def _file_order(rows: Ints) -> Ints:
    files, offsets = rows[:, FILE], rows[:, OFFSET]
    span = int(offsets.max(initial=0)) + 1
    if (int(files.max(initial=0)) + 1) * span >> 63:
        return np.lexsort((offsets, files))
    return (files * span + offsets).argsort()  # several times as fast
