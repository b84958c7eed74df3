"""One read table over one listing: built from groups, run, proved and finished."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npystream.engine._request import Group, Request
from npystream.io._access import Access, Buffer, Ints
from npystream.io._probe import changed
from npystream.io._table import BUFFER, DEST, FILE, LENGTH, OFFSET, Outcome
from npystream.memory._pool import Bytes, Pool


class Part(NamedTuple):
    """A group, and where its samples go."""

    group: Group
    window: int
    places: Ints
    """Each sample's offset in the window."""


class _Chore(NamedTuple):
    """A part that needs work after its reads."""

    part: Part
    raw: int | None
    """Where in the scratch block it is read to; ``None`` if it is read to its place."""
    packed: bool
    """Whether its places are back to back."""


class Gather:
    """The reads for some parts, in file order, so that each file is opened once.

    A gather holds no memory and does not change, so one for guessed groups serves many jobs.
    """

    def __init__(self, parts: Sequence[Part], windows: int) -> None:
        self._guessed = parts[0].group.stamps is None
        self._chores: list[_Chore] = []
        self.scratch_size = 0
        self._parts = parts
        tables, owners, marks, marked = [], [], [], []
        marks_size = 0
        for part in parts:
            group, count = part.group, len(part.places)
            for offset, expected in group.marks:
                places = marks_size + np.arange(count) * len(expected)
                tables.append(_rows(group.files, offset, len(expected), windows, places))
                owners.append(group.positions)
                marks.append(expected * count)
                marked.append((marks_size, len(expected), group.positions))
                marks_size += len(expected) * count
            tables.append(self._payload_rows(part, scratch=windows + 1))
            owners.append(group.positions.repeat(len(group.recipe.runs)))
        self._marks, self._marked = b"".join(marks), marked
        rows = np.concatenate(tables)
        order = np.lexsort((rows[:, OFFSET], rows[:, FILE]))
        self._rows, self._owners = rows[order], np.concatenate(owners)[order]
        files = self._rows[:, FILE]
        opens = np.concatenate(([True], files[1:] != files[:-1]))
        self.files: Ints = files[opens]
        """The distinct values of the groups' ``files``, ascending."""
        self._rows[:, FILE] = opens.cumsum() - 1

    def run(
        self, request: Request, access: Access, files: Ints, windows: list[Bytes], scratch: Pool
    ) -> set[int]:
        """Fill the windows from ``files``, which stand for :attr:`files` one by one.

        Failures go to ``request``. Return the positions for which a guess was wrong; their places
        hold garbage.
        """
        marks = bytearray(len(self._marks))
        buffers: list[Buffer] = [*windows, marks]
        spare = None
        if self.scratch_size:
            spare = np.asarray(scratch.acquire(self.scratch_size))
            buffers.append(spare)
        outcome = access.read(files, self._rows, buffers, stat=not self._guessed)
        doubts = self._shortfalls(request, access, files, outcome) if outcome.incomplete else set()
        if marks != self._marks:
            doubts |= self._mismatches(marks)
        if not self._guessed:
            doubts |= self._changes(outcome)
            for position in doubts:
                file = files[self._rows[self._owners == position, FILE][0]]
                request.fail(position, changed(access.listing.path(file)))
        for chore in self._chores:
            _finish(chore, windows[chore.part.window], spare, scratch)
        return doubts and doubts - request.errors.keys()

    def _payload_rows(self, part: Part, *, scratch: int) -> Ints:
        group, buffer, places = part
        recipe, count = group.recipe, len(places)
        if not recipe.plain and recipe.nbytes:
            packed = int(places[-1] - places[0]) == (count - 1) * recipe.nbytes
            raw = None if packed and recipe.in_place else self.scratch_size
            self._chores.append(_Chore(part, raw, packed))
            if raw is not None:
                buffer, places = scratch, raw + np.arange(count) * recipe.raw_nbytes
                self.scratch_size += -(-count * recipe.raw_nbytes // 64) * 64
        return _rows(
            group.files.repeat(len(recipe.runs)),
            (group.starts[:, None] + recipe.runs).reshape(-1),
            recipe.run_length,
            buffer,
            (places[:, None] + np.arange(len(recipe.runs)) * recipe.run_length).reshape(-1),
        )

    def _shortfalls(
        self, request: Request, access: Access, files: Ints, outcome: Outcome
    ) -> set[int]:
        short = np.flatnonzero(outcome.got != self._rows[:, LENGTH])
        failed = short[outcome.got[short] < 0]
        for row in failed[np.unique(self._owners[failed], return_index=True)[1]].tolist():
            error = access.failure(files[self._rows[row, FILE]], int(outcome.got[row]))
            request.fail(int(self._owners[row]), error)
        return set(self._owners[short].tolist())

    def _mismatches(self, marks: bytearray) -> set[int]:
        differs = np.frombuffer(marks, np.uint8) != np.frombuffer(self._marks, np.uint8)
        doubts = set()
        for start, length, positions in self._marked:
            wrong = differs[start : start + length * len(positions)].reshape(-1, length)
            doubts.update(positions[wrong.any(axis=1)].tolist())
        return doubts

    def _changes(self, outcome: Outcome) -> set[int]:
        assert outcome.stamps is not None
        doubts = set()
        for group, _, _ in self._parts:
            differs = outcome.stamps[self.files.searchsorted(group.files)] != group.stamps
            if differs.any():
                doubts.update(group.positions[differs.any(axis=1)].tolist())
        return doubts


def _rows(files: Ints, offsets: Ints | int, length: int, buffer: int, places: Ints) -> Ints:
    rows = np.empty((len(files), 5), np.int64)
    rows[:, FILE] = files
    rows[:, OFFSET] = offsets
    rows[:, LENGTH] = length
    rows[:, BUFFER] = buffer
    rows[:, DEST] = places
    return rows


def _finish(chore: _Chore, window: Bytes, spare: Bytes | None, scratch: Pool) -> None:
    recipe, places = chore.part.group.recipe, chore.part.places
    count, first = len(places), int(places[0])
    size = count * recipe.nbytes
    raw = out = window[first : first + size]
    if chore.raw is not None:
        assert spare is not None
        raw = spare[chore.raw : chore.raw + count * recipe.raw_nbytes]
    if not chore.packed:
        out = raw if recipe.in_place else np.asarray(scratch.acquire(size))[:size]
    recipe.finish(raw, out, count)
    if not chore.packed:
        everywhere = (len(window) - recipe.nbytes + 1, recipe.nbytes)
        np.ndarray(everywhere, np.uint8, window, strides=(1, 1))[places] = out.reshape(count, -1)
