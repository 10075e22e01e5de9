"""Seeded cases that cross the norms' options, against the references."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import row_calls
from row_calls import PATH_WIDTHS, STORES, draw_sizes, draw_store, each_of, on_paths, sampled

pytestmark = pytest.mark.kernel

both_norms = pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm"])


def draw_norm(draw):
    options = draw_sizes(draw) | {
        "groups": draw(sampled([0, 0, 3, 1])),
        "gamma_dtype": draw(row_calls.weights),
        "gamma_offset": draw(sampled([0.0, 1.0])),
        "eps": draw(sampled([1e-6, 0.01])),
    }
    is_quantized = draw(sampled([False, False, True]))
    return options | (draw_store(draw, options["width"]) if is_quantized else {})


@row_calls.property_test
@given(data=st.data())
def test_rms_norm(device, data):
    options = draw_norm(data.draw) | {"gate": data.draw(sampled(["none", "silu", "sigmoid"]))}
    row_calls.verify_drawn(data.draw, "rms_norm", device, options)


@row_calls.property_test
@given(data=st.data())
def test_add_rms_norm(device, data):
    options = draw_norm(data.draw) | {
        "residual_dtype": data.draw(sampled(["same", "float32", "same"])),
        "x_scale": data.draw(sampled([1.0, 1.0, 0.3, -2.0])),
        "sandwich": data.draw(st.booleans()),
    }
    row_calls.verify_drawn(data.draw, "add_rms_norm", device, options)


VARIANTS = {
    "plain": ("rms_norm", {}),
    "no-gamma": ("rms_norm", {"dtype": "float16", "gamma_dtype": "none"}),
    "groups": ("rms_norm", {"groups": 3, "gamma_dtype": "float32", "gamma_offset": 1.0}),
    "gated": ("rms_norm", {"dtype": "float16", "gate": "silu"}),
    "fp32": ("rms_norm", {"dtype": "float32", "gate": "sigmoid"}),
    "fp32-groups": ("rms_norm", {"dtype": "float32", "groups": 3, "gamma_dtype": "bfloat16"}),
    "add": ("add_rms_norm", {}),
    "add-scaled": ("add_rms_norm", {"dtype": "float16", "gamma_dtype": "float32", "x_scale": 0.3}),
    "sandwich": ("add_rms_norm", {"sandwich": True, "gamma_offset": 1.0}),
    "fp32-residual": ("add_rms_norm", {"residual_dtype": "float32"}),
}


@on_paths("width", [*PATH_WIDTHS, 50, 1001])
@each_of("variant", VARIANTS)
def test_each_path_with_gradients(device, variant, width):
    row_calls.verify_in_large_and_small_batches(variant[0], device, width, **variant[1])


@on_paths(
    "width, dtype",
    [(136, "float16"), (1024, "bfloat16"), (7168, "bfloat16"), (16392, "float16")],
)
@each_of("store", STORES)
@both_norms
def test_each_path_into_codes(device, name, store, width, dtype):
    row_calls.verify_in_large_and_small_batches(name, device, width, dtype=dtype, **store)
