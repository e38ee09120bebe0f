"""The cells or facets of an integral, in batches that fill a vector register."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import cpp, fem
from dolfinx.fem.forms import get_integration_domains

from dinokit.data import InputError
from dinokit.pde.fem.assembly.registers import LANES
from dinokit.pde.linear.simd import aligned_empty

_SIDES = {"cell": 1, "exterior_facet": 1, "interior_facet": 2}


class UnsupportedFormError(Exception):
    """The form is left to FEniCSx. The message is what it has that is the cause."""


def require_support(form: ufl.Form) -> None:
    """Raise `UnsupportedFormError` for what can be seen before any code is compiled."""
    if len(form.ufl_domains()) != 1 or len(form.arguments()) not in (1, 2):
        raise UnsupportedFormError("not one mesh to integrate over and one or two arguments")
    for kind, tags in form.subdomain_data()[form.ufl_domain()].items():
        if kind not in _SIDES or len({id(one) for one in tags if one is not None}) > 1:
            raise UnsupportedFormError(f"{kind} integrals, or several sets of tags for them")
        if kind != "cell" and len(form.ufl_domain().ufl_cell().facet_types) > 1:
            raise UnsupportedFormError("facets of several shapes")
    for one in (*form.coefficients(), *form.constants()):
        if not isinstance(one, fem.Function | fem.Constant) or one.dtype != np.float64:
            raise UnsupportedFormError("a coefficient that is not of float64")
    for one in (*form.arguments(), *form.coefficients()):
        space = one.ufl_function_space()
        if not isinstance(space, fem.FunctionSpace):
            raise UnsupportedFormError("a space that is not FEniCSx's")
        if space.mesh.geometry.x.dtype != np.float64:
            raise UnsupportedFormError("a mesh that is not of float64")
        _signs(space)
    mesh, kinds = form.ufl_domain().ufl_cargo(), {one.integral_type() for one in form.integrals()}
    ghosts = mesh.topology.index_map(mesh.topology.dim).num_ghosts
    if mesh.comm.size > 1 and "interior_facet" in kinds and not mesh.comm.allreduce(ghosts):
        raise InputError("A form with dS needs a mesh with the ghost mode `shared_facet`.")


def integration_entities(form: ufl.Form, kind: str, tag: int) -> np.ndarray:
    """Return the cell and its facet on each side of each entity, (entities, sides, 2)."""
    topology, measure = form.ufl_domain().ufl_cargo().topology, fem.IntegralType[kind]
    top = topology.dim
    if kind != "cell":
        topology.create_connectivity(top - 1, top)
        topology.create_connectivity(top, top - 1)
    if tag >= 0:
        given = form.subdomain_data()[form.ufl_domain()][kind]
        tags = next((one for one in given if one is not None), None)
        found = dict(get_integration_domains(measure, tags, [tag])).get(tag, ())
    elif kind == "cell":
        found = np.arange(topology.index_map(top).size_local)
    else:
        facets = cpp.mesh.exterior_facet_indices(topology)
        if kind == "interior_facet":
            neighbours = np.diff(topology.connectivity(top - 1, top).offsets)
            facets = np.flatnonzero(neighbours == 2).astype(np.int32)
            facets = facets[facets < topology.index_map(top - 1).size_local]
        found = cpp.fem.compute_integration_domains(measure, topology, facets)
    entities = np.asarray(found, dtype=np.int32)
    if kind == "cell":
        entities = np.column_stack([entities, np.zeros_like(entities)])
    return entities.reshape(-1, _SIDES[kind], 2)


class Batches:
    """Entities in rows of `LANES`, with arrays of the shape (batches, values of one, `LANES`).

    The facets of a batch have the same place and orientation in their cells, so that they read
    the same rows of the basis functions' tables. Spare lanes repeat an entity, and are not `real`.
    """

    def __init__(
        self, mesh: Any, entities: np.ndarray, entity_maps: Sequence[Any], *, permute: bool
    ) -> None:
        self._mesh, self._entity_maps = mesh, entity_maps
        cells, facets = entities[..., 0], entities[..., 1]
        orientations = np.zeros((len(entities), 2, 2), dtype=np.int32)
        orientations[:, 0, : facets.shape[1]] = facets
        if permute:
            codes = mesh.topology.get_facet_permutations().reshape(
                len(mesh.geometry.dofmaps[0]), -1
            )
            orientations[:, 1, : facets.shape[1]] = codes[cells, facets]
        keys = orientations.reshape(-1, 4) @ 16 ** np.arange(4)
        groups = [np.flatnonzero(keys == key) for key in np.unique(keys)]
        lanes = np.concatenate([np.pad(one, (0, -len(one) % LANES), "edge") for one in groups])
        self.real = (np.diff(lanes, prepend=-1) != 0).reshape(-1, 1, LANES)
        self.orientations = orientations[lanes[::LANES]]
        self._cells, self._facets = cells[lanes], facets[lanes]
        self._dofs: dict[int, np.ndarray] = {}

    def nodes(self) -> np.ndarray:
        """Return where each node's coordinates start in the mesh's flat array of them."""
        return _interleaved(3 * self._mesh.geometry.dofmaps[0][self._cells])

    def dofs(self, space: fem.FunctionSpace) -> np.ndarray:
        """Return the degrees of freedom of each entity."""
        if id(space) not in self._dofs:
            blocks, size = space.dofmap.list[self._cells_of(space)], space.dofmap.bs
            dofs = size * blocks[..., None] + np.arange(size, dtype=np.int32)
            self._dofs[id(space)] = _interleaved(dofs)
        return self._dofs[id(space)]

    def signs(self, space: fem.FunctionSpace) -> np.ndarray | None:
        """Return the factors from the reference cell's basis functions to the mesh's, if any."""
        if (signs := _signs(space)) is None:
            return None
        by_lane = _interleaved(signs[self._cells_of(space)])
        aligned = aligned_empty(by_lane.size)
        aligned[:] = by_lane.ravel()
        return aligned

    def _cells_of(self, space: fem.FunctionSpace) -> np.ndarray:
        """Return the entities as cells of a space's mesh, which may be a submesh or a parent."""
        ours, theirs = self._mesh.topology, space.mesh.topology._cpp_object
        if theirs is ours:
            return self._cells
        entities = self._cells
        if theirs.dim == ours.dim - 1:
            facets_of = ours.connectivity(ours.dim, theirs.dim)
            entities = facets_of.array[facets_of.offsets[self._cells] + self._facets]
        for relation in (one._cpp_object for one in self._entity_maps):
            inverse = relation.topology is ours and relation.sub_topology is theirs
            if inverse or (relation.topology is theirs and relation.sub_topology is ours):
                cells = relation.sub_topology_to_topology(entities.ravel(), inverse)
                if ours.dim - theirs.dim in (0, 1) and (cells >= 0).all():
                    return cells.reshape(entities.shape)
        raise UnsupportedFormError("a space that does not cover an integral's cells or facets")


def _interleaved(by_entity: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(
        by_entity.reshape(len(by_entity) // LANES, LANES, -1).swapaxes(1, 2)
    )


def _signs(space: fem.FunctionSpace) -> np.ndarray | None:
    """Return the sign of each basis function in each cell, for elements that depend on one."""
    if not space.element.needs_dof_transformations:
        return None
    space.mesh.topology.create_entity_permutations()
    codes, of_cell = np.unique(space.mesh.topology.get_cell_permutation_info(), return_inverse=True)
    return _element_signs(space.ufl_element(), codes)[of_cell]


def _element_signs(element: Any, codes: np.ndarray) -> np.ndarray:
    """Return them for each of FEniCSx's codes of a cell's orientation, (codes, functions)."""
    if parts := [_element_signs(part, codes) for part in element.sub_elements]:
        return np.hstack(parts) if element.is_mixed else np.repeat(parts[0], element.block_size, 1)
    if (
        element.is_quadrature
        or element.is_real
        or element.basix_element.dof_transformations_are_permutations  # Done in the dofmap.
    ):
        return np.ones((len(codes), element.dim))
    matrices = np.tile(np.eye(element.dim), (len(codes), 1, 1))
    for matrix, code in zip(matrices, codes, strict=True):
        element.basix_element.T_apply(matrix.reshape(-1), element.dim, code)
    signs = np.sign(np.diagonal(matrices, axis1=1, axis2=2))
    if not np.allclose(matrices, signs[..., None] * np.eye(element.dim), rtol=0, atol=1e-12):
        raise UnsupportedFormError("an element whose basis functions mix when a cell is turned")
    return signs
