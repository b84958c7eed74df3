"""The ``npystream`` command group, and how its failures reach the user."""

import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from npystream._version import VERSION
from npystream.cli._bench import bench
from npystream.cli._help import Command, Group
from npystream.cli._inspect import inspect
from npystream.cli._messages import BENCH_FLAGS, INSPECT_FLAGS, with_flags
from npystream.cli._terminal import complain
from npystream.errors import Error

app = typer.Typer(
    cls=Group, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
# Surplus arguments are usually file names from a shell's glob; bench reports them itself.
app.command(cls=Command, context_settings={"allow_extra_args": True})(bench)
app.command(cls=Command)(inspect)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"npystream {VERSION}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _group(
    context: typer.Context,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Stream array files into batches on the CPU or a GPU."""
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(2)


def _unwind(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "out of memory; try a smaller --batch-size or smaller samples"
    return str(error)


def main() -> None:
    """Run the command line. Exits with 1 when the work fails, and with 2 on wrong usage."""
    # By default these end the process at once, which would leave generated files behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _unwind)
    try:
        status = app(prog_name="npystream", standalone_mode=False)
    except (Error, OSError, MemoryError, ValueError, ImportError) as error:
        # The library refuses a bad option, such as the device's name, with a plain ValueError.
        flags = BENCH_FLAGS if sys.argv[1:2] == ["bench"] else INSPECT_FLAGS
        complain("error", with_flags(_describe(error), flags))
        status = 1
    except Exception as error:
        # Typer's errors of usage have no public base class that all its versions share.
        if not hasattr(error, "format_message"):
            raise
        complain("error", f"{error.format_message().removesuffix('.')}; see --help")
        status = 2
    sys.exit(status or 0)
