"""The names, signatures and error types that programs are written against."""

import inspect
import pickle

import pytest

import npystream as ns
from tests.support.processes import python
from tests.support.samples import write

ERRORS = {
    "ClosedError": RuntimeError,
    "DeviceError": RuntimeError,
    "Error": Exception,
    "FormatError": ValueError,
    "InvalidDTypeError": TypeError,
    "LimitError": ValueError,
    "MismatchError": ValueError,
    "UnsupportedDTypeError": TypeError,
}
ARRAY = "data device dtype jax nbytes numpy record_stream shape to_host tolist torch"
LISTED = "dtype paths per_file replace shape"
MEMBERS = {
    "Batch": f"{ARRAY} epoch indices paths regions rows shapes tags valid",
    "Blocks": "",
    "Engine": "aclose close load load_all native save stats take",
    "concat": "",
    "mix": "",
    "split": "",
    "subset": "",
    "Feed": "close put",
    "Writer": "write write_sync",
    "encode": "",
    "save": "",
    "load": "",
    "load_all": "",
    "Raw": "",
    "Box": "",
    "RandomCrop": "",
    "EnumDType": "",
    "FileList": "",
    "Files": LISTED,
    "Remote": "",
    "Rows": LISTED,
    "Reader": "aclose close device epoch errors load_state_dict set_epoch shard state_dict stats",
    "Tensor": ARRAY,
}
SOURCE = (
    "pattern=None, exclude=None, sort=None, format=None, member=None, field=None, region=None, "
    "view=None, dtype=None, ragged='error', shape=None, fill=0"
)
SIGNATURES = {
    "Engine": "(*, device='auto', threads=None, host_memory='1GiB', device_memory='2GiB', "
    "transport='auto', direct=False, mmap=None, max_header='1MiB', max_upload='1GiB')",
    "Feed": "(*, shape, dtype, ragged='error', fill=0, capacity='256MiB', max_wait=0.005)",
    "load": "(item, *, device='auto', format=None, member=None, field=None, region=None, "
    "view=None, dtype=None, shape=None)",
    "save": "(target, data, *, compress=False)",
    "encode": "(data, *, compress=False)",
    "Writer": "(path, *, length=None, engine=None)",
    "load_all": "(item, *, device='auto', members=None, format=None)",
    "Box": "(start, shape)",
    "RandomCrop": "(shape)",
    "Raw": "(dtype, *, shape=(-1,), offset=0, order='C')",
    "Files": f"(where, *, {SOURCE})",
    "Remote": "(url, **store_options)",
    "FileList": "(path, root=None)",
    "Rows": f"(where, *, rows=slice(None, None, None), window=None, stride=None, {SOURCE})",
    "Reader": "(source, *, batch_size=1, device='auto', shuffle=False, seed=0, sampler=None, "
    "shard=None, last=None, on_error='raise', max_errors=100, transform=None, prefetch=None, "
    "engine=None)",
    "Blocks": "(size, window)",
    "concat": "(parts)",
    "mix": "(parts, weights, *, length=None, seed=0)",
    "split": "(sources, fractions, *, seed=0, by='sample')",
    "subset": "(sources, which)",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names_are_these():
    assert sorted(ns.__all__) == sorted([*ERRORS, *MEMBERS, "DataWarning"])
    assert issubclass(ns.DataWarning, UserWarning)
    assert {n for n in public(ns) if not inspect.ismodule(getattr(ns, n))} == set(ns.__all__)
    assert {getattr(ns, name).__module__ for name in ns.__all__} == {"npystream"}


@pytest.mark.parametrize("name", MEMBERS)
def test_the_public_members_are_these_and_are_documented(name):
    kind = getattr(ns, name)
    assert public(kind) == set(MEMBERS[name].split())
    assert kind.__doc__
    assert [member for member in public(kind) if not getattr(kind, member).__doc__] == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_options_and_defaults_are_these(name):
    parameters = inspect.signature(getattr(ns, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


@pytest.mark.parametrize(("name", "builtin"), ERRORS.items())
def test_errors_derive_from_a_builtin_and_pickle(name, builtin):
    kind = getattr(ns, name)
    details = {"role": "output", "found": "a", "expected": "b"} if builtin is TypeError else {}
    error = pickle.loads(pickle.dumps(kind("what went wrong", path="x.npy", **details)))
    assert type(error) is kind
    assert isinstance(error, ns.Error)
    assert isinstance(error, builtin)
    assert (error.path, str(error)) == ("x.npy", "x.npy: what went wrong")
    assert {key: getattr(error, key) for key in details} == details


def test_importing_starts_no_thread_and_the_cpu_needs_no_framework(tmp_path):
    code = """
        import sys, threading, npystream as ns
        heavy = {"cupy", "torch", "jax", "kvikio", "trio", "typer"}
        print(threading.active_count(), sorted(heavy & sys.modules.keys()))
        (batch,) = ns.Reader(sys.argv[1], device="cpu")
        print(batch.data.shape, sorted(heavy & sys.modules.keys()))
    """
    assert python(code, write(tmp_path / "a.npy")).splitlines() == ["1 []", "(1, 3, 4) []"]
