"""Fast, checked operators for the seams between a model's matrix multiplies."""

import importlib
from types import ModuleType

from seamops._attention import qkv_norm_rope_cache
from seamops._runtime import check_faults, info, synchronize

__all__ = ["check_faults", "info", "qkv_norm_rope_cache", "synchronize"]

_INTEGRATIONS = ("transformers",)


def __getattr__(name: str) -> ModuleType:
    # On first use, since each needs a package that seamops does not require.
    if name in _INTEGRATIONS:
        return importlib.import_module(f"seamops.{name}")
    raise AttributeError(f"module 'seamops' has no attribute {name!r}")
