"""The example service, under a real uvicorn on loopback and driven by a real HTTP client."""

import asyncio
import io
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import npystream as ns
from tests.support.builders import npy, npz
from tests.support.paths import ROOT

httpx = pytest.importorskip("httpx")
fastapi = pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

SERVICE = ROOT / "examples" / "service.py"
LENGTH = 1024


def saved(array, save=np.save):
    return npy(array) if save is np.save else npz(save, x=array)


def ramp(number, dtype="c8", save=np.save):
    """Return a signal whose length and slope both follow from ``number``."""
    return saved((np.arange(1, LENGTH + number + 1) * (number + 1j)).astype(dtype), save)


def answer_of(response):
    """Return the number of the ramp that a response answers, and the size of its batch."""
    assert response.status_code == 200
    slopes = np.load(io.BytesIO(response.content))
    number = len(slopes) - LENGTH
    np.testing.assert_array_equal(slopes, np.full(len(slopes), number + 1j, "c8"), strict=True)
    return number, int(response.headers["Batch-Size"])


HUGE = np.zeros(1 << 18, "c8")
BAD = [
    (b"<html>not an array</html>", 400, "HTML"),
    (b"", 400, "empty"),
    (ramp(1)[:-1], 400, "truncated"),
    (saved(np.zeros((7, 2), "c8")), 400, "(7, 2)"),
    (saved(np.full(LENGTH, None)), 400, "object"),
    (saved(HUGE), 413, "max_upload"),
    (saved(HUGE, np.savez_compressed), 413, "max_upload"),
]


@contextmanager
def serving(folder, *options):
    """Run the service on a port that the system picks. It must end cleanly on SIGTERM."""
    log = folder / "service.log"
    command = [sys.executable, SERVICE, "--port=0", "--device=cpu", *options]
    search = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search)}
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, env=environment)
    try:
        while not (found := re.search(r"on (http://127\.0\.0\.1:\d+) ", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.02)
        yield SimpleNamespace(url=found[1], process=process, log=log)
        process.terminate()
        assert process.wait(20) in (0, -signal.SIGTERM)  # uvicorn raises the signal again
    finally:
        process.kill()
        process.wait()
    assert "Application shutdown complete" in log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), "--timeout=40", "--max-wait=0.02") as server:
        yield server


def client_of(server):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=40, limits=limits)


@pytest.fixture
async def client(server):
    async with client_of(server) as client:
        yield client


async def until(client, name, value):
    """Wait until the engine's statistics show ``value``."""
    async with asyncio.timeout(20):
        while (await client.get("/stats")).json()[name] != value:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def pausing(data, at, resume):
    yield data[:at]
    await resume.wait()
    yield data[at:]


@asynccontextmanager
async def begun(server, start):
    """Send only the start of an upload, which httpx cannot, as it reads nothing until the end."""
    url = httpx.URL(server.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    try:
        writer.write(
            b"POST /filter HTTP/1.1\r\nHost: test\r\nContent-Length: 9999999\r\n\r\n" + start
        )
        yield reader
    finally:
        writer.close()
        await writer.wait_closed()


async def test_each_of_200_requests_at_a_time_gets_its_own_answer(client):
    forms = [("c8", np.save), (">c16", np.save), ("c8", np.savez), ("c16", np.savez_compressed)]

    async def request(number):
        if number % 10 == 0:
            body, status, phrase = BAD[number // 10 % len(BAD)]
            response = await client.post("/filter", content=body)
            assert response.status_code == status
            assert phrase in response.json()["detail"]
            return 0
        response = await client.post("/filter", content=ramp(number, *forms[number % len(forms)]))
        answered, batch_size = answer_of(response)
        assert answered == number
        return batch_size

    for first in (0, 200):
        assert 1 < max(await asyncio.gather(*map(request, range(first, first + 200)))) <= 32
    await until(client, "host_bytes", 0)


@pytest.mark.parametrize("length", [0, 1, 100_000])
async def test_a_signal_may_have_any_length(client, length):
    response = await client.post("/filter", content=saved(np.arange(1, length + 1)))
    np.testing.assert_array_equal(
        np.load(io.BytesIO(response.content)), np.ones(length, "c8"), strict=True
    )


async def test_stalled_uploads_hold_only_what_they_sent_and_delay_nobody(client):
    resume, numbers = asyncio.Event(), range(40)
    stalled = asyncio.gather(
        *(client.post("/filter", content=pausing(ramp(number), 200, resume)) for number in numbers)
    )
    await until(client, "host_bytes", len(numbers) * 200)
    assert answer_of(await client.post("/filter", content=ramp(99))) == (99, 1)
    resume.set()
    assert [answer_of(response)[0] for response in await stalled] == list(numbers)


async def test_a_disconnect_frees_its_bytes_and_adds_nothing(server, client):
    async with begun(server, ramp(1)[:300]):
        await until(client, "host_bytes", 300)
    await until(client, "host_bytes", 0)
    assert answer_of(await client.post("/filter", content=ramp(2))) == (2, 1)


async def test_an_oversized_upload_is_refused_at_its_header(server):
    async with begun(server, saved(HUGE)[:128]) as response:
        assert b" 413 " in await response.readline()


async def test_slow_uploads_and_slow_answers_time_out(tmp_path):
    with serving(tmp_path, "--timeout=0.7", "--max-wait=1000") as server:
        async with client_of(server) as client, begun(server, ramp(1)[:300]) as stalled:
            assert (await client.post("/filter", content=ramp(2))).status_code == 504
            assert b" 408 " in await stalled.readline()
            await until(client, "host_bytes", 0)


async def test_requests_in_flight_at_sigterm_are_answered(tmp_path):
    with serving(tmp_path, "--timeout=40", "--max-wait=1000") as server:
        async with client_of(server) as client:
            # Neither half fills a batch, so none can be answered before the signal.
            resume = asyncio.Event()
            bodies = [pausing(ramp(n), 200, resume) if n % 2 else ramp(n) for n in range(32)]
            responses = asyncio.gather(*(client.post("/filter", content=body) for body in bodies))
            await until(client, "queue_depth", 16)
            await until(client, "host_bytes", 16 * 200)
            server.process.terminate()
            while "Waiting for connections" not in server.log.read_text():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            resume.set()
            assert [answer_of(response)[0] for response in await responses] == list(range(32))
        await asyncio.to_thread(server.process.wait, 20)


def in_process(app):
    transport = httpx.ASGITransport(app)
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", trust_env=False)


async def test_a_failing_model_fails_one_batch_and_the_service_goes_on(device, monkeypatch, caplog):
    app = runpy.run_path(str(SERVICE))["create_app"](device, 40, 0)
    async with app.router.lifespan_context(app), in_process(app) as client:
        with monkeypatch.context() as patch:
            patch.setattr(np, "diff", lambda *_, **__: 1 / 0)
            assert (await client.post("/filter", content=ramp(1))).status_code == 500
        assert answer_of(await client.post("/filter", content=ramp(2))) == (2, 1)
    assert "ZeroDivisionError" in caplog.text


async def test_a_file_of_a_form_is_loaded(device):
    pytest.importorskip("python_multipart")
    app = fastapi.FastAPI()

    @app.post("/echo")
    async def echo(file: fastapi.UploadFile):
        return (await engine.load(file)).tolist()

    async with ns.Engine(device=device) as engine, in_process(app) as client:
        response = await client.post("/echo", files={"file": saved(np.arange(5))})
    assert response.json() == [0, 1, 2, 3, 4]
