"""Files of every format version open, and give what they gave when they were written.

Never remake these files. A new version adds its own.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dinokit.data import open_dataset
from dinokit.data.store import hdf5, model_file
from dinokit.operators import load_operator
from dinokit.pde import generate, load_problem

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", range(1, hdf5.FORMAT_VERSION + 1))
def test_a_dataset(version):
    data = open_dataset(HERE / f"dataset-{version}")
    expected = np.load(HERE / f"expected-{version}.npz")
    for name in ("parameters", "outputs", "jacobians", "jacobian_norms"):
        assert getattr(data, name)[:][:2] == pytest.approx(expected[name], abs=1e-6)
    assert data.indices.tolist() == list(range(10))
    assert data.description.output_mass.sum() == pytest.approx(1)


def test_a_dataset_of_format_1_can_be_extended(tmp_path):
    folder = shutil.copytree(HERE / "dataset-1", tmp_path / "data")
    problem = load_problem("line", cells=3, observe="state")
    settings = {"jacobians": "basis", "input_rank": 6, "output_rank": 4, "pilot_samples": 8}
    data, earlier = (
        generate(problem, folder, samples=12, **settings),
        open_dataset(HERE / "dataset-1"),
    )
    assert np.array_equal(data.jacobians[:10], earlier.jacobians[:])
    at_m = problem.linearize(data.parameters[11])
    left, right = data.header.output_basis.encoder, data.header.input_basis.decoder
    assert data.outputs[11] == pytest.approx(at_m.value)
    assert data.stored_jacobians[11] == pytest.approx(left.T @ at_m.jvp(right), abs=1e-6)
    assert data.jacobian_norms[:].shape == (12,)


@pytest.mark.parametrize(
    ("version", "architecture"),
    [
        (version, path.stem)
        for version in range(1, model_file.FORMAT_VERSION + 1)
        for path in sorted((HERE / f"models-{version}").iterdir())
    ],
)
def test_a_model(version, architecture):
    operator = load_operator(HERE / f"models-{version}" / f"{architecture}.safetensors")
    expected = np.load(HERE / f"expected-{version}.npz")
    for name, found in zip("qJ", operator.value_and_jacobian(expected["parameters"]), strict=True):
        assert found.detach().numpy() == pytest.approx(expected[f"{architecture}_{name}"], abs=3e-6)
