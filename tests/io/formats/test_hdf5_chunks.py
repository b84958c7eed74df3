"""How many of an HDF5 dataset's chunks are read, and the warning when that would be too many."""

import re
from itertools import islice

import h5py
import numpy as np
import pytest

import npystream as ns
from tests.support.counting import KIB, MIB, allocations
from tests.support.hdf5_files import FILTERS, add, counts, read, ruin_chunk, save, stored_chunks
from tests.support.samples import check_equal, noise

VALUES = noise("u1", (1024, 64, 64)) & 15
"""4 MiB, which compress to about half."""
CHUNKS = {"rows": (1, 64, 64), "slabs": (16, 64, 64), "tiles": (32, 32, 32)}
SMALL = 2 * MIB
"""A budget whose half holds a few chunks, but not the array."""
METADATA = 192 * KIB
"""What may be read besides the chunks: headers, the index, and the values of the fingerprint."""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with h5py.File(path := tmp_path_factory.mktemp("chunks") / "a.h5", "w") as file:
        for name, chunks in CHUNKS.items():
            add(file, name, VALUES, chunks=chunks, **FILTERS["zstd"])
        add(file, "contiguous", VALUES)
    return path


@pytest.fixture
def small(device):
    with ns.Engine(device=device, threads=2, host_memory=SMALL) as engine:
        yield engine


def stored_bytes(path, member, region=()):
    """Return the size in the file of the chunks that a region touches."""
    touched, total = np.zeros(VALUES.shape, bool), 0
    touched[region] = True
    for first, entry in stored_chunks(path, member).items():
        inside = tuple(slice(at, at + n) for at, n in zip(first, CHUNKS[member], strict=True))
        total += entry.size * touched[inside].any()
    return total


@pytest.mark.parametrize(
    ("member", "region"),
    [
        ("rows", np.s_[500:520]),
        ("rows", np.s_[::-16]),
        ("slabs", np.s_[[1000, 3, 500, 4]]),
        ("slabs", np.s_[::256, 5]),
        ("tiles", np.s_[:, 40:50, :32]),
        ("tiles", np.s_[30:34, 31:33, 31:33]),
    ],
    ids=str,
)
def test_a_region_reads_only_its_chunks(path, engine, member, region):
    values, stats = read(ns.Files(path, member=member, region=region), engine)
    check_equal(values[0], VALUES[region])
    assert 0 <= stats.bytes_read - stored_bytes(path, member, region) < METADATA


def test_a_region_of_each_row_reads_only_its_chunks(path, small):
    source = ns.Rows(path, member="tiles", region=ns.Box((40, -2), (8, 8)))
    values, stats = read(source, small)
    check_equal(values[..., 2:], VALUES[:, 40:48, :6])
    assert stats.bytes_read < stored_bytes(path, "tiles", np.s_[:, 40, 0]) + METADATA


async def test_chunks_outside_a_region_are_not_decoded(tmp_path, engine):
    array = counts((12, 12))
    path = save(tmp_path / "a.h5", array, chunks=4, compression=1)
    for first in [(4, 0), (4, 4), (4, 8), (0, 4), (8, 4)]:
        ruin_chunk(path, first)
    corners = np.s_[1::9, [11, 0]]
    check_equal(await engine.load(path, region=corners), array[corners])
    check_equal(ns.Rows(path, region=np.s_[8:])[9], array[9, 8:])


@pytest.mark.parametrize("member", CHUNKS)
@pytest.mark.parametrize("order", ["in order", "in blocks"])
def test_each_chunk_is_read_once_though_the_array_does_not_fit(path, small, member, order):
    shuffle = order == "in blocks" and ns.Blocks(CHUNKS[member][0], 3)
    values, stats = read(ns.Rows(path, member=member), small, batch_size=12, shuffle=shuffle)
    check_equal(values, VALUES)
    assert 0 <= stats.bytes_read - stored_bytes(path, member) < METADATA


def test_overlapping_windows_read_each_chunk_once(path, small):
    source = ns.Rows(path, member="slabs", window=5, stride=2, region=np.s_[:, 0])
    values, stats = read(source, small, batch_size=12)
    check_equal(values[:, 4], VALUES[4::2, 0])
    assert stats.bytes_read < stored_bytes(path, "slabs") + METADATA


def test_stacked_members_read_each_chunk_once(path, small):
    values, stats = read(ns.Rows(path, member=["slabs", "tiles"]), small, batch_size=12)
    check_equal(values, np.stack([VALUES, VALUES], 1))
    chunks = stored_bytes(path, "slabs") + stored_bytes(path, "tiles")
    assert stats.bytes_read < chunks + 2 * METADATA


def test_an_array_that_fits_is_shuffled_without_a_warning_or_a_second_read(path, engine):
    values, stats = read(ns.Rows(path, member="slabs"), engine, batch_size=64, shuffle=True)
    check_equal(values, VALUES)
    assert stats.bytes_read < stored_bytes(path, "slabs") + METADATA


@pytest.mark.parametrize("member", ["rows", "contiguous"])
def test_samples_that_share_no_chunk_are_shuffled_without_a_warning(path, small, member):
    values, stats = read(ns.Rows(path, member=member), small, batch_size=32, shuffle=True)
    check_equal(values, VALUES)
    assert stats.bytes_read < VALUES.nbytes + METADATA


def test_whole_files_are_shuffled_without_a_warning(path, small):
    check_equal(read(ns.Files([path] * 2, member="slabs"), small, 1, shuffle=True)[0][1], VALUES)


def warning_of(source, engine):
    """Return the one warning of a shuffled reader, over the starts of two epochs."""
    reader = ns.Reader(source, batch_size=8, shuffle=True, engine=engine, prefetch=1)
    with pytest.warns(ns.DataWarning) as caught, reader:
        batches = [batch for _ in range(2) for batch in islice(reader, 2)]
    for batch in batches:
        check_equal(batch, VALUES[batch.indices])
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


@pytest.mark.parametrize("member", ["slabs", "tiles"])
def test_a_wasteful_shuffle_warns_and_gives_the_blocks_that_fit(path, small, member):
    source = ns.Rows(path, member=member)
    advice = re.search(r"ns\.Blocks\((\d+), (\d+)\)", warning_of(source, small))
    blocks = ns.Blocks(*map(int, advice.groups()))
    assert blocks.size % CHUNKS[member][0] == 0
    assert blocks.window > 1
    values, stats = read(source, small, batch_size=8, shuffle=blocks)
    check_equal(values, VALUES)
    assert stats.bytes_read < stored_bytes(path, member) + METADATA


def test_tall_chunks_of_small_labels_do_not_decide_the_blocks(path, tmp_path, small):
    labels = save(tmp_path / "y.h5", np.arange(len(VALUES)), chunks=len(VALUES), compression=1)
    pair = ns.Rows(path, member="slabs"), ns.Rows(labels)
    with (
        pytest.warns(ns.DataWarning, match=rf"ns\.Blocks\({CHUNKS['slabs'][0]}, "),
        ns.Reader(pair, batch_size=8, shuffle=True, engine=small) as reader,
    ):
        next(iter(reader))


def test_the_warning_begins_where_the_array_outgrows_half_of_the_budget(path):
    source = ns.Rows(path, member="slabs")
    with ns.Engine(device="cpu", host_memory=2 * VALUES.nbytes + 256 * KIB) as engine:
        read(source, engine, batch_size=64, shuffle=True)
    with ns.Engine(device="cpu", host_memory=2 * VALUES.nbytes - 256 * KIB) as engine:
        assert "host_memory" in warning_of(source, engine)


def test_files_that_fit_one_by_one_but_not_together_warn(tmp_path, small):
    for k, part in enumerate(np.split(VALUES, 8)):
        save(tmp_path / f"{k}.h5", part, chunks=CHUNKS["slabs"], **FILTERS["lz4"])
    assert "ns.Blocks(" in warning_of(ns.Rows(tmp_path / "*.h5"), small)


def test_decoded_chunks_stay_within_the_budget(path):
    with ns.Engine(device="cpu", threads=2, host_memory=SMALL) as engine:
        source = ns.Rows(path, member=["slabs", "tiles"], region=np.s_[:, 0])
        assert len(source) == len(VALUES)
        with allocations() as used, ns.Reader(source, batch_size=16, engine=engine) as reader:
            held = [engine.stats().host_bytes for _ in reader]
        assert max(held) <= SMALL
        assert used.peak < SMALL + MIB
        assert engine.stats().host_bytes == 0


def test_a_vast_dataset_with_few_chunks_costs_only_those(tmp_path, engine):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        dataset = add(file, "x", shape=(2**40, 4), dtype="i4", chunks=(2, 4), fillvalue=-1)
        dataset[2**39] = [1, 2, 3, 4]
    rows = ns.Rows(path)
    assert len(rows) == 2**40
    assert read(rows[[0, 2**39, -1]], engine)[0].tolist() == [[-1] * 4, [1, 2, 3, 4], [-1] * 4]
