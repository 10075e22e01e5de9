"""`seamops bench`: its options, progress bar, table and JSON."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

import seamops
from seamops._kit.bench import run, timing

RESULTS_VERSION = 1


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", nargs="?", choices=run.families(), help="default: all")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="workloads with TEXT in their name"
    )
    parser.add_argument(
        "--skip",
        metavar="PEER",
        action="append",
        default=[],
        help="leave out a peer, such as compile",
    )
    parser.add_argument(
        "--json",
        metavar="FILE",
        nargs="?",
        const="-",
        help="write the results as JSON to FILE, or with no FILE to standard output",
    )


def main(options: argparse.Namespace) -> None:
    device = _choose_device(options.device)
    workloads = [
        (family, workload)
        for family in ([options.family] if options.family else run.families())
        for workload in run.workloads_of(family, device)
        if options.only in workload.name
    ]
    if not workloads:
        raise ValueError(f"no workload has {options.only!r} in its name")
    if options.json not in (None, "-"):
        Path(options.json).touch()  # a bad path should fail now, not after the run

    copy_rate = timing.copy_rate(device)
    rows: list[tuple[str, run.Row]] = []
    try:
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("", total=len(workloads))
            for family, workload in workloads:
                progress.update(task, description=f"{family}: {workload.name}")
                row = run.measure(workload, device, copy_rate, set(options.skip) - {"seamops"})
                rows.append((family, row))
                progress.advance(task)
    finally:
        # An interrupted run still gives what it has measured.
        if rows:
            _report(rows, device, copy_rate, options.json)


def _choose_device(name: str | None) -> torch.device:
    gpus = (seamops.info()["gpu"] or {}).get("devices", []) if torch.cuda.is_available() else []
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= len(gpus):
        raise ValueError(f"cannot run on {name}: `seamops info` lists the devices")
    torch.cuda.set_device(device.index or 0)
    return device


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = seamops.info()["cpu"]
    return f"CPU, {cpu['isa']}, {cpu['threads']} threads"


def _report(
    rows: list[tuple[str, run.Row]], device: torch.device, copy_rate: float, json_path: str | None
) -> None:
    console = Console(stderr=json_path == "-")
    if not console.is_terminal:
        console.width = 200
    console.print(
        f"{_describe(device)}; copy rate {copy_rate / 1e3:.1f} GB/s; times in µs", highlight=False
    )
    console.print(_table([row for _, row in rows]))
    for _, row in rows:
        if row.remarks:
            console.print(Text(f"{row.name}: {row.remarks}"))
        for peer, reason in row.failures.items():
            console.print(Text(f"{peer} failed on {row.name}: {reason}"))
    if json_path is None:
        return
    results: dict[str, Any] = {
        "format_version": RESULTS_VERSION,
        "device": _describe(device),
        "build": seamops.info(),
        "copy_gb_per_s": copy_rate / 1e3,
        "rows": [{"family": family, **asdict(row), "share": row.share()} for family, row in rows],
    }
    text = json.dumps(results, indent=2)
    if json_path == "-":
        print(text)
    else:
        Path(json_path).write_text(text + "\n", encoding="utf-8")


def _table(rows: list[run.Row]) -> Table:
    contenders = list(dict.fromkeys(name for row in rows for name in row.us))
    table = Table("workload", box=box.MARKDOWN)
    for heading in ("target", "floor", *contenders):
        table.add_column(heading, justify="right")
    for row in rows:
        times = [
            f"{_format(row.us[name])} ({row.share(name):.0%})" if name in row.us else ""
            for name in contenders
        ]
        verdict = "met" if row.meets_target() else "missed"
        table.add_row(row.name, f"{row.target} {verdict}", _format(row.floor_us), *times)
        if behind := row.us_behind_matmul:
            times = [_format(behind[name]) if name in behind else "" for name in contenders]
            table.add_row("  behind a matmul", "", "", *times)
        if row.host_us is not None:
            table.add_row("  host time", "", "", _format(row.host_us))
    return table


def _format(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 1000 else 0}f}"
