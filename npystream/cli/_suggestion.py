"""The code with which ``inspect`` ends: sources that read the files as they were found."""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import numpy as np

import npystream as ns
from npystream.cli._inventory import Inventory
from npystream.cli._kinds import NameKind, partner_name, suffix_of
from npystream.cli._narrowing import narrow
from npystream.cli._recipe import Place, Recipe, import_line, literal
from npystream.cli._scan import Traits
from npystream.cli._terminal import count_of, printable
from npystream.dtypes._cast import common_type

_MOST_MEMBERS = 6
_TAKEN = re.compile(r"source(_\d+)?|Files|Raw|Remote|concat")


@dataclass(frozen=True)
class _Readable:
    """Those files of a kind that can be read together, and a recipe for each of their members."""

    kind: NameKind
    files: list[int]
    recipes: list[Recipe]
    more_members: int


def suggest(found: Inventory, kinds: list[NameKind], raw: ns.Raw | None) -> str | None:
    """Return code that sets ``source``, and ``source_2`` and so on for files that do not pair."""
    left = [each for kind in kinds if (each := _readable(found, kind, raw))]
    names, blocks = set[str](), list[str]()
    while left:
        first = left.pop(0)
        places = narrow(found, first.kind, first.files, first.recipes[0])
        group: list[tuple[_Readable, str | None]] = [(first, None)]
        paths = [found.paths[file] for file in first.files]
        # Only `Files` has replace(). Other suffixes usually hold the same data again.
        for other in list(left) if len(places) == 1 and places[0].store is None else []:
            partners = [found.paths[file] for file in other.files]
            name = suffix_of(paths[0]) == suffix_of(partners[0]) and partner_name(paths, partners)
            if name:
                group.append((other, name))
                left.remove(other)
        title = f"source_{len(blocks) + 1}" if blocks else "source"
        blocks.append("\n".join([*_notes(first, places), *_block(title, group, places, names)]))
    if not blocks:
        return None
    code = "\n\n".join(blocks)
    return f"{import_line(code)}\n\n{code}"


def _readable(found: Inventory, kind: NameKind, raw: ns.Raw | None) -> _Readable | None:
    """Choose the members that most files have, the largest first, and the files that have them."""
    held: dict[str | None, dict[int, Traits]] = defaultdict(dict)
    for file in kind.files:
        for member, traits in found.members[file].items():
            if isinstance(traits, Traits):
                held[member][file] = traits
    if not held:
        return None
    most = max(map(len, held.values()))
    members = [member for member in held if 2 * len(held[member]) > most]
    members.sort(key=lambda member: -sum(each.nbytes for each in held[member].values()))
    files, casts = kind.files, dict[str | None, np.dtype[Any] | None]()
    for member in members[:_MOST_MEMBERS]:
        joinable, cast = _joinable({f: held[member][f] for f in files if f in held[member]})
        if joinable:
            files, casts[member] = joinable, cast
    recipes = [
        Recipe(
            member=member,
            raw=raw,
            cast=cast,
            ragged="pad" if len({held[member][file].shape for file in files}) > 1 else "error",
        )
        for member, cast in casts.items()
    ]
    return _Readable(kind, files, recipes, len(held) - len(recipes))


def _joinable(arrays: dict[int, Traits]) -> tuple[list[int], np.dtype[Any] | None]:
    """Return the files that can join those of the commonest type and rank, and a type for all."""
    forms = Counter((each.dtype, len(each.shape)) for each in arrays.values()).most_common()
    if not forms:
        return [], None
    (target, rank), types = forms[0][0], set()
    for (dtype, axes), _ in forms:
        common = target if dtype == target else common_type(target, dtype)
        if axes == rank and common is not None:
            target = common
            types.add(dtype)
    files = [f for f, each in arrays.items() if len(each.shape) == rank and each.dtype in types]
    return files, target if len(types) > 1 else None


def _notes(first: _Readable, places: list[Place]) -> list[str]:
    notes = []
    if odd := len(first.kind.files) - len(first.files):
        notes.append(f"This leaves out {count_of(odd, 'file')} that cannot be read with the rest.")
    if first.more_members:
        notes.append(f"For {count_of(first.more_members, 'more member')}, use replace(member=...).")
    if withheld := places[0].withheld:
        notes.append(f"Add what may be secret, and so is not shown: {', '.join(withheld)}.")
    if len(places) == 1 and (command := first.recipes[0].command(places[0])):
        notes.append(f"To time it: {command}")
    return [f"# {printable(note)}" for note in notes]


def _block(
    title: str, group: list[tuple[_Readable, str | None]], places: list[Place], names: set[str]
) -> list[str]:
    """Spell a source for each member of each kind, and the dict that pairs them."""

    def whole(recipe: Recipe) -> str:
        parts = [recipe.code(place) for place in places]
        return parts[0] if len(parts) == 1 else f"concat([{', '.join(parts)}])"

    entries = [(each.kind, name, recipe) for each, name in group for recipe in each.recipes]
    if len(entries) == 1:
        return [f"{title} = {whole(entries[0][2])}"]
    lines, variables, base = [], dict[str, str](), entries[0][2]
    for kind, name, recipe in entries:
        stem = recipe.member or _identifier(kind.glob.rpartition(".")[0])
        key, variable = _unused(stem, variables), _unused(_identifier(stem), names)
        if variables and len(places) == 1:
            changes = [f"name={name}"] * bool(name) + recipe.changes(base)
            lines.append(
                f"{variable} = {next(iter(variables.values()))}.replace({', '.join(changes)})"
            )
        else:
            lines.append(f"{variable} = {whole(recipe)}")
        variables[key] = variable
        names.add(variable)
    pairs = ", ".join(f"{literal(key)}: {variable}" for key, variable in variables.items())
    return [*lines, f"{title} = {{{pairs}}}"]


def _identifier(text: str) -> str:
    """Make the name of a variable from a member's name or a glob."""
    stem = "_".join(re.findall(r"[A-Za-z0-9]+", text)) or "data"
    is_free = stem.isidentifier() and not keyword.iskeyword(stem) and not _TAKEN.fullmatch(stem)
    return stem if is_free else f"data_{stem}"


def _unused(stem: str, taken: Container[str]) -> str:
    numbered = (f"{stem}_{number}" for number in count(2))
    return next(name for name in chain([stem], numbered) if name not in taken)
