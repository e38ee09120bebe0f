"""SOAP: Adam in the eigenbases of each weight matrix's gradient covariances."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from dinokit.optim.step_sizes import ngn_factor

_LARGEST_SIDE = 2048
_STEPS_PER_GRAM = 2
_LARGEST_SPIKE, _STEPS_BEFORE_CLIPPING = 1.5, 5


class SOAP(Optimizer):
    """SOAP (arXiv 2409.11321) for small dense networks, where its own cost rivals the gradient's.

    It departs from the paper to be cheaper. Matrices of one shape are updated together, a tall one
    in square blocks. Moments and covariances live in the current eigenbases, and every `refresh`
    steps one QR iteration turns them all. A gradient far above its recent norms is clipped.
    `products` is the precision of the matrix products. Parameters that are not
    matrices get AdamW. With `ngn`, `step(loss=...)` shortens the step as NGN does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 5e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.0,
        *,
        refresh: int = 20,
        ngn: bool = False,
        products: torch.dtype = torch.float32,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "refresh": refresh}
        super().__init__(params, defaults)
        self._ngn, self._products = ngn, products

    @torch.no_grad()
    def step(self, closure: Any = None, *, loss: Tensor | None = None) -> Any:
        """Update every parameter that has a gradient."""
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        moves: list[tuple[dict[str, Any], Tensor, Tensor]] = []
        for group in self.param_groups:
            alike = defaultdict(list)
            for param in group["params"]:
                if param.requires_grad:
                    alike[_blocks(param).shape[1:]].append(param)
            for params in alike.values():
                grads = [_blocks(torch.zeros_like(p) if p.grad is None else p.grad) for p in params]
                direction = self._direction(torch.cat(grads), self.state[params[0]], group)
                parts = direction.split([len(grad) for grad in grads])
                moves += [(group, p, part) for p, part in zip(params, parts, strict=True)]
        if self._ngn:
            if loss is None:
                raise RuntimeError("The NGN step size needs the loss: call `step(loss=loss)`.")
            slopes = [
                g["lr"] * (_blocks(p.grad) * part).sum()
                for g, p, part in moves
                if p.grad is not None
            ]
            factor = ngn_factor(loss.detach(), torch.stack(slopes).sum().clamp(min=0))
            moves = [(group, param, part * factor) for group, param, part in moves]
        for group, param, part in moves:
            if param.grad is not None:
                param.mul_(1 - group["lr"] * group["weight_decay"])
                _real(param).add_(part.reshape(_real(param).shape), alpha=-group["lr"])
        return loss

    def _direction(self, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        if not state:
            state.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
            state["norm"] = grad.new_zeros(())
            if grad.ndim == 3:
                for side, size in zip("lr", grad.shape[1:], strict=True):
                    identity = torch.eye(size, dtype=grad.dtype, device=grad.device)
                    state[f"{side}_basis"] = identity.repeat(len(grad), 1, 1)
                    state[f"{side}_gram"] = torch.zeros_like(state[f"{side}_basis"])
        step = state["step"] = state["step"] + 1
        beta1, beta2 = group["betas"]
        norm = torch.linalg.vector_norm(grad)
        usual = state["norm"] if step > _STEPS_BEFORE_CLIPPING else norm
        allowed = torch.where(usual > 0, torch.minimum(norm, _LARGEST_SPIKE * usual), norm)
        grad.mul_(allowed / norm.clamp(min=1e-30))
        state["norm"] = torch.lerp(usual, allowed, 1 - beta1)
        if is_matrix := grad.ndim == 3:
            left, right = (state[f"{side}_basis"].to(self._products) for side in "lr")
            turned = left.mT @ grad.to(self._products) @ right
            grad = turned.to(grad.dtype)
        state["mean"].lerp_(grad, 1 - beta1)
        state["square"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        direction = state["mean"] / state["square"].sqrt().add_(1e-12)
        direction.mul_((1 - beta2**step) ** 0.5 / (1 - beta1**step))
        if not is_matrix:
            return direction
        direction = left @ direction.to(self._products) @ right.mT
        starting = step < group["refresh"]
        if starting or step % _STEPS_PER_GRAM == 0:
            state["l_gram"].mul_(beta2).add_(turned @ turned.mT)
            state["r_gram"].mul_(beta2).add_(turned.mT @ turned)
        if step % group["refresh"] == 0 or (starting and step.bit_count() == 1):
            self._refresh(state)
        return direction

    def _refresh(self, state: dict[str, Any]) -> None:
        turns = []
        for side in "lr":
            gram = state[f"{side}_gram"]
            diagonal = gram.diagonal(dim1=1, dim2=2)
            order = diagonal.argsort(dim=1, descending=True, stable=True)
            scaled = gram / diagonal.amax(dim=1).clamp(min=1e-30)[:, None, None]
            scaled.diagonal(dim1=1, dim2=2).add_(1e-7)
            turn = torch.linalg.qr(scaled.take_along_dim(order[:, None], dim=2)).Q
            state[f"{side}_basis"] = state[f"{side}_basis"] @ turn
            state[f"{side}_gram"] = (turn.mT @ gram @ turn).contiguous()
            turns.append(turn.to(self._products))
        left, right = turns
        state["mean"].copy_(left.mT @ state["mean"].to(left.dtype) @ right)
        state["square"].copy_(left.square().mT @ state["square"].to(left.dtype) @ right.square())


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _blocks(tensor: Tensor) -> Tensor:
    """Return a matrix as a stack of blocks, and anything else as one flat row."""
    tensor = _real(tensor)
    if tensor.ndim != 2 or not 1 < min(tensor.shape) <= max(tensor.shape) <= _LARGEST_SIDE:
        return tensor.reshape(1, -1)
    rows, columns = tensor.shape
    return tensor.reshape(-1, columns if rows == 2 * columns else rows, columns)
