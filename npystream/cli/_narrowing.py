"""The shortest way found to name exactly some of the files that were inspected.

Each guess is proved by listing it, as the source will. A plain list of paths is the last resort.
"""

import glob
import os
from collections import defaultdict
from dataclasses import replace

from npystream.cli._inventory import Inventory
from npystream.cli._kinds import NameKind, matches
from npystream.cli._recipe import Place, Recipe

_FEW_PLACES = 3


def narrow(found: Inventory, kind: NameKind, files: list[int], recipe: Recipe) -> list[Place]:
    """Return places that together hold just these ``files``, which are of one kind."""
    by_origin: dict[int, list[str]] = defaultdict(list)
    for file in files:
        by_origin[found.origins[file]].append(found.paths[file])
    places = [found.places[origin] for origin in by_origin]
    many = len(places) > _FEW_PLACES or any(isinstance(place.path, tuple) for place in places)
    if many and len(files) > _FEW_PLACES and all(place.store is None for place in places):
        paths = [found.paths[file] for file in files]
        spelled = _glob(paths)
        if spelled and (one := _proved(Place(spelled), kind, paths, recipe, may_name_files=False)):
            return [one]
    return [_within(found.places[origin], kind, own, recipe) for origin, own in by_origin.items()]


def _within(place: Place, kind: NameKind, paths: list[str], recipe: Recipe) -> Place:
    if isinstance(place.path, str):
        guesses = [place, replace(place, pattern=kind.glob.removeprefix("**/"))]
        # Without a list of names to leave out, if that can be.
        for may_name_files in (False, True):
            for guess in guesses[:: -1 if may_name_files else 1]:
                if proved := _proved(guess, kind, paths, recipe, may_name_files=may_name_files):
                    return proved
    return Place(tuple(paths), store=place.store)


def _proved(
    guess: Place, kind: NameKind, paths: list[str], recipe: Recipe, *, may_name_files: bool
) -> Place | None:
    """Return the guess, with what it must also exclude, unless that cannot give ``paths``."""
    wanted, listed = set(paths), _listed(guess, recipe)
    if listed == wanted or not listed > wanted:
        return guess if listed == wanted else None
    surplus = sorted(listed - wanted)
    globs = [each for each in kind.others if any(matches(path, each) for path in surplus)]
    named = [path for path in surplus if not any(matches(path, each) for each in globs)]
    if named and not may_name_files:
        return None
    # This is the folder below which `exclude` matches a path.
    top = os.path.commonprefix([f"{guess.path}/", *listed]).rfind("/") + 1  # noqa: RUF071
    globs += [glob.escape(path[top:]) for path in named]
    guess = replace(guess, exclude=(*guess.exclude, *globs))
    return guess if _listed(guess, recipe) == wanted else None


def _listed(place: Place, recipe: Recipe) -> set[str]:
    try:
        return set(recipe.find(place).paths())
    except (OSError, ValueError):  # nothing matches, or the place takes no pattern
        return set()


def _glob(paths: list[str]) -> str | None:
    """Return a glob with a star in each part of the paths that varies, if they are equally deep."""
    split = [path.split("/") for path in paths]
    if len(set(map(len, split))) > 1:
        return None
    return "/".join(_starred(list(parts)) for parts in zip(*split, strict=True))


def _starred(names: list[str]) -> str:
    if len(set(names)) == 1:
        return glob.escape(names[0])
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{glob.escape(start)}*{glob.escape(end.lstrip('0123456789'))}"
