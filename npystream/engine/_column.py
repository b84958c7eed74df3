"""A source bound to its files: what its samples must be, and where each one is."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npystream.dtypes._names import describe
from npystream.engine._recipe import Recipe, recipe_for
from npystream.engine._request import Group, Marks, Request
from npystream.errors import MismatchError
from npystream.io._access import Access, Ints
from npystream.io._probe import groups_of, probe

_PATIENCE = 1024
"""How many unreadable files may come before the first readable one."""


@dataclass(frozen=True)
class Expected:
    """What every sample must be, and the file that set it."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    path: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def objection(self, recipe: Recipe, path: str) -> MismatchError | None:
        """Return why the sample in ``path`` cannot join the others, if it cannot."""
        if recipe.dtype == self.dtype and recipe.shape == self.shape:
            return None
        return MismatchError(
            f"holds {describe(recipe.dtype)} of shape {recipe.shape}, but {self.path} holds "
            f"{describe(self.dtype)} of shape {self.shape}; the samples of a source must agree, "
            "so save this file again to match or leave it out",
            path=path,
        )


class Guess(NamedTuple):
    """How the next files probably hold their arrays."""

    recipe: Recipe
    start: int
    marks: Marks


class FileColumn:
    """One sample per file.

    Most data sets repeat one header, so files are read on a guess and their headers compared
    afterwards. The guess follows the majority of the files lately probed.
    """

    def __init__(self, access: Access) -> None:
        """Probe files until one is readable, or raise the first one's error."""
        self.listing = listing = access.listing
        first_error = None
        for files in np.split(np.arange(min(len(listing), _PATIENCE)), [1, 32]):
            found = probe(access, files) if len(files) else None
            if found is None:
                break
            first_error = first_error or found.errors.get(0)
            for k in np.flatnonzero(found.which >= 0)[:1].tolist():
                stored = found.kinds[found.which[k]]
                self.typical = recipe = recipe_for(stored.header)
                self.expected = Expected(recipe.dtype, recipe.shape, listing.path(files[k]))
                self.guess: Guess | None = Guess(recipe, stored.start, stored.marks)
                return
        assert first_error is not None
        raise first_error

    def __len__(self) -> int:
        return len(self.listing)

    def paths(self, indices: Ints) -> list[str]:
        """Return the file of each sample."""
        return [self.listing.path(index) for index in indices.tolist()]

    def locate(self, request: Request, positions: Ints, access: Access, among: int) -> list[Group]:
        """Probe the samples at ``positions``, which are some of ``among`` being read together."""
        files = request.indices[positions]
        found = probe(access, files)
        for k, error in found.errors.items():
            request.fail(int(positions[k]), error)
        groups = []
        guess = self.guess if len(positions) - len(found.errors) <= among / 2 else None
        for members in groups_of(found.which):
            if found.which[members[0]] < 0:
                continue
            stored = found.kinds[found.which[members[0]]]
            recipe = recipe_for(stored.header)
            if self.expected.objection(recipe, ""):
                for k in members.tolist():
                    objection = self.expected.objection(recipe, self.listing.path(files[k]))
                    assert objection is not None
                    request.fail(int(positions[k]), objection)
                continue
            starts = np.full(len(members), stored.start)
            stamps = found.stamps[members]
            groups.append(Group(recipe, positions[members], files[members], starts, stamps))
            if len(members) > among / 2:
                guess = Guess(recipe, stored.start, stored.marks)
        self.guess = guess
        return groups
