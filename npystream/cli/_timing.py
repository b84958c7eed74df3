"""Timed passes over a list of files, by npystream and by ``np.load``."""

import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import numpy as np
from numpy.typing import NDArray

import npystream as ns
from npystream.cli._system import drop_from_cache, storage_bytes
from npystream.cli._terminal import Advance, progress
from npystream.cli._verification import numpy_load

# Passes are repeated until either is reached.
_ENOUGH_SECONDS = 1.0
_ENOUGH_PASSES = 50


@dataclass(frozen=True, kw_only=True)
class Speed:
    """One loader's figures. Rates are of the median pass; latencies are of all batches."""

    gb_per_s: float
    samples_per_s: float
    batch_latency_p50_ms: float
    batch_latency_p99_ms: float
    passes: int


class Stopwatch:
    """Notes when each batch of one pass arrives."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self.times: list[float] = []
        self.samples = 0
        self.nbytes = 0

    def start(self) -> None:
        """Mark the start of the pass."""
        self.times.append(time.perf_counter())

    def lap(self, samples: int, nbytes: int) -> None:
        """Mark the arrival of a batch."""
        self.times.append(time.perf_counter())
        self.samples += samples
        self.nbytes += nbytes
        self._advance(samples)


def stream_pass(make_reader: Callable[[], ns.Reader[ns.Batch]], watch: Stopwatch) -> None:
    """Pass over the files with a new reader, so that nothing was read ahead of the clock."""

    async def consume() -> None:
        watch.start()
        async with make_reader() as reader:
            async for batch in reader:
                watch.lap(len(batch), batch.data.nbytes)

    anyio.run(consume)


def _upload(batch: NDArray[Any], device: str) -> None:
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(int(device.removeprefix("cuda:"))):
        # As bytes, because CuPy converts only numeric arrays.
        cupy.asarray(batch.ravel().view(np.uint8))
        cupy.cuda.get_current_stream().synchronize()


def numpy_pass(
    paths: Sequence[str], member: str | None, batch_size: int, device: str, watch: Stopwatch
) -> None:
    """Pass over the files as a plain program would: load, stack and, for a GPU, upload."""
    watch.start()
    for first in range(0, len(paths), batch_size):
        samples = [numpy_load(path, member) for path in paths[first : first + batch_size]]
        # Left to itself, np.stack repacks records, and the batches would differ in size.
        batch = np.stack(samples, dtype=samples[0].dtype.newbyteorder("="))
        if device != "cpu" and batch.nbytes:
            _upload(batch, device)
        watch.lap(len(batch), batch.nbytes)


def time_passes(
    name: str, one_pass: Callable[[Stopwatch], None], paths: Sequence[str], *, cold: bool
) -> tuple[Speed, float]:
    """Repeat a pass for a stable figure. Also return the bytes that a pass had from storage."""
    watches: list[Stopwatch] = []
    from_storage = 0
    with progress(f"Timing {name}", len(paths)) as advance:
        deadline = time.monotonic() + _ENOUGH_SECONDS
        while not watches or (len(watches) < _ENOUGH_PASSES and time.monotonic() < deadline):
            if cold:
                drop_from_cache(paths)
            watches.append(Stopwatch(advance))
            before = storage_bytes()
            one_pass(watches[-1])
            from_storage += storage_bytes() - before
    seconds = statistics.median(watch.times[-1] - watch.times[0] for watch in watches)
    waits = np.concatenate([np.diff(watch.times) for watch in watches])
    speed = Speed(
        gb_per_s=watches[0].nbytes / seconds / 1e9,
        samples_per_s=watches[0].samples / seconds,
        batch_latency_p50_ms=float(np.percentile(waits, 50)) * 1e3,
        batch_latency_p99_ms=float(np.percentile(waits, 99)) * 1e3,
        passes=len(watches),
    )
    return speed, from_storage / len(watches)
