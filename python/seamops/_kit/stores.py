"""The options, values and checks of a result that may be quantised, which operators share.

Such an operator has the fields `quantization_<member>`, and its result is `out` and `out_scales`.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from seamops import Quantization
from seamops._kit import accuracy, formats, quantized
from seamops._kit.accuracy import Expected
from seamops._kit.batches import take, take_rows
from seamops._kit.cases.case import dense_strides, output, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.operators import Arguments, Batch, Fp8, Pick, require

_FP4 = "float4_e2m1fn_x2"
_SCALE_DTYPES = {"e8m0": "float8_e8m0fnu", "e4m3": "float8_e4m3fn", "two_level": "float8_e4m3fn"}


@dataclass(frozen=True)
class Store:
    """Options that say how a result is stored. "two_level" is "e4m3" with a given second level."""

    code_dtype: Literal[Fp8, "int8", "float4_e2m1fn_x2", "none"] = "none"
    block: int = 0  # a whole row
    scale_rule: Literal["amax", "static", "power_of_two", "e8m0", "e4m3", "two_level"] = "amax"
    scale_layout: Literal["rows", "columns", "packed", "swizzled"] = "rows"
    min_scale: float = -1.0  # the rule's own

    def arguments(self, dtype: str, *shape: int) -> Arguments:
        """For a result of `shape`, which has `dtype` unless it is quantised."""
        if self.code_dtype == "none":
            require(self == PLAIN, "scales need a code_dtype")
            return {"out": output(dtype, *shape)}
        *leading, width = shape
        rule, layout = self.scale_rule, self.scale_layout
        per_byte = 2 if self.code_dtype == _FP4 else 1
        require(width % per_byte == self.block % per_byte == 0, "fp4 comes in pairs")
        args = {
            "quantization_dtype": self.code_dtype,
            "quantization_scale": tensor("float32", 1) if rule in ("static", "two_level") else None,
            "out": output(self.code_dtype, *leading, width // per_byte),
        }
        if rule == "static":
            require(self == Store(self.code_dtype, scale_rule=rule), "a static scale stands alone")
            return args

        require(layout != "packed" or rule == "e8m0", "packed scales are e8m0")
        require(layout != "swizzled" or rule in _SCALE_DTYPES, "swizzled scales are bytes")
        scale_dtype = _SCALE_DTYPES.get(rule, "float32")
        count = formats.block_count(width, self.block or None)
        sizes = formats.scales_shape((*leading, count), layout)
        scales = output("int32" if layout == "packed" else scale_dtype, *sizes)
        if layout in ("columns", "packed"):
            strides = *dense_strides(sizes[:-1]), formats.round_up(math.prod(leading), 4)
            if strides != scales.steps:
                scales = dataclasses.replace(scales, strides=strides)
        return args | {
            "quantization_block": self.block or None,
            "quantization_min_scale": self.min_scale,
            "quantization_scale_dtype": scale_dtype,
            "quantization_power_of_two": rule == "power_of_two",
            "quantization_scale_layout": layout,
            "out_scales": scales,
        }


PLAIN, FP8 = Store(), Store("float8_e4m3fn")

# Common formats, as the options of a case.
FP8_ROWS = {"code_dtype": "float8_e4m3fn"}
FP8_BLOCKS = FP8_ROWS | {"block": 128}
MXFP4 = {"code_dtype": _FP4, "block": 32, "scale_rule": "e8m0", "scale_layout": "swizzled"}
NVFP4 = MXFP4 | {"block": 16, "scale_rule": "two_level"}


def quantization_of(args: Arguments) -> Quantization | None:
    if args["quantization_dtype"] is None:
        return None
    min_scale = args["quantization_min_scale"]
    return Quantization(
        args["quantization_dtype"],
        block=args["quantization_block"],
        scale_dtype=args["quantization_scale_dtype"] or torch.float32,
        scale=args["quantization_scale"],
        power_of_two=args["quantization_power_of_two"],
        min_scale=None if min_scale == -1 else min_scale,
        scale_layout=args["quantization_scale_layout"],
    )


def parameters(args: Arguments) -> Arguments:
    quantization = quantization_of(args)
    out = args["out"] if quantization is None else (args["out"], args["out_scales"])
    return {"quantization": quantization, "out": out}


def fill(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    """A given scale at which the largest of some normal values saturate."""
    quantization = quantization_of(args)
    if quantization is None or quantization.scale is None:
        return {}
    reach = formats.largest(quantization.dtype)
    if not quantized.is_static(quantization):
        reach *= formats.largest(quantization.scale_dtype)
    return {"quantization_scale": (2 + 3 * draw.uniform(quantization.scale.shape)) / reach}


def check(name: str, result: object, quantization: Quantization | None, expected: Expected) -> None:
    """`result` is what a function returns: a tensor, or with a quantization a pair."""
    if quantization is None:
        assert isinstance(result, Tensor)
        accuracy.check_rounded(name, result, expected)
    else:
        assert isinstance(result, tuple)
        quantized.check(name, result[0], result[1], quantization, expected)


def judge(after: Arguments, expected: Expected) -> None:
    given = parameters(after)
    check("out", given["out"], given["quantization"], expected)


def shape_of(values: Tensor, quantization: Quantization) -> torch.Size:
    """Of the result that `values` stand for."""
    per_byte = 2 if quantization.dtype == formats.FP4 else 1
    return torch.Size([*values.shape[:-1], values.shape[-1] * per_byte])


def take_stored(
    args: Arguments, index: Tensor, values: str = "out", scales: str = "out_scales"
) -> Arguments:
    """Some of a result's first axis, with its scales in their layout."""
    taken = take_rows(args, index, values)
    if args.get(scales) is not None and (quantization := quantization_of(args)):
        found = quantized.by_rows(args[scales], quantization, shape_of(args[values], quantization))
        taken[scales] = formats.to_layout(take(found, index), quantization.scale_layout)
    return taken


def by_rows(*names: str) -> Batch:
    """As `batches.by_rows`, with the result too."""

    def batch(args: Arguments, pick: Pick) -> Arguments:
        index = pick(len(args[names[0]]))
        return take_rows(args, index, *names) | take_stored(args, index)

    return batch
