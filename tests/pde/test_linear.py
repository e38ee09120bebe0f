"""The direct solver against dense solves."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from dinokit.pde import SolveError
from dinokit.pde.linear.direct import DirectSolver, FrontalFactor


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    size=st.integers(1, 160),
    density=st.floats(0.0, 0.4),
    kind=st.sampled_from(["definite", "negative", "unsymmetric", "indefinite"]),
    columns=st.integers(1, 80),
    seed=st.integers(0, 999),
)
def test_solves_match_numpy(size, density, kind, columns, seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((size, size)) < density**2
    dense = rng.standard_normal((size, size)) * (mask | mask.T)
    dense = dense if kind == "unsymmetric" else dense + dense.T
    signs = rng.choice([-1, 1], size) if kind == "indefinite" else -1 if kind == "negative" else 1
    np.fill_diagonal(dense, signs * (1 + np.abs(dense).sum(axis=1)))
    matrix = sparse.csr_array(dense)
    unknowns = np.flatnonzero((rng.random(size) < 0.9) | (np.arange(size) == 0))
    solver = DirectSolver(matrix, unknowns)
    factor, part = solver.factor(matrix.data), dense[np.ix_(solver.order, solver.order)]
    assert sorted(solver.order) == list(unknowns)
    assert isinstance(factor, FrontalFactor) == (len(set(np.sign(part.diagonal()))) == 1)

    b = rng.standard_normal((len(part), columns)) * (rng.random((len(part), 1)) < 0.3)
    left = sparse.csr_array(rng.standard_normal((5, len(part))))
    for transpose in (False, True):
        x = np.linalg.solve(part.T if transpose else part, b)
        assert factor.solve(b[:, 0], transpose=transpose) == pytest.approx(x[:, 0], abs=1e-12)
        for block in (b, sparse.csr_array(b)):
            found = factor.solve_and_apply(left, block, transpose=transpose)
            assert found == pytest.approx(left @ x, abs=1e-11)


def test_a_tiny_pivot_leads_to_pivoting():
    matrix = sparse.csr_array([[1e-18, 1.0], [2.0, 1e-18]])
    solver = DirectSolver(matrix, np.arange(2))
    part = matrix.toarray()[np.ix_(solver.order, solver.order)]
    assert part @ solver.factor(matrix.data).solve(np.array([1.0, 3.0])) == pytest.approx([1, 3])


def test_a_singular_matrix_raises():
    matrix = sparse.csr_array([[1.0, 1.0], [1.0, 1.0]])
    with pytest.raises(SolveError):
        DirectSolver(matrix, np.arange(2)).factor(matrix.data).solve(np.array([1.0, 2.0]))
