"""What the commands share in reading their arguments."""

from typing import NoReturn

import typer

from npystream.cli._terminal import complain
from npystream.io._listing import Listing, Where


def refuse(message: str) -> NoReturn:
    """End the command for wrong usage."""
    complain("error", message)
    raise typer.Exit(2)


def refuse_surplus(context: typer.Context) -> None:
    """Refuse further paths, which usually come from a glob that the shell expanded."""
    if context.args:
        refuse(f"expected one PATH, found {len(context.args) + 1}; give a folder or quote the glob")


def list_files(path: str, pattern: str) -> Listing:
    """List a file, a glob, or what matches ``pattern`` below a folder.

    Raises:
        OSError: Nothing matches, or a folder cannot be read.
    """
    try:
        return Where.of(path, None, default_pattern=pattern).list()
    except FileNotFoundError as error:
        # The library's remedies name its keyword arguments.
        reason = str(error.strerror).replace("set pattern=", "give a quoted glob")
        error.strerror = reason.replace("member=", "--member")
        raise
