"""Quantisation as the contract words it, in float64, sharing nothing with the kernels."""

import torch
from torch import Tensor

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
QUANTISED_TYPES = (*FP8_TYPES, torch.int8)
MX_BLOCK = 32


def largest(dtype: torch.dtype) -> float:
    return 127.0 if dtype == torch.int8 else torch.finfo(dtype).max


def decode(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.view(dtype).float().double()


def encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of `values`, rounded to nearest even and saturated. NaN stays NaN in fp8."""
    values = values.clamp(-largest(dtype), largest(dtype))
    if dtype == torch.int8:
        return values.nan_to_num(0.0).round().to(dtype).view(torch.uint8)
    # Rounded here, since PyTorch would round twice, through fp32. The cast is then exact.
    mantissa_bits = 3 if "e4m3" in str(dtype) else 2
    binade = values.abs().clamp(min=torch.finfo(dtype).smallest_normal).frexp().exponent - 1
    step = power_of_two(binade - mantissa_bits)
    return ((values / step).round() * step).float().to(dtype).view(torch.uint8)


def power_of_two(exponent: Tensor) -> Tensor:
    """Exact, which a GPU's `pow` and `ldexp` need not be."""
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def head_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(amax.isfinite(), amax.clamp(min=1e-12) / largest(dtype), torch.nan)


def mx_code(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """e + 127 for the least e >= -127 with amax <= qmax * 2^e, or 255."""
    fraction, exponent = (amax.clamp(min=2.0**-200) / largest(dtype)).frexp()
    least = exponent - (fraction == 0.5).int()
    return torch.where(amax.isfinite(), least.clamp(min=-127) + 127, 255)


def mx_scale(codes: Tensor) -> Tensor:
    return torch.where(codes == 255, torch.nan, power_of_two(codes.long() - 127))
