"""Every refusal has the right class, names the file and the type, and says what to do.

A row's action is given a :class:`Scene`. If it reads a file, the error must name that file.
"""

import enum
import gzip
import json
import pickle
import re
import struct
import sys
import zipfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import npystream as ns
from tests.support.builders import framed, header, zipped
from tests.support.paths import ROOT

Format, Mismatch, Limit = ns.FormatError, ns.MismatchError, ns.LimitError
Invalid, Unsupported = ns.InvalidDTypeError, ns.UnsupportedDTypeError
BUILTINS = {
    Format: ValueError,
    Mismatch: ValueError,
    Limit: ValueError,
    Invalid: TypeError,
    Unsupported: TypeError,
    ns.DeviceError: RuntimeError,
    ns.ClosedError: RuntimeError,
}

Phase = enum.Enum("Phase", {"SOLID": 1, "GAS": 2})
Other = enum.Enum("Other", {"ONE": 1})
Wide = enum.Enum("Wide", {"LOW": 1, "HIGH": 300})
Colour = enum.Enum("Colour", {"RED": "red"})
Huge = enum.Enum("Huge", {"BIG": 2**64})
Empty = enum.Enum("Empty", {})
Mode = enum.Flag("Mode", ["READ"])

ARRAY = header("f4", (64,)) + bytes(range(256))


@dataclass
class Scene:
    folder: Path
    patch: pytest.MonkeyPatch
    path: str | None = None

    def read(self, *contents, engine=None, **options):
        """Write each array or bytes to a file, and read them all. The last is the bad one."""
        paths = [self.folder / f"{i}.dat" for i in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            with path.open("wb") as file:
                file.write(content) if isinstance(content, bytes) else np.save(file, content)
        self.path = str(paths[-1])
        with ns.Engine(device="cpu", **engine or {}) as running:
            return list(ns.Reader(ns.Files(paths, **options), engine=running))

    def search(self, name):
        self.path = str(self.folder / name)
        list(ns.Reader(self.path, device="cpu"))


def read(*contents, **options):
    return lambda scene: scene.read(*contents, **options)


def call(function, *args, **options):
    return lambda _scene: function(*args, **options)


def files(**options):
    return call(ns.Files, "unread", **options)


def tensor(data, **options):
    return call(ns.Tensor, data, device="cpu", **options)


def export(dtype, how):
    return lambda _scene: how(ns.Tensor(np.zeros(2, dtype), device="cpu"))


def torch():
    return pytest.importorskip("torch")


def to_jax(tensor):
    pytest.importorskip("jax")
    return tensor.jax()


def without(module, action):
    def act(scene):
        scene.patch.setitem(sys.modules, module, None)
        action(scene)

    return act


def archived(method=zipfile.ZIP_STORED, **members):
    return zipped(members, method)


def spelt(descr="'<f4'", order="False", shape="()", *, text=None):
    text = text or f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}"
    return framed(text + "\n") + bytes(8)


STORED, DEFLATED = archived(x=ARRAY), archived(zipfile.ZIP_DEFLATED, x=ARRAY + bytes(99))
LOCAL, ENTRY, END = b"PK\3\4", b"PK\1\2", b"PK\5\6"


def altered(archive, record, offset, value, code="<I"):
    data = bytearray(archive)
    struct.pack_into(code, data, archive.rindex(record) + offset, value)
    return read(bytes(data), member="x")


def closed_engine(scene):
    with ns.Engine(device="cpu") as engine:
        pass
    list(ns.Reader(scene.folder, engine=engine))


def closed_reader(scene):
    np.save(scene.folder / "a.npy", 0)
    with ns.Reader(scene.folder, device="cpu") as reader:
        pass
    list(reader)


def overwritten_enum(_scene):
    phases = ns.Tensor([Phase.GAS], device="cpu")
    phases.data[0] = 9
    phases.tolist()


def row(name, action, kind, cause, remedy, types=None):
    """``types`` is the role, ``found``, and a part of ``expected``."""
    return pytest.param(action, kind, cause, remedy, types, id=name)


F4, C8, RECORD = np.zeros(3, "f4"), np.zeros(3, "c8"), np.zeros(3, [("a", "i2"), ("b", "S2")])
RECORD_NAME = "record {a: int16, b: byte strings of 2 bytes}"
LFS = b"version https://git-lfs.github.com/spec/v1\n"
WAIT, AGAIN, RESAVE = "wait for its writer", "copy the file again", "save it again with np.savez"
FIXED, ENUMS, ANY = "fixed-size type", "Enum class whose values are integers", "a NumPy dtype"

# fmt: off
REFUSALS = [
    # Not an array
    row("empty file", read(b""), Format, "is empty: found 0 bytes, expected an array", WAIT),
    row("lfs pointer", read(LFS), Format, "Git LFS pointer", "git lfs pull"),
    row("html", read(b"<!DOCTYPE html>"), Format, "HTML", "download it again"),
    row("pickle", read(pickle.dumps(F4)), Format, "Python pickle", "unpickle it yourself"),
    row("hdf5", read(b"\x89HDF\r\n\x1a\n" + bytes(9)), Format, "HDF5", "h5py"),
    row("gzip", read(gzip.compress(ARRAY)), Format, "gzip", "gunzip"),
    row("zeros", read(bytes(300)), Format, "half-written", WAIT),
    row("unknown", read(bytes(range(1, 99))), Format, r"starts with b'\x01", "np.save"),
    row("other formats", read(b"a,b\n"), Format, "or the start of another supported", "loadtxt"),
    # Damaged .npy
    row("half a header", read(ARRAY[:40] + bytes(300)), Format, "half-written", WAIT),
    row("cut header", read(ARRAY[:50]), Format, "128 bytes, found 50", WAIT),
    row("cut data", read(ARRAY, ARRAY[:-1]), Format, "float32 of shape (64,)), found 383", WAIT),
    row("version", read(ARRAY[:6] + b"\x09" + ARRAY[7:]), Format, "version 9.0", "np.save"),
    row("syntax", read(spelt(text="{'descr': f(1)}")), Format, "damaged .npy header", AGAIN),
    row("keys", read(spelt(text="{}")), Format, "expected a dict with the keys", AGAIN),
    row("encoding", read(b"\x93NUMPY\3\0\2\0\0\0\xff\n"), Format, "not UTF-8", AGAIN),
    row("shape", read(spelt(shape="(-1,)")), Format, "found the shape (-1,)", AGAIN),
    row("order", read(spelt(order="1")), Format, "expected True or False", AGAIN),
    row("descr", read(spelt("'<f3'")), Format, "found '<f3'", AGAIN),
    row("descr with axes", read(spelt("('<f4', (2,))")), Format, "has the shape (2,)", AGAIN),
    row("overflow", read(spelt(shape=(2**62, 4))), Format, "overflows", AGAIN),
    # Limits
    row("header size", read(ARRAY, engine={"max_header": 64}), Limit, "128 bytes", "max_header="),
    row("dimensions", read(spelt(shape=(1,) * 64)), Limit, "64 dimensions", "reshape"),
    row("dimensions of a view", read(spelt(shape=(1,) * 63), view="(4,)u1"), Limit,
        "64 dimensions", "reshape"),
    row("brackets", read(spelt("[" * 300 + "]" * 300)), Limit, "200 brackets", "flatter type"),
    row("nesting", read(spelt("[('a', " * 40 + "'<f4'" + ")]" * 40)), Limit, "nesting", "simpler"),
    row("item size", read(spelt(f"'|S{2**31}'")), Limit, "items of 2147483648 bytes", "simpler"),
    # Archives
    row("cut archive", read(STORED[:-9]), Format, "truncated or half-written archive", WAIT),
    row("no members", read(archived()), Mismatch, "no members", "save it again"),
    row("which member", read(archived(x=ARRAY, y=ARRAY)), Mismatch, "2 members", "one of 'x', 'y'"),
    row("no such member", read(STORED, member="y"), Mismatch, "no member 'y'", "one of 'x'"),
    row("member of npy", read(STORED, ARRAY, member="x"), Mismatch, "plain .npy", "drop member="),
    row("member is text", read(archived(x=b"a,b\n")), Format, "member 'x': not an .npy", "loadtxt"),
    row("member is cut", read(archived(x=ARRAY[:-1])), Format, "member 'x': truncated", "copy it"),
    row("bzip2", read(archived(zipfile.ZIP_BZIP2, x=ARRAY)), Format, "with bzip2", "np.savez"),
    row("encrypted", altered(STORED, ENTRY, 8, 1, "<H"), Format, "encrypted", "extract it"),
    row("directory place", altered(STORED, END, 16, 5), Format, "declares a directory", RESAVE),
    row("directory entry", altered(STORED, ENTRY, 0, 0), Format, "expected an entry", RESAVE),
    row("directory cut", altered(STORED, ENTRY, 28, 99, "<H"), Format, "within an entry", RESAVE),
    row("local header", altered(STORED, ENTRY, 42, 0x7FFFFFFF), Format, "would end at", RESAVE),
    row("local name", altered(STORED, LOCAL, 30, 65, "B"), Format, "different names", RESAVE),
    row("stored size", altered(STORED, ENTRY, 24, 999), Format, "but stores 384", RESAVE),
    row("stored crc", altered(STORED, ENTRY, 16, 0), Format, "CRC-32", RESAVE),
    row("deflated crc", altered(DEFLATED, ENTRY, 16, 0), Format, "CRC-32", RESAVE),
    row("bad stream", altered(DEFLATED, LOCAL, 35, 7, "B"), Format, "cannot be inflated", RESAVE),
    row("inflates long", altered(DEFLATED, ENTRY, 24, 400), Format, "past its declared", RESAVE),
    row("inflates short", altered(DEFLATED, ENTRY, 24, 999), Format, "483 bytes", RESAVE),
    row("impossible size", altered(DEFLATED, ENTRY, 24, 2**31), Format, "can inflate to", RESAVE),
    # Samples and values
    row("odd shape", read(F4, F4[:2]), Mismatch, "holds float32 of shape (2,)", "leave it out"),
    row("odd type", read(F4, C8), Mismatch, "holds complex64 of shape (3,)", "pass dtype="),
    row("odd shape under dtype", read(np.uint8([1]), np.uint8([1, 2]), dtype="f4"), Mismatch,
        "holds uint8 of shape (2,)", "leave it out"),
    row("no such field of many", read(np.zeros(1, ",".join(["c16"] * 30)), field="c"), Mismatch,
        "no field 'c'", "'f12'"),
    row("no such field", read(RECORD, field="c"), Mismatch, "no field 'c'", "one of"),
    row("too large", read(np.int16(300), dtype="u1"), Mismatch,
        "input value 300 (int16) does not fit the output type uint8", "choose a dtype"),
    row("fraction", read(F4, F4 + 0.5, dtype=int), Mismatch,
        "input value 0.5 (float32) does not fit the output type int64", "choose a dtype"),
    row("float overflow", read(F4 + 1e6, dtype="f2"), Mismatch, "type float16", "choose a dtype"),
    row("long string", read(np.array("abc"), dtype="U2"), Mismatch, "'abc'", "give a width"),
    row("outside the enum", read(np.uint8(9), dtype=Phase), Mismatch,
        "input value 9 (uint8) does not fit the output type enum Phase", "add it to the enum"),
    row("outside the enum's storage", read(np.uint8(1), np.int16(300), dtype=Wide), Mismatch,
        "input value 300 (int16)", "EnumDType("),
    row("overwritten enum", overwritten_enum, Mismatch, "9 is not a", ".numpy().tolist()"),
    # Types in files
    row("objects", read(np.array([None])), Unsupported, "input type is object", "tolist()",
        ("input", "object", FIXED)),
    row("field of numbers", read(F4.astype(">f4"), field="a"), Invalid, "needs a record",
        "leave field out", ("input", "big-endian float32", "a record")),
    row("view size", read(F4, view="c8"), Invalid, "input, float32", "use dtype=",
        ("output", "complex64", "divides 12 bytes")),
    row("complex to real", read(F4, C8, dtype="f4"), Invalid, "input type complex64",
        "keep a complex dtype", ("output", "float32", "complex64")),
    row("void to float", read(np.zeros(2, "V2"), dtype="f4"), Invalid,
        "input type void of 2 bytes", 'view="bfloat16"', ("output", "float32", "void")),
    row("void byte to float", read(np.zeros(2, "V1"), dtype="f4"), Invalid,
        "input type void of 1 byte", 'view="float8', ("output", "float32", "void")),
    row("record to float", read(RECORD, dtype="f4"), Invalid, f"input type {RECORD_NAME}",
        "field=", ("output", "float32", "record")),
    row("record to record", read(RECORD, dtype=[("c", "i2")]), Invalid, "different names",
        "field=", ("output", "record {c: int16}", "record")),
    row("float to enum", read(F4, dtype=Phase), Invalid, "input type float32", "as integers",
        ("output", "enum Phase (int32)", "float32")),
    row("float to time", read(F4, dtype="M8[s]"), Invalid, "different kinds", "the same kind",
        ("output", "datetime64[s]", "float32")),
    row("no unit", read(np.arange(2), dtype="M8"), Invalid, "no unit", "datetime64[s]",
        ("output", "datetime64", "int64")),
    # Types asked for
    row("not a type", files(dtype="flaot32"), Invalid, "is not a type", "pass a NumPy dtype",
        ("output", "'flaot32'", ANY)),
    row("a class", files(view=Path), Invalid, "output view, is not a type", "pass a NumPy dtype",
        ("output", "class Path", ANY)),
    row("object", files(dtype=object), Unsupported, "valid type", "use a fixed-size",
        ("output", "object", FIXED)),
    row("variable strings", files(dtype="T"), Unsupported, "valid type", "use a fixed-size",
        ("output", "variable-width strings (StringDType)", FIXED)),
    row("no ml_dtypes", without("ml_dtypes", files(view="bfloat16")), Unsupported, "valid type",
        "pip install ml_dtypes", ("output", "bfloat16", FIXED)),
    row("enum view", files(view=Phase), Invalid, "makes no sense", "dtype=",
        ("output", "enum Phase (int32)", FIXED)),
    row("unsized view", files(view="S"), Invalid, "no size", '"S8"',
        ("output", "byte strings of 0 bytes", FIXED)),
    row("dtype with axes", files(dtype="(2,)f4"), Invalid, "cannot add axes", "view=",
        ("output", "float32 of shape (2,)", FIXED)),
    *(
        row(f"enum {kind.__name__}", files(dtype=kind), Unsupported, why, "plain integer type",
            ("output", f"enum {kind.__name__}", ENUMS))
        for kind, why in {Mode: "Flag", Colour: "'red'", Empty: "no members", Huge: "64"}.items()
    ),
    row("no enum", call(ns.EnumDType, "int32"), Invalid, "not an Enum class", "pass an Enum",
        ("output", "'int32'", ENUMS)),
    row("a type, but no enum", call(ns.EnumDType, np.dtype(">f4")), Invalid, "not an Enum class",
        "pass an Enum", ("output", "big-endian float32", ENUMS)),
    row("enum storage", call(ns.EnumDType, Phase, "f4"), Invalid, "stored as", 'storage="int32"',
        ("output", "float32", "integer")),
    # Constructors
    row("no values", tensor([]), Invalid, "no input type is set", "pass dtype=",
        ("input", None, "a dtype")),
    row("none", tensor([None]), Invalid, "holds None", 'float("nan")', ("input", None, "numbers")),
    row("dict", tensor({1: 2}), Unsupported, "not supported", "convert the input",
        ("input", "dict", "numbers")),
    row("object array", tensor(np.array([None])), Unsupported, "not supported", "convert the input",
        ("input", "object", "numbers")),
    row("two kinds", tensor([1, b"ab"]), Invalid, "no common type", "use one kind",
        ("input", "int64 and byte strings of 2 bytes", "one kind")),
    row("enum and int", tensor([Phase.GAS, 1]), Invalid, "no common type", "pass dtype=",
        ("input", "enum Phase (int32) and int64", "one kind")),
    row("two enums", tensor([Other.ONE], dtype=Phase), Invalid, "enum Phase is expected",
        "use one enum", ("input", "enum Other", "enum Phase")),
    row("flag members", tensor([Mode.READ]), Unsupported, "Flag", "plain integer type",
        ("input", "enum Mode", ENUMS)),
    row("complex value", tensor([1j], dtype=float), Invalid, "input type complex128",
        "keep a complex dtype", ("output", "float64", "complex128")),
    row("quantized", lambda _scene: ns.Tensor([1], dtype=torch().qint8), Unsupported,
        "valid type", "use a fixed-size", ("output", "torch.qint8", FIXED)),
    row("sparse", lambda _scene: ns.Tensor(torch().eye(2).to_sparse()), Unsupported,
        "DLPack", "a dense", ("input", "torch.float32", "dense")),
    row("huge int", tensor(2**70), Mismatch, f"{2**70} (Python int)", "choose a dtype"),
    row("lost digits", tensor([2**53 + 1, 0.5]), Mismatch, "lose digits", 'dtype="float64"'),
    row("masked", tensor(np.ma.array([1], mask=[1])), Mismatch, "masked values", "filled()"),
    row("ragged tensor", tensor([[1], []]), Mismatch, "item 1 has (0,)", "of a Batch"),
    row("deep list", tensor(json.loads("[" * 70 + "]" * 70)), Mismatch, "over 64", "flatten"),
    row("ragged data", lambda _scene: ns.Batch([[1], [1, 2]]).data, Mismatch, "1 has (2,)",
        "batch[i]"),
    row("sample types", call(ns.Batch, [F4, C8]), Mismatch, "float32 and complex64", "pass dtype="),
    row("sample axes", call(ns.Batch, [[1], 1]), Mismatch, "equally many axes", "reshape"),
    row("no sample axis", call(ns.Batch, np.array(1)), Mismatch, "no axis", "in a list"),
    row("no samples", call(ns.Batch, 1), TypeError, "not int", "in a list"),
    # Hand-off
    row("time to torch", export("M8[s]", ns.Tensor.torch), Unsupported, "PyTorch cannot take",
        "int64", ("input", "datetime64[s]", "complex64")),
    row("record to dlpack", export(RECORD.dtype, np.from_dlpack), Unsupported, "DLPack cannot",
        "field='a'", ("input", RECORD_NAME, "complex64")),
    row("string to jax", export("U2", to_jax), Unsupported, "JAX cannot take", "view=",
        ("input", "unicode strings of 2 characters", "complex64")),
    row("64 bits to jax", export("f8", to_jax), Unsupported, "narrow", "jax_enable_x64",
        ("input", "float64", "float32")),
    row("no torch", without("torch", export("f4", ns.Tensor.torch)), ModuleNotFoundError,
        "needs PyTorch", "pip install torch"),
    row("cpu stream", export("f4", lambda data: data.__dlpack__(stream=5)), ValueError, "not 5",
        "must be None"),
    row("dlpack device", export("f4", lambda data: data.__dlpack__(dl_device=(2, 0))), BufferError,
        "data on cpu", "device="),
    row("index", lambda _scene: ns.Batch([[1]], device="cpu")[1], IndexError, "index 1",
        "batch of 1"),
    # Devices, lifetimes, options and paths
    row("no such gpu", call(ns.Tensor, [1], device="cuda:99"), ns.DeviceError, "GPU",
        "CUDA_VISIBLE_DEVICES" if find_spec("cupy") else 'device="cpu"'),
    row("closed engine", closed_engine, ns.ClosedError, "engine is closed", "new Engine"),
    row("closed reader", closed_reader, ns.ClosedError, "reader is closed", "new Reader"),
    row("device", call(ns.Engine, device="gpu"), ValueError, "not 'gpu'", '"cuda:N"'),
    row("size", call(ns.Engine, host_memory="lots"), ValueError, "not 'lots'", "512MiB"),
    row("batch size", call(ns.Reader, "a", batch_size=0, device="cpu"), ValueError, "not 0",
        "at least 1"),
    row("batch type", call(ns.Reader, "a", batch_size=1.5, device="cpu"), TypeError, "not 1.5",
        "an integer"),
    row("engine", call(ns.Reader, "a", engine="cpu"), TypeError, "not 'cpu'", "npystream.Engine"),
    row("member", files(member=0), TypeError, "not 0", "must be a name"),
    row("pattern", files(pattern=3), TypeError, "not 3", "'*.npy'"),
    row("where", call(ns.Files, 3), TypeError, "not 3", "a sequence of paths"),
    row("no paths", call(ns.Files, []), ValueError, "is empty", "at least one path"),
    row("empty path", call(ns.Files, ""), ValueError, "empty path", "write '.'"),
    row("pattern for a list", call(ns.Files, ["a"], pattern="*"), ValueError, "a sequence",
        "leave pattern out"),
    row("no such file", lambda scene: scene.search("a.npy"), FileNotFoundError, "No such",
        "check the path"),
]
# fmt: on


def refusal(action, kind, scene):
    with pytest.raises(kind) as caught:
        action(scene)
    assert type(caught.value) is kind
    return caught.value


@pytest.fixture
def scene(tmp_path, monkeypatch):
    return Scene(tmp_path, monkeypatch)


@pytest.mark.parametrize(("action", "kind", "cause", "remedy", "types"), REFUSALS)
def test_a_refusal_explains_itself(scene, action, kind, cause, remedy, types):
    error = refusal(action, kind, scene)
    message = str(error).replace(str(scene.folder), "")
    assert cause in message
    assert remedy in message
    assert not re.search(r"dtype\(|<class |<enum | at 0x|npystream\.\w+\._", message)

    if kind in BUILTINS:
        assert isinstance(error, ns.Error)
        assert isinstance(error, BUILTINS[kind])
        assert error.path == scene.path
        assert scene.path is None or str(error).startswith(f"{scene.path}: ")
    elif isinstance(error, OSError):
        assert error.filename == scene.path
        assert scene.path in str(error)

    assert (types is not None) == (kind in (Invalid, Unsupported))
    if types:
        role, found, expected = types
        assert (error.role, error.found) == (role, found)
        assert found is None or found in message
        assert expected in error.expected

    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


def test_no_type_not_a_type_and_unsupported_read_differently(scene):
    errors = {
        r"no \w* ?type is set": refusal(tensor([]), Invalid, scene),
        r"is not a type": refusal(tensor([1], dtype="flaot32"), Invalid, scene),
        r"is a valid type but": refusal(tensor([1], dtype=object), Unsupported, scene),
    }
    for phrase in errors:
        assert [key for key, error in errors.items() if re.search(phrase, str(error))] == [phrase]
    assert [error.found for error in errors.values()] == [None, "'flaot32'", "object"]


def test_the_manual_lists_every_error_class():
    manual = (ROOT / "docs" / "errors.md").read_text()
    exported = {getattr(ns, name) for name in ns.__all__ if name.endswith("Error")}
    assert exported == {ns.Error, *BUILTINS}
    for kind, builtin in BUILTINS.items():
        assert f"| `{kind.__name__}` | `{builtin.__name__}` |" in manual
