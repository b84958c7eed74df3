"""A benchmark's chart and timeline, as files."""

import importlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from npystream._trace import Event
from npystream.cli._arguments import refuse
from npystream.cli._measurement import Result
from npystream.cli._report import ceiling_rates, conditions

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuse, before any work, a plot that could not be drawn."""
    if path.suffix.lower() not in _SUFFIXES:
        refuse(f"--plot {path}: expected a name that ends in one of {', '.join(_SUFFIXES)}")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        refuse("--plot needs matplotlib; install it with: pip install matplotlib")


def write_plot(result: Result, path: Path) -> None:
    """Draw both loaders' throughput under the ceilings, in the format of the path's suffix."""
    from matplotlib.figure import Figure

    assert result.local is not None
    bottleneck = result.local.bottleneck
    ours, ceilings = result.npystream.gb_per_s, ceiling_rates(result.local)
    theirs = {result.peer: result.np_load.gb_per_s} if result.np_load else {}
    figure = Figure(figsize=(8, 3 + 0.4 * len(ceilings)), dpi=150, layout="constrained")
    axes = figure.subplots()
    for rates, style in (
        ({"npystream": ours}, {"color": "#1f6fb2", "label": "npystream"}),
        (theirs, {"color": "#8a8f98", "label": result.peer}),
        (
            ceilings,
            {"color": "#f6e3c5", "edgecolor": "#b8791a", "label": "this machine's ceilings"},
        ),
    ):
        if not rates:
            continue
        bars = axes.barh(list(rates), list(rates.values()), height=0.6, **style)
        axes.bar_label(bars, fmt="%#.3g", padding=4)
    below = len(ceilings) / (len(ceilings) + len(theirs) + 1)
    axes.axvline(ours, color="#1f6fb2", linestyle=":", ymax=below, label="npystream's rate")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("GB/s (more is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(
        conditions(result), loc="left", fontsize=9, color="#555", parse_math=False, wrap=True
    )
    figure.legend(loc="outside lower right", frameon=False, ncols=4, fontsize=9)
    verdict = f"Bottleneck: {bottleneck.name}\n{bottleneck.reason}"
    figure.suptitle(verdict, fontsize=11, fontweight="bold")
    figure.savefig(path)


def write_trace(events: Sequence[Event], path: Path) -> None:
    """Write Chrome's trace format, with one named track per thread and the consumer first."""
    names = {event.thread: event.thread_name.removeprefix("npystream-") for event in events}
    names |= {event.thread: "consumer" for event in events if event.stage in ("wait", "step")}
    ranks = {"consumer": 0, "copies": 2}
    threads = sorted(names, key=lambda thread: (ranks.get(names[thread], 1), names[thread]))
    tracks = {thread: track for track, thread in enumerate(threads, 1)}
    totals, seen = Counter(names.values()), Counter[str]()
    records: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "npystream bench"}}
    ]
    for thread, track in tracks.items():
        seen[name := names[thread]] += 1
        label = f"{name} {seen[name]}" if totals[name] > 1 else name
        about = {"ph": "M", "pid": 1, "tid": track}
        records.append(about | {"name": "thread_name", "args": {"name": label}})
        records.append(about | {"name": "thread_sort_index", "args": {"sort_index": track}})
    origin = min((event.start for event in events), default=0.0)
    for event in sorted(events, key=lambda event: (event.start, -event.stop)):
        # Both ends are rounded, not the length, so that nested events stay nested.
        start, stop = (round((moment - origin) * 1e6) for moment in (event.start, event.stop))
        records.append(
            {
                "ph": "X",
                "name": event.stage,
                "pid": 1,
                "tid": tracks[event.thread],
                "ts": start,
                "dur": stop - start,
                "args": {"cpu_us": round(event.cpu * 1e6)},
            }
        )
    path.write_text(json.dumps({"traceEvents": records, "displayTimeUnit": "ms"}))
