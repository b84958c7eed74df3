"""Dropping files from Linux's page cache, and looking into it."""

import ctypes
import mmap
import os

import numpy as np


def evict(*paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached(path, offset):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        page = np.frombuffer(mapping, np.uint8).ctypes.data + offset - offset % mmap.PAGESIZE
        state = ctypes.c_ubyte()
        mincore = ctypes.CDLL(None).mincore
        assert mincore(ctypes.c_void_p(page), ctypes.c_size_t(1), ctypes.byref(state)) == 0
    return bool(state.value & 1)
