"""What Zarr's metadata can say: fill values, types, keys, shards and groups."""

import json
import sys

import pytest
import zarr

import npystream as ns
from tests.support.passes import values_of
from tests.support.processes import python
from tests.support.samples import check_equal
from tests.support.zarr_stores import (
    ABSENT,
    LAYOUTS,
    chunk_files,
    create,
    edit,
    metadata,
    oracle,
    ramp,
    save,
    shard,
    unwarned,
    whole,
)

both_versions = pytest.mark.parametrize("version", [2, 3])
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.zarr"


@pytest.mark.parametrize(
    ("version", "dtype", "fill"),
    [
        *[(v, "f4", fill) for v in (2, 3) for fill in ("NaN", "Infinity", "-Infinity", -0.0, 3)],
        *[(v, ">c8", ["NaN", 1.0]) for v in (2, 3)],
        *[(v, "u8", 2**64 - 1) for v in (2, 3)],
        *[(v, ">i8", -(2**63) + 1) for v in (2, 3)],
        *[(v, "M8[s]", fill) for v in (2, 3) for fill in ("NaT", -(2**63), 86400)],
        *[(v, "S3", "YWI=") for v in (2, 3)],
        *[(v, ">U2", "é") for v in (2, 3)],
        *[(v, "?", True) for v in (2, 3)],
        *[(2, dtype, None) for dtype in ("f8", "i2", "c8", "?", "U2", "u1,f4", "M8[s]")],
        (2, [("a", ">i2"), ("b", "u1")], "AQID"),
        (3, "f4", "0x7fc00000"),
        (3, ">f8", "0x3ff8000000000000"),
        (3, "f2", "0x3c00"),
        (3, "c8", ["0x3f800000", "-Infinity"]),
    ],
    ids=str,
)
def test_an_absent_chunk_is_the_fill_value_however_that_is_spelled(path, version, dtype, fill):
    create(path, dtype, (3,), (2,), version=version)
    check_equal(whole(edit(path, fill_value=fill)), oracle(path))


def test_a_sources_fill_is_for_what_lies_outside_and_not_for_absent_chunks(path):
    create(path, "i4", (4,), (2,), fill_value=7)[:2] = 1
    assert whole(path, region=ns.Box(1, 5), fill=-1).tolist() == [1, 7, 7, -1, -1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chunk_whose_file_was_lost_is_the_fill_value(path, layout):
    save(path, ramp((8, 3)), (2, 3), fill_value=-1, **LAYOUTS[layout])
    chunk_files(path)[1].unlink()
    assert -1 in oracle(path)
    check_equal(whole(path), oracle(path))


@both_versions
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_an_array_may_be_empty(path, version, shape):
    save(path, ramp(shape), version=version)
    check_equal(whole(path), ramp(shape))
    assert len(ns.Rows(path)) == shape[0]


@pytest.mark.parametrize(
    ("version", "keys", "shape", "last"),
    [
        (2, ("v2", "."), (2, 11), "1.10"),
        (2, ("v2", "/"), (2, 11), "1/10"),
        (2, ("v2", "/"), (), "0"),
        (3, ("default", "/"), (2, 11), "c/1/10"),
        (3, ("default", "."), (2, 11), "c.1.10"),
        (3, ("v2", "."), (2, 11), "1.10"),
        (3, ("v2", "/"), (2, 11), "1/10"),
        (3, ("default", "/"), (), "c"),
        (3, ("v2", "."), (), "0"),
    ],
)
def test_chunks_are_found_under_every_kind_of_key(path, version, keys, shape, last):
    save(path, ramp(shape), (1,) * len(shape), version=version, keys=keys)
    assert (path / last).is_file()
    check_equal(whole(path), ramp(shape))


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"version": 2}, {"dimension_separator": ...}),
        ({"version": 2}, {"filters": []}),
        ({}, {"chunk_key_encoding": {"name": "default"}}),
        ({"keys": ("v2", ".")}, {"chunk_key_encoding": {"name": "v2"}}),
        ({}, {"codecs": [{"name": "bytes"}]}),
        ({"codecs": ["crc32c"]}, {"codecs": [{"name": "bytes"}, {"name": "crc32c"}]}),
        ({}, {"attributes": ..., "storage_transformers": ...}),
        ({}, {"dimension_names": ["y", None], "attributes": {"scale": float("nan")}}),
        ({}, {"novelty": {"name": "novelty", "must_understand": False}}),
    ],
    ids=str,
)
def test_defaults_may_be_left_out_and_notes_added(path, options, changes):
    save(path, ramp((4, 3), "u1"), (2, 2), **options)
    check_equal(whole(edit(path, **changes)), ramp((4, 3), "u1"))


def test_a_shards_index_is_at_the_end_unless_stated(path):
    save(path, ramp((4, 3)), (1, 3), per_shard=2)
    (codec,) = metadata(path)["codecs"]
    del codec["configuration"]["index_location"]
    check_equal(whole(edit(path, codecs=[codec])), ramp((4, 3)))


@pytest.mark.parametrize("options", [{}, {"per_shard": 2}])
def test_version_3_has_the_byte_order_in_its_codec(path, options):
    save(path, ramp((4,), ">i4"), (2,), **options)
    assert metadata(path)["data_type"] == "int32"
    assert b"\0\0\0\1\0\0\0\2" in chunk_files(path)[0].read_bytes()
    check_equal(whole(path), ramp((4,)))


def test_a_records_fields_may_have_shapes(path):
    values = ramp((3, 5), "u1").view([("a", ">i2", (2,)), ("b", "u1")])[:, 0]
    create(path, "V5", (3,), (3,), version=2)
    edit(path, dtype=[["a", ">i2", [2]], ["b", "|u1"]], fill_value=None)
    (path / "0").write_bytes(values.tobytes())
    check_equal(whole(path), values.astype(values.dtype.newbyteorder("=")))
    check_equal(whole(path, field="a"), values["a"])


def test_a_field_without_a_name_gets_numpys(path):
    save(path, ramp((3, 5), "u1").view("u1,<i4")[:, 0], version=2)
    check_equal(whole(edit(path, dtype=[["", "|V1"], ["", "<i4"]])), oracle(path))


def test_transposes_compose(path):
    turns = [("transpose", {"order": order}) for order in ([1, 2, 0], [0, 2, 1])]
    save(path, ramp((3, 4, 5)), (2, 3, 4), filters=turns)
    check_equal(whole(path), oracle(path))


@pytest.mark.parametrize("index", ["start", "end"])
def test_shards_at_the_edge_have_a_full_index(path, index):
    save(path, ramp((5, 7)), (2, 2), per_shard=(2, 3), index=index)
    assert zarr.open_array(path, mode="r").chunks == (2, 2)
    assert metadata(path)["chunk_grid"]["configuration"]["chunk_shape"] == [4, 6]
    check_equal(whole(path), ramp((5, 7)))


def test_a_shards_chunks_may_lie_in_any_order_with_gaps_shared_or_absent(path):
    create(path, "u1", (5, 2), (1, 2), per_shard=5, fill_value=9)
    (path / "c/0").mkdir(parents=True)
    entries = [(7, 2), (ABSENT, ABSENT), (1, 2), (7, 2), (3, 2)]
    (path / "c/0/0").write_bytes(shard(bytes(range(12)), entries))
    assert whole(path).tolist() == [[7, 8], [9, 9], [1, 2], [7, 8], [3, 4]] == oracle(path).tolist()


def sharding(chunks, *codecs):
    options = {"chunk_shape": chunks, "codecs": codecs, "index_codecs": [LITTLE]}
    return {"name": "sharding_indexed", "configuration": options}


@pytest.mark.parametrize(
    "codecs",
    [
        [sharding([2, 4], sharding([1, 2], LITTLE))],
        [{"name": "transpose", "configuration": {"order": [1, 0]}}, sharding([2, 1], LITTLE)],
        [sharding([2, 2], LITTLE), {"name": "gzip", "configuration": {"level": 1}}],
        [sharding([2, 2], LITTLE), {"name": "crc32c"}],
    ],
    ids=["nested", "transposed", "compressed", "checksummed"],
)
def test_shards_inside_other_codecs_are_read_rightly_or_refused(path, codecs):
    create(path, "i4", (6, 4), (4, 4))
    with unwarned():
        zarr.open_array(edit(path, codecs=codecs), mode="r+")[...] = ramp((6, 4))
    try:
        check_equal(whole(path), ramp((6, 4)))
    except ns.FormatError as error:
        refusal = str(error)
    else:
        return
    assert "shard" in refusal
    assert "damaged" not in refusal


@pytest.mark.parametrize(
    ("version", "changes", "name"),
    [
        (2, {"compressor": {"id": "zfpy"}}, "zfpy"),
        (2, {"compressor": {"id": "imagecodecs_jpeg"}}, "imagecodecs_jpeg"),
        (2, {"filters": [{"id": "categorize", "labels": []}]}, "categorize"),
        (2, {"compressor": {"id": "pickle"}}, "pickle"),
        (2, {"filters": [{"id": "pickle"}]}, "pickle"),
        (3, {"codecs": [LITTLE, {"name": "numcodecs.pickle"}]}, "pickle"),
        (3, {"codecs": [LITTLE, {"name": "novelty"}]}, "novelty"),
        (3, {"codecs": [{"name": "numcodecs.pcodec"}]}, "pcodec"),
        (3, {"codecs": [sharding([2], LITTLE, {"name": "novelty"})]}, "novelty"),
        (3, {"chunk_grid": {"name": "rectilinear", "configuration": {}}}, "rectilinear"),
        (3, {"chunk_key_encoding": {"name": "fanout"}}, "fanout"),
        (3, {"storage_transformers": [{"name": "novelty"}]}, "transformer"),
        (3, {"novelty": {"must_understand": True}}, "novelty"),
        (3, {"zarr_format": 4}, "4"),
    ],
    ids=str,
)
def test_what_is_not_understood_is_refused_by_name(path, version, changes, name):
    create(path, "i4", (4,), (4,), version=version)
    with pytest.raises(ns.FormatError) as caught:
        whole(edit(path, **changes))
    assert str(path) in caught.value.path
    assert name in str(caught.value).removeprefix(caught.value.path)


@pytest.mark.parametrize("dtype", ["|O", "|u1"])
def test_nothing_is_unpickled(path, tmp_path, dtype):
    create(path, "u1", (1,), (1,), version=2)
    edit(path, dtype=dtype, filters=[{"id": "pickle", "protocol": 0}], fill_value=None)
    (path / "0").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'unpickled'}\ntR.".encode())
    with pytest.raises((ns.FormatError, ns.UnsupportedDTypeError), match=r"zarr.*(pickle|object)"):
        whole(path)
    assert not (tmp_path / "unpickled").exists()


@both_versions
@pytest.mark.parametrize("kind", [str, zarr.dtype.VariableLengthBytes()], ids=["text", "bytes"])
async def test_a_variable_length_type_is_refused_and_its_neighbours_are_read(path, version, kind):
    save(path, ramp((3,)), member="x", version=version)
    with unwarned():
        zarr.create_array(path, name="names", shape=(3,), dtype=kind, zarr_format=version)
    with pytest.raises(ns.UnsupportedDTypeError, match=r"a\.zarr.*names"):
        whole(path, member="names")
    check_equal(whole(path, member="x"), ramp((3,)))
    check_equal((await ns.load_all(path, members=["x"], device="cpu"))["x"], ramp((3,)))


def test_an_unknown_type_is_refused_by_name(path):
    create(path, "u1", (4,), (4,))
    with pytest.raises((ns.UnsupportedDTypeError, ns.FormatError), match=r"a\.zarr.*posit8"):
        whole(edit(path, data_type="posit8"))


@pytest.fixture(scope="module", params=[2, 3])
def group(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("groups") / "g.zarr"
    for name, values in MEMBERS.items():
        save(path, values, member=name, version=request.param, codecs=["zstd"])
    zarr.create_group(path, path="empty", zarr_format=request.param)
    (path / "notes").mkdir()
    (path / "README").write_text("neither an array nor a group")
    return path


MEMBERS = {"0": ramp((2, 3)), "c": ramp((), "f8"), "deep/er/psi é": ramp((4,), "c8")}


@pytest.mark.parametrize("member", MEMBERS)
def test_a_member_is_an_arrays_path_in_the_group(group, member):
    check_equal(whole(group, member=member), MEMBERS[member])
    check_equal(whole(group, member=f"/{member}"), MEMBERS[member])
    check_equal(whole(group / member), MEMBERS[member])


def test_a_groups_only_array_needs_no_member(group):
    check_equal(whole(group / "deep"), MEMBERS["deep/er/psi é"])


@pytest.mark.parametrize("member", [None, "absent", "deep", "notes", "README", "0/0"])
def test_a_member_that_picks_no_array_lists_those_there_are(group, member):
    with pytest.raises(ns.MismatchError, match=r"g\.zarr.*member=.*'deep/er/psi é'"):
        whole(group, member=member)


def test_a_member_cannot_lead_out_of_its_group(group):
    for member in ("../0", str(group / "0")):
        with pytest.raises((ns.MismatchError, ValueError)):
            whole(group / "deep", member=member)


def test_a_group_without_arrays_and_an_array_with_a_member_are_mismatches(group):
    with pytest.raises(ns.MismatchError, match="empty"):
        whole(group / "empty")
    with pytest.raises(ns.MismatchError, match="member"):
        whole(group / "0", member="x")


async def test_load_all_gives_every_array_or_those_named(group, engine):
    found = await engine.load_all(group)
    assert list(found) == list(MEMBERS)
    for name, values in MEMBERS.items():
        check_equal(found[name], values)
    assert list(await engine.load_all(group, members=["c", "0"])) == ["c", "0"]
    check_equal((await engine.load_all(group / "0"))["arr_0"], MEMBERS["0"])


@both_versions
async def test_consolidated_metadata_does_no_harm(path, version):
    save(path, ramp((4,)), member="a/x", version=version)
    with unwarned():
        zarr.consolidate_metadata(path)
    check_equal(whole(path), ramp((4,)))
    assert list(await ns.load_all(path, device="cpu")) == ["a/x"]


def test_a_groups_link_to_itself_is_not_followed_for_ever(path):
    save(path, ramp((4,)), member="x")
    (path / "again").symlink_to(path)
    check_equal(whole(path, member="x"), ramp((4,)))
    with pytest.raises(ns.Error, match=r"a\.zarr"):
        whole(path, member="absent")


def test_version_3_wins_where_a_store_has_both(path, tmp_path):
    save(path, ramp((4,)))
    for file in save(tmp_path / "old", -ramp((4,)), version=2).iterdir():
        file.rename(path / file.name)
    check_equal(whole(path), oracle(path))


READ_WITHOUT = """
    import json, sys
    import npystream as ns

    sys.modules.update(imagecodecs=None, google_crc32c=None, zarr=None, numcodecs=None)
    outcomes = []
    for path in sys.argv[1:]:
        try:
            outcomes.append(ns.Files(path)[0].tolist())
        except (ImportError, ns.Error) as error:
            outcomes.append(str(error))
    print(json.dumps(outcomes))
"""


def test_a_missing_extra_is_named(tmp_path):
    kinds = [{"codecs": [name]} for name in ("zstd", "blosc", "crc32c")] + [{"per_shard": 1}, {}]
    paths = [save(tmp_path / f"{k}", ramp((3,)), **options) for k, options in enumerate(kinds)]
    outcomes = json.loads(python(READ_WITHOUT, *paths))
    assert all("npystream[zarr]" in outcome for outcome in outcomes[:2])
    assert all(outcome == [1, 2, 3] or "npystream[zarr]" in outcome for outcome in outcomes)


def test_reading_needs_neither_zarr_python_nor_numcodecs(path, monkeypatch):
    save(path, ramp((4, 3)), (1, 3), filters=[("delta", {"dtype": "<i4"})], **LAYOUTS["sharded"])
    for name in [name for name in sys.modules if name.split(".")[0] in ("zarr", "numcodecs")]:
        monkeypatch.setitem(sys.modules, name, None)
    check_equal(values_of(ns.Rows(path), None, device="cpu"), ramp((4, 3)))
