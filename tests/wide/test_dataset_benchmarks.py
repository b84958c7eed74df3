"""``python -m bench.datasets`` and ``bench.writing`` run, on little data. No figure is judged."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)
def test_every_contest_runs_and_checks_its_samples(tmp_path):
    options = ["--scale", "0.01", "--rounds", "1", "--data", tmp_path]
    command, root = [sys.executable, "-m", "bench.datasets", *options], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for work in ("source[i]", "subset", "split", "concat", "mix", "stacked", "phase", "Blocks"):
        assert work in done.stdout
    assert "beside a reader that transforms" in done.stdout


def test_the_benchmark_of_writing_runs(tmp_path):
    options = ["--scale=0.01", "--rounds=1", f"--data={tmp_path}"]
    command, root = [sys.executable, "-m", "bench.writing", *options], Path(__file__).parents[2]
    printed = subprocess.check_output(command, cwd=root, text=True)
    assert printed.count("x a bare write loop") == 3
    assert "x to_thread(np.save)" in printed
    assert "ms while reading" in printed
