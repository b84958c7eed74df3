"""``npystream inspect``: its options, and its report for people."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, NamedTuple

import typer
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from npystream.cli._arguments import (
    AsJson,
    Pattern,
    RawOption,
    StoreOptions,
    Threads,
    locate,
    parse_raw,
    refuse_surplus,
)
from npystream.cli._scan import scan
from npystream.cli._survey import Bad, Odd, ShapeTotal, Survey, TypeTotal, summarise
from npystream.cli._terminal import printable
from npystream.io.formats._registry import SURVEY_PATTERN, checked_format
from npystream.io.storage._arrangement import unnatural_pair
from npystream.io.storage._where import Where

_MOST_ROWS = 30
_MOST_SHAPES_APART = 4
_WIDEST_NAME = 60


class _Entry(NamedTuple):
    """The arrays of one member name, type, shape and layout."""

    member: str | None
    dtype: str
    shape: tuple[int, ...]
    arrays: int
    data_bytes: int
    chunks: tuple[int, ...] | None = None
    way: tuple[tuple[str, ...], bool] | None = None
    """The codecs, and whether h5py reads them; ``None`` in a format that has no chunks."""


def inspect(
    context: typer.Context,
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A folder, a file, a quoted glob or a URL.")
    ],
    *,
    pattern: Pattern = None,
    raw: RawOption = None,
    threads: Threads = None,
    store_options: StoreOptions = None,
    as_json: AsJson = False,
) -> None:
    """Sum up the types, shapes and chunks in array files, and list the bad and the odd ones."""
    refuse_surplus(context)
    given = checked_format(parse_raw(raw))
    where = locate(path, store_options) or path
    try:
        listing = Where.of(where, pattern, default_pattern=SURVEY_PATTERN).list()
    except FileNotFoundError as error:  # every member is examined, so there is none to name
        error.strerror = str(error.strerror).partition(", with member=")[0]
        raise
    survey = summarise(listing, scan(listing, given, threads))
    if as_json:
        print(json.dumps(asdict(survey), indent=2))
    else:
        _print_report(survey, unnatural_pair(listing))
    if survey.bad:
        raise typer.Exit(1)


def _print_report(survey: Survey, unnatural: tuple[str, str] | None) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log has no edge to fold at
    if survey.arrays:
        _print_types(console, survey.dtypes)
        _print_shapes(console, survey.shapes)
    if by_h5py := sum(
        part.arrays for total in survey.shapes for part in total.layouts if part.h5py
    ):
        note = f"h5py reads {_count(by_h5py, 'array')} for npystream, on one thread at a time\n"
        console.print(note)
    _print_files(console, "Odd", survey.odd)
    _print_files(console, "Bad", survey.bad)
    if unnatural:
        note = 'Sorted as text, {} comes before {}; sort="natural" gives the order of the numbers'
        console.out(printable(note.format(*unnatural)) + "\n", highlight=False)
    console.print(
        f"{_count(survey.files, 'file')}, {_count(survey.arrays, 'readable array')}, "
        f"{decimal(survey.data_bytes)} of data; {len(survey.odd):,} odd, {len(survey.bad):,} bad",
        style="bold",
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _print_table(console: Console, headings: list[str], rows: list[list[str]]) -> None:
    """Print the first rows, and leave out the columns that are empty in all of them."""
    shown = rows[:_MOST_ROWS]
    used = [i for i in range(len(headings)) if any(row[i] for row in shown)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in (headings[i] for i in used):
        is_figure = heading in ("arrays", "bytes")
        table.add_column(
            heading, justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold"
        )
    for row in shown:
        table.add_row(*(Text(printable(row[i])) for i in used))
    console.print(table)
    if len(rows) > len(shown):
        console.print(f"... and {_count(len(rows) - len(shown), 'more row')}; --json has them all")
    console.print()


def _clip(name: str) -> str:
    half = _WIDEST_NAME // 2
    return name if len(name) <= _WIDEST_NAME else f"{name[: half - 3]}...{name[-half:]}"


def _print_types(console: Console, totals: list[TypeTotal]) -> None:
    rows = []
    for total in totals:
        stored = {
            "big-endian": total.big_endian,
            "Fortran": total.fortran,
            "deflated": total.deflated,
        }
        rows.append(
            [
                _clip(total.dtype),
                f"{total.arrays:,}",
                decimal(total.data_bytes),
                "yes" if total.cupy_kernels else "no",
                "yes" if total.torch else "no",
                "with x64" if total.jax_needs_x64 else "yes" if total.jax else "no",
                ", ".join(f"{count:,} {how}" for how, count in stored.items() if count),
            ]
        )
    headings = ["type", "arrays", "bytes", "CuPy kernels", "PyTorch", "JAX", "stored"]
    _print_table(console, headings, rows)


def _print_shapes(console: Console, totals: list[ShapeTotal]) -> None:
    families: dict[Hashable, list[_Entry]] = defaultdict(list)
    for entry in (entry for total in totals for entry in _entries(total)):
        unchunked = entry.chunks is None
        families[entry.member, entry.dtype, len(entry.shape), unchunked, entry.way].append(entry)
    groups: list[list[_Entry]] = []
    for family in families.values():
        groups += [family] if len(family) > _MOST_SHAPES_APART else [[entry] for entry in family]
    groups.sort(key=lambda group: -sum(entry.arrays for entry in group))
    rows = [
        [
            _clip(group[0].member or ""),
            _clip(group[0].dtype),
            _span({entry.shape for entry in group}),
            f"{sum(entry.arrays for entry in group):,}",
            decimal(sum(entry.data_bytes for entry in group)),
            *_layout_cells(group),
        ]
        for group in groups
    ]
    headings = ["member", "type", "shape", "arrays", "bytes", "chunks", "codecs", "read by"]
    _print_table(console, headings, rows)


def _entries(total: ShapeTotal) -> Iterator[_Entry]:
    form, arrays, nbytes = (total.member, total.dtype, total.shape), total.arrays, total.data_bytes
    for part in total.layouts:
        yield _Entry(*form, part.arrays, part.data_bytes, part.chunks, (part.codecs, part.h5py))
        arrays, nbytes = arrays - part.arrays, nbytes - part.data_bytes
    if arrays:
        yield _Entry(*form, arrays, nbytes)


def _layout_cells(group: list[_Entry]) -> list[str]:
    if group[0].way is None:
        return ["", "", ""]
    codecs, h5py = group[0].way
    chunks = {entry.chunks for entry in group if entry.chunks is not None}
    return [_span(chunks) if chunks else "none", ", ".join(codecs) or "none", "h5py" * h5py]


def _span(shapes: set[tuple[int, ...]]) -> str:
    """Spell shapes of one rank as the range of each axis."""
    if len(shapes) == 1:
        return str(*shapes)
    ends = [(min(axis), max(axis)) for axis in zip(*shapes, strict=True)]
    axes = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in ends)
    return f"({axes}{',' * (len(ends) == 1)}) in {len(shapes):,} shapes"


def _print_files(console: Console, title: str, entries: Sequence[Odd | Bad]) -> None:
    if not entries:
        return
    console.print(f"{title} ({len(entries):,})", style="bold")
    for entry in entries:
        member = "" if entry.member is None else f" [{entry.member}]"
        # One unbroken line each, so that it can be searched for.
        console.out(printable(f"  {entry.path}{member}: {entry.message}"), highlight=False)
    console.print()
