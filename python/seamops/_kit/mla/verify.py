"""Compares the MLA prologue's results with the reference, and looks for stray writes."""

import torch
from torch import Tensor

from seamops import Quantization
from seamops._kit import accuracy, formats, quantized, references, stores
from seamops._kit.accuracy import FP32_ULP, Expected, bits
from seamops._kit.mla import reference
from seamops._kit.norm.verify import expect_norm_gradients
from seamops._kit.references import Arguments

CACHES = ("cache_latent", "cache_rope", "cache_scales")


def quantization_of(args: Arguments) -> Quantization | None:
    return stores.quantization_of({name.removeprefix("cache_"): args[name] for name in args})


def slots_of(args: Arguments) -> Tensor:
    """Each token's, or -1."""
    slots = args["slot_mapping"].long()
    return torch.cat((slots, slots.new_full([len(args["kv"]) - len(slots)], -1)))


def _tail_width(args: Arguments) -> int:
    return 0 if args["cos_sin"] is None else args["cos_sin"].shape[1]


def _pair_sizes(x: Tensor, args: Arguments) -> Tensor:
    """How large the terms of each of these results are: RoPE keeps a pair's length."""
    sizes = x.abs().nan_to_num(0.0, 0.0)
    if tail := _tail_width(args):
        sizes[..., -tail:] = 2 * sizes[..., -tail:].amax(-1, keepdim=True)
    return sizes


class _Rows:
    """What Q's heads or KV's rows may be, column by column."""

    def __init__(self, args: Arguments, name: str) -> None:
        def run(dtype: torch.dtype) -> Tensor:
            given = references.named_by(reference.mla_norm_rope, args)
            floats = {
                key: given[key].to(dtype)
                for key in ("q", "kv", "cos_sin", "kv_gamma")
                if given[key] is not None
            }
            other: Arguments = {"q": None} if name == "kv" else {}
            result = reference.mla_norm_rope(**given | floats | other)[name == "kv"]
            assert result is not None
            return result

        self._source, exact = args[name], run(torch.float64)
        terms = _pair_sizes(exact, args)
        width, gamma = self._source.shape[-1], args["kv_gamma"]
        normed = width * bool(args.get("q_norm")) if name == "q" else 0
        normed = len(gamma) if name == "kv" and gamma is not None else normed
        self.unchanged = range(normed, width - _tail_width(args))
        slack = 6 * FP32_ULP * terms
        slack[..., normed : self.unchanged.stop] = 0
        self.expected = Expected(exact, slack, terms, [run(torch.float32)])

    def check(
        self, name: str, stored: Tensor, start: int, tokens: Tensor | slice = slice(None)
    ) -> None:
        """`stored` is the columns from `start` on, in a float dtype. Copies keep their bits."""
        stop = start + stored.shape[-1]
        accuracy.check_rounded(name, stored, self.expected[tokens, ..., start:stop])
        first, last = max(start, self.unchanged.start), min(stop, self.unchanged.stop)
        if stored.dtype == self._source.dtype and first < last:
            copied = stored[..., first - start : last - start]
            accuracy.check_same_bits(name, copied, self._source[tokens][..., first:last])


def _check_q(before: Arguments, after: Arguments) -> None:
    if before["q"] is not None:
        accuracy.check_shape("q_out", after["q_out"], before["q"].shape)
        _Rows(before, "q").check("q_out", after["q_out"], 0)


def judge_training(before: Arguments, after: Arguments) -> None:
    _check_q(before, after)
    rows = _Rows(before, "kv")
    rows.check("latent_out", after["latent_out"], 0)
    rows.check("rope_out", after["rope_out"], after["latent_out"].shape[1])


def judge(before: Arguments, after: Arguments) -> None:
    _check_q(before, after)
    slots, block_size = slots_of(before), max(before["cache_latent"].shape[1], 1)
    distinct, counts = slots[slots >= 0].unique(return_counts=True)
    tokens = torch.isin(slots, distinct[counts == 1]).nonzero()[:, 0]

    def place(slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots // block_size, slots % block_size

    found = {}
    for name in (name for name in CACHES if before[name] is not None):
        cache = bits(after[name])
        cache[place(distinct[counts > 1])] = 0  # what a slot given twice holds is unspecified
        old = bits(before[name]).clone()
        old[place(distinct)] = cache[place(distinct)]
        accuracy.check_same_bits(f"the rest of {name}", cache, old)
        found[name] = cache[place(slots[tokens])].view(after[name].dtype)

    rows, start, scales = _Rows(before, "kv"), 0, found.pop("cache_scales", None)
    if quantization := quantization_of(before):
        coded = [name for name, values in found.items() if values.itemsize == 1]
        codes = torch.cat([bits(found.pop(name)) for name in coded], 1)
        start = stores.shape_of(codes, quantization)[1]
        if scales is not None:
            count = formats.block_count(start, quantization.block)
            scales, spare = scales[:, :count], bits(scales)[:, count:]
            accuracy.check_same_bits("the spare scales", spare, torch.zeros_like(spare))
        quantized.check("cache", codes, scales, quantization, rows.expected[tokens, :start])
    for name, values in found.items():
        rows.check(name, values, start, tokens)
        start += values.shape[1]


def expect_gradients(args: Arguments, grads: dict[str, Tensor]) -> dict[str, Expected]:
    """RoPE is linear, so its gradient is the same at any input."""
    kv, gamma, tail = args["kv"], args["kv_gamma"], _tail_width(args)
    latent, rope = kv.detach().split([kv.shape[1] - tail, tail], 1)

    def turned_back(x: Tensor, output: str) -> Expected:
        grad = grads.get(output, torch.zeros_like(x))

        @torch.enable_grad()
        def by_autograd(dtype: torch.dtype) -> Tensor:
            leaf = torch.zeros_like(x, dtype=dtype, requires_grad=True)
            angles = args["cos_sin"][args["positions"].long()].to(dtype)
            result = reference.turn(leaf, angles, args["pairing"], args["turn_back"])
            return torch.autograd.grad(result, leaf, grad.to(dtype))[0]

        exact = by_autograd(torch.float64)
        return Expected.sum_of(exact, by_autograd(torch.float32), _pair_sizes(exact, args), 4)

    found = {} if args["q"] is None else {"q": turned_back(args["q"], "q_out")}
    grad = grads.get("latent_out", torch.zeros_like(latent))
    front = Expected.sum_of(grad.double(), grad.float(), torch.zeros_like(grad).double(), 0)
    if gamma is not None:
        norm = {"x": latent, "gamma": gamma.detach(), "eps": args["eps"]}
        front, found["kv_gamma"] = expect_norm_gradients(norm, {"out": grad}).values()
    return found | {"kv": Expected.joined([front, turned_back(rope, "rope_out")], 1)}
