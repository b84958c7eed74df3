"""PyTorch's usual way to shuffled rows: a map-style dataset over a memory map."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class _MappedRows(Dataset[torch.Tensor]):
    def __init__(self, path: str) -> None:
        self._path = path
        self._length = len(np.load(path, mmap_mode="r"))
        self._rows: Any = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> torch.Tensor:
        if self._rows is None:
            # Mapped in the worker, since pickling a map copies it. Copy-on-write makes the rows
            # writable, which lets PyTorch wrap them without a copy.
            self._rows = np.load(self._path, mmap_mode="c")
        return torch.from_numpy(self._rows[index])


@cache
def loader(path: str, batch_size: int) -> DataLoader[torch.Tensor]:
    """Return a loader whose two workers and their maps last from pass to pass, as in training.

    Memory is not pinned, since that only helps a copy to a GPU.
    """
    rows = _MappedRows(path)
    return DataLoader(rows, batch_size, shuffle=True, num_workers=2, persistent_workers=True)
