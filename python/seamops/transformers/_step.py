"""What the layers of one forward pass share, in a `Step` that is passed down as a keyword.

It holds what each layer would otherwise compute again: RoPE's table, the cache's slots and the
masks. It also carries a layer's first norm from the layer before, which computes that in one kernel
with its last residual add.
"""

import ast
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from seamops._dtypes import joined
from seamops.transformers import _rope
from seamops.transformers._patches import has_later_hooks, has_patched_forward, shows_keywords
from seamops.transformers._rewriting import source
from seamops.transformers._state import is_accelerated

STEP_KEYWORD = "seamops_step"
_RECORDER = "transformers.utils.output_capturing"  # whose hooks give `output_hidden_states`


class Step:
    def __init__(self) -> None:
        self.successors: dict[nn.Module, nn.Module] = {}
        """For each layer whose result goes straight to another, that layer."""
        self.ahead: tuple[Tensor, nn.Module, Tensor] | None = None
        """A layer's result, the next layer's first norm, and what that would make of it."""
        self._tables: list[tuple[Tensor, Tensor, Tensor]] = []
        self._biases: list[tuple[Tensor, int, Tensor]] = []
        self._packed: tuple[Tensor, Tensor] | None = None
        self._cache_length = 0
        self._first_slots: Tensor | None = None

    def table(
        self, cos: Tensor, sin: Tensor | None, layout: str, batch: int, length: int
    ) -> tuple[Tensor, Tensor]:
        """The model's own cosines and sines as a table, and each token's row in it."""
        for known, table, rows in self._tables:  # sliding layers may have angles of their own
            if known is cos:
                return table, rows
        parts = (cos.real, cos.imag) if sin is None else (cos, sin)
        width = cos.shape[-1]
        kept = {"halves": slice(width // 2), "pairs": slice(None, None, 2), "once": slice(None)}
        table = joined([part[..., kept[layout]] for part in parts]).flatten(0, 1)
        # The model gives one sequence where all are alike.
        rows = torch.arange(table.shape[0], device=cos.device).view(cos.shape[:2])
        rows = rows.expand(batch, length).reshape(-1)
        self._tables.append((cos, table, rows))
        return table, rows

    def slots(self, batch: int, length: int, cache_length: int, filled: Tensor) -> Tensor:
        """Where the new tokens go in a static cache that holds `filled` of each sequence.

        If the cache is full, the last sequence's slots are past its end, and so a fault.
        """
        if batch * length == 1:
            return filled.view(1)
        device = filled.device
        first = self._first_slots
        if first is None or self._cache_length != cache_length or first.device != device:
            starts = torch.arange(batch, device=device) * cache_length
            first = (starts[:, None] + torch.arange(length, device=device)).view(-1)
            self._first_slots, self._cache_length = first, cache_length
        return first + filled

    def bias(self, mask: Tensor, batch: int, heads: int, dtype: torch.dtype) -> Tensor:
        """One token's mask as numbers to add, with a sequence for each head."""
        # Sliding layers have a mask of their own, and a hook may edit one.
        version = 0 if torch.compiler.is_compiling() or mask.is_inference() else mask._version
        for known, known_version, bias in self._biases:
            if known is mask and (known_version, bias.shape[0]) == (version, batch * heads):
                return bias
        bias = mask.expand(batch, heads, -1, -1)
        bias = bias.to(dtype).log() if mask.dtype == torch.bool else bias
        self._biases.append((mask, version, bias := bias.reshape(batch * heads, 1, 1, -1)))
        return bias

    def packed_slots(self, rows: Tensor, page: int, stride: int) -> Tensor:
        """The slots of these rows, in a pool that has a page of them every `stride` rows."""
        if self._packed is None or self._packed[0] is not rows:
            self._packed = rows, rows.sub(rows // stride, alpha=stride - page)
        return self._packed[1]


def start_step(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook. A decoder passes keywords that it does not know down to its layers."""
    _rope.note_layout(decoder)
    kwargs = {name: value for name, value in kwargs.items() if name != STEP_KEYWORD}
    layers = list(decoder.layers)
    if not all(map(takes_step, layers)):
        return args, kwargs
    is_plain = chains_layers(decoder)
    # A layer that runs again in backward must do just what it did before, so it can share nothing.
    if torch.is_grad_enabled() and not (is_plain and all(map(_runs_once, layers))):
        return args, kwargs
    step = Step()
    if is_plain:
        step.successors = dict(itertools.pairwise(layers))
    return args, kwargs | {STEP_KEYWORD: step}


def takes_step(module: Any) -> bool:
    """No one else's code may get a Step: it could keep it for a later call, as calibration does."""
    return is_accelerated(module) and not shows_keywords(module)


def _runs_once(layer: Any) -> bool:
    is_checkpointed = getattr(layer, "gradient_checkpointing", False) and layer.training
    return not is_checkpointed and is_called_directly(layer)


def is_called_directly(layer: Any) -> bool:
    """Whether nothing can change the layer's input or result, as a hook may do in place.

    With gradients on, no hook may even read the result: the next layer's norm is computed in this
    layer, so that norm's gradient would bypass the result.
    """
    if layer._forward_pre_hooks or "forward" in layer.__dict__ or layer._compiled_call_impl:
        return False
    if torch.is_grad_enabled():
        return not has_later_hooks(layer)
    hooks = layer._forward_hooks.values()
    return all(getattr(hook, "__module__", None) == _RECORDER for hook in hooks)


_chaining: dict[Any, bool] = {}


def chains_layers(decoder: Any) -> bool:
    """Whether its loop gives each layer's result to the next, and does nothing else with it."""
    forward = type(decoder).forward
    if forward not in _chaining and not torch.compiler.is_compiling():
        _chaining[forward] = _chains_layers(source.undecorated(forward))
    return _chaining.get(forward, False) and not has_patched_forward(decoder)


def _chains_layers(function: Any) -> bool:
    try:
        tree = source.definition(function) if inspect.isfunction(function) else ast.Pass()
    except source.UnreadableError:
        return False
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For)]
    loops = [loop for loop in loops if "self.layers" in ast.unparse(loop.iter)]
    if len(loops) != 1:
        return False
    names = [node.id for node in ast.walk(loops[0]) if isinstance(node, ast.Name)]
    for node in loops[0].body:
        match node:
            case ast.Assign(
                [ast.Name(result) | ast.Tuple([ast.Name(result), *_])],
                ast.Call(ast.Name(layer), [ast.Name(given), *_]),
            ) if result == given and layer in ast.unparse(loops[0].target):
                return names.count(result) == 2
    return False
