"""Arguments for the commands, and what they answer."""

import json

from tests.support import hdf5_files, zarr_stores
from tests.support.samples import noise


def write(folder, layout, count=2):
    """Write files or groups with the members ``g/x`` and ``y``. Return a glob for them."""
    folder.mkdir(exist_ok=True)
    for k in range(count):
        arrays = {"g/x": noise(">f4", (6, 4), k), "y": noise("u1", (5,), k)}
        if layout in hdf5_files.LAYOUTS:
            hdf5_files.save(folder / f"{k}.h5", arrays, **hdf5_files.LAYOUTS[layout])
            continue
        for member, values in arrays.items():
            options = {"member": member, **zarr_stores.LAYOUTS[layout]}
            zarr_stores.save(folder / f"{k}.zarr", values, (3,) * values.ndim, **options)
    return folder / ("*.h5" if layout in hdf5_files.LAYOUTS else "*.zarr")


def remote(server, folder, name=""):
    zarr_stores.publish(server, folder, "d")
    return [
        f"s3://bucket/d/{name}",
        *(f"--store-option={k}={v}" for k, v in server.options.items()),
    ]


def result_of(outcome, status=0):
    assert outcome[0] == status, outcome[2]
    return json.loads(outcome[1])
