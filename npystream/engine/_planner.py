"""A reader's columns, as jobs see them."""

import math
from collections.abc import Sequence

from npystream.engine._budget import Cost
from npystream.engine._cohort import Cohort
from npystream.engine._column import FileColumn
from npystream.engine._core import Settings
from npystream.engine._plan import LARGE_SAMPLE, Piece, Plan, aligned, cut, place, subdivide
from npystream.engine._request import Request
from npystream.memory._batch import Batch, Origin, lend_batches
from npystream.memory._pool import Lease, block_size


class Planner:
    """Sizes, lays out and wraps the jobs of one reader."""

    def __init__(self, columns: Sequence[FileColumn], batch_size: int, settings: Settings) -> None:
        self.columns = columns
        self.batch_size = batch_size
        self.cohorts = [Cohort(dict(enumerate(columns)), settings)]
        self._plans: dict[int, Plan] = {}
        self._kept: dict[int, int] = {}
        self._large = [
            number
            for number, cohort in enumerate(self.cohorts)
            if len(cohort.columns) == 1 and cohort.sample_bytes > LARGE_SAMPLE
        ]

    @property
    def batches_per_job(self) -> int:
        """Small batches are read together, since a job has a fixed cost in Python."""
        return max(min(cohort.piece_length for cohort in self.cohorts) // self.batch_size, 1)

    def pieces(self, samples: int) -> int:
        """Estimate how many pieces a job has."""
        return sum(math.ceil(samples / cohort.piece_length) for cohort in self.cohorts)

    def cost(self, samples: int, *, staged: bool, threads: int) -> Cost:
        """Return the memory that a job of ``samples`` needs."""
        kept = self._kept.get(samples)
        if kept is None:
            full, rest = divmod(samples, self.batch_size)
            sizes = [column.expected.nbytes for column in self.columns]
            kept = sum(block_size(full * aligned(self.batch_size * s) + rest * s) for s in sizes)
            self._kept[samples] = kept
        passing = 0
        for cohort in self.cohorts:
            at_once = min(samples, 2 * threads * cohort.piece_length)
            passing += at_once * (cohort.scratch_bytes + staged * cohort.sample_bytes)
        return Cost(kept, passing)

    def plan(self, request: Request) -> tuple[Plan, int]:
        """Lay out a job. Return the plan, and the bytes that were read to make it."""
        plan = self._layout(len(request.indices))
        if not self._large:
            return plan, 0
        read = sum(self.cohorts[number].survey(request) for number in self._large)
        pieces = [part for piece in plan.pieces for part in self._divide(request, piece)]
        return plan._replace(pieces=pieces), read

    def wrap(self, request: Request, plan: Plan, leases: Sequence[Lease]) -> list[Batch]:
        """Return a job's batches, in order."""
        (column,), (placement,), (lease,) = self.columns, plan.placements, leases
        origin = Origin(request.indices, request.epoch, column.paths)
        return lend_batches(lease, column.expected.target, origin, placement.cuts)

    def _layout(self, count: int) -> Plan:
        plan = self._plans.get(count)
        if plan is None:
            expected = [column.expected for column in self.columns]
            placements = [
                place(count, self.batch_size, e.shape, e.dtype.itemsize) for e in expected
            ]
            pieces = [
                piece
                for number, cohort in enumerate(self.cohorts)
                for piece in cut(number, list(cohort.columns), placements, cohort.piece_length)
            ]
            plan = self._plans[count] = Plan(placements, pieces)
        return plan

    def _divide(self, request: Request, piece: Piece) -> list[Piece]:
        if piece.cohort in self._large:
            for group in request.located[piece.ranges[0][0]]:
                if piece.first in group.positions and group.divisible:
                    return subdivide(piece, group.recipe.dtype.itemsize)
        return [piece]
