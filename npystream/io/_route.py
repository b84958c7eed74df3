"""How one reader's bytes are to be read, and how they really were."""

from dataclasses import dataclass, field

_MOVERS = ("kvikio", "pinned", "host")
_MANNERS = ("direct", "buffered", "mmap")


@dataclass(eq=False)
class Route:
    """The engine's options for reads. Workers add to ``taken`` as they go."""

    direct: bool = False
    mmap: bool = False
    taken: set[str] = field(default_factory=set)

    def describe(self, mover: str) -> str:
        """Name the ways taken so far; ``mover`` is the engine's own, for when none has been."""
        movers = [name for name in _MOVERS if name in self.taken] or [mover]
        return "+".join(movers + [name for name in _MANNERS if name in self.taken])
