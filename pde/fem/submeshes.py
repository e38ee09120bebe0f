"""Relating a submesh, such as a piece of the boundary, to the mesh that it was cut from."""

from typing import Any

import dolfinx
import numpy as np
import scipy
import ufl

from dinokit.data import InputError


def parent_entities(mesh: Any, submesh: Any) -> np.ndarray | None:
    """Return the cell or facet of `mesh` that each cell of `submesh` is, or None if it is none.

    `dolfinx.mesh.create_submesh` copies the nodes of each entity in order, so they are the key.
    """
    dimension, topology = submesh.topology.dim, mesh.topology
    if dimension > topology.dim:
        return None
    topology.create_entities(dimension)
    topology.create_connectivity(dimension, topology.dim)
    topology.create_connectivity(topology.dim, dimension)
    topology.create_entity_permutations()
    numbers = topology.index_map(dimension)
    entities = np.arange(numbers.size_local + numbers.num_ghosts, dtype=np.int32)
    nodes = dolfinx.mesh.entities_to_geometry(mesh, dimension, entities, permute=True)
    ours, theirs = submesh.geometry.x[submesh.geometry.dofmaps[0]], mesh.geometry.x[nodes]
    if ours.shape[1:] != theirs.shape[1:]:
        return None
    found = scipy.spatial.KDTree(theirs.mean(axis=1)).query(ours.mean(axis=1))[1]
    differs = (found >= len(theirs)).any() or not np.array_equal(theirs[found], ours)
    return None if mesh.comm.allreduce(bool(differs)) else entities[found]


def entity_maps(form: ufl.Form) -> list[Any]:
    """Return what FEniCSx needs to assemble a form with functions on submeshes of its own mesh."""
    functions = *form.arguments(), *form.coefficients()
    own = form.ufl_domains()[0]
    maps = []
    for domain in {f.ufl_function_space().ufl_domain() for f in functions} - {own}:
        meshes = [dolfinx.mesh.Mesh(each.ufl_cargo(), each) for each in (own, domain)]
        for mesh, submesh in (meshes, meshes[::-1]):
            if (entities := parent_entities(mesh, submesh)) is not None:
                topologies = mesh.topology, submesh.topology
                maps.append(dolfinx.mesh.entity_map(*topologies, submesh.topology.dim, entities))
                break
        else:
            raise InputError(
                "A form holds a function on another mesh than the one it integrates over. Cut that "
                "mesh out with `dolfinx.mesh.create_submesh`, or interpolate the function first."
            )
    return maps


def are_related(one: Any, other: Any) -> bool:
    """Whether two meshes are the same, or one is a submesh of the other."""
    pairs = (one, other), (other, one)
    return one is other or any(parent_entities(*pair) is not None for pair in pairs)
