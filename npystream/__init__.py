"""Stream NumPy files into typed CPU and GPU batches: ``async for batch in Reader("scans/")``."""

from npystream.dtypes._enums import EnumDType
from npystream.engine._engine import Engine, load
from npystream.engine._feed import Feed
from npystream.engine._reader import Reader
from npystream.engine._sources import Files, Rows
from npystream.errors import (
    ClosedError,
    DeviceError,
    Error,
    FormatError,
    InvalidDTypeError,
    LimitError,
    MismatchError,
    UnsupportedDTypeError,
)
from npystream.io._filelist import FileList
from npystream.io._remote import Remote
from npystream.memory._batch import Batch
from npystream.memory._tensor import Tensor

__all__ = [
    "Batch",
    "ClosedError",
    "DeviceError",
    "Engine",
    "EnumDType",
    "Error",
    "Feed",
    "FileList",
    "Files",
    "FormatError",
    "InvalidDTypeError",
    "LimitError",
    "MismatchError",
    "Reader",
    "Remote",
    "Rows",
    "Tensor",
    "UnsupportedDTypeError",
    "load",
]

# Tracebacks and pickles then show the public names, which are the ones that stay.
for _name in __all__:
    globals()[_name].__module__ = __name__
