"""The Engram layer in plain PyTorch, as a model's author would write it, for the benchmark."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seamops._kit.accuracy import Mismatch
from seamops.engram import DecodeState, EngramLayer


def _norm(x: Tensor, gamma: Tensor, eps: float | None = None) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps) * gamma


def gate(
    hidden: Tensor,
    key: Tensor,
    value: Tensor,
    query_gamma: Tensor,
    key_gamma: Tensor,
    eps: float | None = None,
) -> Tensor:
    products = _norm(key, key_gamma, eps) * _norm(hidden, query_gamma, eps)
    score = products.sum(-1, keepdim=True) * hidden.shape[-1] ** -0.5
    return torch.sigmoid(score.sign() * score.abs().clamp(min=1e-6).sqrt()) * value.unsqueeze(-2)


def conv(
    x: Tensor, weight: Tensor, dilation: int, residual: Tensor, state: Tensor | None = None
) -> Tensor:
    """With SiLU."""
    length, reach = x.shape[1], (len(weight) - 1) * dilation
    padded = torch.cat((x.new_zeros(len(x), reach, *x.shape[2:]) if state is None else state, x), 1)
    first, *others = (
        tap * padded.narrow(1, index * dilation, length) for index, tap in enumerate(weight)
    )
    if state is not None:
        state.copy_(padded[:, length:].detach())
    return residual + functional.silu(sum(others, first))


def gate_and_conv(
    layer: EngramLayer, hidden: Tensor, key: Tensor, value: Tensor, state: DecodeState | None
) -> Tensor:
    """What a layer with the default options does after its matmuls."""
    assert layer.conv_norm is not None
    assert layer.conv_weight is not None
    gated = gate(hidden, key, value, layer.query_norm, layer.key_norm)
    normed = _norm(gated, layer.conv_norm, 1e-5)
    return conv(normed, layer.conv_weight, layer._dilation, gated, state.conv if state else None)


def backward_of(
    function: Callable[..., Tensor], inputs: dict[str, Any], grad: Tensor, *others: Tensor
) -> Callable[[], Any]:
    """Runs the forward now, and returns a call of its backward alone."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in inputs.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    with torch.enable_grad():
        out = function(**inputs | leaves)
    return lambda: torch.autograd.grad(out, [*leaves.values(), *others], grad, retain_graph=True)


def check_close(found: Tensor, expected: Tensor) -> None:
    """To within the few roundings to bf16 between the layer's operators."""
    error, size = (x.float().square().mean().sqrt() for x in (found - expected, expected))
    if not error <= 2**-6 * size:
        raise Mismatch(f"the layer has an RMS error of {error:.3g}, in values of about {size:.3g}")
