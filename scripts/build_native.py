"""Build the C read loop in place for this Python, if a source has changed.

Unlike an install, this needs neither setuptools nor the network, and a compile error is fatal.
"""

import argparse
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "npystream" / "io" / "native"
FLAGS = ["-O3", "-pthread", "-fvisibility=hidden", "-fPIC", "-Wall"]


def build(*, force: bool) -> None:
    specific = FOLDER / f"_extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
    target = FOLDER / "_extension.abi3.so" if stable_abi else specific
    changed = max(path.stat().st_mtime for path in FOLDER.glob("*.[ch]"))
    if force or not target.exists() or target.stat().st_mtime <= changed:
        compile_into(target)
    if stable_abi:
        specific.unlink(missing_ok=True)  # Python would import it in preference.


def compile_into(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    link = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
    sources = sorted(FOLDER.glob("*.c"))
    command = [*compiler, *FLAGS, *link, "-I", sysconfig.get_path("include"), *sources]
    # Renaming the result into place spares a running process that has the old one mapped.
    with tempfile.TemporaryDirectory(dir=FOLDER, prefix=".build-") as folder:
        built = Path(folder, target.name)
        try:
            subprocess.run([*command, "-o", built], check=True)
        except (OSError, subprocess.CalledProcessError):
            sys.exit(f"Could not build {target.name} with {compiler[0]}; CC names the compiler.")
        built.replace(target)
    print(f"Built {target.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--force", action="store_true", help="build even if nothing has changed")
    build(force=parser.parse_args().force)
