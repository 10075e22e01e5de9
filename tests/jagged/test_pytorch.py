"""The jagged operators under autograd, streams, graphs and the compiler."""

import pytest
import torch

import seamops
from seamops._kit.jagged import reference
from seamops._kit.jagged.case import Case
from seamops._kit.jagged.verify import verify
from support import assert_compiles_once, in_a_graph, on_a_busy_stream

OPS = torch.ops.seamops
both_ways = pytest.mark.parametrize("to_dense", [False, True])


def converter(to_dense):
    return seamops.jagged_to_dense if to_dense else seamops.dense_to_jagged


@both_ways
def test_plain_conversion_has_gradients_of_any_order(device, to_dense):
    args = Case(3, (3, 3), 2, dtype=torch.float64).arguments(to_dense, device)
    source = args.pop("values" if to_dense else "dense").requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: converter(to_dense)(x, **args).square(), source)


def test_a_raw_call_refuses_a_gradient(device):
    args = Case(3, (4,), 8).arguments(True, device)
    out = seamops.jagged_to_dense(**args)
    with pytest.raises(RuntimeError, match="values requires a gradient"):
        OPS.jagged_to_dense(args["values"].requires_grad_(), *args["offsets"], out=out)


def test_opcheck(device):
    args = Case(3, (4,), 8).arguments(True, device)
    values, (offsets,), dense = args["values"], args["offsets"], seamops.jagged_to_dense(**args)
    torch.library.opcheck(OPS.jagged_to_dense.default, (values, offsets), {"out": dense})
    torch.library.opcheck(OPS.dense_to_jagged.default, (dense, offsets), {"out": values})
    torch.library.opcheck(OPS.lengths_to_offsets.default, (offsets.diff(), offsets))


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [on_a_busy_stream, in_a_graph])
def test_on_streams_and_in_graphs(wrap):
    for to_dense in (False, True):
        args = Case(30, (9,), 64).arguments(to_dense, "cuda")
        verify(args | {"offsets": args["offsets"][0]}, convert=wrap(converter(to_dense), "offsets"))
    lengths = torch.randint(9, (9000,), device="cuda")
    offsets = wrap(seamops.lengths_to_offsets, "lengths")(lengths=lengths)
    assert torch.equal(offsets, reference.lengths_to_offsets(lengths))


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    @both_ways
    @pytest.mark.parametrize("op", [None, "mul"])
    def test_one_graph_trains_at_every_size(self, device, to_dense, op):
        def check(compiled, size):
            args = Case(size, (size // 4, 5), 8, op=op).arguments(to_dense, device)
            verify(args, torch.rand_like(converter(to_dense)(**args)), compiled)

        assert_compiles_once(converter(to_dense), check)

    def test_a_length_read_from_the_offsets(self, device):
        def gather(dense, lengths):
            return seamops.dense_to_jagged(dense, seamops.lengths_to_offsets(lengths))

        def check(compiled, size):
            args = Case(size, (6,), 8).arguments(False, device)
            assert torch.equal(
                compiled(args["dense"], args["offsets"][0].diff()),
                reference.dense_to_jagged(**args),
            )

        assert_compiles_once(gather, check)
