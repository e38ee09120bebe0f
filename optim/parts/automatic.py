"""The step-size rule of `AutoNGN`."""

from dataclasses import dataclass

from ..arguments import check_count, require
from ..engine.kernel import ngn_factor
from ..engine.scalars import Scalar, at_least, at_most, exp, positive_part, ratio, select
from .decays import Decay
from .momenta import Momentum
from .step_sizes import Adaptive, Step

_FIRST_LENGTH, _LARGEST_FIRST_RATE = 2.0, 0.03
_WARMUP, _SEARCH = 0.1, 0.4
_GAIN, _LARGEST_GAIN = 20.0, 0.4
_BALANCE = 0.05
_LARGEST_LOSS_FACTOR = 10.0


@dataclass(frozen=True)
class Automatic(Adaptive):
    """The NGN step size for the cap s c and the loss k f, where it finds s and k during the run.

    c = min(2 / sqrt(n), 0.03) for n weights, so that a first step has a length of about 2.

    r = <g, x0 - x> / min(|f0 - f|, 2 f) compares the slope that is left along the way from the
    start x0 with the progress on that way. It is near 1 while the steps are far too short, and
    negative once their noise outweighs their progress. From 10% to 40% of T = `total_steps`, each
    step adds min(20 / T, 0.4) (r - 0.05) to log s, with the last factor kept within 1 of 0. k is
    s, kept between 1 and 10.

    The result rises linearly over the first 10% of the steps, and falls linearly over the last
    60%. Steps beyond T are as long as the last.

    >>> import torch
    >>> from dinokit.optim import Composed, parts
    >>> rule = Automatic(total_steps=1000)
    >>> optimizer = Composed([torch.ones(2)], 1.0, direction=parts.Adam(), step_size=rule)
    """

    total_steps: int

    inner = "origin"
    batch_slope = True
    schedules_itself = True
    memory = ("log_scale", "first_loss")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("total_steps", self.total_steps)

    def check(self, momentum: Momentum, decay: Decay) -> None:
        require("decay", decay, not decay.proximal, "another than `Proximal`")

    def factor(self, step: Step) -> Scalar:
        scale = exp(self._searched(step))
        cap = scale * min(_FIRST_LENGTH / max(step.weights, 1) ** 0.5, _LARGEST_FIRST_RATE)
        loss = step.loss * at_most(at_least(scale, 1.0), _LARGEST_LOSS_FACTOR)
        descent = cap * positive_part(step.decay.descent(step.sums))
        return self._share(step.number) * cap * ngn_factor(loss, descent)

    def _searched(self, step: Step) -> Scalar:
        """Return log s, after this step's evidence."""
        memory, number, total = step.memory, step.number, self.total_steps
        memory["first_loss"] = select(number == 1, step.loss, memory["first_loss"])
        progress = at_most(abs(memory["first_loss"] - step.loss), 2 * step.loss)
        evidence = ratio(sum(group.inner for group in step.sums), progress) - _BALANCE
        change = min(_GAIN / total, _LARGEST_GAIN) * at_most(at_least(evidence, -1.0), 1.0)
        is_searching = (number > _WARMUP * total) & (number <= _SEARCH * total)
        memory["log_scale"] = memory["log_scale"] + select(is_searching, change, 0.0)
        return memory["log_scale"]

    def _share(self, number: Scalar) -> Scalar:
        total = self.total_steps
        left = at_least(total + 1 - number, 1.0) / ((1 - _SEARCH) * total)
        return at_most(at_most(number / (_WARMUP * total), left), 1.0)
