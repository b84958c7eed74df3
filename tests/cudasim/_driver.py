"""A stand-in ``libcuda.so.1`` with what KvikIO's compatibility mode calls."""

import ctypes
import threading
import traceback
from collections.abc import Callable
from typing import Any

from cudasim._build import load
from cudasim._runtime import DEVICE, INVALID_VALUE, Runtime

NOT_SUPPORTED = 801
_NAMES = """Init MemHostAlloc MemFreeHost MemHostRegister MemHostUnregister MemcpyHtoDAsync
    MemcpyDtoHAsync MemcpyAsync PointerGetAttribute PointerGetAttributes CtxCreate CtxDestroy
    CtxPushCurrent CtxPopCurrent CtxGetCurrent CtxGetDevice MemGetAddressRange GetErrorName
    GetErrorString DeviceGet DeviceGetCount DeviceGetAttribute DevicePrimaryCtxRetain
    DevicePrimaryCtxRelease StreamSynchronize StreamCreate StreamDestroy DriverGetVersion
    EventSynchronize EventCreate EventDestroy EventRecord EventQuery LaunchHostFunc""".split()
_Dispatch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_size_t] * 4)
_MESSAGE = ctypes.create_string_buffer(b"cudasim: call failed or is not simulated")
_alive: list[object] = []


def _put(address: int, value: int, kind: Any = ctypes.c_size_t) -> None:
    if address:
        kind.from_address(address).value = value


def _calls(runtime: Runtime) -> dict[str, Callable[..., int | None]]:
    """Driver calls by name. A context is its device's number plus one."""
    # Not a threading.local, which a foreign thread loses between two callbacks.
    stacks: dict[int, list[int]] = {}
    word = ctypes.c_int

    def attribute(out: int, which: int, pointer: int, _: int = 0) -> int | None:
        block = runtime.find(pointer)
        if block is None:
            return INVALID_VALUE
        which = word(which).value
        if which in (1, 3):  # context, device pointer
            _put(out, block.device + 1 if which == 1 else pointer)
        else:  # memory type, device ordinal
            _put(out, block.kind if which == 2 else block.device, word)
        return None

    def attributes(count: int, kinds: int, outs: int, pointer: int) -> None:
        for i in range(word(count).value):
            out = ctypes.c_size_t.from_address(outs + 8 * i).value
            attribute(out, word.from_address(kinds + 4 * i).value, pointer)

    def address_range(base: int, size: int, pointer: int, _: int) -> int | None:
        block = runtime.find(pointer)
        if block is None or block.kind != DEVICE:
            return INVALID_VALUE
        _put(base, block.start)
        _put(size, block.size)
        return None

    def push(context: int, *_: int) -> None:
        stacks.setdefault(threading.get_ident(), []).append(runtime.getDevice())
        runtime.setDevice(context - 1)

    def pop(out: int, *_: int) -> None:
        _put(out, runtime.getDevice() + 1)
        runtime.setDevice(stacks[threading.get_ident()].pop())

    def copy(dst: int, src: int, size: int, stream: int) -> None:
        runtime.call("memcpyAsync", dst, src, size, 4, stream)

    def message(_: int, out: int, *__: int) -> None:
        _put(out, ctypes.addressof(_MESSAGE))

    return {
        "Init": lambda *_: None,
        "DriverGetVersion": lambda out, *_: _put(out, 12000, word),
        "GetErrorName": message,
        "GetErrorString": message,
        "DeviceGet": lambda out, ordinal, *_: _put(out, word(ordinal).value, word),
        "DeviceGetCount": lambda out, *_: _put(out, runtime.getDeviceCount(), word),
        "DevicePrimaryCtxRetain": lambda out, device, *_: _put(out, word(device).value + 1),
        "DevicePrimaryCtxRelease": lambda *_: None,
        "CtxGetCurrent": lambda out, *_: _put(out, runtime.getDevice() + 1),
        "CtxGetDevice": lambda out, *_: _put(out, runtime.getDevice(), word),
        "CtxPushCurrent": push,
        "CtxPopCurrent": pop,
        "PointerGetAttribute": attribute,
        "PointerGetAttributes": attributes,
        "MemGetAddressRange": address_range,
        "MemHostAlloc": lambda out, size, *_: _put(out, runtime.call("hostAlloc", size, 0)),
        "MemFreeHost": lambda pointer, *_: runtime.call("freeHost", pointer),
        "MemHostRegister": lambda pointer, size, *_: runtime.call("hostRegister", pointer, size, 0),
        "MemHostUnregister": lambda pointer, *_: runtime.call("hostUnregister", pointer),
        "MemcpyHtoDAsync": copy,
        "MemcpyDtoHAsync": copy,
        "MemcpyAsync": copy,
        "StreamCreate": lambda out, flags, *_: _put(out, runtime.streamCreate(flags & 1)),
        "StreamDestroy": lambda stream, *_: runtime.call("streamDestroy", stream),
        "StreamSynchronize": lambda stream, *_: runtime.call("streamSynchronize", stream),
    }


def attach(runtime: Runtime) -> None:
    calls = _calls(runtime)

    def dispatch(name: bytes, *args: int) -> int:
        if name.decode() not in calls:
            return NOT_SUPPORTED
        try:
            return calls[name.decode()](*args) or 0
        except Exception as error:  # an exception cannot cross into C
            traceback.print_exc()
            return getattr(error, "status", INVALID_VALUE)

    # KvikIO's static destructors call in after Python has gone.
    source = "#include <Python.h>\nint (*dispatch)(const char *, size_t, size_t, size_t, size_t);\n"
    for name in _NAMES:
        for suffix in ("", "_v2", "_v4"):
            source += (
                f"int cu{name}{suffix}(size_t a, size_t b, size_t c, size_t d)"
                f' {{ return Py_IsInitialized() ? dispatch("{name}", a, b, c, d) : 0; }}\n'
            )
    library, callback = load("libcuda.so.1", source), _Dispatch(dispatch)
    _alive.extend([library, callback])
    pointer = ctypes.cast(callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "dispatch").value = pointer
