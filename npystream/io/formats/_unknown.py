"""What a file that is not an array seems to be, and what to do about it.

First bytes and names are looked at only to word an error. Nothing is decoded or unpickled.
"""

import codecs
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from npystream._typing import Shape
from npystream.errors import FormatError

MAGIC = b"\x93NUMPY"
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
HEAD = 256
"""No more than this many leading bytes are looked at."""
UNFINISHED = "wait for its writer to finish, or write or copy it again"

_SAVE = "and save the array with np.save"
_SAVE_ALL = f"{_SAVE}, or a dict of them with np.savez"
_TORCH = (
    "a file of torch.save",
    "read it with torch.load, and save each tensor's .numpy() with np.save, or all with np.savez",
)
_HDF5 = (HDF5_MAGIC, b"MATLAB 7.3")
_RAW = "it holds raw values, as tofile and np.memmap write them"
_LEAST_SURE = 4
"""Fewer bytes than this are often matched by bare values."""


def _compressed(name: str, command: str) -> tuple[str, str]:
    return f"{name}-compressed data", f"decompress it first, with `{command} < FILE > NEW_FILE`"


# Patterns for the start of a file, with what it is and the remedy. The first match counts.
_KINDS: dict[bytes, tuple[str, str]] = {
    # Its magic lies beyond the head, so it is told by the octal mode and checksum of its header.
    rb"(?s).{100}[0-7 ]{6}[0-7 \0][ \0].{40}[0-7 ]{6}(?:\0 |[0-7 ]\0)": (
        "a tar archive",
        "extract it with `tar -xf`, and read the folder",
    ),
    rb"\0\x05\x16\x07": (
        "the metadata that macOS keeps in a ._ file",
        "leave it out with exclude='._*'",
    ),
    rb"version https?://(?:git-lfs|hawser)\.github\.com/": (
        "a Git LFS pointer",
        "fetch the real file with `git lfs pull`",
    ),
    rb"/annex/objects/": ("a git-annex pointer", "fetch the real file with `git annex get`"),
    rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype|!--|\?xml|html|head|body|meta|script|error)": (
        "an HTML or XML page, such as a server's login or error page",
        "download it again from a direct link to the file",
    ),
    rb"\x80[\2-\5](?s:\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19": _TORCH,
    rb"(?s)\x80[\2-\5].*joblib\.numpy_pickle": (
        "a file of joblib.dump",
        f"if you trust it, read it with joblib.load {_SAVE_ALL}",
    ),
    rb"\x80[\2-\5][]c()}\x95]|c(?:numpy[\w.]*|copy_reg)\n|\([dl]p[01]\n|[]}]q[\0\1]": (
        "a Python pickle, which is never loaded",
        f"if you trust it, unpickle it yourself {_SAVE_ALL}",
    ),
    rb"MATLAB \d": (
        "a MATLAB file of before version 7.3",
        f"save it with -v7.3, or read it with scipy.io.loadmat {_SAVE}",
    ),
    rb"CDF[\1\2\5]": (
        "a classic netCDF file",
        "convert it to netCDF-4 with `nccopy -k nc4 FILE NEW_FILE`",
    ),
    rb"\x1f\x8b\x08": _compressed("gzip", "gunzip"),
    rb"BZh[1-9]": _compressed("bzip2", "bunzip2"),
    rb"\xfd7zXZ\0": _compressed("xz", "unxz"),
    rb"\x28\xb5\x2f\xfd": _compressed("Zstandard", "unzstd"),
    rb"\x04\x22\x4d\x18": _compressed("LZ4", "unlz4"),
    rb"\x78[\x01\x9c\xda]": (
        "zlib-compressed data, as joblib writes",
        f"if you trust it, load it with the program that wrote it {_SAVE}",
    ),
    rb"PK(?:\x03\x04|\x05\x06)": (
        "a zip archive inside an archive",
        "extract it, and read it as a file of its own",
    ),
    rb"(?:\xc2\x93|\xef\xbf\xbd|\xe2\x80\x9c|\?)NUMPY": (
        "an .npy file that was damaged by being re-encoded as text",
        "copy the original again in binary mode",
    ),
    rb"[^\0\n]+\.np[yz]\r?\n": ("a list of files", "pass it to the source as FileList(path)"),
}
# Other libraries' zip archives, by a pattern for the name of one member.
_ARCHIVES: dict[str, tuple[str, str]] = {
    r"[^/]+/data\.pkl": _TORCH,
    r"model\.weights\.h5": ("a Keras model", f"read it with keras.saving.load_model {_SAVE_ALL}"),
    r"(?:.*/)?(?:\.zarray|zarr\.json)": ("a Zarr store", "extract it, and read the folder"),
    r"\[Content_Types\]\.xml": ("an Office document", f"read its table with pandas {_SAVE}"),
}
_SPARSE = {
    "scipy.sparse.load_npz(path).toarray()": {"data", "shape", "format"},
    "sparse.load_npz(path).todense()": {"data", "shape", "fill_value"},
}
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f\x7f]")


def not_an_array(head: bytes, *, size: int, member: bool = False) -> FormatError:
    """Return the error for a file, or a ``member``, of ``size`` bytes that no format claims."""
    if size == 0:
        return FormatError(f"the file is empty: found 0 bytes, expected an array; {UNFINISHED}")
    if head.startswith(_HDF5):
        return FormatError(
            "this is an HDF5 file, which is never read from bytes, a stream or an archive; if you "
            "trust it, save it as a file of its own and give the path"
        )
    problem = f"not an .npy array file: it starts with {head[:8]!r}, expected {MAGIC!r}"
    if not member:
        problem += " or the start of another supported format"
    raw = f"if {_RAW}, {'extract it and ' * member}describe them with format=npystream.Raw(...)"
    return FormatError(f"{problem}; {_advice(head[:HEAD], raw)}")


def foreign_archive(names: Collection[str]) -> str:
    """Say what a zip archive with these members is, if another library's, and how to read it."""
    for pattern, (kind, remedy) in _ARCHIVES.items():
        if any(map(re.compile(pattern).fullmatch, names)):
            return f"the archive looks like {kind}, not an .npz of arrays; {remedy}"
    return ""


def sparse_advice(members: Collection[str]) -> str:
    """Return a clause for an archive whose members are the parts of one sparse array."""
    for call, parts in _SPARSE.items():
        if parts <= set(members):
            return f"; they look like parts of a sparse array, so for that save {call} with np.save"
    return ""


def objects_advice(dtype: np.dtype[Any], shape: Shape) -> str:
    """Say what an array with Python objects probably was, and how to save it without them."""
    load = "if you trust it, read it with np.load(path, allow_pickle=True)"
    if dtype.names is not None:
        return f"{load}, give each field a fixed size with astype(), and save it again"
    if not shape:
        return (
            f"np.save stores a dict or any other object this way; {load}.item(), and save a "
            "dict with np.savez(path, **it), to be read with member=, or a sparse matrix's "
            "toarray() with np.save"
        )
    return (
        f"{load} and save np.array(it.tolist()); or, if its items are arrays that differ in shape, "
        'save each to a file of its own, to be read with ragged="pad" or "keep"'
    )


def half_written(header: bytes) -> FormatError | None:
    """Return the error for an unreadable ``header`` if it shows that its writer did not finish."""
    # The Rust crate npyz keeps the first length's place with asterisks until the file is closed.
    if re.search(rb"'shape': \(\*{2}", header):
        found = "asterisks in place of the shape"
    elif header.endswith(b"\0\0"):
        found = "zeros in place of the rest of the header"
    else:
        return None
    return FormatError(f"half-written .npy file: found {found}; {UNFINISHED}")


def _advice(head: bytes, raw: str) -> str:
    if not any(head):
        return f"{raw}; otherwise it is a half-written file, filled with zeros, so {UNFINISHED}"
    for pattern, (kind, remedy) in _KINDS.items():
        if match := re.match(pattern, head):
            return f"it looks like {kind}; {remedy}" + f"; but {raw}" * (match.end() < _LEAST_SURE)
    if _is_text(head):
        text = f"it looks like text, such as CSV; read it with np.loadtxt or pandas {_SAVE}"
        return f"{text}; but {raw}"
    return f"{raw}; otherwise save the array with np.save, or leave this file out"


def _is_text(head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return head[2:].count(0) > len(head) // 3
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)  # it may stop within a character
    except UnicodeDecodeError:
        return False
    return not _CONTROL.search(head)
