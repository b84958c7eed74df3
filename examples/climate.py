"""Pair a window of past weather with the weather at a lead time, reading only some channels.

Each file holds one year, with the axes (time, channel, latitude, longitude).
"""

import tempfile
from pathlib import Path

import numpy as np

import npystream as ns

HISTORY = 4  # time steps in each input
LEAD = 6  # time steps from an input's last to its target
INPUT_CHANNELS, TARGET_CHANNEL = [0, 2, 5], 2


def write_years(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for year, steps in ((2020, 61), (2021, 60)):
        changes = rng.standard_normal((steps, 6, 16, 32), dtype=np.float32)
        np.save(folder / f"{year}.npy", changes.cumsum(axis=0))


def forecasts(folder: Path, device: str = "auto") -> ns.Reader:
    """Return a reader of (inputs, targets). No pair spans two files."""
    years = ns.Rows(folder)
    # A region indexes one sample: a window has a time axis, and a single row has none.
    inputs = years.replace(
        rows=np.s_[:-LEAD], window=HISTORY, stride=1, region=np.s_[:, INPUT_CHANNELS]
    )
    targets = years.replace(rows=np.s_[HISTORY - 1 + LEAD :], region=np.s_[TARGET_CHANNEL])
    return ns.Reader((inputs, targets), batch_size=8, shuffle=True, device=device)


def main(device: str = "auto") -> None:
    with tempfile.TemporaryDirectory(prefix="npystream-climate-") as name:
        write_years(Path(name))
        errors = []
        with forecasts(Path(name), device) as reader:
            for inputs, targets in reader:
                # The baseline that a model must beat: the weather stays as it is.
                forecast = inputs.data[:, -1, INPUT_CHANNELS.index(TARGET_CHANNEL)]
                errors += ((forecast - targets.data) ** 2).mean(axis=(1, 2)).tolist()
    print(f"{len(errors)} inputs of shape {inputs.shape[1:]}, targets of {targets.shape[1:]}")
    print(f"Mean squared error of persistence at a lead of {LEAD}: {np.mean(errors):.2f}")


if __name__ == "__main__":
    main()
