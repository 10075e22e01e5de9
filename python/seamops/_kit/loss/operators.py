"""The descriptions of the loss and its backward."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._kit import accuracy
from seamops._kit.batches import take_rows
from seamops._kit.cases.case import output, rows_shape, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.loss import reference, workloads
from seamops._kit.operators import Arguments, Float, Index, Operator, Pick, require

Reduction = Literal["mean", "sum", "none"]


def _describe(
    tokens: int = 16,
    width: int = 1001,
    groups: int = 0,
    dtype: Float = "bfloat16",
    index_dtype: Index = "int64",
    ignore_index: float = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float = math.inf,
    other_classes: int = 0,
    with_stats: bool = False,
) -> Arguments:
    """The logits are a chunk if there are `other_classes`, half of which come before them."""
    require(0 <= label_smoothing <= 1, "label_smoothing is from 0 to 1")
    require(softcap > 0, "softcap is more than 0")
    require(width + other_classes > 0, "PyTorch's loss needs a class")
    *rows, _ = rows_shape(tokens, groups, width)
    args = {
        "logits": tensor(dtype, *rows, width),
        "target": tensor(index_dtype, *rows),
        "ignore_index": int(ignore_index),
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "logit_scale": logit_scale,
        "softcap": -1.0 if softcap == math.inf else softcap,
        "stats": output("float32", *rows, 3) if with_stats or other_classes else None,
    }
    if other_classes:
        return args | {"first_class": other_classes // 2, "classes": width + other_classes}
    return args | {
        "loss": output("float32", *(rows if reduction == "none" else ())),
        "count": output("int64") if with_stats and reduction == "mean" else None,
    }


def _describe_backward(
    tokens: int = 16,
    width: int = 1001,
    groups: int = 0,
    dtype: Float = "bfloat16",
    index_dtype: Index = "int64",
    ignore_index: float = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float = math.inf,
    other_classes: int = 0,
) -> Arguments:
    formula = ignore_index, reduction, label_smoothing, logit_scale, softcap
    args = _describe(tokens, width, groups, dtype, index_dtype, *formula, other_classes)
    rows = args["target"].shape
    return {name: args[name] for name in args if name not in ("reduction", "loss")} | {
        "grad": tensor("float32", *(rows if reduction == "none" else ())),
        "stats": tensor("float32", *rows, 3),
        "count": tensor("int64") if reduction == "mean" else None,
        "grad_logits": output(dtype, *rows, width),
    }


def _fill_target(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    """Some rows are ignored, but not the first."""
    shape = args["target"].shape
    target = draw.integers(0, args["classes"] or args["logits"].shape[-1], shape)
    ignored = draw.integers(0, 5, shape) == 0
    ignored.view(-1)[:1] = False
    return {"target": target.masked_fill(ignored | (target < 0), args["ignore_index"])}


def _fill_backward(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    """The formula holds for any statistics. These are of the size that a row's would be."""
    stats = draw.uniform(args["stats"].shape) + torch.tensor([2 * abs(args["logit_scale"]), 1, 0])
    count = {} if args["count"] is None else {"count": draw.integers(1, 100, ())}
    return _fill_target(args, draw) | {"stats": stats, **count}


def _parameters(args: Arguments) -> Arguments:
    softcap = args["softcap"]
    return {"softcap": None if not isinstance(softcap, Tensor) and softcap == -1 else softcap}


def _judge(before: Arguments, after: Arguments) -> None:
    if after["loss"] is not None:
        accuracy.check_rounded("loss", after["loss"], reference.expect_loss(before))
    if after["stats"] is not None:
        accuracy.check_rounded("stats", after["stats"], reference.expect_stats(before))
    if after["count"] is not None:
        kept = before["target"].long() != before["ignore_index"]
        accuracy.check_same_bits("count", after["count"], kept.sum())


def _judge_backward(before: Arguments, after: Arguments) -> None:
    accuracy.check_rounded("grad_logits", after["grad_logits"], reference.expect_backward(before))


def _batch(args: Arguments, pick: Pick) -> Arguments:
    """Scalars, such as the count and a reduced loss's gradient, stay those of the whole batch."""
    require(args.get("loss") is None or args["loss"].dim() > 0, "a reduction is across rows")
    names = "logits", "target", "loss", "stats", "grad", "grad_logits"
    by_row = [name for name in names if args.get(name) is not None and args[name].dim() > 0]
    return take_rows(args, pick(len(args["logits"])), *by_row)


def _moved(args: Arguments) -> dict[str, int]:
    """An ignored row is not read."""
    logits, kept = args["logits"], args["target"].long() != args["ignore_index"]
    return {"logits": int(kept.sum()) * logits.shape[-1] * logits.itemsize}


_OPTIONS = {"label_smoothing": 0.1, "logit_scale": 1.7, "softcap": 3.0}
_SAMPLES: list[dict[str, Any]] = [
    {},
    {"reduction": "none", "width": 203, "dtype": "float32", "index_dtype": "int32"},
    _OPTIONS | {"reduction": "none", "tokens": 5, "groups": 2, "width": 136, "dtype": "float16"},
    _OPTIONS | {"other_classes": 50, "width": 72},
]

OPERATORS = [
    Operator(
        "cross_entropy",
        _describe,
        fill=_fill_target,
        samples=[*_SAMPLES, {"with_stats": True, "width": 64}],
        parameters=_parameters,
        internal=("first_class", "classes", "stats", "count"),
        judge=_judge,
        differentiable=("logits",),
        gradients=reference.expect_gradients,
        batch=_batch,
        moved=_moved,
        workloads=workloads.rows,
    ),
    Operator(
        "cross_entropy_backward",
        _describe_backward,
        fill=_fill_backward,
        samples=[_SAMPLES[0], *_SAMPLES[2:]],
        judge=_judge_backward,
        batch=_batch,
        moved=_moved,
    ),
]
