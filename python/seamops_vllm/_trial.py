"""Compares a replacement with the vLLM code that it replaces, on a few tokens, before use.

That code is private. If a release changes its meaning, the part is left to vLLM, and the engine
neither stops nor gives wrong results.
"""

import torch
from torch import Tensor

from seamops_vllm._report import require

_MOST_ERROR = 0.1  # fp8 rounding is well under this, and a misread row far over
_NEGLIGIBLE = 1e-6  # all that dummy weights may give


def draw(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It leaves the engine's own generators as they are."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)


def require_agreement(actual: Tensor, expected: Tensor) -> None:
    error, size = (
        x.square().mean().sqrt() for x in (actual.float() - expected.float(), expected.float())
    )
    require(error <= _MOST_ERROR * size + _NEGLIGIBLE, "a trial did not give vLLM's own result")
