"""The byte order of types."""

import functools
import sys
from typing import Any

import numpy as np

_FOREIGN_ORDER = ">" if sys.byteorder == "little" else "<"


@functools.lru_cache(maxsize=256)
def needs_swap(dtype: np.dtype[Any]) -> bool:
    """Tell whether any part of `dtype` is not in native order; `isnative` overlooks subarrays."""
    if dtype.subdtype is not None:
        return needs_swap(dtype.base)
    if dtype.names is not None:
        return any(needs_swap(dtype[name]) for name in dtype.names)
    return dtype.byteorder == _FOREIGN_ORDER


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the same type and layout in native byte order."""
    return dtype.newbyteorder("=") if needs_swap(dtype) else dtype
