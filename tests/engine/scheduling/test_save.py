"""``save``, ``encode`` and ``to_host``, with ``np.load`` and ``np.save`` as the oracles."""

import enum
import errno
import io
import os
import zipfile
from contextlib import chdir

import anyio
import ml_dtypes
import numpy as np
import pytest

import npystream as ns
from tests.support.harness import no_blocking_calls
from tests.support.samples import check_equal, noise, raw
from tests.support.saving import OLD, Sink, is_alone, joined, on, saved_by_numpy

TYPES = [
    *"? i1 u2 i4 u8 f2 f4 f8 g c8 c16 G M8[ns] m8[3s] S5 U3 V7 u1,c8".split(),
    np.dtype([("a", "u1"), ("b", "f8", (2, 3)), ("c", [("d", "i2"), ("e", "U1")])], align=True),
    np.dtype([(("title", "é"), "i2")]),
]
LARGE = noise("u2", (37, 41, 113))
"""Several pieces, under the least budget."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small(device):
    with ns.Engine(device=device, threads=2, host_memory=1) as engine:
        yield engine


@pytest.mark.parametrize("dtype", TYPES, ids=str)
async def test_every_type_is_saved_as_numpy_saves_it(path, engine, device, dtype):
    for shape in ((), (0, 2), (3, 5)):
        data = on(device, noise(dtype, shape))
        array = data if device == "cpu" else data.numpy()
        await engine.save(path, data)
        assert path.read_bytes() == saved_by_numpy(array) == await joined(ns.encode(data))
        if device != "cpu":
            check_equal(await data.to_host(), array)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize(
    "dtype",
    [">c8", ">i2,<f4", [("名", "i2")], [(f"field{k}", "u1") for k in range(4000)], []],
    ids=["big-endian", "mixed", "version 3", "version 2", "no size"],
)
async def test_odd_types_are_saved_as_numpy_saves_them(dtype):
    array = noise(dtype, (2,))
    assert await joined(ns.encode(array)) == saved_by_numpy(array)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
async def test_types_that_numpy_cannot_name_are_saved_as_bytes(path, engine, device, name):
    array = np.arange(6).astype(getattr(ml_dtypes, name))
    await engine.save(path, on(device, array))
    assert np.load(path).view(array.dtype).tolist() == list(range(6))
    assert (await engine.load(path, view=name)).tolist() == list(range(6))


async def test_an_enum_is_saved_as_its_storage_and_a_batch_as_one_array(path, engine, device):
    members = list(enum.IntEnum("Kind", "a b"))
    await engine.save(path, ns.Batch([members, members[::-1]], device=device))
    assert np.load(path).tolist() == [[1, 2], [2, 1]]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a.T,
        lambda a: a[::-1, 3:, ::2],
        lambda a: a[:2].reshape(2, -1).repeat(20, 1)[:, ::-1],
        lambda a: np.broadcast_to(a[0], a.shape),
        lambda a: a.reshape(-1)[:160_000].view("V80000")[::-1],
    ],
)
async def test_any_strides_are_saved_in_pieces(path, small, view):
    await small.save(path, array := view(LARGE))
    check_equal(np.load(path), array)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[::-1, 3:, ::2]])
@pytest.mark.parametrize("of", ["cpu", "cuda:0"])
async def test_a_cupy_array_is_saved_by_an_engine_of_either_device(path, cupy, of, view):
    with ns.Engine(device=of, host_memory=1) as engine:
        await engine.save(path, view(ns.Tensor(LARGE, device="cuda:0").data))
    check_equal(np.load(path), view(LARGE))


async def test_a_dlpack_array_and_a_scalar_are_saved(path, device):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    await ns.save(path, {"x": Foreign(ns.Tensor(LARGE, device=device)), "n": np.int8(3)})
    with np.load(path) as found:
        check_equal(found["x"], LARGE)
        assert found["n"] == 3


@pytest.mark.parametrize("compress", [False, True])
def test_a_dict_is_an_archive_by_every_way(path, run, small, device, compress):
    arrays = {"x": LARGE & 3, "a/é": noise("c8", ()), "empty": np.ones((0, 3)), "": np.arange(3)}
    data, sink = {name: on(device, array) for name, array in arrays.items()}, Sink(most=50_000)

    async def main():
        with no_blocking_calls():
            await small.save(path, data, compress=compress)
            await small.save(sink, data, compress=compress)
            encoded = await joined(ns.encode(data, compress=compress))
        return encoded, await small.load_all(encoded)

    encoded, ours = run(main)
    assert path.read_bytes() == sink.file.getvalue() == encoded
    assert (len(encoded) < LARGE.nbytes / 2) == compress
    with np.load(path) as theirs, zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert list(theirs) == list(ours) == list(arrays)
        for name, array in arrays.items():
            check_equal(theirs[name], array)
            check_equal(ours[name], array)
    check_equal(ns.Rows(path, member="x")[36], arrays["x"][36])


async def test_an_empty_dict_is_an_empty_archive(path):
    await ns.save(path, {})
    with np.load(path) as found:
        assert not list(found)


def test_an_async_file_is_written_and_left_open(path, run, engine, device):
    async def main():
        async with await anyio.open_file(path, "wb") as file:
            await engine.save(file, on(device, LARGE))
            await file.write(b"more")

    run(main)
    assert path.read_bytes() == saved_by_numpy(LARGE) + b"more"


def test_many_saves_at_once_all_arrive(tmp_path, run, engine, device):
    async def main():
        async with anyio.create_task_group() as tasks:
            for k in range(300):
                tasks.start_soon(engine.save, tmp_path / str(k), on(device, np.full(5, k)))

    run(main)
    assert len(os.listdir(tmp_path)) == 300
    assert [np.load(tmp_path / str(k))[4] for k in range(300)] == list(range(300))


def test_to_host_gives_the_values_without_blocking(run, engine, device):
    async def main():
        tensor, batch = await engine.load(LARGE), ns.Batch(LARGE, device=device)
        with no_blocking_calls():
            return await tensor.to_host(), await batch.to_host(), await batch[3].to_host()

    for found, wanted in zip(run(main), (LARGE, LARGE, LARGE[3]), strict=True):
        assert type(found) is np.ndarray
        assert (found.shape, raw(found)) == (wanted.shape, raw(wanted))


async def test_to_host_outlasts_the_engine_that_read_the_array(device):
    async with ns.Engine(device=device) as engine:
        tensor = await engine.load(LARGE)
    check_equal(await tensor.to_host(), LARGE)


async def test_chunks_are_short_and_a_cancelled_wait_loses_none(device):
    array = noise("u1", (3 << 20,))
    chunks, found = ns.encode(on(device, array)), []
    while sum(map(len, found)) < array.nbytes:
        with anyio.move_on_after(0):
            found.append(await anext(chunks))
        if sum(map(len, found)) < array.nbytes:
            found.append(await anext(chunks))
    assert b"".join(found) == saved_by_numpy(array)
    assert {type(chunk) for chunk in found} == {bytes}
    assert max(map(len, found)) < 1.01 * 2**20
    assert [chunk async for chunk in chunks] == []


async def test_a_link_is_followed_and_a_files_mode_is_kept(path, tmp_path):
    path.write_bytes(OLD)
    path.chmod(0o660)
    (link := tmp_path / "link").symlink_to("out")
    with chdir(tmp_path):
        await ns.save("link", LARGE)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o660
    check_equal(np.load(path), LARGE)


async def test_a_url_is_not_taken_for_a_folder_to_make(tmp_path):
    with chdir(tmp_path), pytest.raises(FileNotFoundError, match=r"URL.*npystream\.encode"):
        await ns.save("s3://bucket/a.npy", LARGE)


async def test_the_longest_name_can_be_saved_to(tmp_path):
    await ns.save(path := tmp_path / ("x" * 255), LARGE)
    assert is_alone(path)


@pytest.mark.parametrize(
    ("name", "code", "remedy"),
    [
        ("absent/a.npy", errno.ENOENT, "make its folder"),
        ("~/a.npy", errno.ENOENT, "expanduser"),
        ("pipe/a.npy", errno.ENOTDIR, "is a file"),
        pytest.param("x" * 256, errno.ENAMETOOLONG, "shorter", id="long"),
        ("folder", errno.EISDIR, "path of a file"),
        ("folder/", errno.EISDIR, "path of a file"),
        ("pipe", errno.ESPIPE, "async file"),
    ],
)
async def test_a_path_that_cannot_be_a_file_is_named(tmp_path, name, code, remedy):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=remedy) as caught:
        await ns.save(f"{tmp_path}/{name}", LARGE)
    assert (caught.value.errno, caught.value.filename) == (code, f"{tmp_path}/{name}")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "pipe"]


@pytest.mark.parametrize(
    ("data", "options", "kind", "words"),
    [
        ([1, 2], {}, TypeError, "np.asarray"),
        ({"a": {"b": LARGE}}, {}, TypeError, r"data\['a'\]"),
        ({1: LARGE}, {}, TypeError, "strings"),
        ({"a\0b": LARGE}, {}, ValueError, "cannot name"),
        ({"a": np.array([None])}, {}, ns.UnsupportedDTypeError, r"data\['a'\].*fixed size"),
        (np.zeros(1, "i2,f4")[["f1", "f0"]], {}, ns.UnsupportedDTypeError, "repack_fields"),
        (np.ma.array([1], mask=True), {}, ns.MismatchError, "filled"),
        (LARGE, {"compress": True}, ValueError, "needs a dict"),
        ({"a": LARGE}, {"compress": "yes"}, TypeError, "compress"),
    ],
)
async def test_what_cannot_be_saved_is_refused_at_once(path, data, options, kind, words):
    with pytest.raises(kind, match=words):
        await ns.save(path, data, **options)
    with pytest.raises(kind, match=words):
        ns.encode(data, **options)
    assert not os.listdir(path.parent)


async def test_a_ragged_batch_and_an_ordinary_file_are_refused(path, device):
    ragged = ns.Batch([[1], [2, 3]], device=device)
    for attempt in (ragged.to_host, lambda: ns.save(path, ragged)):
        with pytest.raises(ns.MismatchError):
            await attempt()
    with pytest.raises(TypeError, match="encode"):
        await ns.save(io.BytesIO(), LARGE)


@pytest.mark.parametrize("position", [0, None])
async def test_a_bytesio_is_an_item_whether_or_not_it_was_rewound(engine, position):
    np.save(file := io.BytesIO(), LARGE)
    file.seek(file.tell() if position is None else position)
    check_equal(await engine.load(file), LARGE)
    file.seek(0, os.SEEK_END)
    start = file.tell()
    np.save(file, np.arange(3))
    file.seek(start)
    check_equal(await engine.load(file), np.arange(3))


async def test_a_loads_shape_is_checked_at_the_header(path, engine):
    async def header_only():
        yield saved_by_numpy(LARGE)[:128]
        pytest.fail("the data was asked for")

    path.write_bytes(saved_by_numpy(LARGE))
    for _ in range(3):  # so that it is guessed too
        check_equal(await engine.load(path, shape=(None, 41, 113)), LARGE)
    check_equal(await ns.load(path, region=0, shape=[41, None], device="cpu"), LARGE[0])
    for item in (path, header_only(), LARGE):
        with pytest.raises(ns.MismatchError, match=r"\(37, 41, 113\), expected \(None, 41\)"):
            await engine.load(item, shape=(None, 41))
    for shape in (3, (1.5,), (-1,)):
        with pytest.raises((TypeError, ValueError), match="shape"):
            await engine.load(path, shape=shape)
