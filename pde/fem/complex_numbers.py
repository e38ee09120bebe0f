"""Complex vectors, matrices and function spaces as real ones of twice the size.

Each real part is followed by its imaginary part, as in numpy's memory. So `.view(complex)` gives
the complex numbers back.
"""

from dataclasses import replace
from typing import Any

import basix.ufl
import dolfinx
import numpy as np
from dolfinx import fem
from scipy import sparse

from dinokit.data import Part


def real_vector(values: np.ndarray) -> np.ndarray:
    """Return the real and imaginary part of each value in turn."""
    return np.ascontiguousarray(values, dtype=np.complex128).reshape(-1).view(np.float64)


def real_matrix(matrix: Any, *, of_reals: bool = False) -> sparse.csr_array:
    """Return the matrix as it acts on a `real_vector`, or with `of_reals` on real numbers."""
    one, i = np.eye(2), np.array([[0.0, -1.0], [1.0, 0.0]])
    kept, matrix = slice(1 if of_reals else 2), sparse.csr_array(matrix)
    whole = sparse.kron(matrix.real, one[:, kept], "csr") + sparse.kron(matrix.imag, i[:, kept])
    return sparse.csr_array(whole)


def real_affine(values: np.ndarray, by_m: Any) -> tuple[np.ndarray, sparse.csr_array | None]:
    """Return the c and P of c + P m in real numbers."""
    return real_vector(values), None if by_m is None else real_matrix(by_m, of_reals=True)


def complex_part(part: Part) -> Part:
    """Return the part with complex values: each of its components becomes two."""
    return replace(
        part,
        size=2 * part.size,
        components=2 * part.components,
        mass=None if part.mass is None else real_matrix(part.mass),
        nodal=None if part.nodal is None else complex_part(part.nodal),
        to_nodal=None if part.to_nodal is None else real_matrix(part.to_nodal),
        entries=None if part.entries is None else (2 * part.entries[:, None] + [0, 1]).ravel(),
    )


def real_space(space: fem.FunctionSpace) -> fem.FunctionSpace:
    """Return the mixed space of a real and an imaginary part, numbered as a `real_vector`."""
    mesh, dofmap, cpp = space.mesh, space.dofmap, dolfinx.cpp
    element = basix.ufl.mixed_element([space.ufl_element()] * 2)
    usual, nodes, width = fem.functionspace(mesh, element), dofmap.index_map, 2 * dofmap.bs
    reals = (width * dofmap.list[..., None] + np.arange(0, width, 2)).reshape(len(dofmap.list), -1)
    cells = dolfinx.graph.adjacencylist(np.hstack([reals, reals + 1]).astype(np.int32))
    ghosts = (width * nodes.ghosts[:, None] + np.arange(width)).ravel()
    owners = np.repeat(nodes.owners, width)
    numbers = cpp.common.IndexMap(mesh.comm, width * nodes.size_local, ghosts, owners, 1)
    dofs = cpp.fem.DofMap(usual.dofmap.dof_layout, numbers, 1, cells._cpp_object, 1)
    own = cpp.fem.FunctionSpace_float64(mesh._cpp_object, usual.element._cpp_object, dofs)
    return fem.FunctionSpace(mesh, element, own)
