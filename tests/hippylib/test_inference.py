"""Inference on hIPPYlib models, and against hIPPYlib's own answers."""

import os
import shlex

import h5py
import numpy as np
import pytest
import torch

from dinokit.data.readers.matching import match_points
from dinokit.experiments.benchmarks.hippylib_infer import invert
from dinokit.experiments.benchmarks.hippylib_presets import wells
from dinokit.operators import TorchModel, infer
from dinokit.pde import HippylibModel
from launch import run
from reference import relative

CELLS, NOISE = 12, 0.01


@pytest.fixture(scope="module")
def known():
    model, rng = HippylibModel(wells(CELLS)), np.random.default_rng(0)
    data = model.linearize(model.prior.sample(rng)).value + NOISE * rng.standard_normal(50)
    return invert(wells(CELLS), data[None], NOISE) | {"data": data}


def test_gradcheck_in_both_modes():
    model, rng = HippylibModel(wells(2)), np.random.default_rng(0)
    m = torch.tensor(np.array([model.prior.sample(rng) for _ in range(2)]), requires_grad=True)
    assert torch.autograd.gradcheck(TorchModel(model), m, check_forward_ad=True)


def test_a_hippylib_model_gives_hippylibs_answer(known):
    found = infer(HippylibModel(wells(CELLS)), known["data"], NOISE)
    assert relative(found.map + 1, known["maps"][0] + 1) < 1e-3
    assert found.variance == pytest.approx(known["variances"][0], rel=1e-3)


def test_the_fenicsx_preset_gives_hippylibs_answer(known, tmp_path):
    np.savetxt(tmp_path / "data.csv", known["data"])
    words = "infer", "wells", "--set", f"cells={CELLS}", "--observations", tmp_path / "data.csv"
    dinokit = shlex.split(os.environ["FENICSX_DINOKIT"])
    run(*dinokit, *words, "--noise", NOISE, "--out", tmp_path / "out").succeeded()
    with h5py.File(tmp_path / "out" / "posterior.h5") as file:
        order = match_points(file["parameter_coordinates"][:], known["nodes"])
        assert relative(file["map"][:][order] + 1, known["maps"][0] + 1) < 1e-3
        assert file["variance"][:][order] == pytest.approx(known["variances"][0], rel=1e-3)
