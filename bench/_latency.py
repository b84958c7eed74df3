"""How long a consumer waits: for its first batch, and between batches while it holds the GIL."""

import asyncio
import statistics
from pathlib import Path
from time import perf_counter
from typing import Any

import npystream as ns
from bench._limit import warm
from bench._workloads import WORKLOADS, file_paths, written

_BURN = 0.010


async def _first_batch(paths: list[str], batch_size: int) -> float:
    start = perf_counter()
    async with ns.Engine(device="cpu") as engine:
        await anext(aiter(ns.Reader(paths, batch_size=batch_size, engine=engine)))
        return (perf_counter() - start) * 1e3


async def _waiting(paths: list[str], batch_size: int) -> float:
    arrivals, busy = [], 0.0
    async for _batch in ns.Reader(paths[: 64 * batch_size], batch_size=batch_size, device="cpu"):
        arrivals.append(perf_counter())
        while (now := perf_counter()) < arrivals[-1] + _BURN:
            pass
        busy += now - arrivals[-1]
    return 100 * (1 - busy / (now - arrivals[0]))


def waits(data: Path, scale: float, rounds: int) -> dict[str, Any]:
    """Measure both on warm files. The first batch includes starting a new engine."""
    results = {}
    for name in ("4KiB", "128KiB"):
        workload = WORKLOADS[name].scaled(scale)
        paths = file_paths(written(workload, data), workload.files)
        warm(paths)
        for title, measure, goal in (
            ("ms to the first batch", _first_batch, 50),
            ("% of time waiting, at 10 ms of Python a batch", _waiting, 5),
        ):
            values = [asyncio.run(measure(paths, workload.batch_size)) for _ in range(rounds)]
            results[f"{name}, {title}"] = {
                "median": statistics.median(values),
                "min": min(values),
                "max": max(values),
                "goal": goal,
            }
    return results
