"""The codec libraries' own C functions, for the extension's decoding loop to call."""

import ctypes
import functools
from importlib import import_module
from typing import NamedTuple

import numpy as np

from npystream._typing import Ints
from npystream.io.formats._codecs import Codec, Step, library_of

_DEFLATE = "imagecodecs._deflate", (Step.ZLIB, Step.GZIP)
_ZSTD = "imagecodecs._zstd", (Step.ZSTD, Step.BITSHUFFLE_ZSTD)
_BLOSC = "imagecodecs._blosc", (Step.BLOSC,)
_FUNCTIONS = {
    "libdeflate_alloc_decompressor": _DEFLATE,
    "libdeflate_free_decompressor": _DEFLATE,
    "libdeflate_zlib_decompress": _DEFLATE,
    "libdeflate_gzip_decompress": _DEFLATE,
    "ZSTD_createDCtx": _ZSTD,
    "ZSTD_freeDCtx": _ZSTD,
    "ZSTD_decompressDCtx": _ZSTD,
    "blosc_cbuffer_validate": _BLOSC,
    "blosc_decompress_ctx": _BLOSC,
    "LZ4_decompress_safe": ("imagecodecs._lz4", (Step.LZ4, Step.LZ4_BLOCKS, Step.BITSHUFFLE_LZ4)),
    "lzf_decompress": ("imagecodecs._lzf", (Step.LZF,)),
    "bshuf_bitunshuffle": (
        "imagecodecs._bitshuffle",
        (Step.BITSHUFFLE, Step.BITSHUFFLE_LZ4, Step.BITSHUFFLE_ZSTD),
    ),
    "crc32c_value": ("google_crc32c._crc32c", (Step.CRC32C,)),
}
"""In the order of ``ns_libraries``: a module that links to each, and the steps that need it."""


class NativeChain(NamedTuple):
    """Codecs as the extension takes them."""

    functions: Ints
    steps: Ints


@functools.lru_cache(256)
def native_chain(codecs: tuple[Codec, ...]) -> NativeChain | None:
    """Describe codecs to the extension; or return ``None`` if only Python can undo one."""
    steps = [codec.step for codec in codecs]
    if None in steps:
        return None
    try:
        functions = [
            _address(module, name) if any(step in users for step in steps) else 0
            for name, (module, users) in _FUNCTIONS.items()
        ]
    except (ImportError, AttributeError, OSError):  # a build may hide its symbols
        return None
    rows = [(step, codec.item, codec.block) for step, codec in zip(steps, codecs, strict=True)]
    return NativeChain(np.array(functions, np.int64), np.array(rows, np.int64).reshape(-1, 3))


def missing_library(codecs: tuple[Codec, ...]) -> str | None:
    """Name a module that these codecs need, and that cannot be imported."""
    for name in filter(None, map(library_of, codecs)):
        try:
            import_module(name)
        except ImportError:
            return name
    return None


def _address(module: str, name: str) -> int | None:
    return ctypes.cast(ctypes.CDLL(import_module(module).__file__)[name], ctypes.c_void_p).value
