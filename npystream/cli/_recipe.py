"""A source as the commands know it: its options, which can be run, or printed as code or flags."""

import json
import os
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np

import npystream as ns
from npystream.datasets._schema import Ragged
from npystream.dtypes._names import spelling
from npystream.io.formats._registry import default_pattern
from npystream.io.storage._arrangement import Arrangement
from npystream.io.storage._listing import Listing
from npystream.io.storage._where import Where

_PUBLIC_OPTIONS = ("region", "endpoint", "allow_http", "skip_signature", "account_name")


@dataclass(frozen=True)
class Place:
    """Which files a source takes. ``path`` is a folder, a file, a glob, a URL or a list of files.

    ``store`` has the options of a URL, and is ``None`` for local files.
    """

    path: str | tuple[str, ...]
    pattern: str | None = None
    exclude: tuple[str, ...] = ()
    store: tuple[tuple[str, Any], ...] | None = None

    @property
    def where(self) -> Any:
        """What a source takes as its first argument."""
        if self.store is None:
            return self.path
        if isinstance(self.path, str):
            return ns.Remote(self.path, **dict(self.store))
        return [ns.Remote(url, **dict(self.store)) for url in self.path]

    @property
    def withheld(self) -> list[str]:
        """What printed code leaves out, since it may be secret."""
        if self.store is None:
            return []
        urls = [self.path] if isinstance(self.path, str) else self.path
        names = [key for key, value in self.store if not _is_public(key, value)]
        return names + ["the login or query"] * any(
            _public_url(u).rstrip("/") != u.rstrip("/") for u in urls
        )

    def find(self, default: str) -> Listing:
        """List the files, by the pattern ``default`` if none was given."""
        how = Arrangement.checked(self.exclude, None)
        return Where.of(self.where, self.pattern, default_pattern=default, arrangement=how).list()

    def arguments(self) -> list[str]:
        """Spell the arguments of a source."""

        def one(path: str) -> str:
            if self.store is None:
                return literal(path)
            shown = [f"{k}={literal(v)}" for k, v in self.store if _is_public(k, v)]
            return f"Remote({', '.join([literal(_public_url(path)), *shown])})"

        path, exclude = self.path, self.exclude
        where = one(path) if isinstance(path, str) else f"[{', '.join(map(one, path))}]"
        options = {
            "pattern": self.pattern,
            "exclude": exclude[0] if len(exclude) == 1 else list(exclude) or None,
        }
        return [where, *(f"{k}={literal(v)}" for k, v in options.items() if v is not None)]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a source takes from each file. The defaults are the library's."""

    member: str | None = None
    raw: ns.Raw | None = None
    cast: np.dtype[Any] | None = None
    ragged: Ragged = "error"
    rows: bool = False
    window: int | None = None
    stride: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of the source. All of them: ``replace`` needs the defaults too."""
        options = {"format": self.raw, "member": self.member, "dtype": self.cast}
        windows = {"window": self.window, "stride": self.stride} if self.rows else {}
        return options | {"ragged": self.ragged} | windows

    def source(self, listing: Listing) -> ns.Files | ns.Rows:
        """Make a new source over files that have been found."""
        where: Any = Where(listing)
        return (ns.Rows if self.rows else ns.Files)(where, **self.options)

    def find(self, place: Place) -> Listing:
        """List the files that this source would read there."""
        return place.find(default_pattern(self.member))

    def changes(self, other: "Recipe") -> list[str]:
        """Spell the keyword arguments in which this differs from ``other``."""
        ours, theirs = (
            {key: literal(value) for key, value in each.options.items()} for each in (self, other)
        )
        return [f"{key}={value}" for key, value in ours.items() if value != theirs.get(key, "None")]

    def code(self, place: Place) -> str:
        """Spell the source as an expression."""
        arguments = ", ".join([*place.arguments(), *self.changes(Recipe())])
        return f"{'Rows' if self.rows else 'Files'}({arguments})"

    def command(self, place: Place) -> str | None:
        """Spell the ``bench`` command for whole local files, if one can time them."""
        if place.store is not None or not isinstance(place.path, str) or self.raw:
            return None
        flags = [
            ("--pattern", place.pattern),
            *(("--exclude", glob) for glob in place.exclude),
            ("--member", self.member),
            ("--cast", None if self.cast is None else _type_name(self.cast)),
            ("--ragged", None if self.ragged == "error" else self.ragged),
        ]
        path = os.path.join(".", place.path) if place.path.startswith("-") else place.path
        words = [word for flag, value in flags if value is not None for word in (flag, value)]
        command = shlex.join(["npystream", "bench", path, *map(str, words)])
        return command if command.isprintable() else None


def literal(value: object) -> str:
    """Spell an option's value in printable Python."""
    if isinstance(value, ns.Raw):
        options = {"shape": value.shape, "offset": value.offset, "order": value.order}
        usual = vars(ns.Raw(value.dtype))
        given = [f"{key}={literal(each)}" for key, each in options.items() if each != usual[key]]
        return f"Raw({', '.join([literal(value.dtype), *given])})"
    if isinstance(value, np.dtype):
        return literal(_type_name(value))
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, str) and value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    return repr(value)


def import_line(code: str) -> str:
    """Return the statement that imports what some printed code calls."""
    names = ("Engine", "Files", "Raw", "Reader", "Remote", "Rows", "concat")
    return f"from npystream import {', '.join(name for name in names if f'{name}(' in code)}"


def _type_name(dtype: np.dtype[Any]) -> object:
    if dtype.names is not None:
        return dtype.descr
    return (dtype.isnative and spelling(dtype)) or dtype.str


def _is_public(key: str, value: object) -> bool:
    return key == "retry_config" or (key in _PUBLIC_OPTIONS and not {"@", "?"} & set(str(value)))


def _public_url(url: str) -> str:
    """Drop the login and the query of a web address."""
    return ns.Remote(url)._url
