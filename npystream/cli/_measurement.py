"""One whole benchmark: warm up, time npystream, verify, time its peer, diagnose."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

import npystream as ns
from npystream._machine import cores
from npystream._trace import Event, recording
from npystream._version import VERSION
from npystream.cli._advice import Run
from npystream.cli._ceilings import link_rate, memory_rate, read_seconds
from npystream.cli._diagnosis import Bottleneck, Evidence, Stage, diagnose, self_times
from npystream.cli._layout import in_fortran_order, layout_of
from npystream.cli._messages import BENCH_FLAGS, with_flags
from npystream.cli._system import drop_from_cache, peak_memory, reset_peak_memory, watch_other_work
from npystream.cli._terminal import progress
from npystream.cli._timing import Speed, Stopwatch, peer_pass, stream_pass, time_passes
from npystream.cli._tuning import Tuning, tune
from npystream.cli._verification import verify
from npystream.cli._workload import Setup, Workload
from npystream.dtypes._enums import storage_of
from npystream.io.formats._reference import library_for
from npystream.io.reading._storage_kinds import is_encoded

Cache = Literal["warm", "mixed", "cold"]

_DEFAULT_BATCH_SIZE = 64
_DEFAULT_BATCH_BYTES = 64 * 2**20
_BUSY_SHARE = 0.25
"""The share of our cores that other work may take before a warning says so."""


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """What this machine does with no engine. Reads are rated by the bytes that they stand for."""

    read_gb_per_s: float | None
    """``None`` for arrays in chunks, whose samples are no ranges of a file."""
    memory_copy_gb_per_s: float
    pinned_copy_gb_per_s: float | None


@dataclass(frozen=True, kw_only=True)
class Local:
    """What has a meaning only for local files.

    Attributes:
        cache: Where the timed passes really found the data, whatever was asked for.
        stages: Of one more pass, which took ``traced_seconds`` and counts for no rate.
    """

    native: bool
    cache: Cache
    ceilings: Ceilings
    traced_seconds: float
    stages: dict[str, Stage]
    bottleneck: Bottleneck
    tuning: Tuning | None


@dataclass(frozen=True, kw_only=True)
class Result:
    """What was measured. The field names, here and in its parts, are the keys of ``--json``.

    Attributes:
        source: The source as code; ``None`` for generated files.
        sample_shape: ``None`` on an axis in which the samples differ.
        data_bytes: Of the samples as they are delivered, without padding.
        peak_host_memory_bytes: Resident memory of the whole process while npystream was timed.
        np_load: The speed of ``peer``; ``None`` if that is not installed.
        speedup: npystream's rate divided by that.
        local: Its fields stand beside these.
    """

    version: str
    source: str | None
    device: str
    transport: str
    dtype: str
    sample_shape: tuple[int | None, ...]
    samples: int
    verified_samples: int
    data_bytes: int
    batch_size: int
    peak_host_memory_bytes: int
    npystream: Speed
    peer: str
    np_load: Speed | None
    speedup: float | None
    rows: bool
    window: int | None
    stride: int | None
    ragged: str
    cast: str | None
    consumer_ms: float
    other_work_cores: float
    warnings: tuple[str, ...]
    local: Local | None = None


def _cache_state(share_from_storage: float) -> Cache:
    if share_from_storage < 0.1:
        return "warm"
    return "cold" if share_from_storage > 0.9 else "mixed"


def _cache_warning(share_from_storage: float, *, cold: bool) -> str:
    counted = f"the system counted {min(share_from_storage, 1):.0%} of the bytes as read from disk"
    if cold:
        return (
            f"the page cache could not be dropped: {counted}. --cold needs Linux and files on a "
            "disk, not on tmpfs; TMPDIR chooses where generated files go"
        )
    return f"the files did not stay in the page cache: {counted}"


def _busy_warning(taken: float) -> list[str]:
    if taken < _BUSY_SHARE * cores():
        return []
    warning = (
        f"the machine is busy: other work took {taken:.1f} of the {cores()} cores during this run, "
        "so the rates are too low and the bottleneck may be wrong; run it again when that is done"
    )
    return [warning]


def _worded(notes: list[str], caught: list[warnings.WarningMessage]) -> tuple[str, ...]:
    raised = (with_flags(str(each.message), BENCH_FLAGS) for each in caught)
    return tuple(dict.fromkeys([*notes, *raised]))


def _delivered_type(work: Workload, engine: ns.Engine) -> np.dtype[Any]:
    with work.head(1).reader(engine, 0) as probe:
        return storage_of(next(iter(probe)).dtype)


def _axes(work: Workload) -> list[tuple[int, ...]]:
    """Return the lengths that the samples have on each axis. A reader refuses unequal ranks."""
    shapes = {shape for shape, count in zip(work.shapes, work.counts, strict=True) if count}
    return list(zip(*shapes, strict=False))


def _facts(work: Workload, setup: Setup, **known: Any) -> Run:
    chunked = [each for each in map(layout_of, work.kinds) if each and each.chunks is not None]
    return Run(
        files=len(work.paths),
        batches=-(-work.samples // work.batch_size),
        headers_differ=work.recipe.raw is None and len({kind.shape for kind in work.kinds}) > 1,
        costly_headers=any(map(library_for, work.kinds)),
        rows=work.recipe.rows,
        few_threads=setup.threads is not None and setup.threads < cores(),
        cast=work.recipe.cast is not None,
        padded=work.recipe.ragged == "pad" and len(set(work.shapes)) > 1,
        deflated=any(map(is_encoded, work.kinds)),
        fortran=any(map(in_fortran_order, work.kinds)),
        swapped=not all(kind.dtype.isnative for kind in work.kinds),
        codecs=frozenset(name for each in chunked for name in each.codecs) if chunked else None,
        **known,
    )


def measure(
    work: Workload,
    setup: Setup,
    *,
    source: str | None,
    device: str,
    batch_size: int | None,
    cold: bool,
    tuned: bool,
    traced: bool,
) -> tuple[Result, list[Event]]:
    """Benchmark a workload. Also return a traced pass's events: for objects, only if ``traced``.

    Raises:
        npystream.Error: The files cannot be streamed, or differ from what the peer gives.
        OSError: A file cannot be read.
    """
    with warnings.catch_warnings(record=True) as caught, setup.engine(device) as engine:
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", "Reading `.npy` or `.npz` file required")
        dtype, axes = _delivered_type(work, engine), _axes(work)
        nbytes, largest = work.items * dtype.itemsize, math.prod(map(max, axes)) * dtype.itemsize
        fitting = min(max(_DEFAULT_BATCH_BYTES // max(largest, 1), 1), _DEFAULT_BATCH_SIZE)
        # The library completes a type such as "U", and the peer must cast to the same one.
        recipe = work.recipe if work.recipe.cast is None else replace(work.recipe, cast=dtype)
        work = replace(work, recipe=recipe, batch_size=batch_size or fitting)
        make_reader = partial(work.reader, engine)

        if work.listing.local and not cold:
            with progress("Warming the cache", work.samples) as advance:
                stream_pass(make_reader, Stopwatch(advance))

        # The peer has not run yet, so none of its memory is counted.
        reset_peak_memory()
        other_work = watch_other_work()
        timing = time_passes(
            "npystream", partial(stream_pass, make_reader), work, nbytes, cold=cold
        )
        ours = timing.speed
        peak = peak_memory()

        if cold:
            drop_from_cache(work.on_disk[0])
        events: list[Event] = []
        if traced or work.listing.local:
            with progress("Tracing", work.samples) as advance, recording() as events:
                stream_pass(make_reader, watch := Stopwatch(advance, work.step))

        with progress("Verifying", work.samples) as advance, make_reader() as reader:
            verified = 0 if work.no_peer else verify(reader, work, advance)
            if work.no_peer:
                next(iter(reader))  # the transport is known once it has been used
            device, transport, native = reader.device, reader.stats().transport, engine.native
        engine.close()

        # Direct reads never use the page cache, so nothing that they are compared with may.
        direct = "direct" in transport
        theirs, notes = None, []
        if work.no_peer:
            notes.append(f"nothing was verified or compared, because {work.no_peer}")
        else:
            one_pass = partial(peer_pass, work, device)
            theirs = time_passes(work.peer, one_pass, work, nbytes, cold=cold or direct).speed
        notes += _busy_warning(taken := other_work())
        result = Result(
            version=VERSION,
            source=source,
            device=device,
            transport=transport,
            dtype=str(dtype),
            sample_shape=tuple(axis[0] if len(set(axis)) == 1 else None for axis in axes),
            samples=work.samples,
            verified_samples=verified,
            data_bytes=nbytes,
            batch_size=work.batch_size,
            peak_host_memory_bytes=peak,
            npystream=ours,
            peer=work.peer,
            np_load=theirs,
            speedup=ours.samples_per_s / theirs.samples_per_s if theirs else None,
            rows=recipe.rows,
            window=recipe.window,
            stride=recipe.stride,
            ragged=recipe.ragged,
            cast=None if recipe.cast is None else str(dtype),
            consumer_ms=work.step * 1e3,
            other_work_cores=taken,
            warnings=_worded(notes, caught),
        )
        if not work.listing.local:
            return result, events
        read = None if work.chunked else read_seconds(work, cold=cold or direct)
        link = None if device == "cpu" else link_rate(device)
        memory = memory_rate()
        tuning = tune(work, setup, device, cold=cold) if tuned else None

    # Windows may skip rows, and even a file with no data has a header to read.
    needed = min(work.on_disk[1], int(work.spans[0] @ work.counts)) or len(work.paths)
    share_from_storage = timing.from_storage / needed
    cache, stages = _cache_state(share_from_storage), self_times(events)
    if cache != ("cold" if cold else "warm") and (cold or not direct):
        notes.append(_cache_warning(share_from_storage, cold=cold))
    evidence = Evidence(
        consumer=timing.consumer,
        read=None if read is None else read * ours.samples_per_s / work.samples,
        link=timing.delivered / link if link else 0.0,
        memory=timing.delivered / memory,
        cached=cache == "warm",
        stages=stages,
        h5py="h5py" in transport,
        run=_facts(
            work,
            setup,
            sample_bytes=nbytes / work.samples,
            native=native,
            uncached=cold or direct,
            tuned=tuned,
        ),
    )
    local = Local(
        native=native,
        cache=cache,
        ceilings=Ceilings(
            read_gb_per_s=None if read is None else nbytes / read / 1e9,
            memory_copy_gb_per_s=memory / 1e9,
            pinned_copy_gb_per_s=link / 1e9 if link else None,
        ),
        traced_seconds=watch.seconds,
        stages=stages,
        bottleneck=diagnose(evidence),
        tuning=tuning,
    )
    return replace(result, warnings=_worded(notes, caught), local=local), events
