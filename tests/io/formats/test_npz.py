"""Archives: finding members, inflating them and probing files, against np.load."""

import errno
import io
import os
import struct
import sys
import tracemalloc
import warnings
import zipfile
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from npystream.errors import Error, FormatError, LimitError, MismatchError, UnsupportedDTypeError
from npystream.io.formats import _deflate, _npz
from npystream.io.formats._registry import Parser, find_array
from npystream.io.reading._headers import Headers
from npystream.io.reading._storage_kinds import is_encoded, read_whole
from npystream.io.storage._bytes import MemoryStore
from npystream.io.storage._listing import Listing
from npystream.io.storage._store import StoredFile
from tests.support import internals
from tests.support.builders import Unseekable, npy

X = np.arange(60, dtype="<i4").reshape(6, 10)
Y = np.asfortranarray(np.arange(12, dtype=">f8").reshape(3, 4))
methods = pytest.mark.parametrize("method", [0, 8], ids=["stored", "deflated"])


@pytest.fixture(params=["installed codec", "zlib"])
def codec(request, monkeypatch):
    if request.param == "zlib":
        internals.inflate_with_zlib(monkeypatch)


def pack(members, method=0, *, comment=b"", extra=b"", year=2000, file=io.BytesIO):
    with warnings.catch_warnings(), zipfile.ZipFile(sink := file(), "w") as archive:
        warnings.filterwarnings("ignore", "Duplicate name")
        archive.comment = comment
        for name, content in members.items() if isinstance(members, dict) else members:
            info = zipfile.ZipInfo(name, (year, 1, 1, 0, 0, 0))
            info.extra = extra
            archive.writestr(info, content if isinstance(content, bytes) else npy(content), method)
    return sink.getvalue()


def patch(data, at, form, *values):
    """Overwrite fields of the first directory entry."""
    struct.pack_into(form, data := bytearray(data), data.index(b"PK\1\2") + at, *values)
    return bytes(data)


class Checked(StoredFile):
    def __init__(self, data):
        super().__init__(MemoryStore([memoryview(data)], "a.npz"), 0, len(data))

    def read(self, offset, length):
        assert 0 <= offset <= offset + length <= self.size
        return super().read(offset, length)


def open_archive(file):
    return Parser(1 << 20, _npz).open(file, b"")


def locate(data, member=None):
    return find_array(open_archive(file := Checked(data)), file, member)


def load(data, member=None):
    stored = locate(data, member)
    out = read_whole(Checked(data), stored)
    return np.ndarray(stored.shape, stored.dtype, out, 0, stored.storage.strides)


def fits(stored, data):
    marks, size, exact = stored.signature
    return exact and len(data) == size and all(data[at:].startswith(mark) for at, mark in marks)


def check(data):
    """Hold every member to np.load, and its checksum and marks to the archive's bytes."""
    with np.load(io.BytesIO(data)) as oracle:
        assert open_archive(Checked(data)).members == list(dict.fromkeys(oracle.files))
        for name in [*oracle.files, *oracle.zip.namelist()]:
            try:
                expected = oracle[name]
            except ValueError:
                with pytest.raises(UnsupportedDTypeError, match=r"^a\.npz: member '.*object"):
                    load(data, name)
                continue
            found, stored = load(data, name), locate(data, name)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert found.tobytes() == expected.tobytes()
            marks = stored.signature.marks if stored.signature else ()
            assert not marks or fits(stored, data)
            spans = [(at, at + len(mark)) for at, mark in marks]
            if not is_encoded(stored):
                start, _, (at, seed, _) = stored.storage
                crc = zlib.crc32(data[start : start + found.nbytes], seed)
                assert data[at : at + 4] == crc.to_bytes(4, "little")
                spans += [(at, at + 4), (start, start + found.nbytes)]
            edges = [edge for span in sorted(spans) for edge in span]
            assert edges == sorted(edges)


def test_the_corpus_agrees_with_numpy(corpus, codec):
    paths = sorted(corpus.rglob("*.npz"))
    assert paths
    for path in paths:
        check(path.read_bytes())


@methods
@pytest.mark.parametrize(
    "style",
    [{}, {"file": Unseekable}, {"comment": b"hello"}, {"comment": b"c" * 0xFFFF}],
    ids=["plain", "descriptors", "comment", "longest comment"],
)
def test_generated_archives_agree_with_numpy(method, style, codec):
    record = np.ones(2, [(f"field{k}", "u1") for k in range(200)])
    members = {"x.npy": X, "o.npy": np.array([None]), "bare": Y, "é/ж.npy": record, "e.npy": X[:0]}
    check(pack(members, method, **style))


@methods
def test_zip64_sizes_offsets_and_end_records_are_followed(method, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = pack({"x.npy": X, "y.npy": Y}, method)
    assert b"PK\6\6" in data
    check(data)
    check(data[:-14] + b"\xff" * 12 + b"\0\0")


def test_a_member_past_four_gibibytes_is_found():
    gap, data = 5 << 30, pack({"x.npy": X}, extra=struct.pack("<HHQ", 0x7777, 8, 5 << 30))
    data = patch(data, 42, "<I", 0xFFFFFFFF).replace(b"\x77\x77\x08\0", b"\1\0\x08\0")
    start, end = data.index(b"PK\1\2"), len(data) - 22
    data = data[:end] + struct.pack("<4sQ28xQQ", b"PK\6\6", 44, end - start, gap + start)
    data += struct.pack("<4sIQI", b"PK\6\7", 0, gap + end, 1) + b"PK\5\6" + b"\xff" * 16 + b"\0\0"

    def read(offset, length):
        return (bytes(4096) + data)[offset - gap + 4096 :][:length]

    file = SimpleNamespace(path=None, size=gap + len(data), read=read)
    assert read(open_archive(file).array(file, "x").storage.offset, X.nbytes) == X.tobytes()


def test_names_follow_numpy():
    check(pack([("a", X), ("a.npy", Y), ("b.npy", X), ("b.npy", Y), ("a.npy.npy", X + 1)]))
    legacy = pack({"Q.npy": X}).replace(b"Q.npy", b"\x82.npy")
    check(legacy)
    assert (load(legacy, "é") == X).all()


def unicode_field(name, of=b"Q.npy", version=1):
    return struct.pack("<HHBI", 0x7075, 5 + len(name), version, zlib.crc32(of)) + name


def test_a_member_is_named_by_its_unicode_field_and_found_by_either_name():
    data = pack({"Q.npy": X}, extra=unicode_field("ж.npy".encode()))
    assert open_archive(Checked(data)).members == ["ж"]
    assert all((load(data, name) == X).all() for name in ("ж", "ж.npy", "Q", "Q.npy"))
    if sys.version_info >= (3, 12):
        check(data)


@pytest.mark.parametrize(
    "extra",
    [
        unicode_field(b"z.npy", of=b"renamed since"),
        unicode_field(b"z.npy", version=2),
        unicode_field(b"\xff.npy"),
        unicode_field(b""),
        b"up\1\0\1",
    ],
)
def test_a_stale_or_damaged_unicode_field_is_ignored(extra):
    assert open_archive(Checked(pack({"Q.npy": X}, extra=extra))).members == ["Q"]


def test_what_the_finder_adds_is_no_member():
    added = dict.fromkeys(["__MACOSX/", "__MACOSX/._a.npy", ".DS_Store", "d/.DS_Store"], b"")
    data = pack({"a.npy": X, **added})
    assert open_archive(Checked(data)).members == ["a"]
    assert (load(data) == X).all()


def test_macos_metadata_beside_a_member_is_no_member():
    data = pack({"d/a.npy": X, "d/._a.npy": b"\0\5\26\7", "._b.npy": Y})
    assert open_archive(Checked(data)).members == ["d/a", "._b"]


def test_the_member_may_be_left_out_only_when_there_is_one():
    assert (load(pack({"folder/": b"", "folder/x.npy": X})) == X).all()
    data = pack({"x.npy": X, "y.npy": Y})
    with pytest.raises(MismatchError, match="2 members; pass member= with one of 'x', 'y'"):
        locate(data)
    with pytest.raises(MismatchError, match="no member 'z'; pass member= with one of 'x', 'y'"):
        locate(data, "z")
    with pytest.raises(MismatchError, match="no members"):
        locate(pack({}))


STORED, DEFLATED = pack({"x.npy": X}), pack({"x.npy": X}, 8)
REFUSALS = {
    "encrypted": patch(STORED, 8, "<H", 1),
    "compressed with bzip2": patch(STORED, 10, "<H", 12),
    "the members end at byte": patch(STORED, 20, "<II", 2**31, 2**31),
    "but stores": patch(STORED, 24, "<I", 2**31),
    "can inflate to": patch(DEFLATED, 24, "<I", 2**31),
    "expected a local header": b"PK\3\5" + STORED[4:],
    "different names": STORED.replace(b"x.npy", b"z.npy", 1),
    "truncated file: expected 368": pack({"x.npy": npy(X)[:-1]}),
    "truncated file: expected 368 ": pack({"x.npy": npy(X)[:-1]}, 8),
    "checksum": patch(DEFLATED, 16, "<I", 1),
    "inflates to 368 bytes, expected 369": patch(DEFLATED, 24, "<I", 369),
    "cannot be inflated": DEFLATED[:35] + b"\xff" + DEFLATED[36:],
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_bad_member_is_refused_by_name(cause, codec):
    with pytest.raises(FormatError, match=rf"^a\.npz: member 'x': .*{cause}"):
        load(REFUSALS[cause])


def test_a_directory_beyond_the_file_or_the_limit_is_never_read():
    with pytest.raises(FormatError, match="declares a directory of 2147483648 bytes"):
        locate(STORED[:-10] + struct.pack("<IIH", 2**31, 0, 0))
    end = b"PK\5\6" + struct.pack("<8xIIH", 2**31, 0, 0)

    def read(offset, length):
        assert length < 1 << 17
        return end.rjust(length, b"\0")

    with pytest.raises(LimitError, match="max_header"):
        open_archive(SimpleNamespace(path=None, size=2**31 + len(end), read=read))


@methods
def test_truncation_at_every_byte_is_recognised(method):
    data = pack({"x.npy": X, "y.npy": Y}, method, comment=b"note")
    for size in range(len(data)):
        with pytest.raises(FormatError, match=r"^a\.npz: truncated or half-written"):
            locate(data[:size], "x")


def test_damage_to_any_byte_of_a_deflated_archive_is_refused_or_harmless(codec):
    for at in range(len(DEFLATED)):
        for flip in (0x01, 0xFF):
            data = bytearray(DEFLATED)
            data[at] ^= flip
            try:
                found = load(bytes(data))
            except Error:
                continue
            assert found.tobytes() == X.tobytes()


def test_a_bomb_stops_at_its_declared_size(codec):
    data = patch(pack({"x.npy": npy(X) + bytes(16 << 20)}, 8), 24, "<I", len(npy(X)))
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="inflates past its declared size of 368"):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("values", [1, 256])
@pytest.mark.parametrize("length", [0, 1, 700, 2500])
def test_ranges_are_gathered_across_pieces(length, values, codec, monkeypatch):
    monkeypatch.setattr(_deflate, "_STEP", 1000)
    rng = np.random.default_rng(0)
    content = npy(rng.integers(0, values, 200_000, dtype=np.uint8))
    data, last = pack({"x.npy": content}, 8), len(content) - length
    offsets = np.array([last, 999, 0, 1000, 999, *rng.integers(0, last, 30)])
    out = np.empty(len(offsets) * length, np.uint8)
    start, _, size, codec = locate(data).storage
    decoder = codec.decoder(Checked(data), start, size)
    for _ in range(2):  # the second time, it has to go back
        out[:] = 0
        decoder.gather(offsets - codec.start, length, out)
        assert out.tobytes() == b"".join(content[at : at + length] for at in offsets)
    decoder.finish()
    with pytest.raises(ValueError, match="within the member"):
        decoder.gather(offsets + 1, length or 1, out)


def test_contents_and_times_make_no_difference_to_a_stored_member():
    one, two = (
        pack({"x.npy": X + k, "y.npy": Y + k}, year=2000 + k, extra=b"UT\5\0\1" + bytes([k] * 4))
        for k in (1, 2)
    )
    assert len({locate(one, "x"), locate(two, "x")}) == 1
    assert fits(locate(one, "x"), two)


def test_an_archive_that_fits_the_marks_has_the_same_layout():
    data = pack({"x.npy": X, "y.npy": X}, comment=b"note")
    stored = locate(data, "x")
    assert not fits(stored, pack({"y.npy": X, "x.npy": X}, comment=b"note"))
    assert not fits(stored, pack({"x.npy": X, "x.npz": X}, comment=b"note"))
    for at in range(len(data)):
        other = data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]
        assert not fits(stored, other) or locate(other, "x") == stored


def test_what_cannot_be_guessed_or_checked_says_so():
    assert locate(pack({f"{k}.npy": X for k in range(256)}), "3").signature is not None
    assert locate(pack({f"{k}.npy": X for k in range(257)}), "3").signature is None
    assert locate(DEFLATED).signature is None
    assert locate(pack({"x.npy": npy(X) + b"more"})).storage.checksum is None


@pytest.fixture(params=[True, False], ids=["native", "python"])
def store(request, tmp_path, monkeypatch):
    if not request.param:
        internals.switch_off_extension(monkeypatch)
    files = {
        "a.npy": pack({"x.npy": X}),
        "b": pack({"x.npy": X + 1}),
        "c.npz": pack({"x.npy": Y}),
        "d.npz": npy(X),
        "e.npz": pack({"x.npy": X}, 8),
        "f.npz": pack({"x.npy": X + 1}, 8),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    paths = [str(tmp_path / name) for name in [*files, "missing"]]
    return Listing.of(paths, str(tmp_path)).store()


def test_probe_knows_archives_by_their_magic(store):
    found = Headers(store, 1 << 20).probe(np.arange(7), None, None)
    assert found.which[0] == found.which[1]
    assert len(set(found.which[1:6])) == 5
    assert {k: error.errno for k, error in found.errors.items()} == {6: errno.ENOENT}
    error = Headers(store, 1 << 20).probe(np.arange(6), None, "x").errors
    assert list(error) == [3]
    assert isinstance(error[3], MismatchError)
    assert "plain .npy" in str(error[3])


def test_held_files_are_opened_once(store):
    before = len(os.listdir("/dev/fd"))
    with store.holding(np.array([0, 0, 6])):
        os.unlink(store.listing.path(0))
        found = Headers(store, 1 << 20).probe(np.array([0, 6]), None, "x")
        assert list(found.errors) == [1]
        file = StoredFile(store, 0, int(found.stamps[0, 0]))
        assert file.read(found.kinds[0].storage.offset, X.nbytes) == X.tobytes()
    assert len(os.listdir("/dev/fd")) == before
    with pytest.raises(FileNotFoundError):
        file.read(0, 1)


def test_a_file_counts_bytes_and_refuses_a_short_read(store):
    file = StoredFile(store, 3, 10_000)
    assert file.read(1, 5) == b"NUMPY"
    assert store.bytes_read == 5
    with pytest.raises(FormatError, match="cut short"):
        file.read(0, 10_000)
