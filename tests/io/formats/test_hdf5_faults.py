"""HDF5 files that are damaged, that change or that come from strangers; and a missing extra."""

import json
import os
import struct
import sys
import zlib

import h5py
import numpy as np
import pytest

import npystream as ns
from tests.support.counting import MIB
from tests.support.hdf5_files import (
    FILTERS,
    LAYOUTS,
    add,
    check_dataset,
    counts,
    overwrite,
    ruin_chunk,
    save,
)
from tests.support.kinds import windows
from tests.support.passes import values_of
from tests.support.processes import python
from tests.support.samples import check_equal

VALUES = counts((12, 256)) // 8
CODECS = ["deflate", "lzf", "blosc", "lz4", "zstd", "bitshuffle with lz4", "bitshuffle with zstd"]


@pytest.fixture(scope="module")
def cpu():
    with ns.Engine(device="cpu", threads=2) as engine:
        yield engine


def sound(path, filters="deflate", height=4, **options):
    return save(path, {"scan/psi": VALUES}, chunks=(height, 256), **FILTERS[filters], **options)


def with_chunk(filters, change=bytes, height=4):
    """Return a writer whose second chunk is ``change`` of a chunk that has ``height`` rows."""

    def write(path):
        with h5py.File(sound(path, filters, height)) as file:
            mask, data = file["scan/psi"].id.read_direct_chunk((0, 0))
        assert not mask
        with h5py.File(sound(path, filters), "r+") as file:
            file["scan/psi"].id.write_direct_chunk((4, 0), change(data))

    return write


def putting(offset, form, value):
    packed = struct.pack(form, value)
    return lambda data: data[:offset] + packed + data[offset + len(packed) :]


def flipping(data):
    return putting(len(data) // 2, "B", data[len(data) // 2] ^ 1)(data)


def zeros_deflated(mebibytes):
    packer = zlib.compressobj()
    first, more = (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + more * (mebibytes - 1) + packer.flush()


def zeros_in_zstd(mebibytes):
    """Return a frame that states no size, of blocks that each repeat a byte 128 Ki times."""
    block, last = ((1 << 20 | 2 | end).to_bytes(3, "little") + b"\0" for end in (0, 1))
    return b"\x28\xb5\x2f\xfd\0\x38" + block * (8 * mebibytes - 1) + last


def with_index(change, filters="deflate", signature=b"TREE\1", **options):
    """Return a writer that applies ``change`` to the file from the index of chunks on."""

    def write(path):
        data = sound(path, filters, **options).read_bytes()
        at = data.index(signature)
        path.write_bytes(data[:at] + change(data[at:]))

    return write


# A node of the oldest index has 24 bytes of header, and then 40 for each chunk of two axes.
SIZE, FIRST_ROW, ADDRESS = (24 + 40 + offset for offset in (0, 8, 32))


def cut_to(length):
    return lambda path: os.truncate(sound(path), length % path.stat().st_size)


def misplaced_data(path):
    with h5py.File(save(path, {"scan/psi": VALUES})) as file:
        place = struct.pack("<QQ", file["scan/psi"].id.get_offset(), VALUES.nbytes)
    overwrite(path, path.read_bytes().index(place), struct.pack("<Q", 2**40))


def huge_chunk(data):
    def write(path):
        with h5py.File(path, "w") as file:
            options = {"chunks": (2**21, 256), "maxshape": (None, 256), "compression": 1}
            dataset = add(file, "scan/psi", shape=VALUES.shape, dtype="i4", **options)
            dataset.id.write_direct_chunk((0, 0), data())

    return write


CASES = {
    **{f"{c}, ruined": with_chunk(c, lambda data: b"\xff" * len(data)) for c in CODECS},
    **{f"{c}, cut": with_chunk(c, lambda data: data[: len(data) // 2]) for c in CODECS},
    **{f"{c}, one byte": with_chunk(c, lambda data: data[:1]) for c in [*CODECS, "fletcher"]},
    **{f"{c}, too few rows": with_chunk(c, height=2) for c in [*CODECS, "shuffle", "fletcher"]},
    **{f"{c}, too many rows": with_chunk(c, height=8) for c in [*CODECS, "shuffle", "fletcher"]},
    "deflate, wrong checksum": with_chunk("deflate", lambda data: data[:-4] + bytes(4)),
    "fletcher, a flipped bit": with_chunk("fletcher", flipping),
    "fletcher first, a flipped bit": with_chunk(
        "fletcher, shuffle, deflate", lambda data: zlib.compress(flipping(zlib.decompress(data)))
    ),
    "deflate, 2 GiB of zeros": with_chunk("deflate", lambda _: zeros_deflated(2048)),
    "zstd, 2 GiB of zeros": with_chunk("zstd", lambda _: zeros_in_zstd(2048)),
    "blosc, declares 2 GiB": with_chunk("blosc", putting(4, "<I", 2**31 - 64)),
    "blosc, declares absent input": with_chunk("blosc", putting(12, "<I", 2**30)),
    "blosc, a block far away": with_chunk("blosc", putting(16, "<I", 2**30)),
    **{
        f"{c}, {what}": with_chunk(c, putting(*change))
        for c in ("lz4", "bitshuffle with lz4")
        for what, change in {
            "declares terabytes": (0, ">Q", 2**42),
            "blocks of one byte": (8, ">I", 1),
            "declares absent input": (12, ">I", 2**31 - 1),
            "declares negative input": (12, ">i", -8),
        }.items()
    },
    "index, no signature": with_index(putting(0, "4s", b"EERT")),
    "index, too many entries": with_index(putting(6, "<H", 60_000)),
    "index, a chunk of 4 GiB": with_index(putting(SIZE, "<I", 2**32 - 1)),
    "index, a chunk of no bytes": with_index(putting(SIZE, "<I", 0)),
    "index, a short plain chunk": with_index(putting(SIZE, "<I", 100), "none"),
    "index, a chunk past the end": with_index(putting(ADDRESS, "<Q", 2**40)),
    "index, a plain chunk past the end": with_index(putting(ADDRESS, "<Q", 2**40), "none"),
    "index, an address that wraps": with_index(putting(ADDRESS, "<Q", 2**64 - 9)),
    "index, a chunk off the grid": with_index(putting(FIRST_ROW, "<Q", 5)),
    "index, a chunk twice": with_index(putting(FIRST_ROW, "<Q", 0)),
    "index, wrong checksum": with_index(putting(20, "B", 99), signature=b"FADB", libver="latest"),
    "contiguous, past the end": misplaced_data,
    "a chunk of 2 GiB in a few bytes": huge_chunk(lambda: zlib.compress(VALUES)),
    "a true chunk of 2 GiB": huge_chunk(lambda: zeros_deflated(2048)),
    "file, cut in its superblock": cut_to(20),
    "file, cut in its headers": cut_to(1000),
    "file, cut in its last chunk": cut_to(-1),
}

READ_EACH = """
    import json, os, resource, sys, time
    import h5py
    import npystream as ns

    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    results = {}
    with ns.Engine(device="cpu", threads=2) as engine:
        for entry in os.scandir(sys.argv[1]):
            for kind in (ns.Files, ns.Rows):
                start, error = time.process_time(), None
                try:
                    with ns.Reader(kind(entry.path, member="scan/psi"), engine=engine) as reader:
                        list(reader)
                except Exception as caught:
                    error = caught
                outcome = type(error).__name__, str(error), time.process_time() - start
                results.setdefault(entry.name[:-3], []).append(outcome)
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """A folder with a file for each case."""
    folder = tmp_path_factory.mktemp("damaged")
    for name, write in CASES.items():
        write(folder / f"{name}.h5")
    return folder


@pytest.fixture(scope="module")
def refusals(damaged):
    """Each case's errors, messages and CPU times, from one process with 1 GiB of memory."""
    return json.loads(python(READ_EACH, damaged, OPENBLAS_NUM_THREADS="1"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
@pytest.mark.parametrize("case", CASES)
def test_damage_is_refused_by_name_within_a_second_and_a_gibibyte(refusals, case):
    for error, message, seconds in refusals[case]:
        assert error in ("FormatError", "LimitError"), message
        assert f"{case}.h5" in message
        assert "scan/psi" in message or case.startswith("file")
        assert len(message) < 1000
        assert seconds < 1


@pytest.mark.parametrize("read_loop", ["python"], indirect=True)
def test_the_python_loop_refuses_the_same_chunks(damaged, read_loop):
    for case in CASES:
        if case.partition(",")[0] in FILTERS:
            with pytest.raises(ns.FormatError, match="scan/psi"):
                ns.Rows(damaged / f"{case}.h5")[5]


@pytest.mark.parametrize("layout", ["compressed", "left to h5py"])
def test_a_bad_chunk_raises_after_the_batches_before_it(tmp_path, engine, layout):
    array = counts((12, 3))
    ruin_chunk(path := save(tmp_path / "a.h5", {"psi": array}, **LAYOUTS[layout]), (6, 0), "psi")
    with ns.Reader(ns.Rows(path), batch_size=2, engine=engine) as reader:
        batches = iter(reader)
        for first in (0, 2, 4):
            check_equal(next(batches), array[first : first + 2])
        with pytest.raises(ns.FormatError, match="psi") as caught:
            next(batches)
    assert caught.value.path == str(path)


GRID = counts((12, 6))
MASKED = {
    "rows": ({}, GRID, [6, 7, 8]),
    "a region that touches it": ({"region": np.s_[2:4]}, GRID[:, 2:4], [6, 7, 8]),
    "windows": ({"window": 3, "stride": 2}, np.stack(windows([GRID], 3, 2)), [2, 3, 4]),
    "a stack": ({"member": ["y", "x"]}, np.stack([-GRID, GRID], 1), [6, 7, 8]),
    "regions that differ": (
        {"region": lambda index, shape, rng: index % 2 * 3},
        GRID[np.arange(12), np.arange(12) % 2 * 3],
        [7],
    ),
}


@pytest.mark.parametrize("layout", ["compressed", "left to h5py"])
@pytest.mark.parametrize("case", MASKED)
def test_only_the_samples_that_touch_a_bad_chunk_are_masked(tmp_path, engine, layout, case):
    options, wanted, lost = MASKED[case]
    ruin_chunk(path := save(tmp_path / "a.h5", {"x": GRID, "y": -GRID}, **LAYOUTS[layout]), (6, 3))
    source = ns.Rows(path, **{"member": "x", "fill": 7, **options})
    with ns.Reader(source, batch_size=5, shuffle=True, on_error="mask", engine=engine) as reader:
        with pytest.warns(match="masked"):
            batches = list(reader)
        assert {type(error) for error in reader.errors} == {ns.FormatError}
    (wanted := wanted.copy())[lost] = 7
    for batch in batches:
        assert batch.valid.tolist() == [index not in lost for index in batch.indices]
        check_equal(batch, wanted[batch.indices])


def test_a_file_with_a_bad_chunk_is_masked_among_sound_ones(tmp_path, engine, read_loop):
    paths = [save(tmp_path / f"{k}.h5", GRID + k, **LAYOUTS["compressed"]) for k in range(4)]
    ruin_chunk(paths[0], (0, 0))
    ruin_chunk(paths[2], (9, 3))
    with pytest.warns(match="masked"):
        values = values_of(ns.Files(paths), engine, on_error="mask")
    check_equal(values, np.stack([0 * GRID, GRID + 1, 0 * GRID, GRID + 3]))


def replace(path, options):
    os.replace(save(path.with_name("new"), {"w": VALUES, "x": -VALUES}, **options), path)


CHANGES = {
    "replaced": replace,
    "replaced by its like": lambda path, options: os.replace(
        save(path.with_name("new"), VALUES[::-1], **options), path
    ),
    "cut": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "removed": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_in_mid_pass_gives_its_old_rows_or_an_error(
    tmp_path, cpu, layout, change
):
    options = LAYOUTS[layout] and LAYOUTS[layout] | {"chunks": (1, 256)}
    paths = [save(tmp_path / f"{k}.h5", VALUES, **options) for k in range(3)]
    source = ns.Rows(paths, member="x")
    with ns.Reader(source, batch_size=2, prefetch=1, engine=cpu) as reader:
        batches, named = iter(reader), None
        next(batches)
        CHANGES[change](paths[2], options)
        try:
            for batch in batches:
                check_equal(batch, VALUES[batch.rows])
        except ns.FormatError as error:
            named = error.path
        except FileNotFoundError as error:
            named = error.filename
    assert named in (None, str(paths[2]))


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_file_that_was_written_again_is_not_read_from_memory(tmp_path, cpu, layout):
    for array in (GRID, GRID[::-1], GRID.astype(">i4"), GRID[:7]):
        path = save(tmp_path / "a.h5", array, **LAYOUTS[layout])
        check_equal(await cpu.load(path), array)
        check_equal(values_of(ns.Rows(path), cpu), array)


@pytest.mark.parametrize("layout", ["contiguous", "compressed"])
def test_a_reader_does_not_keep_writers_out(tmp_path, cpu, layout):
    path = save(tmp_path / "a.h5", GRID, **LAYOUTS[layout])
    with ns.Reader(ns.Rows(path), engine=cpu) as reader:
        next(iter(reader))
        h5py.File(path, "r+").close()


@pytest.mark.parametrize("layout", ["compressed", "left to h5py"])
@pytest.mark.parametrize("options", [{}, {"locking": False}, {"mode": "r+"}], ids=str)
def test_a_file_that_the_caller_has_open_is_read_and_stays_open(tmp_path, cpu, layout, options):
    path = save(tmp_path / "a.h5", GRID, **LAYOUTS[layout])
    with h5py.File(path, **options) as file:
        dataset = file["x"]
        check_equal(values_of(ns.Rows(path), cpu), GRID)
        check_equal(dataset[...], GRID)


def test_an_hdf5_that_leaves_the_user_block_out_of_addresses_is_not_believed(
    tmp_path, cpu, monkeypatch
):
    path = save(tmp_path / "a.h5", GRID, userblock_size=512, chunks=3)
    monkeypatch.setattr(h5py.version, "hdf5_version_tuple", (1, 14, 2))
    monkeypatch.setattr(h5py.h5, "get_libversion", lambda: (1, 14, 2))
    assert check_dataset(path, cpu)


FROM_STRANGERS = """
    import asyncio, json, pathlib, sys
    import anyio
    import npystream as ns

    async def pieces(data):
        for at in range(0, len(data), 300):
            yield data[at : at + 300]

    async def main():
        outcomes = []
        async with ns.Engine(device="cpu") as engine:
            feed = ns.Feed(shape=(12, 6), dtype="i4")
            for path in pathlib.Path(sys.argv[1]).iterdir():
                data = path.read_bytes()
                for take in (engine.load, engine.load_all, feed.put):
                    async with await anyio.open_file(path, "rb") as file:
                        for item in (data, bytearray(data), memoryview(data), pieces(data), file):
                            try:
                                await take(item)
                            except ns.FormatError as error:
                                outcomes.append((path.name, str(error)))
                            else:
                                sys.exit(f"{take} took {type(item)}")
        assert "h5py" not in sys.modules
        print(json.dumps(outcomes))

    asyncio.run(main())
"""


def test_bytes_and_streams_never_reach_the_hdf5_library(tmp_path):
    save(tmp_path / "plain", GRID)
    save(tmp_path / "user block", GRID, userblock_size=512)
    outcomes = json.loads(python(FROM_STRANGERS, tmp_path))
    assert len(outcomes) == 30
    for name, message in outcomes:
        if name == "plain":
            assert "HDF5" in message
            assert "path" in message


AT_EXIT = """
    import atexit, sys, threading, time

    import h5py
    import npystream as ns

    @atexit.register  # it runs just before h5py's own handler, which no read may outlast
    def report():
        time.sleep(0.1)
        before = len(calls)
        time.sleep(0.1)
        print(len(calls) - before, rows[7][0] == 7 * 256 // 8, time.monotonic() - start < 4)

    def slowly(*arguments, read=h5py.Dataset.__getitem__):
        calls.append(time.sleep(0.01))
        begun.set()
        return read(*arguments)

    def work():
        while True:
            try:
                ns.Files(sys.argv[1])[0]
            except ns.ClosedError:
                return

    calls, begun, rows = [], threading.Event(), ns.Rows(sys.argv[1])
    h5py.Dataset.__getitem__ = slowly
    for _ in range(2):
        threading.Thread(target=work, daemon=True).start()
    begun.wait()
    start = time.monotonic()
"""


def test_no_other_thread_is_inside_h5py_when_python_ends(tmp_path):
    values = np.arange(1000 * 256, dtype="i4").reshape(-1, 256) // 8
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, 256), scaleoffset=0)
    assert python(AT_EXIT, path) == "0 True True"


def test_external_storage_that_is_not_found_says_how_to_find_it(tmp_path, cpu):
    VALUES.tofile(tmp_path / "values.bin")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        external = [("values.bin", 0, VALUES.nbytes)]
        file.create_dataset("x", VALUES.shape, VALUES.dtype, external=external)
    with pytest.raises(ns.FormatError, match=r"HDF5_EXTFILE_PREFIX='\$\{ORIGIN\}'"):
        values_of(ns.Files(path), cpu)
    code = "import sys, npystream as ns; print(ns.Files(sys.argv[1])[0].sum())"
    assert python(code, path, HDF5_EXTFILE_PREFIX="${ORIGIN}") == str(VALUES.sum())


WITHOUT = """
    import sys
    sys.modules.update(dict.fromkeys(sys.argv[2:]))
    import npystream as ns

    for member in ("compressed", "zstd", "left to h5py"):
        try:
            print(ns.Files(sys.argv[1], member=member)[0].sum())
        except (ImportError, ns.Error) as error:
            print(" ".join(str(error).split()))
"""


@pytest.fixture
def without(tmp_path):
    """``without(*modules)`` returns the sum of each of three datasets, or else its error."""
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name, options in (LAYOUTS | {"zstd": {"chunks": 6, **FILTERS["zstd"]}}).items():
            add(file, name, GRID, **options)
    return lambda *modules: python(WITHOUT, path, *modules).splitlines()


def test_without_h5py_the_extra_is_named(without):
    assert ["npystream[hdf5]" in line for line in without("h5py")] == [True] * 3


def test_without_imagecodecs_a_chunk_is_read_or_the_extra_is_named(without):
    *usual, rare = without("imagecodecs")
    assert all(line == str(GRID.sum()) or "npystream[hdf5]" in line for line in usual), usual
    assert rare == str(GRID.sum())  # the caller need not have imported hdf5plugin


def test_hdf5plugin_is_needed_only_for_rare_filters_and_is_then_named(without):
    *usual, rare = without("hdf5plugin")
    assert usual == [str(GRID.sum())] * 2
    assert "pip install hdf5plugin" in rare
