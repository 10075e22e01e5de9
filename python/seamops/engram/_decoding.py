"""What a layer keeps of each request between steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seamops._causal_conv import move_state
from seamops._embedding import embedding_fetch
from seamops._runtime import deferred_faults

Indices = Tensor | Sequence[int]

# `take_back` shifts the kept tokens, and puts this where the older ones are no longer known.
_FORGOTTEN = -(2**62)


@dataclass
class DecodeState:
    """Has a slot for each request. Index both tensors alike to reorder them."""

    tokens: Tensor
    """`[slots, N - 1 + speculative]`: the last tokens."""
    conv: Tensor
    """`[slots, reach + speculative, hc_mult, hidden_size]`: the convolution's last inputs."""
    speculative: int = 0
    """How many tokens `take_back` can go back."""

    def reset(self, slots: Indices) -> None:
        """Makes these slots ready for new requests. A negative one is passed over."""
        slots = self._indices("slots", slots).reshape(-1)
        tokens = self.tokens.new_full((len(slots), self.tokens.shape[1]), -1)
        rows = self._conv_rows()
        self._replace(tokens, rows.new_zeros(()).expand(len(slots), *rows.shape[1:]), slots)

    def take_back(self, counts: Indices | int, slots: Indices | None = None) -> None:
        """Undoes the last `counts` tokens of each slot, or of `slots`, as if they had never come.

        It syncs with the host to check them. In a CUDA graph the check is a device assertion.
        """
        device, (pool, length) = self.tokens.device, self.tokens.shape
        slots = self._indices(
            "slots", torch.arange(pool, device=device) if slots is None else slots
        )
        slots, counts = slots.reshape(-1), self._indices("counts", counts)
        if counts.shape not in ((), slots.shape):
            raise RuntimeError(
                f"DecodeState: counts has shape {list(counts.shape)}, expected {list(slots.shape)}"
            )
        counts = torch.where(slots < 0, 0, counts)[:, None]
        held, places = self._tokens_of(slots), torch.arange(length, device=device)
        tokens = held.gather(1, (places - counts).clamp(0, length - 1))
        tokens = torch.where(places < counts, _FORGOTTEN, tokens)
        _expect(
            (counts >= 0).all()
            & ((tokens == _FORGOTTEN).sum(1) <= self.speculative).all()
            & ((places < length - counts) | (held >= 0)).all(),
            f"DecodeState: cannot take back that many tokens; expected 0 to {self.speculative} "
            "behind the furthest point, as new_state's `speculative` says, all of them after the "
            "sequence's start and its last negative token",
        )
        rows = self._conv_rows()
        sources = torch.arange(rows.shape[1], device=device) - counts
        is_kept = (sources >= 0) & (slots[:, None] >= 0) & (slots[:, None] < pool)
        ids = torch.where(is_kept, slots[:, None] * rows.shape[1] + sources, -1)
        self._replace(tokens, embedding_fetch(rows.flatten(0, 1), ids), slots)

    def _indices(self, name: str, given: Indices | int) -> Tensor:
        indices = torch.as_tensor(given, device=self.tokens.device)
        if indices.numel() == 0:
            return indices.long()
        if indices.dtype not in (torch.int32, torch.int64):
            raise RuntimeError(
                f"DecodeState: {name} has dtype {indices.dtype}, expected int32 or int64"
            )
        return indices

    def _conv_rows(self) -> Tensor:
        """`conv` with its branches flattened. It must be a view, since it is written in place."""
        slots, length, branches, width = self.conv.shape
        return self.conv.view(slots, length, branches * width)

    def _tokens_of(self, slots: Tensor | None) -> Tensor:
        """These slots' last tokens. A slot past the end is left for `move_state` to report."""
        if slots is None:
            return self.tokens
        held = self.tokens.index_select(0, slots.clamp(0, len(self.tokens) - 1))
        return torch.where(slots[:, None] < 0, -1, held)

    def _push_tokens(self, tokens: Tensor, offsets: Tensor | None, slots: Tensor | None) -> None:
        move_state(self.tokens.unsqueeze(-1), tokens.unsqueeze(-1), offsets, slots, None)

    def _replace(self, tokens: Tensor, rows: Tensor, slots: Tensor) -> None:
        """Overwrites these slots, by appending sequences that are as long as the state."""
        self._push_tokens(tokens, None, slots)
        with deferred_faults():  # so that both parts move, or neither
            move_state(self._conv_rows(), rows, None, slots, None)


def _expect(holds: Tensor, problem: str) -> None:
    if holds.is_cuda and torch.cuda.is_current_stream_capturing():
        torch._assert_async(holds, problem)
    elif not holds:
        raise RuntimeError(problem)
