"""Reconstruct images from complex multi-coil k-space, in the layout of fastMRI.

Each HDF5 file is one volume. ``kspace`` is complex64 of (slices, coils, height, width), and
``reconstruction_rss`` is the image of each slice. Volumes differ in their slices and coils. This
needs ``pip install "npystream[hdf5]"``.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np

import npystream as ns

SIDE = 32  # of an image; k-space is oversampled to twice this height
VOLUMES = [(9, 8), (12, 4), (7, 6), (10, 8)]  # slices and coils
PLANE = (-2, -1)


def write_volumes(folder: Path) -> None:
    rng = np.random.default_rng(0)
    y, x = np.mgrid[-SIDE:SIDE, -SIDE // 2 : SIDE // 2] / (SIDE / 2)
    for number, (slices, coils) in enumerate(VOLUMES):
        radius, left, top = rng.uniform((0.6, -0.3, -0.3), (0.9, 0.3, 0.3), (slices, 3)).T
        radius, left, top = (each[:, None, None] for each in (radius, left, top))
        body = 0.5 * (np.hypot(x, y) < radius) + 0.5 * (np.hypot(x - left, y - top) < 0.15)
        # Each coil of a ring sees its own side best, and adds a phase.
        distance = np.abs(x + 1j * y - np.exp(2j * np.pi * np.arange(coils) / coils)[:, None, None])
        sensitivity = np.exp((2j - 1) * distance)
        sensitivity /= np.linalg.norm(sensitivity, axis=0)
        seen = np.fft.ifftshift(body[:, None] * sensitivity, PLANE)
        kspace = np.fft.fftshift(np.fft.fft2(seen, norm="ortho"), PLANE)
        with h5py.File(folder / f"file{number:07}.h5", "w") as volume:
            volume["kspace"] = kspace.astype(np.complex64)
            volume["reconstruction_rss"] = body[:, SIDE // 2 : -SIDE // 2].astype(np.float32)
            volume["ismrmrd_header"] = "<ismrmrdHeader/>"


def reconstruct(step: dict[str, ns.Batch], rng: np.random.Generator) -> dict[str, object]:
    """Add each slice's image: the root of the sum of its coils' squares. Runs on the workers."""
    kspace = np.fft.ifftshift(step["kspace"].numpy(), PLANE)
    coils = np.fft.fftshift(np.fft.ifft2(kspace, norm="ortho"), PLANE)
    return step | {"image": np.linalg.norm(coils[:, :, SIDE // 2 : -SIDE // 2], axis=1)}


def slices(folder: Path, device: str = "auto") -> ns.Reader:
    """Return a reader of the shuffled slices of all volumes."""
    # Padding adds coils of zeros, which leave a sum of squares as it is.
    kspace = ns.Rows(folder, pattern="*.h5", member="kspace", ragged="pad")
    sources = {"kspace": kspace, "target": kspace.replace(member="reconstruction_rss")}
    return ns.Reader(sources, batch_size=8, shuffle=True, transform=reconstruct, device=device)


def check(reader: ns.Reader) -> list[tuple[str, int]]:
    """Compare an epoch's images with their targets, and return each one's file and slice."""
    places = []
    for step in reader:
        np.testing.assert_allclose(step["image"].numpy(), step["target"].numpy(), atol=1e-5)
        places += zip(step["kspace"].paths, step["kspace"].rows.tolist(), strict=True)
    return places


def main(device: str = "auto") -> None:
    with tempfile.TemporaryDirectory(prefix="npystream-mri-") as name:
        write_volumes(Path(name))
        with slices(Path(name), device) as reader:
            print(f"{len(check(reader))} images match their targets")
            step = next(iter(reader))
    kspace, image = step["kspace"], step["image"].numpy()[0]
    print(f"A batch of k-space is {kspace.dtype} of {kspace.shape}. Its first image:")
    for row in np.rint(2 * image[::2]).astype(int):
        print("".join(" +#"[level] for level in row))


if __name__ == "__main__":
    main()
