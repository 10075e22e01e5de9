"""Runs a conversion, and holds its result and gradients to the reference, bit for bit."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import seamops
from seamops._kit import accuracy
from seamops._kit.gradients import differentiate
from seamops._kit.jagged import reference


def verify(
    args: dict[str, Any], grad: Tensor | None = None, convert: Callable[..., Tensor] | None = None
) -> None:
    """The arguments tell the direction. With `grad`, the gradients are checked too."""
    name = "dense_to_jagged" if "dense" in args else "jagged_to_dense"
    actual = differentiate(convert or getattr(seamops, name), args, grad)
    expected = differentiate(getattr(reference, name), args, grad)
    for key, result in actual.items():
        wanted = expected[key]
        if args.get("op") is not None:
            result, wanted = accuracy.with_one_nan(result), accuracy.with_one_nan(wanted)
        if key != "out":
            # Autograd adds the reference's gradient to zeros, which loses the sign of a zero.
            result, wanted = result + 0, wanted + 0
        accuracy.check_same_bits(key if key == "out" else f"the gradient of {key}", result, wanted)
