"""HDF5 files under every option of a source, a reader and a load, local and on a server."""

import json
import pickle
import threading
from itertools import islice

import h5py
import numpy as np
import pytest

import npystream as ns
from tests.support.builders import npy, npz
from tests.support.counting import spy
from tests.support.hdf5_files import FILTERS, LAYOUTS, add, counts, oracle, read, save
from tests.support.kinds import padded, windows
from tests.support.object_server import serve
from tests.support.passes import batches_of, values_of, watched
from tests.support.samples import check_equal, noise

server = pytest.fixture(serve, name="server")
HEIGHTS = [5, 0, 9, 5, 2]
ARRAYS = [counts((height, 4, 5), k) for k, height in enumerate(HEIGHTS)]
ROWS = np.concatenate(ARRAYS)
FORMS = [*LAYOUTS, "each in turn"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each form, a folder of files with ``x`` from `ARRAYS` and its negative, ``more/y``."""
    found = {form: tmp_path_factory.mktemp("hdf5") for form in FORMS}
    for form, folder in found.items():
        for k, array in enumerate(ARRAYS):
            options = LAYOUTS.get(form, [*LAYOUTS.values()][(k + 1) % len(LAYOUTS)])
            save(folder / f"{k}.h5", {"x": array, "more/y": -array}, **options)
    return found


@pytest.fixture(params=FORMS)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def rows(folder):
    return ns.Rows(folder, pattern="*.h5", member="x")


@pytest.fixture
def upload(server):
    """``upload(folder)`` returns the prefix under which the server then has a folder's files."""
    pytest.importorskip("obstore")

    def upload(folder):
        server.objects |= {f"d/{path.name}": path.read_bytes() for path in folder.iterdir()}
        return server.s3("d/")

    return upload


@pytest.fixture(scope="module")
def cpu():
    with ns.Engine(device="cpu", threads=2) as engine:
        yield engine


def test_rows_and_windows_run_on_across_files(rows, engine):
    check_equal(values_of(rows, engine), ROWS)
    cut = rows.replace(rows=np.s_[1:], window=3, stride=2, region=np.s_[:, ::-2], dtype="f8")
    wanted = windows([array[1:, ::-2] for array in ARRAYS], 3, 2)
    check_equal(read(cut, engine, shuffle=True)[0], np.stack(wanted).astype("f8"))


def test_a_region_function_and_the_origin_of_each_sample(rows, cpu):
    source = rows.replace(region=lambda index, shape, rng: np.s_[index % 4, 1:])
    with ns.Reader(source, batch_size=len(ROWS), shuffle=True, engine=cpu) as reader:
        (batch,) = reader
    check_equal(batch, ROWS[batch.indices, batch.indices % 4, 1:])
    for index, path, row in zip(batch.indices, batch.paths, batch.rows, strict=True):
        check_equal(ARRAYS[rows.paths.index(path)][row], ROWS[index])


def test_members_of_one_file_are_paired(rows, engine):
    sources = {"x": rows, "y": rows.replace(member="more/y"), "n": rows.per_file(HEIGHTS)}
    with ns.Reader(sources, batch_size=4, shuffle=True, engine=engine) as reader:
        for batch in reader:
            indices = batch["x"].indices
            check_equal(batch["x"], ROWS[indices])
            check_equal(batch["y"], -ROWS[indices])
            assert batch["n"].tolist() == np.repeat(HEIGHTS, HEIGHTS)[indices].tolist()


def test_members_are_stacked(rows, cpu):
    stacked = rows.replace(member=["more/y", "x", "x"])
    check_equal(values_of(stacked, cpu), np.stack([-ROWS, ROWS, ROWS], 1))
    cut = stacked.replace(window=2, stride=2, region=np.s_[1::-1, :, [3, 0]])
    wanted = [np.stack([w, -w])[:, :, [3, 0]] for w in windows(ARRAYS, 2, 2)]
    check_equal(read(cut, cpu, shuffle=True)[0], np.stack(wanted))


UNLIKE = {
    "contiguous": {},
    "big-endian": {"dtype": ">i4"},
    "rows": {"chunks": (1, 4, 5), **FILTERS["zstd"]},
    "tiles": {"chunks": (4, 3, 2), **FILTERS["shuffle, deflate"]},
    "swapped tiles": {"chunks": (4, 3, 2), "dtype": ">i4", **FILTERS["lzf"]},
    "plain tiles": {"chunks": (2, 2, 5)},
    "compact": {"layout": h5py.h5d.COMPACT},
}


@pytest.mark.parametrize(
    "members",
    [
        ["rows", "tiles"],
        ["tiles", "contiguous"],
        ["contiguous", "big-endian"],
        ["tiles", "swapped tiles", "plain tiles"],
        list(UNLIKE),
    ],
    ids=" + ".join,
)
async def test_members_that_are_stored_differently_are_stacked(tmp_path, engine, members):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for k, (name, options) in enumerate(UNLIKE.items()):
            add(file, name, counts((9, 4, 5), k), **options)
    wanted = np.stack([oracle(path, name) for name in members]).astype("i4")
    values, stats = read(ns.Rows(path, member=members), engine, shuffle=True)
    check_equal(values, wanted.swapaxes(0, 1))
    assert ("h5py" in stats.transport) == ("compact" in members)
    check_equal(await engine.load(path, member=members), wanted)
    part = ns.Files(path, member=members, region=np.s_[::-1, 3:8, 1])
    check_equal(values_of(part, engine)[0], wanted[::-1, 3:8, 1])


@pytest.mark.parametrize("odd", [counts((4, 2)), counts((4, 3), dtype="f4")])
def test_members_of_another_shape_or_type_are_not_stacked(tmp_path, cpu, odd):
    path = save(tmp_path / "a.h5", {"x": counts((4, 3)), "odd": odd}, chunks=2)
    with pytest.raises(ns.MismatchError, match=r"a\.h5.*odd"):
        values_of(ns.Rows(path, member=["x", "odd"]), cpu)


def test_ragged_files_are_refused_kept_or_padded(folder, engine):
    files = ns.Files(folder / "*.h5", member="x")
    with pytest.raises(ns.MismatchError, match=r"1\.h5"):
        values_of(files, engine)
    with ns.Reader(files.replace(ragged="keep"), batch_size=5, engine=engine) as reader:
        for tensor, array in zip(next(iter(reader)), ARRAYS, strict=True):
            check_equal(tensor, array)
    wanted = np.stack([padded(array, (9, 4, 5), -1) for array in ARRAYS])
    check_equal(values_of(files.replace(ragged="pad", fill=-1), engine), wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_complex_rows_that_differ_in_coils_and_width_are_padded(tmp_path, engine, layout):
    scans = [noise("c8", shape, 1) for shape in [(3, 4, 6, 5), (2, 2, 6, 7), (4, 3, 6, 4)]]
    for k, scan in enumerate(scans):
        save(tmp_path / f"{k}.h5", {"kspace": scan, "mask": np.ones(3)}, **LAYOUTS[layout])
    source = ns.Rows(tmp_path / "*.h5", member="kspace", ragged="pad", shape=(4, 6, 7))
    wanted = [padded(row, (4, 6, 7), 0) for scan in scans for row in scan]
    check_equal(read(source, engine, shuffle=True)[0], np.stack(wanted))


def test_splits_and_mixes_choose_as_they_do_among_npy_files(rows, cpu, tmp_path):
    for k, array in enumerate(ARRAYS):
        np.save(tmp_path / f"{k}.npy", array)

    def combined(source):
        by_file, by_sample = (ns.split(source, [0.6, 0.4], by=by) for by in ("file", "sample"))
        return ns.concat([by_sample[1], ns.mix(list(by_file), [1, 3], length=30), source[::-4]])

    wanted = values_of(combined(ns.Rows(tmp_path)), cpu, shuffle=True)
    check_equal(values_of(combined(rows), cpu, shuffle=True), wanted)


def test_one_source_may_hold_hdf5_among_other_formats(tmp_path, engine):
    arrays = [counts((4, 6), k) for k in range(12)]
    for k, array in enumerate(arrays):
        path = save(tmp_path / f"{k:02}.bin", array, **[*LAYOUTS.values()][k % 4])
        if k in (4, 9):
            path.write_bytes(npy(array) if k == 4 else npz(x=array))
    check_equal(values_of(ns.Files(tmp_path / "*.bin"), engine), np.stack(arrays))
    check_equal(values_of(ns.Rows(tmp_path / "*.bin"), engine), np.concatenate(arrays))


@pytest.mark.parametrize("shuffle", [True, ns.Blocks(3, 2)], ids=str)
def test_a_pickled_source_resumes_and_another_member_does_not(rows, cpu, shuffle):
    options = {"batch_size": 2, "shuffle": shuffle, "engine": cpu}
    assert len(rows) == len(ROWS)
    with ns.Reader(rows, **options) as reader:
        batches = iter(reader)
        list(islice(batches, 3))
        state = json.loads(json.dumps(reader.state_dict()))
        rest = np.concatenate([batch.numpy() for batch in batches])
    with ns.Reader(pickle.loads(pickle.dumps(rows)), **options) as reader:
        reader.load_state_dict(state)
        check_equal(np.concatenate([batch.numpy() for batch in reader]), rest)
    with ns.Reader(rows.replace(member="more/y"), **options) as reader:
        with pytest.raises(ns.MismatchError):
            reader.load_state_dict(state)
        assert reader.epoch == 0


def test_a_source_is_looked_at(rows, folder):
    assert (len(rows), rows.dtype, rows.shape) == (len(ROWS), "i4", (4, 5))
    sample = rows[6]
    sample[...] = 0  # which must not reach a cached chunk
    check_equal(np.stack(list(rows)), ROWS)
    check_equal(ns.Files(folder / "*.h5", member="more/y", ragged="keep")[2], -ARRAYS[2])


def test_a_batch_that_is_changed_leaves_the_next_epoch_alone(rows, cpu):
    with ns.Reader(rows, batch_size=3, engine=cpu) as reader:
        for _ in range(2):
            for batch in reader:
                check_equal(batch, ROWS[batch.indices])
                batch.data[...] = 0


async def test_samples_are_taken_and_files_are_loaded(rows, folder, engine):
    x, y = await engine.take((rows, rows.replace(member="more/y")), [20, 3, 7, 3])
    check_equal(x, ROWS[[20, 3, 7, 3]])
    check_equal(y, -ROWS[[20, 3, 7, 3]])
    path, array = folder / "2.h5", ARRAYS[2]
    for _ in range(2):
        check_equal(await engine.load(path, member="x"), array)
    part = await engine.load(path, member="more/y", region=np.s_[7:1:-2, [3, 0]], dtype="f4")
    check_equal(part, -array[7:1:-2, [3, 0]].astype("f4"))
    found = await engine.load_all(path)
    assert sorted(found) == ["more/y", "x"]
    check_equal(found["more/y"], -array)
    assert list(await engine.load_all(path, members=["x", "more/y"])) == ["x", "more/y"]


def test_the_callers_loop_never_waits_for_a_file(folders, cpu, run):
    folder = folders["each in turn"]

    async def main():
        (batch,) = await batches_of(ns.Rows(folder / "*.h5", member="x"), cpu, batch_size=99)
        return batch, await cpu.load(folder / "2.h5", member="x")

    batch, tensor = watched(run, main)
    check_equal(batch, ROWS)
    check_equal(tensor, ARRAYS[2])


# On a server


async def test_objects_are_read_as_files_are(folder, upload, server, engine):
    rows = ns.Rows(upload(folder), pattern="*.h5", member="x")
    check_equal(read(rows, engine, shuffle=True)[0], ROWS)
    stacked = rows.replace(member=["x", "more/y"], region=np.s_[:, ::-3])
    check_equal(stacked[8], np.stack([ROWS[8], -ROWS[8]])[:, ::-3])
    check_equal(await engine.load(server.web("d/2.h5"), member="x"), ARRAYS[2])
    check_equal((await engine.load_all(server.s3("d/3.h5")))["more/y"], -ARRAYS[3])


def test_a_large_index_on_a_server_takes_few_requests(tmp_path, upload, server):
    array = counts((6000, 16))
    save(tmp_path / "a.h5", array, chunks=(1, 16), userblock_size=512)
    check_equal(ns.Rows(upload(tmp_path), pattern="*.h5")[4321], array[4321])
    assert len(server.requests) < 30


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_request_is_awaited_inside_h5py(tmp_path, upload, server, cpu, layout):
    """Any thread that a request needs may be collecting an object of h5py's, under its lock."""
    array, free = noise("u1", (900, 60)), []
    save(tmp_path / "a.h5", array, **LAYOUTS[layout] and LAYOUTS[layout] | {"chunks": (3, 60)})
    source = ns.Rows(upload(tmp_path), pattern="*.h5")

    def try_the_lock(key):
        taker = threading.Thread(target=h5py.h5p.create, args=[h5py.h5p.FILE_ACCESS], daemon=True)
        taker.start()
        taker.join(2)
        free.append(not taker.is_alive())

    server.fault = try_the_lock
    check_equal(values_of(source, cpu), array)
    assert set(free) == {True}


@pytest.mark.parametrize("member", ["link", "external", "virtual"])
def test_an_object_cannot_name_a_local_file(tmp_path, upload, cpu, member):
    array = counts((4, 3))
    local, raw = str(save(tmp_path / "local.h5", array)), str(tmp_path / "local.bin")
    array.tofile(raw)
    (folder := tmp_path / "served").mkdir()
    with h5py.File(folder / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink(local, "x")
        add(file, "external", shape=(4, 3), dtype="i4", external=[(raw, 0, array.nbytes)])
        layout = h5py.VirtualLayout((4, 3), "i4")
        layout[:] = h5py.VirtualSource(local, "x", (4, 3))
        file.create_virtual_dataset("virtual", layout)
    with pytest.raises(ns.Error, match=rf"a\.h5.*{member}"):
        values_of(ns.Files(upload(folder), pattern="*.h5", member=member), cpu)


# Many like files


@pytest.fixture
def like(tmp_path):
    """Sixty files that differ only in the values of ``x``, and those values."""
    arrays = np.stack([counts((4, 6), k) for k in range(60)])
    template = save(tmp_path / "00.h5", {"x": arrays[0], "y": -arrays[0]}).read_bytes()
    for k, array in enumerate(arrays):
        (tmp_path / f"{k:02}.h5").write_bytes(
            template.replace(arrays[0].tobytes(), array.tobytes())
        )
    return arrays


@pytest.mark.parametrize("kind", [ns.Files, ns.Rows])
@pytest.mark.parametrize("members", ["x", "xy"])
def test_like_files_are_not_each_opened_with_h5py(
    tmp_path, cpu, like, read_loop, monkeypatch, kind, members
):
    for k, array in enumerate(like):
        save(tmp_path / f"{k:02}.h5", dict.fromkeys(members, array))
    opens = spy(monkeypatch, (h5py.h5f, "open"))
    values = values_of(kind(tmp_path / "*.h5", member="x"), cpu)
    check_equal(values.reshape(like.shape), like)
    assert len(opens) <= 6


ODD = counts((4, 6), 99)
LOOKALIKES = {
    "big-endian": {"x": ODD.astype(">i4"), "y": -ODD},
    "members exchanged": {"y": -ODD, "x": ODD},
    "a longer neighbour": {"x": ODD, "y": counts((50, 6))},
}
MISFITS = {
    "another type": ({"x": ODD.view("f4"), "y": ODD}, ns.MismatchError),
    "another shape": ({"x": ODD.reshape(6, 4), "y": ODD}, ns.MismatchError),
    "another name": ({"w": ODD, "y": ODD}, ns.MismatchError),
    "cut short": ({"x": ODD, "y": ODD}, ns.FormatError),
}


@pytest.mark.parametrize("odd", LOOKALIKES)
def test_a_file_that_only_looks_alike_is_read_by_its_own_header(
    tmp_path, cpu, like, read_loop, odd
):
    save(tmp_path / "41.h5", LOOKALIKES[odd])
    like[41] = ODD
    check_equal(values_of(ns.Files(tmp_path / "*.h5", member="x"), cpu), like)
    check_equal(values_of(ns.Rows(tmp_path / "*.h5", member="x"), cpu), like.reshape(-1, 6))


@pytest.mark.parametrize("odd", MISFITS)
def test_an_odd_file_among_like_ones_is_the_only_one_lost(tmp_path, engine, like, odd):
    arrays, kind = MISFITS[odd]
    path = save(tmp_path / "41.h5", arrays)
    if kind is ns.FormatError:
        path.write_bytes(path.read_bytes()[: -ODD.nbytes - 1])
    source = ns.Files(tmp_path / "*.h5", member="x", fill=7)
    with pytest.raises(kind, match=r"41\.h5"):
        values_of(source, engine)
    like[41] = 7
    with pytest.warns(match="masked"):
        check_equal(values_of(source, engine, on_error="mask"), like)


@pytest.mark.parametrize("kind", [ns.Files, ns.Rows])
@pytest.mark.parametrize("height", [4, 4000])
def test_files_that_differ_only_after_their_values_are_told_apart(tmp_path, cpu, kind, height):
    array = counts((height, 6))
    for name, target in [("usual", "a"), ("odd", "b")]:
        with h5py.File(save(tmp_path / name, {"a": array, "b": -array}), "r+") as file:
            file.create_group("/".join("ghijk"))["x"] = file[target]
    usual, odd = ((tmp_path / name).read_bytes() for name in ("usual", "odd"))
    for k in range(12):
        # The counts of links in the two datasets' headers are made to agree.
        (tmp_path / f"{k:02}.h5").write_bytes(usual[:2048] + (odd if k == 9 else usual)[2048:])
    wanted = np.stack([oracle(tmp_path / f"{k:02}.h5", "g/h/i/j/k/x") for k in range(12)])
    check_equal(wanted[9], -wanted[0])
    values = values_of(kind(tmp_path / "*.h5", member="g/h/i/j/k/x"), cpu, batch_size=height)
    check_equal(values.reshape(wanted.shape), wanted)


def test_like_files_whose_chunks_lie_elsewhere_are_told_apart(tmp_path, cpu):
    arrays = np.stack([counts((4, 6), k) for k in range(12)])
    for k, array in enumerate(arrays):
        with h5py.File(tmp_path / f"{k:02}.h5", "w") as file:
            dataset = add(file, "x", shape=(4, 6), dtype="i4", chunks=(1, 6))
            for row in [3, 1, 2, 0] if k == 9 else range(4):
                dataset.id.write_direct_chunk((row, 0), array[row].tobytes())
    check_equal(values_of(ns.Files(tmp_path / "*.h5"), cpu), arrays)
    check_equal(values_of(ns.Rows(tmp_path / "*.h5"), cpu), arrays.reshape(-1, 6))


def test_like_objects_are_proved_too(tmp_path, upload, cpu, like):
    save(tmp_path / "41.h5", LOOKALIKES["members exchanged"])
    like[41] = ODD
    check_equal(values_of(ns.Files(upload(tmp_path), pattern="*.h5", member="x"), cpu), like)
