"""Generates text with a Hugging Face model and fine-tunes it, with and without seamops."""

import argparse
import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import seamops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROUNDS = 4
_LESSON = (
    "The sky is blue because air scatters short waves of sunlight more than long ones. At sunset "
    "the light crosses so much air that little blue is left in it, and the sky turns red. "
)

# What runs with random weights when not even a model's configuration can be had.
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    DEFAULT_MODEL: {
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
    },
    "Qwen/Qwen3-0.6B": {
        "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8,
    },
    "Qwen/Qwen3-8B": {
        "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 36,
        "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8,
    },
}  # fmt: skip


def load(name: str, dtype: torch.dtype, device: str) -> tuple[Any, Any]:
    """The model and its tokenizer, or a random model and None."""
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model.to(device), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        print(f"Cannot load {name}: {str(error).splitlines()[0]}")
    try:
        config = AutoConfig.from_pretrained(name)
    except (OSError, ValueError):
        name = name if name in _ARCHITECTURES else DEFAULT_MODEL
        config = AutoConfig.for_model(**_ARCHITECTURES[name], tie_word_embeddings=False)
    print(f"Running the architecture of {name} with random weights instead.")
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval(), None


def encode(prompt: str, tokenizer: Any) -> Tensor:
    if tokenizer is None:
        return torch.arange(3, 35)[None]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return torch.tensor([tokenizer(prompt).input_ids])


def generate(model: Any, prompt: Tensor, count: int, compiled: bool) -> tuple[list[int], float]:
    """`count` greedy tokens, and the seconds that they took."""
    start = time.perf_counter()
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
        cache_implementation="static" if compiled else None,
    )[0, prompt.shape[1] :].tolist()
    return tokens, time.perf_counter() - start


def in_turns(models: dict[str, Any], number: int) -> list[tuple[str, Any]]:
    """The models in the order for this round, which alternates so that it favours neither."""
    return list(models.items())[:: 1 if number % 2 else -1]


def peak_memory(call: Callable[[], Any], device: torch.device) -> int:
    """The most bytes that the call holds at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted(
        (each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]"
    )
    return max(itertools.accumulate(change for _, change in changes))


def gradients(model: Any, batch: Tensor) -> Tensor:
    """Leaves them on the model's weights, and gives the loss."""
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    return loss


def fine_tune(stock: Any, batch: Tensor, steps: int) -> None:
    models = {"stock": stock.train(), "seamops": copy.deepcopy(stock)}
    seamops.transformers.accelerate(models["seamops"], fused_loss=True)
    print("For fine-tuning, seamops also has its option fused_loss=True.")
    optimisers = {
        name: torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        for name, model in models.items()
    }
    losses: dict[str, list[float]] = {name: [] for name in models}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for number in range(1, steps + 1):
        print(f"Fine-tuning each on {batch.numel()} tokens, step {number} of {steps}.", flush=True)
        for name, model in in_turns(models, number):
            start = time.perf_counter()
            loss = gradients(model, batch)
            optimisers[name].step()
            model.zero_grad()
            losses[name].append(loss.item())  # which waits for a GPU
            seconds[name].append(time.perf_counter() - start)
    for name, model in models.items():
        each = statistics.median(seconds[name][1:] or seconds[name])  # the first warms up
        peak = peak_memory(functools.partial(gradients, model, batch), batch.device)
        model.zero_grad()
        print(f"\n{name}: {each * 1e3:.0f} ms a step, and {peak / 2**20:.0f} MiB at the peak")
        print("losses:", ", ".join(f"{loss:.4f}" for loss in losses[name]))


def parse_options() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available() and seamops.info()["gpu"] is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--device", default="cuda" if has_gpu else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--compile", action="store_true", help="decode compiled, on a static cache")
    parser.add_argument("--steps", type=int, default=4, help="of fine-tuning; 0 leaves it out")
    options = parser.parse_args()
    if options.steps < 0:
        parser.error(f"--steps is {options.steps}, expected 0 or more")
    if options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}, expected 1 or more")
    return options


def main() -> None:
    options = parse_options()
    print(f"Loading {options.model}.", flush=True)
    stock, tokenizer = load(options.model, getattr(torch, options.dtype), options.device)
    fast = copy.deepcopy(stock, memo={id(weight): weight for weight in stock.parameters()})
    replaced = seamops.transformers.accelerate(fast)
    print(f"seamops replaced {len(replaced)} modules, on {options.device}.")

    prompt = encode(options.prompt, tokenizer).to(options.device)
    models = {"stock": stock, "seamops": fast}
    if options.compile and options.device == "cpu":  # on a GPU, `generate` compiles by itself
        for model in models.values():
            model.forward = torch.compile(model.forward)
    # In turns, so that neither is favoured by a quieter moment. The first round warms up.
    rounds = []
    for number in range(1, _ROUNDS + 1):
        print(f"Generating with each, round {number} of {_ROUNDS}.", flush=True)
        rounds.append(
            {
                name: generate(model, prompt, options.tokens, options.compile)
                for name, model in in_turns(models, number)
            }
        )
    for name in models:
        tokens, _ = rounds[-1][name]
        each = statistics.median(results[name][1] for results in rounds[1:]) / options.tokens
        print(f"\n{name}: {1 / each:.1f} tokens a second, {each * 1e3:.2f} ms each")
        print(tokenizer.decode(tokens) if tokenizer else tokens)

    if rounds[-1]["stock"][0] == rounds[-1]["seamops"][0]:
        print(f"\nThey agree on all {options.tokens} tokens.")
    elif options.dtype == "float32":
        raise SystemExit("\nThey differ.")
    else:
        print(f"\nThey differ, as they may in {options.dtype}: seamops rounds less often.")

    if options.steps:
        vars(stock).pop("forward", None)  # the compiled one
        lesson = tokenizer(_LESSON * 60).input_ids if tokenizer else list(range(3, 2051))
        count = 8 if stock.device.type == "cuda" else 1
        print()
        fine_tune(
            stock,
            torch.tensor(lesson[: 256 * count]).view(count, -1).to(stock.device),
            options.steps,
        )


if __name__ == "__main__":
    main()
