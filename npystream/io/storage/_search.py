"""Finding files in directories and by globs.

Paths here keep the user's spelling, and are joined to the noted working directory only for system
calls.
"""

import errno
import fnmatch
import itertools
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from npystream.io.storage._findings import Finding, summed_up
from npystream.io.storage._walk import Step as Step
from npystream.io.storage._walk import Walk, exists, is_folder, is_zarr

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
PATH_TYPES = (str, bytes, os.PathLike)

WILDCARD = re.compile(r"[*?[]")
URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_MOST_SAMPLED = 1000
_ARRAY_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".zarr", ".safetensors")
_RAW_SUFFIXES = (".bin", ".raw")
_VARIABLE = re.compile(r"\$[{A-Za-z_]")
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")


def encode_path(path: object, name: str) -> bytes:
    """Check and encode a path. A ``TypeError`` or ``ValueError`` calls it ``name``."""
    if not isinstance(path, PATH_TYPES):
        raise TypeError(f"{name} must be a str, bytes or os.PathLike, not {reprlib.repr(path)}")
    try:
        encoded = os.fsencode(path)
    except UnicodeEncodeError:
        raise ValueError(f"{name} cannot be encoded as a file name: {path!r}") from None
    if not encoded:
        raise ValueError(f"{name} is the empty path {path!r}; write '.' for the working directory")
    if 0 in encoded:
        raise ValueError(f"{name} must be a path, but holds a NUL: {reprlib.repr(path)}")
    return encoded


def working_directory() -> str:
    """Return the working directory, or "" if it has been removed: absolute paths still work."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def no_working_directory(path: str) -> FileNotFoundError:
    """Return the error for a relative path that has nowhere to start from."""
    return _missing("The working directory no longer exists, so give an absolute path", path)


def absolute(path: str, cwd: str) -> str:
    """Join ``path`` to a noted working directory, without normalising it."""
    if not cwd and not os.path.isabs(path):
        raise no_working_directory(path)
    return os.path.join(cwd, path)


def find(
    path: str, pattern: str | None, default_pattern: str, cwd: str
) -> tuple[list[str], tuple[Finding, ...]]:
    """Return the sorted files that a file name, a directory or a glob stands for, and findings.

    Anything but a folder counts as a file, so a dangling link fails when it is read.

    Raises:
        FileNotFoundError: Nothing matches.
        OSError: A folder cannot be read.
        ValueError: ``pattern`` was given, but ``path`` is not a directory.
    """
    full, walk = absolute(path, cwd), Walk(cwd)
    if is_folder(full):
        if pattern is None and is_zarr(full) and not _holds(full, default_pattern):
            return [path], ()
        return _in_directory(walk, path, pattern or default_pattern, cwd), walk.findings()
    is_file = exists(full)
    if not is_file and not WILDCARD.search(path):
        raise _missing("No such file or directory" + _advice(path, cwd), path)
    if pattern is not None:
        raise ValueError(
            f"pattern={pattern!r} is for searching a directory, but {path!r} is a "
            f"{'file' if is_file else 'glob'}; give a directory, or leave pattern out"
        )
    return [path] if is_file else _by_glob(walk, path, cwd), walk.findings()


def _holds(folder: str, pattern: str) -> bool:
    """Say whether a folder has such files, outside its chunks and the stores in it."""
    if pattern == "*" or exists(os.path.join(folder, ".zarray")):
        return False
    matches, steps = matcher(pattern, fold=True), pattern_steps(pattern)
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "c":  # Zarr 3 has its chunks in c/
                continue
            if matches(entry.name):
                return True
            with suppress(OSError):
                if entry.is_dir() and not is_zarr(entry.path):
                    for _ in Walk(folder).matches(f"{entry.name}/", steps):
                        return True
    return False


def _in_directory(walk: Walk, path: str, pattern: str, cwd: str) -> list[str]:
    root = os.path.join(path, "")
    if found := _sorted(walk.matches(root, pattern_steps(pattern)), "**" in pattern):
        return found
    others = Walk(cwd).matches(root, pattern_steps("*"))
    remedy = suffix_advice(others) or "check the directory, or set pattern="
    remedy += _left_out(walk)
    raise _missing(f"No file matches {pattern!r} in this directory or below; {remedy}", path)


def _by_glob(walk: Walk, glob: str, cwd: str) -> list[str]:
    # Leading folders that exist are taken literally, whatever characters their names hold.
    root, parts = "", glob.split("/")
    while len(parts) > 1 and is_folder(os.path.join(cwd, root + parts[0] + "/")):
        root += parts.pop(0) + "/"
    if parts[-1] == "**":
        parts.append("*")
    steps: list[Step] = [
        matcher(part, hidden=part[0] == ".") if part != "**" and WILDCARD.search(part) else part
        for part in parts
    ]
    if found := _sorted(walk.matches(root, steps), parts.count("**") > 1):
        return found
    remedy = _advice(glob, cwd)
    others = Walk(cwd).matches(root, [*steps[:-1], matcher("*")])
    if advice := suffix_advice(others, "end the glob with "):
        remedy += f"; {advice}"
    remedy += _left_out(walk)
    raise _missing("No file matches this glob (folders do not count)" + remedy, glob)


def pattern_steps(pattern: str) -> list[Step]:
    """Return the steps that find ``pattern`` at any depth."""
    *folders, name = pattern.split("/")
    return ["**", *(p if p == "**" else matcher(p) for p in folders), matcher(name, fold=True)]


def suffix_advice(paths: Iterable[str], how: str = "pass pattern=") -> str:
    """Name the suffixes among the first of ``paths``, and how to read the likeliest arrays."""
    counts = Counter(os.path.splitext(path)[1] for path in itertools.islice(paths, _MOST_SAMPLED))
    suffixes = [suffix for suffix, _ in counts.most_common() if suffix]
    suffixes.sort(key=lambda s: (s.lower() not in _ARRAY_SUFFIXES, s.lower() not in _RAW_SUFFIXES))
    if not suffixes:
        return ""
    return (
        f"there are {', '.join(suffixes[:5])} files, so {how}{'*' + suffixes[0]!r} or the like, "
        "with member= if each holds several arrays"
    )


def matcher(pattern: str, *, fold: bool = False, hidden: bool = False) -> Callable[[str], object]:
    """Return a test of names. ``fold`` ignores case in the suffix; ``hidden`` admits dot files."""
    stem, dot, suffix = pattern.rpartition(".")
    if fold and dot and stem.count("[") == stem.count("]"):
        pattern = stem + dot + re.sub(r"\[[^]]*\]|[A-Za-z]", _either_case, suffix)
    return re.compile(("" if hidden else r"(?!\.)") + fnmatch.translate(pattern)).match


def _either_case(match: re.Match[str]) -> str:
    letters = match[0].strip("[]")
    return f"[{letters}{letters.swapcase()}]"


def _sorted(paths: Iterator[str], may_repeat: bool) -> list[str]:
    return sorted(set(paths) if may_repeat else paths)


def unexpanded(path: str) -> str | None:
    """Return the remedy for a missing path that a shell would have expanded."""
    if path.startswith("~") or "/~/" in path:
        return "'~' is not expanded, so use os.path.expanduser, or write the folder out"
    if _VARIABLE.search(path):
        return "variables are not expanded, so use os.path.expandvars, or write the folder out"
    if _BRACES.search(path):
        return (
            "braces are not expanded, so use a glob or a list of the paths, or join several "
            "sources with ns.concat"
        )
    return None


def _advice(path: str, cwd: str) -> str:
    if URL.match(path):
        return "; this looks like a URL, but a string is always a local path, so use Remote(url)"
    if remedy := unexpanded(path):
        return f"; {remedy}"
    if not os.path.isabs(path):
        return f"; check the path, which is relative to {cwd!r}"
    return "; check the path"


def _left_out(walk: Walk) -> str:
    return "".join(f"; {message}" for message in summed_up(walk.findings()))


def _missing(message: str, path: str) -> FileNotFoundError:
    if URL.match(path):  # its login and query may be credentials
        path = re.sub(r"(?<=://)[^/]*@|\?.*", "", path)
    return FileNotFoundError(errno.ENOENT, message, path)
