"""The simulated CUDA runtime. Methods in camelCase mirror ``cupy.cuda.runtime``."""

import ctypes
import itertools
import mmap
import os
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cupy_backends.cuda.api import runtime as cuda

INVALID_VALUE, NOT_INITIALIZED, INVALID_DEVICE = 1, 3, 101
INVALID_HANDLE, NOT_READY, ALREADY_REGISTERED = 400, 600, 712
COMPUTE_CAPABILITY = 75
UNREGISTERED, PINNED, DEVICE = 0, 1, 2
POISON = 0xA5
DEVICES = 2


def _address(region: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(region))


@dataclass
class Block:
    """One allocation: the address handed out, and the address its bytes live at."""

    start: int
    size: int
    kind: int
    device: int
    backing: int
    region: mmap.mmap | None


class Stream:
    """Runs its operations in order on a thread of its own."""

    def __init__(self, device: int, blocking: bool) -> None:
        self.device, self.blocking = device, blocking
        self.dead = False
        self.tail = threading.Event()
        self.tail.set()
        self.work: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="cudasim-stream", daemon=True).start()

    def _run(self) -> None:
        for after, operation, done in iter(self.work.get, None):
            for event in after:
                event.wait()
            try:
                operation()
            finally:
                done.set()


class Runtime:
    """Two devices whose memory the host cannot touch and whose copies run late."""

    def __init__(self) -> None:
        self.latency = 0.002
        """Seconds for which each asynchronous copy waits before it moves a byte."""
        self.calls: Counter[tuple[str, int]] = Counter()
        """Calls made so far, by function name and thread id."""
        self.uploaded: Counter[str] = Counter()
        """Host-to-device bytes, as 'pinned' or 'pageable'."""
        self.blocks: dict[int, Block] = {}
        """Live allocations by address."""
        self._failures: dict[str, tuple[int, int]] = {}
        self._lock = threading.RLock()
        self._leaked: list[Block] = []
        self._pid = os.getpid()
        self._thread = threading.local()
        self._handles = itertools.count(0x100)
        self._device_addresses = 1 << 60  # never mappable, so a host read segfaults
        self._defaults = [Stream(device, blocking=True) for device in range(DEVICES)]
        self._streams: dict[int, Stream] = {}
        self._events: dict[int, tuple[int, threading.Event | None]] = {}

    def stall(self, stream: int, seconds: float) -> None:
        """Queue the equivalent of a slow kernel on a stream."""
        self._submit(stream, lambda: time.sleep(seconds))

    def fail(self, name: str, status: int, after: int = 0) -> None:
        """Make one call of ``name`` fail, once ``after`` more have succeeded."""
        self._failures[name] = (after, status)

    def clear_failures(self) -> None:
        """Forget the failures that ``fail`` asked for and that have not happened yet."""
        self._failures.clear()

    def held(self, kind: int) -> int:
        """Bytes now allocated as PINNED or DEVICE."""
        return sum(block.size for block in list(self.blocks.values()) if block.kind == kind)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Count one runtime call and run it, or fail it as ``fail`` asked."""
        if sys.is_finalizing():  # stream threads no longer run
            return 0
        if os.getpid() != self._pid:
            raise cuda.CUDARuntimeError(NOT_INITIALIZED)
        self.calls[name, threading.get_ident()] += 1
        if name in self._failures:
            after, status = self._failures.pop(name)
            if after:
                self._failures[name] = (after - 1, status)
            elif name.endswith("Query"):
                return status
            else:
                raise cuda.CUDARuntimeError(status)
        if not hasattr(self, name):
            raise NotImplementedError(f"cudasim does not simulate {name}")
        return getattr(self, name)(*args, **kwargs)

    def find(self, pointer: int, size: int = 1) -> Block | None:
        """The allocation holding ``pointer``; overrunning it is an error."""
        for block in list(self.blocks.values()):
            if block.start <= pointer < block.start + block.size:
                if pointer + size > block.start + block.size:
                    raise cuda.CUDARuntimeError(INVALID_VALUE)
                return block
        if pointer >= 1 << 60:
            raise cuda.CUDARuntimeError(INVALID_VALUE)
        return None

    def _resolve(self, pointer: int, size: int) -> tuple[int, int]:
        block = self.find(pointer, size)
        if block is None:
            return pointer, UNREGISTERED
        return block.backing + pointer - block.start, block.kind

    def _allocate(self, size: int, kind: int) -> int:
        region = mmap.mmap(-1, max(size, 1))
        start = backing = _address(region)
        ctypes.memset(backing, POISON, size)
        if kind == DEVICE:
            with self._lock:
                start = self._device_addresses
                self._device_addresses += (size // 4096 + 2) * 4096
        self.blocks[start] = Block(start, size, kind, self.getDevice(), backing, region)
        return start

    def _release(self, ptr: int) -> None:
        if ptr:
            if (block := self.blocks.pop(ptr, None)) is None:
                raise cuda.CUDARuntimeError(INVALID_VALUE)
            streams = [*self._defaults, *list(self._streams.values())]
            tails = [s.tail for s in streams if block.kind != DEVICE or s.device == block.device]
            if threading.current_thread().name == "cudasim-stream":  # the collector ran here
                self._leaked.append(block)
                return
            for tail in tails:
                tail.wait()

    def _stream(self, handle: int) -> Stream:
        if handle in (0, 1):
            return self._defaults[self.getDevice()]
        if handle == 2:  # the per-thread default stream
            if not hasattr(self._thread, "stream"):
                self._thread.stream = self.streamCreate()
            handle = self._thread.stream
        if handle not in self._streams or self._streams[handle].dead:
            raise cuda.CUDARuntimeError(INVALID_HANDLE)
        return self._streams[handle]

    def _submit(self, handle: int, operation: Callable[[], object]) -> threading.Event:
        done = threading.Event()
        with self._lock:
            stream = self._stream(handle)
            default = self._defaults[stream.device]
            if stream is default:
                peers = list(self._streams.values())
                after = [s.tail for s in peers if s.blocking and s.device == stream.device]
            else:
                after = [default.tail] if stream.blocking else []
            stream.work.put((after, operation, done))
            stream.tail = done
        return done

    def _ensure_context(self) -> None:
        pass

    def getDeviceCount(self) -> int:
        return DEVICES

    def getDevice(self) -> int:
        return int(getattr(self._thread, "device", 0))

    def setDevice(self, device: int) -> None:
        if not 0 <= device < DEVICES:
            raise cuda.CUDARuntimeError(INVALID_DEVICE)
        self._thread.device = device

    def driverGetVersion(self) -> int:
        return 13000

    runtimeGetVersion = driverGetVersion

    def getDeviceProperties(self, device: int) -> dict[str, object]:
        return {"name": b"cudasim", "major": 9, "minor": 0, "totalGlobalMem": 8 << 30}

    def deviceGetAttribute(self, attrib: int, device: int) -> int:
        if attrib == COMPUTE_CAPABILITY:  # CuPy is about to compile a kernel
            raise NotImplementedError("cudasim runs no kernels")
        return 0

    def deviceGetPCIBusId(self, device: int) -> str:
        return f"0000:FF:0{device}.0"

    def memGetInfo(self) -> tuple[int, int]:
        return (8 << 30) - self.held(DEVICE), 8 << 30

    def deviceSynchronize(self) -> None:
        for stream in [*self._defaults, *list(self._streams.values())]:
            if stream.device == self.getDevice():
                stream.tail.wait()

    def malloc(self, size: int) -> int:
        return self._allocate(size, DEVICE) if size else 0

    def hostAlloc(self, size: int, flags: int) -> int:
        return self._allocate(size, PINNED)

    def hostRegister(self, ptr: int, size: int, flags: int) -> None:
        if any(b.start < ptr + size and ptr < b.start + b.size for b in list(self.blocks.values())):
            raise cuda.CUDARuntimeError(ALREADY_REGISTERED)
        self.blocks[ptr] = Block(ptr, size, PINNED, self.getDevice(), ptr, None)

    free = freeHost = hostUnregister = _release

    def pointerGetMemoryType(self, ptr: int) -> int:
        return self._resolve(ptr, 1)[1]

    def pointerGetAttributes(self, ptr: int) -> Any:
        block = self.find(ptr)
        if block is None:
            return cuda.PointerAttributes(-2, 0, ptr, UNREGISTERED)
        return cuda.PointerAttributes(block.device, ptr, ptr * (block.kind == PINNED), block.kind)

    def memcpyAsync(self, dst: int, src: int, size: int, kind: int, stream: int) -> None:
        if not size:
            return
        target, target_kind = self._resolve(dst, size)
        source: int | bytes
        source, source_kind = self._resolve(src, size)
        if target_kind == DEVICE != source_kind:
            self.uploaded["pinned" if source_kind == PINNED else "pageable"] += size
        if source_kind == UNREGISTERED:  # the driver stages pageable memory before it returns
            source = ctypes.string_at(source, size)
        latency = self.latency

        def copy() -> None:
            time.sleep(latency)
            ctypes.memmove(target, source, size)

        done = self._submit(stream, copy)
        if target_kind == UNREGISTERED:
            done.wait()

    def memcpy(self, dst: int, src: int, size: int, kind: int) -> None:
        self.memcpyAsync(dst, src, size, kind, 0)
        self.streamSynchronize(0)

    def memsetAsync(self, ptr: int, value: int, size: int, stream: int) -> None:
        target = self._resolve(ptr, size)[0]
        self._submit(stream, lambda: ctypes.memset(target, value, size))

    def memset(self, ptr: int, value: int, size: int) -> None:
        self.memsetAsync(ptr, value, size, 0)

    def streamCreateWithFlags(self, flags: int = 0, priority: int = 0) -> int:
        handle = next(self._handles)
        self._streams[handle] = Stream(self.getDevice(), blocking=not flags & 1)
        return handle

    streamCreate = streamCreateWithPriority = streamCreateWithFlags

    def streamGetFlags(self, stream: int) -> int:
        return int(not self._stream(stream).blocking)

    def streamIsCapturing(self, stream: int) -> bool:
        return False

    def streamDestroy(self, stream: int) -> None:
        """Return at once; queued work still runs, and the handle dies after it."""
        dying = self._stream(stream)
        self._submit(stream, lambda: self._streams.pop(stream))
        dying.dead = True
        dying.work.put(None)

    def streamSynchronize(self, stream: int) -> None:
        self._submit(stream, lambda: None).wait()

    def streamQuery(self, stream: int) -> int:
        return 0 if self._stream(stream).tail.is_set() else NOT_READY

    def streamWaitEvent(self, stream: int, event: int, flags: int = 0) -> None:
        if (recorded := self._events[event][1]) is not None:
            self._submit(stream, recorded.wait)

    def launchHostFunc(self, stream: int, callback: Callable[[Any], object], arg: int) -> None:
        self._submit(stream, lambda: callback(arg))

    def eventCreateWithFlags(self, flags: int = 0) -> int:
        handle = next(self._handles)
        self._events[handle] = (self.getDevice(), None)
        return handle

    eventCreate = eventCreateWithFlags

    def eventDestroy(self, event: int) -> None:
        del self._events[event]

    def eventRecord(self, event: int, stream: int) -> None:
        device = self._events[event][0]
        if self._stream(stream).device != device:
            raise cuda.CUDARuntimeError(INVALID_HANDLE)
        self._events[event] = (device, self._submit(stream, lambda: None))

    def eventQuery(self, event: int) -> int:
        recorded = self._events[event][1]
        return 0 if recorded is None or recorded.is_set() else NOT_READY

    def eventSynchronize(self, event: int) -> None:
        if (recorded := self._events[event][1]) is not None:
            recorded.wait()
