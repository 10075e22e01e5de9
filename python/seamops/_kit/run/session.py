"""Runs cases on one worker, or on two to compare them, and shrinks and saves those that fail."""

import contextlib
import dataclasses
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from seamops._kit import formats
from seamops._kit.cases import files
from seamops._kit.cases.case import Case
from seamops._kit.cases.names import DTYPES
from seamops._kit.reports.results import Outcome, Result, Results
from seamops._kit.run.node import Node, WorkerLost
from seamops._kit.run.shrink import shrink

_SHRUNK_FOR_EACH_OPERATOR = 3

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    plugin: File | None = None
    against: str | None = None
    against_plugin: File | None = None
    worker_command: str = "seamops worker"
    repeats: int = 20
    timeout: float = 300
    timed: bool = False
    profile: File | None = None
    failures: File = "seamops-failures"

    def __post_init__(self) -> None:
        if self.repeats < 1 or not 0 < self.timeout <= 1e6:
            raise ValueError(
                f"repeats is {self.repeats} and timeout {self.timeout}, expected at least 1, and "
                "above 0 up to a million seconds"
            )
        if self.against_plugin and not self.against:
            raise ValueError("--against-plugin needs --against")

    def other_node(self) -> Node:
        return Node(
            self.against,
            self.against_plugin,
            self.worker_command,
        )

    def profile_path(self, name: str) -> str | None:
        if self.profile is None:
            return None
        Path(self.profile).mkdir(parents=True, exist_ok=True)
        return str(Path(self.profile) / f"{name}.json")


def run(
    cases: list[Case], settings: Settings, on_result: Callable[[Result], None] = lambda _: None
) -> Results:
    """If a worker is lost or the user interrupts, the results so far come with a `problem`."""
    with _started_nodes(settings) as nodes:
        results = Results([node.greeting for node in nodes])
        shrunk: Counter[str] = Counter()
        try:
            for case in cases:
                result = _run_case(case, nodes, settings, results)
                if result.failed:
                    shrunk[case.operator] += 1
                    _explain(
                        case,
                        result,
                        nodes,
                        settings,
                        shrunk[case.operator] <= _SHRUNK_FOR_EACH_OPERATOR,
                    )
                on_result(result)
        except (WorkerLost, KeyboardInterrupt) as error:
            results.problem = (
                f"{str(error) or 'interrupted'}, after {len(results.results)} of {len(cases)} cases"
            )
    return results


@contextlib.contextmanager
def _started_nodes(settings: Settings) -> Iterator[list[Node]]:
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Node(settings.device, settings.plugin))]
        if settings.against:
            nodes.append(stack.enter_context(settings.other_node()))
        for node in nodes:
            node.await_start()
        yield nodes


def _ask(node: Node, case: Case, settings: Settings, **extra: object) -> tuple[Outcome, bytes]:
    request = {
        "case": dataclasses.replace(case, data=None).to_json(),
        "repeats": settings.repeats,
        "timeout": settings.timeout,
    }
    return node.ask(request | extra, case.data.read_bytes() if case.data else b"")


def _run_case(case: Case, nodes: list[Node], settings: Settings, results: Results) -> Result:
    shared = {"timed": settings.timed, "wants_outputs": len(nodes) > 1}
    outcome, outputs = _ask(
        nodes[0],
        case,
        settings,
        profile=settings.profile_path(f"{case.operator}-{case.id}"),
        **shared,
    )
    results.results.append(
        result := Result(case.id, case.operator, case.label, case.calls, outcome)
    )
    # One after the other, since two nodes on one machine would slow each other.
    for other in nodes[1:]:
        result.other, other_outputs = _ask(other, case, settings, **shared)
        if outputs and other_outputs:
            result.difference = _largest_difference(case, outputs, other_outputs)
    return result


def _widened(values: torch.Tensor) -> torch.Tensor:
    if values.dtype == formats.FP4:
        return formats.decode(formats.codes_of(values, formats.FP4), formats.FP4)
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _largest_difference(case: Case, *attached: bytes) -> float | None:
    try:
        ours, theirs = map(safetensors.torch.load, attached)
        pairs = [
            [side[name].view(DTYPES[case.tensors[name].dtype]) for side in (ours, theirs)]
            for name in ours
        ]
        largest = 0.0
        for pair in pairs:
            a, b = map(_widened, pair)
            same = (a == b) | (a.isnan() & b.isnan())
            largest = max(
                largest, float(torch.where(same, 0, (a - b).abs().nan_to_num(1e300, 1e300)).max())
            )
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise WorkerLost(f"the other worker's outputs do not fit their case: {error}") from None
    return largest


def _explain(
    case: Case, result: Result, nodes: list[Node], settings: Settings, shrinks: bool
) -> None:
    """Saves the case, made as simple as it can be, and says how to run it again."""
    is_here = result.outcome.failed
    node, outcome = (
        (nodes[0], result.outcome) if is_here or result.other is None else (nodes[1], result.other)
    )
    # A hang costs the whole timeout each time, and a trace's smaller shapes may be refused anyway.
    if (
        shrinks
        and outcome.status != "hang"
        and (outcome.status != "error" or case.options is not None)
    ):
        simplest, outcome = shrink(
            case,
            outcome,
            lambda candidate: _ask(
                node, candidate, settings, may_be_invalid=candidate.options is None
            )[0],
        )
        if simplest is not case:
            case, result.shrunk = (
                simplest,
                f"{simplest.label or 'the default options'}: {outcome.message}",
            )

    path = Path(settings.failures) / f"{case.operator}-{case.id}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_cases([case], path)
    flags = [
        "plugin",
        "repeats",
        "timeout",
        *([] if is_here else ["against", "against_plugin", "worker_command"]),
    ]
    changed = [
        f"--{flag.replace('_', '-')}={getattr(settings, flag)}"
        for flag in flags
        if getattr(settings, flag) != getattr(Settings(), flag)
    ]
    result.repeat = shlex.join(
        ["seamops", "check", str(path), f"--device={nodes[0].greeting['device']}", *changed]
    )
