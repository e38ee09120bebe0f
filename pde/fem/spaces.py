"""Plain arrays and boundary values from FEniCSx's function spaces."""

from collections.abc import Callable
from typing import Any

import dolfinx
import numpy as np
from dolfinx import fem

from dinokit.data import InputError

Field = Callable[[np.ndarray], np.ndarray]
"""A function of points (3, n), as FEniCSx interpolates them."""


def size_of(space: fem.FunctionSpace) -> int:
    """Return the number of degrees of freedom of a whole space, which must lie on one rank."""
    if space.mesh.comm.size > 1:
        raise InputError(
            "The mesh is spread over several ranks, and each rank must solve samples of its own. "
            "Create the mesh on MPI.COMM_SELF."
        )
    if space.mesh.geometry.x.dtype != np.float64 or dolfinx.default_scalar_type != np.float64:
        raise InputError(
            f"The mesh is {space.mesh.geometry.x.dtype} and FEniCSx computes in "
            f"{np.dtype(dolfinx.default_scalar_type)}. Both must be float64: create the mesh with "
            "that dtype, and use a real, double-precision build of PETSc."
        )
    return int(space.dofmap.index_map.size_local * space.dofmap.index_map_bs)


def dof_coordinates(space: fem.FunctionSpace) -> np.ndarray | None:
    """Return the node of each degree of freedom, or None for an element that has no nodes."""
    coordinates = np.empty((size_of(space), space.mesh.geometry.dim))
    if space.ufl_element().is_mixed:
        for number in range(space.num_sub_spaces):
            part, dofs = collapse(space.sub(number))
            if (nodes := dof_coordinates(part)) is None:
                return None
            coordinates[dofs] = nodes
    elif space.element.interpolation_ident:
        nodes = space.tabulate_dof_coordinates()[:, : coordinates.shape[1]]
        coordinates[:] = np.repeat(nodes, space.dofmap.index_map_bs, axis=0)
    else:
        return None
    return coordinates


def collapse(space: fem.FunctionSpace) -> tuple[fem.FunctionSpace, np.ndarray]:
    """Return a subspace as a space of its own, and where its degrees of freedom came from."""
    part, dofs = space.collapse()
    return part, np.ravel(dofs)


def mesh_arrays(mesh: dolfinx.mesh.Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of a mesh and the vertices of each cell."""
    vertices = dolfinx.cpp.mesh.cell_num_vertices(mesh.topology.cell_type)
    cells = mesh.geometry.dofmaps[0][:, :vertices]
    return mesh.geometry.x[:, : mesh.geometry.dim].copy(), cells.copy()


def as_function(space: fem.FunctionSpace, value: Any) -> fem.Function:
    """Make a function from a number, one per component, nodal values, a `Field` or a function."""
    function = fem.Function(space)
    value = value.value if isinstance(value, fem.Constant) else value
    if callable(value):
        function.interpolate(value)
        return function
    array, size = np.asarray(value, dtype=np.float64), function.x.array.size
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
        function.interpolate(lambda x: np.resize(array, (components, 1)).repeat(x.shape[1], axis=1))
    return function


def boundary_values(
    space: fem.FunctionSpace, value: Any, where: Field | np.ndarray
) -> fem.DirichletBC:
    """Fix a space, or a part `space.sub(i)` of one, on a piece of the boundary.

    `value` is a number, one per component, or a function of points. `where` is a function that
    marks points, or facets such as `facet_tags.find(3)`.
    """
    mesh = space.mesh
    dimension = mesh.topology.dim - 1
    mesh.topology.create_connectivity(dimension, dimension + 1)
    facets = (
        dolfinx.mesh.locate_entities_boundary(mesh, dimension, where) if callable(where) else where
    )
    if len(facets) == 0:
        raise InputError("A boundary condition marks no facet. Check its `where` or its tag.")
    if not space.component():
        dofs = fem.locate_dofs_topological(space, dimension, facets)
        return fem.dirichletbc(as_function(space, value), dofs)
    part, _ = collapse(space)
    pairs = fem.locate_dofs_topological((space, part), dimension, facets)
    return fem.dirichletbc(as_function(part, value), pairs, space)
