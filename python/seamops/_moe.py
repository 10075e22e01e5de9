"""Mixture-of-experts routing. docs/moe.md has the full contract."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seamops._huge_pages import advised
from seamops._operator import Operator, wants_gradient

_route = Operator("moe_route")
_dispatch = Operator("moe_dispatch")
_dispatch_fp8 = Operator("moe_dispatch_fp8")
_combine = Operator("moe_combine")
_combine_backward = Operator("moe_combine_backward")

_MAX_LOCAL_EXPERTS = 2**20


@dataclass(frozen=True, kw_only=True, eq=False)
class Routing:
    """Where each token's choices go, as int32 tensors. There are E local experts and R rows."""

    token_table: Tensor
    """`[T, K]`: the choice's row, or -1."""
    source: Tensor
    """`[R]`: the row's choice, `t * K + k`, or -1 for padding."""
    row_expert: Tensor
    """`[R]`: the row's local expert, or -1 for padding."""
    offsets: Tensor
    """`[E + 1]`: where each expert's rows start. `offsets[1:]` suits a grouped matmul."""
    counts: Tensor
    """`[E]`: the rows that each expert kept."""


Routing.__module__ = "seamops"
torch.utils._pytree.register_dataclass(Routing, serialized_type_name="seamops.Routing")


def moe_route(
    expert_ids: Tensor,
    num_experts: int,
    *,
    align: int = 1,
    capacity: int | None = None,
    local_experts: tuple[int, int] | None = None,
) -> Routing:
    """Sorts the tokens' choices by expert, and within an expert by `t * K + k`.

    Args:
        expert_ids: `[T, K]`. An id that is negative or equal to `num_experts` is skipped.
        align: each expert's rows start at a multiple of this.
        capacity: an expert's choices past this many are skipped.
        local_experts: `(start, stop)`; other experts' choices are skipped.
    """
    experts = num_experts
    if local_experts is not None and len(local_experts) == 2:
        experts = local_experts[1] - local_experts[0]
    rows = (
        (expert_ids.numel() + experts * (align - 1) + align - 1) // align * align
        if align > 0
        else 0
    )
    if experts < 0 or experts > _MAX_LOCAL_EXPERTS or rows >= 2**31:
        experts, rows, shape = 0, 0, torch.Size()  # the library will say what is wrong
    else:
        shape = expert_ids.shape
    token_table = expert_ids.new_empty(shape, dtype=torch.int32)
    source, row_expert = token_table.new_empty(rows), token_table.new_empty(rows)
    offsets, counts = token_table.new_empty(experts + 1), token_table.new_empty(experts)
    _route(
        expert_ids, num_experts, align, capacity, local_experts,
        token_table, source, row_expert, offsets, counts,
    )  # fmt: skip
    return Routing(
        token_table=token_table,
        source=source,
        row_expert=row_expert,
        offsets=offsets,
        counts=counts,
    )


def moe_dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Copies the tokens `x`, `[T, H]`, to their rows, `[R, H]`. Padding rows are zero."""
    run = _Dispatch.apply if wants_gradient(x) else _run_dispatch
    return run(x, routing.token_table, routing.source)


def moe_dispatch_fp8(
    x: Tensor,
    routing: Routing,
    *,
    block: int = 128,
    scale_dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
    scales_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `moe_dispatch`, quantised to e4m3 with a scale for each `block` elements. No gradient.

    Args:
        scale_dtype: `torch.float32` for `max(amax, 1e-12) / 448`, or `torch.float8_e8m0fnu` for the
            least power of two that fits.
        out, scales_out: optional outputs, with any strides.

    Returns:
        The rows, `[R, H]`, and their scales, `[R, ceil(H / block)]`.
    """
    rows, width = routing.source.numel(), x.shape[-1] if x.dim() > 0 else 0
    if out is None:
        out = advised(x.new_empty((rows, width), dtype=torch.float8_e4m3fn))
    if scales_out is None:
        blocks = (width + block - 1) // block if block > 0 else 0
        scales_out = x.new_empty((rows, blocks), dtype=scale_dtype)
    _dispatch_fp8(x, routing.token_table, routing.source, block, scale_dtype, out, scales_out)
    return out, scales_out


def moe_combine(
    rows: Tensor,
    token_table: Tensor,
    score_table: Tensor | None = None,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`out[t] = scale * sum(score_table[t, j] * rows[token_table[t, j]] for j) + residual[t]`.

    Args:
        rows: `[R, H]`. A row may be named by several entries, or by none.
        token_table: `[T, K]`, top-k wide or as wide as the experts. Negative entries are skipped.
        score_table: `[T, K]` in any float dtype. `None` stands for ones.
        out: an optional output, which may be exactly `residual`. With it there is no gradient.
    """
    if out is None and wants_gradient(rows, score_table, residual):
        return _Combine.apply(rows, token_table, score_table, scale, residual)
    return _run_combine(rows, token_table, score_table, scale, residual, out)


def _run_dispatch(x: Tensor, token_table: Tensor, source: Tensor) -> Tensor:
    out = advised(x.new_empty(source.numel(), x.shape[-1] if x.dim() > 0 else 0))
    _dispatch(x, token_table, source, out)
    return out


def _run_combine(
    rows: Tensor,
    token_table: Tensor,
    score_table: Tensor | None,
    scale: float,
    residual: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        fits = token_table.dim() == 2 and rows.dim() == 2
        out = (
            advised(rows.new_empty(token_table.shape[0], rows.shape[1]))
            if fits
            else rows.new_empty(0)
        )
    _combine(rows, token_table, score_table, scale, residual, out)
    return out


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token_table: Tensor, source: Tensor) -> Tensor:
        ctx.save_for_backward(token_table)
        return _run_dispatch(x, token_table, source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return moe_combine(grad, ctx.saved_tensors[0]), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        token_table: Tensor,
        score_table: Tensor | None,
        scale: float,
        residual: Tensor | None,
    ) -> Tensor:
        out = _run_combine(rows, token_table, score_table, scale, residual)
        # The rows are the largest tensor here, and only the scores' gradient needs them.
        keeps_rows = score_table is not None and score_table.requires_grad
        ctx.save_for_backward(rows if keeps_rows else None, token_table, score_table)
        ctx.scale, ctx.row_count = scale, rows.shape[0]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows, token_table, score_table = ctx.saved_tensors
        for_rows, _, for_scores, _, for_residual = ctx.needs_input_grad
        grad_rows = advised(grad.new_empty((ctx.row_count, grad.shape[1]))) if for_rows else None
        grad_scores = score_table.new_empty(score_table.shape) if for_scores else None
        if for_rows or for_scores:
            # Each entry reads it again, so a copy soon pays if it is the gradient of a sum.
            _combine_backward(
                grad.contiguous(), rows, token_table, score_table, ctx.scale, grad_rows, grad_scores
            )
        return grad_rows, None, grad_scores, None, grad if for_residual else None
