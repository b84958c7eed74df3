"""Installed outside the checkout, by each route a user has, the package streams files."""

import json
import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.internals import VERSION
from tests.support.paths import ROOT
from tests.support.processes import call
from tests.wide.pythons import VERSIONS, require_python

SOURCES = ["LICENSE", "MANIFEST.in", "Makefile", "README.md", "pyproject.toml", "setup.py"]
# The minor versions of glibc for which there is a manylinux tag.
POLICIES = [17, 24, 26, 27, 28, 31, *range(34, 100)]
STREAM = """
import json, sys
import numpy as np
import npystream as ns

with ns.Engine(device="cpu") as engine:
    batches = [batch.data for batch in ns.Reader(sys.argv[1], batch_size=4, engine=engine)]
    np.save(sys.argv[2], np.concatenate(batches))
    print(json.dumps({"native": engine.native, "module": ns.__file__}))
"""

pytestmark = pytest.mark.timeout(300)  # installs wait on the package index


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree's package as a new git repository, without build output."""
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        shutil.copy(ROOT / name, folder)
    shutil.copy(ROOT / ".gitignore", folder)
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("npystream", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        call(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    """What `make wheel` builds where nothing is set up."""
    call("make", "wheel", f"PYTHON={sys.executable}", "VENV=.venv", cwd=source, MAKEFLAGS="")
    (path,) = (source / "dist").iterdir()
    return path


@pytest.fixture(scope="module")
def sdist(source, wheel):
    """The sdist that the wheel was built from."""
    (path,) = source.glob("build/wheel/*.tar.gz")
    return path


def install_and_stream(requirement, folder, *options, base=sys.executable, **variables):
    """Install in a new environment, check what it streams, and return ``Engine.native``."""
    venv = folder / "venv"
    python = venv / "bin" / "python"
    call(base, "-m", "venv", "--without-pip", venv, cwd=folder)
    # pip would otherwise keep the wheel it builds, and reuse it whatever the compiler.
    pip = [sys.executable, "-m", "pip", "--python", python, "--cache-dir", folder / "cache"]
    call(*pip, "install", "--no-compile", *options, requirement, cwd=folder, **variables)

    scans = folder / "scans"
    scans.mkdir()
    data = np.random.default_rng(0).random((10, 8, 16), dtype=np.float32).view(np.complex64)
    for index, sample in enumerate(data):
        np.save(scans / f"{index}.npy", sample)
    report = json.loads(call(python, "-W", "error", "-c", STREAM, scans, "out.npy", cwd=folder))

    np.testing.assert_array_equal(np.load(folder / "out.npy"), data, strict=True)
    assert Path(report["module"]).is_relative_to(venv)
    assert "bench" in call(venv / "bin" / "npystream", "--help", cwd=folder)
    return report["native"]


@pytest.mark.parametrize("version", VERSIONS)
def test_without_a_compiler_the_wheel_streams_on_the_c_loop(wheel, version, tmp_path):
    base, nothing = require_python(version), str(tmp_path / "nothing")
    bare = {"base": base, "CC": nothing, "PATH": nothing}
    assert install_and_stream(wheel, tmp_path, "--only-binary=:all:", **bare) is True


def test_the_sdist_streams_on_the_c_loop(sdist, tmp_path):
    assert install_and_stream(sdist, tmp_path) is True


def test_a_git_url_streams_on_the_c_loop(source, tmp_path):
    assert install_and_stream(f"git+{source.as_uri()}", tmp_path) is True


def test_without_a_compiler_it_streams_on_the_python_loop(sdist, tmp_path):
    assert install_and_stream(sdist, tmp_path, CC=str(tmp_path / "no-such-compiler")) is False


def test_the_wheel_holds_the_package_its_types_and_its_licence_only(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "npystream/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)
    assert all(name.startswith(("npystream/", "npystream-")) for name in names)


def test_the_wheel_is_tagged_with_the_newest_glibc_that_it_needs(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        binary = archive.extract("npystream/io/native/_extension.abi3.so", tmp_path)
    headers = call("objdump", "--private-headers", binary, cwd=tmp_path)
    needed = max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers)))
    python, abi, platforms = wheel.stem.split("-")[2:]
    assert (python, abi) == ("cp311", "abi3")
    tagged = min(map(int, re.findall(rf"manylinux_2_(\d+)_{platform.machine()}", platforms)))
    assert tagged == min(minor for minor in POLICIES if minor >= needed)
    assert not re.search("RPATH|RUNPATH", headers)


@pytest.mark.usefixtures("wheel")
def test_the_build_writes_only_what_git_ignores(source):
    assert call("git", "status", "--porcelain", cwd=source) == ""


def test_the_distributions_have_the_version_of_the_source(wheel, sdist):
    versions = [path.name.removesuffix(".tar.gz").split("-")[1] for path in (wheel, sdist)]
    assert versions == [VERSION, VERSION]
