"""One array on one device."""

from typing import Any, final

import numpy as np

from npystream.memory._array import Array
from npystream.memory._pool import Lease


@final
class Tensor(Array):
    """One array on the CPU or a GPU."""

    __slots__ = ()


def lend_tensor(lease: Lease, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    """Make a tensor over bytes that are already in place."""
    tensor = object.__new__(Tensor)
    tensor._lease, tensor._offset, tensor._shape, tensor._dtype = lease, offset, shape, dtype
    tensor._data = None
    return tensor
