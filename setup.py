"""Declare the C read loop. Everything else about the package is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# As in glue.h: the stable ABI of Python 3.11, which free-threaded builds lack.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "npystream.io.native._extension",
            sources=sorted(glob("npystream/io/native/*.c")),
            depends=sorted(glob("npystream/io/native/*.h")),
            extra_compile_args=["-O3", "-pthread", "-fvisibility=hidden"],
            extra_link_args=["-pthread"],
            py_limited_api=STABLE_ABI,
            # Without a compiler the install goes on, and reads run on the Python loop.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
