"""Steps that all ranks take together, so that an error on any rank is raised on all of them."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_TIME_TO_CONNECT = timedelta(minutes=5)
# One rank may write for much longer than another. A rank that dies is noticed at once.
_TIME_TO_WRITE = timedelta(days=1)


@dataclass(frozen=True)
class _Failure:
    """What other ranks learn of an exception, which may itself not pickle."""

    message: str
    kind: type[Exception]
    errno: int | None

    @staticmethod
    def of(error: Exception) -> "_Failure":
        if isinstance(error, OSError):
            kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
            return _Failure(str(error), kind, error.errno)
        return _Failure(f"{type(error).__name__}: {error}", RuntimeError, None)

    def error(self, rank: int) -> Exception:
        error = self.kind(f"on rank {rank}: {self.message}")
        if isinstance(error, OSError):
            error.errno = self.errno
        return error


class Ranks:
    """The members of a process group, or this process alone if there is none."""

    def __init__(self, group: Any) -> None:
        self.index, self.count = 0, 1
        if dist.is_initialized():
            self.index, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.index < 0:
            raise RuntimeError("a checkpoint's group does not include this rank")
        self._group = group

    def each(self, action: Callable[[], T]) -> list[T]:
        """Runs `action` on every rank. Each gets all the results, or raises if any rank did."""
        try:
            own = action()
        except Exception as error:
            self._gather(_Failure.of(error))
            raise
        results = self._gather(own)
        for rank, result in enumerate(results):
            if isinstance(result, _Failure):
                raise result.error(rank)
        return results

    def first(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on rank 0. Every rank gets the result, or the error."""
        return self.each(action if self.index == 0 else lambda: None)[0]

    def _gather(self, own: Any) -> list[Any]:
        results = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(results, own, self._group)
        return results


class SideRanks(Ranks):
    """The same ranks on gloo connections of their own, for use beside training's collectives.

    `dist.new_group` would need ranks outside `group` to take part, and would outlive the save.
    """

    def __init__(self, group: Any, unique_name: str) -> None:
        super().__init__(group)
        self._gloo: Any = None
        self._name = unique_name

    def connect(self) -> None:
        if self.count > 1:
            group: Any = self._group or dist.group.WORLD
            prefix = f"seamops/{self._name}"
            store = dist.PrefixStore(prefix, group.get_group_store())  # type: ignore[attr-defined]
            self._gloo = dist.ProcessGroupGloo(store, self.index, self.count, _TIME_TO_CONNECT)

    def close(self) -> None:
        """Ends gloo's threads, which abort the process if they still work when Python exits."""
        self._gloo = None

    def _gather(self, own: Any) -> list[Any]:
        if self.count == 1:
            return [own]
        data = torch.frombuffer(bytearray(pickle.dumps(own)), dtype=torch.uint8)
        sizes = self._gather_tensors(torch.tensor([len(data)], device="cpu"))
        padded = data.new_zeros(max(map(int, sizes)))
        padded[: len(data)] = data
        return [pickle.loads(each.numpy().tobytes()) for each in self._gather_tensors(padded)]

    def _gather_tensors(self, own: Tensor) -> list[Tensor]:
        results = [torch.empty_like(own) for _ in range(self.count)]
        options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        options.timeout = _TIME_TO_WRITE
        self._gloo.allgather([results], [own], options).wait()
        return results
