"""Serves requests of different lengths from a paged KV cache, in bf16 and in fp8.

seamops fills the cache, and PyTorch's FlexAttention reads it. Each step's logits are compared with
those of plain, unpaged attention over the whole sequence.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import seamops

VOCABULARY, HIDDEN, Q_HEADS, KV_HEADS, WIDTH = 256, 256, 4, 2, 64
PAGES, PAGE_SIZE, LONGEST = 16, 16, 128


class Model(nn.Module):
    """One attention layer between an embedding and the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.qkv = nn.Linear(HIDDEN, (Q_HEADS + 2 * KV_HEADS) * WIDTH)
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH, eps=1e-6), nn.RMSNorm(WIDTH, eps=1e-6)
        self.logits = nn.Linear(Q_HEADS * WIDTH, VOCABULARY, bias=False)
        angles = torch.outer(torch.arange(LONGEST), 1e4 ** -(torch.arange(0, WIDTH, 2) / WIDTH))
        self.cos_sin = nn.Buffer(torch.cat((angles.cos(), angles.sin()), dim=1))

    def forward(self, tokens: Tensor) -> Tensor:
        """The last token's logits, in plain PyTorch and with no cache."""
        heads = self.qkv(self.embed(tokens)).view(len(tokens), -1, WIDTH).transpose(0, 1)
        q, k, v = heads.split((Q_HEADS, KV_HEADS, KV_HEADS))
        cos, sin = self.cos_sin[: len(tokens)].chunk(2, dim=1)

        def rope(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)

        mixed = functional.scaled_dot_product_attention(
            rope(self.q_norm(q)), rope(self.k_norm(k)), v, is_causal=True, enable_gqa=True
        )
        logits: Tensor = self.logits(mixed[:, -1].flatten())
        return logits


@dataclass
class Request:
    tokens: list[int]
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model: Model, dtype: torch.dtype, attend: Callable[..., Tensor]) -> None:
        self.model, self.attend, self.device = model, attend, model.cos_sin.device
        self.free_pages = torch.randperm(PAGES).tolist()
        # Head first, as FlexAttention wants them. seamops takes a view with any strides.
        self.kv = torch.zeros(2, KV_HEADS, PAGES, PAGE_SIZE, WIDTH, dtype=dtype, device=self.device)
        self.scales = (
            torch.ones(self.kv.shape[:-1], device=self.device) if dtype.itemsize == 1 else None
        )
        self.owner = torch.full((PAGES * PAGE_SIZE,), -1, device=self.device)  # of each slot

    def step(self, requests: list[Request]) -> Tensor:
        """Takes in every request's new tokens at once, and gives each one's next logits."""
        starts = torch.tensor([0] + [len(r.tokens) - r.cached for r in requests]).cumsum(0)
        new = [
            (request.tokens[position], index, self._slot(request, position))
            for index, request in enumerate(requests)
            for position in range(request.cached, len(request.tokens))
        ]
        tokens, owners, slots = torch.tensor(new, device=self.device).unbind(1)
        self.owner[slots] = owners
        for request in requests:
            request.cached = len(request.tokens)

        model = self.model
        k_cache, v_cache = self.kv.permute(0, 2, 3, 1, 4)
        k_scales, v_scales = (
            (None, None) if self.scales is None else self.scales.permute(0, 2, 3, 1)
        )
        q, _ = seamops.qkv_norm_rope_cache(
            model.qkv(model.embed(tokens)).bfloat16(),
            model.cos_sin,
            k_cache,
            v_cache,
            slots,
            query_start_loc=starts.to(self.device),
            seq_lens=torch.tensor([request.cached for request in requests], device=self.device),
            q_gamma=model.q_norm.weight,
            k_gamma=model.k_norm.weight,
            k_scale_cache=k_scales,
            v_scale_cache=v_scales,
        )
        last = starts[1:] - 1
        logits: Tensor = model.logits(self._attend(q[last]).flatten(1).float())
        return logits

    def _slot(self, request: Request, position: int) -> int:
        if position == len(request.pages) * PAGE_SIZE:
            request.pages.append(self.free_pages.pop())
        return request.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def _attend(self, q: Tensor) -> Tensor:
        """Request i's last token, `q[i]`, attends to the slots that the request owns."""
        owner = self.owner

        def visible(_batch: Tensor, _head: Tensor, request: Tensor, slot: Tensor) -> Tensor:
            return owner[slot] == request

        mask = create_block_mask(visible, None, None, len(q), len(owner), self.device)
        kv = (
            self.kv
            if self.scales is None
            else (self.kv.float() * self.scales[..., None]).bfloat16()
        )
        k, v = kv.flatten(2, 3)[:, None]
        mixed = self.attend(q.transpose(0, 1)[None], k, v, block_mask=mask, enable_gqa=True)
        return mixed[0].transpose(0, 1)


def worst_error(model: Model, dtype: torch.dtype, attend: Callable[..., Tensor]) -> float:
    engine = Engine(model, dtype, attend)
    requests = [
        Request(torch.randint(VOCABULARY, (length,)).tolist()) for length in (3, 45, 16, 29)
    ]
    worst = 0.0
    for _ in range(8):
        for request, logits in zip(requests, engine.step(requests), strict=True):
            unpaged = model(torch.tensor(request.tokens, device=engine.device))
            worst = max(worst, float((logits - unpaged).norm() / unpaged.norm()))
            request.tokens.append(int(logits.argmax()))
    return worst


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="use FlexAttention's fused kernel")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = Model().to(options.device)
    attend: Any = torch.compile(flex_attention) if options.compile else flex_attention
    # A few times each format's rounding error.
    for dtype, allowed in ((torch.bfloat16, 0.01), (torch.float8_e4m3fn, 0.08)):
        error = worst_error(model, dtype, attend)
        print(f"{dtype}: the logits are within {error:.2%} of unpaged attention's")
        if not error < allowed:
            raise SystemExit(f"expected at most {allowed:.0%}")


if __name__ == "__main__":
    main()
