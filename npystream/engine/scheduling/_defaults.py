"""The default engines, and the functions that run on them."""

import os
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from npystream.engine.scheduling._core import core_of
from npystream.engine.scheduling._engine import Engine, save_to
from npystream.engine.scheduling._items import Item
from npystream.engine.scheduling._promise import Promise
from npystream.engine.scheduling._saving import Chunks, Encoding, Target, copy_to_host
from npystream.io.formats._registry import FormatArgument
from npystream.memory._array import Array
from npystream.memory._devices import DeviceChoice
from npystream.memory._outgoing import Outgoing
from npystream.memory._tensor import Tensor

_defaults: dict[str, Engine] = {}
os.register_at_fork(after_in_child=_defaults.clear)


def default_engine(device: str) -> Engine:
    """Return the engine that callers without one share on a resolved ``device``."""
    engine = _defaults.get(device)
    if engine is not None and engine._core.scheduler.ended:
        _defaults.pop(device, None)
        engine = None
    return engine or _defaults.setdefault(device, Engine(device=device))


async def load(
    item: Item,
    *,
    device: str = "auto",
    format: FormatArgument = None,
    member: str | Sequence[str] | None = None,
    field: str | None = None,
    region: object = None,
    view: object = None,
    dtype: object = None,
    shape: Sequence[int | None] | None = None,
) -> Tensor:
    """Read one item on the default engine of ``device``; see :meth:`Engine.load`."""
    return await (await _default_for(device)).load(
        item,
        format=format,
        member=member,
        field=field,
        region=region,
        view=view,
        dtype=dtype,
        shape=shape,
    )


async def load_all(
    item: Item,
    *,
    device: str = "auto",
    members: Iterable[str] | None = None,
    format: FormatArgument = None,
) -> dict[str, Tensor]:
    """Read an item's arrays on the default engine of ``device``; see :meth:`Engine.load_all`."""
    return await (await _default_for(device)).load_all(item, members=members, format=format)


async def save(target: Target, data: object, *, compress: bool = False) -> None:
    """Write a file on the default engine of the data's device; see :meth:`Engine.save`."""
    encoding = Encoding(data, compress)
    await save_to(default_engine(encoding.device)._started, target, encoding)


def encode(data: object, *, compress: bool = False) -> AsyncIterator[bytes]:
    """Return the bytes that :func:`save` would write, in chunks of about 1 MiB at most.

    ``data`` is checked by this call, and must not change until the last chunk has been taken.
    """
    encoding = Encoding(data, compress)
    return Chunks(default_engine(encoding.device)._started, encoding)


async def _download(array: Array) -> NDArray[Any]:
    """Copy on the engine that read the array, if that is still open."""
    outgoing = Outgoing(array, "the array")
    core = core_of(array._lease.pool) or await default_engine(array.device)._started()
    return await copy_to_host(core, outgoing)


Array._download = _download


async def _default_for(device: str) -> Engine:
    choice = DeviceChoice.parse(device)
    if (name := choice.resolved()) is None:
        resolving = Promise.in_thread(choice.resolve, "open")
        await resolving.wait()
        name = resolving.result()
    return default_engine(name)
