"""Assembly in vector registers against FEniCSx's own."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import avg, div, dot, grad, inner, jump

from dinokit.data import DinokitError
from dinokit.pde.fem.assembly import MatrixAssembler, assemble_matrix, assemble_vector, registers
from dinokit.pde.fem.assembly.batches import UnsupportedFormError
from dinokit.pde.fem.assembly.scalar import ScalarAssembly
from dinokit.pde.fem.assembly.vectorized import VectorizedAssembly


def crooked(cell, cells=3):
    """A mesh whose cells all differ."""
    kind = mesh.CellType[cell]
    if mesh.cell_dim(kind) == 3:
        domain = mesh.create_unit_cube(MPI.COMM_SELF, 2, 2, 2, kind)
    else:
        domain = mesh.create_unit_square(MPI.COMM_SELF, cells, cells + 2, kind)
    x = domain.geometry.x[:, : domain.geometry.dim]
    x += 0.03 * np.random.default_rng(0).random(x.shape)
    return domain


def functions(domain, element):
    space = fem.functionspace(domain, element)
    return fem.Function(space), ufl.TestFunction(space)


def tags(domain, dimension):
    domain.topology.create_entities(dimension)
    entities = np.arange(domain.topology.index_map(dimension).size_local, dtype=np.int32)
    return mesh.meshtags(domain, dimension, entities, entities % 3)


def every_operation():
    domain = crooked("triangle")
    (u, v), (m, _) = functions(domain, ("P", 2)), functions(domain, ("DG", 0))
    k, x = fem.Constant(domain, np.eye(2)), ufl.SpatialCoordinate(domain)
    names = "exp ln sqrt sin cos tan sinh cosh tanh asin acos atan erf"
    f = sum(getattr(ufl, name)(0.1 + u * u / 2) for name in names.split())
    f += u**3 + (1 + u) ** -2 + abs(u - 0.5) ** 1.5 + 2**m + ufl.atan2(u, m) + ufl.bessel_J(1, m)
    inside = ufl.And(u > 0.3, ufl.Not(ufl.Or(ufl.ge(m, 0.5), ufl.eq(k[0, 0], 2))))
    f += ufl.conditional(inside, 1, x[0]) + ufl.max_value(u, m) * ufl.min_value(0.4, u)
    return (f * v + m * dot(k * grad(u), grad(v))) * ufl.dx(degree=3), u, ()


def tagged_parts():
    domain = crooked("quadrilateral")
    (u, v), (m, _) = functions(domain, ("Q", 2, (2,))), functions(domain, ("Q", 1))
    dx = ufl.Measure("dx", subdomain_data=tags(domain, 2))
    ds = ufl.Measure("ds", subdomain_data=tags(domain, 1))
    n, h = ufl.FacetNormal(domain), ufl.CellDiameter(domain)
    form = m * inner(ufl.sym(grad(u)), grad(v)) * dx((0, 2), degree=3) + dot(u, v) * dx(degree=2)
    return form + m / h * dot(u, n) * dot(v, n) * ds(1, degree=2) + v[0] * ds(7, degree=2), m, ()


def discontinuous():
    domain = crooked("tetrahedron")
    (u, v), n = functions(domain, ("DG", 1)), ufl.FacetNormal(domain)
    flux = avg(u * grad(u)) - jump(u, n) / avg(ufl.Circumradius(domain))
    return dot(flux, jump(v, n)) * ufl.dS + u * v * n[2] * ufl.ds, u, ()


def mixed_darcy():
    domain = crooked("triangle")
    parts = [basix.ufl.element(*one) for one in (("BDM", "triangle", 1), ("DG", "triangle", 0))]
    u, v = functions(domain, basix.ufl.mixed_element(parts))
    (s, p), (t, q) = ufl.split(u), ufl.split(v)
    return (ufl.exp(p) * dot(s, t) - p * div(t) - q * div(s)) * ufl.dx, u, ()


def submeshes():
    domain = crooked("triangle")
    domain.topology.create_connectivity(1, 2)
    rim, to_rim = mesh.create_submesh(domain, 1, mesh.exterior_facet_indices(domain.topology))[:2]
    zones = tags(domain, 2)
    part, to_part = mesh.create_submesh(domain, 2, zones.find(1))[:2]
    (u, v), (m, _), (k, _) = (functions(one, ("P", 2)) for one in (domain, rim, part))
    form = m * m * u * v * ufl.ds(domain) + k * u * v * ufl.dx(
        1, domain=domain, subdomain_data=zones
    )
    return form, m, (to_rim, to_part)


def assert_same(ours, theirs):
    ours.assemble(), theirs.assemble()
    if theirs.pattern is not None:
        assert np.array_equal(ours.pattern.indptr, theirs.pattern.indptr)
        assert np.array_equal(ours.pattern.indices, theirs.pattern.indices)
    largest = abs(theirs.values).max()
    assert largest > 0
    assert ours.values == pytest.approx(theirs.values, rel=0, abs=1e-13 * largest)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    "make", [every_operation, tagged_parts, discontinuous, mixed_darcy, submeshes]
)
def test_both_assemblies_agree_as_coefficients_constants_and_lengths_change(make, rank):
    form, variable, entity_maps = make()
    form = form if rank == 1 else ufl.derivative(form, variable)
    ours, theirs = VectorizedAssembly(form, entity_maps), ScalarAssembly(form, entity_maps)
    rng = np.random.default_rng(0)
    for stretch in (1.0, 1e-12, 1e24):
        for function in form.coefficients():
            function.x.array[:] = rng.uniform(0.1, 0.9, len(function.x.array))
        for constant in form.constants():
            constant.value = rng.random(constant.ufl_shape)
        form.ufl_domain().ufl_cargo().geometry.x[:] *= stretch
        assert_same(ours, theirs)


def test_a_rule_of_one_point_beside_another_keeps_its_own_values():
    u, v = functions(crooked("triangle"), ("P", 1))
    u.interpolate(lambda x: 1 + x[0])
    terms = [u * u * v * ufl.dx(degree=degree) for degree in (1, 3)]
    assert assemble_vector(sum(terms)) == pytest.approx(sum(map(assemble_vector, terms)), rel=1e-14)


def test_a_system_without_vector_math_and_values_that_are_not_finite(monkeypatch):
    monkeypatch.setattr(registers, "vector_math_library", lambda: None)
    domain = mesh.create_unit_interval(MPI.COMM_SELF, 4)
    u, v = functions(domain, ("DG", 0))
    u.x.array[:] = [-1, 0, 1, np.e]
    found = assemble_vector(ufl.ln(u) * v * ufl.dx)
    assert found == pytest.approx([np.nan, -np.inf, 0, 0.25], nan_ok=True)


def test_other_forms_go_to_fenicsx():
    space = fem.functionspace(crooked("tetrahedron"), ("N1curl", 2))
    form = inner(ufl.TrialFunction(space), ufl.TestFunction(space)) * ufl.dx
    with pytest.raises(UnsupportedFormError, match="mix"):
        VectorizedAssembly(form)
    field = fem.Function(space)
    field.interpolate(lambda x: np.stack([1 + 0 * x[0], 0 * x[0], 0 * x[0]]))
    assembler, (one, v) = MatrixAssembler(form), functions(space.mesh, ("DG", 0))
    one.x.array[:] = 1
    assembler.assemble(), assembler.assemble()
    volume = assemble_vector(one * v * ufl.dx).sum()
    assert field.x.array @ assembler.matrix @ field.x.array == pytest.approx(volume)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    u, v = functions(crooked("triangle"), ("P", 1))
    with pytest.raises(DinokitError, match="no-such-cc"):
        assemble_matrix(ufl.derivative(0.123 * u * v * ufl.dx, u))
