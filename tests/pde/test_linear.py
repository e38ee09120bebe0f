"""The default linear solvers against dense solves and known solutions."""

import functools

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from scipy import sparse
from ufl import div, dx, grad, inner

from dinokit.pde import SolveError
from dinokit.pde.fem.assembly import assemble_matrix
from dinokit.pde.linear import choice
from dinokit.pde.linear.choice import choose_solver
from dinokit.pde.linear.direct import FrontalFactor
from dinokit.pde.linear.interface import transposed
from dinokit.pde.linear.products import times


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
    solver = choose_solver(matrix, unknowns, "")
    factor, part = solver.factor(matrix.data), dense[np.ix_(solver.order, solver.order)]
    assert sorted(solver.order) == list(unknowns)
    assert isinstance(factor, FrontalFactor)

    b = rng.standard_normal((len(part), columns)) * (rng.random((len(part), 1)) < 0.3)
    b *= np.repeat(rng.random((len(part), 10)) < rng.random(), 8, axis=1)[:, :columns]
    left = sparse.csr_array(rng.standard_normal((5, len(part))))
    for transpose in (False, True):
        x = np.linalg.solve(part.T if transpose else part, b)
        assert factor.solve(b[:, 0], transpose=transpose) == pytest.approx(x[:, 0], abs=1e-12)
        for block in (b, np.asfortranarray(b), np.repeat(b, 2, 1)[:, ::2], sparse.csr_array(b)):
            found = factor.solve_and_apply(left, block, transpose=transpose)
            assert found == pytest.approx(left @ x, abs=1e-11)


@pytest.mark.parametrize("columns", [0, 1, 4, 19, 80])
def test_products_match_scipy(columns):
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((30, 20), density=0.1, format="csr", rng=rng)
    for own, dense in ((matrix, matrix.toarray()), (transposed(matrix), matrix.toarray().T)):
        block = rng.standard_normal((dense.shape[1], columns))
        assert times(own, block) == pytest.approx(dense @ block, abs=1e-14)


def test_a_tiny_pivot_leads_to_pivoting():
    matrix = sparse.csr_array([[1e-18, 1.0], [2.0, 1e-18]])
    solver = choose_solver(matrix, np.arange(2), "")
    part = matrix.toarray()[np.ix_(solver.order, solver.order)]
    assert part @ solver.factor(matrix.data).solve(np.array([1.0, 3.0])) == pytest.approx([1, 3])


def test_a_singular_matrix_raises():
    matrix = sparse.csr_array([[1.0, 1.0], [1.0, 1.0]])
    with pytest.raises(SolveError):
        choose_solver(matrix, np.arange(2), "").factor(matrix.data).solve(np.array([1.0, 2.0]))


@functools.cache
def flow(cells, *, drift=0.0, waves=0.0, is_closed=False):
    """Return a Taylor-Hood matrix, its free unknowns, and which of all are pressures."""
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    parts = [basix.ufl.element("P", "triangle", d, shape=s) for d, s in ((2, (2,)), (1, None))]
    space = fem.functionspace(square, basix.ufl.mixed_element(parts))
    (u, p), (v, q) = ufl.TrialFunctions(space), ufl.TestFunctions(space)
    rest = fem.Constant(square, drift) * u.dx(0) - fem.Constant(square, waves) * u
    form = (inner(grad(u), grad(v)) + inner(rest, v) - p * div(v) - q * div(u)) * dx
    walls = mesh.locate_entities_boundary(square, 1, lambda x: (x[0] < 0.99) | is_closed)
    pressures = np.zeros(space.dofmap.index_map.size_local, dtype=int)
    pressures[np.ravel(space.sub(1).collapse()[1])] = 1
    fixed = fem.locate_dofs_topological(space.sub(0), 1, walls)
    return assemble_matrix(form), np.setdiff1d(np.arange(len(pressures)), fixed), pressures


def in_units(matrix, groups, seed):
    """Give each group's equations and unknowns a random unit."""
    rows, columns = 10 ** np.random.default_rng(seed).uniform(-12, 12, (2, 2))[:, groups]
    scaled = matrix.copy()
    scaled.data *= np.repeat(rows, np.diff(matrix.indptr)) * columns[matrix.indices]
    return scaled, rows, columns


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("has_pressure", [True, False])
@pytest.mark.parametrize("terms", [{}, {"drift": 20.0}, {"waves": 90.0}])
def test_saddle_points_and_waves_are_solved_in_any_units(monkeypatch, terms, has_pressure, fits):
    if not fits:
        monkeypatch.setattr(choice, "memory_limit", lambda _: 1e3)
    matrix, free, groups = flow(6, **terms)
    free = free if has_pressure else free[groups[free] == 0]
    x = np.random.default_rng(0).standard_normal((len(free), 2))
    for seed in range(3):
        scaled, rows, columns = in_units(matrix, groups, seed)
        factor = choose_solver(scaled, free, "", groups=groups[free]).factor(scaled.data)
        assert isinstance(factor, FrontalFactor) == fits
        part, close = scaled[free][:, free], {"abs": 1e-10 if fits else 1e-6}
        found = factor.solve(part @ (x[:, 0] / columns[free]))
        assert found * columns[free] == pytest.approx(x[:, 0], **close)
        loads, back = part.T @ (x / rows[free, None]), sparse.diags_array(rows[free], format="csr")
        assert factor.solve_and_apply(back, loads, transpose=True) == pytest.approx(x, **close)


@pytest.mark.parametrize(
    ("terms", "iterates"), [({}, True), ({"drift": 20.0}, False), ({"waves": 900.0}, False)]
)
def test_a_costly_factorization_gives_way_only_to_a_quick_iteration(monkeypatch, terms, iterates):
    monkeypatch.setattr(choice, "_OPERATIONS_OF_A_SOLVE", 0.1)
    matrix, free, groups = flow(8, **terms)
    free = free[groups[free] == 0]
    x = np.random.default_rng(0).standard_normal(len(free))
    for solves in (4, 10**4):
        factor = choose_solver(matrix, free, "", solves=solves).factor(matrix.data)
        assert factor.solve(matrix[free][:, free] @ x) == pytest.approx(x, abs=1e-8)
        is_factored = isinstance(getattr(factor, "inner", factor), FrontalFactor)
        assert is_factored != (iterates and solves == 4)


@pytest.mark.parametrize("cells", [2, 3, 5, 8, 13])
def test_a_free_pressure_or_a_floating_body_is_singular_in_any_units(cells):
    matrix, free, groups = flow(cells, drift=float(cells % 2), is_closed=True)
    for seed in range(5):
        scaled = in_units(matrix, groups, seed)[0]
        for unknowns in (free, np.flatnonzero(groups == 0)):
            with pytest.raises(SolveError, match="singular"):
                choose_solver(scaled, unknowns, "").factor(scaled.data)


def test_a_multiplier_for_the_mean_pressure_keeps_the_fast_path():
    matrix, free, groups = flow(6, is_closed=True)
    mean = sparse.csr_array(groups[None] / groups.sum())
    whole = sparse.block_array([[matrix, mean.T], [mean, None]], format="csr")
    unknowns = np.append(free, len(groups))
    factor = choose_solver(whole, unknowns, "").factor(whole.data)
    x = np.random.default_rng(0).standard_normal(len(unknowns))
    assert isinstance(factor, FrontalFactor)
    assert factor.solve(whole[unknowns][:, unknowns] @ x) == pytest.approx(x, abs=1e-9)
