"""A source bound to its files: what its samples must be, and where each one is."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npystream.dtypes._enums import DType
from npystream.dtypes._names import describe
from npystream.engine._recipe import Recipe
from npystream.engine._request import Group, Request
from npystream.engine._selection import Layout, Selection, recipe_for
from npystream.engine._waiting import afresh
from npystream.errors import Error, MismatchError
from npystream.io._access import Access, Ints
from npystream.io._probe import groups_of, probe
from npystream.io._rearrange import native
from npystream.io._stored import Stored

_PATIENCE = 1024
"""How many unreadable files may come before the first readable one."""


@dataclass(frozen=True)
class Expected:
    """What every sample must be, and the file that set it."""

    target: DType
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    path: str
    found: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, recipe: Recipe) -> None:
        """Raise, without a path, if a sample cannot join the others."""
        if recipe.dtype == self.dtype and recipe.shape == self.shape:
            return
        remedy = "pass dtype= to cast them to one type, or " if recipe.dtype != self.dtype else ""
        raise MismatchError(
            f"holds {describe(native(recipe.viewed))} of shape {recipe.shape}, but {self.path} "
            f"holds {describe(self.found)} of shape {self.shape}; the samples of a source must "
            f"agree, so {remedy}save this file again to match or leave it out"
        )


@dataclass(frozen=True, eq=False)
class Guess:
    """How the next files probably hold their arrays."""

    recipe: Recipe
    stored: Stored


def at(path: str, error: Error) -> BaseException:
    """Return a copy of ``error`` that names a file."""
    error.path = path
    return afresh(error)


class FileColumn:
    """One sample per file.

    Most data sets repeat one header, so files are read on a guess and their headers compared
    afterwards. The guess follows the majority of the files lately probed.
    """

    def __init__(self, selection: Selection, access: Access) -> None:
        """Probe files until one is readable, or raise the first one's error."""
        self.listing = access.listing
        self.selection = selection
        self.guess: Guess | None = None
        first_error: BaseException | None = None
        for file in range(min(len(self.listing), _PATIENCE)):
            found = probe(access, np.array([file]), selection.member)
            error: BaseException | None = found.errors.get(0)
            if error is None:
                try:
                    self._settle(found.kinds[0], self.listing.path(file))
                    return
                except Error as refusal:
                    error = at(self.listing.path(file), refusal)
            first_error = first_error or error
        assert first_error is not None
        raise first_error

    def __len__(self) -> int:
        return len(self.listing)

    def paths(self, indices: Ints) -> list[str]:
        """Return the file of each sample."""
        return [self.listing.path(index) for index in indices.tolist()]

    def locate(self, request: Request, positions: Ints, access: Access) -> list[Group]:
        """Probe the samples at ``positions``. Those that cannot be read fail in ``request``."""
        files = request.indices[positions]
        found = probe(access, files, self.selection.member)
        for k, error in found.errors.items():
            request.fail(int(positions[k]), error)
        groups = []
        for alike in groups_of(found.which):
            if found.which[alike[0]] < 0:
                continue
            stored = found.kinds[found.which[alike[0]]]
            try:
                recipe = recipe_for(Layout.of(stored.header), self.selection)
                self.expected.check(recipe)
            except Error as refusal:
                for k in alike.tolist():
                    request.fail(int(positions[k]), at(self.listing.path(files[k]), refusal))
                continue
            starts, stamps = np.full(len(alike), stored.start), found.stamps[alike]
            groups.append(Group(recipe, stored, positions[alike], files[alike], starts, stamps))
        return groups

    def revise(self, groups: list[Group], among: int) -> None:
        """Reconsider the guess, now that ``groups`` out of ``among`` samples had to be probed."""
        counts: Counter[Stored] = Counter()
        for group in groups:
            counts[group.stored] += len(group.positions)
        if counts.total() > among / 2:
            ((stored, count),) = counts.most_common(1)
            recipe = next(group.recipe for group in groups if group.stored == stored)
            self.guess = Guess(recipe, stored) if count > among / 2 and stored.marks else None

    def _settle(self, stored: Stored, path: str) -> None:
        self.typical = recipe = recipe_for(Layout.of(stored.header), self.selection)
        self.archived = stored.size is not None or stored.stream is not None or not stored.marks
        self.expected = Expected(
            recipe.target, recipe.dtype, recipe.shape, path, native(recipe.viewed)
        )
        self.guess = Guess(recipe, stored) if stored.marks else None
        if self.selection.dtype is not None:
            self.selection = replace(self.selection, dtype=recipe.target, settled=True)
