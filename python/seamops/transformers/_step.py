"""What the layers of one forward pass share, so that only the first has to make it."""

from typing import Any

import torch
from torch import Tensor, nn

STEP_KEYWORD = "seamops_step"


class Step:
    def __init__(self) -> None:
        self._cos: Tensor | None = None
        self._angles: tuple[Tensor, Tensor] | None = None
        self._cache_length = 0
        self._first_slots: Tensor | None = None

    def angles(self, cos: Tensor, sin: Tensor, batch: int) -> tuple[Tensor, Tensor]:
        """The model's own cosines and sines as a table, and each token's row in it."""
        if self._angles is None or self._cos is not cos:
            sequences, length, width = cos.shape
            # The model repeats each half, and gives one sequence where all are alike.
            table = torch.cat((cos[..., : width // 2], sin[..., : width // 2]), dim=-1)
            rows = torch.arange(sequences * length, device=cos.device).view(sequences, length)
            self._cos = cos
            self._angles = table.view(-1, width), rows.expand(batch, length).reshape(-1)
        return self._angles

    def slots(self, batch: int, length: int, cache_length: int, filled: Tensor) -> Tensor:
        """Where the new tokens go in a static cache that holds `filled` of each sequence.

        If the cache is full, the last sequence's slots are past its end, and so a fault.
        """
        device = filled.device
        first = self._first_slots
        if first is None or self._cache_length != cache_length or first.device != device:
            starts = torch.arange(batch, device=device) * cache_length
            first = (starts[:, None] + torch.arange(length, device=device)).view(-1)
            self._first_slots, self._cache_length = first, cache_length
        return first + filled


def start_step(
    _decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook. A decoder passes keywords that it does not know down to attention."""
    return args, {**kwargs, STEP_KEYWORD: Step()}
