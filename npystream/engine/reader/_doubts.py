"""Set-ups in which several processes are likely to repeat or miss samples.

Readers never talk to one another, so each judges by what its own process can see.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from npystream._warnings import warn
from npystream.datasets._column import Column
from npystream.datasets._doubts import Doubt, report
from npystream.datasets.order._ranks import torch_rank
from npystream.datasets.order._sampling import Sampling
from npystream.errors import DataWarning

_USE_THE_LOADER = "use npystream.adapters.torch.DataLoader in place of PyTorch's"


def warn_of_iterator(paths: str, ranks: int) -> None:
    """Warn that ranks may have listed these paths in different orders."""
    warn(
        f"{paths} came from an iterator, as from Path.glob(), whose order may differ among the "
        f"{ranks} ranks, which would then repeat some samples and miss others; pass "
        "sorted(paths), or list(paths) if all ranks get the same order",
        DataWarning,
    )


class ProcessDoubts:
    """Warns of each once. A copy of a reader takes this along, and so knows that it is one."""

    def __init__(self, sampling: Sampling, *, transforms: bool) -> None:
        self._sampling, self._transforms = sampling, transforms
        self._made_in = os.getpid()
        self._reported: set[str] = set()
        self.epoch_chosen = False
        self.seed_from_generator = False

    def report(self, columns: Sequence[Column], planned: str | None) -> None:
        """Warn as a pass begins, on the caller's thread. ``planned`` is the planner's doubt."""
        ranks = self._sampling.ranks
        messages = filter(None, [planned, *self._messages(columns, ranks)])
        report([Doubt(message, self._reported) for message in messages])
        if ranks == 1:
            return
        for root in [o.where.root for column in columns for o in column.origins() if o.where]:
            if root.from_iterator:
                warn_of_iterator(f"the paths {root.label}", ranks)
                root.from_iterator = False

    def _messages(self, columns: Sequence[Column], ranks: int) -> Iterator[str]:
        copied = self._made_in != os.getpid()
        data = sys.modules.get("torch.utils.data")
        worker: Any = getattr(data, "get_worker_info", bool)()
        if data and worker:
            if copied or isinstance(worker.dataset, data.IterableDataset):
                yield from self._in_worker(worker, columns, copied=copied)
        elif copied or not self._sampling.shard_stated:
            yield from self._in_rank()
        if self.seed_from_generator and self._sampling.shuffle and ranks > 1:
            yield (
                f"the shuffle's seed comes from generator=, and if that differs among the {ranks} "
                "ranks they repeat some samples and miss others; pass seed= in its place, with "
                "the same number on all ranks"
            )

    def _in_worker(self, worker: Any, columns: Sequence[Column], *, copied: bool) -> Iterator[str]:
        sampling, workers = self._sampling, worker.num_workers
        divided = not copied and sampling.shard_stated and sampling.given_shard is not None
        varies = not sampling.in_order or self._transforms or any(c.draws for c in columns)
        if workers > 1 and not divided:
            yield (
                f"each of the {workers} workers of a PyTorch DataLoader runs this reader, so every "
                f"sample comes {workers} times; {_USE_THE_LOADER}, or make a reader in each worker "
                "with last= and shard=(rank * worker.num_workers + worker.id, ranks * "
                "worker.num_workers), where a single process is rank 0 of 1, or with shard=(0, 1) "
                "if each worker has samples of its own, and call its set_epoch()"
            )
            return
        if not sampling.shard_stated:
            yield from self._in_rank()
        if copied and varies and not self.epoch_chosen:
            yield (
                "this reader runs in a worker of a PyTorch DataLoader, whose copy of it ends with "
                "the pass, so every epoch has the same order and random choices; "
                f"{_USE_THE_LOADER}, or call set_epoch() on the reader before each pass"
            )

    def _in_rank(self) -> Iterator[str]:
        sampling = self._sampling
        rank, world = torch_rank() or (0, 1)
        if world == 1 or (given := sampling.given_shard) is None:
            return
        if not sampling.shard_stated:
            yield (
                f"this is one of {world} ranks, but no shard was given, so all of them read the "
                'same batches; pass shard="auto" with last="pad" or "drop", or shard=(0, 1) if '
                "this rank is meant to read all that it was given"
            )
        elif given[1] == world and given[0] != rank:
            yield (
                f"this reader was made with shard={given} in another process, and copied to rank "
                f'{rank}, so two ranks may read the same share; pass shard="auto", or make each '
                "rank's reader in that rank"
            )
