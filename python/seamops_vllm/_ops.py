"""`torch.ops.seamops_vllm`: the quantising seams, as they stand in vLLM's compiled graph.

The ops that compute scales end with the same three arguments, and give two-dimensional results:

- `block`: how many elements share a scale, or `None` for a whole token;
- `power_of_two`: rounds the scales up;
- `pitch`: `None` for row-major scales. Otherwise they are column-major, and the distance between
  columns is the number of tokens rounded up to a multiple of this.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import seamops
from seamops_vllm._report import calls

FP8 = torch.float8_e4m3fn
FP8_CACHES = ("fp8", "fp8_e4m3")
_FP8_MAX = 448.0
# As in vLLM's own kernels.
_LEAST_BLOCK_SCALE = 1e-10 / _FP8_MAX
_LEAST_TOKEN_SCALE = 1 / (_FP8_MAX * 512)

_Pair = tuple[Tensor, Tensor]

_library = torch.library.Library("seamops_vllm", "FRAGMENT")


def define(run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op with the name and the annotated arguments of `run`, whose calls are counted."""
    name = run.__name__.lstrip("_")

    def counted(*args: Any) -> Any:
        calls[name] += 1
        return run(*args)

    _library.define(name + torch.library.infer_schema(run, mutates_args=()))
    _library.impl(name, counted, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seamops_vllm::{name}", fake, lib=_library)
    return getattr(torch.ops.seamops_vllm, name).default


@functools.cache
def quantization(block: int | None, power_of_two: bool) -> seamops.Quantization:
    least = _LEAST_TOKEN_SCALE if block is None else _LEAST_BLOCK_SCALE
    return seamops.Quantization(FP8, block=block, power_of_two=power_of_two, min_scale=least)


def _new_result(x: Tensor, block: int | None, pitch: int | None, parts: int = 1) -> _Pair:
    tokens, width = math.prod(x.shape[:-1]), x.shape[-1] // parts
    shape = tokens, 1 if block is None else (width + block - 1) // block
    if pitch is None:
        scales = x.new_empty(shape, dtype=torch.float32)
    else:
        strides = 1, (tokens + pitch - 1) // pitch * pitch
        scales = x.new_empty_strided(shape, strides, dtype=torch.float32)
    return x.new_empty(tokens, width, dtype=FP8), scales


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _quantize(x: Tensor, block: int | None, power_of_two: bool, pitch: int | None) -> _Pair:
    out = _new_result(x, block, pitch)
    seamops.quantize(_rows(x), quantization(block, power_of_two), out=out)
    return out


def _norm_quantize(
    x: Tensor,
    gamma: Tensor | None,
    eps: float,
    block: int | None,
    power_of_two: bool,
    pitch: int | None,
) -> _Pair:
    how, out = quantization(block, power_of_two), _new_result(x, block, pitch)
    return seamops.rms_norm(_rows(x), gamma, eps=eps, quantization=how, out=out)


def _add_norm_quantize(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor | None,
    eps: float,
    block: int | None,
    power_of_two: bool,
    pitch: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    how, out = quantization(block, power_of_two), _new_result(x, block, pitch)
    total = x.new_empty(x.shape)
    seamops.add_rms_norm(
        _rows(x), _rows(residual), gamma,
        eps=eps, quantization=how, out=out, residual_out=_rows(total),
    )  # fmt: skip
    return *out, total


def _swiglu_quantize(x: Tensor, block: int | None, power_of_two: bool, pitch: int | None) -> _Pair:
    how, out = quantization(block, power_of_two), _new_result(x, block, pitch, parts=2)
    return seamops.gated_activation(_rows(x), quantization=how, out=out)


def _swiglu(x: Tensor) -> Tensor:
    return seamops.gated_activation(x)


def _quantize_query(x: Tensor, scale: Tensor) -> Tensor:
    return seamops.quantize(x, seamops.Quantization(FP8, scale=scale))[0]


quantize = define(_quantize, lambda x, *how: _new_result(x, how[-3], how[-1]))
norm_quantize = define(_norm_quantize, lambda x, *rest: _new_result(x, rest[-3], rest[-1]))
add_norm_quantize = define(
    _add_norm_quantize, lambda x, *rest: (*_new_result(x, rest[-3], rest[-1]), x.new_empty(x.shape))
)
swiglu_quantize = define(_swiglu_quantize, lambda x, *how: _new_result(x, how[-3], how[-1], 2))
swiglu = define(_swiglu, lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2))
quantize_query = define(_quantize_query, lambda x, _: x.new_empty(x.shape, dtype=FP8))
