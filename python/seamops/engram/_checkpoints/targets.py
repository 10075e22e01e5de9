"""The live tensors that a load overwrites. All are checked before any is written."""

from typing import Any

import torch
from torch import Tensor

from seamops.engram._checkpoints.tensors import StoredTensor, local_parts


class Targets:
    def __init__(self) -> None:
        self._pairs: list[tuple[StoredTensor, Tensor]] = []
        self._addresses: set[int] = set()

    def add(self, name: str, saved: Any, target: Tensor) -> None:
        expect_match(name, saved, target)
        if not isinstance(saved, StoredTensor):
            raise RuntimeError(f"load_checkpoint: {name} is not saved as a dense tensor")
        if problem := _why_not_writable(target):
            raise RuntimeError(f"load_checkpoint: {name} {problem}")
        self._pairs.append((saved, target))
        self._addresses |= _addresses(target)

    def can_take(self, saved: Any, target: Tensor) -> bool:
        """Whether filling `target` gives what reading `saved` into new memory would."""
        return (
            isinstance(saved, StoredTensor)
            and (list(saved.shape), saved.dtype) == (list(target.shape), target.dtype)
            and not _why_not_writable(target)
            and not self._addresses & _addresses(target)
        )

    def check(self) -> None:
        for saved, target in self._pairs:
            saved.check(target)

    def fill(self) -> None:
        for saved, target in self._pairs:
            saved.fill(target)


def expect_match(name: str, saved: Any, own: Tensor) -> None:
    if not isinstance(saved, StoredTensor | Tensor):
        raise RuntimeError(f"load_checkpoint: {name} is not saved as a tensor")
    if list(saved.shape) != list(own.shape):
        raise RuntimeError(
            f"load_checkpoint: {name} has shape {list(saved.shape)}, expected {list(own.shape)}"
        )
    # One byte is a code, which means nothing without its scale.
    if saved.dtype != own.dtype and 1 in (saved.dtype.itemsize, own.dtype.itemsize):
        raise RuntimeError(f"load_checkpoint: {name} has dtype {saved.dtype}, expected {own.dtype}")


def _addresses(tensor: Tensor) -> set[int]:
    return {data.untyped_storage().data_ptr() for _, data in local_parts(tensor)}


def _why_not_writable(tensor: Tensor) -> str | None:
    for _, data in local_parts(tensor):
        if data.is_meta:
            return "is on the meta device; give the model memory first, with to_empty"
        if data.is_inference() and not torch.is_inference_mode_enabled():
            return "was made under torch.inference_mode, so can be loaded only under it"
        if any(size > 1 and not step for size, step in zip(data.shape, data.stride(), strict=True)):
            return "is expanded, so its elements share memory"
    return None
