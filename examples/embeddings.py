"""Stream a data set through a model, and write each clip's embedding to one ``.npy`` file.

Each clip is an array of frames, and clips differ in length. Reading, the model and writing
overlap, and neither the clips nor the embeddings have to fit in memory.
"""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import npystream as ns

CLIPS, BANDS, WIDTH = 100, 80, 16
WEIGHTS = np.random.default_rng(0).normal(0, BANDS**-0.5, (BANDS, WIDTH)).astype(np.float32)


def write_clips(folder: Path) -> None:
    rng = np.random.default_rng(1)
    folder.mkdir()
    for clip in range(CLIPS):
        frames = rng.normal(rng.normal(size=BANDS), 1, (rng.integers(20, 200), BANDS))
        np.save(folder / f"clip_{clip:03}.npy", frames.astype(np.float16))


def model(batch: ns.Batch) -> Any:
    """Average a layer's output over each clip's own frames, in NumPy or, on a GPU, in CuPy."""
    xp = np
    if batch.device != "cpu":
        import cupy as xp
    lengths = xp.asarray([frames for frames, _ in batch.shapes], np.float32)
    hidden = xp.tanh(batch.data @ xp.asarray(WEIGHTS))  # Padding is 0, and stays 0.
    return hidden.sum(axis=1) / lengths[:, None]


async def embed(folder: Path, target: Path, device: str = "auto") -> None:
    """Write one row for each clip. ``target`` appears only once it is whole."""
    clips = ns.Files(folder, dtype="float32", ragged="pad", shape=(None, BANDS))
    async with ns.Reader(clips, batch_size=16, device=device) as reader, ns.Writer(target) as out:
        async for batch in reader:
            await out.write(await asyncio.to_thread(model, batch))


def check(folder: Path, target: Path) -> tuple[int, ...]:
    """Compare the embeddings with those of the clips taken one by one. Return their shape."""
    clips = [np.load(path).astype(np.float32) for path in sorted(folder.iterdir())]
    embeddings = np.load(target)
    expected = [np.tanh(clip @ WEIGHTS).mean(axis=0) for clip in clips]
    np.testing.assert_allclose(embeddings, expected, atol=1e-4, strict=True)
    return embeddings.shape


def main(device: str = "auto") -> None:
    with tempfile.TemporaryDirectory(prefix="npystream-embeddings-") as name:
        folder, target = Path(name, "clips"), Path(name, "embeddings.npy")
        write_clips(folder)
        asyncio.run(embed(folder, target, device))
        count, width = check(folder, target)
        print(f"{count} embeddings of {width} values match NumPy")


if __name__ == "__main__":
    main()
