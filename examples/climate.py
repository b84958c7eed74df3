"""Pair a window of past weather with the weather at a lead time, stacked and normalised.

Each archive holds one year, with an array for each variable: (time, latitude, longitude).
``python climate.py zarr`` keeps each year in a Zarr group instead, which changes only the pattern
that is read. That needs ``pip install "npystream[zarr]"``, and ``zarr`` to write the data.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import npystream as ns

HISTORY = 4  # time steps in each input
LEAD = 6  # time steps from an input's last to its target
CLIMATE = {"t2m": (280, 1), "u10": (0, 0.5), "v10": (0, 0.5), "z500": (55_000, 300)}
VARIABLES = ["t2m", "u10", "z500"]  # the others are not read
CHUNK = (8, 16, 16)  # of the Zarr arrays

Moments = tuple[np.ndarray, np.ndarray]


def save_zarr(path: Path, **fields: np.ndarray) -> None:
    import zarr

    group = zarr.create_group(path)
    for name, values in fields.items():
        group.create_array(name, data=values, chunks=CHUNK)


SAVE = {"npz": np.savez, "zarr": save_zarr}


def write_years(folder: Path, suffix: str) -> dict[str, np.ndarray]:
    """Write the years, and return the chosen variables of each path."""
    rng, years = np.random.default_rng(0), {}
    for year, steps in ((2020, 61), (2021, 60)):
        fields = {
            name: level + step * rng.standard_normal((steps, 16, 32), np.float32).cumsum(axis=0)
            for name, (level, step) in CLIMATE.items()
        }
        SAVE[suffix](path := folder / f"{year}.{suffix}", **fields)
        years[str(path)] = np.stack([fields[name] for name in VARIABLES], dtype=np.float64)
    return years


def sums(batch: ns.Batch, rng: np.random.Generator) -> np.ndarray:
    """Reduce each sample on the workers, so that the caller's loop gets only a few numbers."""
    values = batch.numpy().astype(np.float64)
    return np.stack([values.mean(axis=(2, 3)), np.square(values).mean(axis=(2, 3))], axis=1)


def moments_of(steps: ns.Rows) -> Moments:
    """Return each variable's mean and standard deviation."""
    with ns.Reader(steps, batch_size=32, transform=sums, device="cpu") as reader:
        mean, square = sum(batch.numpy().sum(axis=0) for batch in reader) / len(steps)
    return mean.astype(np.float32), np.sqrt(square - mean**2).astype(np.float32)


def normalise(
    moments: Moments, pair: tuple[ns.Batch, ns.Batch], rng: np.random.Generator
) -> tuple[ns.Batch, ns.Batch]:
    mean, deviation = moments
    for batch in pair:
        values = np.moveaxis(batch.data, 1, -1)  # a view, with the variables last
        values -= mean
        values /= deviation
    return pair


def forecasts(steps: ns.Rows, moments: Moments, device: str = "auto") -> ns.Reader:
    """Return a reader of (inputs, targets). No pair spans two files."""
    inputs = steps.replace(rows=np.s_[:-LEAD], window=HISTORY, stride=1)  # variable, time, lat, lon
    targets = steps.replace(rows=np.s_[HISTORY - 1 + LEAD :])  # variable, lat, lon
    transform = partial(normalise, moments)
    return ns.Reader(
        (inputs, targets), batch_size=8, shuffle=True, transform=transform, device=device
    )


def check(years: dict[str, np.ndarray], reader: ns.Reader) -> int:
    """Compare an epoch with NumPy, and return its number of samples."""
    every, axes = np.concatenate(list(years.values()), axis=1), (1, 2, 3)
    mean, deviation = every.mean(axes, keepdims=True), every.std(axes, keepdims=True)
    years = {path: (year - mean) / deviation for path, year in years.items()}
    count = 0
    for inputs, targets in reader:
        samples = zip(inputs.paths, inputs.rows, inputs.numpy(), targets.numpy(), strict=True)
        for path, first, past, future in samples:
            now = first + HISTORY - 1
            np.testing.assert_allclose(past, years[path][:, first : now + 1], atol=1e-5)
            np.testing.assert_allclose(future, years[path][:, now + LEAD], atol=1e-5)
            count += 1
    return count


def main(device: str = "auto", suffix: str = "npz") -> None:
    with tempfile.TemporaryDirectory(prefix="npystream-climate-") as name:
        years, errors = write_years(Path(name), suffix), []
        steps = ns.Rows(name, pattern=f"*.{suffix}", member=VARIABLES)
        with forecasts(steps, moments_of(steps), device) as reader:
            print(f"{check(years, reader)} pairs match NumPy")
            for inputs, targets in reader:
                # The baseline that a model must beat: the weather stays as it is.
                forecast = inputs.data[:, :, -1]
                errors += ((forecast - targets.data) ** 2).mean(axis=(1, 2, 3)).tolist()
    print(f"Inputs of shape {inputs.shape[1:]}, targets of {targets.shape[1:]}")
    print(f"Mean squared error of persistence at a lead of {LEAD}: {np.mean(errors):.2f}")


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["npz"], ["zarr"]):
        sys.exit("usage: climate.py [npz | zarr]")
    main("auto", *sys.argv[1:])
