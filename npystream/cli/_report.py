"""A benchmark's result on stdout, for people or for programs."""

import json
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from npystream.cli._diagnosis import STAGES
from npystream.cli._measurement import Result
from npystream.cli._terminal import printable
from npystream.cli._timing import Speed
from npystream.cli._tuning import Tuning


def print_json(result: Result) -> None:
    """Print the result as one JSON object."""
    print(json.dumps(asdict(result), indent=2))


def conditions(result: Result) -> str:
    """Say in two lines what was measured."""
    step = f", {result.consumer_ms:g} ms steps" if result.consumer_ms else ""
    return (
        f"Data: {result.samples:,} x {printable(result.dtype)} {result.sample_shape}"
        f"{', shuffled rows' * result.rows}, "
        f"{decimal(result.data_bytes)}, page cache {result.cache}\n"
        f"Path: batches of {result.batch_size:,} to {result.device}, "
        f"transport {result.transport}, {'C' if result.native else 'Python'} read loop{step}"
    )


def ceiling_rates(result: Result) -> dict[str, float]:
    """Name the ceilings that were measured, in GB/s."""
    rates = {
        "bare reads": result.ceilings.read_gb_per_s,
        "memory copy": result.ceilings.memory_copy_gb_per_s,
        "pinned copy": result.ceilings.pinned_copy_gb_per_s,
    }
    return {name: rate for name, rate in rates.items() if rate is not None}


def _table(name: str, *figures: str) -> Table:
    table = Table(name, box=box.SIMPLE_HEAD, show_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _rate(samples_per_s: float) -> str:
    return f"{samples_per_s:,.{0 if samples_per_s >= 100 else 2}f}"


def loader_table(ours: Speed, theirs: Speed) -> Table:
    """Set npystream's figures beside those of ``np.load``."""
    loaders = _table("loader", "GB/s", "samples/s", "batch p50", "batch p99", "passes")
    for name, speed in (("npystream", ours), ("np.load", theirs)):
        loaders.add_row(
            name,
            f"{speed.gb_per_s:#.3g}",
            _rate(speed.samples_per_s),
            f"{speed.batch_latency_p50_ms:,.2f} ms",
            f"{speed.batch_latency_p99_ms:,.2f} ms",
            str(speed.passes),
        )
    return loaders


def print_table(result: Result) -> None:
    """Print the result as tables, with the conditions above them and the verdict below."""
    loaders = loader_table(result.npystream, result.np_load)
    ceilings = _table("ceiling", "GB/s", "npystream reaches")
    for name, rate in ceiling_rates(result).items():
        share = f"{result.npystream.gb_per_s / rate:.0%}" if rate else "-"
        ceilings.add_row(name, f"{rate:#.3g}", share)
    stages = _table("stage", "all threads", "on a core")
    stages.add_column(f"in a traced pass of {result.traced_seconds * 1e3:,.1f} ms")
    for name, stage in result.stages.items():
        cpu = "-" if name in ("wait", "step") else f"{stage.cpu_seconds * 1e3:,.1f} ms"
        stages.add_row(name, f"{stage.seconds * 1e3:,.1f} ms", cpu, STAGES.get(name))
    console = Console(markup=False, emoji=False, highlight=False)
    for part in (conditions(result), loaders, ceilings, stages):
        console.print(part)
        console.print()
    console.print(f"Speed: {result.speedup:.2f}x that of np.load", style="bold")
    console.print(f"Peak host memory while streaming: {decimal(result.peak_host_memory_bytes)}")
    console.print(f"Verified: {result.verified_samples:,} samples equal np.load's, bit for bit")
    console.print(f"\nBottleneck: {result.bottleneck.name}", style="bold")
    console.print(f"  Why: {result.bottleneck.reason}\n  Try: {result.bottleneck.advice}")
    if result.tuning:
        _print_tuning(console, result.tuning)


def _print_tuning(console: Console, tuning: Tuning) -> None:
    table = _table("settings", "samples/s", "slowest", "fastest")
    for trial in tuning.trials:
        table.add_row(
            trial.settings, *map(_rate, (trial.samples_per_s, trial.slowest, trial.fastest))
        )
    console.print("", table, sep="")
    for reason in tuning.skipped:
        console.print(f" Skipped {printable(reason)}")
    if tuning.gain > 1:
        console.print(f"\nUse these settings, which were {tuning.gain:.2f}x as fast:", style="bold")
    else:
        console.print("\nKeep these settings; no others won by more than the noise:", style="bold")
    console.out(f"  engine = {tuning.engine}\n  reader = {tuning.reader}", highlight=False)
    if "mmap=True" in tuning.engine:
        console.print("mmap=True is only for files that nothing changes while they are read.")
