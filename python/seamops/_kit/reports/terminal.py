"""Results in a terminal. All that comes from a user's file is plain text here, never markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seamops._kit.cases.names import printable
from seamops._kit.reports import tables
from seamops._kit.reports.results import Result, Results


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False)
    if not made.is_terminal:
        made.width = 200
    return made


def show_failure(out: Console, result: Result) -> None:
    out.print(
        Text(
            printable(f"{result.status.upper()} {result.operator} {result.id} {result.label}"),
            "bold red",
        ),
        soft_wrap=True,
    )
    for prefix, text in (
        ("", result.message),
        ("shrunk to ", result.shrunk),
        ("repeat: ", result.repeat),
    ):
        if text:
            out.print(Text(printable(f"  {prefix}{text}")), soft_wrap=True)


def show(out: Console, results: Results, *, each_case: bool) -> None:
    out.print(Text(printable(", against ".join(results.node_names()))))
    rows = tables.by_case(results.results) if each_case else tables.by_operator(results)
    table = Table(box=box.MARKDOWN)
    for heading in rows[0] if rows else ():
        table.add_column(
            Text(printable(heading)),
            justify="left" if tables.is_text(heading) else "right",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))
    out.print(table)
    skips = [result.message for result in results.results if result.status == "skip"]
    out.print(
        Text(printable(tables.summary(results) + (f" (the first: {skips[0]})" if skips else "")))
    )
