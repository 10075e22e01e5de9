"""The MoE operators under autograd, streams, graphs and the compiler."""

import dataclasses

import pytest
import torch
from torch.utils import _pytree

import seamops
from seamops._kit.gradients import differentiate
from seamops._kit.moe.case import Case
from seamops._kit.moe.verify import (
    verify_combine,
    verify_dispatch,
    verify_dispatch_fp8,
    verify_route,
)
from support import assert_compiles_once, assert_same_bits, in_a_graph, on_a_busy_stream

CASE = Case(6, 64, top_k=2, experts=4)
OPS = torch.ops.seamops


def layer(x, expert_ids, scores, capacity=None):
    routing = seamops.moe_route(expert_ids, 4, align=2, capacity=capacity)
    return seamops.moe_combine(
        2 * seamops.moe_dispatch(x, routing), routing.token_table, scores, scale=0.5
    )


def layer_arguments(case, device):
    return {
        "x": case.normal(case.tokens, device),
        "expert_ids": case.route_arguments(device)["expert_ids"],
        "scores": case.combine_arguments(device)["score_table"],
    }


def test_routing_is_a_pytree_and_no_tuple():
    routing = CASE.dispatch_arguments("cpu")["routing"]
    assert not isinstance(routing, tuple)
    assert _pytree.tree_map(torch.Tensor.long, routing).offsets.dtype == torch.int64


def test_calls_with_no_gradient_say_so(device):
    combine, dispatch = CASE.combine_arguments(device), CASE.dispatch_arguments(device)
    combine["score_table"].requires_grad_()
    dispatch["x"].requires_grad_()
    for call in (seamops.moe_combine, OPS.moe_combine):
        with pytest.raises(RuntimeError, match="score_table requires a gradient"):
            call(**combine, out=CASE.normal(6, device))
    with pytest.raises(RuntimeError, match="moe_dispatch_fp8: x requires a gradient"):
        seamops.moe_dispatch_fp8(**dispatch)
    with pytest.raises(RuntimeError, match=r"moe_combine_backward: .* requires a gradient"):
        torch.autograd.grad(
            seamops.moe_combine(**combine).sum(), combine["score_table"], create_graph=True
        )


@pytest.mark.parametrize("name", ["rows", "score_table", "residual"])
def test_each_gradient_alone(device, name):
    args = CASE.combine_arguments(device) | {"residual": CASE.normal(6, device, 1)}
    grad = CASE.normal(6, device)
    together = differentiate(seamops.moe_combine, args, grad)
    args[name].requires_grad_()
    seamops.moe_combine(**args).backward(grad)
    assert torch.equal(args[name].grad, together[name])


def test_a_write_in_place_bumps_the_version(device):
    out = CASE.normal(6, device)
    seamops.moe_combine(**CASE.combine_arguments(device), residual=out, out=out)
    assert out._version > 0


def test_opcheck(device):
    choices, combine = CASE.route_arguments(device), CASE.combine_arguments(device)
    routing = seamops.moe_route(**choices)
    x, rows = CASE.normal(6, device), CASE.normal(12, device)
    torch.library.opcheck(OPS.moe_route.default, (), choices | dataclasses.asdict(routing))
    torch.library.opcheck(OPS.moe_dispatch.default, (x, routing.token_table, routing.source, rows))
    torch.library.opcheck(OPS.moe_combine.default, (), combine | {"out": x})
    torch.library.opcheck(OPS.moe_combine_backward.default, (x,), combine | {"grad_rows": rows})


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [on_a_busy_stream, in_a_graph])
def test_on_streams_and_in_graphs(wrap):
    case = Case(300, 64)
    verify_route(case.route_arguments("cuda"), wrap(seamops.moe_route, "expert_ids"))
    verify_dispatch(case.dispatch_arguments("cuda"), dispatch=wrap(seamops.moe_dispatch, "x"))
    verify_dispatch_fp8(case.dispatch_arguments("cuda"), wrap(seamops.moe_dispatch_fp8, "x"))
    verify_combine(case.combine_arguments("cuda"), combine=wrap(seamops.moe_combine, "token_table"))

    def backward(**args):
        results = {
            "grad_rows": torch.empty_like(args["rows"]),
            "grad_scores": torch.empty_like(args["score_table"]),
        }
        OPS.moe_combine_backward(**args, **results)
        return results

    args = case.combine_arguments("cuda") | {"grad": case.normal(300, "cuda")}
    assert_same_bits(wrap(backward, "token_table")(**args), backward(**args))


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    def test_a_layer_trains_at_every_size(self, device):
        def check(compiled, tokens):
            case = dataclasses.replace(CASE, tokens=tokens)
            args, grad = (
                layer_arguments(case, device) | {"capacity": tokens // 3},
                case.normal(tokens, device, 1),
            )
            assert_same_bits(differentiate(compiled, args, grad), differentiate(layer, args, grad))

        assert_compiles_once(layer, check)

    @pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
    def test_dispatch_fp8(self, device, scale_dtype):
        def check(compiled, tokens):
            args = dataclasses.replace(CASE, tokens=tokens).dispatch_arguments(device)
            verify_dispatch_fp8(args | {"block": 32, "scale_dtype": scale_dtype}, compiled)

        assert_compiles_once(seamops.moe_dispatch_fp8, check)

    def test_views_made_inside_the_graph(self, device):
        def step(both, args):
            seamops.moe_combine(**args, residual=both[1], out=both[1])

        def check(compiled, tokens):
            case = dataclasses.replace(CASE, tokens=tokens)
            args, both = (
                case.combine_arguments(device),
                torch.stack([case.normal(tokens, device)] * 2),
            )
            expected = both.clone()
            step(expected, args)
            compiled(both, args)
            assert torch.equal(both, expected)

        assert_compiles_once(step, check)
