"""``npystream bench``, as its user sees it."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from npystream import _trace
from npystream.cli import _ceilings, _measurement, _system, _timing, _workload
from npystream.cli._verification import same_bits
from tests.support.internals import VERSION
from tests.support.paths import ROOT

TINY = ("--shape=3,2", "--count=5", "--batch-size=2")
PADDED = "{'names': ['a', 'b'], 'formats': ['?', '>f8'], 'offsets': [0, 8], 'itemsize': 24}"
SPEED_KEYS = {"gb_per_s", "samples_per_s", "batch_latency_p50_ms", "batch_latency_p99_ms", "passes"}


@pytest.fixture
def folder(tmp_path):
    """Three files of one type, in mixed byte order and layout."""
    folder = tmp_path / "[red]data"
    folder.mkdir()
    sample = np.array([[1, np.nan, -0.0], [4, 5, 6]], "f4")
    for index, array in enumerate([sample, sample.astype(">f4"), np.asfortranarray(sample)]):
        np.save(folder / f"{index}.npy", array)
    return folder


def test_json_has_fixed_keys_and_consistent_figures(bench, device):
    status, out, _ = bench(
        "--count=5", "--batch-size=2", "--threads=1", "--json", "--device", device
    )
    assert status == 0
    result = json.loads(out)
    ours, theirs = result.pop("npystream"), result.pop("np_load")
    for speed in (ours, theirs):
        assert speed.keys() == SPEED_KEYS
        assert speed["passes"] == 2
        assert speed["gb_per_s"] * 1e9 == pytest.approx(speed["samples_per_s"] * 128 * 128 * 8)
        assert 0 < speed["batch_latency_p50_ms"] <= speed["batch_latency_p99_ms"]
    assert result.pop("speedup") == pytest.approx(ours["gb_per_s"] / theirs["gb_per_s"])
    assert result.pop("peak_host_memory_bytes") > 2**20
    assert isinstance(result.pop("transport"), str)
    assert result.pop("peer") == "np.load"
    assert isinstance(result.pop("native"), bool)
    assert (result.pop("cache") == "warm") == (result.pop("warnings") == [])
    ceilings, stages = result.pop("ceilings"), result.pop("stages")
    assert min(ceilings["read_gb_per_s"], ceilings["memory_copy_gb_per_s"]) > 0
    assert (ceilings["pinned_copy_gb_per_s"] is None) == (device == "cpu") == ("copy" not in stages)
    assert min(stages["read"]["seconds"], result.pop("traced_seconds")) > 0
    assert result.pop("bottleneck").keys() == {"name", "reason", "advice"}
    assert result == {
        **dict.fromkeys(["source", "window", "stride", "cast"]),
        "ragged": "error",
        "other_work_cores": 0,
        "rows": False,
        "consumer_ms": 0,
        "tuning": None,
        "version": VERSION,
        "device": device,
        "dtype": "complex64",
        "sample_shape": [128, 128],
        "samples": 5,
        "verified_samples": 5,
        "data_bytes": 5 * 128 * 128 * 8,
        "batch_size": 2,
    }


@pytest.mark.parametrize(
    "dtype",
    ["?", ">f2", "clongdouble", "M8[ns]", "S3", ">U2", "V5", "[('é', 'U1', (2,))]", PADDED],
)
def test_any_fixed_size_dtype_is_generated_and_verified(bench, device, dtype):
    status, out, err = bench(*TINY, "--json", "--dtype", dtype, "--device", device)
    assert status == 0, err
    assert json.loads(out)["verified_samples"] == 5


@pytest.mark.parametrize(("text", "shape"), [("", []), ("0,3", [0, 3]), ("(7,)", [7])])
def test_shapes_may_be_scalar_or_empty(bench, text, shape):
    status, out, err = bench("--count=2", "--dtype=U2", "--json", "--shape", text)
    assert status == 0, err
    assert json.loads(out)["sample_shape"] == shape


def test_the_users_files_are_reported_and_left_alone(bench, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, out, _ = bench(folder)
    assert status == 0
    for text in ("3 x float32 (2, 3)", "GB/s", "p99", "np.load", "Peak", "Verified: 3 samples"):
        assert text in out
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_member_of_archives_is_measured(bench, tmp_path, save):
    for index in range(3):
        save(tmp_path / f"{index}.npz", x=np.full((2, 5), index, "c8"), y=np.arange(9))
    status, out, err = bench(tmp_path, "--member=x", "--json")
    assert status == 0, err
    result = json.loads(out)
    assert (result["sample_shape"], result["verified_samples"]) == ([2, 5], 3)
    status, _, err = bench(tmp_path)
    assert (status, "--member" in err) == (1, True)


def test_progress_goes_to_a_terminals_stderr(bench, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = bench(*TINY, "--json")
    assert "Timing npystream" in err
    assert json.loads(out)["samples"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data", "--dtype=complex64"], "--dtype: only for generated"),
        (["data", "--shape=1", "--count=1"], "--shape, --count: only for generated"),
        (["--member=x"], "--member: only for your own"),
        (["a.npy", "b.npy"], "expected one PATH, found 2"),
        (["--dtype=complex65"], "'complex65' is not a type"),
        (["--dtype=[("], "is not a type"),
        (["--dtype=object"], "no fixed size"),
        (["--dtype=U"], "no fixed size"),
        (["--shape=2x2"], "'2x2' is not a shape"),
        (["--shape=-1"], "'-1' is not a shape"),
        (["--transport=nvlink"], "expected auto, pinned or kvikio"),
        (["--direct", "--mmap"], "choose one"),
        (["--raw=u2", "--member=x"], "--member, --raw: only for your own files"),
        (["--consumer-ms=inf"], "expected a number"),
        (["--plot=chart.txt"], ".png, .svg, .pdf"),
        (["--trace=no-such-folder/trace.json"], "there is no folder"),
        (["--trace=."], "a file that can be written"),
        (["--count=0"], "Invalid value"),
        (["--stride=2"], "give --window"),
        (["--window=0"], "Invalid value"),
        (["--ragged=pad", "--cast=f4", "--exclude=a"], "--exclude, --ragged, --cast: only for"),
        (["data", "--ragged=crop"], "expected error, keep or pad"),
        (["data", "--cast=object"], "is not a type to cast to"),
        (["data", "--dtype=f4"], "pass --cast"),
        (["--windo=3"], "see --help"),
    ],
)
def test_wrong_usage_is_refused(bench, arguments, message):
    status, out, err = bench(*arguments)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-folder"], "no-such-folder"),
        (["--count=1000000000000"], "set TMPDIR"),
        (["--rows", "--shape=", "--count=1"], "found a 0-d array"),
        (["--rows", "--shape=0,2", "--count=1"], "found no rows"),
        ([*TINY, "--device=tpu"], "tpu"),
        ([*TINY, "--window=4"], "pass --window 3 or less"),
    ],
)
def test_a_failure_is_one_line(bench, arguments, message):
    status, out, err = bench(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_a_bad_files_name_is_printed_as_text(bench, folder):
    (folder / "z\x1b[2J\n.npy").write_bytes(b"not an array at all")
    status, out, err = bench(folder, "--json")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert r"[red]data/z\x1b[2J\n.npy: " in err


def test_a_difference_from_numpy_fails_the_run(bench, folder, monkeypatch):
    monkeypatch.setattr(_workload, "numpy_load", lambda path, *_, **__: np.load(path) * 2)
    status, out, err = bench(folder)
    assert (status, out) == (1, "")
    assert "0.npy: the streamed sample differs" in err


def test_comparison_sees_every_bit_but_padding():
    dtype = np.dtype([("a", "u1"), ("b", "f4")], align=True)
    record = np.frombuffer(b"\1\0\0\0\xff\xff\xff\x7f", dtype)
    assert same_bits(np.frombuffer(b"\1pad\xff\xff\xff\x7f", dtype), record)
    assert not same_bits(np.frombuffer(b"\1\0\0\0\xfe\xff\xff\x7f", dtype), record)
    assert not same_bits(np.array(0.0), np.array(-0.0))
    assert not same_bits(np.zeros(2, "f4"), np.zeros(2, "i4"))


def test_cold_drops_the_cache_before_every_pass_and_admits_failure(bench, monkeypatch):
    drops = []
    for module in (_timing, _measurement, _ceilings):
        monkeypatch.setattr(module, "drop_from_cache", drops.append)
    monkeypatch.setattr(_timing, "storage_bytes", lambda: 0)
    _, out, err = bench(*TINY, "--cold", "--json")
    assert [len(paths) for paths in drops] == [5] * 7  # 4 timed, 1 traced and 2 bare passes
    assert json.loads(out)["cache"] == "warm"
    assert "could not be dropped" in err


def test_cold_warns_unless_the_data_came_from_disk(bench):
    status, out, err = bench(*TINY, "--cold", "--json")
    assert status == 0
    assert (json.loads(out)["cache"] == "cold") == ("could not be dropped" not in err)


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux")
def test_peak_memory_leaves_out_what_came_before(bench):
    np.ones(2**27, "u1")
    earlier = _measurement.peak_memory()
    _, out, _ = bench(*TINY, "--json")
    assert json.loads(out)["peak_host_memory_bytes"] < earlier - 2**25


def test_termination_removes_the_generated_files(scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = [sys.executable, "-m", "npystream", "bench", "--device=cpu", "--shape=1"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.poll() is None and not any(scratch.glob("*/*.npy")):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("flags", [(), ("--mmap",), ("--direct",)])
def test_shuffled_rows_of_uneven_files_are_verified(bench, folder, device, flags):
    np.save(folder / "3.npy", np.arange(15, dtype="f4").reshape(5, 3))
    status, out, err = bench(
        folder, "--rows", "--batch-size=4", "--json", "--device", device, *flags
    )
    assert status == 0, err
    result = json.loads(out)
    assert (result["sample_shape"], result["verified_samples"]) == ([3], 11)


@pytest.mark.parametrize(("stride", "samples"), [(1, 10), (10**20, 5)])
def test_windows_of_generated_files_are_verified(bench, stride, samples):
    status, out, err = bench(*TINY, "--window=2", f"--stride={stride}", "--json")
    assert status == 0, err
    assert json.loads(out)["verified_samples"] == samples


def test_a_slow_step_is_blamed_on_the_consumer(bench):
    _, out, _ = bench("--shape=2", "--count=1", "--consumer-ms=150")
    assert "Bottleneck: consumer" in out


def test_only_a_pass_that_is_not_timed_is_traced(bench, monkeypatch):
    traced, start = [], _timing.Stopwatch.start

    def spy(watch):
        traced.append(_trace._events is not None)
        start(watch)

    monkeypatch.setattr(_timing.Stopwatch, "start", spy)
    bench(*TINY)
    assert traced == [False] * 3 + [True] + [False] * 2


def test_tuning_prints_code_that_runs_within_80_columns(bench, folder, device, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, err = bench(folder, "--tune", "--device", device)
    assert status == 0, err
    assert "prefetch=16" in out
    assert "…" not in out
    exec(out[out.index("from npystream import") :], names := {})
    with names["engine"], names["reader"] as reader:
        assert (reader.device, sum(map(len, reader))) == (device, 3)


def test_the_trace_names_its_threads(bench, device, tmp_path):
    status, _, err = bench(*TINY, "--device", device, "--trace", tmp_path / "t.json")
    assert status == 0, err
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    seen = {(names[e["tid"]].split()[0], e["name"]) for e in events if e["ph"] == "X"}
    assert ("worker", "read") in seen
    assert (("copies", "copy") in seen) == (device != "cpu")


def test_the_plot_shows_the_ceilings(bench, tmp_path):
    pytest.importorskip("matplotlib")
    status, _, err = bench(*TINY, "--plot", tmp_path / "chart.svg")
    assert status == 0, err
    assert "bare reads" in (tmp_path / "chart.svg").read_text()


def test_every_line_and_bar_of_the_plot_has_a_label(bench, tmp_path, monkeypatch):
    figures = []
    figure = pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(figure, "savefig", lambda self, _: figures.append(self))
    assert bench(*TINY, "--plot", tmp_path / "chart.svg")[0] == 0
    (axes,), (legend,) = figures[0].axes, figures[0].legends
    labels = {artist.get_label() for artist in (*axes.lines, *axes.containers)}
    assert labels == {text.get_text() for text in legend.get_texts()}
    assert len(labels) == 4


def test_a_busy_machine_is_warned_of(bench, monkeypatch):
    monkeypatch.setattr(_measurement, "watch_other_work", lambda: _measurement.cores)
    status, out, err = bench(*TINY, "--json")
    assert (status, "warning: the machine is busy" in err) == (0, True)
    assert json.loads(out)["other_work_cores"] == _measurement.cores()


@pytest.mark.parametrize(("allowed", "busy", "taken"), [(4, 10, 0), (4, 30, 2), (64, 30, 0)])
def test_other_work_leaves_out_our_own_and_that_on_spare_cores(monkeypatch, allowed, busy, taken):
    monkeypatch.setattr(_system, "cores", lambda: 4)
    monkeypatch.setattr(_system, "_allowed_cores", lambda: set(range(allowed)))
    monkeypatch.setattr(_system, "_busy_seconds", iter([5, 5 + busy]).__next__)
    clocks = {name: iter([0, 10]).__next__ for name in ("monotonic", "process_time")}
    monkeypatch.setattr(_system, "time", SimpleNamespace(**clocks))
    assert _system.watch_other_work()() == taken


def test_a_plot_without_matplotlib_is_refused_before_any_work(bench, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = bench("no-such-folder", "--plot", tmp_path / "chart.png")
    assert (status, out, "pip install matplotlib" in err) == (2, "", True)


def test_version():
    command = [sys.executable, "-m", "npystream", "--version"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert printed == f"npystream {VERSION}\n"
