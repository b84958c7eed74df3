"""Comparing what a reader delivers with what NumPy, h5py or zarr-python reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import npystream as ns
from npystream.cli._recipe import Recipe
from npystream.cli._terminal import Advance
from npystream.cli._workload import Workload
from npystream.errors import MismatchError
from npystream.io.formats._reference import numpy_pad


def leaves(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield a view of each innermost field of a record array, or else the array itself."""
    if array.dtype.names is None:
        yield array
    else:
        for name in array.dtype.names:
            yield from leaves(array[name])


def same_bits(found: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Tell whether ``found`` is ``expected`` in native byte order.

    Bytes are compared because NaN differs from itself, and field by field because the padding
    between a record's fields means nothing.
    """
    if found.shape != expected.shape or found.dtype != expected.dtype.newbyteorder("="):
        return False
    pairs = zip(leaves(found), leaves(expected), strict=True)
    return all(a.tobytes() == (b if b.dtype.isnative else b.byteswap()).tobytes() for a, b in pairs)


def _agree(found: NDArray[Any], expected: NDArray[Any], recipe: Recipe) -> bool:
    if recipe.ragged == "pad" and found.shape != expected.shape:
        numpy_pad(expected, padded := np.zeros(found.shape, expected.dtype))
        expected = padded
    if same_bits(found, expected):
        return True
    if recipe.cast is None or (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    # Casts differ in the bits that they give a NaN, which alone is unequal to itself.
    pairs = zip(leaves(found), leaves(expected), strict=True)
    with np.errstate(invalid="ignore"):
        return all(((a == b) | ((a != a) & (b != b))).all() for a, b in pairs)


def verify(reader: ns.Reader[ns.Batch], work: Workload, advance: Advance) -> int:
    """Check that one pass of ``reader`` gives each sample once, as the peer reads it.

    Raises:
        MismatchError: A sample differs, or there are too few or too many.
    """
    oracle, count = work.oracle(), work.samples
    seen, streamed = np.zeros(count, bool), 0
    for batch in reader:
        dense = None if None in batch.shape else batch.numpy()
        indices, shapes = batch.indices, batch.shapes
        assert indices is not None
        for row, (path, expected) in enumerate(oracle(indices)):
            found = batch[row].numpy() if dense is None else dense[row, ...]
            if shapes[row] != expected.shape or not _agree(found, expected, work.recipe):
                raise MismatchError(
                    f"the streamed sample differs from what {work.peer} reads; unless the file "
                    "changed meanwhile, this is a fault in npystream",
                    path=path,
                )
        seen[indices] = True
        streamed += len(batch)
        advance(len(batch))
    if streamed != count or not seen.all():
        raise MismatchError(
            f"{streamed} samples were streamed, {seen.sum()} of them distinct; expected {count}"
        )
    return streamed
