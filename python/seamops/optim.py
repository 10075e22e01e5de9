"""Optimisers for `EngramTable`s. A step is one fused kernel on the rows that were fetched."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from seamops._operator import Operator
from seamops.engram import EngramTable

__all__ = ["SGD", "RowWiseAdagrad", "SparseAdam", "clip_grad_norm_"]

_update = Operator("embedding_update")

_Tables = EngramTable | Iterable[EngramTable] | Iterable[dict[str, Any]]


class _TableOptimizer(torch.optim.Optimizer):
    """Takes tables where others take parameters, in groups too.

    Its state is fp32, beside the shard.
    """

    _RULE: ClassVar[Literal["sgd", "row_wise_adagrad", "sparse_adam"]]

    def __init__(self, tables: _Tables, **defaults: Any) -> None:
        self.tables: dict[Tensor, EngramTable] = {}  # by their stand-ins in `param_groups`
        given: list[Any] = [tables] if isinstance(tables, EngramTable) else list(tables)
        super().__init__(
            given if given and isinstance(given[0], dict) else [{"params": given}], defaults
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"tables": self.tables}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        tables = param_group["params"]
        tables = [tables] if isinstance(tables, EngramTable) else list(tables)
        options = self.defaults | param_group
        for table in tables:
            if not isinstance(table, EngramTable):
                self._refuse(f"got a {type(table).__name__}, expected an EngramTable")
            if not table._is_trainable:
                self._refuse("got an fp8 or peer table, which is for inference")
        for name in ("lr", "eps"):
            if not options.get(name, 0) >= 0:
                self._refuse(f"{name} is {options[name]}, expected at least 0")
        if not all(0 <= beta < 1 for beta in options.get("betas", ())):
            self._refuse(f"betas is {options['betas']}, expected each from 0 to below 1")
        super().add_param_group(param_group | {"params": [table._anchor for table in tables]})
        for table in tables:
            self.tables[table._anchor] = table
            self.state[table._anchor] = {"step": 0} | self._new_state(table)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        members = ((group, anchor) for group in self.param_groups for anchor in group["params"])
        for index, (group, anchor) in enumerate(members):
            table, state = self.tables[anchor], self.state[anchor]
            if (gradient := table._summed_gradient()) is None:
                continue
            table._side_stream.join()
            _update(
                table.weight,
                *gradient,
                self._RULE,
                state.get("exp_avg"),
                state.get("exp_avg_sq", state.get("sum")),
                float(group["lr"]),
                group.get("eps", 0.0),
                *group.get("betas", (0.0, 0.0)),
                state["step"] + 1,
                group["seed"] ^ index << 48 if group["stochastic_rounding"] else None,
                table.local_rows.start,
            )
            state["step"] += 1
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self.tables.values():
            table.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """With a group, each table's state is in DTensors, as its weight is."""
        # The keys are strings, since `torch.distributed.checkpoint` loads the step under no other.
        state = {
            str(index): {
                name: table._sharding.saved(value) if isinstance(value, Tensor) else value
                for name, value in self.state[anchor].items()
            }
            for index, (anchor, table) in enumerate(self.tables.items())
        }
        return super().state_dict() | {"state": state}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """In place: PyTorch's own would copy the state, and cast it to its stand-in's type."""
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
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(copy.deepcopy(saved) | {"params": group["params"]})

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` asks this first."""
        self._refuse(
            "torch.amp.GradScaler cannot unscale a table's gradient; train in bf16 or fp32"
        )

    def _new_state(self, table: EngramTable) -> dict[str, Any]:
        return {}

    def _refuse(self, problem: str) -> NoReturn:
        raise RuntimeError(f"seamops.optim.{type(self).__name__}: {problem}")


class SGD(_TableOptimizer):
    """As `torch.optim.SGD` with no momentum.

    Here and in the others, a 16-bit table is rounded stochastically, so that small steps are not
    lost. The result depends on `seed`, and not on how the table is sharded.
    """

    _RULE = "sgd"

    def __init__(
        self, tables: _Tables, lr: float = 1e-3, *, stochastic_rounding: bool = True, seed: int = 0
    ) -> None:
        super().__init__(tables, lr=lr, stochastic_rounding=stochastic_rounding, seed=seed)


class RowWiseAdagrad(_TableOptimizer):
    """As FBGEMM's exact row-wise Adagrad: one sum of mean squares for each row."""

    _RULE = "row_wise_adagrad"

    def __init__(
        self,
        tables: _Tables,
        lr: float = 1e-2,
        eps: float = 1e-8,
        *,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(tables, lr=lr, eps=eps, stochastic_rounding=stochastic_rounding, seed=seed)

    def _new_state(self, table: EngramTable) -> dict[str, Any]:
        return {"sum": table._sharding.zeros(torch.float32)}


class SparseAdam(_TableOptimizer):
    """As `torch.optim.SparseAdam`."""

    _RULE = "sparse_adam"

    def __init__(
        self,
        tables: _Tables,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(
            tables, lr=lr, betas=betas, eps=eps, stochastic_rounding=stochastic_rounding, seed=seed
        )

    def _new_state(self, table: EngramTable) -> dict[str, Any]:
        return {
            name: table._sharding.zeros(torch.float32, table.dim)
            for name in ("exp_avg", "exp_avg_sq")
        }


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    tables: EngramTable | Iterable[EngramTable],
    max_norm: float,
) -> Tensor:
    """Clips dense and table gradients together, and returns their 2-norm over all ranks.

    The dense gradients are the same on every rank, as under DDP, or DTensors, as under FSDP2.
    """
    dense = [
        p.grad
        for p in ([parameters] if isinstance(parameters, Tensor) else parameters)
        if p.grad is not None
    ]
    squares: list[Tensor] = []
    for grad in dense:
        norm: Any = torch.linalg.vector_norm(
            grad, dtype=torch.promote_types(grad.dtype, torch.float32)
        )
        squares.append(
            (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).square().float()
        )
    sparse = []
    for table in [tables] if isinstance(tables, EngramTable) else tables:
        square = torch.zeros((), device=table.device)
        if (gradient := table._summed_gradient()) is not None:
            rows, ids = gradient
            square = torch.where(ids >= 0, torch.linalg.vector_norm(rows, dim=1), 0).square().sum()
            sparse.append(rows)
        if table._sharding.group is not None:
            dist.all_reduce(square, group=table._sharding.group)
        squares.append(square)

    total = (
        torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
        if squares
        else torch.zeros(())
    )
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for grad in (*dense, *sparse):
        grad.mul_(factor.to(grad.device))
    return total
