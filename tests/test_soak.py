"""Mixed calls from four threads on four streams, with faults and refusals among them."""

import contextlib
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import seamops
from seamops import kit
from seamops._kit import operators
from seamops._kit.run.memory import Memory
from seamops._operator import by_name
from support import refused

LANES = 4


def small_cases():
    def is_small(case):
        return 2**10 < sum(spec.span for spec in case.tensors.values()) < 2**19

    return [
        case for name in operators.built_in() for case in [*filter(is_small, kit.cases(name))][:3]
    ]


class Call:
    def __init__(self, case, device):
        self.operator = operators.find(case.operator)
        self.start = Memory.made(case, self.operator, {})
        self.placed = self.start.to(device)
        self.args = self.placed.args
        self.linked = self.operator.link(self.args)
        self.fresh = {
            name: self.placed.storages[name].to(device, copy=True) for name in self.placed.written
        }

    def __call__(self):
        for name, fresh in self.fresh.items():
            self.placed.storages[name].copy_(fresh)
        by_name[self.operator.name](*self.args.values())

    def judge_latest(self):
        results = {name: self.placed.storages[name].cpu() for name in self.fresh}
        self.operator.judge(self.start.args, self.start.replacing(results).args)


class Lane:
    def __init__(self, cases, device, seed):
        self.random = random.Random(seed)
        self.calls = [Call(case, device) for case in cases]
        self.stream = torch.cuda.Stream() if device.type == "cuda" else None
        self.injected = self.reported = 0
        rows, bad = torch.ones(4, 16, device=device), torch.tensor([0, 99], device=device)
        self.refused = lambda: seamops.embedding_fetch(rows, rows)
        self.faulty = [
            lambda: seamops.embedding_fetch(rows, bad),
            lambda: seamops.embedding_grad(rows[:2], bad, 4),
            lambda: seamops.moe_route(bad[None], 4),
            lambda: seamops.moe_combine(rows, bad[None]),
            lambda: seamops.qkv_norm_rope_cache(
                rows[:2, :12], None, *rows.view(2, 2, 4, 1, 4)[:, :1].clone(), bad
            ),
        ]

    def run(self, count):
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            for _ in range(count):
                if (chance := self.random.random()) < 0.005:
                    self.injected += 1
                    self.goes_through(self.random.choice(self.faulty))
                elif chance < 0.01:
                    with refused("ids has dtype float32"):
                        self.refused()
                else:
                    call = self.random.choice(self.calls)
                    while not self.goes_through(call):
                        assert self.stream, "a good call raised"

    def goes_through(self, call):
        """On a GPU, a call that raises another's fault does no work."""
        try:
            call()
        except RuntimeError as error:
            if "[1] is 99, expected" not in str(error):
                raise
            self.reported += 1
            return False
        return True


def memory_in_use(device):
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cpu":
        return {"host": resident}
    return {
        "host": resident,
        "live": torch.cuda.memory_allocated(),
        "held": torch.cuda.memory_reserved(),
    }


@pytest.mark.parametrize("count", [4000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_and_results_stay_right(device, count):
    cases = small_cases()
    assert {case.operator for case in cases} == operators.built_in().keys()
    lanes = [Lane(cases, device, seed) for seed in range(LANES)]

    with ThreadPoolExecutor(LANES) as threads:

        def soak(calls):
            if device.type == "cuda":
                torch.cuda.synchronize()
            list(threads.map(lambda lane: lane.run(calls // LANES), lanes))
            lanes[0].goes_through(seamops.synchronize)
            return memory_in_use(device)

        before, after = soak(4000), soak(count)

    # Over 100,000 calls, a leak of 42 bytes in each exceeds the host's allowance.
    allowed = {"host": 2**22, "live": 0, "held": 2**23}
    assert {
        name: after[name] - used
        for name, used in before.items()
        if after[name] - used > allowed[name]
    } == {}
    injected, reported = (
        sum(getattr(lane, name) for lane in lanes) for name in ("injected", "reported")
    )
    # A GPU keeps only the first of the faults that come before a report.
    assert 0 < reported <= injected
    assert reported == injected or device.type == "cuda"
    for lane in lanes:
        for call in lane.calls:
            call.judge_latest()
