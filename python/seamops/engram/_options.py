"""Checks `EngramTable`'s options."""

from collections.abc import Collection

import torch

from seamops._dtypes import ACTIVATION_TYPES, FP8_TYPES


def check_options(
    num_rows: int,
    dim: int,
    dtype: torch.dtype,
    storage: str,
    transport: str,
    max_ids_per_rank: int | None,
    grad_reduce: str,
    scale_block: int | None,
    scale_dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> None:
    _expect("num_rows", num_rows, num_rows >= 0, "at least 0")
    _expect("dim", dim, dim >= 1, "at least 1")
    _expect_among("dtype", dtype, ACTIVATION_TYPES + FP8_TYPES)
    _expect_among("storage", storage, ("device", "host"))
    _expect_among("transport", transport, ("all_to_all", "peer"))
    _expect_among("grad_reduce", grad_reduce, ("mean", "sum"))
    _expect_among("scale_dtype", scale_dtype, (torch.float32, torch.float8_e8m0fnu))
    _expect_among("out_dtype", out_dtype, ACTIVATION_TYPES)
    if max_ids_per_rank is not None:
        _expect("max_ids_per_rank", max_ids_per_rank, max_ids_per_rank >= 1, "at least 1")
        _expect("max_ids_per_rank", max_ids_per_rank, transport != "peer", "None with 'peer'")
    if scale_block is not None:
        _expect("scale_block", scale_block, dtype in FP8_TYPES, "None unless dtype is fp8")
        _expect(
            "scale_block",
            scale_block,
            scale_block >= 1 and dim % scale_block == 0,
            f"a divisor of {dim}",
        )


def _expect(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise RuntimeError(f"EngramTable: {name} is {value!r}, expected {expected}")


def _expect_among(name: str, value: object, allowed: Collection[object]) -> None:
    _expect(name, value, value in allowed, "one of " + ", ".join(map(repr, allowed)))
