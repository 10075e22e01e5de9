"""Gated activations, in MLPs and experts, and the sigmoid gate on attention's output."""

from typing import Any

from torch import Tensor, nn
from transformers import activations

import seamops
from seamops.transformers import _consuming, _projections
from seamops.transformers._patches import Original, is_untouched
from seamops.transformers._rewriting.methods import Kind
from seamops.transformers._rewriting.patterns import Match, absorb, find, match
from seamops.transformers._rewriting.program import STEP, Program
from seamops.transformers._support import alike, require_runnable

_Deferred = tuple[Tensor, Tensor, str]  # a gate, an up and their activation

_CLASSES = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
    "SqrtSoftplusActivation": "sqrt_softplus",
}
_NAMES: dict[type, str] = {nn.SiLU: "silu", nn.Sigmoid: "sigmoid"} | {
    getattr(activations, name): activation
    for name, activation in _CLASSES.items()
    if hasattr(activations, name)
}
_FORWARDS = {owner: Original(owner, "forward") for owner in _NAMES}


def _activated(gate: str) -> str:
    silu = f"{gate} * torch.sigmoid({gate} * own(ALPHA))"
    return f"either(own(ACTIVATION)({gate}), (SILU := {gate}.silu()), {silu}, {gate}.sigmoid())"


_CLAMPED_UP = "UP.clamp(min=-own(LIMIT), max=own(LIMIT))"
_CLAMPED_GATE = "GATE.clamp(max=own(LIMIT))"
_FORMULA = f"""either(
    {_activated(_CLAMPED_GATE)} * either({_CLAMPED_UP} + (OFFSET := 1), {_CLAMPED_UP}),
    {_activated("GATE")} * UP,
    own(ACTIVATION)(GATE),
)"""
# Where the gate and the up are in one tensor.
_SPLITS = {
    "halves": ("PACKED.chunk(2, -1)[0]", "PACKED.chunk(2, -1)[1]"),
    "interleaved": ("either(PACKED[..., ::2], PACKED[..., 0::2])", "PACKED[..., 1::2]"),
}


def activation_of(module: Any) -> str | None:
    """The name of what this child computes, if an operator may do that in its place."""
    name = _NAMES.get(type(module))
    return name if name and is_untouched(module) and _FORWARDS[type(module)].is_in_place() else None


def take_over(program: Program, path: str) -> str | None:
    """The name of the activation module at `path`, or None if an operator may not replace it.

    The program is guarded on the answer.
    """
    call = program.call(activation_of, path)
    name = program.evaluate(call)
    program.guard(f"{call} == {name!r}")
    if name is None:
        program.note(stock=f"its {path.removeprefix('self.')} is hooked, patched or not recognised")
    return name


def _is_activation(found: Match) -> bool:
    return "act" in (found.get("ACTIVATION") or "act")


def _operands(program: Program, found: Match) -> tuple[list[str], dict[str, str], Match] | None:
    """The inputs and the options of `gated_activation`, as source, and all that it takes over."""
    if path := found.get("ACTIVATION"):
        name = take_over(program, path)
    else:
        name = "silu" if found.get("SILU") or found.get("ALPHA") else "sigmoid"
    gate, up = found["GATE"], found.get("UP")
    # With no up, every activation but relu2 is one kernel already. A gate with one value for each
    # head is left too, since it would first have to be expanded.
    is_lone = up is None and name != "relu2"
    if name in (None, "sqrt_softplus") or is_lone or match(program, "X.unsqueeze(-1)", gate):
        return None
    options = {"activation": repr(name)}
    for option, wildcard in {"alpha": "ALPHA", "limit": "LIMIT", "up_offset": "OFFSET"}.items():
        if number := found.get(wildcard):
            if number.startswith("self.") and not program.is_number(number):
                return None
            options[option] = f"float({number})"
    if up is None:
        return [gate], options | {"split": "None"}, found
    for split, (first, second) in _SPLITS.items():
        if whole := match(program, f"({first}, {second})", f"({gate}, {up})", found):
            return [whole["PACKED"]], options | {"split": repr(split)}, whole
    return [gate, up], options, found


def _fuse_with_projection(
    program: Program, name: str, found: Match, inputs: list[str], options: dict[str, str]
) -> bool:
    """Joins the activation with the MLP's last projection, as `_consuming.py` describes.

    It applies, and returns True, if child modules make the gate and the up and take the result, and
    nothing else uses those three.
    """
    linears = [made["LINEAR"] for x in inputs if (made := match(program, "own(LINEAR)(X)", x))]
    last = next(find(program, "own(LINEAR)(X)", given=Match({"X": name})), None)
    statement = program.definer(name)
    if last is None or statement is None or not len(set(inputs)) == len(linears) == 2:
        return False
    projection, result, taken = last
    formula = [statement, projection, *map(program.definer, found.inside)]
    private = {name, *inputs, *found.inside}
    users = (user for each in private for user in program.users(each))
    if not private.isdisjoint(program.returned()) or any(user not in formula for user in users):
        return False
    # Two statements, so that the gate and the up can be freed between them.
    first = program.call(activate_or_defer, *inputs, *linears, taken["LINEAR"], **options)
    second = program.call(project, name, taken["LINEAR"])
    return program.replace([statement, projection], f"{name} = {first}\n{result} = {second}")


def fuse(program: Program) -> None:
    for statement, name, found in find(program, _FORMULA, where=_is_activation):
        if not statement.mutated and (operands := _operands(program, found)):
            inputs, options, whole = operands
            if len(options) > 1 or not _fuse_with_projection(program, name, whole, inputs, options):
                call = program.call(
                    activate_pair if len(inputs) == 2 else activate, *inputs, **options
                )
                program.replace([statement], f"{name} = {call}")
            absorb(program, whole)
            require_runnable(program)
            program.note(fused="gate" if options["activation"] == "'sigmoid'" else "activation")


def _fuse_for_experts(program: Program) -> None:
    """Replaces the whole of the experts' `_apply_gate` by one call.

    In the `STEP` parameter, its caller passes further options for `gated_activation`.
    """
    (result, *others), packed = program.returned(), program.parameters[0]
    found = None if others else match(program, _FORMULA, result, where=_is_activation)
    operands = found and _operands(program, found)
    statement = program.definer(result)
    if operands and statement and operands[0] == [packed]:
        call = program.call(activate, packed, f"**{STEP}", **operands[1])
        program.replace([statement], f"{result} = {call}")
        absorb(program, operands[2])
        program.note(fused="activation")


def activate(x: Tensor, **options: Any) -> Tensor:
    return seamops.gated_activation(x, **options)


def activate_pair(gate: Tensor, up: Any, **options: Any) -> Tensor:
    return seamops.gated_activation(alike(gate, up), **options)


def activate_or_defer(
    gate: Tensor, up: Tensor, *linears: Any, activation: str
) -> Tensor | _Deferred:
    if _consuming.may_consume(gate, up, *linears):
        return gate, up, activation
    return activate_pair(gate, up, activation=activation)


def project(activated: Tensor | _Deferred, linear: Any) -> Tensor:
    if not isinstance(activated, tuple):
        return linear(activated)
    gate, up, activation = activated
    return _consuming.ProjectedActivation.apply(*alike(gate, up), linear.weight, activation)


MLP = Kind("MLP", (fuse, _projections.merge_in_mlp))
EXPERTS_GATE = Kind("experts", (_fuse_for_experts,), method="_apply_gate")
