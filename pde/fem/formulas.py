"""Applying a UFL expression to many rows of numbers, with its derivative."""

import math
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

    `is_input` marks the subexpressions that are inputs, and `is_known` those of them that never
    change. A row has the components of the `inputs`, one after another, and so has one of the
    `known` inputs. Each row lies in one cell of a mesh, so that forms compiled for it do the work.
    """

    def __init__(
        self,
        expressions: Sequence[Any],
        rows: int,
        is_input: Callable[[Any], bool],
        is_known: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        line, every = (
            mesh.create_interval(MPI.COMM_SELF, rows, [0, rows]),
            _inputs(expressions, is_input),
        )
        self.inputs, self.known = ([n for n in every if is_known(n) == k] for k in (False, True))
        symbols: dict[Any, Any] = {}
        self._values = _holder(self.inputs, line, symbols)
        self.known_values = _holder(self.known, line, symbols).x.array
        """The known inputs row by row, for the caller to fill."""
        v = ufl.TestFunction(fem.functionspace(line, ("DG", 0, (len(expressions),))))
        integrand = sum(_replaced(one, symbols) * v[k] for k, one in enumerate(expressions))
        form = integrand * ufl.dx(line, degree=0)
        slopes = expand_derivatives(ufl.derivative(form, self._values))
        self._shape = rows * len(expressions), len(self._values.x.array)
        self._formula = VectorAssembler(form)
        self._slopes = None if slopes.empty() else MatrixAssembler(slopes)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the expressions row by row, from the inputs row by row. Both are flat."""
        self._values.x.array[:] = inputs
        return self._formula.assemble()

    def derivative(self, inputs: np.ndarray) -> sparse.csr_array:
        """Return the derivative of the result by the inputs."""
        self._values.x.array[:] = inputs
        if self._slopes is None:
            return sparse.csr_array(self._shape)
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


def widths(nodes: Sequence[Any]) -> list[int]:
    """Return the number of components of each expression."""
    return [math.prod(node.ufl_shape) for node in nodes]


def _holder(nodes: Sequence[Any], line: Any, symbols: dict[Any, Any]) -> fem.Function:
    """Return a function for the values of these nodes, and note what stands for each."""
    function = fem.Function(fem.functionspace(line, ("DG", 0, (sum(widths(nodes)) or 1,))))
    entries = (function[k] for k in range(function.ufl_shape[0]))
    symbols |= {node: _tensor(entries, node.ufl_shape) for node in nodes}
    return function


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
