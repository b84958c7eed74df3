"""The decoding loop by itself, on sound and spoiled chunks, and on tables that are out of bounds.

Each chunk is given in memory of its own, so that the sanitizers see any access past its end.
"""

import io
import zlib

import google_crc32c
import h5py
import numcodecs
import numpy as np
import pytest

from npystream.errors import FormatError
from npystream.io import native
from npystream.io.formats._codec_libraries import native_chain
from npystream.io.formats._codecs import Chain, Codec
from npystream.io.formats._hdf5_chunks import codec_of
from tests.support.hdf5_files import FILTERS, add

pytestmark = pytest.mark.skipif(not native.BUILT, reason="needs the C extension")
VALUES = (np.arange(1003) // 7).astype("<i4")
PLAIN = VALUES.tobytes()
OF_ZARR = {
    "gzip": lambda: numcodecs.GZip().encode(PLAIN),
    "lz4": lambda: numcodecs.LZ4().encode(PLAIN),
    "crc32c": lambda: PLAIN + google_crc32c.value(PLAIN).to_bytes(4, "little"),
}
CASES = [*[("hdf5", name) for name in FILTERS], *[("zarr", name) for name in OF_ZARR]]


def encoded(library, name):
    """Return a chain, and the values as its reference library encodes them."""
    if library == "zarr":
        return Chain((Codec(name),), len(PLAIN), len(PLAIN)), bytes(OF_ZARR[name]())
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = add(file, "x", VALUES, chunks=VALUES.shape, **FILTERS[name]).id
        plist = dataset.get_create_plist()
        filters = map(plist.get_filter, range(plist.get_nfilters()))
        codecs = tuple(codec_of(number, values) for number, _, values, _ in filters)
        skipped, data = dataset.read_direct_chunk((0,))
    assert not skipped
    return Chain(codecs, len(PLAIN), len(PLAIN)), data


def run(chain, data, chunks, copies, steps=((4, 4),), size=None, kept=()):
    out, faults = np.zeros(size or len(PLAIN), "u1"), np.zeros(len(chunks), "i8")
    native.extension.decode_chunks(
        *native_chain(chain.codecs),
        chain.nbytes,
        chain.room,
        np.frombuffer(data, "u1").copy(),
        np.array(chunks, "i8"),
        kept,
        np.array(copies, "i8"),
        np.array(steps, "i8"),
        4,
        out,
        faults,
    )
    return out.tobytes(), faults.tolist()


def decode(chain, data, *, backwards=False):
    """Decode into the output itself; or ``backwards``, into a spare buffer to copy from."""
    copy, steps = ([len(PLAIN) - 4, 0], [(-4, 4)]) if backwards else ([0, 0], [(4, 4)])
    out, (fault,) = run(chain, data, [[0, len(data), 0, -1, 1]], [[*copy, len(VALUES)]], steps)
    return None if fault else np.frombuffer(out, "<i4")[:: -1 if backwards else 1].tobytes()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_sound_chunk_is_decoded_in_the_loop(case):
    chain, data = encoded(*case)
    assert decode(chain, data) == decode(chain, data, backwards=True) == PLAIN


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_spoiled_chunk_is_a_fault_or_what_python_decodes(case):
    chain, data = encoded(*case)
    rng = np.random.default_rng(0)
    for cut in [*range(min(40, len(data))), *rng.integers(len(data), size=20)]:
        assert decode(chain, data[:cut]) is None
    for turn in range(200):
        spoiled = bytearray(data)
        for at in rng.integers(len(data) if turn % 2 else 24, size=rng.integers(1, 4)):
            spoiled[at] = rng.choice([0, 1, 127, 255, spoiled[at] ^ 8])
        found = decode(chain, spoiled, backwards=turn % 4 > 1)
        try:
            wanted = chain.undo(bytes(spoiled)).tobytes()
        except FormatError:
            continue
        # LZ4 copies what was in the output before, if a match's offset is 0.
        assert found in (None, wanted) or "lz4" in case[1] or "blosc" in case[1]


def test_a_fault_spares_the_other_chunks_and_a_kept_one_is_whole():
    chain, data = Chain((Codec("zlib"),), len(PLAIN), len(PLAIN)), zlib.compress(PLAIN)
    chunks = [[1, len(data) - 1, 0, -1, 1], [0, len(data), 0, 0, 2], [0, -1, 0, 0, 3]]
    kept = (np.zeros(len(PLAIN), "u1"),)
    out, faults = run(chain, data, chunks, [[28, 0, 1], [56, 4, 1], [84, 8, 1]], size=12, kept=kept)
    assert (np.frombuffer(out, "<i4").tolist(), faults) == ([0, 2, 3], [1, 0, 0])
    assert kept[0].tobytes() == PLAIN


WHOLE, ALL = [0, len(PLAIN), 0, -1, 1], [0, 0, len(VALUES)]


@pytest.mark.parametrize(
    ("chunk", "copy"),
    [
        ([1, *WHOLE[1:]], ALL),
        ([-1, *WHOLE[1:]], ALL),
        ([2**63 - 1, *WHOLE[1:]], ALL),
        ([0, -1, 0, -1, 1], ALL),
        ([*WHOLE[:3], 0, 1], ALL),
        ([*WHOLE[:4], 2], ALL),
        ([*WHOLE[:4], -1], ALL),
        *[(WHOLE, [at, 0, len(VALUES)]) for at in (-4, 1, 2**63 - 1)],
        *[(WHOLE, [0, at, len(VALUES)]) for at in (-4, 1, 2**63 - 1)],
        *[(WHOLE, [0, 0, count]) for count in (0, -1, len(VALUES) + 1, 2**62)],
    ],
    ids=str,
)
def test_a_table_that_is_out_of_bounds_is_refused(chunk, copy):
    with pytest.raises(ValueError, match="out of bounds"):
        run(Chain((), len(PLAIN), len(PLAIN)), PLAIN, [chunk], [copy])
