"""A feed pads or keeps items of differing shapes as ``Files`` does, within its capacity."""

import asyncio
import enum
import math
import random

import numpy as np
import pytest

import npystream as ns
from tests.support import internals
from tests.support.builders import header, npy


async def stream(data):
    for at in range(0, len(data), 100):
        await asyncio.sleep(0)
        yield data[at : at + 100]


def new_feed(capacity="1MiB", **options):
    usual = {"shape": (None,), "dtype": "u1", "ragged": "pad", "max_wait": math.inf}
    return ns.Feed(capacity=capacity, **usual | options)


async def put(feed, *lengths):
    for length in lengths:
        await feed.put(np.ones(length, "u1"), length)


async def drained(feed, reader):
    feed.close()
    return [batch async for batch in reader]


async def waiting(feed, length):
    """Start a put, and return its task once it waits for a place."""
    before, task = len(feed._queue._waiting[1]), asyncio.create_task(put(feed, length))
    while len(feed._queue._waiting[1]) == before:
        assert not task.done()
        await asyncio.sleep(0.001)
    return task


@pytest.mark.parametrize(
    "options",
    [
        {"ragged": "pad", "shape": (None, 4), "fill": -1},
        {"ragged": "pad", "shape": (None, None)},
        {"ragged": "pad", "shape": (6, 4), "fill": 7},
        {"ragged": "keep", "shape": (None, None)},
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "c16", "i2"])
async def test_batches_are_those_of_files(engine, device, tmp_path, options, dtype):
    rng, feed = np.random.default_rng(0), ns.Feed(dtype=dtype, max_wait=math.inf, **options)
    reader = ns.Reader(feed, batch_size=4, engine=engine)
    for k in range(14):
        array = rng.integers(1, 99, rng.integers(0, (7, 5))).astype(">i4")
        np.save(path := tmp_path / f"{k:02}.npy", array)
        await feed.put([path, array, npy(array), stream(npy(array))][k % 4], k)
    batches = await drained(feed, reader)
    files = ns.Reader(ns.Files(tmp_path, dtype=dtype, **options), batch_size=4, engine=engine)
    for batch, expected in zip(batches, [batch async for batch in files], strict=True):
        assert (batch.shape, batch.shapes) == (expected.shape, expected.shapes)
        assert (batch.dtype, batch.device) == (expected.dtype, device)
        assert (batch.tolist(), batch.tags) == (expected.tolist(), expected.indices.tolist())


@pytest.mark.parametrize(
    ("shape", "dtype", "fill", "items", "expected"),
    [
        ((None,), "U2", "-", [["a"], ["bc", "d"]], [["a", "-"], ["bc", "d"]]),
        ((None,), "u1", 3, [[], []], [[], []]),
        ((), "u1", 3, [1, 2], [1, 2]),
    ],
)
async def test_any_shape_and_type_is_padded(engine, shape, dtype, fill, items, expected):
    feed = new_feed(shape=shape, dtype=dtype, fill=fill)
    reader = ns.Reader(feed, batch_size=2, engine=engine)
    for item in items:
        await feed.put(np.array(item, dtype))
    assert [batch.tolist() for batch in await drained(feed, reader)] == [expected]


async def test_a_batch_of_several_pieces_is_padded(engine):
    feed, lengths = new_feed("64MiB", fill=2), [5, 9 << 20, 0, 1 << 20]
    reader = ns.Reader(feed, batch_size=4, engine=engine)
    await put(feed, *lengths)
    (batch,) = await drained(feed, reader)
    for row, length in zip(batch.numpy(), lengths, strict=True):
        assert (row[:length] == 1).all()
        assert (row[length:] == 2).all()


@pytest.mark.parametrize(
    ("ragged", "expected"), [("pad", [[2, 0, 0], [2, 2, 2]]), ("keep", [[2], [2, 2, 2]])]
)
async def test_a_transform_keeps_tags_and_shapes(engine, ragged, expected):
    def double(batch, rng):
        for sample in batch:
            sample.data[...] *= 2
        return batch

    feed = new_feed(ragged=ragged)
    reader = ns.Reader(feed, batch_size=2, transform=double, engine=engine)
    await put(feed, 1, 3)
    (batch,) = await drained(feed, reader)
    assert (batch.tolist(), batch.tags, batch.shapes) == (expected, [1, 3], [(1,), (3,)])


async def test_a_large_item_leaves_alone_rather_than_pad_the_others_past_capacity(engine):
    feed = new_feed(1000)
    reader = ns.Reader(feed, batch_size=8, engine=engine)
    await put(feed, 1, 2, 600, 3, 4, 300, 5)
    batches = await drained(feed, reader)
    assert [batch.tags for batch in batches] == [[1, 2], [600], [3, 4, 300], [5]]


async def test_padding_stays_within_half_of_the_engines_budget(device):
    async with ns.Engine(device=device, host_memory="1MiB") as engine:
        feed = new_feed("1GiB")
        reader = ns.Reader(feed, batch_size=8, engine=engine)
        await put(feed, 1, 200_000, 2, 3, 3_000_000, 4)
        batches = await drained(feed, reader)
    assert [batch.tags for batch in batches] == [[1, 200_000], [2, 3], [3_000_000], [4]]


@pytest.mark.parametrize("ragged", ["pad", "keep"])
async def test_empty_items_with_long_axes_do_not_fail_a_batch(engine, ragged):
    feed = new_feed(shape=(None, None), ragged=ragged)
    reader = ns.Reader(feed, batch_size=8, engine=engine)
    shapes = [(0, 2**62), (0, 2**62), (2**62, 0), (2, 2)]
    for shape in shapes:
        await feed.put(np.ones(shape, "u1"))
    assert [shape for batch in await drained(feed, reader) for shape in batch.shapes] == shapes


async def test_an_item_that_pads_past_max_upload_is_refused(engine):
    feed = new_feed(shape=(None, 80))
    ns.Reader(feed, engine=engine)
    with pytest.raises(ns.LimitError, match=r"padded to .* max_upload"):
        await feed.put(header("u1", (2**40, 0)))


@pytest.mark.parametrize(
    ("ragged", "dtype", "last"), [("pad", "f8", None), ("keep", "f8", None), ("pad", "u1", 80)]
)
async def test_an_empty_item_that_no_batch_can_hold_fails_its_own_put(ragged, dtype, last):
    feed = new_feed(shape=(None, None, last), dtype=dtype, ragged=ragged)
    with pytest.raises(ns.LimitError, match="NumPy cannot hold"):
        await feed.put(header("u1", (0, 2**62, 1)))


@pytest.mark.parametrize("options", [{}, {"shape": (100,), "ragged": "error"}])
async def test_later_arrays_do_not_starve_a_stream(engine, options, monkeypatch):
    internals.set_stream_turn(monkeypatch, 3600)
    feed = new_feed(100, **options)
    reader = ns.Reader(feed, engine=engine)
    await put(feed, 100)
    tasks = [asyncio.create_task(feed.put(stream(npy(np.ones(100, "u1"))), "stream"))]
    await asyncio.sleep(0)
    tasks += [await waiting(feed, 100) for _ in range(3)]
    batches = aiter(reader)
    assert [(await anext(batches)).tags for _ in range(5)][:2] == [[100], ["stream"]]
    await asyncio.gather(*tasks)


async def test_capacity_counts_bytes_and_a_large_item_is_not_overtaken(engine):
    feed = new_feed(100, ragged="keep")
    reader = ns.Reader(feed, batch_size=8, engine=engine)
    await put(feed, 50, 30, 10)
    tasks = [await waiting(feed, length) for length in (5000, 1)]
    batches = aiter(reader)
    assert [(await anext(batches)).tags for _ in range(2)] == [[50, 30, 10], [5000]]
    await asyncio.gather(*tasks)
    assert [batch.tags for batch in await drained(feed, batches)] == [[1]]
    assert internals.free_places(feed) == 100


async def test_cancelling_a_large_item_lets_those_behind_it_in():
    feed = new_feed(100)
    await put(feed, 50)
    large, small = [await waiting(feed, length) for length in (70, 20)]
    large.cancel()
    await small
    assert internals.free_places(feed) == 30


def test_a_batch_that_cannot_grow_leaves_at_once(run, engine):
    async def main():
        feed = new_feed(100)
        batches = aiter(ns.Reader(feed, batch_size=8, engine=engine))
        await put(feed, 1, 60)
        assert (await anext(batches)).tags == [1]
        await put(feed, 40)
        assert (await anext(batches)).tags == [60]

    run(main)


async def test_nothing_is_lost_on_break(engine):
    feed, seen = new_feed(), []
    reader = ns.Reader(feed, batch_size=3, engine=engine)
    await put(feed, *range(12))
    feed.close()
    for _ in range(4):
        async for batch in reader:
            seen += batch.numpy().sum(axis=1).tolist()
            break
    assert seen == list(range(12))


@pytest.mark.parametrize("ragged", ["pad", "keep"])
@pytest.mark.parametrize("seed", range(3))
async def test_random_puts_and_cancellations_lose_no_item_or_byte(engine, ragged, seed):
    rng, feed, taken = random.Random(seed), new_feed(1000, ragged=ragged), []
    reader = ns.Reader(feed, batch_size=4, engine=engine)
    lengths = [rng.choice([0, 1, 30, 200, 700, 1500]) for _ in range(80)]

    async def take():
        async for batch in reader:
            assert len(batch) == 1 or batch.nbytes <= 1000
            assert batch.shapes == [(lengths[k],) for k in batch.tags]
            assert [s.numpy().sum() for s in batch] == [k * lengths[k] for k in batch.tags]
            taken.extend(batch.tags)

    taking, tasks = asyncio.create_task(take()), []
    for k, length in enumerate(lengths):
        item = rng.choice([bytes, stream])(npy(np.full(length, k, "u1")))
        tasks.append(asyncio.create_task(feed.put(item, k)))
    for task in rng.sample(tasks, 30):
        await asyncio.sleep(rng.choice([0, 0, 0.001]))
        task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    feed.close()
    await taking
    assert all(o is None or isinstance(o, asyncio.CancelledError) for o in outcomes)
    assert sorted(taken) == [k for k, outcome in enumerate(outcomes) if outcome is None]
    assert internals.free_places(feed) == 1000


@pytest.mark.parametrize(
    ("ragged", "shape"), [("pad", (2, 5)), ("pad", (4,)), ("keep", (2, 3)), ("keep", (1, 4, 1))]
)
async def test_an_item_that_does_not_fit_is_refused_at_its_header(ragged, shape):
    feed = new_feed(shape=(None, 4), ragged=ragged)
    with pytest.raises(ns.MismatchError, match=r"takes \(None, 4\)"):
        await feed.put(stream(header("u1", shape)))


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"ragged": "error"}, ValueError, 'pass ragged="pad" or "keep"'),
        ({"ragged": "keep", "shape": (3,)}, ValueError, "put None for each axis"),
        ({"ragged": True}, (TypeError, ValueError), "ragged"),
        ({"shape": None}, TypeError, "shape"),
        ({"fill": [0]}, TypeError, "fill must be one value"),
        ({"fill": -1}, ns.MismatchError, "fill=-1"),
        ({"dtype": enum.Enum("Color", "RED BLUE")}, ns.MismatchError, "fill=0"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, error, phrase):
    with pytest.raises(error, match=phrase):
        new_feed(**options)
