"""Qwen4's n-gram layer under `accelerate`."""

import pickle
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

import seamops
from support import slow
from tiny_models import (
    IS_OLD,
    NGRAMS,
    STEPS,
    assert_generates_alike,
    assert_trains_alike,
    build,
    stock_and_accelerated,
    traced_calls,
    train_step,
    warns_once,
)

pytestmark = pytest.mark.skipif(IS_OLD, reason="its n-gram layer has other code")

OPERATORS = "ngram_hash", "engram_gate", "causal_conv"


def models(device, architecture="qwen4_moe", **options):
    return stock_and_accelerated(architecture, device, options, **NGRAMS)


def layer_inputs(device, length=12):
    tokens = torch.randint(6, (2, length), generator=torch.Generator().manual_seed(0))
    return torch.randn(2, length, 128, device=device), tokens.to(device), None


def layer_of(model):
    return model.model.layers[0].ple


@pytest.mark.parametrize("architecture", ["qwen4_moe", slow("qwen4_exp")])
def test_it_generates_and_trains_as_the_stock_model(device, architecture):
    stock, accelerated = models(device, architecture)
    calls = assert_generates_alike(stock, accelerated, None, eos_token_id=None, num_beams=2)
    assert list(map(calls, OPERATORS)) == [STEPS] * 3
    calls = assert_trains_alike(stock.train(), accelerated.train())
    assert calls("engram_gate_backward") == calls("causal_conv_backward") == 1


@pytest.mark.parametrize("records", [False, True], ids=["plain", "recording"])
@torch.no_grad()
def test_steps_leave_the_stock_cache(device, records):
    pair, (hidden, tokens, _) = models(device), layer_inputs(device)
    results = []
    for model in pair:
        cache = transformers.DynamicCache(config=model.config)
        if records:  # as for speculative decoding
            cache.layers[0].activate_past_recording()
        steps = zip(hidden.split([1, 2, 8, 1], 1), tokens.split([1, 2, 8, 1], 1), strict=True)
        outputs = [layer_of(model)(*step, cache) for step in steps]
        results.append((outputs, [cache.get_conv_state(0, state_idx=index) for index in (1, 2)]))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_packed_sequences_each_get_the_stock_result_alone(device):
    (stock, ours), (hidden, tokens, _) = map(layer_of, models(device)), layer_inputs(device)
    seq_idx = torch.tensor([[0] * 5 + [1] + [2] * 6, [2] * 12], device=device)
    parts = (0, slice(5)), (0, slice(5, 6)), (0, slice(6, 12)), (1, slice(12))
    alone = [stock(hidden[part][None], tokens[part][None], None)[0] for part in parts]
    found = ours(hidden, tokens, None, seq_idx=seq_idx)
    assert_close(found.flatten(0, 1), torch.cat(alone), atol=1e-4, rtol=1e-4)


def shift_a_head(layer, _monkeypatch):
    layer.ple_embedding.ngram_heads_offsets[1] = 3


def hook_a_norm(layer, _monkeypatch):
    layer.norm_key.register_forward_hook(lambda _module, _args, out: -out)


def patch_the_convolution(layer, monkeypatch):
    monkeypatch.setattr(
        sys.modules[type(layer).__module__], "causal_conv1d_fn", lambda x, *_, **__: x
    )


def patch_the_shift(layer, _monkeypatch):
    layer.ple_embedding._shift_right_ignore_eos = lambda tokens, shift: tokens.roll(shift, 1)


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (shift_a_head, [1, 1, 1]),
        (hook_a_norm, [1, 0, 0]),
        (patch_the_convolution, [1, 0, 0]),
        (patch_the_shift, [0, 1, 1]),
    ],
)
def test_whatever_changes_the_stock_result_still_does(change, fused, monkeypatch):
    (stock, ours), inputs = map(layer_of, models("cpu")), layer_inputs("cpu")
    change(stock, monkeypatch)
    change(ours, monkeypatch)
    with traced_calls() as calls:
        assert_close(ours(*inputs), stock(*inputs), atol=1e-4, rtol=1e-4)
    assert list(map(calls, OPERATORS)) == fused


@pytest.mark.usefixtures("fresh_compiler")
def test_it_is_pickled_compiled_and_restored():
    (stock, model), inputs = models("cpu"), layer_inputs("cpu")
    layer = pickle.loads(pickle.dumps(layer_of(model)))
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    with traced_calls() as calls:
        assert_close(compiled(*inputs), layer_of(stock)(*inputs), atol=1e-4, rtol=1e-4)
    assert list(map(calls, OPERATORS)) == [1, 1, 1]
    seamops.transformers.restore(model)
    assert torch.equal(layer_of(model)(*inputs), layer_of(stock)(*inputs))


def test_with_no_gpu_host_tables_warn():
    with warns_once("keeps 0 of 1 n-gram tables in host memory"):
        seamops.transformers.accelerate(build("qwen4_moe", "cpu", **NGRAMS), host_tables=True)


@pytest.mark.gpu
def test_a_gpu_reads_a_host_table_in_place():
    stock, accelerated = models("cuda", host_tables=True)
    assert layer_of(accelerated).ple_embedding.ngram_embedding.weight.is_pinned()
    calls = assert_generates_alike(stock, accelerated, None, eos_token_id=None)
    assert calls("embedding_fetch") == STEPS
    found, expected = (train_step(model) for model in (accelerated, stock))
    assert_close(found, expected, atol=1e-4, rtol=1e-4, check_device=False)
