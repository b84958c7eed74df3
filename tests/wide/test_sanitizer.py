"""The C extension's own tests, run on a build with the address and undefined-behaviour checks."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.paths import ROOT

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g", "-O1"]
ASAN_OPTIONS = [
    "detect_leaks=0",  # Python leaks by design at exit
    "verify_asan_link_order=0",  # the fault shim is preloaded ahead of the runtime
    "handle_sigbus=0",  # tests need SIGBUS to start with its default action
    "use_sigaltstack=0",  # the runtime would unmap the stack that faulthandler gives a thread
]

RUN_TESTS = """
import sys
import pytest
from npystream.io.native import _extension as _native

assert _native.__file__ == sys.argv[1], f"loaded {_native.__file__}, not the sanitised build"
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitiser runtime")
@pytest.mark.timeout(300)
def test_the_extension_is_clean_under_the_sanitizers(tmp_path):
    package = tmp_path / "npystream"
    shutil.copytree(ROOT / "npystream", package, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    shutil.copytree(ROOT / "tests", tmp_path / "tests", ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "tests/conftest.py").unlink()  # its fixtures would start CUDA
    extension = package / "io/native" / f"_extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    sources = sorted(package.glob("io/native/*.c"))
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *SANITIZE]
    include = ["-isystem", sysconfig.get_path("include")]
    subprocess.run(["gcc", *flags, *include, *sources, "-o", extension], check=True)
    assert b"__asan_report" in extension.read_bytes()
    assert b"__ubsan_handle" in extension.read_bytes()

    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": ":".join(ASAN_OPTIONS),
        "PYTHONMALLOC": "malloc",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    # Capturing at the descriptor would swallow the report of a sanitiser that aborts.
    options = ["-q", "-Werror", "--capture=sys", f"--basetemp={tmp_path / 'files'}"]
    result = subprocess.run(
        [sys.executable, "-c", RUN_TESTS, extension, *options, "tests/io/native"],
        env=os.environ | environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
