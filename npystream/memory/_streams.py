"""Which streams have used a block, and what keeps their handles valid until it is fenced."""

import sys
from typing import Any

from npystream.memory._gpu import Gpu
from npystream.memory._pool import Lease

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
ANY_STREAM = -1
"""In a lease's streams: a consumer whose streams are unknown has used the block."""

# The legacy stream is always fenced, and it waits for every per-thread default stream.
_ALWAYS_FENCED = (0, LEGACY_STREAM, PER_THREAD_STREAM)


def note_stream(lease: Lease, gpu: Gpu, handle: int, stream: object = None) -> None:
    """Keep the block from reuse until the work on a stream ends.

    A handle that nothing is known to own may be destroyed before the fence is recorded on it, so
    it is not kept, and the whole device is fenced instead.
    """
    if handle in _ALWAYS_FENCED or handle in lease.streams:
        return
    for owner in (stream, *current_streams(gpu)):
        if owner is not None and stream_handle(owner) == handle and _owns(owner, handle, gpu):
            lease.streams[handle] = owner
            return
    lease.streams[ANY_STREAM] = None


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


def current_streams(gpu: Gpu) -> list[object]:
    """Return the calling thread's streams in CuPy and, if that uses CUDA, in PyTorch."""
    streams = [gpu.cupy.cuda.get_current_stream(gpu.index)]
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(gpu.index))
    return streams


def _owns(stream: Any, handle: int, gpu: Gpu) -> bool:
    # CuPy's Stream.from_external is as good as the object that it holds.
    if (foreign := getattr(stream, "_foreign_stream_ref", None)) is not None:
        return _owns(foreign, handle, gpu)
    # PyTorch numbers its own streams, which last for ever, and knows any other by its handle.
    borrowed = getattr(stream, "stream_id", None) == handle
    return not (borrowed or isinstance(stream, gpu.cupy.cuda.ExternalStream))
