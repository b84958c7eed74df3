"""What a reader has done, and what an engine holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from npystream.memory._batch import Batch

Yielded = Batch | dict[object, Batch] | tuple[Batch, ...]
"""What a reader yields at one step."""


def batches_of(step: Yielded) -> Iterable[Batch]:
    """Return the batches of one step."""
    return step.values() if isinstance(step, dict) else step if isinstance(step, tuple) else (step,)


@dataclass(frozen=True, kw_only=True)
class ReaderStats:
    """A snapshot of a reader's totals, over all its passes."""

    batches: int
    samples: int
    bytes_read: int
    """From storage: headers, short gaps and prefetched batches included."""
    bytes_delivered: int
    consumer_wait: float
    """Seconds for which the caller waited for a batch."""
    transport: str
    """The ways taken, joined by ``+``, as in ``"host+mmap"``; ``"none"`` before the start.

    It ends with ``h5py`` if that library has read any values.
    """


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """A snapshot of an engine. What callers hold is not counted."""

    host_bytes: int = 0
    """Payload in flight on the host, which counts against ``host_memory``."""
    device_bytes: int = 0
    host_cached_bytes: int = 0
    """Kept for reuse, pinned memory included."""
    device_cached_bytes: int = 0
    queue_depth: int = 0
    """Loads, saves, feed items and pieces of batches that wait for a worker or for memory."""
    queue_wait: float = 0.0
    """Seconds that loads have waited to begin, in total."""
    memory_waits: int = 0
    """How often a caller found a budget spent."""


@dataclass(slots=True)
class Tally:
    """Running totals."""

    batches: int = 0
    samples: int = 0
    bytes_read: int = 0
    bytes_delivered: int = 0
    consumer_wait: float = 0.0

    def count(self, batches: Sequence[Yielded], sign: int) -> None:
        """Add or subtract one job's batches. Unless ragged, only the last can differ in size."""
        if batches:
            first, last = [*batches_of(batches[0])], [*batches_of(batches[-1])]
            others = len(batches) - 1
            self.batches += sign * len(batches)
            self.samples += sign * (others * len(first[0]) + len(last[0]))
            alike = first[0]._origin is last[0]._origin  # a transform's batches each have their own
            if others and not (alike and all(one._origin.shapes is None for one in first)):
                nbytes = sum([one.nbytes for step in batches for one in batches_of(step)])
            else:
                nbytes = sum(
                    [
                        b.nbytes + (others and others * a.nbytes)
                        for a, b in zip(first, last, strict=True)
                    ]
                )
            self.bytes_delivered += sign * nbytes

    def plus(self, other: "Tally") -> "Tally":
        """Return the sum of both."""
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))
