"""Inputs that break other libraries."""

import dataclasses

import pytest
import torch

import seamops
from seamops._kit.accuracy import bits
from seamops._kit.gradients import differentiate
from seamops._kit.moe.case import Case
from seamops._kit.moe.verify import (
    verify_combine,
    verify_dispatch,
    verify_dispatch_fp8,
    verify_route,
)
from support import assert_same_bits, normal, relaid, untouched

pytestmark = pytest.mark.kernel

BF16 = torch.bfloat16


def verify_all(case, device):
    verify_route(case.route_arguments(device))
    verify_dispatch(case.dispatch_arguments(device), case.normal(case.tokens * case.top_k, device))
    verify_dispatch_fp8(case.dispatch_arguments(device))
    verify_combine(case.combine_arguments(device), case.normal(case.tokens, device))


@pytest.mark.large
def test_offsets_past_32_bits(device):
    case = Case(2, 64, top_k=2, experts=4)
    far = untouched((4, 2**32 // 3 + 1024 & -64), BF16, device)
    args = case.combine_arguments(device)
    args["rows"] = far[:, :64].copy_(args["rows"])
    verify_combine(args, case.normal(2, device))

    dispatch = case.dispatch_arguments(device)
    dispatch["x"] = far[::3, :64].copy_(dispatch["x"])
    verify_dispatch(dispatch)
    verify_dispatch_fp8(dispatch | {"out": far[:, 64:96].view(torch.float8_e4m3fn)})


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.large
def test_more_than_2_to_the_32_elements():
    case, device = Case(76_000, 7168), torch.device("cuda")
    untouched((3, case.tokens * 8, case.width), BF16, device)
    args = case.dispatch_arguments(device)
    x, table = args["x"], args["routing"].token_table
    rows = seamops.moe_dispatch(**args)
    scores = torch.full(table.shape, 0.25, device=device)
    results = differentiate(
        seamops.moe_combine, {"rows": rows, "token_table": table, "score_table": scores}, x
    )
    last = args["routing"].source[-1000:] // 8
    assert torch.equal(rows[-1000:], x[last])
    assert torch.equal(results["out"], 2 * x)
    assert torch.equal(results["rows"][-1000:], x[last] / 4)
    torch.testing.assert_close(
        results["score_table"][:, 7], x.float().square().sum(1), rtol=1e-5, atol=0
    )


@pytest.mark.large
def test_more_tokens_than_a_grid_dimension(device):
    verify_all(Case(70_000, 8, top_k=2, experts=4), device)


@pytest.mark.large
@pytest.mark.parametrize("experts", [256, 2000, 2**20])
def test_routing_many_choices_or_experts(device, experts):
    ids = torch.randint(experts + 1, (40_000, 8), generator=torch.Generator().manual_seed(0))
    verify_route({"expert_ids": ids.to(device), "num_experts": experts, "capacity": 1200})


@pytest.mark.parametrize("tokens", [0, 1, 3000])
@pytest.mark.parametrize(
    "options",
    [
        {"num_experts": 1024},
        {"num_experts": 1025, "align": 4},
        {"num_experts": 2048, "capacity": 2, "align": 3},
        {"num_experts": 65_536, "local_experts": (7, 5000), "capacity": 0},
        {"num_experts": 65_536, "local_experts": (1000, 65_536)},
    ],
)
def test_routing_among_more_experts_than_have_counters(device, tokens, options):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(-1, options["num_experts"] + 1, (3, tokens), generator=generator)
    ids[1, ::2] = 1023
    verify_route({"expert_ids": ids.to(device).T, **options})


@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [(300, 256, BF16), (1001, 77, torch.float32), (9, 8200, torch.float16)],
)
def test_dispatch_of_a_column_major_input(device, tokens, width, dtype):
    args = Case(tokens, width, top_k=2, experts=4, dtype=dtype).dispatch_arguments(device)
    args["x"] = relaid(args["x"], "reversed axes")
    verify_dispatch(args)
    verify_dispatch_fp8(args)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.complex128])
def test_dispatch_of_a_column_major_input_of_any_dtype(device, dtype):
    routing = Case(300, top_k=1, experts=4).dispatch_arguments(device)["routing"]
    x = (torch.arange(250 * 310, device=device) % 251).to(dtype).view(250, 310).T[3:303]
    assert torch.equal(seamops.moe_dispatch(x, routing), x[routing.source.long()])


@pytest.mark.parametrize("width", [2880, 3584, 50, 8, 1, 24])
def test_widths_that_fit_no_tile_write_nothing_beyond(device, width):
    case = Case(9, width, top_k=3, experts=8)
    verify_all(case, device)
    for first in (8, 9):
        frame = torch.full((9, width + 24), 7.0, dtype=BF16, device=device)
        args = case.combine_arguments(device)
        seamops.moe_combine(**args, out=frame[:, first : first + width])
        assert torch.equal(frame[:, first : first + width], seamops.moe_combine(**args))
        assert (frame[:, :first] == 7).all() and (frame[:, first + width :] == 7).all()  # noqa: PT018


@pytest.mark.parametrize("case", [Case(0, 64), Case(5, 0), Case(5, 64, top_k=0)])
def test_nothing_to_do_still_joins_the_graph(device, case):
    verify_all(case, device)


def test_empty_tokens_take_no_time(device):
    rows = torch.empty(3, 0, device=device, requires_grad=True)
    out = seamops.moe_combine(rows, torch.empty(2**50, 0, dtype=torch.int32, device=device))
    out.backward(torch.empty_like(out))
    assert (out.shape, rows.grad.shape) == ((2**50, 0), (3, 0))


def test_skipped_entries_give_finite_results_and_no_gradient(device):
    ids = torch.tensor(
        [[0, -1], [4, 4], [1, 2], [-1, -1], [3, 4], [2, 0], [-1, 1], [3, 3]], device=device
    )
    routing = seamops.moe_route(ids, 4, align=4)
    rows = normal((len(routing.source), 16), BF16, device)
    rows[routing.source < 0] = torch.inf
    skipped = (ids < 0) | (ids == 4)
    args = {
        "rows": rows,
        "token_table": routing.token_table,
        "score_table": torch.where(skipped, torch.nan, 0.5),
    }
    results = differentiate(seamops.moe_combine, args, normal((8, 16), BF16, device))
    assert all(result.isfinite().all() for result in results.values())
    assert not results["score_table"][skipped].any()
    assert not results["rows"][routing.source < 0].any()


@pytest.mark.large
def test_one_hot_row_gets_the_fp32_sum_and_the_same_bits_each_time(device):
    table = torch.randint(8, (100_000, 1), generator=torch.Generator().manual_seed(0)).to(device)
    args = {"rows": normal((8, 64), BF16, device), "token_table": table}
    grad = (0.01 + 0.001 * normal((100_000, 64), torch.float32, device)).to(BF16)
    verify_combine(args, grad)
    args["rows"], grad = args["rows"].float(), grad.float() / 3
    assert_same_bits(*(differentiate(seamops.moe_combine, args, grad) for _ in range(2)))


@pytest.mark.parametrize(("width", "dtype"), [(264, BF16), (5, BF16), (36, torch.float32)])
@pytest.mark.parametrize("clustered", [False, True])
def test_rows_that_few_and_many_entries_share(device, width, dtype, clustered):
    """A GPU lists and sums a row in other ways from 32 entries on, and from 64."""
    generator = torch.Generator().manual_seed(0)
    counts = torch.tensor([1500, 0, 1, 2, 31, 32, 33, 63, 64, 65, 97, 700, 1] + [40] * 35)
    table = torch.cat((torch.arange(len(counts)).repeat_interleave(counts), torch.full((11,), -1)))
    if not clustered:
        table = table[torch.randperm(len(table), generator=generator)]
    table = table.view(-1, 4).to(device)
    args = {
        "rows": normal((len(counts), width), dtype, device),
        "token_table": table,
        "score_table": normal(table.shape, torch.float32, device, 1),
        "scale": 0.7,
    }
    grad = normal((len(table), width), dtype, device, 2)
    verify_combine(args, grad)
    assert_same_bits(*(differentiate(seamops.moe_combine, args, grad) for _ in range(2)))


@pytest.mark.large
@pytest.mark.parametrize("share", [0.0003, 0.2, 1.0])
def test_dropped_choices_on_row_0(device, share):
    generator = torch.Generator().manual_seed(0)
    table = torch.randperm(2**17, generator=generator).view(-1, 8)
    table[torch.rand(table.shape, generator=generator) < share] = 0
    args = {"rows": normal((2**17, 4), torch.float32, device), "token_table": table.to(device)}
    grad = normal((2**14, 4), torch.float32, device, 1)
    verify_combine(args, grad)
    assert_same_bits(*(differentiate(seamops.moe_combine, args, grad) for _ in range(2)))


def test_a_backward_takes_nothing_from_the_workspace_of_the_one_before(device):
    """Calls of one size get the same memory from PyTorch, with the last table's traces in it."""
    distinct = torch.randperm(6000, generator=torch.Generator().manual_seed(0)).to(device)
    one_shared, one_unnamed = distinct.clone(), distinct.clone()
    one_shared[-1], one_unnamed[-1] = distinct[0], -1
    rows, grad = normal((6000, 24), BF16, device), normal((1500, 24), BF16, device, 1)
    for table in (distinct, one_shared, one_unnamed, one_shared, distinct, distinct // 2, distinct):
        verify_combine({"rows": rows, "token_table": table.view(1500, 4)}, grad)


def test_the_gradient_of_a_sum(device):
    case = Case(6, 64, top_k=2, experts=4)
    ones = torch.ones((), dtype=BF16, device=device)
    for function, args, rows in (
        (seamops.moe_combine, case.combine_arguments(device), 6),
        (seamops.moe_dispatch, case.dispatch_arguments(device), 12),
    ):
        grad = ones.expand(rows, 64)
        assert_same_bits(
            differentiate(function, args, grad), differentiate(function, args, grad.contiguous())
        )


def test_stored_fp8_bytes(device):
    x = torch.tensor([[448, 1.0625, 1.1875, -0.0] * 4], device=device)
    routing = seamops.moe_route(torch.zeros(1, 1, dtype=torch.long, device=device), 1, align=2)
    rows, scales = seamops.moe_dispatch_fp8(x, routing)
    assert bits(rows)[:, :4].tolist() == [[0x7E, 0x38, 0x3A, 0x80], [0, 0, 0, 0]]
    assert scales[:, 0].tolist() == [1.0, pytest.approx(1e-12 / 448, rel=1e-6, abs=0)]


def test_dispatch_copies_any_dtype(device):
    routing = Case(4, top_k=2, experts=4).dispatch_arguments(device)["routing"]
    routing = dataclasses.replace(routing, source=routing.source.long())
    verify_dispatch({"x": torch.arange(12, device=device).view(4, 3), "routing": routing})


def test_one_row_that_a_token_names_300_times(device):
    rows, table = torch.full((1, 8), 0.1, device=device), torch.zeros(1, 300, device=device).int()
    verify_combine({"rows": rows, "token_table": table}, torch.full_like(rows, 0.1))
