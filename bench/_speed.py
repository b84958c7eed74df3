"""Timing the peers, in turns, on one workload."""

import gc
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench._peers import Peer
from bench._workloads import Workload, file_paths, load, written


def verify(peer: Peer, paths: list[str], batch_size: int) -> None:
    """Stop the run unless the peer gives every file's bits, in order, in contiguous batches."""
    seen = 0

    def check(batch: NDArray[Any]) -> None:
        nonlocal seen
        expected = np.stack([load(path) for path in paths[seen : seen + batch_size]])
        layout = (batch.dtype, batch.shape, batch.flags.c_contiguous)
        if (
            layout != (expected.dtype, expected.shape, True)
            or batch.tobytes() != expected.tobytes()
        ):
            raise SystemExit(f"{peer.loader} ({peer.mode}): wrong batch at sample {seen}")
        seen += len(batch)

    peer.run(paths, batch_size, check)
    if seen != len(paths):
        raise SystemExit(f"{peer.loader} ({peer.mode}): {seen} samples, expected {len(paths)}")


def _seconds(peer: Peer, paths: list[str], batch_size: int) -> float:
    """Time one pass from construction to the last batch. Shutting down is not counted."""
    arrivals: list[float] = []
    gc.collect()  # So that no peer pays for the one before it.
    start = time.perf_counter()
    peer.run(paths, batch_size, lambda _batch: arrivals.append(time.perf_counter()))
    return arrivals[-1] - start


def compare(workload: Workload, peers: Sequence[Peer], rounds: int) -> dict[str, Any]:
    """Measure the peers that can read it, and npystream against each loader's best mode."""
    peers = [peer for peer in peers if peer.reads_archives or not workload.archive]
    seconds: dict[Peer, list[float]] = {peer: [] for peer in peers}
    with written(workload) as folder:
        paths = file_paths(folder, workload.files, archived=bool(workload.archive))
        # These passes also warm the page cache and whatever a peer loads on first use.
        for peer in peers:
            verify(peer, paths, workload.batch_size)
        for turn in range(rounds):
            first = turn % len(peers)
            for peer in (*peers[first:], *peers[:first]):
                seconds[peer].append(_seconds(peer, paths, workload.batch_size))

    gigabytes = workload.files * workload.file_bytes / 1e9
    rows = []
    best: dict[str, float] = {}
    for peer, times in seconds.items():
        median = statistics.median(times)
        best[peer.loader] = min(median, best.get(peer.loader, median))
        rows.append(
            {
                "loader": peer.loader,
                "mode": peer.mode,
                "gb_per_s": gigabytes / median,
                "gb_per_s_min": gigabytes / max(times),
                "gb_per_s_max": gigabytes / min(times),
                "files_per_s": workload.files / median,
                "seconds": times,
            }
        )
    del best["npystream"]  # for which the default counts, not the best mode
    ours = statistics.median(next(t for p, t in seconds.items() if p.loader == "npystream"))
    return {
        "workload": workload.name,
        "files": workload.files,
        "file_bytes": workload.file_bytes,
        "batch_size": workload.batch_size,
        "peers": rows,
        "speedup": {loader: theirs / ours for loader, theirs in best.items()},
        "goal": dict(workload.goals),
    }
