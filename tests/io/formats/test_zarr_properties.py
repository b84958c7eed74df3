"""Random Zarr stores, and those of other writers, against zarr-python."""

import json

import numpy as np
import pytest

import npystream as ns
from tests.support.passes import values_of
from tests.support.samples import check_equal, noise
from tests.support.zarr_stores import CHECKSUMS, COMPRESSORS, create, oracle, unwarned, whole

NUMBERS = "i1 u1 <i2 >u2 <u4 >i4 <i8 >u8 <f2 >f2 <f4 >f4 <f8 >f8 <c8 >c8 <c16 >c16".split()
OTHERS = "? ? <M8[ms] >M8[D] <m8[10s] S5 <U3 >U2 V3 u1,<c8".split()
RECORDS = {2: [("a", ">i2"), ("b", "<f8")], 3: [("a", [("x", "<i2"), ("y", "?")]), ("b", "S2")]}
"""Those that zarr-python can read in one version alone."""


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def values(rng, dtype, shape):
    """Return finite values that compress a little."""
    if dtype.names:
        array = np.zeros(shape, dtype)
        for name in dtype.names:
            array[name] = values(rng, dtype[name], shape)
        return array
    if dtype.kind == "V":
        return noise(dtype, shape, rng.integers(100))
    if dtype.kind in "fc":
        real, imaginary = rng.normal(0, 20, (2, *shape))
        return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)
    numbers = np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 120, shape))
    return numbers.astype(dtype)


def draw_fill(rng, dtype):
    odd = {
        "f": [np.nan, np.inf, -np.inf, -0.0],
        "c": [complex(np.nan, 1), complex(-np.inf, np.inf)],
        "i": [np.iinfo(dtype).min] if dtype.kind == "i" else [],
        "u": [np.iinfo(dtype).max] if dtype.kind == "u" else [],
    }
    return pick(rng, [None, values(rng, dtype, ())[()], *odd.get(dtype.kind, [])])


def draw_filters(rng, dtype, version):
    """Return filters that zarr-python can undo for this type."""
    name, choices = dtype.str, [[]]
    if dtype.kind in "iu" and (version == 2 or dtype.isnative):
        choices += [[("delta", {"dtype": name})]]
        if version == 2 and dtype.itemsize < 8:
            choices += [[("delta", {"dtype": name, "astype": "<i8"})]]
    if dtype.kind == "f" and dtype.isnative and dtype.itemsize > 2:
        scaled = ("fixedscaleoffset", {"offset": 3, "scale": 10, "dtype": name, "astype": "<i2"})
        choices += [
            [scaled],
            [scaled, ("delta", {"dtype": "<i2"})],
            [("delta", {"dtype": name})],
            [("quantize", {"digits": 1, "dtype": name})],
            [("bitround", {"keepbits": 5})],
            [("astype", {"encode_dtype": "<f2", "decode_dtype": name})],
        ]
    if dtype.kind == "b":
        choices += [["packbits"]]
    return pick(rng, choices)


def draw_codecs(rng, dtype, filtered):
    codecs = []
    if not filtered and rng.random() < 0.2:
        codecs.append(("shuffle", {"elementsize": dtype.itemsize}))
    if rng.random() < 0.85:
        name = pick(rng, list(COMPRESSORS))
        inner = pick(rng, ["blosclz", "lz4", "lz4hc", "zlib", "zstd"])
        options = {
            "blosc": {"cname": inner, "shuffle": pick(rng, [0, 1, 2])},
            "zstd": {"checksum": pick(rng, [False, True])},
        }
        codecs.append((name, options.get(name, {})))
    if rng.random() < 0.35:
        codecs.insert(pick(rng, [len(codecs), max(len(codecs) - 1, 0)]), pick(rng, CHECKSUMS))
        if codecs[-1][0] == "shuffle":
            codecs.reverse()
    return codecs


def draw_store(rng):
    """Return the arguments of ``create``."""
    version, ndim = pick(rng, [2, 3, 3]), pick(rng, [0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])
    kinds = [["<f4", "<f8"], NUMBERS, NUMBERS, [*OTHERS, RECORDS[version]]]
    dtype = np.dtype(pick(rng, pick(rng, kinds)))
    shape = tuple(rng.integers(1, [0, 200, 24, 9, 6][ndim], ndim).tolist()) if ndim else ()
    chunks = tuple(int(rng.integers(n // [0, 7, 4, 3, 2][ndim] + 1, n + 3)) for n in shape)
    filters = draw_filters(rng, dtype, version) if ndim else []
    encodings = [("v2", "."), ("v2", "/")] + [("default", "/"), ("default", ".")] * (version - 2)
    case = {
        "dtype": dtype,
        "shape": shape,
        "chunks": chunks,
        "version": version,
        "fill_value": draw_fill(rng, dtype),
        "filters": filters,
        "codecs": draw_codecs(rng, dtype, filters),
        "keys": pick(rng, encodings),
    }
    if ndim and rng.random() < 0.4:
        case["order"] = "F" if version == 2 else rng.permutation(ndim).tolist()
    # zarr-python cannot put records or bare bytes in shards.
    if ndim and version == 3 and dtype.kind != "V" and rng.random() < 0.55:
        case["per_shard"] = rng.integers(1, 4, ndim).tolist()
        case |= {"index": pick(rng, ["start", "end"]), "index_checksum": pick(rng, [True, False])}
    return case


def draw_span(rng, length, step=None):
    start = int(rng.integers(length))
    return slice(start, int(rng.integers(start, length)) + 1, step)


def draw_region(rng, shape):
    """Return an index that means the same to NumPy as to a source."""
    named = shape[: rng.integers(len(shape) + 1)] if rng.random() < 0.3 else shape
    region = [draw_span(rng, n, pick(rng, [None, None, 2, 3])) for n in named]
    if region:
        axis = rng.integers(len(region))
        chosen = rng.integers(-shape[axis], shape[axis], 3).tolist()
        region[axis] = pick(rng, [region[axis], chosen, chosen[0], np.s_[::-1], np.s_[-2::-2]])
    return tuple(region)


def write_store(rng, path):
    """Write a random store, of which half the time only a box has chunks."""
    case = draw_store(rng)
    print(case)
    box = tuple(draw_span(rng, n) for n in case["shape"]) if rng.random() < 0.5 else ...
    with unwarned():
        create(path, **case)[box] = values(rng, case["dtype"], case["shape"])[box]
    return oracle(path)


@pytest.fixture(scope="module")
def engine():
    with ns.Engine(device="cpu", threads=2) as engine:
        yield engine


def check_random_store(seed, path, engine):
    rng = np.random.default_rng(seed)
    wanted = write_store(rng, path)
    check_equal(values_of(ns.Files(path), engine), wanted[None])
    if wanted.ndim:
        print(region := draw_region(rng, wanted.shape))
        check_equal(whole(path, region=region), wanted[(*region, ...)])
        print(region := draw_region(rng, wanted.shape[1:]))
        order = rng.integers(len(wanted), size=9).tolist()
        found = values_of(ns.Rows(path, region=region), engine, sampler=order)
        check_equal(found, wanted[order][:, *region])


@pytest.mark.parametrize("seed", range(120))
def test_a_random_store_is_read_whole_by_region_and_by_rows(tmp_path, engine, seed):
    check_random_store(seed, tmp_path / "a.zarr", engine)


@pytest.mark.parametrize("read_loop", ["python"], indirect=True)
@pytest.mark.parametrize("seed", range(1000, 1030))
def test_a_random_store_is_read_without_the_extension(tmp_path, read_loop, seed):
    with ns.Engine(device="cpu", threads=2) as engine:
        check_random_store(seed, tmp_path / "a.zarr", engine)


@pytest.mark.parametrize("seed", range(2000, 2015))
def test_a_random_store_is_read_to_a_gpu(tmp_path, gpu, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "a.zarr"
    wanted = write_store(rng, path)
    check_equal(values_of(ns.Files(path), None, device=gpu), wanted[None])


def arrays_in(folder):
    found = [file.parent for file in folder.rglob(".zarray")]
    for file in folder.rglob("zarr.json"):
        found += [file.parent] * (json.loads(file.read_text())["node_type"] == "array")
    return sorted(found)


def test_every_array_of_other_writers_is_read(corpus_formats, device):
    paths = arrays_in(corpus_formats)
    assert paths
    for path in paths:
        print(path)
        wanted = oracle(path)
        check_equal(values_of(ns.Files(path), None, device=device), wanted[None])
        check_equal(values_of(ns.Rows(path), None, device=device), wanted)
        region = (np.s_[1::2],) * wanted.ndim
        check_equal(whole(path, region=region), wanted[region])


async def test_every_group_of_other_writers_gives_all_its_arrays(corpus_formats, engine):
    arrays = arrays_in(corpus_formats)
    described = [*corpus_formats.rglob(".zgroup"), *corpus_formats.rglob("zarr.json")]
    groups = sorted({file.parent for file in described} - set(arrays))
    assert groups
    for group in groups:
        members = [path.relative_to(group).as_posix() for path in arrays if group in path.parents]
        found = await engine.load_all(group)
        assert sorted(found) == sorted(members)
        for member in members:
            check_equal(found[member], wanted := oracle(group, member))
            check_equal(whole(group, member=member), wanted)
