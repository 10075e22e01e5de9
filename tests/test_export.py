"""Exported programs: sizes that come from the data, and gradients."""

import io

import pytest
import torch

import seamops


def longest_as_a_number(values, lengths):
    offsets = seamops.lengths_to_offsets(lengths)
    return seamops.jagged_to_dense(values, offsets, lengths.max().item())


def longest_as_a_tensor(values, lengths):
    return seamops.jagged_to_dense(values, seamops.lengths_to_offsets(lengths), [lengths.max()])


def total_length(values, lengths):
    dense, offsets = values.expand(3, -1, -1), seamops.lengths_to_offsets(lengths)
    return seamops.dense_to_jagged(dense, offsets, lengths.sum().item()) + seamops.dense_to_jagged(
        dense, offsets, lengths.sum()
    )


def chosen_tokens(values, lengths):
    chosen = lengths.nonzero()
    routing = seamops.moe_route(chosen, 3, align=2, capacity=lengths.max().item())
    tokens = seamops.embedding_fetch(values, chosen[:, 0])
    return seamops.moe_combine(seamops.moe_dispatch(tokens, routing), routing.token_table)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values, lengths):
        return self.function(values, lengths)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "function", [longest_as_a_number, longest_as_a_tensor, total_length, chosen_tokens]
)
def test_a_size_from_the_data(function, strict):
    values = torch.randn(6, 4)
    program = torch.export.export(
        Wrapped(function), (values, torch.tensor([2, 1, 3])), strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(file).module()

    lengths = torch.tensor([5, 0, 1])
    results = [run(values.requires_grad_(), lengths) for run in (loaded, function)]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), values)[0] for each in results))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiling_does_not_pass_for_exporting():
    """An export forgoes the writes into a cache, and the overlap of a fetch from the host."""
    module = Wrapped(lambda values, _: values + seamops._hooks.is_exporting())
    args = torch.zeros(1), torch.zeros(1)
    assert torch.compile(module, backend="eager", fullgraph=True)(*args) == 0
    for strict in (False, True):
        assert torch.export.export(module, args, strict=strict).module()(*args) == 1
