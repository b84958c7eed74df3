"""Hand-off to PyTorch, JAX and consumers of the CUDA array interface."""

import importlib
from typing import Any

import numpy as np

from npystream.dtypes._table import require, require_typestr
from npystream.errors import DeviceError
from npystream.memory._cuda import ANY_STREAM, LEGACY_STREAM, DeviceAllocator, Gpu, note_stream
from npystream.memory._dlpack import DeviceExport
from npystream.memory._pool import ALIGNMENT, Lease


def to_torch(producer: object, data: Any, lease: Lease) -> Any:
    """Import ``producer``, which exports ``data``, into PyTorch."""
    require(data.dtype, "torch")
    torch = _partner("torch", "PyTorch")
    if isinstance(lease.allocator, DeviceAllocator) and not torch.cuda.is_available():
        raise _no_gpu("PyTorch", lease)
    return torch.from_dlpack(producer)


def to_jax(producer: object, data: Any, lease: Lease) -> Any:
    """Import ``producer``, which exports ``data``, into JAX."""
    jax = _partner("jax", "JAX")
    require(data.dtype, "jax", x64=jax.dtypes.canonicalize_dtype(np.float64) == np.float64)
    # On the CPU, JAX holds the capsule until the work that reads it has run, and copies what is
    # misaligned. On a GPU it does neither, and does not compute on the stream that it names.
    if isinstance(lease.allocator, DeviceAllocator):
        try:
            jax.devices("cuda")
        except RuntimeError as error:
            raise _no_gpu("JAX", lease) from error
        export = DeviceExport(data, lease, lease.allocator.gpu)
        if data.data.ptr % ALIGNMENT:
            export = export.copy()
        note_stream(export.lease, ANY_STREAM, None)
        producer = export
    return jax.dlpack.from_dlpack(producer)


def cuda_array_interface(data: Any, lease: Lease, gpu: Gpu) -> dict[str, Any]:
    """Describe a CuPy array. The consumer never names its streams, so all are fenced."""
    require_typestr(data.dtype)
    note_stream(lease, ANY_STREAM, None)
    # CuPy's own interface caches type strings by type number, and so loses lengths and units.
    types = np.empty(0, data.dtype).__array_interface__
    return {
        "version": 3,
        "shape": data.shape,
        "strides": None,
        "typestr": types["typestr"],
        "descr": types["descr"],
        "data": (data.data.ptr if data.size else 0, False),
        "stream": gpu.cupy.cuda.get_current_stream(gpu.index).ptr or LEGACY_STREAM,
    }


def stream_handle(stream: object) -> int:
    """Return the CUDA handle of a stream object.

    Raises:
        TypeError: It is not one. A bare handle is refused, since nothing would keep it valid.
    """
    handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", None))
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        match protocol() if callable(protocol) else protocol:  # at first it was an attribute
            case (0, int(named)):
                handle = named
    if not isinstance(handle, int):
        raise TypeError(
            "expected a cupy.cuda.Stream, a torch.cuda.Stream or an object whose "
            f"__cuda_stream__() gives (0, handle), not {stream!r}"
        )
    return handle


def _partner(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f".{module}() needs {name}, which is not installed; run `pip install {module}`, "
            "or use .data or .numpy()",
            name=module,
        ) from error


def _no_gpu(name: str, lease: Lease) -> DeviceError:
    return DeviceError(
        f"the data is on {lease.allocator.device}, but this {name} cannot use CUDA; install a "
        'CUDA build of it, or read with device="cpu"'
    )
