"""Projections of one input as one matmul, over weights that lie side by side in one buffer."""

import ast
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seamops._library import registrations
from seamops.transformers._patches import Original, is_untouched
from seamops.transformers._rewriting.methods import warning
from seamops.transformers._rewriting.program import STEP, Account, Program
from seamops.transformers._state import record
from seamops.transformers._support import is_local, runs

_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_LINEAR_FORWARD = Original(nn.Linear, "forward")
_MERGED = Account(fused=("merged projections",))
_REPLACED = warning(
    "its projections are not merged, since one is replaced, hooked or offloaded; "
    "the rest is still fused"
)
_MOVED = warning(
    "its projections were moved or copied apart; call accelerate again to merge them. "
    "The rest is still fused"
)


def is_wanted(module: Any) -> bool:
    return getattr(module, "_seamops", None) is not None and module._seamops.merges_projections


def has_group(module: Any) -> bool:
    return bool(_group(module))


def is_plain_linear(module: Any) -> bool:
    if type(module) is not nn.Linear or not is_untouched(module):
        return False
    return _LINEAR_FORWARD.is_in_place() and is_local(module.weight) and runs(module.weight)


def _group(module: Any) -> tuple[str, ...]:
    held = (
        names for names in _GROUPS if all(module._modules.get(name) is not None for name in names)
    )
    return next(held, ())


def _parameters(linears: Sequence[Any]) -> list[list[Any]]:
    """The weights, and the biases if there are any."""
    biases = [linear.bias for linear in linears]
    has_bias = any(bias is not None for bias in biases)
    return [[linear.weight for linear in linears], *[biases] * has_bias]


def lay_side_by_side(module: Any) -> bool:
    """Moves the weights of its projections into one buffer. False if it has none that can be."""
    linears = [module._modules[name] for name in _group(module)]
    if not linears or any(type(linear) is not nn.Linear for linear in linears):
        return False
    groups = _parameters(linears)
    for parts in groups:
        if (
            not all(map(is_local, parts))
            or len({(p.dtype, p.device, p.shape[1:]) for p in parts}) > 1
        ):
            return False
    for parts in groups:
        if _whole(parts) is None:
            _join(parts)
    return True


def _join(parts: list[Tensor]) -> None:
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        whole = torch.cat(parts).contiguous()
        ends = list(itertools.accumulate(part.nbytes for part in parts))
        for part, end in zip(parts, ends, strict=True):
            # Savers take tensors with one storage for tied weights, and some keep only the first.
            storage = whole.untyped_storage()[end - part.nbytes : end]
            part.data = whole.new_empty(0).set_(storage, 0, part.shape, whole.stride())
        # Kept here, it goes when the weights move, and so never becomes a second copy.
        parts[0].untyped_storage()._seamops_whole = whole  # type: ignore[attr-defined]


def set_apart(module: Any) -> None:
    linears = [module._modules[name] for name in _group(module)]
    if linears and all(type(linear) is nn.Linear for linear in linears):
        for parts in _parameters(linears):
            if all(map(is_local, parts)) and _whole(parts) is not None:
                for part in parts:
                    with torch.inference_mode(part.is_inference()):
                        part.data = part.data.clone()


def _whole(parts: Sequence[Tensor]) -> Tensor | None:
    """The one tensor that they are the pieces of, if they still are."""
    whole = getattr(parts[0].untyped_storage(), "_seamops_whole", None)
    if whole is None:
        return None
    place = whole.data_ptr()
    for part in parts:
        if part is None or part.data_ptr() != place or not part.is_contiguous():
            return None
        place += part.nbytes
    return whole if place == whole.data_ptr() + whole.nbytes else None


class _Joined(torch.autograd.Function):
    """`torch.cat` of tensors that are side by side already."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, *parts: Tensor) -> Tensor:
        ctx.sizes = [len(part) for part in parts]
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split(ctx.sizes)


def _one_matmul(x: Tensor, groups: Sequence[Sequence[Tensor]]) -> Tensor | None:
    operands = []
    for parts in groups:
        whole = _whole(parts)
        if whole is None:
            return None
        needs_gradient = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
        operands.append(_Joined.apply(whole, *parts) if needs_gradient else whole)
    return nn.functional.linear(x, *operands)


def _traced_matmul(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor:
    """An op, since only the running call can see where the weights are."""
    result = _one_matmul(x, [weights, biases] if biases else [weights])
    if result is None:
        pairs = itertools.zip_longest(weights, biases)
        return torch.cat([nn.functional.linear(x, *pair) for pair in pairs], dim=-1)
    return result


registrations.define("_merged_linear(Tensor x, Tensor[] weights, Tensor[] biases) -> Tensor")
registrations.impl("_merged_linear", _traced_matmul, "CompositeExplicitAutograd")
torch.library.register_fake(
    "seamops::_merged_linear",
    lambda x, weights, biases: x.new_empty(*x.shape[:-1], sum(len(each) for each in weights)),
    lib=registrations,
)


def project(module: Any, has_cache: bool, x: Tensor, *linears: Any) -> Sequence[Tensor]:
    """Each of the projections of x. They are merged only where no gradient is likely to follow,
    since one matmul can round otherwise than several."""
    result = None
    if has_cache and not all(map(is_plain_linear, linears)):
        record(module, _REPLACED)
    elif has_cache and not torch.compiler.is_compiling():
        result = _one_matmul(x, _parameters(linears))
        record(module, _MOVED if result is None else _MERGED)
    elif has_cache and not (torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)):
        weights, *biases = _parameters(linears)
        result = torch.ops.seamops._merged_linear(x, weights, biases[0] if biases else [])
    if result is None:
        return [linear(x) for linear in linears]
    return result.split([linear.weight.shape[0] for linear in linears], dim=-1)


def _merge(program: Program, has_cache: str) -> None:
    if not program.account.fused or not program.holds(program.call(is_wanted, "self")):
        return
    names, x = _group(program.module), program.parameters[0]
    results = [
        name
        for child in names
        for name, value in program.values.items()
        if ast.unparse(value) == f"self.{child}({x})"
    ]
    statements = [each for each in program.statements if set(each.targets) & set(results)]
    if not names or len(statements) != len(names):
        return
    before = program.statements[: program.statements.index(statements[-1])]
    if not any(each.writes_in_place() for each in before):
        program.statements = [each for each in program.statements if each not in statements[1:]]
        call = program.call(project, "self", has_cache, x, *(f"self.{name}" for name in names))
        program.replace(statements[:1], f"{', '.join(results)} = {call}")


def cache_parameter(program: Program) -> str | None:
    return next((name for name in ("cache", "past_key_values") if name in program.parameters), None)


def merge_in_attention(program: Program) -> None:
    if cache := cache_parameter(program):
        _merge(program, f"{cache} is not None")


def merge_in_mlp(program: Program) -> None:
    _merge(program, f"{STEP} is not None")  # which its layer sets in calls with a cache
