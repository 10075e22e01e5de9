"""Huge pages for large CPU results, whose page faults would take longer than the kernel."""

import ctypes
import mmap

import torch
from torch import Tensor

# From here on malloc always maps new pages. Below, it mostly reuses ones that are there.
_LEAST_BYTES = 2**25

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def advised(fresh: Tensor) -> Tensor:
    """Asks Linux to back a large, newly allocated CPU tensor with huge pages, and returns it.

    Nothing is lost if the system refuses.
    """
    if (
        fresh.is_cpu
        and not torch.compiler.is_compiling()
        and type(fresh) is Tensor
        and fresh.nbytes >= _LEAST_BYTES
    ):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        pages = (fresh.nbytes - skipped) // mmap.PAGESIZE
        _madvise(fresh.data_ptr() + skipped, pages * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return fresh
