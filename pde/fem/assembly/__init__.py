"""Assembling UFL forms again and again, with their coefficients' and constants' current values.

A form is assembled several cells at a time, one in each lane of the processor's vector registers.
The few that `batches.require_support` names go to FEniCSx's own assemblers instead.

On a mesh of several ranks, each gets the sum over its own cells, with rows and columns for all of
its degrees of freedom. Making an assembler is then collective.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse

from dinokit.pde.fem.assembly.batches import UnsupportedFormError
from dinokit.pde.fem.assembly.scalar import ScalarAssembly
from dinokit.pde.fem.assembly.vectorized import VectorizedAssembly

logger = logging.getLogger(__name__)


class VectorAssembler:
    """Assembles one linear form. `entity_maps` relate its submeshes, as in `fem.form`."""

    def __init__(self, form: ufl.Form, entity_maps: Sequence[Any] = ()) -> None:
        self._assembly = _choose(form, entity_maps)

    def assemble(self) -> np.ndarray:
        """Return the vector, as a new array."""
        self._assembly.assemble()
        return self._assembly.values.copy()


class MatrixAssembler:
    """Assembles one bilinear form into the same pattern, which is FEniCSx's."""

    def __init__(self, form: ufl.Form, entity_maps: Sequence[Any] = ()) -> None:
        self._assembly = _choose(form, entity_maps)
        self.matrix: sparse.csr_array = self._assembly.pattern
        """The result of the last assembly, which the next overwrites."""
        self.matrix.data = self._assembly.values

    def assemble(self) -> np.ndarray:
        """Assemble, and return `matrix.data`."""
        self._assembly.assemble()
        return self._assembly.values


def assemble_matrix(form: ufl.Form, entity_maps: Sequence[Any] = ()) -> sparse.csr_array:
    """Assemble a bilinear form once."""
    assembler = MatrixAssembler(form, entity_maps)
    assembler.assemble()
    return assembler.matrix.copy()


def mass_matrix(space: fem.FunctionSpace) -> sparse.csr_array:
    """Return the matrix of the L2 inner product."""
    return assemble_matrix(ufl.inner(ufl.TrialFunction(space), ufl.TestFunction(space)) * ufl.dx)


def assemble_vector(form: ufl.Form, entity_maps: Sequence[Any] = ()) -> np.ndarray:
    """Assemble a linear form once."""
    return VectorAssembler(form, entity_maps).assemble()


def _choose(form: ufl.Form, entity_maps: Sequence[Any]) -> VectorizedAssembly | ScalarAssembly:
    assembly = None
    try:
        assembly = VectorizedAssembly(form, entity_maps)
    except UnsupportedFormError as reason:
        logger.debug("A form is assembled one cell at a time, since it has %s.", reason)
    is_refused = form.ufl_domains()[0].ufl_cargo().comm.allreduce(assembly is None)
    if assembly is not None and not is_refused:
        return assembly
    return ScalarAssembly(form, entity_maps)
