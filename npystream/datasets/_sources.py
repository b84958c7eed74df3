"""The caller's recipes for samples. Making one touches no file."""

import inspect
import os
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self, final

from numpy.typing import NDArray

from npystream._options import whole_number
from npystream.datasets._array import ArraySpec
from npystream.datasets._array_rows import NOWHERE, ArrayRowsSpec
from npystream.datasets._column import Spec
from npystream.datasets._files import FilesSpec
from npystream.datasets._in_memory import in_memory
from npystream.datasets._rows import RowsSpec
from npystream.datasets._schema import Ragged, Shaping
from npystream.datasets._source import Source, array_label
from npystream.io.formats._registry import FormatArgument, default_pattern
from npystream.io.reading._region import checked_slice
from npystream.io.reading._selection import SampleOptions
from npystream.io.storage._arrangement import Arrangement, Sort
from npystream.io.storage._filelist import FileList
from npystream.io.storage._listing import Name
from npystream.io.storage._stores import Remote
from npystream.io.storage._where import Where


class _Array(Protocol):
    def __array__(self) -> NDArray[Any]: ...


PathArgument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
WhereArgument = PathArgument | Iterable[PathArgument] | FileList | Remote | Iterable[Remote]
NotAPath = Source | _Array | list[Any] | range
"""A tuple of these is several sources, whereas a tuple of paths is one."""
SourceArgument = NotAPath | WhereArgument

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


class _Listed(Source, ABC):
    """What ``Files`` and ``Rows`` have in common."""

    _where: Where | ArraySpec
    _listing_options: dict[str, Any]
    _options: dict[str, Any]

    def replace(self, name: Name | None = None, **options: Any) -> Self:
        """Return a source over the same listing, with other options. This pairs data safely.

        Args:
            name: The file name of a sibling in each file's folder, or a function from each path
                to its partner's.
            options: Any option of this source except ``pattern``, ``exclude`` and ``sort``.
        """
        if unknown := sorted(options.keys() - self._options.keys()):
            raise TypeError(
                f"replace() cannot change {unknown[0]}; it takes name, {', '.join(self._options)}"
            )
        other, where = object.__new__(type(self)), self._where
        if name is not None:
            if not isinstance(where, Where):
                raise ValueError("an array has no files, so replace() cannot take name")
            where = where.siblings(name)
        other._set(where, self._listing_options, self._options | options)
        return other

    def __getstate__(self) -> dict[str, Any]:
        # The spec has the array, which must not be pickled twice.
        return vars(self) if isinstance(self._where, Where) else vars(self) | {"_where": self._spec}

    def _start(
        self, where: object, pattern: str | None, exclude: object, sort: object, **options: Any
    ) -> None:
        listing = {"pattern": pattern, "exclude": exclude, "sort": sort}
        if isinstance(where, Source):
            raise TypeError(
                f"where must name files, but is {where!r}; change its options with replace(), or "
                "pass its paths"
            )
        if (array := in_memory(where)) is None:
            default, how = default_pattern(options["member"]), Arrangement.checked(exclude, sort)
            listed = Where.of(where, pattern, default_pattern=default, arrangement=how)
        self._set(array or listed, listing, options)

    def _set(
        self, where: Where | ArraySpec, listing: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._where, self._listing_options, self._options = where, listing, options
        if isinstance(where, Where):
            self._spec = self._checked(where, **options)
        else:
            self._spec = self._over_array(where, listing | options)

    @property
    def _label(self) -> str:
        where, defaults = self._where, inspect.signature(type(self)).parameters
        given = [
            f", {name}={_short.repr(value)}"
            for name, value in (self._listing_options | self._options).items()
            if repr(value) != repr(defaults[name].default)
        ]
        place = where.label if isinstance(where, Where) else array_label(where.array)
        return f"{type(self).__name__}({place}{''.join(given)})"

    @abstractmethod
    def _checked(self, where: Where, **options: Any) -> Spec: ...

    @abstractmethod
    def _over_array(self, array: ArraySpec, options: dict[str, Any]) -> Spec: ...


def _shared(
    *, ragged: object, shape: object, fill: object, **others: object
) -> tuple[SampleOptions, Shaping]:
    return SampleOptions.checked(**others), Shaping.checked(ragged=ragged, shape=shape, fill=fill)


@final
class Files(_Listed):
    """A source in which each file is one sample.

    Making a source touches no file. It is listed once, when a reader first needs it. The options
    apply in the order member, field, region, view, dtype.

    Args:
        where: A file, a directory, a glob, a ``FileList``, or a sequence of paths in order; or
            a ``Remote``, or a sequence of those. A Zarr store counts as one file.
        pattern: What to look for in a directory and below it: by default ``"*.npy"``, or
            ``"*.npz"`` when ``member`` is given.
        exclude: A glob, or several, of files to leave out. It is matched against a file's name or,
            if it holds a ``/``, against its path below the folder.
        sort: ``"natural"`` compares runs of digits as numbers. ``"text"`` does not, and is the
            order of a search by default. A list keeps its own order by default.
        format: A ``Raw`` for files of bare values, or a function of the path that returns one,
            called on any thread. Other files are told by their content: ``.npy``, ``.npz``,
            safetensors, HDF5 or Zarr.
        member: The array to take from each file that holds several, by its name or its path in an
            HDF5 file or Zarr group; or a list of arrays of one type and shape, which are stacked
            on a new first axis of the sample.
        field: The field to take from a record type, as a contiguous array.
        region: The part of each sample to read: slices, integers, ``...`` and at most one list,
            whose axis stays in place; a ``Box``; or a ``RandomCrop``. Or a function
            ``(index, shape, rng) -> region``, called on any thread
            with a generator seeded from the reader's seed, the epoch and the index.
        view: A type with which to relabel the bytes, as ``ndarray.view`` does.
        dtype: A type to cast to, or an ``Enum`` class. A value that does not fit is an error.
        ragged: For samples that differ in shape: ``"error"``, ``"keep"``, or ``"pad"`` at the end
            of each axis, to ``shape`` or else to the batch's largest.
        shape: The shape that samples must have, or are padded to. ``None`` leaves an axis open.
        fill: The value of padding, and of a masked sample.
    """

    def __init__(
        self,
        where: WhereArgument,
        *,
        pattern: str | None = None,
        exclude: str | Sequence[str] | None = None,
        sort: Sort | None = None,
        format: FormatArgument = None,
        member: str | Sequence[str] | None = None,
        field: str | None = None,
        region: object = None,
        view: object = None,
        dtype: object = None,
        ragged: Ragged = "error",
        shape: tuple[int | None, ...] | None = None,
        fill: object = 0,
    ) -> None:
        self._start(
            where, pattern, exclude, sort, member=member, field=field, region=region, view=view,
            dtype=dtype, ragged=ragged, shape=shape, fill=fill, format=format,
        )  # fmt: skip

    def _checked(self, where: Where, **options: Any) -> FilesSpec:
        return FilesSpec(where, *_shared(**options))

    def _over_array(self, array: ArraySpec, options: dict[str, Any]) -> Spec:
        raise TypeError(
            f"where must name files, but is {array_label(array.array)}; give that to the reader as "
            "it is, or to Rows for windows, regions and casts"
        )


@final
class Rows(_Listed):
    """A source in which each index of axis 0 is a sample, running on across files.

    A reader reads every file's header when it starts. The other options are those of ``Files``,
    and apply to each sample. Where rows share compressed chunks, as in HDF5 and Zarr, shuffle
    with ``Blocks`` unless the decoded arrays fit in half of the engine's ``host_memory``.

    Args:
        where: What ``Files`` takes; or an array that is not of text, or an ``np.memmap``.
        rows: The rows to use of each file.
        window: Makes a sample of this many consecutive rows of one file, as its axis 0. A file's
            leftover rows are dropped.
        stride: The rows from the start of one window to the next. ``window`` needs it.
    """

    def __init__(
        self,
        where: WhereArgument | _Array | list[Any],
        *,
        rows: slice = slice(None),
        window: int | None = None,
        stride: int | None = None,
        pattern: str | None = None,
        exclude: str | Sequence[str] | None = None,
        sort: Sort | None = None,
        format: FormatArgument = None,
        member: str | Sequence[str] | None = None,
        field: str | None = None,
        region: object = None,
        view: object = None,
        dtype: object = None,
        ragged: Ragged = "error",
        shape: tuple[int | None, ...] | None = None,
        fill: object = 0,
    ) -> None:
        self._start(
            where, pattern, exclude, sort, rows=rows, window=window, stride=stride, member=member,
            field=field, region=region, view=view, dtype=dtype, ragged=ragged, shape=shape,
            fill=fill, format=format,
        )  # fmt: skip

    def _checked(self, where: Where, **options: Any) -> RowsSpec:
        rows, window, stride = (options.pop(name) for name in ("rows", "window", "stride"))
        if not isinstance(rows, slice):
            raise TypeError(
                f"rows must be a slice, such as np.s_[:-1], not {rows!r}; to pick samples one by "
                "one, give the reader a sampler"
            )
        if window is None and stride is not None:
            raise ValueError(f"stride needs window; to skip rows, pass rows=np.s_[::{stride}]")
        if window is not None and stride is None:
            raise ValueError(
                f"window needs stride: pass stride={window!r} for windows side by side, or "
                "stride=1 for every one"
            )
        window = None if window is None else whole_number("window", window, minimum=1)
        stride = 1 if stride is None else whole_number("stride", stride, minimum=1)
        return RowsSpec(where, *_shared(**options), checked_slice("rows", rows), window, stride)

    def _over_array(self, array: ArraySpec, options: dict[str, Any]) -> Spec:
        for name in ("pattern", "exclude", "sort", "format", "member"):
            if options[name] is not None:
                raise ValueError(f"{name} is for files, but where is an array; leave it out")
        dtype = array.enum if options["dtype"] is None else options["dtype"]
        rows = self._checked(NOWHERE, **self._options | {"dtype": dtype})
        return ArrayRowsSpec(array.array, array.enum, rows.shaping, rows)
