"""Hashing n-grams, fetching rows and summing their gradients. docs/engram.md has the contract."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seamops._huge_pages import advised
from seamops._operator import Operator, wants_gradient

_hash = Operator("ngram_hash")
_fetch = Operator("embedding_fetch")
_grad = Operator("embedding_grad")
_bucket = Operator("embedding_bucket")


def ngram_hash(
    tokens: Tensor,
    multipliers: Tensor,
    table_sizes: Tensor,
    *,
    pad_id: int = 0,
    token_map: Tensor | None = None,
    offsets: Tensor | None = None,
    history: Tensor | None = None,
) -> Tensor:
    """The int64 table rows, `[..., (N - 1) * heads]`, for the 2- to N-grams that end at each token.

    Args:
        tokens: `[B, S]`, or `[T]` with `offsets`. A negative token is a boundary.
        multipliers, table_sizes: int64 `[N]` and `[N - 1, heads]`, from `engram.hash_parameters`.
        pad_id: what stands for the tokens before a sequence or a boundary.
        token_map: maps every token first, `pad_id` too.
        history: `[B, N - 1]`, oldest first: the tokens before each sequence.
    """
    out = tokens.new_empty(*tokens.shape, table_sizes.numel(), dtype=torch.int64)
    _hash(tokens, multipliers, table_sizes, pad_id, token_map, offsets, history, out)
    return out


def embedding_fetch(
    table: Tensor,
    ids: Tensor,
    *,
    scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The rows `[*ids.shape, H]`. A negative id gives zeros, and no gradient.

    Args:
        table: `[rows, H]`. With `ids` on a GPU it may be in pinned host memory.
        scales: an fp8 table's, fp32 or e8m0 `[rows, G]`: one for each H / G elements.
        out_dtype: by default the table's, or bf16 for an fp8 table.
        out: an optional output. With it there is no gradient.
    """
    if out is None and scales is None and wants_gradient(table):
        return _Fetch.apply(table, ids, out_dtype)
    return _run_fetch(table, ids, scales, out_dtype, out)


def embedding_grad(
    grad: Tensor, ids: Tensor, num_rows: int, *, out_dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums in fp32 the gradients, `[*ids.shape, H]`, of equal ids.

    Returns:
        `grad_rows` and `row_ids`, with a row for each of `ids`, and `count`, a 0-d tensor. The
        first `count` of `row_ids` are the distinct ids, ascending, and the rest -1. `grad_rows`
        past `count` is unspecified.
    """
    return scaled_embedding_grad(grad, ids, num_rows, 1.0, out_dtype)


def scaled_embedding_grad(
    grad: Tensor, ids: Tensor, num_rows: int, scale: float, out_dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor, Tensor]:
    grad_rows = grad.new_empty(
        ids.numel(), grad.shape[-1] if grad.dim() > 0 else 0, dtype=out_dtype
    )
    row_ids = ids.new_empty(ids.numel(), dtype=torch.int64)
    count = row_ids.new_empty(())
    _grad(grad, ids, num_rows, out_dtype, scale, advised(grad_rows), row_ids, count)
    return grad_rows, row_ids, count


class Buckets(NamedTuple):
    """As `seamops_embedding_bucket_args` describes them."""

    requests: Tensor
    counts: Tensor
    places: Tensor
    sources: Tensor | None


def bucket(
    ids: Tensor, num_rows: int, ranks: int, capacity: int | None = None, *, lenient: bool = False
) -> Buckets:
    """Removes duplicate ids, and sorts the rest, which groups them by owner."""
    slots = ids.numel() if capacity is None else ranks * capacity
    requests, counts, places = (
        ids.new_empty(size, dtype=torch.int64) for size in (slots, ranks, ids.shape)
    )
    buckets = Buckets(
        requests, counts, places, None if capacity is None else torch.empty_like(requests)
    )
    _bucket(ids, num_rows, capacity, lenient, *buckets)
    return buckets


def _run_fetch(
    table: Tensor,
    ids: Tensor,
    scales: Tensor | None,
    out_dtype: torch.dtype | None,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        dtype = out_dtype or (table.dtype if scales is None else torch.bfloat16)
        out = advised(
            ids.new_empty(*ids.shape, table.shape[-1] if table.dim() > 0 else 0, dtype=dtype)
        )
    _fetch(table, ids, scales, out_dtype, out)
    return out


class _Fetch(torch.autograd.Function):
    """A plain tensor's gradient is as large as itself. `EngramTable` has sparse ones."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        out = _run_fetch(table, ids, None, out_dtype)
        ctx.save_for_backward(ids)
        ctx.table = table.shape[0], table.dtype, table.device
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        rows, dtype, device = ctx.table
        grad_rows, row_ids, _ = embedding_grad(grad, ctx.saved_tensors[0], rows, out_dtype=dtype)
        # What is past the count goes to a spare row, so the count need not come to the host.
        dense = grad_rows.new_zeros(rows + 1, grad_rows.shape[1])
        dense.index_copy_(0, torch.where(row_ids < 0, rows, row_ids), grad_rows)
        return dense[:rows].to(device), None, None
