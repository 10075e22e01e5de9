"""A function's result together with its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import seamops


def differentiate(
    function: Callable[..., Tensor], args: dict[str, Any], grad: Tensor | None
) -> dict[str, Tensor]:
    """The result as "out", and with `grad`, each float argument's gradient under its name."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in args.items()
        if grad is not None and torch.is_tensor(value) and value.is_floating_point()
    }
    with torch.enable_grad():
        out = function(**args | leaves)
    gradients = () if grad is None else torch.autograd.grad(out, list(leaves.values()), grad)
    seamops.synchronize()
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}
