"""Print the driver's major CUDA version if a GPU can be used, and nothing otherwise.

Run this as a process of its own: a driver, once loaded, cannot be replaced by the simulator's.
"""

import ctypes


def cuda_version() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


if __name__ == "__main__":
    print(cuda_version() or "", end="")
