"""Quicker second derivatives of convolution and batch normalisation.

Torch's own take the weight term of a convolution as a large dilated convolution, and spell out
batch normalisation in some forty elementwise operations. Both can be had from the kernels of the
first derivative. The gradients stay torch's; only the graph behind them is replaced.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Triple = Sequence[Any]
"""Something for each of a layer's input, weight and bias; None where it does not apply."""
SecondDerivative = Callable[[Triple, Triple, Sequence[bool]], Triple]
"""From (upstream gradient, input, weight), a direction in (input, weight, bias) and a mask of what
is wanted, to the derivatives of <direction, gradients> in (upstream gradient, input, weight)."""


@contextlib.contextmanager
def cheaper_second_derivatives(nodes: Sequence[Any]) -> Iterator[None]:
    """Give gradients that pass through these autograd nodes the quicker second derivatives."""
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            prepare = _LAYERS.get(node.name())
            # A checkpointed tensor cannot be unpacked a second time.
            if prepare and node._raw_saved_input.unpack_hook is None and (second := prepare(node)):
                hooks.enter_context(node.register_hook(partial(_reattach, node, second)))
        yield


def _reattach(node: Any, second: SecondDerivative, gradients: Triple, upstream: Triple) -> Any:
    if upstream[0] is None:
        return None
    values = [gradient if gradient is None else gradient.detach() for gradient in gradients]
    return _Gradients.apply(second, values, upstream[0], node._saved_input, node._saved_weight)


class _Gradients(torch.autograd.Function):
    """Gradients that are already computed, as a function of what they were computed from."""

    @staticmethod
    def forward(ctx: Any, second: SecondDerivative, values: Triple, *point: Any) -> Any:
        ctx.second = second
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*point)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *direction: Any) -> Any:
        return None, None, *ctx.second(ctx.saved_tensors, direction, ctx.needs_input_grad[2:])


def _convolution(node: Any) -> SecondDerivative:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    settings = [getattr(node, f"_saved_{name}") for name in names]

    def second(point: Triple, direction: Triple, wanted: Sequence[bool]) -> Triple:
        (upstream, inputs, weight), (v_inputs, v_weight, v_bias) = point, direction
        mask = [wanted[1] and v_weight is not None, wanted[2] and v_inputs is not None, False]
        d_inputs = d_weight = None
        if any(mask):
            # Where the mask is off, only the shape of the stand-in is used.
            left = inputs if v_inputs is None else v_inputs
            right = weight if v_weight is None else v_weight
            found = aten.convolution_backward(upstream, left, right, None, *settings, mask)
            d_inputs, d_weight = found[0] if mask[0] else None, found[1] if mask[1] else None
        terms = [
            aten.convolution(left, right, None, *settings)
            for left, right in ((v_inputs, weight), (inputs, v_weight))
            if left is not None and right is not None
        ] or [torch.zeros_like(upstream)]
        if v_bias is not None:
            terms.append(_per_channel(v_bias, upstream))
        for term in terms[1:]:
            terms[0] += term
        return terms[0], d_inputs, d_weight

    return second


def _batch_norm(node: Any) -> SecondDerivative | None:
    """For y = w n + b, with n = (x - mean) / s and P v = (v - mean v - n mean(v n)) / s."""
    if not node._saved_training or node._saved_input.dtype not in (torch.float32, torch.float64):
        return None
    mean, inverse, eps = node._saved_result1, node._saved_result2, node._saved_eps

    def second(point: Triple, direction: Triple, wanted: Sequence[bool]) -> Triple:
        (upstream, inputs, given_weight), (v_inputs, v_weight, v_bias) = point, direction
        weight = torch.ones_like(mean) if given_weight is None else given_weight
        v_inputs = torch.zeros_like(inputs) if v_inputs is None else v_inputs
        v_weight, v_bias = (torch.zeros_like(mean) if v is None else v for v in (v_weight, v_bias))
        count, wide = inputs.numel() // mean.numel(), partial(_per_channel, like=inputs)

        def project(vector: Tensor) -> tuple[Tensor, Tensor]:
            """Return P vector and mean(vector n)."""
            ones, mask = torch.ones_like(mean), [True, True, False]
            projected, total, _ = aten.native_batch_norm_backward(
                vector, inputs, ones, None, None, mean, inverse, True, eps, mask
            )
            return projected, total / count

        (p_v, v_n), (p_upstream, upstream_n) = project(v_inputs), project(upstream)
        d_weight = (upstream * p_v).sum([0, *range(2, inputs.ndim)])
        centred, gain = inputs - wide(mean), weight * inverse
        d_inputs = p_upstream.mul_(wide(v_weight - gain * v_n))
        d_inputs.addcmul_(p_v, wide(-gain * upstream_n))
        d_inputs.addcmul_(centred, wide(-gain * inverse * d_weight / count))
        d_upstream = p_v.mul_(wide(weight)).addcmul_(centred, wide(v_weight * inverse))
        return d_upstream.add_(wide(v_bias)), d_inputs, d_weight if wanted[2] else None

    return second


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


_LAYERS: dict[str, Callable[[Any], SecondDerivative | None]] = {
    "ConvolutionBackward0": _convolution,
    "NativeBatchNormBackward0": _batch_norm,
}
