"""Which HDF5 datasets are read, with what values, and whether h5py does the reading."""

import os
from contextlib import chdir

import h5py
import hdf5plugin
import numpy as np
import pytest

import npystream as ns
from tests.support.hdf5_files import (
    FILTERS,
    LAYOUTS,
    add,
    add_typed,
    check_dataset,
    check_same,
    counts,
    oracle,
    patchy,
    read,
    save,
    stored_chunks,
)
from tests.support.samples import check_equal, noise

VALUES = counts((7, 10))


@pytest.fixture(scope="module")
def cpu():
    with ns.Engine(device="cpu", threads=2) as engine:
        yield engine


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def datasets_of(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item}))
        return {
            name: (item.dtype, item.shape)
            for name, item in found.items()
            if isinstance(item, h5py.Dataset)
        }


async def test_every_dataset_in_the_corpus_matches_h5py(corpus_formats, engine):
    paths = [p for p in sorted(corpus_formats.rglob("*")) if p.is_file() and h5py.is_hdf5(p)]
    assert paths
    for path in paths:
        readable = []
        for name, (dtype, shape) in datasets_of(path).items():
            if dtype.hasobject or shape is None:
                kind = ns.UnsupportedDTypeError if dtype.hasobject else ns.Error
                with pytest.raises(kind, match=name):
                    await engine.load(path, member=name)
            else:
                readable.append(name)
        for name, tensor in (await engine.load_all(path, members=readable)).items():
            check_same(tensor, oracle(path, name))


@pytest.mark.parametrize(
    ("name", "by_h5py"),
    [
        ("partial.mat", False),
        ("issue671.nc", False),
        ("minimal.cxi", False),
        ("compound-dtype-complex.h5", False),
        ("fletcher32_datasets_latest.hdf5", False),
        ("implicit_index_datasets.hdf5", False),
        ("test_compressed_chunked_datasets_latest.hdf5", False),
        ("bitshuffle_datasets.hdf5", False),
        ("lz4_datasets.hdf5", False),
        ("blosc.h5", False),
        ("logical.mat", True),
        ("h5ex_d_nbit.h5", True),
        ("h5ex_d_sofloat.h5", True),
    ],
)
def test_readers_take_the_expected_way_through_real_files(corpus_formats, cpu, name, by_h5py):
    (path,) = corpus_formats.rglob(name)
    with h5py.File(path) as file:
        written = [member for member in datasets_of(path) if file[member].id.get_storage_size()]
    assert {check_dataset(path, cpu, member) for member in written} == {by_h5py}


# Filters


@pytest.mark.parametrize("filters", FILTERS)
def test_the_usual_filters_are_undone_without_h5py(path, cpu, read_loop, filters):
    arrays = {"tail": patchy("f8", (23, 11)), "blocks": patchy("u2", (9, 9001))}
    with h5py.File(path, "w") as file:
        add(file, "tail", arrays["tail"], chunks=(5, 7), **FILTERS[filters])
        add(file, "blocks", arrays["blocks"], chunks=(2, 9001), **FILTERS[filters])
    for name, array in arrays.items():
        check_equal(oracle(path, name), array)
        assert not check_dataset(path, cpu, name)


def test_a_filter_that_a_chunk_skipped_is_not_undone(path, cpu, read_loop):
    array = np.concatenate([noise("i4", (4, 64)), np.ones((4, 64), "i4")] * 2)
    save(path, array, chunks=(4, 64), **FILTERS["shuffle, lzf"])
    assert [entry.filter_mask for entry in stored_chunks(path).values()] == [2, 0, 2, 0]
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((12, 0), counts((4, 64)).tobytes(), filter_mask=3)
    assert not check_dataset(path, cpu)


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline": [(1, (1,)), (2, ())]},
        {"pipeline": [(1, (1,)), (32000, ()), (1, (1,))]},
        {"pipeline": [(3, ()), (1, (1,)), (3, ())]},
        {"shuffle": True, **hdf5plugin.Blosc("zlib")},
        hdf5plugin.Blosc("snappy"),
    ],
    ids=["shuffled last", "three compressors", "two checksums", "shuffled twice", "snappy"],
)
def test_unusual_pipelines_are_read_by_either_way(path, cpu, options):
    check_dataset(save(path, patchy("i4", (40, 50)), chunks=(16, 32), **options), cpu)


# Storage that was never written


@pytest.mark.parametrize("userblock_size", [None, 512])
@pytest.mark.parametrize("fill", [None, -7])
def test_an_unwritten_contiguous_dataset_holds_its_fill_value(path, cpu, userblock_size, fill):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        add(file, "x", shape=(3, 4), dtype=">i2", fillvalue=fill)
        add(file, "y", VALUES)
    assert oracle(path).tolist() == [[fill or 0] * 4] * 3
    check_dataset(path, cpu)


@pytest.mark.parametrize("filters", ["none", "shuffle, deflate"])
@pytest.mark.parametrize(
    ("dtype", "fill"), [(">i4", -7), ("f4", np.nan), ("f8", -0.0), ("c8", 1 - 2j), ("S3", b"ab")]
)
def test_unwritten_chunks_hold_the_files_fill_value(path, cpu, filters, dtype, fill):
    with h5py.File(path, "w") as file:
        options = {"chunks": (2, 4), "fillvalue": fill, **FILTERS[filters]}
        add(file, "x", shape=(7, 10), dtype=dtype, **options)[3:5, 3:9] = noise(dtype, (2, 6))
        add(file, "nothing", shape=(7, 10), dtype=dtype, **options)
    assert not check_dataset(path, cpu)
    check_dataset(path, cpu, "nothing")


def test_the_fill_of_a_box_is_not_the_files(path, cpu):
    with h5py.File(path, "w") as file:
        add(file, "x", shape=(4,), dtype="i4", chunks=(2,), fillvalue=5)[:2] = 1
    source = ns.Files(path, region=ns.Box(-1, 6), fill=9)
    assert read(source, cpu)[0].tolist() == [[9, 1, 1, 5, 5, 9]]


@pytest.mark.parametrize("chunks", [None, (2, 4)])
def test_a_fill_value_that_is_never_written_gives_zeros(path, cpu, chunks):
    with h5py.File(path, "w") as file:
        options = {"chunks": chunks, "fillvalue": 7, "fill_time": "never"}
        dataset = add(file, "x", shape=(6, 4), dtype="i4", **options)
        if chunks:
            dataset[2:4] = 1
    assert not oracle(path)[0].any()
    check_dataset(path, cpu)


def test_an_undefined_fill_value_gives_zeros(path, cpu):
    with h5py.File(path, "w") as file:
        add(file, "x", shape=(6, 4), dtype="i4", chunks=(2, 4), fillvalue=0x5A5A5A5A)[2:4] = 1
    # h5py cannot leave it undefined, so the two messages that hold it are edited.
    data, value = path.read_bytes(), b"\4\0\0\0ZZZZ"
    assert data.count(b"\1" + value) == 1
    old = data.rindex(value) - 8
    path.write_bytes((data[:old] + bytes(2) + data[old + 2 :]).replace(b"\1" + value, bytes(9)))
    with h5py.File(path) as file:
        assert file["x"].id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
    check_dataset(path, cpu)


def test_a_dataset_that_shrank_and_grew_shows_no_old_values(path, cpu):
    with h5py.File(path, "w") as file:
        dataset = add(file, "x", VALUES, chunks=(3, 4), maxshape=(None, None), fillvalue=-1)
        dataset.resize((4, 5))
        dataset.resize((8, 6))
    assert not check_dataset(path, cpu)


# Addresses


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [512, 1024, 1 << 17])
def test_data_is_found_behind_a_user_block(path, cpu, layout, size):
    save(path, VALUES, userblock_size=size, **LAYOUTS[layout])
    with path.open("r+b") as file:
        file.write(b"# Anything may be written here.\n")
    assert check_dataset(path, cpu) == (layout == "left to h5py")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_user_block_may_be_put_before_a_finished_file(path, cpu, layout):
    path.write_bytes(bytes(512) + save(path, VALUES, **LAYOUTS[layout]).read_bytes())
    check_equal(oracle(path), VALUES)
    check_dataset(path, cpu)


@pytest.mark.parametrize("filters", ["none", "deflate"])
@pytest.mark.parametrize("libver", ["earliest", "v110", "latest"])
@pytest.mark.parametrize("unlimited", ["", "0", "1", "2", "01", "12"])
def test_every_kind_of_chunk_index_is_followed(path, cpu, filters, libver, unlimited):
    array = counts((5, 7, 6))
    maxshape = [None if str(axis) in unlimited else n + 3 for axis, n in enumerate(array.shape)]
    save(path, array, libver=libver, chunks=(2, 3, 4), maxshape=maxshape, **FILTERS[filters])
    misplaced = libver != "earliest" and unlimited in ("1", "2")
    assert check_dataset(path, cpu) == misplaced


@pytest.mark.parametrize("filters", ["none", "deflate"])
def test_a_single_chunk_needs_no_index(path, cpu, filters):
    save(path, VALUES, libver="latest", chunks=VALUES.shape, **FILTERS[filters])
    assert not check_dataset(path, cpu)


def test_chunks_may_lie_in_any_order_and_be_larger_than_the_array(path, cpu):
    with h5py.File(path, "w", rdcc_nbytes=0) as file:
        dataset = add(file, "x", shape=(300, 3), dtype="i4", chunks=(1, 8), maxshape=(300, 8))
        for row in np.random.default_rng(0).permutation(300):
            dataset.id.write_direct_chunk((row, 0), counts((8,), row).tobytes())
    assert not check_dataset(path, cpu)


def test_a_compact_dataset_is_left_to_h5py(path, engine):
    assert check_dataset(save(path, VALUES, layout=h5py.h5d.COMPACT), engine)


@pytest.mark.parametrize(
    "options",
    [{"scaleoffset": 0}, hdf5plugin.BZip2(), hdf5plugin.Blosc2()],
    ids=["scale and offset", "bzip2", "blosc2"],
)
def test_other_filters_are_left_to_h5py(path, cpu, options):
    assert check_dataset(save(path, counts((40, 50)), chunks=(16, 32), **options), cpu)


def test_a_filter_that_nothing_knows_is_refused_by_number(path, cpu):
    with h5py.File(path, "w") as file:
        dataset = add(file, "odd", shape=(4,), dtype="u1", chunks=(4,), pipeline=[(399, ())])
        dataset.id.write_direct_chunk((0,), b"abcd")
    with pytest.raises(ns.FormatError, match=r"a\.h5.*odd.*399"):
        read(ns.Files(path), cpu)


# Other files


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_external_link_is_read_from_the_file_that_it_names(path, cpu, layout):
    save(path.with_name("b.h5"), {"data": VALUES}, **LAYOUTS[layout])
    with h5py.File(save(path, {"decoy": -VALUES}, **LAYOUTS[layout]), "r+") as file:
        file["x"] = h5py.ExternalLink("b.h5", "data")
        file["group"] = h5py.ExternalLink("b.h5", "/")
    check_equal(oracle(path), VALUES)
    check_dataset(path, cpu)
    check_dataset(path, cpu, "group/data")


@pytest.mark.parametrize(
    "link", [h5py.ExternalLink("gone.h5", "x"), h5py.SoftLink("/gone"), h5py.SoftLink("/odd")]
)
def test_a_link_that_leads_nowhere_is_an_error_and_spares_its_neighbours(path, cpu, link):
    with h5py.File(save(path, VALUES), "r+") as file:
        file["odd"] = link
    with pytest.raises(ns.Error, match=r"a\.h5.*odd"):
        read(ns.Files(path, member="odd"), cpu)
    check_dataset(path, cpu)


def test_external_storage_is_sought_from_the_working_directory(path, cpu):
    (work := path.with_name("work")).mkdir()
    (work / "raw.bin").write_bytes(b"abc" + VALUES.tobytes())
    with h5py.File(path, "w") as file:
        add(file, "x", shape=VALUES.shape, dtype="i4", external=[("raw.bin", 3, VALUES.nbytes)])
    with chdir(work):
        check_equal(oracle(path), VALUES)
        assert check_dataset(path, cpu)
        os.remove("raw.bin")
        with pytest.raises((ns.Error, OSError), match=r"a\.h5"):
            read(ns.Files(path), cpu)


def save_virtual(path):
    layout = h5py.VirtualLayout((3, *VALUES.shape), "i4")
    for k in range(2):
        save(path.with_name(f"part{k}.h5"), VALUES + k)
        layout[2 * k] = h5py.VirtualSource(f"part{k}.h5", "x", VALUES.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return path


def test_a_virtual_dataset_is_left_to_h5py(path, cpu):
    check_equal(oracle(save_virtual(path))[2], VALUES + 1)
    assert check_dataset(path, cpu)


def test_a_missing_source_of_a_virtual_dataset_does_not_pass_for_fill_values(path, cpu):
    save_virtual(path).with_name("part1.h5").unlink()
    with pytest.raises((ns.Error, OSError, ns.DataWarning), match=r"part1\.h5"):
        read(ns.Files(path), cpu)


@pytest.mark.parametrize("source", ["inner", "link"])
def test_nor_does_one_that_is_missing_behind_another_source(path, cpu, source):
    inner = save_virtual(path.with_name("inner.h5"))
    shape = oracle(inner).shape if source == "inner" else VALUES.shape
    with h5py.File(path.with_name("link.h5"), "w") as file:
        file["x"] = h5py.ExternalLink("part1.h5", "x")
    layout = h5py.VirtualLayout(shape, "i4")
    layout[:] = h5py.VirtualSource(f"{source}.h5", "x", shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    assert check_dataset(path, cpu)
    path.with_name("part1.h5").unlink()
    with pytest.raises(ns.FormatError, match=r"member 'x'.*(part1|link)\.h5' is missing"):
        read(ns.Files(path), cpu)


def test_nor_does_one_that_is_lost_between_passes(path, cpu):
    with ns.Reader(ns.Rows(save_virtual(path)), batch_size=3, engine=cpu) as reader:
        (batch,) = reader
        check_equal(batch.numpy(), oracle(path))
        path.with_name("part1.h5").unlink()
        with pytest.raises(ns.FormatError, match=r"member 'x'.*part1\.h5' is missing"):
            list(reader)


# Types


def changed(stored_type, **settings):
    stored_type = stored_type.copy()
    for name, value in settings.items():
        getattr(stored_type, f"set_{name}")(*np.atleast_1d(value).tolist())
    return stored_type


def record_of(stored_type):
    record = h5py.h5t.create(h5py.h5t.COMPOUND, stored_type.get_size())
    record.insert(b"a", 0, stored_type)
    return record


TWELVE_BITS = changed(h5py.h5t.STD_I16LE, precision=12, offset=2)
CONVERTED = {
    "12-bit integers": (TWELVE_BITS, noise("u2", (6,))),
    "a record of them": (record_of(TWELVE_BITS), noise("u2", (6,))),
    "24-bit integers": (changed(h5py.h5t.STD_I32LE, precision=24), noise("u4", (6,))),
    "bfloat16": (
        changed(h5py.h5t.IEEE_F32LE, fields=(15, 7, 8, 0, 7), precision=16, size=2),
        np.arange(0x3F80, 0x3F86, dtype="u2"),
    ),
    "strings padded with spaces": (
        changed(h5py.h5t.C_S1, size=4, strpad=h5py.h5t.STR_SPACEPAD),
        np.array([b"a   ", b"a b ", b"abcd", b"    ", b" a  ", b"ab  "]),
    ),
    "strings with bytes after their end": (
        changed(h5py.h5t.C_S1, size=4, strpad=h5py.h5t.STR_NULLTERM),
        np.array([b"a\0zz", b"ab\0z", b"abc\0", b"\0zzz", b"a\0\0\0", b"ab\0\0"]),
    ),
}


@pytest.mark.parametrize("kind", CONVERTED)
def test_types_that_hdf5_converts_are_left_to_h5py(path, cpu, kind):
    with h5py.File(path, "w") as file:
        add_typed(file, "x", *CONVERTED[kind], (6,))
    assert oracle(path).tobytes() != CONVERTED[kind][1].tobytes()
    assert check_dataset(path, cpu)


@pytest.mark.parametrize(("name", "dtype"), [("F32LE", "<c8"), ("F64BE", ">c16")])
def test_the_complex_types_of_hdf5_2_are_read_directly(path, cpu, name, dtype):
    if not hasattr(h5py.h5t, "COMPLEX"):
        pytest.skip("needs HDF5 2.0")
    array = (VALUES * (1 - 2j)).astype(dtype)
    with h5py.File(path, "w", libver="latest") as file:
        add_typed(file, "x", getattr(h5py.h5t, f"COMPLEX_IEEE_{name}"), array, array.shape)
    check_equal(oracle(path).astype(dtype[1:]), array)
    assert not check_dataset(path, cpu)


@pytest.mark.parametrize("names", [("r", "i"), ("i", "r"), ("real", "imag"), ("real", "img")])
def test_only_a_record_of_r_and_i_is_complex(path, cpu, names):
    pairs = counts((5, 6), dtype="f4").view([(name, "f4") for name in names])
    assert not check_dataset(save(path, pairs), cpu)
    assert (ns.Files(path).dtype == "c8") == (names == ("r", "i"))
    if names[0] == "real":
        check_equal(ns.Files(path, dtype="c8")[0], pairs.view("c8"))


def test_a_named_type_is_no_member(path, cpu):
    with h5py.File(path, "w") as file:
        file["type"] = np.dtype("i4,f4")
        add(file, "x", noise("i4,f4", (4,)), dtype=file["type"])
    check_equal(ns.Files(path)[0], oracle(path))


@pytest.mark.parametrize(
    "dtype",
    [
        h5py.string_dtype(),
        h5py.vlen_dtype("i4"),
        h5py.ref_dtype,
        np.dtype([("a", "i4"), ("b", h5py.string_dtype())]),
        np.dtype((h5py.string_dtype(), (2,))),
    ],
    ids=["strings", "sequences", "references", "in a record", "in an array type"],
)
def test_variable_lengths_and_references_are_refused_and_spare_their_neighbours(path, cpu, dtype):
    with h5py.File(save(path, VALUES), "r+") as file:
        add(file, "odd", shape=(3,), dtype=dtype)
    for source in (ns.Files, ns.Rows):
        with pytest.raises(ns.UnsupportedDTypeError, match=r"a\.h5.*odd"):
            read(source(path, member="odd"), cpu)
    check_dataset(path, cpu)


def test_an_empty_dataspace_is_refused(path, cpu):
    with h5py.File(path, "w") as file:
        file["odd"] = h5py.Empty("f4")
    with pytest.raises(ns.Error, match=r"a\.h5.*odd"):
        read(ns.Files(path, member="odd"), cpu)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,) * 32])
def test_scalars_and_arrays_without_items_are_read(path, engine, shape):
    check_dataset(save(path, noise(">f4", shape)), engine)


# Formats that are built on HDF5


def test_matlab_arrays_are_neither_transposed_nor_interpreted(tmp_path, cpu):
    arrays = {"double": counts((3, 2), dtype="f8"), "logical": np.eye(2, dtype="u1")}
    arrays |= {"char": np.array([[104], [105]], "u2"), "empty": np.array([0, 3], "u8")}
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        for name, array in arrays.items():
            add(file, name, array, layout=h5py.h5d.COMPACT).attrs["MATLAB_class"] = np.bytes_(name)
        file["empty"].attrs["MATLAB_empty"] = np.uint8(1)
        add(file, "large", VALUES, chunks=4, compression=3)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file, Platform: GLNXA64".ljust(124) + b"\0\2IM")
    for name, array in arrays.items():
        check_equal(ns.Files(path, member=name)[0], array)
    assert not check_dataset(path, cpu, "large")


def test_netcdf_variables_are_neither_scaled_nor_masked_nor_lengthened(tmp_path, cpu):
    with h5py.File(path := tmp_path / "a.nc", "w", track_order=True) as file:
        time = add(file, "time", shape=(9,), dtype=">f4", maxshape=(None,))
        time.make_scale("This is a netCDF dimension but not a netCDF variable.         9")
        options = {"chunks": (1, 10), "maxshape": (None, 10), "fillvalue": 3}
        t2m = add(file, "t2m", VALUES, **options, **FILTERS["fletcher, shuffle, deflate"])
        t2m.attrs.update(scale_factor=0.5, add_offset=273.0, _FillValue=3)
        t2m.dims[0].attach_scale(time)
    assert not check_dataset(path, cpu, "t2m")
    check_equal(read(ns.Rows(path, member="t2m"), cpu)[0], VALUES)
    check_dataset(path, cpu, "time")


# Members


def test_a_member_is_a_path_and_may_be_left_out_where_there_is_one_array(tmp_path, cpu):
    with h5py.File(save(path := tmp_path / "a.npy", {"entry/é 1/data": VALUES}), "r+") as file:
        file.create_group("notes").attrs["author"] = "someone"
        file["soft"] = h5py.SoftLink("/entry/é 1")
    for member in (None, "entry/é 1/data", "/entry/é 1/data", "soft/data"):
        check_equal(read(ns.Files(path, member=member), cpu)[0][0], VALUES)


@pytest.mark.parametrize("member", [None, "absent", "entry", "entry/first/below"])
def test_a_member_that_is_no_array_is_refused_with_the_names_of_those_that_are(path, cpu, member):
    save(path, {"entry/first": VALUES, "second": VALUES})
    with pytest.raises(ns.MismatchError, match=r"a\.h5.*entry/first.*second"):
        read(ns.Files(path, member=member), cpu)


def test_a_file_without_arrays_is_refused(path, cpu):
    with pytest.raises(ns.Error, match=r"a\.h5"):
        read(ns.Files(save(path, {})), cpu)


def test_a_group_that_holds_itself_is_listed_once(path, cpu):
    with h5py.File(save(path, {"group/x": VALUES}), "r+") as file:
        file["group/again"] = file["group"]
    check_equal(ns.Files(path)[0], VALUES)


def test_a_folder_of_hdf5_files_is_refused_with_the_pattern_to_pass(path):
    save(path, VALUES)
    with pytest.raises(FileNotFoundError, match=r"pattern='\*\.h5'"):
        len(ns.Files(path.parent, member="x"))
    check_equal(ns.Files(path.parent, member="x", pattern="*.h5")[0], VALUES)


def test_an_h5py_dataset_is_refused_with_the_source_to_use(path):
    with h5py.File(save(path, VALUES)) as file, pytest.raises(TypeError, match=r"Rows\(.*member="):
        ns.Reader(file["x"], device="cpu")
