"""Train a small PyTorch model on pairs of files, with a checkpoint in mid-epoch.

Each scan's folder holds complex patches in ``psi.npy`` and their diffraction patterns in
``diffraction.npy``, one sample per row. The model learns a pattern from its patch.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import npystream as ns

SIDE, EPOCHS = 8, 4


def write_scans(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for scan, positions in enumerate((96, 128, 160)):
        psi = np.exp(1j * rng.uniform(-np.pi, np.pi, (positions, SIDE, SIDE)))
        diffraction = np.abs(np.fft.fft2(psi, norm="ortho"))
        (folder / f"scan_{scan}").mkdir()
        np.save(folder / f"scan_{scan}/psi.npy", psi.astype(np.complex64))
        np.save(folder / f"scan_{scan}/diffraction.npy", diffraction.astype(np.float32))


def train(
    folder: Path, checkpoint: Path, *, device: str = "auto", stop_after: int | None = None
) -> tuple[torch.nn.Module, list[float]]:
    """Train, going on from ``checkpoint`` if it exists. Return the model and each step's loss."""
    psi = ns.Rows(folder, pattern="psi.npy")
    pairs = {"psi": psi, "diffraction": psi.replace(name="diffraction.npy")}
    with ns.Reader(pairs, batch_size=32, shuffle=True, device=device) as reader:
        torch.manual_seed(0)
        model = torch.nn.Linear(SIDE**2, SIDE**2, dtype=torch.complex64).to(reader.device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

        # The reader is saved and restored just as the model and the optimizer are.
        parts = {"model": model, "optimizer": optimizer, "reader": reader}
        if checkpoint.exists():
            for name, state in torch.load(checkpoint, map_location="cpu").items():
                parts[name].load_state_dict(state)

        losses = []
        for _ in range(reader.epoch, EPOCHS):
            for batch in reader:
                predicted = model(batch["psi"].torch().flatten(1)).abs()
                measured = batch["diffraction"].torch().flatten(1)
                loss = torch.nn.functional.mse_loss(predicted, measured)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                if len(losses) == stop_after:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(states, checkpoint)
                    return model, losses
    return model, losses


def main(device: str = "auto") -> None:
    with tempfile.TemporaryDirectory(prefix="npystream-ptychography-") as name:
        folder, checkpoint = Path(name), Path(name, "checkpoint.pt")
        write_scans(folder)
        _, losses = train(folder, checkpoint, device=device, stop_after=17)
        print(f"Stopped after {len(losses)} steps: loss {losses[0]:.3f} to {losses[-1]:.3f}")
        _, losses = train(folder, checkpoint, device=device)
        print(f"Resumed for {len(losses)} steps: loss {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
