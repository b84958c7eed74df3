"""Messages and progress bars. Both go to stderr, so that stdout holds only results."""

import sys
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


def complain(kind: str, message: str) -> None:
    """Print one line of plain text on stderr."""
    print(f"{kind}: {printable(message)}", file=sys.stderr)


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
