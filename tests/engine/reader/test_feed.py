"""A feed turns what is put into batches, and loses nothing."""

import asyncio
import enum
import math
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import npystream as ns
from tests.support.builders import header, npy, npz


def item(value, shape=(2, 3), dtype="f4"):
    return npy(np.full(shape, value, dtype))


async def stream(data):
    for at in range(0, len(data), 50):
        yield data[at : at + 50]


def new_feed(places=1000, max_wait=math.inf):
    return ns.Feed(shape=(2, 3), dtype="f4", capacity=24 * places, max_wait=max_wait)


async def put(feed, *values):
    for value in values:
        await feed.put(item(value), value)


def tags(batch):
    """Return a batch's tags, having checked that each is its sample's value."""
    assert batch.tolist() == [[[tag] * 3] * 2 for tag in batch.tags]
    return list(batch.tags)


async def settle():
    for _ in range(5):
        await anyio.sleep(0.002)


@pytest.mark.parametrize("prefetch", [None, 0])
def test_full_batches_leave_at_once_and_closing_drains_the_rest(run, engine, device, prefetch):
    async def main():
        feed = new_feed()
        batches = aiter(ns.Reader(feed, batch_size=4, engine=engine, prefetch=prefetch))
        await put(feed, *range(6))
        batch = await anext(batches)
        assert (tags(batch), batch.device) == ([0, 1, 2, 3], device)
        assert (batch.indices.tolist(), batch.valid.tolist()) == ([0, 1, 2, 3], [True] * 4)
        with anyio.move_on_after(0.02):
            await anext(batches)
            pytest.fail("a batch left before it was full or due")
        feed.close()
        with pytest.raises(ns.ClosedError):
            await put(feed, 9)
        assert [tags(batch) async for batch in batches] == [[4, 5]]

    run(main)


@pytest.mark.parametrize("max_wait", [0, 0.02])
def test_a_short_batch_leaves_after_max_wait(run, engine, max_wait):
    async def main():
        feed = new_feed(max_wait=max_wait)
        batches = aiter(ns.Reader(feed, batch_size=4, engine=engine))
        for value in range(3):
            began = anyio.current_time()
            await put(feed, value)
            assert tags(await anext(batches)) == [value]
            assert anyio.current_time() - began >= max_wait - 0.002

    run(main)


async def test_closing_ends_a_reader_that_is_waiting(engine):
    feed = new_feed()
    waiting = asyncio.ensure_future(anext(aiter(ns.Reader(feed, engine=engine)), None))
    await settle()
    feed.close()
    assert await waiting is None


async def test_items_of_every_kind_are_cast_and_bad_ones_fail_alone(engine, tmp_path):
    feed = ns.Feed(shape=(2, 3), dtype="i2")
    reader = ns.Reader(feed, batch_size=8, engine=engine)
    (tmp_path / "a").write_bytes(item(0, dtype=">f8"))
    np.savez_compressed(tmp_path / "b.npz", np.full((2, 3), 1))
    good = [tmp_path / "a", tmp_path / "b.npz", stream(item(2)), np.full((3, 2), 3).T, item(4)]
    bad = [item(1, (3, 2)), item(0.5), item(1e6), item(1)[:-1], stream(header("f4", (9,)))]
    errors = [*[ns.MismatchError] * 3, ns.FormatError, ns.MismatchError]
    for tag, error in enumerate(errors):
        await feed.put(good[tag], tag)
        with pytest.raises(error):
            await feed.put(bad[tag], "bad")
    feed.close()
    (batch,) = [batch async for batch in reader]
    assert (tags(batch), batch.dtype) == ([0, 1, 2, 3, 4], np.dtype("i2"))


@pytest.mark.parametrize(
    ("shape", "dtype", "count"),
    [((), "c8", 3), ((0, 2), "f4", 3), ((2,), ">i4", 3), ((700_000,), "f8", 3), ((2,), "U3", 3)],
)
async def test_any_shape_and_type_is_batched(engine, shape, dtype, count):
    feed = ns.Feed(shape=shape, dtype=dtype)
    reader = ns.Reader(feed, batch_size=count + 1, engine=engine)
    arrays = [np.full(shape, k, dtype) for k in range(count)]
    for array in arrays:
        await feed.put(array)
    feed.close()
    (batch,) = [batch async for batch in reader]
    np.testing.assert_array_equal(batch.numpy(), np.stack(arrays), strict=True)


async def test_each_put_chooses_its_member_and_format(engine):
    feed, values = new_feed(), [np.full((2, 3), value, "f4") for value in range(4)]
    reader = ns.Reader(feed, batch_size=8, engine=engine)
    archive, raw = npz(np.savez, a=values[0], b=values[1]), ns.Raw("f4", shape=(2, 3))
    await feed.put(archive, 0, member="a")
    await feed.put(stream(archive), 1, member="b")
    await feed.put(values[2].tobytes(), 2, format=raw)
    await feed.put(stream(values[3].tobytes()), 3, format=raw)
    for options in ({}, {"member": "c"}, {"member": ["a", "b"]}):
        with pytest.raises(ns.MismatchError):
            await feed.put(archive, **options)
    with pytest.raises(TypeError, match="member"):
        await feed.put(archive, member=0)
    feed.close()
    assert [tags(batch) async for batch in reader] == [[0, 1, 2, 3]]


async def test_an_enum_feed_checks_its_codes(engine):
    color = enum.Enum("Color", ["RED", "BLUE"])
    feed = ns.Feed(shape=(2,), dtype=color)
    await feed.put(np.array([2, 1], "u1"))
    await feed.put(np.array([1, 1]))
    with pytest.raises(ns.MismatchError):
        await feed.put(np.array([1, 3]))
    batch = await anext(aiter(ns.Reader(feed, batch_size=2, engine=engine)))
    assert batch.tolist() == [[color.BLUE, color.RED], [color.RED, color.RED]]


def test_a_full_feed_makes_puts_wait_and_a_cancelled_one_adds_nothing(run, engine):
    async def main():
        feed = new_feed(places=2)
        batches = aiter(ns.Reader(feed, batch_size=8, engine=engine))
        await put(feed, 0, 1)
        for late in (item(7), stream(item(7))):
            with anyio.move_on_after(0.02):
                await feed.put(late, 7)
                pytest.fail("the feed took more than its capacity")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(put, feed, 2, 3)
            assert tags(await anext(batches)) == [0, 1]
        assert tags(await anext(batches)) == [2, 3]

    run(main)


async def test_cancelling_a_put_at_any_await_keeps_its_place_free(engine):
    feed, accepted, seen = new_feed(places=1), [], []

    async def consume():
        seen.extend([tag async for b in ns.Reader(feed, engine=engine) for tag in tags(b)])

    consumer = asyncio.create_task(consume())
    for turns in range(40):
        data = item(turns)
        task = asyncio.create_task(feed.put(stream(data) if turns % 2 else data, turns))
        for _ in range(turns // 2):
            await asyncio.sleep(0.0001 * (turns > 20))
        task.cancel()
        await asyncio.wait([task])
        accepted += [] if task.cancelled() else [turns]
    await put(feed, 99)
    feed.close()
    await consumer
    assert seen == [*accepted, 99]


async def test_a_stalled_stream_takes_no_place(engine):
    async def stalled():
        yield item(0)[:-1]
        await anyio.sleep_forever()

    feed = new_feed(places=1)
    batches = aiter(ns.Reader(feed, engine=engine))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(feed.put, stalled())
        await settle()
        await put(feed, 1)
        assert tags(await anext(batches)) == [1]
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("closed", ["feed", "reader", "engine"])
async def test_closing_fails_the_puts_that_wait(engine, closed):
    feed = new_feed(places=1)
    async with ns.Reader(feed, engine=engine) as reader:
        batches = aiter(reader)
        await put(feed, 0)
        waiting = asyncio.create_task(put(feed, 1))
        await settle()
        {"feed": feed, "reader": reader, "engine": engine}[closed].close()
        with pytest.raises(ns.ClosedError), anyio.fail_after(5):
            await waiting
        batches.close()


async def test_nothing_is_lost_on_break(engine):
    feed, seen = new_feed(), []
    reader = ns.Reader(feed, batch_size=3, engine=engine)
    await put(feed, *range(20))
    feed.close()
    for _ in range(7):
        async for batch in reader:
            seen += tags(batch)
            await settle()
            break
    assert seen == list(range(20))
    assert [batch async for batch in reader] == []


def test_threads_put_while_a_plain_loop_reads(run, engine):
    feed = new_feed(places=5, max_wait=0.001)
    reader = ns.Reader(feed, batch_size=4, engine=engine)
    with ThreadPoolExecutor(5) as pool:
        consumer = pool.submit(lambda: [tag for batch in reader for tag in tags(batch)])
        try:
            list(pool.map(lambda k: run(put, feed, *range(k, 120, 4)), range(4)))
        finally:
            feed.close()
    seen = consumer.result()
    for k in range(4):
        assert [tag for tag in seen if tag % 4 == k] == list(range(k, 120, 4))


def test_a_feed_has_no_order_length_or_state():
    for option in ({"shuffle": True}, {"shard": (0, 1)}, {"last": "pad"}, {"on_error": "mask"}):
        with pytest.raises(ValueError, match="feed"):
            ns.Reader(new_feed(), device="cpu", **option)
    for ask in (len, ns.Reader.state_dict):
        with pytest.raises(TypeError, match="feed"):
            ask(ns.Reader(new_feed(), device="cpu"))


@pytest.mark.parametrize(
    "option",
    [{"shape": 3}, {"shape": (-1,)}, {"max_wait": -1}, {"max_wait": math.nan}, {"capacity": "x"}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        ns.Feed(**{"shape": (2,), "dtype": "f4"} | option)


@pytest.mark.parametrize("dtype", [None, "U", object, "no such type"])
def test_a_type_without_a_size_is_refused(dtype):
    with pytest.raises((ns.InvalidDTypeError, ns.UnsupportedDTypeError)):
        ns.Feed(shape=(2,), dtype=dtype)
