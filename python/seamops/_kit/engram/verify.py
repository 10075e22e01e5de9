"""Runs each Engram operator, and holds its results to the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import seamops
from seamops._kit import accuracy
from seamops._kit.engram import reference

Arguments = dict[str, Any]


def verify_hash(args: Arguments, ngram_hash: Callable[..., Tensor] = seamops.ngram_hash) -> None:
    actual = ngram_hash(**args)
    seamops.synchronize()
    accuracy.check_same_bits("ids", actual, reference.ngram_hash(**args))


def verify_fetch(args: Arguments, fetch: Callable[..., Tensor] = seamops.embedding_fetch) -> None:
    actual = fetch(**args)
    seamops.synchronize()
    expected = reference.embedding_fetch(**args)
    if actual.dtype != args["table"].dtype:
        actual, expected = accuracy.with_one_nan(actual), accuracy.with_one_nan(expected)
    accuracy.check_same_bits("rows", actual, expected)


def verify_grad(
    args: Arguments, embedding_grad: Callable[..., Any] = seamops.embedding_grad
) -> None:
    grad_rows, row_ids, count = embedding_grad(**args)
    seamops.synchronize()
    grad, ids = args["grad"], args["ids"]
    exact, distinct, terms = reference.embedding_grad(grad.double(), ids)
    padded = torch.nn.functional.pad(distinct, (0, ids.numel() - len(distinct)), value=-1)
    accuracy.check_same_bits("row_ids", row_ids, padded)
    accuracy.check_same_bits("count", count, distinct.new_tensor(len(distinct)))
    plain, magnitudes = (
        reference.embedding_grad(values, ids)[0] for values in (grad.float(), grad.double().abs())
    )
    expected = accuracy.Expected.sum_of(exact, plain, magnitudes, terms[:, None])
    accuracy.check_rounded("grad_rows", grad_rows[: len(distinct)], expected)
