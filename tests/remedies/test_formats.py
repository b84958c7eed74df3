"""Files that are not arrays, are damaged, or hold what another library saved."""

import bz2
import gzip
import io
import lzma
import pickle
import re
import shutil
import subprocess
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import npystream as ns
from tests.remedies.following import Case, quoted, samples, saving, write
from tests.support.builders import entry, framed_json, npy, npz, tensors, zipped

X, Y = np.arange(6, dtype="f4").reshape(2, 3), np.arange(4)
NPY, NPZ = npy(X), npz(x=X, y=Y)
FILE = Path("data/a.npy")
AGAIN = saving({"a.npy": X})
RAW = r"raw values.*format=npystream\.Raw"
SPARSE = {"indices": Y, "indptr": Y, "format": np.array(b"csr"), "shape": Y, "data": X}


def archive(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return out.getvalue()


def tar(style):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=style) as file:
        info = tarfile.TarInfo("000.npy")
        info.size, info.mtime = len(NPY), 1.5  # under PAX, the fraction takes a header of its own
        file.addfile(info, io.BytesIO(NPY))
    return out.getvalue()


def torch_file(**options):
    torch = pytest.importorskip("torch")
    torch.save({"x": torch.from_numpy(X)}, out := io.BytesIO(), **options)
    return out.getvalue()


def objects(*items):
    return np.fromiter(items, object)


def shell(command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"there is no {command.split()[0]}")
    subprocess.run(command, shell=True, check=True, cwd="data")


def decompress(message):
    shell(re.search("`(.*)`", message)[1].replace("NEW_FILE", "b.npy").replace("FILE", "a.npy"))
    FILE.unlink()


def untar(message):
    shell(f"{re.search('`(.*)`', message)[1]} a.npy")
    FILE.unlink()


def unzip(_message):
    with zipfile.ZipFile(io.BytesIO(FILE.read_bytes())) as file:
        write({"a.npy": file.read("x.npy")})


def unzip_raw(message):
    unzip(message)
    return {"format": ns.Raw("f4", shape=(2, 3))}


def from_torch(_message):
    loaded = pytest.importorskip("torch").load(FILE)
    write({"a.npy": npz(**{name: tensor.numpy() for name, tensor in loaded.items()})})
    return {"member": "x", "pattern": "*.npy"}


def converted(convert, **options):
    """Return the remedy that saves what ``convert`` makes of the file's path."""
    return lambda message: saving({"a.npy": convert(FILE)}, **options)(message)


def trusted(path):
    return np.load(path, allow_pickle=True)


def one_file_each(_message):
    write({f"{k}.npy": item for k, item in enumerate(trusted(FILE))})
    FILE.unlink()
    return {"ragged": "keep"}


def raw(values, says):
    return Case(values.tobytes(), says, {"format": ns.Raw(values.dtype)}, [values])


# fmt: off
CASES = {
    "empty": Case(b"", "is empty.*copy it again", AGAIN, [X]),
    "cut short": Case(NPY[:-1], "truncated.*copy it again", AGAIN, [X]),
    "half-written": Case(NPY[:40] + bytes(300), "half-written.*copy it again", AGAIN, [X]),
    "zeros": Case(bytes(300), "half-written.*copy it again", AGAIN, [X]),
    "damaged header": Case(NPY.replace(b"descr", b"dxscr"), "copy the file again", AGAIN, [X]),
    "version": Case(NPY[:6] + b"\x09" + NPY[7:], "again with np.save", AGAIN, [X]),
    "re-encoded": Case(NPY.decode("latin-1").encode(), "binary mode$", AGAIN, [X]),
    "raw": raw(np.arange(40000, 41000, dtype="u2"), f"format; if it holds {RAW}"),
    "raw from zero": raw(np.arange(5, dtype="f4").repeat(100), f"format; if it holds {RAW}"),
    "raw like a pickle": raw(np.arange(640, 1640, dtype="u2"), f"format; if it holds {RAW}"),
    "raw like zlib": raw(np.arange(376, 999, dtype="u2"), RAW),
    "raw like text": raw(np.arange(65, 90, dtype="u1"), RAW),
    "raw in an archive": Case(zipped({"x": X.tobytes()}), "extract it and desc", unzip_raw, [X]),
    "raw of another shape": Case(X.tobytes(), "check the dtype, shape and offset",
        {"format": ns.Raw("f4", shape=(-1, 3))}, [X], format=ns.Raw("f4", shape=(-1, 4))),
    "csv": Case(b"0,1,2\n3,4,5\n", "np.loadtxt",
        converted(partial(np.loadtxt, dtype="f4", delimiter=",")), [X]),
    "file list": Case({"all.txt": b"b.npy\n", "b.npy": X}, r"FileList\(path\)",
        lambda _: {"where": ns.FileList("data/all.txt")}, [X], where="data/all.txt"),
    "apple double": Case({"a.npy": X, "._a.npy": b"\0\5\x16\7\0\2\0\0Mac OS X"}, "macOS",
        quoted("exclude"), [X], where=["data/._a.npy", "data/a.npy"]),
    "pickle": Case(pickle.dumps(X), "unpickle it yourself", converted(trusted), [X]),
    **{
        module.__name__: Case(module.compress(NPY), "decompress it", decompress, [X])
        for module in (gzip, bz2, lzma)
    },
    **{
        f"tar {style}": Case(tar(style), "a tar archive", untar, [X])
        for style in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    },
    # Python objects
    "dict": Case(np.array({"x": X, "y": 1}), r"dict.*\.item\(\).*np\.savez\(path, \*\*it\)",
        converted(lambda path: npz(**trusted(path).item()), member="x", pattern="*.npy"), [X]),
    "text objects": Case(objects("a", "bc"), r"np\.array\(it\.tolist\(\)\)",
        converted(lambda path: np.array(trusted(path).tolist())), [["a", "bc"]]),
    "variable strings": Case(np.array(["a", "bc"], "T"), r"np\.array\(it\.tolist\(\)\)",
        converted(lambda path: np.array(trusted(path).tolist())), [["a", "bc"]]),
    "ragged objects": Case(objects(X, X[:1]), "file of its own", one_file_each, [X, X[:1]]),
    "object field": Case(np.array([(1, "a")], "i8,O"), r"astype\(\)",
        converted(lambda path: trusted(path).astype("i8,U1")), [np.array([(1, "a")], "i8,U1")]),
    # Archives
    "which member": Case(NPZ, "one of 'x', 'y'$", {"member": "y"}, [Y], pattern="*.npy"),
    "no such member": Case({"a.npz": NPZ}, "one of 'x', 'y'$", {"member": "x"}, [X], member="z"),
    "no members": Case(npz(), "save it again", saving({"a.npy": npz(x=X)}), [X]),
    "member of an array": Case(X, "drop member=", {"member": None}, [X], member="x", pattern="*"),
    "unlike members": Case({"a.npz": NPZ}, r"replace\(member=", {"member": "y"}, [Y],
        member=["x", "y"]),
    "bzip2 member": Case(zipped({"x": NPY}, zipfile.ZIP_BZIP2), "again with np.savez",
        converted(lambda path: npz(**np.load(io.BytesIO(path.read_bytes())))), [X]),
    "nested archive": Case(zipped({"x": npz(x=X)}), "extract it", unzip, [X]),
    "cut archive": Case(NPZ[:-9], "copy it again", saving({"a.npy": npz(x=X)}), [X]),
    "checksum": Case(npz(x=X).replace(X.tobytes(), bytes(X.nbytes)), "CRC-32.*copy it again",
        saving({"a.npy": npz(x=X)}), [X]),
    "a part of a sparse matrix": Case(npz(**SPARSE), r"'data'.*scipy\.sparse\.load_npz",
        {"member": "data"}, [X], pattern="*.npy"),
    "torch": Case(torch_file, "torch.save.*torch.load", from_torch, [X]),
    "a member of torch's": Case(torch_file, "torch.save.*torch.load", from_torch, [X],
        member="archive/data.pkl", pattern="*.npy"),
    "older torch": Case(partial(torch_file, _use_new_zipfile_serialization=False),
        "torch.save.*torch.load", from_torch, [X]),
    # safetensors
    "cut tensors": Case(tensors({"x": X})[:-1], "copy it again",
        saving({"a.npy": tensors({"x": X})}), [X]),
    "packed tensor": Case(framed_json({"x": entry("F4", [4], 0, 2)}, b"\1\2"), "as uint8",
        saving({"a.npy": tensors({"x": np.uint8([1, 2])})}), [np.uint8([1, 2])]),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_the_remedy_works(name, tmp_path):
    CASES[name].follow(tmp_path)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (archive({"config.json": "{}", "model.weights.h5": "?"}), "keras.saving.load_model"),
        (archive({"x/.zarray": "{}", "x/0.0": "?"}), "Zarr"),
        (archive({"zarr.json": "{}"}), "Zarr"),
        (archive({"[Content_Types].xml": "<", "xl/workbook.xml": "<"}), "Office"),
        (npz(coords=X, data=Y, shape=Y, fill_value=0), r" sparse\.load_npz"),
        (b"\x80\4\x95\xb0" + bytes(7) + b"\x8c\x13joblib.numpy_pickle\x94", "joblib.load"),
        (archive({"x/data.pkl": "?", "x/a.npy": NPY}), "pass member="),
    ],
    ids=["keras", "zarr 2", "zarr 3", "office", "sparse", "joblib", "arrays beside a pickle"],
)
def test_other_libraries_files_are_named(content, says, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"a.npy": content})
    with pytest.raises(ns.Error, match=f"a.npy: .*{says}"):
        samples()
