"""`seamops bench layers`: whole layers of transformers, beside torch.compile and Liger."""

import argparse
import itertools
import re
import statistics
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich import box
from rich.table import Table
from rich.text import Text

import seamops
from seamops._kit import devices
from seamops._kit.bench import layer_steps, timing
from seamops._kit.bench.layer_steps import Model, Phase, Step
from seamops._kit.cases.names import printable
from seamops._kit.reports import output, terminal

FORMAT_VERSION = 1
_ROUNDS = 5

# What is not a seam: a GPU's kernels by their names, and a CPU's operators by theirs.
_MATMULS_AND_ATTENTION = re.compile(
    r"gemm|gemv|nvjet|cutlass|cublas|splitk|^cijk_|triton_tem|flash|fmha|sdpa|attention|cudnn"
    r"|^aten::(_grouped_|add|b|badd)?mm$",
    re.IGNORECASE,
)
# The compiler names its own kernels after the operators around them.
_COMPILED_SEAM = re.compile(r"triton_(poi|red|per|for)_")


@dataclass
class Figures:
    """For one layer."""

    wall_us: float
    seams_us: float | None
    launches: float | None
    peak_mib: float | None
    wall_spread_us: float


def measure(
    model: Model, phase: Phase, device: torch.device, skip: Collection[str] = ()
) -> tuple[dict[str, Figures], dict[str, str]]:
    """Each contender's figures, and why any other has none."""
    torch.compiler.reset()
    steps, failures = {}, {}
    for name, make in layer_steps.contenders(model, phase, device).items():
        if name in skip:
            continue
        try:
            steps[name] = make()
        except Exception as error:
            if name == "seamops":
                raise
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]

    # Long runs of matmuls slow a card's clock, so the contenders take turns, in a rotating order.
    walls: dict[str, list[float]] = {name: [] for name in steps}
    order = list(steps)
    for _ in range(_ROUNDS):
        order = order[1:] + order[:1]
        for name in order:
            walls[name].append(_wall_time(steps[name], device))

    found = {}
    for name, step in steps.items():
        # Liger's experts have their seams inside its own matmuls.
        is_split = not (name == "liger" and "num_experts" in model.sizes)
        seams = _seams(step, device) if is_split else (None, None)
        whole: tuple[float | None, ...]
        whole = statistics.median(walls[name]), *seams, _peak_mib(step, device)
        whole += (timing.spread_of(walls[name]),)
        found[name] = Figures(*(x if x is None else x / model.layers for x in whole))  # type: ignore[arg-type]
    return found, failures


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _wall_time(step: Step, device: torch.device) -> float:
    step.rewind()
    _wait(device)
    start = time.perf_counter()
    for _ in range(step.repeats):
        step.run()
    _wait(device)
    return (time.perf_counter() - start) * 1e6 / step.repeats


def _seams(step: Step, device: torch.device) -> tuple[float, float | None]:
    """The device's time outside matmuls and attention, and on a GPU how many kernels that is."""
    on_gpu, kinds = device.type == "cuda", torch.profiler.ProfilerActivity
    step.rewind()
    _wait(device)
    with torch.profiler.profile(
        activities=[kinds.CUDA if on_gpu else kinds.CPU], acc_events=True
    ) as profile:
        for _ in range(step.repeats):
            step.run()
        _wait(device)
    if not on_gpu:
        return sum(
            e.self_cpu_time_total for e in profile.events() if _is_seam(e)
        ) / step.repeats, None
    kernels = [e for e in profile.events() if e.device_type.name == "CUDA"]
    # A kernel that launches early overlaps the one before it, and is charged only from its end.
    total, launches, busy_until = 0.0, 0, 0.0
    for kernel in sorted(kernels, key=lambda each: each.time_range.end):
        if _is_seam(kernel):
            total += kernel.time_range.end - max(kernel.time_range.start, busy_until)
            launches += 1
        busy_until = kernel.time_range.end
    return total / step.repeats, launches / step.repeats


def _is_seam(event: Any) -> bool:
    if "seamops" in event.name or _COMPILED_SEAM.match(event.name):
        return True
    is_inside = event.cpu_parent is not None and not _is_seam(event.cpu_parent)
    return not is_inside and not _MATMULS_AND_ATTENTION.search(event.name)


def _peak_mib(step: Step, device: torch.device) -> float | None:
    if device.type != "cuda" or step.captured:
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step.run()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20


def main(options: argparse.Namespace) -> int:
    for flag in ("report", "junit", "against", "profile", "plugin"):
        if getattr(options, flag):
            raise ValueError(f"`seamops bench layers` does not take --{flag}")
    device = devices.choose(options.device)
    pairs = itertools.product(layer_steps.MODELS, layer_steps.PHASES)
    rows = {f"{model.name}, {phase.name}": (model, phase) for model, phase in pairs}
    rows = {name: row for name, row in rows.items() if options.only in name}
    if not rows:
        raise ValueError(f"no workload has {options.only!r} in its name")
    output.expect_writable(options.json)

    out = terminal.console(stderr=options.json == "-")
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "device": devices.describe(device),
        "build": seamops.info(),
        "layers": [],
    }
    try:
        for name, (model, phase) in rows.items():
            figures, failures = measure(model, phase, device, set(options.skip) - {"seamops"})
            timed = {contender: asdict(each) for contender, each in figures.items()}
            record["layers"].append({"name": name, "figures": timed, "failures": failures})
            out.print(_table(name, figures))
            for contender, reason in failures.items():
                out.print(Text(printable(f"{contender} failed: {reason}")))
    finally:  # an interrupted run still gives what it has
        output.write_json(record, options.json)
    return 0


def _table(name: str, figures: dict[str, Figures]) -> Table:
    table = Table(f"{name}: one layer", box=box.MARKDOWN)
    for heading in ("wall, µs", "seams, µs", "launches", "peak, MiB", "wall's spread"):
        table.add_column(heading, justify="right")
    for contender, each in figures.items():
        table.add_row(contender, *("" if x is None else f"{x:.1f}" for x in asdict(each).values()))
    return table
