"""``npystream bench``: its options, and the choice between the user's files and generated ones."""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from npystream.cli._arguments import (
    AsJson,
    Pattern,
    RawOption,
    StoreOptions,
    Threads,
    locate,
    parse_raw,
    refuse,
    refuse_surplus,
)
from npystream.cli._measurement import measure
from npystream.cli._pictures import check_plot, write_plot, write_trace
from npystream.cli._report import print_json, print_table
from npystream.cli._samples import generated, parse_dtype, parse_shape
from npystream.cli._terminal import complain
from npystream.cli._workload import Setup, Transport, Workload
from npystream.io.formats._registry import default_pattern
from npystream.io.storage._listing import Listing
from npystream.io.storage._stores import Remote
from npystream.io.storage._where import Where

_GENERATED = "Generated files (without PATH)"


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
            metavar="PATH",
            help="A folder, a file, a quoted glob or a URL. Default: generated files.",
        ),
    ] = None,
    *,
    member: Annotated[
        str | None, typer.Option(metavar="NAME", help="The array to read from a file with several.")
    ] = None,
    pattern: Pattern = None,
    raw: RawOption = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Samples per batch.", show_default="64, fewer for large files"),
    ] = None,
    threads: Threads = None,
    cold: Annotated[
        bool, typer.Option("--cold", help="Drop the files from the page cache before each pass.")
    ] = False,
    rows: Annotated[
        bool, typer.Option("--rows", help="Read shuffled rows instead of whole files in order.")
    ] = False,
    transport: Annotated[str, typer.Option(help="To a GPU: auto, pinned or kvikio.")] = "auto",
    direct: Annotated[bool, typer.Option("--direct", help="Bypass the page cache.")] = False,
    mmap: Annotated[bool, typer.Option("--mmap", help="Gather from mapped files.")] = False,
    consumer_ms: Annotated[
        float, typer.Option(min=0, metavar="MS", help="Sleep this long per batch, as your step.")
    ] = 0,
    tune: Annotated[
        bool, typer.Option("--tune", help="Try other settings, and print the ones to use.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw throughput against the ceilings.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline for Perfetto, as JSON.")
    ] = None,
    store_options: StoreOptions = None,
    as_json: AsJson = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="Any fixed-size NumPy type, such as float32, U8 or 'i4,f8'.",
            show_default="complex64",
            rich_help_panel=_GENERATED,
        ),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            help="Shape of a file.",
            show_default="128,128; 4096,512 with --rows",
            rich_help_panel=_GENERATED,
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1, help="Number of files.", show_default="up to 256 MiB", rich_help_panel=_GENERATED
        ),
    ] = None,
) -> None:
    """Measure how fast array files stream, beside NumPy, h5py or zarr, and name the bottleneck."""
    refuse_surplus(context)
    own = {"--member": member, "--pattern": pattern, "--raw": raw}
    if path is None and (given := [name for name, value in own.items() if value is not None]):
        refuse(f"{', '.join(given)}: only for your own files, so give PATH")
    described = parse_raw(raw)
    if transport not in get_args(Transport):
        refuse(f"--transport {transport!r} is unknown; expected auto, pinned or kvikio")
    if direct and mmap:
        refuse("--direct bypasses the page cache and --mmap reads from it; choose one")
    if not math.isfinite(consumer_ms):
        refuse(f"--consumer-ms {consumer_ms}: expected a number of milliseconds")
    where = locate(path, store_options)
    local = {"--cold": cold, "--direct": direct, "--mmap": mmap, "--tune": tune, "--plot": plot}
    if isinstance(where, Remote) and (given := [name for name, value in local.items() if value]):
        refuse(f"{', '.join(given)}: only for local files, so not with a URL")
    _check_output("--plot", plot)
    _check_output("--trace", trace)
    if plot:
        check_plot(plot)
    setup = Setup(
        threads=threads, transport=cast(Transport, transport), direct=direct, mmap=mmap or None
    )
    with ExitStack() as stack:
        if where is None:
            sample_dtype = parse_dtype("complex64" if dtype is None else dtype)
            usual = "4096,512" if rows else "128,128"
            sample_shape = parse_shape(usual if shape is None else shape, sample_dtype)
            paths = stack.enter_context(generated(sample_dtype, sample_shape, count))
            listing = Listing.of(paths, os.getcwd())
        else:
            options = {"--dtype": dtype, "--shape": shape, "--count": count}
            if given := [name for name, value in options.items() if value is not None]:
                refuse(f"{', '.join(given)}: only for generated files, so not with PATH")
            listing = Where.of(where, pattern, default_pattern=default_pattern(member)).list()
        work = Workload.of(listing, member, described, rows=rows, step=consumer_ms / 1e3)
        result, events = measure(
            work,
            setup,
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
