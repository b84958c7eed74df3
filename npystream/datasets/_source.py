"""What the caller can ask of any source."""

import operator
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from npystream._kept_errors import copy_of
from npystream.datasets._choices import CombinedSpec, Part, SubsetChoice
from npystream.datasets._column import Column, Spec
from npystream.datasets._doubts import doubts_about, report
from npystream.datasets._per_file import PerFileSpec
from npystream.datasets._schema import Schema
from npystream.dtypes._enums import DType
from npystream.dtypes._names import describe

T = TypeVar("T")


class Source:
    """A recipe for samples, and a map-style data set.

    Making one touches no file. Its length, type, shape, paths and samples are found when first
    asked for, which blocks; readers then use the same listing and index.
    """

    def __init__(self, spec: Spec, label: str) -> None:
        self._spec, self._name = spec, label

    @property
    def _label(self) -> str:
        return self._name

    def __repr__(self) -> str:
        length, schema = self._spec.known.length, self._spec.known.schema
        if length is None:
            return self._label
        form = "" if schema is None else f" of {describe(schema.target)}, shape {schema.outline}"
        return f"<{self._label}: {length:,} sample{'s' * (length != 1)}{form}>"

    def __bool__(self) -> bool:
        return True  # or a mere `if source:` would list the files

    def __len__(self) -> int:
        return len(_without_stop(self._looked))

    @property
    def dtype(self) -> DType:
        """The type of a delivered sample."""
        return _without_stop(self._schema).target

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of a delivered sample, with ``None`` on an axis that may vary."""
        return _without_stop(self._schema).outline

    @property
    def paths(self) -> Sequence[str]:
        """The files, as a read-only sequence."""
        return _without_stop(self._looked).file_paths()

    @overload
    def __getitem__(self, which: int | np.integer[Any]) -> NDArray[Any]: ...

    @overload
    def __getitem__(self, which: slice | ArrayLike) -> "Source": ...

    def __getitem__(self, which: Any) -> Any:
        """Return one sample, as a reader with seed 0 gives it in epoch 0; or else a subset.

        The sample is the caller's own, and is read on this thread.
        """
        if type(which) is not int:
            if isinstance(which, tuple):
                raise TypeError(
                    f"a source takes one index, not {reprlib.repr(which)}; write source[i][...] "
                    "for part of a sample, or give the source a region"
                )
            if isinstance(which, bool) or not hasattr(which, "__index__") or np.ndim(which):
                choice = SubsetChoice(Part(None, [self._spec]), which)
                return Source(CombinedSpec(choice, 0, 0), f"{self._label}[{choice.label}]")
            which = operator.index(which)
        return _without_stop(self._sample, which)

    def _looked(self) -> Column:
        column, known = self._spec.looked(), self._spec.known
        if not known.doubted:
            report(doubts_about([column]))
            known.doubted = True
        return column

    def _schema(self) -> Schema:
        return self._looked().find_schema()

    def _sample(self, which: int) -> NDArray[Any]:
        column = self._looked()
        if not -(length := len(column)) <= which < length:
            raise IndexError(f"index {which} is outside the {length} samples of {self._label}")
        column.find_schema()
        key = index, _ = which % length, 0
        if column.draws and column.height:
            indices, repeats = column.keys((np.array([index]), 0), 0)
            key = indices.item(), np.asarray(repeats).item()
        return column.sample(index, key)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self[index] for index in range(len(self)))

    def per_file(self, values: ArrayLike | Sequence[object] | Callable[[str], object]) -> "Source":
        """Return a source in which every sample has its file's value. This touches no file.

        Args:
            values: An entry for each of ``paths``; or a function of the path that returns a
                number, an enum member or an array. It is called once for each, on any thread.
        """
        spec = PerFileSpec.checked(self._spec, values)
        name = getattr(values, "__name__", None) or reprlib.repr(values)
        return Source(spec, f"{self._label}.per_file({name})")


def _without_stop(function: Callable[..., T], *arguments: object) -> T:
    """Call ``function``, so that a ``StopIteration`` from the caller's code ends no loop."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise copy_of(error) from error


def array_label(array: NDArray[Any]) -> str:
    """Name an array without its values."""
    return f"array({describe(array.dtype)}, {array.shape})"
