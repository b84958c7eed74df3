"""Random HDF5 datasets under random options, against h5py and NumPy."""

import h5py
import numpy as np
import pytest

import npystream as ns
from tests.support.crops import cropped
from tests.support.hdf5_files import (
    FILTERS,
    LAYOUTS,
    add,
    check_dataset,
    check_same,
    oracle,
    patchy,
)
from tests.support.kinds import windows
from tests.support.selections import (
    pick,
    random_array,
    random_region,
    random_slice,
    random_types,
    select,
)

PLAIN = "? i1 u2 >i2 i4 >u8 f2 f4 >f4 f8 c8 >c8 c16 S1 S7 V3".split()
TYPES = {
    **{name: np.dtype(name) for name in PLAIN},
    "long double": np.dtype("g"),
    "UTF-8": h5py.string_dtype("utf-8", 5),
    "enum": h5py.enum_dtype({"SOLID": 1, "GAS": 5}, "u1"),
    "big-endian enum": h5py.enum_dtype({"SOLID": 1, "GAS": 5}, ">i2"),
    "time": h5py.opaque_dtype(np.dtype("M8[s]")),
    "record": np.dtype([("tag", "u1"), ("pair", ">i2", (2,)), ("z", "c8"), ("ok", "?")]),
    "padded record": np.dtype([("tag", "u1"), ("value", ">f8"), ("name", "S3")], align=True),
    "nested record": np.dtype([("at", [("x", "f4"), ("y", ">f4")]), ("n", "u2")]),
    "array": np.dtype(("f4", (3,))),
    "big-endian matrix": np.dtype((">i2", (2, 3))),
}


@pytest.fixture(scope="module")
def cpu():
    with ns.Engine(device="cpu", threads=2) as engine:
        yield engine


def random_shape(rng):
    return tuple(rng.integers(1, pick(rng, 4, 9, 14), rng.integers(1, 5)).tolist())


def write(rng, path, array, dtype):
    """Store an array in some way that needs no h5py to read it, perhaps only in part."""
    shape, options = array.shape[: array.ndim - dtype.ndim], {}
    if rng.random() < 0.85:
        least = [-(-length // 4) for length in shape]
        chunks = [
            pick(rng, n, int(rng.integers(k, n + 1))) for k, n in zip(least, shape, strict=True)
        ]
        options = {"chunks": tuple(chunks), **FILTERS[pick(rng, *FILTERS)]}
        if rng.random() < 0.3:
            options["maxshape"] = (None, *shape[1:])
            options["chunks"] = (pick(rng, 1, chunks[0], shape[0] + 2), *chunks[1:])
    if dtype.kind in "iufc" and rng.random() < 0.5:
        options["fillvalue"] = dtype.type(5)
    libver, block = pick(rng, "earliest", "v110", "latest"), pick(rng, None, None, 512, 4096)
    with h5py.File(path, "w", libver=libver, userblock_size=block) as file:
        dataset = add(file, "x", shape=shape, dtype=dtype, **options)
        part = ()
        if rng.random() < 0.4:
            part = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in shape)
        dataset[part] = array[part]
    print(path.name, dtype, shape, options, libver, block, part)
    return path


def random_box(rng, shape):
    lengths = [int(rng.integers(1, n + 3)) for n in shape[: rng.integers(1, len(shape) + 1)]]
    if rng.random() < 0.5:
        return ns.RandomCrop(lengths)
    return ns.Box([int(rng.integers(-2, n + 1)) for n in shape[: len(lengths)]], lengths)


def check_case(rng, folder, engine):
    if rng.random() < 0.5:
        dtype, options = TYPES[pick(rng, *TYPES)], {}
    else:
        name, options = random_types(rng)
        dtype = np.dtype(name)
    shape, by_rows, paths = random_shape(rng), rng.random() < 0.6, []
    for k in range(rng.integers(1, 4)):
        own = (shape[0] + k * by_rows, *shape[1:], *dtype.shape)
        array = random_array(rng, dtype, own) if options else patchy(dtype.base, own, k)
        paths.append(write(rng, folder / f"{k}.h5", array, dtype))

    samples, cutting = [oracle(path) for path in paths], {}
    if by_rows:
        cutting["rows"] = pick(rng, slice(None), random_slice(rng, shape[0]))
        arrays = [array[cutting["rows"]] for array in samples]
        samples = [array[row, ...] for array in arrays for row in range(len(array))]
        if rng.random() < 0.4:
            cutting |= {"window": pick(rng, 1, 2, 3), "stride": pick(rng, 1, 2, 4)}
            samples = windows(arrays, cutting["window"], cutting["stride"])
    if not samples:
        return

    whole = select(samples[0], field=options.get("field")).shape
    if whole and rng.random() < 0.35:
        region = random_box(rng, whole)
        wanted = [cropped(select(s, **options), region, index=i) for i, s in enumerate(samples)]
    else:
        region = random_region(rng, whole)
        wanted = [select(sample, region=region, **options) for sample in samples]
    source = (ns.Rows if by_rows else ns.Files)(paths, region=region, **cutting, **options)
    order = {"shuffle": pick(rng, False, True, ns.Blocks(3, 2)), "batch_size": pick(rng, 1, 4, 50)}
    print(source, order)

    with ns.Reader(source, engine=engine, **order) as reader:
        found = {i: b[k].numpy() for b in reader for k, i in enumerate(b.indices.tolist())}
        assert "h5py" not in reader.stats().transport
    assert sorted(found) == list(range(len(wanted)))
    for index, sample in found.items():
        check_same(sample, wanted[index])
    check_same(source[-1], wanted[-1])


@pytest.mark.parametrize("seed", range(150))
def test_random_datasets_and_selections_match_h5py(tmp_path, cpu, seed):
    check_case(np.random.default_rng(seed), tmp_path, cpu)


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_they_match_on_each_device_and_read_loop(tmp_path, engine, read_loop, seed):
    check_case(np.random.default_rng(seed), tmp_path, engine)


@pytest.mark.parametrize("name", TYPES)
def test_every_type_arrives_as_h5py_gives_it(tmp_path, cpu, name):
    dtype = TYPES[name]
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for layout, options in LAYOUTS.items():
            dataset = add(file, layout, shape=(7, 5), dtype=dtype, **options)
            dataset[:5] = patchy(dtype.base, (5, 5, *dtype.shape))
    for layout in LAYOUTS:
        assert check_dataset(path, cpu, layout) == (layout == "left to h5py")
