"""Saves and loads optimisers' state by the names of their members: parameters and tables.

A load never steps an optimiser to create its state. A saved optimiser is a dict of:

- "state": each member's state.
- "groups": the label of each member's parameter group.
- "options": each group's options, by its label.
- "kinds": the classes of `torch.optim` that it derives from.
- "rest": whatever else its state dict has.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seamops.engram._checkpoints import fsdp1, values
from seamops.engram._checkpoints.names import Names, listed
from seamops.engram._checkpoints.targets import Targets
from seamops.engram._checkpoints.tensors import StoredTensor, has_parts, is_dtensor

Optimizers = Sequence[torch.optim.Optimizer] | torch.optim.Optimizer

# These describe a group's members, and are no options.
_MEMBER_KEYS = ("params", "param_names")
# PyTorch's releases add these to optimisers, whose state stays the same.
_SWITCHES = {"foreach", "fused", "capturable", "differentiable", "maximize"}


def separated(optimizers: Any, caller: str) -> list[Any]:
    """The optimisers as a list, with each `seamops.optim.Combined` replaced by those inside it.

    A `Combined` is found even in accelerate's wrapper.
    """
    optimizers = [optimizers] if hasattr(optimizers, "param_groups") else list(optimizers)
    for place, each in enumerate(optimizers):
        if not hasattr(each, "param_groups"):
            raise RuntimeError(
                f"{caller}: optimizers[{place}] is a {type(each).__name__}, expected an optimiser; "
                "other state, such as a scheduler's, goes in extra"
            )
    parts = (getattr(getattr(each, "optimizer", each), "_combined", [each]) for each in optimizers)
    return [each for part in parts for each in part]


class NamedOptimizer:
    """A live optimiser. `groups` has, for each of its groups, each member's key and names."""

    def __init__(self, optimizer: Any, place: int, model: nn.Module, names: Names) -> None:
        if hasattr(inner := getattr(optimizer, "optimizer", None), "tables"):
            optimizer = inner  # which a wrapper such as accelerate's would hide
        self.optimizer, self.place, self._model = optimizer, place, model
        self.label = f"optimizer{place}"
        self.takes_tables = hasattr(optimizer, "tables")
        self.outside: list[str] = []
        self.groups: list[dict[Any, list[str]]] = []
        self.members: dict[Any, Any] = {}
        self.is_flattened = not self.takes_tables and fsdp1.is_in(model)
        if self.is_flattened:
            for group in self.state_dict["param_groups"]:
                self.groups.append({key: [names.plain(key)] for key in group["params"]})
            return
        for group in optimizer.param_groups:
            self.groups.append({})
            for member in group["params"]:
                key = len(self.members)
                self.members[key] = member
                known = names.of(optimizer.tables[member] if self.takes_tables else member)
                if not known:
                    known = [f"{self.label}'s member {key}"]
                    self.outside += known
                self.groups[-1][key] = known

    @functools.cached_property
    def state_dict(self) -> dict[str, Any]:
        if self.is_flattened:
            return fsdp1.state_dict(self._model, self.optimizer)
        return self.optimizer.state_dict()

    @property
    def names(self) -> list[str]:
        return [known[0] for group in self.groups for known in group.values()]

    @property
    def kinds(self) -> list[str]:
        """The names of the `torch.optim` classes that it derives from, but for `Optimizer`."""
        return [
            kind.__name__
            for kind in type(self.optimizer).__mro__
            if kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Optimizer
        ]

    def encode(self, encoder: values.Encoder) -> dict[str, Any]:
        packed = self.state_dict
        unnamed = dict(packed["state"])
        saved: dict[str, Any] = {"kinds": self.kinds, "state": {}, "options": {}, "groups": {}}
        for place, (group, own) in enumerate(zip(packed["param_groups"], self.groups, strict=True)):
            # Ranks that hold different layers have different groups in one place.
            label = next((f"group of {known[0]}" for known in own.values()), str(place))
            options = {key: value for key, value in group.items() if key not in _MEMBER_KEYS}
            saved["options"][label] = encoder.encode(options, f"{self.label}.{label}")
            for key, (name, *_) in zip(group["params"], own.values(), strict=True):
                saved["groups"][name] = label
                if state := unnamed.pop(str(key) if self.takes_tables else key, None):
                    saved["state"][name] = encoder.encode(state, f"{self.label}.{name}")
        rest = {key: value for key, value in packed.items() if key != "param_groups"}
        return saved | {"rest": encoder.encode(rest | {"state": unnamed}, self.label)}

    def load_state_dict(
        self, packed: dict[str, Any], uncast: list[tuple[Any, Any, Tensor]]
    ) -> None:
        """PyTorch casts state to its parameter's dtype. `uncast` has the fields to put back."""
        if self.is_flattened:
            packed = fsdp1.flattened(self._model, self.optimizer, packed)
        self.optimizer.load_state_dict(packed)
        for key, field, tensor in uncast:
            state = self.optimizer.state.get(self.members[key], {})
            if isinstance(state.get(field), Tensor) and state[field].dtype != tensor.dtype:
                state[field] = tensor.to(state[field].device)


def merge(ranks: Sequence[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """The optimisers of all ranks. Where several have a member, the first one's state counts."""
    merged: list[dict[str, Any]] = []
    for optimizers in ranks:
        for first, saved in zip(merged, optimizers, strict=False):
            for key in ("state", "options", "groups"):
                first[key] = saved[key] | first[key]
        merged += optimizers[len(merged) :]
    return merged


class OptimizerLoader:
    """Matches live optimisers with saved ones, and reads or checks all that they will get."""

    def __init__(self, saved: dict[str, Any], targets: Targets) -> None:
        self._saved, self._weights, self._targets = saved["optimizers"], saved["model"], targets
        self.warnings: list[str] = []
        self.used: set[tuple[int, str]] = set()

    def prepare(self, own: NamedOptimizer) -> Callable[[], None]:
        """Returns what finishes the load, once the targets are filled."""
        order = sorted(range(len(self._saved)), key=lambda place: place != own.place)
        holders = {
            key: [(at, name) for at in order for name in known if name in self._saved[at]["groups"]]
            for group in own.groups
            for key, known in group.items()
        }
        if holders and not any(holders.values()):
            raise RuntimeError(
                f"load_checkpoint: the checkpoint has no optimiser of {listed(own.names)}, "
                f"expected one for {own.label}"
            )
        sources = {}
        for key, found in holders.items():
            if suitable := [source for source in found if self._suits(own, key, *source)]:
                sources[key] = suitable[0]
        self.used.update(sources.values())
        if lacking := [k[0] for g in own.groups for key, k in g.items() if key not in sources]:
            self.warnings.append(
                f"the checkpoint has no state of a {type(own.optimizer).__name__} for "
                f"{listed(lacking)}, so {own.label} keeps what it has there"
            )
        if not sources:
            return lambda: None

        first = self._saved[next(iter(sources.values()))[0]]
        packed = values.restore(first["rest"])
        packed["param_groups"] = [
            self._group(own, place, sources, first) for place in range(len(own.groups))
        ]
        state, uncast = packed.setdefault("state", {}), []
        for key in holders:
            live = _live_state(own, key)
            if key in sources:
                place, name = sources[key]
                saved = self._saved[place]["state"].get(name, {})
                live = self._state(own, key, f"{own.label}.{name}", saved, live)
                uncast += [(key, *pair) for pair in self._of_own_dtype(own, key, name, live)]
            if live:
                state[str(key) if own.takes_tables else key] = live
        return functools.partial(own.load_state_dict, packed, uncast)

    def left(self, used: set[tuple[int, str]]) -> list[str]:
        return [
            f"optimizer{place}'s state of {listed(names)}"
            for place, saved in enumerate(self._saved)
            if (names := [name for name in saved["state"] if (place, name) not in used])
        ]

    def _suits(self, own: NamedOptimizer, key: Any, place: int, name: str) -> bool:
        """Whether the saved optimiser is of the live one's kind."""
        saved = self._saved[place]
        if own.takes_tables:
            return bool(saved["state"].get(name, {}).keys() == _live_state(own, key).keys())
        if own.kinds and saved["kinds"]:
            return not set(own.kinds).isdisjoint(saved["kinds"])
        options = saved["options"][saved["groups"][name]]
        return bool(own.optimizer.defaults.keys() - _SWITCHES <= options.keys())

    def _group(
        self, own: NamedOptimizer, place: int, sources: dict[Any, Any], first: dict[str, Any]
    ) -> dict[str, Any]:
        live, members = own.optimizer.param_groups[place], own.groups[place]
        found = {
            (at, self._saved[at]["groups"][name])
            for at, name in (sources[key] for key in members if key in sources)
        }
        choices = [self._saved[at]["options"][label] for at, label in sorted(found)]
        if not members and str(place) in first["options"]:
            choices = [first["options"][str(place)]]
        choices = [values.restore(options, live) for options in choices]
        if len(set(map(repr, choices))) > 1:
            self.warnings.append(
                f"group {place} of {own.label} joins saved groups whose options differ, so it "
                "keeps its own"
            )
            choices = []
        saved = choices[0] if choices else {}
        options = {key: value for key, value in saved.items() if key not in _MEMBER_KEYS}
        return dict(live) | options | {"params": list(members)}

    def _state(self, own: NamedOptimizer, key: Any, name: str, saved: Any, live: Any) -> Any:
        """Fills the tensors that the optimiser already has, so that it never holds two of each."""
        member = own.members.get(key)
        if not isinstance(saved, dict):
            return values.restore(saved)
        state = {}
        for field, value in saved.items():
            old = live.get(field)
            if has_parts(old) and (own.takes_tables or self._targets.can_take(value, old)):
                self._targets.add(f"{name}.{field}", value, old)
                state[field] = old
            elif field == "step":  # which is kept on the CPU, unless the optimiser is fused
                state[field] = values.restore(value)
            else:
                state[field] = values.restore(value, None, functools.partial(_beside, member))
        return state

    def _of_own_dtype(
        self, own: NamedOptimizer, key: Any, name: str, state: Any
    ) -> list[tuple[Any, Tensor]]:
        """State that did not have its parameter's dtype when saved, such as fp32 beside bf16."""
        weight = self._weights.get(name)
        if key not in own.members or not isinstance(weight, StoredTensor):
            return []
        fields = state.items() if isinstance(state, dict) else ()
        return [
            (field, value)
            for field, value in fields
            if isinstance(value, Tensor) and value.dtype != weight.dtype == own.members[key].dtype
        ]


def _live_state(own: NamedOptimizer, key: Any) -> Any:
    if own.takes_tables:
        return own.state_dict["state"][str(key)]
    if own.is_flattened:
        return own.state_dict["state"].get(key, {})
    return own.optimizer.state.get(own.members[key], {})


def _beside(parameter: Any, saved: StoredTensor) -> Tensor:
    """A state tensor, laid out and sharded as an optimiser would make it for this parameter."""
    if parameter is None or (is_dtensor(parameter) and parameter.dim() and not saved.shape):
        return saved.read("cpu")
    if list(saved.shape) == list(parameter.shape):
        tensor = torch.empty_like(parameter, dtype=saved.dtype, requires_grad=False)
    elif is_dtensor(parameter):
        tensor = parameter.detach().new_zeros(saved.shape, dtype=saved.dtype)
    else:
        return saved.read(parameter.device)
    saved.fill(tensor)
    return tensor
