"""`engram_gate`, `causal_conv` and `boundary_id`: seeded cases, hard inputs, errors and faults."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import row_calls
import seamops
from row_calls import on_paths, sampled
from seamops._kit.engram import layer_reference as reference
from support import normal, raises_fault, refused, runs_gpu_kernels, untouched

pytestmark = pytest.mark.kernel

GATE, CONV = "engram_gate", "causal_conv"
property_test = settings(max_examples=max(settings().max_examples // 4, 1))


@property_test
@given(data=st.data())
def test_the_gate_with_any_options(device, data):
    draw = data.draw
    options = {
        "tokens": draw(sampled([5, 1, 0, 33])),
        "branches": draw(sampled([4, 1, 2, 0])),
        "width": draw(sampled([64, 8, 1, 50, 520, 1032, 0])),
        "dtype": draw(row_calls.floats),
        "hidden_dtype": draw(sampled(["same", "same", "float32"])),
        "gamma_dtype": draw(sampled(["same", "float32", "float64"])),
        "gamma_offset": draw(sampled([0.0, 1.0])),
        "min_score": draw(sampled([1e-6, 0.25])),
        "add_hidden": draw(st.booleans()),
        "mask": draw(sampled(["none", "int32"])),
    }
    row_calls.verify_drawn(draw, GATE, device, options, data=draw(sampled(["hidden", "key"])))


@property_test
@given(data=st.data())
def test_the_convolution_with_any_options(device, data):
    draw = data.draw
    options = {
        "batch": draw(sampled([3, 1, 0, 9])),
        "length": draw(sampled([7, 1, 0, 40, 230])),
        "width": draw(sampled([64, 4, 1, 50, 136, 0])),
        "taps": draw(sampled([4, 1, 2, 3, 5, 32])),
        "dilation": draw(sampled([3, 1, 2, 50])),
        "activation": draw(sampled(["silu", "linear"])),
        "dtype": draw(row_calls.floats),
        "weight_dtype": draw(sampled(["same", "float32", "float64"])),
        "residual": draw(sampled(["same", "none", "float32"])),
        "packed": draw(st.booleans()),
        "mask": draw(st.booleans()),
    }
    row_calls.verify_drawn(draw, CONV, device, options)


@on_paths("width", [136, 8, 1024, 4096, 8200, 12296])
def test_each_way_of_holding_the_gates_rows(device, width):
    row_calls.verify_in_large_and_small_batches(GATE, device, width, branches=2, mask="int32")


def test_long_walks_have_the_bits_of_short_ones(device):
    """A GPU's walks grow with the batch, and then take their steps in several rounds."""
    length = 40_000 if device.type == "cuda" else 3000
    args = row_calls.arguments(CONV, device, batch=3, length=length, width=8, dilation=1)
    grads = row_calls.grads_for(CONV, args)
    results = row_calls.verify(CONV, args, grads)
    row_calls.assert_rows_keep_their_bits(CONV, args, grads, results, torch.tensor([2]).to(device))


@pytest.mark.parametrize("dilation", [1, 3])
def test_long_walks_pass_the_ends_of_sequences(device, dilation):
    """A GPU has other code for steps whose taps are all in x, and goes from one to the other."""
    sizes = {"batch": 900, "length": 200} if device.type == "cuda" else {"batch": 30, "length": 200}
    options = {"width": 8, "dilation": dilation, "packed": True, "mask": True}
    args = row_calls.arguments(CONV, device, **sizes, **options)
    args["mask"].fill_(1)[::97] = 0
    row_calls.verify(CONV, args, row_calls.grads_for(CONV, args))


def test_the_reference_is_pytorchs_convolution():
    x, weight = normal((2, 11, 3), torch.float64, "cpu"), normal((4, 3), torch.float64, "cpu")
    padded = functional.pad(x.mT, (6, 0))
    expected = functional.conv1d(padded, weight.T[:, None], dilation=2, groups=3).mT
    assert_close(reference.causal_conv(x, weight, 2), expected)


def conv_inputs(device, dtype=torch.bfloat16, length=20, width=8):
    return normal((3, length, width), dtype, device), normal((4, width), dtype, device, 1)


def conv(x, weight, **options):
    return seamops.causal_conv(x, weight, dilation=2, activation="silu", **options)


def with_gradients(function, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out))


def test_packed_sequences_have_their_own_bits_and_gradients(device):
    x, weight = conv_inputs(device, length=50)
    x, ends = x.flatten(0, 1), [2, 3, 3, 9, 100, 140]
    x[:2] = x[140:] = torch.nan
    offsets = torch.tensor(ends, device=device)
    out, for_x, for_weight = with_gradients(lambda *a: conv(*a, offsets=offsets), x, weight)
    for start, end in itertools.pairwise(ends):
        own = with_gradients(conv, x[None, start:end], weight)
        assert torch.equal(out[start:end], own[0][0])
        assert torch.equal(for_x[start:end], own[1][0])
    assert for_weight.isfinite().all()
    assert not torch.cat((out[:2], out[140:], for_x[:2], for_x[140:])).any()


def test_a_skipped_token_is_not_read_and_hides_all_before_it(device):
    x, weight = conv_inputs(device)
    mask = torch.ones(3, 20, dtype=torch.bool, device=device)
    mask[:, 7], x[:, 7] = False, torch.nan
    out, for_x, for_weight = with_gradients(lambda *a: conv(*a, mask=mask), x, weight)
    for part in (slice(7), slice(8, None)):
        own = with_gradients(conv, x[:, part], weight)
        assert_close((out[:, part], for_x[:, part]), own[:2], atol=0, rtol=0)
    assert for_weight.isfinite().all()
    assert not torch.cat((out[:, 7], for_x[:, 7])).any()


@pytest.mark.parametrize("width", [8, 5])
def test_steps_with_a_state_have_the_bits_of_the_whole(device, width):
    x, weight = conv_inputs(device, width=width)
    mask = (torch.arange(60, device=device) % 17 != 4).view(3, 20)
    state, slots = x.new_zeros(5, 8, width), torch.tensor([4, 0, 2], device=device)
    steps = [
        conv(part, weight, state=state, slots=slots, mask=kept)
        for part, kept in zip(
            *(each.split([1, 2, 0, 9, 1, 7], 1) for each in (x, mask)), strict=True
        )
    ]
    assert torch.equal(torch.cat(steps, 1), conv(x, weight, mask=mask))
    assert not state[1::2].any()


@pytest.mark.parametrize("slots", [None, [2, -1, 0]])
def test_gradients_see_the_state_as_it_was(device, slots):
    x, weight = conv_inputs(device, torch.float32, length=4)
    state, slots = normal((3, 6, 8), x.dtype, device, 2), slots and torch.tensor(slots).to(device)
    options = {"state": state.clone(), "slots": slots}
    expected = with_gradients(lambda *a: reference.causal_conv(*a, 2, "silu", **options), x, weight)
    assert_close(with_gradients(lambda *a: conv(*a, state=state, slots=slots), x, weight), expected)
    assert torch.equal(state, reference.moved_state(options["state"], x, None, slots, None))


def gate_inputs(device, dtype=torch.float32):
    shapes = (2, 3, 4, 16), (2, 3, 4, 16), (2, 3, 16), (4, 16), (4, 16)
    return [normal(shape, dtype, device, seed) for seed, shape in enumerate(shapes)]


def test_a_score_of_zero_opens_the_gate_by_half_and_has_no_slope(device):
    hidden, *others = gate_inputs(device)
    out, *gradients = with_gradients(seamops.engram_gate, torch.zeros_like(hidden), *others)
    assert torch.equal(out, (others[1] / 2)[:, :, None].expand_as(out))
    assert not any(gradients[index].any() for index in (0, 1, 3, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_in_a_masked_token_reaches_nothing(device, dtype):
    inputs, mask = (
        gate_inputs(device, dtype),
        torch.tensor([[1, 0, 1], [0, 1, 1]]).bool().to(device),
    )

    def gate(*inputs):
        return seamops.engram_gate(*inputs, mask=mask)

    expected = with_gradients(gate, *inputs)
    for each in inputs[:3]:
        each[~mask] = torch.nan
    assert_close(with_gradients(gate, *inputs), expected, atol=0, rtol=0)
    assert not any(each[~mask].any() for each in expected[:4])


def test_the_key_and_value_may_be_columns_of_one_projection(device):
    hidden, key, value, *gammas = gate_inputs(device, torch.bfloat16)
    both = torch.cat((key, value[:, :, None]), 2)
    found = with_gradients(seamops.engram_gate, hidden, both[:, :, :4], both[:, :, 4], *gammas)
    expected = with_gradients(seamops.engram_gate, hidden, key, value, *gammas)
    assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("ours", "plain", "make"),
    [
        (seamops.engram_gate, reference.engram_gate, gate_inputs),
        (conv, lambda *a: reference.causal_conv(*a, 2, "silu"), conv_inputs),
    ],
    ids=[GATE, CONV],
)
def test_second_derivatives(device, ours, plain, make):
    def second(function):
        leaves = [each.requires_grad_() for each in make(device, torch.float32)]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(first[0].square().sum(), leaves)

    assert_close(second(ours), second(plain), atol=1e-3, rtol=1e-3)


@pytest.mark.large
def test_rows_past_32_bits(device):
    far = untouched((4, 2**32 // 3 + 1024 & -64), torch.bfloat16, device)[:, :192].normal_()
    hidden, x = far[:, :128].unflatten(1, (2, 64)), far[None, :, 128:]
    for function, inputs in (
        (seamops.engram_gate, (hidden, hidden, x[0], hidden[0], hidden[1])),
        (conv, (x, x[0].contiguous())),
    ):
        near = with_gradients(function, *(each.contiguous() for each in inputs))
        assert_close(with_gradients(function, *inputs), near, atol=0, rtol=0)


@pytest.mark.large
def test_more_sequences_than_a_grid_has_rows(device):
    x, weight = normal((70_000, 1, 4), torch.float32, device), normal((2, 4), torch.float32, device)
    state, before = x.flip(0), x.flip(0)
    assert_close(seamops.causal_conv(x, weight, state=state), before * weight[0] + x * weight[1])
    assert torch.equal(state, x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (5, 8)}, "x has shape [5, 8], expected [B, S, C], or offsets"),
        ({"weight": (4, 7)}, "weight has shape [4, 7], expected [4, 8]"),
        ({"weight": (33, 8)}, "weight has shape [33, 8], expected 1 to 32 rows"),
        ({"state": (3, 2, 8)}, "state has shape [3, 2, 8], expected at least 3 rows"),
        ({"state": (2, 3, 8)}, "state has shape [2, 3, 8], expected [3, 3, 8]"),
        ({"residual": (3, 5, 4)}, "residual has shape [3, 5, 4], expected [3, 5, 8]"),
        ({"mask": (3, 5)}, "mask has dtype float32"),
        ({"slots": (3,)}, "slots is given"),
        ({"dilation": 0}, "dilation is 0, expected at least 1"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
    ],
)
def test_the_convolution_refuses(device, change, message):
    args = {
        name: torch.ones(value, device=device) if isinstance(value, tuple) else value
        for name, value in ({"x": (3, 5, 8), "weight": (4, 8)} | change).items()
    }
    with refused(f"causal_conv: {message}"):
        seamops.causal_conv(**args)


@pytest.mark.parametrize(
    ("place", "shape", "message"),
    [
        (0, (16,), "hidden has shape [16], expected [..., G, H]"),
        (1, (2, 3, 1, 16), "key has shape [2, 3, 1, 16], expected [2, 3, 4, 16]"),
        (2, (2, 3, 4, 16), "value has shape [2, 3, 4, 16], expected [2, 3, 16]"),
        (4, (16,), "key_gamma has shape [16], expected [4, 16]"),
    ],
)
def test_the_gate_refuses(device, place, shape, message):
    inputs = gate_inputs(device)
    inputs[place] = torch.ones(shape, device=device)
    with refused(f"engram_gate: {message}"):
        seamops.engram_gate(*inputs)


@pytest.mark.parametrize(
    ("offsets", "slots", "message"),
    [
        ([0, 4, 2], [0, 1], r"offsets\[2\] is 2, expected offsets that rise"),
        ([0, 4, 9], [0, 1], r"offsets\[2\] is 9, expected at most the number of tokens, 6"),
        ([0, 4, 6], [0, 3], r"slots\[1\] is 3, expected a slot of the state, below 3"),
        ([0, 4, 6], [2, 2], r"slots\[1\] is 2, expected a slot of its own"),
    ],
)
def test_bad_offsets_and_slots_are_faults(device, offsets, slots, message):
    x, weight = conv_inputs(device, length=6)
    state = torch.zeros_like(x)
    offsets, slots = (torch.tensor(each, device=device) for each in (offsets, slots))
    with raises_fault(message):
        conv(x[0], weight, offsets=offsets, state=state, slots=slots)
    assert runs_gpu_kernels(device) or not state.any()


def test_a_boundary_is_hashed_with_its_history_and_then_counts_as_padding(device):
    hashing = torch.tensor([3, 5, 11], device=device), torch.tensor([[101], [103]], device=device)

    def ids(*tokens, **options):
        return seamops.ngram_hash(torch.tensor([tokens]).to(device), *hashing, **options)[0]

    found = ids(4, 6, 9, 7, 8, boundary_id=9)
    assert torch.equal(found, torch.cat((ids(4, 6, 9), ids(7, 8))))
    history = torch.tensor([[6, 9]], device=device)
    assert torch.equal(ids(7, 8, boundary_id=9, history=history), found[3:])
    with refused("ngram_hash: boundary_id is -1, expected at least 0"):
        ids(4, boundary_id=-1)
    # As a program that was exported before there was a boundary calls it.
    op = torch.ops.seamops.ngram_hash_functional
    assert torch.equal(op(history, *hashing, 0, None, None, None)[0], ids(6, 9))
    with refused("boundary_id is 9, expected 0 without boundary_id_given"):
        op(history, *hashing, 0, None, None, None, 9)
    assert torch.equal(ids(4, 0, 7, boundary_id=0), torch.cat((ids(4, 0), ids(7))))
