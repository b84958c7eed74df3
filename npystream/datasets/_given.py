"""One source, or a dict or tuple of them, as the caller gave them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from npystream.datasets._array_rows import ArrayRowsSpec
from npystream.datasets._column import Spec
from npystream.datasets._in_memory import in_memory, is_path, of_values
from npystream.datasets._mapped_file import memmap_under
from npystream.datasets._source import Source, array_label
from npystream.datasets._sources import Files

T = TypeVar("T")


class Stream:
    """A source with no length, which cannot be part of a data set."""


class Sources:
    """The sources and their keys. Touches no file. ``of`` names whose they are, for errors."""

    def __init__(self, given: object, of: str = "") -> None:
        self.keys: list[Any] | None = None
        self.kind: type | None = None
        items: Sequence[object] = [given]
        if isinstance(given, Mapping):
            self.kind, self.keys, items = dict, list(given), list(given.values())
        elif isinstance(given, tuple) and not all(map(_is_one_item, given)):
            self.kind, self.keys, items = tuple, list(range(len(given))), given
        if not items:
            raise ValueError(f"the dict of sources{of} is empty; give at least one source")
        self.sources = []
        for key, item in zip(self.keys or [None], items, strict=True):
            with _about(f"source {key!r}{of}" if self.keys else of.removeprefix(" of ")):
                self.sources.append(_source(item))
        self.specs = [source._spec for source in self.sources]

    def pack(self, columns: Sequence[list[T]]) -> list[Any]:
        """Return what the reader yields at each step, given each column's batches."""
        if self.keys is None:
            return columns[0]
        steps = zip(*columns, strict=True)
        if self.kind is tuple:
            return list(steps)
        return [dict(zip(self.keys, step, strict=True)) for step in steps]


def _is_one_item(item: object) -> bool:
    return is_path(item) or np.isscalar(item) or isinstance(item, Enum)


def _source(item: Any) -> Source:
    if isinstance(item, Source):
        return item
    if isinstance(item, Spec):
        return Source(item, "...")
    if isinstance(item, Stream):
        raise TypeError(
            "a feed must be a reader's only source; send what goes with an item as its tag"
        )
    if isinstance(item, list | tuple) and any(isinstance(part, Source) for part in item[:1]):
        raise TypeError(
            "a list of sources is not a source; join them with concat() or mix(), or pair them in "
            "one dict or tuple"
        )
    if type(item).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(item, "chunks"):
        raise TypeError(
            f"an open {type(item).__name__} of h5py or zarr is not a source; give its file or "
            "folder, as in Rows(path, member=name), which is read in place and faster"
        )
    if (spec := of_values(item) if isinstance(item, np.ndarray) else in_memory(item)) is None:
        return Files(item)
    mapped = memmap_under(spec.array) is not None
    return Source(ArrayRowsSpec(spec.array) if mapped else spec, array_label(spec.array))


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if name and error.args:
            error.args = (f"{name}: {error.args[0]}", *error.args[1:])
        raise
