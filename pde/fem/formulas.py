"""Applying a UFL expression to many rows of numbers, with its derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy import sparse
from ufl import classes
from ufl.algorithms import expand_derivatives

from dinokit.pde.fem.assembly import MatrixAssembler, VectorAssembler


class Formula:
    """Scalar `expressions` of some inputs, for each of `rows` sets of their values.

    `is_input` marks the subexpressions that are inputs. Their components, one input after another,
    make a row. Each row lies in one cell of a mesh, so that forms compiled for it do the work.
    """

    def __init__(
        self, expressions: Sequence[Any], is_input: Callable[[Any], bool], rows: int
    ) -> None:
        self.inputs = _inputs(expressions, is_input)
        self.widths = [int(np.prod(one.ufl_shape)) for one in self.inputs]
        line = mesh.create_interval(MPI.COMM_SELF, rows, [0.0, float(rows)])
        self._values = fem.Function(fem.functionspace(line, ("DG", 0, (sum(self.widths) or 1,))))
        entries = (self._values[k] for k in range(sum(self.widths)))
        known = {one: _tensor(entries, one.ufl_shape) for one in self.inputs}
        v = ufl.TestFunction(fem.functionspace(line, ("DG", 0, (len(expressions),))))
        integrand = sum(_replaced(one, known) * v[k] for k, one in enumerate(expressions))
        form = integrand * ufl.dx(line, degree=0)
        self._formula = VectorAssembler(form)
        self._slopes = MatrixAssembler(expand_derivatives(ufl.derivative(form, self._values)))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the expressions row by row, from the inputs row by row. Both are flat."""
        self._values.x.array[:] = inputs
        return self._formula.assemble()

    def derivative(self, inputs: np.ndarray) -> sparse.csr_array:
        """Return the derivative of the result by the inputs."""
        self._values.x.array[:] = inputs
        self._slopes.assemble()
        return self._slopes.matrix.copy()


def _inputs(expressions: Sequence[Any], is_input: Callable[[Any], bool]) -> list[Any]:
    seen, found, waiting = set(), [], list(expressions)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if is_input(node):
                found.append(node)
            else:
                waiting += node.ufl_operands
    return found


def _tensor(entries: Any, shape: tuple[int, ...]) -> Any:
    if not shape:
        return next(entries)
    return classes.ListTensor(*(_tensor(entries, shape[1:]) for _ in range(shape[0])))


def _replaced(node: Any, known: dict[Any, Any]) -> Any:
    """Unlike `ufl.replace`, this does not look inside what it replaces."""
    if node not in known:
        operands = [_replaced(operand, known) for operand in node.ufl_operands]
        known[node] = node._ufl_expr_reconstruct_(*operands) if operands else node
    return known[node]
