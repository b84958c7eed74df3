"""Copy what a constructor was given into a leased block.

Values are cast and rearranged on the host, so a GPU only ever copies bytes.
"""

import math
import os
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream.dtypes._byte_order import native
from npystream.dtypes._cast import convert, kind_of, target_for
from npystream.dtypes._enums import DType, EnumDType, storage_of
from npystream.dtypes._names import describe
from npystream.dtypes._resolve import resolve
from npystream.errors import InvalidDTypeError, MismatchError
from npystream.memory._construct_foreign import OnGpu
from npystream.memory._construct_values import Item, Run, runs_of
from npystream.memory._cuda import DeviceAllocator
from npystream.memory._devices import DeviceChoice
from npystream.memory._gpu import Gpu
from npystream.memory._host import HostAllocator
from npystream.memory._pool import IDLE_SECONDS, Lease, Pool
from npystream.memory._streams import LEGACY_STREAM

_IDLE_ROOM = 32 << 20

_pools: dict[str, Pool] = {}
_last_used: dict[str, float] = {}
os.register_at_fork(after_in_child=_pools.clear)


def construct(items: Iterable[Item], dtype: object, device: object) -> tuple[Lease, DType]:
    """Return a new block that holds the items end to end, and their type. The copy has ended."""
    wanted = None if dtype is None else resolve(dtype)
    runs = runs_of(items, wanted)
    target = _deduced(runs) if wanted is None else _checked(runs, wanted)
    pool = _pool(DeviceChoice.parse(_device_of(runs) if device is None else device).resolve())
    storage = storage_of(target)
    count = sum(math.prod(run.values.shape) for run in runs)
    allocator = pool.allocator
    if not isinstance(allocator, DeviceAllocator):
        lease = pool.acquire(count * storage.itemsize)
        _write(runs, allocator.wrap(lease, 0, (count,), storage), target, exact=wanted is None)
        return lease, target
    copies = _plain_copies(runs, target, allocator.device)
    if copies is None:
        staged = np.ndarray((count,), storage)
        _write(runs, staged, target, exact=wanted is None)
        copies = [staged]
    with allocator.gpu.calls("copy an array") as runtime:
        lease = pool.acquire(count * storage.itemsize)
        _upload(copies, lease.block.address, runtime)
        allocator.note_current_stream(lease)
    return lease, target


def _pool(device: str) -> Pool:
    def room() -> int:
        return _IDLE_ROOM if time.monotonic() - _last_used[device] < IDLE_SECONDS else 0

    _last_used[device] = time.monotonic()
    if device not in _pools:
        allocator = HostAllocator() if device == "cpu" else DeviceAllocator(Gpu(device))
        _pools.setdefault(device, Pool(allocator, room))
    return _pools[device]


def _device_of(runs: list[Run]) -> str:
    arrays = [run.values for run in runs if not run.loose]
    devices = sorted({a.device if isinstance(a, OnGpu) else "cpu" for a in arrays})
    if len(devices) > 1:
        raise MismatchError(f"the inputs are on {' and '.join(devices)}; choose with device=")
    return devices[0] if devices else "cpu"


def _one_enum(enums: Iterable[DType | None]) -> None:
    classes = dict.fromkeys(e.enum for e in enums if isinstance(e, EnumDType))
    if len(classes) > 1:
        expected, found, *_ = (f"enum {enum.__name__}" for enum in classes)
        raise InvalidDTypeError(
            f"the input holds members of {found} where {expected} is expected; use one enum "
            "class throughout, or pass the members' values",
            found=found,
            expected=expected,
        )


def _checked(runs: list[Run], wanted: DType) -> DType:
    _one_enum([wanted, *(run.enum for run in runs)])
    sources = dict.fromkeys(run.values.dtype for run in runs)
    targets = [target_for(source, wanted, path=None) for source in sources]
    if isinstance(wanted, EnumDType) or not targets:
        return wanted
    # They differ only where a size or a unit was left open.
    return _common(dict.fromkeys(map(storage_of, targets)))


def _deduced(runs: list[Run]) -> DType:
    if not runs:
        raise InvalidDTypeError(
            "no input type is set and none can be deduced, since there are no values; pass dtype=",
            expected="values or a dtype",
        )
    _one_enum(run.enum for run in runs)
    if enums := [run.enum for run in runs if run.enum is not None]:
        if len(enums) < len(runs):
            plain = next(run.values.dtype for run in runs if run.enum is None)
            raise _mixed([enums[0], plain])
        return enums[0] if len(set(enums)) == 1 else EnumDType(enums[0].enum)
    fixed = list(dict.fromkeys(native(run.values.dtype) for run in runs if not run.loose))
    if len(fixed) > 1 and not all(dtype.kind in "SU" for dtype in fixed):
        raise MismatchError(
            f"the input arrays differ in type, {describe(fixed[0])} and {describe(fixed[1])}; "
            "pass dtype= to cast them to one"
        )
    return _common(dict.fromkeys(native(run.values.dtype) for run in runs))


def _common(choices: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    dtypes = list(choices)
    if len(dtypes) == 1:
        return dtypes[0]
    kinds = set(map(kind_of, dtypes))
    if len(kinds) > 1 and not kinds <= set("bifc"):
        raise _mixed(dtypes)
    try:
        common = np.result_type(*dtypes)
    except (TypeError, OverflowError) as error:
        raise _mixed(dtypes) from error
    # NumPy's answer for int64 with uint64 is float64.
    return np.dtype(np.uint64) if kinds <= set("bi") and common.kind == "f" else common


def _mixed(dtypes: Iterable[DType]) -> InvalidDTypeError:
    found = " and ".join(map(describe, dtypes))
    return InvalidDTypeError(
        f"the input mixes {found}, which have no common type; use one kind of value, or pass "
        "dtype= where both can be cast to it",
        found=found,
        expected="values of one kind",
    )


def _write(runs: list[Run], out: NDArray[Any], target: DType, *, exact: bool) -> None:
    for run in runs:
        values = run.values.download() if isinstance(run.values, OnGpu) else run.values
        if values.dtype != (ordered := native(values.dtype)):
            swapped = np.zeros(values.shape, ordered)  # astype would leave a record's gaps unset
            swapped[...] = values
            values = swapped
        if isinstance(run.places, slice):
            place = out[run.places].reshape(values.shape)
            convert(values, place, target, path=None)
        else:
            place = np.empty(values.shape, out.dtype)
            convert(values, place, target, path=None)
            raw = f"V{out.itemsize}"
            out.view(raw)[run.places] = place.view(raw)
        if exact and values.dtype.kind in "iu" and kind_of(out.dtype) in "fc":
            _check_digits(values, place)


def _check_digits(integers: NDArray[Any], floats: NDArray[Any]) -> None:
    """Nobody asked for a float here, so an integer may not round to become one."""
    real = floats.real
    with np.errstate(all="ignore"):
        lost = real.astype(integers.dtype) != integers
        lost |= real >= float(np.iinfo(integers.dtype).max + 1)
    if lost.any():
        name = describe(floats.dtype)
        raise MismatchError(
            f"the input mixes integers and floats, and {integers[lost][0]} would lose digits as "
            f'{name}; pass dtype="{floats.dtype.name}" to let it round, or use only integers'
        )


def _plain_copies(runs: list[Run], target: DType, device: str) -> list[NDArray[Any] | OnGpu] | None:
    """Return the arrays if their bytes are already what ``device`` is to hold."""
    for run in runs:
        values = run.values
        if isinstance(values, OnGpu):
            ready = values.contiguous and values.device == device
        else:
            ready = values.flags.c_contiguous and isinstance(run.places, slice)
        if not ready or values.dtype != storage_of(target):
            return None
        if isinstance(target, EnumDType):  # its values are checked on the host
            return None
    return [run.values for run in runs]


def _upload(arrays: list[NDArray[Any] | OnGpu], address: int, runtime: Any) -> None:
    for array in arrays:
        size = math.prod(array.shape) * array.dtype.itemsize
        if size and isinstance(array, OnGpu):
            array.wait(runtime)
            runtime.memcpy(address, array.address, size, runtime.memcpyDeviceToDevice)
        elif size and isinstance(array, np.ndarray):
            runtime.memcpy(address, array.ctypes.data, size, runtime.memcpyHostToDevice)
        address += size
    # cudaMemcpy may return before the bytes have reached the GPU's memory.
    runtime.streamSynchronize(LEGACY_STREAM)
