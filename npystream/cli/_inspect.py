"""``npystream inspect``: its options and its steps."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from npystream.cli._arguments import (
    AsJson,
    Exclude,
    Pattern,
    RawOption,
    StoreOptions,
    Threads,
    parse_places,
    parse_raw,
)
from npystream.cli._inventory import Inventory, take_inventory
from npystream.cli._kinds import NameKind, name_kinds
from npystream.cli._suggestion import suggest
from npystream.cli._survey import left_out, summarise
from npystream.cli._survey_report import print_survey
from npystream.io.formats._registry import checked_format
from npystream.io.storage._arrangement import unnatural_pair


def inspect(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Folders, files, quoted globs or URLs.")
    ],
    *,
    pattern: Pattern = None,
    exclude: Exclude = None,
    raw: RawOption = None,
    store_options: StoreOptions = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Sum up what array files hold, list the bad and the odd ones, and print a source for them."""
    described = parse_raw(raw)
    places = parse_places(paths, pattern, exclude, store_options)
    found = take_inventory(places, checked_format(described), threads)
    kinds = name_kinds(found)
    survey = summarise(found, kinds, suggest(found, kinds, described))
    if as_json:
        print(json.dumps(asdict(survey), indent=2))
    else:
        print_survey(survey, left_out(found), _out_of_order(found, kinds))
    if survey.bad:
        raise typer.Exit(1)


def _out_of_order(found: Inventory, kinds: list[NameKind]) -> tuple[str, str] | None:
    """Return two files of one kind whose order as text is not that of their numbers."""
    ordered = (sorted(kind.files, key=found.paths.__getitem__) for kind in kinds)
    return next(filter(None, (unnatural_pair(found.names(files)) for files in ordered)), None)
