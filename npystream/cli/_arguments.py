"""Reading the commands' arguments, and refusing wrong ones."""

import ast
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn

import numpy as np
import typer

from npystream.cli._messages import INSPECT_FLAGS, with_flags
from npystream.cli._recipe import Place
from npystream.cli._terminal import complain
from npystream.dtypes._enums import storage_of
from npystream.dtypes._resolve import resolve
from npystream.errors import Error
from npystream.io.formats._registry import Raw
from npystream.io.storage._search import URL

SOURCE = "Which files, and what to take from them"

Pattern = Annotated[
    str | None,
    typer.Option(
        metavar="GLOB",
        help="The names to look for in a folder or prefix, such as '*.h5'.",
        rich_help_panel=SOURCE,
    ),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB",
        help="Names to leave out, such as '*_seg.npy'. Give it once for each glob.",
        rich_help_panel=SOURCE,
    ),
]
RawOption = Annotated[
    str | None,
    typer.Option(
        "--raw",
        metavar="TYPE[:KEY=VALUE]...",
        help="Read bare values, as in uint16 or uint16:offset=1024:shape=-1,512:order=F.",
        rich_help_panel=SOURCE,
    ),
]
StoreOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--store-option",
        metavar="KEY=VALUE",
        help="For a URL: an option of the store, such as region=eu-west-1. Give it once for each.",
        rich_help_panel=SOURCE,
    ),
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Reading threads. Default: by the cores.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def refuse(message: str) -> NoReturn:
    """End the command for wrong usage."""
    complain("error", message)
    raise typer.Exit(2)


def refuse_given(flags: Mapping[str, object], reason: str) -> None:
    """Refuse those of some flags that have a value."""
    if given := [flag for flag, value in flags.items() if value is not None]:
        refuse(f"{', '.join(given)}: {reason}")


def parse_places(
    paths: list[str], pattern: str | None, exclude: list[str] | None, options: list[str] | None
) -> list[Place]:
    """Read each PATH with the flags that choose files. No message quotes a store's options."""
    if not any(map(URL.match, paths)):
        refuse_given(
            {"--store-option": options or None}, "only for a URL, such as s3://bucket/prefix"
        )
    store = tuple(_parse_store_options(options).items())
    places = [
        Place(p, pattern, tuple(exclude or ()), store if URL.match(p) else None) for p in paths
    ]
    try:
        for place in places:
            _ = place.where  # a Remote checks its options
    except (TypeError, ValueError) as error:
        refuse(with_flags(str(error), INSPECT_FLAGS))
    return places


def _parse_store_options(store_options: list[str] | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for option in store_options or ():
        key, equals, value = option.partition("=")
        if not (equals and key.isidentifier() and key != "url"):
            refuse("--store-option: expected KEY=VALUE, such as region=eu-west-1")
        if key != "max_retries":
            options[key] = value
        elif value.isdecimal():
            options["retry_config"] = {key: int(value)}
        else:
            refuse("--store-option max_retries: expected a whole number")
    return options


def parse_raw(text: str | None) -> Raw | None:
    """Read ``--raw``."""
    if text is None:
        return None
    dtype, *pairs = text.split(":")
    options: dict[str, Any] = {}
    try:
        for pair in pairs:
            match pair.split("="):
                case ["offset", value]:
                    options["offset"] = int(value)
                case ["shape", value]:
                    options["shape"] = tuple(int(n) for n in value.split(",") if n)
                case ["order", value]:
                    options["order"] = value
                case _:
                    raise ValueError(f"{pair!r} is not offset=, shape= or order= with a value")
        return Raw(dtype, **options)
    except (Error, TypeError, ValueError) as error:
        refuse(f"--raw {text!r}: {error}; expected a form such as uint16:offset=1024:shape=-1,512")


def parse_cast(text: str | None) -> np.dtype[Any] | None:
    """Read ``--cast``: whatever names a type in the library, or a record as a Python literal."""
    if text is None:
        return None
    try:
        return storage_of(resolve(_type_spec(text)))
    except (TypeError, ValueError, SyntaxError):
        refuse(f"--cast {text!r} is not a type to cast to; try float32, complex64 or bfloat16")


def parse_dtype(text: str) -> np.dtype[Any]:
    """Read ``--dtype``: a name, a type code, or a record written as a Python literal."""
    try:
        dtype: np.dtype[Any] = np.dtype(_type_spec(text))
        _ = dtype.descr  # Raises for overlapping fields, which the format cannot describe.
    except (TypeError, ValueError, SyntaxError, OverflowError) as error:
        refuse(
            f"--dtype {text!r} is not a type for a .npy file ({error}); "
            "try complex64, U8 or 'i4,f8'"
        )
    if dtype.hasobject or dtype.itemsize == 0:
        refuse(f"--dtype {text!r} has no fixed size; try complex64, U8 or 'i4,f8'")
    return dtype


def parse_shape(text: str, dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Read ``--shape``: lengths between commas, or nothing for a 0-d array."""
    lengths = text.strip("()[], ")
    try:
        shape = tuple(int(length) for length in lengths.split(",")) if lengths else ()
        # NumPy checks signs, rank and total size, and allocates nothing for a broadcast.
        np.broadcast_to(np.empty((), dtype), shape + dtype.shape)
    except ValueError as error:
        refuse(f"--shape {text!r} is not a shape ({error}); expected lengths such as 128,128")
    return shape


def _type_spec(text: str) -> Any:
    return ast.literal_eval(text) if text.startswith(("[", "{")) else text
