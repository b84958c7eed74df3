"""``npystream bench``: its options, and the choice between the user's files and generated ones."""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from npystream.cli._arguments import (
    SOURCE,
    AsJson,
    Exclude,
    Pattern,
    RawOption,
    StoreOptions,
    Threads,
    parse_cast,
    parse_dtype,
    parse_places,
    parse_raw,
    parse_shape,
    refuse,
    refuse_given,
)
from npystream.cli._measurement import measure
from npystream.cli._pictures import check_plot, write_plot, write_trace
from npystream.cli._recipe import Recipe
from npystream.cli._report import print_json, print_table
from npystream.cli._samples import generated
from npystream.cli._terminal import complain
from npystream.cli._workload import Setup, Transport, Workload
from npystream.datasets._schema import Ragged
from npystream.io.storage._listing import Listing

_SPEED = "How to read them"
_GENERATED = "Generated files (without PATH)"


def _option(metavar: str | None, text: str, panel: str | None = None, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, **limits)


def _switch(flag: str, text: str, panel: str | None = None) -> Any:
    return typer.Option(flag, help=text, rich_help_panel=panel)


def _choice(flag: str, value: str, choices: Any) -> Any:
    *first, last = names = get_args(choices)
    if value not in names:
        refuse(f"{flag} {value!r} is unknown; expected {', '.join(first)} or {last}")
    return value


def _check_output(flag: str, path: Path | None) -> None:
    if path is None:
        return
    if not path.parent.is_dir():
        refuse(f"{flag} {path}: there is no folder {path.parent}; make it first")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        refuse(f"{flag} {path}: expected the name of a file that can be written")


def bench(
    context: typer.Context,
    path: Annotated[
        str | None,
        typer.Argument(
            metavar="[PATH]",
            help="A folder, a file, a quoted glob or a URL. Default: generated files.",
        ),
    ] = None,
    *,
    pattern: Pattern = None,
    exclude: Exclude = None,
    member: Annotated[
        str | None, _option("NAME", "The array to read from a file with several.", SOURCE)
    ] = None,
    raw: RawOption = None,
    rows: Annotated[
        bool, _switch("--rows", "Read shuffled rows instead of whole files in order.", SOURCE)
    ] = False,
    window: Annotated[
        int | None,
        _option("N", "Make a sample of N consecutive rows. Implies --rows.", SOURCE, min=1),
    ] = None,
    stride: Annotated[
        int | None,
        _option("N", "Rows from one window to the next. Default: --window.", SOURCE, min=1),
    ] = None,
    ragged: Annotated[
        str | None, _option("HOW", "For shapes that differ: pad, keep or error (default).", SOURCE)
    ] = None,
    cast: Annotated[
        str | None, _option("TYPE", "Cast the values, as to float32 or complex64.", SOURCE)
    ] = None,
    store_options: StoreOptions = None,
    device: Annotated[
        str, _option("NAME", "auto (default), cpu, cuda or cuda:N.", _SPEED)
    ] = "auto",
    batch_size: Annotated[
        int | None,
        _option("N", "Samples per batch. Default: 64, fewer for large files.", _SPEED, min=1),
    ] = None,
    transport: Annotated[
        str, _option("NAME", "To a GPU: auto (default), pinned or kvikio.", _SPEED)
    ] = "auto",
    cold: Annotated[
        bool, _switch("--cold", "Drop the files from the page cache before each pass.", _SPEED)
    ] = False,
    direct: Annotated[bool, _switch("--direct", "Bypass the page cache.", _SPEED)] = False,
    mmap: Annotated[bool, _switch("--mmap", "Gather from mapped files.", _SPEED)] = False,
    consumer_ms: Annotated[
        float, _option("MS", "Sleep this long per batch, as your step.", _SPEED, min=0)
    ] = 0,
    dtype: Annotated[
        str | None,
        _option("TYPE", "Any of a fixed size, as U8 or 'i4,f8'. Default: complex64.", _GENERATED),
    ] = None,
    shape: Annotated[
        str | None,
        _option("N,N,...", "A file's shape. Default: 128,128; 4096,512 for rows.", _GENERATED),
    ] = None,
    count: Annotated[
        int | None, _option("N", "Number of files. Default: up to 256 MiB.", _GENERATED, min=1)
    ] = None,
    threads: Threads = None,
    tune: Annotated[
        bool, _switch("--tune", "Try other settings, and print the ones to use.")
    ] = False,
    plot: Annotated[Path | None, _option("FILE", "Draw throughput against the ceilings.")] = None,
    trace: Annotated[Path | None, _option("FILE", "Write a timeline for Perfetto.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure how fast array files stream, beside NumPy, h5py or zarr, and name the bottleneck."""
    if context.args:
        refuse(f"expected one PATH, found {len(context.args) + 1}; give a folder or quote the glob")
    if path is None:
        chosen = {"--member": member, "--pattern": pattern, "--exclude": exclude or None}
        own = {**chosen, "--raw": raw, "--ragged": ragged, "--cast": cast}
        refuse_given(own, "only for your own files, so give PATH")
    else:
        made = {"--dtype": dtype, "--shape": shape, "--count": count}
        instead = "; to convert your files' values, pass --cast" * (dtype is not None)
        refuse_given(made, f"only for generated files, so not with PATH{instead}")
    if window is None:
        refuse_given({"--stride": stride}, "only for windows, so give --window")
    recipe = Recipe(
        member=member,
        raw=parse_raw(raw),
        cast=parse_cast(cast),
        ragged=_choice("--ragged", "error" if ragged is None else ragged, Ragged),
        rows=rows or window is not None,
        window=window,
        stride=stride or window,
    )
    transport_name = _choice("--transport", transport, Transport)
    setup = Setup(threads=threads, transport=transport_name, direct=direct, mmap=mmap or None)
    if direct and mmap:
        refuse("--direct bypasses the page cache and --mmap reads from it; choose one")
    if not math.isfinite(consumer_ms):
        refuse(f"--consumer-ms {consumer_ms}: expected a number of milliseconds")
    places = parse_places([] if path is None else [path], pattern, exclude, store_options)
    place = places[0] if places else None
    if place and place.store is not None:
        local = {"--cold": cold, "--direct": direct, "--mmap": mmap, "--tune": tune, "--plot": plot}
        given = {flag: value or None for flag, value in local.items()}
        refuse_given(given, "only for local files, so not with a URL")
    _check_output("--plot", plot)
    _check_output("--trace", trace)
    if plot:
        check_plot(plot)
    with ExitStack() as stack:
        if place is None:
            sample_dtype = parse_dtype("complex64" if dtype is None else dtype)
            usual = "4096,512" if recipe.rows else "128,128"
            sample_shape = parse_shape(usual if shape is None else shape, sample_dtype)
            paths = stack.enter_context(generated(sample_dtype, sample_shape, count))
            listing = Listing.of(paths, os.getcwd())
        else:
            listing = recipe.find(place)
        work = Workload.of(listing, recipe, step=consumer_ms / 1e3)
        result, events = measure(
            work,
            setup,
            source=recipe.code(place) if place else None,
            device=device,
            batch_size=batch_size,
            cold=cold,
            tuned=tune,
            traced=bool(trace),
        )
    for warning in result.warnings:
        complain("warning", warning)
    (print_json if as_json else print_table)(result)
    if trace:
        write_trace(events, trace)
    if plot:
        write_plot(result, plot)
