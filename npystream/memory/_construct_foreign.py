"""Other libraries' arrays, seen in place: as NumPy views, or as ranges of a GPU's memory."""

import ctypes
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream.dtypes._enums import storage_of
from npystream.dtypes._resolve import resolve
from npystream.dtypes._table import DLPACK_CODES
from npystream.errors import DeviceError, MismatchError, UnsupportedDTypeError
from npystream.memory._array import Array
from npystream.memory._capsule import contents
from npystream.memory._devices import current_gpu, gpu_holding
from npystream.memory._gpu import Gpu
from npystream.memory._streams import ANY_STREAM, LEGACY_STREAM

_HOST_KINDS, _GPU_KINDS = (1, 3), (2, 13)  # DLPack's CPU and pinned; CUDA and managed
_DLPACK_TYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    **{(5, bits): f"complex{bits}" for bits in (32, 64, 128)},
    (6, 8): "bool",
    **{(code, 16 if name == "bfloat16" else 8): name for name, code in DLPACK_CODES.items()},
}


@dataclass(frozen=True)
class OnGpu:
    """An array in a GPU's memory, which ``owner`` keeps valid and ``streams`` may be writing."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    streams: tuple[int, ...]
    owner: object

    @property
    def contiguous(self) -> bool:
        """Whether it is in C order, without gaps."""
        packed = _packed(self.shape, self.dtype)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, packed, strict=True)
        )

    def wait(self, runtime: Any) -> None:
        """Block until the producer's work has ended."""
        if ANY_STREAM in self.streams:
            runtime.deviceSynchronize()
            return
        for stream in self.streams:
            runtime.streamSynchronize(stream)

    def download(self) -> NDArray[Any]:
        """Copy the bytes that it spans, since gathering them on the GPU would take a kernel."""
        start, size = extent_of(self.shape, self.strides, self.dtype)
        if not size:
            return np.empty(self.shape, self.dtype)
        raw = np.empty(size, np.uint8)
        with Gpu(self.device).calls("copy an array to the host") as runtime:
            self.wait(runtime)
            runtime.memcpy(raw.ctypes.data, self.address + start, size, runtime.memcpyDeviceToHost)
        return np.ndarray(self.shape, self.dtype, raw, -start, self.strides)


def is_array(data: object) -> bool:
    """Whether :func:`borrow` takes it. NumPy's scalars count as values."""
    protocols = ("__dlpack__", "__array__", "__array_interface__", "__cuda_array_interface__")
    if isinstance(data, Array | memoryview | bytearray):
        return True
    return not isinstance(data, np.generic | type) and any(hasattr(data, p) for p in protocols)


def borrow(data: Any) -> NDArray[Any] | OnGpu:
    """Describe an array without copying it. The result keeps the memory valid."""
    if isinstance(data, Array):
        values = data._values()
        return values if data.device == "cpu" else _from_cupy(values, *data._lease.streams)
    if "numpy.ma" in sys.modules and np.ma.is_masked(data):
        raise MismatchError("the input has masked values, which would be lost; pass data.filled()")
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    if isinstance(data, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _from_cupy(data)
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        # PyTorch exports neither a tensor with a gradient nor its lazy conjugation and negation.
        return _from_dlpack(data.detach().resolve_conj().resolve_neg())
    if hasattr(data, "__dlpack__"):
        try:
            return _from_dlpack(data)
        except UnsupportedDTypeError:
            if not hasattr(data, "__array__"):
                raise
    elif hasattr(data, "__cuda_array_interface__"):
        return _from_interface(data)
    return np.asarray(data)


def _from_cupy(array: Any, *streams: int) -> OnGpu:
    index = array.device.id
    current = sys.modules["cupy"].cuda.get_current_stream(index).ptr
    layout = array.data.ptr, array.shape, array.strides, array.dtype
    return OnGpu(f"cuda:{index}", *layout, (current, *streams), array)


def _from_interface(data: Any) -> OnGpu:
    interface = data.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise MismatchError("the input has a mask, which would be lost; fill the masked values")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    if dtype.kind == "V" and interface.get("descr", [("",)])[0][0]:
        dtype = np.dtype(interface["descr"])
    address, stream = interface["data"][0], interface.get("stream")
    index = gpu_holding(address) if address else current_gpu() or 0
    if index is None:
        raise DeviceError(
            f"the input's __cuda_array_interface__ gives the address {address:#x}, which is in no "
            "GPU's memory; pass an array that is still allocated"
        )
    strides = tuple(interface.get("strides") or _packed(shape, dtype))
    return OnGpu(f"cuda:{index}", address, shape, strides, dtype, (stream,) if stream else (), data)


def _from_dlpack(data: Any) -> NDArray[Any] | OnGpu:
    try:
        kind, index = data.__dlpack_device__()
        if kind in _GPU_KINDS:
            with Gpu(f"cuda:{index}").calls("take an array"):
                capsule = _export(data, stream=LEGACY_STREAM)
        elif kind in _HOST_KINDS:
            capsule = _export(data)
        else:
            raise BufferError(f"it is on a device of DLPack type {int(kind)}")
    except DeviceError:
        raise
    except (BufferError, RuntimeError, ValueError) as error:
        raise _unsupported(data, str(error)) from error
    # The capsule is left unconsumed, so that dropping it releases the producer's memory.
    tensor, _ = contents(capsule)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _DLPACK_TYPES:
        raise _unsupported(data, "NumPy has no such type")
    try:
        dtype = storage_of(resolve(_DLPACK_TYPES[tensor.code, tensor.bits]))
    except UnsupportedDTypeError as error:
        why = "it needs a recent ml_dtypes, from `pip install --upgrade ml_dtypes`"
        raise _unsupported(data, why) from error
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = _packed(shape, dtype)
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim))
    address = (tensor.data or 0) + tensor.byte_offset
    if kind in _GPU_KINDS:
        return OnGpu(f"cuda:{index}", address, shape, strides, dtype, (LEGACY_STREAM,), capsule)
    start, size = extent_of(shape, strides, dtype)
    if not size:
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_uint8 * size).from_address(address + start)
    memory.owner = capsule
    return np.ndarray(shape, dtype, memory, -start, strides)


def _export(data: Any, **options: int) -> object:
    try:
        return data.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return data.__dlpack__(**options)


def _unsupported(data: object, why: str) -> UnsupportedDTypeError:
    found = str(getattr(data, "dtype", type(data).__name__))
    expected = "a dense CPU or CUDA array of bool, integers, floats, complex, bfloat16 or float8"
    return UnsupportedDTypeError(
        f"the input, of type {found}, is valid but cannot be taken through DLPack ({why}); "
        f"convert it to {expected}",
        found=found,
        expected=expected,
    )


def _packed(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


def extent_of(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[int, int]:
    """The lowest byte, counted from the first element, and the number of bytes spanned."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + dtype.itemsize
