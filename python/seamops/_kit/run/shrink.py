"""Looks for a simpler case that fails in the same way."""

import dataclasses
import re
import time
from collections.abc import Callable, Iterator

from seamops._kit import operators
from seamops._kit.cases.case import Case
from seamops._kit.cases.options import make_case, options_of
from seamops._kit.reports.results import Outcome

_SECONDS = 15


def shrink(case: Case, outcome: Outcome, run: Callable[[Case], Outcome]) -> tuple[Case, Outcome]:
    deadline = time.monotonic() + _SECONDS
    tried = {case.id}
    while True:
        for candidate in _simpler(case):
            if time.monotonic() > deadline:
                return case, outcome
            if candidate.id not in tried:
                tried.add(candidate.id)
                if _kind(result := run(candidate)) == _kind(outcome):
                    case, outcome = candidate, result
                    break
        else:
            return case, outcome


def _kind(outcome: Outcome) -> tuple[str, str]:
    """Its status, and its message with no numbers."""
    return outcome.status, re.sub(r"-?\d[-+\d.e]*| to |[ ,]", "", outcome.message.split(" (")[0])


def _simpler(case: Case) -> Iterator[Case]:
    if case.data is not None:
        yield dataclasses.replace(case, data=None)  # saved values fit only their own shapes
    elif case.options is not None:
        yield from _by_options(case)
    else:
        yield from _by_sizes(case)


def _smaller(size: int) -> list[int]:
    return [each for each in (1, size // 2, size - 1 - size // 8) if 0 < each < size]


def _by_options(case: Case) -> Iterator[Case]:
    operator = operators.find(case.operator)
    options = options_of(operator)
    given = {
        name: options[name].parse(str(value))
        for name, value in (case.options or {}).items()
        if name in options
    }
    for name, option in options.items():
        value = given.get(name, option.default)
        smaller = _smaller(value) if option.kind is int else []
        for simpler in [option.default] * (
            option.kind is not int or option.default < value
        ) + smaller:
            changed = {
                key: each
                for key, each in (given | {name: simpler}).items()
                if each != options[key].default
            }
            try:
                yield make_case(operator, changed, case.seed, case.name)
            except operators.Impossible:
                continue


def _by_sizes(case: Case) -> Iterator[Case]:
    """A trace does not say which axes go together, so equal sizes shrink together."""
    dense = {
        name: dataclasses.replace(spec, strides=None, storage=None, offset=0)
        for name, spec in case.tensors.items()
    }
    yield dataclasses.replace(case, arguments=case.arguments | dense)
    for size in sorted({size for spec in dense.values() for size in spec.shape}, reverse=True):
        for smaller in _smaller(size):
            for resized in (
                {size: smaller},
                {size: smaller, size + 1: smaller + 1},
            ):  # as offsets are
                tensors = {
                    name: dataclasses.replace(
                        spec, shape=tuple(resized.get(n, n) for n in spec.shape)
                    )
                    for name, spec in case.tensors.items()
                }
                yield dataclasses.replace(case, arguments=case.arguments | tensors)
