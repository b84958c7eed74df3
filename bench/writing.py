"""Time writing: ``python -m bench.writing --data DIR``.

Every contender writes a hidden file, syncs it, renames it and syncs its folder. They take turns in
one process, each file is compared with ``np.load`` once, and the medians count. With ``--device
cuda`` the arrays begin on the GPU, and the baselines fetch them with ``numpy()``.
"""

import argparse
import asyncio
import os
import shutil
import statistics
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import IO, Any

import numpy as np

import npystream as ns
from bench._job import simulated
from bench._workloads import KIB, MIB

_ROW = 4 * KIB
_TOTAL = 512 * MIB
_SAVES = 256
_TICK = 0.001

Contender = Callable[[Path], Awaitable[Any]]


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    hidden = path.with_name(f".{path.name}.tmp")
    with hidden.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    hidden.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def _rows(nbytes: int, device: str) -> ns.Tensor:
    values = np.random.default_rng(0).random((nbytes // _ROW, _ROW // 4), np.float32)
    return ns.Tensor(values, device=device)


def _writers(engine: ns.Engine, rows: ns.Tensor, count: int) -> dict[str, Contender]:
    async def ours(folder: Path) -> None:
        async with ns.Writer(folder / "0", engine=engine) as writer:
            for _ in range(count):
                await writer.write(rows)

    async def bare(folder: Path) -> None:
        shape = count * rows.shape[0], rows.shape[1]
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        with _durable(folder / "0") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(count):
                file.write(rows.numpy())

    return {"npystream": ours, "a bare write loop": bare}


def _savers(engine: ns.Engine, array: ns.Tensor, count: int) -> dict[str, Contender]:
    def save(path: Path) -> None:
        with _durable(path) as file:
            np.save(file, array.numpy())

    def at_once(one: Callable[[Path], Awaitable[None]]) -> Contender:
        return lambda folder: asyncio.gather(*(one(folder / str(k)) for k in range(count)))

    return {
        "npystream": at_once(lambda path: engine.save(path, array)),
        "to_thread(np.save)": at_once(lambda path: asyncio.to_thread(save, path)),
    }


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
    return folder


def _check(name: str, folder: Path, wanted: ns.Tensor, nbytes: int) -> None:
    values, arrays = wanted.numpy(), [np.load(path, mmap_mode="r") for path in folder.iterdir()]
    same = all((array.reshape(-1, *values.shape) == values).all() for array in arrays)
    if not same or sum(array.nbytes for array in arrays) != nbytes:
        raise SystemExit(f"{name}: wrong array")


async def _race(
    title: str, each: dict[str, Contender], data: ns.Tensor, count: int, folder: Path, rounds: int
) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in each}
    for turn in range(rounds + 1):
        for name in list(each)[:: 1 if turn % 2 else -1]:
            _emptied(folder)
            start = perf_counter()
            await each[name](folder)
            if turn:
                seconds[name].append(perf_counter() - start)
            else:
                _check(name, folder, data, count * data.nbytes)
    (_, ours), (peer, theirs) = ((name, statistics.median(s)) for name, s in seconds.items())
    print(f"{title}: {count * data.nbytes / ours / 1e9:.2f} GB/s, {theirs / ours:.2f}x {peer}")


async def _lags(work: Awaitable[Any]) -> list[float]:
    task, lags = asyncio.ensure_future(work), []
    while not task.done():
        start = perf_counter()
        await asyncio.sleep(_TICK)
        lags.append(perf_counter() - start - _TICK)
    await task
    return lags


async def _tickers(engine: ns.Engine, device: str, total: int, folder: Path, rounds: int) -> None:
    """Compare a ticker's lag while rows are written with that while they are read back."""
    rows, lags = _rows(min(8 * MIB, total), device), dict[str, list[float]](writing=[], reading=[])
    write = _writers(engine, rows, total // rows.nbytes)["npystream"]

    async def read() -> None:
        source = ns.Rows(folder / "0")
        async with ns.Reader(source, batch_size=rows.shape[0], engine=engine) as reader:
            for _ in range(4):
                async for _ in reader:
                    pass

    for _ in range(rounds):
        lags["writing"] += await _lags(write(_emptied(folder)))
        lags["reading"] += await _lags(read())
    p99 = [f"{1e3 * np.percentile(times, 99):.2f} ms while {name}" for name, times in lags.items()]
    print(f"p99 lag of a 1 ms ticker: {', '.join(p99)}")


async def _run(device: str, folder: Path, scale: float, rounds: int) -> None:
    total = max(int(_TOTAL * scale), 8 * MIB)
    async with ns.Engine(device=device) as engine:
        for size, name in ((128 * KIB, "128 KiB"), (MIB, "1 MiB"), (8 * MIB, "8 MiB")):
            rows, count = _rows(size, device), total // size
            title = f"Writer, {name} at a time"
            await _race(title, _writers(engine, rows, count), rows, count, folder, rounds)
        array, count = _rows(128 * KIB, device), max(int(_SAVES * scale), 2)
        title = f"{count} saves of 128 KiB at once"
        await _race(title, _savers(engine, array, count), array, count, folder, rounds)
        await _tickers(engine, device, total, folder, rounds)


def main(arguments: Sequence[str] | None = None) -> None:
    """Print a line for each comparison."""
    parser = argparse.ArgumentParser(prog="python -m bench.writing", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder on the disk to write to")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each (default: 5)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the work (default: 1)")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and simulated():
        print("SIMULATED: these figures say nothing of a GPU's speed")
    with tempfile.TemporaryDirectory(prefix="npystream-bench-", dir=options.data) as folder:
        asyncio.run(_run(options.device, Path(folder, "out"), options.scale, options.rounds))


if __name__ == "__main__":
    main()
