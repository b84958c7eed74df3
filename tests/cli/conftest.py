"""The two commands, run in this process."""

import signal
import sys
import tempfile

import pytest

from npystream.cli import _ceilings, _measurement, _timing, _tuning
from tests.support import internals


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary folder, which the command must leave empty."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob("npystream-*"))


@pytest.fixture
def bench(scratch, monkeypatch, capsys):
    """``bench(*arguments)`` gives the exit status, stdout and stderr."""
    monkeypatch.setattr(_timing, "_ENOUGH_PASSES", 2)
    monkeypatch.setattr(_timing, "_ENOUGH_SECONDS", 60)
    monkeypatch.setattr(_ceilings, "_COPY_BYTES", 2**16)
    monkeypatch.setattr(_ceilings, "_ENOUGH_TRIALS", 1)
    monkeypatch.setattr(_tuning, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(_measurement, "watch_other_work", lambda: lambda: 0.0)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def bench(*arguments):
        command = ["npystream", "bench", "--device=cpu", *map(str, arguments)]
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as stopped:
            internals.run_command()
        return stopped.value.code, *capsys.readouterr()

    yield bench
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def inspect(monkeypatch, capsys):
    """``inspect(*arguments)`` gives the exit status, stdout and stderr."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def inspect(*arguments):
        monkeypatch.setattr(sys, "argv", ["npystream", "inspect", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            internals.run_command()
        return stopped.value.code, *capsys.readouterr()

    return inspect
