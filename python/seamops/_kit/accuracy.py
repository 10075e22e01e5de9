"""Judges a result against its float64 reference. Each check raises `Mismatch`."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FP32_ULP = 2.0**-23


_shares: ContextVar[list[float] | None] = ContextVar("shares", default=None)


class Mismatch(AssertionError):  # noqa: N818
    pass


@dataclass
class Expected:
    """What a correct result may be, before it is rounded for its store."""

    exact: Tensor  # in float64
    slack: Tensor  # how far fp32 arithmetic can take one element from `exact`
    terms: Tensor  # the magnitude of the terms behind an element, which its error scales with
    plain: list[Tensor]  # from fp32 PyTorch code, in each way that the contract allows
    is_copy: bool = False  # whether the result must equal `plain[0]` bit for bit

    @staticmethod
    def unchanged(values: Tensor) -> "Expected":
        nothing = values.new_zeros(*values.shape[:-1], 1, dtype=torch.float64)
        return Expected(values.double(), nothing, nothing, [values], is_copy=True)

    @staticmethod
    def sum_of(exact: Tensor, plain: Tensor, magnitudes: Tensor, terms: Tensor | int) -> "Expected":
        """An fp32 sum of so many `terms`, whose magnitudes add up to `magnitudes`."""
        roundings = 2 + torch.as_tensor(terms, device=exact.device).double().sqrt()
        return Expected(exact, roundings * FP32_ULP * magnitudes, magnitudes, [plain])

    @staticmethod
    def joined(parts: Sequence["Expected"], axis: int) -> "Expected":
        members = zip(*((p.exact, p.slack, p.terms, p.plain[0]) for p in parts), strict=True)
        exact, slack, terms, plain = (torch.cat(member, axis) for member in members)
        return Expected(exact, slack, terms, [plain])

    def __getitem__(self, index: Any) -> "Expected":
        rows = self.exact[index], self.slack[index], self.terms[index]
        return Expected(*rows, [plain[index] for plain in self.plain], self.is_copy)

    def bounds(self) -> tuple[Tensor, Tensor]:
        slack = torch.where(self.exact.isfinite(), self.slack.nan_to_num(0.0, 0.0), 0.0)
        # Negated so that a zero with no slack keeps its sign.
        return self.exact - slack, -(-self.exact - slack)


@contextlib.contextmanager
def measured() -> Iterator[list[float]]:
    """Collects, for each rounded result that is checked, its RMS error over what is allowed."""
    shares: list[float] = []
    token = _shares.set(shares)
    try:
        yield shares
    finally:
        _shares.reset(token)


def bits(tensor: Tensor) -> Tensor:
    """A view as integers of the same size. A complex128 gains a last axis, of two int64."""
    if tensor.element_size() == 16:
        tensor = torch.view_as_real(tensor)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def is_real(tensor: Tensor) -> bool:
    """Whether each element is one float. An element of fp4 is two, which PyTorch cannot convert."""
    return tensor.is_floating_point() and tensor.dtype != torch.float4_e2m1fn_x2


def with_one_nan(tensor: Tensor) -> Tensor:
    """Gives every NaN the same bits, since processors differ in which NaN they produce."""
    return torch.where(tensor.isnan(), torch.nan, tensor)


def check_same_bits(name: str, actual: Tensor, expected: Tensor) -> None:
    check_shape(name, actual, expected.shape)
    _require(name, bits(actual) == bits(expected), *map(_legible, (actual, expected, expected)))


def check_between(name: str, actual: Tensor, low: Tensor, high: Tensor) -> None:
    inside = ((low <= actual) & (actual <= high)) | (actual.isnan() & low.isnan())
    _require(name, inside, actual, low, high)


def check_rounded(name: str, actual: Tensor, expected: Expected) -> None:
    """Every element is a rounding of something within the slack, and the RMS error is in bounds.

    That bound is twice the error of fp32 PyTorch code rounded once, plus an fp32 ulp of the terms.
    """
    check_shape(name, actual, expected.exact.shape)
    finite = actual.isfinite()

    def rms(values: Tensor) -> float:
        kept = torch.where(finite, values, 0.0).nan_to_num(0.0, 0.0, 0.0)
        return float(kept.square().mean().sqrt()) if kept.numel() else 0.0

    error = rms(actual.double() - expected.exact)
    plain_error = max(
        rms(plain.to(actual.dtype).double() - expected.exact) for plain in expected.plain
    )
    allowed = 2 * plain_error + FP32_ULP * rms(expected.terms)
    if (shares := _shares.get()) is not None:
        shares.append(error / allowed if allowed else 0.0)

    low, high = (bound.to(actual.dtype) for bound in expected.bounds())
    check_between(name, actual, low, high)
    if error > allowed:
        at = _place_of_largest((actual.double() - expected.exact).abs().nan_to_num(0.0, 0.0))
        raise Mismatch(
            f"{name} has an RMS error of {error:.3g}, expected at most {allowed:.3g} "
            f"(the worst, {name}{list(at)}, is {actual[at].item()} for {expected.exact[at].item()})"
        )


def check_shape(name: str, actual: Tensor, shape: Sequence[int]) -> None:
    if list(actual.shape) != list(shape):
        raise Mismatch(f"{name} has shape {list(actual.shape)}, expected {list(shape)}")


def _require(name: str, right: Tensor, actual: Tensor, low: Tensor, high: Tensor) -> None:
    if bool(right.all()):
        return
    value, least, most = actual.double(), low.double(), high.double()
    distance = torch.maximum(least - value, value - most).nan_to_num(torch.inf).clamp(min=0)
    at = _place_of_largest(torch.where(right, -1, distance))
    found, start, end = (tensor[at].item() for tensor in (actual, low, high))
    raise Mismatch(
        f"{name}{list(at)} is {found}, expected "
        f"{start}{'' if repr(start) == repr(end) else f' to {end}'} "
        f"(the worst of {int((~right).sum())} wrong elements in {right.numel()})"
    )


def _place_of_largest(values: Tensor) -> tuple[int, ...]:
    return tuple(int(index) for index in torch.unravel_index(values.argmax(), values.shape))


def _legible(tensor: Tensor) -> Tensor:
    return tensor if is_real(tensor) else bits(tensor)
