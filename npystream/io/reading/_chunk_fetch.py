"""The bytes of some chunks as they are stored, from their own files or from those of folders."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from npystream._kept_errors import extended
from npystream._typing import Bytes, Ints
from npystream.errors import Error, FormatError
from npystream.io.formats._chunked import ABSENT, Chunks, FileFinder, FolderFinder, about, grid_of
from npystream.io.formats._codecs import Chain
from npystream.io.formats._format import StoredArray, dense_strides
from npystream.io.reading._chunk_grid import chunks_of
from npystream.io.storage._folders import StoredFolder
from npystream.io.storage._store import Store, StoredFile, changed
from npystream.io.storage._table import table_rows

_LONGEST_GUESS = 4 << 20
"""Past this, a chunk's file is asked for its size before room is made for it."""


def _first_room(chain: Chain) -> int:
    """Return the room that nearly any chunk's file fits in, with a byte to spare."""
    return min(chain.room, chain.widest + chain.widest // 16 + 1024) + 1


class ChunkedFiles(NamedTuple):
    """Some files of a store, which hold like chunked arrays."""

    store: Store
    numbers: Ints
    stamps: Ints
    unchanged: Callable[[int, Ints], bool] | None = None
    """See ``Group``."""
    probed: bool = True
    """Whether their headers were read just now."""


@dataclass
class Fetched:
    """Chunks are in ``encoded``, unless they are absent, ``decoded`` or in ``errors``."""

    offsets: Ints
    lengths: Ints
    skipped: Ints
    encoded: Bytes
    decoded: dict[int, Bytes] = field(default_factory=dict)
    errors: dict[int, BaseException] = field(default_factory=dict)


_Located = tuple[slice, StoredFolder, Store, Chunks]
"""Some chunks of a round, their folder, a store over their files, and where they are."""


class Fetch:
    """One round of reads. Chunk k is number ``numbers[k]`` in file ``which[k]``, which ascend."""

    def __init__(
        self,
        member: StoredArray,
        files: ChunkedFiles,
        which: Ints,
        numbers: Ints,
        acquire: Callable[[int], Bytes],
    ) -> None:
        self._storage = storage = chunks_of(member)
        self._files, self._which, self._acquire = files, which, acquire
        grid = grid_of(member.shape, storage.shape)
        self._coords = numbers[:, None] // np.array(dense_strides(grid, 1), np.int64)
        self._coords %= np.array(grid, np.int64)
        offsets, lengths, skipped = np.zeros((3, len(numbers)), np.int64)
        self.result = Fetched(offsets, lengths, skipped, np.empty(0, np.uint8))
        self._places = np.zeros(len(numbers), np.int64)
        edges = [0, *(np.flatnonzero(which[1:] != which[:-1]) + 1).tolist(), len(which)]
        self._spans = [(which.item(first), slice(first, last)) for first, last in pairwise(edges)]

    def run(self) -> Fetched:
        """Locate and read the chunks."""
        if (finder := self._storage.finder).in_folder is True:
            self._from_folders(finder)
        else:
            self._from_files(finder)
        self.result.offsets = self._places
        return self.result

    def damaged(self, k: int, cause: str) -> FormatError:
        """Return the error for a chunk."""
        corner = tuple((self._coords[k] * np.array(self._storage.shape, np.int64)).tolist())
        text = (
            f"the chunk at {corner} is damaged: {cause}; wait for its writer to finish, or copy "
            "it again"
        )
        return FormatError(about(self._storage.name, text), path=self._path(k))

    def _from_files(self, finder: FileFinder) -> None:
        (store, numbers, stamps, unchanged, _), result = self._files, self.result
        sizes = np.zeros(len(self._which), np.int64)
        for key, some in self._spans:
            sizes[some] = size = store.size_of(stamps[key])
            file = StoredFile(store, int(numbers[key]), size, seen=stamps[key])
            try:
                if (found := finder.locate(file, self._coords[some])) is not None:
                    self._note(some, found)
                    continue
                store.ways.taken.update(filter(None, [finder.way]))
                for k, chunk in enumerate(finder.read(file, self._coords[some]), some.start):
                    if isinstance(chunk, Exception):
                        self._fail(slice(k, k + 1), chunk)
                    else:
                        result.decoded[k] = chunk
            except (Error, OSError) as error:
                self._fail(some, error)
        for k in np.flatnonzero(result.offsets > sizes - result.lengths).tolist():
            self._refuse(k, f"it ends past the file's {sizes[k]:,} bytes")
        lengths = self._make_room(np.maximum(result.lengths, 0))
        # Every file has a row, so that it is known to be unchanged whatever came of its chunks.
        keys = np.array([key for key, _ in self._spans])
        got, found_stamps = self._read(
            store, numbers[keys], keys.searchsorted(self._which), lengths
        )
        for k in np.flatnonzero(got != lengths).tolist():
            self._refuse(k, f"only {got[k]:,} of its {lengths[k]:,} bytes are there")
        if found_stamps.tobytes() == stamps[keys].tobytes() and got.min() >= 0:
            return
        for (key, some), now in zip(self._spans, found_stamps, strict=True):
            number, before = int(numbers[key]), stamps[key].copy()
            if (worst := int(got[some].min())) < 0:
                result.errors.update(dict.fromkeys(_each(some), store.failure(number, worst)))
            elif (now != before).any() and not (
                (now[:2] == before[:2]).all() and unchanged and unchanged(number, before)
            ):
                result.errors.update(dict.fromkeys(_each(some), changed(store.path(number))))

    def _from_folders(self, finder: FolderFinder) -> None:
        store, result, located = self._files.store, self.result, []
        for key, some in self._spans:
            folder = StoredFolder(store, int(self._files.numbers[key]))
            self._note(some, found := finder.locate(folder, self._coords[some]))
            assert found.names is not None
            located.append((some, folder, folder.below(found.names), found))
        guess = _first_room(self._storage.chain)
        whole = located[0][3].stamps is None
        fitted = False
        if not (whole and guess > _LONGEST_GUESS):
            wanted = np.full(len(self._which), guess) if whole else np.maximum(result.lengths, 0)
            fitted = self._read_folders(located, self._make_room(wanted, guess * whole))
        if whole and not fitted:
            sizes = np.concatenate([_sizes(below) for _, _, below, _ in located])
            wanted = self._make_room(sizes + 1, self._storage.chain.room + 1)
            self._read_folders(located, wanted, sized=True)
        for some, folder, below, _ in located:
            store.bytes_read += below.bytes_read
            doubtful = bool(result.errors) or ABSENT in result.lengths[some]
            if doubtful or (store.listing.local and not self._files.probed):
                self._confirm(some, finder, folder)

    def _read_folders(self, located: list[_Located], wanted: Ints, *, sized: bool = False) -> bool:
        """Say whether every file that is read whole had room. If ``sized``, it must have."""
        result, fitted = self.result, True
        for some, _, below, found in located:
            if not len(chosen := wanted[some].nonzero()[0]):
                continue
            assert found.which is not None
            keys, whole = found.which[chosen], found.stamps is None
            lengths, files = wanted[chosen := chosen + some.start], np.arange(len(below.listing))
            got, stamps = self._read(below, files, keys, lengths, chosen, stat=not whole)
            if found.stamps is None:
                result.lengths[chosen], wrong = got, (got < 0) | (got == lengths)
            else:
                wrong = (got != lengths) | (stamps[:, :2] != found.stamps[:, :2]).any(axis=1)[keys]
            failure = cache(below.failure) if wrong.any() else below.failure
            for at in wrong.nonzero()[0].tolist():
                k, key, count = chosen.item(at), keys.item(at), got.item(at)
                if whole and count < 0 and below.is_absent(key, count):
                    result.lengths[k] = ABSENT
                elif count < 0:
                    result.errors[k] = failure(key, count)
                elif whole and not sized:
                    fitted = False
                else:
                    result.errors[k] = changed(below.path(key))
        return fitted

    def _confirm(self, some: slice, finder: FolderFinder, folder: StoredFolder) -> None:
        """A folder that is gone, or was made anew, must not pass for absent chunks."""
        try:
            if not finder.confirm(folder):
                raise changed(folder.path)
        except (Error, OSError) as error:
            self.result.errors.update(dict.fromkeys(_each(some), error))

    def _note(self, some: slice, found: Chunks) -> None:
        result = self.result
        result.offsets[some], result.lengths[some], result.skipped[some] = found[:3]
        for k, error in (found.errors or {}).items():
            self._fail(slice(some.start + k, some.start + k + 1), error)

    def _make_room(self, lengths: Ints, most: int = 0) -> Ints:
        """Give each chunk its place in the buffer. Return the lengths, less those refused."""
        for k in np.flatnonzero(lengths > (most or self._storage.chain.room)).tolist():
            self._refuse(k, "it is far longer than any encoding of its values")
        lengths[list(self.result.errors)] = 0
        ends = lengths.cumsum()
        self._places, self.result.encoded = ends - lengths, self._acquire(int(ends[-1]))
        return lengths

    def _read(
        self,
        store: Store,
        files: Ints,
        keys: Ints,
        lengths: Ints,
        chunks: Ints | slice = slice(None),
        *,
        stat: bool = True,
    ) -> tuple[Ints, Ints]:
        """Return the bytes that each chunk got, and the files' stamps if they are asked for."""
        offsets = self.result.offsets[chunks] * (lengths > 0)
        order, got = np.lexsort((offsets, keys)), np.empty(len(keys), np.int64)
        rows = table_rows(keys, offsets, lengths, 0, self._places[chunks]).take(order, 0)
        outcome = store.read(files, rows, [self.result.encoded], stat=stat)
        got[order] = outcome.got
        return got, got[:0] if outcome.stamps is None else outcome.stamps

    def _refuse(self, k: int, cause: str) -> None:
        if k not in self.result.errors:
            self.result.errors[k] = self.damaged(k, cause)

    def _fail(self, some: slice, error: BaseException) -> None:
        if isinstance(error, Error) and error.path is None:
            error.path = self._path(some.start)
            error = extended(error, before=about(self._storage.name, ""))
        self.result.errors.update(dict.fromkeys(_each(some), error))

    def _path(self, k: int) -> str | None:
        return self._files.store.path(int(self._files.numbers[self._which[k]]))


def _sizes(store: Store) -> Ints:
    files = np.arange(len(store.listing))
    outcome = store.read(files, table_rows(files, 0, 0, 0, 0 * files), [bytearray()], stat=True)
    assert outcome.stamps is not None
    return outcome.stamps[:, 0]


def _each(some: slice) -> range:
    return range(some.start, some.stop)
