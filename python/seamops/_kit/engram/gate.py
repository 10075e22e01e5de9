"""The descriptions of `engram_gate` and its backward."""

from typing import Literal

import torch
from torch import Tensor

from seamops._kit import accuracy, references
from seamops._kit.accuracy import FP32_ULP, Expected
from seamops._kit.batches import by_rows
from seamops._kit.cases.case import output, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.engram import layer_workloads
from seamops._kit.engram.layer_reference import engram_gate, gate_of
from seamops._kit.norm.reference import rms
from seamops._kit.operators import AnyFloat, Arguments, Float, Index, Operator

_INPUTS = ("hidden", "key", "value", "query_gamma", "key_gamma")


def _describe(
    tokens: int = 16,
    branches: int = 4,
    width: int = 256,
    dtype: Float = "bfloat16",
    hidden_dtype: Literal["same", "float32"] = "same",
    gamma_dtype: Literal[AnyFloat, "same"] = "same",
    gamma_offset: float = 0.0,
    eps: float = 1e-6,
    min_score: float = 1e-6,
    add_hidden: bool = False,
    mask: Literal["none", Index] = "none",
) -> Arguments:
    shape, widest = (tokens, branches, width), dtype if hidden_dtype == "same" else hidden_dtype
    gamma = tensor(dtype if gamma_dtype == "same" else gamma_dtype, branches, width)
    return {
        "hidden": tensor(widest, *shape),
        "key": tensor(dtype, *shape),
        "value": tensor(dtype, tokens, width),
        "query_gamma": gamma,
        "key_gamma": gamma,
        "eps": eps,
        "min_score": min_score,
        "add_hidden": add_hidden,
        "gamma_offset": gamma_offset,
        "mask": None if mask == "none" else tensor(mask, tokens),
        "out": output(widest, *shape),
    }


def _describe_backward(
    tokens: int = 16,
    branches: int = 4,
    width: int = 256,
    dtype: Float = "bfloat16",
    gamma_dtype: Literal[AnyFloat, "same"] = "same",
    gamma_offset: float = 0.0,
    add_hidden: bool = False,
    mask: Literal["none", Index] = "none",
    gradients: Literal["all", "rows", "weights"] = "all",
) -> Arguments:
    sizes = tokens, branches, width
    args = _describe(
        *sizes, dtype, "same", gamma_dtype, gamma_offset, add_hidden=add_hidden, mask=mask
    )
    del args["out"]
    names = {"all": _INPUTS, "rows": _INPUTS[:3], "weights": _INPUTS[3:]}[gradients]
    outputs = {f"grad_{name}": output(args[name].dtype, *args[name].shape) for name in names}
    return args | {"grad": args["hidden"]} | outputs


def fill_mask(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    """One token in five is skipped."""
    return {} if args["mask"] is None else {"mask": draw.integers(0, 5, args["mask"].shape)}


class _Sizes:
    """The magnitudes in the score, from which the size of each result's terms follows."""

    def __init__(self, args: Arguments) -> None:
        given = references.in_float64(args)
        shut = torch.tensor(False) if args["mask"] is None else args["mask"][..., None, None] == 0
        shut = self._shut = shut.to(given["key"].device)
        hidden, key, self._value = (
            each.masked_fill(shut, 0)
            for each in (given["hidden"], given["key"], given["value"].unsqueeze(-2))
        )
        self._roots = [rms(each, args["eps"]) for each in (hidden, key)]
        normed = hidden / self._roots[0], key / self._roots[1]
        gammas = [given[name] + args["gamma_offset"] for name in _INPUTS[3:]]
        self._normed, self._gammas = [x.abs() for x in normed], [x.abs() for x in gammas]
        self._scale = max(key.shape[-1], 1) ** -0.5
        products = normed[0] * normed[1] * gammas[0] * gammas[1] * self._scale
        self._score, self._terms = (x.sum(-1, keepdim=True) for x in (products, products.abs()))
        self._least = args["min_score"]
        self._root = self._score.abs().clamp(min=self._least).sqrt()
        self._passed = given["hidden"].abs() * args["add_hidden"]
        self._adds_hidden = args["add_hidden"]

    def _gate(self) -> Tensor:
        """The gate's size, plus how far an error in the score moves it. At 0 the gate jumps."""
        error = 3 * FP32_ULP * self._terms + 2.0**-90
        low, gate, high = (gate_of(self._score + by, self._least) for by in (-error, 0, error))
        size = (gate * (2 + self._root) + (high - low) / (4 * FP32_ULP)).nan_to_num() + 2.0**-103
        return size.masked_fill(self._shut, 0)

    def result(self) -> Tensor:
        return self._gate() * self._value.abs() + self._passed.nan_to_num(0.0, 0.0)

    def gradients(self, grad: Tensor) -> dict[str, Tensor]:
        grad, root = grad.double(), self._root
        products = grad * self._value
        # The slope grows as the score nears 0, and so does its own error.
        relative = 1 + root + self._terms * (1 + root) / root.square()
        of_gate = products.abs().sum(-1, keepdim=True) + (
            products.sum(-1, keepdim=True).abs() * relative
        )
        of_sum = of_gate * root.sigmoid() * (-root).sigmoid() / root * self._scale
        (query, key), (query_gamma, key_gamma) = self._normed, self._gammas
        weights, along = query_gamma * key_gamma, self._terms * self._scale
        both = (of_sum * query * key).sum_to_size(weights.shape)
        return {
            "hidden": of_sum * (weights * key + query * along) / self._roots[0]
            + grad.abs() * self._adds_hidden,
            "key": of_sum * (weights * query + key * along) / self._roots[1],
            "value": (self._gate() * grad.abs()).sum(-2),
            "query_gamma": both * key_gamma,
            "key_gamma": both * query_gamma,
        }


def _judge(before: Arguments, after: Arguments) -> None:
    expected = references.expect_each(engram_gate, before, _Sizes(before).result())
    accuracy.check_rounded("out", after["out"], expected)


def _expect_gradients(args: Arguments, grads: dict[str, Tensor]) -> dict[str, Expected]:
    sizes = _Sizes(args).gradients(grads["out"])
    return references.expect_each_gradient(engram_gate, args, [grads["out"]], sizes)


def _judge_backward(before: Arguments, after: Arguments) -> None:
    references.judge_backward(after, _expect_gradients(before, {"out": before["grad"]}))


_ODD = {"branches": 1, "width": 50, "dtype": "float32", "add_hidden": True, "mask": "int64"}
_ROWS = ("hidden", "key", "value", "mask")

GATES = [
    Operator(
        "engram_gate",
        _describe,
        fill=fill_mask,
        samples=[{"width": 64}, _ODD | {"gamma_offset": 1.0}],
        judge=_judge,
        differentiable=_INPUTS,
        gradients=_expect_gradients,
        batch=by_rows(*_ROWS, "out"),
        workloads=layer_workloads.gate_rows,
    ),
    Operator(
        "engram_gate_backward",
        _describe_backward,
        fill=fill_mask,
        samples=[{"width": 64, "mask": "int32"}],
        judge=_judge_backward,
        batch=by_rows(*_ROWS, "grad", "grad_hidden", "grad_key", "grad_value"),
        workloads=layer_workloads.gate_backward_rows,
    ),
]
