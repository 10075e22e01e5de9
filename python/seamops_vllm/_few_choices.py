"""Sorts a decode step's choices by expert in one launch, as vLLM's matmul takes them.

`moe_route` would need two more launches around it, for padding tokens and for each block's expert,
and at this size a launch costs more than the work does.
"""

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton

MOST_CHOICES = 1024


def sort(ids: Tensor, is_padding: Tensor | None, count: int, block: int) -> tuple[Tensor, ...]:
    """Each row's choice, each block's expert, and the number of rows."""
    choices = ids.numel()
    blocks = (choices + min(choices, count) * (block - 1)) // block
    results = [ids.new_empty(size, dtype=torch.int32) for size in (blocks * block, blocks, 1)]
    places, bins = triton.next_power_of_2(choices), max(triton.next_power_of_2(count), 32)
    _sort[(count,)](ids, is_padding, *results, choices, ids.shape[1], block, places, bins)
    return tuple(results)


@triton.jit(do_not_specialize=["choices"])  # type: ignore[untyped-decorator]
def _sort(
    ids: tl.tensor,
    is_padding: tl.tensor,
    rows: tl.tensor,
    block_experts: tl.tensor,
    row_count: tl.tensor,
    choices: tl.tensor,
    top_k: tl.constexpr,
    block: tl.constexpr,
    places: tl.constexpr,
    bins: tl.constexpr,
) -> None:
    """Each program counts all the choices, and places those of its own expert."""
    expert, choice = tl.program_id(0), tl.arange(0, places)
    chosen = tl.load(ids + choice, choice < choices, other=-1).to(tl.int32)
    if is_padding is not None:
        chosen = tl.where(tl.load(is_padding + choice // top_k, choice < choices, 0), -1, chosen)
    counts = tl.histogram(chosen, bins, mask=chosen >= 0)
    first = tl.sum(tl.where(tl.arange(0, bins) < expert, tl.cdiv(counts, block), 0))

    is_own = chosen == expert
    count = tl.sum(is_own.to(tl.int32))
    blocks = tl.cdiv(count, block)
    tl.store(rows + first * block + tl.cumsum(is_own.to(tl.int32)) - 1, choice, is_own)
    # The matmul skips a row whose choice is past the last one.
    spare = count + tl.arange(0, block)
    tl.store(rows + first * block + spare, choices, spare < blocks * block)
    tl.store(block_experts + first + choice, expert, choice < blocks)
    if expert == tl.num_programs(0) - 1:
        tl.store(row_count, (first + blocks) * block)
