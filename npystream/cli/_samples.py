"""Generated sample files, for a benchmark without data of its own."""

import errno
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream.cli._terminal import progress
from npystream.cli._verification import leaves

_DEFAULT_BYTES = 256 * 2**20
_DEFAULT_MOST_FILES = 16_384
# What a header and the rounding to whole blocks add to a file, generously.
_FILE_OVERHEAD = 8192


def _sample(dtype: np.dtype[Any], shape: tuple[int, ...], seed: int) -> NDArray[Any]:
    """Make an array of random bits, so that any misplaced byte shows."""
    words = np.random.PCG64(seed).random_raw(math.prod(shape) * dtype.itemsize // 8 + 1)
    sample: NDArray[Any] = np.ndarray(shape, dtype, buffer=words)
    # Only in these two kinds are some bit patterns not values.
    for leaf in leaves(sample):
        if leaf.dtype.kind == "b":
            leaf.view(np.uint8)[...] &= 1
        elif leaf.dtype.kind == "U" and leaf.itemsize:
            codes = leaf[..., np.newaxis].view(f"{leaf.dtype.byteorder}u4")
            codes[...] = codes % 26 + ord("a")
    return sample


@contextmanager
def generated(
    dtype: np.dtype[Any], shape: tuple[int, ...], count: int | None
) -> Iterator[list[str]]:
    """Write files into a temporary folder, yield their paths, and remove the folder.

    Raises:
        OSError: The temporary folder lacks room. Nothing has been written.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if count is None:
        count = min(max(_DEFAULT_BYTES // max(nbytes, 1), 1), _DEFAULT_MOST_FILES)
    parent = tempfile.gettempdir()
    needed, free = count * (nbytes + _FILE_OVERHEAD), shutil.disk_usage(parent).free
    if needed > free:
        raise OSError(
            errno.ENOSPC,
            f"the files need {needed // 10**6:,} MB and {free // 10**6:,} MB are free; "
            "lower --count or --shape, or set TMPDIR to a folder with more room",
            parent,
        )
    with tempfile.TemporaryDirectory(prefix="npystream-bench-") as folder:
        paths = [os.path.join(folder, f"{index:08}.npy") for index in range(count)]
        with progress("Generating", count) as advance, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Stored array in format")
            for index, path in enumerate(paths):
                np.save(path, _sample(dtype, shape, index), allow_pickle=False)
                advance(1)
        yield paths
