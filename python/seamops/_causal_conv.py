"""The short causal convolution. docs/engram-layer.md has the full contract."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._dtypes import promoted
from seamops._embedding import embedding_fetch
from seamops._functional import Backward, Functional, Results, contiguous_rows, new_like
from seamops._operator import Operator


def causal_conv(
    x: Tensor,
    weight: Tensor,
    *,
    dilation: int = 1,
    activation: Literal["silu"] | None = None,
    residual: Tensor | None = None,
    offsets: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`act(sum of weight[w] * x[t - (W - 1 - w) * dilation]) + residual[t]`, in each sequence.

    Args:
        x: `[B, S, C]`, or `[T, C]` with `offsets`.
        weight: `[W, C]`.
        state: `[B, L, C]`, with L at least `(W - 1) * dilation`: what came before each sequence,
            oldest first. It moves on in place. With none, that is zeros.
        slots: `[B]`: each sequence's own place in a `state` of any first size. A negative one has
            no state.
        mask: bool or integer, for each token. Zero skips it, and hides all before it from later
            tokens.
    """
    inputs = x, weight, dilation, activation or "linear", residual, offsets
    if state is None:
        return convolve(*inputs, None, slots, mask)
    refuse_recomputing("causal_conv")
    before = state, slots
    if state.dim() == 3 and _is_saved(state, x, weight, residual):
        # The backward pass needs the state as it is now.
        if slots is None:
            before = state.clone(), None
        else:
            before = embedding_fetch(state.flatten(1), slots).unflatten(-1, state.shape[1:]), None
    y = convolve(*inputs, *before, mask)
    move_state(state, x, offsets, slots, mask)
    return y


def refuse_recomputing(name: str) -> None:
    """Raises inside a backward pass, where a repeated call would find its state already updated."""
    if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            f"{name}: a call with a state cannot be recomputed by activation checkpointing, since "
            "the state has moved on; expected it outside the checkpointed part"
        )


def move_state(
    state: Tensor, x: Tensor, offsets: Tensor | None, slots: Tensor | None, mask: Tensor | None
) -> None:
    """Appends each sequence of `x` to its state, whose oldest rows go."""
    _move(x.detach().to(state.dtype), offsets, slots, mask, state)


def _is_saved(state: Tensor, *inputs: Tensor | None) -> bool:
    """Whether a backward pass will need the state as it is before this call.

    It is False for a state that requires a gradient, so that the call sees that and refuses it.
    """
    trains = any(each is not None and each.requires_grad for each in inputs)
    return torch.is_grad_enabled() and trains and not state.requires_grad


def _new_result(x: Tensor, _weight: Any, _dilation: int, _name: str, *rest: Any) -> Results:
    return (new_like(x, dtype=promoted(x, rest[0])),)


def _new_gradients(_grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Results:
    return tuple(map(new_like, (x, weight), rest[-1]))


convolve = Functional("causal_conv", _new_result)
"""It only reads the state."""
_backward = Backward(
    "causal_conv_backward",
    _new_gradients,
    extra=["bool[] wanted"],
    optional=["grad_x", "grad_weight"],
)
_move = Operator("causal_conv_state")


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, weight, ctx.dilation, ctx.activation, _, *sequences = inputs
    ctx.save_for_backward(x, weight, *sequences)


def _gradient(ctx: Any, grad: Tensor) -> Results:
    x, weight, *sequences = ctx.saved_tensors
    wanted, gradients = list(ctx.needs_input_grad[:2]), (None, None)
    if any(wanted):
        options = ctx.dilation, ctx.activation
        gradients = _backward(contiguous_rows(grad), x, weight, *options, *sequences, wanted)
    return *gradients, None, None, grad if ctx.needs_input_grad[4] else None


convolve.register_gradient(["x", "weight", "residual"], _save, _gradient)
