"""Plain arrays from FEniCSx's function spaces."""

from collections.abc import Callable
from typing import Any

import dolfinx
import numpy as np
from dolfinx import fem

from dinokit.data import InputError, Mesh

type OfPoints = Callable[[np.ndarray], np.ndarray]
"""A function of points (3, n), as FEniCSx interpolates them."""
_SHAPES = {"interval": "line", "quadrilateral": "quad", "tetrahedron": "tetra"}


class ComplexValueError(InputError):
    """A complex value was given where only a real one fits."""


def require_float64(mesh: Any) -> None:
    """Refuse a mesh or a build of FEniCSx in any other type."""
    if mesh.geometry.x.dtype != np.float64 or dolfinx.default_scalar_type != np.float64:
        raise InputError(
            f"The mesh is {mesh.geometry.x.dtype} and FEniCSx computes in "
            f"{np.dtype(dolfinx.default_scalar_type)}. Both must be float64: create the mesh with "
            "that dtype, and use a real, double-precision build of PETSc."
        )


def size_of(space: fem.FunctionSpace) -> int:
    """Return the number of degrees of freedom on this rank, with those that others own."""
    require_float64(space.mesh)
    nodes = space.dofmap.index_map
    return int((nodes.size_local + nodes.num_ghosts) * space.dofmap.index_map_bs)


def collapse(space: fem.FunctionSpace) -> tuple[fem.FunctionSpace, np.ndarray]:
    """Return a subspace as a space of its own, and where its degrees of freedom came from."""
    part, dofs = space.collapse()
    return part, np.ravel(dofs)


def own_space(space: fem.FunctionSpace) -> tuple[fem.FunctionSpace, np.ndarray]:
    """Return what `collapse` does, for a subspace or a whole space."""
    if not isinstance(space, fem.FunctionSpace):
        raise InputError(f"A condition needs a FEniCSx function space, not {space!r:.60}.")
    return collapse(space) if space.component() else (space, np.arange(size_of(space)))


def plain_mesh(mesh: dolfinx.mesh.Mesh) -> Mesh:
    """Return the points of a mesh and the vertices of each cell."""
    vertices = dolfinx.cpp.mesh.cell_num_vertices(mesh.topology.cell_type)
    cells, name = mesh.geometry.dofmaps[0][:, :vertices], mesh.topology.cell_name()
    return Mesh(
        mesh.geometry.x[:, : mesh.geometry.dim].copy(), cells.copy(), _SHAPES.get(name, name)
    )


def as_function(space: fem.FunctionSpace, value: Any, dtype: Any = np.float64) -> fem.Function:
    """Make a function from any value that `assign` takes."""
    assign(function := fem.Function(space, dtype=dtype), value)
    return function


def assign(function: fem.Function, value: Any, cells: np.ndarray | None = None) -> None:
    """Set a function to a number, one per component, nodal values, `OfPoints` or a function.

    A function of points is evaluated in `cells` alone, if they are given.
    """
    space, size, dtype = function.function_space, function.x.array.size, function.dtype
    value = value.value if isinstance(value, fem.Constant) else value
    if isinstance(value, fem.Function):
        if value.dtype != dtype:
            value = as_function(value.function_space, as_numbers(value.x.array, dtype), dtype)
        function.interpolate(value)
        return
    if callable(value):
        count = space.value_size
        function.interpolate(lambda x: _at_points(value(x), count, x.shape[1], dtype), cells)
        return
    array = as_numbers(value, dtype)
    is_nodal = space.ufl_element().is_mixed or space.element.interpolation_ident
    components = space.dofmap.index_map_bs if is_nodal else space.value_size
    if array.size not in (1, components, size):
        raise InputError(
            f"{array.size} numbers do not fit a space with {components} components and {size} "
            "degrees of freedom."
        )
    if is_nodal or array.size == size:
        function.x.array[:] = np.resize(array, size)
    else:  # The degrees of freedom are moments, as in a Raviart-Thomas space.
        assign(function, lambda _: array.reshape(-1, 1), cells)


def as_numbers(value: Any, dtype: Any) -> np.ndarray:
    """Return an array of this type, and drop no imaginary part for it."""
    if np.iscomplexobj(value) and np.dtype(dtype).kind != "c":
        raise ComplexValueError(
            "A complex value is given for something real. Make that complex, as in "
            "fem.Constant(mesh, 0j) or fem.Function(V, dtype=complex)."
        )
    return np.asarray(value, dtype=dtype)


def _at_points(values: Any, components: int, count: int, dtype: Any) -> np.ndarray:
    """Spread what a function of points returns, which may be a number for some components."""
    try:
        rows = np.broadcast_arrays(*values) if isinstance(values, tuple | list) else values
        array = as_numbers(rows, dtype)
        array = array[:, None] if array.shape == (components,) else array
        return np.broadcast_to(array, (components, count)).copy()
    except ComplexValueError:
        raise
    except ValueError:
        raise InputError(
            f"A function of points x (3, n) must return the shape ({components}, n), with a row "
            "for each component."
        ) from None
