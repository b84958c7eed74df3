"""The layouts that people have, and the awkward ones. A new one is a new row of ``LAYOUTS``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import npystream as ns
from bench import _loops, _stored
from bench._loops import Loop
from bench._stored import Format, Stored
from bench._workloads import KIB


@dataclass(frozen=True)
class Layout:
    """One kind of data, read in one way.

    Attributes:
        goal: The least ratio of npystream's speed to the best loop's.
        source: Makes npystream's source from the paths. ``None`` if each sample is a ``load``,
            and a batch is the loads that are started at once.
        share: The part of the epoch that everyone reads.
        past_cache: Whether the array must be larger than half of the engine's ``host_memory``.
        format: If given, everyone reads a copy in this format, which must equal what is stored.
    """

    name: str
    title: str
    goal: float
    stored: Stored
    batch_size: int
    batches: int
    loops: Mapping[str, Loop]
    source: Callable[[list[str]], Any] | None = ns.Rows
    shuffle: bool = True
    share: float = 1.0
    past_cache: bool = False
    format: Format | None = None

    @property
    def samples(self) -> int:
        return self.batches * self.batch_size

    def scaled(self, scale: float) -> "Layout":
        """Give the same layout with ``scale`` times the samples, and a few batches at least."""
        return replace(self, batches=max(round(self.batches * scale), 16 if self.past_cache else 2))


def _cropped(shape: tuple[int, ...]) -> Callable[[list[str]], Any]:
    return lambda paths: ns.Files(paths, region=ns.RandomCrop(shape))


def _in_order(layout: Layout, title: str, goal: float, loops: Mapping[str, Loop]) -> Layout:
    name = f"{layout.name}-ordered"
    return replace(layout, name=name, title=title, goal=goal, loops=loops, shuffle=False, share=1.0)


_TINY = Layout(
    "rows-64B", "Shuffled rows of 64 B", 1.5, _stored.rows(64), 1024, 4096, _loops.SHUFFLED
)
_FORTRAN = Layout(
    "fortran",
    "Shuffled Fortran-order rows of 1 KiB, past the cache",
    0.5,
    _stored.rows(KIB, fortran=True),
    batch_size=256,
    batches=2304,  # 576 MiB
    loops=_loops.FORTRAN_SHUFFLED,
    share=1 / 4,
    past_cache=True,
)
_FIELD = Layout(
    "field",
    "An 8 B field of shuffled 1 KiB records",
    0.5,
    _stored.RECORDS,
    batch_size=1024,
    batches=512,
    loops=_loops.FIELD_SHUFFLED,
    source=partial(ns.Rows, field=_loops.FIELD),
)

EVERYDAY = (
    _TINY,
    _in_order(_TINY, "Rows of 64 B in order", 1.0, _loops.ORDERED),
    Layout(
        "rows-512B", "Shuffled rows of 512 B", 2.0, _stored.rows(512), 1024, 1024, _loops.SHUFFLED
    ),
    Layout(
        "rows-4KiB", "Shuffled rows of 4 KiB", 2.0, _stored.rows(4 * KIB), 256, 512, _loops.SHUFFLED
    ),
    Layout(
        "tokens",
        "Shuffled windows of 1,025 tokens, uint16 to int64",
        1.5,
        _stored.TOKENS,
        batch_size=64,
        batches=2048,
        loops=_loops.TOKENS,
        source=partial(ns.Rows, window=_loops.WINDOW, stride=_loops.STRIDE, dtype="int64"),
    ),
    Layout(
        "ragged",
        "Ragged clips of (20 to 400, 80) float32, padded",
        3.0,
        _stored.CLIPS,
        batch_size=32,
        batches=128,
        loops=_loops.CLIPS,
        source=partial(ns.Files, ragged="pad"),
    ),
    Layout(
        "crops-2d",
        "Random 224² crops of 320² RGB images",
        3.0,
        _stored.IMAGES,
        batch_size=32,
        batches=128,
        loops=_loops.crops(_stored.IMAGE_CROP),
        source=_cropped(_stored.IMAGE_CROP),
    ),
    Layout(
        "crops-3d",
        "Random 64³ crops of 128³ float32 volumes",
        3.0,
        _stored.VOLUMES,
        batch_size=8,
        batches=64,
        loops=_loops.crops(_stored.VOLUME_CROP),
        source=_cropped(_stored.VOLUME_CROP),
    ),
    Layout(
        "loads",
        "256 loads of 128 KiB at once",
        6.0,
        _stored.ITEMS,
        256,
        16,
        {},
        None,
        shuffle=False,
    ),
)
CLIFFS = (
    _FORTRAN,
    _in_order(
        _FORTRAN,
        "Fortran-order rows of 1 KiB in order, past the cache",
        0.5,
        _loops.FORTRAN_ORDERED,
    ),
    Layout("rows-1B", "Shuffled rows of 1 B", 0.5, _stored.BYTES, 1024, 10240, _loops.SHUFFLED),
    _FIELD,
    _in_order(_FIELD, "An 8 B field of 1 KiB records in order", 0.5, _loops.FIELD_ORDERED),
)
LAYOUTS = {layout.name: layout for layout in (*EVERYDAY, *CLIFFS)}
