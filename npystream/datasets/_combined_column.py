"""A column that maps its indices to those of other columns."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Ints
from npystream.datasets._column import Column, FileRuns, Samples, Spec
from npystream.datasets._combined_group import CombinedGroup
from npystream.datasets._fingerprint import digest
from npystream.datasets._schema import Schema
from npystream.datasets.order._index_map import IndexMap, Route, SubsetMap
from npystream.dtypes._names import describe
from npystream.errors import Error, FormatError, MismatchError
from npystream.io.reading._indices import Keys, scramble
from npystream.io.reading._row_cache import Need
from npystream.io.storage._listing import Paths
from npystream.io.storage._ways import Ways


class CombinedColumn(Column):
    """The samples of a subset, a split, a concatenation or a mix, which errors call ``name``."""

    def __init__(
        self, index_map: IndexMap, parts: list[Column], name: str, most_tried: int
    ) -> None:
        self.index_map, self.parts, self._name = index_map, parts, name
        self._most_tried = most_tried
        self.group_key = (index_map, *[part.group_key for part in parts])
        self.has_files = any(part.has_files for part in parts)
        self.draws = any(part.draws for part in parts)
        self.ascending = index_map.ascending and all(part.ascending for part in parts)
        self.height = 1 + max(part.height for part in parts)
        if len(parts) > 1:  # so that parts which disagree are refused at the listing
            self._find_schema(None)

    def __len__(self) -> int:
        return self.index_map.length

    def leaves(self) -> list[Column]:
        return list(dict.fromkeys(leaf for part in self.parts for leaf in part.leaves()))

    def origins(self) -> list[Column]:
        return list(dict.fromkeys(origin for part in self.parts for origin in part.origins()))

    def in_step_with(self, other: Column) -> list[tuple[Column, Column]]:
        if not isinstance(other, CombinedColumn):
            return []
        one, another = self.index_map, other.index_map
        if one is not another and one.identity() != another.identity():
            return []
        parts = zip(self.parts, other.parts, strict=True)
        return [pair for ours, theirs in parts for pair in ours.in_step_with(theirs)]

    def keep_index(self) -> None:
        """The parts' indices have been kept since the map was made."""

    def _find_schema(self, among: Ints | None) -> None:
        inner = None
        if isinstance(self.index_map, SubsetMap) and len(self):  # what it leaves out has no say
            first_few = np.arange(min(len(self), self._most_tried))
            inner = self.index_map(first_few if among is None else among)
        first, *others = [_schema_of(part, inner, len(self)) for part in self.parts]
        for number, schema in enumerate(others, 1):
            if remedy := _disagreement(schema, first):
                raise MismatchError(
                    f"part {number} of {self._name} gives {_form(schema)}, but part 0 gives "
                    f"{_form(first)}; the parts must agree, so {remedy}",
                    path=schema.path,
                )
        self.schema = first

    def identity(self) -> list[bytes]:
        return [self.index_map.identity(), *[digest(part.identity()) for part in self.parts]]

    def sample(self, index: int, key: tuple[int, int]) -> NDArray[Any]:
        (route,) = self.index_map.routes(np.array([index]), 0)
        return self.parts[route.part].sample(route.indices.item(), key)

    def keys(self, keys: Keys, epoch: int) -> Keys:
        """A repeat here is hashed into the number of the repeat, which stays 0 for a first one."""
        outer = np.broadcast_to(keys[1], len(keys[0])).astype(np.int64)
        own = np.broadcast_to(self.index_map.repeats(keys[0], epoch), len(outer)).astype(np.uint64)
        salted = scramble(scramble(own + np.uint64(self.height << 48)) + outer.astype(np.uint64))
        repeats = np.where(own > 0, (salted >> np.uint64(2)).astype(np.int64) + 1, outer)
        indices = np.empty_like(repeats)
        for route in self.index_map.routes(keys[0], epoch):
            inner = route.indices, repeats[route.which]
            indices[route.which], repeats[route.which] = self.parts[route.part].keys(inner, epoch)
        return indices, repeats

    def fill_at(self, index: int, epoch: int) -> bytes:
        (route,) = self.index_map.routes(np.array([index]), epoch)
        return self.parts[route.part].fill_at(route.indices.item(), epoch)

    def paths(self, indices: Ints, epoch: int) -> list[Any] | None:
        return self._joined(indices, epoch, lambda part, route: part.paths(route.indices, epoch))

    def rows(self, indices: Ints, epoch: int) -> list[Any] | None:
        return self._joined(indices, epoch, lambda part, route: part.rows(route.indices, epoch))

    def regions(self, samples: Samples) -> list[Any] | None:
        indices, repeats = np.broadcast_arrays(*samples.keys)

        def of_part(part: Column, route: Route) -> list[Any] | None:
            keys = indices[route.which], repeats[route.which]
            return part.regions(samples._replace(indices=route.indices, keys=keys))

        return self._joined(samples.indices, samples.epoch, of_part)

    def file_paths(self) -> Sequence[str]:
        return self._files[0]

    def file_numbers(self, indices: Ints, epoch: int) -> Ints:
        return self._renumbered(indices, epoch, self._files[1])

    def file_runs(self) -> FileRuns | None:
        ends = self._run_ends
        return None if ends is None else FileRuns(ends, self.file_numbers(ends - 1, 0))

    def cache_needs(self) -> dict[Hashable, list[Need]]:
        return {key: some for part in self.parts for key, some in part.cache_needs().items()}

    def part(self, start: int, stop: int) -> tuple[Spec | None, int]:
        return None, start

    def group(self, columns: dict[int, Any], ways: Ways) -> CombinedGroup:
        groups = [
            part.group({number: column.parts[k] for number, column in columns.items()}, ways)
            for k, part in enumerate(self.parts)
        ]
        return CombinedGroup(self.index_map, groups)

    @cached_property
    def _run_ends(self) -> Ints | None:
        runs = [runs.ends for part in self.parts if (runs := part.file_runs()) is not None]
        ends = self.index_map.run_ends(runs) if len(runs) == len(self.parts) else None
        return None if ends is None else ends[np.diff(ends, prepend=0) > 0]

    @cached_property
    def _files(self) -> tuple[Sequence[str], list[Ints]]:
        """The files that have samples, each once; and the number here of each part's, then -1."""
        seen: dict[str, int] = {}
        tables = [
            np.array([*[seen.setdefault(path, len(seen)) for path in part.file_paths()], -1])
            for part in self.parts
        ]
        paths, used = list(seen), np.arange(len(seen))
        if (ends := self._run_ends) is not None:
            files = self._renumbered(ends - 1, 0, tables)
            files = files[files >= 0]
            used = files[np.sort(np.unique(files, return_index=True)[1])]
        numbers = np.full(len(paths) + 1, -1)
        numbers[used] = np.arange(len(used))
        return Paths.of([paths[k] for k in used.tolist()]), [numbers[table] for table in tables]

    def _renumbered(self, indices: Ints, epoch: int, tables: list[Ints]) -> Ints:
        """Return what each sample's part has in its table for the sample's file."""
        numbers = np.empty(len(indices), np.int64)
        for route in self.index_map.routes(indices, epoch) if len(indices) else ():
            found = self.parts[route.part].file_numbers(route.indices, epoch)
            numbers[route.which] = tables[route.part][found]
        return numbers

    def _joined(
        self, indices: Ints, epoch: int, ask: Callable[[Column, Route], list[Any] | None]
    ) -> list[Any] | None:
        """Put the parts' answers in the order of ``indices``, with ``None`` where one has none."""
        joined: list[Any] | None = None
        for route in self.index_map.routes(indices, epoch):
            if (answers := ask(self.parts[route.part], route)) is not None:
                if route.positions is None:
                    return answers
                joined = joined or [None] * len(indices)
                for position, answer in zip(route.positions.tolist(), answers, strict=True):
                    joined[position] = answer
        return joined


def _schema_of(part: Column, chosen: Ints | None, length: int) -> Schema:
    """If all the samples that are chosen are bad, the others say what they are masked as."""
    try:
        return part.find_schema(chosen)
    except (FormatError, OSError):
        if chosen is not None and len(chosen) == length:
            with suppress(Error, OSError):
                return part.find_schema()
        raise


def _disagreement(schema: Schema, first: Schema) -> str | None:
    """Return the remedy, if the samples of two schemas cannot share a batch."""
    if type(schema.target) is not type(first.target) or schema.target != first.target:
        return "give them one type with dtype="
    if len(schema.shape) != len(first.shape):
        return "give them equally many axes, with region= or window="
    if schema.shaping.ragged != first.shaping.ragged or schema.outline != first.outline:
        return 'give them one shape with region=, or all ragged="pad" or "keep" and the same shape='
    return None


def _form(schema: Schema) -> str:
    ragged = schema.shaping.ragged
    how = "" if ragged == "error" else f" with ragged={ragged!r}"
    return f"{describe(schema.target)} of shape {schema.outline}{how}"
