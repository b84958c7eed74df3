"""A reader's sources, listed: their agreement, and what a checkpoint knows them by."""

from collections.abc import Iterable

from npystream.datasets._agreement import check_agreement
from npystream.datasets._choices import Part
from npystream.datasets._column import making_columns
from npystream.datasets._doubts import doubts_about
from npystream.datasets._fingerprint import digest
from npystream.datasets._given import Sources
from npystream.datasets._naming import naming, source_names
from npystream.datasets.order._checkpoint import State
from npystream.errors import Error

_FILES_TRIED = 8
"""How many files are tried for one whose values can stand in a checkpoint."""


class Dataset:
    """The sources listed and, for ``Rows``, indexed. Its methods block on the file system."""

    def __init__(
        self, sources: Sources, *, seed: int, max_header: int, threads: int, max_errors: int
    ) -> None:
        self.sources = sources
        with making_columns(seed, max_header, threads, max_errors=max_errors) as context:
            self.columns = Part(sources.keys, sources.specs).columns(context)
        self._directories = context.directories
        check_agreement(sources.keys, self.columns)
        self.doubts = doubts_about(self.columns)
        self.length = len(self.columns[0])
        self._fingerprint: str | None = None
        self._values: tuple[int, str] | None = None

    def find_schemas(self) -> None:
        """Have each column find its first readable sample."""
        try:
            for name, column in zip(source_names(self.sources.keys), self.columns, strict=True):
                with naming(name):
                    column.find_schema()
        finally:
            self._directories.clear()

    def fingerprint(self) -> str:
        """Identify the samples, wherever their folder is, by all that mending a file keeps."""
        if self._fingerprint is None:
            self._fingerprint = _in_any_order(column.identity() for column in self.columns)
        return self._fingerprint

    def values(self, *, masks: bool) -> tuple[int, str]:
        """Return the number of a file that all sources can read, and a digest of its values.

        A reader that masks goes on past a damaged file, which may then be mended, so it avoids one.
        """
        if self._values is None:
            self.find_schemas()
            first = max(leaf.first_readable() for c in self.columns for leaf in c.leaves())
            tried = (
                (f, self._values_of(f, sound=masks)) for f in range(first, first + _FILES_TRIED)
            )
            self._values = next(((file, found) for file, found in tried if found), (0, ""))
        return self._values

    def matches(self, state: State) -> bool:
        """Say whether a state was saved for these samples, by the rule of its version."""
        self.find_schemas()
        if state.version == 1:
            return state.fingerprint == _in_any_order(c.identity_v1() for c in self.columns)
        return state.fingerprint == self.fingerprint() and (
            not state.values
            or self._values_of(state.file, sound=False) == state.values
            or not self._values_of(state.file, sound=True)  # it has gone bad since
        )

    def _values_of(self, file: int, *, sound: bool) -> str:
        """Return a digest of one file of each source, or nothing if any cannot be read."""
        try:
            return _in_any_order(
                [part for leaf in c.leaves() for part in leaf.sampled_values(file, sound=sound)]
                for c in self.columns
            )
        except (Error, OSError):
            return ""


def _in_any_order(columns: Iterable[list[bytes]]) -> str:
    return digest(sorted(map(digest, columns))).hex()
