"""Raw and safetensors files under every option of a source, from a folder and from a server."""

import json
import pickle
import re
from itertools import islice

import numpy as np
import pytest

import npystream as ns
from tests.support.builders import npy, npz, tensors
from tests.support.object_server import serve
from tests.support.passes import values_of
from tests.support.samples import check_equal, noise

server = pytest.fixture(serve, name="server")
RAW = ns.Raw("i4", shape=(-1, 6), offset=3)
FORMATS = {
    "raw": (lambda a: b"abc" + a.tobytes(), {"format": RAW}),
    "safetensors": (
        lambda a: tensors({"odd": noise("u1", (1,)), "x": a, "y": ~a}),
        {"member": "x"},
    ),
}


class Place:
    """A folder, or a prefix on a server."""

    def __init__(self, folder, server=None):
        self._folder, self._server = folder, server

    def put(self, name, data):
        if self._server:
            self._server.objects[f"d/{name}"] = data
        else:
            (self._folder / name).write_bytes(data)

    def at(self, name=""):
        return self._server.s3(f"d/{name}") if self._server else self._folder / name


class Saved:
    """Arrays in one format, in one place."""

    def __init__(self, place, form):
        self.place, (self.encode, self.options) = place, FORMATS[form]

    def fill(self, heights):
        arrays = [noise("i4", (height, 6), k) for k, height in enumerate(heights)]
        for k, array in enumerate(arrays):
            self.place.put(f"{k:02}.bin", self.encode(array))
        return arrays

    def source(self, kind, **options):
        return kind(self.place.at(), pattern="*.bin", **self.options, **options)


@pytest.fixture(params=["local", "remote"])
def place(request, tmp_path):
    if request.param == "local":
        return Place(tmp_path)
    pytest.importorskip("obstore")
    return Place(None, request.getfixturevalue("server"))


@pytest.fixture(params=FORMATS)
def saved(request, place):
    return Saved(place, request.param)


def test_files_are_read_whole_and_by_region_view_and_type(saved, engine):
    arrays, source = np.stack(saved.fill([4] * 7)), saved.source(ns.Files)
    check_equal(values_of(source, engine), arrays)
    part = source.replace(region=np.s_[1:, [4, 0]], dtype="f8")
    check_equal(values_of(part, engine), arrays[:, 1:, [4, 0]].astype("f8"))
    drawn = source.replace(region=lambda index, shape, rng: index % 4, view="u2")
    check_equal(values_of(drawn, engine), arrays[np.arange(7), np.arange(7) % 4].view("u2"))


def test_rows_and_windows_run_on_across_files(saved, engine):
    arrays, source = saved.fill([5, 0, 9, 5, 2]), saved.source(ns.Rows)
    check_equal(values_of(source, engine), np.concatenate(arrays))
    windows = source.replace(rows=np.s_[1:], window=3, stride=2, region=np.s_[:, ::2])
    wanted = [a[at : at + 3, ::2] for a in arrays for at in range(1, len(a) - 2, 2)]
    check_equal(values_of(windows, engine), np.stack(wanted))


def test_ragged_files_are_kept_or_padded(saved, engine):
    arrays = saved.fill([3, 3, 5, 0, 3])
    with ns.Reader(saved.source(ns.Files, ragged="keep"), batch_size=5, engine=engine) as reader:
        for tensor, array in zip(next(iter(reader)), arrays, strict=True):
            check_equal(tensor, array)
    wanted = [np.pad(a, [(0, 5 - len(a)), (0, 0)], constant_values=-1) for a in arrays]
    check_equal(values_of(saved.source(ns.Files, ragged="pad", fill=-1), engine), np.stack(wanted))


@pytest.mark.parametrize("region", [np.s_[:], np.s_[:1]])
def test_a_file_of_another_size_is_never_read_on_the_guess(saved, engine, region):
    arrays = np.stack(saved.fill([4] * 20))[:, region]
    sound = saved.encode(noise("i4", (4, 6)))
    bad = {9: sound[:-1], 13: sound + b"\0", 18: b""}
    for k, data in bad.items():
        saved.place.put(f"{k:02}.bin", data)
    source = saved.source(ns.Files, region=region, fill=7)
    with pytest.raises(ns.FormatError, match=r"09\.bin"):
        values_of(source, engine)
    with ns.Reader(source, batch_size=4, on_error="mask", engine=engine) as reader:
        with pytest.warns(match="masked"):
            batches = list(reader)
        assert [type(error) for error in reader.errors] == [ns.FormatError] * 3
    arrays[list(bad)] = 7
    check_equal(np.concatenate([batch.numpy() for batch in batches]), arrays)
    assert np.flatnonzero(~np.concatenate([batch.valid for batch in batches])).tolist() == [*bad]


def test_a_longer_file_is_a_mismatch_unless_a_region_hides_it(saved, engine):
    arrays = saved.fill([4] * 11 + [5, 4])
    with pytest.raises(ns.MismatchError, match=r"11\.bin"):
        values_of(saved.source(ns.Files), engine)
    ends = values_of(saved.source(ns.Files, region=np.s_[-2:]), engine)
    check_equal(ends, np.stack([array[-2:] for array in arrays]))


@pytest.mark.parametrize("padding", [0, 400, 70_000])
def test_headers_of_one_size_that_differ_late_are_told_apart(place, engine, padding):
    arrays = [noise("i4", (2, 6), k) for k in range(16)]
    for k, x in enumerate(arrays):
        members = {"y": ~x, "x": x} if k in (6, 11) else {"x": x, "y": ~x}
        place.put(f"{k:02}.bin", tensors(members, {"note": "." * padding}))
    options = {"pattern": "*.bin", "member": "x"}
    check_equal(values_of(ns.Files(place.at(), **options), engine), np.stack(arrays))
    check_equal(values_of(ns.Rows(place.at(), **options), engine), np.concatenate(arrays))


def test_one_source_may_mix_the_formats_that_tell_themselves(place, engine):
    packs = [lambda a: tensors({"x": a})] * 4 + [npy, lambda a: npz(x=a)]
    arrays = [noise("i4", (2, 6), k) for k in range(13)]
    for k, array in enumerate(arrays):
        place.put(f"{k:02}.bin", packs[k % 6](array))
    check_equal(values_of(ns.Files(place.at("*.bin")), engine), np.stack(arrays))


def test_replace_pairs_members_and_siblings_of_other_formats(place, engine):
    arrays = np.concatenate(Saved(place, "safetensors").fill([3, 4]))
    for k, part in enumerate(np.split(arrays, [3])):
        place.put(f"{k:02}.bin.raw", b"abc" + (part // 2).tobytes())
    x = ns.Rows(place.at("*.bin"), member="x")
    half = x.replace(name=lambda path: f"{path}.raw", member=None, format=RAW)
    sources = (x, x.replace(member="y"), half)
    with ns.Reader(sources, batch_size=7, shuffle=True, engine=engine) as reader:
        (batches,) = reader
    for batch, wanted in zip(batches, (arrays, ~arrays, arrays // 2), strict=True):
        check_equal(batch, wanted[batch.indices])


@pytest.mark.parametrize("kind", [ns.Files, ns.Rows])
def test_a_pickled_source_resumes_and_other_data_does_not(saved, engine, kind):
    saved.fill([3] * 8)
    source, options = saved.source(kind), {"batch_size": 2, "shuffle": True, "engine": engine}
    with ns.Reader(source, **options) as reader:
        batches = iter(reader)
        list(islice(batches, 2))
        state = json.loads(json.dumps(reader.state_dict()))
        rest = np.concatenate([batch.numpy() for batch in batches])
    with ns.Reader(pickle.loads(pickle.dumps(source)), **options) as reader:
        reader.load_state_dict(state)
        check_equal(np.concatenate([batch.numpy() for batch in reader]), rest)
    change = (
        {"member": "y"}
        if "member" in saved.options
        else {"format": ns.Raw("u4", shape=(-1, 6), offset=3)}
    )
    with ns.Reader(source.replace(**change), **options) as reader, pytest.raises(ns.MismatchError):
        reader.load_state_dict(state)


@pytest.mark.parametrize("height", [4, 50_000])
async def test_one_file_is_loaded(saved, engine, height):
    (array,), where = saved.fill([height]), saved.place.at("00.bin")
    check_equal(await engine.load(where, **saved.options), array)
    check_equal(await engine.load(where, region=np.s_[-2:], **saved.options), array[-2:])
    found = await engine.load_all(where, format=saved.options.get("format"))
    check_equal(found[saved.options.get("member", "arr_0")], array)


@pytest.mark.parametrize("glob", ["", "*.npy"])
def test_finding_nothing_names_the_suffixes_and_a_remedy_that_works(saved, glob):
    arrays = saved.fill([2, 2])
    saved.place.put("index.json", b"{}")
    with pytest.raises(FileNotFoundError, match=r"there are \.bin, \.json files") as caught:
        values_of(ns.Files(saved.place.at(glob), **saved.options), None, device="cpu")
    advice = re.search(
        f"{'end the glob with ' if glob else 'pattern='}'(.*?)' or", str(caught.value)
    )
    where, pattern = (advice[1], None) if glob else ("", advice[1])
    source = ns.Files(saved.place.at(where), pattern=pattern, **saved.options)
    check_equal(values_of(source, None, device="cpu"), np.stack(arrays))
