"""The ways in which arrays are saved and damaged. A new format is one more entry of ``FORMATS``."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import npystream as ns
from tests.support import hdf5_files
from tests.support.builders import SAFETENSORS_TYPES, npy, npz, tensors


@dataclass(frozen=True, kw_only=True)
class Format:
    """Files of two formats share a source when they need the same options."""

    encode: Callable
    """``encode({name: array})`` gives a file's bytes."""
    options: Callable = lambda name, file: {}
    """What a source must be told to read that array, of ``file.dtype``, ``shape`` and ``order``."""
    holds: Callable = lambda dtype: True
    """Whether it can store a type, in that type's byte order."""
    orders: str = "CF"
    damages: tuple = ("missing", "truncated", "garbage")
    """Those that a reader is sure to notice."""
    several: bool = False
    """Whether a file can hold more than one array."""
    compressed: bool = False
    """Whether ``Rows`` needs its arrays to fit in half of ``host_memory``."""
    uploads: bool = True
    """Whether it is read from bytes and streams."""


def _npy(version):
    return lambda arrays: npy(*arrays.values(), version)


def _npz(save, **others):
    return lambda arrays: npz(save, **others, **arrays)


def _member(name, file):
    return {"member": name}


def _safetensors(**others):
    return {
        "encode": lambda arrays: tensors(others | arrays),
        "holds": lambda dtype: dtype.isnative and dtype.name in SAFETENSORS_TYPES.values(),
        "orders": "C",
    }


def _hdf5(**options):
    def encode(arrays):
        return hdf5_files.save(io.BytesIO(), {"other": np.ones(3), **arrays}, **options).getvalue()

    def encode_any(arrays):  # one without axes cannot be chunked
        plain = any(not array.ndim for array in arrays.values())
        return _hdf5()["encode"](arrays) if plain and options else encode(arrays)

    return {
        "encode": encode_any,
        "uploads": False,
        "compressed": bool(options),
        "holds": lambda dtype: dtype.kind in "biufc" and dtype.isbuiltin < 2,
    }


def _raw(offset):
    return lambda arrays: b"\xff" * offset + b"".join(a.tobytes("A") for a in arrays.values())


def _whole_shape(name, file):
    return {"format": ns.Raw(file.dtype, shape=file.shape, offset=7, order=file.order)}


def _open_shape(name, file):
    shape = (-1, *file.shape[1:]) if file.shape and all(file.shape[1:]) else file.shape
    return {"format": ns.Raw(file.dtype, shape=shape, order=file.order)}


FORMATS = {
    "npy": Format(encode=_npy((1, 0))),
    "npy 2.0": Format(encode=_npy((2, 0))),
    "stored": Format(encode=_npz(np.savez)),
    "deflated": Format(encode=_npz(np.savez_compressed), compressed=True),
    "stored member": Format(encode=_npz(np.savez, other=np.ones(3)), options=_member, several=True),
    "deflated member": Format(
        encode=_npz(np.savez_compressed, other=np.ones(3)),
        options=_member,
        several=True,
        compressed=True,
    ),
    "safetensors": Format(**_safetensors()),
    "safetensors member": Format(
        **_safetensors(other=np.ones(3, "u1")), options=_member, several=True
    ),
    "hdf5": Format(**_hdf5(), orders="C", options=_member, several=True),
    "hdf5 in chunks": Format(
        **_hdf5(chunks=3, compression=1), orders="C", options=_member, several=True
    ),
    "raw": Format(encode=_raw(7), options=_whole_shape, damages=("missing", "truncated")),
    "raw of any length": Format(encode=_raw(0), options=_open_shape, damages=("missing",)),
}


def content(rng, form, arrays, damage):
    """Return a file's bytes, or ``None`` if it is missing."""
    if damage == "missing":
        return None
    sound = FORMATS[form].encode(arrays)
    if damage == "truncated":  # often by so little that all that a region needs is still there
        return sound[: -1 if rng.random() < 0.5 else rng.integers(len(sound))]
    return rng.bytes(len(sound)) if damage == "garbage" else sound
