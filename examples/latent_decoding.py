"""Decodes a small model with latent attention (MLA) from a paged cache, in bf16 and in fp8.

seamops fills the cache, and attention runs on the latents themselves, as in serving engines. Each
step's logits are compared with those of plain, unpaged attention over expanded keys and values.
"""

import argparse
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

import seamops

VOCABULARY, HIDDEN, HEADS, WIDTH, LATENT, ROPE = 256, 256, 4, 128, 512, 64
PAGE_SIZE, PAGES_EACH, STEPS = 16, 4, 8
PROMPT_LENGTHS = 3, 45, 16, 29


class Model(nn.Module):
    """One attention layer between an embedding and the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.q = nn.Linear(HIDDEN, HEADS * (WIDTH + ROPE))
        self.kv = nn.Linear(HIDDEN, LATENT + ROPE)
        self.kv_norm = nn.RMSNorm(LATENT, eps=1e-6)
        nn.init.normal_(self.kv_norm.weight, 1, 0.2)
        self.to_k, self.to_v = (
            nn.Parameter(torch.randn(HEADS, LATENT, WIDTH) * LATENT**-0.5) for _ in "kv"
        )
        self.logits = nn.Linear(HEADS * WIDTH, VOCABULARY, bias=False)
        frequencies = 1e4 ** -(torch.arange(0, ROPE, 2) / ROPE)
        angles = torch.outer(torch.arange(PAGES_EACH * PAGE_SIZE), frequencies)
        self.cos_sin = nn.Buffer(torch.cat((angles.cos(), angles.sin()), dim=1))

    def forward(self, tokens: Tensor) -> Tensor:
        """The last token's logits, in plain PyTorch and with no cache."""
        hidden = self.embed(tokens)
        phases = torch.complex(*self.cos_sin[: len(tokens)].chunk(2, dim=1))

        def rope(x: Tensor) -> Tensor:
            pairs = torch.complex(x[..., 0::2], x[..., 1::2])
            return torch.view_as_real(pairs * phases).flatten(-2)

        q = self.q(hidden).view(len(tokens), HEADS, -1).transpose(0, 1)
        latent, k_rope = self.kv(hidden).split((LATENT, ROPE), dim=1)
        latent = self.kv_norm(latent)
        q = torch.cat((q[..., :WIDTH], rope(q[..., WIDTH:])), dim=2)
        k = torch.cat((latent @ self.to_k, rope(k_rope).expand(HEADS, -1, -1)), dim=2)
        mixed = functional.scaled_dot_product_attention(q, k, latent @ self.to_v, is_causal=True)
        logits: Tensor = self.logits(mixed[:, -1].flatten())
        return logits


class Engine:
    def __init__(self, model: Model, layout: Literal["plain", "fp8-656"], requests: int) -> None:
        self.model, self.device = model, model.cos_sin.device
        size, dtype = (LATENT + ROPE, torch.bfloat16) if layout == "plain" else (656, torch.uint8)
        pages = requests * PAGES_EACH
        buffer = torch.zeros(pages, PAGE_SIZE, size, dtype=dtype, device=self.device)
        self.cache = seamops.MlaCache.view(buffer, layout)
        self.page_table = torch.randperm(pages, device=self.device).view(requests, PAGES_EACH)
        self.cached = [0] * requests

    def step(self, requests: list[list[int]]) -> Tensor:
        """Takes in every request's new tokens at once, and gives each one's next logits."""
        new = [
            (request[position], index, position)
            for index, request in enumerate(requests)
            for position in range(self.cached[index], len(request))
        ]
        tokens, owners, positions = torch.tensor(new, device=self.device).unbind(1)
        slots = self.page_table[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        self.cached = [len(request) for request in requests]

        model, hidden = self.model, self.model.embed(tokens)
        q = model.q(hidden).view(len(new), HEADS, WIDTH + ROPE).bfloat16()
        seamops.mla_norm_rope_cache(
            q,
            model.kv(hidden).bfloat16(),
            model.cos_sin,
            self.cache,
            slots,
            positions=positions,
            kv_gamma=model.kv_norm.weight,
            q_out=q,
        )
        last = owners.bincount().cumsum(0) - 1
        logits: Tensor = model.logits(self._attend(q[last].float()).flatten(1))
        return logits

    def _rows(self) -> Tensor:
        """Each request's cached tokens, as `[requests, tokens, LATENT + ROPE]`."""
        cache, rows = self.cache, self.cache.latent
        if cache.quantization is not None and cache.rope is not None:
            latent = seamops.dequantize(cache.latent, cache.scales, cache.quantization)
            rows = torch.cat((latent, cache.rope), dim=2)
        return rows[self.page_table].flatten(1, 2).float()

    def _attend(self, q: Tensor) -> Tensor:
        """Attends to the latents themselves.

        K's up-projection is applied to Q instead, and V's to the result, so no cached token is
        expanded.
        """
        model, rows = self.model, self._rows()
        absorbed = torch.einsum("rhw,hlw->rhl", q[..., :WIDTH], model.to_k)
        q = torch.cat((absorbed, q[..., WIDTH:]), dim=2)
        lengths = torch.tensor(self.cached, device=self.device)
        visible = torch.arange(rows.shape[1], device=self.device) < lengths[:, None, None]
        mixed = functional.scaled_dot_product_attention(
            q, rows, rows[..., :LATENT], visible, scale=(WIDTH + ROPE) ** -0.5
        )
        return torch.einsum("rhl,hlw->rhw", mixed, model.to_v)


def worst_error(model: Model, layout: Literal["plain", "fp8-656"]) -> float:
    requests = [torch.randint(VOCABULARY, (length,)).tolist() for length in PROMPT_LENGTHS]
    engine, worst = Engine(model, layout, len(requests)), 0.0
    for _ in range(STEPS):
        for request, logits in zip(requests, engine.step(requests), strict=True):
            unpaged = model(torch.tensor(request, device=engine.device))
            worst = max(worst, float((logits - unpaged).norm() / unpaged.norm()))
            request.append(int(logits.argmax()))
    return worst


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    model = Model().to(parser.parse_args().device)
    errors = worst_error(model, "plain"), worst_error(model, "fp8-656")
    # A few times each format's rounding error.
    for layout, error, allowed in zip(("plain", "fp8-656"), errors, (0.01, 0.08), strict=True):
        print(f"{layout}: the logits are within {error:.2%} of unpaged attention's")
        if not error < allowed:
            raise SystemExit(f"expected at most {allowed:.0%}")


if __name__ == "__main__":
    main()
