"""The tables that both the terminal and the page show, as text."""

import statistics
from collections.abc import Callable, Iterable

from seamops._kit.reports.results import Result, Results, format_us, tally

Table = list[dict[str, str]]  # rows, from heading to cell


def summary(results: Results) -> str:
    counts = tally(results.results)
    calls = sum(result.calls for result in results.results)
    merged = f"; they stand for {calls} calls" if calls != len(results.results) else ""
    return ", ".join(f"{counts[word]} {word}" for word in ("passed", "failed", "skipped")) + merged


def by_operator(results: Results) -> Table:
    def cell(
        combine: Callable[[list[float]], float], values: Iterable[float | None], form: str
    ) -> str:
        present = [value for value in values if value is not None]
        return format(combine(present), form) if present else ""

    rows = []
    for operator, group in results.by_operator().items():
        counts, others = tally(group), [result.other for result in group if result.other]
        rows.append({
            "operator": operator,
            **{word: str(counts[word]) for word in ("passed", "failed", "skipped")},
            "largest error": cell(max, (result.outcome.error for result in group), ".0%"),
            "other's error": cell(max, (other.error for other in others), ".0%"),
            "largest difference": cell(max, (result.difference for result in group), ".2g"),
            "best share": cell(max, (result.outcome.share for result in group), ".0%"),
            "other's time / this one's": cell(statistics.median, map(_ratio, group), ".3g"),
        })  # fmt: skip
    return _without_empty_columns(rows)


def by_case(results: list[Result]) -> Table:
    peers = dict.fromkeys(name for result in results for name in result.outcome.peers_us)
    merged = any(result.calls > 1 for result in results)
    rows = []
    for result in results:
        outcome = result.outcome
        rows.append({
            "operator": result.operator,
            "id": result.id,
            "case": result.label,
            "calls": str(result.calls) if merged else "",
            "status": result.status,
            "error": "" if outcome.error is None else f"{outcome.error:.0%}",
            "µs": format_us(outcome.us),
            "floor": format_us(outcome.floor_us),
            "share": "" if outcome.share is None else f"{outcome.share:.0%}",
            **{f"{name} µs": format_us(outcome.peers_us.get(name)) for name in peers},
            "other's µs": format_us(result.other.us if result.other else None),
            "difference": "" if result.difference is None else f"{result.difference:.2g}",
            "why skipped": outcome.message if result.status == "skip" else "",
        })  # fmt: skip
    return _without_empty_columns(rows)


def is_text(heading: str) -> bool:
    return heading in ("operator", "id", "case", "status", "why skipped")


def _ratio(result: Result) -> float | None:
    return (
        result.other.us / result.outcome.us
        if result.other and result.other.us and result.outcome.us
        else None
    )


def _without_empty_columns(rows: Table) -> Table:
    used = {heading for row in rows for heading, cell in row.items() if cell}
    return [{heading: cell for heading, cell in row.items() if heading in used} for row in rows]
