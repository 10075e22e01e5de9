"""Finds the cases that a user names."""

import os
from collections.abc import Iterable
from pathlib import Path

from seamops._kit import operators
from seamops._kit.cases import files, specs
from seamops._kit.cases.case import Case
from seamops._kit.cases.names import known
from seamops._kit.cases.options import make_case

Source = str | os.PathLike[str] | Case


def shipped_names() -> list[str]:
    return [*operators.names(), *operators.families()]


def read(source: Source, *, by_data: bool = True) -> list[Case]:
    """From a spec, a file of cases or a trace, or an operator's or a family's own specs."""
    if isinstance(source, Case):
        return [source]
    path = Path(source)
    if path.exists() and not (path.is_dir() and str(source) in shipped_names()):
        with path.open("rb") as file:
            start = file.read(256).translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip()
        if path.suffix.lower() in (".yaml", ".yml") or start[:1] not in (b"{", b""):
            return specs.read_spec(path)
        if cases := files.read_calls(path, by_data=by_data):
            return cases
        raise ValueError(f"{path} has no calls to run")
    if path.suffix or len(path.parts) > 1:
        raise FileNotFoundError(f"there is no file {path}")
    name = known(str(source), shipped_names(), "file, operator or family")
    if name in operators.families():
        return read_all(operator.name for operator in operators.of_family(name))
    operator = operators.find(name)
    spec = operator.spec or specs.SHIPPED / f"{name}.yaml"
    return specs.read_spec(spec) if operator.spec or spec.exists() else [make_case(operator, {}, 0)]


def read_all(sources: Iterable[Source], *, by_data: bool = True) -> list[Case]:
    return [case for source in sources for case in read(source, by_data=by_data)]
