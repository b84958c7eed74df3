"""A reader's columns, as jobs see them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream._memo import Memo
from npystream.datasets._batcher import Batcher
from npystream.datasets._dataset import Dataset
from npystream.datasets._naming import named_by_path
from npystream.datasets.order._blocks import Blocks
from npystream.engine.scheduling._budget import Cost
from npystream.engine.scheduling._core import Settings
from npystream.io.reading._batch_layout import (
    MASK,
    PIECE_BYTES,
    JobLayout,
    Placement,
    aligned,
    long_piece_bytes,
)
from npystream.io.reading._request import Request, Task
from npystream.io.reading._row_cache import RowCache
from npystream.io.storage._store import NeedsHost
from npystream.memory._pool import Lease
from npystream.memory._slabs import block_size, shared_slab_size
from npystream.memory._staging import StagingTransport
from npystream.memory._transport import Span, slot_bytes

_LAYOUT_BYTES = 64 << 20
_MOST_BATCHES = 8192


class Planner(Batcher):
    """Sizes the jobs of one reader. With ``on_gpu``, they are read to the device."""

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        *,
        batch_size: int,
        in_order: bool,
        shuffle: bool | Blocks,
        masks: bool,
        on_gpu: bool,
        prefetch: int | None,
    ) -> None:
        dataset.find_schemas()
        super().__init__(columns := dataset.columns, settings.ways(), batch_size)
        self._pack, self._keys = dataset.sources.pack, dataset.sources.keys
        if masks:
            for column in columns:
                column.check_fill()
        self._surveys = any(group.surveys for _, group in self.groups)
        self.ragged = any(column.schema.shaping.ragged != "error" for column in columns)
        needs = {key: some for column in columns for key, some in column.cache_needs().items()}
        in_order = in_order and all(column.ascending for column in columns)
        blocks = (shuffle.size, shuffle.window) if isinstance(shuffle, Blocks) else None
        room = settings.host_memory // 2
        self.cache = RowCache(needs.values(), room=room, in_order=in_order, blocks=blocks)
        self.doubt = self.cache.shared.doubt(shuffled=shuffle is True)
        """A warning, if chunks would be decoded many times over."""
        self.slabs, self.slot = [0] * len(columns), 0
        """Sizes that each column's blocks so far fit in, and one for the outputs of a piece."""
        self._on_gpu = on_gpu
        ahead = min(settings.host_memory, settings.device_memory) // 2
        if prefetch is not None:
            ahead = min(ahead, prefetch * batch_size * sum(c.schema.nbytes for c in columns))
        self._piece_bytes = long_piece_bytes(ahead // settings.threads, on_gpu=on_gpu)
        self._lengths = [group.piece_length(self._piece_bytes) for _, group in self.groups]
        self._most_samples = min(group.most_samples for _, group in self.groups)
        self._layouts: Memo[tuple[int, int], JobLayout] = Memo(_LAYOUT_BYTES)
        self._kept: dict[int, int] = {}
        self.measured: list[int] | None = None
        """For ragged batches: each column's recent bytes per sample, padding included."""
        self.revision = 0
        """Changes when jobs should be sized anew."""

    @property
    def batches_per_job(self) -> int:
        """Small batches are read together, since a job has a fixed cost in Python."""
        most = min(self._lengths)
        if self.ragged:  # a batch's size is only known once it has been surveyed
            fitting = self._piece_bytes // (sum(self.measured) + 1) if self.measured else 1
            most = min(fitting, self._most_samples)
        return min(max(most // self.batch_size, 1), _MOST_BATCHES)

    def release(self) -> None:
        """Let go of what is kept from pass to pass."""
        self.cache.clear()
        for _, group in self.groups:
            group.release()

    def failures(self, request: Request) -> dict[int, BaseException]:
        """Return a job's errors by position. Those of a sample say which source it is of."""
        errors = request.errors.copy()
        if self._keys and (own := [at for at in errors if at not in request.fatal]):
            about = self._keys, self.columns, request.indices[np.array(own)], request.epoch
            errors.update(zip(own, named_by_path([errors[at] for at in own], *about), strict=True))
        return errors

    def pieces(self, samples: int) -> int:
        """Estimate how many pieces of a job can keep a worker busy."""
        return math.ceil(samples / min(self._lengths))

    def cost(self, samples: int, *, threads: int) -> Cost:
        """Return the memory that a job of ``samples`` needs; if it is ragged, an estimate."""
        kept = self._kept.get(samples)
        if kept is None:
            full, rest = divmod(samples, self.batch_size)
            sizes = self.measured or [column.schema.nbytes for column in self.columns]
            kept = sum(block_size(full * aligned(self.batch_size * s) + rest * s) for s in sizes)
            self._kept[samples] = kept
        passing = 0
        for (_, group), length in zip(self.groups, self._lengths, strict=True):
            at_once = min(samples, 2 * threads * length)
            passing += at_once * (group.scratch_bytes + self._on_gpu * group.sample_bytes)
            passing += -(-at_once // length) * group.reply_bytes(min(samples, length))
        return Cost(kept, passing)

    def plan(self, request: Request) -> tuple[JobLayout, int]:
        """Lay out a job. Return that, and the bytes that were read to make it."""
        count = len(request.indices)
        read = self.prepare(request)
        piece_bytes = self._piece_bytes if request.long_pieces else PIECE_BYTES
        layout = self._layouts.get((count, piece_bytes))
        if layout is None:
            placements = [self.place(request, number) for number in range(len(self.columns))]
            size = sum(block_size(placement.nbytes) for placement in placements)
            layout = JobLayout(placements, self.cut(request, placements, piece_bytes), size)
            if self._on_gpu:
                self._note_sizes(request, placements)
            if self.ragged:
                self._measure(placements, count)
            else:
                self._layouts.put((count, piece_bytes), layout, 32 * count * len(placements))
        elif self._surveys:
            layout = layout._replace(pieces=self.cut(request, layout.placements, piece_bytes))
        return layout, read

    def stage(self, task: Task, spans: list[Span], via: StagingTransport) -> int | None:
        """Read a piece into its spans on the device, and return the bytes read.

        Return ``None`` if it has to take the pinned path instead.
        """
        group = self.groups[task.piece.group][1]
        if task.piece.group != MASK and group.stages:
            with suppress(NeedsHost):
                with via.stage(spans) as stage:
                    outputs = [np.empty(0, np.uint8)] * len(spans)
                    read = group.write(task._replace(stage=stage), outputs)
                self.ways.taken.add("kvikio")
                return read
        self.ways.taken.add("pinned")
        return None

    def wrap(
        self,
        request: Request,
        layout: JobLayout,
        leases: Sequence[Lease],
        valid: NDArray[np.bool_] | None,
    ) -> list[Any]:
        """Return what the reader yields for each of a job's steps."""
        blocks = enumerate(zip(layout.placements, leases, strict=True))
        return self._pack([self.batches(request, n, *block, valid) for n, block in blocks])

    def _note_sizes(self, request: Request, placements: list[Placement]) -> None:
        """Keep to the largest sizes so far, so that all jobs are cut from the same slabs."""
        rounded = shared_slab_size if self.ragged else block_size
        sizes = zip(self.slabs, placements, strict=True)
        self.slabs = [max(slab, rounded(placement.nbytes)) for slab, placement in sizes]
        pieces = self.cut(request, placements, self._piece_bytes)
        slot = max(slot_bytes([stop - start for _, start, stop in p.ranges]) for p in pieces)
        self.slot = max(self.slot, rounded(slot))

    def _measure(self, placements: list[Placement], count: int) -> None:
        """Size later jobs by this one, if it was much unlike what was expected."""
        sizes = [-(-placement.nbytes // count) for placement in placements]
        if not self.measured or not 0.8 <= (sum(sizes) + 1) / (sum(self.measured) + 1) <= 1.25:
            self._kept, self.measured = {}, sizes
            self.revision += 1
