"""The caller's function on each batch: its call, its results, and what they cost."""

import inspect
import math
import reprlib
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from npystream._typing import Bytes
from npystream.datasets._array import plain_array
from npystream.dtypes._byte_order import native
from npystream.dtypes._enums import DType
from npystream.engine.scheduling._budget import Cost
from npystream.engine.scheduling._stats import Yielded, batches_of
from npystream.errors import Error, MismatchError
from npystream.io.reading._batch_layout import PIECE_BYTES, aligned
from npystream.memory._array import Array
from npystream.memory._batch import Batch, Origin, lend_batches
from npystream.memory._construct_foreign import OnGpu, borrow, is_array
from npystream.memory._pool import Lease
from npystream.memory._slabs import block_size, shared_slab_size

TransformFunction = Callable[[Any, np.random.Generator], Any]

_JOB_SECONDS = 0.004
"""Quick batches share a job for about this long. No batch is delivered before its job has ended."""
_MOST_STEPS = 128


class _Output(NamedTuple):
    """One returned array, and its place in the block of its step."""

    data: Bytes
    offset: int
    dtype: DType
    shape: tuple[Any, ...]
    origin: Origin
    first: int


class Result(NamedTuple):
    """What the function returned for one step, on the host."""

    outputs: list[_Output]
    keys: list[Any] | None
    is_tuple: bool

    @property
    def nbytes(self) -> int:
        """The size of the block for all outputs."""
        return self.outputs[-1].offset + len(self.outputs[-1].data)

    def step(self, lease: Lease) -> Yielded:
        """Return what the reader yields, once the outputs have been copied to ``lease``."""
        batches = [
            lend_batches(lease, dtype, origin, [(first, offset, shape)])[0]
            for _, offset, dtype, shape, origin, first in self.outputs
        ]
        if self.keys is None:
            return batches[0]
        return tuple(batches) if self.is_tuple else dict(zip(self.keys, batches, strict=True))


class Transform:
    """One reader's function. Workers update the measures without a lock; a lost update recurs."""

    def __init__(self, function: TransformFunction, seed: int) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                "transform must be a plain function of (batch, rng), which workers can call, not "
                + reprlib.repr(function)
            )
        with suppress(ValueError):  # some built-in functions do not tell their signatures
            try:
                inspect.signature(function, follow_wrapped=False).bind("batch", "rng")
            except TypeError:
                raise TypeError(
                    f"transform is called with (batch, rng), which {reprlib.repr(function)} does "
                    "not take; wrap it, as in lambda batch, rng: f(batch.data)"
                ) from None
        self._function, self._seed = function, seed
        self.block = 0
        """The largest block that a step's outputs have needed; 0 until there has been one."""
        self.most_steps = 1
        """How many batches are worth putting in one job."""
        self.revision = 0
        """Changes when jobs should be sized anew."""
        self._seconds = 0.0

    @property
    def widest(self) -> int:
        """The most batches in a job, however quick they are."""
        return min(_MOST_STEPS, PIECE_BYTES // (self.block or 1))

    def slabs_for(self, blocks: int) -> int:
        """Return how many slabs hold the outputs of so many steps."""
        block = self.block
        return math.ceil(blocks / (shared_slab_size(block) // block)) if block else 1

    def cost(self, reading: Cost, steps: int, *, on_gpu: bool) -> Cost:
        """Return a job's memory, given that for reading it to the host."""
        block = self.block or reading.kept // steps
        return Cost(steps * block, sum(reading) + block * (1 + on_gpu))

    def __call__(self, step: Yielded, epoch: int, place: int) -> Result:
        """Transform one step, whose first sample has this place in its epoch."""
        began = perf_counter()
        # The last word sets these streams apart from those of region functions.
        bits = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=(epoch, place, 0)))
        given = step.copy() if isinstance(step, dict) else step
        try:
            returned = self._function(given, np.random.Generator(bits))
        except (Error, OSError, MemoryError) as error:  # kept errors of other kinds gain this later
            error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
            raise
        result = _result(returned, step)
        self._measure(perf_counter() - began, block_size(result.nbytes))
        return result

    def _measure(self, seconds: float, block: int) -> None:
        self._seconds += (seconds - self._seconds) / (8 if self.block else 1)
        most = max(int(_JOB_SECONDS / (self._seconds + 1e-6)), 1)
        if block > self.block or not self.most_steps / 2 < most < self.most_steps * 2:
            self.block, self.most_steps = max(block, self.block), most
            self.revision += 1


def _result(returned: object, step: Yielded) -> Result:
    keys: list[Any] | None = None
    arrays = [returned]
    if isinstance(returned, Mapping):
        keys, arrays = list(returned), list(returned.values())
    elif isinstance(returned, tuple):
        keys, arrays = list(range(len(returned))), list(returned)
    if not arrays:
        raise _not_arrays(returned, None)
    inputs, outputs, offset = list(batches_of(step)), [], 0
    by_key = step if isinstance(step, dict) else dict(enumerate(inputs))
    usual = next((batch for batch in inputs if batch._origin.has_files), inputs[0])
    for key, array in zip(keys or [None], arrays, strict=True):
        if isinstance(array, Batch) and _is_ragged_input(array, inputs):
            outputs.append(_still_ragged(array, offset))
        else:
            outputs.append(_output(array, key, by_key.get(key), usual, offset))
        offset += aligned(len(outputs[-1].data))
    return Result(outputs, keys, isinstance(returned, tuple))


def _is_ragged_input(batch: Batch, inputs: list[Batch]) -> bool:
    return batch._origin.offsets is not None and any(batch is given for given in inputs)


def _still_ragged(batch: Batch, at: int) -> _Output:
    """Pass on an input that was read with ``ragged="keep"``."""
    assert batch._origin.offsets is not None
    origin = replace(batch._origin, offsets=batch._origin.offsets - batch._offset + at)
    data = np.asarray(batch._lease)[batch._offset :][: batch.nbytes]
    outline = len(batch), *[None] * (len(batch.shape) - 1)
    return _Output(data, at, batch.dtype, outline, origin, batch._first)


def _output(array: object, key: object, namesake: Batch | None, usual: Batch, at: int) -> _Output:
    """An output is described as the input with its key is, if that has files."""
    source = namesake if namesake is not None and namesake._origin.has_files else usual
    origin = replace(source._origin, shapes=None, offsets=None)
    values = array if isinstance(array, np.ndarray) else borrow(array) if is_array(array) else None
    if values is None or isinstance(values, OnGpu):
        raise _not_arrays(array, key)
    if values.shape[:1] != (len(usual),):
        raise MismatchError(
            f"transform returned an array of shape {values.shape}{_under(key)} for a batch of "
            f"{len(usual)}; return one row for each sample, and a mask for those to be dropped"
        )
    values = plain_array(values)
    values = np.ascontiguousarray(values, native(values.dtype))
    padded = usual if namesake is None else namesake
    if values.shape == padded.shape:
        origin.shapes = padded._origin.shapes
    data = values.reshape(-1).view(np.uint8) if values.nbytes else np.empty(0, np.uint8)
    dtype = array.dtype if isinstance(array, Array) else values.dtype
    return _Output(data, at, dtype, values.shape, origin, source._first)


def _not_arrays(found: object, key: object) -> TypeError:
    return TypeError(
        "transform must return an array on the host, or a dict or tuple of such arrays, but "
        f"returned {reprlib.repr(found)}{_under(key)}; after changing the batch in place, return it"
    )


def _under(key: object) -> str:
    return "" if key is None else f" under the key {key!r}"
