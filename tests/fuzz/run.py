"""Fuzz one parser with atheris: ``python -m tests.fuzz.run npy|npz|safetensors FOLDER SECONDS``.

A parser may refuse its input with one of the library's errors, or agree with the format's own
library. Anything else (another exception, a warning, a slow input) ends the run and leaves that
input in the folder. What the safetensors library reads may not be refused, if NumPy can hold it.
The extension's parser of the usual .npy header must agree with the Python one.
"""

import io
import json
import math
import sys
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import safetensors.numpy

from tests.support.builders import SAFETENSORS_TYPES, entry, framed_json, npy, tensors

with atheris.instrument_imports(include=["npystream"]):
    from npystream.errors import Error
    from npystream.io.formats._registry import Parser, find_array
    from npystream.io.reading._storage_kinds import read_whole
    from npystream.io.storage._bytes import MemoryStore
    from npystream.io.storage._store import StoredFile
    from tests.io.native.headers import by_python, compare

MAX_HEADER = 2**20
ARRAYS = [
    np.arange(6, dtype="<c8").reshape(2, 3).T,
    np.zeros((), ">M8[25s]"),
    np.array(["ab"]),
    np.zeros(3, "|u1"),
    np.zeros((2, 10, 1), "<f4"),
    np.zeros(2, [(("title", "a"), ">i2", (2,)), ("b\n", [("c", "V3")])]),
]

USUAL = [by_python(npy(array)) for array in ARRAYS if array.ndim and not array.dtype.names]


def npy_seeds():
    return [npy(array, (major, 0)) for array in ARRAYS for major in (1, 2, 3)]


def npz_seeds():
    for save in (np.savez, np.savez_compressed):
        for count in (1, 2):
            buffer = io.BytesIO()
            save(buffer, *ARRAYS[-count:])
            yield buffer.getvalue()


def safetensors_seeds():
    arrays = {"a": np.arange(3, dtype="u1"), "b\n": np.ones((2, 1), "c8"), "c": np.zeros((0, 2))}
    yield tensors({})
    yield tensors(arrays, {"format": "pt"})
    yield safetensors.numpy.save(arrays | {"d": np.array(True)})
    yield framed_json({"p": entry("F4", [2, 2], 2, 4), "q": entry("BF16", [], 0, 2)}, b"abcd")


class Input(StoredFile):
    def read(self, offset, length):
        assert 0 <= offset <= offset + length <= self.size
        return super().read(offset, length)


def parse(data):
    """Return the file and its contents, or ``None`` for those if it is refused."""
    file = Input(MemoryStore([memoryview(data)], None), 0, len(data))
    with suppress(Error):
        return file, Parser(MAX_HEADER).open(file)
    return file, None


def check_npy(data):
    _, contents = parse(data)
    own = by_python(data)
    for like in [*USUAL, own] if own and own.shape else USUAL:
        compare([data], like)
    if contents is None or not data.startswith(b"\x93NUMPY"):
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            theirs = np.load(io.BytesIO(data), max_header_size=MAX_HEADER)
    except Exception:
        return  # a few spellings, such as '<f1', are read although NumPy refuses them
    stored = contents.stored
    assert (stored.dtype, stored.shape) == (theirs.dtype, theirs.shape)
    assert not stored.nbytes or stored.fortran != theirs.flags.c_contiguous


def check_npz(data):
    file, contents = parse(data)
    for name in contents.members if contents and data.startswith(b"PK") else ():
        with suppress(Error):
            check_member(data, name, read_whole(file, find_array(contents, file, name)).tobytes())


def check_member(data, name, ours):
    try:
        with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(io.BytesIO(data)) as archive:
            theirs = archive.read(name if name in archive.namelist() else f"{name}.npy")
    except Exception:
        return  # zipfile checks fields that have no bearing on the values
    start = 10 if theirs[6] == 1 else 12
    assert ours == theirs[start + int.from_bytes(theirs[8:start], "little") :][: len(ours)]


def check_safetensors(data):
    check_tensors(data)
    # Few mutations that change the header's length mend its prefix too, so that is done here.
    text, brace, rest = data[8:].rpartition(b"}")
    check_tensors(framed_json(text + brace, rest))


def deserialize(data):
    with suppress(safetensors.SafetensorError):
        return dict(safetensors.deserialize(data))
    return None


def essentials(data):
    """Return the file without what the library checks although it has no bearing on the values.

    Also return the names, which are replaced by numbers because they may not be Unicode.
    """
    end = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:end].decode())
    entries.pop("__metadata__", None)
    kept = [entry(e["dtype"], e["shape"], *e["data_offsets"]) for e in entries.values()]
    return framed_json(dict(enumerate(kept)), data[end:]), list(entries)


def check_tensors(data):
    (file, contents), theirs = parse(data), deserialize(data)
    if data.startswith((b"\x93NUMPY", b"PK")) and theirs is None:
        return
    if contents is None:
        shapes = [tensor["shape"] for tensor in (theirs or {}).values()]
        past_numpy = any(len(s) > 63 or math.prod(filter(None, s)) >> 60 for s in shapes)
        assert theirs is None or past_numpy
        return
    if theirs is None:
        plain, names = essentials(data)
        theirs = {names[int(k)]: tensor for k, tensor in safetensors.deserialize(plain)}
    assert sorted(contents.members) == sorted(theirs)
    for name, tensor in theirs.items():
        if tensor["dtype"] in SAFETENSORS_TYPES:
            stored = find_array(contents, file, name)
            assert stored.dtype.name == SAFETENSORS_TYPES[tensor["dtype"]]
            assert list(stored.shape) == tensor["shape"]
            assert read_whole(file, stored).tobytes() == tensor["data"]


TARGETS = {
    "npy": (check_npy, npy_seeds),
    "npz": (check_npz, npz_seeds),
    "safetensors": (check_safetensors, safetensors_seeds),
}


def main(target, folder, seconds):
    check, seeds = TARGETS[target]
    corpus = Path(folder, target)
    corpus.mkdir(parents=True, exist_ok=True)
    for index, content in enumerate(seeds()):
        (corpus / f"seed-{index}").write_bytes(content)
    warnings.simplefilter("error")
    options = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1024", "-max_len=4096"]
    atheris.Setup([sys.argv[0], *options, f"-artifact_prefix={corpus}-", str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
