"""The work on a group's samples after their reads: inflate, check, finish and put in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npystream.engine._request import Group, Request
from npystream.errors import Error
from npystream.io._access import Access, Buffer, Ints
from npystream.io._checksum import bad_checksum, crc32_rows
from npystream.io._inflate import inflate
from npystream.memory._pool import Bytes, Pool


class Part(NamedTuple):
    """A group, and where its samples go."""

    group: Group
    window: int
    places: Ints
    """Each sample's offset in the window."""


class Chore(NamedTuple):
    """A part that is not done when it has been read."""

    part: Part
    buffer: int
    places: Ints
    """Where its samples are read to: their final places, or back to back in scratch."""
    packed: bool
    """Whether the final places are back to back."""
    first_checksum: int


def chore_for(part: Part, scratch: int, scratch_used: int, checksums_used: int) -> Chore | None:
    """Decide what a part needs, and where it is read to."""
    group, buffer, places = part
    recipe, count = group.recipe, len(places)
    if recipe.plain and group.checksum is None and group.stored.stream is None:
        return None
    packed = bool((np.diff(places) == recipe.nbytes).all())
    if not (recipe.plain or (packed and recipe.in_place)):
        buffer, places = scratch, scratch_used + np.arange(count) * recipe.raw_nbytes
    return Chore(part, buffer, places, packed, checksums_used)


def scatter(window: Bytes, places: Ints, samples: Bytes) -> None:
    """Copy the rows of ``samples`` to their places in ``window``."""
    if size := samples.shape[1]:
        np.ndarray((len(window) - size + 1, size), np.uint8, window, 0, (1, 1))[places] = samples


@dataclass
class Workshop:
    """What one run of a table has left for its chores."""

    request: Request
    access: Access
    file_of: Callable[[int], int]
    buffers: Sequence[Buffer]
    checksums: bytearray
    scratch: Pool
    doubts: set[int]
    """Positions that hold garbage, so that complaints about them mean nothing."""

    def do(self, chore: Chore) -> None:
        """Complete one part. Failures go to the request."""
        group, raw = chore.part.group, np.asarray(self.buffers[chore.buffer])
        if group.stored.stream is not None:
            self._inflate(chore, raw)
        elif (checksum := group.checksum) is not None:
            found = crc32_rows(raw, chore.places, group.recipe.raw_nbytes, checksum.seed)
            wanted = np.frombuffer(self.checksums, "<u4")[chore.first_checksum :][: len(found)]
            for k in np.flatnonzero(found != wanted).tolist():
                self._fail(group, k, bad_checksum(self._path(group, k)))
        if not group.recipe.plain:
            self._finish(chore, raw)

    def _inflate(self, chore: Chore, raw: Bytes) -> None:
        group = chore.part.group
        recipe, stream = group.recipe, group.stored.stream
        assert stream is not None
        for k, place in enumerate(chore.places.tolist()):
            if group.positions[k] in self.doubts:
                continue
            read = self.access.reader(self.file_of(group.files[k]))
            out, offsets = raw[place : place + recipe.raw_nbytes], group.starts[k] + recipe.runs
            try:
                inflate(read, stream, offsets, recipe.run_length, out, path=self._path(group, k))
            except (Error, OSError) as error:
                self._fail(group, k, error)

    def _finish(self, chore: Chore, raw: Bytes) -> None:
        group, window, places = chore.part
        recipe, count = group.recipe, len(places)
        target, size = np.asarray(self.buffers[window]), count * recipe.nbytes
        raw = raw[chore.places[0] :][: count * recipe.raw_nbytes]
        if chore.packed:
            out = target[places[0] :][:size]
        else:
            out = raw if recipe.in_place else np.asarray(self.scratch.acquire(size))[:size]
        for k, error in recipe.finish(raw, out, count).items():
            error.path = self._path(group, k)
            self._fail(group, k, error)
        if not chore.packed:
            scatter(target, places, out.reshape(count, -1))

    def _path(self, group: Group, k: int) -> str:
        return self.access.listing.path(self.file_of(group.files[k]))

    def _fail(self, group: Group, k: int, error: BaseException) -> None:
        if (position := int(group.positions[k])) not in self.doubts:
            self.request.fail(position, error)
