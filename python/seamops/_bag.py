"""`embedding_bag`, and what jagged gradients share. docs/jagged.md has the full contract."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from seamops._dtypes import ACTIVATION_TYPES
from seamops._embedding import embedding_fetch
from seamops._functional import Functional, Results, known
from seamops._huge_pages import advised
from seamops._jagged import lengths_to_offsets
from seamops._operator import refuse_gradient

Mode = Literal["sum", "mean"]


def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    *,
    mode: Mode = "sum",
    weights: Tensor | None = None,
    scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`[B, H]`: for each bag, the sum or mean of the rows that its ids name.

    Args:
        table, scales, out_dtype: as for `embedding_fetch`.
        ids: `[N]`. A negative one is left out, from the mean's count too.
        offsets: `[B + 1]`, which cut the ids into bags. An empty bag gives 0.
        weights: `[N]`, each of which multiplies its id's row.
    """
    return _bag(table, ids, offsets, mode, weights, scales, out_dtype)


class Bags(NamedTuple):
    """What a bag's gradient needs of its arguments."""

    ids: Tensor
    offsets: Tensor
    mode: Mode
    weights: Tensor | None

    def gradient_of_sums(self, grad: Tensor) -> Tensor:
        """The gradient of each bag's sum, given the result's. A mean is that sum over a count."""
        if self.mode == "sum":
            return grad.contiguous()
        before = lengths_to_offsets((self.ids >= 0).long())
        counts = embedding_fetch(before[:, None], self.offsets).diff(dim=0)
        return divided(grad, counts).contiguous()

    def gradient_of_rows(self, grad_sums: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
        """Dense, for a table of so many `rows`."""
        bags = sequence_of_rows(self.offsets, self.ids.shape[0])
        return summed_by_id(grad_sums, self.ids, rows, dtype, bags, self.weights)


def sequence_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """For each row, the sequence that has it, or -1."""
    numbers = torch.arange(rows, device=offsets.device)
    # On a GPU, Inductor 2.11 searches a view from the start of its storage, so the offsets must be
    # copied. It would remove a `clone`, but keeps this clamp, which changes no result.
    ends = torch.searchsorted(offsets.long().clamp(min=0), numbers, right=True)
    return torch.where(ends < offsets.shape[0], ends - 1, -1)


def divided(values: Tensor, counts: Tensor) -> Tensor:
    """`values / counts` in fp32, where a count of 0 is taken as 1.

    Compiled GPU code divides exactly only in float64, so the reciprocal is taken there. Eager and
    compiled calls then give the same bits.
    """
    return values.float() * counts.clamp(min=1).double().reciprocal().float()


def summed_by_id(
    terms: Tensor,
    ids: Tensor,
    rows: int,
    dtype: torch.dtype,
    sources: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """`[rows, H]`: adds `weights[i] * terms[sources[i]]` to row `ids[i]`, in the order of i.

    Once the ids are sorted, each row is a bag. Ids and sources out of range are left out.
    """
    ids = ids.long().clamp(-1, rows)
    if terms.dtype not in ACTIVATION_TYPES:  # only a selection, which has no sources or weights
        sums = terms.new_zeros(rows + 1, terms.shape[1])
        return sums.index_put((ids,), terms, accumulate=True)[:rows]
    keys, order = ids.to(torch.int32 if known(rows < 2**31) else torch.int64).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(rows + 1, dtype=keys.dtype, device=ids.device))
    sources = order if sources is None else sources[order]
    if weights is not None:
        weights = embedding_fetch(weights[:, None], order)[:, 0]
    return _bag(terms, sources, offsets, "sum", weights, None, dtype)


def _new_pooled(table: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Results:
    scales, out_dtype = rest[-2:]
    dtype = out_dtype or (table.dtype if scales is None else torch.bfloat16)
    shape = torch.sym_max(offsets.numel() - 1, 0), table.shape[-1] if table.dim() > 0 else 0
    return (advised(ids.new_empty(shape, dtype=dtype)),)


def _new_weights(_grad: Any, _table: Any, ids: Tensor, _offsets: Any, dtype: Any) -> Results:
    return (ids.new_empty(ids.shape, dtype=dtype),)


_bag = Functional("embedding_bag", _new_pooled, on_host=["table", "scales"])
_weight_gradient = Functional(
    "embedding_bag_backward", _new_weights, extra=["ScalarType dtype"], on_host=["table"]
)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    table, ids, offsets, ctx.mode, weights, scales, _ = inputs
    if scales is not None:
        refuse_gradient("embedding_bag", "table" if table.requires_grad else "weights")
    for_weights = weights is not None and weights.requires_grad
    ctx.save_for_backward(ids, offsets, weights, table if for_weights else None)
    ctx.table = table.shape[0], table.dtype, table.device


def _gradient(ctx: Any, grad: Tensor) -> Results:
    """A plain tensor's gradient is as large as itself. `EngramTable.bag` has sparse ones."""
    ids, offsets, weights, table = ctx.saved_tensors
    rows, dtype, device = ctx.table
    bags = Bags(ids, offsets, ctx.mode, weights)
    grad = bags.gradient_of_sums(grad)
    grad_table = grad_weights = None
    if ctx.needs_input_grad[0]:
        grad_table = bags.gradient_of_rows(grad, rows, dtype).to(device)
    if table is not None:
        grad_weights = _weight_gradient(grad, table, ids, offsets, weights.dtype)
    return grad_table, None, None, None, grad_weights


_bag.register_gradient(["table", "weights"], _save, _gradient)
