"""What a reader has done."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from npystream.memory._batch import Batch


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
    """``"host"`` or ``"pinned"``; ``"none"`` before the reader has started."""


@dataclass(slots=True)
class Tally:
    """Running totals."""

    batches: int = 0
    samples: int = 0
    bytes_read: int = 0
    bytes_delivered: int = 0
    consumer_wait: float = 0.0

    def count(self, batches: Sequence[Batch], sign: int) -> None:
        """Add or subtract one job's batches, of which only the last can differ in size."""
        if batches:
            first, last, others = batches[0], batches[-1], len(batches) - 1
            self.batches += sign * len(batches)
            self.samples += sign * (others * len(first) + len(last))
            self.bytes_delivered += sign * (others * first.nbytes + last.nbytes)

    def plus(self, other: "Tally") -> "Tally":
        """Return the sum of both."""
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))
