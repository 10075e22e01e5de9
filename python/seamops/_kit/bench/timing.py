"""Times calls by the method in docs/performance.md. All times are in microseconds."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], Any]

_ROTATING_BYTES = 256_000_000
_MOST_SETS = 48
_LEAST_LAUNCHES = 16
_GPU_BUDGET = 30_000
_CPU_BUDGET = 300_000
_WIPED_BYTES_A_SECOND = 200e9  # half of an H200's rate


def sets_for(floor_bytes: int) -> int:
    """How many sets of inputs to rotate over, so that they do not stay in cache."""
    return min(max(_ROTATING_BYTES // max(floor_bytes, 1) + 1, 2), _MOST_SETS)


def time_calls(
    calls: Sequence[Call],
    device: torch.device,
    *,
    in_graph: bool = True,
    budget: float | None = None,
) -> float:
    """The median of `sample_calls`."""
    return statistics.median(sample_calls(calls, device, in_graph=in_graph, budget=budget))


def spread_of(times: Sequence[float]) -> float:
    """From the first decile to the ninth."""
    deciles = statistics.quantiles(times, n=10, method="inclusive")
    return deciles[-1] - deciles[0]


def sample_calls(
    calls: Sequence[Call],
    device: torch.device,
    *,
    in_graph: bool = True,
    budget: float | None = None,
) -> list[float]:
    """Several times of one call, where `calls` do the same work on different inputs.

    Calls that sync with the host cannot be `in_graph`. Timing goes on for about `budget`.
    """
    for call in calls:
        call()
    if device.type == "cuda":
        return _time_gpu(calls, in_graph, budget or _GPU_BUDGET)
    return _time_cpu(calls, budget or _CPU_BUDGET)


def save_profile(call: Call, device: torch.device, path: str) -> None:
    """A few calls, in Chrome's trace format."""
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU],
        acc_events=True,
    ) as profile:
        for _ in range(5):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    profile.export_chrome_trace(path)


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written, a microsecond, by PyTorch's fastest way to move them."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    copy, negate = lambda: target.copy_(source), lambda: torch.neg(source, out=target)
    # In a graph, a GPU's copy goes to its slower copy engine.
    times = time_calls([copy], device, in_graph=False), time_calls([negate], device)
    return 2 * source.nbytes / min(times)


def host_times(calls: Sequence[Call], device: torch.device) -> list[float]:
    """How long Python takes to make each call, in turns. Bursts are short, so no queue fills."""
    burst = 200
    times: list[list[float]] = [[] for _ in calls]
    for call, own in list(zip(calls, times, strict=True)) * 25:
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        own.append((time.perf_counter() - start) * 1e6 / burst)
    return list(map(statistics.median, times))


def _time_gpu(calls: Sequence[Call], in_graph: bool, budget: float) -> list[float]:
    rounds = -(-_LEAST_LAUNCHES // len(calls))
    # Each result lives until its set's next turn, so that outputs rotate as inputs do.
    results: list[Any] = [None] * len(calls)

    def run_all() -> None:
        for _ in range(rounds):
            for index, call in enumerate(calls):
                results[index] = None
                results[index] = call()

    batch = _capture(run_all) if in_graph else run_all
    repeats = min(max(int(budget / _time_events(batch, 1)[0]), 5), 200)
    return [each / (rounds * len(calls)) for each in _time_events(batch, repeats)]


def _release_cached_memory() -> None:
    """Frees PyTorch's cached GPU memory, and waits for the driver to wipe it.

    A graph capture would free it anyway, and the wiping would then slow the timed calls.
    """
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / _WIPED_BYTES_A_SECOND)


def _capture(call: Call) -> Call:
    _release_cached_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def _time_events(call: Call, count: int) -> list[float]:
    events = [torch.Event("cuda", enable_timing=True) for _ in range(count + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)]


def _time_cpu(calls: Sequence[Call], budget: float) -> list[float]:
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) * 1e6)
    return [each / len(calls) for each in times]
