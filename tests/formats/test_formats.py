"""Files of every format version open, and give what they gave when they were written.

Never remake these files. A new version adds its own.
"""

from pathlib import Path

import numpy as np
import pytest

from dinokit.data import open_dataset
from dinokit.data.store import hdf5, model_file
from dinokit.operators import load_operator

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", range(1, hdf5.FORMAT_VERSION + 1))
def test_a_dataset(version):
    data = open_dataset(HERE / f"dataset-{version}")
    expected = np.load(HERE / f"expected-{version}.npz")
    for name in ("parameters", "outputs", "jacobians", "jacobian_norms"):
        assert getattr(data, name)[:][:2] == pytest.approx(expected[name], abs=1e-6)
    assert data.indices.tolist() == list(range(10))
    assert data.description.output_mass.sum() == pytest.approx(1)


@pytest.mark.parametrize("architecture", ["residual", "mlp", "deeponet", "fno"])
@pytest.mark.parametrize("version", range(1, model_file.FORMAT_VERSION + 1))
def test_a_model(version, architecture):
    operator = load_operator(HERE / f"models-{version}" / f"{architecture}.safetensors")
    expected = np.load(HERE / f"expected-{version}.npz")
    for name, found in zip("qJ", operator.value_and_jacobian(expected["parameters"]), strict=True):
        assert found.detach().numpy() == pytest.approx(expected[f"{architecture}_{name}"], abs=3e-6)
