from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def read_rows(
    blob: bytes,
    starts: NDArray[np.int64],
    files: NDArray[np.int64],
    rows: NDArray[np.int64],
    buffers: Sequence[Any],
    fds: NDArray[np.int32] | None,
    got: NDArray[np.int64],
    stamps: NDArray[np.int64] | None,
    way: int,
    kept: object,
    depth: int,
    /,
) -> tuple[int, int, int]: ...
def run_plan(*parts: object) -> tuple[bytes, int, int]: ...
def decode_chunks(
    functions: NDArray[np.int64],
    steps: NDArray[np.int64],
    nbytes: int,
    room: int,
    encoded: NDArray[np.uint8],
    chunks: NDArray[np.int64],
    kept: tuple[NDArray[np.uint8], ...],
    copies: NDArray[np.int64],
    strides: NDArray[np.int64],
    item_size: int,
    out: NDArray[np.uint8],
    faults: NDArray[np.int64],
    /,
) -> None: ...
def new_permutation(length: int, side: int, keys: Sequence[int], /) -> object: ...
def order_indices(order: tuple[int, int, int, int, object], out: NDArray[np.int64], /) -> None: ...
def permute(permutation: object, values: NDArray[np.int64], turn: int = 0, /) -> None: ...
def split_indices(ranks: NDArray[np.int64], out: NDArray[np.int64], /, *side: object) -> None: ...
def has_conversion(source: str, target: str, swaps: bool, /) -> bool: ...
def npy_shapes(
    heads: NDArray[np.uint8],
    count: int,
    got: NDArray[np.int64],
    opening: bytes,
    ndim: int,
    out: NDArray[np.int64],
    /,
) -> None: ...
def new_mappings(count: int, limit: int, /) -> object: ...
def blocked_seconds() -> float: ...
def copy_items(dst: NDArray[Any], src: NDArray[Any], /) -> None: ...
def reverse_items(array: NDArray[Any], /) -> None: ...
def crc32_rows(
    buffer: NDArray[np.uint8],
    places: NDArray[np.int64],
    length: int,
    seed: int,
    sums: NDArray[np.int32],
    /,
) -> None: ...
def has_crc32() -> bool: ...
