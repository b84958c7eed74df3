"""Results as text, and the description of the machine that goes with them."""

import math
import os
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table

import npystream as ns
from bench._everyday import LAYOUTS
from bench._formats import FORMATS
from bench._gil import CASES
from bench._job import CORES
from npystream._version import VERSION

CELLS = {
    "4KiB": "4 KiB files",
    "128KiB": "128 KiB files",
    "16MiB": "16 MiB files",
    "rows": "shuffled 4 KiB rows",
}
NAMES = {"dataloader": "PyTorch DataLoader", "dali": "DALI", "spdl": "SPDL"}


def valid(groups: dict[str, Any]) -> dict[str, Any]:
    """Leave out the groups that found the page cache in the wrong state."""
    return {n: g for n, g in groups.items() if "cache" not in g or g["cache"]["as_intended"]}


def rounded(value: float) -> str:
    """Write two significant digits, or three from 100 on."""
    value = float(f"{value:.{3 if value >= 100 else 2}g}")
    decimals = 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"


def times(ratio: float) -> str:
    return f"{rounded(ratio)}x"


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def environment(groups: Iterable[str] = ()) -> dict[str, Any]:
    """Describe the hardware and software, leaving out whatever would identify the machine."""
    with ns.Engine(device="cpu") as engine:
        native = engine.native
    modules = {"numpy", "torch", "nvidia.dali", "cupy", "kvikio"} & sys.modules.keys()
    libraries = {"h5py", "tensorstore", "zarr"} if FORMATS.keys() & groups else set()
    return {
        "hardware": {
            "cpu": _cpu_model(),
            "cores": CORES,
            "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            "system": f"{platform.system()} {platform.release().split('-')[0]}",
            "architecture": platform.machine(),
        },
        "versions": {
            "python": platform.python_version(),
            "npystream": VERSION,
            **{module: sys.modules[module].__version__ for module in sorted(modules)},
            **({"spdl": version("spdl")} if "spdl.io" in sys.modules else {}),
            **{name: version(name) for name in sorted(libraries) if find_spec(name)},
        },
        "native": native,
    }


def print_speed(result: dict[str, Any]) -> None:
    """Print one workload's table, and npystream's ratios against their goals."""
    table = Table("loader", Column("mode", overflow="fold"), box=box.SIMPLE_HEAD)
    for heading in ("GB/s", "slowest - fastest", "samples/s", "samples"):
        table.add_column(heading, justify="right")
    for row in (*result["peers"], *result["slower_modes"]):
        table.add_row(
            row["loader"],
            escape(row["mode"]),
            f"{row['gb_per_s']:.3f}",
            f"{row['gb_per_s_min']:.3f} - {row['gb_per_s_max']:.3f}",
            f"{row['samples_per_s']:,.0f}",
            "cut short" if row["cut_short"] else f"{row['samples']:,}",
            style="dim" if row in result["slower_modes"] else None,
        )
    samples = f"{result['samples']:,} {'rows' if result['task'] == 'rows' else 'files'}"
    print(f"{result['workload']}: {samples}, batches of {result['batch_size']}")
    Console(width=None if sys.stdout.isatty() else 120).print(table)
    for loader, reason in result["missing"].items():
        print(f"  {loader} is missing: {reason}")
    cache = result["cache"]
    print(f"  cached before a pass: {cache['least']:.0%} to {cache['most']:.0%}")
    if result["best_peer"]:
        print(f"  best peer: {result['best_peer']}")
    if result["task"] in ("gpu", "threads"):
        rates = (f"{_label(row)} {row['gb_per_s']:.2f}" for row in result["peers"])
        print(f"  GB/s: {'; '.join(rates)}")
    for key in {**result["speedup"], **result["goal"]}:
        if key in result["goal"] or " / " not in key or not result["goal"]:
            print(f"  npystream {'' if ' / ' in key else '/ '}{key}: {_ratio(result, key)}")
    print(flush=True)


def _label(row: dict[str, Any]) -> str:
    loader, mode = row["loader"], row["mode"]
    if mode == "npystream":  # our own baseline, whose row is named for its setting
        loader, mode = mode, loader
    return loader if mode == "default" else f"{loader} ({mode})"


def _ratio(result: dict[str, Any] | None, key: str) -> str:
    if result is None or key not in result["speedup"]:
        return "not measured"
    ratio, goal = result["speedup"][key], result["goal"].get(key)
    verdict = "met" if goal and ratio >= goal else "MISSED"
    if not result["cache"]["as_intended"]:
        verdict = "VOID, wrong cache state"
    return f"{ratio:.2f}x" + (f" (goal {goal}x: {verdict})" if goal else "")


def print_goals(groups: dict[str, Any]) -> None:
    """Print npystream against the best peer of each layout and cell that has been measured."""
    table = Table("against the best loop", "for", "async for", box=box.SIMPLE_HEAD)
    for name in filter(groups.get, LAYOUTS | FORMATS):
        keys = ("best peer", "async for / best peer")
        table.add_row(
            name, *(_ratio(groups[name], k) for k in keys if k in groups[name]["speedup"])
        )
    if table.rows:
        Console().print(table)
    table = Table("against the best peer", "warm", "cold", box=box.SIMPLE_HEAD)
    for name, title in CELLS.items():
        cells = groups.get(name), groups.get(f"{name}-cold")
        if any(cells):
            table.add_row(title, *(_ratio(cell, "best peer") for cell in cells))
            if name == "rows":
                table.add_row("  mmap=True", *(_ratio(c, "mmap=True / best peer") for c in cells))
    if table.rows:
        Console().print(table)


def print_gil(result: dict[str, Any]) -> None:
    """Print the share of CPU time in which the GIL was held, against its goal."""
    print("GIL held, as a share of the reader's CPU time")
    for name, title in CASES.items():
        text, goal = "not measured", result["goal"]
        if case := result["cases"].get(name):
            verdict = f"goal under {goal:.0%}: {'met' if case['share'] < goal else 'MISSED'}"
            text = f"{case['share']:.1%} +- {case['error']:.1%} ({verdict})"
        print(f"  {title}: {text}")
    print(flush=True)


def print_latency(result: dict[str, Any]) -> None:
    """Print figures that should stay under a goal."""
    for title, row in result.items():
        spread = f"{row['min']:.2f} - {row['max']:.2f}"
        verdict = "met" if row["median"] < row["goal"] else "MISSED"
        print(f"{title}: {row['median']:.2f} ({spread}; goal under {row['goal']}: {verdict})")


def print_memory(result: dict[str, Any]) -> None:
    """Print the two peaks and their ratio."""
    for files, peak in zip(result["files"], result["peak_bytes"], strict=True):
        print(f"Peak memory over {files:,} files, paths aside: {peak / 2**20:.1f} MiB")
    print(f"  ten times the data takes {result['ratio']:.2f}x the memory")


def print_service(result: dict[str, Any]) -> None:
    """Print the service's figures, and their goals."""
    goal, lag, memory = result["goal"], result["lag_p99"], result["memory"]
    verdict = "met" if lag["streaming"] < goal["lag_seconds"] else "MISSED"
    print(
        f"service: p99 lag of a 1 ms ticker\n  idle: {lag['idle'] * 1e3:.2f} ms\n"
        f"  beside a reader at {result['streaming_gb_per_s']:.2f} GB/s: "
        f"{lag['streaming'] * 1e3:.2f} ms (goal {goal['lag_seconds'] * 1e3:g} ms: {verdict})"
    )
    table = Table("", "npystream", "peer", "", box=box.SIMPLE_HEAD)
    for key, title in (
        ("small_median", "4 KiB, median"),
        ("small_p99", "4 KiB, p99"),
        ("small_p99_streaming", "4 KiB beside a reader, p99"),
    ):
        times = (f"{seconds * 1e6:,.0f} us" for seconds in result[key].values())
        table.add_row(title, *times, "to_thread(np.load)")
    Console().print(table)
    for key, ratio in result["speedup"].items():
        verdict = "met" if ratio >= goal[key] else "MISSED"
        print(f"  {key} loads, npystream / peer: {ratio:.2f}x (goal {goal[key]}x: {verdict})")
    print(f"  growth of peak memory, tasks included, under {memory['budget_bytes'] >> 20} MiB:")
    for count, payload, growth in zip(
        memory["requests"], memory["payload_bytes"], memory["peak_growth_bytes"], strict=True
    ):
        print(f"    {count:,} loads at once, {payload >> 20} MiB in all: {growth / 2**20:.1f} MiB")
    print(flush=True)


def print_training(result: dict[str, Any]) -> None:
    """Print each loader's share of waiting, and npystream's against the goal."""
    for name, reason in result["missing"].items():
        print(f"  {name} is missing: {reason}")
    if "loops" not in result:
        print("  npystream waiting in training: not measured\n", flush=True)
        return
    batch = f"{result['batch_size']} files of {result['sample_bytes'] >> 10} KiB"
    print(f"training on {result['device']}: {result['steps']} steps, each on {batch}")
    goal = result["goal"]
    for loop, loaders in result["loops"].items():
        for name, row in loaders.items():
            verdict = f"; goal under {goal:.0%}: {'met' if row['waiting'] < goal else 'MISSED'}"
            print(
                f"  {name} waiting, {loop}: {row['waiting']:.1%} ({row['waiting_min']:.1%} to "
                f"{row['waiting_max']:.1%}{verdict if name == 'npystream' else ''}); a step takes "
                f"{row['step_seconds'] * 1e3:.2f} ms, and {row['resident_step_seconds'] * 1e3:.2f} "
                f"on a resident batch; the host waits {row['host_waiting']:.1%}; "
                f"first batch after {row['first_batch_seconds'] * 1e3:.0f} ms"
            )
    print(flush=True)


def print_remote(result: dict[str, Any]) -> None:
    """Print both readers' rates, and their ratio against its goal."""
    size, delay = result["sample_bytes"] >> 10, result["delay_seconds"] * 1e3
    print(f"remote: {size} KiB objects, {delay:g} ms added to each request")
    for name, rate in result["samples_per_s"].items():
        rounds = result["samples_per_s_by_round"][name]
        print(f"  {name}: {rate:,.0f} objects/s ({min(rounds):,.0f} - {max(rounds):,.0f})")
    ratio, goal = result["speedup"], result["goal"]
    verdict = "met" if ratio >= goal else "MISSED"
    print(f"  npystream / sequential: {ratio:.2f}x (goal {goal}x: {verdict})\n", flush=True)
