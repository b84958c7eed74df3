"""Arrays to save, the ways of saving them, and what a folder holds afterwards."""

import io
import os

import numpy as np

import npystream as ns

OLD = b"what was there before"


class Sink:
    """An async file that takes at most ``most`` bytes at a time."""

    def __init__(self, most=None):
        self.file, self._most = io.BytesIO(), most

    async def write(self, data):
        return self.file.write(data[: self._most])


def on(device, array):
    """Return an array as a caller on that device would have it."""
    return array if device == "cpu" else ns.Tensor(array, device=device)


def lent(rig, array):
    """Like `on`, but in memory that is freed as soon as it is dropped, as a rig demands."""
    with ns.Engine(device=rig.device, threads=1) as engine:
        (batch,) = ns.Reader(array, batch_size=len(array), engine=engine)
    return batch


def saved_by_numpy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


async def joined(chunks):
    return b"".join([chunk async for chunk in chunks])


async def by_save(engine, path, data):
    await engine.save(path, data)


async def by_archive(engine, path, data):
    await engine.save(path, {"x": data}, compress=True)


async def by_writer(engine, path, data):
    async with ns.Writer(path, engine=engine) as writer:
        await writer.write(data)


async def by_index(engine, path, data):
    count = data.shape[0]
    async with ns.Writer(path, length=count, engine=engine) as writer:
        await writer.write(data, np.arange(count)[::-1])
        await writer.write(data, np.arange(count))


WAYS = [by_save, by_archive, by_writer, by_index]


def state_of(path, wanted):
    """Say whether a path has the old file or the whole new one. Anything else fails."""
    if (content := path.read_bytes()) == OLD:
        return "old"
    found = np.load(io.BytesIO(content))
    np.testing.assert_array_equal(found if isinstance(found, np.ndarray) else found["x"], wanted)
    return "new"


def is_alone(path):
    return os.listdir(path.parent) == [path.name]
