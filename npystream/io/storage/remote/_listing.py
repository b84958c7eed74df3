"""Which objects a source reads."""

import os
import posixpath
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Ints
from npystream.io.storage._descriptors import KeptFiles
from npystream.io.storage._findings import Finding
from npystream.io.storage._listing import Listing, Name, joined
from npystream.io.storage._walk import named_as_zarr
from npystream.io.storage._ways import Ways
from npystream.io.storage.remote._client import Site
from npystream.io.storage.remote._fetch import download
from npystream.io.storage.remote._search import find, folders_in
from npystream.io.storage.remote._store import RemoteStore
from npystream.io.storage.remote._url import NOT_TEXT, Remote


@dataclass(frozen=True, eq=False, kw_only=True)
class RemoteListing(Listing):
    """URLs without their secrets, which stay with the ``sites``."""

    local = False

    sites: tuple[Site, ...] = field(repr=False)
    which: NDArray[np.int32] = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _listing, (self.blob, self.sites, self.which, self.origin, self.findings)

    @staticmethod
    def of_objects(remotes: Sequence[Remote]) -> "RemoteListing":
        """List one object for each of ``remotes``. No request is made."""
        sites: dict[Site, int] = {}
        which = [sites.setdefault(remote._site, len(sites)) for remote in remotes]
        return _listing(_pack(r._url for r in remotes), tuple(sites), np.array(which, np.int32))

    @property
    def key(self) -> Hashable:
        return self.blob, self.sites, self.which.tobytes()

    def site(self, i: int) -> Site:
        return self.sites[int(self.which[i])]

    def store(self, ways: Ways | None = None, kept: KeptFiles | None = None) -> RemoteStore:
        return RemoteStore(self, ways or Ways())

    def slice(self, start: int, stop: int) -> Self:
        used, which = np.unique(self.which[start:stop], return_inverse=True)
        sites = tuple(self.sites[k] for k in used.tolist())
        return replace(super().slice(start, stop), sites=sites, which=which.astype(np.int32))

    def take(self, which: Ints) -> Self:
        return replace(super().take(which), which=self.which[which])

    def below(self, i: int, names: str) -> "RemoteListing":
        site = self.site(i)
        packed = os.fsencode(quote(names, "/\0") if site.web else names)
        blob, starts = joined(self.absolute(i), packed)
        return _listing(blob, (site,), np.zeros(len(starts), np.int32))

    def subfolders(self, i: int, prefix: str) -> list[str] | None:
        site, url = self.site(i), f"{self.path(i).removesuffix('/')}/{prefix}"
        return None if site.web else folders_in(site, url)

    def download(self, i: int) -> bytes:
        return download(self.site(i), self.path(i))

    def siblings(self, name: Name) -> "RemoteListing":
        """Return each object's partner, which is on the same site and has the same options."""
        partners = []
        for i, url in enumerate(self.paths()):
            site = self.site(i)
            root = f"{site.origin}/"
            if isinstance(name, str):
                partner: object = root + _beside(
                    url[len(root) :], quote(name) if site.web else name
                )
            else:
                partner = name(url)
            if not isinstance(partner, str):
                raise TypeError(f"name({url!r}) must return a str, not {type(partner).__name__}")
            if NOT_TEXT.search(partner):
                raise ValueError(
                    f"name gives {url!r} a partner with a control character or a surrogate, which "
                    "cannot be asked for; leave it out"
                )
            if not partner.startswith(root) or (site.web and "?" in partner):
                raise ValueError(
                    f"name({url!r}) must return a URL that starts with {root} and has no query; "
                    "for objects elsewhere, make another source"
                )
            partners.append(partner)
        return _listing(_pack(partners), self.sites, self.which, self)


def search_for(remote: Remote, pattern: str | None, default_pattern: str) -> Callable[[], Listing]:
    """Check a request for a prefix, an object or a glob, which only the store can tell apart."""
    if not remote._site.web:
        return partial(_search, remote, pattern, default_pattern)
    is_folder = remote._url.endswith("/") and not named_as_zarr(remote._url)
    if pattern is not None or is_folder or "*" in remote._path:
        raise ValueError(
            f"{remote._url}: a web server cannot be searched; give a sequence with a Remote for "
            "each file"
        )
    return list_objects([remote])


def list_objects(items: Sequence[Any], *, sort: bool = False) -> Callable[[], Listing]:
    """Check a request for objects given one by one."""
    if not all(isinstance(item, Remote) for item in items):
        raise ValueError(
            "a sequence of Remotes names one object with each, and no local path; join a source "
            "of each kind with ns.concat"
        )
    return partial(RemoteListing.of_objects, sorted(items, key=lambda r: r._url) if sort else items)


def _search(remote: Remote, pattern: str | None, default_pattern: str) -> Listing:
    site, found = remote._site, find(remote, pattern, default_pattern)
    urls = _pack(f"{site.origin}/{key}" for key in found.keys)
    return _listing(urls, (site,), np.zeros(len(found.keys), np.int32), None, (*found.findings,))


def _beside(path: str, name: str) -> str:
    """Follow ``name`` from a path's folder, whose spelling is kept."""
    parts = path.split("/")[:-1]
    for part in posixpath.normpath(name).split("/"):
        parts = parts[:-1] if part == ".." and parts and parts[-1] != ".." else [*parts, part]
    return "/".join(parts)


def _pack(urls: Iterable[str]) -> bytes:
    return os.fsencode("\0".join([*urls, ""]))


def _listing(
    blob: bytes,
    sites: tuple[Site, ...],
    which: NDArray[np.int32],
    origin: Listing | None = None,
    findings: tuple[Finding, ...] = (),
) -> RemoteListing:
    starts = np.zeros(len(which), np.int64)
    starts[1:] = np.flatnonzero(np.frombuffer(blob, np.uint8) == 0)[:-1] + 1
    relative = np.zeros(len(which), bool)
    return RemoteListing(
        blob, starts, relative, "", origin, sites=sites, which=which, findings=findings
    )
