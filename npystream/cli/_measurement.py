"""One whole benchmark: warm up, time npystream, verify, time its peer, diagnose."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from npystream._trace import Event, recording
from npystream._version import VERSION
from npystream.cli._ceilings import link_rate, memory_rate, read_seconds
from npystream.cli._diagnosis import Bottleneck, Evidence, Stage, diagnose, self_times
from npystream.cli._system import drop_from_cache, peak_memory, reset_peak_memory
from npystream.cli._terminal import progress
from npystream.cli._timing import Speed, Stopwatch, peer_pass, stream_pass, time_passes
from npystream.cli._tuning import Tuning, tune
from npystream.cli._verification import verify
from npystream.cli._workload import Setup, Workload
from npystream.engine.scheduling._engine import Engine

Cache = Literal["warm", "mixed", "cold"]

_DEFAULT_BATCH_SIZE = 64
_DEFAULT_BATCH_BYTES = 64 * 2**20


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
        peak_host_memory_bytes: Resident memory of the whole process while npystream was timed.
        np_load: The speed of ``peer``; ``None`` if that is not installed.
        speedup: npystream's rate divided by that.
        local: Its fields stand beside these.
    """

    version: str
    device: str
    transport: str
    dtype: str
    sample_shape: tuple[int, ...]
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
    consumer_ms: float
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


def _first_sample(
    work: Workload, engine: Engine, batch_size: int | None
) -> tuple[str, tuple[int, ...], int, int]:
    """Return a sample's type, shape and bytes, and the batch size to use."""
    with work.head(1).reader(engine, 0) as probe:
        first = next(iter(probe))
    if batch_size is None:
        batch_size = min(max(_DEFAULT_BATCH_BYTES // max(first.nbytes, 1), 1), _DEFAULT_BATCH_SIZE)
    return str(first.dtype), tuple(first.shape[1:]), first.nbytes, batch_size


def measure(
    work: Workload,
    setup: Setup,
    *,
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
        dtype, shape, nbytes, batch_size = _first_sample(work, engine, batch_size)
        work = replace(work, batch_size=batch_size)
        make_reader = partial(work.reader, engine)

        if work.listing.local and not cold:
            with progress("Warming the cache", work.samples) as advance:
                stream_pass(make_reader, Stopwatch(advance))

        # The peer has not run yet, so none of its memory is counted.
        reset_peak_memory()
        ours, from_storage, consumer = time_passes(
            "npystream", partial(stream_pass, make_reader), work, cold=cold
        )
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
            theirs, _, _ = time_passes(work.peer, one_pass, work, cold=cold or direct)
        result = Result(
            version=VERSION,
            device=device,
            transport=transport,
            dtype=dtype,
            sample_shape=shape,
            samples=work.samples,
            verified_samples=verified,
            data_bytes=nbytes * work.samples,
            batch_size=batch_size,
            peak_host_memory_bytes=peak,
            npystream=ours,
            peer=work.peer,
            np_load=theirs,
            speedup=ours.samples_per_s / theirs.samples_per_s if theirs else None,
            rows=work.rows,
            consumer_ms=work.step * 1e3,
            warnings=tuple(dict.fromkeys([*notes, *(str(each.message) for each in caught)])),
        )
        if not work.listing.local:
            return result, events
        read = None if work.chunked else read_seconds(work, cold=cold or direct)
        link = None if device == "cpu" else link_rate(device)
        memory = memory_rate()
        tuning = tune(work, setup, device, cold=cold) if tuned else None

    # Even a file with no data has a header to read.
    share_from_storage = from_storage / (work.on_disk[1] or len(work.paths))
    cache, stages = _cache_state(share_from_storage), self_times(events)
    notes += [str(warning.message) for warning in caught]
    if cache != ("cold" if cold else "warm") and (cold or not direct):
        notes.append(_cache_warning(share_from_storage, cold=cold))
    evidence = Evidence(
        consumer=consumer,
        read=None if read is None else read * ours.samples_per_s / work.samples,
        link=ours.gb_per_s * 1e9 / link if link else 0.0,
        memory=ours.gb_per_s * 1e9 / memory,
        cached=cache == "warm",
        stages=stages,
        h5py="h5py" in transport,
    )
    local = Local(
        native=native,
        cache=cache,
        ceilings=Ceilings(
            read_gb_per_s=None if read is None else nbytes * work.samples / read / 1e9,
            memory_copy_gb_per_s=memory / 1e9,
            pinned_copy_gb_per_s=link / 1e9 if link else None,
        ),
        traced_seconds=watch.seconds,
        stages=stages,
        bottleneck=diagnose(evidence),
        tuning=tuning,
    )
    return replace(result, warnings=tuple(dict.fromkeys(notes)), local=local), events
