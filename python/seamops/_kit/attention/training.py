"""The descriptions of `qkv_norm_rope`, the prologue for training, and of its backward."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._kit import references
from seamops._kit.accuracy import Expected
from seamops._kit.attention import reference, workloads
from seamops._kit.attention.gradients import expect_gradients
from seamops._kit.attention.inputs import (
    EVERY_OPTION,
    USUAL,
    Norms,
    Rotary,
    Variant,
    describe,
    fill,
    qkv_parameter,
)
from seamops._kit.attention.verify import check_results
from seamops._kit.batches import take_rows
from seamops._kit.cases.case import output, tensor
from seamops._kit.operators import AnyFloat, Arguments, Batch, Float, Index, Operator, Pick, require

_DIFFERENTIABLE = ("qkv", "qkv_k", "qkv_v", "q_gamma", "k_gamma")


@dataclass(frozen=True)
class Layer:
    """The options that `qkv_norm_rope` and its backward share."""

    q_heads: int = 4
    kv_heads: int = 2
    width: int = 128
    v_width: int = 0
    dtype: Float = "bfloat16"
    table_dtype: AnyFloat = "float32"
    gamma_dtype: Literal[AnyFloat, "same"] = "same"
    index_dtype: Index = "int64"
    qkv: Literal["heads", "separate"] = "separate"
    rotary: Rotary = "full"
    pairing: Literal["neox", "gptj"] = "neox"
    positions: Literal["given", "mrope", "mrope-interleaved"] = "given"
    norms: Norms = "qk"
    gamma_offset: float = 0.0
    norm_after_rope: bool = False


_LAYER = Layer()


def _describe_training(
    tokens: int = 16, layer: Layer = _LAYER, variant: Variant = USUAL
) -> Arguments:
    options = asdict(layer)
    del options["gamma_dtype"]
    args = describe(tokens, **options, destination="out", variant=variant)
    for name in ("q_gamma", "k_gamma"):
        if name in args and layer.gamma_dtype != "same":
            args[name] = tensor(layer.gamma_dtype, *args[name].shape)
    args["kv_heads"] = layer.kv_heads if layer.qkv == "heads" else None
    return {name: value for name, value in args.items() if value is not None}


def _describe_backward(
    tokens: int = 16,
    layer: Layer = _LAYER,
    variant: Variant = USUAL,
    gradients: Literal["all", "rows", "weights"] = "all",
) -> Arguments:
    """As the function's backward calls it: with only the inputs that are normed."""
    args = _describe_training(tokens, layer, variant)
    dtype, qkv, norms = layer.dtype, layer.qkv, layer.norms
    args |= {f"grad_{name}": tensor(dtype, *args.pop(f"{name}_out").shape) for name in "qkv"}
    if qkv == "separate" and not variant.v_norm:
        del args["grad_v"], args["qkv_v"]
    outputs = {
        f"grad_{name}": output(args[name].dtype, *args[name].shape)
        for name in _DIFFERENTIABLE
        if name in args and gradients in ("all", "weights" if "gamma" in name else "rows")
    }
    require(bool(outputs), "some gradient is wanted")
    if qkv == "separate":
        unread = [source for name, source in (("q", "qkv"), ("k", "qkv_k")) if name not in norms]
    else:
        unread = ["qkv"] if norms == "none" and not variant.v_norm else []
    return args | dict.fromkeys(unread) | outputs


def _judge_training(before: Arguments, after: Arguments) -> None:
    args = before | qkv_parameter(before)
    v = reference.split(args)[2] if after["v_out"] is None else after["v_out"]
    check_results(args, (after["q_out"], after["k_out"], v))


def _expect_gradients(args: Arguments, grads: dict[str, Tensor]) -> dict[str, Expected]:
    return expect_gradients(args | qkv_parameter(args), grads)


def _judge_backward(before: Arguments, after: Arguments) -> None:
    grads = {f"{name}_out": before[f"grad_{name}"] for name in "qkv"}
    inputs = before["qkv"], before["qkv_k"], before["qkv_v"]
    # An input that is not normed does not show in its gradient, so any values stand for it.
    stand_ins = [before["grad_k"] if grad is None else grad for grad in grads.values()]
    qkv: Any = [other if x is None else x for x, other in zip(inputs, stand_ins, strict=True)]
    if before["kv_heads"] is not None:
        qkv = torch.cat(stand_ins, dim=1) if inputs[0] is None else inputs[0]
    references.judge_backward(after, expect_gradients(before | {"qkv": qkv}, grads))


def _table_moved(args: Arguments) -> dict[str, int]:
    if args["cos_sin"] is None:
        return {}
    return {"cos_sin": reference.table_bytes_read(args, args["positions"])}


def _moved_in_training(args: Arguments) -> dict[str, int]:
    """An unchanged V need not move."""
    moved = _table_moved(args)
    if not args["v_norm"]:
        q, k, _ = reference.split(args | qkv_parameter(args))
        moved |= {"qkv": q.nbytes + k.nbytes, "qkv_k": 0, "qkv_v": 0, "v_out": 0}
    return moved


def _moved_in_backward(args: Arguments) -> dict[str, int]:
    """Of a packed qkv, only what is normed is read."""
    moved = _table_moved(args)
    if args["kv_heads"] is not None and args["qkv"] is not None:
        normed = args["q_gamma"] is not None, args["k_gamma"] is not None, args["v_norm"]
        parts = zip(reference.split(args), normed, strict=True)
        moved["qkv"] = sum(part.nbytes for part, is_read in parts if is_read)
    return moved


def _by_tokens(*names: str) -> Batch:
    def batch(args: Arguments, pick: Pick) -> Arguments:
        index = pick(len(args[names[0]]))
        taken = take_rows(args, index, *names, "qkv", "qkv_k", "qkv_v", "q_multiplier")
        if args["positions"] is not None:
            taken["positions"] = args["positions"][..., index]
        return taken

    return batch


_TRAINING_SAMPLES: list[dict[str, Any]] = [
    {"tokens": 6, "width": 64},
    {"qkv": "heads", "width": 32, "norms": "k", "pairing": "gptj", "positions": "mrope"},
    {"width": 64, "v_width": 32, "rotary": "half", "gamma_dtype": "float32"} | EVERY_OPTION,
    {"width": 10, "qkv": "heads", "dtype": "float32", "norm_after_rope": True, "v_norm": True},
]

OPERATORS = [
    Operator(
        "qkv_norm_rope",
        _describe_training,
        fill=fill,
        samples=_TRAINING_SAMPLES,
        parameters=qkv_parameter,
        judge=_judge_training,
        differentiable=_DIFFERENTIABLE,
        gradients=_expect_gradients,
        batch=_by_tokens("q_out", "k_out", "v_out"),
        moved=_moved_in_training,
        workloads=workloads.training_rows,
    ),
    Operator(
        "qkv_norm_rope_backward",
        _describe_backward,
        fill=fill,
        samples=_TRAINING_SAMPLES,
        judge=_judge_backward,
        batch=_by_tokens("grad_q", "grad_k", "grad_v", "grad_qkv", "grad_qkv_k", "grad_qkv_v"),
        moved=_moved_in_backward,
        workloads=workloads.backward_rows,
    ),
]
