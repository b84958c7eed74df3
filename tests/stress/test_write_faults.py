"""Whatever fails while a path is written, it has the old file or the whole new one."""

import errno
import itertools
import os

import anyio
import numpy as np
import pytest

import npystream as ns
from npystream.engine.scheduling import _writer
from npystream.io.storage import _new_file
from tests.support.harness import at_each_wait, until
from tests.support.processes import python
from tests.support.samples import noise
from tests.support.saving import OLD, WAYS, by_save, is_alone, lent, state_of

VALUES = noise("u1", (6, 50_000))
CALLS = ["lstat", "open", "fchmod", "pwritev", "posix_fadvise", "fsync", "close", "replace"]
each_way = pytest.mark.parametrize("way", WAYS)


class Calls:
    """Stands in for ``os``, notes the calls, and gives each to ``before``."""

    def __init__(self, patch):
        self.made, self.before = [], lambda name: None
        patch.setattr(_new_file, "os", self)

    def __getattr__(self, name):
        def call(*arguments):
            self.made.append(name)
            if name == "close":  # a failed close releases the descriptor all the same
                os.close(*arguments)
                return self.before(name)
            self.before(name)
            return getattr(os, name)(*arguments)

        return call if name in CALLS else getattr(os, name)

    def fail(self, number, code, *, lasting):
        """Fail the call with this number, and if ``lasting`` all later ones of its kind."""
        self.made.clear()

        def before(name):
            if len(self.made) == number + 1 or (lasting and self.made[number:][:1] == [name]):
                raise OSError(code, os.strerror(code))

        self.before = before


@pytest.fixture
def path(tmp_path):
    (tmp_path / "saved").mkdir()
    (path := tmp_path / "saved/out").write_bytes(OLD)
    return path


@pytest.fixture
def calls(rig):
    return Calls(rig.patch)


@pytest.fixture
def small(rig):
    """An engine with which the values take several pieces."""
    rig._engines.append(ns.Engine(device=rig.device, threads=2, host_memory=1))
    return rig._engines[-1]


@each_way
async def test_data_is_synced_before_the_rename_and_the_folder_after(rig, calls, small, path, way):
    await way(small, path, lent(rig, VALUES))
    made = [name for name in calls.made if name in ("pwritev", "fsync", "replace")]
    assert made[-4:] == ["pwritev", "fsync", "replace", "fsync"]


@each_way
@pytest.mark.parametrize(("code", "lasting"), [(errno.EIO, False), (errno.ENOSPC, True)])
async def test_each_system_call_may_fail(rig, calls, small, path, way, code, lasting):
    await way(small, path, data := lent(rig, VALUES))
    names = calls.made[:]
    for number, name in enumerate(names):
        path.write_bytes(OLD)
        calls.fail(number, code, lasting=lasting)
        renamed, error = "replace" in names[:number], None
        try:
            await way(small, path, data)
        except OSError as caught:
            error = caught.errno, caught.filename, "intact" in caught.strerror
        harmless = name == "posix_fadvise" or (name == "close" and renamed)
        assert error == (None if harmless else (code, str(path), not renamed)), (number, name)
        assert state_of(path, VALUES) == ("new" if harmless or renamed else "old")
        assert is_alone(path)
    del data
    rig.assert_idle()


async def test_a_short_write_is_continued(rig, small, path):
    def short(descriptor, views, offset):
        return os.pwrite(descriptor, b"".join(views)[:1001], offset)

    rig.patch.setattr(os, "pwritev", short)
    await by_save(small, path, VALUES)
    assert state_of(path, VALUES) == "new"


async def test_a_file_that_fails_spares_those_committed_with_it(rig, calls, path):
    engine, outcomes = rig.engine(threads=1), []

    def fail_the_third(name):
        if name == "fsync" and calls.made.count(name) == 3:
            raise OSError(errno.EIO, "")

    async def save(k):
        try:
            await engine.save(path.with_name(str(k)), VALUES)
        except OSError:
            outcomes.append(k)

    calls.before = fail_the_third
    async with anyio.create_task_group() as tasks:
        for k in range(8):
            tasks.start_soon(save, k)
    assert len(outcomes) == 1
    assert len(os.listdir(path.parent)) == 8
    for k in set(range(8)) - set(outcomes):
        assert state_of(path.with_name(str(k)), VALUES) == "new"


@each_way
def test_a_cancellation_at_each_wait_leaves_no_trace(rig, run, small, path, way):
    async def attempt(number):
        waits = itertools.count()
        with anyio.CancelScope() as scope:
            writing = way(small, path, lent(rig, VALUES))
            await at_each_wait(writing, lambda: next(waits) == number and scope.cancel())
        await until(lambda: is_alone(path), "the hidden file to go")
        return scope.cancel_called

    for number in itertools.count():
        path.write_bytes(OLD)
        cancelled = run(attempt, number)
        rig.assert_idle()
        assert state_of(path, VALUES) == "new" or cancelled
        if not cancelled:
            break
    assert number


@each_way
@pytest.mark.parametrize("ending", ["cancel", "close"])
async def test_leaving_during_each_system_call(rig, calls, path, way, ending):
    options = {"device": rig.device, "threads": 2, "host_memory": "512KiB"}
    with ns.Engine(**options) as engine:
        await way(engine, path, lent(rig, VALUES))
    for number in range(len(names := calls.made[:])):
        path.write_bytes(OLD)
        calls.made.clear()
        gate, engine = rig.gate(), ns.Engine(**options)
        calls.before = lambda _, gate=gate, at=number: len(calls.made) == at + 1 and gate.wait()

        async def write(engine=engine):
            with pytest.raises(ns.ClosedError):
                await way(engine, path, lent(rig, VALUES))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write)
            await gate.arrival()
            tasks.cancel_scope.cancel() if ending == "cancel" else engine._core.abandon()
        gate.open()
        await engine.aclose()
        assert is_alone(path)
        assert state_of(path, VALUES) == "old" or names[number] != "pwritev"


async def test_a_save_cancelled_while_it_syncs_spares_the_next_one(rig, calls, path):
    engine, gate = rig.engine(threads=3), rig.gate()
    calls.before = lambda name: name == "fsync" and not gate.reached and gate.wait()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.save, path, 0 * VALUES)
        await gate.arrival()
        tasks.cancel_scope.cancel()
    await engine.save(path, VALUES)
    gate.open()
    await until(lambda: is_alone(path), "the hidden file to go")
    assert state_of(path, VALUES) == "new"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError])
def test_rows_that_are_lost_after_they_were_counted_give_up_the_file(rig, path, kind):
    def fail(*_):
        raise kind

    writer = ns.Writer(path, engine=rig.engine()).__enter__()
    writer.write_sync(VALUES[:1])
    rig.patch.setattr(_writer, "bytes_of", fail)
    with pytest.raises(kind):
        writer.write_sync(VALUES[1:2])
    with pytest.raises(ns.ClosedError, match="interrupted"):
        writer.__exit__(None)
    assert state_of(path, VALUES) == "old"
    assert is_alone(path)


async def test_a_cancelled_write_gives_up_the_file(rig, calls, path):
    gate = rig.gate()
    writer = await ns.Writer(path, engine=rig.engine()).__aenter__()
    calls.before = gate.wait
    with anyio.move_on_after(0.01):
        await writer.write(VALUES)
    gate.open()
    for attempt in (writer.write(VALUES), writer.__aexit__(None)):
        with pytest.raises(ns.ClosedError, match="cancelled"):
            await attempt
    assert is_alone(path)
    assert state_of(path, VALUES) == "old"


async def test_a_slow_disk_holds_a_writer_within_the_budget_and_spares_loads(rig, calls, path):
    rig._engines.append(engine := ns.Engine(device=rig.device, threads=2, host_memory="1MiB"))
    gate, taken, rows = rig.gate(), [], lent(rig, VALUES[:1])

    async def write(writer):
        for k in range(200):
            await writer.write(rows)
            taken.append(k)

    async with ns.Writer(path, engine=engine) as writer, anyio.create_task_group() as tasks:
        calls.before = gate.wait
        tasks.start_soon(write, writer)
        await gate.arrival()
        assert (await engine.load(np.arange(3))).tolist() == [0, 1, 2]
        await anyio.sleep(0.05)
        assert len(taken) * rows.nbytes <= 1 << 20
        assert 0 < engine.stats().host_bytes <= 1 << 20
        gate.open()
    assert state_of(path, VALUES[[0] * 200]) == "new"


WRITE = """
    import asyncio, errno, os, resource, signal, sys
    import numpy as np
    import npystream as ns
    from tests.support.samples import noise
    from tests.support.saving import WAYS

    values, engine = noise("u1", (6, 50_000)), ns.Engine(device="cpu", host_memory=1)
    way = WAYS[int(sys.argv[2])]
"""
FULL = """
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        asyncio.run(way(engine, sys.argv[1], values))
    except OSError as error:
        print(errno.errorcode[error.errno], error.filename)
"""
KILLED = """
    def dying(function):
        def call(*arguments):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)
        return call

    for number in range(1000):
        if not (child := os.fork()):
            calls = iter(range(1000))
            for name in ("open", "pwritev", "fsync", "close", "replace"):
                setattr(os, name, dying(getattr(os, name)))
            asyncio.run(way(engine, f"{sys.argv[1]}{number}", values))
            os._exit(0)
        if not (status := os.waitpid(child, 0)[1]):
            break
        assert os.WTERMSIG(status) == signal.SIGKILL
    print(number)
"""


@pytest.mark.parametrize("way", range(len(WAYS)))
def test_a_file_system_that_takes_no_more_leaves_the_old_file(path, way):
    assert python(WRITE + FULL, path, way).split() == ["EFBIG", str(path)]
    assert state_of(path, VALUES) == "old"
    assert is_alone(path)


@pytest.mark.parametrize("way", range(len(WAYS)))
def test_a_kill_at_each_system_call_leaves_the_old_file_or_the_new(path, way):
    for number in range(60):
        path.with_name(f"out{number}").write_bytes(OLD)
    count = int(python(WRITE + KILLED, path, way, OPENBLAS_NUM_THREADS="1"))
    states = [state_of(path.with_name(f"out{number}"), VALUES) for number in range(count + 1)]
    assert states == sorted(states, reverse=True)
    assert set(states[:-1]) == {"old", "new"}
    assert len(ns.Files(path.parent, pattern="*").paths) == 61


def test_a_writer_that_is_open_at_exit_leaves_nothing(path):
    python(WRITE + "\n    writer = ns.Writer(sys.argv[1]).__enter__()", path, 0)
    assert is_alone(path)
