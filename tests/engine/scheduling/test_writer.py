"""``Writer``, with ``np.save`` of the same rows as the oracle."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import npystream as ns
from tests.support.harness import eventually, no_blocking_calls
from tests.support.samples import check_equal, noise
from tests.support.saving import OLD, is_alone, on, saved_by_numpy

ROWS = noise("c8", (12, 3))


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "out").write_bytes(OLD)
    return path


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_give_what_numpy_saves(path, run, device, seed):
    rng = np.random.default_rng(seed)
    shape = [(), (0,), (5, 3), (3000,), (40_000,)][seed % 5]
    dtype, length = ["u1", "c8", "u1,f4"][seed % 3], 40
    array, placed = noise(dtype, (length, *shape), seed), seed % 4 > 0
    cuts = np.sort(rng.integers(length + 1, size=6))
    order = np.arange(length)
    if placed:  # runs of rows, in any order, but for the first ones, which are appended
        order[cuts[0] :] = np.roll(order[cuts[0] :], rng.integers(length))
        rng.shuffle(order[cuts[3] :])

    async def main():
        options = {"device": device, "host_memory": [1, "1GiB"][seed % 2]}
        async with ns.Engine(**options) as engine:
            parts = [(on(device, array[some]), some) for some in np.split(order, cuts)]
            with no_blocking_calls():
                async with ns.Writer(path, length=length if placed else None, engine=engine) as out:
                    for k, (rows, some) in enumerate(parts):
                        await out.write(rows, some if placed and k else None)

    run(main)
    assert path.read_bytes() == saved_by_numpy(array)
    assert is_alone(path)


@pytest.mark.parametrize("width", [1, 100_000])
def test_rows_may_be_changed_once_written_and_the_last_for_a_place_stays(path, width):
    rows = np.empty((2, width), "i4")
    with ns.Writer(path, length=3) as writer:
        for k in range(5):
            rows[0], rows[1] = k, -k
            writer.write_sync(rows, [k % 2, 2])
        assert path.read_bytes() == OLD
    assert np.load(path)[:, -1].tolist() == [4, 3, -4]


def test_a_shuffled_pass_is_put_back_in_order(path, engine):
    with ns.Writer(path, length=len(ROWS), engine=engine) as writer:
        for batch in ns.Reader(ROWS, batch_size=5, shuffle=True, engine=engine):
            writer.write_sync(batch, batch.indices)
    check_equal(np.load(path), ROWS)


def test_tasks_and_threads_may_write_at_once(path, run, engine, device):
    array = noise("u1", (64, 300_000))

    async def main():
        async with ns.Writer(path, length=64, engine=engine) as writer:
            with ThreadPoolExecutor(4) as threads:
                calls = threads.map(writer.write_sync, array[32:, None], np.arange(32, 64)[:, None])
                async with anyio.create_task_group() as tasks:
                    for k in range(32):
                        tasks.start_soon(writer.write, on(device, array[k : k + 1]), [k])
                list(calls)

    run(main)
    check_equal(np.load(path), array)


@pytest.mark.parametrize(
    ("rows", "indices", "kind", "words"),
    [
        (ROWS.real, None, ns.MismatchError, "float32.*complex64"),
        (ROWS.astype(">c8"), None, ns.MismatchError, ">c8"),
        (ROWS[0], None, ns.MismatchError, r"rows\[None\]"),
        (ROWS[0, 0], None, ns.MismatchError, "no axis"),
        (ROWS, None, ns.MismatchError, "length is 12"),
        (ROWS[:2], [3], ns.MismatchError, "1 indices for 2 rows"),
        (ROWS[:2], [3, 12], ns.MismatchError, "12 is outside"),
        (ROWS[:2], [3, -1], ns.MismatchError, "-1 is outside"),
        (ROWS[:2], [0.5, 1], TypeError, "integers"),
        (ROWS[:2], [True, False], TypeError, "integers"),
        (ROWS.tolist(), None, TypeError, "np.asarray"),
    ],
)
def test_rows_that_are_refused_change_nothing(path, rows, indices, kind, words):
    with ns.Writer(path, length=12) as writer:
        writer.write_sync(ROWS[:5])
        with pytest.raises(kind, match=words) as caught:
            writer.write_sync(rows, indices)
        writer.write_sync(ROWS[5:])
    assert getattr(caught.value, "path", str(path)) == str(path)
    check_equal(np.load(path), ROWS)


@pytest.mark.parametrize(
    ("length", "writes", "words"),
    [
        (None, [], "no rows were written"),
        (12, [(5, None)], "7 of its 12 rows.*row 5"),
        (12, [(2, None), (3, [11, 2, 2]), (0, [])], "8 of its 12 rows.*row 3"),
    ],
)
async def test_closing_with_rows_never_written_keeps_the_old_file(path, length, writes, words):
    async def attempt():
        async with ns.Writer(path, length=length) as writer:
            for count, indices in writes:
                await writer.write(ROWS[:count], indices)

    with pytest.raises(ns.MismatchError, match=f"out: .*{words}"):
        await attempt()
    assert path.read_bytes() == OLD
    assert is_alone(path)


@pytest.mark.parametrize("length", [None, 0])
def test_an_array_of_no_rows_makes_an_empty_file(path, length):
    with ns.Writer(path, length=length) as writer:
        writer.write_sync(ROWS[:0])
    check_equal(np.load(path), ROWS[:0])


async def test_an_exception_in_the_block_keeps_the_old_file(path):
    with pytest.raises(ZeroDivisionError), ns.Writer(path) as writer:
        writer.write_sync(ROWS), 1 / 0
    assert is_alone(path)
    with pytest.raises(ZeroDivisionError):
        async with ns.Writer(path) as writer:
            await writer.write(ROWS), 1 / 0
    assert is_alone(path)
    assert path.read_bytes() == OLD


def test_a_writer_that_is_dropped_leaves_nothing(path):
    ns.Writer(path).__enter__().write_sync(ROWS)
    gc.collect()
    eventually(lambda: is_alone(path), "the hidden file to go")
    assert path.read_bytes() == OLD


def test_closing_the_engine_gives_up_the_file(path, engine):
    writer = ns.Writer(path, engine=engine).__enter__()
    writer.write_sync(ROWS)
    engine.close()
    assert is_alone(path)
    for attempt in (lambda: writer.write_sync(ROWS), lambda: writer.__exit__(None)):
        with pytest.raises(ns.ClosedError):
            attempt()


def test_misuse_is_explained(path, tmp_path):
    writer = ns.Writer(path)
    with pytest.raises(ns.ClosedError, match="with writer"):
        writer.write_sync(ROWS)
    with writer:
        with pytest.raises(ValueError, match="length="):
            writer.write_sync(ROWS, range(12))
        writer.write_sync(ROWS)
    for attempt in (lambda: writer.write_sync(ROWS), writer.__enter__):
        with pytest.raises(ns.ClosedError):
            attempt()
    with pytest.raises(FileNotFoundError, match="make its folder"):
        ns.Writer(tmp_path / "absent/a.npy").__enter__()
    for options in ({"length": -1}, {"length": 1.5}, {"engine": "cpu"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            ns.Writer(path, **options)
    assert os.listdir(tmp_path) == ["out"]
