"""The norms' benchmark rows."""

from collections.abc import Mapping
from typing import Any

import torch

from seamops._kit.bench.described import described
from seamops._kit.bench.peers import peers as beside
from seamops._kit.bench.workload import Contender, Target, Workload
from seamops._kit.norm import peers
from seamops._kit.stores import FP8_BLOCKS, FP8_ROWS, MXFP4, NVFP4

# What each row's name ends with, and its options.
_VARIANTS: dict[str, Mapping[str, Any]] = {
    "": {},
    "fp8 blocks": FP8_BLOCKS,
    "fp8 rows": FP8_ROWS,
    "NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "gated": {"gate": "silu"},
    "sandwich": {"sandwich": True},
    "fp32 residual": {"residual_dtype": "float32"},
    "fp32": {"dtype": "float32"},  # as under autocast
}


def _row(
    operator: str,
    size: tuple[int, int],
    variant: str,
    target: float,
    device: torch.device,
    others: dict[str, Contender],
    **options: Any,
) -> Workload:
    """`target` is a time in µs at decode sizes, and otherwise a share."""
    (tokens, width), is_decode = size, size[0] <= 64
    return described(
        operator,
        ", ".join(filter(None, [f"{operator} H={width} T={tokens}", variant])),
        {"tokens": tokens, "width": width, **_VARIANTS[variant], **options},
        Target(microseconds=target) if is_decode else Target(share=target),
        device,
        peers=others,
        matmul_feeds="x" if is_decode else None,
    )


def norm_rows(device: torch.device) -> list[Workload]:
    every = beside(device, peers.norm, liger=peers.liger_norm, vllm=peers.vllm_norm)
    pytorch = beside(device, peers.norm)
    rows = [
        *(((2**26 // width, width), "", 0.88, every) for width in (128, 1024, 4096, 16384)),
        ((2**26 // 192, 128), "gated", 0.88, pytorch),
        ((10752, 4096), "gated", 0.88, pytorch),
        ((24576, 4096), "NVFP4", 0.8, pytorch),
        ((24576, 4096), "MXFP4", 0.8, pytorch),
    ]
    return [_row("rms_norm", *row[:3], device, row[3]) for row in rows]


def add_norm_rows(device: torch.device) -> list[Workload]:
    every = beside(device, peers.add_norm, liger=peers.liger_add_norm, vllm=peers.vllm_norm)
    with_vllm = beside(device, peers.add_norm, vllm=peers.vllm_norm)
    pytorch = beside(device, peers.add_norm)
    rows = [
        ((8192, 4096), "", 0.97, every),
        ((8192, 4096), "fp8 blocks", 0.92, with_vllm),
        ((8192, 4096), "fp8 rows", 0.92, with_vllm),
        ((4096, 7168), "fp8 blocks", 0.92, with_vllm),
        ((1, 4096), "", 1.7, every),
        ((64, 4096), "", 2.2, every),
        ((1, 4096), "fp8 blocks", 2.0, with_vllm),
        ((64, 4096), "fp8 blocks", 2.5, with_vllm),
        ((8192, 4096), "NVFP4", 0.8, pytorch),
        ((8192, 4096), "MXFP4", 0.8, pytorch),
        ((8192, 4096), "sandwich", 0.88, pytorch),
        ((8192, 4096), "fp32 residual", 0.87, pytorch),
        ((4096, 4096), "fp32", 0.88, beside(device, peers.add_norm, liger=peers.liger_add_norm)),
    ]
    return [_row("add_rms_norm", *row[:3], device, row[3]) for row in rows]


def norm_backward_rows(device: torch.device) -> list[Workload]:
    others = beside(device, peers.norm_backward, liger=peers.liger_norm_backward)
    sizes = (10752, 4096), (2**26 // 192, 128)
    return [_row("rms_norm_backward", size, "", 0.78, device, others) for size in sizes]


def add_norm_backward_rows(device: torch.device) -> list[Workload]:
    others = beside(device, peers.add_norm_backward, liger=peers.liger_add_norm_backward)
    return [
        _row("add_rms_norm_backward", size, variant, 0.88, device, others, gradients="shared")
        for size, variant in (((8192, 4096), ""), ((4096, 4096), "fp32"))
    ]
