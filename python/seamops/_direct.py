"""Calls the library without PyTorch's dispatcher, which takes longer than a small kernel does.

The call is made by bindings/torch/python/direct_call.cpp. It declines anything unusual, such as a
tensor subclass or a dispatch mode, and the caller then goes through `torch.ops`.
"""

import ctypes
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

import torch

from seamops import _pinned
from seamops._hooks import WATCHERS, increment_versions
from seamops._library import BINDING

# Given all of an operator's arguments, makes the call and returns True, or declines.
DirectCall = Callable[[tuple[Any, ...]], bool]

_LIBRARY = BINDING.with_name("libseamops_python.so")
# The value of each dtype in the C enum `seamops_dtype`.
_DTYPE_CODES = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.float64: 4,
    torch.float8_e4m3fn: 5,
    torch.float8_e5m2: 6,
    torch.float8_e4m3fnuz: 7,
    torch.float8_e5m2fnuz: 8,
    torch.float8_e8m0fnu: 9,
    torch.int8: 10,
    torch.float4_e2m1fn_x2: 22,
}

# As direct_call.cpp lists them.
_HELPERS = (
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    torch.Tensor,
    torch.nn.Parameter,
    torch.Tensor.is_neg,
    _DTYPE_CODES,
    WATCHERS,
    increment_versions,
    _pinned.keep_while_in_use,
)


def direct_call(name: str, *, bump_versions: bool = True) -> DirectCall:
    """The direct call of an operator, or one that always declines if this Python cannot have it.

    `bump_versions` increments the outputs' version counters, which new outputs do not need.
    """
    has_stable_abi = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
        "Py_GIL_DISABLED"
    )
    if not has_stable_abi or not _LIBRARY.exists():
        return _decline
    make = ctypes.PyDLL(str(_LIBRARY)).seamops_direct_call
    make.argtypes = ctypes.c_char_p, ctypes.py_object, ctypes.c_bool
    make.restype = ctypes.py_object
    return make(name.encode(), _HELPERS, bump_versions) or _decline


def _decline(_args: tuple[Any, ...]) -> bool:
    return False
