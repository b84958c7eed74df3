"""A failed system call gives a correct prefix, then its error, and never a normal end."""

import errno
import itertools
import os

import pytest

BATCH = 2


def read_until_error(reader, samples):
    """Return the samples delivered and the error's code and path, or None for a whole pass."""
    iterator, delivered = iter(reader), 0
    try:
        for batch in iterator:
            delivered = samples.check([batch], delivered)
    except OSError as error:
        failure = (error.errno, error.filename)
    else:
        return delivered, None
    for _ in range(2):
        with pytest.raises(OSError, match=os.path.basename(failure[1])):
            next(iterator)
    return delivered, failure


@pytest.mark.parametrize("persistently", [False, True], ids=["once", "persistently"])
@pytest.mark.parametrize("prefetch", [2, None], ids=["single", "grouped"])
@pytest.mark.parametrize("call", ["open", "fstat", "preadv", "close"])
def test_each_failing_call_is_raised_at_its_place(rig, call, prefetch, persistently):
    # Files whose headers differ are probed, which is what brings in fstat.
    samples = rig.samples(7, big_endian={2, 5})
    # With one worker the calls come in one order, so the sweep reaches them all.
    calls, engine, places = rig.system_calls(), rig.engine(threads=1), set()
    for after in itertools.count():
        calls.fail(call, after, persistently=persistently)
        reader = rig.reader(samples, engine, batch_size=BATCH, prefetch=prefetch)
        delivered, failure = read_until_error(reader, samples)
        reader.close()
        # A file that fails in the search for the first readable sample gets another try.
        failed = [p for thread, p in calls.fired if persistently or thread != "npystream-open"]
        if failed:
            place = samples.paths.index(min(failed))
            assert failure == (errno.EIO, min(failed))
            assert delivered == place - place % BATCH
            places.add(place)
        else:
            assert (delivered, failure) == (len(samples), None)
        if not calls.fired:
            break
    assert places >= ({2, 5} if call == "fstat" or persistently else set(range(7)))


def test_a_file_that_fails_only_in_the_first_search_is_delivered(rig):
    samples, calls = rig.samples(4), rig.system_calls()
    calls.fail("open", 0)
    assert samples.check(rig.reader(samples)) == 4
    assert calls.fired == [("npystream-open", samples.paths[0])]


@pytest.mark.parametrize("place", [0, 5])
def test_a_missing_file_reaches_a_task_bare_and_again(rig, run, place):
    samples = rig.samples(8)
    os.unlink(samples.paths[place])

    async def main():
        async with rig.reader(samples, batch_size=BATCH) as reader:
            iterator = aiter(reader)
            prefix = [await anext(iterator) for _ in range(place // BATCH)]
            for _ in range(3):
                with pytest.raises(FileNotFoundError, match=samples.paths[place]):
                    await anext(iterator)
        return samples.check(prefix)

    assert run(main) == place - place % BATCH


def test_the_earliest_failure_wins_though_a_later_one_came_first(rig):
    samples = rig.samples(4)
    for index in (1, 2):
        os.unlink(samples.paths[index])
    gate = rig.hold_read(samples, 1)
    iterator = iter(rig.reader(samples, prefetch=4))
    samples.check([next(iterator)])
    rig.await_read(2)
    gate.await_arrival()
    gate.open()
    with pytest.raises(FileNotFoundError, match=samples.paths[1]):
        next(iterator)


def test_a_failed_pass_frees_its_memory_and_the_next_one_works(rig):
    samples, calls = rig.samples(8), rig.system_calls()
    reader = rig.reader(samples, batch_size=BATCH)
    calls.fail("preadv", 4)
    iterator = iter(reader)
    with pytest.raises(OSError, match="Input/output"):
        sum(map(len, iterator))
    assert len(calls.fired) == 1
    rig.assert_idle()  # while the iterator and its error are still held
    assert samples.check(reader) == 8
