"""Latent attention under `accelerate`: its caches, its options, and what is left to stock code."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import seamops
from support import slow
from tiny_models import (
    IS_OLD,
    LAYERS,
    STEPS,
    assert_generates_alike,
    assert_trains_alike,
    generate,
    prompts,
    reasons,
    stock_and_accelerated,
    traced_calls,
)

WRITER = "mla_norm_rope_cache"


def attention_of(model):
    modules = seamops.transformers.usage(model).modules
    return [usage for name, usage in modules.items() if name.endswith("self_attn")]


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
        slow("mistral4", {}),
        slow("deepseek_v32", {}),
    ],
)
def test_a_static_cache_is_written_by_the_kernel(device, architecture, changes):
    if architecture == "deepseek_v32" and IS_OLD:
        pytest.skip("it caches the expanded K and V, and no latent")
    models = stock_and_accelerated(architecture, device, **changes)
    calls = assert_generates_alike(*models, cache_implementation="static")
    assert calls(WRITER) >= LAYERS * (STEPS - 1)  # the first call may be the one that allocates
    assert all({"latent norm", "RoPE"} <= each.fused.keys() for each in attention_of(models[1]))


def test_the_cache_holds_what_the_stock_model_puts_there(device):
    """Scores would hide a pair's members being stored in another order, until the code changed."""
    with torch.no_grad():
        stock, ours = (
            model(**prompts(device), use_cache=True).past_key_values.layers[0]
            for model in stock_and_accelerated("deepseek_v3", device)
        )
    assert_close((ours.keys, ours.values), (stock.keys, stock.values))


def test_a_hooked_norm_is_called_and_rope_is_still_fused(device):
    models = stock_and_accelerated("deepseek_v3", device)
    for model in models:
        norm = model.model.layers[0].self_attn.kv_a_layernorm
        norm.register_forward_hook(lambda _module, _inputs, result: 2 * result)
    assert_trains_alike(*models)
    assert [*attention_of(models[1])[0].fused] == ["RoPE"]
    assert "its kv_a_layernorm has a hook" in reasons(models[1])


def test_rows_past_the_kernel_s_limit_are_left_alone(device):
    models = stock_and_accelerated("deepseek_v3", device, kv_lora_rank=2048)
    assert assert_trains_alike(*models)("mla_norm_rope") == 0


def test_learned_angles_and_layers_that_share_their_kv(device):
    models = stock_and_accelerated("mistral_large4", device, kv_source_layers=[0, 0])
    assert_trains_alike(*models)
    assert_trains_alike(*models, position_ids=torch.arange(27, device=device).view(3, 9))
    first, second = attention_of(models[1])
    assert (first.fused["latent norm"], second.fused) == (2, {"RoPE": 2})
    assert any(w.grad.any() for name, w in models[1].named_parameters() if "rotary_emb" in name)

    models[1].set_experts_implementation("eager")  # seamops' own would refuse first
    loss, weights = models[1](**prompts(device)).logits.sum(), list(models[1].parameters())
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_under_the_compiler(device):
    stock, accelerated = stock_and_accelerated("deepseek_v3", device, first_k_dense_replace=LAYERS)
    accelerated.forward = torch.compile(accelerated.forward, fullgraph=True, backend="aot_eager")
    assert assert_trains_alike(stock, accelerated)("mla_norm_rope") == 2 * LAYERS

    inputs, cache = prompts(device), transformers.StaticCache(stock.config, max_cache_len=9 + STEPS)
    generate(stock, inputs, past_key_values=cache)  # allocates it
    cache.reset()
    with traced_calls(WRITER) as calls:
        actual = generate(accelerated, inputs, past_key_values=cache)
    assert calls() == LAYERS * STEPS
    assert_close(actual.logits, generate(stock, inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("first", [False, True])
@torch.no_grad()
def test_a_static_cache_passes_in_and_out_of_autocast(device, first):
    tokens = prompts(device)["input_ids"]
    for model in stock_and_accelerated("deepseek_v3", device):
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        for step, is_on in ((tokens, first), (tokens[:, :1], not first)):
            with torch.autocast(device.type, torch.bfloat16, is_on):
                model(step, past_key_values=cache)
        assert cache.layers[0].keys.dtype == cache.layers[0].values.dtype == torch.float32


def test_a_model_in_one_16_bit_dtype_trains_under_autocast_to_the_other():
    _, model = stock_and_accelerated("deepseek_v3", "cpu")
    with torch.autocast("cpu", torch.bfloat16), traced_calls() as calls:
        model.half()(**prompts("cpu")).logits.float().mean().backward()
    assert calls("mla_norm_rope") == 2 * LAYERS
