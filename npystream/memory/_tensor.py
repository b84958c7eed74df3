"""One array on one device."""

from typing import Any, final

from npystream.dtypes._enums import DType, EnumDType, storage_of
from npystream.memory._array import Array
from npystream.memory._construct import construct
from npystream.memory._construct_values import flatten
from npystream.memory._pool import Lease


@final
class Tensor(Array):
    """One array on the CPU or a GPU.

    The constructor always copies, and blocks until the copy has ended.

    Args:
        data: Python values or nested lists of them, enum members included; a NumPy, CuPy or DLPack
            array; or a ``Tensor`` or ``Batch``.
        dtype: A NumPy dtype or its name, a Python type, a PyTorch dtype, an ml_dtypes name or an
            ``Enum`` class. Left out, it is deduced from every element.
        device: Left out, the copy is where ``data`` is.

    Raises:
        InvalidDTypeError: No type is set and none can be deduced, or ``dtype`` makes no sense.
        UnsupportedDTypeError: The values have no fixed size.
        MismatchError: A value does not fit the type, or the nesting is ragged.
        DeviceError: The GPU is missing or has failed.
    """

    __slots__ = ()

    def __init__(self, data: object, *, dtype: object = None, device: object = None) -> None:
        shape, items = flatten(data)
        lease, target = construct(items, dtype, device)
        attach(self, lease, 0, shape, target)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.numpy(), self._enum or self._dtype, self.device)


def lend_tensor(lease: Lease, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Make a tensor over bytes that are already in place."""
    tensor = object.__new__(Tensor)
    attach(tensor, lease, offset, shape, dtype)
    return tensor


def attach(array: Array, lease: Lease, offset: int, shape: tuple[Any, ...], dtype: DType) -> None:
    """Set what a new tensor or batch refers to."""
    array._lease, array._offset, array._shape = lease, offset, shape
    array._dtype = storage_of(dtype)
    array._enum = dtype if isinstance(dtype, EnumDType) else None
    array._data = None


def _restore(values: object, dtype: DType, device: str) -> Tensor:
    return Tensor(values, dtype=dtype, device=device)
