"""The description of `qkv_norm_rope_cache`, and the list of the family's operators."""

from typing import Any

import torch
from torch import Tensor

from seamops._kit.accuracy import bits
from seamops._kit.attention import reference, training, workloads
from seamops._kit.attention.inputs import EVERY_OPTION, describe, fill, qkv_parameter
from seamops._kit.attention.verify import CACHES, verify
from seamops._kit.batches import take, take_rows
from seamops._kit.operators import Arguments, Operator, Pick


def _parameters(args: Arguments) -> dict[str, Any]:
    static = args["q_scaling_tensor"]
    return qkv_parameter(args) | {"q_scaling": args["q_scaling"] if static is None else static}


def _judge(before: Arguments, after: Arguments) -> None:
    args = before | {name: before[name].clone() for name in CACHES if before[name] is not None}
    args |= {name: after[name] for name in ("k_out", "v_out")} | _parameters(before)
    caches = [name for name in CACHES if args[name] is not None]
    if caches:
        # What a slot holds that is given twice is unspecified.
        slots = args["slot_mapping"].long()
        distinct, counts = slots[slots >= 0].unique(return_counts=True)
        twice, block_size = distinct[counts > 1], max(args["k_cache"].shape[1], 1)
        args["slot_mapping"] = slots.masked_fill(torch.isin(slots, twice), -1)
        for cache in (side[name] for side in (args, after) for name in caches):
            bits(cache)[twice // block_size, twice % block_size] = 0

    def replay(**_: object) -> tuple[Tensor, Tensor | None]:
        for name in caches:
            bits(args[name]).copy_(bits(after[name]))
        return after["q_out"], after["q_scale_out"]

    verify(args, replay)


def _moved(args: Arguments) -> dict[str, int]:
    positions, slots = reference.locate(args, len(args["qkv"]), torch.device("cpu"))
    stored = int((slots >= 0).sum())
    moved = {
        name: stored * args[name].shape[2:].numel() * args[name].itemsize
        for name in CACHES
        if args[name] is not None
    }
    if args["cos_sin"] is not None and positions is not None:
        moved["cos_sin"] = reference.table_bytes_read(args, positions)
    return moved


def _batch(args: Arguments, pick: Pick) -> Arguments:
    """Each picked token has its position given, and a page of its own in the caches."""
    index = pick(len(args["qkv"]))
    positions, slots = reference.locate(args, len(args["qkv"]), index.device)
    rows = "qkv", "qkv_k", "qkv_v", "q_out", "q_scale_out", "k_out", "v_out", "q_multiplier"
    taken = take_rows(args, index, *rows) | {"query_start_loc": None, "seq_lens": None}
    if positions is not None:
        taken["positions"] = positions[..., index]
    for name in CACHES:
        if args[name] is not None:
            taken[name] = take(args[name].flatten(0, 1), slots[index])[:, None]
            taken["slot_mapping"] = torch.arange(len(index))
    return taken


OPERATORS = [
    Operator(
        "qkv_norm_rope_cache",
        describe,
        fill=fill,
        samples=[
            {"tokens": 6, "width": 64},
            {"q_store": "mx", "k_store": "mx", "v_store": "heads", "positions": "mrope"},
            {"rotation": True, "q_store": "head", "k_store": "head", "positions": "requests"},
            {"width": 6, "qkv": "separate", "destination": "out", "q_store": "tensor"},
            {"tokens": 6, "rotary": "half", "k_store": "head"} | EVERY_OPTION,
            {"tokens": 6, "width": 64, "k_store": "nvfp4", "v_store": "mxfp4"},
        ],
        parameters=_parameters,
        returns=("q_out", "q_scale_out"),
        judge=_judge,
        batch=_batch,
        moved=_moved,
        workloads=workloads.workloads,
    ),
    *training.OPERATORS,
]
