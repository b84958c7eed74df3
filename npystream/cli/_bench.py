"""``npystream bench``: its options, and the choice between the user's files and generated ones."""

from contextlib import ExitStack
from typing import Annotated

import typer

from npystream.cli._arguments import list_files, refuse, refuse_surplus
from npystream.cli._measurement import measure
from npystream.cli._report import print_json, print_table
from npystream.cli._samples import generated, parse_dtype, parse_shape
from npystream.cli._terminal import complain

_GENERATED = "Generated files (without PATH)"


def bench(
    context: typer.Context,
    path: Annotated[
        str | None,
        typer.Argument(
            metavar="PATH", help="A folder, a file or a quoted glob. Default: generated files."
        ),
    ] = None,
    *,
    member: Annotated[
        str | None, typer.Option(metavar="NAME", help="The array to read from each .npz archive.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Files per batch.", show_default="64, fewer for large files"),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Reading threads.", show_default="by the cores")
    ] = None,
    cold: Annotated[
        bool, typer.Option("--cold", help="Drop the files from the page cache before each pass.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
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
        typer.Option(help="Shape of a file.", show_default="128,128", rich_help_panel=_GENERATED),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1, help="Number of files.", show_default="up to 256 MiB", rich_help_panel=_GENERATED
        ),
    ] = None,
) -> None:
    """Measure how fast array files stream, beside np.load, and check that the values agree."""
    refuse_surplus(context)
    if path is None and member is not None:
        refuse("--member: only for your own .npz archives, so give PATH")
    with ExitStack() as stack:
        if path is None:
            try:
                sample_dtype = parse_dtype("complex64" if dtype is None else dtype)
                sample_shape = parse_shape("128,128" if shape is None else shape, sample_dtype)
            except ValueError as error:
                refuse(str(error))
            paths = stack.enter_context(generated(sample_dtype, sample_shape, count))
        else:
            options = {"--dtype": dtype, "--shape": shape, "--count": count}
            if given := [name for name, value in options.items() if value is not None]:
                refuse(f"{', '.join(given)}: only for generated files, so not with PATH")
            listing = list_files(path, "*.npy" if member is None else "*.npz")
            paths = [listing.path(index) for index in range(len(listing))]
        result = measure(
            paths, member, device=device, batch_size=batch_size, threads=threads, cold=cold
        )
    for warning in result.warnings:
        complain("warning", warning)
    (print_json if as_json else print_table)(result)
