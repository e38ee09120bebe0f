"""A function space as named pieces of one unit each, and as the `Part`s that datasets keep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from ufl.classes import FixedIndex, Indexed
from ufl.corealg.traversal import unique_pre_traversal

from dinokit.data import InputError, Part
from dinokit.pde.fem.assembly import mass_matrix
from dinokit.pde.fem.complex_numbers import complex_part
from dinokit.pde.fem.locating import point_values
from dinokit.pde.fem.spaces import collapse, plain_mesh, size_of


@dataclass(frozen=True, eq=False)
class Piece:
    """A `space` that is not mixed, whose degrees of freedom are the `dofs` of a larger one."""

    name: str
    space: fem.FunctionSpace
    dofs: np.ndarray
    subspace: int | None = None
    """The subspace of the larger one that it is, or lies in."""

    def part(self, *, with_mass: bool) -> Part:
        """Describe the piece. One without nodal values gets an equal, discontinuous field."""
        space, element, size = self.space, self.space.ufl_element(), len(self.dofs)
        if element.is_real:
            return Part(self.name, size, entries=self.dofs)
        mass = mass_matrix(space) if with_mass else None
        if space.element.interpolation_ident:
            return replace(_nodal_part(self.name, space), mass=mass, entries=self.dofs)
        degree, shape = element.embedded_superdegree, space.value_shape
        nodal = _nodal_part(self.name, fem.functionspace(space.mesh, ("DG", degree, shape)))
        assert nodal.points is not None
        assert nodal.cell_nodes is not None
        cells = np.empty(len(nodal.points), dtype=np.int32)
        cells[nodal.cell_nodes] = np.arange(len(nodal.cell_nodes))[:, None]
        matrix = point_values(space, nodal.points, cells)
        return Part(self.name, size, mass=mass, nodal=nodal, to_nodal=matrix, entries=self.dofs)


def pieces_of(space: fem.FunctionSpace, name: str, *, by_component: bool = False) -> list[Piece]:
    """Split a mixed space into `name_0`, `name_1` and so on, and a vector space if asked to."""
    if not (space.ufl_element().is_mixed or by_component):
        return [Piece(name, space, np.arange(size_of(space)))]
    pieces = []
    for number in range(space.num_sub_spaces):
        inner, dofs = collapse(space.sub(number))
        for piece in pieces_of(inner, f"{name}_{number}"):
            pieces.append(replace(piece, dofs=dofs[piece.dofs], subspace=number))
    return pieces


def is_used_by_component(form: ufl.Form, *functions: Any) -> bool:
    """Whether a form takes the components of vector functions only one by one, as `u[0]`."""
    if any(len(f.ufl_shape) != 1 or f.ufl_element().block_size == 1 for f in functions):
        return False
    return all(
        isinstance(node, Indexed) and isinstance(node.ufl_operands[1][0], FixedIndex)
        for integral in form.integrals()
        for node in unique_pre_traversal(integral.integrand())
        if any(operand is f for operand in node.ufl_operands for f in functions)
    )


class State:
    """The space of a problem's solution, in named pieces."""

    def __init__(
        self,
        space: fem.FunctionSpace,
        names: Sequence[str] | None = None,
        *,
        by_component: bool = False,
        is_complex: bool = False,
    ) -> None:
        self.is_complex = is_complex
        """If so, vectors hold two real numbers for each of the `size` degrees of freedom."""
        self.space, self.size, self.is_named = space, size_of(space), names is not None
        names = [names] if isinstance(names, str) else names
        if names is not None:
            by_component = len(names) == space.num_sub_spaces > 1
        self.pieces = pieces_of(space, "u", by_component=by_component)
        if names is not None:
            if len(names) != len(self.pieces):
                raise InputError(
                    f"`state_names` has {len(names)} names, and the state has {len(self.pieces)} "
                    "parts. Give one for each subspace."
                )
            self.pieces = [replace(p, name=n) for p, n in zip(self.pieces, names, strict=True)]

    def groups(self) -> np.ndarray:
        """Return a label for each real number: one for each component of each piece."""
        labels, count = np.empty(self.size, dtype=np.int64), 0
        for piece in self.pieces:
            labels[piece.dofs] = count + np.arange(len(piece.dofs)) % piece.space.dofmap.bs
            count += piece.space.dofmap.bs
        return np.repeat(labels, 2) if self.is_complex else labels

    def parts(self) -> list[Part]:
        """Describe the pieces, without mass matrices."""
        parts = [piece.part(with_mass=False) for piece in self.pieces]
        return [complex_part(part) for part in parts] if self.is_complex else parts

    def select(self, subspace: int | str | None) -> tuple[list[Piece], np.ndarray]:
        """Return the pieces of a subspace, given by number or name, and its degrees of freedom."""
        if subspace is None:
            return self.pieces, np.arange(self.size)
        if found := [piece for piece in self.pieces if piece.name == subspace]:
            return found, found[0].dofs
        if isinstance(subspace, str) or not 0 <= subspace < self.space.num_sub_spaces:
            raise InputError(
                f"There is no subspace {subspace!r}: the state has {self.space.num_sub_spaces}, "
                f"and the parts {', '.join(piece.name for piece in self.pieces)}. Count from 0, "
                "name a part, or leave `subspace` out."
            )
        inner, dofs = collapse(self.space.sub(subspace))
        found = [piece for piece in self.pieces if piece.subspace == subspace]
        return found or [Piece(self.pieces[0].name, inner, dofs)], dofs


def _nodal_part(name: str, space: fem.FunctionSpace) -> Part:
    points = space.tabulate_dof_coordinates()[:, : space.mesh.geometry.dim].copy()
    part = Part(name, size_of(space), points, space.dofmap.bs)
    if space.ufl_element().is_quadrature:
        return part
    return replace(part, mesh=plain_mesh(space.mesh), cell_nodes=space.dofmap.list.copy())
