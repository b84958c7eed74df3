"""The adapter gives the samples that DALI's own CPU reader gives, in the same order."""

import itertools
import warnings

import numpy as np
import pytest

from npystream.adapters.dali import numpy_reader

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    dali = pytest.importorskip("nvidia.dali")

STARTS = [None, "roi_start", "rel_roi_start"]
ENDS = [None, "roi_end", "rel_roi_end", "roi_shape", "rel_roi_shape"]
FORMS = [form for form in itertools.product(STARTS, ENDS) if any(form)]


def described(sample):
    return sample.dtype, sample.shape, sample.tolist()


def theirs(count, batch_size=1, **arguments):
    """Return DALI's first ``count`` samples. A 2-D array becomes a tensor input."""
    pipeline = dali.Pipeline(batch_size, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                arguments[name] = dali.fn.external_source([list(value)], cycle=True)
        pipeline.set_outputs(dali.fn.readers.numpy(**arguments))
    samples = []
    while len(samples) < count:
        samples += [described(np.array(sample)) for sample in pipeline.run()[0]]
    return samples[:count]


def ours(epochs=1, batch_size=1, **arguments):
    with numpy_reader(batch_size=batch_size, **arguments) as reader:
        batches = [batch for _ in range(epochs) for batch in reader]
    return [described(sample.numpy()) for batch in batches for sample in batch]


def agree(epochs=1, **arguments):
    """Assert that both give the same samples or both refuse. Return whether they gave any."""
    try:
        found = ours(epochs, **arguments)
    except (ValueError, OSError):
        with pytest.raises(RuntimeError):
            theirs(arguments.get("batch_size", 1), **arguments)
        return False
    assert found == theirs(len(found), **arguments), arguments
    return True


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.save(file, array)
    return str(path)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    names = "2 10 a B .hidden é s/a s/Z s/deep/a s-1/a S/b .dot/a folder.npy/a ../outside/a"
    for number, name in enumerate([*(f"{n}.npy" for n in names.split()), "C.NPY", "d.dat", "e "]):
        save(tmp_path / "root" / name, np.array([number]))
    (tmp_path / "root/link.npy").symlink_to("a.npy")
    (tmp_path / "root/linked").symlink_to("../outside")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "pattern", ["*.npy", "*.NPY", "*.*", "?.*", "[!a].npy", "[^a].npy", r"\a.npy", "[[:digit:]]*"]
)
def test_a_search_finds_the_same_files_in_the_same_order(tree, pattern):
    # Over two epochs, a file that only DALI finds shows too.
    assert agree(2, file_root="root", file_filter=pattern)


@pytest.mark.parametrize("pattern", ["s/*.npy", "{a,B}.npy", "none*", ""])
def test_both_refuse_a_filter_that_matches_nothing(tree, pattern):
    assert not agree(file_root="root", file_filter=pattern)


def test_both_take_a_matching_link_for_a_file_though_it_leads_to_a_folder(tree):
    (tree / "root/linked.npy").symlink_to("../outside")
    assert not agree(batch_size=20, file_root="root")


def test_lists_name_the_same_files(tree):
    names = ["s/a.npy", "e ", "2.npy", str(tree / "outside/a.npy"), "s/deep/a.npy", "2.npy"]
    (tree / "root/inside.txt").write_text("\n\n".join(names))
    (tree / "beside.txt").write_text("\n".join(names) + "\n")
    (tree / "root/crlf.txt").write_bytes(b"a.npy\r\n")
    assert agree(2, file_root="root", files=names, file_filter="unused")
    assert agree(2, files="root/a.npy")
    assert agree(2, file_list="root/inside.txt")
    assert agree(2, file_list="beside.txt", file_root="root/")
    assert not agree(file_list="root/crlf.txt")


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("stick", [False, True])
@pytest.mark.parametrize(
    ("count", "shards", "size"), [(7, 1, 3), (7, 3, 2), (10, 4, 3), (3, 3, 4), (8, 2, 2), (9, 2, 1)]
)
def test_shards_agree_over_epochs(tmp_path, count, shards, size, stick, pad):
    files = [save(tmp_path / f"{i}.npy", np.array(i)) for i in range(count)]
    options = {"num_shards": shards, "stick_to_shard": stick, "pad_last_batch": pad}
    for shard in range(shards):
        assert agree(2 * shards + 1, files=files, batch_size=size, shard_id=shard, **options)


def volumes(folder, rng, count):
    """Write files of differing shapes, every other one in Fortran order."""
    shapes = rng.choice([1, 2, 4, 5, 10], (count, 3))
    arrays = [np.arange(1, 1 + shape.prod(), dtype="i2").reshape(shape) for shape in shapes]
    return [save(folder / f"{i}.npy", a.copy("CF"[i % 2])) for i, a in enumerate(arrays)]


def draw(rng, name, size):
    """Return values for an argument. Twentieths of these extents often land on or near a half."""
    if not name.startswith("rel_"):
        low, high = (-3, 2) if "start" in name else (0, 12) if "shape" in name else (7, 13)
        return rng.integers(low, high, size, np.int32)
    low, high = (-8, 14) if "start" in name else (1, 26) if "shape" in name else (20, 30)
    noise = rng.random(size) * (rng.random(size) < 0.2)
    return ((rng.integers(low, high, size) + noise) / 20).astype(np.float32)


@pytest.mark.parametrize("policy", ["pad", "trim_to_shape"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_roi_per_sample_is_rounded_alike(tmp_path, form, policy):
    rng = np.random.default_rng(FORMS.index(form))
    files = volumes(tmp_path, rng, 48)
    roi = {name: draw(rng, name, (48, 3)) for name in form if name}
    assert agree(files=files, batch_size=48, out_of_bounds_policy=policy, fill_value=-7, **roi)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_fixed_roi_on_some_axes_is_read_or_refused_alike(tmp_path, form):
    rng = np.random.default_rng(FORMS.index(form))
    files = volumes(tmp_path, rng, 2)
    for axes, policy in itertools.product([[1], [2, 0], [-1, 1]], ["error", "pad"]):
        roi = {name: draw(rng, name, len(axes)).tolist() for name in form if name}
        read = agree(files=files, batch_size=2, roi_axes=axes, out_of_bounds_policy=policy, **roi)
        assert read or policy == "error"


@pytest.mark.parametrize(
    ("arguments", "read"),
    [
        ({"roi_start": 1}, True),
        ({"roi_start": [1], "roi_shape": [1, 2]}, True),
        ({"roi_start": [0.5, 1.5]}, True),
        ({"roi_start": []}, True),
        ({"roi_start": [2, 5]}, True),
        ({"rel_roi_start": [0.25, 0.1], "rel_roi_end": [0.75, 0.5]}, True),
        ({"rel_roi_start": [-0.2, 0.0]}, True),
        ({"rel_roi_start": [0.1, 0.7], "rel_roi_shape": [0.0, 0.0]}, False),
        ({"roi_axes": [5]}, True),
        ({"roi_start": [7, -9], "roi_shape": [2, 2], "out_of_bounds_policy": "PAD"}, True),
        ({"roi_start": [7, -9], "roi_shape": 2, "out_of_bounds_policy": "trim_to_shape"}, True),
        ({"roi_start": [-1, 0]}, False),
        ({"roi_end": [2, 6]}, False),
        ({"roi_start": [3, 0], "out_of_bounds_policy": "pad"}, False),
        ({"rel_roi_start": 0.5, "rel_roi_end": 0.49}, False),
        ({"rel_roi_shape": -0.01}, False),
        ({"roi_start": [0, 0, 0]}, False),
        ({"roi_start": [0, 0], "roi_axes": [1, -1]}, False),
        ({"roi_start": [0], "roi_axes": [2]}, False),
        ({"roi_start": 0, "rel_roi_start": 0.0}, False),
        ({"roi_end": 1, "roi_shape": 1}, False),
        ({"out_of_bounds_policy": "wrap"}, False),
        ({"num_shards": 2}, False),
        ({"shard_id": 1}, False),
        ({"shuffle_after_epoch": True, "random_shuffle": True}, False),
        ({"shuffle_after_epoch": True, "stick_to_shard": True}, False),
        ({"use_o_direct": True}, False),
    ],
    ids=str,
)
def test_corner_cases_are_read_or_refused_alike(tmp_path, arguments, read):
    files = [save(tmp_path / "a.npy", np.arange(1, 11).reshape(2, 5))]
    assert agree(files=files, **arguments) == read


@pytest.mark.parametrize("dtype", "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8".split())
def test_the_fill_is_cast_alike(tmp_path, dtype):
    options = {"files": [save(tmp_path / "a.npy", np.ones(1, dtype))], "roi_start": [-1]}
    for fill in (0.0, 0.3, 0.5, 2.5, -0.5, -1.5, 256, 70000, 2**24 + 1, 1e30, -1e30, np.inf):
        assert agree(out_of_bounds_policy="pad", fill_value=fill, **options)


@pytest.mark.parametrize("read", [theirs, lambda count, **arguments: ours(3, **arguments)])
def test_both_rotate_the_same_shuffled_shards_whatever_the_seed(tmp_path, read):
    files = [save(tmp_path / f"{i}.npy", np.array(i)) for i in range(12)]
    options = {"files": files, "num_shards": 3, "random_shuffle": True}
    ranks = [[s[2] for s in read(12, shard_id=i, seed=i, **options)] for i in range(3)]
    assert sorted(ranks[0]) == list(range(12))
    assert set(ranks[0][4:8]) == set(ranks[1][:4]) == set(ranks[2][8:]) != {4, 5, 6, 7}
