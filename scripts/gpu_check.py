"""Run the GPU tests and benchmark with the packages already installed, within eight minutes.

Every step has a time limit, and one that fails does not stop the rest. The folder receives
summary.txt, hardware.txt, tests.log, run.log and one JSON file for each benchmark.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
REQUIRED = ["anyio", "cupy", "numpy", "pytest", "pytest_asyncio", "rich", "typer"]
# File size: the shape of one complex64 sample, the number of files, the batch size.
BENCHMARKS = {
    "4KiB": ("16,32", 20_000, 256),
    "128KiB": ("128,128", 4096, 64),
    "16MiB": ("1024,2048", 64, 4),
}
# Seconds. The probe runs twice, as does nvidia-smi; the worst case is 460.
PROBE_LIMIT, BUILD_LIMIT, TEST_LIMIT, BENCHMARK_LIMIT = 10, 30, 225, 55


def run(command: list[str], limit: int, output: TextIO, errors: TextIO) -> str:
    """Run a command in the checkout, and return "ok" or what went wrong."""
    print("$", shlex.join(command), file=errors, flush=True)
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Its own temporary folder and process group let a killed step leave nothing behind.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        env = {**os.environ, "PYTHONPATH": search, "PYTHONUNBUFFERED": "1", "TMPDIR": scratch}
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=output, stderr=errors, start_new_session=True
            )
        except OSError as error:
            print(error, file=errors, flush=True)
            return f"FAILED: {error}"
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            return f"FAILED: stopped at its limit of {limit} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED: exit status {status}" if status else "ok"


def require_gpu_and_packages() -> None:
    probe = [sys.executable, ROOT / "scripts" / "cuda_version.py"]
    try:
        found = subprocess.check_output(probe, timeout=PROBE_LIMIT)
    except subprocess.SubprocessError as error:
        sys.exit(f"gpu-check: the NVIDIA driver did not answer: {error}")
    if not found:
        sys.exit(
            "gpu-check: found no usable NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or use `make test`, which simulates CUDA."
        )
    if missing := [name for name in REQUIRED if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"gpu-check: {sys.executable} lacks {', '.join(missing)}. Install them, put them on "
            "PYTHONPATH, or name another Python, as in: make gpu-check PYTHON=.venv/bin/python"
        )


def describe_hardware(output: TextIO) -> None:
    print(platform.platform(), f"Python {platform.python_version()}", sep="\n", file=output)
    print(f"{len(os.sched_getaffinity(0))} usable cores", file=output)
    for file, key in [("/proc/cpuinfo", "model name"), ("/proc/meminfo", "MemTotal")]:
        lines = Path(file).read_text().splitlines()
        print(next((line for line in lines if line.startswith(key)), ""), file=output)
    link = "name,driver_version,memory.total,pcie.link.gen.max,pcie.link.width.current"
    run(["nvidia-smi", f"--query-gpu={link}", "--format=csv"], PROBE_LIMIT, output, output)
    run(["nvidia-smi"], PROBE_LIMIT, output, output)
    packages = {f"{found.name}=={found.version}" for found in importlib.metadata.distributions()}
    print(*sorted(packages), sep="\n", file=output)


def check(out: Path) -> bool:
    """Run every step, and say whether all of them passed."""
    out.mkdir(parents=True, exist_ok=True)
    with (out / "hardware.txt").open("w") as hardware:
        describe_hardware(hardware)

    with (out / "summary.txt").open("w") as summary, (out / "run.log").open("w") as log:

        def step(name: str, arguments: str, limit: int, output: TextIO, errors: TextIO) -> bool:
            start = time.monotonic()
            result = run([sys.executable, *arguments.split()], limit, output, errors)
            for file in (sys.stdout, summary):
                print(f"{name}: {result} ({time.monotonic() - start:.0f} s)", file=file, flush=True)
            return result == "ok"

        passed = step("build", "scripts/build_native.py --force", BUILD_LIMIT, log, log)
        with (out / "tests.log").open("w") as tests:
            pytest = "-m pytest tests --ignore=tests/wide -v -m gpu --skip-missing-tools"
            passed &= step("tests", pytest, TEST_LIMIT, tests, tests)
        for size, (shape, count, batch_size) in BENCHMARKS.items():
            bench = (
                "-m npystream bench --device cuda --json --dtype complex64 "
                f"--shape {shape} --count {count} --batch-size {batch_size}"
            )
            with (out / f"bench-{size}.json").open("w") as result:
                passed &= step(f"bench {size}", bench, BENCHMARK_LIMIT, result, log)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    out = parser.parse_args().out
    require_gpu_and_packages()
    if not check(out):
        sys.exit(f"gpu-check: failed; see tests.log and run.log in {out}")
    print(f"gpu-check: passed; the results are in {out}")
