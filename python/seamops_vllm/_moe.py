"""Decides which MoE layers seamops takes, and replaces their gate and their experts' forward.

To the compiler a whole MoE layer is one op, so no pass over the graph could do this.
"""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.utils import resolve_moe_use_td
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

import seamops
from seamops_vllm import _experts, _ops
from seamops_vllm._report import Report, require
from seamops_vllm._trial import draw, require_agreement

_BLOCK = 128
_LEAST_TMA_WIDTH = 4096  # from which vLLM may sort the second matmul's input, to load it by TMA


def take_layers(model: Any, config: Any, report: Report) -> None:
    runners = [module for module in model.modules() if isinstance(module, MoERunner)]
    if not runners:
        return
    most_tokens = config.scheduler_config.max_num_batched_tokens
    constants = _experts.Constants(
        most_tokens, runners[0].router.top_k, config.device_config.device
    )
    model.seamops_constants = constants
    tried = set()

    for runner in runners:
        with report.attempt("an MoE layer"):
            router, layer = runner.router, runner.routed_experts
            _check(runner, constants)
            how = _quantization(layer)
            gate = functools.partial(_experts.gate, router)
            experts = functools.partial(_experts.experts, layer, how, constants)
            kind = how, layer.w13_weight.shape
            if kind not in tried:
                _try(runner, gate, experts, config.model_config.dtype)
                tried.add(kind)
            router._compute_routing, layer.forward_modular = gate, experts


def _check(runner: Any, constants: _experts.Constants) -> None:
    router, layer = runner.router, runner.routed_experts
    parallel = runner.moe_config.moe_parallel_config
    is_local = not parallel.use_ep and parallel.dp_size == parallel.pcp_size == 1
    require(is_local and not parallel.enable_eplb, "expert, data or context parallelism is on")
    require(runner.shared_experts is None, "it has a shared expert")
    is_plain = type(router).__name__ == "FusedTopKRouter" and router.scoring_func == "softmax"
    require(is_plain and router.top_k == constants.table.shape[1], "its router is of another kind")

    stock = layer.quant_method.moe_kernel.fused_experts
    kind = type(stock).__name__
    require(kind == "TritonExperts", f"its matmuls are {kind}, and not --moe-backend triton")
    require(not resolve_moe_use_td(), "its matmuls gather by tensor descriptors")
    require(
        layer.activation.value == "silu"
        and stock.activation_config.clamp_limit is None
        and stock.w1_bias is None
        and stock.w2_bias is None
        and not layer.apply_router_weight_on_input
        and not stock.defer_finalize
        and stock.post_gemm2_hook is None,
        "its experts are not plain SwiGLU",
    )
    require(runner.moe_config.in_dtype.itemsize == 2, "its activations are not of 16 bits")
    weights = layer.w13_weight, layer.w2_weight
    is_resident = all(weight.device == constants.table.device for weight in weights)
    require(is_resident and not fused_moe._weights_host_resident(*weights), "it is offloaded")


def _quantization(layer: Any) -> seamops.Quantization | None:
    stock = layer.quant_method.moe_kernel.fused_experts
    if stock.w1_scale is None:
        return None
    is_dynamic = stock.quant_config.use_fp8_w8a8 and stock.a1_scale is None
    if is_dynamic and stock.block_shape is None and stock.per_act_token_quant:
        return _ops.quantization(None, False)
    require(
        is_dynamic and stock.block_shape == [_BLOCK, _BLOCK],
        "it is not in fp8 by token or by blocks of 128",
    )
    count, width, inner = layer.w2_weight.shape
    name = stock.quant_config.config_name(_ops.FP8)
    is_tuned = width >= _LEAST_TMA_WIDTH and fused_moe.get_moe_configs(
        count, inner, name, _BLOCK, _BLOCK, down_moe=True
    )
    require(not is_tuned, "vLLM has a matmul of its own for this shape")
    return _ops.quantization(_BLOCK, is_deep_gemm_e8m0_used())


@torch.no_grad()
def _try(runner: Any, gate: Any, experts: Any, dtype: torch.dtype) -> None:
    """On a lone token, and on enough of them to be sorted."""
    layer = runner.routed_experts
    count, width, _ = layer.w2_weight.shape
    for tokens in (1, count // runner.router.top_k):
        x = draw((tokens, width), dtype, layer.w2_weight.device)
        logits = draw((tokens, count), torch.float32, x.device)
        choices = runner.router._compute_routing(x, logits, None)
        require_agreement(experts(x, *gate(x, logits)), layer.forward_modular(x.clone(), *choices))
