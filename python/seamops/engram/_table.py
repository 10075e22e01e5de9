"""`EngramTable`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from seamops._embedding import bucket, embedding_fetch, embedding_grad
from seamops.engram import _all_to_all, _safetensors
from seamops.engram._fetch import Fetch, Gradient, LocalRoute, SideStream
from seamops.engram._options import check_options
from seamops.engram._peer import Peers
from seamops.engram._shard import Sharding

# A smaller fetch from GPU memory is over sooner than a hand-over to another stream.
_LEAST_BYTES_FOR_SIDE_STREAM = 2**20
# A GPU reads host memory much faster in ascending order, which from here on pays for the sort.
_LEAST_IDS_TO_SORT = 2**14


class EngramTable(nn.Module):
    """An embedding table that starts as zeros, and may be sharded over ranks or kept on the host.

    The shard, `weight`, is no parameter or buffer, so DDP, FSDP2 and `to(dtype)` leave it alone.
    Train it with `seamops.optim`. docs/engram.md has the full contract.

    Args:
        dtype: fp32, fp16 or bf16, or for inference fp8.
        device: where the ids and the fetched rows are.
        storage: "host" keeps the shard in pinned host memory.
        group: the process group to shard over. With none it is one local table.
        transport: "all_to_all" is collective. "peer", for inference on one machine, is not.
        max_ids_per_rank: the most distinct ids that one rank asks of one owner in a fetch. With it
            every buffer has a fixed size, and there is no host sync.
        grad_reduce: whether autograd's gradients are averaged or summed over the ranks.
        scale_block, scale_dtype: an fp8 table has an fp32 or e8m0 scale for each so many elements.
        out_dtype: of the fetched rows. By default `dtype`, or bf16 for fp8.
    """

    def __init__(
        self,
        num_rows: int,
        dim: int,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        storage: Literal["device", "host"] = "device",
        group: Any = None,
        transport: Literal["all_to_all", "peer"] = "all_to_all",
        max_ids_per_rank: int | None = None,
        grad_reduce: Literal["mean", "sum"] = "mean",
        scale_block: int | None = None,
        scale_dtype: torch.dtype = torch.float32,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        is_fp8 = dtype.itemsize == 1
        self.num_rows, self.dim = num_rows, dim
        self.out_dtype = out_dtype or (torch.bfloat16 if is_fp8 else dtype)
        check_options(
            num_rows,
            dim,
            dtype,
            storage,
            transport,
            max_ids_per_rank,
            grad_reduce,
            scale_block,
            scale_dtype,
            self.out_dtype,
        )
        self._sharding = Sharding(
            num_rows, group, torch.empty(0, device=device).device, storage == "host"
        )
        self._capacity = max_ids_per_rank
        self._grad_scale = 1 / self._sharding.ranks if grad_reduce == "mean" else 1.0
        self._side_stream = SideStream()
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._is_trainable = not is_fp8 and transport != "peer"
        # What autograd and `torch.optim.Optimizer` see in the shard's place.
        self._anchor = torch.empty(0, device="cpu", requires_grad=self._is_trainable)

        parts = [(dtype, dim), *([(scale_dtype, dim // (scale_block or dim))] if is_fp8 else [])]
        self._peers = (
            Peers(self._sharding, parts) if transport == "peer" and group is not None else None
        )
        own = self._peers.own if self._peers else [self._sharding.zeros(*part) for part in parts]
        self.weight: Tensor = own[0]
        self.scales: Tensor | None = own[1] if is_fp8 else None

    @property
    def local_rows(self) -> range:
        """The rows that this rank owns, and holds in `weight`."""
        return self._sharding.rows

    @property
    def device(self) -> torch.device:
        return self._sharding.device

    def write(self, rows: Tensor, start: int = 0, *, scales: Tensor | None = None) -> None:
        """Sets the global rows from `start`, of which each rank keeps those that it owns.

        An fp8 table takes fp8 rows and their `scales`. With the peer transport it is collective.
        """
        with self._changing():
            self._write(rows, start, scales)

    def load_safetensors(
        self,
        paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        key: str,
        *,
        scales_key: str | None = None,
    ) -> None:
        """Fills the table from `key` in one file, or in several whose rows follow each other.

        Each rank reads only its own rows, a part at a time.
        """
        with self._changing():
            for start, rows, scales in _safetensors.own_parts(
                paths, key, scales_key, self._sharding
            ):
                self._write(rows, start, scales)

    def fetch(self, ids: Tensor) -> Fetch:
        """Starts fetching the rows, `[*ids.shape, dim]`, as they are now.

        A negative id gives zeros.
        """
        if ids.device != self.device:
            raise RuntimeError(f"EngramTable: ids is on {ids.device}, expected {self.device}")
        fetch = self._start(ids)
        fetch._table = self
        return fetch

    def fetch_grad(self, grad: Tensor, fetch: Fetch) -> Gradient:
        """`embedding_grad`'s results for this rank's rows, summed over all ranks. It is collective.

        The ids count from `local_rows.start`.
        """
        self._expect_own(fetch)
        if not self._is_trainable:
            raise RuntimeError("EngramTable: an fp8 or peer table has no gradient")
        fetch._join()
        return fetch._route.send_back(grad, 1.0)

    def forward(self, ids: Tensor | Fetch) -> Tensor:
        """The rows for these ids, or of a fetch already started, under autograd."""
        trains = torch.is_grad_enabled() and self._anchor.requires_grad
        if torch.compiler.is_compiling():
            if trains or self._sharding.group is not None or isinstance(ids, Fetch):
                return torch.compiler.disable(self.forward)(ids)
            return self._read(ids)
        fetch = ids if isinstance(ids, Fetch) else self.fetch(ids)
        self._expect_own(fetch)
        return _Lookup.apply(self._anchor, self, fetch) if trains else fetch.wait()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients = []

    def requires_grad_(self, requires_grad: bool = True) -> "EngramTable":
        self._anchor.requires_grad_(requires_grad and self._is_trainable)
        return self

    def extra_repr(self) -> str:
        return (
            f"{self.num_rows}, {self.dim}, dtype={self.weight.dtype}, local_rows={self.local_rows}"
        )

    def _expect_own(self, fetch: Fetch) -> None:
        if fetch._table is not self:
            raise RuntimeError("EngramTable: fetch is another table's, expected one of this table")

    def _start(self, ids: Tensor) -> Fetch:
        sharding, stored = self._sharding, (self.weight, self.scales)
        exchanges = sharding.group is not None and self._peers is None
        size = ids.numel() * self.dim * self.out_dtype.itemsize
        aside = ids.is_cuda and (
            exchanges or sharding.on_host or size >= _LEAST_BYTES_FOR_SIDE_STREAM
        )
        if aside or (self._is_trainable and not exchanges):
            ids = ids.clone()  # they are read later, and the caller may overwrite its own at once
        if exchanges:
            exchange = functools.partial(
                _all_to_all.fetch, sharding, *stored, self.out_dtype, self._capacity, ids
            )
            return self._side_stream.start(exchange, ids, *stored) if aside else exchange()

        route = LocalRoute(ids, self.num_rows)
        if not ids.is_cuda:
            try:
                return Fetch(self._read(ids), route)
            except RuntimeError as fault:
                route.ids = ids.masked_fill(ids >= self.num_rows, -1)
                return Fetch(self._read(route.ids), route, fault)
        if sharding.on_host and ids.numel() >= _LEAST_IDS_TO_SORT:
            # Sorted here, since beside a matmul each of the sort's kernels would wait for an SM.
            requests, _, places, _ = bucket(ids, self.num_rows, 1)
            return self._side_stream.start(
                lambda: Fetch(embedding_fetch(self._read(requests), places), route),
                requests,
                places,
            )
        if aside:
            return self._side_stream.start(lambda: Fetch(self._read(ids), route), ids, *stored)
        return Fetch(self._read(ids), route)

    def _read(self, ids: Tensor) -> Tensor:
        if self._peers is not None:
            return self._peers.read(ids, self.out_dtype)
        return embedding_fetch(self.weight, ids, scales=self.scales, out_dtype=self.out_dtype)

    def _summed_gradient(self) -> tuple[Tensor, Tensor] | None:
        """The rows and ids of all backward passes since `zero_grad`, if there were any."""
        if len(self._gradients) > 1:
            rows, ids = map(torch.cat, zip(*self._gradients, strict=True))
            self._gradients = [embedding_grad(rows, ids, len(self.weight))[:2]]
        return self._gradients[0] if self._gradients else None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Orders a change by PyTorch's own copies after every fetch so far, and before the next."""
        self._side_stream.join()
        self._sharding.settle()
        if self._peers is not None:
            self._peers.meet()
        try:
            with torch.no_grad():
                yield
        finally:
            if self._peers is not None:
                self._peers.meet()

    def _write(self, rows: Tensor, start: int, scales: Tensor | None) -> None:
        if rows.dim() != 2 or start < 0 or start + len(rows) > self.num_rows:
            raise RuntimeError(
                f"EngramTable: rows has shape {list(rows.shape)} from row {start}, expected [n, "
                f"{self.dim}] within {self.num_rows} rows"
            )
        if (scales is None) != (self.scales is None):
            raise RuntimeError("EngramTable: scales are expected with an fp8 table, and only then")
        pairs = [("rows", rows, self.weight)]
        if scales is not None and self.scales is not None:
            pairs.append(
                (
                    "scales",
                    scales.view(self.scales.dtype) if scales.dtype == torch.uint8 else scales,
                    self.scales,
                )
            )
        for name, given, own in pairs:
            if list(given.shape) != (shape := [len(rows), own.shape[1]]):
                raise RuntimeError(
                    f"EngramTable: {name} has shape {list(given.shape)}, expected {shape}"
                )
            if given.dtype != own.dtype and 1 in (given.element_size(), own.element_size()):
                raise RuntimeError(
                    f"EngramTable: {name} has dtype {given.dtype}, expected {own.dtype}"
                )
        first, stop = (
            max(start, self.local_rows.start),
            min(start + len(rows), self.local_rows.stop),
        )
        for _, given, own in pairs if first < stop else ():
            own[first - self.local_rows.start :][: stop - first].copy_(
                given[first - start : stop - start]
            )

    def _stored(self) -> dict[str, Tensor]:
        return {"weight": self.weight} | ({} if self.scales is None else {"scales": self.scales})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "EngramTable":
        """The shard follows a move to another device, but keeps its dtype."""
        device = fn(torch.empty(0, device=self.device)).device
        if device == self.device:
            return self
        if self._peers is not None:
            raise RuntimeError("EngramTable: a peer table cannot move; make it on its device")
        with self._changing():
            self._sharding = dataclasses.replace(self._sharding, device=device)
            for name, old in self._stored().items():
                new = self._sharding.zeros(old.dtype, old.shape[1])
                setattr(self, name, new if old.is_meta else new.copy_(old))
        self._gradients = []
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update(
            {prefix + name: self._sharding.saved(own) for name, own in self._stored().items()}
        )

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state: dict[str, Any],
        prefix: str,
        _metadata: Any,
        _strict: bool,
        missing: list[str],
        unexpected: list[str],
        _errors: list[str],
    ) -> None:
        own = {prefix + name: tensor for name, tensor in self._stored().items()}
        missing += [key for key in own if key not in state]
        unexpected += [key for key in state if key.startswith(prefix) and key not in own]
        parts = {
            key: self._sharding.own_part(key, state[key], own[key]) for key in own if key in state
        }
        with self._changing():
            for key, part in parts.items():
                own[key].copy_(part)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, table: EngramTable, fetch: Fetch) -> Tensor:
        ctx.table, ctx.route = table, fetch._route
        return fetch.wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:  # type: ignore[override]
        ctx.table._gradients.append(ctx.route.send_back(grad.detach(), ctx.table._grad_scale)[:2])
        return None, None, None
