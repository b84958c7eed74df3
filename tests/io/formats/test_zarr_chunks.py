"""Which of a Zarr store's chunks are read, and how often."""

import re

import numpy as np
import pytest

import npystream as ns
from tests.support.harness import eventually
from tests.support.samples import check_equal, noise
from tests.support.zarr_stores import LAYOUTS, chunk_files, ramp, save

VALUES = noise("u1", (256, 16384))
CHUNKS = (16, 8192)
CHUNK = 16 * 8192
"""The bytes of one of the 32 chunks, which do not compress."""
SMALL = "2MiB"
"""A budget that cannot hold them all."""


@pytest.fixture(scope="module", params=LAYOUTS)
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("chunks") / "a.zarr"
    return save(path, VALUES, CHUNKS, **LAYOUTS[request.param])


def one_pass(source, host_memory="1GiB", **options):
    """Return the indices and values of a pass, and how many chunks' worth of bytes it read."""
    with (
        ns.Engine(device="cpu", threads=2, host_memory=host_memory) as engine,
        ns.Reader(source, engine=engine, **{"batch_size": 5} | options) as reader,
    ):
        pairs = [(batch.indices, batch.numpy().copy()) for batch in reader]
        return *map(np.concatenate, zip(*pairs, strict=True)), reader.stats().bytes_read / CHUNK


@pytest.mark.parametrize(
    ("region", "chunks"),
    [
        (np.s_[17, 5], 1),
        (np.s_[16:32, 8192:], 1),
        (np.s_[31:33, 8191:8193], 4),
        (np.s_[:, :1], 16),
        (np.s_[::100], 6),
        (np.s_[[255, 0, 254], -1:], 2),
        (np.s_[5:5], 0),
    ],
    ids=str,
)
def test_a_region_reads_only_the_chunks_that_it_touches(path, region, chunks):
    _, found, read = one_pass(ns.Files(path, region=region))
    check_equal(found[0, ...], VALUES[(*np.index_exp[region], ...)])
    assert read == pytest.approx(chunks, abs=0.2)


@pytest.mark.parametrize("shuffle", [False, ns.Blocks(16, 2)], ids=str)
@pytest.mark.parametrize("host_memory", ["1GiB", SMALL])
def test_in_order_or_in_blocks_each_chunk_is_read_once(path, shuffle, host_memory):
    indices, found, read = one_pass(ns.Rows(path), host_memory, shuffle=shuffle)
    check_equal(found, VALUES[indices])
    assert read == pytest.approx(32, abs=0.5)


def test_overlapping_windows_share_their_chunks(path):
    indices, found, read = one_pass(ns.Rows(path, window=4, stride=3, region=np.s_[:, :9]))
    check_equal(found, VALUES[3 * indices[:, None] + np.arange(4), :9])
    assert read == pytest.approx(16, abs=0.5)


def test_a_wasteful_shuffle_warns_and_gives_blocks_that_mend_it(path):
    with pytest.warns(ns.DataWarning, match="Blocks") as caught:
        indices, found, wasteful = one_pass(ns.Rows(path), SMALL, shuffle=True)
    check_equal(found, VALUES[indices])
    (warning,) = caught
    assert warning.filename == __file__
    size, window = re.search(r"Blocks\(\D*(\d+), \D*(\d+)\)", str(warning.message)).groups()
    *_, read = one_pass(ns.Rows(path), SMALL, shuffle=ns.Blocks(int(size), int(window)))
    assert read < 33 < wasteful


def test_a_shuffle_of_whole_chunks_does_not_warn(path):
    *_, read = one_pass(ns.Rows(path, window=16, stride=16), SMALL, shuffle=True, batch_size=1)
    assert read == pytest.approx(32, abs=0.5)


def test_decoded_chunks_count_against_the_budget_and_are_given_back(path):
    with ns.Engine(device="cpu", threads=2, host_memory=SMALL) as engine:
        with ns.Reader(ns.Rows(path, region=np.s_[:1]), engine=engine) as reader:
            held = [engine.stats().host_bytes for _ in reader]
        assert CHUNK <= max(held) <= 2 << 20
        eventually(lambda: not engine.stats().host_bytes, "the chunks to be given back")


def test_looking_at_a_source_reads_no_chunk(tmp_path):
    path = save(tmp_path / "a.zarr", ramp((4, 3)), (2, 3), codecs=["zstd"])
    for file in chunk_files(path):
        file.write_bytes(b"damaged")
    rows = ns.Rows(path)
    assert (len(rows), rows.shape, rows.dtype) == (4, (3,), "i4")
