"""A numpy model with several parts on each side, in units of the test's choice."""

from types import SimpleNamespace

import numpy as np
from scipy import sparse

from dinokit.data import (
    DensePrior,
    Description,
    JointPrior,
    LogNormalPrior,
    Part,
    Space,
    UniformPrior,
)

PARTS = ("length", "conductivity", "rates", "pressure", "flux")


class Parted:
    """From a log-normal field and two bounded numbers to a field and three readings."""

    def __init__(self, nodes=12, **units):
        unit = dict.fromkeys(PARTS, 1.0) | units
        x = np.linspace(0, 1, nodes)
        mass = sparse.diags_array([1.0, 4.0, 1.0], offsets=[-1, 0, 1], shape=(nodes, nodes))
        grid = {"axes": [unit["length"] * x], "mass": mass.tocsr() * unit["length"] / (6 * nodes)}
        self.inputs = Space([Part.grid("conductivity", **grid), Part("rates", 2, control=True)])
        sensors = unit["length"] * np.array([[0.2], [0.5], [0.9]])
        self.outputs = Space([Part.grid("pressure", **grid), Part("flux", 3, sensors)])
        self.m_unit, self.q_unit = (
            space.join({name: unit[name] for name in space.names})
            for space in (self.inputs, self.outputs)
        )
        covariance = 0.1 * np.exp(-np.square(x[:, None] - x) / 0.3) + 1e-4 * np.eye(nodes)
        field = DensePrior.from_covariance(np.log(unit["conductivity"]), covariance)
        rates = UniformPrior(-unit["rates"], unit["rates"])
        self.prior = JointPrior.over(
            self.inputs, {"conductivity": LogNormalPrior(field), "rates": rates}
        )
        self._weights = np.random.default_rng(0).standard_normal((nodes + 3, nodes + 2)) / 8

    def linearize(self, m):
        s = np.einsum("ij,j", self._weights, m / self.m_unit)
        jacobian = (self.q_unit * (1 + 0.3 * np.cos(s)))[:, None] * self._weights / self.m_unit
        return SimpleNamespace(
            value=self.q_unit * (2 + s + 0.3 * np.sin(s)),
            jacobian=lambda: jacobian,
            jvp=lambda dm: jacobian @ dm,
            vjp=lambda w: jacobian.T @ w,
        )

    def describe(self):
        return Description(parameters=self.inputs, outputs=self.outputs)
