"""Running a model in a child process that is alone in its MPI world.

Legacy FEniCS uses MPI's world even for a mesh on one rank: in its Krylov solvers, in `A * x` and in
compiled expressions. Ranks that solve different samples would wait for each other for ever.
"""

import os
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from dinokit.data import Description, DinokitError
from dinokit.data.model import describe
from dinokit.data.store.records import as_stored

_LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "HYDRA_", "MPI_LOCAL", "MV2_COMM_", "SLURM_")
_MODEL = 0


class IsolatedModel:
    """The model that `build()` returns in a child process, which ends with this object."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._pipe, theirs = Pipe()
        env = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_PREFIXES)}
        with theirs:
            words = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self._child = subprocess.Popen(words, env=env, pass_fds=[theirs.fileno()])
        weakref.finalize(self, _end, self._child)
        self._dropped: list[int] = []
        self._pipe.send(build)
        self.origin, self._description, has_prior = self._answer()
        self.prior = _Prior(self, self._description.prior_mean) if has_prior else None
        self.parameter_coordinates = self._description.parameter_coordinates

    def describe(self) -> Description:
        """Return what the model tells about its spaces."""
        return self._description

    def linearize(self, m: np.ndarray) -> _Linearization:
        """Solve at `m`, or raise `SolveError`."""
        at_m = _Linearization(self, *self.ask(_MODEL, "linearize", m))
        weakref.finalize(at_m, self._dropped.append, at_m.key)
        return at_m

    def ask(self, key: int, method: str, *arguments: Any) -> Any:
        """Call a method of the model, or of the linearization with this key, in the child."""
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        self._pipe.send((key, method, arguments, dropped))
        return self._answer()

    def _answer(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError, ConnectionError:
            raise DinokitError(
                f"The model's process ended with the status {self._child.wait()}. Run the model on "
                "one rank to see why."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


@dataclass(frozen=True)
class _Prior:
    model: IsolatedModel
    mean: np.ndarray | None

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        m, rng.bit_generator.state = self.model.ask(_MODEL, "sample", rng)
        return m


@dataclass(frozen=True, eq=False)
class _Linearization:
    model: IsolatedModel
    key: int
    value: np.ndarray
    state: np.ndarray | None

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        return self.model.ask(self.key, "jvp", dm)

    def vjp(self, w: np.ndarray) -> np.ndarray:
        return self.model.ask(self.key, "vjp", w)

    def jacobian(self) -> np.ndarray:
        return self.model.ask(self.key, "jacobian")


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()


class _Server:
    def __init__(self) -> None:
        self._kept: dict[int, Any] = {_MODEL: self}
        self._count = 0

    def answer(self, request: Any) -> Any:
        if callable(request):
            self._model = model = request()
            return getattr(model, "origin", {}), as_stored(describe(model)), model.prior is not None
        key, method, arguments, dropped = request
        for old in dropped:
            del self._kept[old]
        return getattr(self._kept[key], method)(*arguments)

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        return self._model.prior.sample(rng), rng.bit_generator.state

    def linearize(self, m: np.ndarray) -> tuple[int, np.ndarray, np.ndarray | None]:
        self._count += 1
        self._kept[self._count] = at_m = self._model.linearize(m)
        return self._count, at_m.value, getattr(at_m, "state", None)


def _serve(pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent stops in good order, and ends us.
        signal.signal(number, signal.SIG_IGN)
    server = _Server()
    while True:
        try:
            request = pipe.recv()
        except EOFError, ConnectionError:
            return
        try:
            answer = server.answer(request)
        except DinokitError as error:
            answer = error
        except Exception:
            answer = RuntimeError(f"The model raised an error.\n{traceback.format_exc()}")
        pipe.send(answer)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
