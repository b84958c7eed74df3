"""A benchmark's result on stdout, for people or for programs."""

import json
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from npystream.cli._measurement import Result
from npystream.cli._terminal import printable


def print_json(result: Result) -> None:
    """Print the result as one JSON object."""
    print(json.dumps(asdict(result), indent=2))


def print_table(result: Result) -> None:
    """Print the result as a table, with the conditions above it and the verdict below."""
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("GB/s", "samples/s", "batch p50", "batch p99", "passes"):
        table.add_column(heading, justify="right")
    for name, speed in (("npystream", result.npystream), ("np.load", result.np_load)):
        table.add_row(
            name,
            f"{speed.gb_per_s:#.3g}",
            f"{speed.samples_per_s:,.{0 if speed.samples_per_s >= 100 else 2}f}",
            f"{speed.batch_latency_p50_ms:,.2f} ms",
            f"{speed.batch_latency_p99_ms:,.2f} ms",
            str(speed.passes),
        )
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(
        f"Data: {result.samples:,} x {printable(result.dtype)} {result.sample_shape}, "
        f"{decimal(result.data_bytes)}, page cache {result.cache}\n"
        f"Path: batches of {result.batch_size:,} to {result.device}, "
        f"transport {result.transport}, {'C' if result.native else 'Python'} read loop"
    )
    console.print(table)
    console.print(f"Speed: {result.speedup:.2f}x that of np.load", style="bold")
    console.print(f"Peak host memory while streaming: {decimal(result.peak_host_memory_bytes)}")
    console.print(f"Verified: {result.verified_samples:,} samples equal np.load's, bit for bit")
