"""Checks that a model's prologues can be fused, and lets the compiler's pass fuse them."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.attention import Attention
from vllm.utils.torch_utils import _encode_layer_name

from seamops_vllm import _ops, _rotary
from seamops_vllm._compiler import FusionPass
from seamops_vllm._fuse_prologue import NO_EPS, fuse_prologue
from seamops_vllm._prologue import prologue
from seamops_vllm._report import require
from seamops_vllm._support import check_for_prologues
from seamops_vllm._trial import draw, require_agreement

# These keep the cache as [blocks, Hkv, block_size, 2 * D], and read K from nowhere else.
_BACK_ENDS = ("FlashAttentionImpl", "FlashInferImpl", "TritonAttentionImpl")
_CACHE_WRITE = "vllm::unified_kv_cache_update"


def take_prologues(model: Any, config: Any, graph_pass: FusionPass) -> int:
    """Takes all of them or none, since layers share their compiled code. Returns how many."""
    check_for_prologues(config)
    registered = config.compilation_config.static_forward_context.values()
    layers = [layer for layer in registered if isinstance(layer, Attention)]
    for layer in layers:
        _check(layer)
    for layer in {(type(each.impl), each.kv_cache_dtype): each for each in layers}.values():
        require_agreement(*_trial(layer, config))

    if config.model_config.using_transformers_backend():
        _rotary.use_a_table(model, config)
    for layer in layers:
        if layer.query_quant is not None and layer._q_scale.numel() == 1:
            layer.query_quant._forward_method = _quantize_query
    # vLLM cuts its graph at each cache write, unless told not to.
    settings = config.compilation_config
    settings.splitting_ops = [op for op in settings.splitting_ops if op != _CACHE_WRITE]
    graph_pass.rewrites[_CACHE_WRITE] = fuse_prologue
    return len(layers)


def _check(layer: Any) -> None:
    back_end = type(layer.impl).__name__
    require(back_end in _BACK_ENDS, f"the attention back end is {back_end}")
    require(layer.attn_type == "decoder", "the attention is not a decoder's")
    require(layer.kv_sharing_target_layer_name is None, "layers share a cache")
    require(
        layer.kv_cache_dtype in _ops.FP8_CACHES or layer.kv_cache_torch_dtype == layer.dtype,
        f"the cache is {layer.kv_cache_dtype}",
    )


@torch.no_grad()
def _trial(layer: Any, config: Any) -> list[Tensor]:
    """Two small caches of the same tokens: one written by the prologue, and one by vLLM.

    The prologue's RoPE is given angles of 0, so that the two should agree.
    """
    device, heads, width = layer._k_scale.device, layer.num_kv_heads, layer.head_size
    k, v = draw((2, 3, heads, width), layer.dtype, device)
    slots = torch.tensor([17, -1, 2], device=device)
    no_turn = k.new_tensor([[1, 0]]).repeat_interleave(width // 2, 1)
    name = _encode_layer_name(layer.layer_name)
    writes = (
        lambda: prologue(k, k, v, None, None, None, NO_EPS, slots * 0, no_turn, True, name),
        lambda: torch.ops.vllm.unified_kv_cache_update(k, v, name),
    )
    placeholder, caches = layer.kv_cache, []
    try:
        for write in writes:
            cache = k.new_zeros(2, 16, heads, 2 * width, dtype=layer.kv_cache_torch_dtype)
            layer.kv_cache = cache.transpose(1, 2)
            with set_forward_context(None, config, slot_mapping={layer.layer_name: slots}):
                write()
            caches.append(cache.view(_ops.FP8) if cache.itemsize == 1 else cache)
    finally:
        layer.kv_cache = placeholder
    return caches


def _quantize_query(query: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return _ops.quantize_query(query, scale), scale
