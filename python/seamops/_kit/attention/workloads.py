"""The prologue's benchmark rows."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

import seamops
from seamops._kit.attention import peers, reference
from seamops._kit.attention.case import Case, Store, recipes
from seamops._kit.attention.reference import Arguments
from seamops._kit.attention.verify import verify
from seamops._kit.bench.workload import Contender, Target, Workload, calling, compiled

_E4M3 = torch.float8_e4m3fn
_MOVED = 256e6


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
    found = [
        workload(name, case, target.on(device, cpu_share=0.5), device)
        for name, case, target in rows
    ]
    return found + [_in_place(tokens, device) for tokens in (8192, 64)]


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
        element_bytes = 1 if store else case.dtype.itemsize
        written += case.tokens * heads * (case.width * element_bytes + scale_bytes)
    positions, _ = reference.locate(args, case.tokens, args["qkv"].device)
    assert positions is not None
    return read_whole + reference.table_bytes_read(args, positions) + written
