"""Attention: the Q and K norms, RoPE and the cache write become one call of the prologue."""

import importlib
from typing import NamedTuple

from seamops.transformers import (
    _activations,
    _angles,
    _caches,
    _classes,
    _latent,
    _norms,
    _one_token,
    _projections,
    _rope,
)
from seamops.transformers._prologue import prologue
from seamops.transformers._rewriting.methods import Kind
from seamops.transformers._rewriting.patterns import Match, absorb, find, match
from seamops.transformers._rewriting.program import STEP, Program, Statement
from seamops.transformers._rope import Rotation

_MAX_HEAD_WIDTH = 512
_CAST = "either(TURNED.to(DTYPE), TURNED.type_as(ANY))"  # back from the angles' dtype
# Where a norm may be, on the way from a projection to heads that are first or not.
_NORMED = {
    False: "own(NORM)(HEADS)",
    True: """either(
        own(NORM)(HEADS).transpose(1, 2),
        own(NORM)(HEADS.transpose(1, 2)),
        own(NORM)((FLAT := own(PROJECTION)(INPUT))).view(SHAPE).transpose(1, 2),
    )""",
}


class _Input(NamedTuple):
    """Q, K or V as `[batch, tokens, heads, width]`, with the name of a norm still to be done."""

    source: str
    found: Match
    norm: str | None = None


def _plain_input(program: Program, value: str, is_head_first: bool) -> _Input:
    if not is_head_first:
        return _Input(value, Match())
    found = match(program, "HEADS.transpose(1, 2)", value)
    return _Input(found["HEADS"], found) if found else _Input(f"{value}.transpose(1, 2)", Match())


def _normed_input(program: Program, value: str, is_head_first: bool, gamma: bool) -> _Input | None:
    """`gamma` says whether the norm has to have one, or has to have none."""
    found = match(program, _NORMED[is_head_first], value, where=lambda m: "norm" in m["NORM"])
    norm = found and _norms.take_over(program, found["NORM"])
    if not found or not norm or program.holds(f"{norm[0]}.gamma is not None") != gamma:
        return None
    if found.get("FLAT"):
        return _Input(f"{found['FLAT']}.view({found['SHAPE']})", found, norm[0]) if gamma else None
    return _Input(found["HEADS"], found, norm[0])


def _q_and_k(program: Program, turned: list[Rotation]) -> list[_Input]:
    places = [(each.found["X"], each.is_head_first) for each in turned]
    found = [_normed_input(program, *place, gamma=True) for place in places]
    normed = [each for each in found if each is not None]
    across = [each for each in normed if each.found.get("FLAT")]
    if len(normed) == len(turned) and len(across) in (0, 2):
        if _norms.agree(program, str(normed[0].norm), str(normed[-1].norm)):
            return normed
        program.warn("its Q and K norms differ in epsilon")
    return [_plain_input(program, *place) for place in places]


def _cache_write(program: Program, k: Rotation) -> tuple[Statement, str, Match] | None:
    """The update of the cache, if K goes there and nowhere else, with the steps on its way."""
    keys = "TURNED" if k.is_head_first else "TURNED.transpose(1, 2)"
    for statement, name, found in find(program, _caches.UPDATE):
        value, way = found["K"], frozenset[str]()
        for pattern in (keys, _CAST):
            if step := match(program, pattern, value):
                value, way = step["TURNED"], way | step.inside
        passed = [program.definer(each) for each in way]
        users = [user for each in (k.name, *way) for user in program.users(each)]
        if value == k.name and all(user is statement or user in passed for user in users):
            return statement, name, Match(found.bound, way)
    return None


def _fuse_prologue(program: Program) -> None:
    if _angles.PARAMETER not in program.parameters or _angles.FUSED in program.account.fused:
        return
    turned = _rope.rotations(program)
    angles = _angles.source_of(program, turned)
    if angles is None:
        if f"{_angles.PARAMETER} is None" not in program.guards and not program.account.warnings:
            program.note(stock="it applies no RoPE, or none that seamops recognises")
        return
    if hasattr(program.module, "head_dim") and not program.holds(
        f"self.head_dim % 2 == 0 and self.head_dim <= {_MAX_HEAD_WIDTH}"
    ):
        program.warn(f"its head width is odd or above {_MAX_HEAD_WIDTH}")
        return

    inputs = _q_and_k(program, turned)
    write = _cache_write(program, turned[1]) if len(turned) == 2 else None
    q, k, v = program.fresh("q"), program.fresh("k"), program.fresh("v")
    options = {"norms": f"({inputs[0].norm}, {inputs[-1].norm if len(turned) == 2 else None})"}
    old = [each.statement for each in turned]
    results = [f"{turned[0].name} = {q}{'.transpose(1, 2)' * turned[0].is_head_first}"]
    if write:
        statement, name, update = write
        values = _values(program, update["V"], inputs[0].norm)
        inputs.append(values)
        options |= {"v_norm": str(bool(values.norm)), "cache": _caches.source_of(update)}
        old += [statement, *filter(None, map(program.definer, update.inside))]
        results.append(f"{name} = {k}, {v}")
    elif len(turned) == 2:
        results.append(f"{turned[1].name} = {k}{'.transpose(1, 2)' * turned[1].is_head_first}")
    call = program.call(
        prologue, "self", STEP, angles, *(each.source for each in inputs), **options
    )
    if not program.replace(old, "\n".join([f"{q}, {k}, {v} = {call}", *results])):
        program.note(stock="it uses Q or K before the prologue could have made them")
        return

    absorb(program, *(each.found for each in turned), *(each.found for each in inputs))
    _angles.note_fused(program, turned[0].form)
    for each, label in zip(inputs, ("Q and K norms", "Q and K norms", "V norm"), strict=False):
        if each.norm:
            program.note(fused=label, absorbed=each.found["NORM"].removeprefix("self."))


def _values(program: Program, value: str, q_norm: str | None) -> _Input:
    normed = _normed_input(program, value, True, gamma=False) if q_norm else None
    if normed and program.holds(f"{normed.norm}.eps == {q_norm}.eps"):
        return normed
    return _plain_input(program, value, True)


KIND = Kind(
    "attention",
    (
        _latent.fuse,
        _fuse_prologue,
        _activations.fuse,
        _one_token.fuse,
        _projections.merge_in_attention,
    ),
    optional=(_angles.PARAMETER,),
)

# The classes that release 0.1 gave to attention modules, which its pickles name.
_RELEASED = {
    "Llama": "llama",
    "Mistral": "mistral",
    "Mixtral": "mixtral",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3Moe": "qwen3_moe",
}


def __getattr__(name: str) -> type:
    for prefix, model_type in _RELEASED.items():
        if name == f"Seamops{prefix}Attention":
            file = importlib.import_module(
                f"transformers.models.{model_type}.modeling_{model_type}"
            )
            return _classes.subclass(getattr(file, f"{prefix}Attention"), KIND)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
