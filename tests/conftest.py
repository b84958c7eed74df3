"""Fixtures that run one suite on the CPU and on CUDA, under every event loop.

CUDA means the hardware where there is some, and elsewhere the real CuPy over ``cudasim``.
The choice is made once, here, before any test module imports CuPy.
"""

import asyncio
import gc
import importlib.util
import os
import subprocess
import sys

import pytest

import npystream as ns
from npystream.io.reading import _selection
from tests.slow import slow_among
from tests.support import internals
from tests.support.paths import CORPUS, CORPUS_FORMATS, ROOT

LATENCY = 0.0002
TEST_TOOLS = {"blockbuster", "hypothesis", "ml_dtypes", "safetensors", "trio", "uvloop"}


def _installed(name):
    return importlib.util.find_spec(name) is not None


HARDWARE = bool(subprocess.check_output([sys.executable, ROOT / "scripts/cuda_version.py"]))
SIMULATOR = None
if HARDWARE:
    # Streams share this many queues, 8 by default, and a held stream can block its whole queue.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
if not HARDWARE and sys.platform == "linux" and _installed("cupy"):
    from tests import cudasim

    SIMULATOR = cudasim.install()
    SIMULATOR.latency = LATENCY

if _installed("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "npystream",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("npystream")


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing-tools",
        action="store_true",
        help=f"skip the tests that need a missing one of {', '.join(sorted(TEST_TOOLS))}",
    )
    if not _installed("pytest_timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_configure(config):
    if not _installed("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")


def pytest_report_header():
    return f"cuda: {'hardware' if HARDWARE else 'simulator' if SIMULATOR else 'none'}"


def _skip_if_tool_is_missing(config, error):
    missing = isinstance(error, ModuleNotFoundError) and error.name in TEST_TOOLS
    if missing and config.getoption("--skip-missing-tools"):
        pytest.skip(f"{error.name} is not installed", allow_module_level=True)


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_tool_is_missing(self.config, error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:
        _skip_if_tool_is_missing(item.config, error)
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)
    for item in slow_among(items):
        item.add_marker(pytest.mark.slow)
    if HARDWARE:  # once JAX has started it warns at every fork, and other tests fork
        items.sort(key=lambda item: item.path.parent.name == "gpu")


def pytest_collection_finish():
    # Many tests collect garbage, and would each time walk every module and every test.
    gc.collect()
    gc.freeze()


def _require_cuda():
    if sys.platform != "linux":
        pytest.skip("CUDA and its simulator need Linux")
    if not _installed("cupy"):
        pytest.fail("CuPy is not installed; `make test` installs the right build", pytrace=False)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    """Each kind of device in turn."""
    if request.param != "cpu":
        _require_cuda()
    return request.param


@pytest.fixture
def gpu():
    """The first GPU, real or simulated."""
    _require_cuda()
    return "cuda:0"


@pytest.fixture
def cupy(gpu):
    return importlib.import_module("cupy")


@pytest.fixture
def engine(device):
    """A small engine on each kind of device."""
    with ns.Engine(device=device, threads=2) as engine:
        yield engine


@pytest.fixture(params=["c", "python"])
def read_loop(request, monkeypatch):
    """Each read loop in turn."""
    if request.param == "python":
        internals.switch_off_extension(monkeypatch)
    elif not internals.has_extension():
        pytest.skip("the C loop is not built; run `make native`")
    return request.param


@pytest.fixture
def sim():
    """The simulator's runtime, for tests that count its calls or make them fail."""
    if HARDWARE:
        pytest.skip("needs the simulator, and this machine has a GPU")
    _require_cuda()
    yield SIMULATOR
    SIMULATOR.latency = LATENCY
    SIMULATOR.clear_failures()
    for kind in (cudasim.DEVICE, cudasim.PINNED):
        SIMULATOR.limit(kind, None)


@pytest.fixture(autouse=True)
def _no_misuse_of_cuda():
    """Fail a test that used a destroyed stream, even if the error was swallowed."""
    yield
    if SIMULATOR and (misuses := SIMULATOR.misuses.copy()):
        SIMULATOR.misuses.clear()
        pytest.fail(f"undefined behaviour on a GPU: {'; '.join(misuses)}", pytrace=False)


@pytest.fixture(autouse=True)
def _no_remembered_reads():
    """A read worked out with the extension switched off would keep later tests off the C loop."""
    _selection._reads.clear()
    _selection._whole_reads.clear()


@pytest.fixture
def stall():
    """``stall(stream, seconds)`` queues slow work on a CuPy stream and returns at once."""

    def stall(stream, seconds):
        if SIMULATOR:
            SIMULATOR.stall(stream.ptr, seconds)
        else:
            importlib.import_module("tests.gpu.spin").hold(stream.ptr, seconds)

    return stall


@pytest.fixture(scope="session")
def corpus():
    """A folder of files written by other programs, kept beside the checkout."""
    if not CORPUS.is_dir():
        pytest.skip("the corpus of other programs' files is not at ../shared/corpus")
    return CORPUS


@pytest.fixture(scope="session")
def corpus_formats():
    """Like `corpus`, for the formats that are not NumPy's."""
    if not CORPUS_FORMATS.is_dir():
        pytest.skip("the corpus of other formats is not at ../shared/corpus-formats")
    return CORPUS_FORMATS


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def run(request):
    """``run(async_fn, *args)`` returns its result from a new event loop of each kind in turn."""
    if request.param == "trio":
        return importlib.import_module("trio").run
    # A loop factory leaves alone the thread's current loop, which pytest-asyncio manages.
    new_loop = importlib.import_module(request.param).new_event_loop

    def run(async_fn, *args):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(async_fn(*args))

    return run
