"""The CPUs next to a GPU. Pages are pinned on the NUMA node of the thread that asks for them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SYSFS = Path("/sys")


def cpus_near(bus_id: str) -> frozenset[int]:
    """Return the CPUs of a PCI device's NUMA node; none, if the system does not say."""
    try:
        node = int((_SYSFS / "bus/pci/devices" / bus_id.lower() / "numa_node").read_text())
        listed = (_SYSFS / f"devices/system/node/node{node}/cpulist").read_text()
        ranges = [part.split("-") for part in listed.split(",")]
        return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))
    except (OSError, ValueError):
        return frozenset()


@contextmanager
def running_on(cpus: frozenset[int]) -> Iterator[None]:
    """Keep the calling thread on those of ``cpus`` that it may use, if there are any."""
    previous = None
    if sys.platform == "linux" and cpus:
        with suppress(OSError):
            allowed = os.sched_getaffinity(0)
            if allowed & cpus and not allowed <= cpus:
                os.sched_setaffinity(0, allowed & cpus)
                previous = allowed
    try:
        yield
    finally:
        if sys.platform == "linux" and previous is not None:
            with suppress(OSError):
                os.sched_setaffinity(0, previous)
