"""A fetch in flight, and the side stream that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from seamops._embedding import scaled_embedding_grad

Gradient = tuple[Tensor, Tensor, Tensor]  # as `embedding_grad` gives it

# A GPU reads host memory much faster in ascending order, which from here on pays for the sort.
LEAST_IDS_TO_SORT = 2**14


class Route(Protocol):
    """Where a fetch's rows came from, so that their gradient can be sent to the owning ranks."""

    def tensors(self) -> tuple[Tensor, ...]: ...

    def send_back(self, grad: Tensor, scale: float) -> Gradient: ...


@dataclass
class LocalRoute:
    ids: Tensor
    num_rows: int

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.ids,)

    def send_back(self, grad: Tensor, scale: float) -> Gradient:
        return scaled_embedding_grad(grad, self.ids, self.num_rows, scale)


class Fetch:
    """Rows on their way, from `EngramTable.fetch`."""

    _tracked: Tensor | None = None  # the rows under autograd, of a sharded table
    _version: int | None = None  # of the rows, when they were last handed out
    _went_to_table = False
    _sequences: Any = None  # of the tokens, if a layer's `prefetch` started it

    def __init__(self, rows: Tensor, route: Route, fault: RuntimeError | None = None) -> None:
        self._rows, self._route, self._fault = rows, route, fault
        self._table: object = None
        self._done: torch.cuda.Event | None = None

    def wait(self) -> Tensor:
        """The rows, for use on the current stream.

        Raises:
            RuntimeError: once, if an id was bad. After that the rows come, with zeros for it.
        """
        return self._finish() if torch.compiler.is_compiling() else self._hand_out(to_table=False)

    def _hand_out(self, *, to_table: bool) -> Tensor:
        """Every caller gets the same memory, so one's edit in place must not reach the next."""
        rows = self._finish()
        version = None if rows.is_inference() else rows._version
        if self._version is not None and version != self._version:
            is_recomputed = torch._C._current_graph_task_id() != -1
            if is_recomputed or (to_table and self._went_to_table):
                raise RuntimeError(
                    "EngramTable: this fetch's rows were changed in place and are now used again, "
                    "as activation checkpointing does; expected a clone() to be changed"
                )
        self._version, self._went_to_table = version, to_table
        return rows

    def _finish(self) -> Tensor:
        if self._done is not None:
            self._join()
        if self._fault is not None:
            fault, self._fault = self._fault, None
            raise fault
        return self._rows

    def _join(self) -> None:
        if self._done is None:
            return
        stream = torch.cuda.current_stream(self._rows.device)
        stream.wait_event(self._done)
        for tensor in (self._rows, *self._route.tensors()):
            tensor.record_stream(stream)


class SideStream:
    """Runs fetches in order, after what the caller's stream has been given so far."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._is_captured = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SideStream, ()  # a copy of a table has a stream of its own

    def start(self, fetch: Callable[[], Fetch], ids: Tensor, *read: Tensor | None) -> Fetch:
        """`fetch` reads `ids` and `read`.

        The ids are a copy, since a caller may overwrite its own.
        """
        if self._stream is None or self._stream.device != ids.device:
            # A high priority gets the fetch an SM as soon as a long kernel frees one.
            self._stream = torch.cuda.Stream(ids.device, priority=-1)
        self._stream.wait_stream(torch.cuda.current_stream(ids.device))
        self._is_captured = torch.cuda.is_current_stream_capturing()
        for tensor in (ids, *read):
            if tensor is not None and tensor.is_cuda:
                tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            started = fetch()
            started._done = self._stream.record_event()
        return started

    def join(self) -> None:
        """Puts what the caller does next after every fetch so far. A graph orders only its own."""
        if (
            self._stream is not None
            and self._is_captured == torch.cuda.is_current_stream_capturing()
        ):
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
