"""`make gpu-check` runs whole on the simulator, in a bare checkout and with no network."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.paths import ROOT
from tests.wide.pythons import require_python

# What a GPU machine has, less PyTorch, whose build for this Python is gigabytes of CUDA.
GIVEN = """numpy==2.5.* cupy-cuda13x==14.2.* jax anyio typer rich pytest pytest-timeout hypothesis
    matplotlib""".split()
OFFLINE = [
    *"unshare --map-current-user --keep-caps --net sh -ec".split(),
    'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up; exec "$@"',
    "sh",
]
# The outer make's options and the outer Python's path stay outside.
OUTER = ("MAKE", "MFLAGS", "PYTHON", "PYTEST", "VIRTUAL_ENV")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(OUTER)}
GROUPS = "128KiB 16MiB training threads threads-128KiB 4KiB numa".split()

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("sim")]


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.lstat().st_mtime_ns for path in found if not path.is_dir()}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A Python 3.12 that has only the given packages, and no pip."""
    base = require_python("3.12")
    folder = tmp_path_factory.mktemp("bare")
    call(base, "-m", "venv", "--without-pip", folder, cwd=folder)
    python = folder / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    call(*pip, "install", "--no-compile", *GIVEN, cwd=folder)
    return python


@pytest.fixture
def checkout(tmp_path):
    """The working tree's sources, with nothing built."""
    folder = tmp_path / "checkout"
    listed = call(*"git ls-files -z --cached --others --exclude-standard".split(), cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def gpu_check(python, checkout, tmp_path):
    """Run the target with only the loopback interface."""
    probe = subprocess.run([*OFFLINE, "true"], capture_output=True, text=True)
    if probe.stderr.startswith("unshare:"):
        pytest.skip(f"no namespace can be made to cut off the network: {probe.stderr}")
    settings = [f"OUT={tmp_path / 'out'}", f"PYTHON={python}", "GPU_CHECK_ARGS=--simulated"]
    command = [*OFFLINE, "make", "gpu-check", *settings]
    return lambda: subprocess.run(
        command, cwd=checkout, env=ENVIRONMENT, capture_output=True, text=True
    )


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


@pytest.mark.alone  # its steps have time limits
def test_every_step_runs_in_a_bare_checkout(python, checkout, gpu_check, tmp_path):
    call("make", "gpu-bundle", f"PYTHON={sys.executable}", cwd=checkout)
    shutil.rmtree(checkout / ".venv")
    assert 0 < sum(path.stat().st_size for path in (checkout / ".gpu-bundle").iterdir()) < 40e6
    before, out = files(python.parents[1]), tmp_path / "out"
    done = gpu_check()
    assert done.returncode == 0, done.stdout + done.stderr + f"The logs are in {out}"
    assert files(python.parents[1]) == before

    summary = (out / "summary.txt").read_text()
    assert all(line.startswith("SIMULATED") for line in summary.splitlines())
    steps = re.findall(r"^SIMULATED (\S+): ok", summary, re.MULTILINE)
    hardware_tests = {f"tests/gpu/{path.name}" for path in ROOT.glob("tests/gpu/test_*.py")}
    assert steps[:2] == ["build", "stream"]
    assert set(steps[2 : steps.index("gpu-128KiB")]) == hardware_tests
    assert re.search(r"equal to np.load: complex64 \(64, 128, 128\) on cuda:0", summary)
    assert "tests/frameworks: skipped: it needs torch" in summary
    log = (out / "tests.log").read_text()
    passed = sum(map(int, re.findall(r"(\d+) passed", summary)))
    assert passed == len(re.findall(r" PASSED +\[", log)) > 1000
    assert not set(re.findall(r"No module named '(\w+)", log)) - {"torch", "kvikio"}

    packages = re.findall(r"^(\S+)==\S+(.*)", (out / "hardware.txt").read_text(), re.MULTILINE)
    origins = dict(packages)
    assert len(origins) == len(packages), "the bundle shadows an installed package"
    assert origins["pytest-asyncio"] == origins["isal"] == " (from the bundle)"
    assert origins["pluggy"] == origins["ml_dtypes"] == ""
    assert not {"npystream", "pip"} & origins.keys()

    results = json.loads((out / "bench.json").read_text())
    groups = results["groups"]
    assert results["native"]
    assert list(groups) == [f"gpu-{name}" for name in GROUPS]
    assert all(group["simulated"] for group in groups.values())
    for group in (groups["gpu-128KiB"], groups["gpu-16MiB"]):
        rates = {(row["loader"], row["mode"]): row["gb_per_s"] for row in group["peers"]}
        lesser = min(rates["limit", "C read loop"], rates["limit", "pinned copy"])
        ratio = group["speedup"]["limit"]
        assert ratio == pytest.approx(rates["npystream", "default"] / lesser)
        assert f"limit: {ratio:.2f}x (goal 0.9x: {'met' if ratio >= 0.9 else 'MISSED'})" in summary
        assert (group["variant"], group["goal"]["dataloader"]) == ("complex64", 3)
        assert ("cupy.load", "default") in rates
        assert "dataloader" in group["missing"]
    assert summary.count("npystream / dataloader: not measured") == 2
    assert "waiting in training: not measured" in summary
    ratio = groups["gpu-threads"]["speedup"]["16 threads / 1 thread"]
    assert f"16 threads / 1 thread: {ratio:.2f}x (goal" in summary
    diagnosis = json.loads((out / "diagnosis-simulated.json").read_text())
    assert (diagnosis["device"], diagnosis["dtype"]) == ("cuda:0", "complex64")


@pytest.mark.alone  # to share the Python of the test above
def test_without_the_bundle_the_error_names_its_target(gpu_check):
    done = gpu_check()
    assert done.returncode
    assert re.search(r"lacks .*pytest_asyncio.*Run `make gpu-bundle`", done.stderr)


def test_the_bundle_asks_for_the_packages_of_our_own_extras(scripts):
    bundle = scripts("gpu_bundle")
    names = set(map(bundle.name_of, bundle.requirements()))
    assert {"h5py", "imagecodecs", "google_crc32c"} <= names
    assert "npystream" not in names


def test_a_bundle_that_is_too_large_is_refused(scripts, monkeypatch, tmp_path):
    bundle = scripts("gpu_bundle")
    monkeypatch.setattr(bundle, "requirements", lambda: ["aiofiles"])
    monkeypatch.setattr(bundle, "FOLDER", tmp_path / "bundle")
    monkeypatch.setattr(bundle, "MOST_BYTES", 1000)
    with pytest.raises(SystemExit, match=r"must stay under 0\.001 MB; the largest is \S+\.whl"):
        bundle.gather()
    assert not bundle.FOLDER.exists()


def test_a_step_that_fails_or_hangs_does_not_stop_the_rest(scripts, tmp_path):
    steps = scripts("gpu_steps")

    def stage(limit, **programs):
        commands = {name: [sys.executable, "-uc", code] for name, code in programs.items()}
        return steps.Stage(limit, [steps.Step(*pair, quoted="^found") for pair in commands.items()])

    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); print('found 1'); time.sleep(99)"
    env = {**os.environ, "PYTHONFAULTHANDLER": "1"}
    runner = steps.Runner(tmp_path, cwd=tmp_path, env=env, deadline=time.monotonic() + 99, mark="")
    runner.run(stage(30, fails="raise SystemExit('broken')"))
    runner.run(stage(3, hangs=deaf, late="pass"))
    runner.run(stage(30, reads="print('found', open('summary.txt').read().count('FAILED'))"))
    summary = re.sub(r" \(\d+ s\)", "", (tmp_path / "summary.txt").read_text()).splitlines()
    assert summary[:4] + summary[-3:] == [
        "fails: FAILED: exit status 1; see run.log",
        "    broken",
        "hangs: FAILED: stopped before it had finished; see run.log",
        "    found 1",
        "late: NOT RUN: no time was left",
        "reads: ok",
        "    found 2",
    ]
    assert runner.failed == ["fails", "hangs", "late"]
    assert "most recent call first" in (tmp_path / "run.log").read_text()


@pytest.mark.alone
@pytest.mark.parametrize("ending", ["limit", "signal"])
def test_a_run_that_is_cut_short_keeps_its_results(tmp_path, ending):
    options = {"limit": ["--seconds=17"], "signal": []}[ending]
    command = [sys.executable, ROOT / "scripts/gpu_check.py", tmp_path, "--simulated", *options]
    command += ["--only", "tests/others-*", "gpu-numa"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        assert (tmp_path / "summary.txt").read_text().startswith(first)
        if ending == "signal":
            process.terminate()
        printed = first + process.stdout.read()
    assert process.returncode == 1
    assert printed == (tmp_path / "summary.txt").read_text()
    assert "gpu-numa: NOT RUN" in printed
    assert "stream" not in re.findall(r"^SIMULATED (\S+):", printed, re.MULTILINE)


@pytest.mark.alone
def test_with_the_partners_they_are_measured_and_tested(tmp_path):
    command = [sys.executable, "scripts/gpu_check.py", tmp_path, "--simulated"]
    summary = call(*command, "--only", "tests/frameworks", "gpu-16MiB", cwd=ROOT)
    assert re.search(r"tests/frameworks: ok.*\n.* \d+ passed", summary)
    group = json.loads((tmp_path / "bench.json").read_text())["groups"]["gpu-16MiB"]
    modes = {(row["loader"], row["mode"]) for row in group["peers"]}
    assert ("npystream", "kvikio") in modes
    assert "kvikio" in dict(modes)
