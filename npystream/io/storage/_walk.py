"""A walk through folders, which notes what it leaves out or finds twice.

The standard ``glob`` is not used: it passes over unreadable folders, which would silently shrink a
data set, and follows a cycle of links until the system refuses.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from npystream.io.storage._findings import IF_UNWANTED, NEAR_SUFFIXES, Finding, meant_by, near_miss

Step = str | Callable[[str], object]
"""One component of a glob: "**", a literal name, or a test of names."""

MARKS = ("zarr.json", ".zarray", ".zgroup")
"""A folder with one of these is a Zarr store, which counts as one file."""

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
NAMED_AS_A_FILE = re.compile(r"\.[A-Za-z]{2,4}\Z")
_NEAR_SUFFIX = re.compile(rf"\.(?:{'|'.join(NEAR_SUFFIXES)})/")
_IF_MEANT = "or give a list of the paths if that is meant"


class _Entries(NamedTuple):
    folders: list[str]
    files: list[str]
    """Whatever is not a folder."""
    broken: list[str]
    """Those of ``files`` that are links to nowhere."""
    aliases: list[str]
    """Those that are links to files."""


class Walk:
    """Paths keep the caller's spelling, and are joined to ``cwd`` only for system calls."""

    def __init__(self, cwd: str) -> None:
        self._cwd = cwd
        self._noted: set[Finding] = set()
        self._links: set[str] = set()
        """The links to folders that were seen."""
        self._with_matches: list[str] = []
        self._matched: set[str] = set()
        """The stores that were found, in which nothing more is sought."""

    def matches(self, root: str, steps: list[Step]) -> Iterator[str]:
        """Yield the matches below ``root``, which is empty or ends with a slash."""
        pending: list[tuple[str, int, tuple[tuple[int, int], ...]]] = [(root, 0, ())]
        while pending:
            folder, index, ancestors = pending.pop()
            full = os.path.join(self._cwd, folder)
            entries = None
            if folder in self._matched:
                continue
            if steps[index] == "**":
                if (identity := _identity(full)) in ancestors:
                    continue  # a link back to a folder that this path has passed through
                ancestors += (identity,)
                folders, _, broken, _ = entries = self._scan(folder)
                pending += [(f"{folder}{n}/", index, ancestors) for n in folders if n[0] != "."]
                self._note_links(folder, [name for name in broken if name[0] != "."], steps[-1])
                while steps[index] == "**":
                    index += 1
            step, last = steps[index], index == len(steps) - 1
            if isinstance(step, str):
                if is_folder(full + step) and not (last and step and is_zarr(full + step)):
                    if not last:
                        below = f"{folder}{step}/" if step else folder
                        pending.append((below, index + 1, ancestors))
                elif last and exists(full + step):
                    self._with_matches.append(folder)
                    yield folder + step
                elif not last and exists(full + step) and not os.path.exists(full + step):
                    self._note_links(folder, [step], "")
                elif last:
                    with suppress(OSError):  # a folder may be open to a search, but not a listing
                        files = (entries or self._scan(folder)).files
                        self._note_near_misses(folder, files, step.__eq__)
                continue
            folders, files, broken, aliases = entries or self._scan(folder)
            if not last:
                pending += [(f"{folder}{n}/", index + 1, ancestors) for n in filter(step, folders)]
                self._note_links(folder, list(filter(step, broken)), "")
                continue
            stores = [name for name in filter(step, folders) if is_zarr(full + name)]
            self._matched.update(f"{folder}{name}/" for name in stores)
            yield from (folder + name for name in stores)
            if found := [folder + name for name in filter(step, files)]:
                self._with_matches.append(folder)
            if len(found) < len(files):
                self._note_near_misses(folder, files, step)
            if 0 < len(aliases) < len(files):
                self._note_aliases(folder, found, list(filter(step, aliases)))
            yield from found

    def findings(self) -> tuple[Finding, ...]:
        """Return what was left out though it looks wanted, and what came twice."""
        return tuple(sorted([*self._noted, *self._repeats()]))

    def _scan(self, folder: str) -> _Entries:
        """Only links cost a ``stat``."""
        folders, files, broken, aliases = found = _Entries([], [], [], [])
        with os.scandir(os.path.join(self._cwd, folder).rstrip("/") or "/") as entries:
            for entry in entries:
                try:
                    if entry.is_file():
                        files.append(entry.name)
                        if entry.is_symlink():
                            aliases.append(entry.name)
                        continue
                    if stat.S_ISDIR(entry.stat().st_mode) if entry.is_symlink() else entry.is_dir():
                        folders.append(entry.name)
                        if entry.is_symlink():
                            self._links.add(f"{folder}{entry.name}/")
                        continue
                except OSError as error:
                    if error.errno not in _ABSENT and entry.name[0] != ".":
                        raise
                    broken.append(entry.name)
                files.append(entry.name)
        return found

    def _note_links(self, folder: str, broken: list[str], wanted: Step) -> None:
        """A broken link that is ``wanted`` is listed, and fails when it is read."""
        cause = "this link leads nowhere, so any files below it are left out"
        remedy = f"mount or restore its target, {IF_UNWANTED}"
        for name in broken:
            listed = wanted(name) if callable(wanted) else name == wanted
            if not listed and not NAMED_AS_A_FILE.search(name):
                self._noted.add(Finding(folder + name, cause, remedy))

    def _note_near_misses(
        self, folder: str, files: list[str], wanted: Callable[[str], object]
    ) -> None:
        names, present = "/".join(["", *files, ""]), set[str]()
        for match in _NEAR_SUFFIX.finditer(names):
            name = names[names.rfind("/", 0, match.start()) + 1 : match.end() - 1]
            if (meant := meant_by(name)) and wanted(meant) and not wanted(name):
                present = present or set(files)
                if meant not in present:
                    self._noted.add(near_miss(folder + name))

    def _note_aliases(self, folder: str, found: list[str], links: list[str]) -> None:
        """Note the links to a file beside them, where both were found."""
        if not 0 < len(links) < len(found):
            return
        remedy = f"name one in exclude=, {_IF_MEANT}"
        full, plain = os.path.join(self._cwd, folder), {*found} - {folder + n for n in links}
        for name in links:
            with suppress(OSError):  # reading it reports that
                target = os.path.basename(os.readlink(full + name))
                twin = folder + target
                if twin in plain and os.path.samefile(full + name, full + target):
                    cause = f"this is a link to {twin}, so that file comes twice"
                    self._noted.add(Finding(folder + name, cause, remedy, twin))

    def _repeats(self) -> Iterator[Finding]:
        remedy = f'leave one out with exclude="**/NAME/*", {_IF_MEANT}'
        first: dict[tuple[int, int], str] = {}
        folders = set(self._with_matches) if self._links else ()
        for folder in sorted(folders, key=lambda folder: (folder in self._links, folder)):
            other = first.setdefault(_identity(os.path.join(self._cwd, folder)), folder)
            if other != folder:
                cause = f"a link makes this the same folder as {other}, so its files come twice"
                yield Finding(folder.rstrip("/"), cause, remedy, other.rstrip("/"))


def is_zarr(path: str) -> bool:
    """Say whether a folder is a Zarr store."""
    return any(os.access(f"{path}/{mark}", os.F_OK, follow_symlinks=False) for mark in MARKS)


def named_as_zarr(url: str) -> bool:
    """Say whether an address suggests a Zarr store, or an array in one."""
    return ".zarr" in url.lower()


def is_folder(path: str) -> bool:
    """Say whether a path leads to a folder. One that cannot be looked at raises."""
    status = _stat(path, follow=True)
    return status is not None and stat.S_ISDIR(status.st_mode)


def exists(path: str) -> bool:
    """Say whether anything has this name, be it a broken link."""
    return _stat(path, follow=False) is not None


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _stat(path: str, *, follow: bool) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
