"""Stream NumPy files into typed CPU and GPU batches: ``async for batch in Reader("scans/")``."""

from npystream.datasets._combine import concat, mix, split, subset
from npystream.datasets._sources import Files, Rows
from npystream.datasets.order._blocks import Blocks
from npystream.dtypes._enums import EnumDType
from npystream.engine.reader._feed import Feed
from npystream.engine.reader._reader import Reader
from npystream.engine.scheduling._defaults import encode, load, load_all, save
from npystream.engine.scheduling._engine import Engine
from npystream.engine.scheduling._writer import Writer
from npystream.errors import (
    ClosedError,
    DataWarning,
    DeviceError,
    Error,
    FormatError,
    InvalidDTypeError,
    LimitError,
    MismatchError,
    UnsupportedDTypeError,
)
from npystream.io.formats._registry import Raw
from npystream.io.reading._boxes import Box, RandomCrop
from npystream.io.storage._filelist import FileList
from npystream.io.storage._stores import Remote
from npystream.memory._batch import Batch
from npystream.memory._tensor import Tensor

__all__ = [
    "Batch",
    "Blocks",
    "Box",
    "ClosedError",
    "DataWarning",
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
    "RandomCrop",
    "Raw",
    "Reader",
    "Remote",
    "Rows",
    "Tensor",
    "UnsupportedDTypeError",
    "Writer",
    "concat",
    "encode",
    "load",
    "load_all",
    "mix",
    "save",
    "split",
    "subset",
]

# Tracebacks and pickles then show the public names, which are the ones that stay.
for _name in __all__:
    globals()[_name].__module__ = __name__
