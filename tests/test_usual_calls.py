"""The GPU kernels that have a usual call's options pinned give the general kernels' bits."""

import dataclasses
import functools

import pytest
import torch
from mla import calls as mla

import seamops
from seamops._kit.accuracy import bits
from seamops._kit.attention.case import Case, Store
from support import assert_same_bits, normal, raises_fault

pytestmark = pytest.mark.kernel
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
E4M3, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
RESULTS = {
    "plain": None,
    "blocks": seamops.Quantization(E4M3, block=128),
    "powers of two": seamops.Quantization(E4M3, block=128, power_of_two=True),
    "rows": seamops.Quantization(E4M3),
}
FP4_RESULTS = {
    "nvfp4": seamops.Quantization(FP4, block=16, scale_dtype=E4M3, scale_layout="swizzled"),
    "mxfp4": seamops.Quantization(FP4, block=32, scale_dtype=torch.float8_e8m0fnu),
}
ROW_OPERATORS = {
    "rms_norm": lambda x, y, gamma, how: seamops.rms_norm(x, gamma, quantization=how),
    "add_rms_norm": lambda x, y, gamma, how: seamops.add_rms_norm(x, y, gamma, quantization=how),
    "gated_activation": lambda x, y, _, how: seamops.gated_activation((x, y), quantization=how),
    "quantize": lambda x, _y, _gamma, how: seamops.quantize(x, how or RESULTS["rows"]),
}


def numbered(results):
    return dict(enumerate(torch.utils._pytree.tree_leaves(results)))


@each_half
@pytest.mark.parametrize("width", [640, 4096, 12288])
@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("name", ROW_OPERATORS)
def test_rows(device, name, result, width, dtype):
    """Rows along two axes that do not merge are no usual call."""
    x, y = (normal((2, 4, width), dtype, device, seed)[:, :3] for seed in (0, 1))
    x[0, 0], x[1, 1, 5] = 0, torch.inf
    rest = normal((width,), dtype, device, 2), RESULTS[result]
    usual = numbered(ROW_OPERATORS[name](x.contiguous(), y.contiguous(), *rest))
    assert_same_bits(usual, numbered(ROW_OPERATORS[name](x, y, *rest)))


def large_rows(device, seed, *shape):
    """Too many for a small batch's kernels, along two axes that do not merge."""
    count = 900 if device.type == "cuda" else 20
    return normal((2, count + 1, *shape), torch.bfloat16, device, seed)[:, :count]


def assert_large_batches_agree(call, rows, weights, grads=()):
    """In their results, and with `grads` in their gradients too."""

    def results(lay_out):
        inputs, given = (*map(lay_out, rows), *weights), [*map(lay_out, grads)]
        leaves = [each.detach().requires_grad_(bool(grads)) for each in inputs]
        found = torch.utils._pytree.tree_leaves(call(*leaves))
        return numbered([found, given and torch.autograd.grad(found, leaves, given)])

    assert_same_bits(results(torch.Tensor.contiguous), results(lambda each: each))


@pytest.mark.parametrize("width", [768, 2880, 4096])
@pytest.mark.parametrize("result", ["blocks", "rows", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("name", ROW_OPERATORS)
def test_large_batches_into_codes(device, name, result, width):
    x, y = (large_rows(device, seed, width) for seed in (0, 1))
    x[0, 0], x[1, 1, 5] = 0, torch.inf
    how = (RESULTS | FP4_RESULTS)[result]
    if result == "nvfp4":
        how = dataclasses.replace(how, scale=torch.tensor(0.01, device=device))
    gamma = normal((width,), x.dtype, device, 2)
    assert_large_batches_agree(lambda *args: ROW_OPERATORS[name](*args, how), [x, y], [gamma])


@pytest.mark.parametrize("width", [768, 2880])
@pytest.mark.parametrize("result", ["blocks", "rows"])
def test_dequantize(device, result, width):
    """A result in fp32 is no usual call."""
    how = RESULTS[result]
    codes = seamops.quantize(large_rows(device, 0, width), how)
    usual, wide = (
        seamops.dequantize(*codes, how, dtype=each) for each in (torch.bfloat16, torch.float32)
    )
    assert_same_bits({"out": usual}, {"out": wide.bfloat16()})


@pytest.mark.parametrize("width", [1024, 2880, 5120, 12288, 16384])
@pytest.mark.parametrize("x_scale", [None, 1.0, 0.5])
def test_the_norms_backward(device, x_scale, width):
    x, residual, *grads = (large_rows(device, seed, width) for seed in range(4))
    gamma = normal((width,), x.dtype, device, 4)
    if x_scale is None:
        assert_large_batches_agree(seamops.rms_norm, [x], [gamma], grads[:1])
    else:
        call = functools.partial(seamops.add_rms_norm, x_scale=x_scale)
        assert_large_batches_agree(call, [x, residual], [gamma], grads)


@pytest.mark.parametrize("width", [1024, 2880])
@pytest.mark.parametrize("branches", [1, 4])
@pytest.mark.parametrize("is_masked", [False, True])
def test_engrams_gate(device, is_masked, branches, width):
    hidden, key, grad = (large_rows(device, seed, branches, width) for seed in range(3))
    value = large_rows(device, 3, width).contiguous()
    gammas = [normal((branches, width), key.dtype, device, seed) for seed in (4, 5)]
    mask = (value[..., 0] > -1) if is_masked else None
    call = functools.partial(seamops.engram_gate, mask=mask, add_hidden=is_masked)
    assert_large_batches_agree(call, [hidden, key], [value, *gammas], [grad])


@each_half
@pytest.mark.parametrize("store", [None, Store(E4M3, "tensor")], ids=["plain", "fp8"])
@pytest.mark.parametrize("norms", ["qk", "k", ""])
@pytest.mark.parametrize(("width", "wide_table"), [(128, False), (64, True)])
def test_the_prologue(device, width, wide_table, norms, store, dtype):
    """Three rows of positions are no usual call, though they are all alike."""
    table_dtype = torch.float32 if wide_table else dtype
    case = Case(5, 7, 2, width, dtype=dtype, table_dtype=table_dtype, norms=norms, k=store, v=store)

    def written(is_usual):
        args = case.arguments(device)
        args["slot_mapping"][1] = -1
        for name in ("k_cache", "v_cache"):
            bits(args[name]).zero_()
        if not is_usual:
            args["positions"] = args["positions"].expand(3, -1)
            args["mrope_section"] = width // 4, width // 8, width // 8
        q, _ = seamops.qkv_norm_rope_cache(**args)
        return {"q": q, "k": args["k_cache"], "v": args["v_cache"]}

    assert_same_bits(written(True), written(False))


@pytest.mark.parametrize("layout", ["plain", *mla.LATENT_WIDTHS])
def test_the_latent_prologue(device, layout):
    """A gamma in fp32 is no usual call."""
    is_v4 = mla.LATENT_WIDTHS.get(layout) == 448
    options = {"q_width": 448 if is_v4 else 128, "q_norm": is_v4, "norm_rope_part": is_v4}
    cache_dtype = torch.bfloat16 if layout == "plain" else torch.uint8

    def written(gamma_dtype):
        args = mla.in_layout(device, layout, cache_dtype, tokens=9, q_heads=5, **options)
        args["kv_gamma"] = args["kv_gamma"].bfloat16().to(gamma_dtype)
        return {"q": mla.call(args), "pool": args["pool"]}

    assert_same_bits(written(torch.bfloat16), written(torch.float32))


@each_half
@pytest.mark.parametrize("choices", [1, 5, 8])
def test_combine(device, choices, dtype):
    """A table of more than eight columns is no usual call, though the others name no row."""
    rows, scores = normal((40, 520), dtype, device), normal((5, 9), torch.float32, device, 1)
    table = torch.arange(45, device=device).view(5, 9) % 40
    table[:, choices:], table[1, 0], scores[1, 0] = -1, -1, torch.nan
    usual = seamops.moe_combine(rows, table[:, :choices], scores[:, :choices])
    assert_same_bits({"out": usual}, {"out": seamops.moe_combine(rows, table, scores)})
    table[3, choices - 1] = 40
    with raises_fault("is 40"):
        seamops.moe_combine(rows, table[:, :choices])
