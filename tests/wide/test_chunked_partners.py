"""Zarr stores that TensorStore writes, and the PyTorch and Ray adapters on chunked arrays."""

import pickle

import h5py
import ml_dtypes
import numpy as np
import pytest
import ray
import tensorstore
import torch
from ray.data.block import BlockAccessor

import npystream as ns
from npystream.adapters._ray_source import NpyDatasource
from npystream.adapters.torch import DataLoader
from tests.support.passes import values_of
from tests.support.processes import python
from tests.support.samples import check_equal, noise
from tests.support.zarr_stores import ramp, save, whole

# Ray sets options that it has itself deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")

PSI = ramp((23, 3, 4), "c8") * (1 - 2j)
BIG = {"name": "bytes", "configuration": {"endian": "big"}}
TRANSPOSE = {"name": "transpose", "configuration": {"order": [2, 0, 1]}}


def sharding(*codecs, **options):
    options |= {"chunk_shape": [2, 3, 2], "codecs": list(codecs)}
    return {"codecs": [{"name": "sharding_indexed", "configuration": options}]}


METADATA = {
    "v2": ("zarr", {}),
    "v2, plain": ("zarr", {"compressor": None, "order": "F", "dimension_separator": "/"}),
    "v2, zlib": ("zarr", {"compressor": {"id": "zlib"}}),
    "v2, zstd": ("zarr", {"compressor": {"id": "zstd"}}),
    "v2, bz2": ("zarr", {"compressor": {"id": "bz2"}}),
    "v3": ("zarr3", {}),
    "v3, old keys": ("zarr3", {"chunk_key_encoding": {"name": "v2"}}),
    "v3, gzip": ("zarr3", {"codecs": [TRANSPOSE, BIG, "gzip", "crc32c"]}),
    "v3, blosc": ("zarr3", {"codecs": ["blosc"]}),
    "v3, zstd": ("zarr3", {"codecs": ["zstd"]}),
    "sharded": ("zarr3", sharding("zstd")),
    "sharded, index first": ("zarr3", sharding(TRANSPOSE, BIG, index_location="start")),
    "sharded, big-endian index": ("zarr3", sharding("gzip", index_codecs=[BIG])),
}


def written(path, layout, dtype, fill):
    """Have TensorStore write part of an array, and return all of it as TensorStore reads it."""
    driver, metadata = METADATA[layout]
    store = tensorstore.open(
        {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata},
        create=True,
        dtype=np.dtype(dtype),
        shape=(11, 7, 5),
        fill_value=np.array(fill, dtype),
        chunk_layout=tensorstore.ChunkLayout(write_chunk_shape=(4, 6, 4)),
    ).result()
    store[3:7, 1:].write(noise(dtype, (4, 6, 5))).result()
    return np.asarray(store.read().result())


@pytest.mark.parametrize("layout", METADATA)
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("?", True), ("i2", -3), ("f4", np.nan), ("c16", 1 - 2j), (ml_dtypes.bfloat16, 1.5)],
    ids=str,
)
def test_what_tensorstore_writes_is_read(tmp_path, engine, layout, dtype, fill):
    wanted = written(tmp_path, layout, dtype, fill)
    check_equal(values_of(ns.Rows(tmp_path), engine), wanted)
    check_equal(whole(tmp_path, region=np.s_[2:9:3, 4:, -1]), wanted[2:9:3, 4:, -1])


@pytest.mark.parametrize("layout", ["v2", "v3"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("fill", [np.nan, -2.0])
def test_tensorstores_small_floats_arrive_with_their_types(tmp_path, layout, name, fill):
    wanted = written(tmp_path, layout, getattr(ml_dtypes, name), fill)
    check_equal(whole(tmp_path), wanted)
    (tensor,) = DataLoader(tmp_path, device="cpu")
    assert tensor.dtype == getattr(torch, name)


@pytest.fixture(params=["hdf5", "zarr"])
def path(request, tmp_path):
    """A file or a store whose member ``psi`` is in compressed chunks."""
    if request.param == "zarr":
        return save(tmp_path / "a.zarr", PSI, (4, 2, 4), member="psi", codecs=["zstd"], per_shard=2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("psi", data=PSI, chunks=(4, 2, 4), compression="gzip", shuffle=True)
    return tmp_path / "a.h5"


def test_the_loader_shuffles_and_resumes(path):
    def loader():
        options = {"shuffle": ns.Blocks(4, 2), "with_indices": True, "device": "cpu"}
        return DataLoader(ns.Rows(path, member="psi"), 5, num_workers=2, **options)

    first, second = loader(), loader()
    taken = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    values, indices = (torch.cat(parts).numpy() for parts in zip(*taken, *second, strict=True))
    assert sorted(indices) == list(range(len(PSI)))
    check_equal(values, PSI[indices])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_source_works_in_pytorchs_workers(path, start):
    code = """
        import sys, warnings
        import torch
        import npystream as ns

        warnings.filterwarnings("ignore", ".*(fork|worker processes)")
        source = ns.Rows(sys.argv[1], member="psi")
        next(iter(ns.Reader(source, device="cpu")))  # so that the parent has threads and chunks
        loader = torch.utils.data.DataLoader(
            source, 5, num_workers=2, multiprocessing_context=sys.argv[2]
        )
        print(torch.cat(list(loader)).numpy().tobytes().hex())
    """
    assert python(code, path, start) == PSI.tobytes().hex()


@pytest.mark.parametrize("parallelism", [1, 5, 100])
def test_rays_tasks_cover_every_row_once(path, parallelism):
    tasks = NpyDatasource(ns.Rows(path, member="psi"), seed=0).get_read_tasks(parallelism)
    blocks = [block for task in pickle.loads(ray.cloudpickle.dumps(tasks)) for block in task()]
    found = [BlockAccessor.for_block(block).to_numpy()["data"] for block in blocks]
    check_equal(np.concatenate(found), PSI)
