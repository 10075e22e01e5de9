"""The formulas of vLLM's CUDA kernels, for `cpu_platform.py`.

Those of the matmuls refuse scales in a layout that the real ones would misread.
"""

import itertools
import os

import torch

FP8 = torch.float8_e4m3fn

_libraries = {
    name: torch.library.Library(name, "IMPL") for name in ("_C", "_moe_C", "_C_cache_ops")
}


def kernel(library):
    return lambda function: _libraries[library].impl(function.__name__, function, "CPU")


def to_fp8(x):
    return x.clamp(-448, 448).to(FP8)


def quantize_into(values, scales, x, least=1e-10 / 448, power_of_two=False):
    blocks = x.float().unflatten(-1, (scales.shape[-1], -1))
    scales.copy_((blocks.abs().amax(-1) / 448).clamp(min=least))
    if power_of_two:
        scales.log2_().ceil_().exp2_()
    values.copy_(to_fp8(blocks / scales[..., None]).flatten(-2))


def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def scaled(matrix, scales):
    for axis in (0, 1):
        scales = scales.repeat_interleave(matrix.shape[axis] // scales.shape[axis], axis)
    return matrix.float() * scales


def expect_columns(scales, multiple):
    tokens, count = scales.shape
    pitch = -(-tokens // multiple) * multiple
    assert tokens == 1 or scales.stride(0) == 1, scales.stride()
    assert count == 1 or scales.stride(1) == pitch, scales.stride()


@kernel("_C")
def per_token_group_fp8_quant(x, values, scales, _block, _eps, _min, _max, power_of_two, *_):
    quantize_into(values, scales, x, power_of_two=power_of_two)


@kernel("_C")
def rms_norm_per_block_quant(values, x, gamma, scales, eps, _bound, residual, *_):
    total = x.float() if residual is None else x.float() + residual
    if residual is not None:
        residual.copy_(total)
    quantize_into(values, scales, torch.rms_norm(total, gamma.shape, gamma.float(), eps))


@kernel("_C")
def silu_and_mul_per_block_quant(values, x, scales, *_):
    quantize_into(values, scales, swiglu(x))


@kernel("_C")
def silu_and_mul(out, x):
    out.copy_(swiglu(x))


@kernel("_C")
def dynamic_per_token_scaled_fp8_quant(values, x, scales, _bound):
    quantize_into(values, scales, x, least=1 / (448 * 512))


@kernel("_C")
def static_scaled_fp8_quant(values, x, scale, *_):
    values.copy_(to_fp8(x.float() / scale))


@kernel("_C")
def vocab_parallel_embedding(out, ids, weight, start, stop, *_):
    is_own = (ids >= start) & (ids < stop)
    out.copy_(weight[(ids - start) * is_own] * is_own[:, None])


@kernel("_C")
def cutlass_scaled_mm(out, a, b, a_scales, b_scales, bias):
    expect_columns(a_scales, 1)
    b_scales = b_scales if a_scales.shape[1] > 1 else b_scales.view(1, -1)
    out.copy_(scaled(a, a_scales) @ scaled(b, b_scales) + (0 if bias is None else bias))


def fp8_gemm_nt(a, b, out, **_):
    """DeepGEMM's. It copies scales that are not aligned, which the plugin must spare it."""
    if os.environ.get("SEAMOPS_VLLM") == "1":
        expect_columns(a[1], 4)
    out.copy_(scaled(*a) @ scaled(*b).T)


@kernel("_C_cache_ops")
def reshape_and_cache_flash(k, v, k_cache, v_cache, slots, _dtype, k_scale, v_scale):
    kept = (slots >= 0).nonzero()[:, 0]
    size = k_cache.shape[1]
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        stored = to_fp8(x.float() / scale).view(cache.dtype) if cache.itemsize == 1 else x
        cache[slots[kept] // size, slots[kept] % size] = stored[kept]


@kernel("_C_cache_ops")
def concat_and_cache_mla(latent, rope, cache, slots, _dtype, scale, *_):
    kept, rows = (slots >= 0).nonzero()[:, 0], torch.cat((latent, rope), 1)
    stored = to_fp8(rows.float() / scale).view(cache.dtype) if cache.itemsize == 1 else rows
    cache[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = stored[kept]


def latent_attention(
    q, cache, _latents, out, _lse, pages, lengths, _scratch, _splits, scale, *_, **scales
):
    """Triton's, for decoding."""
    out.zero_()
    for request, length in enumerate(lengths.tolist()):
        rows = cache[pages[request, : -(-length // cache.shape[1])]].flatten(0, 2)[:length]
        rows = rows.float() * (scales["k_scale"] if cache.itemsize == 1 else 1)
        weights = (q[request].float() @ rows.T * scale).softmax(-1)
        out[request] = weights @ rows[:, : out.shape[-1]]


@kernel("_moe_C")
def topk_softmax(scores, ids, _sources, logits, normalize, _bias, is_padding):
    best, order = logits.float().softmax(-1).sort(descending=True, stable=True)
    best = best[:, : ids.shape[1]]
    scores.copy_(best / best.sum(-1, keepdim=True) if normalize else best)
    ids.copy_(order[:, : ids.shape[1]])
    if is_padding is not None:
        ids[is_padding] = -1


@kernel("_moe_C")
def moe_align_block_size(ids, count, block, choices, block_experts, total, *_):
    choices.fill_(ids.numel())
    start = 0
    for expert in range(count):
        own = (ids.flatten() == expert).nonzero()[:, 0]
        end = start + -(-len(own) // block) * block
        choices[start : start + len(own)] = own
        block_experts[start // block : end // block] = expert
        start = end
    total.fill_(start)


@kernel("_moe_C")
def moe_sum(rows, out, *_):
    out.copy_(rows.float().sum(1))


def paged_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **scales):
    """FlashAttention's and Triton's. It reads K and V from the cache alone."""
    out.fill_(torch.nan)  # as a padding token's may be

    def heads_first(x, name):
        scale = scales[f"{name}_descale"].flatten()[0] if x.itemsize == 1 else 1
        return x.float().transpose(0, 1) * scale

    for (start, stop), length, pages in zip(
        itertools.pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), block_table, strict=False
    ):
        if start == stop or length == 0:
            continue
        pages = pages[: -(-length // k.shape[1])]
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k, v))
        mask = torch.ones(stop - start, length, dtype=torch.bool).tril(length - stop + start)
        out[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            heads_first(q[start:stop], "q"), heads_first(keys, "k"), heads_first(values, "v"),
            mask, scale=softmax_scale, enable_gqa=True,
        ).transpose(0, 1)  # fmt: skip
