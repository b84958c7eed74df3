"""One whole benchmark: warm up, time npystream, verify, time ``np.load``."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Literal

import npystream as ns
from npystream.cli._system import peak_memory, reset_peak_memory
from npystream.cli._terminal import progress
from npystream.cli._timing import Speed, Stopwatch, numpy_pass, stream_pass, time_passes
from npystream.cli._verification import verify

Cache = Literal["warm", "mixed", "cold"]

_DEFAULT_BATCH_SIZE = 64
_DEFAULT_BATCH_BYTES = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class Result:
    """What was measured. The field names, here and in ``Speed``, are the keys of ``--json``.

    Attributes:
        cache: Where the timed passes really found the data, whatever was asked for.
        peak_host_memory_bytes: Resident memory of the whole process while npystream was timed.
        speedup: npystream's rate divided by ``np.load``'s.
    """

    version: str
    device: str
    transport: str
    native: bool
    cache: Cache
    dtype: str
    sample_shape: tuple[int, ...]
    samples: int
    verified_samples: int
    data_bytes: int
    batch_size: int
    peak_host_memory_bytes: int
    npystream: Speed
    np_load: Speed
    speedup: float
    warnings: tuple[str, ...]


def _cache_state(share_from_storage: float) -> Cache:
    if share_from_storage < 0.1:
        return "warm"
    return "cold" if share_from_storage > 0.9 else "mixed"


def _cache_warnings(share_from_storage: float, *, cold: bool) -> tuple[str, ...]:
    if _cache_state(share_from_storage) == ("cold" if cold else "warm"):
        return ()
    counted = f"the system counted {min(share_from_storage, 1):.0%} of the bytes as read from disk"
    if cold:
        message = (
            f"the page cache could not be dropped: {counted}. --cold needs Linux and files on a "
            "disk, not on tmpfs; TMPDIR chooses where generated files go"
        )
        return (message,)
    return (f"the files did not stay in the page cache: {counted}",)


def measure(
    paths: Sequence[str],
    member: str | None,
    *,
    device: str,
    batch_size: int | None,
    threads: int | None,
    cold: bool,
) -> Result:
    """Benchmark the files, of which there is at least one.

    Raises:
        npystream.Error: The files cannot be streamed, or differ from what ``np.load`` gives.
        OSError: A file cannot be read.
    """
    with ns.Engine(device=device, threads=threads) as engine, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Reading `.npy` or `.npz` file required")
        with ns.Reader(ns.Files(paths[:1], member=member), engine=engine) as probe:
            first = next(iter(probe))
            dtype, shape, nbytes = str(first.dtype), tuple(first.shape[1:]), first.nbytes
            del first
        if batch_size is None:
            batch_size = min(max(_DEFAULT_BATCH_BYTES // max(nbytes, 1), 1), _DEFAULT_BATCH_SIZE)

        def make_reader() -> ns.Reader[ns.Batch]:
            return ns.Reader(ns.Files(paths, member=member), batch_size=batch_size, engine=engine)

        if not cold:
            with progress("Warming the cache", len(paths)) as advance:
                stream_pass(make_reader, Stopwatch(advance))

        # np.load has not run yet, so none of its memory is counted.
        reset_peak_memory()
        ours, from_storage = time_passes(
            "npystream", partial(stream_pass, make_reader), paths, cold=cold
        )
        peak = peak_memory()

        with progress("Verifying", len(paths)) as advance, make_reader() as reader:
            verified = verify(reader, paths, member, advance)
            device, transport, native = reader.device, reader.stats().transport, engine.native
            # Of an archive, only the one member is read.
            wanted_bytes = min(reader.stats().bytes_read, sum(map(os.path.getsize, paths)))
        theirs, _ = time_passes(
            "np.load", partial(numpy_pass, paths, member, batch_size, device), paths, cold=cold
        )

    share_from_storage = from_storage / max(wanted_bytes, 1)
    return Result(
        version=version("npystream"),
        device=device,
        transport=transport,
        native=native,
        cache=_cache_state(share_from_storage),
        dtype=dtype,
        sample_shape=shape,
        samples=len(paths),
        verified_samples=verified,
        data_bytes=nbytes * len(paths),
        batch_size=batch_size,
        peak_host_memory_bytes=peak,
        npystream=ours,
        np_load=theirs,
        speedup=ours.samples_per_s / theirs.samples_per_s,
        warnings=_cache_warnings(share_from_storage, cold=cold),
    )
