"""Mapped, direct and cold reads."""

import asyncio
import errno
import gc
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import npystream
from npystream import Engine, Files, Reader, Rows
from npystream.io.storage import _table
from npystream.io.storage._descriptors import KeptFiles
from npystream.io.storage._listing import Listing
from npystream.io.storage._store import StoredFile
from npystream.io.storage._table import DIRECT, new_mappings
from npystream.io.storage._ways import Ways
from tests.support import internals
from tests.support.page_cache import cached, evict
from tests.support.samples import check_batches, raw, write, write_many

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into Linux's page cache")
MODES = [{}, {"mmap": True}, {"direct": True}]
FIRST = np.zeros(1, np.int64)


def store_of(paths, *, keep=False, **mode):
    listing = Listing.of(list(map(str, paths)), "")
    kept = KeptFiles(listing) if keep else None
    store = listing.store(Ways(**mode), kept)
    store.mappings = new_mappings(len(listing)) if keep else None
    return store


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(("size", "offset"), [(1, 77), (4097, 4096), (1_200_001, 4099)])
def test_files_and_loads_match_numpy(disk, device, mode, size, offset):
    paths = write_many(disk, 3, "u1", (size,), offset=offset)
    evict(*paths)
    with Engine(device=device, **mode) as engine:
        reader = Reader(Files(paths), batch_size=2, engine=engine)
        check_batches(reader, paths, 2)
        assert reader.stats().transport.split("+")[1:] == list(mode)
        evict(*paths)
        assert raw(asyncio.run(engine.load(paths[0])).numpy()) == raw(np.load(paths[0]))


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_shuffled_rows_match_numpy(disk, device, mode):
    paths = write_many(disk, 2, ">u2", (60, 2501), offset=131)
    expected = np.concatenate([np.load(path) for path in paths])
    evict(*paths)
    with Engine(device=device, **mode) as engine:
        seen = []
        for batch in Reader(Rows(paths), batch_size=32, shuffle=True, seed=1, engine=engine):
            assert np.array_equal(batch.numpy(), expected[batch.indices])
            seen += batch.indices.tolist()
    assert sorted(seen) == list(range(120))


@pytest.mark.parametrize("offset", [0, 1, 4095, 4096])
@pytest.mark.parametrize("shift", [0, 1, 4095])
def test_direct_reads_take_any_offset_and_address(disk, offset, shift):
    path = write(disk / "a.npy", "u1", (1_100_003,))
    content, buffer = path.read_bytes()[offset:], np.zeros(1_120_000, np.uint8)
    dest = -buffer.ctypes.data % 4096 + shift
    rows = np.array([[0, offset, 1_110_000, 0, dest], [0, 2**63 - 2, 1, 0, 0]])
    outcome = store_of([path], direct=True).read(FIRST, rows, [buffer])
    assert (outcome.got.tolist(), outcome.ways) == ([len(content), 0], DIRECT)
    assert bytes(buffer) == (bytes(dest) + content).ljust(len(buffer), b"\0")


def test_direct_reads_leave_the_page_cache_cold(disk):
    paths = write_many(disk, 3, "u1", (2_000_000,))
    evict(*paths)
    with Engine(device="cpu", direct=True) as engine:
        assert len(list(Reader(Files(paths[:2]), batch_size=1, engine=engine))) == 2
        asyncio.run(engine.load(paths[2]))
    assert not any(cached(path, at) for path in paths for at in (1_900_000, 500_000))


def test_a_borrowed_descriptor_keeps_its_flags(disk):
    with write(disk / "a.npy").open("rb") as file:
        fds, rows = np.array([file.fileno()], np.int32), np.array([[0, 1, 5, 0, 0]])
        _table.read_table(b"\0", FIRST, FIRST, rows, [bytearray(5)], fds=fds, way=DIRECT)
        assert file.read(6) == b"\x93NUMPY"


@pytest.mark.parametrize(("mode", "warnings"), [("direct", 1), ("mmap", 0)])
def test_a_file_system_that_refuses_is_read_through_the_cache(caplog, mode, warnings):
    store = store_of(["/proc/version"], **{mode: True})
    for _ in range(3):
        assert StoredFile(store, 0, 6).read(0, 5) == b"Linux"
    assert store.ways.describe("host") == "host+buffered"
    assert caplog.text.count("refuses direct I/O") == warnings


@pytest.mark.parametrize(("mode", "warnings"), [("direct", 1), ("mmap", 0)])
def test_without_the_extension_reads_are_buffered(tmp_path, monkeypatch, caplog, mode, warnings):
    paths = write_many(tmp_path, 3)
    internals.switch_off_extension(monkeypatch)
    with Engine(device="cpu", **{mode: True}) as engine:
        check_batches(reader := Reader(Files(paths), batch_size=2, engine=engine), paths, 2)
    assert reader.stats().transport == "host+buffered"
    assert caplog.text.count("needs the C read loop") == warnings


@pytest.mark.parametrize("keep", [False, True])
def test_a_mapped_file_may_shrink_and_grow_between_gathers(tmp_path, keep):
    path, content = tmp_path / "data", np.random.default_rng(0).bytes(40_000)
    path.write_bytes(content[:20_000])
    store = store_of([path], keep=keep, mmap=True)
    rows = np.array([[0, at, 1000, 0, at] for at in (0, 4500, 15_000, 39_000)])
    for size in (20_000, 5000, 0, 40_000):
        path.write_bytes(content[:size])
        buffer = bytearray(40_000)
        outcome = store.read(FIRST, rows, [buffer])
        for at, got in zip(rows[:, 1].tolist(), outcome.got.tolist(), strict=True):
            assert buffer[at : at + got] == content[:size][at : at + 1000]


def test_a_kept_file_is_mapped_once_until_it_is_dropped(tmp_path):
    path = write(tmp_path / "a.npy")
    store = store_of([path], keep=True, mmap=True)
    for _ in range(3):
        assert StoredFile(store, 0, 6).read(1, 5) == b"NUMPY"
        assert Path("/proc/self/maps").read_text().count(str(path)) == 1
    del store
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_reader_reports_a_mapped_file_that_was_cut_short(tmp_path):
    path = tmp_path / "a.npy"
    np.lib.format.open_memmap(path, "w+", "u1", (2**18, 4096)).flush()  # sparse
    with Engine(device="cpu", mmap=True) as engine:
        batches = iter(Reader(Rows(path), batch_size=8, engine=engine))
        next(batches)
        os.truncate(path, 2**29)  # far beyond the gathers under way
        with pytest.raises(npystream.FormatError, match="cut short"):
            list(batches)


@pytest.mark.parametrize(("spare", "threads"), [(1, 1), (3, 1), (8, 4), (200, 2)])
def test_cold_files_are_read_within_the_descriptors_left(disk, spare, threads):
    paths = write_many(disk, 80, "u1", (100,))
    evict(*paths)
    listing, before = Listing.of(list(map(str, paths)), ""), os.listdir("/dev/fd")
    count = len(paths) // threads
    rows = np.array([[k, 0, 228, 0, 228 * k] for k in range(count)])

    def read(files):
        buffer = bytearray(228 * count)
        outcome = _table.read_table(listing.blob, listing.starts, files, rows, [buffer], depth=999)
        assert outcome.incomplete == 0, [errno.errorcode.get(-got) for got in outcome.got]
        return buffer

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free(spare)[-1] + 1, limits[1]))
    try:
        with ThreadPoolExecutor(threads) as pool:
            found = b"".join(pool.map(read, np.arange(len(paths)).reshape(threads, -1)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == b"".join(path.read_bytes() for path in paths)
    assert os.listdir("/dev/fd") == before


@pytest.mark.parametrize("threads", [None, 2])
def test_an_engine_left_to_choose_hires_while_reads_block(tmp_path, monkeypatch, threads):
    paths = write_many(tmp_path, 2)
    internals.pretend_cores(monkeypatch, 2)
    internals.hurry_hiring(monkeypatch)
    with Engine(device="cpu", threads=threads) as engine:
        reader = Reader(Files(paths), batch_size=2, engine=engine)
        check_batches(reader, paths, 2)
        usual, most = internals.usual_workers(engine), 0
        internals.delay_reads(monkeypatch, lambda: 0.01)
        wide = Reader(Files(paths * 8000), batch_size=512, prefetch=64, engine=engine)
        for _ in wide:
            most = max(most, len(internals.workers(engine)))
        assert (most > usual) == (threads is None)
        while len(internals.workers(engine)) > usual:
            time.sleep(0.01)


def lowest_free(count):
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]
    for descriptor in descriptors:
        os.close(descriptor)
    return descriptors
