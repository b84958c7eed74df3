"""Hand-off to PyTorch, JAX and consumers of the CUDA array interface."""

import functools
import importlib
from dataclasses import replace
from typing import Any

import numpy as np

from npystream.dtypes._table import require, require_typestr
from npystream.errors import DeviceError
from npystream.memory._cuda import DeviceAllocator
from npystream.memory._dlpack import DeviceExport
from npystream.memory._pool import Lease
from npystream.memory._slabs import ALIGNMENT
from npystream.memory._streams import ANY_STREAM, LEGACY_STREAM


def to_torch(producer: object, dtype: np.dtype[Any], lease: Lease) -> Any:
    """Import ``producer``, which exports values of ``dtype``, into PyTorch."""
    require(dtype, "torch")
    torch = _library("torch", "PyTorch")
    if isinstance(lease.allocator, DeviceAllocator):
        require_torch_gpu(torch, lease.allocator.device)
    return torch.from_dlpack(producer)


def require_torch_gpu(torch: Any, device: str) -> None:
    """Raise :class:`DeviceError` unless PyTorch can use a GPU."""
    if not torch.cuda.is_available():
        raise _no_gpu("PyTorch", device)


def to_jax(producer: object, dtype: np.dtype[Any]) -> Any:
    """Import ``producer``, which exports values of ``dtype``, into JAX."""
    jax = _library("jax", "JAX")
    require(dtype, "jax", x64=jax.dtypes.canonicalize_dtype(np.float64) == np.float64)
    # On the CPU, JAX holds the capsule until the work that reads it has run, and copies what is
    # misaligned. On a GPU it does neither, and does not compute on the stream that it names.
    if not isinstance(producer, DeviceExport):
        return jax.dlpack.from_dlpack(producer)
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        raise _no_gpu("JAX", producer.gpu.name) from error
    export = replace(producer, fenced=False)
    if export.data.data.ptr % ALIGNMENT:
        export = export.copy()
    with jax.ensure_compile_time_eval():  # a traced copy would read the block at every call
        copy, witness = _jax_copier(jax)(jax.dlpack.from_dlpack(export))
    export.lease.results += (witness,)
    return copy


@functools.cache
def _jax_copier(jax: Any) -> Any:
    """Return a function that gives a copy, and a second result that is ready when the copy is.

    The copy itself cannot be asked, since the caller may donate or delete it.
    """
    return jax.jit(lambda array: (array.copy(), array.ravel()[:1].copy()))


def cuda_array_interface(export: DeviceExport) -> dict[str, Any]:
    """Describe a CuPy array. The consumer never names its streams, so all are fenced."""
    data, gpu = export.data, export.gpu
    require_typestr(data.dtype)
    export.lease.streams[ANY_STREAM] = None
    # CuPy's own interface caches type strings by type number, and so loses lengths and units.
    types = np.empty(0, data.dtype).__array_interface__
    stream = gpu.cupy.cuda.get_current_stream(gpu.index).ptr or LEGACY_STREAM
    return {
        "version": 3,
        "shape": data.shape,
        "strides": None,
        "typestr": types["typestr"],
        "descr": types["descr"],
        "data": (data.data.ptr if data.size else 0, False),
        "stream": stream if export.exposed else None,
    }


def _library(module: str, name: str) -> Any:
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


def _no_gpu(name: str, device: str) -> DeviceError:
    return DeviceError(
        f"the data is on {device}, but this {name} cannot use CUDA; install a "
        'CUDA build of it, or read with device="cpu"'
    )
