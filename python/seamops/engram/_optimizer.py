"""What the optimisers of `seamops.optim` share.

`torch.optim.Optimizer` takes only tensors, so a table is represented in `param_groups` and `state`
by its anchor: an empty tensor that the table owns.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, NoReturn

import torch
from torch import Tensor

from seamops._embedding import update
from seamops._runtime import check_faults, deferred_faults
from seamops.engram._step_counter import StepCounter
from seamops.engram._table import EngramTable

Tables = EngramTable | Iterable[EngramTable] | Iterable[dict[str, Any]]


class TableOptimizer(torch.optim.Optimizer):
    """Takes tables where others take parameters, in groups too.

    Its state is fp32, beside the shard.
    """

    _RULE: ClassVar[Literal["sgd", "row_wise_adagrad", "sparse_adam"]]

    def __init__(self, tables: Tables, **defaults: Any) -> None:
        self.tables: dict[Tensor, EngramTable] = {}  # by their stand-ins in `param_groups`
        self._counters: dict[Tensor, StepCounter] = {}
        given: list[Any] = [tables] if isinstance(tables, EngramTable) else list(tables)
        super().__init__(
            given if given and isinstance(given[0], dict) else [{"params": given}], defaults
        )

    def __getstate__(self) -> dict[str, Any]:
        for table in self.tables.values():
            table._sharding.settle()
        self._read_steps()
        return super().__getstate__() | {"tables": self.tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._counters = {}
        for anchor, table in self.tables.items():
            if "_sharding" not in vars(table):  # it refers to its optimiser, so is restored later
                vars(table)["_has_optimizer"] = True
                continue
            table._gradients.has_optimizer = True
            for name, value in self._tensors_of(anchor).items():
                self.state[anchor][name] = table._sharding.placed(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = type(self).__new__(type(self))
        for anchor, table in self.tables.items():
            table._sharding.copy_into(memo, self._tensors_of(anchor).values())
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        tables = param_group["params"]
        tables = [tables] if isinstance(tables, EngramTable) else list(tables)
        for table in tables:
            if not isinstance(table, EngramTable):
                self._refuse(f"got a {type(table).__name__}, expected an EngramTable")
            if not table._is_trainable:
                self._refuse("got an fp8 or peer table, which is for inference")
            table._warn_if_frozen_by_parent()
        self._expect_options(self.defaults | param_group)
        states = [{"step": 0} | self._new_state(table) for table in tables]
        super().add_param_group(param_group | {"params": [table._anchor for table in tables]})
        for table, state in zip(tables, states, strict=True):
            self.tables[table._anchor], self.state[table._anchor] = table, state
            self._counters[table._anchor] = StepCounter(table.device)
            table._gradients.has_optimizer = True

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Steps every table that has a gradient or, if it raises, none."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        members = ((group, anchor) for group in self.param_groups for anchor in group["params"])
        with self._all_or_none():
            updates = [
                (anchor, self._prepared_update(index, group, anchor))
                for index, (group, anchor) in enumerate(members)
            ]
            for anchor, run in updates:
                if run is not None:
                    self.tables[anchor]._side_stream.join()
                    run()
                    state, counter = self.state[anchor], self._counters.get(anchor)
                    state["step"] = counter.count(state["step"]) if counter else state["step"] + 1
            for table in self.tables.values():
                table._gradients.mark_stepped()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self.tables.values():
            table.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """With a group, each table's state is in DTensors, as its weight is."""
        self._read_steps()
        # As the first hook, so that users' hooks see the state as it is returned.
        with self.register_state_dict_post_hook(TableOptimizer._with_saved_state, prepend=True):
            return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """In place: PyTorch's own would copy the state, and cast it to its stand-in's type."""
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            if (changed := pre_hook(self, state_dict)) is not None:
                state_dict = changed
        self._load(state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _with_saved_state(self: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        # The keys are strings, since `torch.distributed.checkpoint` loads the step under no other.
        state = {
            str(index): {
                name: table._sharding.saved(value) if isinstance(value, Tensor) else value
                for name, value in self.state[anchor].items()
            }
            for index, (anchor, table) in enumerate(self.tables.items())
        }
        return state_dict | {"state": state}

    def _load(self, state_dict: dict[str, Any]) -> None:
        sizes = [
            [len(group["params"]) for group in groups]
            for groups in (state_dict["param_groups"], self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            self._refuse(f"the state has groups of {sizes[0]} tables, expected {sizes[1]}")
        copies = []
        for index, (anchor, table) in enumerate(self.tables.items()):
            saved, own = state_dict["state"][str(index)], self.state[anchor]
            if saved.keys() != own.keys():
                self._refuse(f"the state has {sorted(saved)}, expected {sorted(own)}")
            table._sharding.settle()
            copies += [
                (own[name], table._sharding.own_part(name, saved[name], own[name]))
                for name in own.keys() - {"step"}
            ]
        for own, part in copies:
            own.copy_(part)
        for index, anchor in enumerate(self.tables):
            self.state[anchor]["step"] = int(state_dict["state"][str(index)]["step"])
        for anchor, counter in self._counters.items():
            counter.set(self.state[anchor]["step"])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            kept = {"params": group["params"]}
            if isinstance(group["lr"], Tensor) and "lr" in saved:  # a graph may read it
                kept["lr"] = group["lr"].fill_(float(saved["lr"]))
            group.update(copy.deepcopy(saved) | kept)

    def _read_steps(self) -> None:
        for anchor, counter in self._counters.items():
            self.state[anchor]["step"] = counter.read(self.state[anchor]["step"])

    def _all_or_none(self) -> contextlib.AbstractContextManager[None]:
        """A context in which no fault can stop a step between two tables' updates.

        An earlier call's fault is raised before it, and one that arrives inside waits for a later
        call.
        """
        if len(self.tables) == 1:  # as its one update does
            return contextlib.nullcontext()
        for device in {table.device for table in self.tables.values()}:
            check_faults(device)
        return deferred_faults()

    def _prepared_update(
        self, index: int, group: dict[str, Any], anchor: Tensor
    ) -> Callable[[], None] | None:
        """Whatever can refuse a step does so here, before any table has changed."""
        table, state = self.tables[anchor], self.state[anchor]
        table._before_step()
        if (gradient := table._summed_gradient()) is None:
            return None
        lr, is_captured = group["lr"], is_capturing(table.device)
        # Each replay reads a rate that is on the device, where a check would need a sync.
        reads_lr = is_captured and isinstance(lr, Tensor) and lr.device == table.device
        self._expect_options(group | {"lr": 0} if reads_lr else group)
        for name, value in self._tensors_of(anchor).items():
            if not table._sharding.holds(value):
                self._refuse(
                    f"{name} was made for another device than its table's, {table.device}; "
                    "move a table before you make its optimiser"
                )
        is_stochastic = group["stochastic_rounding"]
        is_needed = "betas" in group or (is_stochastic and table.weight.dtype != torch.float32)
        step, step_offset = self._next_step(anchor, is_captured, is_needed)
        return functools.partial(
            update,
            table.weight,
            *gradient,
            self._RULE,
            state.get("exp_avg"),
            state.get("exp_avg_sq", state.get("sum")),
            0.0 if reads_lr else float(lr),
            float(group.get("eps", 0.0)),
            *map(float, group.get("betas", (0.0, 0.0))),
            step,
            _as_int64(operator.index(group["seed"]) ^ index << 48) if is_stochastic else None,
            table.local_rows.start,
            weight_decay=float(group.get("weight_decay", 0.0)),
            lr_tensor=lr.reshape(()) if reads_lr else None,
            step_offset=step_offset if is_needed else None,
        )

    def _next_step(
        self, anchor: Tensor, is_captured: bool, is_needed: bool
    ) -> tuple[int, Tensor | None]:
        device, state = self.tables[anchor].device, self.state[anchor]
        if (counter := self._counters.get(anchor)) and counter.since_capture.device != device:
            state["step"] = self._counters.pop(anchor).read(state["step"])
        if anchor not in self._counters and not is_captured:
            self._counters[anchor] = StepCounter(device)
        if counter := self._counters.get(anchor):
            return counter.next_step(state["step"], is_capturing=is_captured)
        if is_needed:
            self._refuse(
                "step() cannot be captured in a CUDA graph straight after a copy, a pickle or a "
                "move of its table; expected one step outside the graph first"
            )
        return state["step"] + 1, None

    def _expect_options(self, options: dict[str, Any]) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not options.get(name, 0) >= 0:
                self._refuse(f"{name} is {options[name]}, expected at least 0")
        betas = options.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            self._refuse(f"betas is {betas}, expected each from 0 to below 1, and two of them")
        if options["stochastic_rounding"] and not hasattr(options["seed"], "__index__"):
            self._refuse(f"seed is {options['seed']!r}, expected an integer")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` asks this first."""
        self._refuse(
            "torch.amp.GradScaler cannot unscale a table's gradient; train in bf16 or fp32"
        )

    def _tensors_of(self, anchor: Tensor) -> dict[str, Tensor]:
        state = self.state[anchor]
        return {name: state[name] for name in ("sum", "exp_avg", "exp_avg_sq") if name in state}

    def _new_state(self, table: EngramTable) -> dict[str, Any]:
        return {}

    def _refuse(self, problem: str) -> NoReturn:
        raise RuntimeError(f"seamops.optim.{type(self).__name__}: {problem}")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _as_int64(seed: int) -> int:
    """Its low 64 bits. The least int64 is avoided, since the kernel takes it for no seed."""
    return max((seed + 2**63) % 2**64 - 2**63, 1 - 2**63)
