"""An MLP's activation and last projection, whose backward writes gradients over their inputs.

Those three gradients would otherwise set a layer's peak of memory. This is only for tensors that
nothing else can have seen: those between plain linear layers, which the MLP uses once.
"""

from typing import Any

import torch
from torch import Tensor, nn

import seamops
from seamops._activation import backward_kernel
from seamops._hooks import is_batched, is_watched, keeps_graph, saved_tensor_hooks
from seamops.transformers._projections import is_plain_linear


def may_consume(gate: Tensor, up: Tensor, *linears: Any) -> bool:
    """The last of the `linears` takes the activation, and the others made its inputs."""
    if torch.compiler.is_compiling() or not (gate.requires_grad and up.requires_grad):
        return False
    if not all(is_plain_linear(each) and each.bias is None for each in linears):
        return False
    are_own = type(gate) is type(up) is Tensor and not (gate._is_view() or up._is_view())
    is_cast = torch.is_autocast_enabled(gate.device.type) or gate.dtype != linears[-1].weight.dtype
    return are_own and not (is_cast or is_watched() or saved_tensor_hooks())


class ProjectedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, activation: Any) -> Tensor:
        activated = seamops.gated_activation((gate, up), activation=activation)
        ctx.save_for_backward(gate, up, weight, activated if weight.requires_grad else None)
        ctx.activation, ctx.is_in_a_graph = activation, False
        return nn.functional.linear(activated, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight, activated = ctx.saved_tensors
        ctx.is_in_a_graph |= torch.is_grad_enabled()  # which may outlive this pass and the next
        is_last_use = not (ctx.is_in_a_graph or keeps_graph() or is_batched(grad) or is_watched())
        if torch.is_grad_enabled():  # the saved one has no gradient of its own
            activated = seamops.gated_activation((gate, up), activation=ctx.activation)
        rows, for_weight = grad.reshape(-1, grad.shape[-1]), None
        if ctx.needs_input_grad[2]:
            for_weight = rows.t().mm(activated.view(-1, gate.shape[-1]))

        options = ctx.activation, "halves", 1.0, -1.0, 0.0, None, None  # no limit, and no bias
        if not is_last_use:
            inputs = rows.mm(weight).view(gate.shape), gate, up, *options
            return *backward_kernel(*inputs, False)[:2], for_weight, None
        out = None if activated is None else activated.view(-1, gate.shape[-1])
        gradients = gate.detach(), up.detach()
        inputs = torch.mm(rows, weight, out=out).view(gate.shape), gate, up, *options
        backward_kernel.into(*inputs, *gradients, None)
        return *gradients, for_weight, None
