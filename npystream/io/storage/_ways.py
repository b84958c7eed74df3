"""How one reader's bytes are to be read, and how they really were."""

import logging
from dataclasses import dataclass, field

from npystream.io import native
from npystream.io.storage._table import BUFFERED, DIRECT, MAPPED

_TRANSPORTS = ("kvikio", "pinned", "host")
_READS = ("direct", "buffered", "mmap", "remote", "h5py")
_REFUSED = "the file system refuses direct I/O", "move the files to one that allows it"
_UNBUILT = "direct I/O needs the C read loop", "install npystream again with a C compiler"

_log = logging.getLogger("npystream")


@dataclass(eq=False)
class Ways:
    """The engine's options for reads. Workers add to ``taken`` as they go."""

    direct: bool = False
    mmap: bool | None = False
    """``None`` lets a plan map what is cached."""
    kvikio: bool = False
    reply_bytes: int = 16 << 20
    """The most that a remote store asks for at once."""
    chunk_bytes: int = 512 << 20
    """The largest chunk that is decoded."""
    taken: set[str] = field(default_factory=set)
    _warning: dict[str, object] = field(default_factory=dict, init=False, repr=False)

    @property
    def way(self) -> int:
        """How the read loop is asked to read. A mapping cannot bypass the page cache."""
        return DIRECT if self.direct else MAPPED if self.mmap else BUFFERED

    def note(self, ways: int) -> None:
        """Record the ways that a read table took, and warn the first time that direct I/O fails."""
        if ways & MAPPED:
            self.taken.add("mmap")
        if ways & DIRECT:
            self.taken.add("direct")
        if ways & BUFFERED and self.way != BUFFERED:
            self.taken.add("buffered")
            mine = object()  # of several workers, only one gets its own back
            if self.direct and self._warning.setdefault("direct", mine) is mine:
                _log.warning(
                    "%s, so reads go through the page cache; %s, or leave out direct=True",
                    *(_REFUSED if native.BUILT else _UNBUILT),
                )

    def describe(self, transport: str) -> str:
        """Name the ways taken so far; ``transport`` is the engine's own, for when none has been."""
        transports = [name for name in _TRANSPORTS if name in self.taken] or [transport]
        return "+".join(transports + [name for name in _READS if name in self.taken])
