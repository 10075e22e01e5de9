"""The logits of a linear layer, a chunk at a time, and the loss and gradients from them.

Every chunk adds to the whole gradient of either the hidden states or the weight, which therefore
needs a copy in fp32. The logits are cut along their longer side, so that this is the smaller of the
two. Both passes make the same chunks, so the backward sees the bits that the forward measured.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seamops._loss import logits as kernels

# Large chunks keep the matmuls efficient and the passes over the fp32 sum few.
MOST_CHUNK_BYTES = 2**29
# Smaller logits are cut too, to save memory, until the launches would cost more than the work.
LEAST_CHUNKS = 4
LEAST_CHUNK_BYTES = 2**22
# A chunk is whole tiles of a matmul, and its rows are aligned for one even where V is odd.
_TILE = 256
_ROW_ALIGNMENT = 64


@dataclass(frozen=True)
class Chunk:
    rows: slice
    classes: slice
    hidden: Tensor
    weight: Tensor
    logits: Tensor


class ChunkedLoss:
    """For `hidden` `[T, H]` and `target` `[T]`, whose shapes and dtypes have been checked.

    Args:
        dtype: of the matmuls. Each operand is cast a chunk at a time.
        numbers: the label smoothing, the scale and the cap.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        ignore_index: int,
        numbers: Sequence[float],
    ) -> None:
        self._hidden, self._weight, self._bias, self._dtype = hidden, weight, bias, dtype
        self._ignore_index, self._numbers = ignore_index, numbers
        self._given_target = target
        # `_check` reports a bad target. The chunks must not report it again, in a chunk's terms.
        target = target.long()
        self._kept = (target != ignore_index) & (target >= 0) & (target < len(weight))
        self._target = torch.where(self._kept, target, ignore_index)

        (rows, width), classes = hidden.shape, len(weight)
        bytes_each = max(min(rows, classes), width) * dtype.itemsize
        self._row_parts = _cut(rows, bytes_each) if rows > classes else [slice(0, rows)]
        self._class_parts = [slice(0, classes)] if rows > classes else _cut(classes, bytes_each)

    def forward(self, reduction: str) -> tuple[Tensor, Tensor]:
        """The loss, and the statistics of each whole row."""
        shape = len(self._class_parts), len(self._target), kernels.STATS
        parts = self._hidden.new_empty(shape, dtype=torch.float32)
        self._check(reduction, parts[0])
        for chunk in self._chunks():
            stats = parts[self._class_parts.index(chunk.classes), chunk.rows]
            self._measure(chunk.logits, self._target[chunk.rows], chunk.classes.start, stats)

        of_parts, sums, expected = parts.unbind(-1)
        largest = of_parts.amax(0)
        total, expected = (sums * (of_parts - largest).exp()).sum(0), expected.sum(0)
        loss = torch.where(self._kept, total.log() + (largest - expected), 0.0)
        if reduction != "none":
            loss = loss.sum() / self._kept.sum() if reduction == "mean" else loss.sum()
        return loss, torch.stack([largest, total, expected], -1)

    def backward(
        self, grad: Tensor, stats: Tensor, reduction: str, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the hidden states, the weight and the bias, where they are `wanted`."""
        inputs = self._hidden, self._weight, self._bias
        is_summed = len(self._class_parts) > 1, len(self._row_parts) > 1, True
        sums = [
            like.new_empty(like.shape, dtype=torch.float32 if in_fp32 else like.dtype)
            if like is not None and is_wanted
            else None
            for like, is_wanted, in_fp32 in zip(inputs, wanted, is_summed, strict=True)
        ]
        count = self._kept.sum() if reduction == "mean" else None
        self._add_gradients(grad.expand(len(stats)), stats, count, *sums)
        return [
            None if total is None or like is None else total.to(like.dtype)
            for total, like in zip(sums, inputs, strict=True)
        ]

    def _add_gradients(
        self,
        grad: Tensor,
        stats: Tensor,
        count: Tensor | None,
        for_hidden: Tensor | None,
        for_weight: Tensor | None,
        for_bias: Tensor | None,
    ) -> None:
        if for_bias is not None:
            for_bias.zero_()
        for chunk in self._chunks():
            rows, classes, grad_logits = chunk.rows, chunk.classes, chunk.logits
            kernels.backward.into(
                grad[rows], chunk.logits, self._target[rows], stats[rows], count,
                self._ignore_index, *self._numbers, classes.start, len(self._weight), grad_logits,
            )  # fmt: skip
            if for_hidden is not None:
                _multiply(grad_logits, chunk.weight, for_hidden[rows], add=classes.start > 0)
            if for_weight is not None:
                _multiply(grad_logits.T, chunk.hidden, for_weight[classes], add=rows.start > 0)
            if for_bias is not None:
                _add_rows(grad_logits, for_bias[classes])

    def _check(self, reduction: str, scratch: Tensor) -> None:
        """A chunk with no columns has the library check the options and every target."""
        nothing = scratch.new_empty(len(scratch), 0)
        self._measure(nothing, self._given_target, 0, scratch, reduction)

    def _measure(
        self, logits: Tensor, target: Tensor, first: int, stats: Tensor, reduction: str = "none"
    ) -> None:
        options = self._ignore_index, reduction, *self._numbers
        kernels.forward.into(logits, target, *options, first, len(self._weight), None, stats, None)

    def _chunks(self) -> Iterator[Chunk]:
        """Their logits take turns in one buffer, and so do their weights if those are cast."""
        new = functools.partial(self._hidden.new_empty, dtype=self._dtype)
        most_rows, most_classes = self._row_parts[0].stop, self._class_parts[0].stop
        buffer = new(most_rows, _round_up(most_classes, _ROW_ALIGNMENT))
        is_cast = self._weight.dtype != self._dtype
        cast = new(most_classes * is_cast, self._weight.shape[1])
        for rows in self._row_parts:
            # NaN in an ignored row would reach the weight's gradient, even when multiplied by 0.
            hidden = torch.where(self._kept[rows, None], self._hidden[rows].to(self._dtype), 0.0)
            for classes in self._class_parts:
                weight = self._weight[classes]
                weight = cast[: len(weight)].copy_(weight) if is_cast else weight
                logits = buffer[: len(hidden), : len(weight)]
                if self._bias is None:
                    torch.mm(hidden, weight.T, out=logits)
                else:
                    torch.addmm(self._bias[classes].to(self._dtype), hidden, weight.T, out=logits)
                yield Chunk(rows, classes, hidden, weight, logits)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _cut(count: int, bytes_each: int) -> list[slice]:
    """Into parts of about one size. Even nothing has a part."""
    total = count * bytes_each
    most_bytes = min(max(-(-total // LEAST_CHUNKS), LEAST_CHUNK_BYTES), MOST_CHUNK_BYTES)
    parts = max(-(-total // most_bytes), 1)
    size = _round_up(max(-(-count // parts), 1), _TILE)
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def _multiply(a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
    """Writes `a @ b` to `out`, or adds it. `out` may have another dtype."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(add))
    elif out.dtype == torch.float32 and _gives_fp32_products(a.device):
        torch.addmm(out, a, b, beta=int(add), out_dtype=torch.float32, out=out)
    elif add:
        out.add_(torch.mm(a, b))
    else:
        out.copy_(torch.mm(a, b))


def _add_rows(rows: Tensor, out: Tensor) -> None:
    if _gives_fp32_products(rows.device):  # where `sum` would take more memory than the rows do
        _multiply(rows.new_ones(1, len(rows)), rows, out[None], add=True)
    else:
        out.add_(rows.sum(0, dtype=torch.float32))


def _gives_fp32_products(device: torch.device) -> bool:
    """Whether PyTorch's matmul of 16-bit operands can be relied on to take `out_dtype`."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)
