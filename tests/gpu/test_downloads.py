"""Copies from the GPU are pinned, follow the caller's stream, and overlap the writes."""

import os
import tracemalloc

import anyio
import numpy as np
import pytest

import npystream as ns
from npystream.engine.scheduling._defaults import default_engine
from npystream.memory import _outgoing
from npystream.memory._downloads import Downloads
from tests.support.harness import until
from tests.support.samples import noise
from tests.support.saving import WAYS, joined, lent, saved_by_numpy, state_of

SIZE = 1 << 20
SEVENS = np.full((4, SIZE // 4), 7, "u1")


async def by_to_host(engine, path, data):
    np.save(path, await data.to_host())


@pytest.mark.parametrize("way", [*WAYS, by_to_host])
async def test_a_copy_follows_the_callers_stream_and_holds_up_no_load(rig, cupy, tmp_path, way):
    engine, path = rig.engine(threads=1), tmp_path / "out.npy"
    tensor, stream = await engine.load(0 * SEVENS), cupy.cuda.Stream(non_blocking=True)
    # Allocating may wait for a busy stream, so it comes first.
    await way(engine, path, tensor)
    await engine.load(SEVENS)
    slow = rig.hold_stream(stream.ptr)
    cupy.cuda.runtime.memsetAsync(tensor.data.data.ptr, 7, SIZE, stream.ptr)
    path.unlink()
    with stream:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(way, engine, path, tensor)
            await until(lambda: engine.stats().host_bytes, "the copy to be queued")
            assert (await engine.load(SEVENS)).shape == SEVENS.shape
            assert slow.holding
            assert not path.exists()
            slow.open()
    assert state_of(path, SEVENS) == "new"


async def test_encode_follows_the_stream_of_its_call(rig, cupy, stall):
    tensor, stream = lent(rig, 0 * SEVENS), cupy.cuda.Stream(non_blocking=True)
    stall(stream, 0.05)
    cupy.cuda.runtime.memsetAsync(tensor.data.data.ptr, 7, SIZE, stream.ptr)
    with stream:
        chunks = ns.encode(tensor.data)
    assert await joined(chunks) == saved_by_numpy(SEVENS)
    default_engine("cuda:0").close()


async def test_a_write_follows_pytorchs_current_stream(rig, torch, tmp_path):
    stream, values = (
        torch.cuda.Stream(),
        torch.zeros(SEVENS.shape, dtype=torch.uint8, device="cuda"),
    )
    values.add_(0)
    torch.cuda.synchronize()
    slow = rig.hold_stream(stream.cuda_stream)
    with torch.cuda.stream(stream):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rig.engine().save, tmp_path / "out", values.add_(7))
            await anyio.sleep(0.2)
            slow.open()
    assert state_of(tmp_path / "out", SEVENS) == "new"


async def test_copies_go_on_while_the_disk_is_busy(rig, cupy, tmp_path):
    tensor, engine = lent(rig, SEVENS), rig.engine()
    async with ns.Writer(tmp_path / "out", engine=engine) as writer:
        disk = rig.hold_call(os, "pwritev")
        for value in (1, 2, 3):
            await writer.write(tensor)
            cupy.cuda.runtime.memsetAsync(tensor.data.data.ptr, value, SIZE, 0)
        await disk.arrival()
        assert engine.stats().host_bytes == 3 * SIZE
        disk.open()
    assert np.load(tmp_path / "out")[::4, -1].tolist() == [7, 1, 2]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:, 0],
        lambda a: a[::-3, 5:1:-1, ::2],
        lambda a: a.transpose(0, 2, 1),
        lambda a: a[None, :, 7, 7],
        lambda a: a.reshape(2, -1, 64)[:, 1:, :3],
    ],
)
async def test_a_slice_is_gathered_a_piece_at_a_time(cupy, tmp_path, view):
    values = noise("u2", (1024, 64, 64))
    array = view(ns.Tensor(values, device="cuda:0").data)
    with ns.Engine(device="cpu", host_memory="512KiB") as engine:
        await engine.save(tmp_path / "out", array)  # so that its slots exist
        tracemalloc.start()
        try:
            await engine.save(tmp_path / "out", array)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (tmp_path / "out").read_bytes() == saved_by_numpy(np.ascontiguousarray(view(values)))
    assert peak < values.nbytes // 4


async def test_no_memory_to_gather_an_array_fails_only_its_file(rig, cupy, tmp_path):
    def fail(*_):
        raise MemoryError

    engine, array = rig.engine(), lent(rig, SEVENS).data
    rig.patch.setattr(_outgoing, "extent_of", fail)
    for data in (array.T, {"first": array, "second": array.T}):
        with pytest.raises(MemoryError):
            await engine.save(tmp_path / "out", data)
    assert not (tmp_path / "out").exists()
    await engine.save(tmp_path / "out", array)
    assert state_of(tmp_path / "out", SEVENS) == "new"


async def test_a_save_does_not_wait_for_its_own_memory_to_come_back(rig, cupy, tmp_path):
    def fail(*_):
        raise MemoryError

    rig.patch.setattr(Downloads, "slot", fail)
    with anyio.fail_after(5), pytest.raises(MemoryError):
        await rig.engine().save(tmp_path / "out", lent(rig, SEVENS))


async def test_copies_land_in_pinned_memory(rig, sim, tmp_path):
    kinds, copy = [], sim.memcpyAsync

    def noting(target, *arguments):
        kinds.append(sim.pointerGetMemoryType(target))
        copy(target, *arguments)

    tensor = lent(rig, SEVENS)
    rig.patch.setattr(sim, "memcpyAsync", noting)
    await rig.engine().save(tmp_path / "out", tensor)
    assert kinds == [1]  # cudaMemoryTypeHost


@pytest.mark.parametrize(
    "call", ["streamCreateWithFlags", "hostAlloc", "streamWaitEvent", "memcpyAsync", "eventRecord"]
)
@pytest.mark.parametrize("way", WAYS)
async def test_a_failed_cuda_call_leaves_no_file_and_spares_the_engine(
    rig, sim, tmp_path, way, call
):
    tensor, engine = lent(rig, SEVENS), await rig.engine().__aenter__()
    (folder := tmp_path / "saved").mkdir()
    sim.fail(call, 1)
    with pytest.raises(ns.DeviceError):
        await way(engine, folder / "out", tensor)
    sim.clear_failures()
    assert not os.listdir(folder)
    await way(engine, folder / "out", tensor)
    assert state_of(folder / "out", SEVENS) == "new"
