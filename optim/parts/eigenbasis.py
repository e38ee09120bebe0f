"""SOAP's direction: Adam's, in the eigenbases of each matrix's gradient covariances."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..arguments import Group, require
from ..engine import scalars
from ..engine.kernel import Arrays, Coefficients, KernelOptions, commit
from ..engine.passes import Passes, Update
from ..engine.scalars import Scalar, at_most, ratio, select
from ..engine.stacks import Stack, Tile, matrix_shape
from .directions import second_beta
from .matrices import MatrixDirection

_SIDES = ("left", "right")
_STEPS_PER_COVARIANCE = 2
_STEPS_BEFORE_CLIPPING, _NEWEST_NORM = 5, 0.15
# A longer side is a vocabulary, whose neighbouring rows have nothing in common.
_LONGEST_CUT_SIDE = 10_000
_SHIFT = 1e-7


@dataclass(frozen=True)
class Eigenbasis(MatrixDirection):
    """SOAP's: d = L (m / D) R^T, with Adam's m and D of L^T G R. The arguments are `SOAP`'s.

    L and R follow the eigenvectors of the averages of G G^T and G^T G, for the gradient G.

    >>> direction = Eigenbasis(largest_side=256)
    >>> direction.tile(direction.defaults(), torch.empty(64, 32, 3, 3))
    Tile(rows=64, columns=144)
    """

    beta2: float = 0.95
    eps: float = 1e-12
    refresh: int = field(default=20, kw_only=True)
    largest_side: int = field(default=128, kw_only=True)
    spike: float | None = field(default=None, kw_only=True)

    memory = ("usual_norm",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require("spike", self.spike, self.spike is None or self.spike > 1, "None or above 1")

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"refresh": self.refresh, "largest_side": self.largest_side}

    def tile(self, group: Group, param: Tensor) -> Tile | None:
        if (shape := matrix_shape(param)) is None:
            return None
        rows, columns = shape
        if rows == 2 * columns:  # As in a gated layer, which is two square matrices.
            rows = columns
        tile = Tile(*(_part_of(side, group["largest_side"]) for side in (rows, columns)))
        return tile if min(tile) <= group["largest_side"] else None

    def adjust(self, updates: Sequence[Any], number: Scalar, memory: dict[str, Scalar]) -> None:
        """Shorten the matrices' gradient if it is `spike` times as long as the recent ones."""
        if self.spike is None:
            return
        gradients = [g for u in updates if isinstance(u, _Rotated) for g in u.gradients]
        if not gradients:
            return
        home = gradients[0].device
        norms = [torch.linalg.vector_norm(gradient).to(home) for gradient in gradients]
        norm: Scalar = torch.linalg.vector_norm(torch.stack(norms))
        norm = float(norm) if scalars.on_host(home) else norm
        usual = select(number > _STEPS_BEFORE_CLIPPING, memory["usual_norm"], norm)
        allowed = select(usual > 0, at_most(norm, self.spike * usual), norm)
        memory["usual_norm"] = usual + _NEWEST_NORM * (allowed - usual)
        share = ratio(allowed, norm)
        if isinstance(share, Tensor) or share != 1:
            for gradient in gradients:
                gradient.mul_(share.to(gradient.device) if isinstance(share, Tensor) else share)

    def plan(self, group: Group, step: int) -> Hashable:
        """Return whether this step's gradient enters the covariances."""
        return step < group["refresh"] or step % min(_STEPS_PER_COVARIANCE, group["refresh"]) == 0

    def upkeep(self, group: Group, bundles: list[Any], c: Coefficients) -> None:
        step, every = bundles[0].states[0]["step"], group["refresh"]
        is_due = step % every == 0 or (step < every and step.bit_count() == 1)
        if is_due and isinstance(bundles[0], Stack):
            for stack in bundles:
                _refresh(stack, self.precision(stack), c)

    def _first_state(self, group: Group, stack: Stack) -> dict[str, Tensor]:
        state = super()._first_state(group, stack)
        for side, size in zip(_SIDES, stack.tile, strict=True):
            if size <= group["largest_side"]:
                state[f"{side}_basis"] = torch.eye(size, device=stack.device)
                state[f"{side}_covariance"] = torch.zeros(size, size, device=stack.device)
        return state

    def _stack_update(
        self,
        options: KernelOptions,
        c: Coefficients,
        group: Group,
        stacks: list[Stack],
        compiled: bool,
    ) -> Update:
        learns = self.plan(group, stacks[0].states[0]["step"] + 1)
        kept = second_beta(group) if learns else None
        return _Rotated(options, c, stacks, self.precision(stacks[0]), kept, compiled)


def _part_of(side: int, largest: int) -> int:
    """Return the length of a side's equal parts, or of all of it if there are no good ones."""
    fewest = -(-side // largest)
    counts = range(fewest, 4 * fewest) if side <= _LONGEST_CUT_SIDE else ()
    return next((side // count for count in counts if side % count == 0), side)


class _Rotated:
    """Turns the gradients into the bases, runs the kernel there, and turns its direction back."""

    def __init__(
        self,
        options: KernelOptions,
        coefficients: Coefficients,
        stacks: list[Stack],
        precision: torch.dtype,
        covariance_kept: float | None,
        compiled: bool,
    ) -> None:
        self.coefficients, self._options = coefficients, options._replace(direction_only=True)
        self._stacks, self._precision = stacks, precision
        self._kept, self._compiled = covariance_kept, compiled
        self.gradients = [stack.gradients().to(stack.dtype) for stack in stacks]
        self._bases = [
            [_converted(stack.held.get(f"{side}_basis"), precision) for side in _SIDES]
            for stack in stacks
        ]

    def measure(self) -> Iterator[list[Scalar]]:
        gathered, options, inner = [], self._options, self._options.inner
        if inner == "origin":  # This needs no turning.
            options = options._replace(inner=None)
            yield from ([0.0, s.pull(g)] for s, g in zip(self._stacks, self.gradients, strict=True))
        for stack, bases in zip(self._stacks, self._bases, strict=True):
            gradient = self._turned(self.gradients.pop(0), bases)
            weights, displacement = torch.empty_like(gradient), None
            if inner == "weights":
                weights = self._turned(stack.weights(), bases)
            elif inner == "displacement":
                displacement = self._turned(stack.held["displacement"], bases)
            moments = stack.flat("mean"), stack.flat("scale")
            gathered.append(Arrays(weights, gradient, None, *moments, displacement))
        self._passes = Passes(options, self.coefficients, gathered, self._compiled)
        yield from self._passes.measure()

    def move(self) -> None:
        self._passes.move()
        c, gathered = self.coefficients, self._passes.gathered
        for stack, (left, right), arrays in zip(self._stacks, self._bases, gathered, strict=True):
            direction = _product(left, arrays.weights.view(-1, *stack.tile), _transposed(right))
            stack.move(direction, c, self._compiled)
            if self._kept is not None:
                turned = arrays.gradient.view(-1, *stack.tile)
                for side, factor in zip(_SIDES, (turned, turned.mT), strict=True):
                    if (old := stack.held.get(f"{side}_covariance")) is not None:
                        commit(old, torch.add(factor @ factor.mT, old, alpha=self._kept), c)

    def _turned(self, tiles: Tensor, bases: list[Tensor | None]) -> Tensor:
        return _product(_transposed(bases[0]), tiles.to(self._precision), bases[1]).view(-1)


def _refresh(stack: Stack, precision: torch.dtype, c: Coefficients) -> None:
    """Turn the bases by one QR iteration, and with them all that is kept in their coordinates."""
    held = stack.held
    turns: list[Any] = []
    for side in _SIDES:
        if (covariance := held.get(f"{side}_covariance")) is None:
            turns.append(None)
            continue
        diagonal = covariance.diagonal(dim1=1, dim2=2)
        order = diagonal.argsort(dim=1, descending=True, stable=True)
        scaled = covariance / diagonal.amax(dim=1).clamp(min=1e-30)[:, None, None]
        scaled.diagonal(dim1=1, dim2=2).add_(_SHIFT)
        turn = torch.linalg.qr(scaled.gather(2, order[:, None].expand_as(scaled))).Q
        commit(held[f"{side}_basis"], held[f"{side}_basis"] @ turn, c)
        commit(covariance, turn.mT @ covariance @ turn, c)
        turns.append(turn.to(precision))
    squares = [None if turn is None else turn.square() for turn in turns]
    for kind, (left, right) in (("mean", turns), ("scale", squares)):
        if kind in held:
            commit(held[kind], _product(_transposed(left), held[kind].to(precision), right), c)


def _product(left: Tensor | None, tiles: Tensor, right: Tensor | None) -> Tensor:
    """Multiply from both sides, where None is the identity."""
    tiles = tiles if left is None else torch.bmm(left, tiles)
    return tiles if right is None else torch.bmm(tiles, right)


def _transposed(tiles: Tensor | None) -> Tensor | None:
    return None if tiles is None else tiles.mT


def _converted(tiles: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tiles is None else tiles.to(dtype)
