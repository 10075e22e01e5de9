"""Seeded inputs like those of a model's MoE layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import seamops


@dataclass(frozen=True)
class Case:
    tokens: int
    width: int = 0
    top_k: int = 8
    experts: int = 256
    dtype: torch.dtype = torch.bfloat16
    wide_table: bool = False  # as wide as the experts

    def route_arguments(self, device: torch.device | str, seed: int = 0) -> dict[str, Any]:
        generator = torch.Generator(device).manual_seed(seed)
        logits = torch.rand(self.tokens, self.experts, generator=generator, device=device)
        return {"expert_ids": logits.topk(self.top_k).indices, "num_experts": self.experts}

    def dispatch_arguments(self, device: torch.device | str, seed: int = 0) -> dict[str, Any]:
        routing = seamops.moe_route(**self.route_arguments(device, seed))
        return {"x": self.normal(self.tokens, device, seed), "routing": routing}

    def combine_arguments(self, device: torch.device | str, seed: int = 0) -> dict[str, Any]:
        choices = self.route_arguments(device, seed)
        table = seamops.moe_route(**choices).token_table
        rows = self.normal(table.numel(), device, seed)
        generator = torch.Generator(device).manual_seed(seed)
        scores = torch.rand(table.shape, generator=generator, device=device)
        if self.wide_table:
            shape, ids = (self.tokens, self.experts), choices["expert_ids"]
            table = table.new_full(shape, -1).scatter(1, ids, table)
            scores = scores.new_zeros(shape).scatter(1, ids, scores)
        return {"rows": rows, "token_table": table, "score_table": scores}

    def normal(self, rows: int, device: torch.device | str, seed: int = 0) -> Tensor:
        generator = torch.Generator(device).manual_seed(seed + rows)
        return torch.randn(rows, self.width, generator=generator, device=device, dtype=self.dtype)
