"""How Zarr stores are found, each as one file."""

import os
import re
import shutil
from contextlib import chdir

import numpy as np
import pytest
import zarr

import npystream as ns
from tests.support.object_server import serve
from tests.support.passes import values_of
from tests.support.samples import check_equal
from tests.support.zarr_stores import LAYOUTS, publish, ramp, save, whole

server = pytest.fixture(serve, name="server")
NAMES = ["a.zarr", "b.zarr", "more/c.zarr"]
ARRAYS = ramp((3, 4, 2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A store of each kind, and a text file."""
    folder = tmp_path_factory.mktemp("stores")
    for name, values, options in zip(NAMES, ARRAYS, LAYOUTS.values(), strict=True):
        save(folder / name, values, (2, 2), **options)
    (folder / "notes.txt").write_text("not an array")
    return folder


@pytest.fixture(params=["local", "remote"])
def at(request, folder):
    """``at(name)`` is that place in the folder, or in its copy on a server."""
    if request.param == "local":
        return lambda name: f"{folder}/{name}"
    publish(server := request.getfixturevalue("server"), folder, "d")
    return lambda name: server.s3(f"d/{name}")


def check_found(source, chosen):
    assert len(source.paths) == len(chosen)
    for path, k in zip(source.paths, chosen, strict=True):
        assert path.rstrip("/").endswith(f"/{NAMES[k]}")
    check_equal(values_of(source, None, device="cpu"), ARRAYS[chosen])


@pytest.mark.parametrize(
    ("where", "options", "chosen"),
    [
        ("a.zarr", {}, [0]),
        ("b.zarr/", {}, [1]),
        ("*.zarr", {}, [0, 1]),
        ("**/*.zarr", {}, [0, 1, 2]),
        ("more/*", {}, [2]),
        ("more/**", {}, [2]),
        ("", {"pattern": "*.zarr"}, [0, 1, 2]),
        ("", {"pattern": "c.zarr"}, [2]),
        ("", {"pattern": "*", "exclude": "*.txt"}, [0, 1, 2]),
        ("", {"pattern": "*.zarr", "exclude": "b.*"}, [0, 2]),
        ("", {"pattern": "*.zarr", "exclude": "more/*"}, [0, 1]),
    ],
    ids=str,
)
def test_a_store_counts_as_one_file(at, where, options, chosen):
    check_found(ns.Files(at(where), **options), chosen)


def test_a_list_of_stores_keeps_its_order(at):
    check_found(ns.Files([at(NAMES[k]) for k in (2, 0, 1, 0)]), [2, 0, 1, 0])


def test_a_file_list_may_name_stores(folder, tmp_path):
    (tmp_path / "list.txt").write_text("more/c.zarr\na.zarr/\n")
    check_found(ns.Files(ns.FileList(tmp_path / "list.txt", root=folder)), [2, 0])


@pytest.mark.parametrize("options", [{}, {"member": "x"}])
def test_finding_nothing_gives_a_pattern_that_finds_the_stores(at, options):
    with pytest.raises(FileNotFoundError, match=r"\.zarr") as caught:
        len(ns.Files(at(""), **options))
    assert ".json" not in str(caught.value)
    assert "*.zarr" in re.findall(r"'(\*\.\w+)'", str(caught.value))


def test_a_store_is_told_by_its_metadata_and_not_by_its_name(folder, tmp_path):
    shutil.copytree(folder / "a.zarr", tmp_path / "run1[a]")
    shutil.copytree(folder / "b.zarr", tmp_path / "run2.npy")
    (tmp_path / "run3.zarr").mkdir()
    check_equal(whole(tmp_path / "run1[a]"), ARRAYS[0])
    check_equal(np.stack(list(ns.Files(f"{tmp_path}/run*"))), ARRAYS[:2])


def test_a_glob_may_reach_the_arrays_inside_groups(tmp_path):
    for name, values in zip("ab", ARRAYS, strict=False):
        save(tmp_path / f"{name}.zarr", values, member="x")
        save(tmp_path / f"{name}.zarr", -values, member="y")
    check_equal(np.stack(list(ns.Files(f"{tmp_path}/*.zarr/y"))), -ARRAYS[:2])


def test_stores_and_other_files_share_a_source(folder, tmp_path):
    np.save(tmp_path / "0.npy", ARRAYS[2])
    (tmp_path / "1.zarr").symlink_to(folder / "b.zarr")
    np.save(tmp_path / "2.npy", ARRAYS[0])
    where = f"{tmp_path}/*"
    check_equal(values_of(ns.Files(where), None, device="cpu"), ARRAYS[::-1])
    check_equal(values_of(ns.Rows(where), None, device="cpu"), np.concatenate(ARRAYS[::-1]))


@pytest.mark.parametrize("version", [2, 3])
def test_a_folder_of_npy_files_is_searched_though_it_has_zarr_metadata(tmp_path, version):
    zarr.open_group(tmp_path, mode="a", zarr_format=version).create_array("x", data=ARRAYS[0])
    (tmp_path / "train/a").mkdir(parents=True)
    check_equal(whole(tmp_path), ARRAYS[0])
    np.save(tmp_path / "train/a/0.npy", ARRAYS[1])
    check_equal(whole(tmp_path), ARRAYS[1])
    check_equal(whole(tmp_path, member="x"), ARRAYS[0])


def test_a_relative_path_keeps_its_meaning(folder):
    with chdir(folder / "a.zarr"):
        here, beside = ns.Rows("."), ns.Rows("../b.zarr")
    check_equal(here[3], ARRAYS[0, 3])
    check_equal(beside[3], ARRAYS[1, 3])


async def test_a_mistyped_path_is_not_found_and_not_created(tmp_path):
    with pytest.raises(FileNotFoundError, match="typo"):
        whole(tmp_path / "typo.zarr", member="x")
    with pytest.raises(FileNotFoundError, match="typo"):
        await ns.load(tmp_path / "typo.zarr", device="cpu")
    assert not os.listdir(tmp_path)


async def test_a_folder_without_metadata_is_no_store(folder):
    with pytest.raises((OSError, ns.FormatError), match="more"):
        await ns.load(folder / "more", device="cpu")
    with pytest.raises((OSError, ns.FormatError), match="more"):
        whole([folder / "more"])


async def test_the_bytes_of_metadata_are_no_item(folder):
    with pytest.raises(ns.FormatError), chdir(folder / "b.zarr"):
        await ns.load((folder / "b.zarr/zarr.json").read_bytes(), device="cpu")


def test_an_open_array_of_zarr_pythons_is_refused_with_the_way_to_read_it(folder):
    with pytest.raises(TypeError, match=r"Rows\(path, member="):
        ns.Reader(zarr.open_array(folder / "a.zarr", mode="r"), device="cpu")
