"""``npystream inspect``, as its user sees it."""

import json
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.builders import header
from tests.support.paths import ROOT
from tests.support.samples import write, write_many


def listed(entries):
    return [(Path(entry["path"]).name, entry["member"]) for entry in entries]


def test_json_has_fixed_and_documented_keys(inspect, tmp_path):
    write_many(tmp_path, 3, "c16", (2,))
    odd = write(tmp_path / "odd.NPY", ">c16", (2, 3), fortran=True)
    (tmp_path / "bad.npy").touch()
    (tmp_path / "notes.txt").touch()
    status, out, err = inspect(tmp_path, "--json", "--threads=2")
    assert (status, err) == (1, "")
    result = json.loads(out)
    manual = (ROOT / "docs" / "cli.md").read_text()
    assert all(f"`{key}`" in manual for key in re.findall(r'^ *"(\w+)":', out, re.MULTILINE))
    assert result.pop("version")
    assert result.pop("source").startswith("from npystream import Files")
    (kind,) = result.pop("kinds")
    same = {"shapes": result["shapes"], "odd": result["odd"]}
    assert kind == {"pattern": "*.npy", "exclude": [], "files": 5, **same}
    assert result["bad"][0].pop("message").startswith("the file is empty")
    totals = {"dtype": "complex128", "arrays": 4, "data_bytes": 192}
    stored = {"big_endian": 1, "fortran": 1, "deflated": 0}
    goes = dict.fromkeys(["cupy_kernels", "torch", "jax", "jax_needs_x64", "dlpack"], True)
    why = "shape (2, 3), where most are (2,); big-endian; in Fortran order"
    like = {"member": None, "dtype": "complex128", "data_bytes": 96, "layouts": []}
    assert result == {
        "files": 5,
        "arrays": 4,
        "data_bytes": 192,
        "dtypes": [totals | stored | goes],
        "shapes": [
            like | {"shape": [2], "arrays": 3},
            like | {"shape": [2, 3], "arrays": 1},
        ],
        "odd": [{"path": str(odd), "member": None, "message": why}],
        "bad": [{"path": str(tmp_path / "bad.npy"), "member": None, "error": "FormatError"}],
    }


def test_odd_files_are_listed_but_are_no_failure(inspect, tmp_path):
    write_many(tmp_path, 4, "f8")
    write(tmp_path / "when.npy", "M8[s]")
    status, out, _ = inspect(tmp_path)
    assert status == 0
    assert re.search(r"float64 +4 +384 bytes +yes +yes +with x64", out)
    assert re.search(r"datetime64\[s\] +1 +96 bytes +no +no +no", out)
    assert "when.npy: datetime64[s], where most are float64" in out
    assert "5 files, 5 readable arrays, 480 bytes of data; 1 odd, 0 bad\n" in out


def test_members_are_compared_by_name_and_fail_alone(inspect, tmp_path):
    x, y = np.zeros((2, 2), "f4"), np.zeros(3, "i2")
    np.savez(tmp_path / "a.npz", x=x, y=y)
    np.savez(tmp_path / "b.npz", meta=np.array({}), x=x, y=y[:1])
    np.savez_compressed(tmp_path / "c.npz", y=y)
    np.savez(tmp_path / "d.npz")
    (tmp_path / "e.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:200])
    (tmp_path / "f.npy").write_bytes((tmp_path / "a.npz").read_bytes())
    status, out, _ = inspect(tmp_path, "--json")
    result = json.loads(out)
    assert (status, result["arrays"]) == (1, 7)
    assert listed(result["odd"]) == [("b.npz", "y"), ("c.npz", "y"), ("d.npz", None)]
    assert listed(result["bad"]) == [("b.npz", "meta"), ("e.npz", None)]


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_two_kinds_of_file_are_told_apart_and_are_not_odd(inspect, tmp_path, suffix):
    for k in range(3):
        (tmp_path / str(k)).mkdir()
        for name, dtype in {"diffraction": "f4", "psi": "c8"}.items():
            save = np.save if suffix == "npy" else np.savez
            save(tmp_path / str(k) / name, np.zeros(2, dtype))
    status, out, _ = inspect(tmp_path, "--json")
    result = json.loads(out)
    assert (status, result["odd"]) == (0, [])
    assert [kind["pattern"] for kind in result["kinds"]] == [
        f"diffraction.{suffix}",
        f"psi.{suffix}",
    ]


def test_every_bad_file_is_listed_in_order(inspect, tmp_path):
    paths = write_many(tmp_path, 100)
    for path in paths[::2]:
        os.truncate(path, 70)
    (tmp_path / "link.npy").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.npy")
    status, out, _ = inspect(tmp_path)
    assert status == 1
    assert re.findall(r"(\S+): truncated", out) == list(map(str, paths[::2]))
    assert "link.npy: No such file" in out
    assert "pipe.npy: " in out


def test_thousands_of_shapes_take_a_few_lines(inspect, tmp_path):
    for length in range(1, 2001):
        (tmp_path / f"{length}.npy").write_bytes(header("u1", (length, 0)))
    status, out, _ = inspect(tmp_path)
    assert status == 0
    assert "(1..2000, 0) in 2,000 shapes" in out
    assert out.count("\n") < 18


def test_many_types_are_cut_short_except_in_json(inspect, tmp_path):
    np.savez(tmp_path / "a.npz", *(np.zeros(1, f"S{width}") for width in range(1, 101)))
    assert "70 more rows" in inspect(tmp_path)[1]
    assert len(json.loads(inspect(tmp_path, "--json")[1])["dtypes"]) == 100


@pytest.mark.parametrize("terminal", [False, True])
def test_names_are_printed_as_text(inspect, tmp_path, monkeypatch, terminal):
    if terminal:
        for variable, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
            monkeypatch.setenv(variable, value)
    name, spelled = "[red]:cat:\x1b[9J\x9b\u202e\n", r"[red]:cat:\x1b[9J\x9b\u202e\n"
    (tmp_path / f"{name}.npy").touch()
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr(f"good{name}.npy", header([(name, "u1")], (0,), version=3))
        archive.writestr(f"bad{name}.npy", b"")
    _, out, err = inspect(tmp_path)
    for text in (f"{spelled}.npy: ", f"good{spelled}", f"[bad{spelled}]", f"{{'{spelled}'"):
        assert text in out
    assert re.sub(r"\x1b\[[01]m|\n|─", "", out).isascii()
    assert "\x1b[9J" not in out + err
    assert ("Reading headers" in err) == terminal
    assert inspect(tmp_path, "--json")[1].replace("\n", "").isprintable()


def test_nothing_to_inspect_is_an_error(inspect, tmp_path):
    status, out, err = inspect(tmp_path)
    assert (status, out) == (1, "")
    assert "No file matches" in err
    assert "pattern=" not in err
    assert inspect(tmp_path, "a.npy")[0] == 1
    assert inspect()[0] == 2


def test_real_files_are_counted_as_np_load_counts_them(inspect, corpus, recwarn):
    sizes, refused = [], 0
    for path in corpus.rglob("*.np[yz]"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                streams = [archive.open(name) for name in archive.namelist()]
        else:
            streams = [path.open("rb")]
        for stream in streams:
            with stream:
                try:
                    sizes.append(np.lib.format.read_array(stream, max_header_size=2**20).nbytes)
                except ValueError:
                    refused += 1
    result = json.loads(inspect(corpus, "--json")[1])
    assert (result["arrays"], result["data_bytes"]) == (len(sizes), sum(sizes))
    assert len(result["bad"]) == refused


def test_what_readers_warn_of_is_listed(inspect, tmp_path):
    for number in (1, 2, 10):
        np.save(tmp_path / f"{number}.npy", np.ones(4))
    (tmp_path / "1.npy").write_bytes((tmp_path / "1.npy").read_bytes() * 2)
    os.truncate(tmp_path / "2.npy", 4096)
    (tmp_path / "3.npy.gz").touch()
    (tmp_path / "more").symlink_to("nowhere")
    status, out, _ = inspect(tmp_path, "--json")
    long, *_ = odd = json.loads(out)["odd"]
    assert (status, listed(odd)) == (0, [("1.npy", None), ("3.npy.gz", None), ("more", None)])
    assert long["message"].startswith("160 bytes are left out")
    _, out, _ = inspect(tmp_path)
    assert "more: this link leads nowhere" in out
    assert re.search(r'10\.npy comes before .*2\.npy; sort="natural"', out)
