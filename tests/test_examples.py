"""The examples that need no heavy partner give the samples that they claim to."""

import asyncio
import re
from collections import Counter

import h5py
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import npystream as ns
from tests.support.processes import example


def test_ptychography_keeps_the_lit_positions_and_each_scan_on_one_side(tmp_path, device):
    ptychography = example("ptychography")
    ptychography.write_scans(tmp_path)
    parts = [ptychography.check(part, device) for part in ptychography.split_scans(tmp_path)]
    lit = [
        (scan, row)
        for scan in ptychography.SCANS
        for row in np.flatnonzero(np.load(tmp_path / f"scan_{scan}/monitor.npy") == 1)
    ]
    assert len(lit) < sum(ptychography.SCANS.values())
    assert sorted(parts[0] + parts[1]) == lit
    training, validation = ({scan for scan, _ in part} for part in parts)
    assert (len(training), len(validation), training & validation) == (4, 1, set())


@pytest.mark.parametrize("suffix", ["npz", "zarr"])
def test_each_climate_window_is_normalised_and_paired_with_its_lead_time(tmp_path, device, suffix):
    climate = example("climate")
    years = climate.write_years(tmp_path, suffix)
    assert [path.is_dir() for path in tmp_path.iterdir()] == [suffix == "zarr"] * 2
    steps = ns.Rows(tmp_path, pattern=f"*.{suffix}", member=climate.VARIABLES)
    with climate.forecasts(steps, climate.moments_of(steps), device) as reader:
        assert climate.check(years, reader) == 61 + 60 - 2 * (climate.HISTORY - 1 + climate.LEAD)


def test_the_climate_check_notices_a_wrong_mean(tmp_path):
    climate = example("climate")
    years, steps = climate.write_years(tmp_path, "npz"), ns.Rows(tmp_path, member=climate.VARIABLES)
    mean, deviation = climate.moments_of(steps)
    reader = climate.forecasts(steps, (mean + deviation / 100, deviation), "cpu")
    with reader, pytest.raises(AssertionError):
        climate.check(years, reader)


@pytest.mark.parametrize("suffix", ["npz", "zarr"])
def test_climate_persistence_errs_as_a_random_walk_does(capsys, suffix):
    climate = example("climate")
    climate.main("cpu", suffix)
    variance = 61 / 2  # of a walk of unit steps, over a year
    error = float(capsys.readouterr().out.split()[-1])
    assert error == pytest.approx(climate.LEAD / variance, rel=0.1)


def test_patches_overhang_on_every_side_and_are_new_for_each_repeat_and_epoch(tmp_path, device):
    patches = example("patches")
    patches.write_cases(tmp_path)
    with patches.patches(tmp_path, device) as reader:
        masks = np.array(patches.check(reader))
        steps = [batch["mask"] for _ in range(2) for batch in reader]
    assert masks.shape == (8 * patches.PATCHES_PER_CASE, *patches.PATCH)
    for axis in (1, 2, 3):
        for side in (0, -1):
            assert (masks.take(side, axis) == patches.IGNORE).all(axis=(1, 2)).any()
    centres = masks[:, *np.array(patches.PATCH) // 2]
    assert (centres == 1).mean() == pytest.approx(patches.FOREGROUND, abs=0.15)
    places = [place for step in steps for place in zip(step.paths, step.regions, strict=True)]
    assert len(set(places)) > 0.9 * len(places)


def test_tokens_have_their_shares_and_no_held_out_shard_is_trained_on(tmp_path, device):
    tokens = example("tokens")
    tokens.write_shards(tmp_path)
    training, validation = (tokens.check(source, device) for source in tokens.corpora(tmp_path))
    assert Counter(path.parent.name for path, _ in training) == {
        "web": 240,
        "code": 100,
        "books": 60,
    }
    held_out = {path for path, _ in validation}
    assert {path.parent.name for path in held_out} == tokens.WEIGHTS.keys()
    assert held_out.isdisjoint(path for path, _ in training)


@pytest.mark.parametrize("name", ["patches", "tokens"])
def test_a_script_reports_that_it_matches_numpy(name, capsys):
    example(name).main("cpu")
    assert capsys.readouterr().out.count("match NumPy") == 2


def corner_of(crop, volume):
    windows = sliding_window_view(volume, crop.shape)
    candidates = map(tuple, np.argwhere(windows[..., 0, 0, 0] == crop[0, 0, 0]))
    (corner,) = [at for at in candidates if np.array_equal(windows[at], crop)]
    return corner


def test_image_and_mask_get_the_same_crop_and_a_new_one_each_epoch(tmp_path, device):
    crops = example("crops")
    crops.write_patients(tmp_path)
    corners = [{}, {}]
    with crops.crops(tmp_path, device) as reader:
        for epoch in corners:
            for batch in reader:
                images, masks = batch["image"].numpy(), batch["mask"].numpy()
                assert (images.dtype, masks.dtype, images.shape[1:]) == ("f4", "?", crops.CROP)
                for path, image, mask in zip(batch["image"].paths, images, masks, strict=True):
                    with np.load(path) as archive:
                        epoch[path] = corner_of(image, archive["image"])
                        assert corner_of(mask, archive["mask"]) == epoch[path]
    assert corners[0].keys() == corners[1].keys() == set(map(str, tmp_path.glob("*.npz")))
    assert corners[0] != corners[1]


def test_crops_report_bright_voxels_under_the_mask(capsys):
    example("crops").main("cpu")
    means = re.findall(r"(\d+) in the mask, (\d+) out", capsys.readouterr().out)
    np.testing.assert_allclose(np.array(means, int), [[700, 300]] * 6, atol=10)


def test_mri_reconstructs_each_slice_once_from_the_kspace_that_h5py_reads(tmp_path, device):
    mri = example("mri")
    mri.write_volumes(tmp_path)
    volumes = {}
    for path in sorted(tmp_path.iterdir()):
        with h5py.File(path) as volume:
            volumes[str(path)] = volume["kspace"][...]
    assert [kspace.shape[:2] for kspace in volumes.values()] == mri.VOLUMES
    with mri.slices(tmp_path, device) as reader:
        places, batches = mri.check(reader), [step["kspace"] for step in reader]
    assert sorted(places) == [(path, k) for path in volumes for k in range(len(volumes[path]))]
    for batch in batches:
        assert batch.dtype == np.complex64
        for path, row, padded in zip(batch.paths, batch.rows, batch.numpy(), strict=True):
            stored = volumes[path][row]
            np.testing.assert_array_equal(padded[: len(stored)], stored, strict=True)
            assert not padded[len(stored) :].any()


def test_the_mri_check_notices_a_lost_phase(tmp_path):
    mri = example("mri")
    mri.write_volumes(tmp_path)
    with h5py.File(min(tmp_path.iterdir()), "r+") as volume:
        volume["kspace"][3, 0] = np.abs(volume["kspace"][3, 0]).astype(np.complex64)
    with mri.slices(tmp_path, "cpu") as reader, pytest.raises(AssertionError):
        mri.check(reader)


def test_mri_draws_a_body_with_a_bright_spot(capsys):
    mri = example("mri")
    mri.main("cpu")
    matched, _, *picture = capsys.readouterr().out.splitlines()
    assert matched.startswith(f"{sum(slices for slices, _ in mri.VOLUMES)} images match")
    counts = Counter("".join(picture))
    assert 0 < counts["#"] < counts["+"] < counts.total()


def test_embeddings_report_that_they_match_numpy(capsys):
    example("embeddings").main("cpu")
    assert capsys.readouterr().out == "100 embeddings of 16 values match NumPy\n"


def test_the_embeddings_check_notices_rows_out_of_order(tmp_path):
    embeddings, folder, target = example("embeddings"), tmp_path / "clips", tmp_path / "out.npy"
    embeddings.write_clips(folder)
    asyncio.run(embeddings.embed(folder, target, "cpu"))
    assert embeddings.check(folder, target) == (embeddings.CLIPS, embeddings.WIDTH)
    np.save(target, np.load(target)[::-1])
    with pytest.raises(AssertionError):
        embeddings.check(folder, target)


def test_a_bad_clip_leaves_the_earlier_embeddings(tmp_path):
    embeddings, folder, target = example("embeddings"), tmp_path / "clips", tmp_path / "out.npy"
    embeddings.write_clips(folder)
    max(folder.iterdir()).write_bytes(b"not an array")
    target.write_bytes(b"earlier")
    with pytest.raises(ns.FormatError):
        asyncio.run(embeddings.embed(folder, target, "cpu"))
    assert (target.read_bytes(), sorted(tmp_path.iterdir())) == (b"earlier", [folder, target])
