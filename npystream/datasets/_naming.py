"""Errors that say which of several sources they are about."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from npystream._kept_errors import extended
from npystream._typing import Ints
from npystream.datasets._column import Column
from npystream.errors import Error


def source_names(keys: Sequence[Any] | None) -> list[str | None]:
    """Name each source of a dict or tuple. A source by itself needs no name."""
    return [None] if keys is None else [f"source {key!r}" for key in keys]


def path_of(error: BaseException) -> Any:
    """Return the path that one of our errors, or an ``OSError``, is about."""
    return getattr(error, "path", None) or getattr(error, "filename", None)


def named(error: BaseException, name: str | None) -> BaseException:
    """Return a copy of an error that names a source. A path goes on leading the message."""
    if name is None:
        return error
    if isinstance(error, Error) and error.path is None:
        return extended(error, before=f"{name}: ")
    return extended(error, after=f" (in {name})")


@contextmanager
def naming(name: str | None) -> Iterator[None]:
    """Name a source in what the block raises."""
    try:
        yield
    except Exception as error:
        if name is None:
            raise
        if (twin := named(error, name)) is not error:
            raise twin.with_traceback(error.__traceback__) from error.__cause__
        # It may be from the caller's own function, so it stays the same object.
        if (note := f"in {name}") not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


def named_by_path(
    errors: Sequence[BaseException],
    keys: Sequence[Any],
    columns: Sequence[Column],
    indices: Ints,
    epoch: int,
) -> list[BaseException]:
    """Name in each sample's error the sources that read its file, or else that have none."""
    paths = [column.paths(indices, epoch) or [None] * len(indices) for column in columns]
    made: dict[tuple[int, str], BaseException] = {}  # many rows may share an error
    result = []
    for error, *own in zip(errors, *paths, strict=True):
        path = path_of(error)
        name = " or ".join(repr(key) for key, at in zip(keys, own, strict=True) if at == path)
        if (id(error), name) not in made:
            made[id(error), name] = named(error, f"source {name}" if name else None)
        result.append(made[id(error), name])
    return result
