"""Writes results to the files that were asked for."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from seamops._kit.reports import junit as junit_form
from seamops._kit.reports import page
from seamops._kit.reports.results import Results

File = str | os.PathLike[str] | None


def add_options(parser: argparse.ArgumentParser, *, with_json: bool = True) -> None:
    if with_json:
        parser.add_argument(
            "--json",
            metavar="FILE",
            nargs="?",
            const="-",
            help="write the results as JSON to FILE, or with no FILE to standard output",
        )
    parser.add_argument("--report", metavar="FILE.html", help="write one self-contained page")
    parser.add_argument("--junit", metavar="FILE.xml", help="write JUnit XML")


def expect_writable(*paths: File) -> None:
    """A bad path should fail now, and not after the run."""
    for path in (Path(path) for path in paths if path is not None and path != "-"):
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()


def write_results(
    results: Results, *, json: File = None, report: File = None, junit: File = None
) -> None:
    """Writes each form that is given a path: JSON, one HTML page, and JUnit XML."""
    write_json(results.to_json(), json)
    for path, render in ((junit, junit_form.render), (report, page.render)):
        if path is not None:
            Path(path).write_text(render(results), encoding="utf-8")


def write_json(record: dict[str, Any], path: File) -> None:
    if path == "-":
        print(json.dumps(record, indent=2))
    elif path is not None:
        Path(path).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
