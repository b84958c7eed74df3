"""Finds out what many files hold, by reading their headers."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from npystream._memo import Memo
from npystream._threads import OwnThread
from npystream._trace import traced
from npystream._typing import Bytes, Ints
from npystream.errors import Error
from npystream.io.formats._format import Contents, File, Format, Member, Signature, StoredArray
from npystream.io.formats._registry import HEAD, LEAST_HEAD, Parser, find_array, like_shapes
from npystream.io.storage._folders import open_folder
from npystream.io.storage._store import Store, StoredFile, changed
from npystream.io.storage._table import table_rows

T = TypeVar("T")
Directories = Memo[Hashable, Contents]
"""The parsed contents of files with members, for columns that take several from one file."""

DIRECTORY_BYTES = 32 << 20
_MOST_PER_TASK = 512
_WORTH_PROVING = 6
"""For fewer files of one size, a table for their signatures costs more than parsing them."""
_PROOF_BYTES = 1 << 20
_SHORT_GAP = 64


@dataclass
class Probe:
    """What was found, for each file asked about."""

    which: Ints
    """An index into ``kinds``, or -1 for the files in ``errors``."""
    stamps: Ints
    """Size, modification time and inode."""
    kinds: list[StoredArray]
    errors: dict[int, Error | OSError]


class Headers:
    """Reads headers through one store. Its methods' ``given`` is the option ``format``, checked."""

    def __init__(
        self,
        store: Store,
        max_header: int,
        shared: Directories | None = None,
        *,
        long: bool = False,
    ) -> None:
        self.store, self._max_header = store, max_header
        self._directories = Memo(DIRECTORY_BYTES) if shared is None else shared
        self.long = long
        """Whether a header has needed more than the first read, so that files are worth holding."""

    @traced("parse")
    def probe(self, files: Ints, given: Format | None, member: Member) -> Probe:
        """Find the array ``member``, or the only one, in each of ``files``."""
        kinds: dict[StoredArray, int] = {}
        signatures: dict[int, Signature | None] = {}

        def number(contents: Contents, file: File) -> int:
            kind = kinds.setdefault(stored := find_array(contents, file, member), len(kinds))
            signatures[kind] = stored.signature
            return kind

        found, errors, stamps = self.examine(files, given, number, signatures.get)
        return Probe(np.array([-1 if n is None else n for n in found]), stamps, [*kinds], errors)

    def examine(
        self,
        files: Ints,
        given: Format | None,
        describe: Callable[[Contents, File], T],
        signature_of: Callable[[T], Signature | None] = lambda _: None,
    ) -> tuple[list[T | None], dict[int, Error | OSError], Ints]:
        """Open each file, and return what ``describe`` makes of it; the errors; and the stamps.

        Files that their first bytes prove alike, or a result's signature, are described once.
        """
        store, parser = self.store, Parser(self._max_header, given)
        buffer, counts, stamps = self._read_heads(files)
        heads, proof = buffer.tobytes(), 0
        results: list[T | None] = [None] * len(files)
        errors: dict[int, Error | OSError] = {}
        proven: dict[tuple[bytes, int], T] = {}
        untried = Counter(stamps[:, 0].tolist())
        for k, (got, size) in enumerate(zip(counts.tolist(), stamps[:, 0].tolist(), strict=True)):
            at = k * HEAD
            if results[k] is not None:
                continue
            if got >= proof and (known := proven.get((heads[at : at + proof], size))) is not None:
                results[k] = known
                continue
            number, head, before = int(files[k]), heads[at : at + max(got, 0)], store.bytes_read
            try:
                file: StoredFile | None = open_folder(store, number, got, head)
                if file is not None:
                    head = b""
                elif got < 0:
                    raise store.failure(number, got)
                elif got < min(size, LEAST_HEAD):
                    raise changed(store.path(number))
                else:
                    file = StoredFile(store, number, size, head=head, seen=stamps[k])
                with store.holding([number]) if self.long else nullcontext():
                    contents = self._open(parser, file, head, stamps[k])
                    results[k] = result = describe(contents, file)
            except (Error, OSError) as error:
                errors[k] = error
                continue
            self.long |= store.bytes_read > before and bool(head)
            if (length := _proof_length(contents)) <= got:
                proof, proven[head[:length], size] = length, result
            elif (signature := signature_of(result)) and untried.pop(size, 0) >= _WORTH_PROVING:
                later = np.flatnonzero((stamps[k + 1 :, 0] == size) & (counts[k + 1 :] == got))
                for like in self._bearing(signature, later + k + 1, files, stamps):
                    results[like] = result
        return results, errors, stamps

    def prefetch(self, files: Ints, wanted: Sequence[tuple[Format | None, Member]] = ()) -> None:
        """Tell the store that the headers of these members, or else of all, are read next."""

        def parse(file: File) -> None:
            with suppress(Error):  # the real parse reports what is wrong
                members: Iterable[Member] = [m for given, m in wanted if given is None]
                if members or not wanted:
                    contents = Parser(self._max_header).open(file)
                    for member in members or contents.members:
                        with suppress(Error):
                            find_array(contents, file, member)

        self.store.prefetch_headers(files, parse)

    @traced("parse")
    def shapes(
        self, files: Ints, like: StoredArray
    ) -> tuple[NDArray[np.bool_], Ints, Ints, bool, Ints]:
        """Parse, with no Python for each, the headers that differ from one only in their lengths.

        Return which files have such a header, whole data, and no empty axis; their data's offsets
        and their shapes, which mean nothing for the others; whether in Fortran order; and stamps.
        """
        heads, got, stamps = self._read_heads(files)
        offsets, shapes, fortran = like_shapes(heads, got, like)
        usual = (offsets > 0) & (offsets <= self._max_header)
        shapes[~usual] = 1
        usual &= shapes.prod(axis=1) <= (stamps[:, 0] - offsets) // like.dtype.itemsize
        shapes[~usual] = 1
        return usual, offsets, shapes, fortran, stamps

    def _bearing(self, signature: Signature, which: Ints, files: Ints, stamps: Ints) -> list[int]:
        """Return those of ``which`` whose files have a signature's marks, and the same stamps."""
        spans, expected, marked = _spans(signature)
        size, found = len(expected), []
        for first in range(0, len(which), step := _PROOF_BYTES // size + 1):
            some = which[first : first + step]
            numbers, out = (
                np.arange(len(some)).repeat(len(spans)),
                np.empty((len(some), size), "u1"),
            )
            offsets, lengths, places = np.tile(spans, (len(some), 1)).T
            rows = table_rows(numbers, offsets, lengths, 0, numbers * size + places)
            outcome = self.store.read(files[some], rows, [out.reshape(-1)], stat=True)
            assert outcome.stamps is not None
            wrong = ((out != expected) & marked).any(axis=1)
            wrong |= (outcome.got != lengths).reshape(len(some), -1).any(axis=1)
            wrong |= (outcome.stamps != stamps[some]).any(axis=1)
            found += some[~wrong].tolist()
        return found

    def _read_heads(self, files: Ints) -> tuple[Bytes, Ints, Ints]:
        """Return each file's first bytes, how many it has of those, and its stamp."""
        numbers, heads = np.arange(len(files)), np.zeros(len(files) * HEAD, np.uint8)
        rows = table_rows(numbers, 0, HEAD, 0, numbers * HEAD)
        outcome = self.store.read(files, rows, [heads], stat=True)
        assert outcome.stamps is not None
        return heads, outcome.got, outcome.stamps

    def _open(self, parser: Parser, file: File, head: bytes, stamp: Ints) -> Contents:
        key = (file.path, stamp.tobytes())
        if parser.given is None and (contents := self._directories.get(key)) is not None:
            return contents
        contents = parser.open(file, head)
        if contents.footprint and len(contents.members) > 1:
            self._directories.put(key, contents, contents.footprint)
        return contents


def in_threads(count: int, threads: int, work: Callable[[Ints], T]) -> list[T]:
    """Call ``work`` on consecutive parts of ``range(count)``, here and on other threads."""
    size = min(-(-count // threads), _MOST_PER_TASK)
    results: dict[int, Future[T]] = {first: Future() for first in range(0, count, size)}
    pending = iter(results.items())

    def run() -> None:
        for first, result in pending:
            try:
                result.set_result(work(np.arange(first, min(first + size, count))))
            except BaseException as error:
                result.set_exception(error)
                for _, later in pending:
                    later.set_exception(error)

    for _ in range(min(threads, len(results)) - 1):
        OwnThread("probe", run).start()
    run()
    return [result.result() for result in results.values()]


def _spans(signature: Signature) -> tuple[Ints, Bytes, NDArray[np.bool_]]:
    """Join marks that lie close together.

    Return each range's offset, length and place; their bytes end to end; and which of those count.
    """
    spans: list[list[int]] = []
    expected, marked = bytearray(), bytearray()
    for offset, mark in sorted(signature.marks):
        gap = offset - spans[-1][0] - spans[-1][1] if spans else -1
        if not 0 <= gap <= _SHORT_GAP:
            spans.append([offset, gap := 0, len(expected)])
        spans[-1][1] += gap + len(mark)
        expected += bytes(gap) + mark
        marked += bytes(gap) + b"\1" * len(mark)
    return np.array(spans), np.frombuffer(expected, np.uint8), np.frombuffer(marked, bool)


def _proof_length(contents: Contents) -> int:
    """Return how many leading bytes, with its size, prove that a file has these contents."""
    match contents.signature and contents.signature.marks:
        case ():
            return 0
        case ((0, mark),):
            return len(mark)
    return HEAD + 1
