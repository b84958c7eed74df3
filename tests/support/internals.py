"""All that tests of public behaviour know about the inside, so that a rename touches this file.

Only the unit tests of a private module import it themselves. ``patch`` is a ``MonkeyPatch``.
"""

import asyncio
import os
import sys
import time
import zlib
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import anyio
import numpy as np

from npystream import _version
from npystream._memo import Memo
from npystream.cli import _main, _verification
from npystream.datasets import _file_group, _given
from npystream.datasets.order import _order
from npystream.engine.reader import _epoch_pass, _feed, _opener, _reader
from npystream.engine.scheduling import (
    _core,
    _defaults,
    _engine,
    _scheduler,
    _shortage,
    _stats,
    _upload,
)
from npystream.io import native
from npystream.io.formats import _deflate, _npy, _registry, _zip
from npystream.io.reading import _finish, _item_read, _runs, _sample_read, _selection
from npystream.io.storage import (
    _bytes,
    _descriptors,
    _kvikio,
    _local,
    _table,
    _table_fallback,
    _where,
)
from npystream.io.storage.remote import _store as _remote_store
from npystream.memory import _construct, _copies, _cuda, _devices, _host, _janitor, _pool

VERSION = _version.VERSION
EngineStats = _stats.EngineStats
default_engine = _defaults.default_engine
run_command = _main.main
same_bits = _verification.same_bits

# Methods to hold, fail or watch, each as its owner and its name.
LISTING = (_where.Where, "list")
PARSING = (_registry.Parser, "open")
DEVICE_OPENING = (_core.Core, "_open")
POOL_LENDING = (_pool.Pool, "acquire")
POOL_ALLOCATION = (_pool.Pool, "_allocate")
HOST_ALLOCATION = (_host.HostAllocator, "allocate")
DEVICE_FREEING = (_cuda.DeviceAllocator, "free")
COPY_WAIT = (_copies.CopyStream, "_await_copy")
SECTIONING = (_runs.Sections, "runs")
INFLATING = (_deflate, "_inflate")
WHOLE_DECODING = (_finish, "read_whole")
HEADER_PARSING = (_npy, "_parse")
DIRECTORY_PARSING = (_zip, "parse_directory")
RECEIVING = (_upload.Upload, "receive")
SPILLING = (_bytes.SpillStore, "append")
REMOTE_ROUND = (_remote_store, "fetch")
LOCAL_READING = (_local.LocalStore, "read")
LIKE_READING = (_item_read.LikeFiles, "write")
KEPT_FILES_CLOSING = (_descriptors, "_close")
PASS_POSTPONING = (_epoch_pass.EpochPass, "postpone")
PASS_SHEDDING = (_epoch_pass.EpochPass, "shed")
PASS_POLLING = (_epoch_pass.EpochPass, "ready")

GETCWD_CALLER = ("npystream/io/storage/_where.py", "of")
"""The file and the function in which a new source notes the current directory."""


# Reading


def has_extension():
    return native.BUILT


def switch_off_extension(patch):
    """Use the Python read loop, and NumPy and the codec in place of the other C routines."""
    patch.setattr(native, "BUILT", False)


def replace_system_calls(patch, calls):
    """Use the Python read loop, with ``calls`` in place of its ``os``."""
    switch_off_extension(patch)
    patch.setattr(_table_fallback, "os", calls)


def inflate_with_zlib(patch):
    patch.setattr(_deflate, "library", zlib)


def shrink_sections(patch, nbytes):
    """Read sparse selections, and inflate, in steps of this size."""
    for module in (_runs, _sample_read, _selection):
        patch.setattr(module, "SECTION_BYTES", nbytes)
    patch.setattr(_deflate, "_STEP", nbytes)
    shrink_memos(patch, 1 << 20)  # they hold reads that were planned for the usual size


def shrink_scratch(patch, nbytes):
    """Set the scratch that any piece may use. The samples themselves must be smaller."""
    patch.setattr(_file_group, "LARGE_SAMPLE", nbytes)


def shrink_memos(patch, nbytes):
    """Replace each process-wide cache by an empty one of this size. Return how many there are."""
    modules = [module for name, module in sys.modules.items() if name.startswith("npystream.")]
    found = [(m, name) for m in modules for name, value in vars(m).items() if type(value) is Memo]
    for module, name in found:
        patch.setattr(module, name, Memo(nbytes))
    return len(found)


def cap_kept_files(patch, count):
    """Let only so many more files stay open between reads."""
    most = len(_descriptors._kept) + count
    patch.setattr(_descriptors, "spare_descriptors", lambda: most)


class Read(NamedTuple):
    """One run of a read table."""

    files: list
    """The files' places in their listing."""
    paths: list
    addresses: list
    """Where the arrays that it fills begin."""
    header: bool
    """Whether it is a first look at headers."""


def wrap_reads(patch, around):
    """Run every read table, and every plan over files, inside the context ``around(read)``."""
    read_table, run_plan = _table.read_table, _table.run_plan

    def describe(blob, starts, files, buffers, header):
        return Read(
            files.tolist(),
            [os.fsdecode(blob[at : blob.index(0, at)]) for at in starts[files].tolist()],
            [buffer.ctypes.data for buffer in buffers if isinstance(buffer, np.ndarray)],
            header,
        )

    def table(blob, starts, files, rows, buffers, **options):
        header = bool((rows[:, _table.LENGTH] == _registry.HEAD).all() and len(buffers) == 1)
        with around(describe(blob, starts, files, buffers, header)):
            return read_table(blob, starts, files, rows, buffers, **options)

    def plan(listing, order, rows, *parts):
        if not isinstance(listing, tuple):
            return run_plan(listing, order, rows, *parts)
        native.extension.order_indices(order, files := np.empty(order[2], np.int64))
        if rows.ends is not None:
            files = np.unique(rows.ends.searchsorted(files, "right"))
        with around(describe(*listing[:2], files, parts[-1].outputs, False)):
            return run_plan(listing, order, rows, *parts)

    patch.setattr(_table, "read_table", table)
    patch.setattr(_table, "run_plan", plan)


def delay_reads(patch, seconds):
    """Sleep for ``seconds()`` before every read table and plan."""

    def delayed(function, *args, **options):
        time.sleep(seconds())
        return function(*args, **options)

    for name in ("read_table", "run_plan"):
        patch.setattr(_table, name, partial(delayed, getattr(_table, name)))


def open_bytes(data, path=None, max_header=1 << 20):
    """Return ``data`` as a file, and what the parsers alone find in it."""
    file = _bytes.MemoryStore([memoryview(data)], path).file()
    return file, _registry.Parser(max_header).open(file)


def parse_npy(data):
    """Return the array that the header parser alone finds in ``data``."""
    found = open_bytes(data)[1].stored
    return np.ndarray(found.shape, found.dtype, data, found.storage.offset, found.storage.strides)


# Waits


def set_grace(patch, seconds, *, at_exit=False):
    """Set how long closing waits for a stuck read, and optionally how long the exit does."""
    for module in (_reader, _scheduler, *[_core] * at_exit):
        patch.setattr(module, "GRACE", seconds)


def set_idle_seconds(patch, seconds):
    """Set how long engines and constructors keep memory that nothing uses."""
    for module in (_pool, _construct):
        patch.setattr(module, "IDLE_SECONDS", seconds)


def hurry_janitor(patch):
    patch.setattr(_janitor, "_PAUSE", 0.002)


def hurry_shortages(patch):
    patch.setattr(_shortage, "_PAUSE", 0.001)
    patch.setattr(_shortage, "_PATIENCE", 0.1)


def hurry_hiring(patch):
    """Count all of a worker's time as blocked, and react soon, but take none for stuck."""
    patch.setattr(_scheduler, "_TICK", 0.01)
    patch.setattr(_scheduler, "_BLOCKING_LASTS", 0.1)
    patch.setattr(_scheduler, "_STUCK", 60)
    patch.setattr(_scheduler, "storage_seconds", time.monotonic)


def await_after_every_chunk(patch):
    patch.setattr(_upload, "TURN", -1)


def set_stream_turn(patch, seconds):
    """Set how long a stream that has waited for a feed keeps its place."""
    patch.setattr(_feed, "_STREAM_TURN", seconds)


def count_ticks(patch):
    """Make the scheduler tick fast and soon pause. Return a list that grows with each tick."""
    ticks = []

    async def sleep(_):
        ticks.append(await asyncio.sleep(0.005))

    patch.setattr(_scheduler, "anyio", SimpleNamespace(**vars(anyio) | {"sleep": sleep}))
    patch.setattr(_scheduler, "_QUIET_TICKS", 2)
    return ticks


def stop_supervising(patch):
    """Leave new engines without the regular look at every lane, which hides a lost wake-up."""
    patch.setattr(_scheduler, "_TICK", 3600)


# The machine


def pretend_cores(patch, count):
    patch.setattr(_engine, "cores", lambda: count)


def pretend_current_gpu(patch, index):
    patch.setattr(_devices, "_default_gpu", lambda: index)


def pretend_no_gpu(patch):
    patch.setattr(_devices.DeviceChoice, "resolve", lambda self: "cpu")


def pretend_cufile(patch, settings):
    """Take KvikIO to be out of its compatible mode, with cuFile's settings at that path."""
    patch.setattr(_kvikio, "compatible_mode", lambda: False)
    patch.setattr(_kvikio, "_CUFILE_SETTINGS", settings)


# Engines and readers


def settings(engine):
    return engine._core.settings


def part_of(source, start, stop):
    """Return what the Ray adapter sends to the task for some samples, and its first index there."""
    (column,) = _opener.list_sources(_given.Sources(source), 0).columns
    smaller, first = column.part(start, stop)
    return smaller or source, first


def permutation(length, seed, epoch):
    """Return the shuffle that all others are made from, as a list."""
    return _order.Permutation(length, seed, epoch)(np.arange(length)).tolist()


def gpu_index(reader):
    return reader._opener._device.index


def scheduler_lock(engine):
    return engine._core.scheduler.lock


def holds_scheduler_lock(engine):
    return scheduler_lock(engine)._is_owned()


def discard_on_scheduler(engine, garbage):
    engine._core.scheduler.discard(garbage)


def call_on_scheduler(engine, function):
    engine._core.scheduler.post(function)


def drop_prefetch(engine):
    """Have every pass give up what it has read ahead, as when memory runs out."""
    engine._core.scheduler.drop_prefetch()


def output_budget(engine):
    return engine._core.ledger.output.limit


def free_places(feed):
    return feed._queue._free


def workers(engine):
    return set(engine._core.scheduler._workers)


def usual_workers(engine):
    """Count the workers that an engine has while none is blocked or stuck."""
    return engine._core.scheduler.threads


def idle_workers(engine):
    return engine._core.scheduler._idle


def is_at_rest(engine):
    """Tell whether an engine has done all that it will do unasked."""
    scheduler = engine._core.scheduler
    with scheduler.lock:
        busy = any(lane.ready() or lane._unfinished for lane in scheduler.lanes)
        return not busy and scheduler._idle == len(scheduler._workers)


def debts(engine):
    """Describe an engine's running passes, and its budgets that are in use."""
    found = ["a running pass"] * engine._core.scheduler.lane_count
    if ledger := getattr(engine._core, "ledger", None):
        found += [str(b) for b in (ledger.host, ledger.output) if b.held or b.slack]
    return found


# Memory and copies


def watch_leases(patch, lent, returning):
    """Call ``lent(block)`` after each loan, and ``returning(block)`` before each return."""
    lend, give_back = _pool.Lease.__init__, _pool.Pool.give_back

    def watched_lend(lease, pool, block):
        lend(lease, pool, block)
        lent(block)

    def watched_give_back(pool, block, *users):
        returning(block)
        give_back(pool, block, *users)

    patch.setattr(_pool.Lease, "__init__", watched_lend)
    patch.setattr(_pool.Pool, "give_back", watched_give_back)


def transport_closing(engine):
    """Return the owner and the name of the method that closes an engine's transport."""
    return engine._core.transport, "close"


def copy_stream(engine):
    """Return the handle of the stream on which an engine copies to its GPU."""
    return engine._core.transport._copies.handle


def skip_copy_wait(patch):
    patch.setattr(*COPY_WAIT, lambda self, *args: None)


def skip_fences(patch):
    patch.setattr(_cuda.DeviceAllocator, "fence", lambda self, *args: None)
