"""The comparison with peers runs, tiny. Its figures are checked for arithmetic, never for speed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench._peers import PEERS, Peer
from bench._speed import verify
from bench._workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.timeout(180)
def test_every_workload_runs_with_every_peer(tmp_path, monkeypatch):
    scratch, output = tmp_path / "scratch", tmp_path / "results.json"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = [sys.executable, "-m", "bench", "--scale=0.001", "--rounds=1", f"--json={output}"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)

    results = json.loads(output.read_text())
    assert [row["workload"] for row in results["speed"]] == list(WORKLOADS)
    for workload in results["speed"]:
        rates = {(row["loader"], row["mode"]): row["samples_per_s"] for row in workload["peers"]}
        assert set(rates) <= {(peer.loader, peer.mode) for peer in PEERS}
        assert workload["goal"]
        ours = next(rate for (loader, _), rate in rates.items() if loader == "npystream")
        for peer, goal in workload["goal"].items():
            best = max(rate for (loader, _), rate in rates.items() if loader == peer)
            expected = ours / best
            assert workload["speedup"][peer] == pytest.approx(expected)
            assert f"{workload['speedup'][peer]:.2f}x (goal {goal}x" in printed
    slab, whole = next(row["peers"] for row in results["speed"] if row["workload"] == "slab")
    assert whole["gb_per_s"] * 1e9 / whole["samples_per_s"] == pytest.approx(4 << 20)
    assert slab["gb_per_s"] * 1e9 / slab["samples_per_s"] == pytest.approx((4 << 20) / 16)
    memory = results["memory"]
    assert memory["files"] == [64, 640]
    assert memory["ratio"] == memory["peak_bytes"][1] / memory["peak_bytes"][0]
    service = results["service"]
    small, rates = service["small_median"], service["loads_per_s"]
    assert service["speedup"] == {
        "small": pytest.approx(small["to_thread"] / small["npystream"]),
        "concurrent": pytest.approx(rates["npystream"] / rates["aiofiles"]),
    }
    assert f"{service['speedup']['concurrent']:.2f}x (goal 3.0x" in printed
    assert f"{service['lag_p99']['streaming'] * 1e3:.2f} ms (goal 5 ms" in printed
    assert service["memory"]["requests"] == [256, 2560]
    assert results["versions"].keys() == {"python", "npystream", "numpy", "nvidia.dali", "torch"}
    assert str(tmp_path) not in output.read_text()
    assert not list(scratch.glob("npystream-*"))


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda batch: [batch[::-1].copy()], id="order"),
        pytest.param(lambda batch: [np.asfortranarray(batch)], id="layout"),
        pytest.param(lambda batch: [batch.view("i4")], id="type"),
        pytest.param(lambda batch: [], id="missing"),
    ],
)
def test_a_peer_with_wrong_output_stops_the_run(tmp_path, spoil):
    data = np.arange(6, dtype="f4").reshape(2, 3)
    paths = [str(tmp_path / f"{index}.npy") for index in range(2)]
    for path, sample in zip(paths, data, strict=True):
        np.save(path, sample)

    def run(_paths, _batch_size, consume):
        for batch in spoil(data):
            consume(batch)

    with pytest.raises(SystemExit, match="faulty"):
        verify(Peer("faulty", "default", "numpy", run), paths, 2)


@pytest.mark.parametrize(
    ("order", "added", "complaint"),
    [
        ([0, 1, 2], 0, "not shuffled"),
        ([2, 0, 0], 0, "2 of them distinct"),
        ([2, 0], 0, "2 samples"),
        ([2, 0, 1], 1, "wrong batch"),
    ],
)
def test_a_peer_that_shuffles_wrongly_stops_the_run(tmp_path, order, added, complaint):
    data = np.arange(24, dtype="f4").reshape(3, 8)
    np.save(tmp_path / "rows.npy", data)

    def run(_paths, _batch_size, consume):
        batch = data[order]
        batch[-1, -1] += added
        consume(batch)

    peer = Peer("faulty", "default", "numpy", run, "rows", shuffles=True)
    with pytest.raises(SystemExit, match=complaint):
        verify(peer, [str(tmp_path / "rows.npy")], 3)
