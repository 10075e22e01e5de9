"""Runs the prologue, compares its results with the reference, and looks for stray writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import seamops
from seamops import Quantization
from seamops._kit import accuracy, formats, quantized
from seamops._kit.accuracy import FP32_ULP, Expected, bits
from seamops._kit.attention import reference
from seamops._kit.attention.reference import Arguments

CACHES = ("k_cache", "v_cache", "k_scale_cache", "v_scale_cache")


def verify(
    args: Arguments,
    prologue: Callable[..., Any] = seamops.qkv_norm_rope_cache,
    *,
    exact: bool = False,
) -> None:
    """`exact` says that no step before the store rounds, so no error at all is allowed."""
    q, k, v = (part.clone() for part in reference.split(args))
    positions, slots = reference.locate(args, len(q), q.device)
    before = {name: bits(args[name]).clone() for name in CACHES if args.get(name) is not None}

    q_result, q_scale = prologue(**args)
    seamops.synchronize()

    expected = _expect(args, "q", q, positions, exact)
    static = args["q_scaling"] if isinstance(args.get("q_scaling"), Tensor) else None
    _check_store("q", q_result, args.get("q_dtype") or q.dtype, expected, static, q_scale)

    written = (slots >= 0).nonzero()[:, 0]
    for name, heads in (("k", k), ("v", v)):
        expected = _expect(args, name, heads, positions, exact)
        if args["k_cache"] is None:
            if (out := args.get(f"{name}_out")) is not None:
                _check_store(name, out, out.dtype, expected, None, None)
            continue
        cache, scales = args[f"{name}_cache"], args.get(f"{name}_scale_cache")
        _check_store(
            name,
            _at_slots(cache, slots[written]),
            args["kv_dtype"] if cache.dtype == torch.uint8 else cache.dtype,
            expected[written],
            args.get(f"{name}_scale"),
            None if scales is None else _at_slots(scales, slots[written]),
        )
    for name, old in before.items():
        place = slots[written] // max(old.shape[1], 1), slots[written] % max(old.shape[1], 1)
        old[place] = bits(args[name])[place]
        accuracy.check_same_bits(f"the rest of {name}", bits(args[name]), old)


def check_results(args: Arguments, results: Sequence[Tensor]) -> None:
    """Of `qkv_norm_rope`, given its keywords."""
    for name, heads, result in zip("qkv", reference.split(args), results, strict=True):
        expected = _expect(args, name, heads, args.get("positions"), exact=False)
        _check_store(name, result, heads.dtype, expected, None, None)


def _at_slots(cache: Tensor, slots: Tensor) -> Tensor:
    block_size = max(cache.shape[1], 1)
    return bits(cache)[slots // block_size, slots % block_size].view(cache.dtype)


def _expect(
    args: Arguments, name: str, heads: Tensor, positions: Tensor | None, exact: bool
) -> Expected:
    steps = reference.Steps(args, name, positions)
    rotation = None if name == "v" else args.get("rotation")
    if steps.changes_nothing and rotation is None:
        return Expected.unchanged(heads)
    x, plain = steps(heads.double()), [steps(heads.float())]
    # RoPE keeps each pair's length, so a head's terms are about as large as its largest result.
    terms = x.abs().nan_to_num(0.0, 0.0).amax(-1, keepdim=True)
    slack = 6 * FP32_ULP * terms
    if rotation is not None:
        matrix = rotation.double()
        terms = terms * matrix.square().sum(0).max().sqrt()
        slack = 12 * FP32_ULP * terms
        operands = [(plain[0], rotation)]
        if heads.dtype != torch.float32:
            # The tensor cores' operands are rounded: allow over 6 standard deviations of that.
            limits = torch.finfo(heads.dtype)
            squares = (x.abs() + limits.tiny).square() @ (matrix.abs() + limits.tiny).square()
            slack = slack + 2.5 * limits.eps * squares.sqrt()
            operands.append((plain[0].to(heads.dtype), rotation.to(heads.dtype)))
        x, plain = x @ matrix, [left.float() @ right.float() for left, right in operands]
    return Expected(x, slack * (0 if exact else 1), terms, plain)


def _check_fp4(
    name: str, stored: Tensor, scales: Tensor, second_level: Tensor | None, expected: Expected
) -> None:
    """Head by head, since each may have a second level of its own."""
    _, heads, width = expected.exact.shape
    is_mx = scales.shape[-1] * formats.MX_BLOCK == width and scales.dtype != formats.E4M3
    block, scale_dtype = (formats.MX_BLOCK, formats.E8M0) if is_mx else (16, formats.E4M3)
    for head in range(heads):
        scale = None if second_level is None else second_level.flatten().expand(heads)[head]
        quantization = Quantization(formats.FP4, block=block, scale_dtype=scale_dtype, scale=scale)
        codes, own = stored[:, head], scales[:, head]
        quantized.check(f"{name}[:, {head}]", codes, own, quantization, expected[:, head])


def _check_store(
    name: str,
    stored: Tensor,
    dtype: torch.dtype,
    expected: Expected,
    static_scale: Tensor | None,
    computed_scale: Tensor | None,
) -> None:
    if dtype == formats.FP4:
        assert computed_scale is not None
        _check_fp4(name, stored, computed_scale, static_scale, expected)
        return
    accuracy.check_shape(name, stored, expected.exact.shape)
    if dtype.itemsize > 1:
        if expected.is_copy:
            accuracy.check_same_bits(name, stored, expected.plain[0])
        else:
            accuracy.check_rounded(name, stored, expected)
        return
    if static_scale is not None:
        per_head = static_scale.dim() == 1
        quantization = Quantization(
            dtype, scale=static_scale[:, None] if per_head else static_scale
        )
    elif computed_scale is None or computed_scale.dtype == torch.float32:
        quantization = Quantization(dtype)
        computed_scale = None if computed_scale is None else computed_scale[..., None]
    else:
        quantization = Quantization(dtype, block=formats.MX_BLOCK, scale_dtype=formats.E8M0)
    quantized.check(name, stored, computed_scale, quantization, expected)
