"""Small folders, laid out as those of three fields are."""

import pickle

import h5py
import numpy as np


def _values(seed, shape, dtype):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def ptychography(root):
    for k in range(4):
        (scan := root / f"scan_{k}").mkdir(parents=True)
        np.save(scan / "psi.npy", _values(k, (6, 6), "c8"))
        np.save(scan / "diffraction.npy", _values(k, (5, 4, 4), "f4"))
    return root


def nnunet(root, *, packed=False, unpacked=True):
    root.mkdir()
    for k in range(4):
        shape = (1, 3 + k, 5, 7 - k)
        data, seg = _values(k, shape, "f4"), _values(k, shape, "i1")
        for name in (f"case_{k:03}.pkl", f"case_{k:03}_more.pkl"):
            (root / name).write_bytes(pickle.dumps({"spacing": [1.0, 1.0, 1.0]}))
        if packed:
            np.savez_compressed(root / f"case_{k:03}.npz", data=data, seg=seg)
        if unpacked:
            np.save(root / f"case_{k:03}.npy", data)
            np.save(root / f"case_{k:03}_seg.npy", seg)
    return root


def _mri(k):
    return {
        "kspace": _values(k, (3 + k, 2, 8, 5 + k % 2), "c8"),
        "reconstruction_rss": _values(k, (3 + k, 4, 4), "f4"),
        "mask": _values(k, (5 + k % 2,), "?"),
    }


def mri_npz(root):
    root.mkdir()
    for k in range(4):
        np.savez(root / f"file{1000 + k}.npz", **_mri(k))
    return root


def mri_h5(root):
    root.mkdir()
    for k in range(4):
        with h5py.File(root / f"file{1000 + k}.h5", "w") as file:
            file["ismrmrd_header"] = "<ismrmrdHeader/>"
            for name, values in _mri(k).items():
                file.create_dataset(name, data=values, chunks=name == "kspace" or None)
    return root
