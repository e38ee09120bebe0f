"""A model in plain numpy with a closed-form Jacobian. It needs neither FEniCSx nor MPI."""

from types import SimpleNamespace

import numpy as np
from scipy import sparse

from dinokit.data import Description, open_dataset
from dinokit.data.store.header import Header, write_header
from dinokit.data.store.shards import ShardWriter

TRAINING = {"recipe": "fast", "width": 32, "depth": 2, "epochs": 100, "lr": 8e-3, "device": "cpu"}
"""Settings that learn the toy well in a second or two."""


class Toy:
    """q = 2 + s + bend sin(s)^2, where s are Gaussian averages of m around some sensors."""

    def __init__(self, side=7, sensors=6, bend=0.5, shift=0.0):
        axis = np.linspace(0, 1, side)
        self.nodes = np.stack(np.meshgrid(axis, axis + shift), axis=-1).reshape(-1, 2)
        self.sensors = np.random.default_rng(1).uniform(0.1, 0.9, (sensors, 2))
        weights = np.exp(-np.square(self.sensors[:, None] - self.nodes).sum(axis=-1) / 0.1)
        self.weights, self.bend = weights / weights.sum(axis=1, keepdims=True), bend
        second = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
        identity = sparse.eye_array(side * side)
        self.stiffness = sparse.csr_array(0.3 * sparse.kronsum(second, second) + 0.3 * identity)
        self.mass = sparse.csr_array(sparse.diags_array(np.linspace(0.5, 1.5, side * side)))
        self.mean = 0.2 * self.nodes[:, 0]
        self.root = np.linalg.solve(self.stiffness.toarray(), np.sqrt(self.mass.toarray()))
        """R with R R^T the prior's covariance."""
        self.prior = SimpleNamespace(sample=self._sample, mean=self.mean)

    def _sample(self, rng):
        return self.mean + np.einsum("ij,j", self.root, rng.standard_normal(len(self.mean)))

    def linearize(self, m):
        s = np.einsum("ij,j", self.weights, m)
        jacobian = (1 + self.bend * np.sin(2 * s))[:, None] * self.weights
        return SimpleNamespace(
            value=2 + s + self.bend * np.sin(s) ** 2,
            jacobian=lambda: jacobian,
            jvp=lambda dm: jacobian @ dm,
            vjp=lambda w: jacobian.T @ w,
        )

    def describe(self):
        return Description(
            parameter_coordinates=self.nodes,
            parameter_mass=self.mass,
            output_coordinates=self.sensors,
            prior_mean=self.mean,
            prior_stiffness=self.stiffness,
            prior_weight=self.mass,
        )


def write_dataset(folder, samples, *, model=None, seed=0, jacobians=True, start=0):
    """Write samples of a `Toy` in shards of a few rows, and open them."""
    model = model or Toy()
    header = Header({"problem": "toy", "seed": seed}, model.describe())
    write_header(folder, header)
    with ShardWriter(folder, header.fingerprint, size=2**16) as writer:
        for index in range(start, start + samples):
            at_m = model.linearize(m := model.prior.sample(np.random.default_rng([seed, index])))
            sample = {"parameters": m, "outputs": at_m.value}
            stored = {"jacobians": at_m.jacobian().astype(np.float32)} if jacobians else {}
            writer.add(index, sample | stored)
    return open_dataset(folder)
