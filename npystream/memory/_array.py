"""What a tensor and a batch have in common."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream.dtypes._names import describe
from npystream.memory._cuda import DeviceAllocator, note_stream
from npystream.memory._pool import Lease


class Array:
    """A typed range of a leased block, in C order and native byte order."""

    __slots__ = ("__weakref__", "_data", "_dtype", "_lease", "_offset", "_shape")

    _lease: Lease
    _offset: int
    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]
    _data: Any

    @property
    def data(self) -> Any:
        """The values, as a ``numpy.ndarray`` or a ``cupy.ndarray``. Nothing is copied.

        The memory is yours: it is not reused while this array or any view of it lives.
        """
        if self._data is None:
            lease = self._lease
            self._data = lease.allocator.wrap(lease, self._offset, self._shape, self._dtype)
        return self._data

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._shape

    @property
    def device(self) -> str:
        """``"cpu"`` or ``"cuda:N"``."""
        return self._lease.allocator.device

    @property
    def nbytes(self) -> int:
        """The size of the values in bytes."""
        return math.prod(self._shape) * self._dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """Return the values on the host: ``data`` itself, or a blocking copy from the GPU."""
        data, lease = self.data, self._lease
        if isinstance(data, np.ndarray):
            return data
        raw = np.empty(self.nbytes, np.uint8)
        if raw.size:
            with data.device:
                lease.allocator.wrap(lease, self._offset, raw.shape, raw.dtype).get(out=raw)
        return np.ndarray(self._shape, self._dtype, raw)

    def tolist(self) -> Any:
        """Return the values as nested Python lists."""
        return self.numpy().tolist()

    def record_stream(self, stream: object) -> None:
        """Declare a further CuPy or PyTorch stream that uses this memory.

        Once the last view has gone, the memory is not reused before the work queued on that
        stream has ended. Host memory is used by no stream, so on the CPU nothing is left to do.
        """
        handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", None))
        if not isinstance(handle, int):
            raise TypeError(f"expected a cupy.cuda.Stream or a torch.cuda.Stream, not {stream!r}")
        allocator = self._lease.allocator
        if not isinstance(allocator, DeviceAllocator):
            return
        index = getattr(stream, "device_id", getattr(stream, "device_index", -1))
        if index not in (-1, allocator.gpu.index):
            raise ValueError(
                f"the stream belongs to cuda:{index} but the data is on {self.device}; "
                "pass a stream of the data's device"
            )
        note_stream(self._lease, handle, stream)

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<{kind} of {describe(self._dtype)}, shape {self.shape}, on {self.device}>"
