"""The real KvikIO runs on the simulator's stand-in driver."""

import numpy as np
import pytest


@pytest.mark.usefixtures("sim")
def test_kvikio_reads_into_device_memory(tmp_path):
    import cupy
    import kvikio

    data = np.arange(4096).astype("c8")
    np.save(tmp_path / "a.npy", data)
    array = cupy.empty(data.shape, data.dtype)
    with kvikio.CuFile(tmp_path / "a.npy") as file:
        assert file.pread(array, file_offset=128, task_size=4096).get() == data.nbytes
    assert np.array_equal(array.get(), data)
