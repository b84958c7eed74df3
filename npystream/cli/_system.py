"""What a benchmark needs from the operating system: the page cache and resource counters."""

import os
import resource
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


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
