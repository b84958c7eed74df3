"""The files at one PATH or several, and what each holds."""

import os
from dataclasses import dataclass
from itertools import groupby

from npystream.cli._messages import INSPECT_FLAGS, with_flags
from npystream.cli._recipe import Place
from npystream.cli._scan import Members, scan
from npystream.io.formats._format import Format
from npystream.io.formats._registry import SURVEY_PATTERN
from npystream.io.storage._findings import Finding
from npystream.io.storage._listing import Listing


@dataclass(frozen=True)
class Inventory:
    """Each file once, in the order of the paths given.

    Attributes:
        places: Neighbouring paths of single files are one place.
        origins: For each file, the number of the place where it was found.
        findings: What the searches left out.
    """

    places: list[Place]
    paths: list[str]
    origins: list[int]
    members: list[Members]
    findings: list[Finding]

    def names(self, files: list[int]) -> Listing:
        """Return some files' paths, which may be URLs, as a listing that is only looked at."""
        return Listing.of([self.paths[file] for file in files], "/")


def take_inventory(places: list[Place], given: Format | None, threads: int | None) -> Inventory:
    """Find and examine the files. Of several folders, only one needs to hold any."""
    found = Inventory(_joined(places), [], [], [], [])
    seen, empty = set[bytes](), list[FileNotFoundError]()
    for origin, place in enumerate(found.places):
        try:
            listing = place.find(SURVEY_PATTERN)
        except FileNotFoundError as error:
            if isinstance(place.path, str) and not os.path.isdir(place.path):
                raise
            empty.append(error)
            continue
        found.findings.extend(listing.findings)
        for file, members in enumerate(scan(listing, given, threads)):
            path = listing.path(file)
            key = os.fsencode(os.path.abspath(path) if listing.local else path)
            if key not in seen:
                seen.add(key)
                found.paths.append(path)
                found.origins.append(origin)
                found.members.append(members)
    if not found.paths:
        raise empty[0]
    found.findings.extend(
        Finding(str(each.filename), with_flags(str(each.strerror), INSPECT_FLAGS), "")
        for each in empty
    )
    return found


def _joined(places: list[Place]) -> list[Place]:
    """Join the names that a shell's glob gave, so that they are read together."""
    if len(places) == 1:
        return places
    joined: list[Place] = []
    for are_files, run in groupby(places, lambda place: os.path.isfile(str(place.path))):
        if are_files:
            joined.append(Place(tuple(str(place.path) for place in run), None, places[0].exclude))
        else:
            joined += run
    return joined
