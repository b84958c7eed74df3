"""What each rank pays to start on many files: ``python -m bench.scale``. Linux only.

Each step runs in a new process, after a reader over a few files has paid the fixed costs (imports,
threads), so that what is measured is the part that grows with the number of paths.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import npystream as ns

FILES, NODES, RANKS_PER_NODE = 100_000_000, 64, 8
PER_FOLDER = 1000
Work = Callable[[], object]


class Cost(NamedTuple):
    seconds: float
    peak: int
    kept: int


def make_tree(root: Path, paths: int) -> None:
    """Write ``tree/``, whose folders each hold hard links to one file, and ``list.txt``."""

    def fill(first: int) -> str:
        folder = f"tree/{first // PER_FOLDER:06}"
        names = [f"sample_{k:09}.npy" for k in range(first, min(first + PER_FOLDER, paths))]
        (root / folder).mkdir(parents=True)
        np.save(root / folder / names[0], np.zeros((4, 4), np.complex64))
        descriptor = os.open(root / folder, os.O_RDONLY)
        try:
            for name in names[1:]:
                os.link(names[0], name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
        finally:
            os.close(descriptor)
        return "".join(f"{folder}/{name}\n" for name in names)

    with ThreadPoolExecutor(4) as pool:
        (root / "list.txt").write_text("".join(pool.map(fill, range(0, paths, PER_FOLDER))))


def remove_folders(root: Path) -> None:
    """Empty ``tree/`` on several threads, since one takes longer than all the measurements."""

    def empty(folder: Path) -> None:
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(empty, (root / "tree").iterdir()))


def reader_of(source: object) -> ns.Reader:
    shard = (1, NODES * RANKS_PER_NODE)
    return ns.Reader(source, batch_size=64, shuffle=True, shard=shard, last="pad", device="cpu")


def first_batch(source: object) -> Work:
    reader = reader_of(source)
    return lambda: (reader, next(iter(reader)))


def fingerprint(source: ns.Files) -> Work:
    reader = reader_of(source)
    len(reader)
    return reader.state_dict


def rows_index(source: ns.Rows) -> Work:
    source._listing()
    return reader_of(source).__len__


STEPS: dict[str, Callable[[Path, ns.FileList], Work]] = {
    "List a directory tree": lambda tree, listed: ns.Files(tree)._listing,
    "Read a `FileList`": lambda tree, listed: ns.Files(listed)._listing,
    "Start to first batch, from the tree": lambda tree, listed: first_batch(tree),
    "Start to first batch, from the `FileList`": lambda tree, listed: first_batch(listed),
    "Fingerprint, once listed": lambda tree, listed: fingerprint(ns.Files(listed)),
    "`Rows` index, once listed": lambda tree, listed: rows_index(ns.Rows(listed)),
}


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(step: str, root: Path) -> Cost:
    first_batch(root / "tree" / "000000")()
    work = STEPS[step](root / "tree", ns.FileList(root / "list.txt"))
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, start = memory("VmRSS"), time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    gc.collect()
    cost = Cost(seconds, max(0, memory("VmHWM") - before), max(0, memory("VmRSS") - before))
    del result
    return cost


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    return f"{seconds / 60:.1f} min" if seconds >= 100 else f"{seconds:.{2 * (seconds < 10)}f} s"


def table(costs: dict[str, Cost], paths: int, path_bytes: int) -> str:
    times = FILES / paths
    head = (
        f"| Step | Measured, one rank, {paths:,} paths: time | peak memory | kept "
        f"| Arithmetic, each rank, {FILES // 10**6} million files: time | peak memory | kept "
        f"| Arithmetic, each of {NODES} nodes: peak memory |"
    )
    lines = [head, "|---|" + "---:|" * 7]
    for step, (seconds, peak, kept) in costs.items():
        cells = [step, duration(seconds), size(peak), size(kept), duration(seconds * times)]
        cells += map(size, (peak * times, kept * times, peak * times * RANKS_PER_NODE))
        lines.append(f"| {' | '.join(cells)} |")
    ranks = NODES * RANKS_PER_NODE
    note = (
        f"Measured once, on {len(os.sched_getaffinity(0))} cores, with paths of {path_bytes} bytes "
        f"in folders of {PER_FOLDER:,} hard links, all cached.\nThe arithmetic is not a "
        f"measurement: it multiplies by {times:,g}, and by {RANKS_PER_NODE} ranks for a node. "
        f"Between them the {ranks} ranks\nwould read {ranks * FILES / 1e9:.1f} billion directory "
        "entries to list the tree, and open as many files to index `Rows`."
    )
    return "\n".join([*lines, "", note])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--paths", type=int, default=1_000_000, help="how many files to make")
    parser.add_argument("--dir", help="where to make them; by default the temporary folder")
    arguments = parser.parse_args()
    if arguments.paths < 1:
        parser.error(f"--paths must be at least 1, not {arguments.paths}")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=arguments.dir, prefix="npystream-") as folder:
        root, costs = Path(folder).absolute(), {}
        make_tree(root, arguments.paths)
        for step in STEPS:
            with ProcessPoolExecutor(1, spawn) as pool:
                costs[step] = pool.submit(measure, step, root).result()
        path_bytes = len(os.fsencode(next((root / "tree" / "000000").iterdir())))
        print(table(costs, arguments.paths, path_bytes), flush=True)
        remove_folders(root)


if __name__ == "__main__":
    main()
