"""A way to the library that passes PyTorch's dispatcher by, for plain tensors."""

import ctypes
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

import torch

from seamops._dtypes import FP8_TYPES
from seamops._library import BINDING

# Given all of an operator's arguments, makes the call and returns True, or declines.
DirectCall = Callable[[tuple[Any, ...]], bool]

_LIBRARY = BINDING.with_name("libseamops_python.so")
_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    *FP8_TYPES,
    torch.float8_e8m0fnu,
    torch.int8,
)

# As direct_call.cpp lists them.
_HELPERS = (
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    torch.Tensor,
    torch.nn.Parameter,
    torch.Tensor.is_neg,
    {dtype: code for code, dtype in enumerate(_DTYPES, 1)},  # seamops_dtype
    # Whatever watches or rewrites PyTorch's ops must see these too.
    (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._are_functorch_transforms_active,
        torch._C._autograd._profiler_enabled,
        torch._C._is_tracing,
    ),
)


def direct_call(name: str) -> DirectCall:
    has_stable_abi = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
        "Py_GIL_DISABLED"
    )
    if not has_stable_abi or not _LIBRARY.exists():
        return _decline
    make = ctypes.PyDLL(str(_LIBRARY)).seamops_direct_call
    make.argtypes, make.restype = (ctypes.c_char_p, ctypes.py_object), ctypes.py_object
    return make(name.encode(), _HELPERS) or _decline


def _decline(_args: tuple[Any, ...]) -> bool:
    return False
