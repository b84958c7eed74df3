"""One picture of the file and row workloads, warm and cold."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench._report import CELLS

_NAMES = {"dataloader": "PyTorch DataLoader", "dali": "DALI", "spdl": "SPDL"}


def _panel(axes: Any, group: dict[str, Any]) -> None:
    rows = [row for row in group["peers"] if row["loader"] != "limit"]
    for place, row in enumerate(rows):
        rate, ours = row["gb_per_s"], row["loader"] == "npystream"
        axes.barh(place, rate, color="#1668b8" if ours else "#b4bac1")
        axes.plot([row["gb_per_s_min"], row["gb_per_s_max"]], [place, place], "k", lw=0.8)
        box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.annotate(
            f"{rate:.2g}" if rate < 10 else f"{rate:.0f}",
            (row["gb_per_s_max"], place),
            (4, 0),
            textcoords="offset points",
            va="center",
            bbox=box,
        )
    labels = [
        _NAMES.get(row["loader"], row["loader"]) + (", mmap" if row["mode"] == "mmap=True" else "")
        for row in rows
    ]
    axes.set_yticks(range(len(rows)), labels)
    for row in group["peers"]:
        if row["loader"] == "limit":
            axes.axvline(row["gb_per_s"], color="#c2410c", ls="--", lw=1.2, zorder=2)
    axes.set_xlim(0, 1.18 * max(row["gb_per_s_max"] for row in group["peers"]))
    axes.locator_params(axis="x", nbins=5, prune="upper")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: dict[str, Any], path: Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    figure = Figure(figsize=(10, 9), layout="constrained")
    for pair, (name, title) in zip(figure.subplots(len(CELLS), 2), CELLS.items(), strict=True):
        for axes, suffix, state in zip(pair, ("", "-cold"), ("cached", "cold"), strict=True):
            group = results["groups"].get(name + suffix)
            if group is None or not group["cache"]["as_intended"]:
                axes.set_axis_off()
                continue
            _panel(axes, group)
            axes.set_title(f"{title}, {state}", loc="left", weight="bold", size=11)
    figure.suptitle(
        f"GB/s into host memory on {results['hardware']['cores']} cores; longer is better\n"
        "Bars: medians. Thin lines: slowest to fastest. Dashed: a bare C read loop."
    )
    figure.savefig(path, dpi=110)
