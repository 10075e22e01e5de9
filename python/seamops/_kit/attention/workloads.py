"""The prologue's benchmark rows."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import seamops
from seamops._kit import formats
from seamops._kit.attention import peers, reference, training_peers
from seamops._kit.attention.case import Case, Store, recipes
from seamops._kit.attention.reference import Arguments
from seamops._kit.attention.verify import verify
from seamops._kit.bench.described import described
from seamops._kit.bench.peers import peers as beside
from seamops._kit.bench.workload import Contender, Target, Workload, calling, compiled

_E4M3 = torch.float8_e4m3fn
_MOVED = 256e6
_FP4_SCALINGS: dict[str, Any] = {"MXFP4": "mx", "NVFP4": "tensor"}


def workloads(device: torch.device) -> list[Workload]:
    def fp8(tokens: int) -> Case:
        return Case(tokens, q=Store(_E4M3, "head"), k=Store(_E4M3, "head"), v=Store(_E4M3, "heads"))

    def sized(case: Case) -> Case:
        """With as many tokens as move 256 MB in bf16."""
        token_bytes = 4 * (case.q_heads + 2 * case.kv_heads) * case.width
        return replace(case, tokens=round(_MOVED / token_bytes))

    rows = [
        ("64/8 bf16 T=8192", Case(8192), Target(share=0.92)),
        ("64/8 fp8 T=8192", fp8(8192), Target(share=0.85)),
        ("64/8 bf16 T=64", Case(64), Target(microseconds=2.8)),
        ("64/8 fp8 T=64", fp8(64), Target(microseconds=3.0)),
        ("64/8 bf16 T=1", Case(1), Target(microseconds=1.9)),
        ("64/8 fp8 T=1", fp8(1), Target(microseconds=2.0)),
    ]
    further = {f"{q}/{kv} bf16": Case(0, q, kv) for q, kv in ((32, 8), (16, 2), (8, 1), (28, 4))}
    further |= {f"64/8 bf16 D={width}": Case(0, width=width) for width in (64, 256)}
    further["64/8 bf16 M-RoPE"] = Case(0, positions="mrope-interleaved")
    rows += [(name, sized(case), Target(share=0.8)) for name, case in further.items()]
    rows += [
        (f"{name} T=8192", case, Target(share=0.7 if case.rotation else 0.8))
        for name, case in recipes(8192).items()
    ]
    variants = {
        "32/32 bf16, norm across heads": Case(0, 32, 32, norm_across_heads=True),
        "48/8 bf16 R=64, norm across heads": Case(0, 48, rotary_width=64, norm_across_heads=True),
        "32/16 bf16 D=256, v_norm": Case(0, 32, 16, 256, v_norm=True),
        "64/8 bf16 R=64, rope_start": Case(0, rotary_width=64, rope_start=64),
        "32/8 bf16, q_multiplier": Case(0, 32, q_multiplier=True),
    }
    rows += [(name, sized(case), Target(share=0.88)) for name, case in variants.items()]
    for name, scaling in _FP4_SCALINGS.items():
        store = Store(formats.FP4, scaling)
        rows.append((f"64/8 into {name} T=8192", Case(8192, k=store, v=store), Target(share=0.8)))
    found = [
        workload(name, case, target.on(device, cpu_share=0.5), device)
        for name, case, target in rows
    ]
    return found + [_in_place(tokens, device) for tokens in (8192, 64)]


_QWEN3_8B: dict[str, Any] = {"q_heads": 32, "kv_heads": 8, "width": 128, "table_dtype": "bfloat16"}
# What each row's name ends with, and its options.
_TRAINING: dict[str, dict[str, Any]] = {
    "32/8": {},
    "64/8": {"q_heads": 64},
    "32/8, no norms": {"norms": "none"},
    "32/8 D=64": {"width": 64},
    "16/2 D=256": {"q_heads": 16, "kv_heads": 2, "width": 256},
    "32/32, norm across heads": {"kv_heads": 32, "norm_across_heads": True},
    "32/16 D=256, v_norm": {"kv_heads": 16, "width": 256, "v_norm": True},
    "32/8 R=64, rope_start and q_multiplier": {
        "rotary": "half",
        "rope_start": 64,
        "q_multiplier": True,
    },
}


def _training_row(
    name: str, options: dict[str, Any], backward: bool, device: torch.device
) -> Workload:
    """With as many tokens as move 256 MB. The table is in bf16, as transformers has it."""
    options = _QWEN3_8B | options
    is_packed, v_norm = "qkv" in options, "v_norm" in options
    passes = 3 if backward and "norms" not in options else 2
    v_passes = passes if v_norm else 2 * is_packed
    heads = passes * (options["q_heads"] + options["kv_heads"]) + v_passes * options["kv_heads"]
    options["tokens"] = round(_MOVED / (2 * heads * options["width"]))
    plain, liger = (
        (training_peers.backward, training_peers.liger_backward)
        if backward
        else (training_peers.forward, training_peers.liger_forward)
    )
    liger_can_run = not (is_packed or v_norm or "rope_start" in options)
    return described(
        "qkv_norm_rope_backward" if backward else "qkv_norm_rope",
        f"{'backward' if backward else 'training'} {name}",
        options,
        Target(share=0.85 if backward else 0.88),
        device,
        peers=beside(device, plain, liger=liger if liger_can_run else None),
    )


def training_rows(device: torch.device) -> list[Workload]:
    return [_training_row(name, options, False, device) for name, options in _TRAINING.items()]


def backward_rows(device: torch.device) -> list[Workload]:
    rows = _TRAINING | {"32/8, packed": {"qkv": "heads"}}
    return [_training_row(name, options, True, device) for name, options in rows.items()]


def _in_place(tokens: int, device: torch.device) -> Workload:
    """Only the norm and RoPE, as engines that write the cache elsewhere call it."""
    case = Case(tokens)

    def make_inputs(seed: int) -> Arguments:
        args = case.arguments(device, seed)
        q, k, _ = reference.split(args)
        return args | {
            "k_cache": None,
            "v_cache": None,
            "slot_mapping": None,
            "q_out": q,
            "k_out": k,
        }

    def floor_bytes(args: Arguments) -> int:
        indexed = args["positions"].nbytes + reference.table_bytes_read(args, args["positions"])
        return 2 * (args["q_out"].nbytes + args["k_out"].nbytes) + indexed

    contenders = {"seamops": calling(seamops.qkv_norm_rope_cache)}
    if peers.vllm_can_run(case, device):
        contenders["vllm"] = functools.partial(peers.bind_vllm, case)
    return Workload(
        f"64/8 bf16 in place T={tokens}", Target(), make_inputs, floor_bytes, verify, contenders
    )


def workload(name: str, case: Case, target: Target, device: torch.device) -> Workload:
    contenders: dict[str, Contender] = {
        "seamops": calling(seamops.qkv_norm_rope_cache),
        "eager": functools.partial(peers.bind_plain, peers.plain_prologue),
        "compile": lambda args: peers.bind_plain(compiled(peers.plain_prologue), args),
    }
    if peers.hpc_ops_can_run(case, device):
        contenders["hpc-ops"] = peers.bind_hpc_ops
    if peers.vllm_can_run(case, device):  # last, since it overwrites its input
        contenders["vllm"] = functools.partial(peers.bind_vllm, case)
    return Workload(
        name=name,
        target=target,
        make_inputs=functools.partial(case.arguments, device),
        floor_bytes=functools.partial(_floor_bytes, case),
        verify=verify,
        contenders=contenders,
        matmul_feeds="qkv" if case.tokens <= 64 else None,
    )


def _floor_bytes(case: Case, args: Arguments) -> int:
    """Each distinct input byte once, and each output byte once."""
    read_whole = sum(
        value.nbytes
        for name, value in args.items()
        if isinstance(value, Tensor) and name != "cos_sin" and not name.endswith(("_cache", "_out"))
    )
    written = 0
    for heads, store in ((case.q_heads, case.q), (case.kv_heads, case.k), (case.kv_heads, case.v)):
        scale_bytes = {"head": 4, "mx": case.width // 32}.get(store.scaling, 0) if store else 0
        head_bytes = case.width * (1 if store else case.dtype.itemsize)
        if store and store.dtype == formats.FP4:
            head_bytes, scale_bytes = case.width // 2, scale_bytes or case.width // 16
        written += case.tokens * heads * (head_bytes + scale_bytes)
    positions, _ = reference.locate(args, case.tokens, args["qkv"].device)
    assert positions is not None
    return read_whole + reference.table_bytes_read(args, positions) + written
