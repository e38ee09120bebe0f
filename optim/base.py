"""The calling contract of every optimizer here: `backward`, `step` and checkpoints."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .arguments import check_hyperparameter, each_once
from .engine import torch_private
from .engine.guard import DeviceGuard
from .engine.ledger import GradientMark, Ledger, any_gradient, calling_scaler, plain_loss
from .engine.scalars import Scalar
from .ranks import Distributed, Ranks

Loss = Tensor | Callable[[], Tensor]
_UNSEEN = torch.zeros((), device="cpu")
"""Stands for the loss in a step that needs none."""

RIGHT_CALL = """
    optimizer.zero_grad()
    optimizer.backward(loss)  # in place of loss.backward()
    optimizer.step()
"""
IN_FRAMEWORKS = """With Hugging Face's Trainer, use `dinokit.optim.TrainerMixin`. In Lightning, add

    def backward(self, loss):
        self.optimizers().backward(loss)
"""
_add_param_group, _state_dict, _zero_grad = (
    torch_private.never_compiled(method)
    for method in (Optimizer.add_param_group, Optimizer.state_dict, Optimizer.zero_grad)
)


class LossOptimizer(Optimizer):
    """An optimizer that needs more of the loss than its gradient.

    With `torch.distributed` running, `step` is collective: it averages over all processes, as DDP
    and FSDP do with gradients. `distributed` may instead name a process group, or be False for a
    model that this process trains alone.

    Hyperparameters live in the parameter groups. Counts and sums that belong to no one parameter
    live in the first group, which is where every checkpoint format keeps them intact.

    >>> from dinokit.optim import NGN
    >>> x = torch.ones(1, requires_grad=True)
    >>> optimizer = NGN([x], lr=0.5)
    >>> optimizer.backward(x.square().sum())
    tensor(1.)
    >>> _ = optimizer.step()
    >>> isinstance(optimizer, LossOptimizer), optimizer.step_size
    (True, 0.25)
    """

    needs_loss = True
    """Whether a step needs the loss. If not, `loss.backward()` serves too."""
    takes_curvature = False
    """Whether `backward` may differentiate the loss twice."""
    schedules_itself = False
    """Whether it has its own warm-up and decay, and so wants no scheduler."""

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], *, distributed: Distributed = True
    ) -> None:
        torch_private.require_versions()
        self._ranks = Ranks(distributed)
        self._reset_transients()
        super().__init__(params, defaults)
        self._progress.update(rule=self._rule(), steps_taken=0)
        self._step_sizes: list[Scalar] = []

    def backward(self, loss: Loss) -> Tensor:
        """Stand in for `loss.backward()`, and return the loss without its graph.

        Gradients accumulate, and the loss is added to this step's total. `loss` may be a function
        that returns the loss; it is then called once, inside `forward_context()`.
        """
        if not isinstance(loss, Tensor):
            # A checkpointed layer runs again in the backward pass, and must pick the same kernels.
            with torch.enable_grad(), self.forward_context():
                return self.backward(_called(loss))
        value = plain_loss(loss)
        self._ledger.open(self._parameters())
        self._differentiate(loss)
        self._ledger.add(value, self._parameters())
        return loss.detach()

    def track(self, loss: Loss) -> Tensor:
        """Return a stand-in for the loss, for a framework that calls `loss.backward()` itself.

        The stand-in's backward pass runs `backward` on the loss, times whatever factor it has been
        given since, as for accumulation or by a GradScaler. Add no further terms to it.
        """
        context = contextlib.nullcontext if isinstance(loss, Tensor) else self.forward_context
        with context():
            pending = [loss if isinstance(loss, Tensor) else _called(loss)]
        if not (pending[0].requires_grad and torch.is_grad_enabled()):
            return pending[0]

        def differentiate(factor: Tensor) -> None:
            with torch.enable_grad(), context():
                self.backward((pending.pop() * factor).sum())

        stand_in = pending[0].detach().requires_grad_()
        stand_in.register_hook(differentiate)
        return stand_in.clone()

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which a forward pass builds a graph that `backward` can use."""
        return contextlib.nullcontext()

    @torch_private.never_compiled
    def step(
        self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None
    ) -> Any:
        """Update the weights, and return the closure's result or else the loss.

        The loss is `loss` if given, else the total that `backward` has seen, else what `closure`
        returns. A step that raises has changed neither weights nor state.
        """
        returned = (
            None
            if closure is None
            else self._call_closure(closure, loss is None and self.needs_loss)
        )
        try:
            self._guard.raise_for_skipped_step(together=self._ranks.size > 1)
            self._unscale()
            value = self._loss_of_step(loss, returned)
            self._refuse_sparse()
            with torch.no_grad():
                self._update(value)
        finally:
            self._end_step()
        if closure is not None:
            return returned
        return loss if loss is not None or value is _UNSEEN else value

    def zero_grad(self, set_to_none: bool = True) -> None:
        _zero_grad(self, set_to_none)
        self._ledger.clear()
        self._ledger.spent = GradientMark.of(self._parameters()) if not set_to_none else None
        self._ledger.clearings += 1

    @property
    def step_sizes(self) -> list[float]:
        """Each group's effective step size in the last step: what took the place of `lr`.

        Before the first step it is `lr`. Reading it waits for the device.
        """
        pending = [group["lr"] for group in self.param_groups[len(self._step_sizes) :]]
        return [float(size) for size in self._step_sizes + pending]

    @property
    def step_size(self) -> float:
        """The first of `step_sizes`."""
        return self.step_sizes[0]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name, value in (self.defaults | param_group).items():
            check_hyperparameter(name, value)
        _add_param_group(self, each_once(param_group))

    def synchronize(self) -> None:
        """Wait for the device, and raise if it has skipped a step.

        `state_dict` does this too. Where only one process saves, call this in all of them first.
        """
        self._guard.raise_for_skipped_step(wait=True)

    def state_dict(self) -> dict[str, Any]:
        self.synchronize()
        return _state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state, at its own precision; torch would cast it to the weights'."""
        state_dict = self._upgraded(state_dict)
        saver = state_dict["param_groups"][0].get("rule", "another library's optimizer")
        if saver != self._rule():
            raise ValueError(
                f"This state is not from {self._rule()}, but from {saver}. Build the optimizer "
                "that saved it, or load the model's weights alone."
            )
        loaded: dict[str, Any] = {}

        def hold_back(_: Optimizer, final: dict[str, Any]) -> dict[str, Any]:
            loaded.update(final)
            return final | {"state": {}}

        def put_in(_: Optimizer) -> None:
            keys = (key for group in loaded["param_groups"] for key in group["params"])
            for key, param in zip(keys, self._parameters(), strict=True):
                if saved := loaded["state"].get(key):
                    self.state[param] = {
                        name: value.to(param.device, copy=True) if torch.is_tensor(value) else value
                        for name, value in saved.items()
                    }

        with (
            self.register_load_state_dict_pre_hook(hold_back),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self.synchronize()
        kept = ("_ranks", "_step_sizes", *self._settings)
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_transients()

    _settings: tuple[str, ...] = ()
    """The attributes that a subclass's constructor sets, and that a copy must keep."""

    @property
    def _progress(self) -> dict[str, Any]:
        return self.param_groups[0]

    def _rule(self) -> str:
        """Return a name that tells apart optimizers whose state means different things."""
        package = __name__.rpartition(".")[0]
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith(package))

    def _upgraded(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Return a state that an earlier version saved as this one would have."""
        if "param_groups" not in state_dict:
            return {"param_groups": [{}]}
        return state_dict | {"param_groups": list(map(_saved_once, state_dict["param_groups"]))}

    def _parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _reset_transients(self) -> None:
        self._ledger, self._guard = Ledger(), DeviceGuard()

    def _differentiate(self, loss: Tensor) -> None:
        loss.backward()

    def _update(self, loss: Tensor | None) -> None:
        raise NotImplementedError

    def _end_step(self) -> None:
        self._ledger.clear()
        self._ledger.spent = GradientMark.of(self._parameters())

    def _refuse_sparse(self) -> None:
        if any(
            p.grad is not None and p.grad.layout is not torch.strided for p in self._parameters()
        ):
            raise RuntimeError(
                f"{type(self).__name__} does not take sparse gradients. Build the embedding with "
                "`sparse=False`, or give its weight to `torch.optim.SparseAdam`."
            )

    def _unscale(self) -> None:
        ledger = self._ledger
        if ledger.loss is not None and (scaler := calling_scaler()) is not None:
            scale = scaler.scale(torch.ones_like(ledger.loss))
            ledger.loss = ledger.loss / scale
            if ledger.curvature is not None:
                ledger.curvature.divide(scale)

    def _call_closure(self, closure: Callable[[], Any], must_give_loss: bool) -> Any:
        """Call the closure, and refuse its loss if that covers only the last micro-batch."""
        earlier, clearings = None, self._ledger.clearings
        fresh = self._ledger.spent is None or not self._ledger.spent.untouched
        if must_give_loss and self._ledger.loss is None and fresh:
            earlier = GradientMark.of(self._parameters())
            if earlier is not None and not any_gradient(self._parameters()):
                earlier = None
        with torch.enable_grad(), self.forward_context():
            returned = closure()
        if (
            earlier is None
            or earlier.replaced
            or earlier.untouched
            or clearings != self._ledger.clearings
        ):
            return returned
        raise RuntimeError(
            "The closure added to gradients from earlier micro-batches, whose losses "
            f"{type(self).__name__} has not seen. Call `optimizer.backward(loss)` for each of "
            f"them. {IN_FRAMEWORKS}"
        )

    def _loss_of_step(self, given: Any, returned: Any) -> Tensor | None:
        """Return the loss that belongs to the gradients, or None if there is nothing to do."""
        ledger = self._ledger
        if given is not None:
            return plain_loss(given)
        if ledger.loss is not None and not ledger.incomplete:
            return ledger.loss
        if returned is not None:
            return plain_loss(returned)
        if all(param.grad is None for param in self._parameters()):
            return None
        # torch.distributed.checkpoint has the state allocated by a first step with lr = 0.
        if not self.state and all(group["lr"] == 0 for group in self.param_groups):
            return None
        if not self.needs_loss:
            return _UNSEEN
        raise RuntimeError(
            f"{type(self).__name__} has not seen the loss behind "
            f"{'some of ' if ledger.incomplete else ''}these gradients. Write\n{RIGHT_CALL}\n"
            "An optimizer that takes no curvature also accepts `optimizer.step(loss=loss)` and "
            f"`optimizer.step(closure)`. {IN_FRAMEWORKS}"
        )


def _saved_once(group: dict[str, Any]) -> dict[str, Any]:
    places = {key: place for place, key in reversed(list(enumerate(group["params"])))}
    lists = group.keys() & {"params", "param_names"}
    return group | {name: [group[name][k] for k in sorted(places.values())] for name in lists}


def _called(function: Any) -> Tensor:
    loss = function() if callable(function) else function
    if not isinstance(loss, Tensor):
        raise TypeError(
            "Pass the loss as a tensor, or a function that returns one. What came instead is of "
            f"type {type(loss).__name__}."
        )
    return loss
