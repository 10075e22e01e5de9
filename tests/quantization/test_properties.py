"""Seeded cases of every format, scale rule and layout, against the reference."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import row_calls
from row_calls import PATH_WIDTHS, STORES, draw_sizes, draw_store, each_of, on_paths, sampled

pytestmark = pytest.mark.kernel

both_ways = pytest.mark.parametrize("name", ["quantize", "dequantize"])


@both_ways
@row_calls.property_test
@given(data=st.data())
def test_any_options(device, name, data):
    options = draw_sizes(data.draw) | {"groups": data.draw(sampled([0, 0, 3]))}
    options |= draw_store(data.draw, options["width"])
    row_calls.verify_drawn(data.draw, name, device, options, "x" if name == "quantize" else None)


@on_paths("width", [*PATH_WIDTHS, 24584])
@each_of("store", STORES)
def test_each_path_of_quantize(device, store, width):
    for dtype in ("bfloat16", "float16"):
        row_calls.verify_in_large_and_small_batches("quantize", device, width, dtype=dtype, **store)


@on_paths(
    "width, dtype", [(136, "bfloat16"), (4096, "float16"), (16392, "bfloat16"), (50, "float32")]
)
@each_of("store", STORES)
@both_ways
def test_each_dtype(device, name, store, width, dtype):
    row_calls.verify_in_large_and_small_batches(name, device, width, dtype=dtype, **store)
