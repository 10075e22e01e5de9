"""A row of the benchmark, as an operator's description lists it."""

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
    """A share of the floor, a time, or one peer's time. With none, it is to be the fastest."""

    share: float | None = None
    microseconds: float | None = None
    peer: str | None = None

    def on(self, device: torch.device, cpu_share: float = 0.7) -> "Target":
        """The target for `device`.

        On a CPU a share becomes `cpu_share`, and any other target is just to be the fastest.
        """
        if device.type == "cuda":
            return self
        return Target(share=cpu_share if self.share is not None else None)


@dataclass(frozen=True)
class Workload:
    name: str
    target: Target
    make_inputs: Callable[[int], Inputs]  # from a seed
    floor_bytes: Callable[[Inputs], int]
    verify: Callable[[Inputs], None]  # raises if seamops' result is wrong
    contenders: dict[str, Contender]  # "seamops" first
    matmul_feeds: str | None = None  # at decode sizes, the input that a model's matmul would write
    syncing: tuple[str, ...] = ()  # contenders that sync with the host, so fit in no graph
    link_rate: Callable[[], float] | None = None  # for the floor, if the bytes cross a slower link
    remarks: Callable[[Inputs, float], str] | None = None  # given seamops' time


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the "compile" contender. Call it when binding: importing the compiler takes seconds."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def calling(function: Callable[..., Any]) -> Contender:
    """The contender that passes its inputs as keywords."""
    return lambda inputs: functools.partial(function, **inputs)


def beside_pytorch(ours: Callable[..., Any], plain: Callable[..., Any]) -> dict[str, Contender]:
    return {
        "seamops": calling(ours),
        "eager": calling(plain),
        "compile": lambda inputs: functools.partial(compiled(plain), **inputs),
    }
