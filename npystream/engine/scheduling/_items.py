"""What can be loaded, and how a worker opens it."""

import inspect
import io
import os
import reprlib
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Shape
from npystream.datasets._array import plain_array
from npystream.engine.scheduling._core import Core
from npystream.errors import LimitError, MismatchError
from npystream.io.formats._format import Contents, SingleArray, StoredArray
from npystream.io.formats._registry import UNNAMED, Parser, find_array
from npystream.io.reading._item_read import ItemRead, as_stored
from npystream.io.reading._selection import AS_STORED, SampleOptions
from npystream.io.storage._bytes import MemoryStore
from npystream.io.storage._stores import Opened, Remote, open_file


class AsyncFile(Protocol):
    """A file of aiofiles, anyio or trio, an ``UploadFile``, or the like."""

    def read(self, size: int, /) -> Awaitable[bytes]: ...


Item = (
    str
    | os.PathLike[str]
    | Remote
    | bytes
    | bytearray
    | memoryview
    | io.BytesIO
    | NDArray[Any]
    | AsyncFile
    | AsyncIterable[bytes]
)


class Uploaded(NamedTuple):
    """A file that came as bytes or a stream, and so is held to ``max_upload``."""

    opened: Opened


Content = str | Remote | Uploaded | NDArray[Any]
"""An item that is all there."""


@dataclass(frozen=True)
class ShapeCheck:
    """The option ``shape`` of a load or a feed, in which ``None`` is any length."""

    wanted: tuple[int | None, ...]
    pads: bool = False
    """Whether shorter axes will do."""
    lead: str = "expected"
    """What the error says before ``wanted``."""

    def __call__(self, shape: Shape) -> None:
        """Raise, without a path, if an item of ``shape`` will not do."""
        if shape == self.wanted:
            return
        if len(shape) == len(self.wanted) and all(
            wanted in (None, length) or (self.pads and length < (wanted or 0))
            for length, wanted in zip(shape, self.wanted, strict=True)
        ):
            return
        raise MismatchError(
            f"the item has the shape {shape}, {self.lead} {self.wanted}; send an array "
            + ("that has as many axes and fits in that shape" if self.pads else "of that shape")
            + (", with any length for None" if None in self.wanted else "")
        )


def is_async_file(item: object) -> bool:
    """Say whether an item is an :class:`AsyncFile`."""
    return inspect.iscoroutinefunction(getattr(item, "read", None))


def content_of(item: object, core: Core) -> Content | None:
    """Return an item that is all there; or ``None`` for a stream, which has to be received."""
    if isinstance(item, str | os.PathLike):
        path = os.fsdecode(item)
        if not path or "\0" in path:
            raise ValueError(f"a path cannot be empty or hold a NUL, as {reprlib.repr(path)} does")
        return path
    if isinstance(item, Remote):
        return item
    if isinstance(item, np.ndarray):
        return plain_array(item)
    if is_async_file(item) or isinstance(item, AsyncIterable):
        return None
    if isinstance(item, io.BytesIO):
        # One that has just been written is at its end. `getvalue` copies nothing.
        whole = memoryview(item.getvalue())
        item = whole[item.tell() :] or whole
    try:
        view = memoryview(item).cast("B")  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            "an item must be a path, a Remote, contiguous bytes, a BytesIO, a NumPy array, an "
            f"async file or an async iterable of bytes, not {reprlib.repr(item)}; "
            "for an ordinary file, pass its path"
        ) from None
    check_upload("the item has", len(view), core, None)
    return Uploaded(Opened.of(MemoryStore([view], None)))


def check_upload(
    what: str, size: int, core: Core, path: str | None, remedy: str = "send a smaller array"
) -> None:
    """Raise for an item past ``max_upload``."""
    if size > (limit := core.settings.max_upload):
        raise LimitError(
            f"{what} {size:,} bytes, more than max_upload={limit:,}; {remedy}, or raise the "
            "limit with Engine(max_upload=...)",
            path=path,
        )


def open_one(core: Core, content: Content, options: SampleOptions) -> ItemRead:
    """Read an item's header, and work out the read of its array. This blocks."""
    opened, contents = _open(core, content, options, shared=False)
    # A service may name one member for all its items, some of which are arrays already.
    member = None if isinstance(content, np.ndarray) else options.selection.member
    stored = find_array(contents, file := opened.file, member)
    if isinstance(content, Uploaded):
        what = "the array" if member is None else f"member {member!r}"
        check_upload(f"{what} inflates to", stored.nbytes, core, file.path)
    return ItemRead(opened, stored, options)


def open_all(
    core: Core, content: Content, options: SampleOptions, members: Sequence[str] | None
) -> dict[str, Callable[[], ItemRead]]:
    """Like :func:`open_one`, for several arrays. Each result is for a worker to call."""
    opened, contents = _open(core, content, options, shared=True)
    file = opened.file
    # Listing a store's arrays is slow, and a web server cannot.
    unnamed = (members is None or UNNAMED in members) and None in contents.members
    if members is None:
        members = [UNNAMED if name is None else name for name in contents.members]
    arrays = {
        name: find_array(contents, file, None if unnamed and name == UNNAMED else name)
        for name in members
    }
    if isinstance(content, Uploaded):
        total = sum(stored.nbytes for stored in arrays.values())
        check_upload("the members inflate to", total, core, file.path, "ask for fewer members")
    return {name: partial(_read_of, opened, stored) for name, stored in arrays.items()}


def _read_of(opened: Opened, stored: StoredArray) -> ItemRead:
    return ItemRead(opened.reopened(), stored, AS_STORED)


def _open(
    core: Core, content: Content, options: SampleOptions, *, shared: bool
) -> tuple[Opened, Contents]:
    if isinstance(content, np.ndarray):
        if options.format is not None:
            raise TypeError("an array has no format; pass its bytes, or leave format out")
        memory, stored = as_stored(content)
        return memory, SingleArray(stored)
    parser = Parser(core.settings.max_header, options.format, isinstance(content, Uploaded))
    opened = (
        content.opened
        if isinstance(content, Uploaded)
        else open_file(content, core.load_ways, shared=shared)
    )
    return opened, parser.open(opened.file)
