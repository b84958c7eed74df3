"""Rows of deflated members come from a cache that keeps to its limit, whatever the workers."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npystream as ns
from npystream.io.reading._row_cache import Need, RowCache
from tests.support import internals
from tests.support.builders import npy
from tests.support.counting import KIB, spy
from tests.support.harness import PATIENCE, Gate
from tests.support.selections import check_epoch, save


def cache_of(limit):
    stored = internals.open_bytes(npy(np.zeros(limit, "u1")))[1].stored
    cache = RowCache([[Need(stored, 100, "a.npy")]], room=limit, in_order=True)
    assert cache.limit == limit
    return cache


class Arrays:
    """Counts the bytes of the arrays that are alive."""

    def __init__(self):
        self.most, self._alive, self._lock = 0, [], threading.Lock()

    def note(self, array):
        with self._lock:
            self._alive = [pair for pair in self._alive if pair[0]() is not None]
            self._alive.append((weakref.ref(array), array.nbytes))
            self.most = max(self.most, sum(nbytes for _, nbytes in self._alive))
        return array


def test_racing_workers_get_their_own_bytes_within_the_limit():
    cache, arrays = cache_of(100), Arrays()

    def work(seed):
        for key in np.random.default_rng(seed).integers(1, 11, 150).tolist():

            def decode(key=key):
                if key == 3:
                    raise ns.FormatError("damaged")
                if key == 4:
                    raise OSError("lost")
                return arrays.note(np.full(10 * key, key, "u1"))

            found = []
            try:
                cache.use(key, 10 * key, decode, found.extend)
            except (ns.FormatError, OSError):
                assert key in (3, 4)
            else:
                assert found == [key] * 10 * key

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert arrays.most == 100


@pytest.mark.parametrize("ending", ["copies", "fails", "is cleared"])
def test_a_worker_waits_for_room_until_the_one_before_it(ending):
    cache, gate, order = cache_of(100), Gate(), []

    def first():
        gate.wait()
        order.append("first")
        if ending == "fails":
            raise OSError("lost")
        return np.zeros(60, "u1")

    def second():
        order.append("second")
        return np.zeros(60, "u1")

    with ThreadPoolExecutor(2) as pool:
        pool.submit(cache.use, 1, 60, first, len)
        gate.await_arrival()
        waiting = pool.submit(cache.use, 2, 60, second, len)
        with pytest.raises(TimeoutError):
            waiting.result(0.02)
        if ending == "is cleared":
            cache.clear()
        gate.open()
        waiting.result(PATIENCE)
    assert order == ["first", "second"]


def test_a_passing_failure_is_tried_again_but_damage_is_not():
    cache, errors = cache_of(100), [ns.FormatError("damaged"), OSError("lost")]

    def decode():
        raise errors.pop()

    for expected in (OSError, ns.FormatError, ns.FormatError):
        with pytest.raises(expected):
            cache.use(1, 60, decode, len)


@pytest.fixture
def members(tmp_path):
    """Twelve archives of 256 KiB each, and all their rows."""
    rows = np.arange(12 * 64, dtype="u4").repeat(1024).reshape(12, 64, 1024)
    paths = [save(tmp_path / f"{k:02}.npz", part, "deflated") for k, part in enumerate(rows)]
    return paths, rows.reshape(-1, 1024)


@pytest.mark.parametrize("fitting", [1, 2])
def test_many_workers_hold_no_more_than_half_of_the_budget(members, device, monkeypatch, fitting):
    (paths, rows), arrays, decode = members, Arrays(), getattr(*internals.WHOLE_DECODING)
    monkeypatch.setattr(*internals.WHOLE_DECODING, lambda *args: arrays.note(decode(*args)))
    source = ns.Rows(paths, member="x", region=np.s_[:2])
    with ns.Engine(device=device, threads=8, host_memory=(fitting * 512 + 100) * KIB) as engine:
        with ns.Reader(source, engine=engine, batch_size=16) as reader:
            for _ in range(2):
                check_epoch(reader, rows[:, :2])
        assert engine.stats().host_bytes == 0
    assert arrays.most == fitting * 256 * KIB


def test_the_cache_is_on_the_ledger_and_each_member_is_inflated_once(members, monkeypatch):
    (paths, rows), decoded = members, spy(monkeypatch, internals.WHOLE_DECODING)
    with ns.Engine(device="cpu", threads=8) as engine:
        reader = ns.Reader(ns.Rows(paths, member="x"), engine=engine, batch_size=16, shuffle=True)
        check_epoch(reader, rows)
        check_epoch(reader, rows)
        next(running := iter(reader))
        assert engine.stats().host_bytes >= rows.nbytes
        del running
    assert len(decoded) == len(paths)
