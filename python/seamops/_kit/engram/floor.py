"""Helpers that count the bytes which a table's operators must move."""

from torch import Tensor


def row_bytes(table: Tensor) -> int:
    return table.shape[1:].numel() * table.itemsize


def distinct(ids: Tensor) -> int:
    return len(ids[ids >= 0].unique())
