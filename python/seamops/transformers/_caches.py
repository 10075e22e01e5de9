"""Views transformers' caches as paged ones, so that the prologue can write into them.

That is done only where a cache's own `update` would do nothing but copy K and V.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, StaticLayer

from seamops._hooks import is_exporting
from seamops.transformers._patches import Original
from seamops.transformers._rewriting import source
from seamops.transformers._rewriting.patterns import Match
from seamops.transformers._step import Step

UPDATE = """either(
    CACHE.update(K, V, INDEX) if CACHE is not None else (K, V),
    CACHE.update(K, V, INDEX, kwargs=KWARGS) if CACHE is not None else (K, V),
)"""
_CACHE_UPDATE = Original(Cache, "update")
_STATIC_LAYER_UPDATE = Original(StaticLayer, "update")
# The second is for a layer with an indexer, whose keys it holds apart.
_STATIC_LAYERS = StaticLayer, getattr(cache_utils, "StaticCompressedLayer", StaticLayer)
_BATCHING = "transformers.generation.continuous_batching"
_ALLOCATORS = f"{_BATCHING}.cache_allocators"
# Where each known allocator keeps its layers' rows. Latent attention's have no axis for heads.
_TOKEN_VIEWS = {
    (f"{_ALLOCATORS}.full_attention", "FullAttentionCacheAllocator"): "_kv_token_views",
    (f"{_ALLOCATORS}.compressed_latents", "MLACacheAllocator"): "_latent_token_views",
}


class Pages(NamedTuple):
    destination: tuple[Tensor, Tensor, Tensor]  # the K cache, the V cache, and the slots
    finish: Callable[[], tuple[Tensor, Tensor]]  # after the write, gives what `update` would have


def source_of(update: Match) -> str:
    """Of the `CacheUpdate` in a match of `UPDATE`."""
    return f"({update['CACHE']}, {update['INDEX']}, {update.get('KWARGS')})"


def pages(
    cache: Any, index: int, keywords: dict[str, Any] | None, step: Step, k: Tensor, v: Tensor
) -> Pages | None:
    """`k` and `v` are the new tokens', as `[batch, tokens, heads, width]`."""
    if is_exporting():  # the program may later be run with a gradient
        return None
    if type(cache).update is Cache.update:
        return _static_pages(cache, index, step, k, v)
    if keywords is not None and not torch.compiler.is_compiling():
        return _batching_pages(cache, index, keywords, step, k, v)
    return None


def _fits(held: Tensor | None, new: Tensor) -> bool:
    return held is not None and held.dtype == new.dtype and not held.requires_grad


def _static_pages(cache: Any, index: int, step: Step, k: Tensor, v: Tensor) -> Pages | None:
    """A static cache is a paged one, with a block for each sequence."""
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    is_static = type(layer) in _STATIC_LAYERS and type(layer).update is StaticLayer.update
    if cache.offloading or not is_static or not layer.is_initialized:
        return None
    if not _CACHE_UPDATE.is_in_place() or not _STATIC_LAYER_UPDATE.is_in_place():
        return None
    batch, length = k.shape[:2]
    keys, values = layer.keys, layer.values
    if not _fits(keys, k) or not _fits(values, v) or keys.shape[0] != batch:
        return None

    def finish() -> tuple[Tensor, Tensor]:
        layer.cumulative_length.add_(length)
        return keys, values

    slots = step.slots(batch, length, keys.shape[2], layer.cumulative_length)
    return Pages((keys.transpose(1, 2), values.transpose(1, 2), slots), finish)


def _batching_pages(
    cache: Any, index: int, keywords: dict[str, Any], step: Step, k: Tensor, v: Tensor
) -> Pages | None:
    """The cache of `generate_batch`. Its `update` still runs, with no tokens, to do the reading."""
    allocator: Any = getattr(cache, "layer_to_allocator", {index: None})[index]
    views = _TOKEN_VIEWS.get((type(allocator).__module__, type(allocator).__qualname__))
    if views is None:
        return None
    updates = (inspect.unwrap(type(each).update) for each in (cache, allocator))
    if not all(source.home(update).startswith(_BATCHING) for update in updates):
        return None
    # With a block table, attention's kernel writes. With nothing to read, it takes K as it is.
    group, writes = allocator.index, keywords.get("write_index")
    if keywords.get("block_table") is not None or not keywords["read_index"][group].numel():
        return None
    keys, values = (
        rows if rows.dim() == 3 else rows[:, None] for rows in getattr(allocator, views)[index]
    )
    if writes is None or not _fits(keys, k) or not _fits(values, v):
        return None

    def finish() -> tuple[Tensor, Tensor]:
        keywords["write_index"] = [slots[:0] for slots in writes]
        found = cache.update(k[:, :0].transpose(1, 2), v[:, :0].transpose(1, 2), index, keywords)
        keywords["write_index"] = writes
        return found

    # They are shifted views of one pool, in which a block has a page for each layer's K and V.
    page, stride = allocator.tokens_per_page, allocator.block_physical_stride
    k_pages, v_pages = (
        rows[: len(values)].unfold(0, page, stride).movedim(-1, 1) for rows in (keys, values)
    )
    return Pages((k_pages, v_pages, step.packed_slots(writes[group], page, stride)), finish)
