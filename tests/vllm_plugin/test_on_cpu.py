"""Whole vLLM engines with the plugin, on the CPU. `cpu_platform.py` says what stands in."""

import os
import sys
from multiprocessing import forkserver
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from seamops_vllm.bench.engine import OFFLINE, OPEN_EXPERTS, OPEN_MATMULS
from seamops_vllm.bench.models import Model
from vllm_plugin import checkpoints, engines, later_releases
from vllm_plugin.engines import FP8_CACHE, TWO_RANKS

pytestmark = [
    pytest.mark.slow,
    engines.needs_vllm,
    pytest.mark.skipif(not engines.DRIVER_STUB.exists(), reason="needs the CUDA toolkit"),
]

DENSE = {
    "num_hidden_layers": 3,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 128,
}
MOE = DENSE | {
    "num_hidden_layers": 2,
    "moe_intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
WIDER_MOE = MOE | {"moe_intermediate_size": 256, "head_dim": 128}  # whole blocks for each rank
ONE_LAYER = {"num_hidden_layers": 1}
EAGER = {"enforce_eager": True}
# The first round has more tokens than a step, so prefill is mixed with decoding. Its requests end
# one by one, which pads the batches. The second finds its prefix in the cache.
ROUNDS = engines.rounds(128, 16, [(3, 9), (25, 6), (1, 12)], [(2, 8), (5, 7), (3, 8)])
SHORT = engines.rounds(128, 16, [(3, 3), (1, 2)], [])[:1]
CASES = {
    "qwen3": (Model("qwen3", DENSE), {}),
    "qwen3, blocks, fp8 cache": (Model("qwen3", DENSE, "block"), FP8_CACHE),
    "qwen3, blocks, CUTLASS, whole graphs": (
        Model("qwen3", DENSE | ONE_LAYER, "block"),
        {
            "linear_backend": "cutlass",
            "compilation_config": {"compile_sizes": [1], "splitting_ops": []},
        },
    ),
    "qwen3, tokens, Triton's fp8 cache": (
        Model("qwen3", DENSE, "token"),
        FP8_CACHE | {"attention_backend": "TRITON_ATTN"},
    ),
    "moe": (Model("qwen3_moe", MOE), OPEN_EXPERTS),
    "moe, tokens": (Model("qwen3_moe", MOE | ONE_LAYER, "token"), OPEN_EXPERTS),
    "moe, blocks, two ranks": (Model("qwen3_moe", WIDER_MOE, "block"), TWO_RANKS),
    "llama, blocks": (Model("llama", DENSE, "block"), {}),
    "qwen2, tokens, fp8 cache": (Model("qwen2", DENSE, "token"), FP8_CACHE),
}


@pytest.fixture(scope="module", autouse=True)
def vllm_is_imported_once():
    """That takes longer than a small model does. Other tests have a fork server of their own."""
    forkserver._forkserver._stop()
    forkserver.set_forkserver_preload(["vllm_plugin.cpu_platform"])
    with mock.patch.dict(os.environ, OFFLINE | OPEN_MATMULS, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    yield
    forkserver._forkserver._stop()


def job_and_expected(folder, model, options, rounds=SHORT, prepare=None):
    job = engines.Job({"model": str(folder)} | options, rounds, on_cpu=True, prepare=prepare)
    return job, engines.expected_logprobs(checkpoints.write(folder, model), job)


def test_the_real_model_matches_transformers(tmp_path):
    try:
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "tok*", "model.*"]
        )
    except OSError as error:
        pytest.skip(f"cannot load the model: {str(error).splitlines()[0]}")
    text = (
        "The river rises in the hills to the north of the town, and runs for ninety miles through "
        "farms and forests before it meets the sea. In spring, when the snow melts, it floods the "
        "low fields, and the farmers move their sheep to higher ground until the water has gone."
    )
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    rounds = [[(ids[:20], ids[20:26]), (ids[26:45], ids[45:48])], [(ids[:40], ids[40:46])]]
    options = {"model": folder, "dtype": "float32", "attention_backend": "TRITON_ATTN"}
    job = engines.Job(options, rounds, on_cpu=True)
    ours = engines.run(job, tmp_path, with_plugin=True)
    assert ours.lines == ["seamops fused: prologue x30. Left to vLLM: nothing."]
    assert ours.cached_tokens == 16

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    error = ours.errors(engines.expected_logprobs(reference, job)).max()
    print(f"worst {error:.1e}")
    assert error < 2e-4


@pytest.mark.parametrize("case", CASES)
def test_it_is_as_close_to_float32_as_stock(case, tmp_path):
    model, options = CASES[case]
    job, expected = job_and_expected(tmp_path, model, options, ROUNDS)
    stock, ours = engines.stock_and_ours(job, tmp_path)
    assert not stock.lines
    engines.assert_all_is_fused(ours, model, job)
    assert ours.cached_tokens >= 3 * 16
    rerouted = 0.5 if "moe" in case else 0.0  # which is half of its experts
    engines.assert_as_close(ours, stock, expected, rerouted)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_latent_attention(cache, tmp_path):
    model = Model("deepseek_v3", engines.LATENT | {"vocab_size": 128})
    options = {"attention_backend": "TRITON_MLA", "kv_cache_dtype": cache}
    # The stand-in for attention takes a prompt only whole.
    rounds = engines.rounds(128, 2, [(3, 9), (12, 6), (1, 12)], [])[:1]
    job, expected = job_and_expected(tmp_path, model, options, rounds)
    stock, ours = engines.stock_and_ours(job, tmp_path)
    assert ours.fused == {"latent_prologue": 2}
    engines.assert_as_close(ours, stock, expected)


@pytest.mark.parametrize(("model_type", "is_named"), [("qwen3", False), ("llama", True)])
def test_no_cached_graph_hides_it_or_outlives_it(model_type, is_named, tmp_path):
    """vLLM uses whatever it finds in a folder that the user has named."""
    model = Model(model_type, DENSE | ONE_LAYER, "token")
    options = {"compilation_config": {"cache_dir": str(tmp_path / "graphs")}} if is_named else {}
    job, _ = job_and_expected(tmp_path, model, options)
    stock, ours, stock_again, ours_again = (
        engines.run(job, tmp_path, with_plugin) for with_plugin in (False, True) * 2
    )
    assert ours.fused == ours_again.fused == engines.seams_of(model)
    assert "Directly load" not in ours.log
    # For a model on its Transformers back end, stock vLLM uses only Inductor's own cache.
    for again in (stock_again, ours_again):
        assert ("Directly load" in again.log) == (model_type == "qwen3")
    assert ours.logprobs == ours_again.logprobs != stock.logprobs == stock_again.logprobs


SMALL, SMALL_MOE = Model("qwen3", DENSE | ONE_LAYER), Model("qwen3_moe", MOE | ONE_LAYER)
NO_COMPILER = "the seams outside MoE layers (vLLM's compiler is off)"
DISAGREES = "a trial did not give vLLM's own result"
# The model, the engine's options, what is done to vLLM first, what is fused, and what is left.
LEFT = {
    "a model": (
        Model("olmo2", SMALL.sizes), EAGER, None, {}, "everything (the model is Olmo2ForCausalLM)"
    ),
    "LoRA": (SMALL, EAGER | {"enable_lora": True}, None, {}, "everything (LoRA is on)"),
    "plain torch.compile": (
        SMALL, {"compilation_config": {"mode": 1, "backend": "eager", "cudagraph_mode": "NONE"}},
        None, {}, "everything (plain torch.compile",
    ),
    "no compiler": (
        SMALL_MOE, EAGER | OPEN_EXPERTS, None, {"moe_experts": 1, "moe_gate": 1}, NO_COMPILER
    ),
    "a renamed matmul": (
        SMALL_MOE, EAGER | OPEN_EXPERTS, later_releases.rename_the_matmul, {},
        f"{NO_COMPILER}; an MoE layer (AttributeError",
    ),
    "a matmul with another meaning": (
        SMALL_MOE, EAGER | OPEN_EXPERTS, later_releases.drop_the_weights, {},
        f"{NO_COMPILER}; an MoE layer ({DISAGREES})",
    ),
    "a cache with V first": (
        Model("qwen3", SMALL.sizes, "token"), {}, later_releases.put_v_first,
        {"norm_quantize": 1, "add_norm_quantize": 1, "quantize": 1, "swiglu_quantize": 1},
        f"the prologues ({DISAGREES})",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", LEFT)
def test_it_says_what_it_leaves_and_the_engine_runs(case, tmp_path):
    model, options, prepare, fused, left = LEFT[case]
    job, expected = job_and_expected(tmp_path, model, options, prepare=prepare)
    ours = engines.run(job, tmp_path, with_plugin=True)
    (line,) = ours.lines
    assert ours.fused == fused
    assert f"Left to vLLM: {left}" in line
    assert ours.errors(expected).median() < (0.1 if model.fp8 else 0.03)
