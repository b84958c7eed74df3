"""The loaders under comparison. A new peer, or a new mode of one, is a new row of ``PEERS``.

Each makes one pass, and gives ``consume`` every batch as one contiguous array in host memory. The
array need only stay valid during that call.
"""

import asyncio
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import npystream as ns
from bench._workloads import MEMBER, SLAB, Task, Workload, load

Consume = Callable[[NDArray[Any]], None]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True, eq=False)
class Peer:
    """One loader in one mode. Of the modes of a loader, the fastest counts.

    Attributes:
        task: The workloads that it takes part in.
        shuffles: Whether it must give the samples in another order than their own.
        region: The part of each sample that it must give.
        release: Ends whatever it keeps from one pass to the next.
    """

    loader: str
    mode: str
    module: str
    run: Callable[[list[str], int, Consume], None]
    task: Task = "files"
    shuffles: bool = False
    region: slice | None = None
    release: Callable[[], None] = lambda: None

    def reads(self, workload: Workload) -> bool:
        """Say whether it takes part in a workload. DALI's reader takes only ``.npy`` files."""
        return self.task == workload.task and not (workload.archive and self.loader == "dali")


def stream(
    paths: list[str],
    batch_size: int,
    consume: Consume,
    *,
    fresh: bool = False,
    kind: type[ns.Files | ns.Rows] = ns.Files,
    shuffle: bool = False,
    region: slice | None = None,
) -> None:
    """Make npystream's pass with all other options at their defaults.

    The default engine keeps its buffers from one reader to the next. A ``fresh`` engine has to
    fault in new ones.
    """

    async def main() -> None:
        engine = ns.Engine(device="cpu") if fresh else None
        source = kind(paths, member=MEMBER if paths[0].endswith(".npz") else None, region=region)
        reader = ns.Reader(
            source, batch_size=batch_size, device="cpu", shuffle=shuffle, engine=engine
        )
        async for batch in reader:
            consume(batch.data)
        if engine is not None:
            await engine.aclose()

    asyncio.run(main())


def _np_load(paths: list[str], batch_size: int, consume: Consume) -> None:
    for first in range(0, len(paths), batch_size):
        consume(np.stack([load(path) for path in paths[first : first + batch_size]]))


def _dali(
    paths: list[str], batch_size: int, consume: Consume, *, mmap: bool, dynamic: bool
) -> None:
    dali = importlib.import_module("nvidia.dali")
    pipeline = dali.Pipeline(
        batch_size=batch_size, num_threads=CORES, device_id=None, exec_dynamic=dynamic
    )
    with pipeline:
        pipeline.set_outputs(dali.fn.readers.numpy(files=paths, dont_use_mmap=not mmap))
    pipeline.build()
    for _ in range(len(paths) // batch_size):
        (samples,) = pipeline.run()
        # The pipeline's output is already dense: this is a view, where as_array() would copy.
        consume(np.asarray(samples.as_tensor()))


def _dataloader(paths: list[str], batch_size: int, consume: Consume) -> None:
    for batch in importlib.import_module("bench._dataloader").loader(*paths, batch_size):
        consume(batch.numpy())


def _end_workers() -> None:
    importlib.import_module("bench._dataloader").loader.cache_clear()


_shuffled = partial(stream, shuffle=True)

PEERS = (
    Peer("npystream", "default", "npystream", stream),
    Peer("npystream", "new engine", "npystream", partial(stream, fresh=True)),
    Peer("np.load", "default", "numpy", _np_load),
    Peer("dali", "default", "nvidia.dali", partial(_dali, mmap=True, dynamic=True)),
    Peer("dali", "no mmap", "nvidia.dali", partial(_dali, mmap=False, dynamic=True)),
    Peer("dali", "static", "nvidia.dali", partial(_dali, mmap=True, dynamic=False)),
    Peer("dali", "static, no mmap", "nvidia.dali", partial(_dali, mmap=False, dynamic=False)),
    Peer(
        "npystream", "default", "npystream", partial(_shuffled, kind=ns.Rows), "rows", shuffles=True
    ),
    Peer(
        "dataloader", "2 workers", "torch", _dataloader, "rows", shuffles=True, release=_end_workers
    ),
    Peer("npystream", "shuffled", "npystream", _shuffled, "shuffle", shuffles=True),
    Peer("unshuffled", "npystream", "npystream", stream, "shuffle"),
    Peer("npystream", "1/16 slab", "npystream", partial(stream, region=SLAB), "slab", region=SLAB),
    Peer("whole file", "npystream", "npystream", stream, "slab"),
)
