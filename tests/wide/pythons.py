"""The supported versions of Python, and their interpreters."""

import pytest

from tests.support.paths import ROOT
from tests.support.processes import find_python

VERSIONS = ["3.11", "3.12", "3.13", "3.14"]


def require_python(version):
    """Return the interpreter of a version, or skip the test."""
    installed = ROOT / "build" / "pythons" / version / "bin" / "python"
    python = installed if installed.exists() else find_python(version)
    if python is None:
        pytest.skip(f"Python {version} is missing; run scripts/install_programs.sh")
    return python
