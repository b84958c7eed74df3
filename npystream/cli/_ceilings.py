"""How long this machine takes to move a workload's bytes with no engine in the way."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import numpy as np

from npystream._machine import cores
from npystream._typing import Ints
from npystream.cli._system import drop_from_cache
from npystream.cli._workload import Workload
from npystream.io.storage import _table
from npystream.io.storage._descriptors import KeptFiles
from npystream.memory._cuda import DeviceAllocator, PinnedAllocator
from npystream.memory._gpu import Gpu

# Trials are repeated until either is reached.
_ENOUGH_SECONDS = 0.3
_ENOUGH_TRIALS = 7
_COPY_BYTES = 64 * 2**20  # more than most processors' caches hold
_TABLE_BYTES = 4 * 2**20
_COLD_THREADS = 32
_MOST_THREADS = 16


def _median_seconds(
    trial: Callable[[], object], prepare: Callable[[], None] | None = None
) -> float:
    seconds: list[float] = []
    deadline = time.monotonic() + _ENOUGH_SECONDS
    while not seconds or (len(seconds) < _ENOUGH_TRIALS and time.monotonic() < deadline):
        if prepare:
            prepare()
        start = time.perf_counter()
        trial()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def tables(work: Workload, size: int) -> list[Ints]:
    """Cut a pass into read tables, each of which fills less than ``2 * size`` bytes."""
    files, places = work.locate(work.order())
    lengths, steps = (each[files] for each in work.spans)
    offsets = work.ranges[files, 0] + places * steps
    pieces = np.maximum(-(-lengths // size), 1)
    sample = np.repeat(np.arange(len(files)), pieces)
    within = (np.arange(len(sample)) - (np.cumsum(pieces) - pieces)[sample]) * size
    lengths = np.minimum(lengths[sample] - within, size)
    places = np.cumsum(lengths) - lengths
    rows = _table.table_rows(files[sample], offsets[sample] + within, lengths, 0, places)
    parts = np.split(rows, np.flatnonzero(np.diff(rows[:, _table.DEST] // size)) + 1)
    for part in parts:
        part[:, _table.DEST] -= part[0, _table.DEST]
    return [part[np.lexsort((part[:, _table.OFFSET], part[:, _table.FILE]))] for part in parts]


def read_seconds(work: Workload, *, cold: bool) -> float:
    """Time the bare read loop over a pass, with the better of few threads and, if cold, many."""
    few = min(cores(), _MOST_THREADS)
    return min(_read_seconds(work, n, cold) for n in ((few, _COLD_THREADS) if cold else (few,)))


def _read_seconds(work: Workload, threads: int, cold: bool) -> float:
    listing, kept = work.listing, KeptFiles(work.listing)
    size = min(max(int(work.spans[0] @ work.counts) // (4 * threads), 2**16), _TABLE_BYTES)
    buffers = [np.ones(2 * size, np.uint8) for _ in range(threads)]
    with ExitStack() as stack:
        jobs = []
        for rows in tables(work, size):
            files, rows[:, _table.FILE] = np.unique(rows[:, _table.FILE], return_inverse=True)
            jobs.append((files, rows, kept.descriptors(files) if work.recipe.rows else None))
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        stopping = threading.Event()
        stack.callback(stopping.set)

        def run(thread: int) -> None:
            for files, rows, held in jobs[thread::threads]:
                if stopping.is_set():
                    return
                got = _table.read_table(
                    listing.blob, listing.starts, files, rows, [buffers[thread]], fds=held
                )
                if got.incomplete:
                    row = rows[np.argmax(got.got != rows[:, _table.LENGTH])]
                    path = work.paths[files[row[_table.FILE]]]
                    raise OSError(f"{path}: it could no longer be read whole; did it change?")

        prepare = partial(drop_from_cache, work.paths) if cold else None
        return _median_seconds(lambda: list(pool.map(run, range(threads))), prepare)


def memory_rate() -> float:
    """Measure a copy from memory to memory on all cores, in bytes per second."""
    threads = min(cores(), _MOST_THREADS)
    source, target = np.ones(_COPY_BYTES, np.uint8), np.ones(_COPY_BYTES, np.uint8)
    spans = [slice(*ends) for ends in pairwise(np.linspace(0, _COPY_BYTES, threads + 1, dtype=int))]
    with ThreadPoolExecutor(threads) as pool:
        return _COPY_BYTES / _median_seconds(
            lambda: list(pool.map(lambda span: np.copyto(target[span], source[span]), spans))
        )


def link_rate(device: str) -> float:
    """Measure a copy from pinned memory to a GPU, in bytes per second."""
    gpu = Gpu(device)
    with ExitStack() as stack:
        addresses = []
        for allocator in (DeviceAllocator(gpu), PinnedAllocator(gpu)):
            block = allocator.allocate(_COPY_BYTES)
            stack.callback(allocator.free, block)
            addresses.append(block.address)

        def copy() -> None:
            with gpu.calls("time a copy") as runtime:
                runtime.memcpyAsync(*addresses, _COPY_BYTES, runtime.memcpyHostToDevice, 0)
                runtime.streamSynchronize(0)

        copy()
        return _COPY_BYTES / _median_seconds(copy)
