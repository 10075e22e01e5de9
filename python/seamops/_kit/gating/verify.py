"""Judges gating. Ranks that fp32 cannot tell apart may come in either order."""

import torch
from torch import Tensor

from seamops._kit import accuracy, references
from seamops._kit.accuracy import FP32_ULP, Expected, Mismatch
from seamops._kit.gating import reference
from seamops._kit.references import Arguments, named_by

_RANK_ULPS = 4
# A few ulps of this are the least normal fp32 value, below which a score may be lost whole.
_LEAST_SIZE = 2.0**-103


def judge(before: Arguments, after: Arguments) -> None:
    ids = after["expert_ids"]
    accuracy.check_shape("expert_ids", ids, (len(before["logits"]), before["k"]))
    if ids.numel():
        _check_choices(references.in_float64(before), ids.long())
    accuracy.check_rounded("scores", after["scores"], expect_scores(before | {"expert_ids": ids}))


def expect_scores(args: Arguments) -> Expected:
    """Of the experts in `expert_ids`."""
    terms = _Sizes(args).of_results * abs(args["scale"])
    return references.expect_each(reference.chosen_scores, args, terms)


def expect_gradients(args: Arguments, grads: dict[str, Tensor]) -> dict[str, Expected]:
    sizes, grad = _Sizes(args), grads["scores"].double().abs() * abs(args["scale"])
    if args["normalize"]:
        grad = grad + (grad * sizes.results).sum(1, keepdim=True)
    of_chosen = 2 * grad * sizes.of_results
    terms = torch.zeros_like(sizes.of_scores).scatter(1, args["expert_ids"].long(), of_chosen)
    if args["scoring"] == "softmax":
        terms = terms + sizes.of_scores * of_chosen.sum(1, keepdim=True)
    return references.expect_each_gradient(
        reference.chosen_scores, args, [grads["scores"]], {"logits": terms}
    )


def _sizes_of_scores(logits: Tensor, scoring: str) -> Tensor:
    """For each score, the magnitude that its error is a few ulps of.

    A softmax rounds a logit's distance from the largest before its exp, so the error grows with
    that distance.
    """
    scores = reference.score(logits, scoring)
    if scoring != "softmax" or not logits.numel():
        return 2 * scores + _LEAST_SIZE
    own = scores + (scores * (logits.amax(1, keepdim=True) - logits)).nan_to_num(0.0)
    return own + scores * own.sum(1, keepdim=True) + _LEAST_SIZE


class _Sizes:
    """Of all the scores, and of the results before their scale."""

    def __init__(self, args: Arguments) -> None:
        logits, ids = args["logits"].detach().double(), args["expert_ids"].long()
        self.of_scores = _sizes_of_scores(logits, args["scoring"])
        self.results = reference.score(logits, args["scoring"]).gather(1, ids)
        self.of_results = self.of_scores.gather(1, ids)
        if args["normalize"]:
            divisor = self.results.sum(1, keepdim=True) + reference.EPSILON
            self.results, own = self.results / divisor, self.of_results / divisor
            self.of_results = own + self.results * own.sum(1, keepdim=True)


def _check_choices(args: Arguments, ids: Tensor) -> None:
    logits, bias = args["logits"], args["bias"]
    _reject(ids, (ids < 0) | (ids >= logits.shape[1]), f"an expert, below {logits.shape[1]}")
    order = ids.argsort(dim=1, stable=True)
    repeats = ids.gather(1, order).diff(dim=1, prepend=ids[:, :1] * 0 - 1) == 0
    _reject(ids, repeats.scatter(1, order, repeats), "one that was not chosen already")

    ranks = reference.ranks(**named_by(reference.ranks, args))
    slack = torch.zeros_like(ranks)
    if bias is not None or args["groups"] is not None:
        sizes = _sizes_of_scores(logits, args["scoring"]) + (0 if bias is None else bias.abs())
        slack = (_RANK_ULPS * FP32_ULP * sizes).nan_to_num(0.0, 0.0)
    low, high = ranks - slack, ranks + slack
    is_open = _check_groups(args, ids, low, high)

    # No expert that was open to a place, and is not in an earlier one, may surely rank higher.
    low, high = reference.ordered(low), reference.ordered(high)
    passed_over = low.where(is_open, -torch.inf).scatter(1, ids, -torch.inf).amax(1, keepdim=True)
    rivals = low.gather(1, ids).flip(1).cummax(1).values.flip(1).maximum(passed_over)
    _reject(ids, high.gather(1, ids) < rivals, "an expert that ranks higher")

    # Where a row first differs from the reference's, it must not be over a true tie.
    expected = reference.choose(**named_by(reference.choose, args))

    def same(values: Tensor) -> Tensor:
        values = reference.ordered(values.expand_as(logits))
        return values.gather(1, ids) == values.gather(1, expected)

    are_twins = same(logits) if bias is None else same(logits) & same(bias)
    is_tie = are_twins | (same(ranks) & ~ranks.gather(1, ids).isfinite())
    is_first = (ids != expected).cumsum(1) - (ids != expected).long() == 0
    is_wrong = is_first & is_tie & (ids > expected) & is_open.gather(1, expected)
    _reject(ids, is_wrong, "the lower expert of a tie")


def _check_groups(args: Arguments, ids: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Given bounds on the experts' ranks, returns whether each one's group was surely kept."""
    groups, kept = args["groups"], args["kept_groups"]
    if groups is None or kept == groups:
        return torch.ones_like(low, dtype=torch.bool)
    size = low.shape[1] // groups
    low, high = (
        reference.ordered(reference.group_ranks(bound, groups, args["group_top"]))
        for bound in (low, high)
    )
    is_used = torch.zeros_like(low, dtype=torch.bool).scatter(1, ids // size, True)
    is_kept = is_used | (low > high.topk(kept + 1).values[:, -1:])
    is_dropped = (high < low.topk(kept).values[:, -1:]) | (is_kept.sum(1, keepdim=True) > kept)
    _reject(ids, is_dropped.gather(1, ids // size), "an expert of a kept group")
    return is_kept.repeat_interleave(size, 1)


def _reject(ids: Tensor, is_wrong: Tensor, expected: str) -> None:
    if is_wrong.any():
        token, place = is_wrong.nonzero()[0].tolist()
        raise Mismatch(
            f"expert_ids{[token, place]} is {int(ids[token, place])}, expected {expected} "
            f"(the first of {int(is_wrong.sum())} wrong elements in {ids.numel()})"
        )
