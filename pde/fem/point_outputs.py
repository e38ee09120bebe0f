"""Outputs that are any expression of the state and the parameter at some points."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import basix
import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse
from ufl import classes
from ufl.algorithms.apply_derivatives import apply_derivatives
from ufl.algorithms.apply_function_pullbacks import apply_function_pullbacks
from ufl.algorithms.apply_geometry_lowering import apply_geometry_lowering

from dinokit.data import InputError
from dinokit.pde.fem.formulas import Formula, widths
from dinokit.pde.fem.integral_outputs import refuse_integrals
from dinokit.pde.fem.variables import Variables

_INPUTS = (
    classes.ReferenceGrad,
    classes.ReferenceValue,
    classes.GeometricQuantity,
    classes.Constant,
)


class PointOutputs:
    """Real scalar `expressions`, point by point, at the reference coordinates `places` in `cells`.

    On the reference cell, each function and derivative that they hold is a sparse matrix times
    degrees of freedom. So q = f(U u + M m), where f goes point by point.
    """

    def __init__(
        self,
        expressions: Sequence[Any],
        variables: Variables,
        cells: np.ndarray,
        places: np.ndarray,
    ) -> None:
        self._mesh: Any = variables.state.space.mesh
        self._cells, self._places = cells, places
        lowered = [_on_reference_cell(one) for one in expressions]
        changing = {variables.real_u, *variables.parameters.functions}
        self._formula = formula = Formula(
            lowered,
            len(cells),
            is_input=lambda node: isinstance(node, _INPUTS),
            is_known=lambda node: _derivative_of(node)[0] not in changing,
        )
        for node, entries in self._entries(formula.known):
            formula.known_values[entries] = self._known(*_derivative_of(node))
        size = len(cells) * sum(widths(formula.inputs))
        self._of_u = sparse.csr_array((size, len(variables.real_u.x.array)))
        self._of_m = sparse.csr_array((size, variables.parameters.size))
        for node, entries in self._entries(formula.inputs):
            function, order = _derivative_of(node)
            places = sparse.eye_array(size, format="csc")[:, entries]
            matrix = sparse.csr_array(places @ self._matrix(function, order))
            if function is variables.real_u:
                self._of_u += matrix
            else:
                parameters = variables.parameters
                self._of_m += matrix @ parameters.expansion(parameters.functions[function])

    def value(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        """Return q."""
        return self._formula(self._inputs(u, m))

    def derivatives(
        self, u: np.ndarray, m: np.ndarray
    ) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """Return dq/du, and dq/dm at a fixed u if that is not zero."""
        slopes = self._formula.derivative(self._inputs(u, m))
        return slopes @ self._of_u, slopes @ self._of_m if self._of_m.nnz else None

    def _inputs(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        return self._of_u @ u + self._of_m @ m

    def _entries(self, nodes: list[Any]) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield each input with the places of its values, point by point, among those of all."""
        ends = np.cumsum([0, *widths(nodes)])
        starts = ends[-1] * np.arange(len(self._cells))[:, None]
        for node, first, last in zip(nodes, ends, ends[1:], strict=False):
            yield node, np.ravel(starts + np.arange(first, last))

    def _known(self, node: Any, order: int) -> np.ndarray:
        if isinstance(node, fem.Constant):
            return np.tile(node.value.ravel(), len(self._cells))
        if not isinstance(node, classes.SpatialCoordinate):
            return self._matrix(node, order) @ node.x.array
        geometry, domain = self._mesh.geometry, self._mesh.ufl_domain()
        nodes = geometry.x[geometry.dofmaps[0][self._cells], : geometry.dim]
        nodes = nodes - nodes[:, :1] * (order > 0)  # Keeps the digits of a distant mesh.
        table = _table(domain.ufl_coordinate_element(), self._places, order)
        return np.einsum("nd,ndk->nk", nodes.reshape(len(nodes), -1), table).ravel()

    def _matrix(self, function: Any, order: int) -> sparse.csr_array:
        if not isinstance(function, fem.Function) or function.function_space.mesh is not self._mesh:
            raise InputError(
                "An output at points may hold only functions on the state's mesh, their "
                "derivatives, constants and coordinates. Give a normal as a vector of numbers."
            )
        space, cells = function.function_space, self._cells
        block = space.dofmap.bs
        table = _table(space.ufl_element(), self._places, order)
        if space.element.needs_dof_transformations:
            space.mesh.topology.create_entity_permutations()
            _orient(
                space.ufl_element(), table, space.mesh.topology.get_cell_permutation_info()[cells]
            )
        dofs = (block * space.dofmap.list[cells, :, None] + np.arange(block)).reshape(
            len(cells), -1
        )
        point, local, component = np.nonzero(table)
        places = point * table.shape[2] + component, dofs[point, local]
        shape = len(cells) * table.shape[2], len(function.x.array)
        return sparse.csr_array((table[point, local, component], places), shape)


def components_of(
    function: Callable[..., Any], variables: Variables, name: str | None
) -> tuple[dict[str, list[Any]], list[ufl.Form]]:
    """Return the real scalars of each expression of a user's function, and forms of them."""
    given, split = variables.evaluate(function), variables.splitter()
    named, forms = {}, []
    for key, one in given.items() if isinstance(given, Mapping) else [(name or "q", given)]:
        if (
            not isinstance(one, classes.Expr)
            or one.ufl_free_indices
            or isinstance(one, classes.Zero)
        ):
            raise InputError(
                "`of` must return a UFL expression such as exp(m) * grad(u), without dx, or a "
                "dictionary that names several."
            )
        indices, pair = list(np.ndindex(one.ufl_shape)), split(one)
        sides = pair[:1] if pair.is_real else pair
        named[key] = [side[index] if index else side for index in indices for side in sides]
        forms.append(form := ufl.inner(one, one) * ufl.dx(variables.state.space.mesh))
        refuse_integrals(form)
        variables.require_in([form], f"The output {key}")
    if not named:
        raise InputError("`of` returned no expression. Return one or more.")
    return named, forms


def _on_reference_cell(expression: Any) -> Any:
    """Leave only derivatives by the reference coordinates, as a form compiler does."""
    expression = apply_function_pullbacks(apply_derivatives(expression))
    for _ in range(2):
        expression = apply_derivatives(apply_geometry_lowering(expression))
    return expression


def _derivative_of(node: Any) -> tuple[Any, int]:
    """Return the terminal that an input is a derivative of, and its order."""
    order = 0
    while node.ufl_operands:
        node, order = node.ufl_operands[0], order + isinstance(node, classes.ReferenceGrad)
    return node, order


def _table(element: Any, places: np.ndarray, order: int) -> np.ndarray:
    """Return each basis function's derivatives of one order, (points, functions, components)."""
    size, dimension = element.reference_value_size, places.shape[1]
    if element.is_real:
        return np.tile(np.eye(size), (len(places), 1, 1))
    if element.is_quadrature:
        raise InputError("A function on quadrature points has no value at other points.")
    turns = [np.bincount(axes, minlength=dimension) for axes in np.ndindex((dimension,) * order)]
    derivatives = [basix.index(*counts) for counts in turns] if order else [0]
    table = np.zeros((len(places), element.dim, size, len(derivatives)))
    for component in range(size):
        scalar, start, stride = element.get_component_element(component)
        own = np.moveaxis(scalar.tabulate(order, places)[derivatives], 0, -1)
        table[:, start + stride * np.arange(own.shape[1]), component] = own
    return table.reshape(len(places), element.dim, -1)


def _orient(element: Any, table: np.ndarray, codes: np.ndarray) -> None:
    """Turn the basis functions of each point as its cell is turned, in place."""
    if element.is_mixed:
        ends = np.cumsum([part.dim for part in element.sub_elements])
        for part, own in zip(element.sub_elements, np.split(table, ends, axis=1), strict=False):
            _orient(part, own, codes)
    elif not element.basix_element.dof_transformations_are_permutations:  # Done in the dofmap.
        for own, code in zip(table, codes, strict=True):
            element.basix_element.T_apply(
                own.reshape(-1), own.size // element.basix_element.dim, code
            )
