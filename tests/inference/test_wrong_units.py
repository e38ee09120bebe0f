"""Observations that no plausible parameter explains."""

import numpy as np
import pytest

from dinokit.data import IndependentPrior, InputError, LogNormalPrior
from dinokit.operators import infer, train
from dinokit.pde import generate


class Logarithm:
    prior = LogNormalPrior(IndependentPrior(size=2))

    def linearize(self, m):
        self.value, self.jacobian = np.log(m), lambda: np.diag(1 / m)
        return self


def test_a_fit_that_overflows_names_the_units(tmp_path):
    operator = train(generate(Logarithm(), tmp_path, samples=40), epochs=1, depth=1).operator
    assert infer(operator, [0.5, 0.1], 0.01, method="map").map == pytest.approx(
        np.exp([0.5, 0.1]), rel=0.02
    )
    with pytest.raises(InputError, match="order and units"):
        infer(operator, [5e3, 1e3], 0.01)
