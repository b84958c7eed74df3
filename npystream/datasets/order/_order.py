"""Which samples each rank takes at each step. Pure, and fixed for all later releases.

The shuffle is our own because NumPy does not keep its generators' streams stable. Checkpoints
and users' experiments rely on it: no constant or step of these shuffles may ever change.
"""

import hashlib
import math
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Ints
from npystream.io import native
from npystream.io.reading._indices import Indices, Order, scramble

Last = Literal["partial", "drop", "pad"]

END = -1
"""The position after an epoch's last sample, however long the epoch is."""
_ROUNDS = 6
_SMALL = 4096


class Permutation:
    """A shuffle of ``range(length)`` in constant memory.

    A position is two digits, each about the square root of the length, and a Feistel network
    adds a keyed hash of each to the other in turn. A result past the end goes round again. Few
    digits mix badly, so a short range is sorted by hash instead.
    """

    repeats = None

    def __init__(self, length: int, seed: int | str, epoch: int) -> None:
        secret = hashlib.blake2b(f"{seed} {epoch} {length}".encode(), digest_size=8 * _ROUNDS)
        self._keys = np.frombuffer(secret.digest(), "<u8").astype(np.uint64)
        self._length = length
        self._table: Ints | None = None

    def __call__(self, positions: Ints) -> Ints:
        if self._length <= _SMALL:
            if self._table is None:
                hashes = scramble(np.arange(self._length, dtype=np.uint64) + self._keys[0])
                self._table = np.argsort(scramble(hashes ^ self._keys[1]))
            return self._table[positions]
        values = self._scramble(positions.astype(np.uint64))
        while len(outside := np.flatnonzero(values >= self._length)):
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def apply(self, positions: Ints, turn: int = 0) -> Ints:
        """Permute the positions that lie ``turn`` further round. This may reuse the array."""
        if self._length <= _SMALL or not native.BUILT:
            return self((positions + turn) % self._length if turn else positions)
        native.extension.permute(self.native, positions, turn)
        return positions

    @cached_property
    def native(self) -> object:
        """The same for the extension, whose ``order.c`` must agree with this bit for bit."""
        if self._length <= _SMALL:
            return self(np.arange(self._length))
        side = math.isqrt(self._length - 1) + 1
        return native.extension.new_permutation(self._length, side, tuple(self._keys.tolist()))

    def _scramble(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        side = math.isqrt(self._length - 1) + 1
        radixes = np.uint64(side), np.uint64(-(-self._length // side))
        high = values // radixes[1]
        digits = [high, values - high * radixes[1]]
        for number, key in enumerate(self._keys):
            this = number % 2
            shift = scramble(digits[1 - this] + key) >> np.uint64(1)
            shift += digits[this]
            digits[this] = shift - shift // radixes[this] * radixes[this]  # `%` is not vectorised
        scrambled: NDArray[np.uint64] = digits[0] * radixes[1] + digits[1]
        return scrambled


class Shuffles:
    """Any number of shuffles of ``range(length)``: one permutation twice, after two rotations."""

    def __init__(self, length: int, name: str) -> None:
        self._length, self._key = length, int(key_of(name))
        self._permutation = Permutation(length, name, 1)
        self._latest = -1, [0, 0]

    def __call__(self, positions: Ints, numbers: Ints | int, first: int = 0) -> Ints:
        """Return what shuffle ``first + number`` has at each position."""
        low, high = (numbers,) * 2 if isinstance(numbers, int) else (numbers.min(), numbers.max())
        if low == high:
            if (latest := self._latest)[0] != (number := first + int(low)):
                latest = self._latest = number, self._turns(np.array([0]), number)[:, 0].tolist()
            turned = self._permutation.apply(positions.copy(), latest[1][0])
            return self._permutation.apply(turned, latest[1][1])
        if high - low < len(positions):
            both = self._turns(np.arange(low, high + 1), first).take(numbers - low, axis=1)
        else:
            both = self._turns(np.asarray(numbers), first)
        for turns in both:
            positions = positions + turns
            positions -= self._length * (positions >= self._length)
            positions = self._permutation.apply(positions)
        return positions

    def _turns(self, numbers: Ints, first: int) -> Ints:
        """Return each shuffle's first rotation, and then each one's second."""
        hashes = numbers.view(np.uint64) + np.uint64((self._key + first) % 2**64)
        return np.array([scramble(hashes) % np.uint64(self._length) for _ in range(2)], np.int64)


def key_of(name: str) -> np.uint64:
    """Return a random word that follows from a name."""
    return np.uint64(int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()))


def repeats_in(indices: Ints) -> Ints:
    """Count, for each position, the earlier ones that have its index."""
    order = indices.argsort(kind="stable")
    ordered, repeats = indices[order], np.empty_like(order)
    repeats[order] = np.arange(len(order)) - ordered.searchsorted(ordered)
    return repeats


class Drawn:
    """A sampler's indices for one epoch."""

    def __init__(self, indices: Ints) -> None:
        self.native = np.ascontiguousarray(indices)

    def __call__(self, positions: Ints) -> Ints:
        return self.native[positions]

    @cached_property
    def repeats(self) -> Ints:
        """For each position, how many earlier ones have its index."""
        return repeats_in(self.native)


class Schedule:
    """One rank's share of one epoch, from the global position ``start`` on."""

    def __init__(
        self,
        *,
        length: int,
        batch_size: int,
        shard: tuple[int, int],
        last: Last,
        start: int = 0,
        order: Order | None = None,
    ) -> None:
        self.length, self.start = length, (start := length if start == END else start)
        self._batch_size, self._order = batch_size, order
        self._rank, self._world = shard
        left, self._stride = length - start, batch_size * self._world
        self._global_steps = left // self._stride if last == "drop" else -(-left // self._stride)
        self._real = len(range(self._rank, left, self._world))
        self._samples = self._real if last == "partial" else self._global_steps * batch_size
        self.steps = -(-self._samples // batch_size)

    def samples(self, first: int, steps: int) -> int:
        """Count the samples in ``steps`` batches from step ``first``."""
        return min(steps * self._batch_size, self._samples - first * self._batch_size)

    def choose(self, first: int, steps: int) -> tuple[Indices, NDArray[np.bool_] | None]:
        """Return those samples' indices, and which are not padding if any is."""
        begin = first * self._batch_size
        end = begin + self.samples(first, steps)
        # Padding wraps round to the epoch's first samples.
        position = begin * self._world + self.start + self._rank
        indices = Indices(position, self._world, end - begin, self.length, self._order)
        valid = None if end <= self._real else np.arange(begin, end) < self._real
        return indices, valid

    def place(self, step: int) -> int:
        """Return the global position of a batch's first sample."""
        return self.start + step * self._stride + self._rank

    def position(self, steps: int) -> int:
        """Return the global position after ``steps``."""
        return END if steps >= self._global_steps else self.start + steps * self._stride
