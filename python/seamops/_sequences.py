"""Joining, splitting, selecting and reducing sequences. docs/jagged.md has the full contract."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from seamops._bag import divided, sequence_of_rows, summed_by_id
from seamops._embedding import embedding_fetch
from seamops._functional import Functional, Results, known
from seamops._huge_pages import advised
from seamops._jagged import last_offset


def jagged_concat(
    a: Tensor, a_offsets: Tensor, b: Tensor, b_offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each sequence of `a`, and then the same one of `b`. Both are `[N, D]`, or without D.

    Returns:
        The values, with as many rows as `a` and `b` together, and `a_offsets + b_offsets`.
    """
    _expect_tensors("jagged_concat", a_offsets, b_offsets)
    return _concat(a, a_offsets, b, b_offsets, _rows(a) + _rows(b))


def jagged_split(
    values: Tensor,
    a_offsets: Tensor,
    b_offsets: Tensor,
    *,
    a_length: int | None = None,
    b_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Undoes `jagged_concat`, and returns `a` and `b`.

    Args:
        a_length, b_length: their rows. Each is by default its last offset, which is a host sync.
    """
    _expect_tensors("jagged_split", a_offsets, b_offsets)
    a_rows = last_offset(a_offsets) if a_length is None else _number(a_length)
    b_rows = last_offset(b_offsets) if b_length is None else _number(b_length)
    return _split(values, a_offsets, b_offsets, a_rows, b_rows)


def jagged_select(
    values: Tensor, offsets: Tensor, indices: Tensor, *, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The values and offsets of the sequences that `indices` names. They may repeat.

    Args:
        total_length: the result's rows, of which any to spare are zeros. By default it is those of
            the selected sequences, which is a host sync.
    """
    _expect_tensors("jagged_select", offsets)
    if total_length is None:
        total_length = _selected_rows(offsets, indices, _rows(values))
    return _select(values, offsets, indices, _number(total_length))


def jagged_reduce(
    values: Tensor, offsets: Tensor, mode: Literal["sum", "mean", "max"] = "sum"
) -> Tensor:
    """`[B, D]` from `values`, `[N, D]`. Both may be without D. An empty sequence gives 0."""
    _expect_tensors("jagged_reduce", offsets)
    return _reduce(values, offsets, mode)


def _expect_tensors(name: str, *offsets: Any) -> None:
    """The conversions take a list of levels, so a user may try one here."""
    for each in offsets:
        if not isinstance(each, Tensor):
            raise RuntimeError(f"{name}: offsets is a {type(each).__name__}, expected one tensor")


def _rows(values: Tensor) -> int:
    return values.shape[0] if values.dim() > 0 else 0


def _number(length: Any) -> Any:
    return length.item() if isinstance(length, Tensor) else length


def _selected_rows(offsets: Tensor, indices: Tensor, rows: int) -> int:
    """The total length of the selected sequences, which takes a host sync.

    Bad arguments may give any count, since the library will refuse them or report a fault.
    """
    if (
        offsets.device != indices.device
        or known(offsets.numel() == 0)
        or any(
            t.dim() != 1 or t.dtype not in (torch.int32, torch.int64) for t in (offsets, indices)
        )
    ):
        return 0
    lengths = torch.nn.functional.pad(offsets.long().clamp(0, rows).diff().clamp(min=0), (0, 1))
    total: Any = lengths[indices.clamp(-1, offsets.shape[0] - 1)].sum().item()
    torch._check(total >= 0)
    return total


def _new_rows(values: Tensor, rows: int, name: str) -> Tensor:
    if known(rows < 0):
        raise RuntimeError(f"{name} is {rows}, expected at least 0")
    return advised(values.new_empty((rows, *values.shape[1:2])))


def _new_joined(a: Tensor, a_offsets: Tensor, _b: Any, b_offsets: Tensor, rows: int) -> Results:
    dtype = a_offsets.dtype if a_offsets.dtype == b_offsets.dtype else torch.int64
    values = _new_rows(a, rows, "jagged_concat: total_length")
    return values, a_offsets.new_empty(a_offsets.shape, dtype=dtype)


def _new_parts(values: Tensor, _a: Any, _b: Any, a_length: int, b_length: int) -> Results:
    return (
        _new_rows(values, a_length, "jagged_split: a_length"),
        _new_rows(values, b_length, "jagged_split: b_length"),
    )


def _new_selection(values: Tensor, offsets: Tensor, indices: Tensor, rows: int) -> Results:
    selected = _new_rows(values, rows, "jagged_select: total_length")
    return selected, offsets.new_empty(indices.numel() + 1)


def _new_reduced(values: Tensor, offsets: Tensor, _mode: str) -> Results:
    return (advised(values.new_empty((torch.sym_max(offsets.numel() - 1, 0), *values.shape[1:2]))),)


_concat = Functional("jagged_concat", _new_joined, extra=["SymInt total_length"])
_split = Functional("jagged_split", _new_parts, extra=["SymInt a_length", "SymInt b_length"])
_select = Functional("jagged_select", _new_selection, extra=["SymInt total_length"])
_reduce = Functional("jagged_reduce", _new_reduced)


def _save_for_concat(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    a, a_offsets, b, b_offsets, _ = inputs
    ctx.save_for_backward(a_offsets, b_offsets)
    ctx.lengths = _rows(a), _rows(b)


def _concat_gradient(ctx: Any, grad: Tensor, _offsets: Any) -> Results:
    grad_a, grad_b = _split(grad, *ctx.saved_tensors, *ctx.lengths)
    return grad_a, None, grad_b


def _save_indices(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    """A split and a selection both take the values, and then two tensors of indices."""
    ctx.save_for_backward(*inputs[1:3])
    ctx.rows = _rows(inputs[0])


def _split_gradient(ctx: Any, grad_a: Tensor, grad_b: Tensor) -> Results:
    a_offsets, b_offsets = ctx.saved_tensors
    rows = torch.sym_max(ctx.rows, _rows(grad_a) + _rows(grad_b))
    # The joined offsets are not wanted, and in int64 they cannot overflow.
    joined, _ = _concat(grad_a, a_offsets.long(), grad_b, b_offsets, rows)
    return (joined.narrow(0, 0, ctx.rows),)


def _select_gradient(ctx: Any, grad: Tensor, _offsets: Any) -> Results:
    """Selecting the rows' own numbers says where each row of the result came from."""
    numbers = torch.arange(1, ctx.rows + 1, device=grad.device)
    sources = _select(numbers, *ctx.saved_tensors, _rows(grad))[0] - 1
    sums = summed_by_id(_with_width(grad), sources, ctx.rows, grad.dtype)
    return (sums if grad.dim() == 2 else sums[:, 0],)


def _save_for_reduce(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    values, offsets, ctx.mode = inputs
    ctx.save_for_backward(offsets, *((values, output) if ctx.mode == "max" else ()))
    ctx.rows = _rows(values)


def _reduce_gradient(ctx: Any, grad: Tensor) -> Results:
    offsets, *saved = ctx.saved_tensors
    sequences, shares = sequence_of_rows(offsets, ctx.rows), _with_width(grad)
    if ctx.mode == "mean":
        shares = divided(shares, offsets.diff()[:, None])
    elif ctx.mode == "max":  # ties share it evenly, as in `torch.amax`
        values, largest = (_with_width(tensor.detach()) for tensor in saved)
        is_largest = (values == embedding_fetch(largest, sequences)) | values.isnan()
        shares = divided(shares, _reduce(is_largest.float(), offsets, "sum"))
    spread = embedding_fetch(shares.to(grad.dtype).contiguous(), sequences)
    if ctx.mode == "max":
        spread = torch.where(is_largest, spread, 0)
    return (spread if grad.dim() == 2 else spread[:, 0],)


def _with_width(values: Tensor) -> Tensor:
    return values if values.dim() == 2 else values[:, None]


_concat.register_gradient(["a", "b"], _save_for_concat, _concat_gradient)
_split.register_gradient(["values"], _save_indices, _split_gradient)
_select.register_gradient(["values"], _save_indices, _select_gradient)
_reduce.register_gradient(["values"], _save_for_reduce, _reduce_gradient)
