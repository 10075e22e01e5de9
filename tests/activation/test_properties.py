"""Seeded cases that cross the gated activation's options, against the reference."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import row_calls
from row_calls import STORES, draw_sizes, draw_store, each_of, on_paths, sampled
from seamops._kit.activation import reference

pytestmark = pytest.mark.kernel

NAME = "gated_activation"
PYTORCHS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x) ** 2,
    "sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize("activation", PYTORCHS)
def test_the_reference_has_pytorchs_functions(activation):
    x = torch.linspace(-8, 8, 101, dtype=torch.float64)
    torch.testing.assert_close(
        reference.activate(x, activation), PYTORCHS[activation](x), rtol=0, atol=1e-14
    )


@row_calls.property_test
@given(data=st.data())
def test_any_options(device, data):
    draw = data.draw
    activation = draw(sampled(["silu", *PYTORCHS]))
    split = draw(sampled(["halves", "interleaved", "pair", "none"]))
    options = draw_sizes(draw) | {
        "activation": activation,
        "split": split,
        "alpha": draw(sampled([1.0, 1.702])) if activation == "silu" else 1.0,
        "limit": draw(sampled([math.inf, 1.5, math.inf, 0.5])),
        "up_offset": 0.0 if split == "none" else draw(sampled([0.0, 1.0])),
        "bias_dtype": "none" if split == "pair" or draw(st.booleans()) else draw(row_calls.weights),
        "experts": draw(sampled([0, 0, 1, 5, 40])),
        "index_dtype": draw(sampled(["int32", "int64"])),
    }
    if draw(sampled([False, False, True])):
        options |= draw_store(draw, options["width"])
    row_calls.verify_drawn(draw, NAME, device, options)


GPT_OSS = {"split": "interleaved", "alpha": 1.702, "limit": 1.5, "up_offset": 1.0}
VARIANTS = {
    "swiglu": {},
    "pair": {"split": "pair", "activation": "gelu", "dtype": "float16", "experts": 4},
    "no-up": {"split": "none", "activation": "relu2", "bias_dtype": "same", "experts": 3},
    "bias": {"activation": "gelu_tanh", "bias_dtype": "float32", "dtype": "float16"},
    "interleaved": {"activation": "sigmoid", "split": "interleaved", "bias_dtype": "same"},
    "experts": GPT_OSS | {"bias_dtype": "same", "experts": 32},
    "fp32-biases": GPT_OSS | {"bias_dtype": "float32", "experts": 5, "index_dtype": "int64"},
    "fp32": {"dtype": "float32", "bias_dtype": "same", "experts": 5, "limit": 1.5},
}


@on_paths("width", [8, 136, 768, 2880, 12288, 16392, 50])
@each_of("options", VARIANTS)
def test_each_path_with_gradients(device, options, width):
    row_calls.verify_in_large_and_small_batches(NAME, device, width, **options)


@on_paths(
    "width, options",
    [
        (136, {"dtype": "float16"}),
        (768, VARIANTS["experts"]),
        (12288, {}),
        (28672, {}),
        (28680, {}),
        (16392, VARIANTS["pair"]),
    ],
)
@each_of("store", STORES)
def test_each_path_into_codes(device, store, width, options):
    row_calls.verify_in_large_and_small_batches(NAME, device, width, **options, **store)
