"""What a tensor and a batch have in common."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from npystream.dtypes._enums import EnumDType
from npystream.dtypes._names import describe
from npystream.dtypes._table import require
from npystream.errors import MismatchError
from npystream.memory._cuda import DeviceAllocator
from npystream.memory._dlpack import HOST, DeviceExport, dlpack_device, host_capsule
from npystream.memory._export import cuda_array_interface, to_jax, to_torch
from npystream.memory._pool import Lease
from npystream.memory._streams import note_stream, stream_handle


class Array:
    """A typed range of a leased block, in C order and native byte order."""

    __slots__ = ("__weakref__", "_data", "_dtype", "_enum", "_lease", "_offset", "_shape")

    _lease: Lease
    _offset: int
    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]  # the storage type, also for an enum
    _enum: EnumDType | None
    _data: Any
    _download: ClassVar[Callable[["Array"], Awaitable[NDArray[Any]]]]
    """Set by the engine, which lies in a layer above."""

    @property
    def data(self) -> Any:
        """The values, as a ``numpy.ndarray`` or a ``cupy.ndarray``. Nothing is copied.

        The memory is yours: it is not reused while this array or any view of it lives.

        Raises:
            MismatchError: This is a ragged batch.
        """
        if self._data is None:
            lease, self._data = self._lease, self._values()
            if lease.block.host is None:
                start, stop = lease.exposed
                lease.exposed = min(start, self._offset), max(stop, self._offset + self.nbytes)
        return self._data

    @property
    def dtype(self) -> np.dtype[Any] | EnumDType:
        """The type of the values. An enum's ``data`` and exports have its ``storage`` type."""
        return self._dtype if self._enum is None else self._enum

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
        lease = self._lease
        if not isinstance(lease.allocator, DeviceAllocator):
            data: NDArray[Any] = self.data
            return data
        self._check_dense()
        raw = np.empty(self.nbytes, np.uint8)
        if raw.size:
            with lease.allocator.gpu.calls("copy an array to the host"):
                lease.allocator.wrap(lease, self._offset, raw.shape, raw.dtype).get(out=raw)
        return np.ndarray(self._shape, self._dtype, raw)

    async def to_host(self) -> NDArray[Any]:
        """Like :meth:`numpy`, without blocking the loop.

        A copy from the GPU comes after the work queued on the caller's current stream.
        """
        return self.numpy() if self.device == "cpu" else await self._download()

    def tolist(self) -> Any:
        """Return the values as nested Python lists, with members for an enum's values.

        Raises:
            MismatchError: A value, such as one written through ``data``, is not in the enum.
        """
        values = self.numpy()
        if self._enum is None:
            return values.tolist()
        enum = self._enum.enum
        known = {member.value: member for member in enum}
        try:
            members = [known[value] for value in values.ravel().tolist()]
        except KeyError as error:
            raise MismatchError(
                f"{error.args[0]} is not a value of the enum {enum.__name__}; use "
                ".numpy().tolist() for the plain integers"
            ) from None
        return np.fromiter(members, object, len(members)).reshape(values.shape).tolist()

    def torch(self) -> Any:
        """Return a ``torch.Tensor`` that shares this memory and keeps it alive.

        On a GPU the memory is not reused before the work on PyTorch's current stream has ended.
        Declare other streams with :meth:`record_stream`; PyTorch's own method ignores this memory.

        Raises:
            UnsupportedDTypeError: PyTorch has no such type.
            DeviceError: The data is on a GPU, and PyTorch cannot use CUDA.
            ModuleNotFoundError: PyTorch is not installed.
        """
        self._check_dense()
        return to_torch(self, self._dtype, self._lease)

    def jax(self) -> Any:
        """Return a ``jax.Array``. Do not write to ``data`` afterwards.

        On the CPU it shares this memory, if that is aligned for JAX. On a GPU, JAX makes a copy in
        the order of its own work, and this memory is not reused before that copy has ended.

        Raises:
            UnsupportedDTypeError: JAX has no such type, or would narrow it.
            DeviceError: The data is on a GPU, and JAX cannot use CUDA.
            ModuleNotFoundError: JAX is not installed.
        """
        self._check_dense()
        return to_jax(self._device_export() or self, self._dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self._lease)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Return a capsule that keeps the memory alive, and fence it on ``stream``.

        Raises:
            UnsupportedDTypeError: DLPack cannot carry the type.
            BufferError: ``dl_device`` is another GPU, or takes a copy and ``copy`` is false.
        """
        self._check_dense()
        require(self._dtype, "dlpack")
        here = self.__dlpack_device__()
        target = here if dl_device is None else tuple(dl_device)
        if target not in (here, HOST):
            raise BufferError(
                f"data on {self.device} cannot be exported to the DLPack device {target}; "
                "read it with that device=, or move it after importing it"
            )
        if (export := self._device_export()) is None:
            data = self.data
            if stream not in (None, -1):
                raise ValueError(f"stream must be None for data on the CPU, not {stream!r}")
            return host_capsule(data.copy() if copy else data, max_version, copied=bool(copy))
        if target == HOST:
            if copy is not None and not copy:
                raise BufferError(
                    f"data on {self.device} reaches the CPU only as a copy; leave out copy=False"
                )
            return host_capsule(self.numpy(), max_version, copied=True)
        if copy:
            export = export.copy()
        return export.__dlpack__(stream=stream, max_version=max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if (export := self._device_export()) is None:
            raise AttributeError("data on the CPU has no __cuda_array_interface__")
        return cuda_array_interface(export)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        data = self._values()
        if not isinstance(data, np.ndarray):
            raise TypeError(
                f"the data is on {self.device}, and is not copied to the host implicitly; call "
                '.numpy() for a copy, use .data for the CuPy array, or read with device="cpu"'
            )
        return np.array(data, dtype, copy=copy)

    def record_stream(self, stream: object) -> None:
        """Declare a further CuPy, PyTorch or ``__cuda_stream__`` stream that uses this memory.

        Once the last view has gone, the memory is not reused before the work queued on that
        stream has ended. Host memory is used by no stream, so on the CPU nothing is left to do.
        """
        handle = stream_handle(stream)
        allocator = self._lease.allocator
        if not isinstance(allocator, DeviceAllocator):
            return
        index = getattr(stream, "device_id", getattr(stream, "device_index", -1))
        if index not in (-1, allocator.gpu.index):
            raise ValueError(
                f"the stream belongs to cuda:{index} but the data is on {self.device}; "
                "pass a stream of the data's device"
            )
        note_stream(self._lease, allocator.gpu, handle, stream)

    def _check_dense(self) -> None:
        """Raise unless the values are one array."""

    def _values(self) -> Any:
        """Return what ``data`` does, for our own use: the caller cannot write through it."""
        self._check_dense()
        return self._lease.allocator.wrap(self._lease, self._offset, self._shape, self._dtype)

    def _device_export(self) -> DeviceExport | None:
        lease = self._lease
        if not isinstance(lease.allocator, DeviceAllocator):
            return None
        start, stop = lease.exposed
        exposed = start < self._offset + self.nbytes and self._offset < stop
        return DeviceExport(self._values(), lease, lease.allocator.gpu, exposed)

    def __repr__(self) -> str:
        kind, name = type(self).__name__, describe(self.dtype)
        return f"<{kind} of {name}, shape {self.shape}, on {self.device}>"
