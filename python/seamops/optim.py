"""Optimisers for Engram tables. A step is one fused kernel on the rows that were fetched."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seamops.engram._optimizer import TableOptimizer, Tables
from seamops.engram._table import EngramTable

__all__ = ["SGD", "Combined", "RowWiseAdagrad", "SparseAdam", "clip_grad_norm_"]


class SGD(TableOptimizer):
    """As `torch.optim.SGD` with no momentum.

    Here and in the others, a 16-bit table is rounded stochastically, so that small steps are not
    lost. The result depends on `seed`, and not on how the table is sharded. `weight_decay`
    is decoupled, as in AdamW, and reaches only the rows that have a gradient in that step.
    """

    _RULE = "sgd"

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(
            tables,
            lr=lr,
            weight_decay=weight_decay,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
        )


class RowWiseAdagrad(TableOptimizer):
    """As FBGEMM's exact row-wise Adagrad: one sum of mean squares for each row."""

    _RULE = "row_wise_adagrad"

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-2,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(
            tables,
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
        )

    def _new_state(self, table: EngramTable) -> dict[str, Any]:
        return {"sum": table._sharding.zeros(torch.float32)}


class SparseAdam(TableOptimizer):
    """As `torch.optim.SparseAdam`."""

    _RULE = "sparse_adam"

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(
            tables,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
        )

    def _new_state(self, table: EngramTable) -> dict[str, Any]:
        return {
            name: table._sharding.zeros(torch.float32, table.dim)
            for name in ("exp_avg", "exp_avg_sq")
        }


class Combined(torch.optim.Optimizer):
    """Dense and table optimisers as one, for a loop such as transformers' `Trainer` that takes one.

    A scheduler sees the groups of them all, and `state_dict` has the state of them all.

    Args:
        max_grad_norm: a step first clips all their gradients together, by `clip_grad_norm_`.
    """

    def __init__(
        self, *optimizers: torch.optim.Optimizer, max_grad_norm: float | None = None
    ) -> None:
        if not optimizers or not all(isinstance(o, torch.optim.Optimizer) for o in optimizers):
            given = [type(each).__name__ for each in optimizers]
            raise RuntimeError(f"seamops.optim.Combined: got {given}, expected optimisers")
        if hidden := next((each for each in optimizers if _hides_table(each)), None):
            raise RuntimeError(
                "seamops.optim.Combined: got a table's optimiser inside a "
                f"{type(hidden).__name__}, expected it bare; combine first, and wrap the result"
            )
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise RuntimeError(
                f"seamops.optim.Combined: max_grad_norm is {max_grad_norm}, expected more than 0"
            )
        # As for a pickle, since `Optimizer.__init__` would make groups of its own.
        self.__setstate__({"_combined": optimizers, "max_grad_norm": max_grad_norm})

    def __getstate__(self) -> dict[str, Any]:
        return {"_combined": self._combined, "max_grad_norm": self.max_grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._combined: tuple[torch.optim.Optimizer, ...] = state["_combined"]
        self.max_grad_norm: float | None = state["max_grad_norm"]
        # Schedulers read them. They have the first optimiser's values.
        first, *others = (each.defaults for each in self._combined)
        shared = {key: value for key, value in first.items() if all(key in o for o in others)}
        super().__setstate__({"defaults": shared})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self._combined for group in each.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {key: value for each in self._combined for key, value in each.state.items()}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise RuntimeError("seamops.optim.Combined: add the group to one of its optimisers")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        of_tables = [each for each in self._combined if isinstance(each, TableOptimizer)]
        dense = [each for each in self._combined if each not in of_tables]
        if self.max_grad_norm is not None:
            parameters = (
                p for each in dense for group in each.param_groups for p in group["params"]
            )
            tables = (table for each in of_tables for table in each.tables.values())
            clip_grad_norm_(parameters, tables, self.max_grad_norm)
        for each in (*of_tables, *dense):  # those that may refuse a step go first
            each.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self._combined:
            each.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state = {"optimizers": [each.state_dict() for each in self._combined]}
        return self._hooked(self._optimizer_state_dict_post_hooks.values(), state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = self._hooked(self._optimizer_load_state_dict_pre_hooks.values(), state_dict)
        if len(saved := state_dict.get("optimizers", ())) != len(self._combined):
            raise RuntimeError(
                f"seamops.optim.Combined: the state is of {len(saved)} combined optimisers, "
                f"expected {len(self._combined)}"
            )
        for each, state in zip(self._combined, saved, strict=True):
            each.load_state_dict(state)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _hooked(self, hooks: Iterable[Any], state: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks:
            state = hook(self, state) or state
        return state

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` asks this first, and a table's optimiser then refuses."""
        for each in self._combined:
            getattr(each, "_step_supports_amp_scaling", None)
        return False


def _hides_table(optimizer: Any) -> bool:
    """As accelerate's wrapper does, or another `Combined`. Clipping would then miss the table."""
    inner = getattr(optimizer, "_combined", [getattr(optimizer, "optimizer", None)])
    return any(isinstance(o, TableOptimizer) or (o is not None and _hides_table(o)) for o in inner)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    tables: EngramTable | Iterable[EngramTable],
    max_norm: float,
) -> Tensor:
    """Clips dense and table gradients together, and returns their 2-norm over all ranks.

    The dense gradients are the same on every rank, as under DDP, or DTensors, as under FSDP2. A
    parameter or table that is listed twice, as a shared one may be, counts once.
    """
    dense = [
        p.grad
        for p in ([parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters))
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
    tables = [tables] if isinstance(tables, EngramTable) else list(dict.fromkeys(tables))
    for table in tables:
        whole = table._gradients.summed()
        square = torch.zeros((), device=table.device) if whole is None else whole.squared_norm()
        if table._sharding.group is not None:
            dist.all_reduce(square, group=table._sharding.group)
        squares.append(square)

    total = (
        torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
        if squares
        else torch.zeros(())
    )
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for grad in dense:
        grad.mul_(factor.to(grad.device))
    for table in tables:
        table._gradients.scale(factor)
    return total
