"""Timed passes over a list of files, by npystream and by its peer."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import numpy as np
from numpy.typing import NDArray

import npystream as ns
from npystream._trace import note
from npystream.cli._system import drop_from_cache, storage_bytes
from npystream.cli._terminal import Advance, progress
from npystream.cli._workload import Workload
from npystream.io.formats._reference import numpy_pad
from npystream.memory._gpu import Gpu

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


class Timing(NamedTuple):
    """A loader's figures, and what the diagnosis needs besides."""

    speed: Speed
    from_storage: float
    """The bytes that a pass had from storage."""
    consumer: float
    """The consumer's share of the time."""
    delivered: float
    """Bytes per second, with padding."""


class Stopwatch:
    """The consumer of one pass. It notes each batch's wait, then sleeps ``step`` seconds."""

    def __init__(self, advance: Advance = lambda _count: None, step: float = 0.0) -> None:
        self._advance, self._step = advance, step
        self._began = self._asked = 0.0
        self.waits: list[float] = []
        self.samples = 0
        self.nbytes = 0
        self.transport = ""

    @property
    def seconds(self) -> float:
        """The length of the pass so far."""
        return self._asked - self._began

    def start(self) -> None:
        self._began = self._asked = time.perf_counter()

    def lap(self, samples: int, nbytes: int) -> None:
        """Mark the arrival of a batch, and work on it."""
        arrived = time.perf_counter()
        self.waits.append(arrived - self._asked)
        self.samples += samples
        self.nbytes += nbytes
        self._advance(samples)
        self._asked = arrived
        if self._step:
            time.sleep(self._step)
            self._asked = time.perf_counter()
            note("step", arrived, self._asked)


def stream_pass(make_reader: Callable[[], ns.Reader[ns.Batch]], watch: Stopwatch) -> None:
    """Pass over the files with a new reader, so that nothing was read ahead of the clock."""

    async def consume() -> None:
        watch.start()
        async with make_reader() as reader:
            async for batch in reader:
                # Taking the arrays is a part of the wait, as it is for any consumer.
                parts = batch if None in batch.shape else [batch]
                watch.lap(len(batch), sum(part.data.nbytes for part in parts))
            watch.transport = reader.stats().transport

    anyio.run(consume)


def _upload(batch: NDArray[Any], device: str) -> None:
    gpu = Gpu(device)
    with gpu.calls("upload a batch"):
        # As bytes, because CuPy converts only numeric arrays.
        gpu.cupy.asarray(batch.ravel().view(np.uint8))
        gpu.cupy.cuda.get_current_stream().synchronize()


def peer_pass(work: Workload, device: str, watch: Stopwatch) -> None:
    """Pass over the files as a plain program would: load, stack or pad and, for a GPU, upload."""
    order, fetch = work.order(), work.oracle()
    watch.start()
    for first in range(0, len(order), work.batch_size):
        samples = [sample for _, sample in fetch(order[first : first + work.batch_size])]
        parts = _collate(samples, work.recipe.ragged)
        for part in parts:
            if device != "cpu" and part.nbytes:
                _upload(part, device)
        watch.lap(len(samples), sum(part.nbytes for part in parts))


def _collate(samples: list[NDArray[Any]], ragged: str) -> list[NDArray[Any]]:
    """Return a batch as one array or, if its samples keep their shapes, as one for each."""
    # Left to itself, np.stack repacks records, and the batches would differ in size.
    dtype = samples[0].dtype.newbyteorder("=")
    if ragged == "error":
        return [np.stack(samples, dtype=dtype)]
    if ragged == "keep":  # a mapped row has not been read yet, so it is copied
        return [np.require(sample, dtype, ["C", "W"]) for sample in samples]
    shape = map(max, zip(*(sample.shape for sample in samples), strict=True))
    batch = np.zeros((len(samples), *shape), dtype)
    for place, sample in enumerate(samples):
        numpy_pad(sample, batch[place, ...])
    return [batch]


def time_passes(
    name: str, one_pass: Callable[[Stopwatch], None], work: Workload, nbytes: int, *, cold: bool
) -> Timing:
    """Repeat a pass, whose samples hold ``nbytes``, for a stable figure."""
    watches: list[Stopwatch] = []
    from_storage = 0
    with progress(f"Timing {name}", work.samples) as advance:
        deadline = time.monotonic() + _ENOUGH_SECONDS
        while not watches or (len(watches) < _ENOUGH_PASSES and time.monotonic() < deadline):
            if cold:
                drop_from_cache(work.on_disk[0])
            watches.append(Stopwatch(advance, work.step))
            before = storage_bytes()
            one_pass(watches[-1])
            from_storage += storage_bytes() - before
    seconds = statistics.median(watch.seconds for watch in watches)
    waits = np.concatenate([watch.waits for watch in watches])
    speed = Speed(
        gb_per_s=nbytes / seconds / 1e9,
        samples_per_s=watches[0].samples / seconds,
        batch_latency_p50_ms=float(np.percentile(waits, 50)) * 1e3,
        batch_latency_p99_ms=float(np.percentile(waits, 99)) * 1e3,
        passes=len(watches),
    )
    consumer = statistics.median(1 - sum(watch.waits) / watch.seconds for watch in watches)
    delivered = watches[0].nbytes / seconds
    return Timing(speed, from_storage / len(watches), consumer if work.step else 0.0, delivered)
