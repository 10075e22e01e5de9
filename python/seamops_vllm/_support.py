"""The engines and models that the plugin is for."""

from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from seamops_vllm._report import require

_OLDEST_VLLM = (0, 36)
# In these models only attention reads K after RoPE, so the prologue need not write it out. They are
# listed by name, since the pass sees the graph in pieces and cannot tell.
_ARCHITECTURES = ("Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "LlamaForCausalLM", "Qwen2ForCausalLM")
# Only their attention's prologue is taken.
_LATENT_ARCHITECTURES = ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM")


def is_latent(model_config: Any) -> bool:
    return model_config.architectures[0] in _LATENT_ARCHITECTURES


def check_engine(config: Any, model_config: Any) -> None:
    require(vllm.__version_tuple__[:2] >= _OLDEST_VLLM, f"vLLM {vllm.__version__} is too old")
    require(current_platform.is_cuda(), "the device is not an NVIDIA GPU")
    require(model_config is config.model_config, "this is a draft model")
    names = model_config.architectures
    require(
        names and names[0] in (*_ARCHITECTURES, *_LATENT_ARCHITECTURES),
        f"the model is {' or '.join(names)}",
    )
    require(config.lora_config is None, "LoRA is on")
    is_stock = config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE
    require(not is_stock, "plain torch.compile would trace the plugin's hooks")
    require(not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set")

    import seamops

    # Raises, with the cause, if this build has no kernels for the card.
    seamops.rms_norm(torch.ones(1, 8, device=config.device_config.device))


def check_for_prologues(config: Any) -> None:
    parallel = config.parallel_config
    ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    require(ranks == 1, "context parallelism is on")
    require(config.speculative_config is None, "speculative decoding is on")
