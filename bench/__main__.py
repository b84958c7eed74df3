"""Compare npystream with its peers, and with the machine's limit.

The loaders take turns, and mincore checks the page cache before each turn. Short warm passes are
repeated. The clock stops at the last batch. Every mode of a peer runs in every round (to a GPU, in
the first), and the one with the best median counts.

The layouts ("everyday" and "cliffs" name the two sets) are cached, and are timed from making the
reader or opening the file, beside NumPy loops on one thread. npystream's whole pass, and the
others' first batches, are checked beforehand. A pass is cut short after 3 s.

The HDF5 and Zarr layouts ("formats" names them, and they run only when named) are timed likewise,
and every whole pass is checked. h5py and zarr-python have a process for each core. Their start and
imports are not timed, and their batches are not sent back.

In the other workloads, each loader's first two batches are checked against np.load. A short
calibration sizes a peer's share of the data to about 0.35 s (1 s to a GPU); npystream and the limit
read all of it. Of cold rows, everyone reads the same sixteenth. The clock leaves out a peer's
set-up (starting workers, building a pipeline), but includes making npystream's reader. Over cached
rows, readers and memory maps last from pass to pass. The cold limit keeps up to 64 MiB or 512
samples in flight by read-ahead hints. The training groups time a PyTorch step with each loader, and
on a resident batch.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench import _markdown, _report
from bench._everyday import CLIFFS, EVERYDAY, LAYOUTS
from bench._formats import FORMATS
from bench._gil import shares
from bench._gpu import placement
from bench._job import MissingError, simulated
from bench._latency import waits
from bench._memory import growth
from bench._peers import PEERS
from bench._race import race
from bench._service import serve
from bench._speed import compare
from bench._workloads import GPU_WORKLOADS, WORKLOADS


def _fetch(data: Path, scale: float, rounds: int) -> dict[str, Any]:
    from bench._remote import fetch  # It needs obstore, which no other group does.

    return fetch(data, scale, rounds)


def _train(data: Path, scale: float, rounds: int, *, device: str, peer: bool) -> dict[str, Any]:
    if not find_spec("torch"):
        return {"missing": {"torch": "it is not installed"}}
    from bench._training import train

    try:
        return train(data, scale, rounds, device=device, peer=peer)
    except MissingError as error:
        return {"missing": {"torch": str(error)}}


_TRAINING = {"training": "cpu", "gpu-training": "cuda"}
_OTHERS = {
    "gil": (shares, _report.print_gil),
    "latency": (waits, _report.print_latency),
    "memory": (growth, _report.print_memory),
    "service": (serve, _report.print_service),
    "remote": (_fetch, _report.print_remote),
    "gpu-numa": (placement, lambda result: print(f"NUMA placement: {result}")),
}
_GROUPS = {
    "cpu": [*LAYOUTS, *WORKLOADS, "gil", "latency", "memory", "service", "remote", "training"],
    "cuda": [*GPU_WORKLOADS, "gpu-training", "gpu-numa"],
}
_SETS = {
    "everyday": [layout.name for layout in EVERYDAY],
    "cliffs": [layout.name for layout in CLIFFS],
    "formats": [*FORMATS],
}


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    groups = [*_SETS, *_GROUPS["cpu"], *_GROUPS["cuda"], *FORMATS]
    loaders = sorted({peer.loader for peer in PEERS if peer.rival})
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=_GROUPS, default="cpu", help="which workloads run by default")
    add("--workloads", nargs="*", choices=groups, help="name none to only report on --json")
    add("--peers", nargs="*", choices=loaders, default=loaders, help="default: all")
    add("--rounds", type=int, default=3, help="timed turns of each peer (default: 3)")
    add("--scale", type=float, default=1.0, help="multiplies the number of samples (default: 1)")
    add("--data", type=Path, metavar="DIR", help="keep the data (11 GiB) here, and reuse it")
    add("--json", type=Path, metavar="FILE", help="update the groups that ran in FILE")
    add("--chart", type=Path, metavar="FILE", help="draw the results as a .png or .svg")
    add("--markdown", type=Path, metavar="FILE", help="write the README's and the docs' tables")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not 0 < options.scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    for file in filter(None, (options.json, options.chart, options.markdown)):
        if not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    if options.chart and (
        options.chart.suffix not in (".png", ".svg") or not find_spec("matplotlib")
    ):
        parser.error("--chart needs matplotlib, and a name that ends in .png or .svg")
    if options.workloads is None:
        options.workloads = _GROUPS[options.device]
    options.workloads = [name for key in options.workloads for name in _SETS.get(key, [key])]
    if not options.workloads and not (options.json and options.json.exists()):
        parser.error("name a workload, or earlier results with --json")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the chosen workloads. A wrong batch is a failure; a missed goal is only reported."""
    options = _options(arguments)
    peers = [peer for peer in PEERS if not peer.rival or peer.loader in options.peers]
    results: dict[str, Any] = {"versions": {}, "groups": {}}
    if options.json and options.json.exists():
        results |= json.loads(options.json.read_text())
    if simulated():
        print("SIMULATED: these figures say nothing of a GPU's speed")
    kept = options.data and nullcontext(options.data)
    with kept or tempfile.TemporaryDirectory(prefix="npystream-bench-") as folder:
        sizes = Path(folder).resolve(), options.scale, options.rounds
        for name in options.workloads:
            if name in _OTHERS:
                measure, show = _OTHERS[name]
                result = measure(*sizes)
            elif name in _TRAINING:
                show = _report.print_training
                result = _train(*sizes, device=_TRAINING[name], peer="dataloader" in options.peers)
            elif name in LAYOUTS | FORMATS:
                show = _report.print_speed
                result = race((LAYOUTS | FORMATS)[name], *sizes)
            else:
                show = _report.print_speed
                result = compare((WORKLOADS | GPU_WORKLOADS)[name], peers, *sizes)
            show(result)
            results["groups"][name] = {**result, "simulated": simulated()}
            machine = _report.environment([name])
            results |= {**machine, "versions": results["versions"] | machine["versions"]}
            if options.json:  # after every group, so that an interrupted run keeps what it has
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    _report.print_goals(results["groups"])
    if options.markdown:
        options.markdown.write_text(_markdown.tables(results), encoding="utf-8")
    if options.chart:
        from bench._chart import draw

        draw(results, options.chart)


if __name__ == "__main__":
    main()
