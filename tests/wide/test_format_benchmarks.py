"""The HDF5 and Zarr benchmarks run, on little data. No figure is judged."""

import json
import multiprocessing
from contextlib import closing
from dataclasses import replace

import h5py
import pytest

from bench import _libraries, _race
from bench.__main__ import main
from bench._formats import FORMATS
from bench._loops import Epoch
from bench._processes import Processes

TINY = replace(FORMATS["hdf5-4KiB"], batch_size=4, batches=16)


def written(folder):
    """Give the path of the tiny layout's HDF5 file."""
    return TINY.format.copy(*TINY.stored.paths(folder, TINY.samples))[0]


@pytest.mark.timeout(300)
def test_every_layout_runs_with_every_peer(tmp_path, capsys):
    output, tables = tmp_path / "results.json", tmp_path / "tables.md"
    options = ["--scale=0.001", "--rounds=1", f"--json={output}", f"--markdown={tables}"]
    main([*options, f"--data={tmp_path / 'data'}", "--workloads", "formats"])

    results, printed = json.loads(output.read_text()), capsys.readouterr().out
    assert list(results["groups"]) == list(FORMATS)
    assert {"h5py", "tensorstore", "zarr"} <= results["versions"].keys()
    for name, layout in FORMATS.items():
        group = results["groups"][name]
        timed = {(row["loader"], row["mode"]) for row in (*group["peers"], *group["slower_modes"])}
        assert timed == {("npystream", "default"), ("npystream", "async for"), *layout.format.peers}
        assert all(mode in printed for _, mode in timed)
        assert f"{group['speedup']['best peer']:.2f}x (goal {layout.goal}x" in printed
        assert f"| {layout.title} | {group['sample_bytes'] / 1024:g} KiB |" in tables.read_text()
    assert not multiprocessing.active_children()


def test_a_copy_that_differs_from_its_array_stops_the_run(tmp_path):
    with h5py.File(written(tmp_path), "r+") as file:
        file[_libraries.MEMBER][-1, -1] += 1
    with pytest.raises(SystemExit, match="wrong batch"):
        _race.race(TINY, tmp_path, 1, 1)


def test_a_pass_that_is_cut_short_leaves_nothing_for_the_next(tmp_path):
    epoch, seen = Epoch([written(tmp_path)], TINY.samples, TINY.batch_size, True), []
    loop = _libraries.HDF5["h5py", "d[i]"].loop
    with closing(Processes()) as processes:
        with pytest.raises(ZeroDivisionError):
            processes.run(loop, epoch, lambda *_: 1 / 0, True)
        processes.run(loop, epoch, lambda indices, _: seen.extend(indices), True)
    assert sorted(seen) == list(range(TINY.samples))
