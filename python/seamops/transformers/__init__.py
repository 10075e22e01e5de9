"""Puts seamops' operators into Hugging Face models."""

from seamops.transformers._accelerate import accelerate

__all__ = ["accelerate"]
