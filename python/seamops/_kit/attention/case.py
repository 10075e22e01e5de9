"""A call of the prologue, described by its options and filled with seeded random values."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from seamops._kit import formats
from seamops._kit.attention.reference import Arguments


@dataclass(frozen=True)
class Store:
    """How Q, K or V is quantised.

    "tensor", "heads" and "channels" have static scales: one, `[H]`, or `[H, width]`. The others
    have computed ones. fp4 takes "mx", or else has e4m3 block scales: alone with "e4m3", and under
    a static second level with "tensor" or "heads".
    """

    dtype: torch.dtype
    scaling: Literal["tensor", "heads", "channels", "head", "mx", "e4m3"]


@dataclass(frozen=True)
class Case:
    tokens: int
    q_heads: int = 64
    kv_heads: int = 8
    width: int = 128
    v_width: int | None = None  # by default `width`
    rotary_width: int | None = None  # by default `width`; 0 for no RoPE
    dtype: torch.dtype = torch.bfloat16
    table_dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype | None = None  # the input's
    index_dtype: torch.dtype = torch.int64
    norms: str = "qk"
    gamma_offset: float = 0.0
    norm_after_rope: bool = False
    pairing: str = "neox"
    positions: Literal["given", "requests", "mrope", "mrope-interleaved"] = "given"
    rotation: bool = False
    q: Store | None = None
    k: Store | None = None
    v: Store | None = None
    cache_layout: Literal["NHD", "HND"] = "NHD"
    head_first_q: bool = False
    block_size: int = 16
    table_rows: int = 4096
    norm_across_heads: bool = False
    v_norm: bool = False
    rope_start: int = 0
    q_multiplier: bool = False

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        return _Builder(self, torch.device(device), seed).build()


class _Builder:
    def __init__(self, case: Case, device: torch.device, seed: int) -> None:
        self.case = case
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)
        self.blocks = 2 * -(-case.tokens // case.block_size) + 1

    def build(self) -> Arguments:
        case = self.case
        v_width = case.width if case.v_width is None else case.v_width
        weight_dtype = case.weight_dtype or case.dtype
        columns = (case.q_heads + case.kv_heads) * case.width + case.kv_heads * v_width
        slots = torch.randperm(
            self.blocks * case.block_size, generator=self.generator, device=self.device
        )
        args: Arguments = {
            "qkv": self.normal(case.tokens, columns).to(case.dtype),
            "slot_mapping": slots[: case.tokens].to(case.index_dtype),
            "gamma_offset": case.gamma_offset,
            "norm_after_rope": case.norm_after_rope,
            "norm_across_heads": case.norm_across_heads,
            "v_norm": case.v_norm,
            "rope_start": case.rope_start,
            **self.rope(),
            **self.q_store(),
            **self.cache("k", case.k, case.width),
            **self.cache("v", case.v, v_width),
        }
        for name in case.norms:
            heads = case.q_heads if name == "q" else case.kv_heads
            size = case.width * (heads if case.norm_across_heads else 1)
            gamma = 1 - case.gamma_offset + 0.25 * self.normal(size)
            args[f"{name}_gamma"] = gamma.to(weight_dtype)
        if case.rotation:
            matrix = self.normal(case.width, case.width) * case.width**-0.5
            args["rotation"] = matrix.to(weight_dtype)
        if case.q_multiplier:
            args["q_multiplier"] = 1 + self.normal(case.tokens)
        return args

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self.generator, device=self.device)

    def rope(self) -> Arguments:
        case = self.case
        pairs = (case.width if case.rotary_width is None else case.rotary_width) // 2
        rows = max(case.table_rows, case.tokens)
        angles = self.uniform(rows, pairs) * 2 * torch.pi
        table = torch.cat((angles.cos(), angles.sin()), dim=1).to(case.table_dtype)
        args: Arguments = {"cos_sin": table if pairs else None, "pairing": case.pairing}
        if case.positions == "requests":
            return args | self.requests(rows)
        if case.positions == "given" or not pairs:
            return args | {"positions": self.integers(rows, case.tokens).to(case.index_dtype)}
        spatial = pairs * 5 // 16  # Qwen3-VL's (24, 20, 20)
        return args | {
            "positions": self.integers(rows, 3, case.tokens).to(case.index_dtype),
            "mrope_section": (pairs - 2 * spatial, spatial, spatial),
            "mrope_interleaved": case.positions == "mrope-interleaved",
        }

    def requests(self, table_rows: int) -> Arguments:
        """Up to 16 requests of random lengths, some perhaps with no new tokens."""
        tokens = self.case.tokens
        cuts = self.integers(tokens + 1, min(tokens, 15)).sort().values
        starts = torch.cat((cuts.new_zeros(1), cuts, cuts.new_full((1,), tokens)))
        new = starts.diff()
        earlier = (self.uniform(len(new)).double() * (table_rows - new + 1)).long()
        return {
            "query_start_loc": starts.to(self.case.index_dtype),
            "seq_lens": (earlier + new).to(self.case.index_dtype),
        }

    def static_scale(self, store: Store, heads: int, width: int) -> Tensor:
        """Small enough that the largest values saturate."""
        shape = {"tensor": (1,), "heads": (heads,), "channels": (heads, width)}[store.scaling]
        return (2 + 3 * self.uniform(*shape)) / formats.largest(store.dtype)

    def q_store(self) -> Arguments:
        case, store = self.case, self.case.q
        args: Arguments = {}
        if store is not None:
            args = {"q_dtype": store.dtype, "q_scaling": store.scaling}
            if store.scaling not in ("head", "mx"):
                args["q_scaling"] = self.static_scale(store, case.q_heads, case.width)
        if case.head_first_q:
            dtype = store.dtype if store else case.dtype
            args["q_out"] = self.garbage(dtype, case.q_heads, case.tokens, case.width).transpose(
                0, 1
            )
        return args

    def cache(self, name: str, store: Store | None, width: int) -> Arguments:
        if store is None:
            return {f"{name}_cache": self.pages(self.case.dtype, width)}
        is_fp4 = store.dtype == formats.FP4
        args = {f"{name}_cache": self.pages(store.dtype, width // 2 if is_fp4 else width)}
        if is_fp4 and store.scaling != "mx":
            args[f"{name}_scale_cache"] = self.pages(formats.E4M3, width // 16)
            if store.scaling != "e4m3":
                scale = self.static_scale(store, self.case.kv_heads, width)
                args[f"{name}_scale"] = scale / formats.largest(formats.E4M3)
        elif store.scaling == "head":
            args[f"{name}_scale_cache"] = self.pages(torch.float32)
        elif store.scaling == "mx":
            blocks = width // formats.MX_BLOCK
            args[f"{name}_scale_cache"] = self.pages(torch.float8_e8m0fnu, blocks)
        else:
            args[f"{name}_scale"] = self.static_scale(store, self.case.kv_heads, width)
        return args

    def pages(self, dtype: torch.dtype, *width: int) -> Tensor:
        rows, heads = self.case.block_size, self.case.kv_heads
        if self.case.cache_layout == "NHD":
            return self.garbage(dtype, self.blocks, rows, heads, *width)
        return self.garbage(dtype, self.blocks, heads, rows, *width).transpose(1, 2)

    def garbage(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Random bits, so that a missed or stray write shows."""
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).random_(generator=self.generator)
        return tensor


_E4M3 = torch.float8_e4m3fn


def recipes(tokens: int) -> dict[str, Case]:
    return {
        "fp8-rotated": Case(
            tokens,
            positions="requests",
            rotation=True,
            q=Store(_E4M3, "head"),
            k=Store(_E4M3, "head"),
            v=Store(_E4M3, "heads"),
            cache_layout="HND",
            head_first_q=True,
        ),
        "mrope-int8": Case(
            tokens,
            positions="mrope-interleaved",
            rotation=True,
            k=Store(torch.int8, "head"),
            v=Store(_E4M3, "channels"),
        ),
        "mrope-mx": Case(
            tokens,
            positions="mrope-interleaved",
            q=Store(_E4M3, "mx"),
            k=Store(_E4M3, "mx"),
            v=Store(_E4M3, "channels"),
        ),
    }
