"""How much memory the chunks that rows share need, in each order of reading. Pure."""

import math
from typing import NamedTuple

from npystream.io.formats._chunked import grid_of
from npystream.io.formats._format import StoredArray
from npystream.io.reading._chunk_grid import chunks_of, members_of
from npystream.io.reading._decoded_chunks import ENTRY_BYTES
from npystream.io.reading._sample_read import SampleRead

_MARGIN = 64 << 20
"""For the chunks that lie between the pieces of several workers."""
_WASTEFUL = 3
"""From this many samples to a chunk on, decoding it for each is worth a warning."""
_MOST_WINDOW = 64


class Bands(NamedTuple):
    """A band is the chunks that lie side by side in some rows of an array, or of its members."""

    nbytes: int
    """Of those in one band that are read."""
    total: int
    """Of all the bands, in all the files."""
    samples: int
    """How many start in one band."""
    reach: int
    """How many bands a sample touches."""
    chunk: int
    path: str

    @classmethod
    def of(
        cls,
        stored: StoredArray,
        files: int,
        path: str,
        cut: tuple[int, int],
        read: SampleRead | None,
    ) -> "Bands | None":
        """Describe an array, unless its rows share no chunk.

        ``cut`` is the bytes from one sample to the next, and from a sample's first row to its last.
        ``read`` is what every sample takes, if that is the same.
        """
        nbytes = total = samples = reach = largest = 0
        for member in members_of(stored) if stored.nbytes else ():
            storage = chunks_of(member)
            hop, span = (abs(size) // storage.strides[0] for size in cut)
            side, (count, *others) = storage.shape[0], grid_of(member.shape, storage.shape)
            if side == 1 and span < hop:
                continue
            band = _touched(member, others, read) * (storage.chain.nbytes + ENTRY_BYTES)
            nbytes, total = nbytes + band, total + band * count * files
            samples = max(samples, -(-min(side, member.shape[0]) // max(hop, 1)))
            reach, largest = max(reach, -(-span // side) + 1), max(largest, storage.chain.widest)
        return cls(nbytes, total, samples, reach, largest, path) if nbytes else None


def _touched(member: StoredArray, grid: list[int], read: SampleRead | None) -> int:
    """Return at most how many chunks of a band a sample touches."""
    if read is None or read.sections is None:
        return math.prod(grid)
    storage, counts = chunks_of(member), [1] * len(grid)
    for picks, stride in zip(*read.sections[:2], strict=True):
        if (
            len(picks) > 1
            and abs(stride) in storage.strides[1:]
            and abs(stride) < storage.strides[0]
        ):
            axis = storage.strides.index(abs(stride))
            ends = picks if isinstance(picks, tuple) else (picks[0], picks[-1])
            across = -(-(max(ends) - min(ends)) // storage.shape[axis]) + 1
            counts[axis - 1] = min(len(picks), across, grid[axis - 1])
    return math.prod(counts)


class SharedChunks:
    """The bands of each kind of array in each column, and the ``room`` that there is for them."""

    def __init__(self, columns: list[list[Bands]], room: int) -> None:
        self._columns, self._room = [kinds for kinds in columns if kinds], room
        self._total = sum(bands.total for kinds in columns for bands in kinds)

    def size(self, *, in_order: bool, blocks: tuple[int, int] | None) -> int:
        """Return the memory with which each chunk is decoded once, or else all that there is."""
        wanted = self._total
        if in_order:
            wanted = 2 * self._at_once(1, 1) + _MARGIN
        elif blocks and all(b.samples <= blocks[0] for kinds in self._columns for b in kinds):
            wanted = 2 * self._at_once(*blocks) + _MARGIN
        return min(wanted, self._total, self._room)

    def doubt(self, *, shuffled: bool) -> str | None:
        """Say so if chunks will be decoded many times over."""
        every = [bands for kinds in self._columns for bands in kinds]
        if not every or self._total <= self._room or max(b.chunk for b in every) > self._room:
            return None
        if not (tall := [(b.samples, b.path) for b in every if b.samples >= _WASTEFUL]):
            return None
        # In a stack or a pair, the tallest chunks decide, unless blocks of theirs would not fit.
        fitting = {n for n in {n for n, _ in tall} if self._at_once(n, 2) <= self._room}
        size, path = max((pair for pair in tall if pair[0] in fitting), default=min(tall))
        least = sum(max(bands.nbytes for bands in kinds) for kinds in self._columns)
        waste = f"{path}: {size:,} samples share each chunk, which will be decoded for each of them"
        if least > self._room:
            return (
                f"{waste}, since the chunks of one sample take {least:,} bytes, more than half of "
                f"host_memory; raise Engine(host_memory=...) to {4 * least:,} or more"
                + f", and pass shuffle=ns.Blocks({size}, 2)"
                * shuffled
            )
        if not shuffled:
            return None
        window = min(max(self._room // (2 * self._at_once(size, 1)), 2), _MOST_WINDOW)
        return (
            f"{waste} under shuffle=True, since the {self._total:,} bytes of chunks do not fit in "
            f"half of host_memory; pass shuffle=ns.Blocks({size}, {window}) to decode each once, "
            "or raise Engine(host_memory=...); Blocks(1, 1) is a full shuffle without this warning"
        )

    def _at_once(self, size: int, window: int) -> int:
        """Return the bytes of the bands that a window of blocks touches."""
        return window * sum(
            max((-(-size // b.samples) + b.reach - 1) * b.nbytes for b in kinds)
            for kinds in self._columns
        )
