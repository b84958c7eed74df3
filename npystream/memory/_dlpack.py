"""DLPack export. NumPy and CuPy make the capsule, whose deleter then holds the lease."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from npystream.dtypes._table import DLPACK_CODES
from npystream.memory._capsule import contents
from npystream.memory._cuda import (
    ANY_STREAM,
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    DeviceAllocator,
    Gpu,
    note_stream,
)
from npystream.memory._pool import Lease

HOST = (1, 0)
_CUDA = 2
_DEFAULT_STREAMS = (LEGACY_STREAM, PER_THREAD_STREAM)
_IS_COPIED = 2
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def dlpack_device(lease: Lease) -> tuple[int, int]:
    """Return DLPack's device type and index for a block."""
    allocator = lease.allocator
    return (_CUDA, allocator.gpu.index) if isinstance(allocator, DeviceAllocator) else HOST


def host_capsule(data: Any, max_version: tuple[int, int] | None, *, copied: bool) -> Any:
    """Export a NumPy array. ``copied`` tells the consumer that nobody else has it."""
    options = {"max_version": max_version} if _NUMPY_HAS_VERSIONS else {}
    return _capsule(data, copied, **options)


@dataclass(frozen=True, slots=True)
class DeviceExport:
    """A CuPy array over a leased block, as a DLPack producer."""

    data: Any
    lease: Lease
    gpu: Gpu
    copied: bool = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self.lease)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: tuple[int, int] | None = None
    ) -> Any:
        if stream is not None and (not isinstance(stream, int) or stream < ANY_STREAM):
            raise ValueError(f"stream must be None, -1 or a CUDA stream's handle, not {stream!r}")
        handle = stream or LEGACY_STREAM
        # CuPy orders the consumer behind the current stream of the current device.
        with self.gpu.cupy.cuda.Device(self.gpu.index):
            self._note(handle)
            return _capsule(self.data, self.copied, stream=handle, max_version=max_version)

    def copy(self) -> "DeviceExport":
        """Copy to the start of a new block, and wait for the copy.

        CuPy's own copy would come from its pool, which reuses memory without a fence.
        """
        data, gpu = self.data, self.gpu
        with gpu.cupy.cuda.Device(gpu.index), gpu.calls("copy an array") as runtime:
            lease = self.lease.pool.acquire(data.nbytes)
            stream = gpu.cupy.cuda.get_current_stream(gpu.index)
            if data.nbytes:
                for used in (self.lease, lease):  # in case the wait is interrupted
                    note_stream(used, stream.ptr, stream)
                source, kind = data.data.ptr, runtime.memcpyDeviceToDevice
                runtime.memcpyAsync(lease.block.address, source, data.nbytes, kind, stream.ptr)
                stream.synchronize()
            copy = lease.allocator.wrap(lease, 0, data.shape, data.dtype)
        return DeviceExport(copy, lease, gpu, copied=True)

    def _note(self, handle: int) -> None:
        if handle in _DEFAULT_STREAMS or handle in self.lease.streams:
            return
        owner = _owner(handle, self.gpu)
        # A handle without an owner may be destroyed before the fence is recorded on it.
        note_stream(self.lease, ANY_STREAM if owner is None else handle, owner)


def _owner(handle: int, gpu: Gpu) -> object:
    """Return what keeps a stream valid, if it is CuPy's or PyTorch's current one."""
    stream = gpu.cupy.cuda.get_current_stream(gpu.index)
    if stream.ptr == handle and not isinstance(stream, gpu.cupy.cuda.ExternalStream):
        return stream
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(gpu.index)
        if stream.cuda_stream == handle:
            return stream
    return None


def _capsule(data: Any, copied: bool, **options: object) -> Any:
    """Export ``data``; a type that its library cannot label goes as integers, relabelled."""
    code = DLPACK_CODES.get(data.dtype.name)
    carrier = data if code is None else data.view(f"u{data.dtype.itemsize}")
    capsule = carrier.__dlpack__(**options)
    if code is None and not copied:
        return capsule
    tensor, managed = contents(capsule)
    if copied and managed is not None:
        managed.flags |= _IS_COPIED
    if code is not None:
        tensor.code = code
    return capsule
