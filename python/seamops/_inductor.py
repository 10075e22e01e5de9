"""What Inductor needs before it compiles a call that writes into a view."""

import functools
from typing import Any

import torch


@functools.cache
def prepare() -> None:
    """Runs when an op is first traced, so that eager programs never import Inductor.

    Under dynamic shapes, a view made inside the graph (`kv[1]`) is rebuilt from its symbolic
    storage offset. Inductor has no lowering for that query, and silently takes it as 0.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    query = torch.ops.aten.sym_storage_offset.default
    if query in lowering.lowerings and query not in lowering.fallbacks:
        return

    def traced_offset(_tensor: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowering.lowerings[query] = traced_offset
