"""Text for a terminal. Messages and progress bars go to stderr, so stdout holds only results."""

import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

Advance = Callable[[int], None]

_REDRAW_SECONDS = 0.5


def printable(text: str) -> str:
    """Spell out control codes and undecodable bytes, which a file or field name may hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count_of(number: int, noun: str) -> str:
    """Spell a number of things, such as "1 file" or "2,000 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def wrapped(text: str, width: int, indent: int = 0) -> str:
    """Wrap at spaces only, so that paths and flags stay whole. ``indent`` is of later lines."""
    return textwrap.fill(
        text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def say(console: Console, message: str, indent: int = 2) -> None:
    """Print plain text: wrapped in a terminal, and elsewhere as one line that can be searched."""
    text = printable(message)
    print(wrapped(text, console.width, indent) if console.is_terminal else text, file=console.file)


def complain(kind: str, message: str) -> None:
    """Print a message on stderr."""
    say(Console(stderr=True), f"{kind}: {message}")


def results_console() -> Console:
    """Return a console for stdout that takes no text for markup."""
    return Console(markup=False, emoji=False, highlight=False)


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Show a bar, if stderr is a terminal, and yield a function that advances it by a count.

    The bar starts again when it passes ``total``. It has no thread and is drawn twice a second at
    most, so it takes next to nothing from a timed pass.
    """
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    if not console.is_terminal:
        yield lambda _count: None
        return
    task = bar.add_task(title, total=total)
    done, due = 0, 0.0

    def advance(count: int) -> None:
        nonlocal done, due
        done = done % total + count
        if (now := time.monotonic()) >= due:
            due = now + _REDRAW_SECONDS
            bar.update(task, completed=done, refresh=True)

    with bar:
        yield advance
