"""Take the same random crop from the image and the mask of each archive.

Each patient's ``.npz`` holds two volumes, ``image`` and ``mask``. Patients differ in shape.
"""

import asyncio
import tempfile
from pathlib import Path

import numpy as np

import npystream as ns

CROP = (8, 16, 16)


def write_patients(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for patient in range(12):
        mask = rng.random(rng.integers((12, 24, 24), (20, 40, 40))) < 0.1
        image = rng.normal(300, 50, mask.shape) + 400 * mask
        np.savez(folder / f"patient_{patient:02}.npz", image=image.astype(np.int16), mask=mask)


def crops(folder: Path, device: str = "auto") -> ns.Reader:
    """Return a reader of float32 images and boolean masks, cropped alike and anew in each epoch."""
    image = ns.Files(folder, member="image", region=ns.RandomCrop(CROP), dtype="float32")
    mask = image.replace(member="mask", dtype=None)
    return ns.Reader({"image": image, "mask": mask}, batch_size=4, shuffle=True, device=device)


async def report(folder: Path, device: str) -> None:
    async with crops(folder, device) as reader:
        for epoch in range(2):
            async for batch in reader:
                image, mask = batch["image"].data, batch["mask"].data
                inside, outside = float(image[mask].mean()), float(image[~mask].mean())
                print(f"Epoch {epoch}, {image.shape}: {inside:.0f} in the mask, {outside:.0f} out")


def main(device: str = "auto") -> None:
    with tempfile.TemporaryDirectory(prefix="npystream-crops-") as name:
        write_patients(Path(name))
        asyncio.run(report(Path(name), device))


if __name__ == "__main__":
    main()
