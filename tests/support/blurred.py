"""A numpy model between fields on a mesh of any size, whose values converge as that is refined."""

from types import SimpleNamespace

import numpy as np
from scipy import sparse

from dinokit.data import Description, ExpansionPrior, JointPrior, Part, Space, UniformPrior


class Blurred:
    """From a field and a rate to a blurred function of both, and to its integral.

    With `skew`, the nodes of the square form no grid. `units` multiply the parts and the lengths.
    """

    def __init__(self, side=7, *, skew=0.0, dimension=2, **units):
        unit = dict.fromkeys(["length", "field", "rate", "blurred", "total"], 1.0) | units
        self.skew = skew
        grid = Part.grid("field", [np.linspace(0, 1, side)] * dimension)
        x = grid.points + skew * np.sin(np.pi * grid.points).prod(axis=1, keepdims=True)
        self.shares = np.where(grid.points % 1 == 0, 0.5, 1).prod(axis=1) / (side - 1) ** dimension
        points, mass = unit["length"] * x, sparse.diags_array(self.shares, format="csr")
        mesh = type(grid.mesh)(points, grid.mesh.cells, grid.mesh.shape)
        field = {"size": len(x), "points": points, "mesh": mesh, "cell_nodes": mesh.cells}
        field["mass"] = mass * unit["length"] ** dimension
        self.inputs = Space([Part("field", **field), Part("rate", 1, control=True)])
        self.outputs = Space([Part("blurred", **field), Part("total", 1)])
        self.m_unit, self.q_unit = (
            space.join({name: unit[name] for name in space.names})
            for space in (self.inputs, self.outputs)
        )
        numbers = np.indices([3] * dimension).reshape(dimension, -1).T
        modes = np.cos(np.pi * numbers[:, None] * x).prod(axis=2)
        own = ExpansionPrior(modes, 0.5 * unit["field"] / (1 + numbers.sum(axis=1)))
        rate = UniformPrior(-unit["rate"], unit["rate"])
        self.prior = JointPrior.over(self.inputs, {"field": own, "rate": rate})
        kernel = 4 * np.exp(-np.square(x[:, None] - x).sum(axis=2) / 0.1) * self.shares
        self._kernel = np.vstack([kernel, self.shares @ kernel])

    def linearize(self, m):
        m = m / self.m_unit
        terms = np.exp(0.5 * m[:-1] + 0.2 * m[-1])
        value = self.q_unit * np.einsum("ij,j", self._kernel, terms)
        by_field = 0.5 * self.q_unit[:, None] * self._kernel * terms
        jacobian = np.column_stack([by_field, 0.2 * value]) / self.m_unit
        return SimpleNamespace(
            value=value,
            jacobian=lambda: jacobian,
            jvp=lambda dm: jacobian @ dm,
            vjp=lambda w: jacobian.T @ w,
        )

    def describe(self):
        return Description(parameters=self.inputs, outputs=self.outputs)
