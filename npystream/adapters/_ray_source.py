"""Sources cut into Ray Data's read tasks, by ranges of sample indices."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from npystream._options import whole_number
from npystream.adapters._ray_blocks import check_size, to_block
from npystream.datasets._column import Column, Spec
from npystream.datasets._dataset import Dataset
from npystream.datasets._doubts import report
from npystream.datasets._given import Sources, Stream
from npystream.dtypes._names import describe
from npystream.engine.reader._opener import list_sources
from npystream.engine.reader._reader import Reader
from npystream.errors import MismatchError
from npystream.memory._batch import Batch

_BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class _Part:
    """One task's share of one column, and what the whole column's samples must be."""

    source: Any
    indices: range
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def values(self, batch: Batch, name: str) -> NDArray[Any]:
        """A task's reader knows only its own files, so their agreement with the rest is checked."""
        array: NDArray[Any] = batch.numpy()
        if (array.dtype, array.shape[1:]) != (self.dtype, self.shape):
            raise MismatchError(
                f"gives {describe(array.dtype)} of shape {array.shape[1:]}, but column {name!r} "
                f"holds {describe(self.dtype)} of shape {self.shape}; make the samples agree with "
                "dtype=, or with ragged='pad' and shape=",
                path=batch.paths[0] if batch.paths else None,
            )
        return array


class NpyDatasource(Datasource):  # type: ignore[misc]
    """One row per sample. The driver lists the files, once."""

    def __init__(self, source: object, *, seed: int) -> None:
        super().__init__()
        if isinstance(source, Stream):
            raise TypeError("a feed has no length, so it cannot be cut into tasks; use a Reader")
        self._seed = whole_number("seed", seed, minimum=0)
        self._sources = Sources(source)
        self._names = self._sources.keys or ["data"]
        if not all(isinstance(name, str) for name in self._names):
            raise TypeError(
                f"Ray names its columns with strings, not {self._names!r}; pass a dict such as "
                "{'x': source, 'y': labels}"
            )
        for name, spec in zip(self._names, self._sources.specs, strict=True):
            ragged, shape = spec.shaping.ragged, spec.shaping.shape
            if ragged == "keep" or (ragged == "pad" and (shape is None or None in shape)):
                raise ValueError(
                    f"column {name!r} has ragged={ragged!r} and shape={shape!r}, but the samples "
                    "of a column must have one shape; pass ragged='pad' with a length for every "
                    "axis in shape"
                )

    def get_name(self) -> str:
        return "Npy"

    def estimate_inmemory_data_size(self) -> int:
        return self._dataset.length * self._row_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: object = None
    ) -> list[Any]:
        length, tasks = self._dataset.length, []
        count = max(1, min(parallelism, length))
        columns = list(zip(self._names, self._sources.specs, self._dataset.columns, strict=True))
        rows = max(1, _BLOCK_BYTES // max(1, self._row_bytes))
        for start, stop in pairwise(length * k // count for k in range(count + 1)):
            if start == stop:
                continue
            parts = {name: _part(spec, column, start, stop) for name, spec, column in columns}
            metadata = BlockMetadata(
                num_rows=stop - start,
                size_bytes=(stop - start) * self._row_bytes,
                exec_stats=None,
                input_files=None,
            )
            read = partial(_blocks, parts, min(rows, stop - start), self._seed)
            tasks.append(ReadTask(read, metadata, per_task_row_limit=per_task_row_limit))
        return tasks

    @cached_property
    def _dataset(self) -> Dataset:
        dataset = list_sources(self._sources, self._seed)
        dataset.find_schemas()
        report(dataset.doubts)
        for name, column in zip(self._names, dataset.columns, strict=True):
            check_size(name, *_form(column))
        return dataset

    @cached_property
    def _row_bytes(self) -> int:
        forms = map(_form, self._dataset.columns)
        return sum(dtype.itemsize * int(np.prod(shape)) for dtype, shape in forms)


def _form(column: Column) -> tuple[np.dtype[Any], tuple[int, ...]]:
    shape: Any = column.schema.outline  # a source with an axis that may vary has been refused
    return column.schema.dtype, shape


def _part(spec: Spec, column: Column, start: int, stop: int) -> _Part:
    source, first = column.part(start, stop)
    return _Part(source or spec, range(first, first + stop - start), *_form(column))


def _blocks(parts: Mapping[str, _Part], rows: int, seed: int) -> Iterator[Any]:
    # A reader for each column, since their first files may begin at different samples.
    options: dict[str, Any] = {"batch_size": rows, "device": "cpu", "seed": seed, "shard": (0, 1)}
    with ExitStack() as stack:
        readers = [
            stack.enter_context(Reader(part.source, sampler=part.indices, **options))
            for part in parts.values()
        ]
        for batches in zip(*readers, strict=True):
            named = zip(parts.items(), batches, strict=True)
            yield to_block({name: part.values(batch, name) for (name, part), batch in named})
