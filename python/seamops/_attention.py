"""The attention prologue for inference."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._huge_pages import advised
from seamops._operator import Operator

_prologue = Operator("qkv_norm_rope_cache")
_MX_BLOCK = 32
_FP4 = torch.float4_e2m1fn_x2


def qkv_norm_rope_cache(
    qkv: Tensor | Sequence[Tensor],
    cos_sin: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    slot_mapping: Tensor | None,
    *,
    positions: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    seq_lens: Tensor | None = None,
    q_gamma: Tensor | None = None,
    k_gamma: Tensor | None = None,
    eps: float = 1e-6,
    gamma_offset: float = 0.0,
    norm_after_rope: bool = False,
    pairing: Literal["neox", "gptj"] = "neox",
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    rotation: Tensor | None = None,
    q_dtype: torch.dtype | None = None,
    q_scaling: Literal["head", "mx"] | Tensor = "head",
    kv_dtype: torch.dtype | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    q_out: Tensor | None = None,
    q_scale_out: Tensor | None = None,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
    norm_across_heads: bool = False,
    v_norm: bool = False,
    rope_start: int = 0,
    q_multiplier: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Splits QKV; norms, rotates and quantises Q and K; and writes K and V into a paged cache.

    One kernel, for inference only. docs/attention.md has the full contract.

    Args:
        qkv: `[T, Hq*D + Hkv*D + Hkv*Dv]`, `[T, Hq + 2*Hkv, D]`, or three `[T, H, width]` tensors.
        cos_sin: `[P, R]`, R/2 cosines then R/2 sines. `None` skips RoPE.
        k_cache, v_cache: `[blocks, block_size, Hkv, D or Dv]` with any strides, in the input's
            dtype, fp8, int8, or fp4, which is half as wide. A uint8 cache holds `kv_dtype`.
        slot_mapping: `[T]` or shorter. A negative or missing slot writes no K or V.
        positions: `[T]`, or `[3, T]` with `mrope_section`. Or give `query_start_loc` `[B + 1]` and
            `seq_lens` `[B]`, new tokens included.
        q_gamma, k_gamma: `[D]` RMS norm weights, plus `gamma_offset`. `None` skips that norm.
        rotation: a `[D, D]` matrix M; each Q and K head becomes `x @ M`.
        q_dtype, q_scaling: an 8-bit `q_dtype` quantises Q, with a scale for each `"head"`, for each
            `"mx"` block of 32, or from a tensor like `k_scale`.
        k_scale, v_scale: static fp32 scales: one element, `[Hkv]` or `[Hkv, width]`.
        k_scale_cache, v_scale_cache: receive computed scales: fp32 `[blocks, block_size, Hkv]`, or
            e8m0 `[blocks, block_size, Hkv, width / 32]`. An fp4 cache takes those in e8m0, or e4m3
            `[..., width / 16]`, whose second level is `k_scale` or `v_scale`.
        q_out, q_scale_out: optional outputs. `q_out` may be exactly Q's part of `qkv`.
        k_out, v_out: `[T, Hkv, D or Dv]`, instead of the caches and `slot_mapping`.
        norm_across_heads: one norm over all of Q's heads, and one over K's. The gammas are
            `[H * D]`.
        v_norm: each V head is normed, with no gamma.
        rope_start: the first of the R elements that turn.
        q_multiplier: fp32 `[T]`, which multiplies each token's Q after its norm and RoPE.

    Returns:
        Q as `[T, Hq, D]`, and its scales, or `None` where none are computed.

    Raises:
        RuntimeError: on a bad argument, before anything is written, or on a bad index value. A GPU
            reports those later: see `seamops.synchronize`.
    """
    if isinstance(qkv, Tensor):
        first, k, v = qkv, None, None
    elif len(qkv) == 3:
        first, k, v = qkv
    else:
        raise RuntimeError(f"qkv_norm_rope_cache: qkv has {len(qkv)} tensors, expected 1 or 3")

    if q_out is None:
        k_to, v_to = (k_out, v_out) if k_cache is None else (k_cache, v_cache)
        shape = _q_shape(first, k is None, k_to, v_to, kv_dtype)
        q_out = advised(first.new_empty(*shape, dtype=q_dtype))
    scaling, static_scale = (
        ("static", q_scaling) if isinstance(q_scaling, Tensor) else (q_scaling, None)
    )
    quantised = q_dtype is not None and q_dtype.itemsize == 1
    if quantised and q_scale_out is None and static_scale is None:
        q_scale_out = _new_q_scale(q_out, scaling)

    _prologue(
        first, k, v, cos_sin, k_cache, v_cache, slot_mapping,
        positions, query_start_loc, seq_lens,
        q_gamma, k_gamma, eps, gamma_offset, norm_after_rope,
        pairing, mrope_section, mrope_interleaved, rotation,
        q_dtype, scaling, static_scale, kv_dtype,
        k_scale, v_scale, k_scale_cache, v_scale_cache,
        q_out, q_scale_out, k_out, v_out,
        norm_across_heads, v_norm, rope_start, q_multiplier,
    )  # fmt: skip
    return q_out, q_scale_out


def _q_shape(
    qkv: Tensor, packed: bool, k_to: Tensor | None, v_to: Tensor | None, kv_dtype: Any
) -> tuple[int, ...]:
    """The shape of Q's output, given the tensors that K and V are written to.

    If the arguments do not fit together, any shape will do, since the library then refuses the call
    and says why.
    """
    shape = qkv.shape
    if not packed:
        return shape or (0,)
    k_shape = () if k_to is None else k_to.shape
    if len(k_shape) < 3 or len(shape) < 2:
        return (0,)
    kv_heads, width = k_shape[-2], k_shape[-1]
    v_width = width if v_to is None or v_to.dim() == 0 else v_to.shape[-1]
    width, v_width = width * _per_place(k_to, kv_dtype), v_width * _per_place(v_to, kv_dtype)
    if len(shape) > 2:
        q_heads = shape[1] - 2 * kv_heads
    else:
        q_columns = shape[1] - kv_heads * (width + v_width)
        q_heads = q_columns // width if width > 0 else 0
        if v_to is None and (q_heads < 0 or q_heads * width != q_columns):
            return (0,)  # the library would take the spare columns for a wider V
    return (shape[0], q_heads if q_heads > 0 else 0, width)


def _per_place(cache: Tensor | None, kv_dtype: Any) -> int:
    """How many of a head's values one element of the cache holds: two in fp4, and otherwise one."""
    dtype = None if cache is None else cache.dtype
    return 2 if dtype is _FP4 or (kv_dtype is _FP4 and dtype is torch.uint8) else 1


def _new_q_scale(q: Tensor, scaling: str) -> Tensor:
    if scaling == "mx" and q.dim() == 3:
        return q.new_empty(*q.shape[:2], q.shape[2] // _MX_BLOCK, dtype=torch.float8_e8m0fnu)
    return q.new_empty(q.shape[:2], dtype=torch.float32)
