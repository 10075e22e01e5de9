"""Times shapes that no workload lists, and each kind of workload at ten times its size.

    python scripts/sweep.py sweep.json
    python scripts/sweep.py --awkward sweep.json     only the awkward inputs, in seconds

It needs a GPU with 60 GB. scripts/figures.py draws the results, if they are in docs/results.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import seamops
from seamops._kit import devices
from seamops._kit.attention import workloads as attention
from seamops._kit.attention.case import Case as Prologue
from seamops._kit.attention.case import Store
from seamops._kit.bench import timing
from seamops._kit.bench.described import described
from seamops._kit.bench.workload import Target, Workload
from seamops._kit.engram import workloads as engram
from seamops._kit.jagged import sequence_workloads as sequences
from seamops._kit.jagged import workloads as jagged
from seamops._kit.jagged.case import Case as Jagged
from seamops._kit.moe import workloads as moe
from seamops._kit.moe.case import Case as Moe
from seamops._kit.stores import FP8_BLOCKS, FP8_ROWS

GPU = torch.device("cuda")
MOVED = 256_000_000
FP8 = Store(torch.float8_e4m3fn, "head")
TOKENS = [1, 3, 8, 24, 64, 150, 400, 1000, 2500, 6000, 16000, 65536]

Point = tuple[str, str, float, Workload]  # the plot, the line, and the place along it
Pair = tuple[str, Callable[[], object], Callable[[], object]]  # an awkward call, an ordinary one


def prologue(case: Prologue, fp8: bool = False) -> Workload:
    """With no tokens given, it gets as many as move 256 MB."""
    token_bytes = (3 if fp8 else 4) * (case.q_heads + 2 * case.kv_heads) * case.width
    case = replace(case, tokens=case.tokens or MOVED // token_bytes)
    return attention.workload(
        "", replace(case, q=FP8, k=FP8, v=FP8) if fp8 else case, Target(), GPU
    )


def mixture(case: Moe) -> dict[str, Workload]:
    case = replace(case, tokens=case.tokens or MOVED // (2 * case.width * (case.top_k + 1)))
    return {
        "combine": moe.combine(case, Target(), GPU),
        "combine backward": moe.combine_backward(case, GPU),
        "dispatch": moe.dispatch(case, GPU),
        "dispatch fp8": moe.dispatch_fp8(case, GPU),
    }


def conversions(case: Jagged) -> dict[str, Workload]:
    row_bytes = 4 * case.width * case.max_lengths[0] // (case.skew + 1)
    case = replace(case, batch=case.batch or MOVED // row_bytes)
    return {
        name: jagged.workload("", case, name == "to dense", Target(), GPU)
        for name in ("to jagged", "to dense")
    }


def embeddings(width: int, ids: int, zipf: bool = False) -> dict[str, Workload]:
    rows = min(2**24, 2**32 // width)
    return {
        make.__name__: make(rows, width, zipf, Target(), GPU, ids)
        for make in (engram.fetch, engram.gradient)
    }


def prologues(case: Prologue) -> dict[str, Workload]:
    return {"bf16": prologue(case), "fp8": prologue(case, True)}


Lines = dict[str, tuple[str, dict[str, Any]]]


def each_of(lines: Lines, **sizes: Any) -> dict[str, Workload]:
    """Each line is an operator, with options beyond the `sizes` that they share."""
    return {
        line: described(operator, "", sizes | options, Target(), GPU)
        for line, (operator, options) in lines.items()
    }


def norms(width: int, tokens: int = 0) -> dict[str, Workload]:
    lines: Lines = {
        "add and norm": ("add_rms_norm", {}),
        "into fp8 blocks": ("add_rms_norm", dict(FP8_BLOCKS)),
        "norm backward": ("add_rms_norm_backward", {"gradients": "shared"}),
    }
    return each_of(lines, width=width, tokens=tokens or MOVED // (8 * width))


def activations(width: int, tokens: int = 0) -> dict[str, Workload]:
    lines: Lines = {
        "SwiGLU": ("gated_activation", {}),
        "SwiGLU into fp8 blocks": ("gated_activation", dict(FP8_BLOCKS)),
        "SwiGLU into fp8 rows": ("gated_activation", dict(FP8_ROWS)),
        "SwiGLU backward": ("gated_activation_backward", {}),
    }
    return each_of(lines, width=width, tokens=tokens or MOVED // (6 * width))


def training_prologues(width: int, factor: int = 1) -> dict[str, Workload]:
    lines: Lines = {
        "training prologue": ("qkv_norm_rope", {}),
        "its backward": ("qkv_norm_rope_backward", {}),
    }
    tokens = factor * MOVED // (200 * width)
    return each_of(lines, q_heads=32, kv_heads=8, width=width, tokens=tokens)


def losses(classes: int, factor: int = 1) -> dict[str, Workload]:
    lines: Lines = {
        "loss": ("cross_entropy", {}),
        "loss backward": ("cross_entropy_backward", {}),
    }
    return each_of(lines, width=classes, tokens=factor * MOVED // (2 * classes))


def gates(experts: int, factor: int = 1) -> dict[str, Workload]:
    lines: Lines = {
        f"{scoring} gate": ("moe_gate", {"scoring": scoring}) for scoring in ("softmax", "sigmoid")
    }
    return each_of(lines, experts=experts, k=min(8, experts // 4), tokens=8192 * factor)


def latents(heads: int, factor: int = 1) -> dict[str, Workload]:
    lines: Lines = {"latent prologue": ("mla_norm_rope", {})}
    sizes = {"q_heads": heads, "q_width": 128, "latent": 512, "rope": 64}
    return each_of(lines, tokens=factor * MOVED // (768 * (heads + 3)), **sizes)


def engram_layers(width: int, factor: int = 1) -> dict[str, Workload]:
    tokens = factor * MOVED // (32 * width)
    rows: dict[str, Any] = {"tokens": tokens, "branches": 4, "width": width}
    channels: dict[str, Any] = {"batch": 1, "length": tokens, "width": 4 * width}
    return each_of({
        "gate": ("engram_gate", rows),
        "gate backward": ("engram_gate_backward", rows),
        "convolution": ("causal_conv", channels),
        "convolution backward": ("causal_conv_backward", channels),
    })  # fmt: skip


def poolings(width: int, length: int, factor: int = 1) -> dict[str, Workload]:
    case = Jagged(factor * MOVED // (width * length), (length,), width)
    return sequences.of_case(case, GPU)


def points() -> Iterator[Point]:
    plots: dict[str, tuple[list[int], Callable[[int], dict[str, Workload]]]] = {
        "prologue: tokens": (TOKENS, lambda n: prologues(Prologue(n))),
        "prologue: Q heads, with 1 KV head in 7": (
            [1, 3, 5, 7, 9, 14, 21, 33, 49, 96],
            lambda n: prologues(Prologue(0, n, -(-n // 7))),
        ),
        "prologue: D": (
            [32, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512],
            lambda n: prologues(Prologue(0, 32, 8, n)),
        ),
        "MoE: tokens": (TOKENS, lambda n: mixture(Moe(n, 4096))),
        "MoE: H": (
            [128, 256, 512, 768, 1024, 1536, 2560, 3584, 5120, 8192, 16384],
            lambda n: mixture(Moe(0, n)),
        ),
        "MoE: K": ([1, 2, 3, 4, 6, 10, 16, 32], lambda n: mixture(Moe(0, 4096, n))),
        "jagged: D": (
            [8, 16, 24, 40, 64, 96, 200, 512, 2048, 8192],
            lambda n: conversions(Jagged(0, (256,), n)),
        ),
        "jagged: L, at D=64": (
            [2, 4, 8, 20, 50, 200, 1000, 5000, 30000],
            lambda n: conversions(Jagged(0, (n,), 64)),
        ),
        "jagged: skew": ([1, 2, 4, 8, 16, 32], lambda n: conversions(Jagged(0, (2048,), 128, n))),
        "embeddings: H": (
            [8, 16, 32, 48, 64, 96, 128, 200, 384, 1024, 4096],
            lambda n: embeddings(n, MOVED // (4 * n + 8)),
        ),
        "embeddings: ids": ([n * 16 for n in TOKENS], lambda n: embeddings(256, n)),
        "norms: H": ([256, 576, 896, 1536, 2880, 3584, 5120, 7168, 8192, 12288, 16384], norms),
        "norms: tokens": (TOKENS[:-1], partial(norms, 4096)),
        "activations: I": ([256, 512, 1408, 2880, 4864, 9728, 14336, 18944, 28672], activations),
        "training prologue: D": ([64, 80, 96, 128, 192, 256], training_prologues),
        "loss: classes": ([1000, 8192, 32003, 50257, 128256, 262144], losses),
        "gate: experts, at 8192 tokens": ([8, 32, 60, 128, 160, 384, 512, 1024], gates),
        "latent prologue: Q heads": ([8, 16, 20, 64, 128], latents),
        "Engram layer: H": ([1024, 2048, 2560, 5120, 7168], engram_layers),
        "sequences: D": ([16, 32, 64, 96, 128, 512, 2048], lambda n: poolings(n, 256)),
        "sequences: L, at D=128": ([4, 16, 64, 200, 1000, 30000], partial(poolings, 128)),
    }
    for plot, (places, make) in plots.items():
        for place in places:
            yield from ((plot, line, place, workload) for line, workload in make(place).items())


def scaled(factor: int) -> dict[str, Workload]:
    """The workload of each kernel that a table lists first."""
    rotated = Prologue(8192 * factor, rotation=True)
    found = {f"prologue {name}": each for name, each in prologues(Prologue(8192 * factor)).items()}
    found |= {
        "prologue, rotated": prologue(rotated),
        "route": moe.route(Moe(8192 * factor), 0, GPU),
    }
    found |= mixture(Moe(4096 * factor, 7168)) | conversions(Jagged(1024 * factor, (1024,), 256))
    found |= norms(4096, 8192 * factor) | activations(12288, 4096 * factor)
    found |= training_prologues(128, factor) | losses(151936, factor) | gates(128, factor)
    found |= latents(128, factor) | engram_layers(4096, factor) | poolings(256, 1024, factor)
    return (
        found
        | embeddings(256, 2**20 * factor)
        | {"gradient, Zipf": embeddings(256, 2**20 * factor, True)["gradient"]}
    )


def integers(stop: int, *shape: int) -> Tensor:
    return torch.randint(stop, shape, device=GPU)


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=GPU, dtype=torch.bfloat16)


def awkward_prologues() -> Iterator[Pair]:
    for rotation in (False, True):
        args = Prologue(8192, 32, 8, rotation=rotation).arguments(GPU)
        call = partial(seamops.qkv_norm_rope_cache, **args)
        gamma, table = normal(129)[1:], args["cos_sin"]
        shifted = table.new_empty(table.numel() + 1)[1:].view_as(table).copy_(table)
        name = "rotated prologue" if rotation else "prologue"
        yield f"{name}, gamma unaligned", partial(call, q_gamma=gamma, k_gamma=gamma), call
        yield f"{name}, cos_sin unaligned", partial(call, cos_sin=shifted), call
        yield f"{name}, cos_sin in float64", partial(call, cos_sin=table.double()), call


def awkward_mixtures() -> Iterator[Pair]:
    for tokens, experts in ((65536, 65536), (65536, 2048), (65536, 1024), (64, 2048), (64, 65536)):
        ids = integers(experts, tokens, 16)
        yield (
            f"route E={experts} K=16 T={tokens}, beside torch.sort",
            partial(seamops.moe_route, ids, experts),
            partial(torch.sort, ids.view(-1).int(), stable=True),
        )

    grad, out = normal(16384, 1024), normal(2**17, 1024)

    def backward(table: Tensor) -> None:
        torch.ops.seamops.moe_combine_backward(grad, None, table, None, 1.0, out, None)

    distinct = torch.randperm(2**17, device=GPU).view(-1, 8)
    for name, table in {
        "rows shared in pairs": distinct // 2,
        "a fifth of the table on row 0": distinct.masked_fill(integers(5, 16384, 8) == 0, 0),
        "the whole table on row 0": distinct * 0,
        "the whole table on 512 rows": distinct % 512,
    }.items():
        yield (
            f"combine backward, {name}, beside no shared row",
            partial(backward, table),
            partial(backward, distinct),
        )

    x, routing = normal(4096, 4096).T, seamops.moe_route(integers(64, 4096, 2), 64)

    def after_a_copy(dispatch: Callable[..., object]) -> object:
        return dispatch(x.contiguous(), routing)

    for dispatch in (seamops.moe_dispatch, seamops.moe_dispatch_fp8):
        name = f"{dispatch.__name__} of a column-major x, beside contiguous() first"
        yield name, partial(dispatch, x, routing), partial(after_a_copy, dispatch)


def awkward_indices() -> Iterator[Pair]:
    batch = 2**18
    pack = partial(seamops.dense_to_jagged, normal(batch, 4, 32))
    every = torch.arange(batch + 1, device=GPU)
    for gap in (64, 8192):
        yield (
            f"to jagged, one sequence in {gap} has a row, beside each having one",
            partial(pack, every // gap, batch // gap),
            partial(pack, every, batch),
        )

    lengths = integers(9, 2**22)
    for count in (1, 4, 256):
        yield (
            f"offsets of rows of {count}, beside one row",
            partial(seamops.lengths_to_offsets, lengths.view(-1, count)),
            partial(seamops.lengths_to_offsets, lengths),
        )

    def hashing(heads: int) -> Callable[[], object]:
        tokens, sizes = integers(500, 1, 2**23 // heads), torch.full((2, heads), 1009, device=GPU)
        return partial(seamops.ngram_hash, tokens, integers(2**40, 3), sizes)

    yield "hash with 256 heads, beside 8", hashing(256), hashing(8)


def measure_awkward() -> dict[str, dict[str, float]]:
    """Inputs that could be far slower than an ordinary one like them. The target is 3 times."""
    found = {}
    for pairs in (awkward_prologues, awkward_mixtures, awkward_indices):
        for name, *calls in pairs():
            us, ordinary = (timing.time_calls([call], GPU, budget=3000) for call in calls)
            found[name] = {"us": us, "ordinary_us": ordinary}
            print(f"{name}: {us:.1f} us, {us / ordinary:.2f} times {ordinary:.1f}")
    return found


def measure(workload: Workload, copy_rate: float) -> dict[str, float]:
    """The peak is of what the call allocates: its outputs and its workspace."""
    first = workload.make_inputs(0)
    floor_bytes = workload.floor_bytes(first)
    sets = [first, *map(workload.make_inputs, range(1, min(timing.sets_for(floor_bytes), 16)))]
    calls = list(map(workload.contenders["seamops"], sets))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    calls[0]()
    peak = torch.cuda.max_memory_allocated() - before
    us = timing.time_calls(calls, GPU, budget=3000)
    return {"us": us, "share": floor_bytes / copy_rate / us, "peak_bytes": peak}


@torch.no_grad()
def main(path: Path, only_awkward: bool) -> None:
    rate = timing.copy_rate(GPU)
    results: dict[str, Any] = {
        "format_version": 1,
        "device": devices.describe(GPU),
        "points": [],
        "scaling": {},
        "problem": "the run did not finish",
    }
    try:
        results["awkward"] = measure_awkward()
        for plot, line, place, workload in () if only_awkward else points():
            results["points"].append(
                {"plot": plot, "line": line, "place": place, **measure(workload, rate)}
            )
        for factor in () if only_awkward else (1, 10):
            for name, workload in scaled(factor).items():
                results["scaling"].setdefault(name, []).append(measure(workload, rate))
        del results["problem"]
    finally:
        path.write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("path", type=Path)
    parser.add_argument("--awkward", action="store_true", help="time only the awkward inputs")
    options = parser.parse_args()
    main(options.path, options.awkward)
