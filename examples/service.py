"""A web service that batches complex signals of any length and answers each with an array.

pip install fastapi uvicorn
python examples/service.py
curl --data-binary @signal.npy -o filtered.npy http://127.0.0.1:8000/filter
"""

import argparse
import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

import npystream as ns

BATCH_SIZE = 32
MAX_UPLOAD = "1MiB"


def model(batch: ns.Batch) -> list[np.ndarray]:
    """Stand in for a real model, which would take ``batch.torch()`` or ``batch.data``."""
    filtered = np.diff(batch.numpy(), axis=1, prepend=np.complex64(0))
    # Each signal was padded to the batch's longest, and `shapes` has its own length.
    return [row[:length] for row, (length,) in zip(filtered, batch.shapes, strict=True)]


async def answer_batches(reader: ns.Reader) -> None:
    """Run the model on each batch. An item's tag is the future that its request awaits."""
    async with reader:  # Leaving closes the feed, so a failed device turns new requests away.
        async for batch in reader:
            try:
                results = await asyncio.to_thread(model, batch)
            except Exception:
                logging.getLogger(__name__).exception("the model failed on a batch")
                results = [None] * len(batch)
            for answer, result in zip(batch.tags, results, strict=True):
                if not answer.done():  # A request that timed out has cancelled its future.
                    answer.set_result((result, len(batch)))


def create_app(device: str, timeout: float, max_wait: float) -> FastAPI:
    engine = ns.Engine(device=device, max_upload=MAX_UPLOAD)
    feed = ns.Feed(shape=(None,), dtype="complex64", ragged="pad", max_wait=max_wait)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        async with engine:
            reader = ns.Reader(feed, batch_size=BATCH_SIZE, engine=engine)
            answering = asyncio.create_task(answer_batches(reader))
            try:
                yield  # uvicorn comes back here once every accepted request has been answered.
            finally:
                feed.close()
                await answering

    app = FastAPI(lifespan=lifespan)

    @app.post("/filter")
    async def filter_signal(request: Request) -> StreamingResponse:
        answer = asyncio.get_running_loop().create_future()
        queued = False
        try:
            async with asyncio.timeout(timeout):
                await feed.put(request.stream(), tag=answer)
                queued = True
                result, batch_size = await answer
        except TimeoutError:
            status = 504 if queued else 408
            raise HTTPException(status, "timed out", {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(400, "the upload was cut off") from None
        except ns.LimitError as error:
            raise HTTPException(413, str(error)) from None
        except (ns.ClosedError, ns.DeviceError):
            raise HTTPException(503, "the service is unavailable") from None
        except ns.Error as error:
            raise HTTPException(400, str(error)) from None
        if result is None:
            raise HTTPException(500, "the model failed")
        return StreamingResponse(
            ns.encode(result),
            headers={"Batch-Size": str(batch_size)},
            media_type="application/octet-stream",
        )

    @app.get("/stats")
    async def stats() -> dict[str, int | float]:
        return asdict(engine.stats())

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds for one request")
    parser.add_argument("--max-wait", type=float, default=0.005, help="seconds to fill a batch")
    options = parser.parse_args()
    app = create_app(options.device, options.timeout, options.max_wait)
    uvicorn.run(app, host=options.host, port=options.port)


if __name__ == "__main__":
    main()
