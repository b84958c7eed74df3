"""Timing of the engine's stages, for the benchmark command. It costs nothing much while off."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, thread_time
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Event(NamedTuple):
    """A stretch of one stage. Those of one thread nest."""

    stage: str
    thread: int
    thread_name: str
    start: float
    stop: float
    cpu: float
    """Seconds of it that the thread spent on a core."""


_events: list[Event] | None = None


@contextmanager
def recording() -> Iterator[list[Event]]:
    """Collect the events of every engine in the process."""
    global _events
    events = _events = []
    try:
        yield events
    finally:
        _events = None


def note(stage: str, start: float, stop: float, cpu: float = 0.0) -> None:
    """Record a stretch of this thread's time, by ``perf_counter``."""
    if (events := _events) is not None:
        thread = threading.current_thread()
        events.append(Event(stage, threading.get_ident(), thread.name, start, stop, cpu))


def traced(stage: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make each call of a function an event."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if _events is None:
                return function(*args, **kwargs)
            start, cpu = perf_counter(), thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                note(stage, start, perf_counter(), thread_time() - cpu)

        return call

    return decorate
