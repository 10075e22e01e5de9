"""Each architecture gives the stock results, and fuses what the docs say that it does."""

import warnings

import pytest
import torch

import seamops
from architectures import ARCHITECTURES, documented_rows, row_from
from support import slow
from tiny_models import (
    IS_OLD,
    assert_generates_alike,
    assert_trains_alike,
    prompts,
    stock_and_accelerated,
    traced_calls,
    train_step,
)

# Between them they have every form of norm, RoPE, activation and router.
SAMPLE = """
    cohere2 deepseek_v3 gemma3 gemma4 glm4 gpt_oss granitemoehybrid llama4 minimax_m2 ministral3
    nemotron_h qwen3_next qwen3_vl
""".split()  # noqa: SIM905
each_architecture = pytest.mark.parametrize(
    "architecture", [name if name in SAMPLE else slow(name) for name in ARCHITECTURES]
)
LEFT_IN_OLD_RELEASES = {"step3p7": ("activations", "experts"), "qwen4_exp": ("prologue",)}
# How many of each entry in `usage` a training step's calls make. Latent RoPE is its own backward.
COUNTED = {
    ("attention", "RoPE"): lambda calls: calls("qkv_norm_rope") + calls("mla_norm_rope") / 2,
    ("router", "gate"): lambda calls: calls("moe_gate"),
}


@each_architecture
@pytest.mark.usefixtures("grouped_experts")
def test_logits_gradients_and_tokens(device, architecture):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seamops")
        stock, accelerated = stock_and_accelerated(architecture, device)
        calls = assert_trains_alike(stock, accelerated)
        left = LEFT_IN_OLD_RELEASES.get(architecture, ()) if IS_OLD else ()
        assert row_from(calls) == tuple(c for c in documented_rows()[architecture] if c not in left)
        modules = seamops.transformers.usage(accelerated).modules.values()
        for (kind, entry), count in COUNTED.items():
            assert count(calls) == sum(m.fused.get(entry, 0) for m in modules if m.kind == kind)
        # Some architectures scale Q by position, from 16,384 on.
        far = torch.arange(9, device=device)[None] + 70_000
        if IS_OLD and architecture == "qwen4_exp":  # whose indexer wants them for each sequence
            far = far.expand(3, -1)
        # A learned frequency's gradient sums terms that grow with the position, and that cancel.
        # This far out, stock fp32 has two digits of it, so only the call above can compare it.
        for name, weight in (*stock.named_parameters(), *accelerated.named_parameters()):
            weight.requires_grad &= "rotary_emb" not in name
        assert_trains_alike(stock, accelerated, position_ids=far)
        assert_generates_alike(stock, accelerated, prologues=None)


@each_architecture
def test_the_same_bits_with_and_without_a_gradient(device, architecture):
    model = stock_and_accelerated(architecture, device)[1].bfloat16()
    with_gradient = train_step(model)["logits"]
    with torch.no_grad():
        assert torch.equal(model(**prompts(device)).logits, with_gradient)


def test_how_many_are_fused():
    rows = documented_rows()
    assert sorted(rows) == sorted(ARCHITECTURES)
    assert sum("norms" in row for row in rows.values()) >= 46
    assert sum("prologue" in row for row in rows.values()) >= 43


@pytest.mark.parametrize(
    ("architecture", "each_layer"),
    [
        ("qwen3", {}),
        ("qwen3_moe", {"moe_gate": 1, "moe_route": 1, "moe_dispatch": 1, "moe_combine": 1}),
    ],
)
@pytest.mark.usefixtures("grouped_experts")
def test_a_layer_has_no_other_arithmetic(device, architecture, each_layer):
    model = stock_and_accelerated(architecture, device, num_hidden_layers=3)[1]
    with torch.no_grad(), torch.profiler.profile() as profile, traced_calls() as calls:
        model(**prompts(device))
    each_layer = each_layer | {"qkv_norm_rope": 1, "gated_activation": 1}
    assert {name: calls(name) for name in each_layer} == dict.fromkeys(each_layer, 3)
    assert (calls("rms_norm"), calls("add_rms_norm")) == (2, 5)  # the first and the last are alone
    stock = {"aten::rsqrt", "aten::silu", "aten::topk", "aten::neg"}
    assert stock.isdisjoint(event.name for event in profile.events())
