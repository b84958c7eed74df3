"""What a benchmark reads, in which order, and with which settings."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

import npystream as ns
from npystream._typing import Ints, Shape
from npystream.cli._recipe import Recipe
from npystream.datasets._column import MAX_HEADER
from npystream.io.formats._format import StoredArray
from npystream.io.formats._reference import (
    LibraryArray,
    chunk_files,
    library_for,
    missing_package,
    numpy_cast,
    numpy_function,
    numpy_load,
)
from npystream.io.formats._registry import checked_format
from npystream.io.reading._headers import Headers
from npystream.io.reading._storage_kinds import file_range, is_chunked, is_encoded
from npystream.io.storage._listing import Listing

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
        recipe: Rows and windows are read shuffled, and whole files in order.
        step: Seconds for which the consumer works on each batch.
        kinds: The distinct ``arrays``.
    """

    listing: Listing
    paths: Sequence[str]
    arrays: Sequence[StoredArray]
    recipe: Recipe
    ranges: Ints
    counts: Ints
    step: float
    names: Sequence[str | None]
    kinds: Sequence[StoredArray]
    batch_size: int = 1

    @classmethod
    def of(cls, listing: Listing, recipe: Recipe, *, step: float = 0) -> Self:
        """Read every header. Raises what a reader would for a bad file."""
        headers, member = Headers(listing.store(), MAX_HEADER), recipe.member
        given, files = checked_format(recipe.raw), np.arange(len(listing))
        headers.prefetch(files, [(given, member)])
        found = headers.probe(files, given, member)
        if found.errors:
            raise found.errors[min(found.errors)]
        arrays = [found.kinds[kind] for kind in found.which.tolist()]
        counts = _count_rows(listing, arrays, recipe) if recipe.rows else np.ones_like(files)
        ranges = np.array([file_range(kind) for kind in found.kinds], np.int64)[found.which]
        names = [member] * len(arrays)
        if member is None and any(map(library_for, found.kinds)):
            names, errors, _ = headers.examine(files, given, lambda held, _: held.members[0])
            if errors:
                raise errors[min(errors)]
        paths = listing.paths()
        return cls(listing, paths, arrays, recipe, ranges, counts, step, names, found.kinds)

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

    @cached_property
    def shapes(self) -> list[Shape]:
        """For each file, the shape of its samples."""
        shapes = [stored.shape for stored in self.arrays[: len(self.paths)]]
        lead = (self.recipe.window,) if self.recipe.window else ()
        return [(*lead, *shape[1:]) for shape in shapes] if self.recipe.rows else shapes

    @property
    def items(self) -> int:
        """The number of values in a pass, without padding."""
        pairs = zip(self.shapes, self.counts.tolist(), strict=True)
        return sum(math.prod(shape) * count for shape, count in pairs)

    @cached_property
    def spans(self) -> tuple[Ints, Ints]:
        """For each file, a sample's stored bytes, and those from one sample to the next."""
        if not self.recipe.rows:
            return self.ranges[:, 1], self.ranges[:, 1]
        lengths = [max(stored.shape[0], 1) for stored in self.arrays[: len(self.paths)]]
        row = self.ranges[:, 1] // lengths
        return row * (self.recipe.window or 1), row * min(self.recipe.stride or 1, max(lengths))

    def head(self, nbytes: int) -> Self:
        """Keep only the first files, as many as it takes for their samples to hold ``nbytes``."""
        kept = int(np.searchsorted(np.cumsum(self.spans[0] * self.counts), nbytes)) + 1
        return replace(
            self, paths=self.paths[:kept], ranges=self.ranges[:kept], counts=self.counts[:kept]
        )

    def reader(self, engine: ns.Engine, prefetch: int | None = None) -> ns.Reader[ns.Batch]:
        """Make a reader over a new source, so that it knows nothing from an earlier pass."""
        return ns.Reader(
            self.recipe.source(self.listing.slice(0, len(self.paths))),
            batch_size=self.batch_size,
            shuffle=self.recipe.rows,
            prefetch=prefetch,
            engine=engine,
        )

    def order(self) -> Ints:
        """Give the samples' indices in an order of the same kind as the reader's."""
        indices = np.arange(self.samples)
        return np.random.default_rng(0).permutation(indices) if self.recipe.rows else indices

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the samples' files, and their numbers in those."""
        files = np.searchsorted(self._ends, indices, side="right")
        return files, indices - self._ends[files] + self.counts[files]

    @cached_property
    def _ends(self) -> Ints:
        return np.cumsum(self.counts)

    def oracle(self) -> Callable[[Ints], Iterator[tuple[str, NDArray[Any]]]]:
        """Return a function that yields samples as the ``peer`` reads them, each with its path.

        Rows come from mappings, open arrays or whole objects, which last as long as the function.
        """
        listing, recipe = self.listing, self.recipe

        def download(file: int, name: str | None) -> bytes:
            content = (
                listing.below(file, f"{name}\0").download(0) if name else listing.download(file)
            )
            assert content is not None
            return content

        @lru_cache((_MOST_MAPPED_FILES if listing.local else None) if recipe.rows else 0)
        def opened(file: int) -> Callable[[slice | None], NDArray[Any]]:
            path, stored = self.paths[file], self.arrays[file]
            if library_for(stored):
                remote = None if listing.local else partial(download, file)
                return LibraryArray(path, stored, self.names[file], remote).read
            mapped, content = recipe.rows and listing.local, listing.download(file)
            array = numpy_load(path, stored, recipe.member, mapped=mapped, content=content)
            return lambda rows: array if rows is None else array[rows]

        def read(file: int, number: int) -> NDArray[Any]:
            if not recipe.rows:
                return opened(file)(None)
            # A slice even for one row, since a scalar would lose its type's width and byte order.
            first = number * (recipe.stride or 1)
            rows = opened(file)(slice(first, first + (recipe.window or 1)))
            return rows if recipe.window else rows[0, ...]

        def fetch(indices: Ints) -> Iterator[tuple[str, NDArray[Any]]]:
            files, numbers = self.locate(indices)
            for file, number in zip(files.tolist(), numbers.tolist(), strict=True):
                sample = read(file, number)
                yield (
                    self.paths[file],
                    sample if recipe.cast is None else numpy_cast(sample, recipe.cast),
                )

        return fetch


def _count_rows(listing: Listing, arrays: Sequence[StoredArray], recipe: Recipe) -> Ints:
    """Count each file's rows or windows."""
    flag = "--window" if recipe.window else "--rows"
    for file, stored in enumerate(arrays):
        if is_encoded(stored) or not stored.shape:
            held = "a compressed array" if stored.shape else "a 0-d array"
            raise ValueError(
                f"{listing.path(file)}: {flag} needs plain arrays with an axis, found {held}; "
                "without --rows and --window, whole files are read"
            )
    lengths = np.array([stored.shape[0] for stored in arrays], np.int64)
    if not (longest := int(lengths.max())):
        raise ValueError(f"{flag} found no rows, since axis 0 of every file is empty")
    if (window := recipe.window or 1) > longest:
        raise ValueError(f"no file has {window} rows; pass --window {longest} or less")
    counts: Ints = np.maximum((lengths - window) // min(recipe.stride or 1, longest) + 1, 0)
    return counts
