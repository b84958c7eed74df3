"""Zarr stores under every option of a source, from a folder and from a server."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import npystream as ns
from tests.support.object_server import serve
from tests.support.passes import batches_of, values_of, watched
from tests.support.samples import check_equal
from tests.support.zarr_stores import LAYOUTS, publish, ramp, save

server = pytest.fixture(serve, name="server")
HEIGHTS = [7, 0, 9, 4]
ARRAYS = [ramp((height, 6), start=100 * k) for k, height in enumerate(HEIGHTS)]
ROWS = np.concatenate(ARRAYS)
STORES = [("v2", (3, 4)), ("v3", (3, 4)), ("sharded", (2, 4)), ("v3", (4, 6))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Groups of ``x`` and ``y``, its negative, and beside each an array of ``x`` halved."""
    folder = tmp_path_factory.mktemp("stores")
    for k, (x, (layout, chunks)) in enumerate(zip(ARRAYS, STORES, strict=True)):
        save(folder / f"{k}/g.zarr", x, chunks, member="x", **LAYOUTS[layout])
        save(folder / f"{k}/g.zarr", -x, (5, 6), member="y", order="F", **LAYOUTS[layout])
        save(folder / f"{k}/half.zarr", (x / 2).astype(">f4"), (8, 6))
    return folder


@pytest.fixture(
    params=[
        ("local", "cpu"),
        ("remote", "cpu"),
        pytest.param(("local", "gpu"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def setting(request):
    return request.param


@pytest.fixture
def device(request, setting):
    return "cpu" if setting[1] == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def at(request, setting, folder):
    """``at(name)`` is that place in the folder, or in its copy on a server."""
    if setting[0] == "local":
        return lambda name: f"{folder}/{name}"
    publish(server := request.getfixturevalue("server"), folder, "d")
    return lambda name: server.s3(f"d/{name}")


@pytest.fixture
def rows(at):
    return ns.Rows(at("*/g.zarr"), member="x")


@pytest.fixture
def files(at):
    return ns.Files(at("[023]/g.zarr"), member="x")


def test_rows_and_windows_run_on_across_stores(rows, engine):
    check_equal(values_of(rows, engine), ROWS)
    windows = rows.replace(rows=np.s_[1:], window=3, stride=2, region=np.s_[:, ::2])
    wanted = [a[at : at + 3, ::2] for a in ARRAYS for at in range(1, len(a) - 2, 2)]
    check_equal(values_of(windows, engine), np.stack(wanted))
    sparse = np.concatenate([array[::4] for array in ARRAYS])
    check_equal(values_of(rows.replace(rows=np.s_[::4]), engine), sparse)


def test_regions_views_and_casts_apply(files, engine):
    tops = np.stack([array[:4] for array in ARRAYS if len(array)])
    part = files.replace(region=np.s_[1:4, [5, 0]], dtype="f8")
    check_equal(values_of(part, engine), tops[:, 1:, [5, 0]].astype("f8"))
    drawn = files.replace(region=lambda index, shape, rng: index + 1, view="u2")
    check_equal(values_of(drawn, engine), tops[[0, 1, 2], [1, 2, 3]].view("u2"))
    box = files.replace(region=ns.Box((-1, 3), (4, 5)), fill=-1)
    wanted = np.pad(tops[:, :3, 3:], [(0, 0), (1, 0), (0, 2)], constant_values=-1)
    check_equal(values_of(box, engine), wanted)


def test_a_random_crop_is_the_same_in_both_members(files, engine):
    x = files.replace(region=ns.RandomCrop((3, 2)))
    with ns.Reader((x, x.replace(member="y")), batch_size=3, engine=engine) as reader:
        ((ours, partner),) = reader
    corners = zip((0, 2, 3), (box.start for box in ours.regions), strict=True)
    wanted = np.stack([ARRAYS[k][row : row + 3, at : at + 2] for k, (row, at) in corners])
    check_equal(ours, wanted)
    check_equal(partner, -wanted)


def test_ragged_stores_are_refused_kept_or_padded(at, engine):
    source = ns.Files(at("*/g.zarr"), member="x")
    with pytest.raises(ns.MismatchError, match=r"1/g\.zarr"):
        values_of(source, engine)
    with ns.Reader(source.replace(ragged="keep"), batch_size=4, engine=engine) as reader:
        for tensor, array in zip(next(iter(reader)), ARRAYS, strict=True):
            check_equal(tensor, array)
    wanted = [np.pad(a, [(0, 9 - len(a)), (0, 0)], constant_values=-1) for a in ARRAYS]
    check_equal(values_of(source.replace(ragged="pad", fill=-1), engine), np.stack(wanted))


def test_members_and_sibling_stores_pair(rows, engine):
    sources = {
        "x": rows,
        "y": rows.replace(member="y"),
        "half": rows.replace(name="half.zarr", member=None),
        "store": rows.per_file(np.arange(4)),
    }
    wanted = [ROWS, -ROWS, (ROWS / 2).astype("f4"), np.repeat(np.arange(4), HEIGHTS)]
    with ns.Reader(sources, batch_size=20, shuffle=ns.Blocks(3, 2), engine=engine) as reader:
        (batches,) = reader
    for batch, values in zip(batches.values(), wanted, strict=True):
        check_equal(batch, values[batch.indices])
    assert batches["x"].paths == [rows.paths[k] for k in batches["store"].tolist()]
    assert batches["x"].rows.tolist() == (batches["x"].numpy()[:, 0] % 100 // 6).tolist()


def test_members_stack_whatever_their_chunks(rows, files, engine):
    check_equal(values_of(rows.replace(member=["y", "x"]), engine), np.stack([-ROWS, ROWS], 1))
    stacked = files.replace(member=["x", "y"], ragged="keep")
    check_equal(stacked[1], np.stack([ARRAYS[2], -ARRAYS[2]]))


def test_stores_are_split_joined_and_mixed(rows, engine):
    for by in ("sample", "file"):
        found = np.concatenate([values_of(p, engine) for p in ns.split(rows, [0.5, 0.5], by=by)])
        check_equal(found[found[:, 0].argsort()], ROWS)
    negatives = rows.replace(member="y")
    check_equal(values_of(ns.concat([rows[:3], negatives[17:]]), engine)[3:], -ROWS[17:])
    mixed, wanted = (ns.mix(p, [3, 1], length=16) for p in ([rows, negatives], [ROWS, -ROWS]))
    check_equal(values_of(mixed, engine), values_of(wanted, engine))


def test_ranks_and_transforms_see_what_they_would_in_memory(rows, engine):
    options = {"shuffle": True, "shard": (1, 3), "last": "pad", "transform": lambda b, _: ~b.data}
    check_equal(values_of(rows, engine, **options), values_of(ROWS, engine, **options))


def test_a_pickled_source_resumes_and_another_member_does_not(rows, engine):
    options = {"batch_size": 3, "shuffle": ns.Blocks(2, 2), "engine": engine}
    with ns.Reader(rows, **options) as reader:
        batches = iter(reader)
        list(islice(batches, 2))
        state = json.loads(json.dumps(reader.state_dict()))
        rest = np.concatenate([batch.numpy() for batch in batches])
    with ns.Reader(pickle.loads(pickle.dumps(rows)), **options) as reader:
        reader.load_state_dict(state)
        check_equal(np.concatenate([batch.numpy() for batch in reader]), rest)
    with ns.Reader(rows.replace(member="y"), **options) as reader, pytest.raises(ns.MismatchError):
        reader.load_state_dict(state)


async def test_a_source_is_looked_at_and_taken_from(rows, engine):
    assert (len(rows), rows.dtype, rows.shape, len(rows.paths)) == (20, "i4", (6,), 4)
    check_equal(rows[-1], ROWS[-1])
    check_equal(await engine.take(rows, [19, 0, 8, 8]), ROWS[[19, 0, 8, 8]])


async def test_one_store_is_loaded(at, engine):
    where, x = at("2/g.zarr"), ARRAYS[2]
    check_equal(await engine.load(at("2/half.zarr")), (x / 2).astype("f4"))
    found = await engine.load(where, member="y", region=np.s_[-2:, 3:], dtype="c8")
    check_equal(found, (-x[-2:, 3:]).astype("c8"))
    check_equal(await engine.load(where, member=["y", "x"]), np.stack([-x, x]))
    found = await engine.load_all(where)
    assert list(found) == ["x", "y"]
    check_equal(found["y"], -x)


def test_nothing_blocks_the_loop(folder, run):
    async def main():
        batches = await batches_of(ns.Rows(f"{folder}/*/g.zarr", member="x"), engine, batch_size=20)
        return batches[0], await engine.load_all(folder / "2/g.zarr")

    with ns.Engine(device="cpu", threads=2) as engine:
        batch, members = watched(run, main)
    check_equal(batch, ROWS)
    check_equal(members["x"], ARRAYS[2])


async def test_a_store_is_put_in_a_feed(folder):
    feed = ns.Feed(shape=(4, 6), dtype="f4")
    async with ns.Reader(feed, device="cpu") as reader:
        await feed.put(folder / "3/half.zarr")
        feed.close()
        (batch,) = [batch async for batch in reader]
    check_equal(batch, (ARRAYS[3][None] / 2).astype("f4"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_state_follows_a_store_that_moves_but_not_one_of_other_values(tmp_path, layout):
    for name, values in (("a", ROWS), ("b", ROWS + 1)):
        save(tmp_path / name / "x.zarr", values, (10, 6), **LAYOUTS[layout])
    state = ns.Reader(ns.Rows(tmp_path / "a/x.zarr"), device="cpu").state_dict()
    (tmp_path / "a").rename(tmp_path / "moved")
    ns.Reader(ns.Rows(tmp_path / "moved/x.zarr"), device="cpu").load_state_dict(state)
    with pytest.raises(ns.MismatchError):
        ns.Reader(ns.Rows(tmp_path / "b/x.zarr"), device="cpu").load_state_dict(state)


def test_stores_with_the_same_metadata_keep_their_own_chunks(tmp_path):
    arrays = ramp((12, 2, 3))
    arrays[7] = 0
    for k, array in enumerate(arrays):
        save(tmp_path / f"{k:02}.zarr", array, codecs=["zstd"])
    check_equal(values_of(ns.Files(tmp_path, pattern="*.zarr"), None, device="cpu"), arrays)
    found = values_of(ns.Rows(tmp_path, pattern="*.zarr"), None, device="cpu")
    check_equal(found, np.concatenate(arrays))
