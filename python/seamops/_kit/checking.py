"""`check` and `bench` on cases, for Python and for the command."""

import argparse
import dataclasses
from collections.abc import Iterable
from typing import Any

from rich.progress import Progress

from seamops._kit import operators, plugins
from seamops._kit.cases import sources
from seamops._kit.cases.case import Case
from seamops._kit.reports import output, terminal
from seamops._kit.reports.results import Result, Results
from seamops._kit.run import session
from seamops._kit.run.session import File, Settings


def cases(*given: sources.Source, plugin: File | None = None) -> list[Case]:
    """The cases of specs, case files and traces, or of operators and families by name.

    With none given, those that ship for every operator, or for those that `plugin` has kernels for.
    """
    return _gather(given, plugin, by_data=True)


def check(*given: sources.Source, **settings: Any) -> Results:
    """As `seamops check`, whose flags are the `settings`: `device="cpu"`, `against="cuda"`."""
    chosen = dataclasses.replace(Settings(timed="against" in settings), **settings)
    return session.run(_gather(given, chosen.plugin, by_data=True), chosen)


def bench(*given: sources.Source, **settings: Any) -> Results:
    """As `seamops bench` on cases: each is checked once, and then timed."""
    chosen = dataclasses.replace(Settings(repeats=1, timed=True), **settings)
    return session.run(_gather(given, chosen.plugin, by_data=False), chosen)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--only", metavar="TEXT", default="", help="keep what has TEXT in its name, id or operator")
    add("--plugin", metavar="FILE.py", help="run its kernels in place of seamops'")
    add(
        "--against",
        metavar="NODE",
        help="compare with a device, or ssh://[user@]host[:port][/device]",
    )
    add("--against-plugin", metavar="FILE.py", help="a plugin for that node, on its own machine")
    add(
        "--worker-command",
        metavar="COMMAND",
        default=Settings.worker_command,
        help="what ssh runs (default: %(default)s)",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=Settings.timeout,
        help="after which a case has hung (default: %(default)s)",
    )
    add(
        "--failures",
        metavar="FOLDER",
        default=Settings.failures,
        help="where failing cases are saved (default: %(default)s)",
    )
    output.add_options(parser)


def settings_from(options: argparse.Namespace, **changes: Any) -> Settings:
    names = {member.name for member in dataclasses.fields(Settings)}
    return Settings(
        **{name: value for name, value in vars(options).items() if name in names} | changes
    )


def main(options: argparse.Namespace) -> int:
    is_bench = options.command == "bench"
    settings = settings_from(
        options,
        **{"repeats": 1} if is_bench else {},
        timed=bool(is_bench or options.against or options.report),
    )
    output.expect_writable(options.json, options.report, options.junit)
    every = _gather(options.sources, settings.plugin, by_data=not is_bench)
    chosen = [case for case in every if options.only in f"{case.operator} {case.id} {case.label}"]
    if not chosen:
        raise ValueError(f"no case has {options.only!r} in its name, id or operator")

    out = terminal.console(stderr=options.json == "-")
    with Progress(console=out, transient=True, disable=not out.is_terminal) as progress:
        task = progress.add_task(options.command, total=len(chosen))

        def on_result(result: Result) -> None:
            if result.failed:
                terminal.show_failure(out, result)
            progress.advance(task)

        results = session.run(chosen, settings, on_result)
    output.write_results(results, json=options.json, report=options.report, junit=options.junit)
    terminal.show(out, results, each_case=is_bench)
    if results.problem:
        raise RuntimeError(f"{results.problem}; the results so far are kept")
    return 0 if results.passed else 1


def _gather(given: Iterable[sources.Source], plugin: File | None, *, by_data: bool) -> list[Case]:
    plugins.unload()
    covered = plugins.load(plugin) if plugin else operators.names()
    return sources.read_all(list(given) or covered, by_data=by_data)
