"""Runs each MoE operator, and holds its results and gradients to the reference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import seamops
from seamops import Quantization, Routing
from seamops._kit import accuracy, quantized
from seamops._kit.accuracy import Expected
from seamops._kit.gradients import differentiate
from seamops._kit.moe import reference

Arguments = dict[str, Any]


def verify_route(args: Arguments, route: Callable[..., Routing] = seamops.moe_route) -> None:
    actual, expected = route(**args), reference.route(**args)
    seamops.synchronize()
    for field in dataclasses.fields(Routing):
        accuracy.check_same_bits(
            field.name, getattr(actual, field.name), getattr(expected, field.name)
        )


def verify_dispatch(
    args: Arguments,
    grad: Tensor | None = None,
    dispatch: Callable[..., Tensor] = seamops.moe_dispatch,
) -> None:
    """With `grad`, the gradient too."""
    actual = differentiate(dispatch, args, grad)
    accuracy.check_same_bits("out", actual["out"], reference.dispatch(**args))
    if grad is not None:
        terms = args["routing"].token_table.shape[1]
        _check_sums({"x": actual["x"]}, reference.dispatch, args, grad, {"x": terms})


def verify_dispatch_fp8(
    args: Arguments, dispatch: Callable[..., tuple[Tensor, Tensor]] = seamops.moe_dispatch_fp8
) -> None:
    values = reference.dispatch(args["x"], args["routing"])
    rows, scales = dispatch(**args)
    seamops.synchronize()
    quantization = Quantization(
        torch.float8_e4m3fn if args.get("out") is None else args["out"].dtype,
        block=args.get("block", 128),
        scale_dtype=args.get("scale_dtype") or torch.float32,
    )
    quantized.check("rows", rows, scales, quantization, Expected.unchanged(values))


def verify_combine(
    args: Arguments,
    grad: Tensor | None = None,
    combine: Callable[..., Tensor] = seamops.moe_combine,
) -> None:
    """With `grad`, the gradients too."""
    check_combine(differentiate(combine, args, grad), args, grad)


def check_combine(actual: dict[str, Tensor], args: Arguments, grad: Tensor | None) -> None:
    """`actual` has the result as "out", or gradients under their arguments' names."""
    table, (row_count, width) = args["token_table"], args["rows"].shape
    t, j = (table >= 0).nonzero(as_tuple=True)
    pairs, counts = (t * row_count + table[t, j]).unique(return_counts=True)
    # With no scores, a token that names a row n times adds one term n times. Those roundings all go
    # one way, so they add up as n² independent ones would.
    if args.get("score_table") is None:
        counts = counts.square()
    terms = {
        "out": counts.new_zeros(len(table)).index_add(0, pairs // row_count, counts)[:, None],
        "rows": counts.new_zeros(row_count).index_add(0, pairs % row_count, counts)[:, None],
        "score_table": width,
        "residual": 0,
    }
    _check_sums(actual, reference.combine, args, grad, terms)


def _check_sums(
    actual: dict[str, Tensor],
    linear: Callable[..., Tensor],
    args: Arguments,
    grad: Tensor | None,
    terms: dict[str, Any],
) -> None:
    """`linear` is linear in each float, so on their magnitudes it gives the sums' magnitudes."""

    def run(
        convert: Callable[[Tensor], Tensor], scale: Callable[[float], float] = float
    ) -> dict[str, Tensor]:
        converted = {
            name: convert(value) if torch.is_tensor(value) and value.is_floating_point() else value
            for name, value in args.items()
        }
        if "scale" in args:
            converted["scale"] = scale(args["scale"])
        return differentiate(linear, converted, None if grad is None else convert(grad))

    exact, plain = run(Tensor.double), run(Tensor.float)
    magnitudes = run(lambda tensor: tensor.double().abs(), abs)
    for name, result in actual.items():
        expected = Expected.sum_of(exact[name], plain[name], magnitudes[name], terms[name])
        accuracy.check_rounded(
            name if name == "out" else f"the gradient of {name}", result, expected
        )
