"""The experts implementation "seamops" gives the stock logits and gradients."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import seamops
from seamops.transformers import _experts
from support import forbid_host_sync, replayed
from tiny_models import LAYERS, build, prompts, stock_and_accelerated, traced_calls, train_step

each_architecture = pytest.mark.parametrize(
    "architecture", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]
)


@each_architecture
@pytest.mark.usefixtures("grouped_experts")
def test_logits_and_gradients(device, architecture):
    stock, accelerated = stock_and_accelerated(architecture, device)
    stock.set_experts_implementation("eager")
    with traced_calls() as calls:
        actual = train_step(accelerated)
    assert_close(actual, train_step(stock), atol=1e-4, rtol=1e-4)
    names = "moe_route", "moe_dispatch", "moe_combine_backward", "moe_combine"
    assert [calls(name) for name in names] == [LAYERS, LAYERS, LAYERS, 2 * LAYERS]


@each_architecture
def test_generation(device, architecture):
    stock, accelerated = stock_and_accelerated(architecture, device)
    options = prompts(device) | {"max_new_tokens": 5, "do_sample": False}
    with traced_calls("moe_combine") as calls:
        tokens = accelerated.generate(**options)
    assert torch.equal(tokens, stock.generate(**options))
    assert calls() == 5 * LAYERS


def experts_arguments(tokens, device, dtype, experts=4):
    x = torch.randn(tokens, 64, device=device, dtype=dtype, requires_grad=True)
    scores, ids = torch.rand(tokens, experts, device=device).topk(2)
    return x, ids, scores.requires_grad_()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_bf16_training_with_choices_for_other_ranks(device, compiled):
    """Expert parallelism marks them with an id equal to the number of experts."""
    experts = stock_and_accelerated("qwen3_moe", device)[1].bfloat16().model.layers[0].mlp.experts
    stock = copy.deepcopy(experts).float()
    stock.config._experts_implementation = "eager"
    x, ids, scores = experts_arguments(37, device, torch.bfloat16)
    away = torch.rand(ids.shape, device=device) < 0.3

    def results(module, out):
        return out, *torch.autograd.grad(
            out.float().square().sum(), [x, scores, *module.parameters()]
        )

    ours = torch.compile(experts, fullgraph=True) if compiled else experts
    actual = results(experts, ours(x, ids.masked_fill(away, 4), scores))
    expected = results(stock, stock(x.float(), ids, scores.masked_fill(away, 0)))
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() < 0.02 * wanted.norm()


def many_experts(device, dtype):
    """Eight, so that one token's two choices are few. With a stock copy in fp32."""
    model = stock_and_accelerated("mixtral", device, num_local_experts=8)[1]
    experts = model.model.layers[0].mlp.experts.to(dtype)
    stock = copy.deepcopy(experts).float()
    stock.config._experts_implementation = "eager"
    return experts, stock


def assert_is_stock(out, stock, x, ids, scores):
    expected = stock(x.float(), ids, scores)
    assert out.dtype == x.dtype
    assert (out - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 50, 128])
@pytest.mark.parametrize(
    ("dtype", "card"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, (8, 0))],
    ids=["bf16", "fp16", "bf16 on sm_80"],
)
@torch.no_grad()
def test_no_host_sync(dtype, card, tokens, monkeypatch):
    experts, stock = many_experts("cuda", dtype)
    if card:  # PyTorch still sees the real card, so its grouped matmul must not be reached at all
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: card)
        monkeypatch.setattr(_experts.moe, "_grouped_linear", mock.Mock(side_effect=AssertionError))
    args = experts_arguments(tokens, "cuda", dtype, experts=8)
    replay = replayed(lambda: experts(*args))
    with forbid_host_sync():
        out = experts(*args)
    assert torch.equal(replay(), out)
    assert_is_stock(out, stock, *args)


@pytest.mark.gpu
@torch.no_grad()
def test_any_number_of_tokens_is_captured_in_fp16():
    experts, stock = many_experts("cuda", torch.float16)
    experts(*experts_arguments(50, "cuda", torch.float16, experts=8))  # loads the kernels
    args = experts_arguments(300, "cuda", torch.float16, experts=8)
    assert_is_stock(replayed(lambda: experts(*args))(), stock, *args)


@pytest.mark.parametrize(
    ("dtype", "card", "syncs"),
    [
        (torch.bfloat16, (9, 0), False),
        (torch.bfloat16, (10, 0), False),
        (torch.bfloat16, (8, 9), True),
        (torch.bfloat16, (12, 0), True),
        (torch.float16, (9, 0), True),
    ],
)
def test_where_the_grouped_matmul_syncs(dtype, card, syncs, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    assert _experts._grouped_matmul_syncs(mock.Mock(is_cuda=True, dtype=dtype)) is syncs


@pytest.fixture
def grouped_matmuls(monkeypatch):
    """Has the CPU stand in for a card where they sync, and counts them."""
    monkeypatch.setattr(_experts, "_grouped_matmul_syncs", lambda weight: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with mock.patch.object(
        _experts.moe, "_grouped_linear", wraps=_experts.moe._grouped_linear
    ) as m:
        yield m


@pytest.mark.parametrize(
    ("tokens", "mode", "grouped", "combines"),
    [
        (1, "inference", 0, 0),
        (3, "inference", 0, 1),
        (128, "inference", 0, 1),
        (129, "inference", 2, 1),
        (129, "capture", 0, 1),
        (3, "training", 0, 1),
        (129, "training", 2, 1),
    ],
)
def test_decoding_avoids_a_matmul_that_syncs(
    tokens, mode, grouped, combines, grouped_matmuls, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: mode == "capture")
    experts, stock = many_experts("cpu", torch.float16)
    args = experts_arguments(tokens, "cpu", torch.float16, experts=8)
    with torch.set_grad_enabled(mode == "training"), traced_calls("moe_combine") as calls:
        out = experts(*args)
    assert (grouped_matmuls.call_count, calls()) == (grouped, combines)
    assert_is_stock(out, stock, *args)


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_compiled_decoding_skips_unchosen_experts_and_other_ranks(grouped_matmuls):
    experts, stock = many_experts("cpu", torch.float16)
    experts.down_proj[7] = torch.nan
    x, ids, scores = experts_arguments(20, "cpu", torch.float16, experts=8)
    away = ids == 7
    assert away.any()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    out = compiled(x, ids.masked_fill(away, 8), scores)
    assert grouped_matmuls.call_count == 0
    assert_is_stock(out, stock, x, ids, scores.masked_fill(away, 0))


@pytest.mark.parametrize("architecture", ["gpt_oss", "nemotron_h"], ids=["biased", "ungated"])
@pytest.mark.parametrize("every_expert", [False, True])
def test_other_experts_with_choices_for_other_ranks(architecture, every_expert, request):
    model = stock_and_accelerated(architecture, "cpu")[1]
    experts = next(filter(_experts.is_experts, model.modules()))
    stock = copy.deepcopy(experts)
    stock.config._experts_implementation = "eager"
    if every_expert:
        request.getfixturevalue("grouped_matmuls")
    x, ids, scores = experts_arguments(9, "cpu", torch.float32)
    away = torch.arange(18).view(9, 2) % 5 == 0

    def results(module, *arguments):
        out = module(x, *arguments)
        return out, torch.autograd.grad(out.square().sum(), [x, scores, *module.parameters()])

    with traced_calls("gated_activation") as calls:
        actual = results(experts, ids.masked_fill(away, experts.num_experts), scores)
    assert calls() == 1
    assert_close(actual, results(stock, ids, scores.masked_fill(away, 0)), atol=1e-4, rtol=1e-4)


def routes(model):
    with traced_calls("moe_route") as calls:
        model(**prompts("cpu"))
    return calls()


@pytest.mark.parametrize("part", ["", "model", "model.layers"])
def test_a_model_that_shares_the_config_is_left(part):
    model = build("mixtral", "cpu")
    other, before = AutoModelForCausalLM.from_config(model.config), model.config.to_dict()
    assert other.config is model.config
    implementation = other.config._experts_implementation
    seamops.transformers.accelerate(model.get_submodule(part))
    assert (routes(model), routes(other)) == (LAYERS, 0)
    assert other.config._experts_implementation == implementation
    assert model.config.to_dict() == before
    assert model.model.layers[0].self_attn.config is model.model.config is model.config


def test_a_config_that_is_not_shared_stays_the_callers():
    model = build("mixtral", "cpu")
    config = model.config
    seamops.transformers.accelerate(model)
    config.output_router_logits = True
    assert len(model(torch.tensor([[1, 2]])).router_logits) == routes(model) == LAYERS


def test_another_implementation_can_be_set_afterwards():
    model = stock_and_accelerated("mixtral", "cpu")[1]
    assert model.config._experts_implementation == "seamops"
    model.set_experts_implementation("eager")
    assert routes(model) == 0


def test_it_is_registered_by_name():
    model = build("mixtral", "cpu")
    assert "model.layers.1.mlp.experts" in seamops.transformers.accelerate(build("mixtral", "cpu"))
    model.set_experts_implementation("seamops")
    assert routes(model) == LAYERS


def test_saving_is_unchanged(tmp_path):
    for name, model in zip("ab", stock_and_accelerated("deepseek_v3", "cpu"), strict=True):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes(), file.name


@pytest.mark.parametrize("by", ["dtype", "class"])
def test_quantised_experts_keep_their_path(by):
    model = build("deepseek_v3", "cpu")
    experts, before = model.model.layers[1].mlp.experts, model.config._experts_implementation
    if by == "dtype":
        experts.to(torch.float8_e4m3fn)
    else:
        experts.__class__ = type("FP8Experts", (type(experts),), {"forward": lambda *_: None})
    with pytest.warns(
        UserWarning, match=r"left model.layers.0.mlp.experts and 1 more .* quantised"
    ):
        assert "model.layers.0.mlp.experts" not in seamops.transformers.accelerate(model)
    assert model.config._experts_implementation == before
