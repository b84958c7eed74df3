"""``Engine.load`` and ``ns.load`` give what ``np.load`` does, from every kind of item."""

import asyncio
import enum
import io
import os
import tracemalloc

import aiofiles
import anyio
import numpy as np
import pytest

import npystream as ns
from tests.support import internals
from tests.support.builders import header, npy, npz
from tests.support.samples import raw

GRID = np.arange(6 * 50 * 40, dtype="f4").reshape(6, 50, 40)
RECORDS = np.array([(k, k / 2) for k in range(9)], [("id", ">i2"), ("x", "<f8")])


class Stream:
    """Gives ``data`` in chunks, and notes how far it got."""

    def __init__(self, data, size):
        self.data, self.size, self.sent, self.closed = data, size, 0, False

    async def __aiter__(self):
        try:
            while chunk := self.data[self.sent : self.sent + self.size]:
                self.sent += len(chunk)
                yield chunk
        finally:
            self.closed = True


def check(tensor, array):
    assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype.newbyteorder("="))
    same = raw(tensor.numpy()) == raw(array)
    assert same


async def until(condition):
    with anyio.fail_after(10):
        while not condition():  # noqa: ASYNC110 - nothing signals it
            await anyio.sleep(0.001)


@pytest.mark.parametrize("pack", [npy, lambda a: npz(a=a), lambda a: npz(np.savez_compressed, a=a)])
def test_every_kind_of_item_loads_on_every_loop(run, engine, device, tmp_path, pack):
    data, path = pack(GRID), tmp_path / "item"
    path.write_bytes(data)

    async def main():
        items = [path, str(path), anyio.Path(path), data, bytearray(data), memoryview(data), GRID]
        for item in [*items, Stream(data, 1000)]:
            check(tensor := await engine.load(item), GRID)
            assert tensor.device == device
        async with await anyio.open_file(path, "rb") as file:
            check(await engine.load(file), GRID)
        check(await ns.load(path, device=device), GRID)

    run(main)


async def test_aiofiles_and_upload_files_load_and_are_named_in_errors(engine, tmp_path):
    upload_file = pytest.importorskip("starlette.datastructures").UploadFile
    np.save(tmp_path / "a.npy", GRID)
    async with aiofiles.open(tmp_path / "a.npy", "rb") as file:
        check(await engine.load(file), GRID)
    for data in (npy(GRID), npz(a=GRID)):
        check(await engine.load(upload_file(io.BytesIO(data))), GRID)
    with pytest.raises(ns.FormatError, match=r"^cut\.npy: truncated"):
        await engine.load(upload_file(io.BytesIO(npy(GRID)[:-1]), filename="cut.npy"))


@pytest.mark.parametrize("size", [1, 7, 12, 127, 128, 129])
async def test_chunks_may_have_any_size(engine, size):
    array = GRID[0, :3]
    for data in (npy(array), npy(array) + b"more", npz(a=array), npz(np.savez_compressed, a=array)):
        check(await engine.load(Stream(data, size)), array)


async def test_a_stream_may_reuse_its_buffer_and_send_empty_chunks(engine):
    array = np.arange(400_000)

    async def stream(data):
        buffer = bytearray()
        for at in range(0, len(data), 700_001):
            buffer[:] = data[at : at + 700_001]
            for chunk in (buffer, b"", bytearray()):
                yield chunk

    check(await engine.load(stream(npy(array))), array)


async def test_layouts_and_types_match_numpy(engine, tmp_path):
    wide = np.ones(2, [(f"field{k}", "u1") for k in range(200)])
    arrays = [np.array(2j), np.zeros((0, 3)), GRID.T, GRID[::2, ::-1].astype(">c8"), RECORDS, wide]
    for array in [*arrays, np.array(["a", "bc"]), np.array([1, 2], "M8[s]"), GRID > 5]:
        np.save(tmp_path / "a.npy", array)
        for item in (tmp_path / "a.npy", array, npy(array), Stream(npy(array), 999), npz(a=array)):
            check(await engine.load(item), array)


async def test_an_array_is_loaded_whatever_member_is_named(engine):
    """A service may name one member for all its items, some of which are arrays already."""
    check(await engine.load(GRID, member="x"), GRID)
    check(await engine.load(RECORDS, member="x", field="id", region=np.s_[2:]), RECORDS["id"][2:])
    with pytest.raises(ns.Error, match="archive"):
        await engine.load(npy(GRID), member="x")


@pytest.mark.parametrize("size", [(1 << 20) - 129, (1 << 20) - 128, (1 << 20) - 127, 13_000_001])
async def test_large_items_load_whole(engine, tmp_path, size):
    array = np.random.default_rng(0).integers(0, 256, size, "u1")
    np.save(path := tmp_path / "a.npy", array)
    for item in (path, Stream(npy(array), 300_001), npz(a=array)):
        check(await engine.load(item), array)
    check(await engine.load(path, dtype="i2"), array.astype("i2"))


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (GRID, {"region": np.s_[1:5, ::-3, 7:9]}, GRID[1:5, ::-3, 7:9]),
        (GRID, {"region": np.s_[[4, 0, 4], 2]}, GRID[[4, 0, 4], 2]),
        (GRID, {"region": np.s_[2:2]}, GRID[2:2]),
        (GRID.T, {"region": np.s_[..., 3]}, GRID.T[..., 3]),
        (GRID, {"region": lambda index, shape, rng: np.s_[shape[0] - 1]}, GRID[5]),
        (GRID, {"view": "u4"}, GRID.view("u4")),
        (GRID, {"dtype": "complex128"}, GRID.astype("c16")),
        (RECORDS, {"field": "id", "region": np.s_[2:], "dtype": "f4"}, np.arange(2, 9, dtype="f4")),
    ],
)
async def test_options_match_numpy(engine, tmp_path, array, options, expected):
    np.save(tmp_path / "a.npy", array)
    for item in (tmp_path / "a.npy", array, npy(array), Stream(npy(array), 16_999)):
        check(await engine.load(item, **options), expected)
    for save in (np.savez, np.savez_compressed):
        item = Stream(npz(save, other=GRID[0], a=array), 16_999)
        check(await engine.load(item, member="a", **options), expected)


async def test_codes_become_enum_members(engine):
    color = enum.Enum("Color", ["RED", "BLUE"])
    tensor = await engine.load(npy(np.array([2, 1])), dtype=color)
    assert tensor.tolist() == [color.BLUE, color.RED]


@pytest.mark.parametrize("width", [10, 30_000, 70_000])
async def test_a_region_of_a_stream_does_not_double_its_memory(width):
    array = np.random.default_rng(0).integers(0, 256, (80, 100_000), "u1")
    data, region = npy(array), np.s_[::-7, 5 : 5 + width]
    async with ns.Engine(device="cpu") as engine:
        tracemalloc.start()
        try:
            tensor = await engine.load(Stream(data, 65_537), region=region)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    check(tensor, array[region])
    assert peak < 1.5 * len(data)


@pytest.mark.parametrize(
    ("start", "options", "error", "words"),
    [
        (b"<html>", {}, ns.FormatError, None),
        (b"\1\2\3", {}, ns.FormatError, None),
        (b"\0", {}, ns.FormatError, None),
        (header("f4", (3,)).replace(b"shape", b"shope"), {}, ns.FormatError, "shope"),
        (header("O", (3,)), {}, ns.UnsupportedDTypeError, "pickle"),
        (header("f4", (10**9,)), {}, ns.LimitError, "max_upload"),
        (header("f4", (10**9,), offset=2048), {}, ns.LimitError, "max_upload"),
        (b"\x93NUMPY\2\0\0\0\0\x7f", {}, ns.LimitError, "max_header"),
        (header("c8", (999,)), {"dtype": "f4"}, ns.Error, "complex64"),
        (header("f4", (999,)), {"member": "a"}, ns.Error, "archive"),
        (npz(a=GRID)[:200], {}, ns.LimitError, "max_upload"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_stream_is_refused_at_its_header(run, start, options, error, words):
    stream = Stream(start + bytes(9000), 16)

    async def main():
        async with ns.Engine(device="cpu", max_upload=20_000) as engine:
            with pytest.raises(error, match=words) as caught:
                await engine.load(stream, **options)
            assert stream.sent <= len(start) + 16
            assert stream.closed
            assert engine.stats().host_bytes == 0
            assert str(1 << 62) not in str(caught.value).replace(",", "")

    run(main)


async def test_max_upload_caps_bytes_streams_and_inflation_but_not_paths(device, tmp_path):
    data, bomb = npy(GRID), npz(np.savez_compressed, a=np.zeros(10**6))
    (tmp_path / "bomb").write_bytes(bomb)
    two = npz(first=GRID[0], a=GRID)
    async with ns.Engine(device=device, max_upload=len(data)) as engine:
        for item in (data, Stream(data, 999)):
            check(await engine.load(item), GRID)
        for item in (
            data + b"!",
            Stream(data + b"!", 999),
            bomb,
            Stream(bomb, 99),
            Stream(two, 99),
        ):
            with pytest.raises(ns.LimitError, match="max_upload"):
                await engine.load(item)
        check(await engine.load(tmp_path / "bomb"), np.zeros(10**6))


async def test_an_oversized_buffer_is_refused_before_it_is_copied():
    stream = Stream(memoryview(bytearray(npy(np.zeros(10**6)))), 10**7)
    async with ns.Engine(device="cpu", max_upload=1000) as engine:
        tracemalloc.start()
        try:
            with pytest.raises(ns.LimitError):
                await engine.load(stream)
            assert tracemalloc.get_traced_memory()[1] < 10**6
        finally:
            tracemalloc.stop()


async def test_a_stalled_upload_holds_only_what_it_has_sent(engine):
    sent, stalled = header("u1", (10**9,)) + bytes(1000), asyncio.Event()

    async def stream():
        yield sent
        stalled.set()
        await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.load, stream())
        await stalled.wait()
        assert engine.stats() == internals.EngineStats(host_bytes=len(sent))
        check(await engine.load(npy(GRID)), GRID)
        tasks.cancel_scope.cancel()
    assert engine.stats().host_bytes == 0


async def test_a_bad_request_fails_alone(engine, tmp_path):
    async def broken():
        yield npy(GRID)[:500]
        raise ConnectionResetError

    os.mkfifo(tmp_path / "pipe")
    damaged = bytearray(npz(a=GRID))
    damaged[5000] ^= 1
    cuts = [npy(GRID)[:size] for size in (0, 3, 11, 60, 128, -1)] + [npz(a=GRID)[:-30], damaged]
    bad = [(item, ns.FormatError) for cut in cuts for item in (cut, Stream(cut, 5000))]
    bad += [(tmp_path / "no", FileNotFoundError), (tmp_path, OSError), (broken(), ConnectionError)]
    bad += [(tmp_path / "pipe", (OSError, ns.FormatError)), (npz(a=GRID, b=GRID), ns.Error)]
    bad += [(item, TypeError) for item in (3, io.StringIO(), Stream("text", 2), np.array([None]))]
    loads = [engine.load(x) for k, (item, _) in enumerate(bad) for x in (item, npy(GRID + k))]
    results = await asyncio.gather(*loads, return_exceptions=True)
    for k, (_, error) in enumerate(bad):
        assert isinstance(results[2 * k], error), k
        check(results[2 * k + 1], GRID + k)
    assert engine.stats().host_bytes == engine.stats().device_bytes == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_cancelling_at_any_await_leaks_nothing(run, engine, monkeypatch, streamed):
    internals.await_after_every_chunk(monkeypatch)
    array = np.arange(1_200_000)
    data = header("i8", array.shape, offset=2048) + array.tobytes()

    async def main():
        for turns in range(12):
            stream = Stream(data, 3_000_000)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(engine.load, stream if streamed else data)
                for _ in range(turns):
                    await anyio.sleep(0.0005 * (turns > 6))
                tasks.cancel_scope.cancel()
            assert stream.closed or not stream.sent
            await until(lambda: engine.stats().host_bytes == engine.stats().device_bytes == 0)
            assert engine.stats().queue_depth == 0
        check(await engine.load(data), array)

    run(main)
