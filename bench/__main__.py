"""Compare npystream with its peers on float32 files in a warm page cache."""

import argparse
import importlib
import json
import math
from collections.abc import Sequence
from pathlib import Path

from bench._memory import growth
from bench._peers import PEERS
from bench._report import environment, print_memory, print_service, print_speed
from bench._service import serve
from bench._speed import compare
from bench._workloads import WORKLOADS


def _parser() -> argparse.ArgumentParser:
    workloads = [*WORKLOADS, "memory", "service"]
    loaders = sorted({peer.loader for peer in PEERS if peer.module != "npystream"})
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workloads, default=workloads, help="default: all")
    add("--peers", nargs="*", choices=loaders, default=loaders, help="default: all")
    add("--rounds", type=int, default=5, help="timed passes of each peer (default: 5)")
    add("--scale", type=float, default=1.0, help="multiplies the number of samples (default: 1)")
    add("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the chosen workloads. A wrong batch is a failure; a missed goal is only reported."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not 0 < options.scale < math.inf:
        parser.error("--rounds and --scale must be positive")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")

    chosen = [WORKLOADS[name] for name in options.workloads if name in WORKLOADS]
    peers = [
        peer
        for peer in PEERS
        if any(map(peer.reads, chosen))
        and (peer.module == "npystream" or peer.loader in options.peers)
    ]
    for peer in peers:
        try:
            importlib.import_module(peer.module)
        except ImportError as error:
            parser.error(f"{peer.loader}: {error}; install it, or choose others with --peers")

    results = {**environment(peers), "rounds": options.rounds}
    results |= {"speed": [], "memory": None, "service": None}
    for workload in chosen:
        results["speed"].append(compare(workload.scaled(options.scale), peers, options.rounds))
        print_speed(results["speed"][-1])
    if "memory" in options.workloads:
        results["memory"] = growth(options.scale, options.rounds)
        print_memory(results["memory"])
    if "service" in options.workloads:
        results["service"] = serve(options.scale, options.rounds)
        print_service(results["service"])
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
