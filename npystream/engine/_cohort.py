"""Columns over one listing, which are read together so that each file is opened once."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from npystream.engine._column import FileColumn, Guess
from npystream.engine._core import Settings
from npystream.engine._finish import Part
from npystream.engine._gather import Gather
from npystream.engine._plan import PIECE_FILES, Piece, Plan, piece_length
from npystream.engine._request import Group, Request
from npystream.io._access import Access, Ints
from npystream.io._descriptors import spare_descriptors
from npystream.memory._pool import Bytes, Pool

_CACHED_GATHERS = 256
_MOST_HELD = 16
_ROW_BYTES = 128
"""About what a row of a read table costs while the table is being built."""


class Cohort:
    """Fills pieces from files. Its methods run on many workers at once."""

    def __init__(self, columns: dict[int, FileColumn], settings: Settings) -> None:
        self.columns = columns
        self._listing = next(iter(columns.values())).listing
        self._max_header = settings.max_header
        self._archived = any(column.archived for column in columns.values())
        self._held = min(max(spare_descriptors() // settings.threads, 1), _MOST_HELD)
        self._gathers: dict[object, Gather] = {}
        recipes = [column.typical for column in columns.values()]
        self.sample_bytes = sum(max(r.nbytes, r.raw_nbytes) for r in recipes)
        self.scratch_bytes = sum(r.raw_nbytes for r in recipes if not r.plain)
        marks = [mark for c in columns.values() if c.guess for _, mark in c.guess.stored.marks]
        table = sum(map(len, marks)) + _ROW_BYTES * (len(marks) + sum(len(r.runs) for r in recipes))
        self.piece_length = piece_length(max(self.sample_bytes, table), PIECE_FILES)

    def survey(self, request: Request) -> int:
        """Probe every sample of ``request`` ahead of planning. Return the bytes read."""
        access, count = self._access(), len(request.indices)
        for number, column in self.columns.items():
            request.located[number] = column.locate(request, np.arange(count), access)
        return access.bytes_read

    def fill(
        self, request: Request, plan: Plan, piece: Piece, windows: list[Bytes], scratch: Pool
    ) -> int:
        """Read a piece into one window per column. Return the bytes read."""
        access = self._access()

        def read(groups: list[list[Group]]) -> None:
            if parts := _parts(groups, plan, piece):
                gather = Gather(parts, len(windows))
                if gather.scratch_size:  # the first file may not have shown the need
                    self.scratch_bytes = max(self.scratch_bytes, self.sample_bytes)
                gather.run(request, access, gather.files, windows, scratch)

        if piece.ranges[0][0] in request.located:
            read([_within(request, plan, piece, number) for number in self.columns])
            return access.bytes_read
        unknown = self._read_on_guess(request, access, plan, piece, windows, scratch)
        if unknown is None:
            return access.bytes_read
        # An archive takes several reads to find its members, so it is held open meanwhile.
        step = self._held if self._archived else len(unknown)
        probed = []
        for first in range(0, len(unknown), step):
            positions = unknown[first : first + step]
            with access.holding(request.indices[positions]) if self._archived else nullcontext():
                probed.append([c.locate(request, positions, access) for c in self.columns.values()])
                read(probed[-1])
        for k, column in enumerate(self.columns.values()):
            column.revise([g for groups in probed for g in groups[k]], piece.last - piece.first)
        return access.bytes_read

    def _access(self) -> Access:
        return Access(self._listing, max_header=self._max_header)

    def _read_on_guess(
        self,
        request: Request,
        access: Access,
        plan: Plan,
        piece: Piece,
        windows: list[Bytes],
        scratch: Pool,
    ) -> Ints | None:
        """Read the piece as the columns guess. Return the positions still to be read, if any."""
        guesses = [column.guess for column in self.columns.values()]
        if None in guesses:
            return np.arange(piece.first, piece.last)
        key = (piece, *guesses)
        gather = self._gathers.get(key)
        if gather is None:
            positions = np.arange(piece.first, piece.last)
            groups = [[_guessed(guess, positions)] for guess in guesses if guess]
            gather = Gather(_parts(groups, plan, piece), len(windows))
            if len(self._gathers) >= _CACHED_GATHERS:
                self._gathers.clear()
            self._gathers[key] = gather
        files = request.indices[piece.first : piece.last]
        doubts = gather.run(request, access, files, windows, scratch)
        return np.array(sorted(doubts)) if doubts else None


def _guessed(guess: Guess, positions: Ints) -> Group:
    # Positions stand in for the files, which differ from job to job.
    starts = np.full(len(positions), guess.stored.start)
    return Group(guess.recipe, guess.stored, positions, positions, starts)


def _within(request: Request, plan: Plan, piece: Piece, column: int) -> list[Group]:
    groups = (group.between(piece.first, piece.last) for group in request.located[column])
    if not piece.partial:
        return list(filter(None, groups))
    origin = int(plan.placements[column].starts[piece.first])
    _, start, stop = piece.ranges[0]
    return [replace(g, recipe=g.recipe.part(start - origin, stop - origin)) for g in groups if g]


def _parts(groups: Sequence[Sequence[Group]], plan: Plan, piece: Piece) -> list[Part]:
    parts = []
    for window, (column, start, _) in enumerate(piece.ranges):
        starts = plan.placements[column].starts
        for group in groups[window]:
            places = np.zeros(1, np.int64) if piece.partial else starts[group.positions] - start
            parts.append(Part(group, window, places))
    return parts
