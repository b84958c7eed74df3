"""Timing npystream and its peers' loops, in turns, on one layout.

A pass is timed from before its reader is made, or its file opened, to its last batch. Nothing lasts
from pass to pass but npystream's engine, and the event loop or processes of those that need them.
"""

import asyncio
import gc
import io
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter, process_time, sleep
from typing import Any

import numpy as np

import npystream as ns
from bench._everyday import Layout
from bench._figures import Figures, in_turns, summary
from bench._limit import resident, warm
from bench._loops import Array, Epoch, Loop
from bench._processes import Processes, Spread

_TURN = 0.25
"""Seconds for which short passes are repeated in each round."""
_LONGEST = 3.0
"""Seconds after which a pass is cut short, and judged by what it has delivered."""
_CHECKED_BATCHES = 8
"""Of a NumPy loop. The whole passes of npystream and of a format's libraries are checked."""

Consume = Callable[[Any, Array], None]
Run = Callable[[Consume, bool], None]
"""Makes a pass, and gives each batch with its indices, which it may leave out unless asked."""


class _EnoughError(Exception):
    """Ends a pass early."""


def _looped(loop: Loop, epoch: Epoch, consume: Consume, _indexed: bool) -> None:
    for indices, batch in loop(epoch):
        consume(indices, batch)


def _read(reader: Callable[[], ns.Reader], consume: Consume, indexed: bool) -> None:
    with reader() as batches:
        for batch in batches:
            consume(batch.indices if indexed else None, batch.data)


async def _read_async(reader: Callable[[], ns.Reader], consume: Consume, indexed: bool) -> None:
    async with reader() as batches:
        async for batch in batches:
            consume(batch.indices if indexed else None, batch.data)


async def _load(
    load: Callable[[str], Awaitable[Array]], epoch: Epoch, consume: Consume, _indexed: bool
) -> None:
    """Start a batch's loads at once, and drop each result as it comes."""

    async def request(index: int) -> None:
        consume([index], (await load(epoch.paths[index]))[None])

    for span in epoch.indices():
        requests = map(request, range(span.start, span.stop))
        for error in filter(None, await asyncio.gather(*requests, return_exceptions=True)):
            raise error


def _peers(layout: Layout, epoch: Epoch, stack: ExitStack) -> dict[tuple[str, str], Run]:
    if layout.format is None:
        return {("NumPy", m): partial(_looped, loop, epoch) for m, loop in layout.loops.items()}
    processes = stack.enter_context(closing(Processes()))
    return {
        key: partial(processes.run, way.loop, epoch)
        if isinstance(way, Spread)
        else partial(_looped, way, epoch)
        for key, way in layout.format.peers.items()
    }


def _runs(layout: Layout, epoch: Epoch, stack: ExitStack) -> dict[tuple[str, str], Run]:
    """Give each loader's modes, npystream's first."""
    runner = stack.enter_context(asyncio.Runner())

    def on_loop(run: Any, *given: Any) -> Run:
        return lambda *asked: runner.run(run(*given, *asked))

    if layout.source is None:
        import aiofiles  # No other layout needs it.

        async def ours(path: str) -> Array:
            return (await ns.load(path, device="cpu")).data

        async def theirs(path: str) -> Array:
            async with aiofiles.open(path, "rb") as file:
                return np.load(io.BytesIO(await file.read()))

        return {
            ("npystream", "default"): on_loop(_load, ours, epoch),
            ("aiofiles", "np.load"): on_loop(_load, theirs, epoch),
        }

    options = {"batch_size": layout.batch_size, "shuffle": layout.shuffle, "device": "cpu"}
    budget = layout.samples * layout.stored.sample_bytes * 16 // 9
    if layout.past_cache and budget < 2**30:  # A scaled-down array would fit the default's cache.
        options["engine"] = stack.enter_context(ns.Engine(device="cpu", host_memory=budget))

    def reader() -> ns.Reader:
        return ns.Reader(layout.source(epoch.paths), **options)

    return {
        ("npystream", "default"): partial(_read, reader),
        ("npystream", "async for"): on_loop(_read_async, reader),
        **_peers(layout, epoch, stack),
    }


def verify(name: str, run: Run, layout: Layout, paths: list[str], samples: int) -> float:
    """Stop the run unless the first ``samples`` are right, distinct, and shuffled if asked for.

    Returns:
        The mean bytes of a sample as delivered.
    """
    seen, sizes, spent, asked = [], [], 0.0, perf_counter()
    size, wanted = layout.batch_size if layout.source else 1, samples

    def check(indices: Any, batch: Array) -> None:
        nonlocal spent, asked, wanted
        spent += perf_counter() - asked
        indices = np.r_[indices]
        try:
            expected = layout.stored.expected(paths, indices, batch)
        except (IndexError, ValueError) as error:
            raise SystemExit(f"{name}: wrong batch {len(seen)}: {error}") from None
        found = (batch.dtype, batch.shape, len(batch), batch.flags.c_contiguous, batch.tobytes())
        if found != (expected.dtype, expected.shape, size, True, expected.tobytes()):
            raise SystemExit(f"{name}: wrong batch {len(seen)}")
        seen.append(indices)
        sizes.append(batch.nbytes / size)
        if spent > _LONGEST or wanted <= len(seen) * size < layout.samples:
            wanted = len(seen) * size
            raise _EnoughError
        asked = perf_counter()

    with suppress(_EnoughError):
        run(check, True)
    order = np.concatenate(seen or [np.empty(0, int)])
    distinct = np.count_nonzero(np.bincount(order))
    if not len(order) == distinct == wanted:
        raise SystemExit(f"{name}: {len(order)} samples, {distinct} distinct, expected {wanted}")
    if layout.source and layout.shuffle == np.array_equal(order, np.arange(wanted)):
        raise SystemExit(f"{name}: the samples were {'not ' * layout.shuffle}shuffled")
    return float(np.mean(sizes))


def _await_unmapping() -> None:
    """Wait for the thread on which a closed reader unmaps its files. No loader's end is timed."""
    while True:
        before = process_time()
        sleep(0.005)
        if process_time() - before < 0.002:
            return


@dataclass
class _Entry:
    run: Run
    figures: Figures
    paths: list[str] = field(repr=False)

    def _pass(self) -> tuple[int, float]:
        wanted, delivered, now = self.figures.samples, 0, 0.0

        def consume(_indices: Any, batch: Array) -> None:
            nonlocal delivered, now
            delivered, now = delivered + len(batch), perf_counter()
            if delivered >= wanted or now > end:
                raise _EnoughError

        end = (start := perf_counter()) + _LONGEST
        with suppress(_EnoughError):
            self.run(consume, False)
        _await_unmapping()
        if delivered < wanted and now <= end:
            raise SystemExit(f"{self.figures.loader}: {delivered} samples, expected {wanted}")
        self.figures.cut |= delivered < wanted
        return delivered, now - start

    def turn(self, seconds: float) -> None:
        warm(self.paths)
        self.figures.cached.append(resident(self.paths))
        gc.collect()  # So that no peer pays for the one before it.
        passes = [self._pass()]
        while sum(spent for _, spent in passes) < seconds:
            passes.append(self._pass())
        delivered, spent = map(sum, zip(*passes, strict=True))
        self.figures.rates.append(delivered / spent)


def race(layout: Layout, data: Path, scale: float, rounds: int) -> dict[str, Any]:
    """Measure npystream, with plain ``for`` and with ``async for``, against the best loop."""
    layout = layout.scaled(scale)
    paths = files = originals = layout.stored.paths(data, layout.samples)
    if layout.format:
        copy, files = layout.format.copy(originals[0])
        paths = [copy]
    epoch = Epoch(paths, layout.samples, layout.batch_size, layout.shuffle)
    samples = max(round(layout.batches * layout.share), 1) * layout.batch_size
    few = samples if layout.format else min(_CHECKED_BATCHES * layout.batch_size, samples)
    rows = layout.format.rows if layout.format else not layout.stored.most_files
    warm(files)
    with ExitStack() as stack:
        entries, sizes = [], []
        for (loader, mode), run in _runs(layout, epoch, stack).items():
            name = f"{layout.name}, {loader} ({mode})"
            sizes.append(verify(name, run, layout, originals, few if entries else samples))
            figures = Figures(loader, mode, loader != "npystream", samples, sizes[0])
            entries.append(_Entry(run, figures, files))
        for turn in range(rounds):
            for entry in in_turns(entries, turn):
                entry.turn(_TURN * min(scale, 1))
    return {
        "workload": layout.name,
        "task": "rows" if rows else "files",
        "files": len(set(files)),
        "samples": layout.samples,
        "sample_bytes": sizes[0],
        "batch_size": layout.batch_size,
        "rounds": rounds,
        **summary([entry.figures for entry in entries], cold=False),
        "missing": {},
        "goal": {"best peer": layout.goal},
    }
