"""The comparison with peers runs, tiny. Its figures are checked for arithmetic, never for speed."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench import _training, growth, handover, stream
from bench._everyday import LAYOUTS
from bench._job import Job, Peer
from bench._speed import verify
from bench._workloads import GPU_WORKLOADS, WORKLOADS, written_paths
from tests.support.paths import ROOT


@pytest.mark.alone  # its peers start up to eight processes and sixteen threads each
@pytest.mark.timeout(400)
def test_every_workload_runs_with_every_peer(tmp_path, monkeypatch):
    scratch, output = tmp_path / "scratch", tmp_path / "results.json"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    # If it hangs, the signal has it print the stack of every thread.
    command = ["timeout", "--signal=ABRT", "380", sys.executable, "-X", "faulthandler"]
    command += ["-m", "bench", "--scale=0.001", "--rounds=1", f"--json={output}"]
    chart, tables = tmp_path / "chart.svg", tmp_path / "tables.md"
    command += [f"--chart={chart}", f"--markdown={tables}"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)

    results = json.loads(output.read_text())["groups"]
    others = {"gil", "latency", "memory", "service", "remote", "training"}
    assert results.keys() == {*LAYOUTS, *WORKLOADS, *others}
    for workload in (results[name] for name in (*LAYOUTS, *WORKLOADS)):
        rates = {(row["loader"], row["mode"]): row["samples_per_s"] for row in workload["peers"]}
        assert not workload["missing"]
        assert workload["goal"]
        for slower in workload["slower_modes"]:
            (kept,) = (rate for (loader, _), rate in rates.items() if loader == slower["loader"])
            assert slower["samples_per_s"] <= kept
        for key, goal in workload["goal"].items():
            mode, _, peer = key.rpartition(" / ")
            rivals = {peer}
            if peer == "best peer":
                rivals = {loader for loader, _ in rates} - {"npystream", "limit"}
            best = max(rate for (loader, _), rate in rates.items() if loader in rivals)
            ratio = workload["speedup"][key]
            assert ratio == pytest.approx(rates["npystream", mode or "default"] / best)
            assert f"{ratio:.2f}x (goal {goal}x" in printed
    assert results["4KiB"]["cache"] == {"least": 1, "most": 1, "as_intended": True}
    cold = results["4KiB-cold"]["cache"]
    assert cold["as_intended"] == (0 <= cold["least"] <= cold["most"] <= 0.05)
    assert {"dali", "limit"} <= {row["loader"] for row in results["4KiB-cold"]["slower_modes"]}
    assert all(text in chart.read_text() for text in ("SPDL", "Shuffled rows of 64 B"))
    assert tables.read_text().count("\n## ") == 8
    assert all(f"| {layout.title} |" in tables.read_text() for layout in LAYOUTS.values())
    for case in results["gil"]["cases"].values():
        assert f"{case['held'] / case['ticks']:.1%} +- " in printed
    slab, whole = results["slab"]["peers"]
    assert whole["gb_per_s"] * 1e9 / whole["samples_per_s"] == pytest.approx(4 << 20)
    assert slab["gb_per_s"] * 1e9 / slab["samples_per_s"] == pytest.approx((4 << 20) / 16)
    memory = results["memory"]
    assert memory["files"] == [64, 640]
    assert memory["ratio"] == memory["peak_bytes"][1] / memory["peak_bytes"][0]
    service = results["service"]
    small = service["small_median"]
    assert service["speedup"] == {"small": pytest.approx(small["to_thread"] / small["npystream"])}
    assert f"{service['lag_p99']['streaming'] * 1e3:.2f} ms (goal 5 ms" in printed
    assert service["memory"]["requests"] == [256, 2560]
    remote = results["remote"]
    rates = remote["samples_per_s"]
    assert remote["speedup"] == pytest.approx(rates["npystream"] / rates["sequential"])
    assert rates["sequential"] < 1 / remote["delay_seconds"] == 50
    assert f"{remote['speedup']:.2f}x (goal 10.0x" in printed
    training = results["training"]
    assert (len(training["loops"]), training["missing"]) == (2, {})
    for loop, loaders in training["loops"].items():
        assert loaders.keys() == {"npystream", "dataloader"}
        for name, row in loaders.items():
            share = 1 - row["resident_step_seconds"] / row["step_seconds"]
            assert row["waiting"] == pytest.approx(share)
            assert 0 < row["host_waiting"] < 1
            assert f"{name} waiting, {loop}: {row['waiting']:.1%}" in printed
    assert printed.count("goal under 2%") == 2
    assert {"nvidia.dali", "torch", "spdl"} <= json.loads(output.read_text())["versions"].keys()
    assert str(tmp_path) not in output.read_text()
    assert not list(scratch.glob("npystream-*"))


def test_a_rerun_keeps_the_data_and_the_other_groups(tmp_path):
    data, output = tmp_path / "data", tmp_path / "results.json"
    command = [sys.executable, "-m", "bench", "--scale=0.001", "--rounds=1", "--peers", "np.load"]
    command += [f"--data={data}", f"--json={output}", "--workloads"]
    states = []
    for name in ("4KiB", "shuffle"):
        subprocess.check_output([*command, name], cwd=ROOT)
        files = {path: path.stat().st_mtime_ns for path in data.rglob("*.npy")}
        states.append((files, json.loads(output.read_text())["groups"]))
    (before, first), (after, second) = states
    assert len(before) == 256
    assert before == after
    assert second == {**first, "shuffle": second["shuffle"]}


def test_training_counts_a_late_batch_as_waiting_and_the_first_apart(monkeypatch):
    now = [0.0]

    def arriving(*delays):
        for delay in delays:
            now[0] += delay
            yield torch.ones(1, 4, 4, dtype=torch.complex64)

    def step(batch, real=_training._Trainer._step):
        now[0] += 3
        return real(trainer, batch)

    trainer = _training._Trainer("cpu")
    monkeypatch.setattr(trainer, "_step", step)
    monkeypatch.setattr(_training, "perf_counter", lambda: now[0])
    late = trainer.turn(arriving(50, 0, 4, 0), reads_loss=False)
    row = _training.summarize([late], [trainer.turn(arriving(0, 0, 0, 0), reads_loss=False)])
    assert (row["waiting"], row["host_waiting"], row["first_batch_seconds"]) == (0.25, 0.25, 50)


def test_a_long_pass_reads_its_files_over_and_over(tmp_path):
    workload = replace(GPU_WORKLOADS["gpu-128KiB"], batch_size=2, batches=4, most_files=3)
    paths = written_paths(workload, tmp_path)
    assert paths == (sorted(map(str, tmp_path.rglob("*.npy"))) * 3)[:8]
    assert (len(set(paths)), np.load(paths[-1]).dtype) == (3, np.complex64)


@pytest.mark.usefixtures("gpu")
async def test_the_stream_check_notices_a_wrong_sample(tmp_path, monkeypatch):
    paths = written_paths(replace(GPU_WORKLOADS["gpu-4KiB"], batch_size=2, batches=2), tmp_path)
    assert "4 files, 2 epochs, equal to np.load" in await stream.check(paths, 2)
    monkeypatch.setattr(np, "load", lambda path, load=np.load: load(path) + (path == paths[2]))
    with pytest.raises(SystemExit, match=r"00000002\.npy differs"):
        await stream.check(paths, 2)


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

    def run(job):
        for batch in spoil(data):
            job.consume(batch)

    with pytest.raises(SystemExit, match="faulty"):
        verify(Peer("faulty", "default", "numpy", run), Job(paths, 2, 2))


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

    def run(job):
        batch = data[order]
        batch[-1, -1] += added
        job.consume(batch)

    peer = Peer("faulty", "default", "numpy", run, "rows", shuffles=True)
    with pytest.raises(SystemExit, match=complaint):
        verify(peer, Job([str(tmp_path / "rows.npy")], 3, 3, rows=True))


def test_the_hand_over_is_measured_for_each_checkout_and_case():
    results = handover.measure({"one": ROOT, "other": ROOT}, batches=64, rounds=1)
    assert results.keys() == {"one", "other"}
    for cases in results.values():
        assert cases.keys() == handover.CASES.keys()
        short, long = cases["pieces of 8 MiB"], cases["default"]
        assert short["us_per_piece"] == pytest.approx(short["us_per_8MiB"])
        assert long["us_per_piece"] > long["us_per_8MiB"] > 0
        assert short["cuda_calls_per_piece"] >= 3  # a copy, its event and the wait


@pytest.mark.timeout(300)
def test_every_kind_of_work_is_measured_at_both_sizes(tmp_path):
    command = [sys.executable, "-m", "bench.growth", "--scale=0.01", "--rounds=1"]
    printed = subprocess.check_output([*command, f"--dir={tmp_path}"], cwd=ROOT, text=True)
    head, _, *rows = (line for line in printed.splitlines() if line.startswith("|"))
    assert head in (ROOT / "docs/scale.md").read_text()
    for row, kind in zip(rows, growth.KINDS.values(), strict=True):
        assert kind.unit in row
        assert row.count("|") == head.count("|")
    assert not list(tmp_path.iterdir())


def test_growth_is_given_as_ratios_and_for_each_added_unit():
    usual, large = growth.Cost(0.5, 1, 2 << 20), growth.Cost(6, 9, 11 << 20)
    assert growth.row(growth.Kind(None, 0, "things", "a task"), 1024, usual, large) == (
        "| 1,024 things | 0.50 s | 6.00 s | 12.0 | 9.0 | 2.0 MiB | 11.0 MiB | 5.5 "
        "| 1.0 KiB, with a task |"
    )
