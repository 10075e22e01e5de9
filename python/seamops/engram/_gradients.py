"""A table's sparse gradient, which it keeps in place of a parameter's `.grad`."""

import functools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from seamops.engram._captured import CapturedGradients
from seamops.engram._fetch import Gradient
from seamops.engram._sparse_sum import Part, compact, merged

# A program may well make its optimiser after a first pass or two.
_PASSES_BEFORE_WARNING = 3
_MOST_BYTES_WITHOUT_OPTIMIZER = 2**24


class Gradients:
    """The rows and ids of all backward passes since `clear`, as a sequence of partial sums.

    Each use of them is ordered after the last one, on whichever streams they are.
    """

    def __init__(self, num_rows: int, device: torch.device) -> None:
        self.has_optimizer = False
        self.is_stepped = False  # whether a step has used all that is held
        self._was_dropped_by_parent = self._was_spared = self._has_warned_of_sparing = False
        self._stream: torch.cuda.Stream | None = None
        self._num_rows = num_rows
        self._parts: list[Part] = []
        self._is_none = True  # as a parameter's `.grad` would be
        self._pass, self._pass_accumulates, self._passes = -1, False, 0
        self._place_on(device)

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._parts[index].rows, self._parts[index].ids

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((part.rows, part.ids) for part in self._parts)

    def add(self, gradient: Gradient) -> None:
        """Takes one lookup's gradient, inside a backward pass."""
        if self._was_spared:
            self._settle_spared()
        if (this_pass := torch._C._current_graph_task_id()) != self._pass:
            self._pass, self._pass_accumulates = this_pass, not self._is_none
            self._passes += 1
            if self._passes == _PASSES_BEFORE_WARNING and not self.has_optimizer:
                _warn_of_no_optimizer()
        self._is_none = self._was_dropped_by_parent = False
        part = Part(*gradient, bound=min(len(gradient[1]), self._num_rows))
        if self.captured is not None and torch.cuda.is_current_stream_capturing():
            self.captured.add(part, accumulates=self._pass_accumulates)
            return
        self.join()
        if not self.has_optimizer and self._passes > _PASSES_BEFORE_WARNING:
            self._drop_if_large()
        self._parts.append(part)
        self.is_stepped = False
        if len(self._parts) > 1:
            compact(self._parts, self._num_rows)

    def restore(self, saved: list[tuple[Tensor, Tensor]]) -> None:
        """From what iterating gave."""
        self._parts = [
            Part(rows.to(self._device), ids.to(self._device), None, min(len(ids), self._num_rows))
            for rows, ids in saved
        ]
        self._is_none = not saved
        self._stream = None
        self.join()

    def move(self, device: torch.device) -> None:
        self.join()
        held = [] if device.type == "meta" else list(self)
        self._place_on(device)
        self.restore(held)

    def clear(self, set_to_none: bool) -> None:
        self._clear_uncaptured(set_to_none)
        if self.captured is not None:
            self.captured.clear()

    def clear_for_parent(self, set_to_none: bool) -> None:
        """For a parent module's `zero_grad`.

        It keeps, or "spares", a gradient that the table's optimiser has yet to use, since a
        training loop may step its tables after that call.
        """
        if not self.has_optimizer:
            had_gradient = bool(self._parts)
            self.clear(set_to_none)
            self._was_dropped_by_parent = had_gradient
        elif self._parts and not self.is_stepped:
            self._was_spared = True
        else:  # a step clears the replays that it uses, so any others are still to be used
            self._clear_uncaptured(set_to_none)

    def summed(self) -> Part | None:
        """The whole gradient, if there is one."""
        if self._parts:
            if self.captured is not None and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "EngramTable: its gradient is from a backward pass outside this CUDA graph, "
                    "so every replay would use the same one; call zero_grad() before the capture"
                )
            self.join()
            if len(self._parts) > 1:
                compact(self._parts, self._num_rows, into_one=True)
        parts = self._parts + (self.captured.parts() if self.captured else [])
        merge = functools.partial(merged, num_rows=self._num_rows)
        return functools.reduce(merge, parts) if parts else None

    def scale(self, factor: Tensor) -> None:
        for part in self._parts + (self.captured.buffers if self.captured else []):
            part.rows.mul_(factor.to(self._device))

    def expect_whole(self) -> None:
        """Before a step: refuses, or warns, if the gradient is not what the program computed."""
        if self.captured is not None:
            self.captured.expect_whole(bool(self._parts))
        if self._was_dropped_by_parent:
            warnings.warn(
                "EngramTable: a parent module's zero_grad() dropped its gradient before this "
                "step, while it had no optimiser. Make the optimiser before the backward pass",
                stacklevel=2,
            )

    def mark_stepped(self) -> None:
        self.is_stepped, self._was_dropped_by_parent = True, False
        if self.captured is not None and self.captured.buffers:
            self.captured.clear()  # or another graph's next step would use these again

    def join(self) -> None:
        """Orders the current stream after the last use."""
        if self.captured is None:
            return
        stream = torch.cuda.current_stream(self._device)
        if self._parts and self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for part in self._parts:
                for tensor in (part.rows, part.ids, part.count):
                    if tensor is not None:
                        tensor.record_stream(stream)
        self._stream = stream

    def _place_on(self, device: torch.device) -> None:
        self._device = device
        self._stream = None
        self.captured = CapturedGradients(device) if device.type == "cuda" else None

    def _clear_uncaptured(self, set_to_none: bool) -> None:
        self._parts = []
        self._is_none = self._is_none or set_to_none
        self._was_dropped_by_parent = self._was_spared = False

    def _settle_spared(self) -> None:
        """Before adding to a gradient that a parent's `zero_grad` left for its step."""
        self._was_spared = False
        if self.is_stepped:
            self._clear_uncaptured(set_to_none=True)
        elif not self._has_warned_of_sparing:
            self._has_warned_of_sparing = True
            warnings.warn(
                "EngramTable: a parent module's zero_grad() keeps a gradient that has not been "
                "stepped, so this backward pass adds to the earlier ones. To discard a batch, "
                "call zero_grad() of the table or of its optimiser",
                stacklevel=2,
            )

    def _drop_if_large(self) -> None:
        if sum(part.rows.nbytes for part in self._parts) > _MOST_BYTES_WITHOUT_OPTIMIZER:
            self._parts = []


def _warn_of_no_optimizer() -> None:
    warnings.warn(
        f"EngramTable: it has had {_PASSES_BEFORE_WARNING} backward passes and has no optimiser, "
        "so it is not being trained: model.parameters() leaves tables out. Give it to one of "
        "seamops.optim, or freeze it with table.requires_grad_(False). Until then its gradient "
        f"is dropped whenever it passes {_MOST_BYTES_WITHOUT_OPTIMIZER >> 20} MiB",
        stacklevel=2,
    )
