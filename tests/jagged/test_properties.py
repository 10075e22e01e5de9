"""Seeded ragged trees, against the reference, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seamops
from seamops._kit.jagged import reference
from seamops._kit.jagged.verify import verify
from support import FLOATS, INDEX_TYPES, LAYOUTS, normal, relaid

pytestmark = pytest.mark.kernel

sampled = st.sampled_from
layouts = sampled(["dense"] * 6 + list(LAYOUTS))


def draw_tree(draw, device):
    """Offsets with empty and cut sequences, which may start above 0 and leave sequences over."""
    levels = draw(sampled([1, 1, 1, 2, 2, 3, 4, 5]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    batch = count = draw(sampled([5, 1, 2, 70, 0] if levels < 3 else [3, 1, 0]))
    offsets, max_lengths = [], []
    for _ in range(levels):
        longest = draw(sampled([3, 3, 1, 2, 0] + [[40, 200], [9], []][min(levels, 3) - 1]))
        lengths = torch.randint(-1, longest + 3, (count,), generator=generator).clamp(min=0)
        level = reference.lengths_to_offsets(lengths) + draw(sampled([0, 0, 2]))
        offsets.append(relaid(level.to(device, draw(sampled(INDEX_TYPES))), draw(layouts)))
        max_lengths.append(longest)
        count = int(level[-1]) + draw(sampled([0, 0, 3]))
    rows = draw(sampled([count, count, count // 2]))
    small = max(rows, batch * torch.Size(max_lengths).numel()) < 300
    width = draw(
        sampled(
            [(8,), (), (1,), (50,), (3,), (64,), (4,), (0,)] + small * [(264,), (4104,), (1025,)]
        )
    )
    return offsets, (batch, *max_lengths, *width), (rows, *width)


@pytest.mark.parametrize("to_dense", [False, True])
@given(data=st.data())
def test_conversion(device, to_dense, data):
    draw = data.draw
    offsets, dense_shape, values_shape = draw_tree(draw, device)
    dtype = draw(sampled(FLOATS))

    def tensor(dense, seed):
        values = normal(dense_shape if dense else values_shape, dtype, device, seed)
        values.view(-1)[seed::17] = draw(sampled([1.0, torch.inf, torch.nan, -0.0]))
        return relaid(values, draw(layouts))

    args = {"offsets": offsets[0] if len(offsets) == 1 and draw(st.booleans()) else offsets}
    if op := draw(sampled([None, None, "add", "mul"])):
        args |= {"op": op, "other": tensor(to_dense, 1)}
    if to_dense:
        args |= {"values": tensor(False, 0), "max_lengths": dense_shape[1 : len(offsets) + 1]}
        args["padding_value"] = draw(sampled([0, 0, -1, 0.1, -torch.inf]))
    else:
        args["dense"] = tensor(True, 0)
        if not (op or values_shape[0] == offsets[-1][-1]) or draw(st.booleans()):
            args["total_length"] = values_shape[0]
    verify(args, tensor(to_dense, 2))


@given(data=st.data())
def test_lengths_to_offsets(device, data):
    draw = data.draw
    rows = draw(sampled([(), (), (3,), (2, 1, 3), (0,)]))
    count = draw(sampled([5, 1, 0, 127, 128, 4096, 4097, 30_000]))
    lengths = torch.randint(1000, (*rows, count), generator=torch.Generator().manual_seed(count))
    lengths = relaid(lengths.to(device, draw(sampled(INDEX_TYPES))), draw(layouts))
    actual = seamops.lengths_to_offsets(lengths)
    torch.testing.assert_close(actual, reference.lengths_to_offsets(lengths), rtol=0, atol=0)
