"""`seamops bench`. Families' workloads are timed here, and cases go to `checking.py`."""

import argparse
import contextlib
import importlib
import re
from dataclasses import asdict
from typing import Any

from rich import box
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

import seamops
from seamops._kit import checking, devices, operators
from seamops._kit.bench import run, timing
from seamops._kit.cases.names import printable
from seamops._kit.reports import output, results, terminal
from seamops._kit.reports.results import format_us


def add_options(parser: argparse.ArgumentParser) -> None:
    families = ", ".join(operators.families())
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help=f"a family ({families}) for its workloads, by default all; "
        "`layers` for whole layers of transformers; or a spec, cases, a trace or an operator",
    )
    checking.add_options(parser)
    parser.add_argument(
        "--skip",
        metavar="PEER",
        action="append",
        default=[],
        help="leave out a workload's peer, such as compile",
    )
    parser.add_argument("--profile", metavar="FOLDER", help="save a profiler trace for each case")


def main(options: argparse.Namespace) -> int:
    if options.sources == ["layers"]:
        return importlib.import_module("seamops._kit.bench.layers").main(options)
    if options.plugin or not set(options.sources) <= set(operators.families()):
        return checking.main(options)

    settings, device = checking.settings_from(options), devices.choose(options.device)
    workloads = [
        (family, workload)
        for family in options.sources or operators.families()
        for workload in run.workloads_of(family, device)
        if options.only in workload.name
    ]
    if not workloads:
        raise ValueError(f"no workload has {options.only!r} in its name")
    output.expect_writable(options.json, options.report, options.junit)

    rows: list[run.Row] = []
    record: dict[str, Any] = {
        "format_version": results.FORMAT_VERSION,
        "device": devices.describe(device),
        "build": seamops.info(),
        "rows": [],
    }
    with contextlib.ExitStack() as stack:
        if other := stack.enter_context(settings.other_node()) if settings.against else None:
            other.await_start()
            record["other"] = other.greeting
        copy_rate = timing.copy_rate(device)
        record["copy_gb_per_s"] = copy_rate / 1e3
        stack.callback(_report, rows, record, options)  # an interrupted run still gives what it has
        progress = stack.enter_context(
            Progress(console=terminal.console(stderr=True), transient=True)
        )
        task = progress.add_task("", total=len(workloads))
        record["problem"] = "the run did not finish"
        for family, workload in workloads:
            progress.update(task, description=f"{family}: {workload.name}")
            profile = settings.profile_path(re.sub(r"[^\w=]+", "-", f"{family} {workload.name}"))
            rows.append(
                row := run.measure(
                    workload, device, copy_rate, set(options.skip) - {"seamops"}, profile
                )
            )
            record["rows"].append({"family": family, **asdict(row), "share": row.share()})
            if other:
                record["rows"][-1]["other"] = asdict(
                    other.ask({"workload": [family, row.name], "timeout": settings.timeout})[0]
                )
            progress.advance(task)
        del record["problem"]
    return 0 if results.from_json(record).passed else 1


def _report(rows: list[run.Row], record: dict[str, Any], options: argparse.Namespace) -> None:
    if not rows:
        return
    out, measured = terminal.console(stderr=options.json == "-"), results.from_json(record)
    out.print(
        Text(
            printable(
                f"{', against '.join(measured.node_names())}; copy rate "
                f"{record['copy_gb_per_s']:.1f} GB/s; times in µs"
            )
        )
    )
    out.print(_table(rows, [result.other for result in measured.results]))
    for row, result in zip(rows, measured.results, strict=True):
        notes = [
            row.remarks,
            result.other and result.other.message and f"on the other node, {result.other.message}",
        ]
        for note in filter(
            None, [*notes, *(f"{peer} failed: {reason}" for peer, reason in row.failures.items())]
        ):
            out.print(Text(printable(f"{row.name}: {note}")))
    output.write_json(record, options.json)
    output.write_results(measured, report=options.report, junit=options.junit)


def _table(rows: list[run.Row], others: list[results.Outcome | None]) -> Table:
    contenders = list(dict.fromkeys(name for row in rows for name in row.us))
    table = Table("workload", box=box.MARKDOWN)
    for heading in ("floor", *contenders, *["other node"] * any(others)):
        table.add_column(heading, justify="right")
    for row, other in zip(rows, others, strict=True):
        times = [
            f"{format_us(row.us[name])} ({row.share(name):.0%})" if name in row.us else ""
            for name in contenders
        ]
        if other and other.share is not None:
            times.append(f"{format_us(other.us)} ({other.share:.0%})")
        table.add_row(row.name, format_us(row.floor_us), *times)
        if behind := row.us_behind_matmul:
            table.add_row(
                "  behind a matmul", "", *(format_us(behind.get(name)) for name in contenders)
            )
        if row.host_us is not None:
            table.add_row(
                f"  host time (torch.add: {format_us(row.host_us_of_add)})",
                "",
                format_us(row.host_us),
            )
    return table
