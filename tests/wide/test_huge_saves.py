"""Files past 4 GiB, from arrays that take no memory."""

import shutil
import zipfile

import numpy as np
import pytest

import npystream as ns

ROW = np.arange(1 << 20, dtype="u4")
ROWS = np.broadcast_to(ROW, (1025, len(ROW)))

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def path(tmp_path):
    if shutil.disk_usage(tmp_path).free < 2 * ROWS.nbytes:
        pytest.skip("needs 9 GB of disk")
    yield tmp_path / "out"
    (tmp_path / "out").unlink(missing_ok=True)


def test_a_writer_places_a_row_past_4_gib(path):
    with ns.Writer(path, length=len(ROWS) + 1) as writer:
        writer.write_sync(ROW[None, ::-1], [len(ROWS)])
        writer.write_sync(ROWS)
    found = np.load(path, mmap_mode="r")
    assert found.shape == (1026, len(ROW))
    assert (found[-2] == ROW).all()
    assert (found[-1] == ROW[::-1]).all()


async def test_an_archive_holds_members_past_4_gib(path):
    await ns.save(path, {"rows": ROWS, "after": ROW})
    with np.load(path) as found, zipfile.ZipFile(path) as archive:
        assert (found["after"] == ROW).all()
        assert archive.testzip() is None
    assert (ns.Rows(path, member="rows")[-1] == ROW).all()
