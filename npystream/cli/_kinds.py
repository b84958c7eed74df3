"""Kinds of file name, such as ``psi.npy`` and ``diffraction.npy``, and how they pair up."""

import glob
import os
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from npystream.cli._inventory import Inventory
from npystream.cli._recipe import literal
from npystream.cli._scan import Traits
from npystream.dtypes._names import describe
from npystream.io.storage._name_groups import Form, NameGroup, find_kinds, groupings

_WORDS = re.compile(r"([^\W_]+)")


class NameKind(NamedTuple):
    """The files that ``glob`` matches, but for those of the kinds in ``others``."""

    glob: str
    files: list[int]
    others: tuple[str, ...] = ()


def name_kinds(found: Inventory) -> list[NameKind]:
    """Sort every file into one kind: by its suffix, and then as far as the names tell."""
    by_suffix: dict[str, list[int]] = defaultdict(list)
    for file, path in enumerate(found.paths):
        by_suffix[suffix_of(path)].append(file)
    kinds = [kind for suffix, files in by_suffix.items() for kind in _split(found, suffix, files)]
    return sorted(kinds, key=lambda kind: -len(kind.files))


def suffix_of(path: str) -> str:
    """Return the suffix in small letters, as a search takes it."""
    return os.path.splitext(path.rstrip("/"))[1].lower()


def matches(path: str, pattern: str) -> bool:
    """Match a file's name or, if the pattern holds a ``/``, its path."""
    return fnmatchcase(f"/{path}" if "/" in pattern else os.path.basename(path), pattern)


def partner_name(paths: list[str], partners: list[str]) -> str | None:
    """Spell the ``name`` for ``replace`` that leads from each path to one of ``partners``."""
    if len(paths) != len(partners):
        return None
    wanted, name = set(partners), os.path.basename(partners[0])
    if {path[: path.rfind("/") + 1] + name for path in paths} == wanted:
        return literal(name)
    end, new_end = _shared_end(paths), _shared_end(partners)
    if {path.removesuffix(end) + new_end for path in paths} == wanted:
        return f"lambda path: path.removesuffix({literal(end)}) + {literal(new_end)}"
    words = zip(_WORDS.split(min(paths)), _WORDS.split(min(partners)), strict=False)
    old, new = next(((a, b) for a, b in words if a != b), ("", ""))
    if old and {path.replace(old, new) for path in paths} == wanted:
        return f"lambda path: path.replace({literal(old)}, {literal(new)})"
    return None


def _shared_end(paths: list[str]) -> str:
    """Return the end that the names share, from a separator on."""
    ends = [os.path.basename(path)[::-1] for path in paths]
    shared = os.path.commonprefix(ends)[::-1]  # noqa: RUF071 - these are no folders
    return re.sub(r"^[^_.-]*", "", shared)


def _split(found: Inventory, suffix: str, files: list[int]) -> list[NameKind]:
    """Names alone prove nothing, so the arrays must differ, or the names' ends must pair up."""

    def forms_of(places: list[int]) -> list[Form]:
        forms = []
        for members in (found.members[files[place]] for place in places):
            if held := [each for each in members.values() if isinstance(each, Traits)]:
                held.sort(key=lambda each: each.member or "")
                types = ", ".join(f"{each.member}: {describe(each.dtype)}" for each in held)
                forms.append(Form(types, held[0].shape))
        return forms

    candidates, everything = groupings(found.names(files)), f"*{glob.escape(suffix)}"
    if told := find_kinds(candidates, forms_of):
        return _sorted_into(found, files, told.groups, everything)
    for groups in candidates:
        kinds = _sorted_into(found, files, groups, everything)
        first, *others = paths = [[found.paths[file] for file in kind.files] for kind in kinds]
        # Ends that differ only in a number count samples, as in cat_1.npy and cat_2.npy.
        ends = {re.sub(r"[0-9]", "", _shared_end(each)) for each in paths}
        apart = len(ends) == len(kinds) or not any("*" in kind.glob for kind in kinds)
        if len(first) > 1 and apart and all(partner_name(first, other) for other in others):
            return kinds
    return [NameKind(everything, files)]


def _sorted_into(
    found: Inventory, files: list[int], groups: list[NameGroup], everything: str
) -> list[NameKind]:
    """The groups are of a sample of the names; sort all of the files by their globs."""
    globs = tuple(group.glob for group in groups if group.glob)
    parts: dict[str | None, list[int]] = defaultdict(list)
    for file in files:
        parts[next((each for each in globs if matches(found.paths[file], each)), None)].append(file)
    return [
        NameKind(each, part) if each else NameKind(everything, part, globs)
        for each, part in sorted(parts.items(), key=lambda item: item[0] or "")
    ]
