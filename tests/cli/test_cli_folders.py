"""Both commands on folders as people have them: remedies are followed, and code is run."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import npystream as ns
from npystream.cli import _diagnosis, _workload
from npystream.cli._advice import advise
from npystream.cli._messages import BENCH_FLAGS, INSPECT_FLAGS, with_flags
from tests.cli import folders
from tests.cli.commands import remote, result_of, write
from tests.support.object_server import serve
from tests.support.paths import ROOT
from tests.support.samples import noise

server = pytest.fixture(serve, name="server")
FOLDERS = {
    "ptychography": folders.ptychography,
    "nnunet": folders.nnunet,
    "nnunet packed": partial(folders.nnunet, packed=True, unpacked=False),
    "nnunet both": partial(folders.nnunet, packed=True),
    "mri npz": folders.mri_npz,
    "mri h5": folders.mri_h5,
}
MEMBERS = ["kspace", "reconstruction_rss", "mask"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def remedies(error):
    """Return each flag and value that an error advises."""
    found = re.findall(r"(--[a-z]+) ('[^']*'|pad|keep|float\d+|complex\d+)", error)
    if listed := re.search(r"--member with one of (.*)", error):
        names = re.findall(r"'[^']*'", listed[1])
        found += [("--member", name) for name in names if "header" not in name]
    return [(flag, value.strip("'")) for flag, value in found]


def pasted(out):
    """Run the code that ends a report, and return the files that each of its sources reads."""
    exec(out[out.index("from npystream import") :], names := {})
    read = {}
    for title in filter(re.compile(r"source(_\d+)?").fullmatch, list(names)):
        sources = names[title] if isinstance(names[title], dict) else {None: names[title]}
        with ns.Reader(sources, batch_size=3, device="cpu") as reader:
            for batch in reader:
                for key in sources:
                    read.setdefault((title, key), []).extend(batch[key].paths)
    return read


def save(names, dtype="f4", shape=(2,)):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.ones(shape, dtype))
    return names


@pytest.mark.parametrize("name", FOLDERS)
def test_every_remedy_of_bench_leads_to_a_verified_run(bench, tmp_path, name):
    folder, known = FOLDERS[name](tmp_path / "data"), bench("--help")[1]

    def follow(*flags):
        status, out, err = bench(folder, "--json", *flags)
        if status == 0:
            assert json.loads(out)["verified_samples"] in (4, 8)
            return
        assert "=" not in err
        assert all(f"  {flag} " in known for flag in re.findall(r"--[a-z-]+", err))
        assert remedies(err), err
        assert len(flags) < 8, err
        for remedy in remedies(err):
            follow(*flags, *remedy)

    follow()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("ptychography", ["diffraction", "psi"]),
        ("nnunet", ["data", "case_seg"]),
        ("nnunet packed", ["data", "seg"]),
        ("nnunet both", ["data", "case_seg", "data", "seg"]),
        ("mri npz", MEMBERS),
        ("mri h5", MEMBERS),
    ],
)
def test_what_inspect_ends_with_runs(inspect, bench, tmp_path, name, keys):
    status, out, err = inspect(folder := FOLDERS[name](tmp_path / "my data"))
    if not out:
        status, out, err = inspect(folder, *remedies(err)[0])
    assert status == (name == "mri h5")  # its header is a string of any length
    read = pasted(out)
    assert [key for _, key in read] == keys
    assert {len(set(paths)) for paths in read.values()} == {4}
    for command in re.findall(r"# To time it: npystream bench (.*)", out):
        assert result_of(bench(*shlex.split(command), "--json"))["verified_samples"] == 4


def test_inspect_groups_by_kind_of_name(inspect, tmp_path):
    folder = folders.nnunet(tmp_path / "data", packed=True)
    kinds = result_of(inspect(folder, "--json"))["kinds"]
    assert [(k["pattern"], k["exclude"], k["files"]) for k in kinds] == [
        ("*.npy", ["case_*_seg.npy"], 4),
        ("case_*_seg.npy", [], 4),
        ("*.npz", [], 4),
    ]
    assert {shape["dtype"] for shape in kinds[1]["shapes"]} == {"int8"}
    assert "case_*_seg.npy: 4 files" in inspect(folder)[1]
    assert (
        result_of(inspect(folder, "--exclude=*_seg.npy", "--exclude=*.npz", "--json"))["files"] == 4
    )


@pytest.mark.parametrize(
    ("first", "second", "dtype", "sources"),
    [
        ("d/{}/input.npy", "d/{}/target.npy", "f4", 2),
        ("d/{}.npy", "d/{}_mask.npy", "f4", 2),
        ("d/img_{}.npy", "d/mask_{}.npy", "u1", 2),
        ("d/images/{}.npy", "d/labels/{}.npy", "u1", 2),
        ("d/cat_{}.npy", "d/dog_{}.npy", "f4", 1),
    ],
)
def test_kinds_are_paired_by_their_names(inspect, first, second, dtype, sources):
    names = [save([first.format(k) for k in range(3)])]
    names += [save([second.format(k) for k in range(3)], dtype)]
    read = pasted(inspect("d")[1])
    assert {title for title, _ in read} == {"source"}
    assert sorted(read.values()) == (sorted(names) if sources == 2 else [names[0] + names[1]])


def test_a_kind_that_lacks_a_partner_gets_a_source_of_its_own(inspect, tmp_path):
    (folders.ptychography(tmp_path / "d") / "scan_2" / "psi.npy").unlink()
    read = pasted(inspect("d")[1])
    assert {key: len(paths) for key, paths in read.items()} == {
        ("source", None): 4,
        ("source_2", None): 3,
    }


def test_the_source_leaves_out_what_cannot_join_and_casts_the_rest(inspect, tmp_path):
    good = save([f"d/{k}.npy" for k in range(4)]) + save(["d/4.npy"], "f8", (3,))
    save(["d/sub/0.npy"], "f4", (2, 2))
    (tmp_path / "d" / "[5].npy").touch()
    status, out, _ = inspect("d")
    assert (status, pasted(out)) == (1, {("source", None): good})
    assert "leaves out 2 files" in out
    assert 'dtype="float64", ragged="pad"' in out


@pytest.mark.parametrize(
    ("paths", "spelled"),
    [
        (["a", "b"], "concat("),
        (["a", "a/0.npy", "empty"], 'Files("a")'),
        ([f"a/{k}.npy" for k in range(5)], 'Files("a/*.npy")'),
        ([f"a/{k}.npy" for k in range(4)], 'Files(["a/0.npy", '),
    ],
)
def test_inspect_takes_several_paths(inspect, tmp_path, paths, spelled):
    names = save([f"{folder}/{k}.npy" for folder in "abc" for k in range(5)])
    (tmp_path / "empty").mkdir()
    wanted = [name for name in names if name in paths or name[0] in paths]
    result = result_of(inspect(*paths, "--json"))
    assert (result["files"], spelled in result["source"]) == (len(wanted), True)
    assert pasted(result["source"]) == {("source", None): wanted}
    assert [odd["path"] for odd in result["odd"]] == ["empty"] * ("empty" in paths)


def test_a_folder_without_a_match_among_several_gets_a_remedy(inspect, tmp_path):
    folders.mri_h5(tmp_path / "mri")
    (odd,) = result_of(inspect(*save(["a.npy"]), "mri", "--json"))["odd"]
    assert remedies(odd["message"]) == [("--pattern", "*.h5")]


def test_the_key_odd_compares_across_kinds_and_the_report_within_them(inspect):
    save([f"d/image_{k}.npy" for k in range(12)])
    masks = save([f"d/mask_{k}.npy" for k in range(5)], "u1") + save(["d/mask_5.npy"], "u1", (3,))
    result = result_of(inspect("d", "--json"))
    assert [odd["path"] for odd in result["odd"]] == masks
    assert [[odd["path"] for odd in kind["odd"]] for kind in result["kinds"]] == [[], masks[5:]]
    assert "Odd (1)\n  d/mask_5.npy: shape (3,)" in inspect("d")[1]


@pytest.mark.parametrize(
    ("names", "advised"),
    [("a.pkl b.pkl c.NPZ", "*.NPZ"), ("a.pkl b.pkl c.bin", "*.bin"), ("a.bin b.bin c.h5", "*.h5")],
)
def test_a_suffix_of_arrays_is_advised_over_commoner_ones(bench, tmp_path, names, advised):
    (folder := tmp_path / "d").mkdir()
    for name in [*names.split(), *(f"{k}.x{k % 5}" for k in range(10))]:
        (folder / name).touch()
    with pytest.raises(FileNotFoundError, match=re.escape(f"pass pattern={advised!r}")):
        ns.Reader(ns.Files(folder), batch_size=1, device="cpu").__enter__()
    assert remedies(bench(folder)[2]) == [("--pattern", advised)]


def test_raw_files_get_advice_that_fits_them(bench, monkeypatch):
    for k in (1, 2):
        Path(f"{k}.bin").write_bytes(bytes(16 * k))
    assert "as in --raw uint16" in bench("*.bin")[2]
    monkeypatch.setattr(_diagnosis, "advise", lambda _, run: advise("parse", run))
    result = result_of(bench("*.bin", "--raw=uint16", "--ragged=keep", "--json"))
    assert result["bottleneck"]["advice"] == "fewer and larger files"


def test_members_with_awkward_names_become_variables(inspect):
    np.savez("a.npz", **{name: np.ones(2) for name in ("class", "1", "source", "a-b", "a b", '"')})
    assert len(pasted(inspect("a.npz")[1])) == 6


def test_the_source_describes_raw_files_and_stores(inspect, tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(16))
    out = inspect("a.bin", "--raw=>u2:offset=4:shape=-1,3")[1]
    assert pasted(out) == {("source", None): ["a.bin"]}
    stores = sorted(write(tmp_path / "data", "v3", 5).parent.iterdir())
    for some in (stores, stores[:2], stores[:1]):
        assert pasted(inspect(*some)[1])["source", "g/x"] == list(map(str, some))


def test_printed_code_holds_no_secret(inspect, bench, tmp_path, server):
    where = remote(server, folders.ptychography(tmp_path / "data"))
    secret = "--store-option=secret_access_key=hush"
    for _, out, err in (
        inspect(*where, secret),
        bench(*where, secret, "--pattern=psi.npy", "--json"),
    ):
        assert ("Remote(" in out, "hush" in out + err) == (True, False)
    assert "not shown: " in inspect(*where, secret)[1]


@pytest.mark.parametrize("make", [folders.mri_npz, folders.mri_h5])
@pytest.mark.parametrize("ragged", ["pad", "keep"])
@pytest.mark.parametrize(
    ("flags", "samples", "shape"),
    [
        ((), 4, [None, 2, 8, None]),
        (("--rows",), 18, [2, 8, None]),
        (("--window=4", "--stride=1", "--cast=complex128"), 6, [4, 2, 8, None]),
    ],
)
def test_ragged_samples_are_verified(bench, tmp_path, device, make, ragged, flags, samples, shape):
    where = make(tmp_path / "data") / "*", "--member=kspace", f"--ragged={ragged}"
    result = result_of(bench(*where, *flags, "--batch-size=3", f"--device={device}", "--json"))
    assert (result["verified_samples"], result["sample_shape"]) == (samples, shape)
    exec(f"from npystream import *; source = {result['source']}", names := {})
    with ns.Reader(names["source"], batch_size=1, device="cpu") as reader:
        assert result["data_bytes"] == sum(batch.nbytes for batch in reader)


@pytest.mark.parametrize("layout", ["contiguous", "compressed", "v3"])
def test_windows_of_chunks_are_cast_and_tuned(bench, tmp_path, layout):
    glob = write(tmp_path / "data", layout)
    status, out, err = bench(glob, "--member=y", "--window=2", "--cast=float32", "--tune")
    assert (status, "Verified: 4 samples" in out) == (0, True), err
    exec(out[out.index("from npystream import") :], names := {})
    with names["engine"], names["reader"] as reader:
        assert [(batch.shape, batch.dtype) for batch in reader] == [((4, 2), np.float32)]


@pytest.mark.parametrize(
    ("stored", "cast"),
    [
        (np.ones(4, "i2,i2"), "complex64"),
        (np.ones(4, [("a", "i2"), ("b", "f4")]), "[('a', 'i8'), ('b', 'f8')]"),
        (np.array([b"ab", b"c"]), "U"),
        (noise(">f2", (999,)), "float32"),
        (np.array([1.5, np.nan, 1e-3]), "bfloat16"),
    ],
)
def test_the_peer_casts_as_the_library_does(bench, stored, cast):
    np.save("a.npy", stored)
    assert result_of(bench("a.npy", "--cast", cast, "--json"))["verified_samples"] == 1


@pytest.mark.parametrize("flags", [("--ragged=pad",), ("--ragged=keep", "--cast=float64")])
def test_a_difference_in_a_ragged_sample_fails_the_run(bench, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(_workload, "numpy_load", lambda path, *_, **__: np.load(path) + 1)
    status, _, err = bench(folders.nnunet(tmp_path / "data"), "--exclude=*_seg.npy", *flags)
    assert (status, "the streamed sample differs" in err) == (1, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--cast=uint8",), "choose a --cast type that holds it"),
        (("--exclude=*", "--exclude=b"), "--exclude '*' --exclude 'b' leaves out all"),
        (("--pattern=*.npy",), "leave --pattern out"),
        (("--transport=pinned",), "leave --transport out"),
        (("--exclude=../x",), "--exclude must match"),
    ],
)
def test_errors_name_flags(bench, flags, words):
    np.save("a.npy", np.array([0.5]))
    status, _, err = bench("a.npy", *flags)
    assert (status, words in err) == (1, True), err


def test_an_option_without_a_flag_is_said_to_have_none():
    assert with_flags('pass view="u1"', BENCH_FLAGS).endswith("only in Python, with no flag)")
    assert "--member" not in with_flags("name it with member=, or not", INSPECT_FLAGS)
    assert with_flags("pass allow_http=True", BENCH_FLAGS) == "pass --store-option allow_http=true"


def test_no_word_is_broken_in_80_columns(bench, inspect, tmp_path, monkeypatch):
    folders.ptychography(tmp_path / "scans")
    folders.mri_h5(tmp_path / "mri")
    runs = [
        partial(bench, "scans"),
        partial(bench, "--store-option=a=b", "--no-such-option-as-this-one-with-a-long-name"),
        partial(inspect, "scans"),
        partial(inspect, "mri/*"),
    ]
    for run in runs:
        monkeypatch.delenv("FORCE_COLOR", raising=False)
        whole = "".join(run()[1:]).partition("from npystream")[0]
        for variable, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
            monkeypatch.setenv(variable, value)
        shown = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", "\n".join(run()[::-1][:2]))
        shown = shown.partition("from npystream")[0]
        assert max(map(len, shown.splitlines())) <= 80
        assert set(whole.replace("─", "").split()) <= set(shown.split())


def test_help_is_plain_and_the_manual_has_every_flag(bench, inspect, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    manual = (ROOT / "docs" / "cli.md").read_text()
    for command in (bench, inspect):
        status, out, _ = command("--help")
        assert (status, re.search(r"[<>{}…]|None", out)) == (0, None)
        assert max(map(len, out.splitlines())) <= 80
        assert all(f"`{flag}" in manual for flag in re.findall(r"--[a-z-]+", out))
