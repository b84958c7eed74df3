"""Which rows come from a mapping, and how long a mapping lasts."""

import gc
import os
import resource
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import npystream as ns
from npystream.io import native
from npystream.io.storage import _table
from npystream.io.storage._table import BUFFERED, MAPPED
from tests.io.native.plans import ints, rows_plan, run_plan, watch_plans
from tests.support.harness import eventually
from tests.support.page_cache import evict
from tests.support.samples import check_equal, write, write_many

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's mappings")
SHAPE = (8192, 64)
COLD_SHAPE = (4096, 4096)


@pytest.fixture(autouse=True)
def _no_earlier_mappings():
    gc.collect()


def mapped(folder):
    """Return the names of the files in a folder that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sorted(line.rpartition("/")[2] for line in lines if f"{folder}/" in line)


def one_pass(source, folder, mmap=None, **options):
    """Return a pass's transport, and the files that are mapped at its end."""
    with (
        ns.Engine(device="cpu", threads=1, mmap=mmap) as engine,
        ns.Reader(source, batch_size=256, engine=engine, **options) as reader,
    ):
        assert list(reader)
        return reader.stats().transport, mapped(folder)


def test_cached_rows_of_a_large_file_are_mapped_by_default(tmp_path, monkeypatch):
    source, plans = ns.Rows(write(tmp_path / "a.npy", "u1", SHAPE)), watch_plans(monkeypatch)
    assert one_pass(source, tmp_path, shuffle=True) == ("host+mmap", ["a.npy"])
    assert {(plan.left, plan.ways) for plan in plans} == {(0, MAPPED)}


def test_crops_of_large_files_are_mapped_by_default(tmp_path):
    source = ns.Files(write_many(tmp_path, 2, "u1", SHAPE), region=ns.RandomCrop((100, 30)))
    assert one_pass(source, tmp_path) == ("host+mmap", ["00000.npy", "00001.npy"])


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(ns.Rows, (4000, 64)), (ns.Rows, (16, 40_000)), (ns.Files, SHAPE)],
    ids=["a small file", "long rows", "whole files"],
)
def test_what_a_mapping_would_not_speed_up_is_mapped_only_if_asked(tmp_path, kind, shape):
    source = kind(write_many(tmp_path, 2, "u1", shape))
    assert one_pass(source, tmp_path, shuffle=True) == ("host", [])
    assert one_pass(source, tmp_path, mmap=True)[0] == "host+mmap"


@pytest.mark.parametrize("region", [None, ns.RandomCrop(9), np.s_[[1, 5]]], ids=str)
@pytest.mark.parametrize("kind", [ns.Rows, ns.Files])
def test_nothing_is_mapped_if_that_is_turned_off(tmp_path, kind, region):
    source = kind(write_many(tmp_path, 2, "u1", SHAPE), region=region)
    assert one_pass(source, tmp_path, mmap=False, shuffle=True) == ("host", [])


def test_cold_rows_are_read(disk, monkeypatch):
    evict(path := write(disk / "a.npy", "u1", COLD_SHAPE))
    plans, faults = watch_plans(monkeypatch), resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    one_pass(ns.Rows(path), disk, sampler=range(4095, 1024, -12))
    # Asking whether a page is cached starts to fetch it, so a quick disk can get a few rows mapped.
    assert [plan.ways & BUFFERED for plan in plans] == [BUFFERED]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_majflt - faults < 64


def test_the_choice_follows_the_cache_in_mid_pass(disk, monkeypatch):
    paths = write_many(disk, 2, "u1", COLD_SHAPE)
    stored, plans = np.concatenate([np.load(path) for path in paths]), watch_plans(monkeypatch)
    evict(paths[1])
    warm = np.arange(4095, 1024, -12)
    sampler = np.concatenate((warm, warm + 4096, warm + 4096, warm)).tolist()
    with (
        ns.Engine(device="cpu", threads=1) as engine,
        ns.Reader(
            ns.Rows(paths), batch_size=len(warm), sampler=sampler, prefetch=1, engine=engine
        ) as reader,
    ):
        for batch in reader:
            check_equal(batch, stored[batch.indices])
    assert [bool(plan.ways & BUFFERED) for plan in plans] == [False, True, False, False]


def test_a_piece_that_starts_cached_turns_to_reads_when_it_faults(disk):
    stored = np.load(path := write(disk / "a.npy", "u1", COLD_SHAPE))
    evict(path)
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(17 * 4096)
    indices = np.concatenate((np.arange(16), np.arange(4095, 1024, -12)))
    plan = rows_plan(path, indices, 4096, _table.new_mappings(1))
    assert run_plan(**plan) == ([], len(indices) * 4096, MAPPED | BUFFERED)
    check_equal(plan["outputs"][0], stored[indices].reshape(-1))


def test_the_limit_on_mapped_bytes_is_shared_by_all_readers(tmp_path, monkeypatch):
    paths = write_many(tmp_path, 5, "u1", SHAPE)
    stored = np.concatenate([np.load(path) for path in paths])
    monkeypatch.setattr(_table, "MAPPING_LIMIT", 3 * paths[0].stat().st_size - 1)
    with ns.Reader(ns.Rows(paths), batch_size=4096, shuffle=True, device="cpu") as reader:
        for batch in reader:
            check_equal(batch, stored[batch.indices])
        first = mapped(tmp_path)
        assert len(first) == 2
        assert one_pass(ns.Rows(paths), tmp_path, shuffle=True) == ("host", first)
        assert len(one_pass(ns.Rows(paths), tmp_path, mmap=True)[1]) == 2 + 5
    eventually(lambda: not mapped(tmp_path), "the mappings to go")
    assert len(one_pass(ns.Rows(paths), tmp_path, shuffle=True)[1]) == 2


def test_what_was_mapped_makes_room_at_once_though_it_is_unmapped_aside(tmp_path):
    path = write(tmp_path / "a.npy", "u1", SHAPE)
    os.truncate(path, size := 100 << 20)
    for _ in range(20):
        plan = rows_plan(path, ints(0), 64, native.extension.new_mappings(1, size))
        assert run_plan(**plan)[2] == MAPPED
        del plan
    eventually(lambda: not mapped(tmp_path), "the mappings to go")


def test_a_file_that_only_just_fits_is_mapped_though_two_threads_want_it_at_once(tmp_path):
    path, start = write(tmp_path / "a.npy", "u1", SHAPE), threading.Barrier(2)

    def race(plan):
        start.wait()
        run_plan(**plan)

    for _ in range(2000):
        mappings = native.extension.new_mappings(1, path.stat().st_size)
        plan = rows_plan(path, ints(0), 64, mappings)
        (other := threading.Thread(target=race, args=[plan])).start()
        race(plan)
        other.join()
        assert run_plan(**plan)[2] == MAPPED
        del plan, mappings


@pytest.mark.parametrize("mmap", [None, True])
@pytest.mark.parametrize("finished", [False, True])
def test_a_mapping_lasts_from_pass_to_pass_and_goes_when_the_reader_closes(
    tmp_path, mmap, finished
):
    stored = np.load(path := write(tmp_path / "a.npy", "u1", SHAPE))
    with ns.Engine(device="cpu", mmap=mmap) as engine:
        with ns.Reader(
            ns.Rows(path), batch_size=16, shuffle=True, prefetch=2, engine=engine
        ) as reader:
            for _ in range(2):
                batches = iter(reader)
                batch, *_ = batches if finished else [next(batches)]
                eventually(lambda: mapped(tmp_path) == ["a.npy"], "one mapping")
                batches.close()
        eventually(lambda: not mapped(tmp_path), "the mapping to go")
        check_equal(batch, stored[batch.indices])


@pytest.mark.parametrize("mmap", [None, True])
def test_a_mapped_file_that_was_replaced_is_not_read_again(tmp_path, mmap):
    paths = write_many(tmp_path, 2, "u1", SHAPE)
    with (
        ns.Engine(device="cpu", mmap=mmap) as engine,
        ns.Reader(ns.Rows(paths), batch_size=4096, shuffle=True, engine=engine) as rows,
        ns.Reader(ns.Files(paths, region=np.s_[:9, :9]), batch_size=2, engine=engine) as crops,
    ):
        assert list(rows) + list(crops)
        write(tmp_path / "new", "u1", SHAPE, seed=9).replace(paths[1])
        check_equal(next(iter(crops)), np.stack([np.load(path)[:9, :9] for path in paths]))
        with pytest.raises(ns.FormatError, match="replaced"):
            list(rows)
