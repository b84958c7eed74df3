"""The sources of a virtual dataset. HDF5 gives fill values for one that is missing, silently."""

import os
from collections.abc import Iterator
from typing import Any

from npystream.errors import FormatError
from npystream.io.formats._hdf5_file import encoded, library, opened


def check_sources(item: Any, seen: set[tuple[str, str]] | None = None) -> None:
    """Refuse a virtual dataset that lacks a source, or one of whose sources does."""
    seen = set() if seen is None else seen
    for path, name, member in _sources(item):
        if (key := (os.path.realpath(path), member)) in seen:
            continue
        seen.add(key)
        with opened(os.fsencode(path)) as handle:
            try:
                source = library().h5d.open(handle, encoded(member))
            except KeyError:
                raise _missing(name, member) from None
            check_sources(source, seen)


def check_source_files(item: Any) -> None:
    """Refuse a virtual dataset that has lost a file. This opens none."""
    _sources(item)


def _sources(item: Any) -> list[tuple[str, str, str]]:
    """Return each source's path, the name that the dataset has for that file, and its member."""
    h5py, plist, found = library(), item.get_create_plist(), list[tuple[str, str, str]]()
    if plist.get_layout() != h5py.h5d.VIRTUAL:
        return found
    own = os.fsdecode(h5py.h5f.get_name(item))
    count = range(plist.get_virtual_count())
    for name, member in {
        (plist.get_virtual_filename(k), plist.get_virtual_dsetname(k)) for k in count
    }:
        if "%b" in name + member:  # a series, which ends at the first that is missing
            continue
        path = own if name == "." else next(filter(os.path.exists, _places(name, own)), None)
        if path is None:
            raise _missing(name, member)
        found.append((path, name, member.replace("%%", "%")))
    return found


def _missing(name: str, member: str) -> FormatError:
    return FormatError(
        f"it is a virtual dataset, and its source {member[:200]!r} in {name[:200]!r} is missing; "
        "put that file beside the one that refers to it"
    )


def _places(name: str, own: str) -> Iterator[str]:
    """Yield the paths at which HDF5 looks for a virtual dataset's source."""
    name, folder = name.replace("%%", "%"), os.path.dirname(own)
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(":")
    for prefix in (*prefixes, folder, "", os.path.dirname(os.path.realpath(own))):
        yield os.path.join(prefix, name)
