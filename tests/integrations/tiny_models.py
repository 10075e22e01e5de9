"""Small random models of each architecture, with a copy that runs on seamops."""

import collections
import contextlib
import copy
import dataclasses
import json
import tempfile
import warnings

import pytest
import torch
import transformers
from packaging.version import Version
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import seamops

LAYERS = 2
STEPS = 6
IS_OLD = Version(transformers.__version__) < Version("5.27")
VOCABULARY = 97


def _each(value, names):
    return dict.fromkeys(names.split(), value)


_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # sharp attention, so that a wrong position shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Each is set in the configs that have it.
_OTHER_SIZES = (
    _each(4, "num_experts num_local_experts linear_num_value_heads linear_num_heads")
    | _each(2, "num_experts_per_tok top_k_experts n_group linear_num_key_heads n_groups o_groups")
    | _each(2, "index_n_heads indexer_n_heads hc_count hc_mult hc_sinkhorn_iters")
    | _each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size")
    | _each(32, "moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size")
    | _each(32, "intermediate_size_mlp dense_intermediate_size index_head_dim indexer_head_dim")
    | _each(16, "q_lora_rank kv_lora_rank qk_nope_head_dim v_head_dim o_lora_rank hc_lowrank")
    | _each(16, "linear_key_head_dim linear_value_head_dim linear_head_dim rotary_dim")
    | _each(8, "n_routed_experts mamba_num_heads mamba_n_heads mamba_head_dim ssm_state_size")
    | _each(8, "mamba_d_state chunk_size mamba_chunk_size laurel_rank hidden_size_per_layer_input")
    | _each(64, "index_topk indexer_budget")
    | {"qk_rope_head_dim": 32, "topk_group": 1, "first_k_dense_replace": 0, "indexer_kv_heads": 1}
    | {"vocab_size_per_layer_input": VOCABULARY, "indexer_compress_ratio": 4}
)
# The towers are never run.
_TOWER_SIZES = (
    _each(1, "depth num_hidden_layers")
    | _each([8], "hidden_sizes")
    | _each([1], "depths")
    | _each([2], "patch_sizes")
    | _each(2, "num_heads num_attention_heads")
    | _each(32, "hidden_size intermediate_size projection_intermediate_size")
    | {"out_hidden_size": _SIZES["hidden_size"]}
)

_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_MLA = {"num_key_value_heads": 4}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": 2 * _MIXED["layer_types"],
}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
}
_CHANGES = {
    "phi3": {"original_max_position_embeddings": 64},
    "smollm3": {"no_rope_layers": [1, 0]},
    "glm4_moe": {"use_qk_norm": True},
    "hy_v3": _SPARSE,
    "qwen2_5_vl": _MROPE | {"head_dim": 16},
    "qwen3_vl": _MROPE | {"head_dim": 16},
    "qwen3_vl_moe": _MROPE | {"head_dim": 16},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3": _MIXED,
    "granite": {"residual_multiplier": 0.3, "logits_scaling": 3.0},
    "cohere2": _MIXED,
    "llama4": {"no_rope_layers": [1, 0], "floor_scale": 4},
    "qwen3_next": _HYBRID,
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID,
    "qwen4": _INDEXED,
    "qwen4_moe": _INDEXED,
    "qwen4_exp": _HYBRID,
    "gpt_oss": {"swiglu_limit": 0.5},
    "minimax_m3_vl": _SPARSE | {"swiglu_limit": 0.5},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "mlp", "moe"]},
    "granitemoehybrid": _HYBRID | {"position_embedding_type": "rope", "residual_multiplier": 0.3},
    "step3p7": _SPARSE | _MIXED,
    "lfm3": {"layer_types": ["conv", "full_attention"]},
    "gemma3n": _SHARED_KV | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4": _SHARED_KV | {"enable_moe_block": True, "global_head_dim": 32},
    "olmo3": _MIXED,
    "deepseek_v3": _MLA | {"num_experts_per_tok": 3},
    "kimi_k25": _MLA,
    "glm4_moe_lite": _MLA,
    "kimi_linear": _MLA | _HYBRID | _SPARSE,
    "mistral4": _MLA | {"head_dim": 48},
    "deepseek_v32": _MLA,
    "glm_moe_dsa": _MLA,
    "mistral_large4": _MLA,
    "glm5_next": _MLA | _HYBRID | _SPARSE | {"qk_rope_head_dim": 0, "swiglu_limit": 0.5},
    "hy_v4": _MLA | {"swiglu_limit": 0.5},
    "deepseek_v4": {"num_key_value_heads": 1, "mlp_layer_types": ["hash_moe", "moe"]},
    "mimo_v2_flash": {"head_dim": 48},
    "muse_spark": _SPARSE,
}

# Gives Qwen4's first layer an n-gram layer.
NGRAMS = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 40,
    "eos_token_id": 5,
}


def _fields(config_class):
    return {field.name for field in dataclasses.fields(config_class)}


def _known(sizes, config_class):
    return {name: size for name, size in sizes.items() if name in _fields(config_class)}


def _text_config_class(config_class):
    if "text_config" not in config_class.sub_configs:
        return config_class
    return type(config_class().text_config)


def build(architecture, device, **changes):
    """Its language model alone, where that has a class with a head."""
    if architecture not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {architecture}")
    whole = CONFIG_MAPPING[architecture]
    text = _text_config_class(whole)
    config = text(**_SIZES | _known(_OTHER_SIZES, text) | _CHANGES.get(architecture, {}) | changes)
    maker = AutoModelForImageTextToText
    if text.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        maker = AutoModelForCausalLM
    elif text is not whole:
        towers = {
            name: _known(_TOWER_SIZES, type(tower)) | {"model_type": tower.model_type}
            for name in whole.sub_configs.keys() - {"text_config"}
            if (tower := getattr(whole(), name)) is not None
        }
        config = whole(text_config=config, **towers)
    torch.manual_seed(0)
    with torch.device(device):
        model = maker.from_config(config).eval()
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if ("norm" in name or "bias" in name) and weight.is_floating_point():
            weight.data += 0.3 * torch.randn_like(weight)
        elif weight.dim() > 1 and weight.is_floating_point() and not weight.any():
            weight.data += 0.2 * torch.randn_like(weight)  # such as a router, whose experts tie
    padding = model.get_input_embeddings().weight.data[0]
    padding += 0.2 * torch.randn_like(padding)  # from zeros, some models' own gradients are NaN
    return model


def stock_and_accelerated(architecture, device, options=None, **changes):
    stock = build(architecture, device, **changes)
    accelerated = copy.deepcopy(stock)
    seamops.transformers.accelerate(accelerated, **options or {})
    return stock, accelerated


def prompts(device):
    """Three, padded on the left."""
    tokens = torch.randint(1, VOCABULARY, (3, 9), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(9) >= torch.tensor([[0], [4], [7]])
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


@contextlib.contextmanager
def traced_calls(name=None):
    """Yields a function that gives, once the block has ended, how often an operator ran on any
    thread. On a whole model, a trace costs far less than the profiler."""
    counts = collections.Counter()
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        with seamops.trace(file.name):
            yield lambda name=name: counts[name]
        counts.update(json.loads(line)["operator"] for line in file)


def generate(model, inputs, **options):
    options = {"max_new_tokens": STEPS, "do_sample": False, "disable_compile": True} | options
    return model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)


def prologues_in(calls):
    return sum(calls(f"{kind}_norm_rope{end}") for kind in ("qkv", "mla") for end in ("", "_cache"))


def assert_generates_alike(stock, accelerated, prologues=LAYERS * STEPS, **options):
    inputs = prompts(stock.device)
    expected = generate(stock, inputs, **options)
    with traced_calls() as calls:
        actual = generate(accelerated, inputs, **options)
    assert prologues in (None, prologues_in(calls))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    return calls


def train_step(model, **options):
    """The logits, the loss, and the gradient of each weight that has one."""
    inputs = prompts(next(model.parameters()).device)
    model.zero_grad()
    output = model(**inputs, labels=inputs["input_ids"], **options)
    output.loss.backward()
    gradients = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    return {"logits": output.logits, "loss": output.loss} | gradients


def assert_trains_alike(stock, accelerated, **options):
    with traced_calls() as calls:
        actual = train_step(accelerated, **options)
    assert_close(actual, train_step(stock, **options), atol=1e-4, rtol=1e-4)
    return calls


@contextlib.contextmanager
def warns_once(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(warning.message) for warning in caught if "seamops" in str(warning.message)]
    assert len([message for message in ours if text in message]) == 1, ours


def reasons(model):
    """Why anything in it ran stock."""
    modules = seamops.transformers.usage(model).modules.values()
    return " ".join(reason for module in modules for reason in module.stock)
