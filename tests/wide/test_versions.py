"""A cross-section of the tests passes at the lowest declared versions, and on other Pythons."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OTHERS = [v for v in ("3.11", "3.12", "3.13") if not sys.version.startswith(f"{v}.")]
TOOLS = "aiofiles hypothesis ml_dtypes pytest pytest-asyncio pytest-timeout starlette trio".split()
# The oldest Typer works with the newest Click, which warns of what it imports.
OPTIONS = ["--skip-missing-tools", "-m", "not gpu", "-W", "ignore:'click.:DeprecationWarning"]
TESTS = [
    f"tests/test_{name}.py" for name in ("casts", "cli_inspect", "dtypes", "load", "order", "rows")
]

pytestmark = pytest.mark.timeout(900)  # installs wait on the package index


def find_python(version):
    candidates = [shutil.which(f"python{version}")]
    if shutil.which("pyenv"):
        root = Path(subprocess.check_output(["pyenv", "root"], text=True).strip())
        candidates += root.glob(f"versions/{version}.*/bin/python")
    for python in filter(None, candidates):
        # pyenv puts a shim on PATH even for a version that is not selected.
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return None


def install_and_test(python, folder, pins=()):
    def call(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for name in ("docs", "npystream", "scripts", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    call(python, "-m", "venv", "venv")
    python = folder / "venv" / "bin" / "python"
    call(python, "-m", "pip", "install", "--no-compile", "--editable", ".", *pins, *TOOLS)
    call(python, "-c", "import npystream; assert npystream.Engine(device='cpu').native")
    call(python, "-m", "pytest", "-q", *OPTIONS, *TESTS)


def test_the_lowest_declared_versions_work(tmp_path):
    oldest = PROJECT["requires-python"].removeprefix(">=")
    python = find_python(oldest) or sys.executable
    install_and_test(python, tmp_path, [d.replace(">=", "==") for d in PROJECT["dependencies"]])


@pytest.mark.parametrize("version", OTHERS)
def test_another_python_works(version, tmp_path):
    python = find_python(version)
    if python is None:
        pytest.skip(f"Python {version} is neither on PATH nor known to pyenv")
    install_and_test(python, tmp_path)
