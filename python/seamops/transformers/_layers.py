"""Decoder layers: each residual add goes into the norm after it, in this layer or the next."""

import ast
from typing import Any

from torch import Tensor, nn

import seamops
from seamops.transformers import _norms, _projections
from seamops.transformers._classes import method_of
from seamops.transformers._norms import Norm, norm_of
from seamops.transformers._rewriting.methods import Kind
from seamops.transformers._rewriting.patterns import Match, absorb, find, match
from seamops.transformers._rewriting.program import STEP, Account, Program
from seamops.transformers._state import ABSORBED, record
from seamops.transformers._step import STEP_KEYWORD, Step, is_called_directly, takes_step
from seamops.transformers._support import alike, require_runnable

_AHEAD = "last add, with the next layer's norm"
_LAST = Account(missed=(_AHEAD,))
_APART = _LAST._replace(stock=("hooks, checkpointing or other code follow its last add",))


def _fuse_adds(program: Program) -> None:
    for statement, normed, found in find(program, "own(NORM)((SUM := RESIDUAL + X))"):
        norm, total = _norms.take_over(program, found["NORM"]), program.definer(found["SUM"])
        if norm is None or total is None or total.mutated or not _is_tensor(program, found):
            continue
        term, inside = _term(program, found["X"], norm[0])
        call = program.call(add_norm, norm[0], found["RESIDUAL"], *term)
        if program.replace([total, statement], f"{normed}, {found['SUM']} = {call}"):
            _note(program, inside)
            program.note(fused="add and norm", absorbed=found["NORM"].removeprefix("self."))


def _fuse_across_layers(program: Program) -> None:
    result, hidden = program.returned()[0], program.parameters[0]
    first_norms = f"own(NORM)((INPUT := either({hidden}, {hidden}.to(DTYPE))))"
    firsts = list(find(program, first_norms, where=lambda found: "norm" in found["NORM"]))
    last, total = match(program, "RESIDUAL + X", result), program.definer(result)
    if len(firsts) != 1 or last is None or total is None or total.mutated:
        return
    first, normed, found = firsts[0]
    norm = _norms.take_over(program, found["NORM"])
    if norm is None or not _is_tensor(program, last) or program.users(result):
        return
    name = found["NORM"].removeprefix("self.")
    term, inside = _term(program, last["X"], norm[0])
    call = program.call(add_ahead, STEP, "self", repr(name), last["RESIDUAL"], *term)
    program.replace([total], f"{result} = {call}")
    call = program.call(first_norm, STEP, found["NORM"], found["INPUT"])
    program.replace([first], f"{normed} = {call}")
    _note(program, inside)
    program.note(fused=_AHEAD)


def _is_tensor(program: Program, found: Match) -> bool:
    """Whether the residual is the layer's input, or was computed in the layer."""
    return found["RESIDUAL"] in program.parameters or bool(program.definer(found["RESIDUAL"]))


def _term(program: Program, x: str, norm: str) -> tuple[tuple[str, str, str], Match]:
    """What is added, as a tensor, a number that scales it, and a norm that it goes through."""
    if (found := match(program, "X * own(SCALE)", x)) and program.is_number(found["SCALE"]):
        return (found["X"], found["SCALE"], "None"), found
    if found := match(program, "own(NORM)(X)", x):
        name, inner = _norms.take_over(program, found["NORM"]) or ("", None)
        if (
            inner
            and program.holds(f"{name}.gamma is not None")
            and _norms.agree(program, name, norm)
        ):
            return (found["X"], "1.0", name), found
    return (x, "1.0", "None"), Match()


def _note(program: Program, term: Match) -> None:
    absorb(program, term)
    require_runnable(program)
    if path := term.get("NORM"):
        program.note(fused="sandwich norm", absorbed=path.removeprefix("self."))


def _pass_step_on(program: Program) -> None:
    """Passes the Step on to the layer's attention.

    An MLP that merges its projections is given True under the same keyword if the call has a cache,
    and otherwise None.
    """
    cache = _projections.cache_parameter(program)
    for node in (node for each in program.statements for node in each.nodes):
        for call in ast.walk(node):
            match call:
                case ast.Call(ast.Attribute(ast.Name("self"), name)) if "norm" not in name:
                    taken = program.call(step_taken_by, "self", repr(name))
                    when = program.evaluate(taken)
                    program.guard(f"{taken} == {when!r}")
                    if when == "always":
                        program.add_keyword(call, STEP_KEYWORD, STEP)
                    elif when and cache:
                        program.add_keyword(
                            call, STEP_KEYWORD, f"None if {cache} is None else True"
                        )


def step_taken_by(layer: Any, name: str) -> str | None:
    child = layer._modules.get(name)
    if not takes_step(child):
        return None
    if method_of(child).kind.name == "attention":
        return "always"
    return "with a cache" if _projections.is_wanted(child) else None


KIND = Kind("layer", (_fuse_adds, _fuse_across_layers, _pass_step_on))


def add_norm(
    norm: Norm, residual: Tensor, x: Any, x_scale: float, x_norm: Norm | None
) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    residual, x = alike(residual, x if x_norm is None else x_norm.cast(x))
    normed, total = seamops.add_rms_norm(
        x,
        residual,
        norm.gamma,
        eps=norm.eps,
        gamma_offset=norm.offset,
        x_scale=x_scale,
        x_gamma=None if x_norm is None else x_norm.gamma,
    )
    return norm.cast(normed), total


def add_ahead(
    step: Step | None,
    layer: nn.Module,
    name: str,
    residual: Tensor,
    x: Any,
    x_scale: float,
    x_norm: Norm | None,
) -> Tensor:
    """The layer's result. Where it can, the same kernel does the next layer's norm called `name`.

    The sum has the same bits either way, and so has its norm.
    """
    successor = None if step is None else step.successors.get(layer)
    if step is not None and type(successor) is type(layer) and _is_chained(layer, successor):
        module = getattr(successor, name)
        norm = norm_of(module)
        if norm is not None and (x_norm is None or (x_norm.eps, x_norm.offset) == norm[1:3]):
            normed, total = add_norm(norm, residual, x, x_scale, x_norm)
            step.ahead = total, module, normed
            return total
    is_last = step is not None and len(step.successors) > 0 and successor is None
    record(layer, _LAST if is_last else _APART)
    if x_norm is None and x_scale == 1:
        return residual + x
    unused = Norm(None, 1.0, 0.0, False) if x_norm is None else x_norm
    return add_norm(unused, residual, x, x_scale, x_norm)[1]


def _is_chained(layer: Any, successor: Any) -> bool:
    return is_called_directly(layer) and is_called_directly(successor)


def first_norm(step: Step | None, norm: nn.Module, x: Tensor) -> Tensor:
    if step is not None and step.ahead is not None:
        total, module, normed = step.ahead
        step.ahead = None
        if total is x and module is norm:
            record(norm, ABSORBED)
            return normed
    return norm(x)
