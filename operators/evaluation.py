"""The errors of an operator on samples that it has never seen."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dinokit.data import Dataset, DatasetError, Description, InputError
from dinokit.data.support.progress import Progress, no_progress
from dinokit.data.transfer import transfer
from dinokit.operators.meter import meter_for
from dinokit.operators.operator import Operator
from dinokit.operators.training.split import unseen

_WORST = 5
_ERRORS = (
    "output_error",
    "jacobian_error",
    "output_error_of_bases",
    "jacobian_error_of_bases",
    "gradient_error",
    "hessian_error",
)


@dataclass(frozen=True)
class Evaluation:
    """Relative errors in the full space. Each is None where the data has no Jacobians for it.

    Where the outputs have several parts, each error is that of the worst part. `evaluate`
    returns one.

        >>> found = Evaluation(np.arange(2), {"output_error": np.array([0.1, 0.7])}, 0, "")
        >>> round(found.output_error, 6)
        0.5
    """

    indices: np.ndarray
    """The sample index of each held-out sample."""
    errors: dict[str, np.ndarray]
    """Each sample's relative errors, by the names in `summary`."""
    training_samples_left_out: int
    jacobian_norm: str
    parts: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """The same as `errors` for each part by its name, if there are several."""

    @property
    def output_error(self) -> float:
        """The root mean square of |q - q_w| / |q|."""
        return _root_mean_square(self.errors["output_error"])

    @property
    def jacobian_error(self) -> float | None:
        """The root mean square of |(J - J_w) C^(1/2)| / |J C^(1/2)|."""
        return self.summary()["jacobian_error"]

    def summary(self) -> dict[str, Any]:
        """Return the root mean square of every error, and the worst samples, as JSON values."""
        known = {name: _root_mean_square(errors) for name, errors in self.errors.items()}
        worst = np.argsort(-self.errors["output_error"], kind="stable")[:_WORST]
        shown = [name for name in _ERRORS[:2] if name in known]
        parts = {
            part: {name: _root_mean_square(errors) for name, errors in own.items()}
            for part, own in self.parts.items()
        }
        return {name: known.get(name) for name in _ERRORS} | {
            **({"parts": parts} if parts else {}),
            "samples": len(self.indices),
            "training_samples_left_out": self.training_samples_left_out,
            "jacobian_norm": self.jacobian_norm,
            "worst_samples": [
                {"index": int(self.indices[row])} | {k: float(self.errors[k][row]) for k in shown}
                for row in worst
            ],
        }


def evaluate(operator: Operator, data: Dataset, *, progress: Progress = no_progress) -> Evaluation:
    """Measure an operator on those samples of `data` whose parameters it was not trained on.

    The data may come from another mesh of the same domain. `progress` is told the samples done.

        >>> from dinokit.data import import_dataset
        >>> from dinokit.operators import train
        >>> m = np.random.default_rng(0).standard_normal((20, 3))
        >>> data = import_dataset({"parameters": m, "outputs": m[:, :2]}, "twenty")
        >>> evaluate(train(data, epochs=1).operator, data).indices
        array([ 9, 19])
    """
    if len(data) and operator.description.difference(data.description):
        operator = on_mesh_of(operator, data.description, str(data.path))
    require_same_spaces(operator, data)
    held_out = new_to(operator, data)
    if len(held_out) == 0:
        raise DatasetError(
            f"The operator was trained on all {len(data)} samples of {data.path}, so none can test "
            "it. Generate more, or a dataset with another --seed."
        )
    meter, squares, done = meter_for(operator, held_out), defaultdict(list), 0
    for batch in held_out.batches():
        for name, pair in meter.measure(batch).items():
            squares[name].append(np.array(pair))
        progress("Evaluating", done := done + len(batch), len(held_out))
    errors, parts = {}, defaultdict[str, dict[str, np.ndarray]](dict)
    for name, pairs in squares.items():
        columns = np.concatenate(pairs, axis=1).transpose(2, 0, 1)
        # A part that is zero in every sample has no relative error.
        known = {n: _ratios(*pair) for n, pair in enumerate(columns) if pair[1].any()}
        errors[name] = max(known.values(), key=_root_mean_square, default=_ratios(*columns[0]))
        for number in known if len(columns) > 1 else ():
            parts[meter.names[number]][name] = known[number]
    left_out = len(data) - len(held_out)
    return Evaluation(held_out.indices, errors, left_out, meter.jacobian_norm, dict(parts))


def on_mesh_of(operator: Operator, about: Description, name: str) -> Operator:
    """Return `operator.on(about)`, or say why what has this `name` is of another problem."""
    try:
        return operator.on(about)
    except InputError as error:
        raise DatasetError(
            f"{name} comes from {operator.description.difference(about)}. {error} Use the settings "
            "that `dinokit info` shows for the model."
        ) from None


def new_to(operator: Operator, data: Dataset) -> Dataset:
    """Return the samples that an operator was not trained on, on their mesh or on its first one."""
    data = unseen(data, operator.seen, operator.description.parameters)
    if operator.built_for is None:
        return data
    first = operator.built_for.description.parameters
    return unseen(data, operator.seen, first, transfer(data.description.parameters, first))


def require_same_spaces(operator: Operator, data: Dataset) -> None:
    """Refuse a dataset from another mesh or with other sensors."""
    if len(data) == 0:
        raise DatasetError(f"{data.path} has no samples. Finish `dinokit generate` first.")
    if cause := operator.description.difference(data.description):
        raise DatasetError(
            f"{data.path} comes from {cause}. Use data made with the settings that "
            "`dinokit info` shows for the model."
        )


def _ratios(errors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return relative errors from squares. A sample of size zero counts against the mean size."""
    sizes = np.where(sizes > 0, sizes, sizes.mean())
    return np.sqrt(errors.clip(min=0) / sizes.clip(min=np.finfo(float).tiny))


def _root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))
