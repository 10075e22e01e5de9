"""An MoE layer's gate, route, quantising, activation and combine, around vLLM's Triton matmuls."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.triton_utils import tl

import seamops
from seamops_vllm import _few_choices
from seamops_vllm._report import calls

# Up to one choice for this many experts, each choice is a block of its own, as in vLLM.
_UNSORTED_EXPERTS_PER_CHOICE = 4


class Constants(torch.nn.Module):
    """Index tensors that each call would otherwise launch a kernel to make.

    They are buffers, since vLLM's sleep mode would not keep plain tensors.
    """

    table: Tensor
    all_rows: Tensor

    def __init__(self, most_tokens: int, top_k: int, device: torch.device) -> None:
        super().__init__()
        table = torch.arange(most_tokens * top_k, dtype=torch.int32, device=device).view(-1, top_k)
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("all_rows", table.new_full((1,), 2**31 - 1), persistent=False)


def gate(
    router: Any, hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    """Stands for a router's `_compute_routing`."""
    calls["moe_gate"] += 1
    return seamops.moe_gate(router_logits, router.top_k, normalize=router.renormalize)


def experts(
    layer: Any,
    quantization: seamops.Quantization | None,
    constants: Constants,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    shared_experts: None = None,
    shared_experts_input: None = None,
) -> Tensor:
    """Stands for `RoutedExperts.forward_modular`. A padding token's result is unspecified."""
    calls["moe_experts"] += 1
    stock = layer.quant_method.moe_kernel.fused_experts
    w1, w2 = layer.w13_weight, layer.w2_weight
    tokens, top_k = topk_ids.shape
    values, scales = (x, None) if quantization is None else seamops.quantize(x, quantization)
    tiling = fused_moe.try_get_optimal_moe_config(
        w1.shape, w2.shape, top_k, stock.quant_config.config_name(values.dtype), tokens,
        block_shape=stock.block_shape,
    )  # fmt: skip
    blocks = _blocks(topk_ids, len(w1), tiling["BLOCK_SIZE_M"], constants)

    def matmul(a: Tensor, a_scales: Any, b: Tensor, b_scales: Any, is_last: bool) -> Tensor:
        out = x.new_empty(tokens, top_k, b.shape[1])
        fused_moe.invoke_fused_moe_triton_kernel(
            a, b, out, a_scales, b_scales, topk_weights if is_last else None, *blocks,
            mul_routed_weight=is_last,
            top_k=1 if is_last else top_k,
            config=tiling,
            compute_type=tl.float16 if x.dtype == torch.float16 else tl.bfloat16,
            use_fp8_w8a8=quantization is not None,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=stock.per_act_token_quant,
            per_out_ch_quant=stock.per_out_ch_quant,
            block_shape=stock.block_shape,
        )  # fmt: skip
        return out.flatten(0, 1)

    rows = matmul(values, scales, w1, stock.w1_scale, is_last=False)
    activated = seamops.gated_activation(rows, quantization=quantization)
    del rows  # the largest tensors here need not live together
    values, scales = (activated, None) if quantization is None else activated
    rows = matmul(values, scales, w2, stock.w2_scale, is_last=True)

    table = constants.table[:tokens]
    if len(table) < tokens:
        table = torch.arange(len(rows), device=x.device).view(tokens, top_k)
    return seamops.moe_combine(rows, table)


def _blocks(ids: Tensor, count: int, block: int, constants: Constants) -> tuple[Any, ...]:
    """Each row's choice, each block's expert, and the number of rows, as the matmul takes them."""
    # Padding would have the matmuls read more experts' weights. A lone token is not padding.
    is_padding = get_moe_padding_mask(len(ids)) if len(ids) > 1 else None
    is_sorted = ids.numel() * _UNSORTED_EXPERTS_PER_CHOICE > count
    if is_sorted and ids.numel() <= _few_choices.MOST_CHOICES:
        return _few_choices.sort(ids.contiguous(), is_padding, count, block)
    if is_padding is not None:
        ids = ids.masked_fill_(is_padding[:, None], -1)
    if not is_sorted:
        return None, ids.view(-1), constants.all_rows
    routing = seamops.moe_route(ids, count, align=block)
    # An unused row has -1. This turns it into a choice past the last one, which the matmul skips.
    choices = routing.source % (ids.numel() + 1)
    return choices, routing.row_expert[::block].contiguous(), routing.offsets[-1:]
