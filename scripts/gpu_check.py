"""Test and measure the CUDA path within eight minutes, with no network and no installation.

The most telling steps come first, and one that fails does not stop the rest. The folder receives
summary.txt, hardware.txt, tests.log, bench.log, run.log, bench.json and diagnosis.json; see
docs/gpu-check.md.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import resource
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import gpu_bundle
from gpu_steps import STOP_SECONDS, Runner, Stage, Step

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0))
SECONDS = 480
RESERVE = STOP_SECONDS + 9
"""Seconds kept back to stop the last step and to delete the benchmarks' files."""
PROBE_LIMIT = 30
RESULTS = (
    "summary.txt tests.log bench.log run.log bench.json diagnosis.json diagnosis-simulated.json"
).split()
ALONE = {"test_full_gpu.py"}
"""The files of tests/gpu that leave no memory for another process."""
SHARES = 6
ON_SIMULATOR = (
    "import runpy, sys; from tests import cudasim; cudasim.install(); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
# Only our own plugins load, since a warning from one that happens to be installed fails the run.
PYTEST = (
    "-m pytest -v -m gpu --tb=short --durations=3 --continue-on-collection-errors "
    "--disable-plugin-autoload -p asyncio -p timeout -p no:cacheprovider"
)


def tests(name: str, files: list[Path]) -> Step:
    command = [sys.executable, *PYTEST.split(), *(str(file.relative_to(ROOT)) for file in files)]
    quoted = r"^(FAILED|ERROR) |^=+ .* in [\d.]+s"
    return Step(name, command, "tests.log", quoted, passes=(0, 5))  # 5: none is marked gpu


def test_stages() -> tuple[list[Stage], Stage]:
    """Give the stages of tests/gpu, and that of the other tests that are marked gpu.

    A CUDA fault fails every later call of its process, so the tests are spread over many.
    """
    width = min(max(CORES // 2, 2), 8)
    first = sorted(ROOT.glob("tests/gpu/test_*.py"))
    together, alone = (
        [tests(f"tests/gpu/{file.name}", [file]) for file in first if (file.name in ALONE) is apart]
        for apart in (False, True)
    )
    frameworks = tests("tests/frameworks", [ROOT / "tests/wide/test_frameworks.py"])
    if absent := [name for name in ("torch", "jax") if not importlib.util.find_spec(name)]:
        frameworks = replace(frameworks, skipped=f"it needs {' and '.join(absent)}")
    found = sorted(ROOT.glob("tests/**/test_*.py"))
    files = [file for file in found if file.parent.name not in ("gpu", "soak", "wide")]
    others = [tests(f"tests/others-{n + 1}", files[n::SHARES]) for n in range(SHARES)]
    early = [Stage(130, [*together, frameworks], width), Stage(40, alone)]
    return early, Stage(180, others, width)


def stages(out: Path, data: Path, simulated: bool) -> list[Stage]:
    """List the work, the most telling first. The simulator gets little data."""
    module = [sys.executable, *(["-c", ON_SIMULATOR] if simulated else ["-m"])]
    options = [f"--data={data}", f"--json={out / 'bench.json'}"]
    options += ["--scale=0.001", "--rounds=1"] if simulated else []

    def bench(limit: int, group: str) -> Stage:
        command = [*module, "bench", *options, "--workloads", group]
        quoted = r"^  (GB/s|npystream .*:|dataloader (waiting|is missing)|torch is missing)|^NUMA"
        return Stage(limit, [Step(group, command, "bench.log", quoted)])

    # Copying a checkout spoils the times by which a stale build is known.
    build = [sys.executable, "scripts/build_native.py", *([] if simulated else ["--force"])]
    link = "name,driver_version,memory.total,pcie.link.gen.max,pcie.link.width.current"
    smi = Step(
        "nvidia-smi",
        ["nvidia-smi", f"--query-gpu={link}", "--format=csv,noheader"],
        "hardware.txt",
        quoted=".",
        skipped="there is no GPU to describe" if simulated else None,
    )
    diagnosis = (
        "npystream bench --device cuda --json --dtype complex64 --shape 128,128 "
        f"--batch-size 64 --count {64 if simulated else 4096}"
    )
    result = f"diagnosis{'-simulated' if simulated else ''}.json"
    writing = [*module, "bench.writing", "--device=cuda", "--rounds=1"]
    writing.append(f"--scale={0.001 if simulated else 0.5}")
    early_tests, other_tests = test_stages()
    return [
        Stage(30, [Step("build", build), smi], width=2),
        Stage(40, [Step("stream", [*module, "bench.stream"], quoted="equal to np.load")]),
        *early_tests,
        bench(60, "gpu-128KiB"),
        bench(50, "gpu-16MiB"),
        bench(60, "gpu-training"),
        bench(35, "gpu-threads"),
        other_tests,
        bench(30, "gpu-threads-128KiB"),
        Stage(35, [Step("diagnosis", module + diagnosis.split(), result=result)]),
        bench(45, "gpu-4KiB"),
        bench(15, "gpu-numa"),
        Stage(30, [Step("writing", writing, "bench.log", quoted=r"GB/s|^p99")]),
    ]


def require_gpu() -> None:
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


def require_packages(bundled: list[str]) -> None:
    names = sorted(set(map(gpu_bundle.name_of, gpu_bundle.requirements())) - set(bundled))
    missing = [name for name in names if not gpu_bundle.installed(name)]
    # CuPy's distribution is named for the CUDA version, so it is looked for as a module.
    own = [name for name in missing if name in gpu_bundle.GIVEN]
    if own := own + ([] if importlib.util.find_spec("cupy") else ["cupy"]):
        sys.exit(
            f"gpu-check: {sys.executable} lacks {', '.join(own)}, which `make gpu-bundle` does "
            "not gather. Install them, or name another Python: make gpu-check PYTHON=..."
        )
    if missing:
        sys.exit(
            f"gpu-check: {sys.executable} lacks {', '.join(missing)}. Run `make gpu-bundle` where "
            f"there is a network, and bring {gpu_bundle.FOLDER.name}/ along with the checkout."
        )


def describe_machine(site: Path) -> str:
    lines = [platform.platform(), f"Python {platform.python_version()}", f"{CORES} usable cores"]
    for file, key in [("/proc/cpuinfo", "model name"), ("/proc/meminfo", "MemTotal")]:
        lines += [line for line in Path(file).read_text().splitlines() if line.startswith(key)][:1]
    for path, note in [(sys.path, ""), ([str(site)], " (from the bundle)")]:
        found = importlib.metadata.distributions(path=path)
        lines += sorted({f"{package.name}=={package.version}{note}" for package in found})
    return "\n".join(lines) + "\n\n"


def environment(site: Path, simulated: bool) -> dict[str, str]:
    search = filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), str(site)])
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(search),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "COLUMNS": "160",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would take most of the GPU's memory.
        **({"CUDA_VISIBLE_DEVICES": ""} if simulated else {}),
    }


def chosen(work: list[Stage], patterns: list[str]) -> list[Stage]:
    """Keep the steps that match a pattern, and the build."""
    names = [step.name for stage in work for step in stage.steps]
    kept = {"build"}
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            sys.exit(f"gpu-check: no step matches {pattern!r}; the steps are {', '.join(names)}")
        kept.update(matches)
    return [replace(stage, steps=[s for s in stage.steps if s.name in kept]) for stage in work]


def check(options: argparse.Namespace, scratch: Path) -> bool:
    """Run the steps, and say whether all of them passed."""
    start = time.monotonic()
    out, site = options.out.resolve(), scratch / "site"
    work = chosen(stages(out, scratch / "data", options.simulated), options.only)
    if not options.simulated:
        require_gpu()
    require_packages(gpu_bundle.unpack(site))

    mark = "SIMULATED " if options.simulated else ""
    out.mkdir(parents=True, exist_ok=True)
    for name in RESULTS:
        (out / name).unlink(missing_ok=True)
    (out / "hardware.txt").write_text(f"{mark}gpu-check\n{describe_machine(site)}")
    env, deadline = environment(site, options.simulated), start + options.seconds - RESERVE
    runner = Runner(out, cwd=ROOT, env=env, deadline=deadline, mark=mark)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: runner.stop())
    for stage in work:
        runner.run(stage)
    outcome = f"FAILED: {', '.join(runner.failed)}" if runner.failed else "no step failed"
    caveat = "; the simulator's figures say nothing of speed" if options.simulated else ""
    runner.say(f"gpu-check: {outcome} ({time.monotonic() - start:.0f} s){caveat}")
    return not runner.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the folder for the results")
    add("--only", nargs="+", default=["*"], metavar="STEP", help="names or patterns: 'gpu-*'")
    add("--seconds", type=int, default=SECONDS, help=f"the whole run's limit (default: {SECONDS})")
    add("--simulated", action="store_true", help="run on the simulator, to check the steps' logic")
    options = parser.parse_args()
    if options.seconds <= RESERVE:
        parser.error(f"--seconds must be more than {RESERVE}")
    # An aborted step's core dump would outlast the time that is kept for stopping it.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory(prefix="npystream-check-") as scratch:
        passed = check(options, Path(scratch))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
