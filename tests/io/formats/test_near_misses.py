"""A file that is not an array is recognised for what it is, with a remedy of its own."""

import bz2
import gzip
import lzma
import pickle
import zipfile
import zlib

import numpy as np
import pytest

import npystream as ns
from tests.support.builders import header, npz, zipped

ARRAY = header("f4", (64,)) + bytes(range(256))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
CASES = {
    "empty": (b"", "is empty", "wait for its writer"),
    "lfs": (POINTER, "Git LFS pointer", "git lfs pull"),
    "annex": (b"/annex/objects/SHA256E-s9--00.npy\n", "git-annex", "git annex get"),
    "html": (b"\n" * 40 + b"<!DOCTYPE html>\n<html>", "HTML", "download it again"),
    "html with a mark": (b"\xef\xbb\xbf<HTML><body>", "HTML", "download it again"),
    "xml": (b'<?xml version="1.0"?><Error>', "XML", "download it again"),
    **{
        f"pickle {protocol} of {type(value).__name__}": (
            pickle.dumps(value, protocol),
            "Python pickle",
            "if you trust it",
        )
        for protocol in range(6)
        for value in (np.arange(3), {"a": 1})
    },
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5", "copy it"),
    "netcdf": (b"CDF\1" + bytes(99), "classic netCDF file", "nccopy"),
    "matlab": (b"MATLAB 5.0 MAT-file".ljust(128), "MATLAB file", "loadmat"),
    "gzip": (gzip.compress(ARRAY), "gzip", "gunzip"),
    "bzip2": (bz2.compress(ARRAY), "bzip2", "bunzip2"),
    "xz": (lzma.compress(ARRAY), "xz-compressed", "unxz"),
    "zlib": (zlib.compress(ARRAY), "zlib", "the program that wrote it"),
    "zstd": (b"\x28\xb5\x2f\xfd" + bytes(20), "Zstandard", "unzstd"),
    "lz4": (b"\x04\x22\x4d\x18" + bytes(20), "LZ4", "unlz4"),
    "csv": (b"x,y\n1,2\n", "CSV", "np.loadtxt"),
    "csv cut within a character": (("x" + "é" * 200).encode(), "CSV", "np.loadtxt"),
    "csv in utf-16": ("x,y\n1,2\n".encode("utf-16"), "CSV", "np.loadtxt"),
    "re-encoded": (ARRAY.decode("latin-1").encode(), "re-encoded", "binary mode"),
    "zeros": (bytes(4096), "half-written", "wait for its writer"),
    "zeros after the magic": (ARRAY[:6] + bytes(4096), "half-written", "wait for its writer"),
    "zeros in the header": (ARRAY[:40] + bytes(4096), "half-written", "wait for its writer"),
    "npyz": (
        ARRAY.replace(b"(64,), }" + b" " * 17, b"(" + b"*" * 19 + b",), }"),
        "half-written .* asterisks",
        "wait for its writer",
    ),
    "cut in the magic": (ARRAY[:3], "truncated", "wait for its writer"),
    "cut in the header": (ARRAY[:50], "truncated", "wait for its writer"),
    "cut in the data": (ARRAY[:-1], "truncated", "wait for its writer"),
    "unknown": (bytes(range(1, 99)), r"starts with b'\\x01", "leave this file out"),
}


def read(source):
    with ns.Reader(source, device="cpu") as reader:
        return list(reader)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("after_a_good_file", [False, True])
def test_near_miss_is_named_with_its_remedy(tmp_path, case, after_a_good_file):
    content, kind, remedy = CASES[case]
    if after_a_good_file:
        (tmp_path / "a.npy").write_bytes(ARRAY)
    path = tmp_path / "b.npy"
    path.write_bytes(content)
    with pytest.raises(ns.FormatError) as caught:
        read(tmp_path)
    assert caught.value.path == str(path)
    with pytest.raises(ns.FormatError, match=f"b.npy: .*{kind}.*{remedy}"):
        raise caught.value


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("kind", ["Git LFS pointer", "zip archive inside an archive"])
def test_near_miss_inside_an_archive_is_named(tmp_path, method, kind):
    content = POINTER if "LFS" in kind else npz(a=np.arange(3))
    (tmp_path / "a.npz").write_bytes(zipped({"x": content}, method))
    with pytest.raises(ns.FormatError, match=kind):
        read(ns.Files(tmp_path, member="x"))
