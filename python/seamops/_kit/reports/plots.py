"""The report's plots, each as SVG."""

import io
import itertools
from collections.abc import Callable, Iterator

import matplotlib
from matplotlib.figure import Figure

from seamops._kit.cases.names import printable
from seamops._kit.reports.results import Result, Results

STYLE = {
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "svg.hashsalt": "seamops",
    "axes.spines.top": False,
    "axes.spines.right": False,
}

Point = tuple[float | None, float | None]


def plots(results: Results) -> Iterator[tuple[str, bytes]]:
    """Each plot that these results have points for, after its title."""
    makers: dict[str, Callable[[], Figure | None]] = {
        "RMS error, as a share of what is allowed": lambda: _errors(results),
        "Time against the floor": lambda: _times(
            results,
            lambda result: (result.outcome.floor_us, result.outcome.us),
            "floor, µs",
            "time, µs",
        ),
        "Time against the other node": lambda: _times(
            results,
            lambda result: (result.outcome.us, result.other.us if result.other else None),
            "this node, µs",
            "other node, µs",
        ),
    }
    for title, make in makers.items():
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            if (figure := make()) is None:
                continue
            figure.savefig(
                svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None}
            )
        yield title, svg.getvalue()


def _errors(results: Results) -> Figure | None:
    groups = {
        name: group
        for name, group in results.by_operator().items()
        if any(result.outcome.error for result in group)
    }
    if not groups:
        return None
    figure = Figure((7.5, 1.2 + 0.4 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for node, label in enumerate(("this node", "other node")[: len(results.nodes)]):
        points = [
            (min(outcome.error, 2), row + node / 4)
            for row, group in enumerate(groups.values())
            for result in group
            if (outcome := result.other if node else result.outcome) and outcome.error is not None
        ]
        axes.scatter([x for x, _ in points], [y for _, y in points], s=16, alpha=0.5, label=label)
    axes.axvline(1, color="crimson", linewidth=1)
    axes.set_xticks([0, 0.5, 1, 1.5, 2], ["0", "50%", "100%", "150%", "200% or more"])
    axes.set_yticks(range(len(groups)), [printable(name)[:40] for name in groups])
    axes.set(xlim=(-0.05, 2.15), ylim=(len(groups) - 0.4, -0.5))
    if len(results.nodes) > 1:
        figure.legend(loc="outside right upper", frameon=False)
    return figure


def _times(
    results: Results, point_of: Callable[[Result], Point], across: str, up: str
) -> Figure | None:
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    looks = itertools.cycle(itertools.product("o^s", range(10)))
    for (name, group), (marker, colour) in zip(results.by_operator().items(), looks, strict=False):
        if points := [(x, y) for x, y in map(point_of, group) if x and y]:
            axes.scatter(
                [x for x, _ in points],
                [y for _, y in points],
                s=18,
                alpha=0.7,
                marker=marker,
                color=f"C{colour}",
                label=" " + printable(name)[:40],
            )
    if not axes.collections:
        return None
    axes.set(xscale="log", yscale="log", xlabel=across, ylabel=up)
    ends = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot(ends, ends, color="grey", linewidth=1, label=" equal")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{value:g}")
        axis.set_minor_formatter("")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
