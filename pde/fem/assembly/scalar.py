"""Assembly by FEniCSx itself, one cell at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ffcx
import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from scipy import sparse

from dinokit.pde.caching import cache_entry, use_entry
from dinokit.pde.fem.spaces import size_of

_FLAGS = ["-O2", "-g0", "-march=native"]


def compile_form(form: ufl.Form, entity_maps: Sequence[Any] = ()) -> Any:
    """Return `fem.form(form)`, compiled for this processor through a cache without locks."""

    def compile_in(folder: Path) -> Any:
        options = {"cache_dir": folder, "cffi_extra_compile_args": _FLAGS}
        return fem.form(
            form, jit_options=options, jit_comm=MPI.COMM_SELF, entity_maps=list(entity_maps)
        )

    entry = cache_entry(form.signature(), _FLAGS, ffcx.__version__, ffcx.get_options())
    return use_entry(entry, compile_in)


class ScalarAssembly:
    """Fills `values` with a linear form's vector, or with the entries of a bilinear's `pattern`."""

    def __init__(self, form: ufl.Form, entity_maps: Sequence[Any] = ()) -> None:
        self._form = compile_form(form, entity_maps)
        shape = tuple(size_of(one.ufl_function_space()) for one in form.arguments())
        self.pattern: Any = None
        if len(shape) == 2:
            from dolfinx.fem import petsc  # FEniCSx's own matrices need equal block sizes.

            self._target: Any = petsc.assemble_matrix(self._form, kind="is")
            self._target.assemble()
            self._own = self._target.getISLocalMat()
            self.pattern = sparse.csr_array(self._own.getValuesCSR()[::-1], shape)
        self.values = np.zeros(shape[0] if self.pattern is None else self.pattern.nnz)

    def assemble(self) -> None:
        """Overwrite `values`."""
        if self.pattern is None:
            self.values[:] = 0.0
            fem.assemble_vector(self.values, self._form)
        else:
            self._target.zeroEntries()
            fem.petsc.assemble_matrix(self._target, self._form).assemble()
            self.values[:] = self._own.getValuesCSR()[2]
