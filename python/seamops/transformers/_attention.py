"""Attention modules whose norm, RoPE and cache write are one call of the prologue.

A module is replaced by changing its class to a subclass, so its weights, hooks and name stay, and
it still copies and pickles.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, StaticLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

import seamops
from seamops.transformers._step import STEP_KEYWORD, Step, start_step
from seamops.transformers._support import runs

_MAX_HEAD_WIDTH = 512


class _Prologue(nn.Module):
    """Stands before a stock attention class."""

    config: Any
    head_dim: int
    layer_idx: int
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module

    def _attention_options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}

    def _norms(self) -> tuple[Any, ...]:
        return ()

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        step = kwargs.pop(STEP_KEYWORD, None) or Step()
        if self._needs_stock_path(hidden_states, position_embeddings[0]):
            return super().forward(
                hidden_states, position_embeddings, attention_mask, *args, **kwargs
            )

        # transformers has called this argument both.
        cache = args[0] if args else kwargs.pop("cache", kwargs.pop("past_key_values", None))
        q, k, v = self._prepare(hidden_states, position_embeddings, cache, step, kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, llama.eager_attention_forward
        )
        output, weights = attend(
            self,
            q,
            k,
            v,
            attention_mask,
            dropout=self.attention_dropout if self.training else 0.0,
            scaling=self.scaling,
            **self._attention_options(),
            **kwargs,
        )
        return self.o_proj(output.reshape(*hidden_states.shape[:-1], -1).contiguous()), weights

    def _needs_stock_path(self, hidden_states: Tensor, cos: Tensor) -> bool:
        if torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (hidden_states, cos, *self.parameters())
        ):
            return True
        # The fused norm would never run a hook that was put on the stock one.
        if any(norm._forward_hooks or norm._forward_pre_hooks for norm in self._norms()):
            return True
        return not runs(hidden_states)

    def _prepare(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        cache: Cache | None,
        step: Step,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Q, and all the keys and values so far, each `[batch, heads, tokens, width]`."""
        batch, length, _ = hidden_states.shape
        qkv = [
            project(hidden_states).reshape(batch * length, -1, self.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        ]
        table, positions = step.angles(*position_embeddings, batch)
        options: dict[str, Any] = {"positions": positions}
        if norms := self._norms():
            options.update(
                q_gamma=norms[0].weight, k_gamma=norms[1].weight, eps=norms[0].variance_epsilon
            )

        def head_first(tokens: Tensor) -> Tensor:
            return tokens.view(batch, length, -1, self.head_dim).transpose(1, 2)

        if layer := _writable_static_layer(cache, self.layer_idx, batch, qkv[1]):
            # The static cache is a paged one, with a block for each sequence.
            slots = step.slots(batch, length, layer.keys.shape[2], layer.cumulative_length)
            pages = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
            q, _ = seamops.qkv_norm_rope_cache(qkv, table, *pages, slots, **options)
            layer.cumulative_length.add_(length)
            return head_first(q), layer.keys, layer.values

        k = torch.empty_like(qkv[1])
        q, _ = seamops.qkv_norm_rope_cache(qkv, table, None, None, None, k_out=k, **options)
        keys, values = head_first(k), head_first(qkv[2])
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx, kwargs=kwargs)
        return head_first(q), keys, values


def _writable_static_layer(cache: Cache | None, index: int, batch: int, k: Tensor) -> Any:
    """The cache's layer, if its own `update` would do nothing but write the new tokens."""
    if cache is None or type(cache).update is not Cache.update or cache.offloading:
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) is not StaticLayer or not layer.is_initialized:
        return None
    fits = all(
        held is not None
        and held.dtype == k.dtype
        and held.shape[0] == batch
        and not held.requires_grad
        for held in (layer.keys, layer.values)
    )
    return layer if fits else None


class _NormedPrologue(_Prologue):
    def _norms(self) -> tuple[Any, ...]:
        return self.q_norm, self.k_norm


class SeamopsLlamaAttention(_Prologue, llama.LlamaAttention):  # type: ignore[misc]
    def _attention_options(self) -> dict[str, Any]:
        return {}


class _MistralPrologue(_Prologue):
    def _attention_options(self) -> dict[str, Any]:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class SeamopsMistralAttention(_MistralPrologue, mistral.MistralAttention):  # type: ignore[misc]
    pass


class SeamopsMixtralAttention(_MistralPrologue, mixtral.MixtralAttention):  # type: ignore[misc]
    pass


class SeamopsQwen2Attention(_Prologue, qwen2.Qwen2Attention):  # type: ignore[misc]
    pass


class SeamopsQwen3Attention(_NormedPrologue, qwen3.Qwen3Attention):  # type: ignore[misc]
    pass


class SeamopsQwen3MoeAttention(_NormedPrologue, qwen3_moe.Qwen3MoeAttention):  # type: ignore[misc]
    pass


ARCHITECTURES: dict[str, type[_Prologue]] = {
    "Llama": SeamopsLlamaAttention,
    "Mistral": SeamopsMistralAttention,
    "Mixtral": SeamopsMixtralAttention,
    "Qwen2": SeamopsQwen2Attention,
    "Qwen3": SeamopsQwen3Attention,
    "Qwen3-MoE": SeamopsQwen3MoeAttention,
}
# By exact type: someone else's subclass may compute anything.
_REPLACEMENTS = {fused.__bases__[-1]: fused for fused in ARCHITECTURES.values()}
_STOCK_NORMS = (qwen3.Qwen3RMSNorm, qwen3_moe.Qwen3MoeRMSNorm)
_DECODERS = (
    llama.LlamaModel,
    mistral.MistralModel,
    mixtral.MixtralModel,
    qwen2.Qwen2Model,
    qwen3.Qwen3Model,
    qwen3_moe.Qwen3MoeModel,
)


def is_known(module: nn.Module) -> bool:
    return type(module) in _REPLACEMENTS or isinstance(module, _Prologue)


def obstacle(module: Any) -> str | None:
    """Why this known module cannot be replaced, if it cannot."""
    if module.head_dim % 2 or module.head_dim > _MAX_HEAD_WIDTH:
        return f"its head width, {module.head_dim}, is odd or above {_MAX_HEAD_WIDTH}"
    if "forward" in vars(module) and "_old_forward" not in vars(module):
        return "something else has replaced its forward method"
    norms = [getattr(module, name) for name in ("q_norm", "k_norm") if hasattr(module, name)]
    if any(type(norm) not in _STOCK_NORMS or norm.weight.is_meta for norm in norms):
        return "its Q and K norms are replaced or offloaded"
    if len({norm.variance_epsilon for norm in norms}) > 1:
        return "its Q and K norms differ in epsilon"
    return None


def replace(module: Any) -> None:
    module.__class__ = _REPLACEMENTS.get(type(module), type(module))
    if "_old_forward" in vars(module):
        # A device map's hook calls the method that it saved when it was installed.
        module._old_forward = type(module).forward.__get__(module)


def share_steps(model: nn.Module) -> None:
    """Has each decoder hand its layers one Step for each forward pass."""
    for module in model.modules():
        if isinstance(module, _DECODERS) and start_step not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(start_step, with_kwargs=True)
