"""On a GPU, the training examples arrive at what they arrive at on the CPU."""

import re

import numpy as np
import pytest

from tests.support.processes import example


def figures(name, device, capsys):
    """Run an example, and return every number that it prints."""
    example(name).main(device)
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", capsys.readouterr().out)]


@pytest.mark.parametrize(("name", "last_digit"), [("climate", 0.01), ("crops", 1)])
def test_an_example_computes_in_cupy_what_it_does_in_numpy(kernels, gpu, capsys, name, last_digit):
    expected = figures(name, "cpu", capsys)
    assert expected
    assert figures(name, gpu, capsys) == pytest.approx(expected, abs=1.01 * last_digit)


def test_embeddings_are_written_from_the_gpu(kernels, gpu, capsys):
    example("embeddings").main(gpu)
    assert "match NumPy" in capsys.readouterr().out


def test_ptychography_learns_and_resumes_as_it_does_on_the_cpu(torch, gpu, tmp_path):
    ptychography, checkpoint = example("ptychography"), tmp_path / "checkpoint.pt"
    ptychography.write_scans(tmp_path)
    training, validation = ptychography.split_scans(tmp_path)
    on_cpu, expected = ptychography.train(training, checkpoint, device="cpu")
    _, before = ptychography.train(training, checkpoint, device=gpu, stop_after=17)
    model, after = ptychography.train(training, checkpoint, device=gpu)
    assert str(model.weight.device) == gpu
    np.testing.assert_allclose(before + after, expected, rtol=0.02)
    assert after[-1] < before[0] / 2
    error = ptychography.validate(on_cpu, validation, "cpu")
    assert ptychography.validate(model, validation, gpu) == pytest.approx(error, rel=0.02)
