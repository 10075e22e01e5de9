"""Gating as the contract words it, by the op's arguments and in their dtype."""

import torch
from torch import Tensor

EPSILON = 1e-20
_EXPONENTIAL_BELOW = -40.0


def score(logits: Tensor, scoring: str = "softmax") -> Tensor:
    if scoring == "sqrt_softplus":
        # Far below zero softplus equals exp. It underflows there, and the root of 0 would give a
        # gradient of NaN, so the root is taken in the exponent.
        high, low = logits.clamp(min=_EXPONENTIAL_BELOW), logits.clamp(max=_EXPONENTIAL_BELOW)
        roots = torch.logaddexp(high, torch.zeros_like(high)).sqrt()
        return torch.where(logits < _EXPONENTIAL_BELOW, (low / 2).exp(), roots)
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def ranks(
    logits: Tensor, scoring: str = "softmax", bias: Tensor | None = None, groups: int | None = None
) -> Tensor:
    """What the experts are ranked by."""
    if bias is None:
        return logits if groups is None else score(logits, scoring)
    return score(logits, scoring) + bias


def ordered(values: Tensor) -> Tensor:
    """In float64 and in the same order, but with NaN below everything else."""
    return values.double().nan_to_num(-torch.inf, 1e300, -1e300)


def best_first(values: Tensor) -> Tensor:
    """Indices along the last axis. Ties go to the lower one, and NaN is last."""
    return ordered(values).argsort(dim=-1, descending=True, stable=True)


def group_ranks(of_experts: Tensor, groups: int, group_top: int) -> Tensor:
    grouped = of_experts.unflatten(1, (groups, of_experts.shape[1] // groups))
    return grouped.gather(2, best_first(grouped)[..., :group_top]).sum(2)


def choose(
    logits: Tensor,
    k: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    kept_groups: int | None = None,
    group_top: int = 2,
) -> Tensor:
    """The experts' ids."""
    of_experts = ranks(logits, scoring, bias, groups)
    ids = best_first(of_experts)
    if groups is not None:
        places = best_first(group_ranks(of_experts, groups, group_top)).argsort(1)
        is_dropped = places.gather(1, ids // (logits.shape[1] // groups)) >= (kept_groups or 0)
        ids = ids.gather(1, is_dropped.int().argsort(dim=1, stable=True))
    return ids[:, :k]


def chosen_scores(
    logits: Tensor,
    expert_ids: Tensor,
    scoring: str = "softmax",
    normalize: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """Only a softmax looks at the logits of experts that were not chosen."""
    if scoring == "softmax":
        scores = score(logits).gather(1, expert_ids.long())
    else:
        scores = score(logits.gather(1, expert_ids.long()), scoring)
    if normalize:
        scores = scores / (scores.sum(1, keepdim=True) + EPSILON)
    return scores * scale
