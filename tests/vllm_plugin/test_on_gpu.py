"""A whole engine, with its default compiler and CUDA graphs, at the widths of real models."""

import importlib

import pytest
import torch

import seamops
from seamops_vllm.bench.engine import OPEN_EXPERTS
from seamops_vllm.bench.models import MODELS, Model
from vllm_plugin import checkpoints, engines
from vllm_plugin.engines import FP8_CACHE, TWO_RANKS

pytestmark = [pytest.mark.gpu, pytest.mark.slow, engines.needs_vllm]

VOCABULARY, PREFIX = 512, 128
SHORT = {
    name: model.resized(num_hidden_layers=2, vocab_size=VOCABULARY)
    for name, model in MODELS.items()
}
ONE_CARD = {"worker_cls": "vllm_plugin.one_card.Worker", "disable_custom_all_reduce": True}
CASES = {name: (model, {}) for name, model in SHORT.items()} | {
    "fp8-cache": (SHORT["dense-block"], FP8_CACHE),
    "flash-attention-3": (
        SHORT["dense"],
        FP8_CACHE | {"attention_config": {"flash_attn_version": 3}},
    ),
    "triton-attention": (SHORT["dense-token"], FP8_CACHE | {"attention_backend": "TRITON_ATTN"}),
    "llama": (Model("llama", SHORT["dense"].sizes, "block"), {}),
    "qwen2": (Model("qwen2", SHORT["dense"].sizes), {}),
    "two-ranks": (SHORT["moe-block"], TWO_RANKS | ONE_CARD),
}
# The first round has more tokens than a step, so prefill is mixed with decoding. Its requests end
# one by one, which pads the graphs' batches. The second finds its prefix in the cache, and what
# remains is a padded piecewise graph.
ROUNDS = engines.rounds(
    VOCABULARY,
    PREFIX,
    [(5, 20), (40, 26), (17, 32), (300, 38), (64, 44), (1, 50), (130, 56)],
    [(3, 30), (11, 30), (21, 30)],
)


@pytest.mark.parametrize("case", CASES)
def test_it_is_as_close_to_float32_as_stock(case, tmp_path):
    model, options = CASES[case]
    job = engines.Job({"model": str(tmp_path)} | OPEN_EXPERTS | options, ROUNDS, on_cpu=False)
    expected = engines.expected_logprobs(checkpoints.write(tmp_path, model, "cuda"), job)
    torch.cuda.empty_cache()
    stock, ours = engines.stock_and_ours(job, tmp_path)

    engines.assert_all_is_fused(ours, model, job)
    assert ours.cached_tokens >= 3 * PREFIX
    engines.assert_as_close(ours, stock, expected)
    if case != "two-ranks":  # whose kernels run in other processes
        seams = engines.seams_of(model)
        # A lone token's experts take an activation and a combine, and in fp8 a quantising too.
        more = seams.get("moe_experts", 0) * (2 if model.fp8 else 1)
        assert (stock.decode_kernels, ours.decode_kernels) == (0, sum(seams.values()) + more)


def test_latent_attention(tmp_path):
    model = Model("deepseek_v3", engines.LATENT | {"vocab_size": VOCABULARY})
    options = {"model": str(tmp_path), "attention_backend": "TRITON_MLA"}
    job = engines.Job(options, ROUNDS, on_cpu=False)
    expected = engines.expected_logprobs(checkpoints.write(tmp_path, model, "cuda"), job)
    stock, ours = engines.stock_and_ours(job, tmp_path)
    assert ours.fused == {"latent_prologue": 2}
    assert (stock.decode_kernels, ours.decode_kernels) == (0, 4)
    engines.assert_as_close(ours, stock, expected)


@pytest.mark.parametrize(("tokens", "count", "block"), [(5, 128, 16), (64, 128, 16), (128, 9, 64)])
def test_the_route_of_few_choices_is_moe_routes(tokens, count, block):
    few_choices = importlib.import_module("seamops_vllm._few_choices")
    ids = torch.rand(tokens, count, device="cuda").topk(8).indices.int()
    is_padding = torch.arange(tokens, device="cuda") >= tokens - 2
    choices, experts, rows = few_choices.sort(ids, is_padding, count, block)
    routing = seamops.moe_route(ids.masked_fill(is_padding[:, None], -1), count, align=block)
    assert rows == routing.offsets[-1]
    assert torch.equal(choices[:rows], routing.source[:rows] % (ids.numel() + 1))
    assert torch.equal(experts[: rows // block], routing.row_expert[:rows:block])
