"""The descriptions of latent attention's prologue, for inference and for training."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from seamops import MlaCache
from seamops._kit import formats, stores
from seamops._kit.attention.inputs import fill_indices
from seamops._kit.batches import by_rows, take, take_rows
from seamops._kit.cases.case import output, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.mla import verify, workloads
from seamops._kit.mla.verify import CACHES
from seamops._kit.operators import AnyFloat, Arguments, Float, Index, Operator, Pick, require
from seamops._kit.stores import PLAIN, Store


@dataclass(frozen=True)
class Layer:
    """The options that both operators share. With no Q heads there is no Q."""

    q_heads: int = 3
    q_width: int = 32  # N
    latent: int = 64  # C
    rope: int = 16  # R
    dtype: Float = "bfloat16"
    table_dtype: AnyFloat = "float32"
    gamma_dtype: Literal[AnyFloat, "same", "none"] = "same"
    index_dtype: Index = "int64"
    pairing: Literal["gptj", "neox", "gptj_to_neox"] = "gptj"

    def arguments(self, tokens: int, normed: int) -> Arguments:
        require(self.rope % 2 == 0 and self.rope <= 512, "R is even and up to 512")
        require(max(self.q_width, self.latent) + self.rope <= 2048, "a row is up to 2048 wide")
        args: Arguments = {
            "kv": tensor(self.dtype, tokens, self.latent + self.rope),
            "cos_sin": tensor(self.table_dtype, max(tokens, 64), self.rope),
            "positions": tensor(self.index_dtype, tokens),
            "pairing": self.pairing,
        }
        if self.gamma_dtype != "none":
            dtype = self.dtype if self.gamma_dtype == "same" else self.gamma_dtype
            args["kv_gamma"] = tensor(dtype, normed)
        if self.q_heads:
            shape = tokens, self.q_heads, self.q_width + self.rope
            args |= {"q": tensor(self.dtype, *shape), "q_out": output(self.dtype, *shape)}
        return args


_LAYER = Layer()


def _describe(
    tokens: int = 9,
    layer: Layer = _LAYER,
    store: Store = PLAIN,
    rope_store: Literal["joined", "apart", Float] = "joined",
    spare_scales: bool = False,
    block_size: int = 4,
    turns: bool = True,
    norm_rope_part: bool = False,
    q_norm: bool = False,
) -> Arguments:
    """The last R elements are stored as the latent is, in its tensor or apart, or in a dtype."""
    require(block_size > 0, "block_size is at least 1")
    require(store.scale_layout == "rows", "a cache's scales are by rows")
    per_byte = 2 if store.code_dtype == "float4_e2m1fn_x2" else 1
    require(layer.latent % per_byte == 0, "fp4 comes in pairs")
    args = layer.arguments(tokens, layer.latent + layer.rope * norm_rope_part)
    if not turns:
        del args["cos_sin"], args["positions"]
    pages = 2 * -(-tokens // block_size) + 1, block_size
    is_alike = rope_store in ("joined", "apart")
    stored = store.arguments(layer.dtype, *pages, layer.latent + layer.rope * is_alike)
    latent, scales = stored.pop("out"), stored.pop("out_scales", None)
    if rope_store == "apart":
        args["cache_rope"] = output(latent.dtype, *pages, layer.rope // per_byte)
        latent = output(latent.dtype, *pages, layer.latent // per_byte)
    elif not is_alike:
        args["cache_rope"] = output(rope_store, *pages, layer.rope)
    if scales and spare_scales:
        scales = output(scales.dtype, *pages, formats.round_up(scales.shape[2], 4))
    return (
        args
        | {f"cache_{name}": value for name, value in stored.items()}
        | {"cache_latent": latent, "cache_scales": scales, "q_norm": q_norm}
        | {"slot_mapping": tensor(layer.index_dtype, tokens), "norm_rope_part": norm_rope_part}
    )


def _describe_training(
    tokens: int = 9, layer: Layer = _LAYER, turn_back: bool = False
) -> Arguments:
    return layer.arguments(tokens, layer.latent) | {
        "turn_back": turn_back,
        "latent_out": output(layer.dtype, tokens, layer.latent),
        "rope_out": output(layer.dtype, tokens, layer.rope),
    }


def _fill(args: Arguments, draw: Draw) -> dict[str, Tensor]:
    made = fill_indices(args, draw, args.get("cache_latent"))
    if args["kv_gamma"] is not None:
        made["kv_gamma"] = 1 + draw.normal(args["kv_gamma"].shape) / 4
    if args.get("cache_quantization_scale") is not None:
        own = {name.removeprefix("cache_"): value for name, value in args.items()}
        made["cache_quantization_scale"] = stores.fill(own, draw)["quantization_scale"]
    return made


def _parameters(args: Arguments) -> Arguments:
    latent, rope, scales = (args[name] for name in CACHES)
    quantization = verify.quantization_of(args)
    return {"cache": MlaCache(latent, rope, scales=scales, quantization=quantization)}


def _batch(args: Arguments, pick: Pick) -> Arguments:
    """Each picked token has a page of its own."""
    index = pick(len(args["kv"]))
    taken = take_rows(args, index, "q", "kv", "positions", "q_out")
    for name in (name for name in CACHES if args[name] is not None):
        taken[name] = take(args[name].flatten(0, 1), verify.slots_of(args)[index])[:, None]
    return taken | {"slot_mapping": torch.arange(len(index))}


def _moved(args: Arguments) -> dict[str, int]:
    moved = {}
    if (table := args["cos_sin"]) is not None:
        moved["cos_sin"] = len(args["positions"].unique()) * table[0].nbytes
    for name in (name for name in CACHES if args.get(name) is not None):
        stored = int((args["slot_mapping"] >= 0).sum())
        moved[name] = stored * args[name].shape[2] * args[name].itemsize
    return moved


_FP8_BLOCKS = {"code_dtype": "float8_e4m3fn", "block": 32, "rope_store": "bfloat16"}
_NVFP4 = {"code_dtype": "float4_e2m1fn_x2", "block": 16, "scale_rule": "two_level"}

OPERATORS = [
    Operator(
        "mla_norm_rope_cache",
        _describe,
        fill=_fill,
        samples=[
            _FP8_BLOCKS | {"scale_rule": "power_of_two", "spare_scales": True},
            _NVFP4 | {"norm_rope_part": True, "q_norm": True},
            {"latent": 5, "rope": 6, "q_heads": 0, "dtype": "float32", "pairing": "neox"},
        ],
        parameters=_parameters,
        returns=("q_out",),
        judge=verify.judge,
        batch=_batch,
        moved=_moved,
        workloads=workloads.workloads,
    ),
    Operator(
        "mla_norm_rope",
        _describe_training,
        fill=_fill,
        samples=[
            {"pairing": "gptj_to_neox"},
            {"latent": 5, "rope": 6, "q_width": 3, "dtype": "float32", "gamma_dtype": "none"},
        ],
        internal=("turn_back",),
        judge=verify.judge_training,
        differentiable=("q", "kv", "kv_gamma"),
        gradients=verify.expect_gradients,
        batch=by_rows("kv", "q", "positions", "q_out", "latent_out", "rope_out"),
        moved=_moved,
        workloads=workloads.training_rows,
    ),
]
