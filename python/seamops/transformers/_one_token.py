"""Attention for one new token, with no copy of the cache.

Given a boolean mask, PyTorch converts it to an additive one in every layer. Before that,
transformers repeats K and V for each Q head: always in 5.17, and in later releases under the
compiler. Here the Q heads that share a KV head are passed as several query tokens of that head, and
the mask is converted once a step. The attention itself is still transformers' own.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.integrations import sdpa_attention

from seamops.transformers._patches import Original
from seamops.transformers._rewriting.patterns import match
from seamops.transformers._rewriting.program import STEP, Program
from seamops.transformers._step import Step
from seamops.transformers._support import is_local

_SDPA = Original(sdpa_attention, "sdpa_attention_forward")


def fuse(program: Program) -> None:
    """Wraps the attention function that the module picks, at its call `(self, q, k, v, mask)`."""
    if not program.account.fused:
        return
    for node in (node for each in program.statements for node in each.nodes):
        for call in ast.walk(node):
            match call:
                case ast.Call(ast.Name(name), [ast.Name("self"), _, _, _, _]):
                    if match(program, "REGISTRY.get_interface(ANY, OTHER)", name):
                        source = program.call(for_step, name, STEP)
                        call.func = ast.parse(source, mode="eval").body


def for_step(attend: Callable[..., Any], step: Step | None) -> Callable[..., Any]:
    if attend is not sdpa_attention.sdpa_attention_forward or not _SDPA.is_in_place():
        return attend
    return functools.partial(_attend, attend, step)


def _attend(
    attend: Callable[..., Any],
    step: Step | None,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    **options: Any,
) -> Any:
    batch, heads, tokens, width = q.shape
    kv_heads, length = k.shape[1:3]
    group = getattr(module, "num_key_value_groups", 1)
    is_shared_mask = isinstance(mask, Tensor) and mask.shape[1:] == (1, 1, length)
    if tokens != 1 or group == 1 or group * kv_heads != heads or not is_shared_mask:
        return attend(module, q, k, v, mask, **options)
    if options.get("position_bias") is not None or k.shape[0] != batch or not is_local(q):
        return attend(module, q, k, v, mask, **options)

    # Each KV head is a sequence of its own, so that the result needs no transposing.
    bias = (Step() if step is None else step).bias(mask, batch, kv_heads, q.dtype)
    k, v = (each.flatten(0, 1).unsqueeze(1) for each in (k, v))
    result, weights = attend(None, q.reshape(-1, 1, group, width), k, v, bias, **options)
    return result.reshape(batch, 1, heads, -1), weights
