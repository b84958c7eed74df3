"""Timing the peers, in turns, on one workload."""

import gc
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench._peers import Peer
from bench._workloads import Workload, file_paths, load, written


def verify(peer: Peer, paths: list[str], batch_size: int) -> None:
    """Stop the run unless the peer gives every sample's bits once, in contiguous batches.

    They must be in order, or out of it if the peer shuffles.
    """
    rows = np.asarray(np.load(paths[0], mmap_mode="r")) if peer.task == "rows" else None
    everything = list(range(len(paths) if rows is None else len(rows)))
    seen: list[int] = []

    def sample(index: int) -> NDArray[Any]:
        return (load(paths[index]) if rows is None else rows[index])[peer.region or ...]

    # A shuffled sample is known by its first values, which are random.
    known = {sample(index)[:4].tobytes(): index for index in everything if peer.shuffles}

    def check(batch: NDArray[Any]) -> None:
        indices = everything[len(seen) : len(seen) + batch_size]
        if peer.shuffles:
            indices = [known.get(row[:4].tobytes(), 0) for row in batch[:batch_size]]
        expected = np.stack([sample(index) for index in indices])
        layout = (batch.dtype, batch.shape, batch.flags.c_contiguous)
        if (
            layout != (expected.dtype, expected.shape, True)
            or batch.tobytes() != expected.tobytes()
        ):
            raise SystemExit(f"{peer.loader} ({peer.mode}): wrong batch at sample {len(seen)}")
        seen.extend(indices)

    peer.run(paths, batch_size, check)
    if sorted(seen) != everything:
        raise SystemExit(
            f"{peer.loader} ({peer.mode}): {len(seen)} samples, {len(set(seen))} of them "
            f"distinct, expected {len(everything)}"
        )
    if peer.shuffles and seen == everything:
        raise SystemExit(f"{peer.loader} ({peer.mode}): the samples were not shuffled")


def _seconds(peer: Peer, paths: list[str], batch_size: int) -> float:
    """Time one pass from construction to the last batch. Shutting down is not counted."""
    arrivals: list[float] = []
    gc.collect()  # So that no peer pays for the one before it.
    start = time.perf_counter()
    peer.run(paths, batch_size, lambda _batch: arrivals.append(time.perf_counter()))
    return arrivals[-1] - start


def compare(workload: Workload, peers: Sequence[Peer], rounds: int) -> dict[str, Any]:
    """Measure the peers that can read it, and npystream against each loader's best mode."""
    peers = [peer for peer in peers if peer.reads(workload)]
    seconds: dict[Peer, list[float]] = {peer: [] for peer in peers}
    with written(workload) as folder, ExitStack() as stack:
        paths = file_paths(folder, workload.files, archived=bool(workload.archive))
        # These passes also warm the page cache and whatever a peer loads on first use.
        for peer in peers:
            stack.callback(peer.release)
            verify(peer, paths, workload.batch_size)
        for turn in range(rounds):
            first = turn % len(peers)
            for peer in (*peers[first:], *peers[:first]):
                seconds[peer].append(_seconds(peer, paths, workload.batch_size))

    rows = []
    best: dict[str, float] = {}
    for peer, times in seconds.items():
        values = range(workload.sample_bytes // 4)[peer.region or slice(None)]
        gigabytes = workload.samples * len(values) * 4 / 1e9
        median = statistics.median(times)
        best[peer.loader] = min(median, best.get(peer.loader, median))
        rows.append(
            {
                "loader": peer.loader,
                "mode": peer.mode,
                "gb_per_s": gigabytes / median,
                "gb_per_s_min": gigabytes / max(times),
                "gb_per_s_max": gigabytes / min(times),
                "samples_per_s": workload.samples / median,
                "seconds": times,
            }
        )
    del best["npystream"]  # for which the default counts, not the best mode
    ours = statistics.median(next(t for p, t in seconds.items() if p.loader == "npystream"))
    return {
        "workload": workload.name,
        "files": workload.files,
        "samples": workload.samples,
        "sample_bytes": workload.sample_bytes,
        "batch_size": workload.batch_size,
        "peers": rows,
        "speedup": {loader: theirs / ours for loader, theirs in best.items()},
        "goal": dict(workload.goals),
    }
