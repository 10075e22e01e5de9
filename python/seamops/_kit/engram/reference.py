"""The Engram operators as the contract words them, sharing nothing with the kernels."""

import itertools

import torch
from torch import Tensor

from seamops._kit import quantisation
from seamops._kit.accuracy import bits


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
    flat, orders = tokens.flatten().tolist(), len(multipliers)
    starts = (
        [b * tokens.shape[1] for b in range(len(tokens) + 1)]
        if offsets is None
        else offsets.tolist()
    )
    windows: dict[int, list[int]] = {}  # newest first
    for sequence, (start, end) in enumerate(itertools.pairwise(starts)):
        seen = [-1] * orders if history is None else history[sequence].tolist()
        for t in range(start, end):
            seen = [*seen[-orders:], flat[t]]
            window = list(itertools.takewhile(lambda token: token >= 0, seen[::-1]))
            windows[t] = (window + [pad_id] * orders)[:orders]

    grams = torch.tensor(list(windows.values()), dtype=torch.int64, device=tokens.device).view(
        -1, orders
    )
    terms = (grams if token_map is None else token_map[grams].long()) * multipliers
    mixes = torch.stack(list(itertools.accumulate(terms.T, torch.bitwise_xor)), dim=1)[:, 1:]
    sizes = table_sizes.flatten()
    ids = torch.full((len(flat), len(sizes)), -1, device=tokens.device)
    ids[list(windows)] = (mixes[..., None] % table_sizes).flatten(1) + sizes.cumsum(0) - sizes
    return ids.view(*tokens.shape, len(sizes))


def embedding_fetch(
    table: Tensor,
    ids: Tensor,
    *,
    scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """An fp8 value times an fp32 scale is rounded to fp32 first, as all arithmetic is."""
    wanted = ids[ids >= 0].long().to(table.device)
    rows = bits(table)[wanted].view(table.dtype)
    if scales is not None:
        factors = (
            scales[wanted]
            if scales.dtype == torch.float32
            else quantisation.mx_scale(bits(scales)[wanted])
        )
        block = table.shape[1] // max(scales.shape[1], 1)
        rows = (rows.float().double() * factors.repeat_interleave(block, dim=1)).float()
    dtype = out_dtype or (table.dtype if scales is None else torch.bfloat16)
    out = torch.zeros(*ids.shape, table.shape[1], dtype=dtype, device=ids.device)
    out[ids >= 0] = rows.to(ids.device, dtype)
    return out


def embedding_grad(grad: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct ids' sums in the dtype of `grad`, those ids, and how often each came."""
    distinct, ranks, counts = ids[ids >= 0].long().unique(return_inverse=True, return_counts=True)
    sums = grad.new_zeros(len(distinct), grad.shape[-1]).index_add_(0, ranks, grad[ids >= 0])
    return sums, distinct, counts
