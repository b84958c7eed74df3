"""Zarr stores on a server, where only "no such object" means that a chunk is absent."""

from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest

import npystream as ns
from tests.support.object_server import SECRET, read, serve
from tests.support.samples import check_equal, noise
from tests.support.zarr_stores import LAYOUTS, create, publish, ramp, save

server = pytest.fixture(serve, name="server")
VALUES = ramp((12, 4))
VALUES[8:] = -1
SECOND = {"v2": "v2.zarr/x/2.0", "v3": "v3.zarr/x/c/2/0", "sharded": "sharded.zarr/x/c/1/0"}
"""The object that holds rows 4 and 5 of each kind of store."""
ONCE_MORE = {"max_retries": 1, "backoff": {"init_backoff": timedelta(milliseconds=1)}}
NO_BUCKET = (404, "<Error><Code>NoSuchBucket</Code></Error>")
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A group of each kind, whose one array has no chunks for its last four rows."""
    folder = tmp_path_factory.mktemp("stores")
    for name, options in LAYOUTS.items():
        save(folder / f"{name}.zarr", VALUES, (2, 4), member="x", fill_value=-1, **options)
    return folder


@pytest.fixture(params=["s3", "web"])
def at(request, server, folder):
    for store in folder.iterdir():
        publish(server, store)
    return lambda name: getattr(server, request.param)(name, retry_config=ONCE_MORE)


@each_layout
async def test_a_store_is_read_with_its_absent_chunks(at, layout):
    check_equal(read(ns.Rows(at(f"{layout}.zarr"), member="x")), VALUES)
    check_equal(read(ns.Files([at(f"{layout}.zarr/x/")])), VALUES[None])
    found = await ns.load(at(f"{layout}.zarr/x"), region=np.s_[5:9, 1], device="cpu")
    check_equal(found, VALUES[5:9, 1])


def test_a_store_reaches_a_gpu(at, gpu):
    check_equal(read(ns.Rows(at("sharded.zarr/x")), gpu), VALUES)


def test_a_server_may_ignore_ranges(at, server):
    server.ranges = False
    check_equal(read(ns.Rows(at("sharded.zarr/x"))), VALUES)


@each_layout
def test_a_group_on_a_web_server_cannot_be_listed_and_asks_for_a_member(server, folder, layout):
    publish(server, folder / f"{layout}.zarr")
    check_equal(read(ns.Rows(server.s3(f"{layout}.zarr"))), VALUES)
    with pytest.raises(ns.MismatchError, match="member="):
        read(ns.Rows(server.web(f"{layout}.zarr")))


def test_a_query_goes_with_every_request_and_into_no_error(server, folder):
    publish(server, folder / "v3.zarr")
    source = ns.Rows(server.web(f"v3.zarr?token={SECRET}"), member="x")
    check_equal(read(source), VALUES)
    assert {query for _, query, _ in server.requests} == {f"token={SECRET}"}
    server.objects[SECOND["v3"]] = b"damaged"
    with pytest.raises(ns.FormatError) as caught:
        read(source)
    assert SECRET not in str(caught.value)


def test_a_missing_store_or_member_is_named(at):
    with pytest.raises(FileNotFoundError, match="typo"):
        read(ns.Rows(at("typo.zarr"), member="x"))
    with pytest.raises(ns.MismatchError, match=r"v3\.zarr.*typo"):
        read(ns.Rows(at("v3.zarr"), member="typo"))


@pytest.mark.parametrize("layout", ["v2", "sharded"])
@pytest.mark.parametrize("fault", [400, 401, 403, 429, 500, "drop", "cut"])
def test_a_failing_server_is_never_taken_for_an_absent_chunk(at, server, layout, fault):
    server.fault = lambda key: fault if key == SECOND[layout] else None
    with pytest.raises(OSError, match=rf"{layout}\.zarr") as caught:
        read(ns.Rows(at(f"{layout}.zarr"), member="x"))
    assert not isinstance(caught.value, FileNotFoundError)


@each_layout
def test_a_failing_server_is_never_taken_for_absent_metadata(at, server, layout):
    server.fault = lambda key: 500 if key.endswith(("x/zarr.json", "x/.zarray")) else None
    with pytest.raises(OSError, match=rf"{layout}\.zarr") as caught:
        read(ns.Rows(at(f"{layout}.zarr"), member="x"))
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("layout", ["v2", "sharded"])
def test_a_failure_that_passes_is_retried(at, server, layout):
    faults = iter([503])
    server.fault = lambda key: next(faults, None) if key == SECOND[layout] else None
    check_equal(read(ns.Rows(at(f"{layout}.zarr"), member="x")), VALUES)


@each_layout
def test_a_failing_object_masks_only_its_own_rows(at, server, layout):
    server.fault = lambda key: 403 if key == SECOND[layout] else None
    source, lost = ns.Rows(at(f"{layout}.zarr/x")), range(4, 8 if layout == "sharded" else 6)
    with ns.Reader(source, batch_size=12, on_error="mask", device="cpu") as reader:
        with pytest.warns(match="masked"):
            (batch,) = reader
        assert {type(error) for error in reader.errors} == {PermissionError}
    assert np.flatnonzero(~batch.valid).tolist() == list(lost)
    check_equal(batch.numpy()[batch.valid], np.delete(VALUES, lost, 0))


@pytest.mark.parametrize("layout", ["v2", "sharded"])
def test_an_empty_object_is_no_absent_chunk(at, server, layout):
    server.objects[SECOND[layout]] = b""
    with pytest.raises(ns.FormatError, match=rf"{layout}\.zarr"):
        read(ns.Rows(at(f"{layout}.zarr/x")))


@pytest.mark.parametrize("layout", ["v2", "sharded"])
@pytest.mark.parametrize("fault", [None, NO_BUCKET], ids=["store", "bucket"])
def test_a_store_that_is_deleted_is_not_read_as_fill(at, server, layout, fault):
    source = ns.Rows(at(f"{layout}.zarr/x"))
    check_equal(source[0], VALUES[0])
    server.objects.clear()
    server.fault = lambda key: fault
    with pytest.raises((OSError, ns.FormatError), match=rf"{layout}\.zarr"):
        source[5]


def test_a_region_asks_only_for_its_chunks(at, server):
    found = read(ns.Files(at("v3.zarr"), member="x", region=np.s_[3:5]))
    check_equal(found, VALUES[None, 3:5])
    asked = [key for key, *_ in server.requests if "/c/" in key]
    assert {"v3.zarr/x/c/1/0", "v3.zarr/x/c/2/0"} <= set(asked)
    assert "v3.zarr/x/c/3/0" not in asked


@pytest.mark.parametrize("index", ["start", "end"])
def test_a_row_of_a_large_shard_is_fetched_by_range(server, tmp_path, index):
    values = noise("u1", (16, 1 << 17))
    publish(server, save(tmp_path / "a.zarr", values, (1, 1 << 17), per_shard=16, index=index))
    check_equal(ns.Rows(server.s3("a.zarr"))[7], values[7])
    pairs = zip(server.requests, server.headers, strict=True)
    spans = [sent["Range"][6:].split("-") for (key, *_), sent in pairs if "/c/" in key]
    assert sum(int(last) - int(first) for first, last in spans) < values.nbytes / 3


def test_a_shard_that_is_rewritten_never_meets_its_old_index(server, tmp_path):
    values = noise("u1", (8, 1 << 16))
    publish(server, save(tmp_path / "a.zarr", values, (1, 1 << 16), per_shard=8))
    new = create(tmp_path / "new", "u1", values.shape, (1, 1 << 16), per_shard=8)
    new[1:] = values[1:]
    options = {"sampler": [1, 5], "prefetch": 0, "device": "cpu"}
    with ns.Reader(ns.Rows(server.s3("a.zarr")), **options) as reader:
        batches = iter(reader)
        next(batches)
        publish(server, tmp_path / "new", "a.zarr")
        with suppress(ns.FormatError):
            check_equal(next(batches), values[5:6])
