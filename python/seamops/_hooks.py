"""PyTorch's private hooks that make a call cheap, each with a slower public stand-in."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


def _private(path: str) -> Any:
    found: Any = torch._C
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _any_requires_grad(*values: Any) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


any_requires_grad: Callable[..., bool] = _private("_any_requires_grad") or _any_requires_grad
increment_versions: Callable[[list[torch.Tensor]], None] = (
    _private("_increment_version") or torch.autograd.graph.increment_version
)

# A context in which the dispatcher skips autograd. Without it our ops have no autograd kernels.
below_autograd: Callable[[], Any] | None = _private("_AutoDispatchBelowADInplaceOrView")

# Each says whether something is watching or rewriting PyTorch's ops, which must then see ours too.
WATCHERS: tuple[Callable[[], Any], ...] = tuple(
    _private(path) or (lambda: True)
    for path in (
        "_len_torch_dispatch_stack",
        "_is_torch_function_mode_enabled",
        "_are_functorch_transforms_active",
        "_autograd._profiler_enabled",
        "_is_tracing",
    )
)
in_dispatch_mode = WATCHERS[0]


def is_watched() -> bool:
    """Whether a mode or a transform is given the tensors of each op, and so could keep them."""
    return any(watcher() for watcher in WATCHERS[:3])


# Whether the running backward pass has `retain_graph`.
keeps_graph: Callable[[], bool] = _private("_autograd._get_current_graph_task_keep_graph") or (
    lambda: True
)
_top_hooks = _private("_autograd._top_saved_tensors_default_hooks") or (lambda _: True)


def saved_tensor_hooks() -> bool:
    return bool(_top_hooks(True))


class _AlwaysDual:
    _current_level = 0


# Below 0, no tensor has a tangent.
dual_level: Any = forward_ad if hasattr(forward_ad, "_current_level") else _AlwaysDual

is_batched: Callable[[Any], bool] = _private("_functorch.is_legacy_batchedtensor") or (
    lambda _: False
)
_in_functorch = _private("_are_functorch_transforms_active") or (lambda: False)


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, for code that `torch.compile` traces.

    PyTorch 2.11 replaces a traced call of that function with True, even when nothing is being
    exported. The mark below makes the compiler run this one for real, and keep its answer.
    """
    return torch.compiler.is_exporting()


# `torch.compiler.assume_constant_result` sets this mark too, but imports the whole compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def in_transform() -> bool:
    """Under `torch.func` or forward-mode gradients, both of which the operators refuse."""
    return _in_functorch() or getattr(forward_ad, "_current_level", -1) >= 0
