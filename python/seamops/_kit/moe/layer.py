"""A whole Qwen3-30B-A3B MoE layer, router included, under each experts implementation."""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seamops._kit.accuracy import Mismatch
from seamops._kit.bench.workload import Inputs, Target, Workload

_HIDDEN, _INTERMEDIATE, _EXPERTS, _TOP_K = 2048, 768, 128, 8
_EXPERT_BYTES = 3 * _HIDDEN * _INTERMEDIATE * 2
_MOST_COPIED = 16e9


def workload(tokens: int, device: torch.device) -> Workload:
    def make_inputs(seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)
        return {"x": torch.randn(1, tokens, _HIDDEN, generator=generator, device=device).bfloat16()}

    def floor_bytes(inputs: Inputs) -> int:
        router = _block(device, "eager").gate
        used = len(router(inputs["x"])[2].unique())
        return used * _EXPERT_BYTES + router.weight.nbytes + 2 * inputs["x"].nbytes

    def verify(inputs: Inputs) -> None:
        ours, stock = (_block(device, name)(inputs["x"]).float() for name in ("seamops", "eager"))
        if not (error := (ours - stock).norm() / stock.norm()) < 0.02:
            raise Mismatch(f"the layer's output is {error:.1%} from the stock one's")

    def bind(name: str, inputs: Inputs) -> Callable[[], Tensor]:
        if name == "batched_mm" and (copied := tokens * _TOP_K * _EXPERT_BYTES) > _MOST_COPIED:
            raise MemoryError(f"it would copy {copied / 1e9:.0f} GB of weights")
        return functools.partial(_block(device, name), inputs["x"])

    names = ("seamops", "eager", "grouped_mm", "batched_mm")
    contenders: dict[str, Any] = {name: functools.partial(bind, name) for name in names}
    return Workload(
        f"Qwen3-30B-A3B layer T={tokens}",
        Target(),
        make_inputs,
        floor_bytes,
        verify,
        contenders,
        syncing=("eager",),
    )


@functools.cache
def _block(device: torch.device, implementation: str) -> Any:
    """All of them share the eager one's weights."""
    if implementation != "eager":
        eager = _block(device, "eager")
        block = copy.deepcopy(eager, {id(weight): weight for weight in eager.parameters()})
        block.experts.config._experts_implementation = implementation
        return block
    importlib.import_module("seamops.transformers")
    qwen3_moe = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen3_moe.Qwen3MoeConfig(
        hidden_size=_HIDDEN,
        moe_intermediate_size=_INTERMEDIATE,
        num_experts=_EXPERTS,
        num_experts_per_tok=_TOP_K,
        norm_topk_prob=True,
        experts_implementation="eager",
    )
    block = (
        qwen3_moe.Qwen3MoeSparseMoeBlock(config).to("meta", torch.bfloat16).to_empty(device=device)
    )
    generator = torch.Generator(device).manual_seed(0)
    for weight in block.requires_grad_(False).parameters():
        weight.uniform_(-0.04, 0.04, generator=generator)
    return block
