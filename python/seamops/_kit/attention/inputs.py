"""The prologue's arguments and their values, which its inference and training operators share."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._kit import formats
from seamops._kit.cases.case import TensorSpec, output, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.operators import AnyFloat, Arguments, Float, Fp8, Index, require

# "tensor", "heads" and "channels" have static scales: one, [H], or [H, width]. "head" and "mx" have
# computed ones: for each head of a token, or for each 32 elements.
Store = Literal["plain", "tensor", "heads", "channels", "head", "mx"]
CacheStore = Literal[Store, "mxfp4", "nvfp4"]
Rotary = Literal["full", "half", "none"]
Norms = Literal["qk", "q", "k", "none"]


@dataclass(frozen=True)
class Variant:
    """The options that few models use."""

    norm_across_heads: bool = False
    v_norm: bool = False
    rope_start: int = 0  # or as far on as the head has room for
    q_multiplier: bool = False


USUAL = Variant()
EVERY_OPTION = {"norm_across_heads": True, "v_norm": True, "rope_start": 32, "q_multiplier": True}


def describe(
    tokens: int = 16,
    q_heads: int = 4,
    kv_heads: int = 2,
    width: int = 128,
    v_width: int = 0,
    dtype: Float = "bfloat16",
    table_dtype: AnyFloat = "float32",
    index_dtype: Index = "int64",
    qkv: Literal["flat", "heads", "separate"] = "flat",
    destination: Literal["cache", "out"] = "cache",
    block_size: int = 16,
    rotary: Rotary = "full",
    pairing: Literal["neox", "gptj"] = "neox",
    positions: Literal["given", "requests", "mrope", "mrope-interleaved"] = "given",
    norms: Norms = "qk",
    gamma_offset: float = 0.0,
    norm_after_rope: bool = False,
    rotation: bool = False,
    q_store: Store = "plain",
    k_store: CacheStore = "plain",
    v_store: CacheStore = "plain",
    stored_dtype: Literal[Fp8, "int8"] = "float8_e4m3fn",
    variant: Variant = USUAL,
) -> Arguments:
    """A `v_width` of 0 stands for `width`."""
    v_width = v_width or width
    require(
        width % 2 == 0 and 0 < width <= 512 and v_width <= 512,
        "a width is up to 512, and Q's is even",
    )
    require(qkv != "heads" or v_width == width, "qkv as heads has one width")
    require(block_size > 0, "block_size is at least 1")
    args: Arguments = {
        "gamma_offset": gamma_offset,
        "norm_after_rope": norm_after_rope,
        "pairing": pairing,
        "norm_across_heads": variant.norm_across_heads,
        "v_norm": variant.v_norm,
        "q_multiplier": tensor("float32", tokens) if variant.q_multiplier else None,
    }
    if qkv == "separate":
        args["qkv"], args["qkv_k"] = (
            tensor(dtype, tokens, heads, width) for heads in (q_heads, kv_heads)
        )
        args["qkv_v"] = tensor(dtype, tokens, kv_heads, v_width)
    else:
        columns = (q_heads + kv_heads) * width + kv_heads * v_width
        args["qkv"] = tensor(
            dtype, tokens, *((columns,) if qkv == "flat" else (columns // width, width))
        )
    for name, heads in (("q", q_heads), ("k", kv_heads)):
        if name in norms:
            args[f"{name}_gamma"] = tensor(
                dtype, width * (heads if variant.norm_across_heads else 1)
            )
    if rotation:
        args["rotation"] = tensor(dtype, width, width)
    if pairs := {"full": width // 2, "half": width // 4, "none": 0}[rotary]:
        args["cos_sin"] = tensor(table_dtype, max(tokens, 256), 2 * pairs)
        args["rope_start"] = min(variant.rope_start, width - 2 * pairs)
        args |= _describe_positions(positions, index_dtype, tokens, pairs)

    def stored(
        store: CacheStore, places: tuple[int, ...], heads: int, size: int
    ) -> list[TensorSpec | None]:
        """The destination, its static scale, and its computed ones."""
        if store in ("mxfp4", "nvfp4"):
            block, scales = (32, "float8_e8m0fnu") if store == "mxfp4" else (16, "float8_e4m3fn")
            require(size % block == 0, "an fp4 head is whole blocks")
            return [
                output("float4_e2m1fn_x2", *places, heads, size // 2),
                tensor("float32", 1) if store == "nvfp4" else None,
                output(scales, *places, heads, size // block),
            ]
        require(
            store != "mx" or (size % 32 == 0 and stored_dtype != "int8"),
            "MX is fp8, in blocks of 32",
        )
        static = {"tensor": (1,), "heads": (heads,), "channels": (heads, size)}
        computed = {
            "head": output("float32", *places, heads),
            "mx": output("float8_e8m0fnu", *places, heads, size // 32),
        }
        return [
            output(dtype if store == "plain" else stored_dtype, *places, heads, size),
            tensor("float32", *static[store]) if store in static else None,
            computed.get(store),
        ]

    args["q_out"], args["q_scaling_tensor"], args["q_scale_out"] = stored(
        q_store, (tokens,), q_heads, width
    )
    if q_store != "plain":
        args |= {
            "q_dtype": stored_dtype,
            "q_scaling": "static" if args["q_scaling_tensor"] else q_store,
        }
    if destination == "out":
        require(k_store == v_store == "plain", "only caches are quantised")
        return args | {
            "k_out": output(dtype, tokens, kv_heads, width),
            "v_out": output(dtype, tokens, kv_heads, v_width),
        }
    pages = 2 * -(-tokens // block_size) + 1, block_size
    for name, store, size in (("k", k_store, width), ("v", v_store, v_width)):
        args |= zip(
            (f"{name}_cache", f"{name}_scale", f"{name}_scale_cache"),
            stored(store, pages, kv_heads, size),
            strict=True,
        )
    return args | {"slot_mapping": tensor(index_dtype, tokens)}


def _describe_positions(positions: str, dtype: str, tokens: int, pairs: int) -> Arguments:
    if positions == "given":
        return {"positions": tensor(dtype, tokens)}
    if positions == "requests":
        requests = min(tokens + 1, 16)
        return {"query_start_loc": tensor(dtype, requests + 1), "seq_lens": tensor(dtype, requests)}
    spatial = pairs * 5 // 16
    return {
        "positions": tensor(dtype, 3, tokens),
        "mrope_section": (pairs - 2 * spatial, spatial, spatial),
        "mrope_interleaved": positions == "mrope-interleaved",
    }


def _shapes(args: Arguments) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in args.items() if isinstance(value, Tensor)}


def fill_indices(args: Arguments, draw: Draw, cache: Tensor | None) -> dict[str, Tensor]:
    """The table of angles, and what says each token's position and its slot in `cache`."""
    given = _shapes(args)
    made, table_rows = {}, given.get("cos_sin", [2**20])[0]
    if "cos_sin" in given:
        # From the tangent of half the angle, which needs no library function.
        tangent = 2 * draw.normal((table_rows, given["cos_sin"][1] // 2))
        made["cos_sin"] = torch.cat((1 - tangent * tangent, 2 * tangent), 1) / (
            1 + tangent * tangent
        ).repeat(1, 2)
    if "positions" in given:
        made["positions"] = draw.integers(0, table_rows, given["positions"])
    if "seq_lens" in given:
        requests = given["seq_lens"][0]
        new = draw.lengths(len(args["qkv"]), requests, table_rows)
        made["query_start_loc"] = torch.cat((new.new_zeros(1), new.cumsum(0)))
        made["seq_lens"] = new + draw.integers(0, table_rows, [requests]) % (table_rows - new + 1)
    if "slot_mapping" in given and cache is not None:
        count, slots = given["slot_mapping"][0], cache.shape[:2].numel()
        made["slot_mapping"] = draw.some_skipped(
            torch.cat((draw.permutation(slots, count), torch.full([count], -1)))[:count]
        )
    return made


def fill(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    given, made = _shapes(args), fill_indices(args, draw, args.get("k_cache"))
    for name in ("q_gamma", "k_gamma"):
        if name in given:
            made[name] = 1 - args["gamma_offset"] + draw.normal(given[name]) / 4
    if "rotation" in given:
        made["rotation"] = draw.normal(given["rotation"]) / 8
    for name, store in (
        ("q_scaling_tensor", "q_out"),
        ("k_scale", "k_cache"),
        ("v_scale", "v_cache"),
    ):
        if name in given:  # small enough that the largest values saturate
            dtype = args["kv_dtype"] if args[store].dtype == torch.uint8 else args[store].dtype
            made[name] = (2 + 3 * draw.uniform(given[name])) / formats.largest(dtype or torch.int8)
            if dtype == formats.FP4:  # a second level
                made[name] /= formats.largest(formats.E4M3)
    return made


def qkv_parameter(args: Arguments) -> dict[str, Any]:
    """The Python functions take as one `qkv` what the operators take as up to three tensors."""
    parts = args["qkv"], args["qkv_k"], args["qkv_v"]
    return {"qkv": args["qkv"] if args["qkv_k"] is None else parts}
