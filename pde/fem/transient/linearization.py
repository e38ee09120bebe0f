"""The solution of a `TransientProblem` at one parameter, with its exact discrete derivatives."""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data import InputError, Space
from dinokit.data.support.limits import require_memory
from dinokit.pde.arguments import directions
from dinokit.pde.fem.known_values import Snapshot
from dinokit.pde.fem.transient.checkpoints import Checkpoints
from dinokit.pde.fem.transient.readings import Readings
from dinokit.pde.fem.transient.run import Run, combination, spread
from dinokit.pde.linear.simd import LANES

_BLOCKS_AT_ONCE = 4  # Each direction of a sweep takes the room of about so many states.
_FEWEST_COLUMNS = 8
_GROUP = 32  # So many columns stay in the processor's cache through a step.


class TransientLinearization:
    """The outputs `value` of one run, and J = dq/dm by sweeps through its steps.

    A sweep takes a block of directions, so that one factorization for each step serves them all.
    """

    def __init__(
        self, run: Run, readings: Readings, snapshot: Snapshot, parts: Callable[[], Space]
    ) -> None:
        self._run, self._readings, self._snapshot, self._parts = run, readings, snapshot, parts
        setup, self.value = run.setup, np.empty(readings.size)
        largest = max(setup.equations.unknowns.sharing.gathered(run.start[0].nbytes))
        room = int(1e6 * setup.settings.history_megabytes) // largest
        self._columns = max(_FEWEST_COLUMNS, room // _BLOCKS_AT_ONCE)
        self._checkpoints = Checkpoints(run.advance, len(setup.lengths), run.width, room)
        for n, window in self._checkpoints.record(run.start):
            readings.read(n, window, run.m, self.value)
        self.state = window[0]
        """The degrees of freedom of u at the end of the run."""

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a vector (dM,) or a block (dM, k), by a sweep forwards."""
        return self._by_columns(self._tangents, directions(dm, len(self._run.m)), len(self.value))

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a vector (dQ,) or a block (dQ, k), by a sweep backwards."""
        return self._by_columns(self._adjoints, directions(w, len(self.value)), len(self._run.m))

    def jacobian(self) -> np.ndarray:
        """Return J, (dQ, dM), by tangent or adjoint solves, whichever are fewer."""
        setup = self._run.setup
        if not (setup.equations.has_fixed_slopes and self._readings.are_linear):
            return self._jacobian()
        if not setup.jacobians:
            setup.jacobians.append(self._jacobian())
        return setup.jacobians[0].copy()

    def history(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the time and the degrees of freedom of u, at the start and after each step."""
        times = self._run.setup.times
        steps = self._checkpoints.forwards(len(times) - 1)
        for time in times.tolist():
            with self._snapshot.restored():
                state = next(steps)[1][0]
            yield time, state.copy()

    def write(self, path: str | os.PathLike[str], *, every: int = 1) -> list[Path]:
        """Write `every` so many states as a time series for ParaView, and return its `.pvd` files.

        A state of several parts gets a series `STEM-NAME.pvd` for each.
        """
        from dinokit.data.store import paraview

        path, space = Path(path), self._parts()
        if path.suffix != ".pvd" or not isinstance(every, int) or every < 1:
            raise InputError("Give a file name that ends in .pvd, and a positive count as `every`.")
        series = {paraview.part_path(path, space, part): part for part in space}
        writers = {file: paraview.PartWriter(part) for file, part in series.items()}
        for file in series:
            paraview.remove_parts(file)
        times, names = [], []
        for n, (time, u) in enumerate(self.history()):
            if n % every == 0 or n == len(self._run.setup.lengths):
                times.append(time)
                names.append(f"step-{n:06}.vtu")
                for file, part in series.items():
                    own = {part.name: u[part.entries]}
                    writers[file].write(file.with_suffix("") / names[-1], own)
        for file in series:
            steps = [file.with_suffix("") / name for name in names]
            paraview.write_series(file, steps, np.array(times))
        return list(series)

    def _jacobian(self) -> np.ndarray:
        rows, columns, steps = len(self.value), len(self._run.m), self._readings.step_of_row
        require_memory(8 * rows * columns, f"{rows:,} rows of a Jacobian", "Use jvp or vjp.")
        if columns * steps.max() < steps.sum():
            return self._by_columns(self._tangents, sparse.eye_array(columns, format="csr"), rows)
        return self._by_columns(self._adjoints, sparse.eye_array(rows, format="csr"), columns).T

    def _by_columns(self, sweep: Callable[[Any], np.ndarray], block: Any, rows: int) -> np.ndarray:
        if block.ndim == 1:
            return self._by_columns(sweep, block[:, None], rows)[:, 0]
        result = np.empty((rows, block.shape[1]))
        with self._snapshot.restored():
            for start in range(0, block.shape[1], self._columns):
                some = slice(start, start + self._columns)
                result[:, some] = sweep(block[:, some])
        return result

    def _tangents(self, dm: Any) -> np.ndarray:
        run, readings = self._run, self._readings
        dq = np.zeros((readings.size, dm.shape[1]))
        groups: list[tuple[Any, Any, list[Any]]] = [
            (at, _dense(dm[:, at]), [None] * run.width) for at in _groups(np.zeros(dm.shape[1]))
        ]
        steps = self._checkpoints.forwards(int(readings.step_of_row.max()))
        for n, window in itertools.islice(steps, 1, None):
            step, read = run.derivative(n, window), list(readings.derivatives(n, window, run))
            for columns, own, changes in groups:
                changes[:] = step.tangent(changes, own), *changes[:-1]
                for reading, by_unknowns, direct in read:
                    if (dx := combination(reading.shares, changes)) is not None:
                        dq[reading.rows, columns] += by_unknowns @ dx
                    if direct is not None:
                        dq[reading.rows, columns] += direct @ own
        return dq

    def _adjoints(self, w: Any) -> np.ndarray:
        """A group of columns joins at the last step that it weighs, and costs nothing before."""
        run, readings = self._run, self._readings
        last = _dense(((w != 0) * readings.step_of_row[:, None]).max(axis=0)).ravel()
        order = np.argsort(-last, kind="stable")
        groups = [
            (last[at[0]], w[:, at], [None] * run.width, np.zeros((len(run.m), len(at))))
            for at in (order[some] for some in _groups(last[order]))
        ]
        for n, window in self._checkpoints.backwards(int(last.max())):
            step, read = run.derivative(n, window), list(readings.derivatives(n, window, run))
            for _, weights, loads, gradient in (group for group in groups if group[0] >= n):
                for reading, by_unknowns, direct in read:
                    if (own := _dense(weights[reading.rows])).any():
                        spread(reading.shares, by_unknowns.T @ own, loads)
                        if direct is not None:
                            gradient += direct.T @ own
                load, loads[:] = loads[0], [*loads[1:], None]
                if load is not None:
                    gradient += step.adjoint(load, loads)
        return np.hstack([group[-1] for group in groups])[:, np.argsort(order)]


def _groups(last: np.ndarray) -> Iterator[slice]:
    """Cut columns into groups, a vector's lanes shorter where the `last` step of theirs changes."""
    start, short = 0, _GROUP - LANES
    while start < len(last):
        changes = start + _GROUP < len(last) and last[start + short] != last[start + short - LANES]
        yield slice(start, start := start + (short if changes else _GROUP))


def _dense(block: Any) -> np.ndarray:
    return block.toarray() if sparse.issparse(block) else block
