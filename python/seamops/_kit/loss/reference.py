"""The loss as the contract words it, and what its results and gradients may be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seamops._kit import references
from seamops._kit.accuracy import FP32_ULP, Expected
from seamops._kit.references import Arguments

_ROUNDINGS = 8
_LEAST_NORMAL = 2.0**-126  # an exponential below it may be lost whole
_LOWEST = torch.finfo(torch.float32).min


def transformed(logits: Tensor, logit_scale: float = 1.0, softcap: float | None = None) -> Tensor:
    """The scaled and capped logits, called z here. The op takes a `softcap` of -1 for none."""
    z = logit_scale * logits
    return z if softcap is None or softcap == -1 else softcap * (z / softcap).tanh()


def _unless_ignored(values: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    ignored = target.long() == ignore_index
    return torch.where(ignored if values.dim() == target.dim() else ignored[..., None], 0.0, values)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """In the dtype of the logits."""
    z = transformed(_unless_ignored(logits, target, ignore_index), logit_scale, softcap)
    loss = functional.cross_entropy(
        z.reshape(target.numel(), z.shape[-1]),
        target.long().flatten(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """The logits are rounded as the matmul rounds them, and the loss is in at least fp32."""
    hidden = _unless_ignored(hidden, target, options.get("ignore_index", -100))
    # Unless its input is a matrix, `linear` may round the product before it adds the bias.
    rows = hidden.reshape(target.numel(), hidden.shape[-1])
    logits = functional.linear(rows, weight, bias).view(*target.shape, len(weight))
    wide = torch.promote_types(logits.dtype, torch.float32)
    return cross_entropy(logits.to(wide), target, **options)


class _Rows:
    """The parts of the formula, from the arguments of either op, in `dtype`."""

    def __init__(self, args: Arguments, dtype: torch.dtype = torch.float64) -> None:
        self._target, self._ignore_index = args["target"].long(), args["ignore_index"]
        self.kept = self._target != self._ignore_index
        logits = self.masked(args["logits"].detach().to(dtype))
        scale, cap, smoothing = args["logit_scale"], args["softcap"], args["label_smoothing"]
        self.z = transformed(logits, scale, cap)
        self.slope = scale * (torch.ones_like(self.z) if cap == -1 else 1 - (self.z / cap).square())
        # The size at which z is rounded. With no scale or cap it is exact.
        self.rounded = _sizes(self.z) * (scale != 1 or cap != -1)

        width = logits.shape[-1]
        classes = torch.arange(width, device=logits.device) + args["first_class"]
        even = smoothing / max(args["classes"] or width, 1)
        self.shares = (1 - smoothing) * (classes == self._target[..., None]).to(dtype) + even

    def masked(self, values: Tensor) -> Tensor:
        return _unless_ignored(values, self._target, self._ignore_index)

    def stats(self) -> Tensor:
        """A NaN is not the largest, and shows in the sum."""
        numbers = torch.where(self.z.isnan(), _LOWEST, self.z)
        largest = functional.pad(numbers, (1, 0), value=_LOWEST).amax(-1)
        total = (self.z - largest[..., None]).exp().sum(-1)
        return self.masked(torch.stack([largest, total, self.by_shares(self.z)], -1))

    def by_shares(self, values: Tensor) -> Tensor:
        return torch.where(self.shares == 0, 0.0, self.shares * values).sum(-1)

    def probabilities(self, stats: Tensor) -> Tensor:
        return (self.z - stats[..., :1]).exp() / stats[..., 1:2]

    def exponent_sizes(self, stats: Tensor) -> Tensor:
        """An error in an exponent is a relative error in its power."""
        return 1 + _sizes(self.z - stats[..., :1]) + self.rounded

    def sum_size(self, stats: Tensor) -> Tensor:
        """The relative error of a row's sum of exponentials, in ulps."""
        return _sizes(self.probabilities(stats) * self.exponent_sizes(stats)).sum(-1)


def _sizes(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0.0, 0.0)


def _within_ulps(compute: Callable[[torch.dtype], Tensor], terms: Tensor) -> Expected:
    # Room for a zero of either sign.
    slack = _ROUNDINGS * FP32_ULP * terms + 2.0**-200
    return Expected(compute(torch.float64), slack, terms, [compute(torch.float32)])


def expect_stats(args: Arguments) -> Expected:
    rows = _Rows(args)
    stats = rows.stats()
    of_largest = _sizes(stats[..., 0]) * rows.rounded.any(-1)
    of_sum = _sizes(stats[..., 1]) * (rows.sum_size(stats) + of_largest)
    terms = torch.stack([of_largest, of_sum, rows.by_shares(_sizes(rows.z))], -1)
    return _within_ulps(lambda dtype: _Rows(args, dtype).stats(), terms)


def expect_loss(args: Arguments) -> Expected:
    def compute(dtype: torch.dtype) -> Tensor:
        given = args | {"logits": args["logits"].detach().to(dtype)}
        return cross_entropy(**references.named_by(cross_entropy, given))

    rows = _Rows(args)
    stats = rows.stats()
    largest, total, expected = stats.unbind(-1)
    # Smoothing sums z itself. Without it, the target's z is only subtracted from the largest.
    summed = _sizes(rows.z) if args["label_smoothing"] else rows.rounded
    terms = _sizes(total.log()) + _sizes(largest - expected) + rows.by_shares(summed)
    terms = rows.masked(terms + rows.sum_size(stats))
    if args["reduction"] != "none":
        terms = terms.sum() / (rows.kept.sum().clamp(min=1) if args["reduction"] == "mean" else 1)
    return _within_ulps(compute, terms)


def _gradient_sizes(rows: _Rows, stats: Tensor, weights: Tensor, logit_scale: float) -> Tensor:
    """The cap's slope is a difference from 1, so it counts as 1."""
    relative = rows.exponent_sizes(stats) + rows.sum_size(stats)[..., None]
    sizes = _sizes(rows.probabilities(stats) * relative) + rows.shares
    lost = _LEAST_NORMAL / FP32_ULP
    return rows.masked(_sizes((sizes + lost) * weights[..., None] * logit_scale) + lost)


def expect_gradients(args: Arguments, grads: dict[str, Tensor]) -> dict[str, Expected]:
    """For the Python function, by autograd through PyTorch's loss."""

    @torch.enable_grad()
    def compute(dtype: torch.dtype) -> Tensor:
        logits = args["logits"].detach().to(dtype).requires_grad_()
        loss = cross_entropy(**references.named_by(cross_entropy, args | {"logits": logits}))
        return torch.autograd.grad(loss, logits, grads["loss"].to(dtype))[0]

    rows = _Rows(args)
    weights = grads["loss"].double() / (rows.kept.sum() if args["reduction"] == "mean" else 1)
    terms = _gradient_sizes(rows, rows.stats(), weights, args["logit_scale"])
    return {"logits": _within_ulps(compute, terms)}


def expect_backward(args: Arguments) -> Expected:
    """For the backward op, from whatever statistics and count it was given."""
    weights = args["grad"].double() / (1 if args["count"] is None else args["count"])

    def compute(dtype: torch.dtype) -> Tensor:
        rows = _Rows(args, dtype)
        excess = rows.probabilities(args["stats"].to(dtype)) - rows.shares
        return rows.masked(excess * rows.slope * weights.to(dtype)[..., None])

    terms = _gradient_sizes(_Rows(args), args["stats"].double(), weights, args["logit_scale"])
    return _within_ulps(compute, terms)
