"""A benchmark's result on stdout, for people or for programs."""

import json
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from npystream.cli._diagnosis import STAGES
from npystream.cli._measurement import Local, Result
from npystream.cli._recipe import import_line
from npystream.cli._terminal import printable, results_console, say
from npystream.cli._tuning import Tuning


def print_json(result: Result) -> None:
    fields = asdict(result)
    local = fields.pop("local") or {}
    print(json.dumps(fields | local, indent=2))


def conditions(result: Result) -> str:
    """Say in two lines what was measured."""
    step = f", {result.consumer_ms:g} ms steps" if result.consumer_ms else ""
    samples = ", shuffled rows" * result.rows
    if result.window:
        samples = f", shuffled windows with stride {result.stride}"
    samples += ", cast" * bool(result.cast)
    samples += {"pad": ", padded", "keep": ", ragged"}.get(result.ragged, "")
    cache = loop = ""
    if local := result.local:
        cache = f", page cache {local.cache}"
        loop = f", {'C' if local.native else 'Python'} read loop"
    return (
        f"Data: {result.samples:,} x {printable(result.dtype)} {result.sample_shape}"
        f"{samples}, "
        f"{decimal(result.data_bytes)}{cache}\n"
        f"Path: batches of {result.batch_size:,} to {result.device}, "
        f"transport {result.transport}{loop}{step}"
    )


def ceiling_rates(local: Local) -> dict[str, float]:
    """Name the ceilings that were measured, in GB/s."""
    rates = {
        "bare reads": local.ceilings.read_gb_per_s,
        "memory copy": local.ceilings.memory_copy_gb_per_s,
        "pinned copy": local.ceilings.pinned_copy_gb_per_s,
    }
    return {name: rate for name, rate in rates.items() if rate is not None}


def _table(name: str, *figures: str) -> Table:
    table = Table(name, box=box.SIMPLE_HEAD, show_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _rate(samples_per_s: float) -> str:
    return f"{samples_per_s:,.{0 if samples_per_s >= 100 else 2}f}"


def _loader_table(result: Result) -> Table:
    """Set npystream's figures beside its peer's."""
    loaders = _table("loader", "GB/s", "samples/s", "batch p50", "batch p99", "passes")
    for name, speed in (("npystream", result.npystream), (result.peer, result.np_load)):
        if speed is None:
            continue
        loaders.add_row(
            name,
            f"{speed.gb_per_s:#.3g}",
            _rate(speed.samples_per_s),
            f"{speed.batch_latency_p50_ms:,.2f} ms",
            f"{speed.batch_latency_p99_ms:,.2f} ms",
            str(speed.passes),
        )
    return loaders


def _local_tables(local: Local, ours: float) -> list[Table]:
    ceilings = _table("ceiling", "GB/s", "npystream reaches")
    for name, rate in ceiling_rates(local).items():
        ceilings.add_row(name, f"{rate:#.3g}", f"{ours / rate:.0%}" if rate else "-")
    stages = _table("stage", "all threads", "on a core")
    stages.add_column(f"in a traced pass of {local.traced_seconds * 1e3:,.1f} ms")
    for name, stage in local.stages.items():
        cpu = "-" if name in ("wait", "step") else f"{stage.cpu_seconds * 1e3:,.1f} ms"
        stages.add_row(name, f"{stage.seconds * 1e3:,.1f} ms", cpu, STAGES.get(name))
    return [ceilings, stages]


def print_table(result: Result) -> None:
    """Print the result as tables, with the conditions above them and the verdict below."""
    console, local = results_console(), result.local
    more = _local_tables(local, result.npystream.gb_per_s) if local else []
    for part in (conditions(result), _loader_table(result), *more):
        console.print(part)
        console.print()
    how = "" if local else " on one object after another"
    if result.speedup is not None:
        console.print(f"Speed: {result.speedup:.2f}x that of {result.peer}{how}", style="bold")
    console.print(f"Peak host memory while streaming: {decimal(result.peak_host_memory_bytes)}")
    if result.verified_samples:
        console.print(
            f"Verified: {result.verified_samples:,} samples equal {result.peer}'s, bit for bit"
        )
    else:
        console.print(f"Not verified: {result.peer} could not run")
    if local:
        console.print(f"\nBottleneck: {local.bottleneck.name}", style="bold")
        say(console, f"  Why: {local.bottleneck.reason}", 7)
        say(console, f"  Try: {local.bottleneck.advice}", 7)
        if local.tuning:
            _print_tuning(console, local.tuning, result.source)


def _print_tuning(console: Console, tuning: Tuning, source: str | None) -> None:
    table = _table("settings", "samples/s", "slowest", "fastest")
    for trial in tuning.trials:
        table.add_row(
            trial.settings, *map(_rate, (trial.samples_per_s, trial.slowest, trial.fastest))
        )
    console.print("", table, sep="")
    for reason in tuning.skipped:
        say(console, f" Skipped {reason}")
    if tuning.gain > 1:
        console.print(f"\nUse these settings, which were {tuning.gain:.2f}x as fast:", style="bold")
    else:
        console.print("\nKeep these settings; no others won by more than the noise:", style="bold")
    code = f"source = {source}\n" if source else ""
    code += f"engine = {tuning.engine}\nreader = {tuning.reader}"
    console.out(f"\n{import_line(code)}\n\n{code}", highlight=False)
