"""Seeded batches of sequences of random lengths."""

from dataclasses import dataclass
from typing import Any

import torch

from seamops._kit.jagged import reference


@dataclass(frozen=True)
class Case:
    batch: int
    max_lengths: tuple[int, ...]
    width: int
    skew: int = 1  # a length is floor(L * u ** skew), for uniform u
    op: str | None = None
    dtype: torch.dtype = torch.bfloat16

    def arguments(
        self, to_dense: bool, device: torch.device | str, seed: int = 0
    ) -> dict[str, Any]:
        """The seed changes the values. The lengths stay, so that every set moves the same bytes."""
        generator = torch.Generator().manual_seed(0)
        offsets, rows = [], self.batch
        for most in self.max_lengths:
            lengths = (most * torch.rand(rows, generator=generator) ** self.skew).long()
            offsets.append(reference.lengths_to_offsets(lengths).to(device))
            rows = int(lengths.sum())

        generator = torch.Generator(device).manual_seed(seed)

        def draw(dense: bool) -> torch.Tensor:
            shape = (self.batch, *self.max_lengths) if dense else (rows,)
            return torch.empty(*shape, self.width, dtype=self.dtype, device=device).uniform_(
                -1, 1, generator=generator
            )

        if to_dense:
            args = {"values": draw(False), "offsets": offsets, "max_lengths": self.max_lengths}
        else:
            args = {"dense": draw(True), "offsets": offsets, "total_length": rows}
        return args | ({"op": self.op, "other": draw(to_dense)} if self.op else {})
