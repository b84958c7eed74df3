"""A cross-section of the tests passes at the lowest declared versions, and on other Pythons."""

import shutil
import sys
import tomllib
from functools import partial

import pytest

from tests.support.paths import ROOT
from tests.support.processes import call, find_python
from tests.wide.pythons import VERSIONS, require_python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OTHERS = [v for v in VERSIONS if not sys.version.startswith(f"{v}.")]
TOOLS = "aiofiles hypothesis ml_dtypes pytest pytest-asyncio pytest-timeout starlette trio".split()
# The oldest Typer works with the newest Click, which warns of what it imports.
OPTIONS = ["--skip-missing-tools", "-m", "not gpu", "-W", "ignore:'click.:DeprecationWarning"]
# Hypothesis misjudges the references to its own generator on Python 3.14, which counts fewer.
OPTIONS += ["-W", "ignore:It looks like `register_random`"]
TESTS = [
    "tests/dtypes/test_casts.py",
    "tests/cli/test_cli_inspect.py",
    "tests/dtypes/test_dtypes.py",
    "tests/engine/scheduling/test_load.py",
    "tests/datasets/order/test_order.py",
    "tests/datasets/test_rows.py",
]

pytestmark = pytest.mark.timeout(900)  # installs wait on the package index


def install_and_test(python, folder, pins=()):
    run = partial(call, cwd=folder)
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for name in ("docs", "npystream", "scripts", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    run(python, "-m", "venv", "venv")
    python = folder / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-compile", "--editable", ".", *pins, *TOOLS)
    run(python, "-c", "import npystream; assert npystream.Engine(device='cpu').native")
    run(python, "-m", "pytest", "-q", *OPTIONS, *TESTS)


def test_the_lowest_declared_versions_work(tmp_path):
    oldest = PROJECT["requires-python"].removeprefix(">=")
    python = find_python(oldest) or sys.executable
    install_and_test(python, tmp_path, [d.replace(">=", "==") for d in PROJECT["dependencies"]])


@pytest.mark.parametrize("version", OTHERS)
def test_another_python_works(version, tmp_path):
    install_and_test(require_python(version), tmp_path)
