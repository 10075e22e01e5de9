"""The tables that figures.py puts into the manual. Each public function here gives one's lines."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from seamops._kit.reports.results import format_us

ROOT = Path(__file__).parent.parent
Lines = Iterator[str]

_NAMES = {"liger": "Liger", "vllm": "vLLM", "fbgemm": "FBGEMM", "compile": "`torch.compile`"}
_ENGINES = {
    "dense": "Qwen3-8B, bf16",
    "dense-block": "Qwen3-8B, fp8 in blocks",
    "dense-token": "Qwen3-8B, fp8 by token",
    "moe": "Qwen3-30B-A3B, bf16",
    "moe-block": "Qwen3-30B-A3B, fp8 in blocks",
}
_LEAST_SPREAD = 0.01  # of a time; a run can be steadier than the next one would agree with


def records(prefix: str) -> list[Any]:
    paths = sorted(ROOT.glob(f"docs/results/{prefix}*.json"))
    return [json.loads(path.read_bytes()) for path in paths]


def rows_of(prefix: str) -> list[Any]:
    return [row for record in records(prefix) for row in record["rows"]]


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _head(*headings: str, left: Iterable[int] = (0,)) -> Lines:
    yield _line(*headings)
    yield _line(*("---" if i in left else "---:" for i in range(len(headings))))


def _verdict(us: dict[str, float], spreads: dict[str, float]) -> str:
    """Of seamops beside the fastest of the others."""
    ours = us["seamops"]
    best = min(
        (name for name in us if not name.startswith("seamops")), key=us.__getitem__, default=None
    )
    if best is None:
        return ""
    spread = max((spreads["seamops"] + spreads[best]) / 2, _LEAST_SPREAD * ours)
    if abs(ours - us[best]) <= spread:
        return "tie"
    lead = us[best] / ours
    return f"{lead:.{2 if lead < 10 else 0}f}"


def _timed(name: str, us: dict[str, float], spreads: dict[str, float], share: str = "") -> str:
    times = {peer: format_us(time) for peer, time in us.items()}
    ours, eager, compiled = (times.pop(peer, "") for peer in ("seamops", "eager", "compile"))
    others = ", ".join(f"{_NAMES.get(peer, peer)} {time}" for peer, time in times.items())
    return _line(name, ours + share, eager, compiled, others, _verdict(us, spreads))


def gpu() -> Lines:
    yield from _head(
        "workload", "seamops", "eager", "`torch.compile`", "others", "lead", left=(0, 4)
    )
    for record in records("gpu"):
        family = record["rows"][0]["family"]
        yield _line(f"**{family}**, copy rate {record['copy_gb_per_s']:.0f} GB/s", *[""] * 5)
        for row in record["rows"]:
            share = f" ({row['share']:.0%})" if row["target"]["share"] else ""
            yield _timed(row["name"], row["us"], row["spread_us"], share)
            if row["us_behind_matmul"]:
                yield _timed("… behind a matmul", row["us_behind_matmul"], row["spread_us"])


def remarks() -> Lines:
    yield from _head("workload", "also measured", left=(0, 1))
    yield from (_line(row["name"], row["remarks"]) for row in rows_of("gpu") if row["remarks"])


def host_time() -> Lines:
    yield from _head("call", "µs", "times `torch.add`")
    for row in rows_of("gpu"):
        if row["host_us"] and "T=64" in row["name"]:
            ratio = row["host_us"] / row["host_us_of_add"]
            yield _line(row["name"], format_us(row["host_us"]), f"{ratio:.1f}")


def cpu() -> Lines:
    yield from _head("workload", "seamops, ms", "eager, ms", "lead")
    for row in rows_of("cpu"):
        ours, eager = (row["us"][name] / 1000 for name in ("seamops", "eager"))
        lead = _verdict(row["us"], row["spread_us"])
        yield _line(
            f"{row['family']}: {row['name']}",
            f"{ours:.1f} ({row['share']:.0%})",
            f"{eager:.1f}",
            lead,
        )


def swept() -> dict[str, dict[str, dict[int, float]]]:
    """The share in each plot, on each of its lines, at each size."""
    plots: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for point in records("sweep")[0]["points"]:
        plots[point["plot"]][point["line"]][point["place"]] = point["share"]
    return plots


def slow_shapes() -> Lines:
    yield from _head("plot", "operator", "median share", "slow sizes", left=(0, 1, 3))
    for plot, lines in swept().items():
        if plot.endswith(("tokens", "ids")):  # most of these calls are too small to fill a card
            continue
        for line, shares in lines.items():
            usual = statistics.median(shares.values())
            slow = [
                f"{size} ({share:.0%})" for size, share in shares.items() if share < usual - 0.1
            ]
            if slow:
                yield _line(plot, line, f"{usual:.0%}", ", ".join(slow))


def scaling() -> Lines:
    pairs = records("sweep")[0]["scaling"]
    time, memory = (
        max((large[key] / small[key], name) for name, (small, large) in pairs.items() if small[key])
        for key in ("us", "peak_bytes")
    )
    yield (
        f"At ten times the work, none of {len(pairs)} workloads took more than {time[0]:.1f} times "
        f"the time ({time[1]}), or {memory[0]:.1f} times the memory."
    )


def awkward() -> Lines:
    yield from _head("input", "µs", "the ordinary one, µs")
    for name, times in records("sweep")[0]["awkward"].items():
        yield _line(name, format_us(times["us"]), format_us(times["ordinary_us"]))


def _layer_rows() -> dict[str, dict[str, Any]]:
    return {row["name"]: row["figures"] for each in records("layers") for row in each["layers"]}


def layers() -> Lines:
    yield from _head(
        "layer", "run by", "wall", "its spread", "seams", "launches", "peak, MiB", left=(0, 1)
    )
    order = ["stock", "compile", "liger", "seamops", "seamops, merged", "seamops, compiled"]
    for name, figures in _layer_rows().items():
        for place, contender in enumerate(sorted(figures, key=order.index)):
            keys = "wall_us", "wall_spread_us", "seams_us", "launches", "peak_mib"
            own = [figures[contender][key] for key in keys]
            cells = ("" if value is None else f"{value:.0f}" for value in own)
            yield _line(f"**{name}**" * (place == 0), _NAMES.get(contender, contender), *cells)


def _engines(is_whole: bool) -> dict[str, dict[str, Any]]:
    found = (engine for each in records("vllm") for engine in each["engines"])
    by_model = {each["model"]: each["batches"] for each in found if each["is_whole"] == is_whole}
    return {label: by_model[model] for model, label in _ENGINES.items() if model in by_model}


def _change(sides: dict[str, Any], key: str) -> str:
    stock, ours = sides["stock"][key], sides["seamops"][key]
    digits = int(stock < 100)
    return f"{stock:.{digits}f} → {ours:.{digits}f} ({ours / stock:.2f})"


def vllm_layers() -> Lines:
    yield from _head("model", "step", "seams, µs", "layer, µs", left=(0, 1))
    for model, batches in _engines(False).items():
        for place, (batch, sides) in enumerate(batches.items()):
            times = (_change(sides, key) for key in ("seams_us", "layer_us"))
            yield _line(model * (place == 0), batch, *times)


def vllm_whole() -> Lines:
    yield from _head("model", "step", "tokens a second", left=(0, 1))
    for model, batches in _engines(True).items():
        for place, (batch, sides) in enumerate(batches.items()):
            yield _line(model * (place == 0), batch, _change(sides, "tokens_a_second"))


def headline() -> Lines:
    yield from _head("times as fast as without seamops", "decoding", "prefill", "training")
    rows = _layer_rows()
    for label, model in (("Qwen3-8B", "dense"), ("Qwen3-30B-A3B", "MoE")):
        phases = (rows[f"{model}, {phase}"] for phase in ("decode", "prefill", "training"))
        gains = (each["stock"]["wall_us"] / each["seamops"]["wall_us"] for each in phases)
        yield _line(f"the layers of {label} in transformers", *(f"{gain:.2f}" for gain in gains))
    for model, batches in _engines(True).items():
        steps = (batches[batch] for batch in ("batch 1", "prefill 8192"))
        gains = (s["seamops"]["tokens_a_second"] / s["stock"]["tokens_a_second"] for s in steps)
        yield _line(f"the whole of {model}, in vLLM", *(f"{gain:.2f}" for gain in gains), "")
