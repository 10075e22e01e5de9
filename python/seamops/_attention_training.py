"""The attention prologue for training. docs/attention.md has the full contract."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._functional import Backward, Functional, Results, contiguous_rows, known, new_like
from seamops._hooks import is_exporting
from seamops._huge_pages import advised
from seamops._library import declared_arguments, ops, registrations


def qkv_norm_rope(
    qkv: Tensor | Sequence[Tensor],
    cos_sin: Tensor | None,
    *,
    positions: Tensor | None = None,
    kv_heads: int | None = None,
    q_gamma: Tensor | None = None,
    k_gamma: Tensor | None = None,
    eps: float = 1e-6,
    gamma_offset: float = 0.0,
    norm_after_rope: bool = False,
    pairing: Literal["neox", "gptj"] = "neox",
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    norm_across_heads: bool = False,
    v_norm: bool = False,
    rope_start: int = 0,
    q_multiplier: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Norms Q and K and applies RoPE to them, with gradients for `qkv` and the gammas.

    The results have the bits of `qkv_norm_rope_cache`'s.

    Args:
        qkv: three `[T, H, width]` tensors, or one of `[T, Hq + 2*kv_heads, D]`.
        cos_sin: `[P, R]`, R/2 cosines then R/2 sines. `None` skips RoPE.
        positions: each token's row of `cos_sin`: `[T]`, or `[3, T]` with `mrope_section`.
        q_gamma, k_gamma: `[D]` RMS norm weights, plus `gamma_offset`. `None` skips that norm.
        norm_across_heads: one norm over all of Q's heads, and one over K's. The gammas are
            `[H * D]`.
        v_norm: each V head is normed, with no gamma.
        rope_start: the first of the R elements that turn.
        q_multiplier: fp32 `[T]`, which multiplies each token's Q after its norm and RoPE.

    Returns:
        Q, K and V, each `[T, H, width]`. Without `v_norm`, V is the input's own memory.
    """
    if isinstance(qkv, Tensor):
        first, k, v = qkv, None, None
    elif len(qkv) == 3:
        first, k, v = qkv
    else:
        raise RuntimeError(f"qkv_norm_rope: qkv has {len(qkv)} tensors, expected 1 or 3")
    args = (
        first, k, v, cos_sin, positions, kv_heads,
        q_gamma, k_gamma, eps, gamma_offset, norm_after_rope,
        pairing, mrope_section, mrope_interleaved,
        norm_across_heads, v_norm, rope_start, q_multiplier,
    )  # fmt: skip
    if v_norm:
        return _forward(*args)
    if v is not None:
        q, k, _ = _forward(*args)
        return q, k, v
    if not (torch.is_grad_enabled() and first.requires_grad) or is_exporting():
        return _with_view_of_v(*args)
    if torch.compiler.is_compiling():
        _forward.into.expect_constant_numbers(args)
        return ops._qkv_norm_rope_packed(*args)
    return _run_packed(*args)


# The places of some of the forward's arguments.
_KV_HEADS, _Q_GAMMA, _K_GAMMA, _V_NORM = 5, 6, 7, 15


def _new_results(qkv: Tensor, k: Tensor | None, v: Tensor | None, *rest: Any) -> Results:
    kv_heads, v_norm = rest[_KV_HEADS - 3], rest[_V_NORM - 3]
    if k is not None:
        return new_like(qkv), new_like(k), new_like(v, v_norm and v is not None)
    if qkv.dim() != 3 or kv_heads is None:
        return qkv.new_empty(0), qkv.new_empty(0), None
    tokens, heads, width = qkv.shape
    if known(kv_heads < 0) or known(2 * kv_heads > heads):
        kv_heads = 0
    return (
        advised(qkv.new_empty(tokens, heads - 2 * kv_heads, width)),
        advised(qkv.new_empty(tokens, kv_heads, width)),
        advised(qkv.new_empty(tokens, kv_heads, width)) if v_norm else None,
    )


def _new_gradients(grad_q: Tensor, grad_k: Tensor, grad_v: Tensor | None, *rest: Any) -> Results:
    for_q, for_k, for_v, for_q_gamma, for_k_gamma = rest[-1]
    gammas = new_like(rest[_Q_GAMMA], for_q_gamma), new_like(rest[_K_GAMMA], for_k_gamma)
    if rest[_KV_HEADS] is None or not for_q:
        return new_like(grad_q, for_q), new_like(grad_k, for_k), new_like(grad_v, for_v), *gammas
    tokens, q_heads, width = grad_q.shape
    packed = grad_q.new_empty(tokens, q_heads + 2 * grad_k.shape[1], width)
    return advised(packed), None, None, *gammas


_forward = Functional("qkv_norm_rope", _new_results, optional=["v_out"])
_backward = Backward(
    "qkv_norm_rope_backward",
    _new_gradients,
    extra=["bool[] wanted"],
    optional=["grad_qkv", "grad_qkv_k", "grad_qkv_v", "grad_q_gamma", "grad_k_gamma"],
)


def _save(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    """RoPE's gradient does not depend on its input, so only what is normed is kept."""
    q, k, v, cos_sin, positions, _, q_gamma, k_gamma, *ctx.options, q_multiplier = inputs
    ctx.is_packed, v_norm = k is None, inputs[_V_NORM]
    keeps_first = q_gamma is not None or (ctx.is_packed and (k_gamma is not None or v_norm))
    ctx.save_for_backward(
        q if keeps_first else None, None if k_gamma is None else k, v if v_norm else None,
        cos_sin, positions, q_gamma, k_gamma, q_multiplier,
    )  # fmt: skip
    ctx.shapes = [result.shape for result in output[:2]]  # type: ignore[union-attr]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, *grads: Tensor | None) -> Results:
    q, k, v, cos_sin, positions, q_gamma, k_gamma, q_multiplier = ctx.saved_tensors
    grad_q, grad_k, grad_v = grads
    given = next((grad for grad in grads if grad is not None), None)
    if given is None:
        return ()
    *options, v_norm, rope_start = ctx.options
    needs, (q_shape, k_shape) = ctx.needs_input_grad, ctx.shapes

    def zeros(shape: torch.Size) -> Tensor:
        return given.new_zeros(shape[-1]).expand(shape)

    # An unused result counts as not normed, so that a NaN in its input reaches no gradient.
    wanted = [
        needs[0] and (ctx.is_packed or grad_q is not None),
        needs[1] and grad_k is not None,
        needs[2] and grad_v is not None,
        needs[_Q_GAMMA] and grad_q is not None,
        needs[_K_GAMMA] and grad_k is not None,
    ]
    if grad_q is None:
        grad_q, q_gamma, q_multiplier = zeros(q_shape), None, None
    if grad_k is None:
        grad_k, k_gamma = zeros(k_shape), None
    if grad_v is None:
        grad_v, v, v_norm = zeros(k_shape) if ctx.is_packed else None, None, False
    *inputs, grad_q_gamma, grad_k_gamma = _backward(
        contiguous_rows(grad_q), contiguous_rows(grad_k), contiguous_rows(grad_v),
        q, k, v, cos_sin, positions, k_shape[1] if ctx.is_packed else None,
        q_gamma, k_gamma, *options, v_norm, rope_start, q_multiplier, wanted,
    )  # fmt: skip
    return *inputs, None, None, None, grad_q_gamma, grad_k_gamma


_forward.register_gradient(["qkv", "qkv_k", "qkv_v", "q_gamma", "k_gamma"], _save, _gradients)


def _with_view_of_v(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For a packed qkv whose V is unchanged."""
    q, k, _ = _forward(*args)
    return q, k, args[0][:, q.shape[1] + k.shape[1] :]


class _Packed(torch.autograd.Function):
    """Makes the view of V itself, so that one kernel writes the whole packed gradient.

    Autograd would pad V's gradient with zeros and add it, in two more passes. An op cannot do this,
    since it may not return a view of its input.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Results:
        results = _with_view_of_v(*args)
        _save(ctx, args, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Results:
        gradients = _gradients(ctx, *grads)
        return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def _run_packed(*args: Any) -> Any:
    _forward.refuse_other_gradients(args)
    return _Packed.apply(*args)


# Dynamo sees one op, and the compiler behind it traces `_Packed` as eager autograd runs it.
registrations.define(
    f"_qkv_norm_rope_packed({', '.join(declared_arguments(_forward.op))}) "
    "-> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
registrations.impl("_qkv_norm_rope_packed", _run_packed, "CompositeImplicitAutograd")
