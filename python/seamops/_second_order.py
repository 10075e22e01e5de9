"""The backward operators in plain PyTorch, for `create_graph=True` and `is_grads_batched=True`.

A kernel's result cannot be differentiated again. These functions run autograd on the kit's
references in fp32, so their results can. Each takes the arguments of the functional op that it is
named after, and `_functional.Backward` finds it by that name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seamops._kit.activation import reference as activation
from seamops._kit.attention import reference as attention
from seamops._kit.engram import layer_reference as engram
from seamops._kit.gating import reference as gating
from seamops._kit.loss import reference as loss
from seamops._kit.mla import reference as mla
from seamops._kit.norm import reference as norm
from seamops._operator import refuse_gradient


def _gradients(formula: Callable[..., Tensor], grad: Tensor, *inputs: Any) -> tuple[Any, ...]:
    """The formula's gradient for each input, even where one input was computed from another.

    Each input is given as a view of its own, so autograd follows no path outside the formula.
    """
    with torch.enable_grad():
        own = [None if x is None else x.view_as(x).requires_grad_() for x in inputs]
        result = formula(*(None if x is None else x.float() for x in own))
    given = [x for x in own if x is not None]
    found = iter(
        torch.autograd.grad(result, given, grad.float(), create_graph=torch.is_grad_enabled())
    )
    return tuple(None if x is None else next(found) for x in own)


def _only(wanted: Sequence[bool], *gradients: Any) -> tuple[Any, ...]:
    return tuple(
        each if is_wanted else None for is_wanted, each in zip(wanted, gradients, strict=True)
    )


def _norm_gradients(grad: Tensor, x: Tensor, gamma: Any, eps: float, offset: float) -> Any:
    return _gradients(lambda x, gamma: norm.rms_norm(x, gamma, eps, offset), grad, x, gamma)


def rms_norm_backward(grad: Tensor, x: Tensor, gamma: Any, *rest: Any) -> Any:
    eps, offset, gate, name, wanted = rest

    def formula(x: Tensor, gamma: Any, gate: Any) -> Tensor:
        return norm.rms_norm(x, gamma, eps, offset, gate, name)

    return _only(wanted, *_gradients(formula, grad, x, gamma, gate))


def add_rms_norm_backward(grad: Any, carried: Any, total: Tensor, gamma: Any, *rest: Any) -> Any:
    eps, offset, x_scale, x, x_gamma, x_dtype, wanted = rest
    for_total, for_gamma, for_x_gamma = carried, None, None
    if grad is not None:
        for_total, for_gamma = _norm_gradients(grad, total, gamma, eps, offset)
        for_total = for_total if carried is None else for_total + carried
    for_x = for_total * x_scale
    if x_gamma is not None:
        for_x, for_x_gamma = _norm_gradients(for_x, x, x_gamma, eps, offset)
    return _only(wanted, for_x.to(x_dtype), for_total, for_gamma, for_x_gamma)


def gated_activation_backward(grad: Tensor, x: Tensor, up: Any, *rest: Any) -> Any:
    name, split, alpha, limit, offset, bias, row_expert, for_bias = rest

    def formula(x: Tensor, up: Any, bias: Any) -> Tensor:
        return activation.gated_activation(
            x, up, name, split, alpha, limit, offset, bias, row_expert
        )

    return _only([True, True, for_bias], *_gradients(formula, grad, x, up, bias))


_PROLOGUE_OPTIONS = (
    "cos_sin", "positions", "kv_heads", "q_gamma", "k_gamma", "eps", "gamma_offset",
    "norm_after_rope", "pairing", "mrope_section", "mrope_interleaved", "norm_across_heads",
    "v_norm", "rope_start", "q_multiplier",
)  # fmt: skip


def qkv_norm_rope_backward(*arguments: Any) -> Any:
    grads, inputs, wanted = arguments[:3], arguments[3:6], arguments[-1]
    options = dict(zip(_PROLOGUE_OPTIONS, arguments[6:-1], strict=True))
    if options["kv_heads"] is not None:
        refuse_gradient("qkv_norm_rope_backward", "the gradient of a packed qkv")

    def of_part(name: str, grad: Any, x: Any) -> tuple[Any, ...]:
        def formula(x: Tensor, gamma: Any) -> Tensor:
            return attention.Steps(options | {f"{name}_gamma": gamma}, name, options["positions"])(
                x
            )

        if grad is None:
            return None, None
        # With no norm the steps are linear, and their input was not kept.
        x = torch.zeros(grad.shape, device=grad.device, dtype=grad.dtype) if x is None else x
        return _gradients(formula, grad, x, options.get(f"{name}_gamma"))

    q, k, v = map(of_part, "qkv", grads, inputs)
    return _only(wanted, q[0], k[0], v[0], q[1], k[1])


def mla_norm_rope(q: Any, rope: Tensor, cos_sin: Tensor, positions: Tensor, *rest: Any) -> Any:
    """As its own backward calls it, with no latent."""
    *_, pairing, back = rest

    def turn(x: Tensor) -> Tensor:
        return mla.turn(x.float(), cos_sin[positions].float(), pairing, back).to(x.dtype)

    return None if q is None else turn(q), None, turn(rope)


def engram_gate_backward(grad: Tensor, *rest: Any) -> Any:
    inputs, options, wanted = rest[:5], rest[5:-1], rest[-1]
    return _only(wanted, *_gradients(lambda *x: engram.engram_gate(*x, *options), grad, *inputs))


def causal_conv_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    dilation, name, *sequences, wanted = rest

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return engram.causal_conv(x, weight, dilation, name, None, *sequences)

    return _only(wanted, *_gradients(formula, grad, x, weight))


def moe_gate_backward(grad: Tensor, logits: Tensor, *rest: Any) -> Any:
    return _gradients(lambda x: gating.chosen_scores(x, *rest), grad, logits)[0]


def cross_entropy_backward(grad: Tensor, logits: Tensor, target: Tensor, *rest: Any) -> Any:
    _, count, ignored, smoothing, scale, softcap, *_ = rest
    cap = None if softcap < 0 else softcap
    weights = (grad if count is None else grad / count.clamp(min=1)).expand(target.shape)

    def formula(x: Tensor) -> Tensor:
        return loss.cross_entropy(x, target, ignored, "none", smoothing, scale, cap)

    return _gradients(formula, weights, logits)[0]
