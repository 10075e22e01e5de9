"""Latent attention's prologue: the latent's norm, RoPE, and the write into the cache.

DeepSeek's RoPE is no op in the compiled graph, so no pass could find it. The layer's own code still
runs here, but its norm and its RoPE only hand their inputs on to one op, just before attention.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name

import seamops
from seamops_vllm._ops import FP8, FP8_CACHES, define
from seamops_vllm._report import require
from seamops_vllm._support import check_for_prologues
from seamops_vllm._trial import draw, require_agreement


def _new_results(q: Tensor, latent: Tensor, rope: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in (q, latent, rope))


def _latent_prologue(
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    gamma: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    is_neox: bool,
    layer_name: LayerNameType,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention reads a prompt's latents as they are returned, and the others from the cache."""
    _, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    kv = _joined(latent, rope[:, 0])
    options: dict[str, Any] = {"positions": positions, "kv_gamma": gamma, "eps": eps}
    options["pairing"] = "neox" if is_neox else "gptj"
    q, latent, rope = seamops.mla_norm_rope(q, kv, cos_sin, **options)
    # There is no cache yet while the engine measures its memory.
    if slots is not None and cache.numel() > 0:
        is_fp8 = cache.element_size() == 1
        pages = seamops.MlaCache.view(
            cache.view(FP8) if is_fp8 else cache, "plain", scale=layer._k_scale if is_fp8 else None
        )
        seamops.mla_norm_rope_cache(None, kv, cos_sin, pages, slots.flatten(), **options)
    return q, latent, rope[:, None]


latent_prologue = define(_latent_prologue, _new_results)


def _joined(latent: Tensor, rope: Tensor) -> Tensor:
    """One matmul makes both, so they are side by side unless the compiler has copied them."""
    (tokens, width), start = latent.shape, latent.storage_offset()
    is_shared = latent.untyped_storage().data_ptr() == rope.untyped_storage().data_ptr()
    are_rows = latent.stride() == rope.stride() and latent.stride(1) == 1
    if is_shared and are_rows and rope.storage_offset() == start + width:
        return latent.as_strided((tokens, width + rope.shape[1]), latent.stride())
    return torch.cat((latent, rope), 1)


class _Unturned(torch.nn.Module):
    """Stands for RoPE, and sends the positions along with K."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Any]:
        return q, (k, positions)


class _Unnormed(torch.nn.Module):
    def forward(self, latent: Tensor) -> Tensor:
        return latent


def take_prologues(model: Any, config: Any) -> None:
    """Takes all of them or none, since layers share their compiled code."""
    check_for_prologues(config)
    blocks = [each for each in model.modules() if isinstance(each, MultiHeadLatentAttentionWrapper)]
    require(blocks, "its attention is not latent")
    for block in blocks:
        _check(block)
    _try(blocks[0], config)
    for block in blocks:
        layer = block.mla_attn
        layer.forward = _with_prologue(layer.forward, _prologue_of(block))
        layer.impl.do_kv_cache_update = _written_already
        block.kv_a_layernorm, block.rotary_emb = _Unnormed(), _Unturned(block.rotary_emb)


def _check(block: Any) -> None:
    layer, rope = block.mla_attn, block.rotary_emb
    require(type(block) is MultiHeadLatentAttentionWrapper, "its attention has code of its own")
    require(not block.is_sparse and layer.hisparse_cache is None, "its attention is sparse")
    require(not block.fuse_qkv_rmsnorm, "its latent is normed together with Q's")
    require(rope is not None and rope.rotary_dim == block.qk_rope_head_dim, "it has no plain RoPE")
    require(layer.writes_kv_cache, "layers share a cache")
    require(layer.kv_cache_dtype in ("auto", *FP8_CACHES), f"the cache is {layer.kv_cache_dtype}")


def _prologue_of(block: Any) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    norm, rope, name = block.kv_a_layernorm, block.rotary_emb, block.mla_attn.layer_name

    def prologue(q: Tensor, latent: Tensor, k: Tensor, positions: Tensor) -> Any:
        return latent_prologue(
            q, latent, k, norm.weight, norm.variance_epsilon,
            positions, rope.cos_sin_cache, rope.is_neox_style, _encode_layer_name(name),
        )  # fmt: skip

    return prologue


def _with_prologue(attend: Callable[..., Tensor], prologue: Any) -> Callable[..., Tensor]:
    def forward(q: Tensor, latent: Tensor, k_and_positions: Any, **options: Any) -> Tensor:
        return attend(*prologue(q, latent, *k_and_positions), **options)

    return forward


def _written_already(*_: Any, **__: Any) -> None:
    pass


@torch.no_grad()
def _try(block: Any, config: Any) -> None:
    layer, dtype = block.mla_attn, config.model_config.dtype
    widths, device = (block.kv_lora_rank, block.qk_rope_head_dim), layer._k_scale.device
    q = draw((3, block.num_heads, block.qk_head_dim), dtype, device)
    latent, k = draw((3, 1, sum(widths)), dtype, device).split(widths, -1)
    positions, slots = torch.tensor([[1, 9, 30], [17, -1, 2]], device=device)

    def stock(q: Tensor, latent: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        q, normed = q.clone(), block.kv_a_layernorm(latent)
        q[..., -widths[1] :], k = block.rotary_emb(positions, q[..., -widths[1] :], k.clone())
        name, cache_dtype = _encode_layer_name(layer.layer_name), layer.kv_cache_dtype
        torch.ops.vllm.unified_mla_kv_cache_update(normed, k, name, cache_dtype, layer._k_scale)
        return q, normed, k

    placeholder, results, is_fp8 = layer.kv_cache, [], layer.kv_cache_dtype in FP8_CACHES
    try:
        for prologue in (_prologue_of(block), stock):
            cache = q.new_zeros(2, 16, sum(widths), dtype=torch.uint8 if is_fp8 else dtype)
            layer.kv_cache = cache
            with set_forward_context(None, config, slot_mapping={layer.layer_name: slots}):
                turned = prologue(q, latent[:, 0], k, positions)
            results.append((*turned, cache.view(FP8) if is_fp8 else cache))
    finally:
        layer.kv_cache = placeholder
    for ours, theirs in zip(*results, strict=True):
        require_agreement(ours, theirs)
