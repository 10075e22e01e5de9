"""Gated activations. docs/activations.md has the full contract."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from seamops._functional import Backward, Functional, Results, contiguous_rows, new_like
from seamops._quantization import (
    Quantization,
    Quantized,
    call_quantized,
    new_result,
    number_or_none,
)


def gated_activation(
    x: Tensor | Sequence[Tensor],
    *,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"] = "silu",
    split: Literal["halves", "interleaved"] | None = "halves",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    bias: Tensor | None = None,
    row_expert: Tensor | None = None,
    quantization: Quantization | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """`act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    Args:
        x: `[..., 2I]`, or the pair `(gate, up)`. With `split=None` it is `[..., I]`, and has no up.
        split: where the gate and the up are in `x`. The gate comes first.
        alpha: "silu" is `g * sigmoid(alpha * g)`.
        bias: added to `x` first. It is as wide as `x`, with a row for each expert if it has two
            dimensions.
        row_expert: one for each row, as `moe_route` gives it. A negative one skips its row, whose
            result and gradient are zeros.
        quantization: makes the result the pair `(values, scales)`, with no gradient.
        out: an optional output. With it there is no gradient.
    """
    if isinstance(x, Tensor):
        first, up = x, None
    elif len(x) == 2:
        first, up = x
        if up is None:  # the library would split the gate in two
            raise RuntimeError("gated_activation: x[1] is None, expected the up tensor")
    else:
        raise RuntimeError(f"gated_activation: x has {len(x)} tensors, expected 1 or 2")
    bound = number_or_none("gated_activation: limit", limit)
    parts = "none" if split is None else split
    inputs = first, up, activation, parts, alpha, bound, up_offset, bias, row_expert
    return call_quantized(_forward, inputs, quantization, out)


def _new_activated(x: Tensor, up: Any, _activation: str, split: str, *rest: Any) -> Results:
    shape = list(x.shape)
    if shape and up is None and split != "none":
        shape[-1] //= 2
    return new_result(x, shape, *rest[5:])


def _new_gradients(_grad: Tensor, x: Tensor, up: Any, *rest: Any) -> Results:
    *_, bias, _, for_bias = rest
    return new_like(x), new_like(up, up is not None), new_like(bias, for_bias)


_forward = Functional("gated_activation", _new_activated, optional=["out_scales"])
backward_kernel = Backward(
    "gated_activation_backward",
    _new_gradients,
    extra=["bool for_bias"],
    optional=["grad_x_up", "grad_bias"],
)


def _save(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    x, up, *ctx.options, bias, row_expert = inputs[:9]
    ctx.save_for_backward(x, up, bias, row_expert)


def _gradient(ctx: Any, grad: Tensor, _: None) -> Results:
    x, up, bias, row_expert = ctx.saved_tensors
    grad_x, grad_up, grad_bias = backward_kernel(
        contiguous_rows(grad), x, up, *ctx.options, bias, row_expert, ctx.needs_input_grad[7]
    )
    return grad_x, grad_up, *[None] * len(ctx.options), grad_bias


_forward.register_gradient(["x", "x_up", "bias"], _save, _gradient)
