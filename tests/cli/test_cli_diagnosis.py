"""The rules by which ``npystream bench`` turns measurements into advice."""

import numpy as np
import pytest

from npystream._trace import Event
from npystream.cli._advice import Run, advise
from npystream.cli._ceilings import tables
from npystream.cli._diagnosis import Evidence, Stage, diagnose, self_times
from npystream.cli._recipe import Recipe
from npystream.cli._tuning import candidates, choose
from npystream.cli._workload import Setup, Workload
from npystream.io.storage._listing import Listing

BLOCKED = {"read": Stage(9, 1, 1), "parse": Stage(1, 1, 1)}
INFLATING = {"read": Stage(2, 1, 1), "finish": Stage(3, 3, 1), "wait": Stage(9, 0, 1)}


@pytest.mark.parametrize(
    ("consumer", "read", "link", "cached", "stages", "name", "words"),
    [
        (0.95, 0.2, 0.1, True, BLOCKED, "consumer", "95%"),
        (0.95, 0.8, 0, False, BLOCKED, "consumer", "95%"),
        (0.55, 0.1, 0.1, True, BLOCKED, "consumer", "55%"),
        (0.55, 0.8, 0.1, False, BLOCKED, "storage", "80%"),
        (0.75, 0.98, 0, False, BLOCKED, "storage", "98%"),
        (0, 0.75, 0.9, False, BLOCKED, "link", "90%"),
        (0, 0.9, 0.75, True, BLOCKED, "CPU", "page cache"),
        (0, 0.7, 0, False, INFLATING, "storage", "70%"),
        (0, 1.3, 0, False, BLOCKED, "storage", "130%"),
        (0.3, 0.4, 0.2, False, BLOCKED, "storage", "wait for reads"),
        (0, 0.4, 0, True, BLOCKED, "CPU", "'read'"),
        (0, 0.69, 0, False, INFLATING, "CPU", "'finish' takes 75%"),
        (0, 0, 0, False, {}, "CPU", "no stage"),
        (0, None, 0, False, BLOCKED, "storage", "wait for reads"),
        (0, None, 0, True, INFLATING, "CPU", "'finish' takes 75%"),
    ],
)
def test_the_bottleneck_follows_the_evidence(consumer, read, link, cached, stages, name, words):
    found = diagnose(
        Evidence(consumer=consumer, read=read, link=link, memory=0.1, cached=cached, stages=stages)
    )
    assert (found.name, words in found.reason) == (name, True)


@pytest.mark.parametrize(("read", "words"), [(0.6, "memory copy"), (0.8, "page cache")])
def test_memory_is_blamed_only_when_no_other_ceiling_is_near(read, words):
    evidence = Evidence(consumer=0, read=read, link=0, memory=0.95, cached=True, stages=BLOCKED)
    assert words in diagnose(evidence).reason


@pytest.mark.parametrize(("consumer", "words"), [(0, "h5py"), (0.9, "its own steps")])
def test_h5py_is_blamed_only_when_no_limit_is_near(consumer, words):
    shares = {"consumer": consumer, "read": None, "link": 0, "memory": 0.1}
    assert words in diagnose(Evidence(**shares, cached=True, stages=BLOCKED, h5py=True)).reason


def test_nested_time_is_counted_once_and_threads_apart():
    events = [
        Event("read", 1, "a", 2, 4, 1),
        Event("parse", 1, "a", 1, 5, 3),
        Event("read", 1, "a", 5, 8, 1),
        Event("schedule", 1, "a", 0, 10, 6),
        Event("read", 2, "b", 1, 3, 2),
    ]
    expected = {"schedule": Stage(3, 2, 1), "read": Stage(7, 4, 3), "parse": Stage(2, 2, 1)}
    assert self_times(events) == expected


@pytest.mark.parametrize(
    ("given", "other", "wins"),
    [
        ([99, 100, 101], [110, 120, 130], True),
        ([99, 100, 101], [102, 103, 104], False),
        ([80, 100, 125], [120, 130, 140], False),
        ([99, 100, 101], [50, 60, 70], False),
    ],
)
def test_settings_win_only_beyond_the_noise(given, other, wins):
    rates = {Setup(): given, Setup(threads=8): other}
    assert choose(rates, Setup()) == (Setup(threads=8) if wins else Setup())


@pytest.mark.parametrize("given", [Setup(), Setup(direct=True), Setup(mmap=True, threads=2)])
def test_candidates_are_few_and_valid(given):
    setups = candidates(given, "cuda:0", 4)
    assert setups[0] == given
    assert len(set(setups)) == len(setups) <= 9
    assert not any(setup.direct and setup.mmap for setup in setups)


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("size", [7, 64, 10_000])
def test_the_read_ceiling_reads_every_data_byte_once(tmp_path, rows, size):
    paths = [str(tmp_path / f"{length}.npy") for length in (3, 0, 11)]
    for path, length in zip(paths, (3, 0, 11), strict=True):
        np.save(path, np.zeros((length, 5), "f4"))
    counts = np.zeros((3, 400), int)
    for table in tables(Workload.of(Listing.of(paths, ""), Recipe(rows=rows)), size):
        for file, offset, length, _, dest in table:
            counts[file, offset : offset + length] += 1
            assert 0 <= dest <= 2 * size - length
    for found, length in zip(counts, (3, 0, 11), strict=True):
        assert found.tolist() == [128 <= at < 128 + 20 * length for at in range(400)]


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (2, 5), (4, 4)])
def test_the_read_ceiling_reads_the_windows(tmp_path, window, stride):
    np.save(path := str(tmp_path / "a.npy"), np.zeros((11, 5), "f4"))
    work = Workload.of(Listing.of([path], ""), Recipe(rows=True, window=window, stride=stride))
    (table,) = tables(work, 10_000)
    starts = range(0, 11 - window + 1, stride)
    assert table[:, 1:3].tolist() == [[128 + 20 * start, 20 * window] for start in starts]


@pytest.mark.parametrize(
    ("limit", "words", "fitting", "unfitting"),
    [
        ("read", "larger files", Run(files=9), Run(files=9, rows=True)),
        ("read", "larger files", Run(files=9), Run(files=9, sample_bytes=2**24)),
        ("read", "--threads", Run(few_threads=True), Run()),
        ("read", "C read loop", Run(native=False), Run()),
        ("schedule", "--batch-size", Run(batches=2), Run(batches=1)),
        ("parse", "one shape", Run(headers_differ=True), Run()),
        ("storage", "cache", Run(), Run(uncached=True)),
        ("waiting", "--tune", Run(), Run(tuned=True)),
        ("link", "--ragged keep", Run(padded=True), Run()),
        ("finish", "uncompressed", Run(deflated=True), Run(fortran=True)),
        ("finish", "C order", Run(fortran=True), Run(swapped=True)),
        ("finish", "byte order", Run(swapped=True), Run(cast=True)),
        ("finish", "--cast", Run(cast=True), Run(deflated=True)),
        ("finish", "LZ4", Run(codecs=frozenset(["deflate"])), Run(codecs=frozenset(["lz4"]))),
    ],
)
def test_advice_is_given_only_where_it_fits(limit, words, fitting, unfitting):
    assert words in advise(limit, fitting)
    assert words not in advise(limit, unfitting)
    assert advise(limit, unfitting)
