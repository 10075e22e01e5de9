"""Rewrites the manual's tables and charts of speed from the results in docs/results.

    python scripts/figures.py

A page marks where a table goes with the lines `<!-- figures: NAME -->` and `<!-- end -->`, and NAME
is a function in figure_tables.py. A chart notes the results that it was drawn from.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import figure_tables
import matplotlib
from figure_tables import ROOT, records, rows_of
from matplotlib.figure import Figure

from seamops._kit.reports.plots import STYLE

BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.S)
CHARTED = {
    "add_rms_norm H=4096 T=8192, fp8 blocks": "add and norm, into fp8",
    "add_rms_norm_backward H=4096 T=8192": "add and norm, backward",
    "SwiGLU I=768 T=65536, fp8 blocks": "SwiGLU, into fp8",
    "64/8 bf16 T=8192": "attention prologue",
    "training 32/8": "attention prologue, for training",
    "backward 32/8": "attention prologue, backward",
    "128 heads in place, bf16 T=8192": "latent attention's prologue",
    "combine H=7168 K=8 T=4096": "MoE combine",
    "cross_entropy V=151936 T=4096": "the loss, with its gradient",
    "to jagged, B=1024 L=1024 D=256": "dense to jagged",
    "bag, B=32768 L=32 H=256": "embedding bag",
    "engram_gate 4 x 4096 T=2560": "Engram's gate",
}
COLOURS = {
    "seamops": "#0b6bcb",
    "Liger or vLLM": "#f0a030",
    "torch.compile": "#777",
    "PyTorch eager": "#bbb",
}


def speed() -> Figure:
    figure = Figure((7.5, 7), layout="constrained")
    axes, rows = figure.subplots(), {row["name"]: row for row in rows_of("gpu")}
    for place, workload in enumerate(CHARTED):
        us = rows[workload]["us"]
        library = min((us[name] for name in ("liger", "vllm") if name in us), default=None)
        times = zip(COLOURS, (us["seamops"], library, us.get("compile"), us["eager"]), strict=True)
        timed = {name: time for name, time in times if time}
        for index, (name, time) in enumerate(timed.items()):
            bar = axes.barh(
                place + (index - (len(timed) - 1) / 2) * 0.21,
                100 * rows[workload]["floor_us"] / time,
                0.19,
                color=COLOURS[name],
                label=name if place == 0 else "",
            )
            axes.bar_label(bar, fmt="%.0f", padding=2, fontsize=7)
    axes.set_yticks(range(len(CHARTED)), CHARTED.values())
    axes.set(xlabel="speed, as a percentage of a plain copy's", ylim=(len(CHARTED) - 0.5, -0.6))
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    return figure


def sweep() -> Figure:
    plots = figure_tables.swept()
    rows = -(-len(plots) // 3)
    figure = Figure((10, 2.4 * rows), layout="constrained")
    for place, (title, lines) in enumerate(plots.items(), 1):
        axes = figure.add_subplot(rows, 3, place, title=title, ylim=(0, 110))
        axes.set_xscale("log", base=2)
        for name, shares in lines.items():
            axes.plot([*shares], [100 * share for share in shares.values()], marker=".", label=name)
        axes.xaxis.set(major_formatter="{x:.0f}", minor_formatter="")
        axes.legend(frameon=False, fontsize=7)
    figure.supylabel("share of the floor, %")
    return figure


# Each chart's file, with what draws it and from which results.
CHARTS: dict[Path, tuple[Callable[[], Figure], str]] = {
    ROOT / "docs/speed.svg": (speed, "gpu"),
    ROOT / "docs/sweep.svg": (sweep, "sweep"),
}


def source_of(results: str) -> str:
    return f"results {hashlib.sha256(repr(records(results)).encode()).hexdigest()[:16]}"


def pages() -> dict[Path, str]:
    """Each page that has tables, as it should read."""

    def filled(found: re.Match[str]) -> str:
        return "\n".join([found[1], *getattr(figure_tables, found[2])(), "", found[3]])

    texts = {
        page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    }
    return {page: BLOCK.sub(filled, text) for page, text in texts.items() if BLOCK.search(text)}


def main() -> None:
    for page, text in pages().items():
        page.write_text(text, "utf-8")
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for path, (draw, results) in CHARTS.items():
            draw().savefig(path, metadata={"Date": None, "Source": source_of(results)})


if __name__ == "__main__":
    main()
