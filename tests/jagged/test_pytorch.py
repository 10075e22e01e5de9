"""Jagged tensors under autograd and the compiler, beyond what tests/operators has for all."""

import pytest
import torch

import seamops
from seamops._kit.jagged import reference
from seamops._kit.jagged.case import Case
from support import assert_compiles_once

both_ways = pytest.mark.parametrize("to_dense", [False, True])


def converter(to_dense):
    return seamops.jagged_to_dense if to_dense else seamops.dense_to_jagged


@both_ways
def test_plain_conversion_has_gradients_of_any_order(device, to_dense):
    args = Case(3, (3, 3), 2, dtype=torch.float64).arguments(to_dense, device)
    source = args.pop("values" if to_dense else "dense").requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: converter(to_dense)(x, **args).square(), source)


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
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

    @pytest.mark.gpu
    def test_the_gradient_of_a_maximum_over_later_sequences(self):
        def later(values, offsets):
            return seamops.jagged_reduce(values, offsets[2:], "max")

        values = torch.tensor([9.0, 8, 1, 3, 2, 5, 4], device="cuda", requires_grad=True)
        offsets = torch.tensor([0, 1, 2, 5, 7], device="cuda")
        largest = torch.compile(later, fullgraph=True)(values, offsets)
        largest.backward(values.new_tensor([10, 20]))
        assert largest.tolist() == [3, 5]
        assert values.grad.tolist() == [0, 0, 0, 10, 0, 20, 0]
