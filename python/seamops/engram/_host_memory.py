"""Host memory that a GPU reads in place.

It is mapped here, since PyTorch's pinned allocator rounds a size up to a power of two.
"""

import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_PORTABLE_AND_MAPPED = 3


class _Mapping(mmap.mmap):
    """Its tensor keeps it alive. A subclass's weak references are cleared before it is unmapped."""


def mapped_zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, file: int = -1
) -> Tensor:
    """Pinned for `device` if that is a GPU. With a file descriptor, it is that file's contents."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    mapping = _Mapping(file, size, flags=mmap.MAP_PRIVATE if file < 0 else mmap.MAP_SHARED)
    with contextlib.suppress(OSError):  # random reads are bound by address translation
        mapping.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(mapping, dtype=torch.uint8)
    if device.type == "cuda":
        with torch.cuda.device(device):
            status = torch.cuda.cudart().cudaHostRegister(
                tensor.data_ptr(), size, _PORTABLE_AND_MAPPED
            )
        if int(status) != 0:
            reason = torch.cuda.cudart().cudaGetErrorString(status)
            raise RuntimeError(
                f"EngramTable: cannot pin {size / 2**30:.1f} GiB of host memory: {reason}"
            )
        weakref.finalize(mapping, _unpin, tensor.data_ptr(), device).atexit = False
    return tensor.view(dtype).view(*shape)


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
