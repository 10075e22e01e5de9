"""Other ways to do the prologue's work, for the benchmark."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seamops import Quantization
from seamops._kit import formats
from seamops._kit.accuracy import bits
from seamops._kit.attention import reference
from seamops._kit.attention.case import Case
from seamops._kit.attention.reference import Arguments
from seamops._kit.bench.peers import store, vllm_ops

Result = tuple[Tensor, Tensor | None]

EPS = 1e-6


def norm_axes(x: Tensor, gamma: Tensor | None) -> tuple[int, ...]:
    """A gamma that is wider than a head is for a norm across heads."""
    return (2,) if gamma is None or len(gamma) == x.shape[2] else (1, 2)


def inverse_rms(x: Tensor, gamma: Tensor | None) -> Tensor:
    return torch.rsqrt(x.square().mean(norm_axes(x, gamma), keepdim=True) + EPS)


def normed(heads: Tensor, gamma: Tensor | None) -> Tensor:
    x = heads.float()
    x = x * inverse_rms(x, gamma)
    return x if gamma is None else x * gamma.view(-1, x.shape[2])


def plain_prologue(args: Arguments, mrope_axes: Tensor | None) -> Result:
    """A workload as a model's author would write it: fp32 arithmetic, and no host sync."""
    q, k, v = reference.split(args)
    rows = args["cos_sin"][_positions(args, len(q))]
    if mrope_axes is not None:
        rows = rows.gather(0, mrope_axes.expand(1, *rows.shape[1:]))[0]
    cos, sin = rows[:, None].chunk(2, dim=-1)

    if args["v_norm"]:
        v = normed(v, None)

    def transform(heads: Tensor, gamma: Tensor, multiplier: Tensor | None = None) -> Tensor:
        x = reference.rope(normed(heads, gamma), cos, sin, "neox", args["rope_start"])
        x = x if multiplier is None else x * multiplier[:, None, None]
        return x.to(heads.dtype) @ args["rotation"] if "rotation" in args else x

    block_size = args["k_cache"].shape[1]
    place = args["slot_mapping"] // block_size, args["slot_mapping"] % block_size
    for name, x in (("k", transform(k, args["k_gamma"])), ("v", v)):
        cache, scale_cache = args[f"{name}_cache"], args.get(f"{name}_scale_cache")
        if cache.dtype == formats.FP4:
            assert scale_cache is not None
            block, scale = x.shape[2] // scale_cache.shape[3], args.get(f"{name}_scale")
            scale_dtype = formats.E4M3 if block == 16 else formats.E8M0
            rule = Quantization(cache.dtype, block=block, scale_dtype=scale_dtype, scale=scale)
            codes, scales = store(x.float(), x.dtype, rule)
            bits(cache)[place], bits(scale_cache)[place] = codes, bits(scales)
            continue
        mx = scale_cache is not None and scale_cache.dim() == 4
        stored, scale = _store(x, cache.dtype, args.get(f"{name}_scale"), mx)
        cache[place] = stored
        if scale_cache is not None:
            scale_cache[place] = scale
    q, q_scale = _store(
        transform(q, args["q_gamma"], args.get("q_multiplier")),
        args.get("q_dtype", q.dtype),
        None,
        args.get("q_scaling") == "mx",
    )
    return (args["q_out"].copy_(q) if "q_out" in args else q), q_scale


def _positions(args: Arguments, tokens: int) -> Tensor:
    positions: Tensor | None = args.get("positions")
    if positions is not None:
        return positions
    ends: Tensor = args["query_start_loc"][1:]
    index = torch.arange(tokens, device=ends.device)
    request = (index[:, None] >= ends).sum(1)
    return index - (ends - args["seq_lens"])[request]


def _store(x: Tensor, dtype: torch.dtype, static_scale: Tensor | None, mx: bool) -> Result:
    if dtype.itemsize > 1:
        return x.to(dtype), None
    x, largest = x.float(), formats.largest(dtype)
    computed = None
    if static_scale is not None:
        x = x / (static_scale[:, None] if static_scale.dim() == 1 else static_scale)
    elif mx:
        blocks = x.unflatten(-1, (-1, formats.MX_BLOCK))
        exponent = (blocks.abs().amax(-1) / largest).log2().ceil().clamp(min=-127)
        x, computed = (
            (blocks / exponent.exp2()[..., None]).flatten(-2),
            (exponent + 127).to(torch.uint8),
        )
    else:
        computed = x.abs().amax(-1).clamp(min=1e-12) / largest
        x = x / computed[..., None]
    x = x.clamp(-largest, largest)
    return (x.round() if dtype == torch.int8 else x).to(dtype), computed


def bind_plain(function: Callable[..., Result], args: Arguments) -> Callable[[], Result]:
    args = {
        name: bits(value) if getattr(value, "dtype", None) == torch.float8_e8m0fnu else value
        for name, value in args.items()
    }
    axes = None
    if section := args.get("mrope_section"):
        listed = reference.mrope_axes(section, args["mrope_interleaved"]) * 2
        axes = torch.tensor(listed, device=args["qkv"].device)
    return functools.partial(function, args, axes)


def vllm_can_run(case: Case, device: torch.device) -> bool:
    """Its kernels take these sizes with any number of heads, and no other option."""
    is_plain = case == Case(case.tokens, case.q_heads, case.kv_heads, case.width)
    return is_plain and device.type == "cuda" and importlib.util.find_spec("vllm") is not None


def bind_vllm(case: Case, args: Arguments) -> Callable[[], None]:
    """One kernel norms and turns Q and K in place, and another writes the cache if there is one."""
    qkv, ops = args["qkv"], vllm_ops()
    heads = case.q_heads, case.kv_heads, case.kv_heads
    _, k, v = qkv.unflatten(1, (-1, case.width)).split(heads, 1)
    caches, one = (args["k_cache"], args["v_cache"]), qkv.new_ones(1, dtype=torch.float32)

    def call() -> None:
        ops.fused_qk_norm_rope(
            qkv, *heads, case.width, EPS, args["q_gamma"], args["k_gamma"],
            args["cos_sin"], True, args["positions"], -1,
        )  # fmt: skip
        if caches[0] is not None:
            write = torch.ops._C_cache_ops.reshape_and_cache_flash
            write(k, v, *caches, args["slot_mapping"], "auto", one, one)

    return call


def hpc_ops_can_run(case: Case, device: torch.device) -> bool:
    plain = not case.rotation and case.positions == "given" and case.width == 128
    plain &= not (case.norm_across_heads or case.v_norm or case.rope_start or case.q_multiplier)
    plain &= case.k is None or case.k.dtype != formats.FP4
    listed = (case.q_heads, case.kv_heads) in ((64, 8), (8, 1))
    return (
        plain and listed and device.type == "cuda" and importlib.util.find_spec("hpc") is not None
    )


def bind_hpc_ops(args: Arguments) -> Callable[[], Any]:
    """Tencent's hpc-ops takes block tables, not slots, and scales K and V statically.

    So its tokens are one request that fills pages in order, or at decode sizes a request each.
    """
    hpc = importlib.import_module("hpc")
    qkv, k_cache = args["qkv"], args["k_cache"]
    tokens, (blocks, block_size) = len(qkv), k_cache.shape[:2]
    as_int32 = functools.partial(torch.as_tensor, dtype=torch.int32, device=qkv.device)
    prefill = tokens > 64
    if prefill:
        lengths, starts, tables = [tokens], [0, tokens], torch.arange(blocks)[None]
    else:
        lengths, starts = args["positions"] + 1, list(range(tokens + 1))
        columns = -(-len(args["cos_sin"]) // block_size)
        tables = (torch.arange(tokens) % blocks)[:, None].repeat(1, columns)
    common = (
        k_cache,
        args["v_cache"],
        qkv,
        args["cos_sin"],
        *map(as_int32, (lengths, starts, tables)),
    )
    norms = {"q_norm_weight": args["q_gamma"].float(), "k_norm_weight": args["k_gamma"].float()}
    if k_cache.dtype == qkv.dtype:
        return functools.partial(
            hpc.rope_norm_store_kv, *common, prefill, **norms, qk_norm_policy=2
        )
    scale = args["v_scale"][:1]
    return functools.partial(
        hpc.rope_norm_store_kv_fp8, *common, prefill, scale, scale, 1, tokens if prefill else 1,
        **norms, qk_norm_policy=2,
    )  # fmt: skip
