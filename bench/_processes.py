"""A process for each core, for the peers that threads cannot speed up.

The processes last from pass to pass, so their start and their imports are not timed. Nor is any
transfer: a timed batch stays in its process, which sends only its length.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from bench._job import CORES
from bench._loops import Epoch, Loop


class Spread(NamedTuple):
    """A loop that every process runs, on its own share of the batches."""

    loop: Loop


@dataclass(frozen=True)
class _Share(Epoch):
    rank: int

    def indices(self) -> Iterator[Any]:
        return islice(super().indices(), self.rank, None, CORES)


def _work(pipe: Connection) -> None:
    """Make the passes that are asked for. ``None`` ends a pass, from either side."""
    with suppress(EOFError, ConnectionError):
        while True:
            if (asked := pipe.recv()) is None:  # The pass had ended already.
                continue
            loop, share, whole = asked
            for indices, batch in loop(share):
                pipe.send((indices, batch) if whole else (None, range(len(batch))))
                if pipe.poll():
                    break
            pipe.send(None)


class Processes:
    """The workers. ``close`` ends them."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # This process has threads.
        self._workers: dict[Connection, Any] = {}
        for _ in range(CORES):
            ours, theirs = context.Pipe()
            with theirs:
                self._workers[ours] = context.Process(target=_work, args=(theirs,), daemon=True)
                self._workers[ours].start()

    def run(self, loop: Loop, epoch: Epoch, consume: Callable[..., None], whole: bool) -> None:
        """Make a pass. However ``consume`` ends it, the workers are idle afterwards."""
        busy = list(self._workers)

        def arriving() -> Iterator[Any]:
            while busy:
                for pipe in wait(busy):
                    try:
                        message = pipe.recv()
                    except (EOFError, ConnectionError):
                        busy.remove(pipe)
                        raise SystemExit("A peer's process failed") from None
                    if message is None:
                        busy.remove(pipe)
                    else:
                        yield message

        for rank, pipe in enumerate(busy):
            pipe.send((loop, _Share(*astuple(epoch), rank), whole))
        try:
            for indices, batch in arriving():
                consume(indices, batch)
        finally:
            for pipe in busy:
                with suppress(ConnectionError):
                    pipe.send(None)
            for _ in arriving():
                pass

    def close(self) -> None:
        for pipe, process in self._workers.items():
            pipe.close()
            process.join()
