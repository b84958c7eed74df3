"""What a state knows its data by. Those in ``fixtures`` must go on loading in every release."""

import importlib
import json
import os
import pickle

import numpy as np
import pytest

import npystream as ns
from tests.datasets.order.frozen_data import reader_for, rest_of
from tests.support.paths import FIXTURES
from tests.support.samples import write, write_many


def frozen(*names):
    texts = [(FIXTURES / name).read_text() for name in names]
    return [pytest.param(*item, id=item[0]) for text in texts for item in json.loads(text).items()]


VERSION_1 = frozen("states_v1.json", "states_v1_more.json")
VERSION_2 = frozen("states_v2.json", "states_v2_sequences.json", "states_v2_formats.json")


def reader_of(source, **options):
    return ns.Reader(source, device="cpu", **options)


def finished_state():
    reader = reader_of(np.arange(6), batch_size=3)
    reader.set_epoch(2)
    each = iter(reader)
    next(each), next(each)
    return reader.state_dict()


def epochs_of(reader):
    return [batch.epoch for batch in reader]


@pytest.mark.parametrize(("kind", "case"), VERSION_1 + VERSION_2)
def test_released_states_go_on_loading(tmp_path, kind, case):
    with reader_for(kind, tmp_path) as reader:
        reader.load_state_dict(case["state"])
        assert reader.epoch == case["state"]["epoch"]
        assert rest_of(reader) == case["rest"]


@pytest.mark.parametrize(("kind", "case"), VERSION_2)
def test_a_state_is_saved_as_it_was_loaded_even_after_pickling(tmp_path, kind, case):
    reader = reader_for(kind, tmp_path)
    reader.load_state_dict(case["state"])
    reader = reader if kind == "sampler" else pickle.loads(pickle.dumps(reader))
    assert reader.state_dict() == case["state"]


def test_a_list_that_iterates_in_an_order_of_its_own_has_no_state():
    class Plain(list):
        pass

    class Turning(list):
        def __iter__(self):
            self.reverse()
            return super().__iter__()

    with pytest.raises(TypeError, match="cannot be had again"):
        reader_of(np.arange(3), sampler=Turning([0, 1, 2])).state_dict()
    plain, listed = (reader_of(np.arange(3), sampler=kind([0, 1, 2])) for kind in (Plain, list))
    assert plain.state_dict() == listed.state_dict()


def test_a_version_1_state_is_checked_and_resumed_by_its_own_rule(tmp_path):
    ((_, case),) = [param.values for param in VERSION_1 if param.id == "finished"]
    reader = reader_for("finished", tmp_path)
    reader.load_state_dict(case["state"])
    reader.set_epoch(3)
    assert epochs_of(reader) == [3] * 6
    np.save(tmp_path / "part0/00.npy", np.zeros((50, 50), "<i4"))
    with pytest.raises(ns.MismatchError, match="other data"):
        reader_of(tmp_path, shuffle=True, seed=5).load_state_dict(case["state"])


@pytest.mark.parametrize(
    ("chosen", "passes"),
    [
        ([], [[3, 3], [4, 4]]),
        ([2], [[], [3, 3]]),
        ([3], [[3, 3], [4, 4]]),
        ([2, 3], [[3, 3], [4, 4]]),
        ([3, 2], [[], [3, 3]]),
        ([1], [[1, 1], [2, 2]]),
    ],
)
def test_nothing_is_left_of_an_epoch_whose_last_batch_was_taken(chosen, passes):
    reader, state = reader_of(np.arange(6), batch_size=3), finished_state()
    assert (state["epoch"], state["position"], state["finished"]) == (3, 0, True)
    reader.load_state_dict(state)
    for epoch in chosen:
        reader.set_epoch(epoch)
    assert reader.epoch == (chosen or [3])[-1]
    assert (reader.state_dict() == state) == (chosen != [1])
    assert [epochs_of(reader), epochs_of(reader)] == passes


@pytest.mark.parametrize("options", [{"last": "pad"}, {"sampler": lambda epoch: [1] * 5}])
def test_the_empty_pass_keeps_the_state_and_the_epoch_can_then_be_run_again(options):
    reader = reader_of(np.arange(6), batch_size=4, **options)
    assert epochs_of(reader) == [0, 0]
    reader.load_state_dict(state := reader.state_dict())
    reader.set_epoch(0)
    assert epochs_of(reader) == []
    assert reader.state_dict() == state
    reader.set_epoch(0)
    assert epochs_of(reader) == [0, 0]


def test_an_epoch_that_was_only_chosen_has_finished_none_before_it():
    reader = reader_of(np.arange(6), batch_size=3)
    reader.set_epoch(3)
    reader.load_state_dict(reader.state_dict())
    reader.set_epoch(2)
    assert epochs_of(reader) == [2, 2]


def _cut(path):
    os.truncate(path, path.stat().st_size - 1)


def _spoil_payload(path):
    data = bytearray(path.read_bytes())
    data[200] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("combine", [lambda s: s, lambda s: ns.concat([s[3:], s[:3]])])
@pytest.mark.parametrize("mended", [True, False], ids=["mended", "gone bad"])
@pytest.mark.parametrize("damage", [_cut, _spoil_payload, os.unlink])
def test_a_state_outlasts_the_mending_or_the_loss_of_the_first_file(
    tmp_path, damage, mended, combine
):
    paths = [tmp_path / f"{k}.npz" for k in range(5)]
    for k, path in enumerate(paths):
        np.savez(path, x=np.arange(50) + k)
    sound = paths[0].read_bytes()
    if mended:
        damage(paths[0])
    state = reader_of(combine(ns.Files(paths)), on_error="mask").state_dict() | {"position": 4}
    paths[0].write_bytes(sound) if mended else damage(paths[0])
    reader = reader_of(combine(ns.Files(paths)), on_error="mask")
    reader.load_state_dict(state)
    assert rest_of(reader) == [4]


def test_other_values_are_noticed_in_the_file_that_stood_in_for_a_bad_one(tmp_path):
    paths = write_many(tmp_path, 4)
    _cut(paths[0])
    state = reader_of(tmp_path, on_error="mask").state_dict()
    write(paths[0], seed=0), write(paths[1], seed=99)
    with pytest.raises(ns.MismatchError, match="other data"):
        reader_of(tmp_path).load_state_dict(state)


@pytest.mark.parametrize("stored", [True, False], ids=["file", "memory"])
@pytest.mark.parametrize(
    "other",
    ["f8,", "f4,i4", [("a", "i4"), ("f1", "f4")], "i4,(1,)f4", "i4,V4", "V8"],
    ids=str,
)
def test_records_of_the_same_size_with_other_fields_are_other_data(tmp_path, other, stored):
    def reader(dtype):
        np.save(tmp_path / "a.npy", array := np.zeros(4, dtype))
        return reader_of(tmp_path if stored else array)

    state = reader("i4,f4").state_dict()
    with pytest.raises(ns.MismatchError, match="other data"):
        reader(other).load_state_dict(state)


def test_an_array_is_known_by_its_values_and_not_by_its_byte_order_or_padding():
    def state(order, padding, last):
        array = np.full(8 * 5, padding, "u1").view(np.dtype(f"u1,{order}i4", align=True))
        array["f0"], array["f1"] = 1, [0, 1, 2, 3, last]
        return reader_of(array).state_dict()

    assert state("<", 0, 4) == state(">", 255, 4) != state("<", 0, 5)


@pytest.mark.parametrize("dtype", ["V0", "S0", "V3", ">U2", ">M8[s]", "bfloat16", []], ids=str)
def test_an_array_of_any_type_has_a_state(dtype):
    dtype = importlib.import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    states = [reader_of(np.zeros(shape, dtype)).state_dict() for shape in [(3, 2), (3, 2), (3, 0)]]
    assert states[0] == states[1] != states[2]


def test_equally_long_choices_from_one_source_refuse_each_others_states(tmp_path):
    source = ns.Files(write_many(tmp_path, 8))
    first, second = source[:4], source[4:]
    chosen = [
        *(first, second, source[::2], source[[0, 1, 2, 4]], source[[0, 1, 4, 2]], first[::-1]),
        *ns.split(source, [0.5, 0.5]),
        *ns.split(source, [0.5, 0.5], seed=1),
        *ns.split(source, [0.5, 0.5], by="file"),
        *(ns.concat(parts) for parts in ([first[:2], second[:2]], [second[:2], first[:2]])),
        *(ns.mix([first, second], [1, w], length=4, seed=s) for w, s in ((1, 0), (1, 1), (3, 0))),
        *(first.per_file([0, 1, 2, last]) for last in (3, 4)),
    ]
    states = [reader_of(each).state_dict() for each in chosen]
    assert len({state["fingerprint"] for state in states}) == len(chosen)
    with pytest.raises(ns.MismatchError, match="chosen samples differ"):
        reader_of(second).load_state_dict(states[0])


def test_other_values_in_any_part_are_other_data(tmp_path):
    def reader():
        return reader_of(ns.concat([tmp_path / "a", tmp_path / "b"]))

    write_many(tmp_path / "a", 2)
    (path,) = write_many(tmp_path / "b", 1)
    state = reader().state_dict()
    write(path, seed=99)
    with pytest.raises(ns.MismatchError, match="other data"):
        reader().load_state_dict(state)
