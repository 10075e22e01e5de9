"""Fetches rows of a sharded table by all-to-all collectives, and sends their gradients back.

Each rank sends its distinct ids to the ranks that own them, and gets their rows in return. A slot
here is a place in the list of ids that one rank sends. With `max_ids_per_rank` that list has a
fixed size, and its unused slots are padding.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seamops._embedding import bucket, embedding_fetch, embedding_grad, scaled_embedding_grad
from seamops._runtime import check_faults, deferred_faults
from seamops.engram._fetch import Fetch, Gradient
from seamops.engram._order import order_of
from seamops.engram._shard import Sharding


@dataclass
class Exchange:
    """Who asked whom for which rows in one fetch. It is the `Route` of that fetch's gradient."""

    group: Any
    number: int  # among the group's fetches
    own_rows: int
    places: Tensor  # for each id, its slot among this rank's requests
    sources: Tensor | None  # with a fixed size: for each slot, its distinct id's number
    asked: list[int]  # how many slots this rank sends each rank
    served: list[int]  # and gets from each
    served_ids: Tensor

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(filter(torch.is_tensor, (self.places, self.sources, self.served_ids)))  # type: ignore[arg-type]

    def send_back(self, grad: Tensor, scale: float) -> Gradient:
        slots = sum(self.asked)
        with deferred_faults():
            sums = embedding_grad(grad, self.places, slots)[0]
            sums = sums[:slots] if self.sources is None else embedding_fetch(sums, self.sources)
        return self.send_sums(sums, scale)

    def send_sums(self, sums: Tensor, scale: float) -> Gradient:
        """`sums` has the fp32 gradient of each slot."""
        for tensor in self.tensors() if sums.is_cuda else ():
            tensor.record_stream(torch.cuda.current_stream(sums.device))
        ids = order_of(self.group).checked(self.number, self.served_ids, self.group)
        with deferred_faults():
            received = _all_to_all(sums, self.asked, self.served, self.group)
            return scaled_embedding_grad(received, ids, self.own_rows, scale)


def fetch(
    sharding: Sharding,
    weight: Tensor,
    scales: Tensor | None,
    out_dtype: torch.dtype,
    capacity: int | None,
    ids: Tensor,
) -> Fetch:
    rows, scales, route, fault = exchange(sharding, weight, scales, out_dtype, capacity, ids)
    with deferred_faults():
        rows = embedding_fetch(rows, route.places, scales=scales, out_dtype=out_dtype)
    return Fetch(rows, route, fault)


def exchange(
    sharding: Sharding,
    weight: Tensor,
    scales: Tensor | None,
    dtype: torch.dtype,
    capacity: int | None,
    ids: Tensor,
) -> tuple[Tensor, Tensor | None, Exchange, RuntimeError | None]:
    """A row for each slot, in `dtype` or as fp8 with scales; the way back; and any fault."""
    group, ranks = sharding.group, sharding.ranks
    number, fault = order_of(group).next_number(), None
    with deferred_faults():
        try:
            buckets = bucket(ids, sharding.num_rows, ranks, capacity)
        except RuntimeError as error:
            # A bad value on a CPU. The others are waiting, so go on with it as padding.
            buckets = bucket(ids, sharding.num_rows, ranks, capacity, lenient=True)
            fault = error
        requests, counts, places, sources = buckets

        if capacity is not None:
            asked = served = [capacity] * ranks
        else:
            theirs = _all_to_all(counts, [1] * ranks, [1] * ranks, group)
            asked, served = torch.stack((counts, theirs)).tolist()
            fault = fault or _recorded_fault(ids.device)
        served_ids = _all_to_all(requests[: sum(asked)], asked, served, group)

        if scales is None:
            sent = embedding_fetch(weight, served_ids, out_dtype=dtype)
            rows = _all_to_all(sent, served, asked, group)
        else:
            packed = _all_to_all(_pack(weight, scales, served_ids), served, asked, group)
            rows, scales = _unpack(packed, weight, scales)
    route = Exchange(group, number, len(weight), places, sources, asked, served, served_ids)
    return rows, scales, route, fault


def _recorded_fault(device: torch.device) -> RuntimeError | None:
    try:
        check_faults(device)
    except RuntimeError as fault:
        return fault
    return None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    out = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(out, rows, received, sent, group)
    return out


def _pack(weight: Tensor, scales: Tensor, ids: Tensor) -> Tensor:
    """fp8 rows travel as they are, each followed by its scales. As bytes, which gloo insists on."""
    pitch = _aligned(weight.shape[1]) + _aligned(scales.shape[1] * scales.element_size())
    packed = ids.new_empty(len(ids), pitch, dtype=torch.uint8)
    for table, part in zip((weight, scales), _unpack(packed, weight, scales), strict=True):
        embedding_fetch(table.view(torch.uint8), ids, out=part.view(torch.uint8))
    return packed


def _unpack(packed: Tensor, weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    after = packed[:, _aligned(weight.shape[1]) :].view(scales.dtype)
    return packed[:, : weight.shape[1]].view(weight.dtype), after[:, : scales.shape[1]]


def _aligned(size: int) -> int:
    return -(-size // 8) * 8
