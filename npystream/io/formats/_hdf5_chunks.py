"""The chunks of an HDF5 dataset: their filters, where they lie, and h5py's reading of the rest."""

import array
import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, Literal
from weakref import WeakValueDictionary

import numpy as np

from npystream._typing import Bytes, Ints, Shape
from npystream.errors import FormatError
from npystream.io.formats._chunked import ABSENT, Chunks, Failure, grid_of
from npystream.io.formats._codecs import Codec
from npystream.io.formats._format import ListedFile, dense_strides
from npystream.io.formats._hdf5_file import (
    REFUSALS,
    check_running,
    encoded,
    library,
    refusal,
    turn,
    use,
)
from npystream.io.formats._hdf5_recorder import Recorder
from npystream.io.formats._hdf5_virtual import check_source_files

_NAMES = {
    1: "deflate",
    2: "shuffle",
    3: "fletcher32",
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    307: "bzip2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32013: "zfp",
    32015: "zstd",
    32026: "blosc2",
}
_CODECS = {
    1: "zlib",
    3: "fletcher32",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4_blocks",
    32015: "zstd",
}
_BITSHUFFLES = {0: "bitshuffle", 2: "bitshuffle_lz4", 3: "bitshuffle_zstd"}
_BLOSC_SNAPPY = 3


def filter_name(number: int) -> str:
    return _NAMES.get(number, f"filter {number}")


def codec_of(number: int, values: tuple[int, ...]) -> Codec | None:
    """Return how a filter is undone; ``None`` if only h5py can."""
    if any(value >= 2**31 for value in values) and number in (2, 32008):
        return None
    match number, values:
        case 2, [item] if item:
            return Codec("shuffle", item)
        case 32008, [_, _, item, *rest] if item:
            block, packing, *_ = *rest, 0, 0
            return Codec(_BITSHUFFLES[packing], item, block) if packing in _BITSHUFFLES else None
    is_snappy = number == 32001 and values[6:7] == (_BLOSC_SNAPPY,)
    return Codec(_CODECS[number]) if number in _CODECS and not is_snappy else None


def load_filters(numbers: tuple[int, ...]) -> None:
    """Give h5py the filters that it is to undo, or raise."""
    h5py, remedy = library(), "register its plugin with h5py"
    for number in numbers:
        if not h5py.h5z.filter_avail(number):
            try:
                import_module("hdf5plugin")
            except ImportError:
                remedy = "pip install hdf5plugin, which has most filters"
        if not h5py.h5z.filter_avail(number):
            name = f" ({_NAMES[number]})" if number in _NAMES else ""
            raise FormatError(
                f"it needs the HDF5 filter {number}{name}, which h5py lacks; {remedy}"
            )


@dataclass(frozen=True, eq=False)
class _Table:
    """The chunks that were written, by their numbers in the grid, ascending."""

    numbers: Ints | None
    """``None`` if all were."""
    entries: Ints
    """Each one's skipped filters, offset and length."""


_tables: WeakValueDictionary[Hashable, _Table] = WeakValueDictionary()
"""Those that any finder has, of files whose versions are known."""
_lately_noted: deque[_Table] = deque(maxlen=1024)
"""Of equal finders only one is kept, so this holds the others' short tables for it."""


@dataclass(frozen=True)
class Finder:
    """Finds the chunks of a dataset. It keeps the table of each file that it was asked about."""

    member: str
    dtype: np.dtype[Any]
    shape: Shape
    chunks: Shape
    """With the axes of an array type, whose length is the array's."""
    axes: int
    """The number of the others."""
    parts: Shape
    """The shape in which chunks are read. Unless it is theirs, they have no filters."""
    filters: tuple[int, ...]
    direct: bool
    """Whether we read the chunks. If not, h5py does."""
    by_path: bool
    tables: dict[Hashable, _Table] = field(default_factory=dict, compare=False)
    in_folder: ClassVar[Literal[False]] = False
    way: ClassVar[str] = "h5py"

    def note(self, file: ListedFile, dataset: Any) -> None:
        """Make the table of a dataset that is open."""
        _lately_noted.append(self._keep(file, self._table(dataset)))

    def locate(self, file: ListedFile, coords: Ints) -> Chunks | None:
        if not self.direct:
            return None
        table, within = self._table_of(file), None
        if self.parts != self.chunks:
            coords, within = np.divmod(coords, np.array(self.chunks) // self.parts)
        numbers = coords @ np.array(dense_strides(grid_of(self.shape, self.chunks), 1), np.int64)
        if table.numbers is None:
            entries = table.entries.take(numbers, 0)
        else:
            at = table.numbers.searchsorted(numbers)
            entries = table.entries.take(at, 0)
            entries[table.numbers[at] != numbers] = 0, 0, ABSENT
        skipped, offsets, lengths = entries.T
        if within is not None:
            steps = np.array(dense_strides(self.chunks, self.dtype.itemsize), np.int64)
            written = lengths != ABSENT
            offsets = offsets + within @ steps
            lengths = np.where(written, math.prod(self.parts) * self.dtype.itemsize, ABSENT)
        return Chunks(offsets, lengths, skipped)

    def read(self, file: ListedFile, coords: Ints) -> list[Bytes | Failure]:
        h5py, results = library(), list[Bytes | Failure]()
        load_filters(self.filters)
        source = file.location if self.by_path and file.location else Recorder(file)

        def read_rest(handle: Any) -> None:
            dataset = h5py.Dataset(h5py.h5d.open(handle, encoded(self.member)), readonly=True)
            if dataset.shape != self.shape[: self.axes]:
                raise ValueError(f"its shape has changed to {dataset.shape}")
            for corner in (coords[len(results) :] * np.array(self.parts, np.int64)).tolist():
                check_running()
                box = tuple(slice(at, at + n) for at, n in zip(corner, self.parts, strict=True))
                try:
                    values = dataset[(*box[: self.axes], ...)]
                except REFUSALS as error:
                    values = refusal(error)
                if isinstance(source, Recorder) and source.error is not None:
                    return
                results.append(values if isinstance(values, FormatError) else self._whole(values))
            if self.by_path:
                check_source_files(dataset.id)

        use(source, read_rest)
        return results

    def _whole(self, values: Any) -> Bytes:
        chunk = np.zeros(self.parts, self.dtype)
        chunk[tuple(map(slice, values.shape))] = values
        return chunk.reshape(-1).view(np.uint8)

    def _key(self, file: ListedFile) -> Hashable:
        return file.location or file.path, file.version, self.member, self.shape, self.chunks

    def _table_of(self, file: ListedFile) -> _Table:
        if (table := self.tables.get((file.path, file.version))) is not None:
            return table
        with turn():
            if (table := _tables.get(self._key(file))) is None:
                source = Recorder(file)
                dataset = partial(library().h5d.open, name=encoded(self.member))
                if file.location is None:  # this fetches the index, and is quicker to repeat
                    use(source, lambda handle: dataset(handle).get_num_chunks())
                table = use(source, lambda handle: self._table(dataset(handle)))
            return self._keep(file, table)

    def _keep(self, file: ListedFile, table: _Table) -> _Table:
        self.tables[file.path, file.version] = table
        if file.version is not None:
            _tables[self._key(file)] = table
        return table

    def _table(self, dataset: Any) -> _Table:
        axes, grid, words = self.axes, grid_of(self.shape, self.chunks), array.array("Q")

        def add(entry: Any) -> None:
            words.extend(entry[0] + entry[1:])

        dataset.chunk_iter(add)
        rows = np.frombuffer(words, np.int64).reshape(-1, axes + 3)
        coords, rest = np.divmod(rows[:, :axes], self.chunks[:axes])
        if rest.any() or (coords < 0).any():
            raise ValueError("its index has a chunk that lies off the grid")
        inside = (coords < grid[:axes]).all(axis=1)
        coords, entries = coords[inside], rows[inside, axes:]
        numbers = coords @ np.array(dense_strides(grid[:axes], 1), np.int64)
        order = numbers.argsort(kind="stable")
        if not np.diff(numbers[order]).all():
            raise ValueError("its index has a chunk twice")
        is_plain = entries[:, 2] == math.prod(self.chunks) * self.dtype.itemsize
        if (entries[:, 1:] < 0).any() or not (self.filters or is_plain.all()):
            raise ValueError("its index has a chunk whose address or size cannot be right")
        if len(numbers) == math.prod(grid):
            return _Table(None, entries[order])
        # The last row ends every search.
        return _Table(np.append(numbers[order], 2**63 - 1), np.vstack((entries[order], [0, 0, 0])))
