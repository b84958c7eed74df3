"""Where the samples of a job's batches came from, worked out when the caller asks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from npystream._typing import Ints
from npystream.datasets._column import Column, Samples
from npystream.io.reading._indices import Indices, Keys
from npystream.io.reading._request import Notes


class ColumnProvenance(NamedTuple):
    """Answers for one column. It holds no file and no payload, so batches may keep it."""

    column: Column
    indices: Indices
    epoch: int
    keys: Callable[[slice | Ints], Keys]
    notes: Notes

    @property
    def has_files(self) -> bool:
        return self.column.has_files

    def paths(self, span: slice) -> list[Any] | None:
        return self.column.paths(self.indices[span], self.epoch)

    def rows(self, span: slice) -> list[Any] | None:
        return self.column.rows(self.indices[span], self.epoch)

    def regions(self, span: slice) -> list[Any] | None:
        samples = Samples(self.indices[span], self.epoch, self.keys(span), self.notes)
        return self.column.regions(samples)
