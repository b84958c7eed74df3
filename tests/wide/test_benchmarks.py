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
        rates = {(row["loader"], row["mode"]): row["gb_per_s"] for row in workload["peers"]}
        assert set(rates) <= {(peer.loader, peer.mode) for peer in PEERS}
        assert workload["goal"]
        for peer, goal in workload["goal"].items():
            best = max(rate for (loader, _), rate in rates.items() if loader == peer)
            expected = rates["npystream", "default"] / best
            assert workload["speedup"][peer] == pytest.approx(expected)
            assert f"{workload['speedup'][peer]:.2f}x (goal {goal}x" in printed
    memory = results["memory"]
    assert memory["files"] == [64, 640]
    assert memory["ratio"] == memory["peak_bytes"][1] / memory["peak_bytes"][0]
    assert results["versions"].keys() == {"python", "npystream", "numpy", "nvidia.dali"}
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
