"""What a benchmark needs from the operating system: the page cache and the use of resources."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from npystream._machine import cores

_LEAST_WATCHED_SECONDS = 0.25  # the counters move in steps of 10 ms


def drop_from_cache(paths: Iterable[str]) -> None:
    """Ask the system to forget the files' pages. :func:`storage_bytes` shows whether it did."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # Dirty pages cannot be dropped. Read-only file systems have none and may refuse.
            with suppress(OSError):
                os.fsync(descriptor)
            with suppress(OSError):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


def storage_bytes() -> int:
    """Count the bytes that this process has had from storage rather than from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def watch_other_work() -> Callable[[], float]:
    """Return a function that gives the cores that other work has taken from us since this call.

    Without the counters of Linux, that is judged by the load average before this call.
    """
    began, own, before = time.monotonic(), time.process_time(), _busy_seconds()
    load = os.getloadavg()[0]

    def taken() -> float:
        seconds = max(time.monotonic() - began, _LEAST_WATCHED_SECONDS)
        others = load
        if before:
            others = (_busy_seconds() - before - (time.process_time() - own)) / seconds
        # Under a quota, other work first fills the cores that we could not use anyway.
        return min(max(others - (len(_allowed_cores()) - cores()), 0.0), cores())

    return taken


def _allowed_cores() -> set[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return set(affinity(0) if affinity else range(os.cpu_count() or 1))


def _busy_seconds() -> float:
    """Sum the time for which our cores have worked, or were taken by a host; 0 if unknown."""
    names, ticks = {f"cpu{core}" for core in _allowed_cores()}, 0
    with suppress(OSError, ValueError):
        for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name in names:
                user, nice, system, _idle, _waiting, _hard, _soft, stolen = map(int, counts[:8])
                ticks += user + nice + system + stolen
    return ticks / os.sysconf("SC_CLK_TCK")


def reset_peak_memory() -> None:
    """Make :func:`peak_memory` start again from the present use, where the system can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """Give this process's peak resident memory, in bytes."""
    # On Linux getrusage also counts the peak of the program that started this one.
    with suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
