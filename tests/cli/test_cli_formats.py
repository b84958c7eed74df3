"""Both commands on raw and safetensors files."""

import numpy as np
import pytest

from tests.cli.commands import result_of
from tests.support.builders import entry, framed_json, npz, tensors
from tests.support.object_server import serve
from tests.support.paths import ROOT
from tests.support.samples import noise

server = pytest.fixture(serve, name="server")
RAW = ("--pattern=*.bin", "--raw=>u2:offset=5:shape=-1,3")
NAMED = ("--pattern=*.safetensors", "--member=x")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for k in range(3):
        x = noise("u2", (4, 3), k)
        (folder / f"{k}.bin").write_bytes(b"start" + x.tobytes())
        (folder / f"{k}.safetensors").write_bytes(tensors({"odd": noise("u1", (1,)), "x": x}))
    return folder


def shapes(result):
    return [(s["member"], s["dtype"], s["shape"], s["arrays"]) for s in result["shapes"]]


@pytest.mark.parametrize("flags", [RAW, (RAW[0], f"{RAW[1]}:order=F"), NAMED], ids=str)
@pytest.mark.parametrize(("rows", "samples"), [((), 3), (("--rows",), 12)])
def test_bench_verifies_against_fromfile(bench, folder, device, flags, rows, samples):
    result = result_of(bench(folder, *flags, *rows, f"--device={device}", "--json"))
    assert (result["peer"], result["dtype"]) == ("np.fromfile", "uint16")
    assert (result["verified_samples"], result["data_bytes"]) == (samples, 72)


def test_the_table_names_the_peer_and_the_manual_the_key(bench, folder):
    status, out, _ = bench(folder, *RAW, "--tune")
    assert (status, "np.fromfile" in out, "np.load" in out) == (0, True, False)
    assert "`peer`" in (ROOT / "docs" / "cli.md").read_text()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_small_floats_keep_their_names(bench, inspect, tmp_path, name):
    array = noise(getattr(pytest.importorskip("ml_dtypes"), name), (4, 3))
    (path := tmp_path / "a.safetensors").write_bytes(tensors({"x": array}))
    for rows in ((), ("--rows",)):
        assert result_of(bench(path, *rows, "--json"))["dtype"] == name
    (total,) = result_of(inspect(path, "--json"))["dtypes"]
    assert (total["dtype"], total["big_endian"], total["torch"]) == (name, 0, True)


def test_bench_reads_the_rows_of_a_stored_member_only(bench, tmp_path):
    (path := tmp_path / "a.npz").write_bytes(npz(y=np.ones(3), x=noise(">f4", (5, 2)).T))
    assert result_of(bench(path, "--rows", "--member=x", "--json"))["verified_samples"] == 2
    path.write_bytes(npz(np.savez_compressed, x=np.ones(3)))
    status, _, err = bench(path, "--rows", "--member=x")
    assert (status, "--rows needs plain arrays" in err) == (1, True)


def test_inspect_lists_tensors_and_names_the_bad_ones(inspect, folder):
    (folder / "cut.safetensors").write_bytes((folder / "0.safetensors").read_bytes()[:-1])
    (folder / "f4.safetensors").write_bytes(framed_json({"p": entry("F4", [2], 0, 1)}, b"\0"))
    result = result_of(inspect(folder, NAMED[0], "--json"), status=1)
    assert shapes(result) == [("odd", "uint8", [1], 3), ("x", "uint16", [4, 3], 3)]
    bad = [(found["member"], found["error"]) for found in result["bad"]]
    assert bad == [(None, "FormatError"), ("p", "UnsupportedDTypeError")]


def test_inspect_finds_raw_files_of_odd_and_impossible_sizes(inspect, folder):
    (folder / "long.bin").write_bytes(bytes(5 + 30))
    (folder / "torn.bin").write_bytes(bytes(5 + 25))
    result = result_of(inspect(folder, *RAW, "--json"), status=1)
    assert shapes(result) == [(None, "uint16", [4, 3], 3), (None, "uint16", [5, 3], 1)]
    assert [found["path"] for found in result["odd"]] == [str(folder / "long.bin")]
    (bad,) = result["bad"]
    assert bad["path"] == str(folder / "torn.bin")
    assert "given to --raw" in bad["message"]


@pytest.mark.parametrize("flags", [RAW, NAMED], ids=str)
def test_both_commands_read_objects(bench, inspect, folder, server, flags):
    server.objects |= {f"d/{path.name}": path.read_bytes() for path in folder.iterdir()}
    where = ["s3://bucket/d", *(f"--store-option={k}={v}" for k, v in server.options.items())]
    for rows, samples in [((), 3), (("--rows",), 12)]:
        assert result_of(bench(*where, *flags, *rows, "--json"))["verified_samples"] == samples
    flags = [flag for flag in flags if "member" not in flag]
    there, here = (result_of(inspect(*at, *flags, "--json")) for at in (where, [folder]))
    assert there | {"source": here["source"]} == here


def test_messages_name_only_flags_that_the_command_has(bench, inspect, folder):
    for command in (bench, inspect):
        status, _, err = command(folder)
        assert status == 1
        assert "so pass --pattern '*." in err
        assert ("--member" in err) == (command is bench)
        assert "=" not in err
        status, out, err = command(folder, RAW[0])
        assert (status, "describe them with --raw" in out + err) == (1, True)
    assert "pass --member with one of 'odd', 'x'" in bench(folder, NAMED[0])[2]
    assert "drop --member" in bench(folder, *RAW, "--member=x")[2]


def test_a_path_that_looks_like_an_option_is_quoted_as_it_is(bench, tmp_path):
    (path := tmp_path / "run member=3.npy").touch()
    assert str(path) in bench(path)[2]
    assert f"{path}x" in bench(f"{path}x")[2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tokens", "is not a type"),
        ("u2:offset", "'offset' is not"),
        ("u2:size=3", "'size=3' is not"),
        ("u2:offset=x", "'x'"),
        ("u2:offset=-1", "offset must be at least 0"),
        ("u2:shape=-1,-1", "may have one -1"),
        ("u2:order=K", "order must be one of"),
    ],
)
def test_a_wrong_description_is_wrong_usage(bench, inspect, folder, text, cause):
    for command in (bench, inspect):
        status, out, err = command(folder, f"--raw={text}")
        assert (status, out) == (2, "")
        assert err.startswith(f"error: --raw {text!r}: ")
        assert cause in err


@pytest.mark.parametrize("flag", ["--raw=u2", "--pattern=*.bin"])
def test_generated_files_need_no_description(bench, flag):
    status, _, err = bench(flag)
    assert (status, f"{flag.partition('=')[0]}: only for your own files" in err) == (2, True)
