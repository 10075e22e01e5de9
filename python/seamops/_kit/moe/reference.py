"""The MoE operators as the contract words them, sharing nothing with the kernels."""

import torch
from torch import Tensor

from seamops import Routing


def route(
    expert_ids: Tensor,
    num_experts: int,
    *,
    align: int = 1,
    capacity: int | None = None,
    local_experts: tuple[int, int] | None = None,
) -> Routing:
    start, stop = local_experts or (0, num_experts)
    ids = expert_ids.flatten().tolist()
    rows = -(-(len(ids) + (stop - start) * (align - 1)) // align) * align
    chosen: list[list[int]] = [[] for _ in range(start, stop)]
    for choice, expert in enumerate(ids):
        if start <= expert < stop:
            chosen[expert - start].append(choice)

    token_table, source, row_expert = [-1] * len(ids), [-1] * rows, [-1] * rows
    offsets, counts = [0], []
    for expert, choices in enumerate(chosen):
        kept = choices[:capacity]
        for row, choice in enumerate(kept, offsets[-1]):
            token_table[choice], source[row], row_expert[row] = row, choice, expert
        counts.append(len(kept))
        offsets.append(offsets[-1] + -(-len(kept) // align) * align)

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=expert_ids.device)

    return Routing(
        token_table=tensor(token_table).view(expert_ids.shape),
        source=tensor(source),
        row_expert=tensor(row_expert),
        offsets=tensor(offsets),
        counts=tensor(counts),
    )


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    (used,) = (routing.source >= 0).nonzero(as_tuple=True)
    tokens = routing.source[used].long() // max(routing.token_table.shape[1], 1)
    return x.new_zeros(len(routing.source), x.shape[1]).index_copy(0, used, x[tokens])


def combine(
    rows: Tensor,
    token_table: Tensor,
    score_table: Tensor | None = None,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """In the dtype of its arguments."""
    t, j = (token_table >= 0).nonzero(as_tuple=True)
    terms = rows.index_select(0, token_table[t, j])
    if score_table is not None:
        terms = terms * score_table[t, j, None]
    out = scale * rows.new_zeros(len(token_table), rows.shape[1]).index_add(0, t, terms)
    return out if residual is None else out + residual
