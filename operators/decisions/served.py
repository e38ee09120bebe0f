"""An operator or a true model, with the methods that UM-Bridge calls."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import umbridge

from dinokit.data import InputError, Part, SolveError, Space
from dinokit.data.model import Model
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models


def served_models(model: Operator | Model, name: str) -> list[Served]:
    """Return the model with flat vectors and, if it has several parts, with a vector for each."""
    models, solver = Models(model, None, None), _Solver(model)
    inputs, outputs = models.parameter_size, models.output_size
    if inputs is None or outputs is None:
        if (prior := getattr(model, "prior", None)) is None:
            raise InputError("The model's sizes are unknown. Give it a prior, or `describe()`.")
        m = np.asarray(prior.sample(np.random.default_rng(0)))
        inputs, outputs = len(m), len(solver.at(m).value)
    about = models.description.sized(inputs, outputs)
    found = [Served(name, solver, Space([Part("m", inputs)]), Space([Part("q", outputs)]))]
    if any(len(s.parts) > 1 and not s.is_anonymous for s in (about.parameters, about.outputs)):
        found.append(Served(f"{name}_parts", solver, about.parameters, about.outputs))
    return found


class Served(umbridge.Model):
    """Each part of `inputs` and of `outputs` is one vector of the protocol."""

    def __init__(self, name: str, solver: _Solver, inputs: Space, outputs: Space) -> None:
        super().__init__(name)
        self._solver, self.inputs, self.outputs = solver, inputs, outputs

    def get_input_sizes(self, config: Any = None) -> list[int]:
        return [part.size for part in self.inputs]

    def get_output_sizes(self, config: Any = None) -> list[int]:
        return [part.size for part in self.outputs]

    def __call__(self, parameters: Any, config: Any = None) -> list[list[float]]:
        value = self._at(parameters, config).value
        return [_answer(value, part) for part in self.outputs]

    def gradient(self, row: int, column: int, parameters: Any, w: Any, config: Any = None) -> Any:
        whole = _alone(w, self.outputs, row)
        return _answer(self._at(parameters, config).vjp(whole), self.inputs.parts[column])

    def apply_jacobian(
        self, row: int, column: int, parameters: Any, dm: Any, config: Any = None
    ) -> Any:
        whole = _alone(dm, self.inputs, column)
        return _answer(self._at(parameters, config).jvp(whole), self.outputs.parts[row])

    def supports_evaluate(self) -> bool:
        return True

    supports_gradient = supports_apply_jacobian = supports_evaluate

    def _at(self, parameters: Any, config: Any) -> Any:
        if config:
            raise InputError("This model takes no config. Start the server with the settings.")
        named = zip(self.inputs.names, map(_numbers, parameters), strict=True)
        return self._solver.at(self.inputs.join(dict(named)))


class _Solver:
    """Keeps the last solution, since clients ask for derivatives where they asked for values."""

    def __init__(self, model: Operator | Model) -> None:
        self._model, self._m, self._solution = model, np.empty(0), None

    def at(self, m: np.ndarray) -> Any:
        if not np.array_equal(m, self._m):
            model = self._model
            found: Any = (
                _OfOperator(model, m) if isinstance(model, Operator) else model.linearize(m)
            )
            self._m, self._solution = m.copy(), found
        return self._solution


@dataclass(frozen=True, eq=False)
class _OfOperator:
    operator: Operator
    m: np.ndarray

    @property
    @torch.no_grad()
    def value(self) -> np.ndarray:
        return self.operator(self.m).numpy(force=True)

    @torch.no_grad()
    def jvp(self, dm: np.ndarray) -> np.ndarray:
        point, direction = torch.tensor(self.m), torch.tensor(dm)
        return torch.func.jvp(self.operator, (point,), (direction,))[1].numpy(force=True)

    @torch.no_grad()
    def vjp(self, w: np.ndarray) -> np.ndarray:
        directions = torch.tensor(w).to(self.operator.output_mean)[None, None]
        return self.operator(self.m[None], directions)[1][0, 0].numpy(force=True)


def _numbers(values: Any) -> np.ndarray:
    if not (isinstance(values, list) and all(type(value) in (int, float) for value in values)):
        raise InputError("Each vector must be a list of numbers.")
    if not np.isfinite(array := np.array(values, dtype=np.float64)).all():
        raise InputError("A vector holds NaN or infinity.")
    return array


def _alone(values: Any, space: Space, number: int) -> np.ndarray:
    return space.join(dict.fromkeys(space.names, 0.0) | {space.names[number]: _numbers(values)})


def _answer(vector: np.ndarray, part: Part) -> list[float]:
    if not np.isfinite(own := np.asarray(vector)[part.entries]).all():
        raise SolveError("The model has no finite value at this parameter.")
    return own.tolist()
