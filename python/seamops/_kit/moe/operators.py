"""The MoE operators under the kit's cases."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

from seamops import Routing
from seamops._kit.cases.case import output, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.moe import verify
from seamops._kit.operators import AnyFloat, Arguments, Float, Index, Operator, require

_ROUTING = [member.name for member in dataclasses.fields(Routing)]


def _describe_route(
    tokens: int = 16,
    top_k: int = 2,
    experts: int = 8,
    local: Literal["all", "half"] = "all",
    align: int = 1,
    capacity: int = 0,
    index_dtype: Index = "int64",
) -> Arguments:
    """A `capacity` of 0 stands for none."""
    require(align > 0, "align is at least 1")
    own = experts if local == "all" else experts // 2
    rows = -(-(tokens * top_k + own * (align - 1)) // align) * align
    shapes = (tokens, top_k), (rows,), (rows,), (own + 1,), (own,)
    return {
        "expert_ids": tensor(index_dtype, tokens, top_k),
        "num_experts": experts,
        "align": align,
        "capacity": capacity or None,
        "local_experts": None if local == "all" else (experts - own, experts),
        **{name: output("int32", *shape) for name, shape in zip(_ROUTING, shapes, strict=True)},
    }


def _fill_route(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    ids = draw.integers(0, args["num_experts"] + draw.edge, args["expert_ids"].shape)
    return {"expert_ids": draw.some_skipped(ids)}


def _judge_route(before: Arguments, after: Arguments) -> None:
    inputs = {name: value for name, value in before.items() if name not in _ROUTING}
    verify.verify_route(inputs, lambda **_: Routing(**{name: after[name] for name in _ROUTING}))


def _describe_dispatch(
    tokens: int = 16,
    top_k: int = 2,
    width: int = 256,
    padding_rows: int = 0,
    dtype: Float = "bfloat16",
) -> Arguments:
    rows = tokens * top_k + padding_rows
    return {
        "x": tensor(dtype, tokens, width),
        "routing_token_table": tensor("int32", tokens, top_k),
        "routing_source": tensor("int32", rows),
        "out": output(dtype, rows, width),
    }


def _describe_dispatch_fp8(
    tokens: int = 16,
    top_k: int = 2,
    width: int = 256,
    padding_rows: int = 0,
    dtype: Float = "bfloat16",
    block: int = 128,
    scale_dtype: Literal["float32", "float8_e8m0fnu"] = "float32",
) -> Arguments:
    require(block > 0, "block is at least 1")
    rows = tokens * top_k + padding_rows
    return _describe_dispatch(tokens, top_k, width, padding_rows, dtype) | {
        "block": block,
        "scale_dtype": scale_dtype,
        "out": output("float8_e4m3fn", rows, width),
        "scales_out": output(scale_dtype, rows, -(-width // block)),
    }


def _token_table(shape: torch.Size, rows: int, draw: Draw) -> Tensor:
    """Names as many rows as it can, each once."""
    table = torch.full([shape.numel()], -1)
    used = min(len(table), rows)
    table[draw.permutation(len(table), used)] = draw.permutation(rows, used)
    return draw.some_skipped(table.view(shape))


def _fill_dispatch(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    source = torch.full(args["routing_source"].shape, -1)
    table = _token_table(args["routing_token_table"].shape, len(source), draw)
    (choices,) = (table.flatten() >= 0).nonzero(as_tuple=True)
    source[table.flatten()[choices]] = choices
    return {"routing_token_table": table, "routing_source": source}


def _dispatched(args: Arguments) -> Arguments:
    tables = {name: args.get(f"routing_{name}", torch.empty(0)) for name in _ROUTING}
    return {"x": args["x"], "routing": Routing(**tables)}


def _judge_dispatch(before: Arguments, after: Arguments) -> None:
    verify.verify_dispatch(_dispatched(before), None, lambda **_: after["out"])


def _judge_dispatch_fp8(before: Arguments, after: Arguments) -> None:
    inputs = _dispatched(before) | {"block": before["block"]}
    verify.verify_dispatch_fp8(inputs, lambda **_: (after["out"], after["scales_out"]))


def _describe_combine(
    tokens: int = 16,
    top_k: int = 2,
    width: int = 256,
    table_width: int = 0,
    dtype: Float = "bfloat16",
    score_dtype: Literal[AnyFloat, "none"] = "float32",
    index_dtype: Index = "int32",
    scale: float = 1.0,
    residual: bool = False,
) -> Arguments:
    """A `table_width` above `top_k` gives a table that is mostly -1."""
    table = tokens, max(table_width, top_k)
    return {
        "rows": tensor(dtype, tokens * top_k, width),
        "token_table": tensor(index_dtype, *table),
        "score_table": None if score_dtype == "none" else tensor(score_dtype, *table),
        "scale": scale,
        "residual": tensor(dtype, tokens, width) if residual else None,
        "out": output(dtype, tokens, width),
    }


def _describe_combine_backward(
    tokens: int = 16,
    top_k: int = 2,
    width: int = 256,
    table_width: int = 0,
    dtype: Float = "bfloat16",
    score_dtype: Literal[AnyFloat, "none"] = "float32",
    index_dtype: Index = "int32",
    scale: float = 1.0,
    gradients: Literal["both", "rows", "scores"] = "both",
) -> Arguments:
    require(score_dtype != "none" or gradients == "rows", "the scores' gradient needs scores")
    args = _describe_combine(
        tokens, top_k, width, table_width, dtype, score_dtype, index_dtype, scale
    )
    del args["residual"], args["out"]
    return {
        "grad": tensor(dtype, tokens, width),
        **args,
        "rows": None if gradients == "rows" else args["rows"],
        "grad_rows": None if gradients == "scores" else output(dtype, *args["rows"].shape),
        "grad_scores": None
        if gradients == "rows"
        else output(score_dtype, *args["token_table"].shape),
    }


def _rows(args: Arguments) -> Tensor:
    """The backward needs their values only for the scores' gradient."""
    return torch.zeros_like(args["grad_rows"]) if args["rows"] is None else args["rows"]


def _fill_combine(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    shape, rows = args["token_table"].shape, len(_rows(args))
    table = _token_table(shape, rows, draw)
    if draw.edge:  # rows that several entries name
        table = torch.where(table >= 0, draw.integers(0, rows, shape), table)
    return {"token_table": table} | (
        {} if args["score_table"] is None else {"score_table": draw.uniform(shape)}
    )


def _judge_combine(before: Arguments, after: Arguments) -> None:
    inputs = {name: value for name, value in before.items() if name != "out"}
    verify.check_combine({"out": after["out"]}, inputs, None)


def _judge_combine_backward(before: Arguments, after: Arguments) -> None:
    inputs = {name: before[name] for name in ("token_table", "score_table", "scale")}
    results = {"rows": after["grad_rows"], "score_table": after["grad_scores"]}
    given = {name: result for name, result in results.items() if result is not None}
    verify.check_combine(given, inputs | {"rows": _rows(before)}, before["grad"])


def _moved_by_combine(args: Arguments) -> dict[str, int]:
    rows, table = args["rows"], args["token_table"]
    return (
        {}
        if rows is None
        else {"rows": len(table[table >= 0].unique()) * rows.shape[1] * rows.itemsize}
    )


OPERATORS = [
    Operator("moe_route", _describe_route, _judge_route, _fill_route),
    Operator("moe_dispatch", _describe_dispatch, _judge_dispatch, _fill_dispatch),
    Operator("moe_dispatch_fp8", _describe_dispatch_fp8, _judge_dispatch_fp8, _fill_dispatch),
    Operator("moe_combine", _describe_combine, _judge_combine, _fill_combine, _moved_by_combine),
    Operator(
        "moe_combine_backward",
        _describe_combine_backward,
        _judge_combine_backward,
        _fill_combine,
        _moved_by_combine,
    ),
]
