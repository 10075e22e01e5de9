"""Checks and times operators on cases, on any device. docs/kit.md has the full contract."""

from seamops._kit.cases.case import Case, output, tensor
from seamops._kit.cases.draw import Draw
from seamops._kit.cases.files import write_cases
from seamops._kit.checking import bench, cases, check
from seamops._kit.operators import require
from seamops._kit.plugins import Unsupported, add_operator, kernel
from seamops._kit.reports.output import write_results
from seamops._kit.reports.results import Outcome, Result, Results, read_results

__all__ = [
    "Case",
    "Draw",
    "Outcome",
    "Result",
    "Results",
    "Unsupported",
    "add_operator",
    "bench",
    "cases",
    "check",
    "kernel",
    "output",
    "read_results",
    "require",
    "tensor",
    "write_cases",
    "write_results",
]
