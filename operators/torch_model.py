"""A true model as a batched, differentiable torch function."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dinokit.data import Description, InputError, Prior
from dinokit.data.model import Model, describe

_KEPT_WITHOUT_GRADIENT = 64


class TorchModel(nn.Module):
    """m (..., dM) -> q (..., dQ) by solving a model, with the methods of an `Operator`.

    Reverse mode takes adjoint solves and forward mode tangent solves, also under `torch.func`,
    where the directions at one parameter become one block. Solves run on the CPU in float64, and
    results have the input's type and device. A model has no second derivatives, so these are
    central differences of its first, with a step of `difference_step` standard deviations of the
    prior or, without one of dinokit's priors, of so many times max(1, max |m|).

        >>> from dinokit.pde import load_problem
        >>> m = torch.zeros(2, 25, requires_grad=True)
        >>> TorchModel(load_problem("wells", cells=4))(m).sum().backward()
        >>> m.grad.shape
        torch.Size([2, 25])
    """

    def __init__(self, model: Model, *, difference_step: float = 1e-4) -> None:
        super().__init__()
        self.model, self.difference_step = model, difference_step
        self.prior = getattr(model, "prior", None)

    @cached_property
    def description(self) -> Description:
        """The model's mesh, nodes and prior."""
        return describe(self.model)

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each entry of m, (dM, dimension), where it is known."""
        return self.description.parameter_coordinates

    def describe(self) -> Description:
        """Return `description`. With `linearize` and `prior`, this makes the module a model too."""
        return self.description

    def linearize(self, m: np.ndarray) -> Any:
        """Solve the wrapped model at one parameter."""
        return self.model.linearize(m)

    def forward(self, m: Tensor | np.ndarray, directions: Tensor | None = None) -> Any:
        """Return q. With directions (batch or 1, k, dQ), return q and `directions @ J`."""
        wide, solutions, dtype = self._prepare(m)
        q = _Solve.apply(wide, solutions).to(dtype)
        if directions is None:
            return q
        return q, _Apply.apply(wide[..., None, :], directions.double(), solutions, True).to(dtype)

    def jacobian(self, m: Tensor | np.ndarray) -> Tensor:
        """Return J = dq/dm, (..., dQ, dM)."""
        return self.value_and_jacobian(m)[1]

    def value_and_jacobian(self, m: Tensor | np.ndarray) -> tuple[Tensor, Tensor]:
        """Return q and J from one solve for each parameter."""
        wide, solutions, dtype = self._prepare(m)
        q = _Solve.apply(wide, solutions)
        adjoint = q.shape[-1] <= wide.shape[-1]
        identity = torch.eye(min(q.shape[-1], wide.shape[-1]), dtype=q.dtype, device=q.device)
        rows = _Apply.apply(wide[..., None, :], identity, solutions, adjoint).to(dtype)
        return q.to(dtype), rows if adjoint else rows.mT

    def _prepare(self, m: Tensor | np.ndarray) -> tuple[Tensor, _Solutions, torch.dtype]:
        m = m if isinstance(m, Tensor) else torch.tensor(m)
        if m.ndim == 0 or m.numel() == 0:
            raise InputError(
                f"The parameters have the shape {tuple(m.shape)}. Give (batch, dM), not empty."
            )
        keep_all = m.requires_grad and torch.is_grad_enabled()
        solutions = _Solutions(self.model, self.difference_step, keep_all)
        return m.double(), solutions, m.dtype if m.is_floating_point() else torch.float64


class _Solutions:
    """The linearizations of one call. They live as long as its graph does.

    They are found by their parameter's bytes, which pass through every `torch.func` transform.
    """

    def __init__(self, model: Model, step: float, keep_all: bool) -> None:
        self.model, self.step, self._keep_all = model, step, keep_all
        self._known: dict[bytes, Any] = {}

    def at(self, m: np.ndarray) -> Any:
        if (at_m := self._known.get(key := m.tobytes())) is None:
            at_m = self.model.linearize(m.copy())
            if self._keep_all or len(self._known) < _KEPT_WITHOUT_GRADIENT:
                self._known[key] = at_m
        return at_m


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(m: Tensor, solutions: _Solutions) -> Tensor:
        rows = m.numpy(force=True).reshape(-1, m.shape[-1])
        values = np.array([solutions.at(row).value for row in rows], dtype=np.float64)
        return torch.from_numpy(values.reshape(*m.shape[:-1], -1)).to(m.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        m, ctx.solutions = inputs
        ctx.save_for_backward(m)
        ctx.save_for_forward(m)

    @staticmethod
    def backward(ctx: Any, w: Tensor) -> Any:
        return _Apply.apply(*ctx.saved_tensors, w, ctx.solutions, True), None

    @staticmethod
    def jvp(ctx: Any, dm: Tensor, _: None) -> Any:
        return _Apply.apply(*ctx.saved_tensors, dm, ctx.solutions, False)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], m: Tensor, solutions: _Solutions) -> Any:
        return _Solve.apply(m.movedim(in_dims[0], 0), solutions), 0


class _Apply(torch.autograd.Function):
    """J(m)^T v if `adjoint`, and else J(m) v. The leading dimensions of m and v broadcast."""

    @staticmethod
    def forward(m: Tensor, v: Tensor, solutions: _Solutions, adjoint: bool) -> Tensor:
        shape = np.broadcast_shapes(m.shape[:-1], v.shape[:-1])
        points, vectors = (x.numpy(force=True).reshape(-1, x.shape[-1]) for x in (m, v))
        point_of, vector_of = (
            np.broadcast_to(np.arange(len(rows)).reshape(x.shape[:-1]), shape).ravel()
            for rows, x in ((points, m), (vectors, v))
        )
        places = defaultdict(list)
        for place, point in enumerate(point_of):
            places[point].append(place)
        result = None
        for point, own in places.items():
            rows = _apply(solutions.at(points[point]), vectors[vector_of[own]], adjoint)
            result = np.empty((len(point_of), rows.shape[1])) if result is None else result
            result[own] = rows
        return torch.from_numpy(np.reshape(np.asarray(result), (*shape, -1))).to(m.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        m, v, ctx.solutions, ctx.adjoint = inputs
        ctx.save_for_backward(m, v)
        ctx.save_for_forward(m, v)

    @staticmethod
    def backward(ctx: Any, other: Tensor) -> Any:
        (m, v), for_m, for_v = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            dm, w = (other, v) if ctx.adjoint else (v, other)
            for_m = _change(m, dm, w, ctx.solutions, True).sum_to_size(m.shape)
        if ctx.needs_input_grad[1]:
            for_v = _Apply.apply(m, other, ctx.solutions, not ctx.adjoint).sum_to_size(v.shape)
        return for_m, for_v, None, None

    @staticmethod
    def jvp(ctx: Any, dm: Tensor, dv: Tensor, *_: None) -> Any:
        m, v = ctx.saved_tensors
        linear = _Apply.apply(m, dv, ctx.solutions, ctx.adjoint)
        return linear + _change(m, dm, v, ctx.solutions, ctx.adjoint)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], m: Tensor, v: Tensor, *rest: Any) -> Any:
        pairs = zip((m, v), in_dims, strict=False)
        both = [x[None] if dim is None else x.movedim(dim, 0) for x, dim in pairs]
        ndim = max(x.ndim for x in both)
        aligned = (x.reshape(len(x), *[1] * (ndim - x.ndim), *x.shape[1:]) for x in both)
        return _Apply.apply(*aligned, *rest), 0


def _apply(at_m: Any, rows: np.ndarray, adjoint: bool) -> np.ndarray:
    """Apply J or its transpose to rows. For as many as J has, its own way to J is the quicker."""
    if len(rows) >= len(at_m.value) and (adjoint or len(rows) >= rows.shape[1]):
        return rows @ (at_m.jacobian() if adjoint else at_m.jacobian().T)
    return (at_m.vjp if adjoint else at_m.jvp)(rows.T).T


def _change(m: Tensor, dm: Tensor, v: Tensor, solutions: _Solutions, adjoint: bool) -> Tensor:
    """Return the derivative of `_Apply` along dm, by a central difference."""
    sizes = m.detach().abs().amax(dim=-1, keepdim=True).clamp(min=1.0)
    if isinstance(prior := getattr(solutions.model, "prior", None), Prior):
        deviations = torch.tensor(prior.gaussian.deviations).to(m)
        if prior.logarithmic is not None:
            deviations = deviations * torch.where(
                torch.tensor(prior.logarithmic).to(m.device), m.detach(), 1.0
            )
        sizes = torch.where(deviations > 0, deviations, sizes)
    length = (dm.detach() / sizes).abs().amax(dim=-1, keepdim=True)
    step = solutions.step / torch.where(length > 0, length, 1.0)
    nearby = _Solutions(solutions.model, solutions.step, keep_all=False)
    after, before = (_Apply.apply(m + h * dm, v, nearby, adjoint) for h in (step, -step))
    return (after - before) / (2 * step)
