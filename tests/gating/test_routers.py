"""The gate beside transformers' own router of each kind: the same choices, scores and gradients."""

import importlib
import types

import pytest
import torch

import seamops
from support import normal

TOKENS, HIDDEN = 200, 32

SIGMOID = {"scoring": "sigmoid", "normalize": True}
SOFTPLUS = {"scoring": "sqrt_softplus", "normalize": True}
GROUPS = {"groups": 8, "kept_groups": 4, "scale": 2.5}
# The module and class, its experts and k, and the gate's options.
KINDS = [
    ("qwen3_moe.Qwen3MoeTopKRouter", 128, 8, {"normalize": True}),
    ("qwen2_moe.Qwen2MoeTopKRouter", 60, 4, {}),
    ("gpt_oss.GptOssTopKRouter", 32, 4, {"normalize": True}),
    ("deepseek_v3.DeepseekV3TopkRouter", 256, 8, SIGMOID | GROUPS),
    ("minimax_m2.MiniMaxM2TopKRouter", 256, 8, SIGMOID),
    ("deepseek_v4.DeepseekV4TopKRouter", 384, 6, SOFTPLUS | {"scale": 1.5}),
    ("deepseek_v2.DeepseekV2TopkRouter", 160, 6, GROUPS | {"kept_groups": 3, "group_top": 1}),
    ("mistral4.Mistral4TopkRouter", 128, 4, GROUPS | {"kept_groups": 2, "normalize": True}),
    ("ernie4_5_moe.Ernie4_5_MoeTopKRouter", 64, 6, {"normalize": True}),
    ("llama4.Llama4Router", 16, 1, {"scoring": "sigmoid"}),
]
ONE_GROUP = {"groups": 1, "kept_groups": 1}
MORE_OF_THOSE_KINDS = [
    ("mixtral.MixtralTopKRouter", 8, 2, {"normalize": True}),
    ("olmoe.OlmoeTopKRouter", 64, 8, {}),
    ("granitemoe.GraniteMoeTopKRouter", 40, 8, {"normalize": True}),
    ("glm4_moe.Glm4MoeTopkRouter", 160, 8, SIGMOID | ONE_GROUP),
    ("kimi_linear.KimiLinearTopkRouter", 256, 8, ONE_GROUP | {"scoring": "sigmoid"}),
    ("nemotron_h.NemotronHTopkRouter", 512, 22, SIGMOID | ONE_GROUP | {"scale": 5.0}),
    ("step3p7.Step3p7TopKRouter", 288, 8, SIGMOID),
    ("hy_v3.HYV3TopKRouter", 192, 8, SIGMOID | {"scale": 2.826}),
]
TAKES_ITS_BIAS = ("MiniMaxM2TopKRouter", "HYV3TopKRouter")


def make_router(path, experts, k, options):
    """The configuration has every name by which some router asks for these options."""
    model, name = path.split(".")
    config = types.SimpleNamespace(
        hidden_size=HIDDEN,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=k,
        n_group=options.get("groups"),
        topk_group=options.get("kept_groups"),
        topk_method="group_limited_greedy",
        norm_topk_prob=options.get("normalize", False),
        routed_scaling_factor=options.get("scale", 1.0),
        router_scaling_factor=options.get("scale", 1.0),
        scoring_func="sqrtsoftplus",
        moe_norm_min=1e-12,
    )
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    return getattr(module, name)(config)


def by_expert(scores, ids, experts):
    """Routers give their choices in any order."""
    return scores.new_zeros(TOKENS, experts).scatter(1, ids, scores)


@pytest.mark.parametrize(
    ("path", "experts", "k", "options"),
    [
        pytest.param(*row, id=row[0], marks=() if row in KINDS else pytest.mark.slow)
        for row in KINDS + MORE_OF_THOSE_KINDS
    ],
)
def test_a_router(device, path, experts, k, options):
    router = make_router(path, experts, k, options).to(device)
    router.weight.data = normal((experts, HIDDEN), torch.float32, device) / HIDDEN**0.5
    x = normal((TOKENS, HIDDEN), torch.float32, device, seed=1)
    bias = normal((experts,), torch.float32, device, seed=2) / (8 if "scoring" in options else 100)
    own_biases = [each for name, each in router.state_dict().items() if "correction_bias" in name]
    for own in own_biases:
        own.copy_(bias)

    takes_bias = path.endswith(TAKES_ITS_BIAS)
    results = router(x, bias) if takes_bias else router(x)
    if not results[0].is_floating_point():  # Granite's, in transformers 5.17
        results = results[::-1]
    if len(results) == 2:  # Llama 4's has a score for every expert
        expected, logits = results
    else:
        logits, expected = results[0], by_expert(*results[1:], experts)
    bias = bias if own_biases or takes_bias else None
    found = seamops.moe_gate(logits, k, bias=bias, index_dtype=torch.int64, **options)
    found = by_expert(*found, experts)

    assert torch.equal(found != 0, expected != 0)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)
    grad = normal((TOKENS, experts), torch.float32, device, seed=3)
    grads = [torch.autograd.grad(each, logits, grad)[0] for each in (found, expected)]
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-6)
