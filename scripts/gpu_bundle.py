"""Gather the wheels that `make gpu-check` needs on a GPU machine that has no network.

They are what pyproject.toml lists for the package and its tests, less what such a machine has.
The largest are cut down to what the tests load, so that they fit.
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".gpu-bundle"
MOST_BYTES = 40_000_000
# Beside CuPy, PyTorch and JAX, which brings ml_dtypes.
GIVEN = set("anyio hypothesis matplotlib ml_dtypes numpy pytest pytest_timeout rich typer".split())
# The machine's own copy of this is the one in use, so no wheel may need the very newest.
CAPS = ["typing_extensions<4.16"]
# pip takes each platform literally, so every glibc from 2.17 to 2.28 is named.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]
TARGET = ["--python-version=3.12", *(f"--platform={platform}" for platform in PLATFORMS)]
# The modules of imagecodecs that npystream loads. The others are nine tenths of its size.
CODECS = "bitshuffle blosc deflate h5checksum imcd lz4 lzf shared shared_cython zlib zstd".split()


def name_of(requirement: str) -> str:
    """Give a requirement's package, as the names of its wheels spell it."""
    return re.split(r"[^\w-]", requirement)[0].replace("-", "_").lower()


def requirements() -> list[str]:
    """List what the package and its tests need. The target meets every marker, so they go."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    def of_extra(extra: str) -> Iterator[str]:
        for requirement in project["optional-dependencies"][extra]:
            if own := re.fullmatch(r"npystream\[(.*)\]", requirement):
                for name in own[1].split(","):
                    yield from of_extra(name)
            else:
                yield requirement

    listed = [*project["dependencies"], *of_extra("test")]
    return [requirement.partition(";")[0] for requirement in listed]


def installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def unpack(target: Path) -> list[str]:
    """Unpack the wheels of the packages that this Python lacks, and name those packages."""
    wheels = {wheel.name.partition("-")[0].lower(): wheel for wheel in FOLDER.glob("*.whl")}
    lacking = sorted(name for name in wheels if not installed(name))
    for name in lacking:
        with zipfile.ZipFile(wheels[name]) as archive:
            archive.extractall(target)
    return lacking


def drop_unused_codecs(root: Path) -> None:
    """Remove imagecodecs' other modules, and the libraries that only they link to."""
    unused = {*root.glob("imagecodecs/_*.so"), *root.glob("imagecodecs.libs/*")}
    needed = [path for path in unused if path.name.partition(".")[0].removeprefix("_") in CODECS]
    while needed:
        unused.difference_update(needed)
        binaries = b"".join(path.read_bytes() for path in needed)
        needed = [path for path in unused if path.name.encode() in binaries]
    for path in unused:
        path.unlink()


def strip(root: Path) -> None:
    """Remove the debugging information that is most of some binaries."""
    subprocess.run(["strip", "--strip-debug", *root.rglob("*.so")], check=True)


SHRINKERS = {"imagecodecs": drop_unused_codecs, "hdf5plugin": strip, "uvloop": strip}


def shrink(wheel: Path, edit: Callable[[Path], None]) -> None:
    """Rewrite a wheel. Its RECORD goes stale, which `unpack` does not read."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        shutil.unpack_archive(wheel, root, "zip")
        edit(root)
        shutil.move(shutil.make_archive(str(root), "zip", root), wheel)


def gather() -> None:
    """Replace the bundle. One that cannot be made leaves the earlier one as it is."""
    wanted = [requirement for requirement in requirements() if name_of(requirement) not in GIVEN]
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--only-binary=:all:", "--dest", folder, *TARGET]
        if subprocess.call([sys.executable, "-m", "pip", *download, *wanted, *CAPS]):
            sys.exit("gpu-bundle: pip could not download the wheels; it needs a package index")
        wheels = [w for w in Path(folder).iterdir() if w.name.partition("-")[0] not in GIVEN]
        for wheel in wheels:
            if edit := SHRINKERS.get(wheel.name.partition("-")[0]):
                shrink(wheel, edit)
        size = sum(wheel.stat().st_size for wheel in wheels)
        if size >= MOST_BYTES:
            largest = max(wheels, key=lambda wheel: wheel.stat().st_size)
            sys.exit(
                f"gpu-bundle: the wheels take {size / 1e6:.1f} MB, and must stay under "
                f"{MOST_BYTES / 1e6:g} MB; the largest is {largest.name}"
            )
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir()
        for wheel in wheels:
            shutil.move(wheel, FOLDER)
    print(f"gpu-bundle: {len(wheels)} wheels, {size / 1e6:.1f} MB, in {FOLDER.name}/")


if __name__ == "__main__":
    gather()
