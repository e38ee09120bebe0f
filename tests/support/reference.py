"""Comparison with values that hIPPYlib 3.2 computed."""

import numpy as np
from scipy.spatial import KDTree

from launch import ROOT

CASES = [("line", 12), ("wells", 16)]


def relative(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def check_against_reference(model, preset, cells):
    """Assert outputs and Jacobians to 1e-6. Return the prior's variance in the model's order."""
    known = np.load(ROOT / "tests" / "reference" / f"{preset}_{cells}.npz")
    distances, order = KDTree(known["parameter_coordinates"]).query(model.parameter_coordinates)
    assert distances.max() < 1e-12
    for m, q, jacobian in zip(
        *(known[k] for k in ("parameters", "outputs", "jacobians")), strict=True
    ):
        at_m = model.linearize(m[order])
        assert relative(at_m.value, q) < 1e-6
        assert relative(at_m.jacobian(), jacobian[:, order]) < 1e-6
    return known["prior_variance"][order]


def check_tumor(model):
    """Assert the outputs and two adjoint products of `tumor` on 12 cells to 1e-6."""
    known = np.load(ROOT / "tests" / "reference" / "tumor_12.npz")
    order = KDTree(known["parameter_coordinates"]).query(model.parameter_coordinates)[1]
    for m, q, weights, products in zip(
        *(known[k] for k in ("parameters", "outputs", "weights", "products")), strict=True
    ):
        at_m = model.linearize(m[order])
        assert relative(at_m.value, q) < 1e-6
        assert relative(at_m.vjp(weights.T).T, products[:, order]) < 1e-6
