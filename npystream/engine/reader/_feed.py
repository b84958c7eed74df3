"""A source that callers push items into."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Never, SupportsFloat, final

from npystream._options import byte_size
from npystream._typing import Shape
from npystream.datasets._given import Stream
from npystream.datasets._schema import Ragged
from npystream.engine.reader._feed_queue import FeedQueue, Place
from npystream.engine.reader._feed_schema import FeedSchema
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._defaults import default_engine
from npystream.engine.scheduling._items import (
    Content,
    Item,
    ShapeCheck,
    check_upload,
    content_of,
    open_one,
)
from npystream.engine.scheduling._load_lane import LoadRequest, run_loads
from npystream.engine.scheduling._upload import Upload
from npystream.errors import LimitError
from npystream.io.formats._registry import FormatArgument
from npystream.io.reading._item_read import ItemRead
from npystream.io.reading._selection import SampleOptions, Selection

_STREAM_TURN = 0.02
"""Seconds for which a stream that has waited keeps its place, before the next may begin."""


@final
class Feed(Stream):
    """A source of whatever :meth:`put` pushes, which a ``Reader`` turns into batches.

    A batch leaves when it is full, or ``max_wait`` seconds after its first item. While an earlier
    batch has not been taken, it goes on filling. Items may be put from any thread and loop.

    Args:
        shape: The shape that every item must have, or fit in if it is padded. With ``ragged``,
            ``None`` stands for any length.
        dtype: The type that items are cast to, or an ``Enum`` class.
        ragged: For items that differ in shape: ``"error"``, ``"keep"``, or ``"pad"`` at the end of
            each axis, to ``shape`` or else to the batch's largest.
        fill: The value to pad with.
        capacity: The bytes of items that may wait, before padding; one item always may. A batch
            of several items is no larger, with its padding.
        max_wait: Seconds for which a batch waits to be filled.
    """

    def __init__(
        self,
        *,
        shape: tuple[int | None, ...],
        dtype: object,
        ragged: Ragged = "error",
        fill: object = 0,
        capacity: int | str = "256MiB",
        max_wait: float = 0.005,
    ) -> None:
        if isinstance(max_wait, bool) or not isinstance(max_wait, SupportsFloat):
            raise TypeError(f"max_wait must be a number of seconds, not {max_wait!r}")
        if not max_wait >= 0:
            raise ValueError(f"max_wait must be at least 0 seconds, not {max_wait!r}")
        schema = FeedSchema.checked(shape=shape, dtype=dtype, ragged=ragged, fill=fill)
        self._queue = FeedQueue(schema, byte_size("capacity", capacity), float(max_wait))
        selection = Selection(dtype=schema.target, settled=True)
        check = ShapeCheck(schema.shape, pads=schema.ragged == "pad", lead="but the feed takes")
        self._options = SampleOptions(selection, check_shape=check)

    async def put(
        self,
        item: Item,
        tag: Any = None,
        *,
        member: str | Sequence[str] | None = None,
        format: FormatArgument = None,
    ) -> None:
        """Read and check ``item``, and queue it with ``tag``, which comes back in ``batch.tags``.

        ``item``, ``member`` and ``format`` are those of ``Engine.load``. This waits while the feed
        is full. A bad item raises here and nowhere else. If it is cancelled, nothing is added.

        Raises:
            MismatchError: The item has another shape, or a value that does not fit.
            LimitError: As for ``Engine.load``; or the item is too large once padded to ``shape``.
            ClosedError: The feed was closed before the item was queued.
        """
        queue, options = self._queue, self._options_for(member, format)
        queue.check_open()
        core = await (queue.engine or default_engine("cpu"))._started()
        with ExitStack() as stack:
            place = Place(queue)
            stack.callback(place.leave)
            if (content := content_of(item, core)) is None:
                # A stream begins only when there is room, but cannot keep that: it may stall.
                if await place.take(queue.typical, core.closing, stream=True):
                    core.scheduler.call_later(_STREAM_TURN, place.expire)
                else:
                    place.expire()
                content = await stack.enter_context(Upload(core, item, options)).receive()
                place.go_first()
            opening = _Opening(core, queue, place, content, options)
            stack.callback(opening.forget)
            del content  # so that a temporary file is not closed here
            if not queue.schema.varies:
                await place.take(1, core.closing)
            while (sample := (await run_loads(core, [opening.request()]))[0]) is None:
                await place.take(opening.size, core.closing)
            place.occupy(sample, opening.shape, tag)

    def _options_for(self, member: object, format: object) -> SampleOptions:
        if member is None and format is None:
            return self._options
        given = SampleOptions.checked(
            member=member, format=format, field=None, region=None, view=None, dtype=None
        )
        selection = self._options.selection._replace(member=given.selection.member)
        return replace(self._options, selection=selection, format=given.format)

    def close(self) -> None:
        """Refuse further items. The reader delivers those that are queued, and then ends."""
        self._queue.close()

    def __reduce__(self) -> Never:
        raise TypeError(
            "a feed, or a reader of one, cannot be pickled, since its items and those who put them "
            "stay in this process; make a Feed in the process that reads it"
        )


class _Opening:
    """Reads an item's header, and its values only if it has a place for them.

    An item that has to wait is opened again later, so that it keeps no file open meanwhile.
    """

    shape: Shape
    size: int
    """That of the place which the item needs, if items differ in shape."""

    def __init__(
        self, core: Core, queue: FeedQueue, place: Place, content: Content, options: SampleOptions
    ) -> None:
        self._core, self._queue, self._place = core, queue, place
        self._content, self._options = content, options

    def request(self) -> LoadRequest:
        """Return a request for the item's bytes. Its result is ``None`` if there is no place."""
        return LoadRequest(partial(self._begin, self._content), to_host=True)

    def forget(self) -> None:
        """Let go of the item."""
        del self._content

    def _begin(self, content: Content) -> ItemRead | None:
        schema, item = self._queue.schema, open_one(self._core, content, self._options)
        self.shape = item.read.padded_shape
        if not schema.varies:
            return item
        box, path = schema.padded(self.shape), item.opened.file.path
        if (padded := schema.nbytes(box)) > item.nbytes:
            check_upload("the item is padded to", padded, self._core, path)
        elif not padded and schema.nbytes(tuple(filter(None, box))) > sys.maxsize:
            raise LimitError(
                f"the item is empty, but NumPy cannot hold its shape {box} in the feed's type; "
                "send an array with shorter axes",
                path=path,
            )
        self.size = self._queue.size_for(item.nbytes)
        return item if self._place.take_nowait(self.size) else None
