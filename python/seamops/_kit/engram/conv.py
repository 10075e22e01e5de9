"""The descriptions of `causal_conv`, its backward, and the move of its state."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from seamops._kit import accuracy, references
from seamops._kit.accuracy import Expected
from seamops._kit.batches import take_rows
from seamops._kit.cases.case import output, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.engram import layer_workloads
from seamops._kit.engram.gate import fill_mask
from seamops._kit.engram.layer_reference import causal_conv, moved_state
from seamops._kit.norm.reference import GATES
from seamops._kit.operators import AnyFloat, Arguments, Float, Index, Operator, Pick, require

Activation = Literal["linear", "silu"]
Weight = Literal[AnyFloat, "same"]


@dataclass(frozen=True)
class Sequences:
    """The options that lay out the tokens and the state.

    With a `state` of "slots", there are three more slots than sequences.
    """

    length: int = 16
    width: int = 64
    packed: bool = False
    state: Literal["none", "rows", "slots"] = "none"
    mask: bool = False
    index_dtype: Index = "int64"

    def arguments(self, batch: int, dtype: str, state_rows: int) -> Arguments:
        tokens = (batch * self.length,) if self.packed else (batch, self.length)
        has_slots = self.state == "slots"
        state = tensor(dtype, batch + 3 * has_slots, state_rows, self.width)
        return {
            "x": tensor(dtype, *tokens, self.width),
            "offsets": tensor(self.index_dtype, batch + 1) if self.packed else None,
            "state": None if self.state == "none" else state,
            "slots": tensor(self.index_dtype, batch) if has_slots else None,
            "mask": tensor(self.index_dtype, *tokens) if self.mask else None,
        }


_PLAIN, _WITH_STATE = Sequences(), Sequences(state="rows")


def _describe(
    batch: int = 3,
    taps: int = 4,
    dilation: int = 3,
    activation: Activation = "silu",
    dtype: Float = "bfloat16",
    weight_dtype: Weight = "same",
    spare_rows: int = 0,
    sequences: Sequences = _PLAIN,
    residual: Literal["none", "same", "float32"] = "same",
) -> Arguments:
    require(1 <= taps <= 32 and dilation >= 1, "there are 1 to 32 taps, at least 1 apart")
    args = sequences.arguments(batch, dtype, (taps - 1) * dilation + spare_rows)
    widest = "float32" if residual == "float32" else dtype
    return args | {
        "weight": tensor(dtype if weight_dtype == "same" else weight_dtype, taps, sequences.width),
        "dilation": dilation,
        "activation": activation,
        "residual": None if residual == "none" else tensor(widest, *args["x"].shape),
        "out": output(widest, *args["x"].shape),
    }


def _describe_backward(
    batch: int = 3,
    taps: int = 4,
    dilation: int = 3,
    activation: Activation = "silu",
    dtype: Float = "bfloat16",
    weight_dtype: Weight = "same",
    sequences: Sequences = _PLAIN,
    gradients: Literal["all", "x", "weight"] = "all",
) -> Arguments:
    args = _describe(batch, taps, dilation, activation, dtype, weight_dtype, 0, sequences)
    del args["out"]
    names = ("x", "weight") if gradients == "all" else (gradients,)
    outputs = {f"grad_{name}": output(args[name].dtype, *args[name].shape) for name in names}
    return {"grad": args.pop("residual")} | args | outputs


def _describe_state(
    batch: int = 3,
    rows: int = 9,
    dtype: Literal[Float, Index] = "bfloat16",
    sequences: Sequences = _WITH_STATE,
) -> Arguments:
    require(sequences.state != "none", "there is a state")
    args = sequences.arguments(batch, dtype, rows)
    return args | {"state": dataclasses.replace(args["state"], written=True)}


def _drawn_offsets(tokens: int, count: int, draw: Draw) -> Tensor:
    """Among edge values, some tokens are outside every sequence."""
    if draw.edge:
        return draw.integers(0, tokens + 1, [count + 1]).sort().values
    lengths = draw.lengths(tokens, count, tokens)
    return torch.cat((lengths.new_zeros(1), lengths.cumsum(0)))


def _fill(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    made = fill_mask(args, draw)
    if args["offsets"] is not None:
        made["offsets"] = _drawn_offsets(len(args["x"]), len(args["offsets"]) - 1, draw)
    if args["slots"] is not None:
        made["slots"] = draw.some_skipped(draw.permutation(len(args["state"]), len(args["slots"])))
    return made


def _fill_state(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    return _fill(args, draw) | {"state": draw.data(args["state"].dtype, args["state"].shape)}


def _linear(args: Arguments) -> Arguments:
    """The arguments of the sum alone, in float64."""
    given = references.named_by(causal_conv, args) | {"activation": None, "residual": None}
    return references.in_float64(given)


def _magnitudes(args: Arguments) -> Arguments:
    given = _linear(args)
    return given | {n: given[n].abs() for n in ("x", "weight", "state") if given[n] is not None}


def _judge(before: Arguments, after: Arguments) -> None:
    terms = causal_conv(**_magnitudes(before))
    if before["activation"] == "silu":
        terms = references.size_of(GATES["silu"], causal_conv(**_linear(before)), terms)
    if before["residual"] is not None:
        terms = terms + before["residual"].double().abs()
    accuracy.check_rounded("out", after["out"], references.expect_each(causal_conv, before, terms))


@torch.enable_grad()
def _expect_gradients(args: Arguments, grads: dict[str, Tensor]) -> dict[str, Expected]:
    magnitudes, grad = _magnitudes(args), grads["out"].double().abs()
    leaves = {name: magnitudes[name].requires_grad_() for name in ("x", "weight")}
    terms = causal_conv(**magnitudes)
    # SiLU's slope is at most 1.1, and moves by at most half as much as its argument.
    slope = 1.1 + terms.detach() / 2 if args["activation"] == "silu" else 1
    found = torch.autograd.grad(terms, list(leaves.values()), grad * slope)
    sizes = dict(zip(leaves, found, strict=True))
    if args.get("residual") is not None:
        sizes["residual"] = torch.zeros_like(grad)
    return references.expect_each_gradient(causal_conv, args, [grads["out"]], sizes)


def _judge_backward(before: Arguments, after: Arguments) -> None:
    references.judge_backward(after, _expect_gradients(before, {"out": before["grad"]}))


def _judge_state(before: Arguments, after: Arguments) -> None:
    expected = moved_state(**references.named_by(moved_state, before))
    accuracy.check_same_bits("state", after["state"], expected)


def _batch(args: Arguments, pick: Pick) -> Arguments:
    require(args["offsets"] is None and args["slots"] is None, "each sequence is a row")
    names = "x", "residual", "state", "mask", "out", "grad", "grad_x"
    return take_rows(args, pick(len(args["x"])), *names)


def _moved(args: Arguments) -> dict[str, int]:
    """Of a state, a token reads one row for each tap but its own."""
    if args["state"] is None:
        return {}
    rows = args["x"].shape[:-1].numel() * (len(args["weight"]) - 1)
    return {
        "state": min(rows * args["state"].stride(1) * args["state"].itemsize, args["state"].nbytes)
    }


_SMALL = {"length": 7, "width": 16, "dilation": 2}
_PACKED = {"packed": True, "mask": True, "taps": 5, "width": 50, "dtype": "float32"}

CONVOLUTIONS = [
    Operator(
        "causal_conv",
        _describe,
        fill=_fill,
        samples=[
            _SMALL,
            _PACKED | {"activation": "linear", "residual": "none"},
            _SMALL | {"state": "slots", "spare_rows": 2},
        ],
        parameters=lambda args: {"activation": "silu" if args["activation"] == "silu" else None},
        # The function also moves the state on, which is another operator's work.
        internal=("state",),
        judge=_judge,
        differentiable=("x", "weight", "residual"),
        gradients=_expect_gradients,
        batch=_batch,
        moved=_moved,
        workloads=layer_workloads.conv_rows,
    ),
    Operator(
        "causal_conv_backward",
        _describe_backward,
        fill=_fill,
        samples=[_SMALL | {"state": "rows", "mask": True}],
        judge=_judge_backward,
        batch=_batch,
        workloads=layer_workloads.conv_backward_rows,
    ),
    Operator(
        "causal_conv_state",
        _describe_state,
        fill=_fill_state,
        samples=[{"length": 2, "width": 16}, {"packed": True, "mask": True, "state": "slots"}],
        judge=_judge_state,
        batch=_batch,
    ),
]
