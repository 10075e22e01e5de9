"""Results as one HTML page, with no script and nothing to fetch."""

import base64
import html

from seamops._kit.cases.names import printable
from seamops._kit.reports import tables
from seamops._kit.reports.results import Result, Results

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>seamops report</title>
<style>
  body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff;
         max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
  .table { overflow-x: auto }
  table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
  th, td { padding: .25rem .6rem; border-bottom: 1px solid #d8dee4; text-align: right;
           vertical-align: top; overflow-wrap: normal }
  .text { text-align: left }
  .good { color: #1a7f37 }
  .bad { color: #cf222e }
  .note { color: #59636e }
  pre { background: #f6f8fa; padding: .6rem; white-space: pre-wrap }
  img { max-width: 100% }
  summary { cursor: pointer; padding: .2rem 0 }
</style>
"""
_LEGEND = (
    "An error is the RMS error against float64, as a share of what is "
    "allowed; an exact result has 0. "
    "The floor is the time to copy the bytes that a call must move, and a "
    "share is floor over time. "
    "A difference is the largest between the two nodes' outputs."
)


def render(results: Results) -> str:
    from seamops._kit.reports.plots import plots  # matplotlib takes a second to load

    verdict = "Passed" if results.passed else "Failed"
    parts = [
        _HEAD,
        _tag("h1", "seamops report"),
        _tag("h2", f"{verdict}: {tables.summary(results)}", "good" if results.passed else "bad"),
    ]
    if results.problem:
        parts.append(_tag("p", f"The run ended early: {results.problem}", "bad"))
    for role, name, node in zip(
        ("This node", "Other node"), results.node_names(), results.nodes, strict=False
    ):
        build = node["build"] if isinstance(node.get("build"), dict) else {}
        parts.append(
            _tag(
                "p",
                f"{role}: {name}. seamops {build.get('version')}, PyTorch {build.get('torch')}.",
            )
        )
    parts += [_table(tables.by_operator(results)), _tag("p", _LEGEND, "note")]
    if failures := [result for result in results.results if result.failed]:
        parts += [
            _tag("h2", "Failures"),
            *(_failure(result, index < 5) for index, result in enumerate(failures)),
        ]
    # An image, unlike inline SVG, can hold no script.
    for title, svg in plots(results):
        parts += [
            _tag("h2", title),
            f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">',
        ]
    parts.append(_tag("h2", "Every case"))
    for operator, group in results.by_operator().items():
        rows = [
            {heading: cell for heading, cell in row.items() if heading != "operator"}
            for row in tables.by_case(group)
        ]
        parts.append(
            _details(f"{operator} ({len(group)})", _table(rows), len(results.results) <= 100)
        )
    return "\n".join(parts) + "\n</html>\n"


def _tag(name: str, text: str, style: str = "") -> str:
    return f"<{name}{f' class={style}' if style else ''}>{html.escape(printable(text))}</{name}>"


def _details(title: str, body: str, is_open: bool) -> str:
    return f"<details{' open' * is_open}>{_tag('summary', title)}{body}</details>"


def _table(rows: tables.Table) -> str:
    def line(name: str, cells: dict[str, str], failed: bool = False) -> str:
        inside = "".join(
            _tag(name, cell, "text" * tables.is_text(heading)) for heading, cell in cells.items()
        )
        return f"<tr{' class=bad' * failed}>{inside}</tr>"

    lines = [line("th", {heading: heading for heading in row}) for row in rows[:1]]
    lines += [
        line(
            "td",
            row,
            row.get("failed", "0") != "0" or row.get("status", "pass") not in ("pass", "skip"),
        )
        for row in rows
    ]
    return "<div class=table><table>" + "\n".join(lines) + "</table></div>"


def _failure(result: Result, is_open: bool) -> str:
    body = _tag("p", result.message, "bad")
    body += _tag("p", f"Shrunk to {result.shrunk}") if result.shrunk else ""
    body += _tag("pre", result.repeat) if result.repeat else ""
    return _details(f"{result.status}: {result.operator} {result.label}", body, is_open)
