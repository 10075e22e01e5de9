"""An accelerated model beside what people train with."""

import copy
import weakref
from unittest import mock

import pytest
import torch
import transformers
from accelerate import cpu_offload
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from ranks import run_ranks
from seamops.transformers import accelerate
from support import slow
from tiny_models import (
    LAYERS,
    VOCABULARY,
    assert_generates_alike,
    assert_trains_alike,
    build,
    prompts,
    reasons,
    stock_and_accelerated,
    traced_calls,
    train_step,
)

pytestmark = pytest.mark.usefixtures("no_warning_yet")
in_either_order = pytest.mark.parametrize(
    "accelerate_first", [True, False], ids=["before", "after"]
)


def changed_models(architecture, device, change, accelerate_first, **options):
    """A stock and an accelerated model, each after `change`."""
    stock, model = build(architecture, device), build(architecture, device)
    if accelerate_first:
        accelerate(model, **options)
    torch.manual_seed(0)
    stock = change(stock) or stock
    torch.manual_seed(0)
    model = change(model) or model
    if not accelerate_first:
        accelerate(model, **options)
    return stock, model


def checkpointed(model, how):
    model = copy.deepcopy(model).train()
    if how == "wrapper":
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = checkpoint_wrapper(layer)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    return model


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gemma3", "granite"])
@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "wrapper"])
def test_checkpointing(device, architecture, how):
    stock, accelerated = stock_and_accelerated(architecture, device)
    calls = assert_trains_alike(
        checkpointed(stock, how), checkpointed(accelerated, how), use_cache=False
    )
    assert (calls("qkv_norm_rope"), calls("qkv_norm_rope_backward")) == (2 * LAYERS, LAYERS)
    accelerated.bfloat16()
    logits = train_step(checkpointed(accelerated, how), use_cache=False)["logits"]
    assert torch.equal(logits, train_step(accelerated, use_cache=False)["logits"])


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("mixing", ["autocast", "norms in fp32"])
def test_mixed_precision(device, architecture, mixing):
    stock, accelerated = stock_and_accelerated(architecture, device, initializer_range=0.05)
    exact = train_step(stock)
    if mixing == "norms in fp32":
        for model in (stock, accelerated):
            for name, weight in model.named_parameters():
                weight.data = weight.data if "norm" in name else weight.data.bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        expected, actual = train_step(stock), train_step(accelerated)
        with torch.no_grad():
            assert torch.equal(accelerated(**prompts(device)).logits, actual["logits"])
    assert {name: x.dtype for name, x in actual.items()} == {
        n: x.dtype for n, x in expected.items()
    }

    def error(results):
        return torch.cat([(results[name] - exact[name]).flatten() for name in exact]).norm()

    assert error(actual) < 1.5 * error(expected)


def test_hidden_states_and_their_gradients(device):
    def results(model):
        output = model(**prompts(device), output_hidden_states=True)
        states = output.hidden_states
        return states, torch.autograd.grad(output.logits.square().mean(), states)

    stock, accelerated = stock_and_accelerated("qwen3", device, num_hidden_layers=3)
    assert_close(results(accelerated), results(stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "place", ["0", "0.mlp", "0.mlp.act_fn", "0.post_attention_layernorm", "1.input_layernorm"]
)
def test_a_hook_that_steers_in_place(place, mode):
    def steer(_module, _inputs, output):
        output += 1

    models = stock_and_accelerated("qwen3", "cpu")
    for model in models:
        model.model.layers.get_submodule(place).register_forward_hook(steer)
    with mode():
        assert_close(*(model(**prompts("cpu")).logits for model in models), atol=1e-4, rtol=1e-4)


@in_either_order
def test_offloading(accelerate_first):
    models = changed_models("qwen3_moe", "cpu", cpu_offload, accelerate_first)
    with torch.no_grad(), traced_calls() as calls:
        assert_close(*(model(**prompts("cpu")).logits for model in models), atol=1e-4, rtol=1e-4)
    assert calls("qkv_norm_rope") == calls("moe_gate") == calls("moe_combine") == LAYERS
    assert calls("rms_norm") == 4 * LAYERS + 1
    assert "offloaded" in reasons(models[1])


@in_either_order
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
@pytest.mark.usefixtures("grouped_experts")
def test_lora(device, architecture, accelerate_first):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": ["q_proj", "v_proj", "up_proj"]}
    if architecture == "qwen3_moe":
        on_experts = ["experts.gate_up_proj", "experts.down_proj"]
        targets = {"target_modules": ["q_proj"], "target_parameters": on_experts}

    def adapt(model):
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **targets)
        return peft.get_peft_model(model, config)

    models = changed_models(architecture, device, adapt, accelerate_first)
    calls = assert_trains_alike(*models)
    assert calls("qkv_norm_rope_backward") == calls("gated_activation_backward") == LAYERS
    assert calls("moe_route") == LAYERS * (architecture == "qwen3_moe")
    assert_generates_alike(*(model.merge_and_unload() for model in models))


def liger(model):
    patches = pytest.importorskip("liger_kernel.transformers")
    patches.apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=True)


@pytest.mark.gpu
@in_either_order
def test_liger(accelerate_first):
    from transformers.models.qwen3 import modeling_qwen3

    expected = train_step(build("qwen3", "cuda"))
    with mock.patch.dict(vars(modeling_qwen3)):
        model = changed_models("qwen3", "cuda", liger, accelerate_first)[1]
        assert_close(train_step(model), expected, atol=1e-4, rtol=1e-4)
    assert "something else has replaced" in reasons(model)


EXAMPLES = [
    {"input_ids": row, "labels": row}
    for row in torch.randint(1, VOCABULARY, (8, 9), generator=torch.Generator().manual_seed(0))
]


def trained(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def settings(folder, device):
    return {
        "output_dir": folder,
        "use_cpu": device.type == "cpu",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "report_to": [],
    }


@pytest.mark.parametrize("fused_loss", [False, True])
def test_trainer(device, tmp_path, fused_loss):
    arguments = transformers.TrainingArguments(**settings(tmp_path, device))
    models = stock_and_accelerated("qwen3", device, {"fused_loss": fused_loss})
    expected, actual = (
        trained(transformers.Trainer(model, arguments, train_dataset=EXAMPLES)) for model in models
    )
    assert actual == pytest.approx(expected, abs=2e-3)
    assert expected[-1] < expected[0]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_generates_alike(loaded.to(device), models[1].eval())


@pytest.mark.slow
def test_trl(device, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    except OSError as error:
        pytest.skip(f"cannot load the tokenizer: {str(error).splitlines()[0]}")
    data = datasets.Dataset.from_list([{"input_ids": e["input_ids"].tolist()} for e in EXAMPLES])
    arguments = trl.SFTConfig(**settings(tmp_path, device), bf16=False)
    with traced_calls("qkv_norm_rope_backward") as calls:
        expected, actual = (
            trained(
                trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
            )
            for model in stock_and_accelerated("qwen3", device)
        )
    assert actual == pytest.approx(expected, abs=2e-3)
    assert calls() == 8 * LAYERS


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
@pytest.mark.parametrize(
    "architecture", ["qwen3", *map(slow, ["qwen3_moe", "gemma3", "gpt_oss", "granite", "olmo2"])]
)
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_training(device, architecture, backend):
    stock, accelerated = stock_and_accelerated(architecture, device, {"fused_loss": True})
    # On a GPU, a batch this small goes through every expert, and needs no grouped matmul.
    is_grouped = device.type == "cpu" and architecture in ("qwen3_moe", "gpt_oss")
    if is_grouped and not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.skip("this transformers cannot compile its grouped matmul's backward in fp32")
    accelerated.compile(fullgraph=True, backend=backend)
    with traced_calls() as calls:
        actual, expected = (train_step(model, use_cache=False) for model in (accelerated, stock))
    assert_close(actual, expected | {"logits": None}, atol=1e-4, rtol=1e-4)
    assert calls("qkv_norm_rope_backward") == calls("gated_activation_backward") == LAYERS


@pytest.mark.usefixtures("fresh_compiler")
def test_layers_compiled_one_by_one_share_their_graph(device):
    stock, accelerated = stock_and_accelerated("qwen3", device, num_hidden_layers=4)
    for model in (stock, accelerated):
        model.train().gradient_checkpointing_enable()
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    for layer in accelerated.model.layers:
        layer.mlp.compile(fullgraph=True, backend=backend)
    assert assert_trains_alike(stock, accelerated, use_cache=False)("gated_activation") == 8
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma4", "granitemoehybrid", "olmo2", "qwen3_next"]
)
def test_second_derivatives(device, architecture):
    def of_the_gradients_norm(model):
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
        inputs, weights = prompts(device), list(model.parameters())
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        first = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        size = torch.cat([each.flatten() for each in first]).norm()
        second = torch.autograd.grad(size, weights, materialize_grads=True)
        return torch.cat([each.flatten() for each in second])

    expected, actual = map(of_the_gradients_norm, stock_and_accelerated(architecture, device))
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_a_vectorised_jacobian():
    def jacobian(model):
        def logits(x):
            return model(inputs_embeds=x).logits[0, -1, :3]

        return torch.autograd.functional.jacobian(logits, embeddings, vectorize=True)

    embeddings = torch.randn(1, 3, 64, generator=torch.Generator().manual_seed(0))
    models = stock_and_accelerated("qwen3", "cpu", attn_implementation="eager")
    assert_close(*map(jacobian, models), atol=1e-4, rtol=1e-4)


def test_torch_func_runs_the_stock_code():
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (tokens,), {"labels": tokens}).loss

        return torch.func.grad(loss)(dict(model.named_parameters()))

    tokens = prompts("cpu")["input_ids"]
    assert_close(*map(gradients, stock_and_accelerated("qwen3", "cpu")), atol=0, rtol=0)


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    names = "data_parallel", "fully_sharded", "tensor_parallel", "expert_parallel"
    run_ranks(tmp_path, "cpu", 2, *(f"parallel_models.{name}" for name in names))


def overwrites_gate(model, **options):
    """Whether the backward of the first MLP's activation wrote over its input."""
    output = model.model.layers[0].mlp(torch.randn(2, 3, 64, device=model.device))
    node = output.grad_fn
    while "ctivation" not in node.name():
        node = node.next_functions[0][0]
    gate = node.saved_tensors[0].detach()
    before = gate.clone()
    output.sum().backward(**options)
    return not torch.equal(gate, before)


def test_an_mlp_reuses_memory_only_where_nothing_else_can_see_it(device):
    model = stock_and_accelerated("qwen3", device)[1]
    assert overwrites_gate(model)
    assert not overwrites_gate(model, retain_graph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert not overwrites_gate(model)
    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda *_: None)
    assert not overwrites_gate(model)


def test_a_second_backward_pass_gives_the_same_gradients(device):
    model = stock_and_accelerated("qwen3", device)[1]
    loss, weights = model(**prompts(device)).logits.square().mean(), [*model.parameters()]
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    assert_close(torch.autograd.grad(loss, weights), first)


def test_a_graph_of_gradients_outlives_an_ordinary_backward_pass(device):
    def second_derivative(model):
        mlp, x = model.model.layers[0].mlp, torch.ones(2, 64, device=device, requires_grad=True)
        y = mlp(x).sum()
        (first,) = torch.autograd.grad(y, x, create_graph=True)
        torch.autograd.grad(y, mlp.down_proj.weight)
        return torch.autograd.grad(first.square().sum(), x)

    assert_close(
        *map(second_derivative, stock_and_accelerated("qwen3", device)), atol=1e-4, rtol=1e-4
    )


@torch.no_grad()
def test_an_mlp_frees_its_gate_before_its_last_projection(device):
    model, gates, alive = build("qwen3", device), [], []
    accelerate(model)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.register_forward_hook(lambda _, __, gate: gates.append(weakref.ref(gate)))
    mlp.down_proj.register_forward_pre_hook(lambda *_: alive.append(gates[-1]() is not None))
    with traced_calls("gated_activation") as calls:
        model(**prompts(device))
    assert (calls(), alive) == (LAYERS, [False])
