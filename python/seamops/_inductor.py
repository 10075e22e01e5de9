"""What Inductor needs before it compiles a call that writes in place."""

import functools
from typing import Any

import torch


@functools.cache
def prepare() -> None:
    """Runs when an op is first traced, so that eager programs never import Inductor."""
    _keep_storage_offsets()
    _allow_e8m0_outputs()


def _keep_storage_offsets() -> None:
    """Under dynamic shapes, a view made inside the graph (`kv[1]`) is rebuilt from its symbolic
    storage offset. Inductor has no lowering for that query, and silently takes it as 0."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    query = torch.ops.aten.sym_storage_offset.default
    if query in lowering.lowerings and query not in lowering.fallbacks:
        return

    def traced_offset(_tensor: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowering.lowerings[query] = traced_offset


def _allow_e8m0_outputs() -> None:
    """Inductor generates no code for e8m0, so its passes skip each node with such a tensor. That
    includes the pass that turns a call of ours back into a write in place, which needs no code."""
    from torch._inductor import lowering

    unsupported = lowering.unsupported_input_tensor

    def unsupported_unless_ours(tensor: torch.Tensor, node: Any = None) -> bool:
        wrapped = node.args[0] if node is not None and node.args else None
        if tensor.dtype == torch.float8_e8m0fnu and getattr(wrapped, "namespace", "") == "seamops":
            return False
        return bool(unsupported(tensor, node))

    lowering.unsupported_input_tensor = unsupported_unless_ours  # type: ignore[assignment]
