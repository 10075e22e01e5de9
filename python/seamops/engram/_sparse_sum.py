"""Sums sparse gradients with no host sync, in memory proportional to their distinct ids.

Two parts are merged when they are of similar size, so that a row is copied only a logarithmic
number of times. On a GPU the number of distinct ids reaches the host late, and at no fixed time. It
is therefore used only to free padding. If it decided what is merged, the rounding would differ from
run to run.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from seamops._embedding import embedding_grad
from seamops._runtime import deferred_faults
from seamops.engram._readback import Readback

# With fewer rows, PyTorch's reductions on a GPU may add a row's elements in another order.
_LEAST_ROWS_KEPT = 1024


@dataclass
class Part:
    """Rows and ids as `embedding_grad` gives them: distinct and ascending, then padding."""

    rows: Tensor
    ids: Tensor
    count: Tensor | None  # of the distinct ids, until it is read
    bound: int  # an upper bound on that count, which does not depend on timing
    # Counts on their way, oldest first, each with the number of rows that were merged in since.
    pending: list[tuple[Readback, int]] = field(default_factory=list)

    def trim(self) -> None:
        """Leaves out what is known to be padding."""
        if self.count is not None and self.count.is_cpu:
            self.bound, self.count = int(self.count), None
        length = self.bound
        while self.pending and (count := self.pending[0][0].poll()) is not None:
            length = min(length, max(count + self.pending.pop(0)[1], _LEAST_ROWS_KEPT))
        if length < len(self.ids):
            self.rows, self.ids = self.rows[:length], self.ids[:length]

    def shrink(self) -> None:
        """Frees the padding, if it is most of the memory."""
        self.trim()
        if self.count is not None and self.count.is_cuda:
            self.pending.append((Readback(self.count), 0))
            self.count = None
        if self.rows.untyped_storage().nbytes() > 2 * self.rows.nbytes:
            self.rows, self.ids = self.rows.clone(), self.ids.clone()

    def squared_norm(self) -> Tensor:
        squares = torch.where(self.ids >= 0, torch.linalg.vector_norm(self.rows, dim=1), 0).square()
        # Always at one length, so that the sum rounds alike however much has been trimmed.
        return functional.pad(squares, (0, self.bound - len(squares))).sum()


def merged(older: Part, newer: Part, num_rows: int) -> Part:
    """An id has at most two terms here, so its sum does not depend on where they lie."""
    with deferred_faults():
        rows, ids, count = embedding_grad(
            torch.cat((older.rows, newer.rows)), torch.cat((older.ids, newer.ids)), num_rows
        )
    pending = [(readback, since + len(newer.ids)) for readback, since in older.pending]
    return Part(rows, ids, count, min(older.bound + newer.bound, num_rows), pending)


def compact(parts: list[Part], num_rows: int, *, into_one: bool = False) -> None:
    """Merges the last parts in place, until each is over twice as large as the next."""
    for part in parts:
        part.trim()
    while len(parts) > 1 and (into_one or parts[-2].bound <= 2 * parts[-1].bound):
        parts[-2:] = [merged(parts[-2], parts[-1], num_rows)]
        parts[-1].trim()
    for part in parts:
        part.shrink()
