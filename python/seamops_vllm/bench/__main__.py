"""Times a layer's kernels, and a whole model's tokens a second, with and without the plugin."""

import argparse
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from seamops_vllm.bench import engine
from seamops_vllm.bench.models import MODELS, Model
from seamops_vllm.bench.timeline import Layer, kind_of

FORMAT_VERSION = 1
_LAYERS = 4
_ROUNDS = 3


class Pair:
    """A stock engine and one with the plugin."""

    def __init__(self, name: str, is_whole: bool, options: dict[str, Any]) -> None:
        self.name, self.is_whole = name, is_whole
        model: Model = MODELS[name]
        if not is_whole:
            model = model.resized(num_hidden_layers=_LAYERS, vocab_size=4096)
        context = multiprocessing.get_context("spawn")
        self.record: dict[str, Any] = {"model": name, "is_whole": is_whole, "batches": {}}
        self._pipes, self._processes = [], []
        for with_plugin in (False, True):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=engine.serve, args=(theirs, model, with_plugin, options)
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def wait(self) -> None:
        _, (setting, seams) = (pipe.recv() for pipe in self._pipes)
        self.record.update(setting=setting, fused=seams)
        print(f"{self.name} on {setting}; seamops runs {', '.join(seams) or 'nothing'}", flush=True)

    def in_turns(self, method: str, batch: str) -> list[list[Any]]:
        """Each engine's results. A card's clock drifts, so neither has all its rounds first."""
        results: list[list[Any]] = [[], []]
        for pipe, own in list(zip(self._pipes, results, strict=True)) * _ROUNDS:
            pipe.send((method, batch))
            own.append(pipe.recv())
        return results

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def show_layers(pair: Pair, with_kernels: bool) -> None:
    for batch in engine.BATCHES:
        stock, ours = (_middle(rounds) for rounds in pair.in_turns("layer", batch))
        pair.record["batches"][batch] = {
            side: {"layer_us": layer.time, "seams_us": layer.seams}
            for side, layer in (("stock", stock), ("seamops", ours))
        }
        print(
            f"{pair.name:12} {batch:13}"
            f" seams {stock.seams:6.1f} -> {ours.seams:6.1f} us ({ours.seams / stock.seams:.2f})"
            f"  layer {stock.time:7.1f} -> {ours.time:7.1f} us ({ours.time / stock.time:.2f})",
            flush=True,
        )
        for side, layer in (("stock", stock), ("seamops", ours)) if with_kernels else ():
            for name, (time, count) in layer.kernels.items():
                print(f"    {side:8}{kind_of(name):10}{time:8.1f} us  x{count:<4.1f} {name[:100]}")


def _middle(rounds: list[Layer]) -> Layer:
    return sorted(rounds, key=lambda layer: layer.time)[len(rounds) // 2]


def show_whole(pair: Pair) -> None:
    for batch in engine.BATCHES:
        stock, ours = map(statistics.median, pair.in_turns("tokens_a_second", batch))
        pair.record["batches"][batch] = {
            side: {"tokens_a_second": rate} for side, rate in (("stock", stock), ("seamops", ours))
        }
        print(
            f"{pair.name:12} {batch:13}"
            f" whole model {stock:.1f} -> {ours:.1f} tokens a second ({ours / stock - 1:+.1%})",
            flush=True,
        )


def measure(pairs: list[Pair], with_kernels: bool) -> list[str]:
    """Names the models whose engine stopped, which do not cost the others their figures."""

    def show(pair: Pair) -> None:
        show_whole(pair) if pair.is_whole else show_layers(pair, with_kernels)

    failed: list[Pair] = []
    for step in (Pair.wait, show):  # none is timed while another is starting
        for pair in [each for each in pairs if each not in failed]:
            try:
                step(pair)
            except (EOFError, ConnectionError):
                pair.stop()
                failed.append(pair)
    return [pair.name for pair in failed]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m seamops_vllm.bench", description=__doc__)
    models: dict[str, Any] = {"nargs": "*", "choices": MODELS, "metavar": "MODEL"}
    parser.add_argument("--layers", default=list(MODELS), help="default: %(default)s", **models)
    parser.add_argument("--whole", default=["dense-block"], help="default: %(default)s", **models)
    parser.add_argument("--kernels", action="store_true", help="list each layer's kernels")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument(
        "--together", type=int, default=2, metavar="N", help="models that start at once"
    )
    parser.add_argument(
        "--options", type=json.loads, default={}, metavar="JSON", help="more for vllm.LLM"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(argv)
    if options.together < 1:
        parser.error(f"--together is {options.together}, expected at least 1")
    if not (importlib.util.find_spec("vllm") and torch.cuda.is_available()):
        sys.exit("This needs vLLM and an NVIDIA GPU")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

    jobs = [(name, False) for name in options.layers] + [(name, True) for name in options.whole]
    failed, records = [], []
    for at in range(0, len(jobs), options.together):
        pairs = [Pair(*job, options.options) for job in jobs[at : at + options.together]]
        try:
            failed += measure(pairs, options.kernels)
        finally:
            for pair in pairs:
                pair.stop()
        records += [pair.record for pair in pairs if pair.record["batches"]]
        if options.json:
            record = {"format_version": FORMAT_VERSION, "engines": records}
            options.json.write_text(json.dumps(record, indent=1))
    if failed:
        sys.exit(f"An engine of {', '.join(failed)} stopped; its error is above")


if __name__ == "__main__":
    main()
