"""The experts implementation "seamops" gives the stock logits and gradients."""

import copy

import pytest
import torch
from torch.testing import assert_close

import seamops
from support import counted_calls, forbid_host_sync, replayed
from tiny_models import LAYERS, build, prompts, stock_and_accelerated

each_architecture = pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "deepseek_v3"])


def train_step(model):
    inputs = prompts(model.device)
    output = model(**inputs, labels=inputs["input_ids"])
    output.loss.backward()
    return {"logits": output.logits} | {
        name: weight.grad for name, weight in model.named_parameters()
    }


@each_architecture
def test_logits_and_gradients(device, architecture):
    stock, accelerated = stock_and_accelerated(architecture, device)
    stock.set_experts_implementation("eager")
    with counted_calls() as calls:
        actual = train_step(accelerated)
    assert_close(actual, train_step(stock), atol=1e-4, rtol=1e-4)
    names = "moe_route", "moe_dispatch", "moe_combine_backward", "moe_combine"
    assert [calls(name) for name in names] == [LAYERS, LAYERS, LAYERS, 2 * LAYERS]


@each_architecture
def test_generation(device, architecture):
    stock, accelerated = stock_and_accelerated(architecture, device)
    options = prompts(device) | {"max_new_tokens": 5, "do_sample": False}
    with counted_calls("moe_combine") as calls:
        tokens = accelerated.generate(**options)
    assert torch.equal(tokens, stock.generate(**options))
    assert calls() == 5 * LAYERS


def experts_arguments(tokens, device, dtype):
    x = torch.randn(tokens, 64, device=device, dtype=dtype, requires_grad=True)
    scores, ids = torch.rand(tokens, 4, device=device).topk(2)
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.bfloat16, 1), (torch.bfloat16, 50), (torch.float16, 1)]
)
@torch.no_grad()
def test_no_host_sync(dtype, tokens):
    experts = stock_and_accelerated("mixtral", "cuda")[1].to(dtype).model.layers[0].mlp.experts
    args = experts_arguments(tokens, "cuda", dtype)
    replay = replayed(lambda: experts(*args))
    with forbid_host_sync():
        out = experts(*args)
    assert torch.equal(replay(), out)


def test_it_is_registered_by_name():
    model = build("mixtral", "cpu")
    assert (
        seamops.transformers.accelerate(build("mixtral", "cpu"))[-1] == "model.layers.1.mlp.experts"
    )
    model.set_experts_implementation("seamops")
    with counted_calls("moe_route") as calls:
        model(**prompts("cpu"))
    assert calls() == LAYERS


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
        experts.__class__ = type("FP8Experts", (type(experts),), {})
    with pytest.warns(
        UserWarning, match=r"left model.layers.0.mlp.experts and 1 more .* quantised"
    ):
        assert seamops.transformers.accelerate(model) == []
    assert model.config._experts_implementation == before
