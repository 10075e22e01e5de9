"""`accelerate` changes a model's speed and nothing else."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import seamops
from tiny_models import (
    LAYERS,
    STEPS,
    assert_generates_alike,
    build,
    generate,
    prologues_in,
    prompts,
    stock_and_accelerated,
    traced_calls,
    warns_once,
)

ARCHITECTURES = ["llama", "qwen3_moe", "olmo2", "glm4", "ministral3"]
PROLOGUE = "qkv_norm_rope_cache"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=["dynamic", "beams", "static", "no cache"],
)
def test_generation(device, architecture, options):
    calls = assert_generates_alike(*stock_and_accelerated(architecture, device), **options)
    if "cache_implementation" in options:  # the first call may be the one that allocates
        assert calls(PROLOGUE) >= LAYERS * (STEPS - 1)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("architecture", ["mistral", "qwen2", "qwen3"])
def test_sliding_windows(device, architecture, cache):
    window = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}
    models = stock_and_accelerated(architecture, device, **window)
    assert_generates_alike(*models, cache_implementation=cache)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 3},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_variants(device, rope):
    changes = {"rope_parameters": rope | {"rope_theta": 100.0}, "max_position_embeddings": 12}
    assert_generates_alike(*stock_and_accelerated("llama", device, **changes))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_a_static_cache_is_written_in_place_under_the_compiler(device):
    stock, accelerated = stock_and_accelerated("qwen3", device)
    inputs = prompts(device)
    expected = generate(stock, inputs)
    cache = transformers.StaticCache(stock.config, max_cache_len=9 + STEPS)
    cache.early_initialization(3, 2, 32, torch.float32, stock.device)
    addresses = [layer.keys.data_ptr() for layer in cache.layers]
    accelerated.forward = torch.compile(accelerated.forward, fullgraph=True)
    generate(accelerated, inputs, past_key_values=cache)
    cache.reset()
    with traced_calls(PROLOGUE) as calls:
        actual = generate(accelerated, inputs, past_key_values=cache)
    assert calls() == LAYERS * STEPS
    assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert [layer.keys.data_ptr() for layer in cache.layers] == addresses


@pytest.mark.parametrize(
    ("architecture", "writer"), [("qwen3", PROLOGUE), ("deepseek_v3", "mla_norm_rope_cache")]
)
def test_continuous_batching(device, architecture, writer):
    """Some releases hand the paged cache to the attention function, and others to the module."""
    requests = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]
    generation = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": -1}
    batching = {"num_blocks": 8, "max_batch_tokens": 32, "use_cuda_graph": False}

    def tokens(model):
        model._supports_flash_attn = False  # or it would switch to that, which lacks fp32
        outputs = model.generate_batch(
            requests,
            transformers.GenerationConfig(**generation),
            transformers.ContinuousBatchingConfig(**batching),
        )
        return [output.generated_tokens for output in outputs.values()]

    stock, accelerated = stock_and_accelerated(architecture, device)
    takes_cache = "cache" in inspect.signature(stock.model.layers[0].self_attn.forward).parameters
    if writer != PROLOGUE and not takes_cache:
        pytest.skip("this transformers has no paged cache for latent attention")
    expected = tokens(stock)
    assert [len(generated) for generated in expected] == [STEPS] * len(requests)
    with traced_calls() as calls:
        assert tokens(accelerated) == expected
    assert prologues_in(calls) >= LAYERS * STEPS
    if takes_cache:
        assert calls(writer) >= LAYERS * (STEPS - 1)  # the first step reads nothing back


def test_saving_and_copying_are_unchanged(tmp_path):
    stock, accelerated = stock_and_accelerated("qwen3", "cpu")
    assert_close(accelerated.state_dict(), stock.state_dict(), atol=0, rtol=0)
    for name, model in (("stock", stock), ("accelerated", accelerated)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "accelerated" / file.name).read_bytes(), file.name

    pickled = io.BytesIO()
    torch.save(accelerated, pickled)
    assert_generates_alike(stock, torch.load(io.BytesIO(pickled.getvalue()), weights_only=False))
    assert_generates_alike(stock, copy.deepcopy(accelerated))


@pytest.mark.parametrize("name", ["Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe"])
def test_the_names_in_released_pickles_still_load(name):
    def load(module, attribute):
        return pickle.loads(f"cseamops.transformers.{module}\n{attribute}\n.".encode())

    architecture = name.replace("Moe", "_moe").lower()
    model = build(architecture, "cpu")
    # All that 0.1 left in a model's attention: a class, and a hook on the decoder.
    for layer in model.model.layers:
        layer.self_attn.__class__ = load("_attention", f"Seamops{name}Attention")
    model.model.register_forward_pre_hook(load("_step", "start_step"), with_kwargs=True)
    assert_generates_alike(build(architecture, "cpu"), model)


def test_it_returns_what_it_replaced_each_time():
    model = build("llama", "cpu")
    parts = "", ".self_attn", ".mlp", ".input_layernorm", ".post_attention_layernorm"
    names = [f"model.layers.{layer}{part}" for layer in range(LAYERS) for part in parts]
    names.append("model.norm")
    assert seamops.transformers.accelerate(model) == names
    assert seamops.transformers.accelerate(model) == names
    assert_generates_alike(build("llama", "cpu"), model)


def test_it_says_when_only_the_loss_is_fused():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    with pytest.warns(UserWarning, match="GPT2LMHeadModel's layers, and fused only its loss"):
        assert seamops.transformers.accelerate(model) == []
    with pytest.raises(RuntimeError, match="model has type str, expected a loaded model"):
        seamops.transformers.accelerate("gpt2")


def test_an_unknown_model_is_named_and_left():
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    types = [type(module) for module in model.modules()]
    with pytest.warns(UserWarning, match="does not know GPT2Model, and changed nothing"):
        assert seamops.transformers.accelerate(model) == []
    assert [type(module) for module in model.modules()] == types


def test_a_foreign_norm_is_named_and_left():
    models = build("qwen3", "cpu"), build("qwen3", "cpu")
    for model in models:
        model.model.layers[0].self_attn.q_norm = torch.nn.Tanh()
    with warns_once(
        "left model.layers.0.self_attn partly unchanged: its q_norm is not an RMS norm"
    ):
        seamops.transformers.accelerate(models[1])
    assert_generates_alike(*models)


def test_a_real_model_gives_the_same_greedy_tokens(device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot load {REAL_MODEL}: {str(error).splitlines()[0]}")
    inputs = tokenizer("The three primary colours are", return_tensors="pt").to(device)
    expected = generate(model.to(device), inputs, max_new_tokens=20, min_new_tokens=20)
    seamops.transformers.accelerate(model)
    with traced_calls("qkv_norm_rope") as calls:
        actual = generate(model, inputs, max_new_tokens=20, min_new_tokens=20)
    assert calls() == 20 * model.config.num_hidden_layers
    assert torch.equal(actual.sequences, expected.sequences)


@pytest.mark.gpu
@torch.no_grad()
def test_qwen3_8b_layers_are_as_accurate_in_bf16():
    shapes = {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    stock, accelerated = stock_and_accelerated(
        "qwen3", "cuda", initializer_range=0.02, **shapes, **heads
    )
    tokens = torch.randint(97, (2, 64), device="cuda")
    exact = stock(tokens).logits
    stock_error = (stock.bfloat16()(tokens).logits - exact).norm()
    with traced_calls("qkv_norm_rope") as calls:
        error = (accelerated.bfloat16()(tokens).logits - exact).norm()
    assert calls() == LAYERS
    assert error < 1.1 * stock_error
    assert error < 0.05 * exact.norm()


@pytest.mark.parametrize("cache", [None, "static"])
def test_decoding_with_a_mask_does_not_repeat_the_cache(device, cache, monkeypatch):
    stock, accelerated = stock_and_accelerated("qwen3", device)
    expected = generate(stock, prompts(device), cache_implementation=cache)
    attend, calls = torch.nn.functional.scaled_dot_product_attention, []

    def noting(q, k, v, attn_mask, **options):
        calls.append((q.shape[:3], k.shape[:2], attn_mask))
        return attend(q, k, v, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    actual = generate(accelerated, prompts(device), cache_implementation=cache)
    assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    config, last_step = stock.config, calls[-LAYERS:]
    heads, group = (
        3 * config.num_key_value_heads,
        stock.model.layers[0].self_attn.num_key_value_groups,
    )
    assert [call[:2] for call in last_step] == [((heads, 1, group), (heads, 1))] * LAYERS
    assert all(mask is last_step[0][2] and mask.is_floating_point() for *_, mask in last_step)


@torch.no_grad()
def test_later_layers_see_a_hooks_edit_of_the_mask(device):
    def logits(model):
        tokens = prompts(device)["input_ids"][:1]
        cache = transformers.DynamicCache(config=model.config)
        keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        model(tokens[:, :8], **{keyword: cache})
        mask = torch.ones(1, 1, 1, 9, dtype=torch.bool, device=device)

        def hide(*_):
            mask[..., :6] = False

        model.model.layers[0].register_forward_hook(hide)
        return model(tokens[:, 8:], attention_mask=mask, **{keyword: cache}).logits

    assert_close(*map(logits, stock_and_accelerated("qwen3", device)), atol=1e-4, rtol=1e-4)
