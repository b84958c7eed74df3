"""The script behind `make gpu-check` runs from end to end, on the simulator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "gpu_check.py"


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("sim")
def test_every_step_runs_and_is_marked_as_simulated(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT, "--simulated", tmp_path], capture_output=True)
    summary = (tmp_path / "summary.txt").read_text()
    assert done.returncode == 0, summary + (tmp_path / "run.log").read_text()
    assert all(line.startswith("SIMULATED") for line in summary.splitlines())
    groups = json.loads((tmp_path / "bench.json").read_text())["groups"]
    assert groups.keys() == {"gpu-4KiB", "gpu-128KiB", "gpu-16MiB", "gpu-threads", "gpu-numa"}
    assert all(group["simulated"] for group in groups.values())
    large = groups["gpu-16MiB"]
    rates = {(row["loader"], row["mode"]): row["gb_per_s"] for row in large["peers"]}
    lesser = min(rates["limit", "C read loop"], rates["limit", "pinned copy"])
    assert large["speedup"]["limit"] == pytest.approx(rates["npystream", "default"] / lesser)
    assert {"cupy.load", "kvikio"} <= {loader for loader, _ in rates}
    assert "dataloader" in large["missing"]
    assert "8 threads / 1 thread" in groups["gpu-threads"]["speedup"]
    assert json.loads((tmp_path / "diagnosis-simulated.json").read_text())
