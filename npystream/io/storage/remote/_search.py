"""Finding keys under a prefix and by globs, as paths are found below a directory."""

import errno
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from npystream.io.storage._findings import Finding, meant_by, near_miss
from npystream.io.storage._search import WILDCARD, Step, matcher, pattern_steps, suffix_advice
from npystream.io.storage._walk import MARKS, named_as_zarr
from npystream.io.storage.remote._bridge import wait_for
from npystream.io.storage.remote._client import Site
from npystream.io.storage.remote._faults import BAD_KEY, DENIED, NO_OBJECT, Fault
from npystream.io.storage.remote._fetch import ObjectRanges, fetch
from npystream.io.storage.remote._url import Remote

_PAGE = 1000
_ONE_BY_ONE = "give a sequence with a Remote for each object"


@dataclass
class Found:
    """The result of a search."""

    keys: list[str] = field(default_factory=list)
    """Those that match, sorted."""
    first: list[str] = field(default_factory=list)
    """The first of all the keys under the prefix."""
    findings: list[Finding] = field(default_factory=list)
    is_zarr: bool = False
    """Whether the prefix itself has Zarr's metadata."""


def find(remote: Remote, pattern: str | None, default_pattern: str) -> Found:
    """Return the keys that a prefix, an object's key or a glob stands for.

    Raises:
        FileNotFoundError: Nothing matches.
        OSError: The store cannot be asked.
        ValueError: ``pattern`` was given, but the address is not a prefix.
    """
    site, path, url = remote._site, remote._path, remote._url
    if path and not site.reaches(url.removesuffix("/")):
        raise BAD_KEY.error(url)
    prefix = path.removesuffix("/")
    # A store may have millions of keys, so one that looks like it is not listed.
    if pattern is None and named_as_zarr(path) and not WILDCARD.search(path):
        marks = [ObjectRanges(site, f"{site.origin}/{prefix}/{mark}", [(0, 1)]) for mark in MARKS]
        if not all(isinstance(reply, Fault) for reply in fetch(marks)):
            return Found([prefix])
    found = _scan(site, prefix, pattern_steps(pattern or default_pattern))
    if isinstance(found, Found) and found.is_zarr and pattern is None and not found.keys:
        return Found([prefix])
    if isinstance(found, Found) and found.keys:
        return found
    if isinstance(found, Fault) and (found.transient or url.endswith("/")):
        raise found.error(url)
    single = NO_OBJECT if url.endswith("/") else fetch([ObjectRanges(site, url, [(0, 1)])])[0]
    has_bytes = not isinstance(single, Fault) and len(single[0].data) > 0
    if isinstance(found, Found) and (url.endswith("/") or found.first) and not has_bytes:
        remedy = suffix_advice(found.first) or "check it, or set pattern="
        reason = f"No object matches {pattern or default_pattern!r} under this prefix; {remedy}"
        raise FileNotFoundError(errno.ENOENT, reason, url)
    if isinstance(single, Fault) and (single.transient or not WILDCARD.search(path)):
        raise (found if isinstance(found, Fault) else single).error(url)
    if pattern is not None:
        raise ValueError(
            f"pattern={pattern!r} is for searching a prefix, but {url!r} is an object or a glob; "
            "give a prefix, or leave pattern out"
        )
    return _by_glob(remote) if isinstance(single, Fault) else Found([path])


def folders_in(site: Site, url: str) -> list[str]:
    """Name the prefixes that lie directly below one. Raises ``OSError``."""
    clients, prefix = site.clients(), url.removeprefix(site.origin).strip("/")
    store = clients.store()
    found = wait_for(
        lambda _: clients.retries.attempt(lambda: store.list_with_delimiter_async(prefix or None))
    )
    if isinstance(found, Fault):
        raise found.error(url)
    return [key.rstrip("/").rpartition("/")[2] for key in found["common_prefixes"]]


def _by_glob(remote: Remote) -> Found:
    parts = remote._path.split("/")
    if parts[-1] == "**":
        parts.append("*")
    wild = [k for k, part in enumerate(parts) if WILDCARD.search(part)]
    # Leading folders that exist, such as "run[1]", are taken literally, as local ones are.
    literal = next((n for n, k in enumerate(wild[:-1]) if "[" not in parts[k]), len(wild) - 1)
    for plain in reversed(wild[: literal + 1]):
        steps = [p if p == "**" else matcher(p, hidden=p.startswith(".")) for p in parts[plain:]]
        result = _scan(remote._site, "/".join(parts[:plain]), steps)
        if isinstance(result, Fault):
            raise result.error(remote._url)
        if (found := result).first:
            break
    if found.keys:
        return found
    below = [key.split("/")[plain:] for key in found.first]
    if any(_matches(key[:depth], steps) for key in below for depth in range(1, len(key))):
        remedy = "folders do not count, so end it with '/**/*.npy' or the like"
    elif "{" in remote._path:
        remedy = "braces are not expanded, so join a source for each glob with ns.concat"
    else:
        others = (key[-1] for key in below if _matches(key, [*steps[:-1], bool]))
        remedy = suffix_advice(others, "end the glob with ") or "check it"
    raise FileNotFoundError(errno.ENOENT, f"No object matches this glob; {remedy}", remote._url)


def _scan(site: Site, prefix: str, steps: Sequence[Step]) -> Found | Fault:
    """List the keys under ``prefix``."""
    clients = site.clients()
    # obstore's retries resume at the page that failed, but wait as long for a mistyped endpoint.
    retries, plain, retrying = clients.retries, clients.store(), clients.store(retrying=True)

    async def request() -> _Scan:
        scan = _Scan(prefix, steps)
        await scan.run(retrying if retries.patient else plain, s3=site.origin.startswith("s3"))
        return scan

    scan = wait_for(lambda _: retries.attempt(request, retrying=True))
    if isinstance(scan, Fault):
        clients.failed = True
        if scan is DENIED:
            remedy = f"{scan.remedy}; if they allow no listing, {_ONE_BY_ONE}"
            return scan._replace(remedy=remedy)
        return scan
    keys, first = sorted(scan.versions.keys() | _empty_objects(site, scan)), scan.first
    if stores := scan.stores - {prefix}:
        whole = {key for key in stores if scan.wants(key)}
        keys = sorted({_outermost(key, whole) or key for key in {*keys, *whole}})
        first = list(dict.fromkeys(_outermost(key, stores) or key for key in first))
    findings = list(_findings(f"{site.origin}/", prefix, scan))
    return Found(keys, first, findings, prefix in scan.stores)


def _outermost(key: str, stores: set[str]) -> str | None:
    """Return the first of ``stores`` that a key lies in."""
    folders = accumulate(key.split("/")[:-1], lambda above, name: f"{above}/{name}")
    return next(filter(stores.__contains__, folders), None)


def _findings(root: str, prefix: str, scan: "_Scan") -> Iterator[Finding]:
    for key, meant in scan.near.items():
        if meant not in scan.versions:
            yield near_miss(root + key)
    for key in sorted(scan.twice):
        cause = (
            "this is listed twice with different contents and read once, since obstore drops a / "
            "from the start or end of a key"
        )
        yield Finding(root + key, cause, f"rename the object whose key has one, or {_ONE_BY_ONE}")
    if scan.maybe_cut:
        cause = (
            f"the listing ends after exactly {scan.count:,} keys, and the server lacks "
            "ListObjectsV2, so any later ones are left out"
        )
        remedy = f"join narrower prefixes with ns.concat, or {_ONE_BY_ONE}"
        yield Finding(root + prefix, cause, remedy)


def _empty_objects(site: Site, scan: "_Scan") -> set[str]:
    """Return the empty objects that match, less those with which some tools mark a folder."""
    keys = scan.empty - scan.versions.keys()
    for folder in scan.folders if keys else ():
        while folder:
            keys.discard(folder)
            folder = folder.rpartition("/")[0]
    # The marker of an empty folder ends with a slash, but is listed without.
    replies = fetch([ObjectRanges(site, f"{site.origin}/{key}", [(0, 1)]) for key in keys])
    return {key for key, reply in zip(keys, replies, strict=True) if reply is not NO_OBJECT}


class _Scan:
    """One attempt at a listing."""

    def __init__(self, prefix: str, steps: Sequence[Step]) -> None:
        self._prefix, self._below, self._steps = prefix or None, f"{prefix}/" * bool(prefix), steps
        self.versions: dict[str, int] = {}
        """The keys that match and are not empty, each with a hash of its size and ETag."""
        self.empty, self.twice, self.folders = set[str](), set[str](), set[str]()
        self.stores: set[str] = set()
        """The prefixes that have Zarr's metadata."""
        self.near: dict[str, str] = {}
        """The keys that nearly match, each with the one that would."""
        self.first: list[str] = []
        self.count, self.maybe_cut = 0, False

    async def run(self, store: Any, *, s3: bool) -> None:
        """Take every page. An older S3 server sends a full one with no token for the next."""
        start = last = None
        while True:
            count = 0
            async for page in store.list(self._prefix, offset=last, chunk_size=_PAGE):
                if last is not None and not count and page[0]["path"] == start:
                    self.maybe_cut = True
                    return
                start = page[0]["path"] if not count else start
                last, count = page[-1]["path"], count + len(page)
                self._add(page)
            self.count += count
            if not s3 or count != _PAGE:
                return

    def wants(self, key: str) -> bool:
        """Say whether a key under the prefix matches."""
        return _matches(key[len(self._below) :].split("/"), self._steps)

    def _add(self, page: Sequence[dict[str, Any]]) -> None:
        below = self._below
        for entry in page:
            if not (key := entry["path"]).startswith(below):
                continue
            folder, _, name = key.rpartition("/")
            self.folders.add(folder)
            if name in MARKS:
                self.stores.add(folder)
            if len(self.first) < _PAGE:
                self.first.append(key)
            if not self.wants(key):
                self._note_near_miss(key)
                continue
            version = hash((entry["size"], entry["e_tag"]))
            if not entry["size"]:
                self.empty.add(key)
            elif self.versions.setdefault(key, version) != version:
                self.twice.add(key)

    def _note_near_miss(self, key: str) -> None:
        meant = meant_by(key)
        if meant and self.wants(meant):
            self.near[key] = meant


def _matches(parts: Sequence[str], steps: Sequence[Step]) -> bool:
    if not parts or not steps:
        return not parts and not steps
    if callable(steps[0]):
        return bool(steps[0](parts[0])) and _matches(parts[1:], steps[1:])
    return _matches(parts, steps[1:]) or (parts[0][:1] != "." and _matches(parts[1:], steps))
