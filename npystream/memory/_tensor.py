"""One array on one device."""

from typing import final

from npystream.dtypes._enums import DType, EnumDType, storage_of
from npystream.memory._array import Array
from npystream.memory._pool import Lease


@final
class Tensor(Array):
    """One array on the CPU or a GPU."""

    __slots__ = ()


def lend_tensor(lease: Lease, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Make a tensor over bytes that are already in place."""
    tensor = object.__new__(Tensor)
    tensor._lease, tensor._offset, tensor._shape = lease, offset, shape
    tensor._dtype = storage_of(dtype)
    tensor._enum = dtype if isinstance(dtype, EnumDType) else None
    tensor._data = None
    return tensor
