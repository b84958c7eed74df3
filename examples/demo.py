"""Stream a folder of complex64 files in batches, on the GPU if there is one."""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np

import npystream as ns

COUNT, SHAPE, BATCH_SIZE = 1024, (128, 128), 64


def write_scans(folder: Path) -> list[Path]:
    rng = np.random.default_rng(0)
    paths = [folder / f"scan_{index:04}.npy" for index in range(COUNT)]
    for path in paths:
        real, imaginary = rng.random((2, *SHAPE), dtype=np.float32)
        np.save(path, real + 1j * imaginary)
    return paths


async def stream(folder: Path, expected: np.ndarray) -> None:
    async with ns.Reader(folder, batch_size=BATCH_SIZE) as reader:
        checked = 0
        async for batch in reader:
            if not np.array_equal(batch.numpy(), expected[checked : checked + len(batch)]):
                raise SystemExit(f"The batch that starts at sample {checked} differs from np.load")
            checked += len(batch)
        if checked != len(expected):
            raise SystemExit(f"Received {checked} samples, expected {len(expected)}")
        print(f"Batches are {batch.dtype} {batch.shape} on {batch.device}")
        print(f"All {checked} samples equal np.load's")

        # A second pass is timed, so that checking is no part of the figure.
        start, size = time.perf_counter(), 0
        async for batch in reader:
            size += batch.nbytes
        seconds = time.perf_counter() - start
    print(
        f"Streamed {size / 1e6:.0f} MB from the page cache in {seconds * 1e3:.0f} ms: "
        f"{size / seconds / 1e9:.2f} GB/s, {checked / seconds:,.0f} samples/s"
    )


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="npystream-demo-") as name:
        folder = Path(name)
        print(f"Writing {COUNT} complex64 files of shape {SHAPE}")
        expected = np.stack([np.load(path) for path in write_scans(folder)])
        asyncio.run(stream(folder, expected))


if __name__ == "__main__":
    main()
