"""The results as the tables of the README and of docs/performance.md.

A ratio under 1 to a peer is bold. Whatever was not measured, or found the page cache in the wrong
state, is left out.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bench._everyday import CLIFFS, EVERYDAY, Layout
from bench._formats import FORMATS
from bench._gil import CASES
from bench._report import CELLS, NAMES, rounded, times, valid

Groups = dict[str, Any]
Row = Sequence[str]

_CODE = ("np.load", "np.memmap")
_OTHER_WORK = (
    ("layouts", "complex64 / native", "complex64, 128 KiB files", "float32"),
    ("layouts", "big-endian / native", "Big-endian", "Native order"),
    ("layouts", "fortran / native", "Fortran order", "C order"),
    ("shuffle", "unshuffled", "Shuffled 4 KiB files", "The same files in order"),
    ("slab", "whole file", "A 1/16 slab of 4 MiB files, in files a second", "The whole files"),
    ("npz", "np.load", "Stored `.npz`, 128 KiB, CRC checked", "`np.load`"),
    ("npz-deflated", "np.load", "Deflated `.npz`, 128 KiB, 3 to 1", "`np.load`"),
    ("rows", "dataloader", "Shuffled 4 KiB rows", "A DataLoader over `np.memmap`"),
    ("batches-4KiB", "batch 8 / limit", "4 KiB files, batches of 8", "The limit"),
    ("batches-4KiB", "batch 256 / limit", "4 KiB files, batches of 256", "The limit"),
    ("batches-128KiB", "batch 8 / limit", "128 KiB files, batches of 8", "The limit"),
    ("batches-128KiB", "batch 256 / limit", "128 KiB files, batches of 256", "The limit"),
)


def _table(headings: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (headings, *rows)]
    return "".join([lines[0], "|---" * len(headings) + "|\n", *lines[1:]]) if lines[1:] else ""


def _ratio(group: dict[str, Any] | None, key: str = "best peer") -> str:
    ratio = group and group["speedup"].get(key)
    if not ratio:
        return ""
    return times(ratio) if ratio >= 1 else f"**{times(ratio)}**"


def _row(group: dict[str, Any], loader: str, mode: str | None = None) -> dict[str, Any]:
    return next(r for r in group["peers"] if r["loader"] == loader and mode in (None, r["mode"]))


def _layouts(groups: Groups, layouts: Iterable[Layout]) -> str:
    def row(layout: Layout) -> Row:
        group = groups[layout.name]
        ours, best = _row(group, "npystream", "default"), _row(group, group["best_peer"])
        return (
            layout.title,
            f"{group['batch_size']:,}",
            rounded(ours["samples_per_s"]),
            rounded(ours["gb_per_s"]),
            f"`{best['mode']}`" if best["loader"] == "NumPy" else "aiofiles and `np.load`",
            _ratio(group),
            _ratio(group, "async for / best peer"),
        )

    headings = ("Work", "Batch", "Samples/s", "GB/s", "Best loop", "Against it", "With `async for`")
    return _table(headings, (row(layout) for layout in layouts if layout.name in groups))


def _formats(groups: Groups) -> str:
    def row(layout: Layout) -> Row:
        group = groups[layout.name]
        ours, best = _row(group, "npystream", "default"), _row(group, group["best_peer"])
        return (
            layout.title,
            f"{layout.stored.sample_bytes >> 10} KiB",
            rounded(ours["gb_per_s"]),
            f"{best['loader']}, `{best['mode']}`",
            _ratio(group),
            _ratio(group, "async for / best peer"),
        )

    headings = ("Layout", "Sample", "GB/s", "Best peer", "Against it", "With `async for`")
    return _table(headings, (row(layout) for name, layout in FORMATS.items() if name in groups))


def _cell(group: dict[str, Any] | None, mode: str) -> Row:
    if group is None:
        return "", "", ""
    prefix, best = "" if mode == "default" else f"{mode} / ", group["best_peer"] or ""
    name = f"`{best}`" if best in _CODE else NAMES.get(best, best)
    return (
        rounded(_row(group, "npystream", mode)["gb_per_s"]),
        f"{_ratio(group, prefix + 'best peer')} {name}".strip(),
        f"{group['speedup'][prefix + 'limit']:.0%}",
    )


def _files(groups: Groups) -> Iterator[Row]:
    cells = [(name, title[0].upper() + title[1:], "default") for name, title in CELLS.items()]
    for name, title, mode in (*cells, ("rows", "The same with `mmap=True`", "mmap=True")):
        warm, cold = groups.get(name), groups.get(f"{name}-cold")
        if warm or cold:
            yield title, str((warm or cold)["batch_size"]), *_cell(warm, mode), *_cell(cold, mode)


def _gil(groups: Groups) -> Iterator[Row]:
    for name, case in groups.get("gil", {}).get("cases", {}).items():
        yield CASES[name], f"{case['share']:.1%} ± {case['error']:.1%}"


def _other_work(groups: Groups) -> Iterator[Row]:
    for name, key, work, baseline in _OTHER_WORK:
        if ratio := groups.get(name, {}).get("speedup", {}).get(key):
            yield work, baseline, rounded(ratio)


def _single_figures(groups: Groups) -> Iterator[Row]:
    for title, row in groups.get("latency", {}).items():
        if title != "simulated":
            yield title.replace("KiB", " KiB files"), rounded(row["median"])
    if memory := groups.get("memory"):
        for files, peak in zip(memory["files"], memory["peak_bytes"], strict=True):
            yield f"Peak resident MiB over {files:,} files of 128 KiB", rounded(peak / 2**20)
    if remote := groups.get("remote"):
        rate, ratio = rounded(remote["samples_per_s"]["npystream"]), times(remote["speedup"])
        yield "`Remote`, objects of 128 KiB a second", f"{rate}, {ratio} a sequential reader"


def _service(groups: Groups) -> Iterator[Row]:
    if not (service := groups.get("service")):
        return
    lag = "p99 lag of a 1 ms ticker, while a reader streams 128 KiB files flat out"
    peer = "to_thread", "for `to_thread(np.load)`"
    for title, key, ours, (theirs, what) in (
        (lag, "lag_p99", "streaming", ("idle", "on an idle loop")),
        ("One 4 KiB `load`, median", "small_median", "npystream", peer),
        ("The same beside that reader, p99", "small_p99_streaming", "npystream", peer),
    ):
        first, second = (f"{rounded(service[key][name] * 1e3)} ms" for name in (ours, theirs))
        yield title, first, f"{second} {what}"
    memory = service["memory"]
    few, many = (
        f"{rounded(growth / 2**20)} MiB for {count:,} loads"
        for growth, count in zip(memory["peak_growth_bytes"], memory["requests"], strict=True)
    )
    budget = memory["budget_bytes"] >> 20
    yield f"Growth of peak memory under a budget of {budget} MiB, tasks included", many, few


def _readme(groups: Groups) -> str:
    sizes = ("4KiB", "128KiB", "16MiB")
    files = (
        (state, *(_ratio(groups.get(size + suffix)) for size in sizes))
        for state, suffix in (("Cached", ""), ("Cold", "-cold"))
    )
    layouts = ((each.title, _ratio(groups.get(each.name))) for each in EVERYDAY)
    tables = (
        _table(("Files of", "4 KiB", "128 KiB", "16 MiB"), (r for r in files if any(r[1:]))),
        _table(("Cached", "Against the best NumPy loop"), (r for r in layouts if r[1])),
    )
    return "\n".join(filter(None, tables))


def tables(results: dict[str, Any]) -> str:
    """Give every table for which there are figures, each under a heading."""
    groups, machine = valid(results["groups"]), results["hardware"]
    beside = ("Against", "Of the limit")
    files = ("Work", "Batch", "Cached, GB/s", *beside, "Cold, GB/s", *beside)
    sections = {
        "For the README": _readme(groups),
        "Everyday layouts": _layouts(groups, EVERYDAY),
        "Awkward layouts": _layouts(groups, CLIFFS),
        "HDF5 and Zarr": _formats(groups),
        "Against the best peer": _table(files, _files(groups)),
        "The GIL": _table(("Work", "Held, as a share of the reader's CPU time"), _gil(groups)),
        "Other work, cached": _table(("Work", "Baseline", "Ratio"), _other_work(groups)),
        "Latency, memory and object storage": _table(
            ("Measure", "Figure"), _single_figures(groups)
        ),
        "In a service": _table(("Measure", "npystream", "Beside"), _service(groups)),
    }
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    opening = (
        f"Measured on {machine['cores']} cores of {machine['cpu']}, with "
        f"{machine['memory_bytes'] / 2**30:.0f} GiB, {machine['system']}, {versions}.\n"
    )
    return opening + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items() if text)
