"""Times calls by the method in docs/performance.md. All times are in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], Any]

_LEAST_LAUNCHES = 16
_GPU_BUDGET = 30_000
_CPU_BUDGET = 300_000


def time_calls(calls: Sequence[Call], device: torch.device) -> float:
    """The median time of one call, where `calls` do the same work on different inputs."""
    return _time_graph(calls) if device.type == "cuda" else _time_cpu(calls)


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written, a microsecond."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_calls([lambda: target.copy_(source)], device)


def host_time(call: Call, device: torch.device) -> float:
    """How long Python takes to make the call. Bursts are short, so the GPU's queue never fills."""
    burst = 200
    times = []
    for _ in range(25):
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        times.append((time.perf_counter() - start) * 1e6 / burst)
    return statistics.median(times)


def _time_graph(calls: Sequence[Call]) -> float:
    rounds = -(-_LEAST_LAUNCHES // len(calls))
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Each result lives until its set's next turn, so that outputs rotate as inputs do.
        results: list[Any] = [None] * len(calls)
        for _ in range(rounds):
            for index, call in enumerate(calls):
                results[index] = None
                results[index] = call()

    def replay(count: int) -> list[float]:
        events = [torch.Event("cuda", enable_timing=True) for _ in range(count + 1)]
        graph.replay()
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [
            start.elapsed_time(end) * 1e3 for start, end in zip(events, events[1:], strict=False)
        ]

    replays = min(max(int(_GPU_BUDGET / replay(1)[0]), 5), 200)
    return statistics.median(replay(replays)) / (rounds * len(calls))


def _time_cpu(calls: Sequence[Call]) -> float:
    for call in calls:
        call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < _CPU_BUDGET:
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times) / len(calls)
