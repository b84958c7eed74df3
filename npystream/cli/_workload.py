"""What a benchmark reads, in which order, and with which settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

import npystream as ns
from npystream._typing import Ints
from npystream.cli._scan import MAX_HEADER
from npystream.io.formats._format import StoredArray
from npystream.io.formats._reference import (
    LibraryArray,
    chunk_files,
    library_for,
    missing_package,
    numpy_function,
    numpy_load,
)
from npystream.io.formats._registry import checked_format
from npystream.io.reading._chunks import file_range, is_chunked, is_encoded
from npystream.io.reading._headers import Headers
from npystream.io.storage._listing import Listing
from npystream.io.storage._where import Where

Transport = Literal["auto", "pinned", "kvikio"]

_MOST_MAPPED_FILES = 200  # each holds a descriptor, of which macOS allows 256


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings that bear on speed. The defaults are the library's."""

    threads: int | None = None
    transport: Transport = "auto"
    direct: bool = False
    mmap: bool | None = None
    prefetch: int | None = None

    def engine(self, device: str) -> ns.Engine:
        """Make an engine, which the caller closes."""
        options = {key: value for key, value in vars(self).items() if key != "prefetch"}
        return ns.Engine(device=device, **options)

    def changes(self) -> dict[str, str]:
        """Spell each setting that is not the default as a keyword argument."""
        ours, usual = vars(self), vars(Setup())
        return {key: f"{key}={value!r}" for key, value in ours.items() if value != usual[key]}


@dataclass(frozen=True)
class Workload:
    """One pass over some files.

    Attributes:
        listing: Its first entries are the ``paths``.
        names: For each file, the member that h5py or zarr-python is asked for.
        ranges: For each file, the offset and length of the stored array; of a chunked one, as
            if it were decoded.
        counts: For each file, its samples.
        rows: Whether the samples are shuffled rows rather than whole files in order.
        step: Seconds for which the consumer works on each batch.
        kinds: The distinct ``arrays``.
    """

    listing: Listing
    paths: Sequence[str]
    arrays: Sequence[StoredArray]
    member: str | None
    raw: ns.Raw | None
    ranges: Ints
    counts: Ints
    rows: bool
    step: float
    names: Sequence[str | None]
    kinds: Sequence[StoredArray]
    batch_size: int = 1

    @classmethod
    def of(
        cls, listing: Listing, member: str | None, raw: ns.Raw | None, *, rows: bool, step: float
    ) -> Self:
        """Read every header. Raises what a reader would for a bad file."""
        headers = Headers(listing.store(), MAX_HEADER)
        given, files = checked_format(raw), np.arange(len(listing))
        headers.prefetch(files, [(given, member)])
        found = headers.probe(files, given, member)
        if found.errors:
            raise found.errors[min(found.errors)]
        for index, kind in enumerate(found.kinds):
            if rows and (is_encoded(kind) or not kind.shape):
                path = listing.path(int(np.argmax(found.which == index)))
                held = "a compressed array" if kind.shape else "a 0-d array"
                raise ValueError(f"{path}: --rows needs plain arrays with an axis, found {held}")
        facts = [(*file_range(kind), kind.shape[0] if rows else 1) for kind in found.kinds]
        table = np.array(facts, np.int64)[found.which]
        if not table[:, 2].any():
            raise ValueError("--rows found no rows, since axis 0 of every file is empty")
        arrays = [found.kinds[kind] for kind in found.which.tolist()]
        names = [member] * len(arrays)
        if member is None and any(map(library_for, found.kinds)):
            names, errors, _ = headers.examine(files, given, lambda held, _: held.members[0])
            if errors:
                raise errors[min(errors)]
        paths, ranges, counts = listing.paths(), table[:, :2], table[:, 2]
        return cls(
            listing, paths, arrays, member, raw, ranges, counts, rows, step, names, found.kinds
        )

    @cached_property
    def peer(self) -> str:
        """The function or library that npystream is compared with."""
        peers = (library_for(kind) or numpy_function(kind) for kind in self.kinds)
        return " and ".join(dict.fromkeys(peers))

    @cached_property
    def no_peer(self) -> str | None:
        """Why the peer cannot run, if so. Asking imports it, which takes memory."""
        return next(filter(None, map(missing_package, self.kinds)), None)

    @cached_property
    def chunked(self) -> bool:
        """Whether any array is in chunks, so that ``ranges`` are no ranges of files."""
        return any(map(is_chunked, self.kinds))

    @cached_property
    def on_disk(self) -> tuple[Sequence[str], int]:
        """The local files that a pass reads, and the bytes that the arrays take in them."""
        if not self.chunked:
            return self.paths, int(self.ranges[:, 1].sum())
        paths, total = list[str](), 0
        for path, stored, name in zip(self.paths, self.arrays, self.names, strict=False):
            plain = [path], stored.stored_nbytes
            files, nbytes = chunk_files(path, stored, name) if is_chunked(stored) else plain
            paths += files
            total += nbytes
        return paths, total

    @property
    def samples(self) -> int:
        """The number of samples in a pass."""
        return int(self.counts.sum())

    def head(self, nbytes: int) -> Self:
        """Keep only the first files, as many as it takes to hold ``nbytes``."""
        kept = int(np.searchsorted(np.cumsum(self.ranges[:, 1]), nbytes)) + 1
        return replace(
            self, paths=self.paths[:kept], ranges=self.ranges[:kept], counts=self.counts[:kept]
        )

    def reader(self, engine: ns.Engine, prefetch: int | None = None) -> ns.Reader[ns.Batch]:
        """Make a reader over a new source, so that it knows nothing from an earlier pass."""
        where: Any = Where(self.listing.slice(0, len(self.paths)))
        source = (ns.Rows if self.rows else ns.Files)(where, member=self.member, format=self.raw)
        return ns.Reader(
            source, batch_size=self.batch_size, shuffle=self.rows, prefetch=prefetch, engine=engine
        )

    def order(self) -> Ints:
        """Give the samples' indices in an order of the same kind as the reader's."""
        indices = np.arange(self.samples)
        return np.random.default_rng(0).permutation(indices) if self.rows else indices

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the samples' files, and their rows in those."""
        files = np.searchsorted(self._ends, indices, side="right")
        return files, indices - self._ends[files] + self.counts[files]

    @cached_property
    def _ends(self) -> Ints:
        return np.cumsum(self.counts)

    def oracle(self) -> Callable[[Ints], Iterator[tuple[str, NDArray[Any]]]]:
        """Return a function that yields samples as the ``peer`` reads them, each with its path.

        Rows come from mappings, open arrays or whole objects, which last as long as the function.
        """
        listing = self.listing

        def download(file: int, name: str | None) -> bytes:
            content = (
                listing.below(file, f"{name}\0").download(0) if name else listing.download(file)
            )
            assert content is not None
            return content

        @lru_cache((_MOST_MAPPED_FILES if listing.local else None) if self.rows else 0)
        def opened(file: int) -> Callable[[int | None], NDArray[Any]]:
            path, stored = self.paths[file], self.arrays[file]
            if library_for(stored):
                remote = None if listing.local else partial(download, file)
                return LibraryArray(path, stored, self.names[file], remote).read
            mapped, content = self.rows and listing.local, listing.download(file)
            array = numpy_load(path, stored, self.member, mapped=mapped, content=content)
            return lambda row: array if row is None else array[row, ...]

        def fetch(indices: Ints) -> Iterator[tuple[str, NDArray[Any]]]:
            files, rows = self.locate(indices)
            for file, row in zip(files.tolist(), rows.tolist(), strict=True):
                yield self.paths[file], opened(file)(row if self.rows else None)

        return fetch
