"""Compiling UFL forms for this processor, and assembling them again and again."""

import contextlib
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dolfinx
import ffcx
import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.fem import petsc
from llvmlite import binding
from scipy import sparse

_FLAGS = ["-O3", "-g0", "-march=native", "-ffast-math"]


def compile_form(form: ufl.Form, entity_maps: Sequence[Any] = ()) -> Any:
    """Compile a form, through a cache that needs no locks.

    FFCx marks a form as being compiled with a file that a killed job leaves behind, after which
    every run times out. Here a process compiles in a folder of its own and renames it when done.
    The folder's name covers the processor type, so unlike nodes can share a home directory.
    """
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    tools = sys.prefix, sys.version, dolfinx.__version__, ffcx.__version__, ffcx.get_options()
    key = hashlib.sha256(repr((form.signature(), _FLAGS, host, tools)).encode()).hexdigest()
    cache = Path(dolfinx.jit.get_options()["cache_dir"]) / "dinokit"

    def compile_in(folder: Path) -> Any:
        options = {"cache_dir": folder, "cffi_extra_compile_args": _FLAGS}
        return fem.form(form, jit_options=options, entity_maps=list(entity_maps))

    if (cache / key).is_dir():
        return compile_in(cache / key)
    cache.mkdir(parents=True, exist_ok=True)
    private = Path(tempfile.mkdtemp(prefix="compiling-", dir=cache))
    try:
        compiled = compile_in(private)
        with contextlib.suppress(OSError):  # Another process was first.
            private.rename(cache / key)
    finally:
        shutil.rmtree(private, ignore_errors=True)
    return compiled


class VectorAssembler:
    """Assembles one linear form again and again, with its coefficients' current values."""

    def __init__(self, form: ufl.Form, entity_maps: Sequence[Any] = ()) -> None:
        self._form = compile_form(form, entity_maps)
        dofmap = self._form.function_spaces[0].dofmaps[0]
        self._size = dofmap.index_map.size_local * dofmap.index_map_bs

    def assemble(self) -> np.ndarray:
        """Return the vector, as a new array."""
        fem.assemble_vector(vector := np.zeros(self._size), self._form)
        return vector


class MatrixAssembler:
    """Assembles one bilinear form into the same pattern, with its coefficients' current values."""

    def __init__(self, form: ufl.Form, entity_maps: Sequence[Any] = ()) -> None:
        self._form = compile_form(form, entity_maps)
        rows, columns = (space.dofmaps[0] for space in self._form.function_spaces)
        shape = tuple(d.index_map.size_local * d.index_map_bs for d in (rows, columns))
        # FEniCSx's own matrix is the faster, but takes only equal block sizes.
        self._native = rows.bs == columns.bs
        self._target: Any
        if self._native:
            self._target = fem.create_matrix(self._form, la.BlockMode.expanded)
            indptr, indices, data = self._target.indptr, self._target.indices, self._target.data
        else:
            self._target = petsc.assemble_matrix(self._form)
            self._target.assemble()
            indptr, indices, data = self._target.getValuesCSR()
        self.matrix = sparse.csr_array((data, indices.copy(), indptr.copy()), shape)
        """The result of the last assembly, which the next overwrites."""

    def assemble(self) -> np.ndarray:
        """Assemble, and return `matrix.data`."""
        if self._native:
            self.matrix.data[:] = 0.0
            fem.assemble_matrix(self._target, self._form)
        else:
            self._target.zeroEntries()
            petsc.assemble_matrix(self._target, self._form).assemble()
            self.matrix.data[:] = self._target.getValuesCSR()[2]
        return self.matrix.data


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
