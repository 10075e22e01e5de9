"""The half of `EngramTable` that holds its rows: writing, moving, copying and state dicts."""

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seamops.engram import _safetensors
from seamops.engram._fetch import SideStream
from seamops.engram._gradients import Gradients
from seamops.engram._host_memory import share
from seamops.engram._parents import Reachable, reach_from_parents
from seamops.engram._peer import Peers
from seamops.engram._shard import Sharding

_PICKLE_VERSION = 2  # the first had no number


class TableStorage(Reachable):
    _version = 2  # of its state dict. The first left out a subclass's own parameters
    _unloaded: frozenset[str] = frozenset()  # of a table in a model that was built on meta

    def __init__(
        self, sharding: Sharding, parts: list[tuple[torch.dtype, int]], *, is_peer: bool
    ) -> None:
        """`parts` are the dtype and width of the weight, and of any scales."""
        super().__init__()
        reach_from_parents()
        self.num_rows, self.dim = sharding.num_rows, parts[0][1]
        self._sharding = sharding
        self._side_stream = SideStream()
        self._gradients = Gradients(len(sharding.rows), sharding.device)
        self._peers = Peers(sharding, parts) if is_peer else None
        own = self._peers.own if self._peers else [sharding.zeros(*part) for part in parts]
        self.weight: Tensor = own[0]
        self.scales: Tensor | None = own[1] if len(own) > 1 else None
        if torch.get_default_device().type == "meta":
            self._unloaded = frozenset(self._stored())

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
        key: str | Sequence[str],
        *,
        scales_key: str | Sequence[str] | None = None,
        padded: bool = False,
    ) -> None:
        """Fills the table from `key` in one file, or in several whose rows follow each other.

        Each rank reads only its own rows, a part at a time.

        Args:
            key, scales_key: for a table in several parts, a list of them, or a name in which `*`
                stands for each part's number.
            padded: any rows past the table's are left out. Otherwise they are only if they round
                its size up to a multiple of a power of two.
        """
        with self._changing():
            for start, rows, scales in _safetensors.own_parts(
                paths, key, scales_key, self._sharding, padded=padded
            ):
                self._write(rows, start, scales)

    def __setattr__(self, name: str, value: Any) -> None:
        """transformers loads a model by assigning a parameter to each key of its state dict.

        For a key that its checkpoint lacks, it asks for the buffer, and assigns an empty tensor.
        """
        own = self.__dict__.get(name) if name in ("weight", "scales") else None
        if own is not None and isinstance(value, nn.Parameter):
            self._assign(name, value.detach(), own)
            self._unloaded -= {name}
        elif name in self._unloaded and self._was_asked_for_buffer and not value.is_meta:
            raise no_saved_value("EngramTable", name)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._sharding.settle()
        self._gradients.join()
        return super().__getstate__() | {
            "_pickle_version": _PICKLE_VERSION,
            "_gradients": list(self._gradients),
            "_is_stepped": self._gradients.is_stepped,
            "_on_device": torch.empty(0, device=self.device),  # which `map_location` moves
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("_pickle_version", 1)) > _PICKLE_VERSION:
            raise RuntimeError(
                f"EngramTable: its pickle has version {version}, and this release reads up to "
                f"{_PICKLE_VERSION}"
            )
        for name in {"weight", "scales"} - state.keys():  # version 1 kept an assigned parameter
            state[name] = state["_parameters"].pop(name).detach()
        sharding, gradients = state["_sharding"], state["_gradients"]
        on_host = sharding.on_host and not state["weight"].is_cuda  # as `map_location` left it
        marker = state.pop("_on_device", sharding if on_host else state["weight"])
        sharding = dataclasses.replace(sharding, device=marker.device, on_host=on_host)
        state["_sharding"] = sharding
        state["_gradients"] = Gradients(len(state["weight"]), sharding.device)
        state["_gradients"].restore(gradients)
        state["_gradients"].is_stepped = state.pop("_is_stepped", False)
        state["_gradients"].has_optimizer = self.__dict__.pop("_has_optimizer", False)
        super().__setstate__(state)
        self.__dict__.update({name: sharding.placed(own) for name, own in self._stored().items()})
        reach_from_parents()

    def __copy__(self) -> Any:
        """It shares the gradient too, as a shallow copy of any module does."""
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = type(self).__new__(type(self))
        self._sharding.copy_into(memo, self._stored().values())
        # Not `self.__getstate__`, which a parametrised module replaces by a refusal.
        twin.__setstate__(copy.deepcopy(TableStorage.__getstate__(self), memo))
        return twin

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The shard follows a move to another device or to shared memory, but keeps its dtype."""
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            self._move(device, {})
        elif self.weight.is_cpu and self._peers is None and _shares_memory(fn):
            with self._changing():
                for own in self._stored().values():
                    share(own, device)
        return super()._apply(fn, recurse)

    def _move(self, device: torch.device, adopted: Mapping[str, Tensor]) -> None:
        """`adopted` tensors are used in place of new ones."""
        if self._peers is not None:
            raise RuntimeError("EngramTable: a peer table cannot move; make it on its device")
        sharding = dataclasses.replace(self._sharding, device=device)
        with self._changing():
            moved = {
                name: adopted[name] if name in adopted else sharding.copy_of(own)
                for name, own in self._stored().items()
            }
            self._gradients.move(device)
            self.__dict__.update(moved, _sharding=sharding)

    def _assign(self, name: str, value: Tensor, own: Tensor) -> None:
        """Leaves `own` as it is, since `functional_call` puts it back, and ties where it can."""
        is_shard = type(value) is Tensor and value.shape == own.shape and value.dtype == own.dtype
        part = value if is_shard else self._sharding.own_part(name, value, own)
        if own.is_meta or part.is_meta or self._peers is not None:
            self._load({name: part}, assign=True)
            return
        if not (is_shard and self._sharding.holds(part)):
            part = self._sharding.zeros(own.dtype, own.shape[1]).copy_(part)
        with self._changing():
            self.__dict__[name] = part

    def _load(self, parts: Mapping[str, Tensor], *, assign: bool) -> None:
        """With `assign`, a table on the meta device moves to where the parts are."""
        parts = {name: part for name, part in parts.items() if not (part.is_meta and assign)}
        own, adopted = self._stored(), {}
        if self.weight.is_meta and parts and assign:
            adopted = {
                name: part.detach()
                for name, part in parts.items()
                if part.dtype == own[name].dtype and self._sharding.can_adopt(part)
            }
            self._move(next(iter(parts.values())).device, adopted)
        elif self.weight.is_meta and not all(part.is_meta for part in parts.values()):
            warnings.warn(
                "EngramTable: it is on the meta device, so loading rows into it does nothing; "
                "pass assign=True, or call to_empty() first",
                stacklevel=2,
            )
        with self._changing():
            for name in parts.keys() - adopted.keys():
                self._stored()[name].copy_(parts[name])

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update(
            {prefix + name: self._sharding.saved(own) for name, own in self._stored().items()}
        )
        for key, own in self.named_parameters(prefix[:-1], recurse=False):  # a subclass's
            destination[key] = own if keep_vars else own.detach()

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        lacking: list[str] = []
        others: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, lacking, others, errors)
        keys = {prefix + name: name for name in self._stored()}
        unsaved = {prefix + name for name in (*self._buffers, "_extra_state")}
        missing += [key for key in keys if key not in state]
        lacking = [key for key in lacking if key not in unsaved]
        if metadata.get("version", 1) > 1:
            missing += lacking
        elif lacking:
            warnings.warn(
                f"EngramTable: the state dict has no {', '.join(lacking)}, left unchanged here",
                stacklevel=2,
            )
        unexpected += [key for key in others if key not in keys]
        parts = {
            name: self._sharding.own_part(key, state[key], self._stored()[name])
            for key, name in keys.items()
            if key in state
        }
        self._load(parts, assign=metadata.get("assign_to_params_buffers", False))
        self._unloaded = self._unloaded.difference(parts)
        if parts:  # the gradient is of other weights now, so a parent's zero_grad need not spare it
            self._gradients.is_stepped = True


def no_saved_value(owner: str, name: str) -> RuntimeError:
    """For the uninitialised tensor that transformers assigns where a checkpoint lacks a key."""
    return RuntimeError(
        f"{owner}: {name} cannot be set to a plain tensor; use load_state_dict(assign=True). "
        "If from_pretrained got here, the checkpoint lacks it: add the module after loading"
    )


def _shares_memory(fn: Callable[[Tensor], Tensor]) -> bool:
    result = fn(torch.empty(1, device="cpu"))
    return result.is_cpu and result.is_shared()
