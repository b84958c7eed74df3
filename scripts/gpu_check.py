"""Run the GPU tests and benchmark with the packages already installed, within eight minutes.

Every step has a time limit, and one that fails does not stop the rest. The folder receives
summary.txt, hardware.txt, tests.log, run.log bench.log, bench.json (the
goals against the limits and the peers) and diagnosis.json (from `npystream bench`).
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
GROUPS = {"gpu-128KiB": 50, "gpu-16MiB": 50, "gpu-4KiB": 45, "gpu-threads": 25, "gpu-numa": 15}
"""The groups of `python -m bench`, each with its limit in seconds."""
# Seconds. The probe runs once and nvidia-smi twice; with GROUPS, the worst case is 465.
PROBE_LIMIT, BUILD_LIMIT, TEST_LIMIT, DIAGNOSIS_LIMIT = 10, 25, 190, 35
ON_SIMULATOR = (
    "import runpy, sys; sys.path.append('tests'); import cudasim; cudasim.install(); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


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


def check(out: Path, data: str, simulated: bool) -> bool:
    """Run every step, and say whether all of them passed."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "bench.json").unlink(missing_ok=True)  # It would be merged with this run's.
    mark = "SIMULATED " if simulated else ""
    with (out / "hardware.txt").open("w") as hardware:
        print(f"{mark}gpu-check", file=hardware, flush=True)
        describe_hardware(hardware)

    with (out / "summary.txt").open("w") as summary, (out / "run.log").open("w") as log:

        def step(
            name: str, arguments: list[str], limit: int, output: TextIO, errors: TextIO
        ) -> bool:
            start = time.monotonic()
            result = run([sys.executable, *arguments], limit, output, errors)
            for file in (sys.stdout, summary):
                print(
                    f"{mark}{name}: {result} ({time.monotonic() - start:.0f} s)",
                    file=file,
                    flush=True,
                )
            return result == "ok"

        # A rehearsal checks this script: it runs a few tests, on little data, and rebuilds nothing.
        build = ["scripts/build_native.py", *([] if simulated else ["--force"])]
        passed = step("build", build, BUILD_LIMIT, log, log)
        with (out / "tests.log").open("w") as tests:
            chosen = "tests/test_cuda.py" if simulated else "tests --ignore=tests/wide"
            pytest = f"-m pytest {chosen} -v -m gpu --skip-missing-tools"
            passed &= step("tests", pytest.split(), TEST_LIMIT, tests, tests)
        module = ["-c", ON_SIMULATOR] if simulated else ["-m"]
        bench = [*module, "bench", "--device=cuda", f"--data={data}", f"--json={out}/bench.json"]
        bench += ["--scale=0.001", "--rounds=1"] if simulated else []
        with (out / "bench.log").open("w") as printed:
            for group, limit in GROUPS.items():
                passed &= step(group, [*bench, "--workloads", group], limit, printed, log)
        diagnosis = (
            "npystream bench --device cuda --json --dtype complex64 --shape 128,128 "
            f"--batch-size 64 --count {64 if simulated else 4096}"
        )
        with (out / f"diagnosis{'-simulated' if simulated else ''}.json").open("w") as result:
            passed &= step("diagnosis", module + diagnosis.split(), DIAGNOSIS_LIMIT, result, log)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--simulated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    out = options.out.resolve()
    if options.simulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        require_gpu_and_packages()
    with tempfile.TemporaryDirectory(prefix="npystream-bench-") as data:
        if not check(out, data, options.simulated):
            sys.exit(f"gpu-check: failed; see tests.log and run.log in {out}")
    where = " on the simulator, which says nothing of speed" if options.simulated else ""
    print(f"gpu-check: every step ran{where}; bench.log in {out} says which goals were met")
