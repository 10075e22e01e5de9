"""`EngramTable`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from seamops._bag import Bags, Mode
from seamops._embedding import bucket, embedding_fetch
from seamops._hooks import is_exporting
from seamops.engram import _all_to_all, _bag
from seamops.engram._fetch import LEAST_IDS_TO_SORT, Fetch, Gradient, LocalRoute
from seamops.engram._lookup import tracked
from seamops.engram._options import check_options
from seamops.engram._order import order_of
from seamops.engram._replicas import ReplicaCheck
from seamops.engram._shard import Sharding
from seamops.engram._storage import TableStorage

# A smaller fetch from GPU memory is over sooner than a hand-over to another stream.
_LEAST_BYTES_FOR_SIDE_STREAM = 2**20

_Result = TypeVar("_Result")


class EngramTable(TableStorage):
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

    _is_frozen_by_parent = _has_warned_of_parent = False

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
        is_fp8 = dtype.itemsize == 1
        out_dtype = out_dtype or (torch.bfloat16 if is_fp8 else dtype)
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
            out_dtype,
        )
        super().__init__(
            Sharding(num_rows, group, torch.empty(0, device=device).device, storage == "host"),
            [(dtype, dim), *([(scale_dtype, dim // (scale_block or dim))] if is_fp8 else [])],
            is_peer=transport == "peer" and group is not None,
        )
        self.out_dtype = out_dtype
        self._capacity = max_ids_per_rank
        self._grad_scale = 1 / self._sharding.ranks if grad_reduce == "mean" else 1.0
        self._is_trainable = not is_fp8 and transport != "peer"
        # What autograd and `torch.optim.Optimizer` see in the shard's place.
        with torch.inference_mode(False):  # or it could never be thawed
            self._anchor = torch.empty(0, device="cpu", requires_grad=self._is_trainable)
        self._replicas = ReplicaCheck()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replicas": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_replicas": ReplicaCheck()})

    def fetch(self, ids: Tensor) -> Fetch:
        """Starts fetching the rows, `[*ids.shape, dim]`, as they are now.

        A negative id gives zeros.
        """
        if not torch.compiler.is_compiling():
            return self._fetch(ids)
        # A compiled graph has one stream, on which a fetch from the host would hide behind nothing.
        overlaps = self._sharding.on_host and ids.is_cuda and not is_exporting()
        if overlaps or not self._is_traceable():
            return self._outside_graph(self._fetch, ids)
        fetch = Fetch(self._read(ids), LocalRoute(ids.clone(), self.num_rows))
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
        gradient = fetch._route.send_back(grad, 1.0)
        if self._sharding.group is not None:
            order_of(self._sharding.group).raise_recorded()
        return gradient

    def forward(self, ids: Tensor | Fetch) -> Tensor:
        """The rows for these ids, or of a fetch already started, under autograd."""
        if not torch.compiler.is_compiling():
            return self._look_up(ids)
        if not self._is_traceable() or (isinstance(ids, Fetch) and ids._done is not None):
            return self._outside_graph(self._look_up, ids)
        if isinstance(ids, Fetch):
            self._expect_own(ids)
            return ids.wait()
        return self._read(ids)

    def bag(
        self, ids: Tensor, offsets: Tensor, *, mode: Mode = "sum", weights: Tensor | None = None
    ) -> Tensor:
        """`embedding_bag` on this table, under autograd. It is collective if a fetch is."""
        pool, bags = functools.partial(_bag.bag, self), Bags(ids, offsets, mode, weights)
        if torch.compiler.is_compiling() and not self._is_traceable():
            return self._outside_graph(pool, bags)
        return pool(bags)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.clear(set_to_none)
        if self._parameters or self._modules:  # a subclass's
            super().zero_grad(set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> "EngramTable":
        self._anchor.requires_grad_(requires_grad and self._is_trainable)
        self._is_frozen_by_parent = False
        super().requires_grad_(requires_grad)  # for a subclass's parameters
        return self

    def extra_repr(self) -> str:
        return (
            f"{self.num_rows}, {self.dim}, dtype={self.weight.dtype}, local_rows={self.local_rows}"
        )

    def _expect_own(self, fetch: Fetch) -> None:
        if fetch._table is not self:
            raise RuntimeError("EngramTable: fetch is another table's, expected one of this table")

    def _is_traceable(self) -> bool:
        trains = torch.is_grad_enabled() and self._anchor.requires_grad
        return not trains and self._sharding.group is None

    def _outside_graph(self, method: Callable[[Any], _Result], argument: Any) -> _Result:
        if is_exporting():
            raise RuntimeError(
                "EngramTable: a table that is sharded or being trained cannot be exported; "
                "expected one with no group, frozen or under torch.no_grad()"
            )
        return torch.compiler.disable(method)(argument)

    def _fetch(self, ids: Tensor) -> Fetch:
        fetch = self._start(ids, keeps_ids=self._is_trainable)
        fetch._table = self
        if (
            self._sharding.group is not None
            and self._anchor.requires_grad
            and torch.is_grad_enabled()
        ):
            # Autograd runs nodes in the reverse of the order that they were made in. Only the
            # order of the fetches, and not that of their uses, is the same on every rank.
            fetch._tracked = tracked(fetch, self._anchor, self._gradients, self._grad_scale)
        return fetch

    def _look_up(self, ids: Tensor | Fetch) -> Tensor:
        trains = torch.is_grad_enabled() and self._anchor.requires_grad
        if isinstance(ids, Fetch):
            self._expect_own(ids)
            fetch, rows = ids, ids._hand_out(to_table=True)
        else:
            fetch = self._start(ids, keeps_ids=trains)
            rows = fetch._finish()
        if not trains:
            return rows
        if self._sharding.group is None:
            self._replicas.note_lookup(self)
        elif fetch._tracked is not None:
            return fetch._tracked
        return tracked(fetch, self._anchor, self._gradients, self._grad_scale)

    def _start(self, ids: Tensor, *, keeps_ids: bool) -> Fetch:
        """`keeps_ids` if the fetch may get a gradient."""
        sharding, stored = self._sharding, (self.weight, self.scales)
        if ids.device != sharding.device:
            raise RuntimeError(f"EngramTable: ids is on {ids.device}, expected {self.device}")
        exchanges = sharding.group is not None and self._peers is None
        aside = ids.is_cuda and (
            exchanges
            or sharding.on_host
            or ids.numel() * self.dim * self.out_dtype.itemsize >= _LEAST_BYTES_FOR_SIDE_STREAM
        )
        if aside or (keeps_ids and not exchanges):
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
        if sharding.on_host and ids.numel() >= LEAST_IDS_TO_SORT:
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

    def _parent_requires_grad(self, requires_grad: bool) -> None:
        was_frozen_itself = not (self._anchor.requires_grad or self._is_frozen_by_parent)
        self._anchor.requires_grad_(requires_grad and self._is_trainable)
        self._is_frozen_by_parent = not (requires_grad or was_frozen_itself)
        if was_frozen_itself and requires_grad and self._gradients.has_optimizer:
            self._warn_of_parent(
                "a parent module's requires_grad_() has thawed this table, which was frozen by "
                "itself; to keep it so, call table.requires_grad_(False) afterwards"
            )

    def _warn_if_frozen_by_parent(self) -> None:
        """A program may freeze its model in order to train only the tables."""
        if self._is_frozen_by_parent:
            self._warn_of_parent(
                "a parent module's requires_grad_(False) has frozen this table; to train it, call "
                "table.requires_grad_(), and to say that this is meant, table.requires_grad_(False)"
            )

    def _warn_of_parent(self, problem: str) -> None:
        if not self._has_warned_of_parent:
            self._has_warned_of_parent = True
            warnings.warn(f"EngramTable: {problem}", stacklevel=3)

    def _parent_zero_grad(self, set_to_none: bool) -> None:
        self._gradients.clear_for_parent(set_to_none)

    def _summed_gradient(self) -> tuple[Tensor, Tensor] | None:
        """The rows and ids of all backward passes since `zero_grad`, if there were any."""
        whole = self._gradients.summed()
        return None if whole is None else (whole.rows, whole.ids)

    def _before_step(self) -> None:
        """Raises or warns if a step would not train the table as the program means it to."""
        if self._anchor.requires_grad:
            self._gradients.expect_whole()
        elif not self._gradients:
            self._warn_if_frozen_by_parent()
        if self._sharding.group is not None:
            order_of(self._sharding.group).raise_recorded()
        elif self._gradients:
            self._replicas.warn_once(self)
