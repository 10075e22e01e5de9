"""Measures workloads."""

import functools
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from seamops._kit import operators
from seamops._kit.bench import timing
from seamops._kit.bench.workload import Inputs, Target, Workload

_MATMUL_DEPTH = 1024


@dataclass
class Row:
    name: str
    target: Target
    floor_bytes: int
    floor_us: float
    us: dict[str, float] = field(default_factory=dict)
    us_behind_matmul: dict[str, float] = field(default_factory=dict)
    host_us: float | None = None
    host_us_of_add: float | None = None
    remarks: str | None = None
    failures: dict[str, str] = field(default_factory=dict)
    spread_us: dict[str, float] = field(default_factory=dict)

    def share(self, contender: str = "seamops") -> float:
        return self.floor_us / self.us[contender]


def workloads_of(family: str, device: torch.device) -> list[Workload]:
    return [row for each in operators.of_family(family) for row in each.workloads(device)]


@torch.no_grad()
def measure(
    workload: Workload,
    device: torch.device,
    copy_rate: float,
    skip: Collection[str],
    profile: str | None = None,
) -> Row:
    first = workload.make_inputs(0)
    workload.verify(first)
    floor_bytes = workload.floor_bytes(first)
    sets = [first, *map(workload.make_inputs, range(1, timing.sets_for(floor_bytes)))]
    copy_rate = workload.link_rate() if workload.link_rate else copy_rate
    row = Row(workload.name, workload.target, floor_bytes, floor_bytes / copy_rate)

    if "compile" not in skip:
        torch.compiler.reset()
    for name, bind in workload.contenders.items():
        if name in skip:
            continue
        try:
            calls = [bind(inputs) for inputs in sets]
            times = timing.sample_calls(calls, device, in_graph=name not in workload.syncing)
        except Exception as error:
            if name == "seamops":
                raise
            row.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        row.us[name], row.spread_us[name] = statistics.median(times), timing.spread_of(times)
        if profile and name == "seamops":
            timing.save_profile(calls[0], device, profile)
        if workload.matmul_feeds is not None and device.type == "cuda":
            row.us_behind_matmul[name] = _behind_matmul(calls, sets, workload.matmul_feeds, device)
            if name == "seamops":
                add = functools.partial(torch.add, first[workload.matmul_feeds], 1)
                row.host_us, row.host_us_of_add = timing.host_times([calls[0], add], device)
    if workload.remarks is not None:
        row.remarks = workload.remarks(first, row.us["seamops"])
    return row


def _behind_matmul(
    calls: Sequence[timing.Call], sets: Sequence[Inputs], fed: str, device: torch.device
) -> float:
    """What each call adds to a matmul that writes its input."""
    like = sets[0][fed]
    x = torch.randn(len(like), _MATMUL_DEPTH, dtype=like.dtype, device=device)
    weight = torch.randn(like.shape[1], _MATMUL_DEPTH, dtype=like.dtype, device=device) / 32
    matmuls = [functools.partial(torch.mm, x, weight.T, out=inputs[fed]) for inputs in sets]

    def in_turn(matmul: timing.Call, call: timing.Call) -> Callable[[], object]:
        return lambda: (matmul(), call())

    both = [in_turn(matmul, call) for matmul, call in zip(matmuls, calls, strict=True)]
    return timing.time_calls(both, device) - timing.time_calls(matmuls, device)
