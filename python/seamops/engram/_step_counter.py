"""Counts a table's optimiser steps.

Once a step is captured in a CUDA graph the count is kept on the GPU, since a replay runs no Python.
"""

import torch
from torch import Tensor


class StepCounter:
    def __init__(self, device: torch.device) -> None:
        # Made now, since a capture would set it to zero in each replay.
        with torch.inference_mode(False):
            self.since_capture = torch.zeros((), dtype=torch.int64, device=device)
        self.at_capture: int | None = None

    def next_step(self, steps_on_host: int, *, is_capturing: bool) -> tuple[int, Tensor | None]:
        """The next step's number: an integer, and perhaps a tensor to add to it."""
        if self.at_capture is None and not is_capturing:
            return steps_on_host + 1, None
        if self.at_capture is None:
            self.at_capture = steps_on_host
        return self.at_capture + 1, self.since_capture

    def count(self, steps_on_host: int) -> int:
        """Counts a step, and returns what the host then knows of."""
        if self.at_capture is None:
            return steps_on_host + 1
        self.since_capture.add_(1)
        return steps_on_host

    def read(self, steps_on_host: int) -> int:
        """After a capture it syncs with the host."""
        if self.at_capture is None:
            return steps_on_host
        return self.at_capture + int(self.since_capture)

    def set(self, steps: int) -> None:
        if self.at_capture is not None:
            self.since_capture.fill_(steps - self.at_capture)
