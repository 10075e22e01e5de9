"""The benchmark rows of the operators on one level of sequences, beside PyTorch's nearest form."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import seamops
from seamops._kit import operators
from seamops._kit.bench.workload import Inputs, Target, Workload, calling
from seamops._kit.jagged.case import Case
from seamops._kit.jagged.reference import lengths_to_offsets

_CASES = {
    "B=1024 L=1024 D=256": Case(1024, (1024,), 256),
    "skewed B=256 L=8192 D=256": Case(256, (8192,), 256, skew=6),
    "B=16384 L=256 D=64": Case(16384, (256,), 64),
}
_BAGS = {
    "B=32768 L=32 H=256": Case(32768, (32,), 256),
    "skewed B=512 L=8192 H=256": Case(512, (8192,), 256, skew=6),
    "B=32768 L=128 H=64": Case(32768, (128,), 64),
}
_TABLE_BYTES = 2**30

Make = Callable[[Case, torch.device, int], Inputs]


def concat_rows(device: torch.device) -> list[Workload]:
    return _rows("jagged_concat", "concat", _CASES, _pair, _concat, device)


def split_rows(device: torch.device) -> list[Workload]:
    return _rows("jagged_split", "split", _CASES, _joined, _split, device)


def select_rows(device: torch.device) -> list[Workload]:
    return _rows("jagged_select", "select", _CASES, _selection, _select, device)


def reduce_rows(device: torch.device) -> list[Workload]:
    one = {"one sequence L=2^20 D=256": Case(1, (2**20,), 256)}
    first = dict([next(iter(_CASES.items()))])
    largest = functools.partial(_sequences, mode="max")
    return [
        *_rows("jagged_reduce", "sum", _CASES | one, _sequences, _reduce, device),
        *_rows("jagged_reduce", "max", first, largest, _reduce, device),
    ]


def bag_rows(device: torch.device) -> list[Workload]:
    return _rows("embedding_bag", "bag", _BAGS, _bags, _bag, device)


def of_case(case: Case, device: torch.device) -> dict[str, Workload]:
    """For a sweep: a row for each of the three kernels."""
    kinds: list[tuple[str, str, Make, Callable[..., Any]]] = [
        ("jagged_concat", "concat", _pair, _concat),
        ("jagged_reduce", "sum", _sequences, _reduce),
        ("embedding_bag", "bag", _bags, _bag),
    ]
    return {
        title: _rows(name, title, {"": case}, make, eager, device)[0]
        for name, title, make, eager in kinds
    }


def _rows(
    name: str,
    title: str,
    cases: dict[str, Case],
    make: Make,
    eager: Callable[..., Any],
    device: torch.device,
) -> list[Workload]:
    return [
        Workload(
            f"{title}, {label}",
            Target(share=0.88).on(device),
            functools.partial(make, case, device),
            lambda inputs: operators.find(name).bytes_moved(_after_call(name, inputs)),
            functools.partial(_verify, name),
            {"seamops": calling(getattr(seamops, name)), "eager": calling(eager)},
        )
        for label, case in cases.items()
    ]


def _after_call(name: str, inputs: Inputs) -> Inputs:
    operator = operators.find(name)
    results = getattr(seamops, name)(**inputs)
    results = [results] if isinstance(results, Tensor) else results
    fields = inputs | {"mode_kind": inputs.get("mode", "sum")}
    return operator.defaults | fields | dict(zip(operator.outputs, results, strict=True))


def _verify(name: str, inputs: Inputs) -> None:
    args = _after_call(name, inputs)
    seamops.synchronize()
    operators.find(name).judge(args, args)


# ---- Inputs ----


def _sequences(case: Case, device: torch.device, seed: int, mode: str = "sum") -> Inputs:
    args = case.arguments(True, device, seed)
    return {"values": args["values"], "offsets": args["offsets"][0], "mode": mode}


def _joined(case: Case, device: torch.device, seed: int) -> Inputs:
    """A quarter of each sequence is b's."""
    values, offsets, _ = _sequences(case, device, seed).values()
    b_offsets = lengths_to_offsets(offsets.diff() // 4)
    b_length = int(b_offsets[-1])
    return {
        "values": values,
        "a_offsets": offsets - b_offsets,
        "b_offsets": b_offsets,
        "a_length": len(values) - b_length,
        "b_length": b_length,
    }


def _pair(case: Case, device: torch.device, seed: int) -> Inputs:
    values, a_offsets, b_offsets, *lengths = _joined(case, device, seed).values()
    a, b = values.split(lengths)
    return {"a": a, "a_offsets": a_offsets, "b": b, "b_offsets": b_offsets}


def _selection(case: Case, device: torch.device, seed: int) -> Inputs:
    """Every sequence once, so that the floor reads each row."""
    values, offsets, _ = _sequences(case, device, seed).values()
    indices = torch.randperm(case.batch, generator=torch.Generator().manual_seed(0)).to(device)
    return {"values": values, "offsets": offsets, "indices": indices, "total_length": len(values)}


def _bags(case: Case, device: torch.device, seed: int) -> Inputs:
    """No id comes twice, so that no cache helps."""
    (offsets,) = case.offsets(device)
    rows = max(_TABLE_BYTES // (case.width * case.dtype.itemsize), int(offsets[-1]))
    generator = torch.Generator(device).manual_seed(seed)
    ids = torch.randperm(rows, generator=generator, device=device)[: int(offsets[-1])].clone()
    table = torch.empty(rows, case.width, dtype=case.dtype, device=device)
    return {"table": table.uniform_(-1, 1, generator=generator), "ids": ids, "offsets": offsets}


# ---- PyTorch, with no host sync ----


def _shifted(shifts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """Each row's number plus its sequence's shift."""
    each = shifts.repeat_interleave(offsets.diff(), output_size=rows)
    return each + torch.arange(rows, device=shifts.device)


def _concat(a: Tensor, a_offsets: Tensor, b: Tensor, b_offsets: Tensor) -> tuple[Tensor, Tensor]:
    out = a.new_empty(len(a) + len(b), a.shape[1])
    out.index_copy_(0, _shifted(b_offsets[:-1], a_offsets, len(a)), a)
    out.index_copy_(0, _shifted(a_offsets[1:], b_offsets, len(b)), b)
    return out, a_offsets + b_offsets


def _split(
    values: Tensor, a_offsets: Tensor, b_offsets: Tensor, a_length: int, b_length: int
) -> tuple[Tensor, Tensor]:
    return (
        values.index_select(0, _shifted(b_offsets[:-1], a_offsets, a_length)),
        values.index_select(0, _shifted(a_offsets[1:], b_offsets, b_length)),
    )


def _select(
    values: Tensor, offsets: Tensor, indices: Tensor, total_length: int
) -> tuple[Tensor, Tensor]:
    new_offsets = lengths_to_offsets(offsets.diff()[indices])
    rows = _shifted(offsets[indices] - new_offsets[:-1], new_offsets, total_length)
    return values.index_select(0, rows), new_offsets


def _reduce(values: Tensor, offsets: Tensor, mode: str) -> Tensor:
    return torch.segment_reduce(values, mode, offsets=offsets, unsafe=True)


def _bag(table: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    """What `nn.EmbeddingBag` calls."""
    return torch.nn.functional.embedding_bag(
        ids, table, offsets, mode="sum", include_last_offset=True
    )
