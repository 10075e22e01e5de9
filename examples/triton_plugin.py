"""A plugin for the kit: `dense_to_jagged` in Triton, for one level of offsets.

    seamops check --plugin examples/triton_plugin.py
    seamops bench --plugin examples/triton_plugin.py

With no GPU, set TRITON_INTERPRET=1, and Triton runs it on the CPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seamops import kit

_TILE = 4096  # elements
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit  # type: ignore[untyped-decorator]
def _gather_rows(
    dense: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    batch: int, max_length: int, row_count: int, width: int,
    dense_strides: tl.tuple, offset_stride: int, out_strides: tl.tuple,
    search_steps: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of the output, and each row searches the offsets for its sequence."""
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    columns = tl.program_id(1).to(tl.int64) * tile_columns + tl.arange(0, tile_columns)

    # The last sequence that starts at or before the row; `batch` for a row past them all.
    sequence = tl.zeros([tile_rows], tl.int64)
    for step in tl.static_range(search_steps):
        probe = tl.minimum(sequence + (1 << (search_steps - 1 - step)), batch)
        sequence = tl.where(tl.load(offsets + probe * offset_stride) <= rows, probe, sequence)
    position = rows - tl.load(offsets + sequence * offset_stride)
    present = (sequence < batch) & (position >= 0) & (position < max_length)

    inside = (rows < row_count)[:, None] & (columns < width)[None, :]
    sources = (sequence * dense_strides[0] + position * dense_strides[1])[:, None]
    values = tl.load(
        dense + sources + columns[None, :] * dense_strides[2], inside & present[:, None], other=0
    )
    tl.store(
        out + rows[:, None] * out_strides[0] + columns[None, :] * out_strides[1], values, inside
    )


# It takes no `op` or further offsets, so the kit skips the cases that have them.
@kit.kernel("dense_to_jagged")
def dense_to_jagged(dense: Tensor, offsets: Tensor, out: Tensor) -> None:
    if out.dim() == 1:
        dense, out = dense[..., None], out[..., None]
    if out.numel() == 0:
        return
    # A copy needs only the bits.
    dense, out = (tensor.view(_INTEGERS[tensor.itemsize]) for tensor in (dense, out))
    (batch, max_length, width), row_count = dense.shape, len(out)
    columns = min(triton.next_power_of_2(width), _TILE)
    grid = triton.cdiv(row_count, _TILE // columns), triton.cdiv(width, columns)
    _gather_rows[grid](
        dense, offsets, out, batch, max_length, row_count, width,
        dense.stride(), offsets.stride(0), out.stride(),
        batch.bit_length(), _TILE // columns, columns,
    )  # fmt: skip
