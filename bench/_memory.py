"""Peak memory at one and at ten times the data, each in a process of its own."""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench._job import Job
from bench._peers import stream
from bench._workloads import WORKLOADS, file_paths, written
from npystream.cli._system import peak_memory

# 256 MiB: well past what is read ahead, so that the smaller run also reaches a steady state.
_SMALL = replace(WORKLOADS["128KiB"], batches=32)


def _stream_and_report(folder: str, count: int, batch_size: int) -> None:
    paths = file_paths(folder, count)
    # The consumer pauses early on, so that the read-ahead is full at least once in either run.
    pauses = iter([0, 0.5])
    stream(Job(paths, batch_size, count, lambda _batch: time.sleep(next(pauses, 0))))
    path_bytes = sys.getsizeof(paths) + sum(map(sys.getsizeof, paths))
    print(json.dumps(peak_memory() - path_bytes))


def _peak_in_new_process(folder: str, count: int, batch_size: int) -> int:
    command = [sys.executable, "-m", "bench._memory", folder, str(count), str(batch_size)]
    return int(subprocess.check_output(command, cwd=Path(__file__).parent.parent))


def growth(data: Path, scale: float, rounds: int) -> dict[str, Any]:
    """Measure npystream's median peak resident memory, less the caller's list of paths."""
    small = _SMALL.scaled(scale)
    large = small.scaled(10)
    folder = written(large, data)
    peaks = [
        statistics.median_low(
            _peak_in_new_process(folder, size.files, size.batch_size) for _ in range(rounds)
        )
        for size in (small, large)
    ]
    return {
        "file_bytes": small.sample_bytes,
        "batch_size": small.batch_size,
        "files": [small.files, large.files],
        "peak_bytes": peaks,
        "ratio": peaks[1] / peaks[0],
    }


if __name__ == "__main__":
    _stream_and_report(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
