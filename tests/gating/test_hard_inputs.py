"""Inputs that break other libraries."""

import math

import pytest
import torch
from gating.calls import (
    NAME,
    PATHS,
    SCORINGS,
    arguments,
    each_path,
    grads_for,
    reference_ids,
    verify,
)

import row_calls
import seamops
from support import untouched

pytestmark = pytest.mark.kernel

INF, NAN = math.inf, math.nan


def gate(device, logits, k, bias=None, **options):
    """Of one token, as lists."""
    logits = torch.tensor([logits], dtype=torch.float32, device=device)
    bias = None if bias is None else torch.tensor(bias, dtype=torch.float32, device=device)
    scores, ids = seamops.moe_gate(logits, k, bias=bias, **options)
    return scores[0].tolist(), ids[0].tolist()


def assert_exact_choices(args):
    """For inputs whose ranks either tie exactly or are far apart."""
    ids = verify(args, with_gradient=False)["expert_ids"]
    assert ids.tolist() == reference_ids(args).tolist()
    return ids


def test_known_values(device):
    assert gate(device, [0, 0, 0, 0], 2) == ([0.25, 0.25], [0, 1])
    assert gate(device, [-INF, 0, 0], 3, scale=3.0) == ([1.5, 1.5, 0], [1, 2, 0])
    biased = {"scoring": "sigmoid", "bias": [0, 0, 0.75]}
    assert gate(device, [INF, -INF, 0], 2, **biased) == ([0.5, 1], [2, 0])
    assert gate(device, [0.3, 1.7], 1, normalize=True) == ([1], [1])
    scores, ids = gate(device, [100, 400], 2, scoring="sqrt_softplus")
    assert (scores, ids) == (pytest.approx([20, 10], rel=3e-7), [1, 0])


def test_nan_ranks_below_minus_infinity_and_the_zeros_tie(device):
    logits = [NAN, -INF, -0.0, -NAN, 0.0, -0.0, INF]
    assert gate(device, logits, 7, scoring="sigmoid")[1] == [6, 2, 4, 5, 1, 0, 3]


def test_scores_that_round_alike_rank_by_their_logits_only_with_no_bias_or_groups(device):
    logits = [30, 50, 40]
    assert gate(device, logits, 3, scoring="sigmoid") == ([1, 1, 1], [1, 2, 0])
    assert gate(device, logits, 3, scoring="sigmoid", bias=[0, 0, 0])[1] == [0, 1, 2]
    assert gate(device, logits, 3, scoring="sigmoid", groups=1, kept_groups=1)[1] == [0, 1, 2]


@pytest.mark.parametrize(("group_top", "expected"), [(1, 0), (2, 3), (3, 6)])
def test_a_group_ranks_by_the_sum_of_its_best(device, group_top, expected):
    bias = [9, 0, 0, 6, 6, 0, 5, 5, 5]
    options = {"groups": 3, "kept_groups": 1, "group_top": group_top}
    assert gate(device, [0] * 9, 1, bias, **options)[1] == [expected]


@each_path
def test_rows_of_one_value(device, options):
    args = arguments(device, **options)
    args["logits"].copy_(torch.tensor([[NAN], [0.0], [-INF], [INF], [-3.0]]))
    if args["bias"] is not None:
        args["bias"].fill_(-2)
    assert assert_exact_choices(args).tolist() == [list(range(args["k"]))] * 5


@each_path
def test_many_ties_go_to_the_lower_expert(device, options):
    args = arguments(device, 4, **options)
    logits = args["logits"]
    logits.copy_((logits - torch.arange(4, device=device)[:, None]).round().clamp(-1, 1))
    if args["bias"] is not None:
        args["bias"].copy_((args["bias"] > 0) * 8)
    assert_exact_choices(args)


@each_path
def test_a_few_numbers_among_nan(device, options):
    args = arguments(device, 3, **options)
    logits = args["logits"]
    logits.masked_fill_(logits < torch.tensor([[2.5], [1.0], [INF]], device=device), NAN)
    assert_exact_choices(args)


@row_calls.each_of("options", {name: each for name, each in PATHS.items() if "groups" in each})
@pytest.mark.parametrize("shift", [-5.0, -INF])
def test_negative_ranks_take_nothing_from_a_dropped_group(device, options, shift):
    args = arguments(device, 3, **options | {"bias_dtype": "float32"})
    args["bias"] += shift
    ids = verify(args)["expert_ids"]
    groups = ids // (options["experts"] // options["groups"])
    assert all(len(set(row)) <= options["kept_groups"] for row in groups.tolist())


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
def test_the_whole_curve_with_its_tails(device, scoring, normalize):
    options = {"scoring": scoring, "normalize": normalize, "dtype": "float32"}
    for logits in (torch.linspace(-12, 12, 512), torch.linspace(-80, 80, 512)):
        args = arguments(device, 64, experts=8, k=5, **options)
        args["logits"].copy_(logits.view(64, 8))
        verify(args)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
def test_masked_and_huge_logits_have_finite_gradients(device, scoring, normalize):
    lowest = torch.finfo(torch.float32).min
    rows = [[1e4, 0, -1e4, -INF], [lowest, lowest, 1, lowest], [-200, -300, -400, -500]]
    logits = torch.tensor(rows, device=device, requires_grad=True)
    scores, ids = seamops.moe_gate(logits, 4, scoring=scoring, normalize=normalize)
    scores.backward(torch.arange(12.0, device=device).view(3, 4))
    assert ids.tolist() == [[0, 1, 2, 3], [2, 0, 1, 3], [0, 1, 2, 3]]
    assert scores.isfinite().all()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("k", [4, 33])
def test_a_bias_may_choose_scores_as_small_as_the_epsilon(device, k):
    options = {"dtype": "float32", "bias_dtype": "float32", "normalize": True}
    args = arguments(device, 30, experts=40, k=k, **options)
    args["bias"].fill_(4)[k:] = 0
    args["logits"][:, :k] -= torch.arange(0, 60, 2, device=device)[:, None]
    results = verify(args)
    assert results["scores"][0].sum().item() == pytest.approx(1)
    assert results["scores"][-1].sum() < 0.01
    assert results["grad_logits"][23].all()


def test_one_nan_spoils_a_softmaxs_row_and_its_gradient(device):
    args = arguments(device, 1, normalize=True)
    args["logits"][0, 77] = NAN
    results = row_calls.call(NAME, args, grads_for(args))
    assert results["scores"].isnan().all()
    assert results["grad_logits"].isnan().all()


@pytest.mark.parametrize("scoring", SCORINGS)
def test_nan_stays_in_its_row(device, scoring):
    args = arguments(device, scoring=scoring, normalize=True)
    grads = grads_for(args)
    clean = row_calls.call(NAME, args, grads)
    args["logits"][2] = NAN
    others = [0, 1, 3, 4]
    found = row_calls.call(NAME, args, grads)
    assert found["scores"][2].isnan().all()
    row_calls.assert_same(*({n: each[n][others] for n in each} for each in (found, clean)))


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrt_softplus"])
def test_nan_that_is_not_chosen_reaches_nothing(device, scoring):
    logits = torch.tensor([[1, NAN, 2, 0]], device=device, requires_grad=True)
    scores, _ = seamops.moe_gate(logits, 2, scoring=scoring, normalize=True)
    scores[0, 0].backward()
    assert logits.grad.sign().tolist() == [[-1, 0, 1, 0]]
    assert logits.grad[0, 1] == 0


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(("tokens", "experts", "k"), [(0, 8, 2), (3, 8, 0), (3, 0, 0), (0, 0, 0)])
def test_nothing_to_do(device, scoring, tokens, experts, k):
    logits = torch.ones(tokens, experts, device=device, requires_grad=True)
    scores, ids = seamops.moe_gate(logits, k, scoring=scoring, normalize=True)
    scores.sum().backward()
    assert scores.shape == ids.shape == (tokens, k)
    assert torch.equal(logits.grad, torch.zeros_like(logits))


@pytest.mark.large
@pytest.mark.parametrize("path", ["softmax-8", "33-of-50"])
def test_more_tokens_than_a_grid_has_in_y(device, path):
    args = arguments(device, 7, **PATHS[path])
    grads = grads_for(args)
    index = torch.arange(70_000, device=device) % 7
    row_calls.assert_rows_keep_their_bits(NAME, args, grads, verify(args), index)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("path", ["softmax-8", "top-3-in-groups"])
def test_more_tokens_than_a_grid_has_blocks(path):
    args = arguments("cuda", 7, **PATHS[path])
    grads = grads_for(args)
    untouched((32 * 2**30,), torch.uint8, args["logits"].device)
    index = torch.arange(2**24 + 5, device="cuda") % 7
    row_calls.assert_rows_keep_their_bits(NAME, args, grads, verify(args), index)


@pytest.mark.large
@pytest.mark.parametrize(
    "options",
    [
        {"experts": 70_000, "k": 70_000, "dtype": "float32"},
        pytest.param({"experts": 2**20, "groups": 1024, "kept_groups": 7}, marks=pytest.mark.slow),
    ],
    ids=["all-of-70000", "the-most-experts"],
)
def test_very_many_experts(device, options):
    verify(arguments(device, 2, normalize=True, **options))


@pytest.mark.large
@pytest.mark.parametrize("path", ["softmax-128", "33-of-50"])
def test_rows_past_32_bits(device, path):
    args = arguments(device, 4, **PATHS[path])
    results = verify(args)
    far = untouched((4, 2**32 // 3 + 1024 & -64), torch.bfloat16, device)
    moved = {"grad": torch.ones_like(args["scores"]), "grad_logits": args["logits"]}
    moved |= {name: args[name] for name in ("logits", "scores", "expert_ids")}
    for number, (name, near) in enumerate(moved.items()):
        place = far[:, 128 * number :][:, :128].view(near.dtype)
        moved[name] = place[:, : near.shape[1]].copy_(near)
    grad, grad_logits = moved.pop("grad"), moved.pop("grad_logits")
    torch.ops.seamops.moe_gate(**args | moved)
    moved["grad_logits"] = grad_logits
    torch.ops.seamops.moe_gate_backward(
        grad.copy_(grads_for(args)["scores"]),
        moved["logits"],
        moved["expert_ids"],
        normalize=True,
        grad_logits=grad_logits,
    )
    row_calls.assert_same(moved, results)


@pytest.mark.parametrize("low", [-39, -41, -104, -1e4, -math.inf])
def test_a_graph_of_gradients_takes_masked_experts(device, low):
    logits = torch.tensor([[low, low, 1.0]], device=device, requires_grad=True)
    total = seamops.moe_gate(logits, 2, scoring="sqrt_softplus")[0].sum()
    (grad,) = torch.autograd.grad(total, logits, create_graph=True)
    assert grad[0, 0].item() == pytest.approx(math.exp(low / 2) / 2, rel=1e-5, abs=0)
