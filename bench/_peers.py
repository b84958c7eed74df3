"""The loaders under comparison. A new peer, or a new mode of one, is a new row of ``PEERS``.

Each makes one pass, starting from nothing, and gives ``consume`` every batch as one contiguous
array in host memory. The array need only stay valid during that call.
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
from bench._workloads import MEMBER, load

Consume = Callable[[NDArray[Any]], None]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Peer:
    """One loader in one mode. Of the modes of a loader, the fastest counts."""

    loader: str
    mode: str
    module: str
    run: Callable[[list[str], int, Consume], None]

    @property
    def reads_archives(self) -> bool:
        """DALI's reader takes only ``.npy`` files."""
        return self.loader != "dali"


def stream(paths: list[str], batch_size: int, consume: Consume, *, fresh: bool = False) -> None:
    """Make npystream's pass with all options at their defaults.

    The default engine keeps its buffers from one reader to the next. A ``fresh`` engine has to
    fault in new ones.
    """

    async def main() -> None:
        engine = ns.Engine(device="cpu") if fresh else None
        source = ns.Files(paths, member=MEMBER if paths[0].endswith(".npz") else None)
        async for batch in ns.Reader(source, batch_size=batch_size, device="cpu", engine=engine):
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


PEERS = (
    Peer("npystream", "default", "npystream", stream),
    Peer("npystream", "new engine", "npystream", partial(stream, fresh=True)),
    Peer("np.load", "default", "numpy", _np_load),
    Peer("dali", "default", "nvidia.dali", partial(_dali, mmap=True, dynamic=True)),
    Peer("dali", "no mmap", "nvidia.dali", partial(_dali, mmap=False, dynamic=True)),
    Peer("dali", "static", "nvidia.dali", partial(_dali, mmap=True, dynamic=False)),
    Peer("dali", "static, no mmap", "nvidia.dali", partial(_dali, mmap=False, dynamic=False)),
)
