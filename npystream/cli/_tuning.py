"""``--tune``: a few settings, timed in turns against the given ones."""

import statistics
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from npystream._machine import cores
from npystream.cli._messages import BENCH_FLAGS, with_flags
from npystream.cli._system import drop_from_cache
from npystream.cli._terminal import progress
from npystream.cli._timing import Stopwatch, stream_pass
from npystream.cli._verification import verify
from npystream.cli._workload import Setup, Workload
from npystream.errors import DeviceError

_MOST_BYTES = 2**30
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 7
_ENOUGH_SECONDS = 8.0
_LEAST_GAIN = 1.05


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The rates of one set of settings: the median pass, the slowest and the fastest."""

    settings: str
    samples_per_s: float
    slowest: float
    fastest: float


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The outcome. The first trial is of the given settings, over which ``gain`` is a factor."""

    engine: str
    reader: str
    gain: float
    trials: tuple[Trial, ...]
    skipped: tuple[str, ...]


def candidates(given: Setup, device: str, cores: int) -> list[Setup]:
    """Return ``given``, and then settings that each differ from it in one respect."""
    setups = [given]
    setups += [replace(given, threads=n) for n in (max(cores // 2, 1), min(4 * cores, 64))]
    setups += [replace(given, prefetch=batches) for batches in (2, 16)]
    setups += [
        replace(given, direct=not given.direct, mmap=False),
        replace(given, mmap=not given.mmap, direct=False),
    ]
    if device != "cpu":
        setups += [replace(given, transport="pinned"), replace(given, transport="kvikio")]
    return list(dict.fromkeys(setups))


def choose(rates: Mapping[Setup, Sequence[float]], given: Setup) -> Setup:
    """Keep ``given`` unless other settings were clearly faster, and were so in every pass."""
    best, needed = max(rates[given]), _LEAST_GAIN * statistics.median(rates[given])
    medians = {setup: statistics.median(rates[setup]) for setup in rates}
    better = [setup for setup in rates if min(rates[setup]) > best and medians[setup] > needed]
    return max(better, key=medians.__getitem__, default=given)


def _label(setup: Setup) -> str:
    return ", ".join(setup.changes().values()) or "defaults"


def tune(work: Workload, given: Setup, device: str, *, cold: bool) -> Tuning:
    """Time the candidates over the first files, and check the winner against the peer."""
    work = work.head(_MOST_BYTES)
    setups, readers, skipped = candidates(given, device, cores()), {}, []
    with ExitStack() as stack:
        advance = stack.enter_context(progress("Tuning", len(setups) * (_MOST_ROUNDS + 1)))
        for setup in setups:
            # An untimed pass fills the engine's pools, and shows whether the settings apply.
            try:
                with warnings.catch_warnings(record=True):
                    engine = stack.enter_context(setup.engine(device))
                    make_reader = partial(work.reader, engine, setup.prefetch)
                    stream_pass(make_reader, watch := Stopwatch())
            except (DeviceError, ImportError) as error:
                if setup == given:
                    raise
                skipped.append(f"{_label(setup)}: {with_flags(str(error), BENCH_FLAGS)}")
                continue
            asked = {
                "direct": setup.direct,
                "mmap": setup.mmap,
                "kvikio": setup.transport == "kvikio",
            }
            if setup != given and any(asked[way] and way not in watch.transport for way in asked):
                skipped.append(f"{_label(setup)}: these files were read by {watch.transport}")
            else:
                readers[setup] = make_reader
            advance(1)
        rates: dict[Setup, list[float]] = {setup: [] for setup in readers}
        deadline = time.monotonic() + _ENOUGH_SECONDS
        for done in range(_MOST_ROUNDS):
            if done >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
            for setup in list(readers)[:: -1 if done % 2 else 1]:
                if done > 1 and max(rates[setup]) < min(rates[given]) / 2:
                    continue  # it cannot win, and its passes are the longest
                if cold:
                    drop_from_cache(work.on_disk[0])
                stream_pass(readers[setup], watch := Stopwatch(step=work.step))
                rates[setup].append(watch.samples / watch.seconds)
                advance(1)
        if (winner := choose(rates, given)) != given and not work.no_peer:
            with readers[winner]() as reader:
                verify(reader, work, lambda _count: None)
    changes = winner.changes()
    prefetch = [changes.pop("prefetch")] if "prefetch" in changes else []
    options = [f"batch_size={work.batch_size}", *["shuffle=True"] * work.recipe.rows, *prefetch]
    return Tuning(
        engine=f"Engine({', '.join([f'device={device!r}', *changes.values()])})",
        reader=f"Reader(source, {', '.join(options)}, engine=engine)",
        gain=statistics.median(rates[winner]) / statistics.median(rates[given]),
        trials=tuple(
            Trial(
                settings=_label(setup),
                samples_per_s=statistics.median(found),
                slowest=min(found),
                fastest=max(found),
            )
            for setup, found in rates.items()
        ),
        skipped=tuple(skipped),
    )
