"""Both commands on HDF5 files and Zarr stores."""

import json
import re
import subprocess
import sys

import h5py
import numpy as np
import pytest

from npystream.cli import _timing
from npystream.io.formats import _reference
from tests.cli.commands import remote, result_of, write
from tests.support import hdf5_files, zarr_stores
from tests.support.object_server import serve
from tests.support.paths import ROOT

server = pytest.fixture(serve, name="server")
LAYOUTS = [*hdf5_files.LAYOUTS, *zarr_stores.LAYOUTS]
ROWS = pytest.mark.parametrize("rows", [(), ("--rows",)], ids=["files", "rows"])


def layouts(result):
    return {
        total["member"]: [
            (p["format"], p["chunks"], p["codecs"], p["h5py"]) for p in total["layouts"]
        ]
        for total in result["shapes"]
    }


def bad(result):
    return [(found["member"], found["error"]) for found in result["bad"]]


def without(modules, *arguments):
    """Run a command in a process that cannot import these modules."""
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
        "from npystream.cli import _ceilings, _main, _timing\n"
        "_timing._ENOUGH_PASSES = _ceilings._ENOUGH_TRIALS = 1\n"
        "_main.main()"
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("contiguous", ("HDF5", None, [], False)),
        ("chunked", ("HDF5", [3, 3], [], False)),
        ("compressed", ("HDF5", [3, 3], ["shuffle", "deflate"], False)),
        ("left to h5py", ("HDF5", [3, 3], ["bzip2"], True)),
        ("v2", ("Zarr 2", [3, 3], ["blosc"], False)),
        ("v3", ("Zarr 3", [3, 3], ["zstd"], False)),
        ("sharded", ("Zarr 3", [3, 3], ["zstd", "shards"], False)),
    ],
)
def test_inspect_lists_chunks_and_codecs(inspect, tmp_path, server, layout, expected):
    glob = write(folder := tmp_path / "data", layout)
    result = result_of(inspect(glob, "--json"))
    assert (result["files"], result["arrays"], result["data_bytes"]) == (2, 4, 202)
    assert (layouts(result)["g/x"], result["odd"]) == ([expected], [])
    for where in ([folder, f"--pattern={glob.name}"], remote(server, folder, glob.name)):
        assert result_of(inspect(*where, "--json")) | {"source": result["source"]} == result
    one = glob.name.replace("*", "0")
    for where in ([folder / one], remote(server, folder, one)):
        assert layouts(result_of(inspect(*where, "--json"))) == layouts(result)
    manual = (ROOT / "docs" / "cli.md").read_text()
    assert all(f"`{key}`" in manual for key in result["shapes"][0]["layouts"][0])

    _, chunks, codecs, by_h5py = expected
    status, out, _ = inspect(glob)
    (line,) = (line for line in out.splitlines() if line.startswith("g/x"))
    cells = ["(3, 3)" if chunks else "none", ", ".join(codecs) or "none", *["h5py"] * by_h5py]
    assert (status, re.split(r"\s{2,}", line.strip())[5:]) == (0, cells)
    assert ("h5py reads 4 arrays" in out) == by_h5py


@pytest.mark.parametrize("layout", ["chunked", "v3"])
def test_the_advice_for_a_folder_works(bench, inspect, tmp_path, layout):
    folder = write(tmp_path / "data", layout).parent
    for command, flags in ((inspect, ()), (bench, ("--member=y",))):
        status, _, err = command(folder, *flags)
        assert status == 1
        assert command(folder, *flags, "--pattern", re.search("--pattern '(.*?)'", err)[1])[0] == 0


def test_inspect_names_an_unreadable_dataset_beside_the_others(inspect, tmp_path):
    with h5py.File(path := hdf5_files.save(tmp_path / "a.h5", np.ones(3)), "a") as file:
        file["title"] = "of any length"
        hdf5_files.add(file, "odd", np.ones(3), chunks=3, pipeline=[(399, ())])
    result = result_of(inspect(path, "--json"), status=1)
    assert list(layouts(result)) == ["x"]
    assert bad(result) == [("odd", "FormatError"), ("title", "UnsupportedDTypeError")]
    assert f"{path} [title]: the input type is of variable length" in inspect(path)[1]


def test_inspect_names_an_unknown_codec_beside_the_others(inspect, tmp_path):
    path = write(tmp_path / "data", "v2", 1).with_name("0.zarr")
    zarr_stores.edit(path / "y", compressor={"id": "unheard"})
    result = result_of(inspect(path, "--json"), status=1)
    assert (list(layouts(result)), bad(result)) == (["g/x"], [("y", "FormatError")])
    assert "unheard" in result["bad"][0]["message"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_inspect_names_the_missing_extras_beside_the_others(tmp_path, server, is_remote):
    (folder := tmp_path / "data").mkdir()
    hdf5_files.save(folder / "a.h5", np.ones(3))
    zarr_stores.save(folder / "b.zarr", np.ones(3), member="packed", codecs=["blosc"])
    zarr_stores.save(folder / "b.zarr", np.ones(3), member="plain")
    where = remote(server, folder, "?.*") if is_remote else [folder / "?.*"]
    result = result_of(without(["h5py", "imagecodecs"], "inspect", *where, "--json"), status=1)
    assert list(layouts(result)) == ["plain"]
    assert bad(result) == [(None, "ImportError"), ("packed", "ImportError")]
    assert re.findall(r"npystream\[(\w+)\]", str(result["bad"])) == ["hdf5", "zarr"]


def test_inspect_finds_odd_codecs_and_empty_files(inspect, tmp_path):
    glob = write(folder := tmp_path / "data", "compressed")
    hdf5_files.save(folder / "2.h5", {"y": np.ones(5, "u1")}, **hdf5_files.LAYOUTS["left to h5py"])
    hdf5_files.save(folder / "3.h5", {})
    result = result_of(inspect(glob, "--json"))
    assert [(found["member"], found["message"]) for found in result["odd"]] == [
        ("y", "bzip2, where most have shuffle+deflate; read by h5py"),
        (None, "it holds no arrays"),
    ]
    assert [part["arrays"] for part in result["shapes"][0]["layouts"]] == [2, 1]


def test_inspect_merges_many_shapes_and_counts_every_format(inspect, tmp_path):
    for n in range(2, 8):
        hdf5_files.save(tmp_path / f"{n}.h5", np.ones((n, 2)), chunks=(n, 1))
    np.savez(tmp_path / "8.npz", x=np.ones((2, 2)))
    out = inspect(tmp_path / "?.*")[1]
    assert re.search(r"\(2\.\.7, 2\) in 6 shapes +6 +432 bytes +\(2\.\.7, 1\) in 6 shapes", out)
    assert re.search(r"\(2, 2\) +1 +32 bytes *\n", out)


@pytest.mark.parametrize("version", [2, 3])
def test_inspect_counts_chunks_in_fortran_order(inspect, tmp_path, version):
    for order in (None, "F"):
        path = zarr_stores.save(
            tmp_path / f"{order}", np.ones((4, 3)), version=version, order=order
        )
        assert result_of(inspect(path, "--json"))["dtypes"][0]["fortran"] == (order == "F")


@ROWS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bench_verifies_against_the_formats_library(bench, tmp_path, device, layout, rows):
    glob = write(tmp_path / "data", layout)
    result = result_of(bench(glob, "--member=g/x", *rows, f"--device={device}", "--json"))
    assert result["peer"] == ("h5py" if layout in hdf5_files.LAYOUTS else "zarr-python")
    assert (result["verified_samples"], result["data_bytes"]) == (12 if rows else 2, 192)
    assert (result["ceilings"]["read_gb_per_s"] is None) == (layout != "contiguous")
    assert "finish" in result["stages"] or layout == "contiguous"
    assert ("h5py" in result["transport"]) == (layout == "left to h5py")
    assert ("bare reads" in result["bottleneck"]["reason"]) <= (layout == "contiguous")


@ROWS
@pytest.mark.parametrize("layout", ["contiguous", "compressed", "v2", "sharded"])
def test_bench_reads_objects(bench, tmp_path, server, layout, rows):
    glob = write(tmp_path / "data", layout)
    result = result_of(
        bench(*remote(server, glob.parent, glob.name), "--member=y", *rows, "--json")
    )
    assert (result["verified_samples"], result["warnings"]) == (10 if rows else 2, [])


def test_bench_reads_a_user_block_and_absent_chunks_of_objects(bench, tmp_path, server):
    (folder := tmp_path / "data").mkdir()
    hdf5_files.save(folder / "a.h5", np.arange(4), userblock_size=512)
    zarr_stores.save(folder / "b.zarr", np.array([0, 0, 1, 2]), (2,))
    result = result_of(bench(*remote(server, folder, "?.*"), "--rows", "--json"))
    assert (result["verified_samples"], result["peer"]) == (8, "h5py and zarr-python")


@pytest.mark.parametrize("dtype", ["?", ">c8", "S5", "i2,>f8"])
@pytest.mark.parametrize(("shape", "rows"), [((), ()), ((3,), ("--rows",))], ids=["0-d", "rows"])
def test_bench_needs_no_member_for_one_array(bench, tmp_path, dtype, shape, rows):
    values = np.ones(shape, dtype)
    for path in (
        hdf5_files.save(tmp_path / "a.h5", {"g/x": values}),
        zarr_stores.save(tmp_path / "array.zarr", values, version=2),
        zarr_stores.save(tmp_path / "group.zarr", values, version=2, member="g/x"),
    ):
        assert result_of(bench(path, *rows, "--json"))["verified_samples"] == values.size


@pytest.mark.parametrize("layout", ["compressed", "v3"])
def test_bench_names_the_members_to_choose_from(bench, tmp_path, layout):
    status, _, err = bench(write(tmp_path / "data", layout))
    assert (status, "pass --member with one of 'g/x', 'y'" in err) == (1, True)


@pytest.mark.parametrize("layout", ["compressed", "sharded"])
def test_bench_tunes_draws_and_traces(bench, tmp_path, layout):
    glob, plot, trace = write(tmp_path / "data", layout), tmp_path / "a.svg", tmp_path / "a.json"
    flags = ["--member=g/x", "--rows", "--tune", f"--plot={plot}", f"--trace={trace}"]
    status, out, err = bench(glob, *flags)
    assert status == 0, err
    assert not re.search(r"bare reads|np\.load", out + plot.read_text())
    assert json.loads(trace.read_text())["traceEvents"]
    exec(out[out.index("from npystream import") :], names := {})
    with names["engine"], names["reader"] as reader:
        assert sum(map(len, reader)) == 12


def test_cold_drops_the_files_of_the_chosen_array_only(bench, tmp_path, monkeypatch):
    dropped = set()
    monkeypatch.setattr(_timing, "drop_from_cache", dropped.update)
    path = write(tmp_path / "data", "v3", 1).with_name("0.zarr")
    assert bench(path, "--member=g/x", "--cold")[0] == 0
    assert dropped == {str(file) for file in (path / "g/x").rglob("*") if file.is_file()}


@pytest.mark.parametrize(("layout", "peer"), [("compressed", "h5py"), ("v3", "zarr-python")])
def test_a_difference_from_the_library_fails_the_run(bench, tmp_path, monkeypatch, layout, peer):
    read = _reference.LibraryArray.read
    monkeypatch.setattr(_reference.LibraryArray, "read", lambda *given: read(*given) + 1)
    status, out, err = bench(write(tmp_path / "data", layout), "--member=y")
    assert (status, out, f"differs from what {peer} reads" in err) == (1, "", True)


def test_bench_runs_alone_without_zarr_python(bench, tmp_path, monkeypatch):
    glob = write(tmp_path / "data", "v3")
    monkeypatch.setitem(sys.modules, "zarr.abc.store", None)
    result = result_of(bench(glob, "--member=y", "--json"))
    assert (result["np_load"], result["speedup"], result["verified_samples"]) == (None, None, 0)
    status, out, err = bench(glob, "--member=y", "--tune", f"--plot={tmp_path / 'a.svg'}")
    assert (status, "Not verified" in out, "Speed:" in out) == (0, True, False)
    assert 'pip install "zarr>=3"' in err


def test_bench_imports_filters_for_h5py_or_says_that_they_are_missing(tmp_path):
    path = hdf5_files.save(tmp_path / "a.h5", np.ones(99), chunks=50, **hdf5_files.FILTERS["zstd"])
    arguments = "bench", path, "--device=cpu", "--json"
    assert result_of(without(["zarr"], *arguments))["verified_samples"] == 1
    result = result_of(without(["hdf5plugin"], *arguments))
    assert (result["speedup"], "pip install hdf5plugin" in result["warnings"][0]) == (None, True)
