"""The paged cache of latent attention, and its layouts in engines' buffers."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._quantization import Quantization

Layout = Literal["plain", "fp8-656", "fp8-584", "fp8-528", "fp4-288"]
# The members of an `MlaCache`.
Views = tuple[Tensor, Tensor | None, Tensor | None, Quantization | None]

_E4M3, _E8M0, _FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


@dataclass(frozen=True, eq=False)
class MlaCache:
    """Where `mla_norm_rope_cache` writes: views of `[blocks, block_size, width]`, with any strides.

    Args:
        latent: C wide, or C + R with no `rope`. It is in a float dtype, or holds codes.
        rope: R wide. It is quantised with the latent if its dtype has one byte.
        scales: a token's computed scales. If their number is rounded up to 4, the rest are zeroed.
        quantization: how the codes and scales are made.
    """

    latent: Tensor
    rope: Tensor | None
    _: KW_ONLY
    scales: Tensor | None = None
    quantization: Quantization | None = None

    @staticmethod
    def view(buffer: Tensor, layout: Layout, *, scale: Tensor | None = None) -> "MlaCache":
        """Cuts an engine's buffer into its parts. It is `[blocks, block_size, a token's size]`.

        Args:
            layout: docs/mla.md has their bytes. All but "plain" take a buffer of uint8.
            scale: one fp32 element: the scale of a "plain" buffer in fp8 or int8, or the second
                level of "fp4-288".
        """
        latent, rope, scales, quantization = _views(buffer, layout, scale)
        cache = _BufferView(latent, rope, scales=scales, quantization=quantization)
        cache.source.extend((buffer, layout, scale))
        return cache


MlaCache.__module__ = "seamops"


@dataclass(frozen=True, eq=False, kw_only=True)
class _BufferView(MlaCache):
    """What `MlaCache.view` returns. It keeps that call's arguments, to make its views again.

    Neither a compiler nor `torch.save` takes views of one buffer in several dtypes, so both are
    given the buffer itself.
    """

    # The arguments of `view`. It is empty after `dataclasses.replace`, which may change any member.
    source: list[Any] = field(default_factory=list, init=False, repr=False)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return (_view_of, tuple(self.source)) if self.source else super().__reduce__()


def _view_of(buffer: Tensor, layout: Layout, scale: Tensor | None) -> MlaCache:
    return MlaCache.view(buffer, layout, scale=scale)


def views_of(cache: MlaCache) -> Views:
    if isinstance(cache, _BufferView) and cache.source and torch.compiler.is_compiling():
        return _views(*cache.source)
    if not isinstance(cache, MlaCache):
        raise RuntimeError(
            f"mla_norm_rope_cache: cache is a {type(cache).__name__}, expected a seamops.MlaCache"
        )
    return cache.latent, cache.rope, cache.scales, cache.quantization


def _plain(buffer: Tensor, scale: Tensor | None) -> Views:
    if buffer.dtype in (torch.uint8, _FP4):
        raise _refusal(
            f"a 'plain' buffer has dtype {buffer.dtype}, expected a view of it as the fp8 type "
            "that it holds"
        )
    if (buffer.itemsize == 1) != (scale is not None):
        problem = "missing, expected one fp32 element" if scale is None else "given, expected None"
        raise _refusal(f"scale is {problem} for a 'plain' buffer of {buffer.dtype}")
    return buffer, None, None, None if scale is None else Quantization(buffer.dtype, scale=scale)


def _fp8_656(tokens: Tensor, _scale: Any) -> Views:
    rule = Quantization(_E4M3, block=128, power_of_two=True, min_scale=1e-4)
    codes, scales, rope = tokens[..., :512], tokens[..., 512:528], tokens[..., 528:]
    return codes.view(_E4M3), rope.view(torch.bfloat16), scales.view(torch.float32), rule


def _mxfp8(block: int) -> Quantization:
    """These layouts put their floor of 1e-4 on a block's largest magnitude, not on its scale."""
    return Quantization(_E4M3, block=block, scale_dtype=_E8M0, min_scale=1e-4 / 448)


def _fp8_584(tokens: Tensor, _scale: Any) -> Views:
    """A page has all its tokens' data, and then all their scales."""
    blocks, rows, size = tokens.shape
    if rows > 1 and tokens.stride(1) != size:
        raise _refusal(f"buffer has strides {tokens.stride()}, expected pages with no gaps inside")
    pages = tokens.view(blocks, rows * size)
    data = pages[:, : rows * 576].view(blocks, rows, 576)
    scales = pages[:, rows * 576 :].view(blocks, rows, 8).view(_E8M0)
    return data[..., :448].view(_E4M3), data[..., 448:].view(torch.bfloat16), scales, _mxfp8(64)


def _fp8_528(tokens: Tensor, _scale: Any) -> Views:
    return tokens[..., :512].view(_E4M3), None, tokens[..., 512:].view(_E8M0), _mxfp8(32)


def _fp4_288(tokens: Tensor, scale: Tensor | None) -> Views:
    rule = Quantization(_FP4, block=16, scale_dtype=_E4M3, scale=scale, min_scale=2.0**-9)
    return tokens[..., :256].view(_FP4), None, tokens[..., 256:].view(_E4M3), rule


# For each layout: a token's size in bytes, and the function that cuts a buffer into views.
_PACKED: dict[str, tuple[int, Callable[[Tensor, Tensor | None], Views]]] = {
    "fp8-656": (656, _fp8_656),
    "fp8-584": (584, _fp8_584),
    "fp8-528": (528, _fp8_528),
    "fp4-288": (288, _fp4_288),
}


def _views(buffer: Tensor, layout: str, scale: Tensor | None) -> Views:
    if not isinstance(buffer, Tensor) or buffer.dim() != 3:
        found = list(buffer.shape) if isinstance(buffer, Tensor) else type(buffer).__name__
        raise _refusal(f"buffer is {found}, expected [blocks, block_size, a token's size]")
    if scale is not None and not isinstance(scale, Tensor):
        raise _refusal(f"scale is a {type(scale).__name__}, expected a tensor of one fp32 element")
    if layout == "plain":
        return _plain(buffer, scale)
    if layout not in _PACKED:
        raise _refusal(f"layout is {layout!r}, expected one of {('plain', *_PACKED)}")
    size, cut = _PACKED[layout]
    if buffer.dtype not in (torch.uint8, _E4M3) or (buffer.shape[2], buffer.stride(2)) != (size, 1):
        raise _refusal(
            f"buffer is {buffer.dtype} {list(buffer.shape)} with strides {buffer.stride()}, "
            f"expected {size} adjacent bytes for each token of {layout!r}"
        )
    # A compiler cannot ask for the offset, and leaves this to PyTorch's own check.
    offset = 0 if torch.compiler.is_compiling() else int(buffer.storage_offset())
    if offset % 4 or buffer.stride(0) % 4 or buffer.stride(1) % 4:
        raise _refusal(
            f"buffer starts at {offset} with strides {buffer.stride()}, "
            "expected its rows to be aligned to 4 bytes"
        )
    if scale is not None and layout != "fp4-288":
        raise _refusal(f"scale is given, expected None, since {layout!r} computes its scales")
    return cut(buffer, scale)


def _refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"MlaCache.view: {problem}")
