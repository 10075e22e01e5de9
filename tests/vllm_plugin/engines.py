"""Starts vLLM in processes of its own, since it changes PyTorch for the rest of a process."""

import importlib.util
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from seamops_vllm.bench.engine import OFFLINE, OPEN_MATMULS
from vllm_plugin import engine

needs_vllm = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="needs vLLM: scripts/check_vllm.sh installs it"
)
DRIVER_STUB = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/stubs/libcuda.so")
LONGEST_RUN = 1200  # seconds
FP8_CACHE = {"kv_cache_dtype": "fp8"}
TWO_RANKS = {
    "tensor_parallel_size": 2,
    "distributed_executor_backend": "mp",
    # FlashInfer would join each norm to the all-reduce before it.
    "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
}
# DeepSeek-V3's latent, with no experts, and with heads that any build of FlashAttention takes.
LATENT = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


@dataclass
class Job:
    options: dict
    """For `vllm.LLM`."""
    rounds: list
    """Lists of requests, each of which is served before the next. See `engine.generate`."""
    on_cpu: bool
    prepare: Callable | None = None
    """Runs before the engine starts."""


@dataclass
class Run:
    log: str
    logprobs: list
    """For each request and step, those of the likeliest tokens."""
    cached_tokens: int
    decode_kernels: int | None

    @property
    def lines(self):
        return re.findall(r"seamops fused: .*", self.log)

    @property
    def fused(self):
        ran = self.lines[0].partition("Left")[0]
        return {name: int(count) for name, count in re.findall(r"(\w+) x(\d+)", ran)}

    def errors(self, expected):
        """Each step's RMS error."""
        errors = []
        for steps, rows in zip(self.logprobs, expected, strict=True):
            for step, row in zip(steps, rows, strict=True):
                errors.append((torch.tensor([*step.values()]) - row[[*step]]).square().mean())
        return torch.stack(errors).sqrt()


def rounds(vocabulary, prefix, first, second):
    """Prompts share a `prefix`. A round has each request's further tokens, and its steps."""
    generator = torch.Generator().manual_seed(0)

    def draw(count):
        return torch.randint(vocabulary, (count,), generator=generator).tolist()

    shared = draw(prefix)
    return [
        [(shared + draw(more), draw(steps)) for more, steps in each] for each in (first, second)
    ]


@torch.no_grad()
def expected_logprobs(reference, job):
    expected = []
    for prompt, rest in (request for requests in job.rounds for request in requests):
        logits = reference(torch.tensor([prompt + rest[:-1]], device=reference.device)).logits
        expected.append(logits[0, -len(rest) :].log_softmax(-1).cpu())
    return expected


def start(job, folder, with_plugin):
    """Returns a function that waits for the `Run`. Engines with one folder share their caches."""
    files = Path(tempfile.mkdtemp(dir=folder))
    environment = (
        OFFLINE
        | OPEN_MATMULS
        | {"SEAMOPS_VLLM": str(int(with_plugin)), "VLLM_CACHE_ROOT": str(folder / "cache")}
    )
    context = multiprocessing.get_context("forkserver" if job.on_cpu else "spawn")
    process = context.Process(target=engine.main, args=(job, environment, files))
    process.start()

    def wait():
        process.join(LONGEST_RUN)
        process.kill()
        log = (files / "log").read_text()
        assert (files / "result").exists(), log[-4000:]
        return Run(log, **torch.load(files / "result"))

    return wait


def run(job, folder, with_plugin):
    return start(job, folder, with_plugin)()


def stock_and_ours(job, folder):
    waits = [start(job, folder, with_plugin) for with_plugin in (False, True)]
    return [wait() for wait in waits]


def seams_of(model):
    """How often each seam should run in one step."""
    layers, is_moe = model.sizes["num_hidden_layers"], "num_experts" in model.sizes
    seams = {"prologue": layers}
    if is_moe:
        seams |= {"moe_gate": layers, "moe_experts": layers}
    if model.fp8:
        seams |= {"norm_quantize": 1, "add_norm_quantize": layers - 1, "quantize": layers}
    if model.fp8 and not is_moe:
        seams |= {"add_norm_quantize": 2 * layers - 1, "swiglu_quantize": layers}
    return {name: count for name, count in seams.items() if count}


def assert_all_is_fused(run, model, job):
    assert len(run.lines) == job.options.get("tensor_parallel_size", 1)
    assert all(line.endswith("Left to vLLM: nothing.") for line in run.lines), run.lines
    assert run.fused == seams_of(model)


def assert_as_close(ours, stock, expected, rerouted=0.0):
    """A token that rounding sends to another expert may be off by `rerouted`."""
    ours, stock = ours.errors(expected), stock.errors(expected)
    for summary in (torch.median, torch.max):
        print(f"{summary.__name__}: stock {summary(stock):.4f}, seamops {summary(ours):.4f}")
    assert stock.median() < 0.2, "the reference is of another model"
    assert ours.median() <= 1.15 * stock.median()
    assert ours.max() <= max(2 * stock.max(), rerouted)
