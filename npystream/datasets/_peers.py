"""What a source's other files hold, so that an error about two of them blames the right one.

A few headers are read when the first such error is worded, and none otherwise.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from npystream.datasets._schema import Unlike
from npystream.dtypes._byte_order import native
from npystream.dtypes._names import describe, spelling
from npystream.errors import Error, MismatchError
from npystream.io.formats._format import StoredArray
from npystream.io.reading._headers import Headers
from npystream.io.reading._selection import SampleOptions
from npystream.io.storage._listing import Listing
from npystream.io.storage._name_groups import FileKinds, Form, find_kinds, groupings

_FEW = 8
_SHAPELESS = (0,)
"""The shape of ``np.array([])``, which people save for a sample that has no items."""


class Held(NamedTuple):
    """A file, and the array that a source takes from it."""

    path: str | None
    stored: StoredArray


class Peers:
    """The files of one column. Threads that race here only repeat work.

    ``row_axis`` is the axis that is cut into samples, if any. ``chosen`` says whether the caller
    chose these files, rather than their partners.
    """

    def __init__(
        self,
        listing: Listing,
        options: SampleOptions,
        max_header: int,
        *,
        row_axis: int | None,
        chosen: bool,
    ) -> None:
        self._listing, self._options, self._max_header = listing, options, max_header
        self._row_axis = row_axis
        self._few: list[Held] | None = None
        self._kinds: FileKinds | None = None
        self._knows_kinds = not chosen

    def check_first(self, first: Held) -> None:
        """Raise, without a path, if a shapeless empty array would set the others' schema."""
        if first.stored.shape != _SHAPELESS or self._row_axis is not None:
            return
        casts = self._options.selection.dtype is not None
        ours = self._traits(first.stored)
        for other in [each for each in self._some() if each.stored.nbytes][:1]:
            theirs = self._traits(other.stored)
            if theirs["axes"] != ours["axes"] or not (casts or theirs["dtype"] == ours["dtype"]):
                raise MismatchError(_about_empty("holds", first, other))

    def explain(self, error: Error, this: Held, first: Held) -> Error:
        """Return a new error for a sample that was refused, with what the other files add to it."""
        kinds = self._file_kinds()
        apart = kinds and kinds.are_apart(this.path or "", first.path or "")
        if not isinstance(error, Unlike):
            error = copy.copy(error)
            if kinds and apart:
                error.args = (f"{error.args[0]}; note that {kinds.advice}",)
            return error
        if kinds and apart:
            joined = error.option and f"; if they are all samples of one source, {error.option}"
            return MismatchError(f"{error.cause}; {kinds.advice}{joined}")
        if error.trait != "shape" and this.stored.shape == _SHAPELESS and first.stored.nbytes:
            return MismatchError(_about_empty("holds", this, first))
        if error.trait != "shape" and first.stored.shape == _SHAPELESS and this.stored.nbytes:
            return MismatchError(_about_empty(f"the first file, {first.path}, holds", first, this))
        if self._is_usual(this, first, error.trait):
            cause = f"{error.cause}; the first file, {first.path}, is the odd one"
            return MismatchError(error.worded(cause, "that file"))
        return MismatchError(*error.args)

    def _is_usual(self, this: Held, first: Held, trait: str) -> bool:
        """Say whether most files are like ``this`` in what sets it apart from ``first``."""
        value = self._traits(this.stored)[trait]
        if value == self._traits(first.stored)[trait]:  # the difference comes from a region
            return False
        others = [each for each in self._some() if each.path not in (this.path, first.path)]
        return 2 * sum(self._traits(each.stored)[trait] == value for each in others) > len(others)

    def _traits(self, stored: StoredArray) -> dict[str, Any]:
        shape = [n for axis, n in enumerate(stored.shape) if axis != self._row_axis]
        return {"dtype": native(stored.dtype), "axes": len(shape), "shape": shape}

    def _some(self) -> list[Held]:
        """Return the first few files, and a few from all over the listing."""
        if self._few is None:
            count = len(self._listing)
            spread = np.linspace(0, count - 1, 2 * _FEW).astype(np.int64).tolist()
            self._few = self._read(sorted({*range(min(count, _FEW)), *spread}))
        return self._few

    def _file_kinds(self) -> FileKinds | None:
        def forms_of(files: list[int]) -> list[Form]:
            return [_form(each.stored) for each in self._read(files)]

        if not self._knows_kinds:
            self._kinds = find_kinds(groupings(self._listing), forms_of)
            self._knows_kinds = True
        return self._kinds

    def _read(self, files: list[int]) -> list[Held]:
        """Return those of the files that can be read."""
        listing, options = self._listing, self._options
        headers = Headers(listing.store(), self._max_header)
        try:
            found = headers.probe(np.array(files), options.format, options.selection.member)
        except Exception:  # from the caller's `format`; it is raised in its own file's turn
            return []
        kinds = zip(files, found.which.tolist(), strict=True)
        return [Held(listing.path(file), found.kinds[kind]) for file, kind in kinds if kind >= 0]


def _form(stored: StoredArray) -> Form:
    return Form(describe(native(stored.dtype)), stored.shape)


def _about_empty(lead: str, empty: Held, other: Held) -> str:
    name = spelling(native(other.stored.dtype))
    call = f"np.empty({(0, *other.stored.shape[1:])}, {f'{name!r}' if name else 'dtype'})"
    return (
        f"{lead} an empty {_form(empty.stored)}, as np.array([]) makes it, but {other.path} holds "
        f"{_form(other.stored)}; save the empty one again as {call} and read with "
        'ragged="pad" or "keep", or leave it out with exclude='
    )
