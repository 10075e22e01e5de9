"""What a family tells the benchmark, in `seamops._kit.<family>.workloads.workloads(device)`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Inputs = dict[str, Any]

# Given one set of inputs, does any set-up and returns the call to time.
Contender = Callable[[Inputs], Callable[[], Any]]


@dataclass(frozen=True)
class Target:
    share: float | None = None
    microseconds: float | None = None

    def __str__(self) -> str:
        return f"{self.share:.0%}" if self.share is not None else f"{self.microseconds} µs"


@dataclass(frozen=True)
class Workload:
    name: str
    target: Target
    make_inputs: Callable[[int], Inputs]  # from a seed
    floor_bytes: Callable[[Inputs], int]
    verify: Callable[[Inputs], None]  # raises if seamops' result is wrong
    contenders: dict[str, Contender]  # "seamops" first
    matmul_feeds: str | None = None  # at decode sizes, the input that a model's matmul would write


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the "compile" contender. Call it when binding: importing the compiler takes seconds."""
    return torch.compile(function, fullgraph=True, dynamic=False)
