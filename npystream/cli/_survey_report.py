"""What ``inspect`` found, on stdout, for people."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from npystream.cli._survey import Bad, KindTotal, Odd, ShapeTotal, Survey, TypeTotal, in_path_order
from npystream.cli._terminal import count_of, printable, results_console, say

_MOST_ROWS = 30
_MOST_SHAPES_APART = 4
_WIDEST_NAME = 60
_COLUMN_GAP = 3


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


def print_survey(survey: Survey, left_out: list[Odd], unnatural: tuple[str, str] | None) -> None:
    """Print the tables, the findings and the source. ``unnatural`` are two files out of order."""
    console = results_console()
    if not console.is_terminal:
        console.width = 200  # a log has no edge to fold at
    if survey.arrays:
        _print_types(console, survey.dtypes)
        for kind in survey.kinds[:_MOST_ROWS]:
            if len(survey.kinds) > 1:
                say(console, _heading(kind))
            _print_shapes(console, kind.shapes)
        if (more := len(survey.kinds) - _MOST_ROWS) > 0:
            console.print(f"... and {count_of(more, 'more kind')}; --json has them all\n")
    if by_h5py := sum(
        part.arrays for total in survey.shapes for part in total.layouts if part.h5py
    ):
        note = f"h5py reads {count_of(by_h5py, 'array')} for npystream, on one thread at a time\n"
        console.print(note)
    # The tables show how kinds differ, so the files of a rarer kind are not all called odd.
    odd = in_path_order([*left_out, *(entry for kind in survey.kinds for entry in kind.odd)])
    _print_files(console, "Odd", odd)
    _print_files(console, "Bad", survey.bad)
    if unnatural:
        note = 'Sorted as text, {} comes before {}; sort="natural" gives the order of the numbers'
        say(console, note.format(*unnatural), 0)
        console.print()
    console.print(
        f"{count_of(survey.files, 'file')}, {count_of(survey.arrays, 'readable array')}, "
        f"{decimal(survey.data_bytes)} of data; {len(odd):,} odd, {len(survey.bad):,} bad",
        style="bold",
    )
    if survey.source:
        # Code is never wrapped or styled, so that it can be pasted.
        print(f"\n{survey.source}")


def _heading(kind: KindTotal) -> str:
    others = f", except {' and '.join(kind.exclude)}" * bool(kind.exclude)
    return f"{kind.pattern}{others}: {count_of(kind.files, 'file')}"


def _print_table(console: Console, headings: list[str], rows: list[list[str]]) -> None:
    """Print the first rows, and leave out the columns that are empty in all of them."""
    shown = rows[:_MOST_ROWS]
    used = [i for i in range(len(headings)) if any(row[i] for row in shown)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    columns = [[headings[i], *(printable(row[i]) for row in shown)] for i in used]
    for (heading, *_), width in zip(columns, _widths(columns, console.width), strict=True):
        justify: JustifyMethod = "right" if heading in ("arrays", "bytes") else "left"
        table.add_column(heading, justify=justify, overflow="fold", width=width)
    for row in shown:
        table.add_row(*(Text(printable(row[i])) for i in used))
    console.print(table)
    if len(rows) > len(shown):
        console.print(
            f"... and {count_of(len(rows) - len(shown), 'more row')}; --json has them all"
        )
    console.print()


def _widths(columns: list[list[str]], available: int) -> list[int]:
    """Narrow the columns to fit, but none below its longest word; Rich would cut names."""
    widths = [max(map(cell_len, column)) for column in columns]
    least = [max(map(cell_len, " ".join(column).split())) for column in columns]
    for _ in range(sum(widths) + _COLUMN_GAP * (len(widths) - 1) - available):
        loosest = max(range(len(widths)), key=lambda i: widths[i] - least[i])
        widths[loosest] = max(widths[loosest] - 1, least[loosest])
    return widths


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
    # A member that fails alike in every file, such as a text header, would bury the rest.
    alike: dict[Hashable, list[Odd | Bad]] = defaultdict(list)
    for entry in entries:
        shared = isinstance(entry, Bad) and entry.member is not None
        alike[(entry.member, entry.message) if shared else entry].append(entry)
    for entry, *others in alike.values():
        member = "" if entry.member is None else f" [{entry.member}]"
        more = f" (likewise in {count_of(len(others), 'more file')})" * bool(others)
        say(console, f"  {entry.path}{member}{more}: {entry.message}", 4)
    console.print()
