"""Compiling the code of `source`, and running it on a mesh."""

import ctypes
import json
import os
import shlex
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ffcx
import numpy as np
import ufl
from scipy import sparse

from dinokit.data import DinokitError, InputError
from dinokit.pde.caching import cache_entry, sources_digest, use_entry
from dinokit.pde.fem.assembly import registers, source
from dinokit.pde.fem.assembly.batches import Batches, integration_entities, require_support
from dinokit.pde.fem.assembly.source import Integral
from dinokit.pde.fem.spaces import size_of
from dinokit.pde.linear.simd import aligned_empty, entry_point

_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared"]


class VectorizedAssembly:
    """Fills `values` with a linear form's vector, or with the entries of a bilinear's `pattern`.

    The compiled code holds the addresses of the coefficients, constants and mesh nodes, so a call
    costs no Python and reads their current values.
    """

    def __init__(self, form: ufl.Form, entity_maps: Sequence[Any] = ()) -> None:
        require_support(form)
        library, integrals = _load(form)
        mesh = form.ufl_domain().ufl_cargo()
        spaces = [argument.ufl_function_space() for argument in form.arguments()]
        permute = any(integral.needs_permutations for integral in integrals)
        if permute:
            mesh.topology.create_entity_permutations()
        parts = [
            (number, Batches(mesh, found, entity_maps, permute=permute and integral.kind != "cell"))
            for number, integral in enumerate(integrals)
            for tag in integral.subdomains
            if len(found := integration_entities(form, integral.kind, tag))
        ]
        dofs = [[batches.dofs(space) for space in spaces] for _, batches in parts]
        shape = [size_of(space) for space in spaces]
        self.pattern: Any = _pattern(dofs, *shape) if len(spaces) == 2 else None
        size = shape[0] if self.pattern is None else self.pattern.nnz
        self._out = np.zeros(size + 1)  # Spare lanes add to the last entry.
        self.values = self._out[:-1]

        self._held: list[Any] = [form, library]
        self._calls = []
        constants = self._addresses(*(constant.value for constant in form.constants()))
        for (number, batches), own in zip(parts, dofs, strict=True):
            fields = [mesh.geometry.x, batches.nodes(), None]
            for function in (form.coefficients()[k] for k in integrals[number].coefficients):
                space = function.function_space
                fields += [function.x.array, batches.dofs(space), batches.signs(space)]
            targets = own[0].copy() if self.pattern is None else _positions(self.pattern, *own)
            np.copyto(targets, size, where=~batches.real)
            signs = [*map(batches.signs, spaces), None][:2]
            work = aligned_empty(integrals[number].work_size * registers.LANES)
            inputs = batches.orientations, constants, self._addresses(*fields)
            job = self._addresses(len(targets), *inputs, *signs, targets, self._out, work)
            self._held.append(job)
            self._calls.append((library[f"integral_{number}"], ctypes.c_void_p(job.ctypes.data)))

    def assemble(self) -> None:
        """Overwrite `values`."""
        self._out.fill(0.0)
        for function, job in self._calls:
            function(job)

    def _addresses(self, *members: np.ndarray | int | None) -> np.ndarray:
        """Return a C structure of pointers and integers, and keep what it points to alive."""
        self._held.append(members)
        words = [one.ctypes.data if isinstance(one, np.ndarray) else one or 0 for one in members]
        return np.array(words, dtype=np.uintp)


def _load(form: ufl.Form) -> tuple[ctypes.CDLL, list[Integral]]:
    """Return the form's compiled code, from the cache if it is there."""

    def load_or_build(folder: Path) -> tuple[ctypes.CDLL, list[Integral]]:
        code, library, index = (folder / name for name in ("form.c", "form.so", "integrals.json"))
        if not index.exists():
            text, integrals = source.write_source(form)
            code.write_text(text)
            _compile(code, library)
            index.write_text(json.dumps(integrals))
        return ctypes.CDLL(str(library)), [Integral(*one) for one in json.loads(index.read_text())]

    writers = sources_digest(Path(source.__file__), Path(registers.__file__))
    tools = _FLAGS, ffcx.__version__, ffcx.get_options(), bool(registers.vector_math_library())
    return use_entry(cache_entry(form.signature(), writers, tools), load_or_build)


def _compile(code: Path, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    try:
        command = [*compiler, *_FLAGS, str(code), "-o", str(library), "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise DinokitError(
            f"The C compiler {compiler[0]} could not compile a form. Activate the environment "
            f"that has it, or set CC to gcc or clang. {getattr(error, 'stderr', str(error))[:2000]}"
        ) from error


def _pattern(dofs: list[list[np.ndarray]], height: int, width: int) -> sparse.csr_array:
    """Return the matrix that has an entry wherever an entity has both the row and the column."""

    def incidence(local: np.ndarray, size: int) -> sparse.csr_array:
        columns = local.swapaxes(1, 2).ravel()
        starts = np.arange(0, len(columns) + 1, local.shape[1], dtype=np.int32)
        return sparse.csr_array(
            (np.ones(len(columns), bool), columns, starts), (len(starts) - 1, size)
        )

    pattern = sparse.csr_array((height, width), dtype=bool)
    for rows, columns in dofs:
        pattern += incidence(rows, height).T.tocsr() @ incidence(columns, width)
    if pattern.nnz >= 2**31 - 1:
        raise InputError(f"A matrix has {pattern.nnz} entries, over 2^31. Use a coarser mesh.")
    pattern.sort_indices()
    return pattern


def _positions(pattern: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return where each entry of each element matrix lies in the pattern's `data`."""
    positions = np.empty((len(rows), rows.shape[1] * columns.shape[1], registers.LANES), np.int32)
    indptr, indices = (np.asarray(one, np.int32) for one in (pattern.indptr, pattern.indices))
    _search(indptr, indices, rows, columns, np.empty(pattern.shape[1], np.int32), positions)
    return positions


@entry_point
def _search(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    place: np.ndarray,
    positions: np.ndarray,
) -> None:
    width = columns.shape[1]
    for batch in range(len(rows)):
        for i in range(rows.shape[1]):
            for lane in range(rows.shape[2]):
                row = rows[batch, i, lane]
                for entry in range(indptr[row], indptr[row + 1]):
                    place[indices[entry]] = entry
                for j in range(width):
                    positions[batch, i * width + j, lane] = place[columns[batch, j, lane]]
