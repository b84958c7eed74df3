"""Which cores the workers run on.

Threads that pass the GIL back and forth look related to Linux, which then tends to stack them
on one core while others idle. Giving each worker its own share of the cores prevents that. The
shares interleave and cover every core, so several processes on one machine still spread evenly.
"""

import os
from contextlib import suppress


def usable_cores() -> list[int]:
    """Return the cores that this thread may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0) if affinity else range(os.cpu_count() or 1))


def share_cores(workers: int) -> list[set[int]]:
    """Deal the usable cores out to ``workers``."""
    cores = usable_cores()
    shares = min(workers, len(cores))
    return [set(cores[worker % shares :: shares]) for worker in range(workers)]


def keep_to(cores: set[int] | None) -> None:
    """Keep the calling thread on ``cores``, where the system allows it."""
    if cores and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(0, cores)
