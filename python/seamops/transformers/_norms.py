"""RMS norms: running one as an operator, and describing one to the kernel that takes it over."""

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

import seamops
from seamops.transformers._patches import has_later_hooks, has_patched_forward
from seamops.transformers._rewriting.methods import Kind, Method
from seamops.transformers._rewriting.patterns import Match, dtype_sources, match
from seamops.transformers._rewriting.program import Account, Program
from seamops.transformers._state import stock_class
from seamops.transformers._support import is_local, require_runnable


class Norm(NamedTuple):
    gamma: Tensor | None
    eps: float
    offset: float
    promotes: bool  # whether the stock result takes the wider of x's dtype and gamma's

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        if not self.promotes or self.gamma is None or self.gamma.dtype == dtype:
            return dtype
        return torch.promote_types(dtype, self.gamma.dtype)

    def cast(self, y: Tensor) -> Tensor:
        dtype = self.dtype_for(y.dtype)
        return y if dtype == y.dtype else y.to(dtype)


def _normalised(x: str) -> str:
    mean = f"either({x}.pow(2), {x}.square()).mean(-1, keepdim=True) + own(EPS)"
    return f"({x} * either(torch.rsqrt({mean}), torch.pow({mean}, -0.5)))"


_GAMMA = "either(own(GAMMA), (OFFSET := 1) + own(GAMMA))"
_IN_GROUPS = "X.reshape(*X.shape[:-1], -1, own(GROUP))"
_NORM = f"""either(
    {_normalised("X")},
    {_GAMMA} * {_normalised("X")},
    {_GAMMA} * {_normalised(_IN_GROUPS)}.flatten(-2),
    {_GAMMA} * {_normalised("X")} * TABLE[own(ACTIVATION)](GATE),
)"""
_NOT_LOCAL = Account(stock=("its weight is sharded or quantised",))
_GATE_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def _recognise(program: Program) -> tuple[Match, str] | None:
    """If the whole method is a norm: its parts, and the source of its `Norm`."""
    if not program.parameters or any(each.is_opaque for each in program.statements):
        return None
    x = program.parameters[0]
    found = match(program, _NORM, ast.unparse(program.result), Match({"X": x}), through_casts=True)
    if found is None:
        return None
    gamma, eps = found.get("GAMMA"), found["EPS"]
    sources = dtype_sources(program, ast.unparse(program.result), [x, gamma or x])
    if sources not in ({x}, {x, gamma}) or not program.holds(f"{eps} > 0"):
        return None
    if gamma and not program.holds(f"{gamma}.dim() == 1"):
        return None
    offset = float(found.get("OFFSET") or 0)
    return found, program.call(Norm, gamma, eps, offset, gamma in sources)


def _return(program: Program, source: str) -> None:
    program.statements, program.result = [], ast.parse(source, mode="eval").body
    program.is_edited = True


def _fuse(program: Program) -> None:
    found, norm = _recognise(program) or (None, "")
    if found is None:
        return
    x, activation = found["X"], found.get("ACTIVATION")
    if activation:
        name = _GATE_ACTIVATIONS.get(program.evaluate(activation))
        program.guard(f"{activation} == {program.evaluate(activation)!r}")
        is_stock = program.function.__globals__.get(found["TABLE"]) is ACT2FN
        if name is None or not is_stock or found["GATE"] not in program.parameters:
            return
        _return(program, program.call(gated_norm, norm, x, found["GATE"], repr(name)))
    elif group := found.get("GROUP"):
        _return(program, program.call(grouped_norm, norm, x, group))
    else:
        _return(program, program.call(plain_norm, norm, x))
    require_runnable(program)
    if gamma := found.get("GAMMA"):
        program.preconditions[program.call(is_local, gamma)] = _NOT_LOCAL
    program.note(fused="gated norm" if activation else "norm")


def plain_norm(norm: Norm, x: Tensor) -> Tensor:
    return norm.cast(seamops.rms_norm(x, norm.gamma, eps=norm.eps, gamma_offset=norm.offset))


def grouped_norm(norm: Any, x: Tensor, width: int) -> Tensor:
    by_groups = norm._replace(gamma=norm.gamma.view(-1, width))
    return plain_norm(by_groups, x.unflatten(-1, (-1, width))).flatten(-2)


def gated_norm(norm: Norm, x: Tensor, gate: Tensor, activation: Any) -> Tensor:
    common = torch.promote_types(x.dtype, gate.dtype)
    options = {"eps": norm.eps, "gamma_offset": norm.offset, "gate_activation": activation}
    y = seamops.rms_norm(x.to(common), norm.gamma, gate=gate.to(common).expand_as(x), **options)
    return y.to(norm.dtype_for(x.dtype))


KIND = Kind("norm", (_fuse,))


def _describe(program: Program) -> None:
    found, norm = _recognise(program) or (None, "")
    if found is not None and not found.get("GROUP") and not found.get("GATE"):
        _return(program, norm)
        program.note(fused="norm")


_DESCRIPTION = Kind("norm", (_describe,))
_descriptions: dict[type, Method] = {}
_NOT_A_NORM = "is not an RMS norm that seamops recognises"
_HOOKED = "has a hook"


def norm_of(module: Any) -> Norm | None:
    """What another kernel needs in order to do this module's work, if it may."""
    found = _examine(module)
    return None if isinstance(found, str) else found


def _examine(module: Any, any_weight: bool = False) -> Norm | str:
    """Its `Norm`, or why there is none."""
    owner = stock_class(module)
    method = _descriptions.get(owner)
    if method is None or method.stock is not owner.forward:
        if not isinstance(module, nn.Module) or torch.compiler.is_compiling():
            return _NOT_A_NORM
        method = _descriptions[owner] = Method(owner, _DESCRIPTION)
    if method.arity != 1:
        return _NOT_A_NORM
    account, has_run, norm = method.run(module, None, (None,), {})
    if account is method.patched or has_patched_forward(module):
        return "has had its forward method replaced by something else"
    if not has_run:
        return _NOT_A_NORM
    if not (any_weight or norm.gamma is None or is_local(norm.gamma)):
        return "is offloaded, sharded or quantised"
    if has_later_hooks(module):
        return _HOOKED
    for hook in module._forward_pre_hooks.values():
        # Under tensor parallelism this one has the weight's gradient summed. It reads no input.
        if not getattr(hook, "__qualname__", "").startswith("ReplicatedWithGradAllReduce."):
            return _HOOKED
        hook(module, ())
    return norm


def take_over(program: Program, path: str) -> tuple[str, Norm] | None:
    """The `Norm` of the child at `path`, if another module's kernel may do that child's work.

    It is returned after the name of the variable that holds it in the rewritten code.
    """
    child = path.removeprefix("self.")
    if "norm" not in child.lower():
        return None
    module = program.evaluate(path)
    found = _examine(module, program.is_early)
    if isinstance(found, Norm):
        name = f"_{child.replace('.', '_')}"
        program.guard(f"({name} := {program.call(norm_of, path)}) is not None")
        program.known[name] = found
        return name, found
    program.guard(f"type({path}) is {program.constant(type(module))}")
    program.guard(f"{program.call(_examine, path)} == {found!r}")
    is_native = isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.Identity) or (
        type(module).__module__ == type(program.module).__module__
    )
    if found == _HOOKED or (found == _NOT_A_NORM and is_native):
        program.note(stock=f"its {child} {found}")
    else:
        program.warn(f"its {child} {found}")
    return None


def agree(program: Program, first: str, second: str) -> bool:
    """Whether one kernel can do both these norms, since it has one epsilon and one offset."""
    return program.holds(f"{first}.eps == {second}.eps and {first}.offset == {second}.offset")
