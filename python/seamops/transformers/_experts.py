"""The experts implementation "seamops": route, dispatch, PyTorch's grouped matmul, combine."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek_v3
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

import seamops
from seamops._dtypes import ACTIVATION_TYPES
from seamops.transformers._support import runs

NAME = "seamops"

# Each architecture's block, and the stock type of its `experts`.
ARCHITECTURES: dict[str, tuple[type[nn.Module], type[nn.Module]]] = {
    "Qwen3-MoE": (qwen3_moe.Qwen3MoeSparseMoeBlock, qwen3_moe.Qwen3MoeExperts),
    "Mixtral": (mixtral.MixtralSparseMoeBlock, mixtral.MixtralExperts),
    "DeepSeek-V3": (deepseek_v3.DeepseekV3MoE, deepseek_v3.DeepseekV3Experts),
}
_STOCK_EXPERTS = dict(ARCHITECTURES.values())


def forward(experts: Any, hidden_states: Tensor, expert_ids: Tensor, scores: Tensor) -> Tensor:
    is_plain = (
        experts.has_gate
        and not experts.has_bias
        and not getattr(experts, "has_post_expert_norm", False)
    )
    if not is_plain or not runs(hidden_states):
        return moe.grouped_mm_experts_forward(experts, hidden_states, expert_ids, scores)
    if _batched_is_faster(experts, expert_ids):
        return moe.batched_mm_experts_forward(experts, hidden_states, expert_ids, scores)

    routing = seamops.moe_route(expert_ids, experts.num_experts)
    ends = routing.offsets[1:]

    def project(rows: Tensor, weight: Tensor) -> Tensor:
        # Rows past the last expert's are left unwritten, and nothing reads them.
        return moe._grouped_linear(rows, weight, ends, is_transposed=experts.is_transposed)

    rows = seamops.moe_dispatch(hidden_states, routing)
    rows = project(experts._apply_gate(project(rows, experts.gate_up_proj)), experts.down_proj)
    return seamops.moe_combine(rows, routing.token_table, scores).to(hidden_states.dtype)


def _batched_is_faster(experts: Any, expert_ids: Tensor) -> bool:
    """`batched_mm` copies a weight for each choice. That pays only for a few choices, and where the
    grouped matmul is a loop that syncs with the host: on a GPU, in any dtype but bf16."""
    weight = experts.down_proj
    if not weight.is_cuda or weight.dtype == torch.bfloat16:
        return False
    is_training = torch.is_grad_enabled() and weight.requires_grad
    return not is_training and expert_ids.numel() <= experts.num_experts


def is_known_block(module: nn.Module) -> bool:
    return type(module) in _STOCK_EXPERTS


def obstacle(block: Any) -> str | None:
    """Why this known block's experts cannot run on seamops, if they cannot."""
    experts = block.experts
    if type(experts) is not _STOCK_EXPERTS[type(block)]:
        return f"its experts are quantised or replaced ({type(experts).__name__})"
    for weight in block.experts.parameters():
        if type(weight).__name__ not in ("Parameter", "DTensor") or weight.element_size() == 1:
            return "its experts are quantised"
        if weight.dtype not in ACTIVATION_TYPES:
            return f"its experts are in {weight.dtype}"
        if weight.shape[-1] * weight.element_size() % 16:
            return "PyTorch's grouped matmul needs rows that are a multiple of 16 bytes"
    return None


def choose(block: Any) -> None:
    block.experts.config._experts_implementation = NAME


moe.ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
