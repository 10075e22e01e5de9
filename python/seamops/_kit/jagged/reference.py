"""The jagged operators as the contract words them, sharing nothing with the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

Offsets = Tensor | Sequence[Tensor]


def levels_of(offsets: Offsets) -> list[Tensor]:
    return [offsets] if isinstance(offsets, Tensor) else list(offsets)


def value_rows(offsets: Offsets, max_lengths: Sequence[int], row_count: int) -> Tensor:
    """For each place in `[B, L1, ..., Ln]`, its row of the values, or -1."""
    levels = levels_of(offsets)
    nodes = torch.arange(len(levels[0]) - 1, device=levels[0].device)
    for level, length in zip(levels, max_lengths, strict=True):
        start, end = (level[nodes + step].long()[..., None] for step in (0, 1))
        children = start + torch.arange(length, device=level.device)
        nodes = torch.where((nodes[..., None] >= 0) & (children < end), children, -1)
    return torch.where(nodes < row_count, nodes, -1)


def dense_to_jagged(
    dense: Tensor,
    offsets: Offsets,
    total_length: int | None = None,
    *,
    op: str | None = None,
    other: Tensor | None = None,
) -> Tensor:
    levels = levels_of(offsets)
    if total_length is None:
        total_length = int(levels[-1][-1]) if other is None else len(other)
    rows = value_rows(levels, dense.shape[1 : len(levels) + 1], total_length)
    values = dense.new_zeros(total_length, *dense.shape[len(levels) + 1 :])
    return _apply(op, values.index_put((rows[rows >= 0],), dense[rows >= 0]), other)


def jagged_to_dense(
    values: Tensor,
    offsets: Offsets,
    max_lengths: int | Sequence[int],
    padding_value: float = 0,
    *,
    op: str | None = None,
    other: Tensor | None = None,
) -> Tensor:
    lengths = (
        [max_lengths] * len(levels_of(offsets)) if isinstance(max_lengths, int) else max_lengths
    )
    rows = value_rows(offsets, lengths, len(values))
    dense = values.new_full((*rows.shape, *values.shape[1:]), padding_value)
    return _apply(op, dense.index_put((rows >= 0,), values[rows[rows >= 0]]), other)


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(-1, dtype=lengths.dtype), (1, 0))


def _apply(op: str | None, converted: Tensor, other: Tensor | None) -> Tensor:
    return converted if op is None else getattr(torch, op)(converted, other)
