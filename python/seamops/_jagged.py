"""Jagged tensors. docs/jagged.md has the full contract."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._huge_pages import advised
from seamops._operator import Operator, wants_gradient

_to_jagged = Operator("dense_to_jagged")
_to_dense = Operator("jagged_to_dense")
_lengths_to_offsets = Operator("lengths_to_offsets")

_MAX_LEVELS = 5

Op = Literal["add", "mul"] | None
Levels = tuple[Tensor | None, ...]  # always _MAX_LEVELS long


def dense_to_jagged(
    dense: Tensor,
    offsets: Tensor | Sequence[Tensor],
    total_length: int | None = None,
    *,
    op: Op = None,
    other: Tensor | None = None,
) -> Tensor:
    """Gathers the values `[N, D]` from `dense`, `[B, L1, ..., Ln, D]`. Both may be without D.

    Args:
        offsets: a tensor, or one for each of 1 to 5 levels.
        total_length: N. Without it N is `other`'s, or else the last offset, which is a host sync.
            A row with no dense element reads as 0.
        op, other: adds or multiplies by `other`, which has the result's shape and dtype.
    """
    levels, count = _levels("dense_to_jagged", offsets)
    if total_length is None:
        total_length = (
            other.shape[0] if other is not None and other.dim() > 0 else _last(levels[count - 1])
        )
    elif total_length < 0:
        raise RuntimeError(f"dense_to_jagged: total_length is {total_length}, expected at least 0")
    return _convert(
        False, (total_length, *dense.shape[count + 1 : count + 2]), dense, levels, 0, op, other
    )


def jagged_to_dense(
    values: Tensor,
    offsets: Tensor | Sequence[Tensor],
    max_lengths: int | Sequence[int],
    padding_value: float = 0,
    *,
    op: Op = None,
    other: Tensor | None = None,
) -> Tensor:
    """Spreads `values`, `[N, D]`, over a dense `[B, L1, ..., Ln, D]`. Both may be without D.

    Args:
        offsets: a tensor, or one for each of 1 to 5 levels.
        max_lengths: L for every level, or one for each. Longer sequences are cut, and shorter ones
            filled with `padding_value`.
        op, other: adds or multiplies by `other`, which has the result's shape and dtype.
    """
    levels, count = _levels("jagged_to_dense", offsets)
    lengths = max_lengths if isinstance(max_lengths, Sequence) else [max_lengths] * count
    if len(lengths) != count or any(length < 0 for length in lengths):
        raise RuntimeError(
            f"jagged_to_dense: max_lengths is {max_lengths}, expected {count} lengths of at least 0"
        )
    assert levels[0] is not None
    shape: tuple[Any, ...] = (torch.sym_max(levels[0].numel() - 1, 0), *lengths, *values.shape[1:2])
    return _convert(True, shape, values, levels, padding_value, op, other)


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """The running sum along the last dimension, with a leading 0, in the same dtype."""
    shape = lengths.shape
    out = lengths.new_empty((*shape[:-1], shape[-1] + 1) if shape else ())
    _lengths_to_offsets(lengths, out)
    return out


def _levels(name: str, offsets: Tensor | Sequence[Tensor]) -> tuple[Levels, int]:
    if isinstance(offsets, Tensor):
        return (offsets, None, None, None, None), 1
    count = len(offsets)
    if not 1 <= count <= _MAX_LEVELS:
        raise RuntimeError(f"{name}: offsets has {count} levels, expected 1 to {_MAX_LEVELS}")
    return (*offsets, *[None] * (_MAX_LEVELS - count)), count


def _last(offsets: Tensor | None) -> int:
    """0 for offsets that the library will refuse."""
    if (
        offsets is None
        or offsets.dim() != 1
        or offsets.shape[0] == 0
        or offsets.is_floating_point()
    ):
        return 0
    last: Any = offsets[-1].clamp(min=0).item()
    torch._check(last >= 0)
    return last


def _convert(
    to_dense: bool,
    shape: Sequence[int],
    source: Tensor,
    levels: Levels,
    padding: float,
    op: Op,
    other: Tensor | None,
) -> Tensor:
    if wants_gradient(source, other):
        return _Convert.apply(to_dense, shape, padding, op, source, other, *levels)
    return _run(to_dense, shape, source, levels, padding, op, other)


def _run(
    to_dense: bool,
    shape: Sequence[int],
    source: Tensor,
    levels: Levels,
    padding: float,
    op: Op,
    other: Tensor | None,
    weight: Tensor | None = None,
) -> Tensor:
    out = advised(source.new_empty(*shape))
    if to_dense:
        # A float cannot hold every int64.
        exact = int(padding) if isinstance(padding, int) and -(2**63) < padding < 2**63 else None
        _to_dense(source, *levels, float(padding), exact, op or "none", other, weight, out)
    else:
        _to_jagged(source, *levels, op or "none", other, weight, out)
    return out


class _Convert(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        to_dense: bool,
        shape: Sequence[int],
        padding: float,
        op: Op,
        source: Tensor,
        other: Tensor | None,
        *levels: Tensor | None,
    ) -> Tensor:
        out = _run(to_dense, shape, source, levels, padding, op, other)
        factors = (source, other) if op == "mul" else (None, None)
        ctx.save_for_backward(*factors, *levels)
        ctx.options = to_dense, padding, source.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        source, other, *rest = ctx.saved_tensors
        levels = tuple(rest)
        to_dense, padding, source_shape = ctx.options
        grad_source, grad_other = None, None
        if ctx.needs_input_grad[4] and other is None:
            grad_source = _convert(not to_dense, source_shape, grad, levels, 0, None, None)
        elif ctx.needs_input_grad[4]:
            grad_source = _run(
                not to_dense, source_shape, grad, levels, 0, None, None, weight=other
            )
        if ctx.needs_input_grad[5]:
            grad_other = (
                grad
                if other is None
                else _convert(to_dense, grad.shape, source, levels, padding, "mul", grad)
            )
        return None, None, None, None, grad_source, grad_other, *[None] * _MAX_LEVELS
