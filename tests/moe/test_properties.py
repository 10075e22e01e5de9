"""Seeded cases that cross all the MoE operators' options, against the references."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seamops
from seamops._kit.moe import reference
from seamops._kit.moe.verify import (
    verify_combine,
    verify_dispatch,
    verify_dispatch_fp8,
    verify_route,
)
from support import FLOATS, INDEX_TYPES, LAYOUTS, normal, relaid

pytestmark = pytest.mark.kernel

sampled = st.sampled_from
layouts = sampled(["dense"] * 6 + list(LAYOUTS))
widths = sampled([64, 8, 1, 50, 256, 520, 2880, 0, 1032, 4200])
seeds = st.integers(0, 1000)


def draw_route(draw, device, tokens, top_k):
    experts = draw(sampled([8, 1, 3, 64, 256, 257, 1000, 5000, 0]))
    generator = torch.Generator().manual_seed(draw(seeds))
    # Squaring crowds the first experts. The ends, -1 and `experts`, are skipped.
    uniform = torch.rand(draw(tokens), draw(top_k), generator=generator) ** draw(sampled([1, 2]))
    ids = (uniform * (experts + 2)).long().clamp(max=experts + 1) - 1
    start = draw(st.integers(0, experts))
    return {
        "expert_ids": relaid(ids.to(device, draw(sampled(INDEX_TYPES))), draw(layouts)),
        "num_experts": experts,
        "align": draw(sampled([1, 1, 2, 3, 16, 128] if experts <= 64 else [1, 1, 3])),
        "capacity": draw(sampled([None, None, None, 0, 1, 5, 2**40])),
        "local_experts": draw(sampled([None, None, (start, draw(st.integers(start, experts)))])),
    }


def draw_dispatch(draw, device):
    choices = draw_route(draw, device, sampled([5, 1, 40, 0]), sampled([2, 8, 1, 35, 0]))
    routing = reference.route(**choices)
    tables = {
        name: relaid(getattr(routing, name).to(draw(sampled(INDEX_TYPES))), draw(layouts))
        for name in ("token_table", "source")
    }
    width = draw(widths if len(routing.source) < 500 else sampled([16, 50]))
    x = normal((len(routing.token_table), width), draw(sampled(FLOATS)), device)
    return {"x": relaid(x, draw(layouts)), "routing": dataclasses.replace(routing, **tables)}


@given(data=st.data())
def test_route(device, data):
    tokens = sampled([7, 1, 33, 128, 129, 700, 3000, 0])
    verify_route(draw_route(data.draw, device, tokens, sampled([8, 1, 2, 3, 0])))


@given(data=st.data())
def test_dispatch(device, data):
    args = draw_dispatch(data.draw, device)
    source, x = args["routing"].source, args["x"]
    grad = normal((len(source), x.shape[1]), x.dtype, device, 1)
    grad[source < 0] = torch.nan
    verify_dispatch(args, relaid(grad, data.draw(layouts)))


@given(data=st.data())
def test_dispatch_fp8(device, data):
    draw = data.draw
    args = draw_dispatch(draw, device)
    args["block"] = block = draw(sampled([128, 128, 32, 16, 1, 7, 48, 1040, 5000]))
    args["scale_dtype"] = draw(sampled([torch.float32, torch.float8_e8m0fnu]))
    x, rows = args["x"], len(args["routing"].source)
    x[::3, :1] = draw(sampled([1.0, 0.0, 6e4, torch.inf, torch.nan]))
    if draw(st.booleans()):
        dtype = draw(sampled([torch.float8_e4m3fn, torch.float8_e4m3fnuz]))
        args["out"] = relaid(x.new_empty(rows, x.shape[1], dtype=dtype), draw(layouts))
        args["scales_out"] = x.new_empty(-(-x.shape[1] // block), rows, dtype=args["scale_dtype"]).T
    verify_dispatch_fp8(args)


@st.composite
def tables(draw):
    """A table whose rows may be shared or unused, and the number of rows."""
    shape = draw(sampled([5, 1, 37, 0])), draw(sampled([8, 1, 2, 4, 9, 32, 33, 256, 300, 0]))
    entries = shape[0] * shape[1]
    generator = torch.Generator().manual_seed(draw(seeds))
    rows = draw(sampled([entries, entries + 40, 3, 50, 0]))
    if rows >= entries:
        table = torch.randperm(rows, generator=generator)[:entries].view(shape)
    else:
        table = torch.randint(max(rows, 1), shape, generator=generator)
    kept = draw(sampled([1.0, 0.7, 0.05])) if rows else 0.0
    table[torch.rand(shape, generator=generator) >= kept] = draw(sampled([-1, -1, -(2**31)]))
    return table, rows


@given(data=st.data())
def test_combine(device, data):
    draw = data.draw
    table, row_count = draw(tables())
    table = table.to(device, draw(sampled(INDEX_TYPES)))
    width, dtype = (
        draw(widths if table.numel() < 500 else sampled([8, 50, 520])),
        draw(sampled(FLOATS)),
    )
    rows = normal((row_count, width), dtype, device)
    rows[table[table >= 0].bincount(minlength=row_count) == 0] = torch.nan
    args = {"rows": rows, "token_table": table}
    if score_dtype := draw(sampled([*FLOATS, torch.float64, None])):
        scores = normal(table.shape, score_dtype, device, 1)
        args["score_table"] = scores.masked_fill(table < 0, draw(sampled([torch.nan, torch.inf])))
    if draw(st.booleans()):
        args["residual"] = normal((len(table), width), dtype, device, 2)
    args = {name: relaid(tensor, draw(layouts)) for name, tensor in args.items()}
    grad = relaid(normal((len(table), width), dtype, device, 3), draw(layouts))
    args["scale"] = draw(sampled([1.0, 2.5, -0.375]))
    verify_combine(args, grad)

    if "residual" in args:
        expected = seamops.moe_combine(**args)
        assert seamops.moe_combine(**args, out=args["residual"]) is args["residual"]
        assert torch.equal(args["residual"], expected)
