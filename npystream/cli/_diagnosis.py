"""From measurements to a named bottleneck. Nothing here measures anything."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from npystream._trace import Event
from npystream.cli._advice import Run, advise

STAGES = {
    "schedule": "planning and handing out work",
    "read": "reading files",
    "parse": "parsing and checking headers",
    "finish": "decoding, reordering, casting",
    "copy": "copies to the GPU under way",
    "wait": "the consumer waiting for a batch",
    "step": "the consumer's own work",
}

_NEAR = 0.7
"""The share of a pass that one limit must explain by itself to be called the bottleneck."""
_WORKER_STAGES = ("schedule", "read", "parse", "finish")


@dataclass(frozen=True)
class Stage:
    """One stage's time summed over threads, less that of the stages nested in it."""

    seconds: float
    cpu_seconds: float
    calls: int


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The shares are of a timed pass: how much of it each limit would take by itself.

    ``read`` is ``None`` for arrays in chunks, and ``h5py`` says whether that read any.
    """

    consumer: float
    read: float | None
    link: float
    memory: float
    cached: bool
    stages: Mapping[str, Stage]
    h5py: bool = False
    run: Run = field(default_factory=Run)


@dataclass(frozen=True)
class Bottleneck:
    """What limits the stream, why that is believed, and what may help."""

    name: Literal["storage", "CPU", "link", "consumer"]
    reason: str
    advice: str


def self_times(events: Iterable[Event]) -> dict[str, Stage]:
    """Sum up each stage that occurred, counting every moment of a thread once."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0])
    around: list[Event] = []
    for event in sorted(events, key=lambda event: (event.thread, event.start, -event.stop)):
        while around and (around[-1].thread != event.thread or around[-1].stop < event.stop):
            around.pop()
        for stage, sign in [(event.stage, 1), *((outer.stage, -1) for outer in around[-1:])]:
            totals[stage][0] += sign * (event.stop - event.start)
            totals[stage][1] += sign * event.cpu
        totals[event.stage][2] += 1
        around.append(event)
    return {
        name: Stage(max(totals[name][0], 0), max(totals[name][1], 0), int(totals[name][2]))
        for name in dict.fromkeys([*STAGES, *totals])
        if name in totals
    }


def diagnose(found: Evidence) -> Bottleneck:
    """Blame the limit that explains most of a pass or, if none is near, the costliest stage."""
    nearest = max(found.consumer, found.link, found.read or 0, _NEAR)
    if found.consumer == nearest or (nearest == _NEAR and found.consumer >= 0.5):
        reason = f"its own steps take {found.consumer:.0%} of the time"
        return Bottleneck("consumer", reason, "a faster step, which gains more than faster loading")
    if found.link == nearest:
        reason = f"the stream runs at {found.link:.0%} of a bare pinned copy to the GPU"
        return Bottleneck("link", reason, advise("link", found.run))
    if found.read == nearest:
        where = "the page cache" if found.cached else "storage"
        reason = f"the stream runs at {found.read:.0%} of bare reads from {where}"
        if found.cached:
            return Bottleneck("CPU", reason, advise("read", found.run))
        return Bottleneck("storage", reason, advise("storage", found.run))
    if found.memory >= _NEAR:
        reason = f"the stream runs at {found.memory:.0%} of a bare memory copy"
        return Bottleneck("CPU", reason, advise("memory", found.run))
    if found.h5py:
        reason = "h5py reads these arrays for npystream, on one thread at a time"
        advice = "saving them again as plain datasets, with no filter or one such as Zstandard"
        return Bottleneck("CPU", reason, advice)
    work = {name: stage for name, stage in found.stages.items() if name in _WORKER_STAGES}
    busy = sum(stage.cpu_seconds for stage in work.values())
    read = work.get("read", Stage(0, 0, 0))
    if not found.cached and read.seconds - read.cpu_seconds > busy:
        reason = "workers mostly wait for reads"
        if found.read is not None:
            reason += f", at {found.read:.0%} of bare reads' rate"
        return Bottleneck("storage", reason, advise("waiting", found.run))
    if not busy:
        return Bottleneck("CPU", "no ceiling is near and no stage stands out", "more data to time")
    name = max(work, key=lambda name: work[name].cpu_seconds)
    share = work[name].cpu_seconds / busy
    reason = f"no ceiling is near, and '{name}' takes {share:.0%} of the workers' CPU time"
    return Bottleneck("CPU", reason, advise(name, found.run))
