"""A problem's parameter: one flat vector outside, and named functions inside its forms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse

from dinokit.data import InputError, JointPrior, Prior, Space
from dinokit.pde.fem.assembly import MatrixAssembler
from dinokit.pde.fem.parameter_parts import ParameterPart, Placed, as_part, values_at_nodes
from dinokit.pde.fem.pieces import is_used_by_component
from dinokit.pde.fem.spaces import require_float64
from dinokit.pde.fem.submeshes import entity_maps
from dinokit.pde.linear.interface import Product, Submatrix, transposed
from dinokit.pde.linear.products import times

_SHORT_ROW = 4


@dataclass(frozen=True, eq=False)
class Slot:
    """A part, the `function` that holds it in forms, and its `entries` in the flat vector."""

    part: ParameterPart
    placed: Placed
    function: fem.Function
    entries: slice


class Parameters:
    """The named parts of a parameter, one after another. A form gets `symbol` as its m."""

    def __init__(self, parts: Mapping[str, Any], mesh: Any, *, is_named: bool) -> None:
        if not isinstance(parts, Mapping) or not parts:
            raise InputError('`parameters` must name one or more parts: {"name": Field(W, prior)}.')
        for name in parts:
            if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
                raise InputError(
                    f"A part cannot be named {name!r}, since a form reads it as m.name."
                )
        require_float64(mesh)
        declared = [as_part(part) for part in parts.values()]
        placed = [part.place(mesh) for part in declared]
        starts = [0, *accumulate(one.size for one in placed)]
        self.size, self._is_named = starts[-1], is_named
        self.slots = {
            name: Slot(part, one, fem.Function(one.space), slice(start, start + one.size))
            for name, part, one, start in zip(parts, declared, placed, starts, strict=False)
        }
        self.functions = {slot.function: name for name, slot in self.slots.items()}
        self.symbol: Any = _ByName(self) if is_named else next(iter(self.functions))
        self._loaded: np.ndarray | None = None

    def slot(self, name: str) -> Slot:
        """Return a part by its name."""
        if name not in self.slots:
            known = ", ".join(self.slots)
            raise InputError(f"The parameter has no part {name!r}. Its parts are: {known}.")
        return self.slots[name]

    def load(self, m: np.ndarray) -> None:
        """Give the functions the values of `m`, which must not change afterwards."""
        if m is not self._loaded:
            for slot in self.slots.values():
                values, expansion = m[slot.entries], slot.placed.expansion
                slot.function.x.array[:] = values if expansion is None else expansion @ values
            self._loaded = m

    def prior(self) -> Any:
        """Return the parts' priors as one, or None if none has any."""
        priors = [self._prior_of(name) for name in self.slots]
        missing = [name for name, prior in zip(self.slots, priors, strict=True) if prior is None]
        if len(priors) == 1 or len(missing) == len(priors):
            return priors[0]
        if missing:
            raise InputError(
                f"The part {missing[0]} has no prior, and others have one. Give it one too, or "
                "`bounds` if it is a control."
            )
        return JointPrior(priors) if all(isinstance(p, Prior) for p in priors) else _Draws(priors)

    def space(self, form: ufl.Form) -> Space:
        """Describe the parts. An unnamed vector is several if `form` uses it by component."""
        by_component = not self._is_named and is_used_by_component(form, self.symbol)
        return Space(
            [
                replace(part, entries=slot.entries.start + part.entries)
                for name, slot in self.slots.items()
                for part in slot.part.describe(name, slot.placed, by_component=by_component)
            ]
        )

    def interpolation(
        self, name: str, space: fem.FunctionSpace, dofs: np.ndarray
    ) -> sparse.csr_array:
        """Return the matrix from m to some `dofs` of the part `name` as a function of `space`.

        A scalar part gives every component its value.
        """
        slot, block = self.slot(name), space.dofmap.bs
        source = slot.placed.space
        if source == space:
            matrix = sparse.eye_array(len(slot.function.x.array), format="csr")[dofs]
        elif space.ufl_element().is_mixed or not space.element.interpolation_ident:
            raise InputError(
                f"The part {name} gives values to a space without nodes. Make it a Field of that "
                "very space, or name a Lagrange subspace."
            )
        elif source.ufl_element().is_mixed or (size := source.value_size) not in (1, block):
            raise InputError(f"The part {name} must be a scalar, or have {block} components.")
        elif source.ufl_element().is_real:
            matrix = sparse.eye_array(size, format="csr")[dofs % size]
        else:
            nodes, of_dof = np.unique(dofs // block, return_inverse=True)
            matrix = values_at_nodes(source, space, nodes)[of_dof * size + dofs % size]
        return sparse.csr_array(matrix @ self.expansion(name))

    def expansion(self, name: str) -> sparse.csr_array:
        """Return the matrix from m to the degrees of freedom of a part's function."""
        placed, start = self.slots[name].placed, self.slots[name].entries.start
        own = sparse.eye_array(placed.size, self.size, k=start, format="csr")
        return own if placed.expansion is None else placed.expansion @ own

    def _prior_of(self, name: str) -> Any:
        slot = self.slots[name]
        if not isinstance(prior := slot.part.prior, Prior):
            return prior
        try:
            return prior.broadcast(slot.placed.size)
        except InputError as error:
            raise InputError(f"The part {name} has {slot.placed.size} values. {error}") from None


class ParameterDerivative:
    """Assembles some `rows` of the derivative of a linear form by the flat parameter."""

    def __init__(self, form: ufl.Form, parameters: Parameters, rows: np.ndarray) -> None:
        self._rows, self._slots = rows, list(parameters.slots.values())
        self._cuts: dict[Slot, Callable[[np.ndarray], Any]] = {}
        self._assemblers = {}
        for slot in self._slots:
            derivative = ufl.algorithms.expand_derivatives(ufl.derivative(form, slot.function))
            if not derivative.empty():
                self._assemblers[slot] = MatrixAssembler(derivative, entity_maps(derivative))

    def assemble(self) -> sparse.csr_array:
        """Return the matrix (rows, dM) at the functions' current values."""
        blocks = [self._block(slot) for slot in self._slots]
        return blocks[0] if len(blocks) == 1 else sparse.hstack(blocks, "csr")

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights.T` times the whole matrix, for a column of weights for all its rows."""
        blocks = []
        for slot in self._slots:
            if (assembler := self._assemblers.get(slot)) is None:
                blocks.append(np.zeros((slot.placed.size, weights.shape[1])))
                continue
            assembler.assemble()
            block, expansion = times(transposed(assembler.matrix), weights), slot.placed.expansion
            blocks.append(block if expansion is None else times(expansion.T, block))
        return (blocks[0] if len(blocks) == 1 else np.vstack(blocks)).T

    def _block(self, slot: Slot) -> sparse.csr_array:
        if (assembler := self._assemblers.get(slot)) is None:
            return sparse.csr_array((len(self._rows), slot.placed.size))
        if slot not in self._cuts:
            self._cuts[slot] = self._cut(assembler.matrix, slot.placed.expansion)
        return self._cuts[slot](assembler.assemble())

    def _cut(self, pattern: Any, expansion: Any) -> Callable[[np.ndarray], Any]:
        if expansion is not None and expansion.nnz <= _SHORT_ROW * expansion.shape[0]:
            return Product(pattern, self._rows, sparse.csr_array(expansion))
        cut = Submatrix(pattern, self._rows, np.arange(pattern.shape[1]))
        if expansion is None:
            return cut

        # The derivative by the amplitudes of sources is the same for every sample.
        @lru_cache(1)
        def expanded(values: bytes) -> sparse.csr_array:
            return cut(np.frombuffer(values)) @ expansion

        return lambda values: expanded(values.tobytes())


class _ByName:
    """The m of a form, whose attributes are the parts."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def __getattr__(self, name: str) -> fem.Function:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, name: str) -> fem.Function:
        return self._parameters.slot(name).function


@dataclass(frozen=True)
class _Draws:
    """Independent parts of which some can only be drawn from."""

    priors: list[Any]

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return np.hstack([prior.sample(rng) for prior in self.priors])
