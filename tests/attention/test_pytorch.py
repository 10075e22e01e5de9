"""The prologue under autograd, streams, graphs and the compiler."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad

import seamops
from seamops._kit.accuracy import bits
from seamops._kit.attention.case import Case, Store, recipes
from seamops._kit.attention.verify import verify
from support import assert_same_bits, largest_allocation, on_a_busy_stream, replayed, snapshot

CASE = Case(6, q_heads=4, kv_heads=2, width=64)
RAW = torch.ops.seamops.qkv_norm_rope_cache.default


def raw_arguments(device):
    q_out = torch.zeros(6, 4, 64, dtype=torch.bfloat16, device=device)
    return CASE.arguments(device) | {"q_out": q_out}


@pytest.mark.parametrize("prologue", [seamops.qkv_norm_rope_cache, RAW], ids=["public", "raw"])
class TestAutograd:
    @pytest.mark.parametrize("name", ["qkv", "cos_sin", "k_gamma", "k_cache"])
    def test_a_wanted_gradient_is_refused(self, device, prologue, name):
        args = raw_arguments(device)
        args[name].requires_grad_()
        with pytest.raises(RuntimeError, match=f"{name} requires a gradient"):
            prologue(**args)
        with torch.no_grad():
            prologue(**args)
        assert args["q_out"].any()

    def test_a_forward_mode_tangent_is_refused(self, device, prologue):
        args = raw_arguments(device)
        with forward_ad.dual_level():
            args["qkv"] = forward_ad.make_dual(args["qkv"], torch.ones_like(args["qkv"]))
            with pytest.raises(RuntimeError, match="qkv requires a gradient"):
                prologue(**args)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    @pytest.mark.parametrize("name", ["k_cache", "v_cache", "q_out"])
    def test_a_write_in_place_is_noticed(self, device, prologue, name, mode):
        args = raw_arguments(device)
        weight = torch.ones((), device=device, requires_grad=True)
        loss = (args[name] * weight).sum()
        with mode():
            prologue(**args)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_tensors(device):
    with torch.inference_mode():
        verify(CASE.arguments(device))


def test_opcheck(device):
    args = raw_arguments(device)
    for name in ("k_cache", "v_cache"):
        args[name].zero_()  # opcheck cannot compare NaN
    torch.library.opcheck(RAW, (), args)


@pytest.mark.gpu
@pytest.mark.parametrize("name", recipes(0))
def test_graph_replays_read_new_inputs(name):
    args, later = (recipes(20)[name].arguments("cuda", seed) for seed in (0, 1))
    replay = replayed(functools.partial(seamops.qkv_norm_rope_cache, **args))
    for key, value in snapshot(later).items():
        bits(args[key]).copy_(value)
    verify(args, lambda **_: replay())


@pytest.mark.gpu
def test_runs_on_the_current_stream_with_no_sync():
    verify(CASE.arguments("cuda"), on_a_busy_stream(seamops.qkv_norm_rope_cache, "qkv"))


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    @pytest.mark.parametrize("name", recipes(0))
    def test_one_graph_serves_every_size(self, device, name):
        compiled = torch.compile(seamops.qkv_norm_rope_cache, fullgraph=True, dynamic=True)
        case = replace(recipes(0)[name], q_heads=6, kv_heads=2)
        verify(replace(case, tokens=37).arguments(device), compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            verify(replace(case, tokens=75).arguments(device), compiled)

    @pytest.mark.parametrize("store", [None, Store(torch.float8_e4m3fn, "heads")])
    def test_views_made_inside_the_graph(self, device, store):
        def step(kv, rest):
            return seamops.qkv_norm_rope_cache(k_cache=kv[0], v_cache=kv[1], **rest)[0]

        compiled = torch.compile(step, fullgraph=True, dynamic=True)
        for tokens in (19, 75):
            case = replace(CASE, tokens=tokens, k=store, v=store, block_size=20 * tokens)
            rest = case.arguments(device)
            kv = torch.stack([rest.pop("k_cache"), rest.pop("v_cache")])
            expected_kv = kv.clone()
            expected = {"q": step(expected_kv, rest), "kv": expected_kv}
            assert_same_bits({"q": compiled(kv, rest), "kv": kv}, expected)
        assert largest_allocation(lambda: compiled(kv, rest)) < kv[0].nbytes

    def test_an_mx_scale_cache_is_not_copied(self, device):
        store = Store(torch.float8_e4m3fn, "mx")
        args = replace(CASE, k=store, v=store, block_size=2048).arguments(device)
        compiled = torch.compile(seamops.qkv_norm_rope_cache, fullgraph=True, dynamic=True)
        verify(args, compiled)
        assert largest_allocation(lambda: compiled(**args)) < args["k_scale_cache"].nbytes

    def test_a_wanted_gradient_is_refused(self, device):
        args = CASE.arguments(device)
        args["qkv"].requires_grad_()
        with pytest.raises(RuntimeError, match="qkv requires a gradient"):
            torch.compile(seamops.qkv_norm_rope_cache, fullgraph=True)(**args)
