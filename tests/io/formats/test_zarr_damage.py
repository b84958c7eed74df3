"""Zarr stores that are damaged, or that change while they are read."""

import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

import npystream as ns
from tests.support.passes import refusal_of
from tests.support.samples import check_equal, noise
from tests.support.zarr_stores import (
    ABSENT,
    LAYOUTS,
    chunk_files,
    create,
    edit,
    metadata_path,
    ramp,
    save,
    shard,
    shard_index,
    whole,
)

VALUES = ramp((12, 4))
NAMED = r"g\.zarr.*psi"
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "g.zarr"


def grid(*shape):
    return {"name": "regular", "configuration": {"chunk_shape": shape}}


def codec(name, **options):
    return {"name": name, "configuration": options}


def sharding(**options):
    usual = {"chunk_shape": [1, 2], "codecs": [LITTLE], "index_codecs": [LITTLE]}
    return {"codecs": [codec("sharding_indexed", **usual | options)]}


IN_BOTH = [
    *[{"shape": shape} for shape in (..., None, "44", [4], [4, -1], [4, 1.5], [4, True], [[4], 4])],
    *[{"fill_value": fill} for fill in ("many", [1], {}, 2**40, 1.5)],
]
IN_VERSION_2 = [
    *[{"chunks": chunks} for chunks in (..., [2], [2, 0], [2, -2], [2, "2"])],
    *[{"dtype": dtype} for dtype in (..., 4, None, [["a"]], [["a", "<i4"], ["a", "<i4"]])],
    {"order": "Z"},
    {"dimension_separator": "/../"},
    {"compressor": "zlib"},
    {"compressor": {"id": ["zlib"]}},
    {"filters": 3},
    {"filters": [None]},
    {"filters": [{"id": "delta"}]},
    {"filters": [{"id": "delta", "dtype": "|O"}]},
    {"filters": [{"id": "shuffle", "elementsize": "4"}]},
    {"filters": [{"id": "fixedscaleoffset", "dtype": "<i4", "offset": 0, "scale": "1"}]},
    {"filters": [{"id": "astype", "encode_dtype": "|O", "decode_dtype": "<i4"}]},
]
IN_VERSION_3 = [
    *[{"chunk_grid": each} for each in (..., {"name": "regular"}, grid(2), grid(2, 0))],
    *[{"codecs": each} for each in (..., [], [3], [LITTLE] * 2, [codec("gzip", level=1), LITTLE])],
    *[{"codecs": [codec("transpose", order=o), LITTLE]} for o in ([0, 0], [1], [1, 2], None)],
    {"data_type": ...},
    {"node_type": "tree"},
    {"codecs": [codec("bytes", endian="middle")]},
    {"codecs": [{"name": "bytes", "configuration": 3}]},
    {"chunk_key_encoding": codec("default", separator="/../")},
    *[sharding(chunk_shape=shape) for shape in ([2], [0, 2], [2, 3], [4, 4])],
    sharding(index_location="middle"),
    sharding(index_codecs=[LITTLE, codec("gzip", level=1)]),
    sharding(codecs=[]),
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A group of each version, to be copied."""
    folder = tmp_path_factory.mktemp("sound")
    return {v: save(folder / f"{v}", ramp((4, 4)), (2, 4), member="psi", version=v) for v in (2, 3)}


@pytest.mark.parametrize(
    ("version", "changes"),
    [(2, each) for each in IN_BOTH + IN_VERSION_2] + [(3, each) for each in IN_BOTH + IN_VERSION_3],
    ids=str,
)
def test_metadata_that_makes_no_sense_is_refused(sound, path, version, changes):
    edit(shutil.copytree(sound[version], path) / "psi", **changes)
    with pytest.raises(ns.FormatError, match=NAMED):
        whole(path, member="psi")


@pytest.mark.parametrize("version", [2, 3])
def test_metadata_that_is_cut_or_no_object_is_refused(sound, path, version):
    file = metadata_path(shutil.copytree(sound[version], path) / "psi")
    text = file.read_bytes()
    for data in (b"", text[:1], text[:-1], text + b"}", bytes(99), b"\xff{", b"[]", b"null", b"{}"):
        file.write_bytes(data)
        for where, member in ((path, "psi"), (path, None), (path / "psi", None)):
            with pytest.raises(ns.FormatError, match=NAMED):
                whole(where, member=member)


def test_a_damaged_array_does_not_spoil_its_neighbour(sound, path):
    shutil.copytree(shutil.copytree(sound[3], path) / "psi", path / "other")
    (path / "other/zarr.json").write_text("{")
    check_equal(whole(path, member="psi"), ramp((4, 4)))


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("index", ["start", "end"])
def test_a_shard_that_is_cut_is_refused(path, index, checksum):
    options = {"index": index, "index_checksum": checksum, "member": "psi"}
    (file,) = chunk_files(save(path, VALUES, (4, 4), per_shard=3, **options) / "psi")
    data = file.read_bytes()
    for kept in (0, 3, 47, 52, len(data) // 2, len(data) - 1):
        file.write_bytes(data[:kept])
        with pytest.raises(ns.FormatError, match=NAMED):
            whole(path)


def test_an_index_with_one_wrong_bit_is_refused(path):
    (file,) = chunk_files(save(path, VALUES, (4, 4), per_shard=3, member="psi") / "psi")
    data = file.read_bytes()
    for place in (-1, -52):  # the first offset then lies within the chunks still
        file.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place:][1:])
        with pytest.raises(ns.FormatError, match=rf"{NAMED}.*(checksum|CRC)"):
            whole(path)


@pytest.mark.parametrize("codecs", [[], ["zstd"]], ids=str)
def test_an_index_that_points_astray_is_refused(path, codecs):
    save(path, VALUES, (4, 4), per_shard=3, member="psi", codecs=codecs)
    data = (file := path / "psi/c/0/0").read_bytes()
    first, (offset, length), last = shard_index(data, 3)
    for entry in [
        *[(offset, n) for n in (0, length - 1, len(data), 2**40, 2**63, ABSENT)],
        *[(at, length) for at in (len(data) - 1, 2**40, 2**63, 2**64 - length, ABSENT)],
    ]:
        file.write_bytes(shard(data[:-52], [first, entry, last]))
        with pytest.raises(ns.FormatError, match=NAMED):
            whole(path)


def spoil_rows_4_and_5(path, layout):
    """Write chunks of 2 by 2, and damage the right-hand one of those two rows."""
    save(path, VALUES, (2, 2), member="psi", **LAYOUTS[layout])
    file = path / "psi" / {"v2": "2.1", "v3": "c/2/1", "sharded": "c/1/1"}[layout]
    file.write_bytes(b"\xff" * 8 + file.read_bytes()[8:])


@each_layout
async def test_a_bad_chunk_raises_at_its_turn(path, engine, layout):
    spoil_rows_4_and_5(path, layout)
    taken, error = await refusal_of(ns.Rows(path), engine, ns.FormatError, batch_size=2)
    check_equal(np.concatenate([batch.numpy() for batch in taken]), VALUES[:4])
    assert error.path.startswith(str(path))


@each_layout
def test_only_the_samples_that_touch_a_bad_chunk_are_masked(path, engine, layout):
    spoil_rows_4_and_5(path, layout)
    windows = np.stack([VALUES[at : at + 3] for at in range(10)])
    cases = [({}, VALUES, [4, 5]), ({"window": 3, "stride": 1}, windows, [2, 3, 4, 5])]
    for options, wanted, lost in cases:
        source = ns.Rows(path, fill=-7, **options)
        with ns.Reader(source, batch_size=12, on_error="mask", engine=engine) as reader:
            with pytest.warns(match="masked"):
                (batch,) = reader
            assert [type(error) for error in reader.errors] == [ns.FormatError] * len(lost)
        assert np.flatnonzero(~batch.valid).tolist() == lost
        check_equal(batch.numpy()[batch.valid], np.delete(wanted, lost, 0))
        assert (batch.numpy()[lost] == -7).all()
    check_equal(whole(path, region=np.s_[:, :2]), VALUES[:, :2])


def test_a_bad_store_among_many_is_masked(sound, tmp_path, engine):
    for k in range(6):
        shutil.copytree(sound[3] / "psi", tmp_path / f"{k}.zarr")
    (tmp_path / "0.zarr/zarr.json").write_text("{")
    (tmp_path / "4.zarr/c/1/0").write_bytes(b"cut")
    source = ns.Files(tmp_path, pattern="*.zarr")
    with pytest.warns(match="masked"):
        (batch,) = ns.Reader(source, batch_size=6, on_error="mask", engine=engine)
    assert np.flatnonzero(~batch.valid).tolist() == [0, 4]
    check_equal(batch.numpy()[batch.valid], np.stack([ramp((4, 4))] * 4))


SPOILERS = {
    "dangling link": lambda file: file.symlink_to("nowhere"),
    "looping link": lambda file: file.symlink_to(file.name),
    "folder": lambda file: file.mkdir(),
    "pipe": os.mkfifo,
}


@pytest.mark.usefixtures("read_loop")
@pytest.mark.parametrize("layout", ["v2", "sharded"])
@pytest.mark.parametrize("kind", SPOILERS)
def test_what_is_no_file_is_no_absent_chunk(path, layout, kind):
    file = chunk_files(save(path, VALUES, (3, 4), member="psi", **LAYOUTS[layout]) / "psi")[1]
    file.unlink()
    SPOILERS[kind](file)
    with pytest.raises((OSError, ns.FormatError), match=NAMED):
        whole(path)


@pytest.mark.parametrize("kind", ["dangling link", "file"])
def test_a_folder_of_chunks_that_cannot_be_entered_is_not_absent(sound, path, kind):
    shutil.rmtree(folder := shutil.copytree(sound[3], path) / "psi/c/1")
    folder.touch() if kind == "file" else folder.symlink_to("nowhere")
    with pytest.raises((OSError, ns.FormatError), match=NAMED):
        whole(path)


def test_a_chunk_may_be_a_link(sound, path, tmp_path):
    file = shutil.copytree(sound[3], path) / "psi/c/1/0"
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    check_equal(whole(path), ramp((4, 4)))


@pytest.fixture
def midway():
    """``midway(path)`` returns the rest of a pass over rows, of which the first has been taken."""
    with ns.Engine(device="cpu", threads=2) as engine:

        def midway(path, *rows):
            batches = iter(ns.Reader(ns.Rows(path), sampler=rows, prefetch=0, engine=engine))
            next(batches)
            return batches

        yield midway


@pytest.mark.usefixtures("read_loop")
@each_layout
@pytest.mark.parametrize("gone", ["g.zarr", "g.zarr/psi"])
def test_a_store_deleted_in_mid_pass_is_not_read_as_fill(tmp_path, path, midway, layout, gone):
    rest = midway(save(path, VALUES, (3, 4), member="psi", **LAYOUTS[layout]), 0, 11)
    shutil.rmtree(tmp_path / gone)
    with pytest.raises((FileNotFoundError, ns.FormatError), match=r"g\.zarr"):
        next(rest)


def test_a_store_made_anew_in_mid_pass_is_not_read_as_fill(path, midway):
    rest = midway(save(path, VALUES, (3, 4)), 0, 11)
    save(path, VALUES, overwrite=True)
    with pytest.raises(ns.FormatError, match=r"g\.zarr.*changed"):
        next(rest)


@pytest.mark.usefixtures("read_loop")
@pytest.mark.parametrize("how", ["in place", "by rename", "deleted"])
def test_a_shard_that_changes_in_mid_pass_never_meets_its_old_index(tmp_path, path, midway, how):
    values = noise("u1", (8, 4096))
    rest = midway(save(path, values, (1, 4096), per_shard=8), 1, 5)
    create(tmp_path / "new", "u1", values.shape, (1, 4096), per_shard=8)[1:] = values[1:]
    old, new = path / "c/0/0", tmp_path / "new/c/0/0"
    if how == "in place":
        old.write_bytes(new.read_bytes())
    else:
        new.rename(old) if how == "by rename" else old.unlink()
    with suppress(ns.FormatError, FileNotFoundError):
        check_equal(next(rest), values[5:6])
