"""Fixtures for the tests of reading."""

import os

import pytest

from tests.support.page_cache import cached, evict
from tests.support.samples import write


@pytest.fixture
def disk(tmp_path):
    """A folder whose files can leave the page cache, and be read past it."""
    path = write(tmp_path / "trial", "u1", (8192,))
    evict(path)
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
        usable = not cached(path, 0)
    except OSError:
        usable = False
    path.unlink()
    if not usable:
        pytest.skip("the temporary folder's file system has no direct I/O")
    return tmp_path
