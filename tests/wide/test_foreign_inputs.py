"""PyTorch's and JAX's arrays and types, given to the constructors."""

import numpy as np
import pytest

import npystream as ns

NAMES = "bool uint8 int32 float16 complex64 bfloat16 float8_e4m3fn float8_e5m2".split()
VALUES = [[0, 1, 1], [1, 0, 0]]


@pytest.mark.parametrize("name", NAMES)
def test_torch_tensors_and_dtypes_keep_their_type(device, name):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, name)
    tensor = ns.Tensor(torch.tensor(VALUES).to(dtype).T, device=device)
    assert tensor.dtype.name == ns.Tensor(VALUES, dtype=dtype).dtype.name == name
    assert tensor.tolist() == np.transpose(VALUES).tolist()


def test_torchs_lazy_views_and_gradients_are_resolved():
    torch = pytest.importorskip("torch")
    values = torch.tensor([1 + 2j], requires_grad=True).conj()
    assert ns.Tensor(values).tolist() == [1 - 2j]
    assert ns.Batch([values.imag, torch.zeros(0)]).tolist() == [[-2], []]
    with pytest.raises(ns.UnsupportedDTypeError, match=r"torch\.qint8"):
        ns.Tensor([1], dtype=torch.qint8)


@pytest.mark.parametrize("name", [*NAMES, "int4"])
def test_jax_arrays_keep_their_type(device, name):
    jnp = pytest.importorskip("jax.numpy")
    dtype = getattr(jnp, name)
    batch = ns.Batch(jnp.asarray(np.array(VALUES, dtype)), device=device)
    assert batch.dtype.name == ns.Tensor(VALUES, dtype=dtype).dtype.name == name
    assert batch.tolist() == VALUES
