"""Each classic CUDA pipeline bug gives wrong bytes here, and its fix gives right ones."""

import gc

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("sim")

cupy = pytest.importorskip("cupy")
cupyx = pytest.importorskip("cupyx")

DATA = np.arange(4096).astype("c8")


def upload(sim, stream):
    pinned = cupyx.empty_like_pinned(DATA)
    pinned[:] = DATA
    with stream:
        array = cupy.empty(DATA.shape, DATA.dtype)
    array.data.memset_async(0, array.nbytes, stream)
    sim.stall(stream.ptr, 0.2)
    array.data.copy_from_host_async(pinned.ctypes.data, DATA.nbytes, stream)
    return pinned, array


@pytest.mark.parametrize("wait", [True, False])
def test_reusing_a_pinned_buffer_early_corrupts_the_copy(sim, wait):
    stream = cupy.cuda.Stream(non_blocking=True)
    pinned, array = upload(sim, stream)
    if wait:
        stream.record().synchronize()
    pinned[:] = 0
    stream.synchronize()
    assert np.array_equal(array.get(), DATA) == wait


@pytest.mark.parametrize("wait", [True, False])
def test_reading_before_the_copy_lands_gives_stale_bytes(sim, wait):
    stream = cupy.cuda.Stream(non_blocking=True)
    _pinned, array = upload(sim, stream)
    if wait:
        cupy.cuda.get_current_stream().wait_event(stream.record())
    assert np.array_equal(array.get(), DATA) == wait
    stream.synchronize()


@pytest.mark.parametrize("fence", [True, False])
def test_the_device_pool_reuses_memory_under_a_queued_consumer(sim, fence):
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    _pinned, array = upload(sim, producer)
    producer.synchronize()
    seen = cupy.empty(DATA.shape, DATA.dtype)
    sim.stall(consumer.ptr, 0.2)
    seen.data.copy_from_device_async(array.data, array.nbytes, consumer)
    del array
    gc.collect()
    if fence:
        producer.wait_event(consumer.record())
    with producer:
        cupy.empty(DATA.shape, DATA.dtype).data.memset_async(0, DATA.nbytes, producer)
    cupy.cuda.Device().synchronize()
    assert np.array_equal(seen.get(), DATA) == fence


@pytest.mark.parametrize("dtype", ["c16", "?", "M8[ns]", "U3", "g", "i2,f8"])
def test_any_fixed_size_dtype_can_be_wrapped_and_read_back(dtype):
    host = np.ones(5, dtype)
    raw = cupy.asarray(host.view("u1"))
    assert cupy.ndarray(host.shape, host.dtype, raw.data).get().tobytes() == host.tobytes()


def test_dlpack_shares_memory_on_the_second_device():
    with cupy.cuda.Device(1), cupy.cuda.Stream():
        array = cupy.asarray(DATA)
        shared = cupy.from_dlpack(array)
        assert (shared.device.id, shared.data.ptr) == (1, array.data.ptr)
        assert np.array_equal(shared.get(), DATA)


def test_an_injected_failure_reaches_the_caller(sim):
    sim.fail("hostAlloc", 2)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        cupy.cuda.PinnedMemory(64)


def test_a_cleared_failure_does_not_happen(sim):
    sim.fail("hostAlloc", 2)
    sim.clear_failures()
    assert cupy.cuda.PinnedMemory(64).size == 64
