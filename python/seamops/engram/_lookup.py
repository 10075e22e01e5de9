"""Puts fetched rows under autograd, with a backward that adds to the table's sparse gradient.

A table has no parameter. Its anchor, an empty tensor that requires a gradient, takes that place in
the autograd graph and in an optimiser's groups.
"""

from typing import Any

import torch
from torch import Tensor

from seamops.engram._fetch import Fetch
from seamops.engram._gradients import Gradients


def tracked(fetch: Fetch, anchor: Tensor, gradients: Gradients, scale: float) -> Tensor:
    """The fetch's rows, not waited for, with their gradient going to `gradients`."""
    leaf = anchor
    if gradients.captured is not None and torch.cuda.is_current_stream_capturing():
        # A capture must end with its streams joined, which autograd does for leaves on a GPU.
        leaf = fetch._rows.new_empty(0).requires_grad_()
        if torch._C._current_graph_task_id() == -1:  # a recomputed lookup needs no backward
            gradients.captured.without_backward.add(id(fetch._route))
    return _Lookup.apply(leaf, fetch._rows, (fetch, anchor, gradients, scale))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _leaf: Tensor, rows: Tensor, lookup: tuple[Fetch, Tensor, Gradients, float]
    ) -> Tensor:
        ctx.route, ctx.target = lookup[0]._route, lookup[1:]
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:  # type: ignore[override]
        anchor, gradients, scale = ctx.target
        if gradients.captured is not None:
            gradients.captured.without_backward.discard(id(ctx.route))
        # Even if it was frozen since the lookup, for other ranks may be waiting.
        gradient = ctx.route.send_back(grad.detach(), scale)
        if anchor.requires_grad:
            gradients.add(gradient)
        # A bag's rows are under autograd already, if its weights are being trained.
        return None, grad if ctx.needs_input_grad[1] else None, None
